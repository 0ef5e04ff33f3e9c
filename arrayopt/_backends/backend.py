"""What a back end provides: storage for state, and a way to launch passes over many arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._arrays.dtypes import PARTS, precision
from .._arrays.libraries import NUMPY, Library
from .._arrays.types import Array
from .._policy.math import Extent
from .reader import Expected, Reader
from .runner import Runner
from .stager import Staged, Stager


class Leaf(NamedTuple):
    """One parameter array, as its state and its kernels must know it."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    order: Literal["C", "F"]
    device: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parts(self) -> int:
        """The real numbers in each element."""
        return 2 if self.dtype in PARTS else 1


@dataclass(slots=True)
class Table:
    """The arrays of the step under way. A leaf's entry in a column is at `columns[name] + leaf`."""

    columns: dict[str, int]
    addresses: NDArray[np.int64]
    arrays: list[Array] = field(default_factory=list)
    selections: dict[int, NDArray[np.int64]] = field(default_factory=dict)
    """For a leaf with a row-sparse gradient, the rows that its entry in "g" holds."""
    pacer: Any = None
    """Set by a back end that wants to be called at the start of each step."""


class Store(ABC):
    """The state of leaves that share a dtype and a device. A field is zero until first used.

    `extents` names the fields that are not kept for each element.
    """

    __slots__ = ("backend", "extents", "fields", "leaves")

    def __init__(self, backend: Any, leaves: tuple[Leaf, ...], extents: Mapping[str, Extent]):
        self.backend, self.leaves, self.extents = backend, leaves, extents
        self.fields: dict[str, Any] = {}

    @abstractmethod
    def read(self, name: str, slot: int) -> Array:
        """One leaf's live array of elements."""

    @abstractmethod
    def write(self, name: str, slot: int, array: Array) -> None:
        """Copy in an array of elements, of any library."""

    @abstractmethod
    def successor(self) -> Self:
        """A store that shares this one's arrays, for a step that leaves them unchanged."""

    def arrays(self, slot: int) -> dict[str, Array]:
        found = {}
        for name, held in sorted(self.fields.items()):
            if name not in self.extents:
                found[name] = self.read(name, slot)
            else:
                found[name] = held[slot, ...] if self.extents[name] is Extent.ONE else held[slot]
        return found

    def take(self, slot: int, arrays: Mapping[str, Array]) -> None:
        """Copy in what `arrays` gave, from any store."""
        backend, device = self.backend, self.leaves[0].device
        for name, array in arrays.items():
            if name not in self.extents:
                self.write(name, slot, array)
            elif self.extents[name] is Extent.ONE:
                self.write_vector(name, slot, backend.vectors.adopt(array, device), True)
            else:
                self.summaries(name)[slot] = self._summary(backend.library.adopt(array, device))

    def vector(self, name: str) -> Array:
        if name not in self.fields:
            self.fields[name] = self._zeros(self.backend.vectors, (len(self.leaves),))
        return self.fields[name]

    def write_vector(self, name: str, slots: Any, values: Array, in_place: bool) -> None:
        with self.backend.vectors.on(self.leaves[0].device):
            self.fields[name] = self.vector(name) if in_place else self.vector(name).copy()
            self.fields[name][slots] = values

    def summaries(self, name: str) -> list[Array]:
        if name not in self.fields:
            self.fields[name] = [self._zeros(self.backend.library, ()) for _ in self.leaves]
        return self.fields[name]  # type: ignore[no-any-return]

    def write_summaries(self, name: str, slots: Sequence[int], arrays: Sequence[Array]) -> None:
        self.fields[name] = held = self.summaries(name).copy()
        for slot, array in zip(slots, arrays, strict=True):
            held[slot] = self._summary(array)

    def _summary(self, array: Array) -> Array:
        array = self.backend.library.astype(array, precision(self.leaves[0].dtype), copy=True)
        return np.asarray(array) if isinstance(array, np.generic) else array

    def _zeros(self, library: Library, shape: tuple[int, ...]) -> Array:
        return library.full(shape, 0.0, precision(self.leaves[0].dtype), self.leaves[0].device)


class Backend(ABC):
    """Runs passes on the arrays of one library."""

    name: str
    writes_by_address: bool
    """Whether results go into arrays made beforehand, which must then be kept."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self.vectors: Library = NUMPY
        """The library that holds one number for each leaf."""

    @abstractmethod
    def store(self, leaves: tuple[Leaf, ...], extents: Mapping[str, Extent]) -> Store: ...

    @abstractmethod
    def runner(
        self, table: Table, store: Store, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> Runner: ...

    def header(self, array: Array) -> Any:
        """All that the checks of a step depend on, except the address."""
        return self.library.header(array)

    def reader(self, expected: Sequence[Expected | None], addresses: NDArray[np.int64]) -> Reader:
        return Reader(self.library, expected, addresses, self.writes_by_address)

    def stager(self, staged: Mapping[int, Staged], table: Table) -> Stager:
        return Stager(self, staged, table.addresses)

    @abstractmethod
    def can_run_on(self, array: Array, leaf: Leaf) -> bool:
        """Whether a pass can use this array as it is."""

    @abstractmethod
    def empty(self, leaf: Leaf) -> Array:
        """An array that a pass can use."""

    @abstractmethod
    def allocator(self, leaves: Sequence[Leaf]) -> Callable[[], list[Array]]:
        """A function that makes the places for one step's results."""

    @abstractmethod
    def duplicate(self, array: Array, leaf: Leaf) -> Array:
        """A copy that a pass can use."""

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source
