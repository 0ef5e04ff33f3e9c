"""Kernels need dense, native arrays. Any other is copied through a scratch array."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from .._arrays.libraries import Library
from .._arrays.types import Array, Indices, Write
from .reader import Expected


class Staged(NamedTuple):
    """One of the caller's arrays."""

    scratch: Array
    expected: Expected


class Stager:
    """Copies by assignment. `staged` goes by position in a step's table."""

    def __init__(self, library: Library, staged: Mapping[int, Staged], addresses: Indices) -> None:
        self._library, self.staged, self.addresses = library, staged, addresses
        self.places = np.array(list(staged))
        self.own_addresses = np.array([library.address(each.scratch) for each in staged.values()])

    def copy_in(self, arrays: list[Array]) -> None:
        """Fill the scratch arrays, and put their addresses in place of those just read."""
        for i, (scratch, _) in self.staged.items():
            if arrays[i] is not None:
                # The finite check reports a gradient that is too large.
                with self._library.on(self._library.device(scratch)), np.errstate(over="ignore"):
                    scratch[...] = arrays[i]
        self.addresses[self.places] = self.own_addresses

    def copying_out(self, arrays: list[Array], unmoved: Collection[int]) -> list[Write]:
        return [
            self._library.assigning(arrays[i], ..., each.scratch)
            for i, each in self.staged.items()
            if each.expected.is_parameter and i not in unmoved
        ]
