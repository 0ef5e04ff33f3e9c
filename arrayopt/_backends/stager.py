"""Kernels need dense, native arrays. Any other is copied through a scratch array."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._arrays.types import Array


class Staged(NamedTuple):
    """One of the caller's arrays."""

    layout: Any
    """The `Leaf` that describes its scratch array."""
    dtype: Any
    strides: tuple[int, ...]
    is_written: bool


class Stager:
    """Copies by assignment. `staged` and `scratch` go by the place in a step's list of arrays."""

    def __init__(
        self, backend: Any, staged: Mapping[int, Staged], addresses: NDArray[np.int64]
    ) -> None:
        self.scratch = {i: backend.empty(each.layout) for i, each in staged.items()}
        self._addresses, self._places = addresses, np.array(list(staged), np.intp)
        self._own_addresses = np.array(list(map(backend.address, self.scratch.values())), np.int64)
        self._incoming = list(staged)
        self._outgoing = [i for i, each in staged.items() if each.is_written]
        self._copy = backend.copy
        if any(staged[i].dtype.itemsize > array.itemsize for i, array in self.scratch.items()):
            # The finite check reports a gradient that is too large.
            self._copy = np.errstate(over="ignore")(self._copy)

    def copy_in(self, arrays: list[Array]) -> None:
        """Fill the scratch arrays, and put their addresses in place of those just read."""
        for i in self._incoming:
            if arrays[i] is not None:
                self._copy(self.scratch[i], arrays[i])
        self._addresses[self._places] = self._own_addresses

    def copy_out(self, arrays: list[Array], unmoved: Collection[int]) -> None:
        for i in self._outgoing:
            if i not in unmoved:
                self._copy(arrays[i], self.scratch[i])
