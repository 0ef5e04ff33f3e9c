"""Steps across the ranks of an mpi4py communicator."""

import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import leaves as _leaves
from .._arrays.compaction import checked_dense
from .._arrays.dtypes import state_dtype
from .._arrays.errors import NonFiniteError
from .._arrays.libraries import to_numpy
from .._arrays.types import Tree
from .._policy.policy import Policy
from .._policy.settings import settings_of
from .._state.state import State
from .._tracing.program import Prepared, Refused
from .modes import Mode
from .recipe import BAD_GRADIENT
from .step import take_step

INLINE_VALUES = 62
"""What a meeting carries itself. More takes a second allreduce."""
BUCKET_BYTES = 1 << 26
_SKIP = "skip"


class Ranks:
    """Ranks meet in allreduces of one fixed size.

    So a rank that fails anywhere before the write goes to just one more meeting, which is the
    next that the others reach, and all of them then raise.
    """

    def __init__(self, comm: Any, parallel: str) -> None:
        if not hasattr(comm, "Allreduce"):
            raise TypeError(f"parallel={parallel!r} needs comm=, an mpi4py communicator")
        self.comm, self.parallel, self.is_sharded = comm, parallel, parallel == "sharded"
        self._buckets: dict[str, NDArray[Any]] = {}
        self._has_compared_replicas = False
        self._signature: Any = None
        """What every rank must agree on at the next meeting."""

    def take_step(
        self, policy: Policy, params: Tree, grads: Tree, state: State, mode: Mode, *rest: Any
    ) -> Tree:
        self._is_settled, self._signature = False, state.t
        self._answers: list[NDArray[np.float64]] = []
        state.ranks = self
        try:
            if not self.is_sharded:
                grads = self._averaged(policy, params, grads)
            return take_step(policy, params, grads, state, mode, *rest)
        except Exception as error:
            if not self._is_settled:
                self._meet([], failure=error)
            raise

    # What a plan calls.

    def begin(self, signature: Any) -> None:
        """A step that reaches a new branch begins again, and is then told what it was before."""
        self._signature, self._asked = signature, 0

    def add(self, values: Any) -> NDArray[np.float64]:
        if self._asked == len(self._answers):
            self._answers.append(self._meet(values))
        self._asked += 1
        return self._answers[self._asked - 1]

    def norms(self, values: Any) -> Any:
        """Of whole arrays, from those of each rank's pieces."""
        own = np.asarray(values, np.float64)
        with np.errstate(all="ignore"):  # one of the three scales keeps each square in range
            scales = np.array([[2.0**600], [1], [2.0**-600]])
            tiny, plain, huge = (
                np.sqrt(self.add(np.ravel((scales * own) ** 2)).reshape(3, -1)) / scales
            )
            return np.where(plain == math.inf, huge, np.where(plain < 1e-150, tiny, plain))

    def confirm(self, writes: list[Prepared]) -> list[Prepared]:
        """The last meeting before the write. The first write gets the whole gradient's norm."""
        norms = [results[1] for _, _, results in writes]
        whole = float(self.norms([math.hypot(*filter(None, norms))])[0])
        self._is_settled = True
        if not self.is_sharded or None in norms:
            return writes
        return [
            (write, arguments, (scalars, 0.0 if i else whole))
            for i, (write, arguments, (scalars, _)) in enumerate(writes)
        ]

    def skip(self) -> None:
        if not self._is_settled:
            self._meet([], failure=_SKIP)

    # Meetings.

    def _meet(self, values: Sequence[float], failure: Any = None) -> NDArray[np.float64]:
        """Add `values` over the ranks, unless one of them has failed."""
        own = np.zeros(2 + max(INLINE_VALUES, len(values)))
        own[:2] = failure is not None, zlib.crc32(repr((self._signature, len(values))).encode())
        own[2 : 2 + len(values)] = values
        total, cut = np.empty_like(own), 2 + INLINE_VALUES
        self.comm.Allreduce(own[:cut], total[:cut])
        if total[0]:
            self._share_failure(failure)
        elif total[1] != own[1] * self.comm.size:
            self._is_settled = True
            raise ValueError(
                "the ranks disagree on the step count, the policy, the paths or dtypes, or "
                + (
                    "which gradients are None"
                    if self.is_sharded
                    else "the shapes or the starting values"
                )
            )
        elif len(own) > cut:
            self.comm.Allreduce(own[cut:], total[cut:])
        return total[2 : 2 + len(values)]

    def _share_failure(self, own: Any) -> None:
        """Raise another rank's error. A rank with an error of its own raises that itself."""
        self._is_settled, is_error = True, isinstance(own, Exception)
        kinds = (NonFiniteError, ValueError, TypeError, RuntimeError)
        kind = next((kind for kind in kinds if isinstance(own, kind)), RuntimeError)
        errors = self.comm.allgather((kind, str(own)) if is_error else None)
        for rank, error in enumerate([] if is_error else errors):
            if error:
                raise error[0](f"on rank {rank}: {error[1]}")
        if own is None:
            raise Refused(BAD_GRADIENT)

    def _averaged(self, policy: Policy, params: Tree, grads: Tree) -> Tree:
        """The mean over the ranks. A gradient that is None on only some counts there as zero."""
        model, settings = _leaves.Model(params), settings_of(policy)
        library, given = model.library, model.gradients(grads)
        own: dict[int, Any] = {}
        for i, group in enumerate(settings.assign(model.paths)):
            if given[i] is not None and not settings.groups[group].frozen:
                own[i] = checked_dense(library, model.leaves[i], given[i])
        start = [] if self._has_compared_replicas else model.arrays
        checksums = [zlib.crc32(to_numpy(x).tobytes()) for x in start]
        self._signature = self._signature, [leaf[:3] for leaf in model.leaves], checksums
        present = np.flatnonzero(self._meet([i in own for i in range(len(given))])).tolist()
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
