"""Small leaves of one shape as one array, so that matrix work takes few launches for them all."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._arrays.types import Array
from .packed import PackedStore
from .store import Store

LARGEST_TO_STACK = 1 << 14
"""For a larger leaf, the copies would cost more than the launches that they save."""


class Stacks:
    """They are gathered from a slab, and scattered back, by one array of positions."""

    def __init__(self, scratch: Store) -> None:
        self._scratch = scratch
        self._positions = functools.lru_cache(32)(functools.partial(_positions, scratch))

    def kind(self, slot: int) -> object:
        """Leaves of one kind can be stacked."""
        leaf = self._scratch.leaves[slot]
        is_plain = isinstance(self._scratch, PackedStore) and (leaf.parts, leaf.order) == (1, "C")
        return leaf.shape if is_plain and 0 < leaf.size <= LARGEST_TO_STACK else slot

    def read(self, name: str, slots: Sequence[int]) -> Array:
        return self._scratch.readable(name).take(self._positions(tuple(slots)))

    def write(self, name: str, slots: Sequence[int], stack: Array) -> None:
        self._scratch.writable(name)[self._positions(tuple(slots))] = stack


def _positions(scratch: Any, slots: Iterable[int]) -> Array:
    leaves = [(scratch.offsets[slot], scratch.leaves[slot]) for slot in slots]
    each = [start + np.arange(leaf.size).reshape(leaf.shape) for start, leaf in leaves]
    return scratch.library.adopt(np.stack(each), scratch.device)
