"""A recorded step: a Python function that grows a branch whenever a run first needs one."""

import math
import threading
from collections.abc import Callable, Generator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeAlias

from .lowering import Exchange
from .passes import Launch, Pass
from .trace import Trace, Undecided

Prepared: TypeAlias = tuple[Launch, tuple[float, ...], tuple[Any, ...]]
"""A step that has passed every check: its writing pass, that pass's arguments, and its results."""

Run: TypeAlias = Generator[tuple[str, tuple[float, ...]], Sequence[float], Prepared]


class Refused(Exception):
    """A requirement of the step failed, before anything was written."""


class NeedsOthers(Exception):
    """A part of a model that was run apart has reached a sum that spans the other parts."""


class Unexplored(Exception):
    """The run reached a branch that is not recorded. Call `explore`, and run it again."""

    def __init__(self, program: "Program", decisions: tuple[bool, ...]) -> None:
        self.program, self.decisions = program, decisions

    def explore(self) -> None:
        self.program.explore(self.decisions)


class _Segment(NamedTuple):
    lines: list[str | Exchange]
    condition: str | None


class Program:
    """Only reads until it returns, so a run can be abandoned or repeated at any point.

    `alone(runner, *parameters)` runs it for a whole model. For one part of a model there are
    `apart`, which gives up at the first sum that the parts share, and `together`, a generator to
    be driven by `run_together`.
    """

    alone: Callable[..., Prepared]
    apart: Callable[..., Prepared]
    together: Callable[..., Run]

    def __init__(
        self, record: Callable[[Trace], None], parameters: str, new_trace: Callable[..., Trace]
    ) -> None:
        self._record, self._parameters, self._new_trace = record, parameters, new_trace
        self._segments: dict[tuple[bool, ...], _Segment] = {}
        self._scope: dict[str, Any] = {"Refused": Refused, "Unexplored": Unexplored, "self": self}
        self._scope |= {"NeedsOthers": NeedsOthers, "inf": math.inf, "nan": math.nan}
        self._names: dict[Any, str] = {}
        self._lock = threading.Lock()
        self.computes_on_arrays = False
        """Whether its own lines do array arithmetic, which may warn."""
        self.explore(())

    def explore(self, decisions: tuple[bool, ...]) -> None:
        with self._lock:
            trace, condition = self._new_trace(decisions, self._name_of), None
            try:
                self._record(trace)
            except Undecided as stop:
                condition = stop.condition
            self._segments[decisions] = _Segment(trace.lines.written, condition)
            self.computes_on_arrays |= any(
                call in line
                for line in trace.lines.written
                for call in ("runner.call", "runner.on_")
            )
            for variant in ("alone", "apart", "together"):
                setattr(self, variant, self._compile_on_first_call(variant))

    def source(self, variant: str = "alone") -> str:
        body = self._lines((), variant)
        if variant == "together":
            body.append("yield  # never reached; makes a step with no exchange a generator too")
        return "\n    ".join([f"def {variant}(runner, {self._parameters}):", *body])

    def name_in_source(self, step: Pass) -> str:
        return self._names[step]

    def _compile_on_first_call(self, variant: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with self._lock:
                exec(compile(self.source(variant), "<recorded step>", "exec"), self._scope)
                function = self._scope[variant]
                setattr(self, variant, function)
            return function(*arguments)

        return call

    def _name_of(self, thing: Any) -> str:
        # Each recording repeats the path so far. Sharing names keeps that from adding passes.
        key = thing
        if isinstance(thing, Pass):
            key = tuple(getattr(thing, field.name) for field in fields(thing))
        if key not in self._names:
            label = getattr(thing, "__name__", "pass").strip("<>")
            self._names[key] = self._names[thing] = name = f"{label}_{len(self._scope)}"
            self._scope[name] = thing
        return self._names[key]

    def _lines(self, decisions: tuple[bool, ...], variant: str) -> list[str]:
        if decisions not in self._segments:
            return [f"raise Unexplored(self, {decisions})"]
        recorded, condition = self._segments[decisions]
        lines = [_spell(line, variant) for line in recorded]
        if condition is None:
            return lines
        inner, outer = (self._lines((*decisions, taken), variant) for taken in (True, False))
        if len(inner) > len(outer):  # Python limits how deep blocks nest
            inner, outer, condition = outer, inner, f"not {condition}"
        return [*lines, f"if {condition}:", *(f"    {line}" for line in inner), *outer]


def _spell(line: str | Exchange, variant: str) -> str:
    if isinstance(line, str):
        return line
    if variant == "alone":
        return f"{line.targets} = {line.values}"
    if variant == "apart":
        return "raise NeedsOthers"
    return f"{line.targets} = yield {line.scope!r}, {line.values}"


def run_together(runs: Sequence[Run], tuners: Sequence[str], ranks: Any = None) -> list[Prepared]:
    """Advance the parts of a model side by side. This is the one place where their sums meet.

    A "norm" spans all the parts, and "totals" those with the same tuner. With `ranks`, both also
    span the processes that hold the rest of each array.
    """
    prepared: dict[int, Prepared] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(runs)))
    while answers:
        waiting: dict[str | None, dict[int, tuple[float, ...]]] = {}
        for i, answer in answers.items():
            try:
                scope, values = runs[i].send(answer)
                waiting.setdefault(None if scope == "norm" else tuners[i], {})[i] = values
            except StopIteration as end:
                prepared[i] = end.value
        answers = {}
        for tuner, parts in waiting.items():
            columns = zip(*parts.values(), strict=True)
            pooled = [math.hypot(*c) if tuner is None else sum(c) for c in columns]
            if ranks:
                pooled = (ranks.norms if tuner is None else ranks.add)(pooled).tolist()
            answers |= dict.fromkeys(parts, pooled)
    return [prepared[i] for i in range(len(runs))]
