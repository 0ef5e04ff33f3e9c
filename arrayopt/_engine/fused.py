"""What the compiled back ends share: packed state, and work cut into chunks."""

import itertools
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._typing import Array
from .backend import Backend, Leaf, Runner, Store
from .passes import Pass

ALIGNMENT = 16
"""Each leaf's state starts at a multiple of this many elements."""

Slab = tuple[Array, int]
"""One field of every leaf of a store, and the aligned address at which its first leaf starts."""


class PackedStore(Store):
    """One allocation for each field, so a step needs one address for it whatever the model.

    Users see only views, and so cannot free or resize the memory that kernels write to.
    """

    __slots__ = ("offsets", "renewed")
    backend: "FusedBackend"

    def __init__(self, backend: "FusedBackend", leaves: tuple[Leaf, ...]) -> None:
        super().__init__(backend, leaves)
        padded = (-(-leaf.size // ALIGNMENT) * ALIGNMENT for leaf in leaves)
        self.offsets = [0, *itertools.accumulate(padded)]
        self.renewed: tuple[str, ...] = ()

    def slab(self, name: str) -> Slab:
        if name not in self.fields:
            self.fields[name] = self.backend.slab(self.offsets[-1], self.leaves[0], zeroed=True)
        return self.fields[name]  # type: ignore[no-any-return]

    def renew(self, name: str, *, keep_values: bool) -> Slab:
        """Give a field new memory, leaving the old to the store that this one succeeds."""
        if name in self.renewed:
            return self.slab(name)
        new = self.backend.slab(self.offsets[-1], self.leaves[0], zeroed=False)
        if keep_values:  # some leaves rest, or are written by another launch
            self.renewed += (name,)
            self.backend.copy(self._flat(new), self._flat(self.slab(name)))
        self.fields[name] = new
        return new

    def _flat(self, slab: Slab) -> Array:
        array, address = slab
        start = (address - self.backend.library.address(array)) // array.itemsize
        return array[start : start + self.offsets[-1]]

    def read(self, name: str, slot: int) -> Array:
        leaf, start = self.leaves[slot], self.offsets[slot]
        flat = self._flat(self.slab(name))[start : start + leaf.size]
        return flat.reshape(leaf.shape, order=leaf.order)

    def write(self, name: str, slot: int, array: Array) -> None:
        adopted = self.backend.library.adopt(array, self.leaves[slot].device)
        self.backend.copy(self.read(name, slot), adopted)

    def successor(self) -> Self:
        new = object.__new__(type(self))
        new.backend, new.leaves, new.offsets = self.backend, self.leaves, self.offsets
        new.fields, new.renewed = self.fields.copy(), ()
        return new


class FusedRunner(Runner):
    store: PackedStore

    def chunks(self, length: int) -> NDArray[np.int64]:
        """Rows of (table position, first element, elements, offset in the state's slabs).

        They depend only on the shapes, so neither do sums depend on who computes which.
        """
        positions, slots = np.array(self.rows, np.int64).T
        sizes = np.array([self.store.leaves[slot].size for _, slot in self.rows], np.int64)
        counts = -(-sizes // length)
        row = np.repeat(np.arange(len(sizes)), counts)
        first = (np.arange(len(row)) - (np.cumsum(counts) - counts)[row]) * length
        offsets = np.array(self.store.offsets, np.int64)[slots]
        columns = positions[row], first, np.minimum(length, sizes[row] - first), offsets[row] + first
        return np.stack(columns, axis=1)

    def slab_finder(self, step: Pass) -> Callable[[PackedStore], list[Slab]]:
        """A function that gives the memory behind each of a pass's state streams."""
        streams = [stream for stream in step.streams if stream.is_state]
        renewed = [s.name for s in streams if s.written and not self.in_place]
        kept = [s.name for s in streams if not s.written or self.in_place]
        partial = len(self.rows) < len(self.store.leaves)

        def find(store: PackedStore) -> list[Slab]:
            slabs = list(map(store.slab, kept))
            for name in renewed:
                slabs.append(store.renew(name, keep_values=partial))
            return slabs

        return find


class FusedBackend(Backend):
    def store(self, leaves: tuple[Leaf, ...]) -> Store:
        return PackedStore(self, leaves)

    @abstractmethod
    def slab(self, size: int, like: Leaf, *, zeroed: bool) -> Slab: ...

    def can_run_on(self, array: Any, leaf: Leaf) -> bool:
        dense = array.flags.f_contiguous if leaf.order == "F" else array.flags.c_contiguous
        aligned = self.library.address(array) % array.itemsize == 0
        return bool(array.dtype == leaf.dtype and dense and aligned)

    def duplicate(self, array: Array, leaf: Leaf) -> Array:
        new = self.empty(leaf)
        self.copy(new, array)
        return new
