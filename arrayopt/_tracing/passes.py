"""A pass: one sweep over the elements of some leaves, in the form that every back end reads."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from .operations import Operation


class Place(IntEnum):
    """Where the numbers of a stream are."""

    VECTOR = 0
    """One number for each leaf, given at the launch."""
    STATE = 1
    SCRATCH = 2
    ROW_FACTORS = 3
    COLUMN_FACTORS = 4
    """Scratch memory for the two arrays of an `Outer`."""
    CALLER = 5
    """One of the caller's arrays for each leaf."""
    ROWS = 6
    """The same, but holding only the rows that a sparse gradient selects."""

    @property
    def is_uniform(self) -> bool:
        """Whether all the elements of a chunk read one number."""
        return self in (Place.VECTOR, Place.ROW_FACTORS)


FACTORS = Place.ROW_FACTORS, Place.COLUMN_FACTORS


class Stream(NamedTuple):
    """An array for each leaf, which a pass reads or writes."""

    place: Place
    name: str
    dtype: str
    """The real dtype that it is stored in."""
    is_written: bool = False
    gives_rounding: bool = False
    """If so, a load gives the sign of what a float64 number loses when it is read as float32."""

    def __str__(self) -> str:
        text = f"{self.place.name.lower()}.{self.name}:{self.dtype}"
        return f"rounding({text})" if self.gives_rounding else text


class Number(NamedTuple):
    """One of the numbers given at the launch. Each cohort has its own row of them."""

    position: int

    def __str__(self) -> str:
        return f"numbers[{self.position}]"


class Instruction(NamedTuple):
    """An operation on earlier instructions, a load from a stream, a number or a constant."""

    op: Operation | Stream | Number | float
    operands: tuple[int, ...] = ()


class StreamNames(NamedTuple):
    """Of a pass's streams after its vectors, in their order."""

    read: list[str]
    written: list[str]
    scratch: list[tuple[Place, str]]
    columns: list[str]


@dataclass(frozen=True, eq=False)
class Pass:
    """It either sums some values and writes nothing, or stores some and sums nothing."""

    dtype: str
    """What it computes in."""
    instructions: tuple[Instruction, ...]
    sums: tuple[int, ...] = ()
    norm_count: int = 0
    """How many of the last sums are taken for each leaf. A launch gives their square roots."""
    stores: tuple[tuple[Stream, int], ...] = ()
    is_sparse: bool = False
    """Whether it covers only the rows that the gradients select."""

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        """In the order of their places and, within each, with those that are read first."""
        loaded = [op for op, _ in self.instructions if isinstance(op, Stream)]
        used = loaded + [stream for stream, _ in self.stores]
        return tuple(sorted(used, key=lambda stream: (stream.place, stream.is_written)))

    @cached_property
    def names(self) -> StreamNames:
        def at(*places: Place) -> list[Stream]:
            return [stream for stream in self.streams if stream.place in places]

        return StreamNames(
            [stream.name for stream in at(Place.STATE) if not stream.is_written],
            [stream.name for stream in at(Place.STATE) if stream.is_written],
            [stream[:2] for stream in at(Place.SCRATCH, *FACTORS)],
            [stream.name for stream in at(Place.CALLER, Place.ROWS)],
        )

    @cached_property
    def number_count(self) -> int:
        return sum(isinstance(op, Number) for op, _ in self.instructions)

    @property
    def reads_factors(self) -> bool:
        return any(stream.place in FACTORS for stream in self.streams)

    @cached_property
    def is_final(self) -> bool:
        """Whether it writes what users can see, and so must wait for the commit."""
        return any(stream.place is not Place.SCRATCH for stream, _ in self.stores)

    @property
    def total_count(self) -> int:
        """How many of the first sums are taken over all the leaves."""
        return len(self.sums) - self.norm_count

    def __str__(self) -> str:
        lines = [
            " ".join([f"v{i} = {op}", *(f"v{j}" for j in operands)])
            for i, (op, operands) in enumerate(self.instructions)
        ]
        lines += [f"sum v{i}" for i in self.sums[: self.total_count]]
        lines += [f"root of each leaf's sum v{i}" for i in self.sums[self.total_count :]]
        lines += [f"{stream} <- v{i}" for stream, i in self.stores]
        return "\n".join(lines)
