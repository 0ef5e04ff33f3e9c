"""A pass: one sweep over the elements of a model, in the form that every back end reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

_KINDS = ("column", "state", "scratch", "vector")


class Stream(NamedTuple):
    """For each leaf, an array from the caller, the state or scratch memory, or one number."""

    name: str
    kind: Literal["column", "state", "scratch", "vector"]
    written: bool
    dtype: str
    """The real dtype that it is stored in."""


class Instruction(NamedTuple):
    """An entry of `OPERATIONS` applied to earlier instructions, or an input.

    The inputs are "load" (`detail` is the stream), "argument" (its position) and "constant".
    """

    operation: str
    operands: tuple[int, ...] = ()
    detail: Any = None


@dataclass(frozen=True, eq=False)
class Pass:
    """Either sums some values and writes nothing, or stores some and sums nothing."""

    dtype: str
    """What it computes in."""
    instructions: tuple[Instruction, ...]
    argument_count: int
    sums: tuple[int, ...] = ()
    per_array_sums: int = 0
    """How many of the last sums are taken for each array. A launch gives their square roots."""
    stores: tuple[tuple[Stream, int], ...] = ()

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        """In the order of their kinds, and within each, what is read before what is written."""
        loaded = [step.detail for step in self.instructions if step.operation == "load"]
        used = loaded + [stream for stream, _ in self.stores]
        return tuple(sorted(used, key=lambda stream: (_KINDS.index(stream.kind), stream.written)))

    @property
    def whole_sums(self) -> int:
        """How many of the first sums are taken over all arrays."""
        return len(self.sums) - self.per_array_sums

    @property
    def has_vectors(self) -> bool:
        return any(stream.kind == "vector" for stream in self.streams)


Launch: TypeAlias = Callable[..., tuple[Any, ...]]
"""Runs a pass on its numbers and then its vectors, and returns its sums."""
