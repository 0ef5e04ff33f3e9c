"""What the compiled back ends share: packed state, and work cut into chunks."""

import itertools
import math
import operator
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from .._arrays import bits
from .._arrays.dtypes import state_dtype
from .._arrays.fields import Extent, StateField
from .._arrays.leaves import Leaf
from .._arrays.libraries import Library, to_numpy
from .._arrays.random import leaf_key
from .._arrays.types import Array, Indices, Write
from .._tracing.passes import FACTORS, Pass, Place
from .backend import Members, Runner
from .store import ALIGNMENT, Fields, Memory, Store


class Chunk[T](NamedTuple):
    """The part of a leaf that one thread or CUDA block takes, counted in real numbers."""

    leaf: T
    """Its position in the table."""
    slot: T
    first: T
    length: T
    offset: T
    """Where `first` is in the slabs."""
    key: T
    """The leaf's, for random numbers."""
    row: T
    """Where its factor is, among those for the rows of an `Outer`."""
    column: T
    """Where it starts among the factors for the columns, or in a row-sparse gradient."""

    def start(self, place: Place) -> T:
        """Where the chunk starts in a stream."""
        return {
            Place.VECTOR: self.slot,
            Place.ROW_FACTORS: self.row,
            Place.COLUMN_FACTORS: self.column,
            Place.CALLER: self.first,
            Place.ROWS: self.column,
        }.get(place, self.offset)


SLOT, LENGTH = map(Chunk._fields.index, ("slot", "length"))
"""Columns of a table with a row for each chunk."""


class PackedStore(Store, ABC):
    """A field with a number for each element is one *slab*, so a pass needs one address for it.

    Users see only views, and so cannot free or resize the memory that kernels write to.
    """

    is_packed = True

    def __init__(
        self, library: Library, vectors: Library, leaves: tuple[Leaf, ...], fields: Fields
    ) -> None:
        super().__init__(library, vectors, leaves, fields)
        self.sizes = [math.prod(leaf.shape) for leaf in self.leaves]
        self.offsets = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in self.sizes)]
        self.dtype = np.dtype(state_dtype(self.leaves[0].dtype))

    @abstractmethod
    def allocate(self, dtype: np.dtype[Any], zeroed: bool) -> Array: ...

    def new_slab(self, field: StateField, zeroed: bool) -> Array:
        return self.allocate(np.dtype(np.uint16) if field.is_narrow else self.dtype, zeroed)

    def _zeros(self, field: StateField) -> Memory:
        is_slab = field.extent is Extent.ELEMENTS
        return self.new_slab(field, zeroed=True) if is_slab else super()._zeros(field)

    def _copy(self, name: str) -> Memory:
        if (field := self.field(name)).extent is not Extent.ELEMENTS:
            return super()._copy(name)
        slab = self.new_slab(field, zeroed=False)
        slab[...] = self.memory[name]
        return slab

    def read(self, name: str, slot: int) -> Array:
        if (field := self.field(name)).extent is not Extent.ELEMENTS:
            return super().read(name, slot)
        if not field.is_narrow:
            return self._view(name, slot)
        copy = bits.unpacked(to_numpy(self._view(name, slot)))
        copy.flags.writeable = False  # as a write would be lost
        return self.library.adopt(copy, self.device)

    def _fill(self, name: str, slot: int, array: Array) -> None:
        if self.field(name).is_narrow:
            self._view(name, slot)[...] = self.library.adopt(bits.packed(array), self.device)
        else:
            super()._fill(name, slot, array)

    def _view(self, name: str, slot: int) -> Array:
        leaf, start = self.leaves[slot], self.offsets[slot]
        flat = self.readable(name)[start : start + self.sizes[slot]]
        return flat.reshape(leaf.shape, order=leaf.order)


class PackedRunner(Runner):
    store: PackedStore
    shortest_chunk: int
    longest_chunk: int
    chunks_wanted: int

    @cached_property
    def chunks(self) -> Indices:
        """They depend only on the shapes, so neither do sums depend on who computes which."""
        store, parts, numbers = self.store, self.like.parts, list[int]()
        length = self._chunk_length
        for slot, leaf in enumerate(self.leaves):
            size, offset = parts * store.sizes[slot], parts * store.offsets[slot]
            key = leaf_key(store.leaves[slot].path)
            for first in range(0, size, length):
                count = min(length, size - first)
                numbers += Chunk(leaf, slot, first, count, offset + first, key, 0, 0)
        return np.array(numbers, np.int64).reshape(-1, len(Chunk._fields))

    @property
    def _chunk_length(self) -> int:
        length = 1 << (self.like.parts * sum(self.store.sizes) // self.chunks_wanted).bit_length()
        return min(max(length, self.shortest_chunk), self.longest_chunk)

    def chunks_of(self, step: Pass) -> Indices:
        return self._chunks_within_rows if step.reads_factors else self.chunks

    @cached_property
    def _chunks_within_rows(self) -> Indices:
        tables, store, parts, length = [], self.store, self.like.parts, self._chunk_length
        by_row, by_column = (cast(PackedStore, self.scratch_for(place)) for place in FACTORS)
        for slot, leaf in enumerate(self.leaves):
            shape, rows = store.leaves[slot].shape, np.arange(by_row.sizes[slot])[:, None]
            is_matrix = bool(by_row.leaves[slot].shape)
            height, width = shape[-2:] if is_matrix else (1, parts * store.sizes[slot])
            first = rows * width + (start := np.arange(0, width, length))
            chunks = Chunk(
                leaf, slot, first, np.minimum(length, width - start),
                parts * store.offsets[slot] + first, leaf_key(store.leaves[slot].path),
                parts * by_row.offsets[slot] + rows,
                parts * by_column.offsets[slot] + rows // height * width + start,
            )  # fmt: skip
            tables.append(_as_table(chunks, first.shape))
        return np.concatenate(tables)

    def selected(self, members: Members) -> Indices:
        """A chunk for each row that this step's sparse gradients have. Its passes share them."""
        if (key := (id(self), members)) not in self.table.selected_chunks:
            self.table.selected_chunks[key] = self._selected(members)
        return self.table.selected_chunks[key]

    def _selected(self, members: Members) -> Indices:
        tables, store, parts = [], self.store, self.like.parts
        for slot in members.rows:
            leaf, width = self.leaves[slot], parts * math.prod(store.leaves[slot].shape[1:])
            rows = np.arange(len(first := self.table.selections[leaf] * width))
            offset, key = first + parts * store.offsets[slot], leaf_key(store.leaves[slot].path)
            chunks = Chunk(leaf, slot, first, width, offset, key, 0, rows * width)
            tables.append(_as_table(chunks, rows.shape))
        return np.concatenate(tables)

    def slabs(self, step: Pass, members: Members | None = None) -> tuple[list[Array], list[Write]]:
        """The memory behind a pass's streams of state and scratch, and how the store takes it."""
        store, (read, written, scratch, _), writes = self.store, step.names, []
        slabs = list(map(store.readable, read))
        renews = not self.in_place and members and members.is_everyone and not step.is_sparse
        for name in written:
            if renews:  # every element is written, so nothing need be copied
                slabs.append(store.new_slab(store.field(name), zeroed=False))
                writes.append((operator.setitem, store.memory, name, slabs[-1]))
            else:
                slabs.append(store.writable(name))
        for place, name in scratch:
            slabs.append(self.scratch_for(place).readable(name))
        return slabs, writes


def _as_table(chunks: Chunk[Any], shape: tuple[int, ...]) -> Indices:
    """From fields that broadcast to a shape with an entry for each chunk."""
    table = np.empty((*shape, len(chunks)), np.int64)
    for i, field in enumerate(chunks):
        table[..., i] = field
    return table.reshape(-1, len(chunks))
