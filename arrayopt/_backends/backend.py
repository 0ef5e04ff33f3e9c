"""What a back end provides: memory for state, and a way to launch passes over many arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays.dtypes import precision
from .._arrays.leaves import Leaf
from .._arrays.libraries import NUMPY, Library
from .._arrays.overlap import Overlaps
from .._arrays.types import Array, Device, Indices, Write
from .._tracing.passes import Pass, Place
from .reader import Expected, Read, Reader
from .scratch import Factors, Scratch
from .stager import Staged, Stager
from .store import Fields, Store

ABSENT = -1


class Members(bytes):
    """The leaves that a launch covers: for each slot, its row of numbers or `ABSENT`, as int32."""

    @cached_property
    def rows(self) -> dict[int, int]:
        """By slot, for those that are covered."""
        return {slot: row for slot, row in enumerate(memoryview(self).cast("i")) if row != ABSENT}

    @cached_property
    def as_words(self) -> bytes:
        """Padded to 64 bits; or empty, if every leaf takes the first row."""
        return self + bytes(len(self) % 8) if any(self) else b""

    @cached_property
    def is_everyone(self) -> bool:
        return ABSENT not in memoryview(self).cast("i")


type Launch = Callable[..., Sequence[Array | Write]]
"""Takes the members, the bytes of their rows of numbers, and any vectors. It runs its pass and
returns the sums or, if the pass is final, only returns the `Write`s that will run it."""


class Table:
    """The caller's arrays in the step under way. A leaf's is at `columns[name] + leaf`.

    Those from `first_result` on are new, and will be returned.
    """

    def __init__(self, columns: dict[str, int], addresses: Indices, first_result: int) -> None:
        self.columns, self.addresses, self.first_result = columns, addresses, first_result
        self.arrays: list[Array] = []
        self.selections: dict[int, Indices] = {}
        """For a leaf with a row-sparse gradient, the rows that the gradient holds."""
        self.selected_chunks: dict[object, Indices] = {}
        self.shared: dict[Device, Any] = {}
        """What the runners on each device have in common."""


class Runner(ABC):
    """Runs passes on the leaves of one store. `leaves` gives each slot's position in the table.

    A step whose state is not `in_place` sets `store` first.
    """

    shortest_row: float = 128
    """Of a matrix that a pass takes a row at a time, to read the factors of an `Outer`."""

    def __init__(self, table: Table, store: Store, leaves: Sequence[int], in_place: bool) -> None:
        self.table, self.store, self.leaves, self.in_place = table, store, leaves, in_place
        self.library, self.like = store.library, store.leaves[0]
        self.dtype = precision(self.like.dtype)

    @abstractmethod
    def bind(self, step: Pass) -> Launch: ...

    @cached_property
    def scratch(self) -> Scratch:
        return Scratch(self.store, self.store.leaves)

    @cached_property
    def factors(self) -> Factors:
        return Factors(self.store, self.shortest_row)

    def scratch_for(self, place: Place) -> Store:
        if place is Place.SCRATCH:
            return self.scratch.store
        return (self.factors.rows if place is Place.ROW_FACTORS else self.factors.columns).store


class Launchers(dict[Pass, Launch]):
    """Kept apart from the runner that they refer to, so that no cycle holds the state's memory."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def __missing__(self, step: Pass) -> Launch:
        self[step] = self.runner.bind(step)
        return self[step]


class Backend(ABC):
    """Runs passes on the arrays of one library."""

    store_type: type[Store]
    runner_type: type[Runner]
    writes_by_address: bool
    """Whether results go into arrays that were made beforehand."""

    def __init__(self, library: Library, vectors: Library = NUMPY) -> None:
        self.library, self.vectors = library, vectors

    def store(self, leaves: tuple[Leaf, ...], fields: Fields) -> Store:
        return self.store_type(self.library, self.vectors, leaves, fields)

    def refuse_capture(self, devices: Iterable[Device]) -> None:  # noqa: B027
        """Raise if work on these devices is being recorded, and not run."""

    def reader(self, expected: Sequence[Expected | None], table: Table, overlaps: Overlaps) -> Read:
        return Reader(
            self.library, expected, table.addresses, overlaps, self.writes_by_address
        ).read

    def stager(self, staged: Mapping[int, Staged], table: Table) -> Stager:
        return Stager(self.library, staged, table.addresses)

    def address(self, array: Array) -> int:
        return self.library.address(array)

    def can_run_on(self, array: Array, dtype: str, order: str) -> bool:
        """Whether a pass can use this array as it is."""
        dense = array.flags.f_contiguous if order == "F" else array.flags.c_contiguous
        aligned = self.address(array) % array.itemsize == 0
        return bool(array.dtype == np.dtype(dtype) and dense and aligned)

    @abstractmethod
    def empty(self, like: Leaf) -> Array:
        """An array that a pass can use."""

    def allocator(self, leaves: Sequence[Leaf], is_shared: bool) -> Callable[[], list[Array]]:
        """It makes the places for one step's results, which may be shared with another library."""
        return lambda: list(map(self.empty, leaves))

    def copy(self, target: Array, source: Array) -> None:
        with self.library.on(self.library.device(target)):
            target[...] = source

    def mirror(self, like: list[Array]) -> Callable[[list[Array]], list[Array]] | None:
        """A quicker way than the library's own, if there is one, to copy such arrays many times."""
        return None

    def duplicate(self, array: Array, like: Leaf) -> Array:
        """A copy that a pass can use."""
        self.copy(new := self.empty(like), array)
        return new
