"""A step across the ranks of an mpi4py communicator."""

import copy
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays.compaction import checked_dense
from .._arrays.dtypes import state_dtype
from .._arrays.leaves import Model
from .._arrays.libraries import to_numpy
from .._arrays.types import Tree
from .._policy.policy import Policy
from .._policy.ranges import NOT_NEGATIVE
from .._policy.settings import settings_of
from .._state.commit import signals_deferred
from .._state.state import State
from .modes import Mode
from .ranks import Ranks
from .step import FLUSH, take_step

BUCKET_BYTES = 1 << 26


class Parallel:
    def __init__(self, comm: Any, kind: str) -> None:
        if not hasattr(comm, "Allreduce"):
            raise TypeError(f"parallel={kind!r} needs comm=, an mpi4py communicator")
        self.comm, self.kind = comm, kind
        self._buckets: dict[str, NDArray[Any]] = {}
        self._has_compared_replicas = False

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
        model, settings = Model(params), settings_of(policy)
        weight = NOT_NEGATIVE.read("weight", weight)
        library, given = model.library, model.gradients(grads)
        own: dict[int, Any] = {}
        for i, group in enumerate(settings.assign(model.paths, model.given)):
            if weight and given[i] is not None and not settings.groups[group].static.frozen:
                own[i] = checked_dense(library, model.leaves[i], given[i])
        start = [] if self._has_compared_replicas else model.arrays
        checksums = [zlib.crc32(to_numpy(x).tobytes()) for x in start]
        ranks.signature = ranks.signature, [leaf[:3] for leaf in model.leaves], checksums
        sums = ranks.add([weight, *(i in own for i in range(len(given)))])
        total, present = float(sums[0]), np.flatnonzero(sums[1:]).tolist()
        self._has_compared_replicas = True

        means: list[Any] = [None] * len(given)
        for dtype in sorted({state_dtype(model.leaves[i].dtype) for i in present}):
            members = [i for i in present if state_dtype(model.leaves[i].dtype) == dtype]
            ends = np.cumsum([model.leaves[i].size for i in members])
            if len(self._buckets.get(dtype, ())) < 2 * ends[-1] + 1:
                self._buckets[dtype] = np.empty(2 * ends[-1] + 1, dtype)
            sent, summed = self._buckets[dtype][: 2 * ends[-1]].reshape(2, -1)
            with np.errstate(all="ignore"):  # the step's own check reports what is not finite
                for i, part, mean in zip(
                    members, *(np.split(a, ends[:-1]) for a in (sent, summed)), strict=True
                ):
                    leaf = model.leaves[i]
                    part.reshape(leaf.shape)[...] = to_numpy(own[i]) if i in own else 0
                    means[i] = mean.reshape(leaf.shape)
                sent /= total / weight if weight else 1
            length = BUCKET_BYTES // sent.itemsize
            for first in range(0, len(sent), length):
                self.comm.Allreduce(sent[first : first + length], summed[first : first + length])
        adopted = (
            None if mean is None else library.adopt(mean, leaf.device)
            for mean, leaf in zip(means, model.leaves, strict=True)
        )
        return model.structure.unflatten(adopted), total
