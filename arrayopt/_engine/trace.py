"""Records one path through a step: element work as passes, scalar work as lines of Python."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import precision
from .operations import OPERATIONS
from .passes import Instruction, Pass, Stream
from .standins import Element, Scalar, Value, cannot_fuse


class Node(NamedTuple):
    """`kind` is "load" or a key of `OPERATIONS` for elements. For scalars it is "constant",
    "python" (`detail` is a template), "sum" or "exchange" (`detail` is the scope)."""

    kind: str
    operands: tuple[int, ...] = ()
    detail: Any = None

    @property
    def is_element(self) -> bool:
        return self.kind == "load" or self.kind in OPERATIONS


class Exchange(NamedTuple):
    """The line at which the parts of a model pool some values."""

    targets: str
    scope: str
    values: str


class Undecided(BaseException):
    """Stops a recording at a branch that has not been taken yet. A rule must not catch it."""

    def __init__(self, condition: str) -> None:
        self.condition = condition


class Trace:
    """Follows `decisions` at each branch, and keeps the lines that come after the last one.

    A scalar's line is written only when something needs it, so sums wait as long as they can and
    those that are then ready share a pass.
    """

    def __init__(
        self,
        columns: Mapping[str, str],
        shown_dtype: str,
        decisions: tuple[bool, ...],
        name_of: Callable[[Any], str],
    ) -> None:
        self.dtype = shown_dtype
        self._columns, self._precision = columns, precision(columns["x"])
        self.lines: list[str | Exchange] = []
        self._decisions = iter(decisions)
        self._name_of = name_of
        self._nodes: list[Node] = []
        self._index: dict[Node, int] = {}
        self._names: dict[int, str] = {}
        self._decided: dict[int, bool] = {}
        self._requirements: list[tuple[int, str]] = []

    # What a step is made of.

    def load(self, name: str) -> Element:
        return Element(self, self._add("load", (), Stream(name, False, False, self._columns[name])))

    def load_state(self, name: str) -> Element:
        return Element(self, self._add("load", (), Stream(name, True, False, self._precision)))

    def python(self, template: str, *operands: Any) -> Scalar:
        return Scalar(self, self._add("python", operands, template))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Scalar:
        if any(isinstance(argument, Element) for argument in arguments):
            cannot_fuse(f"an array as an argument of {function.__name__}", "pass it a sum")
        slots = ", ".join(f"{{{i}}}" for i in range(len(arguments)))
        return self.python(f"{self._name_of(function)}({slots})", *arguments)

    def apply(self, name: str, *operands: Any) -> Element:
        kinds = "".join(self._kind(operand) for operand in operands)
        if kinds != OPERATIONS[name].operands or not any(isinstance(o, Element) for o in operands):
            cannot_fuse(
                f"{name} with these operands",
                "give it at least one array, and turn booleans into numbers with xp.where",
            )
        return Element(self, self._add(name, operands))

    def local_sum(self, element: Element) -> Scalar:
        """Sum over the arrays that run this program together, which may be part of the model."""
        return Scalar(self, self._add("sum", (element,)))

    def exchange(self, scope: str, values: Iterable[Scalar]) -> tuple[Scalar, ...]:
        """Pool values with the other parts of the model."""
        values = tuple(values)
        node = Scalar(self, self._add("exchange", values, scope))
        return tuple(Scalar(self, self._add("part", (node,), i)) for i in range(len(values)))

    def totals(self, elements: Iterable[Element]) -> tuple[Scalar, ...]:
        return self.exchange("totals", map(self.local_sum, elements))

    def require(self, condition: Scalar, reason: str) -> None:
        """Refuse the step unless `condition` holds. It is tested as soon as its sums exist."""
        self._requirements.append((condition.node, reason))
        self._test_requirements()

    def branch(self, condition: Scalar) -> bool:
        if condition.node not in self._decided:
            name = self._evaluate(condition.node)
            decision = next(self._decisions, None)
            if decision is None:
                raise Undecided(name)
            self._decided[condition.node] = decision
            self.lines = []
        return self._decided[condition.node]

    def tuned_scalars(self, elements: Iterable[Element]) -> list[Scalar]:
        """The numbers in these elements that a rule has worked out from its `totals`."""
        return [
            Scalar(self, node)
            for node in self._inputs([element.node for element in elements])
            if any(self._nodes[i].detail == "totals" for i in self._ancestors([node]))
        ]

    def finish(
        self, columns: Mapping[str, Element], state: Mapping[str, Element], results: Iterable[Any]
    ) -> None:
        """End with a line that returns the writing pass, not yet run, and `results`."""
        for i, node in enumerate(self._nodes):
            if node.kind in ("sum", "exchange"):
                self._evaluate(i)
        stores = {Stream(name, True, True, self._precision): e.node for name, e in state.items()}
        stores |= {
            Stream(name, False, True, self._columns[name]): e.node for name, e in columns.items()
        }
        write, arguments = self._pass([], stores)
        values = _tuple(self._evaluate(self._node(result)) for result in results)
        self.lines.append(f"return {write}, {_tuple(arguments)}, {values}")

    # The graph.

    def _add(self, kind: str, operands: Iterable[Any], detail: Any = None) -> int:
        node = Node(kind, tuple(map(self._node, operands)), detail)
        if node not in self._index:
            self._index[node] = len(self._nodes)
            self._nodes.append(node)
        return self._index[node]

    def _node(self, value: Any) -> int:
        if isinstance(value, Value):
            return value.node
        if isinstance(value, np.generic):
            value = value.item()
        if not isinstance(value, float | int | str | None):
            cannot_fuse(f"a {type(value).__name__} from outside", "pass numbers as hyperparameters")
        if isinstance(value, float) and not math.isfinite(value):  # these have no literal
            return self._add("python", (), str(value))
        # The text keeps 1, 1.0 and True apart, and 0.0 from -0.0.
        return self._add("constant", (), (repr(value), value))

    def _kind(self, value: Any) -> str:
        index = self._node(value)
        operation = OPERATIONS.get(self._nodes[index].kind)
        return operation.result if operation else "f"

    def _ancestors(
        self, roots: Iterable[int], through: Callable[[int], bool] = lambda _: True
    ) -> list[int]:
        found, stack = set(), list(roots)
        while stack:
            if (i := stack.pop()) not in found:
                found.add(i)
                stack += self._nodes[i].operands if through(i) else ()
        return sorted(found)

    def _element_graph(self, roots: Iterable[int]) -> list[int]:
        return self._ancestors(roots, lambda i: self._nodes[i].is_element)

    def _inputs(self, roots: Iterable[int]) -> list[int]:
        """The scalars that a pass over these elements is given."""
        graph = ((i, self._nodes[i]) for i in self._element_graph(roots))
        return [i for i, node in graph if not node.is_element and node.kind != "constant"]

    def _is_ready(self, roots: Iterable[int]) -> bool:
        """Whether these need no further pass or exchange."""
        return not any(
            i not in self._names and self._nodes[i].kind in ("sum", "exchange")
            for i in self._ancestors(roots, lambda i: i not in self._names)
        )

    # The lines.

    def _evaluate(self, index: int) -> str:
        """Write the lines that compute a scalar, and return its name."""
        kind, operands, detail = self._nodes[index]
        if kind == "constant":
            return f"({detail[0]})" if detail[0].startswith("-") else str(detail[0])
        if kind == "part":
            return f"{self._evaluate(operands[0])}_{detail}"
        if index not in self._names:
            if kind == "sum":
                self._run_sums(index)
            elif kind == "exchange":
                self._run_exchange(index)
            else:
                self._assign(index, detail.format(*map(self._evaluate, operands)))
        return self._names[index]

    def _assign(self, index: int, expression: str) -> None:
        if index not in self._names:  # a requirement may have needed it meanwhile
            self._names[index] = expression if expression.isidentifier() else f"s{index}"
            if not expression.isidentifier():
                self.lines.append(f"s{index} = {expression}")

    def _run_sums(self, wanted: int) -> None:
        for i in self._inputs(self._nodes[wanted].operands):
            self._evaluate(i)
        if wanted in self._names:
            return
        ready = [
            i
            for i, node in enumerate(self._nodes)
            if node.kind == "sum" and i not in self._names and self._is_ready(node.operands)
        ]
        launch, arguments = self._pass([self._nodes[i].operands[0] for i in ready], {})
        self._names |= {i: f"s{i}" for i in ready}
        self.lines.append(f"{_tuple(f's{i}' for i in ready)} = {launch}({', '.join(arguments)})")
        self._test_requirements()

    def _run_exchange(self, index: int) -> None:
        # Every part of the model must reach its exchanges in the same order.
        for i in range(index):
            if self._nodes[i].kind == "exchange":
                self._evaluate(i)
        _, operands, scope = self._nodes[index]
        values = _tuple(map(self._evaluate, operands))
        targets = _tuple(f"s{index}_{i}" for i in range(len(operands)))
        self._names[index] = f"s{index}"
        self.lines.append(Exchange(targets, scope, values))
        self._test_requirements()

    def _test_requirements(self) -> None:
        for requirement in self._requirements.copy():
            condition, reason = requirement
            if self._is_ready([condition]):
                self._requirements.remove(requirement)
                self.lines.append(f"if not {self._evaluate(condition)}: raise Refused({reason!r})")

    def _pass(self, sums: list[int], stores: dict[Stream, int]) -> tuple[str, list[str]]:
        """Build a pass; return the expression for its launcher, and its arguments."""
        roots = [*sums, *stores.values()]
        inputs = self._inputs(roots)
        position = {i: p for p, i in enumerate(self._element_graph(roots))}
        instructions = []
        for i in position:
            kind, operands, detail = self._nodes[i]
            if kind == "constant":
                instructions.append(Instruction(kind, (), float(detail[1])))
            elif i in inputs:
                instructions.append(Instruction("argument", (), inputs.index(i)))
            else:
                instructions.append(Instruction(kind, tuple(position[j] for j in operands), detail))
        built = Pass(
            self._precision,
            tuple(instructions),
            len(inputs),
            tuple(position[i] for i in sums),
            tuple((stream, position[i]) for stream, i in stores.items()),
        )
        return f"launchers[{self._name_of(built)}]", [self._evaluate(i) for i in inputs]


def _tuple(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"
