"""What the compiled back ends share: packed state, and work cut into chunks."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._arrays.dtypes import state_dtype
from .._arrays.types import Array
from .._policy.math import Extent
from .._tracing.passes import Pass
from .backend import Backend, Leaf, Store
from .runner import Runner

ALIGNMENT = 16
"""Each leaf's state starts at a multiple of this many elements."""

Slab = Array
"""One field of every leaf of a store. The first leaf starts at its first aligned address."""


class PackedStore(Store):
    """One allocation for each field, so a step needs one address for it whatever the model.

    Users see only views, and so cannot free or resize the memory that kernels write to.
    """

    __slots__ = ("new_slab", "offsets", "renewed")
    backend: "FusedBackend"

    def __init__(
        self, backend: "FusedBackend", leaves: tuple[Leaf, ...], extents: Mapping[str, Extent]
    ) -> None:
        super().__init__(backend, leaves, extents)
        padded = (-(-leaf.size // ALIGNMENT) * ALIGNMENT for leaf in leaves)
        self.offsets = [0, *itertools.accumulate(padded)]
        like = leaves[0]._replace(dtype=state_dtype(leaves[0].dtype))
        self.new_slab = backend.slab_maker(self.offsets[-1], like)
        self.renewed: tuple[str, ...] = ()

    def slab(self, name: str) -> Slab:
        if name not in self.fields:
            self.fields[name] = self.new_slab(zeroed=True)
        return self.fields[name]

    def own_copy(self, name: str) -> Slab:
        """Copy a field, once, leaving the old memory to the store that this one succeeds."""
        if name not in self.renewed:
            new = self.new_slab()
            self.backend.copy(self._flat(new), self._flat(self.slab(name)))
            self.fields[name] = new
            self.renewed += (name,)
        return self.slab(name)

    def _flat(self, slab: Slab) -> Array:
        start = -self.backend.address(slab) % self.backend.slab_alignment // slab.itemsize
        return slab[start : start + self.offsets[-1]]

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
        new.extents = self.extents
        new.fields, new.new_slab, new.renewed = self.fields.copy(), self.new_slab, ()
        return new


class FusedRunner(Runner):
    store: PackedStore

    @cached_property
    def size(self) -> int:
        """In real numbers, as are the chunks."""
        leaves = self.store.leaves
        return leaves[0].parts * sum(leaves[slot].size for _, slot in self.rows)

    def chunks(self, shortest: int, longest: int, wanted: int) -> NDArray[np.int64]:
        """Rows of (table position, first element, elements, offset in the slabs, row, first in g).

        They depend only on the shapes, so neither do sums depend on who computes which.
        """
        length = min(max(1 << (self.size // wanted).bit_length(), shortest), longest)
        positions, slots = np.array(self.rows, np.int64).T
        leaves, parts = self.store.leaves, self.store.leaves[0].parts
        sizes = parts * np.array([leaves[slot].size for _, slot in self.rows], np.int64)
        counts = -(-sizes // length)
        row = np.repeat(np.arange(len(sizes)), counts)
        first = (np.arange(len(row)) - (np.cumsum(counts) - counts)[row]) * length
        offsets = parts * np.array(self.store.offsets, np.int64)[slots]
        columns = (
            positions[row],
            first,
            np.minimum(length, sizes[row] - first),
            offsets[row] + first,
            row,
            first,
        )
        return np.stack(columns, axis=1)

    def selected_chunks(self) -> NDArray[np.int64]:
        """A chunk for each row of the table that this step's sparse gradient has."""
        [(position, slot)], selection, parts = self.rows, self.selection, self.like.parts
        width = parts * math.prod(self.store.leaves[slot].shape[1:])
        chunks = np.empty((len(selection), 6), np.int64)
        chunks[:] = position, 0, width, 0, 0, 0
        chunks[:, 1] = selection * width
        chunks[:, 3] = chunks[:, 1] + parts * self.store.offsets[slot]
        chunks[:, 5] = np.arange(len(selection)) * width
        return chunks

    def slab_finder(self, step: Pass) -> Callable[[], list[Slab]]:
        """A function that gives the memory behind a pass's streams of state and scratch."""
        streams = [stream for stream in step.streams if stream.kind == "state"]
        scratch = [self.scratch.slab(s.name) for s in step.streams if s.kind == "scratch"]
        renewed = [s.name for s in streams if s.written and not self.in_place]
        kept = [s.name for s in streams if not s.written or self.in_place]
        writes_all = len(self.rows) == len(self.store.leaves) and not self.is_sparse

        def find() -> list[Slab]:
            store, fields, slabs = self.store, self.store.fields, []
            for name in kept:
                slabs.append(fields[name] if name in fields else store.slab(name))
            for name in renewed:
                fields[name] = slab = store.new_slab() if writes_all else store.own_copy(name)
                slabs.append(slab)
            return slabs + scratch

        return find


class FusedBackend(Backend):
    writes_by_address = True
    slab_alignment = 1
    """In bytes, where the allocator's own is not enough."""

    def store(self, leaves: tuple[Leaf, ...], extents: Mapping[str, Extent]) -> Store:
        return PackedStore(self, leaves, extents)

    @abstractmethod
    def slab_maker(self, size: int, like: Leaf) -> Callable[..., Slab]:
        """A function that allocates a slab, and takes `zeroed=False`."""

    def address(self, array: Array) -> int:
        return self.library.address(array)

    def can_run_on(self, array: Any, leaf: Leaf) -> bool:
        dense = array.flags.f_contiguous if leaf.order == "F" else array.flags.c_contiguous
        aligned = self.address(array) % array.itemsize == 0
        return bool(array.dtype == leaf.dtype and dense and aligned)

    def duplicate(self, array: Array, leaf: Leaf) -> Array:
        new = self.empty(leaf)
        self.copy(new, array)
        return new
