"""The memory through which passes and array functions hand each other elements."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.dtypes import from_pairs, precision, to_pairs
from .._arrays.fields import Outer
from .._arrays.leaves import Leaf
from .._arrays.types import Array
from .store import ALIGNMENT, Store

LARGEST_TO_STACK = 1 << 14
"""For a larger leaf, the copies would cost more than the calls that they save."""


class Scratch:
    """Small leaves of one shape may be read and written together, stacked along a first axis."""

    def __init__(self, like: Store, leaves: Sequence[Leaf]) -> None:
        self.store = store = type(like)(like.library, like.vectors, tuple(leaves), {})
        self.kinds = [
            leaf.shape if store.is_packed and _is_plain(leaf) and not _is_large(leaf) else slot
            for slot, leaf in enumerate(leaves)
        ]
        """Leaves of one kind can be stacked."""
        self._is_complex = leaves[0].parts == 2
        self._view = functools.cache(store.read) if store.is_packed else store.read
        self._lines = functools.lru_cache(32)(functools.partial(_lines, store))

    def read(self, name: str, slots: Sequence[int]) -> Array:
        """One leaf, or a stack of several. A complex number's parts are along a last axis."""
        if len(slots) > 1:
            slab = self.store.readable(name).reshape((-1, ALIGNMENT))
            return self._unpadded(slab.take(self._lines(tuple(slots)), axis=0), slots)
        array = self._view(name, slots[0])
        if self.store.is_packed:
            array = array[...]  # a new object, which the function may reshape
        return to_pairs(self.store.library.xp, array) if self._is_complex else array

    def write(self, name: str, slots: Sequence[int], value: Array) -> None:
        """The value broadcasts to one leaf, or to a stack of several."""
        store, library, leaf = self.store, self.store.library, self.store.leaves[slots[0]]
        if len(slots) > 1:
            slab, lines = store.writable(name).reshape((-1, ALIGNMENT)), self._lines(tuple(slots))
            padded = library.full((len(lines), ALIGNMENT), 0.0, slab.dtype.name, store.device)
            self._unpadded(padded, slots)[...] = value
            slab[lines] = padded
            return
        if store.is_packed and not self._is_complex:
            view = self._view(name, slots[0])
            if type(value) is type(view) and value.shape == leaf.shape:
                view[...] = value
                return
        if value.shape != (shape := (*leaf.shape, 2) if self._is_complex else leaf.shape):
            value = library.xp.broadcast_to(value, shape)
        if self._is_complex:
            value = from_pairs(library.xp, value, library.dtype(leaf.dtype))
        store.write(name, slots[0], value)

    def _unpadded(self, lines: Array, slots: Sequence[int]) -> Array:
        leaf = self.store.leaves[slots[0]]
        return lines.reshape((len(slots), -1))[:, : leaf.size].reshape((-1, *leaf.shape))


class Factors:
    """Holds an `Outer`. A pass multiplies an entry of `rows` by a run of entries of `columns`.

    That pays only for a matrix with long rows. Any other leaf is one row, whose factor is 1.
    """

    def __init__(self, like: Store, shortest_row: float) -> None:
        rows, columns = [], []
        for leaf in like.leaves:
            shape = leaf.shape
            if len(shape) > 1 and shape[-1] >= shortest_row and _is_plain(leaf) and _is_large(leaf):
                rows.append(leaf._replace(shape=(*shape[:-1], 1)))
                columns.append(leaf._replace(shape=(*shape[:-2], 1, shape[-1])))
            else:
                rows.append(leaf._replace(shape=()))
                columns.append(leaf)
        self.rows, self.columns = Scratch(like, rows), Scratch(like, columns)
        self._has_ones = set[str]()

    def write(self, name: str, slots: Sequence[int], value: Outer) -> None:
        store = self.rows.store
        if store.leaves[slots[0]].shape:
            self.rows.write(name, slots, value.rows)
            return self.columns.write(name, slots, value.columns)
        self.columns.write(name, slots, value.rows * value.columns)
        if name not in self._has_ones:
            one = store.library.full((), 1.0, precision(store.leaves[0].dtype), store.device)
            for slot in (slot for slot, leaf in enumerate(store.leaves) if not leaf.shape):
                self.rows.write(name, [slot], one)
            self._has_ones.add(name)


def _is_plain(leaf: Leaf) -> bool:
    return (leaf.parts, leaf.order) == (1, "C") and leaf.size > 0


def _is_large(leaf: Leaf) -> bool:
    return leaf.size > LARGEST_TO_STACK


def _lines(store: Any, slots: Sequence[int]) -> Array:
    """Where these leaves are in a slab that is cut into lines of `ALIGNMENT` elements."""
    count = math.ceil(store.leaves[slots[0]].size / ALIGNMENT)
    starts = np.array([store.offsets[slot] // ALIGNMENT for slot in slots])
    return store.library.adopt((starts[:, None] + np.arange(count)).ravel(), store.device)
