"""Records one path through a step as a graph, and has its lines written as they are needed."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from .._arrays.dtypes import precision
from .._policy.math import Extent
from .graph import ELEMENT, PER_ARRAY, SCALAR, SUMMARY, Graph
from .lowering import Lines, tuple_of
from .operations import OPERATIONS
from .passes import Stream
from .standins import Element, Scalar, Summary, Value, cannot_fuse


class Undecided(BaseException):
    """Stops a recording at a branch that has not been taken yet. A rule must not catch it."""

    def __init__(self, condition: str) -> None:
        self.condition = condition


class NeedsWholeArrays(BaseException):
    """A step recorded for a few rows has asked for a sum, or for the real arrays."""


class Trace:
    """Follows `decisions` at each branch, and keeps the lines that come after the last one."""

    def __init__(
        self,
        columns: Mapping[str, str],
        shown_dtype: str,
        decisions: tuple[bool, ...],
        name_of: Callable[[Any], str],
    ) -> None:
        self.dtype = shown_dtype
        self.norm_overflow: str | None = None
        """If set, the reason for refusing a step in which the norm of an array overflows."""
        self.sparse_rule: Any = None
        """Set, to whatever names the rule, when the step is for a few rows only."""
        self._columns, self._precision = columns, precision(columns["x"])
        self._decisions, self._name_of = iter(decisions), name_of
        self._decided: dict[int, bool] = {}
        self.graph = Graph()
        self.lines = Lines(self.graph, self._precision, name_of)

    # Inputs.

    def load(self, name: str) -> Element:
        return self._load(Stream(name, "column", False, self._columns[name]))

    def load_state(self, name: str, extent: Extent = Extent.ELEMENTS) -> Value:
        if extent is Extent.ELEMENTS:
            return self._load(Stream(name, "state", False, self._precision))
        if extent is Extent.ONE:
            return Element(self, self._line(PER_ARRAY, f"runner.read_vector({name!r})"))
        return Summary(self, self._line(SUMMARY, f"runner.read_summaries({name!r})"))

    def _load(self, stream: Stream, *after: int) -> Element:
        return Element(self, self.graph.add("load", ELEMENT, after, stream))

    # Values of the whole model.

    def python(self, template: str, *operands: Any) -> Scalar:
        if any(isinstance(operand, Element | Summary) for operand in operands):
            cannot_fuse("an array where a number is needed", "reduce it with totals first")
        return Scalar(self, self._line(SCALAR, template, *operands))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Scalar:
        return self.python(f"{self._name_of(function)}({_slots(arguments)})", *arguments)

    def _line(self, level: int, template: str, *operands: Any) -> int:
        return self.graph.add("python", level, map(self.graph.node_of, operands), template)

    def local_sum(self, element: Element) -> Scalar:
        """Sum over the arrays that run this program together, which may be part of the model."""
        return Scalar(self, self.graph.add("sum", SCALAR, [self._spread(element)]))

    def exchange(self, scope: str, values: Iterable[Scalar]) -> tuple[Scalar, ...]:
        """Pool values with the other parts of the model."""
        nodes = [value.node for value in values]
        pooled = self.graph.add("exchange", SCALAR, nodes, scope)
        return tuple(
            Scalar(self, self.graph.add("part", SCALAR, [pooled], i)) for i in range(len(nodes))
        )

    def totals(self, elements: Iterable[Element]) -> tuple[Scalar, ...]:
        self._need_whole_arrays()
        return self.exchange("totals", map(self.local_sum, elements))

    # Values of elements, and of single arrays.

    def apply(self, name: str, *operands: Any) -> Element:
        graph, operation = self.graph, OPERATIONS[name]
        nodes = list(map(graph.node_of, operands))
        level = max(graph[i].level for i in nodes)
        kinds = "".join("b" if i in graph.booleans else "f" for i in nodes)
        if kinds != operation.operands or level not in (ELEMENT, PER_ARRAY):
            cannot_fuse(
                f"{name} with these operands",
                "give it at least one array, and turn booleans into numbers with xp.where",
            )
        node = graph.add(name, level, nodes)
        if operation.result == "b":
            graph.booleans.add(node)
        return Element(self, node)

    def _spread(self, value: Any) -> int:
        """The node of a value, given to every element if it is not theirs already."""
        node = self.graph.node_of(value)
        if node in self.graph.booleans:
            cannot_fuse("a boolean array as a result", "turn it into numbers with xp.where")
        if self.graph[node].level == ELEMENT:
            return node
        return self.apply("add", self.apply("zeros_like", self.load("x")), value).node

    def _need_whole_arrays(self) -> None:
        if self.sparse_rule:
            raise NeedsWholeArrays(self.sparse_rule)

    def norm(self, element: Element) -> Element:
        self._need_whole_arrays()
        squares = Element(self, self._spread(element * element))
        if self.norm_overflow:
            self.require(self.local_sum(squares) < math.inf, self.norm_overflow)
        return Element(self, self.graph.add("sum", PER_ARRAY, [squares.node]))

    def root_of_size(self) -> Element:
        return Element(self, self._line(PER_ARRAY, "runner.roots_of_sizes"))

    def call_on_arrays(
        self, function: Callable[..., Any], results: Sequence[Extent], arguments: Sequence[Any]
    ) -> list[Value]:
        """Run a function on the real arrays, which pass through scratch memory."""
        self._need_whole_arrays()
        graph = self.graph
        nodes = [
            graph.add("spill", SUMMARY, [self._spread(a)])
            if isinstance(a, Element)
            else graph.node_of(a)
            for a in arguments
        ]
        call = f"runner.call({self._name_of(function)}, {len(results)}, {_slots(nodes)})"
        called = graph.add("python", SUMMARY, nodes, call)
        values: list[Value] = []
        for i, extent in enumerate(results):
            if extent is Extent.ELEMENTS:
                stream = Stream(f"result{called}_{i}", "scratch", False, self._precision)
                filled = f"runner.fill({stream.name!r}, {{0}}[{i}])"
                values.append(self._load(stream, graph.add("python", SUMMARY, [called], filled)))
            else:
                values.append(Summary(self, graph.add("python", SUMMARY, [called], f"{{0}}[{i}]")))
        return values

    # Control.

    def require(self, condition: Scalar, reason: str) -> None:
        """Refuse the step unless `condition` holds. It is tested as soon as its sums exist."""
        self.lines.require(condition.node, reason)

    def branch(self, condition: Scalar) -> bool:
        if condition.node not in self._decided:
            name = self.lines.evaluate(condition.node)
            decision = next(self._decisions, None)
            if decision is None:
                raise Undecided(name)
            self._decided[condition.node] = decision
            self.lines.written = []
        return self._decided[condition.node]

    def is_tuned(self, value: Any) -> bool:
        """Whether a rule has worked a value out from its `totals`."""
        ancestors = self.graph.ancestors([self.graph.node_of(value)])
        return any(self.graph[i].detail == "totals" for i in ancestors)

    def tuned_scalars(self, values: Iterable[Any]) -> list[Scalar]:
        """Those tuned numbers that a pass over these values would be given."""
        inputs = self.graph.inputs(map(self.graph.node_of, values), SCALAR)
        return [number for i in inputs if self.is_tuned(number := Scalar(self, i))]

    def finish(
        self,
        columns: Mapping[str, Any],
        state: Mapping[str, Any],
        extents: Mapping[str, Extent],
        results: Iterable[Any],
    ) -> None:
        """End with a line that returns the writing pass, not yet run, and `results`."""
        stores, others = {}, {}
        for name, value in state.items():
            extent, node = extents.get(name, Extent.ELEMENTS), self.graph.node_of(value)
            if extent is Extent.ELEMENTS:
                stores[Stream(name, "state", True, self._precision)] = self._spread(value)
            elif self.graph[node].level == (PER_ARRAY if extent is Extent.ONE else SUMMARY):
                others[name] = node
            else:
                source = "norm" if extent is Extent.ONE else "an @array_function"
                cannot_fuse(f"this value for the state's {name!r}", f"it must come from {source}")
        for name, value in columns.items():
            stores[Stream(name, "column", True, self._columns[name])] = self._spread(value)

        lines = self.lines
        lines.run_all_sums()
        write, arguments = lines.launcher([], stores)
        if others:
            entries = ", ".join(f"{name!r}: {lines.evaluate(i)}" for name, i in others.items())
            write = f"runner.also_storing({write}, {{{entries}}})"
        values = tuple_of(lines.evaluate(self.graph.node_of(result)) for result in results)
        lines.written.append(f"return {write}, {tuple_of(arguments)}, {values}")


def _slots(operands: Sequence[Any]) -> str:
    return ", ".join(f"{{{i}}}" for i in range(len(operands)))
