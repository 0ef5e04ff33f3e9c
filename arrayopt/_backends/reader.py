"""Telling whether a step's arrays still look like those that were checked."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays.libraries import Library
from .._arrays.types import Array

SAME, MOVED, GAPS, CHANGED = 0, 1, 2, 4
"""The bits of a verdict: overlaps need checking afresh; an array is None; all needs checking."""


class Watch(NamedTuple):
    """An array whose place in memory matters: its bytes run from `low` to `high` of its address."""

    is_parameter: bool
    low: int
    high: int


class Expected(NamedTuple):
    kind: type
    header: Any
    may_be_none: bool = False
    watch: Watch | None = None


class Reader:
    """Compares arrays with what is expected of them, and notes their addresses.

    Where None is expected, only None will do. An array that is missing gets the address 0.
    """

    def __init__(
        self,
        library: Library,
        expected: Sequence[Expected | None],
        addresses: NDArray[np.int64],
        notes_every_address: bool,
    ) -> None:
        self._library, self._expected, self._addresses = library, expected, addresses
        self._notes_every_address = notes_every_address
        self._expect([type(None) if each is None else each.kind for each in expected])

    def _expect(self, kinds: list[type]) -> None:
        """Prepare for arrays of these types, some of which may be missing."""
        self._kinds, self._present = kinds, [kind is not type(None) for kind in kinds]
        found = [
            e if there else None for e, there in zip(self._expected, self._present, strict=True)
        ]
        self._headers = [each.header for each in found if each]
        self._addressed = [bool(e and (self._notes_every_address or e.watch)) for e in found]
        self._mask = np.array(self._addressed)
        self._verdict = MOVED * any(self._addressed) | GAPS * (found != list(self._expected))
        self._addresses[:] = 0

    def read(self, arrays: list[Array]) -> int:
        if (kinds := list(map(type, arrays))) != self._kinds:
            if len(kinds) != len(self._kinds) or not all(map(_allows, self._expected, kinds)):
                return CHANGED
            self._expect(kinds)
        if list(map(self._library.header, compress(arrays, self._present))) != self._headers:
            return CHANGED
        found = list(map(self._library.address, compress(arrays, self._addressed)))
        self._addresses[self._mask] = found
        return self._verdict

    def approve(self, starts: list[int], ends: list[int]) -> None:
        """Note that the parameters last read are disjoint, and lie within these ranges."""


def _allows(expected: Expected | None, kind: type) -> bool:
    if kind is type(None):
        return expected is None or expected.may_be_none
    return expected is not None and kind is expected.kind
