"""Telling whether a step's arrays still look like those that were checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from .._arrays.libraries import Library
from .._arrays.overlap import NOWHERE, Footprint, Overlaps
from .._arrays.types import Array, Indices

SAME, MOVED, MAY_OVERLAP, MISSING, CHANGED = 0, 1, 2, 4, 8
"""The bits of a verdict: a parameter is at a new address; another array may share memory with a
parameter; a gradient is None; everything must be checked again."""

type Read = Callable[[list[Array]], int]
"""Compares arrays with what is expected of them, notes their addresses, and gives a verdict."""


@dataclass(eq=False, slots=True)
class Expected:
    """Of one array. Where None takes its place, only None will do."""

    kind: type
    header: tuple[Any, ...]
    may_be_none: bool = False
    is_parameter: bool = False
    footprint: Footprint = NOWHERE
    """Given where sharing memory with a parameter matters."""


class Reader:
    """An array that is missing gets the address 0."""

    def __init__(
        self,
        library: Library,
        expected: Sequence[Expected | None],
        addresses: Indices,
        overlaps: Overlaps,
        notes_every_address: bool,
    ) -> None:
        self._library, self._expected, self._addresses = library, expected, addresses
        self._overlaps, self._notes_every_address = overlaps, notes_every_address
        self._is_watching = any(each and each.footprint is not NOWHERE for each in expected)
        self._kinds: list[type] = []

    def _expect(self, kinds: list[type]) -> None:
        """Prepare for arrays of these types, some of which may be missing."""
        self._kinds, self._present = [], [kind is not type(None) for kind in kinds]
        pairs = zip(self._expected, self._present, strict=True)
        found = [each if is_present else None for each, is_present in pairs]
        self._headers = [each.header for each in found if each]
        self._addressed = [
            bool(e and (self._notes_every_address or e.footprint is not NOWHERE)) for e in found
        ]
        self._mask = np.array(self._addressed)
        self._verdict = MAY_OVERLAP * self._is_watching | MISSING * (found != list(self._expected))
        self._addresses[:], self._kinds = 0, kinds

    def read(self, arrays: list[Array]) -> int:
        if (kinds := list(map(type, arrays))) != self._kinds:
            if len(kinds) != len(self._expected) or not all(map(_allows, self._expected, kinds)):
                return CHANGED
            self._expect(kinds)
        if list(map(self._library.header, compress(arrays, self._present))) != self._headers:
            return CHANGED
        found = list(map(self._library.address, compress(arrays, self._addressed)))
        self._addresses[self._mask] = found
        return self._verdict | MOVED * (self._is_watching and self._overlaps.have_moved())


def _allows(expected: Expected | None, kind: type) -> bool:
    if kind is type(None):
        return expected is None or expected.may_be_none
    return expected is not None and kind is expected.kind
