"""The memory of a run's state."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from .._arrays.bits import nearest_bfloat16
from .._arrays.fields import ELEMENTWISE, Extent, StateField
from .._arrays.leaves import Leaf
from .._arrays.libraries import Library, to_numpy
from .._arrays.types import Array

ALIGNMENT = 16
"""In a packed store, each leaf starts at a multiple of this many elements."""

type Fields = Mapping[str, StateField]
type Memory = Array
"""Of one field: a list of arrays, a vector with a number for each leaf, or a packed slab."""


class Store:
    """The state of leaves that share a dtype and a device. A leaf's position here is its *slot*.

    A field is zero until first used. Vectors are arrays of the library `vectors`.
    """

    is_packed = False

    def __init__(
        self, library: Library, vectors: Library, leaves: tuple[Leaf, ...], fields: Fields
    ) -> None:
        self.library, self.vectors, self.leaves, self.fields = library, vectors, leaves, fields
        self.device = leaves[0].device
        self.memory: dict[str, Memory] = {}
        self._borrowed: set[str] = set()

    def successor(self) -> Self:
        """A store that borrows this one's memory, for a step that must leave that unchanged."""
        new = object.__new__(type(self))
        new.__dict__ = vars(self).copy()
        new.memory, new._borrowed = self.memory.copy(), set(self.memory)
        return new

    def field(self, name: str) -> StateField:
        return self.fields.get(name, ELEMENTWISE)

    def readable(self, name: str) -> Memory:
        if name not in self.memory:
            self.memory[name] = self._zeros(self.field(name))
        return self.memory[name]

    def writable(self, name: str) -> Memory:
        if name in self._borrowed:
            with self.library.on(self.device):
                self.memory[name] = self._copy(name)
            self._borrowed.remove(name)
        return self.readable(name)

    def _zeros(self, field: StateField) -> Memory:
        dtype = field.dtype(self.leaves[0].dtype)
        if field.extent is Extent.ONE:
            return self.vectors.full((len(self.leaves),), 0.0, dtype, self.device)
        shapes = [leaf.shape if field.extent is Extent.ELEMENTS else () for leaf in self.leaves]
        return [self.library.full(shape, 0.0, dtype, self.device) for shape in shapes]

    def _copy(self, name: str) -> Memory:
        return self.memory[name].copy()

    def read(self, name: str, slot: int) -> Array:
        """One leaf's live array."""
        memory = self.readable(name)
        return memory[slot] if isinstance(memory, list) else memory[slot, ...]

    def arrays(self, slot: int) -> dict[str, Array]:
        return {name: self.read(name, slot) for name in sorted(self.memory)}

    def write(self, name: str, slot: int, array: Array) -> None:
        """Copy in an array of any library."""
        if self.field(name).is_narrow:
            array = nearest_bfloat16(to_numpy(array))
        with self.library.on(self.device):
            if isinstance(memory := self.writable(name), list):
                memory[slot] = self.own_copy(name, array)
            else:
                self._fill(name, slot, array)

    def _fill(self, name: str, slot: int, array: Array) -> None:
        self.read(name, slot)[...] = self.vectors.adopt(array, self.device)

    def own_copy(self, name: str, array: Array) -> Array:
        dtype = self.field(name).dtype(self.leaves[0].dtype)
        array = self.library.astype(self.library.adopt(array, self.device), dtype, copy=True)
        return np.asarray(array) if isinstance(array, np.generic) else array
