"""A pass: one sweep over the elements of a model, in the form that every back end reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias


class Stream(NamedTuple):
    """One array for each leaf: a column that the caller passes, or a field of the state."""

    name: str
    is_state: bool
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
    stores: tuple[tuple[Stream, int], ...] = ()

    def uses(self, operation: str) -> bool:
        return any(step.operation == operation for step in self.instructions)

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        """Columns before state, and within each, what is read before what is written."""
        loaded = [step.detail for step in self.instructions if step.operation == "load"]
        used = loaded + [stream for stream, _ in self.stores]
        return tuple(sorted(used, key=lambda stream: (stream.is_state, stream.written)))


Launch: TypeAlias = Callable[..., tuple[float, ...]]
"""Runs a pass on its scalar arguments, and returns its sums."""
