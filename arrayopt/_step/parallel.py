"""A step across the ranks of an mpi4py communicator."""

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
from .._policy.settings import settings_of
from .._state.commit import signals_deferred
from .._state.state import State
from .checks import Mode
from .ranks import Ranks
from .step import take_step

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
        mode: Mode, backend: str | None, lr: float | None,
    ) -> Tree:  # fmt: skip
        ranks = Ranks(self.comm, self.kind == "sharded", state.t)
        with signals_deferred():  # or one rank would leave a step that the others take
            try:
                if not ranks.is_sharded:
                    grads = self._averaged(ranks, policy, params, grads)
                return take_step(policy, params, grads, state, mode, backend, lr, ranks)
            except Exception as error:
                ranks.fail(error)
                raise

    def _averaged(self, ranks: Ranks, policy: Policy, params: Tree, grads: Tree) -> Tree:
        """The mean over the ranks. A gradient that is None on only some counts there as zero."""
        model, settings = Model(params), settings_of(policy)
        library, given = model.library, model.gradients(grads)
        own: dict[int, Any] = {}
        for i, group in enumerate(settings.assign(model.paths)):
            if given[i] is not None and not settings.groups[group].static.frozen:
                own[i] = checked_dense(library, model.leaves[i], given[i])
        start = [] if self._has_compared_replicas else model.arrays
        checksums = [zlib.crc32(to_numpy(x).tobytes()) for x in start]
        ranks.signature = ranks.signature, [leaf[:3] for leaf in model.leaves], checksums
        present = np.flatnonzero(ranks.add([i in own for i in range(len(given))])).tolist()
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
                sent /= self.comm.size
            length = BUCKET_BYTES // sent.itemsize
            for first in range(0, len(sent), length):
                self.comm.Allreduce(sent[first : first + length], summed[first : first + length])
        return model.structure.unflatten(
            None if mean is None else library.adopt(mean, leaf.device)
            for mean, leaf in zip(means, model.leaves, strict=True)
        )
