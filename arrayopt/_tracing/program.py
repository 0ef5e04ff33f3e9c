"""A recorded function as Python, which grows a branch whenever a run first needs one."""

import itertools
import struct
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import cached_property
from types import FunctionType, TracebackType
from typing import Any

from .._arrays.types import Array, Write
from .graph import Function, Origin, Scope
from .lowering import Line, Lowering, Segment
from .passes import Pass
from .trace import Layout, Trace, record

type Sides = tuple[bool, ...]
type Outcome = tuple[list[Write], Any]
"""What a run would write, not yet written, and what the function returned."""
type Run = Generator[tuple[Scope, Sequence[Array]], Sequence[Array] | None, Outcome]

_PARAMETERS = ["block", "calls", "inputs"]


def as_key(value: Any) -> Any:
    """A value as a dict's key. One that cannot be hashed, such as a list, equals only itself."""
    try:
        hash(value)
    except TypeError:
        return tuple(map(as_key, value)) if isinstance(value, tuple) else (type(value), id(value))
    return value


class Calls(dict[object, tuple[object, object]]):
    """The results of users' functions in one step. Cohorts that make the same call share it."""

    def result(self, position: int, function: Function, *arguments: object) -> object:
        key = position, function, *[each if each == each else "NaN" for each in as_key(arguments)]
        if not (known := self.get(key)):
            known = self[key] = function(*arguments), arguments  # whose ids must not be reused
        return known[0]


class Program:
    """It writes only to scratch memory, so a run can be abandoned at any point.

    `alone(block, calls, inputs)` runs it for a model of one block. `among_blocks` is the same
    code as a generator, which yields the values that the blocks must pool.
    """

    def __init__(self, function: Callable[[Trace], object], layout: Layout, inputs: Sequence[str]):
        self._function, self._layout = function, layout
        self._inputs = inputs
        self._segments: dict[Sides, Segment] = {}
        self._scope: dict[str, object] = {"Scope": Scope, "resume": self._resume, "cite": _cite}
        self._names: dict[object, str] = {}
        self._numbers = itertools.count()

    @cached_property
    def alone(self) -> Callable[..., Outcome]:
        return self._compile((), _PARAMETERS, False)

    @cached_property
    def among_blocks(self) -> Callable[..., Run]:
        return self._compile((), _PARAMETERS, True)

    def source(self) -> str:
        lines = (line.text for line in self._lines((), False))
        return "\n    ".join([f"def run({', '.join(_PARAMETERS)}):", *lines])

    def name_of(self, thing: object) -> str:
        # Each recording repeats the path so far. Sharing names keeps that from adding passes.
        key = str(thing) if isinstance(thing, Pass) else id(thing)
        if key not in self._names:
            label = getattr(thing, "__name__", type(thing).__name__.lower())
            name = f"{label if label.isidentifier() else 'function'}_{next(self._numbers)}"
            self._scope[name] = thing
            self._names.setdefault(key, name)
        return self._names[key]

    def _resume(self, sides: Sides, variables: dict[str, object], among_blocks: bool) -> object:
        """Record the branch that a run has reached, and go on from there with its variables."""
        if sides not in self._segments:
            graph = record(self._function, self._layout, sides)
            self._segments[sides] = Lowering(self._layout, self.name_of).last_segment(graph)
        for outdated in ("alone", "among_blocks"):
            vars(self).pop(outdated, None)
        return self._compile(sides, list(variables), among_blocks)(**variables)

    def _compile(self, sides: Sides, parameters: list[str], among_blocks: bool) -> FunctionType:
        body = list(self._lines(sides, among_blocks))
        text = [
            f"def run({', '.join(parameters)}):",
            "  try:",
            *(f"    {line.text}" for line in body),
            "  except Exception as error:",
            "    cite(error, origins)",
            "    raise",
            "  yield" * among_blocks,  # never reached, but it makes any program a generator
        ]
        origins = {number: line.origin for number, line in enumerate(body, 3) if line.origin}
        scope: dict[str, Any] = self._scope | {"origins": origins}
        exec(compile("\n".join(text), "<recorded step>", "exec"), scope)
        function: FunctionType = scope["run"]
        return function

    def _lines(self, sides: Sides, among_blocks: bool) -> Iterator[Line]:
        if not sides:
            yield Line(f"({', '.join(self._inputs)},) = inputs")
            yield Line("launch, members, cohorts = block.launchers, block.members, block.cohorts")
        if sides not in self._segments:
            call = f"resume({sides}, locals(), {among_blocks})"
            yield Line(f"return (yield from {call})" if among_blocks else f"return {call}")
            return
        lines, condition = self._segments[sides]
        for line in lines:
            if text := (among_blocks and line.among_blocks) or line.text:
                yield Line(text, line.origin)
        if condition is not None:
            inner, outer = (list(self._lines((*sides, s), among_blocks)) for s in (True, False))
            test = condition.text
            if len(inner) > len(outer):  # Python limits how deep blocks nest
                inner, outer, test = outer, inner, f"not ({test})"
            yield Line(f"if {test}:", condition.origin)
            yield from (Line(f"    {line.text}", line.origin) for line in inner)
            yield from outer


def _cite(error: Exception, origins: Mapping[int, Origin]) -> None:
    """Add to an error's traceback the source line that the failing line was recorded from."""
    entry = error.__traceback__
    if entry and (origin := origins.get(entry.tb_lineno)):
        code = (lambda: (yield)).__code__.replace(
            co_filename=origin.file, co_name=origin.function, co_firstlineno=origin.line
        )
        frame = FunctionType(code, {})().gi_frame
        entry.tb_next = TracebackType(entry.tb_next, frame, -1, origin.line)
    elif isinstance(error, struct.error):
        raise TypeError(
            "the rule combines an array with a value that is not a real number"
        ) from None
