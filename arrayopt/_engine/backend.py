"""What a back end provides: storage for state, and a way to launch passes over many arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from .._dtypes import PARTS
from .._libraries import Library
from .._typing import Array
from .passes import Launch, Pass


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


class Store(ABC):
    """The state of leaves that share a dtype and a device. A field is zero until first used."""

    __slots__ = ("backend", "fields", "leaves")

    def __init__(self, backend: "Backend", leaves: tuple[Leaf, ...]) -> None:
        self.backend, self.leaves = backend, leaves
        self.fields: dict[str, Any] = {}

    @abstractmethod
    def read(self, name: str, slot: int) -> Array:
        """One leaf's live array."""

    @abstractmethod
    def write(self, name: str, slot: int, array: Array) -> None:
        """Copy in an array of any library."""

    @abstractmethod
    def successor(self) -> Self:
        """A store that shares this one's arrays, for a step that leaves them unchanged."""

    def arrays(self, slot: int) -> dict[str, Array]:
        return {name: self.read(name, slot) for name in sorted(self.fields)}


class Runner(dict[Pass, Launch], ABC):
    """Maps a pass to its launcher over some leaves, each a row of (table position, store slot).

    A step whose state is not `in_place` sets `store` first, and its launchers put new arrays in it.
    """

    def __init__(
        self, table: Table, store: Any, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> None:
        self.table, self.store, self.rows, self.in_place = table, store, rows, in_place

    def __missing__(self, wanted: Pass) -> Launch:
        self[wanted] = launch = self.bind(wanted)
        return launch

    @abstractmethod
    def bind(self, step: Pass) -> Launch:
        """Compile, and allocate state, so that little can fail once writing has begun."""


SAME, MOVED, CHANGED = 0, 1, 2


class Watch(NamedTuple):
    """An array whose place in memory matters: its bytes run from `low` to `high` of its address."""

    is_parameter: bool
    low: int
    high: int


class Reader:
    """Tells whether arrays still look like those that were checked, and notes their addresses.

    `read` answers CHANGED if they need checking afresh, and MOVED if only their overlaps do.
    """

    def __init__(
        self,
        library: Library,
        arrays: Sequence[Array],
        addressed: Sequence[int],
        addresses: NDArray[np.int64],
    ) -> None:
        self._library, self._addressed, self._addresses = library, list(addressed), addresses
        self._types = list(map(type, arrays))
        self._present = [array is not None for array in arrays]
        self._headers = self._headers_of(arrays)
        self._mask = np.isin(np.arange(len(arrays)), self._addressed)
        self._is_addressed = self._mask.tolist()

    def _headers_of(self, arrays: Sequence[Array]) -> list[Any]:
        return list(map(self._library.header, compress(arrays, self._present)))

    def read(self, arrays: list[Array]) -> int:
        if list(map(type, arrays)) != self._types or self._headers_of(arrays) != self._headers:
            return CHANGED
        found = list(map(self._library.address, compress(arrays, self._is_addressed)))
        self._addresses[self._mask] = found
        return MOVED if self._addressed else SAME

    def approve(self, starts: list[int], ends: list[int]) -> None:
        """Note that the parameters last read are disjoint, and lie within these ranges."""


class Backend(ABC):
    """Runs passes on the arrays of one library."""

    name: str
    writes_by_address: bool
    """Whether results go into arrays made beforehand, which must then be kept."""

    def __init__(self, library: Library) -> None:
        self.library = library

    @abstractmethod
    def store(self, leaves: tuple[Leaf, ...]) -> Store: ...

    @abstractmethod
    def runner(
        self, table: Table, store: Store, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> Runner: ...

    @abstractmethod
    def reader(
        self, arrays: Sequence[Array], watches: Mapping[int, Watch], addresses: NDArray[np.int64]
    ) -> Reader: ...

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
