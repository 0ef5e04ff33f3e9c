"""The gradients of a data-parallel step, packed so that few allreduces carry them all."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.compaction import checked_dense
from .._arrays.dtypes import state_dtype
from .._arrays.leaves import Model
from .._arrays.libraries import NUMPY, to_numpy
from .._arrays.trees import pair_flattener
from .._arrays.types import Array, Tree
from .._policy.settings import Settings

BUCKET_BYTES = 1 << 26


class Replica:
    """One rank's model, checked in full. Later calls that look the same need no such check."""

    def __init__(
        self, model: Model, grads: Tree, given: list[Any], settings: Settings, has_weight: bool
    ) -> None:
        """`given` has each leaf's entry of `grads`."""
        self.library, self.leaves, self.structure = model.library, model.leaves, model.structure
        self.checksum = zlib.crc32(repr([leaf[:3] for leaf in model.leaves]).encode())
        self._case = settings.key, has_weight
        self.own = [
            i
            for i, group in enumerate(settings.assign(model.paths, model.given))
            if has_weight and given[i] is not None and not settings.groups[group].static.frozen
        ]
        """The leaves that have a gradient here."""
        self._flatten = pair_flattener(model.structure, model.paths, grads)
        self._headers = None if model.has_labels else _headers([*model.given, *given])

    def checked_gradients(self, given: list[Any]) -> dict[int, Array]:
        return {
            i: to_numpy(checked_dense(self.library, self.leaves[i], given[i])) for i in self.own
        }

    def gradients(
        self, params: Tree, grads: Tree, settings: Settings, has_weight: bool
    ) -> dict[int, Array] | None:
        """None unless these are NumPy's plain arrays, and like those that were checked."""
        try:
            both = self._flatten((params, grads))
        except TypeError, ValueError:
            return None
        if not self._headers or (self._case, self._headers) != (
            (settings.key, has_weight), _headers(both)
        ):  # fmt: skip
            return None
        return {i: both[len(self.leaves) + i] for i in self.own}


def _headers(arrays: list[Any]) -> list[object] | None:
    if not set(map(type, arrays)) <= {np.ndarray, type(None)}:
        return None
    return [None if each is None else (each.shape, each.dtype) for each in arrays]


class Buckets:
    """For the leaves that have a gradient on any rank."""

    def __init__(self, replica: Replica, present: Sequence[int]) -> None:
        self._case, leaves = (replica.checksum, present), replica.leaves
        self._memory: list[Array] = []
        self._sent: dict[int, Array] = {}
        self._means: list[Array] = [None] * len(leaves)
        for dtype in sorted({state_dtype(leaves[i].dtype) for i in present}):
            members = [i for i in present if state_dtype(leaves[i].dtype) == dtype]
            memory, start = np.empty((2, sum(leaves[i].size for i in members)), dtype), 0
            self._memory.append(memory)
            for i in members:
                parts = memory[:, start : (start := start + leaves[i].size)]
                self._sent[i], self._means[i] = (part.reshape(leaves[i].shape) for part in parts)

    def suit(self, replica: Replica, present: Sequence[int]) -> bool:
        return self._case == (replica.checksum, present)

    @np.errstate(all="ignore")  # the step's own check reports what is not finite
    def mean(self, comm: Any, replica: Replica, own: dict[int, Array], divisor: float) -> Tree:
        """The sum over the ranks of their gradients, each over its own divisor."""
        for i, part in self._sent.items():
            part[...] = own.get(i, 0)
        for sent, summed in self._memory:
            sent /= divisor
            length = BUCKET_BYTES // sent.itemsize
            for first in range(0, len(sent), length):
                comm.Allreduce(sent[first : first + length], summed[first : first + length])
        library, means = replica.library, self._means
        if library is not NUMPY:
            means = [
                None if mean is None else library.adopt(mean, leaf.device)
                for mean, leaf in zip(means, replica.leaves, strict=True)
            ]
        return replica.structure.unflatten(means)
