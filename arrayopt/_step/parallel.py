"""A step across the ranks of an mpi4py communicator."""

import copy
import zlib
from typing import Any

import numpy as np

from .._arrays.leaves import Model
from .._arrays.libraries import to_numpy
from .._arrays.types import Tree
from .._policy.policy import Policy
from .._policy.ranges import NOT_NEGATIVE
from .._policy.settings import settings_of
from .._state.commit import signals_deferred
from .._state.state import State
from .buckets import Buckets, Replica
from .modes import Mode
from .ranks import Ranks
from .step import FLUSH, take_step


class Parallel:
    def __init__(self, comm: Any, kind: str) -> None:
        if not hasattr(comm, "Allreduce"):
            raise TypeError(f"parallel={kind!r} needs comm=, an mpi4py communicator")
        self.comm, self.kind = comm, kind
        self._replica: Replica | None = None
        """Set once the ranks have found that they start from the same parameters."""
        self._buckets: Buckets | None = None

    def take_step(
        self, policy: Policy, params: Tree, grads: Tree, state: State,
        mode: Mode, backend: str | None, lr: float | None, weight: float,
    ) -> Tree:  # fmt: skip
        ranks = Ranks(self.comm, self.kind == "sharded", state.t)
        with signals_deferred():  # or one rank would leave a step that the others take
            try:
                if not ranks.is_sharded and weight is not FLUSH:
                    grads, weight = self._averaged(ranks, policy, params, grads, weight)
                return take_step(policy, params, grads, state, mode, backend, lr, weight, ranks)
            except Exception as error:
                ranks.fail(error)
                raise

    def mean_gradient(self, policy: Policy, params: Tree, grads: Tree, weight: float) -> Tree:
        ranks = Ranks(self.comm, False, "mean")
        try:
            mean = self._averaged(ranks, policy, params, grads, weight)[0]
            return copy.deepcopy(mean)  # the next exchange uses its memory again
        except Exception as error:
            ranks.fail(error)
            raise

    def _averaged(
        self, ranks: Ranks, policy: Policy, params: Tree, grads: Tree, weight: float
    ) -> tuple[Tree, float]:
        """The mean over the ranks, and its weight. A None on only some counts there as zero."""
        settings, weight = settings_of(policy), NOT_NEGATIVE.read("weight", weight)
        replica, start = self._replica, []
        own = replica.gradients(params, grads, settings, weight > 0) if replica else None
        if not replica or own is None:
            model = Model(params)
            start = [] if replica else [zlib.crc32(to_numpy(x).tobytes()) for x in model.arrays]
            given = model.gradients(grads)
            replica = Replica(model, grads, given, settings, weight > 0)
            own = replica.checked_gradients(given)
        ranks.signature = ranks.signature, replica.checksum, start
        shares = np.zeros(1 + len(replica.leaves))
        shares[1:][replica.own], shares[0] = 1, weight
        sums, self._replica = ranks.add(shares), replica
        total, present = float(sums[0]), np.flatnonzero(sums[1:]).tolist()
        if not (buckets := self._buckets) or not buckets.suit(replica, present):
            buckets = self._buckets = Buckets(replica, present)
        return buckets.mean(self.comm, replica, own, total / weight if weight else 1), total
