"""Turns a graph into passes, and the lines of Python that run between them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .graph import PER_ARRAY, SCALAR, SUMMARY, Graph
from .operations import OPERATIONS
from .passes import Instruction, Pass, Stream


class Exchange(NamedTuple):
    """The line at which the parts of a model pool some values."""

    targets: str
    scope: str
    values: str


class Lines:
    """A value's line is written only when something needs it.

    So sums wait as long as they can, and those that are then ready share a pass.
    """

    def __init__(self, graph: Graph, dtype: str, name_of: Callable[[Any], str]) -> None:
        self.written: list[str | Exchange] = []
        self._graph, self._dtype, self._name_of = graph, dtype, name_of
        self._names: dict[int, str] = {}
        self._requirements: list[tuple[int, str]] = []

    def evaluate(self, index: int) -> str:
        """Write the lines that compute a node, and return its name."""
        kind, _, operands, detail = self._graph[index]
        if kind == "constant":
            return f"({detail[0]})" if detail[0].startswith("-") else str(detail[0])
        if kind == "part":
            return f"{self.evaluate(operands[0])}_{detail}"
        if index not in self._names:
            if kind == "sum":
                self._run_sums(index)
            elif kind == "exchange":
                self._run_exchange(index)
            elif kind == "spill":
                stream = Stream(f"spill{index}", "scratch", True, self._dtype)
                launch, arguments = self.launcher([], {stream: operands[0]})
                self.written.append(f"{launch}({', '.join(arguments)})")
                self._assign(index, f"runner.spilled({stream.name!r})")
            elif kind in OPERATIONS:  # on the way to a state of one number for each array
                arguments = [repr(OPERATIONS[kind].array_api), *map(self.evaluate, operands)]
                self._assign(index, f"runner.on_vectors({', '.join(arguments)})")
            else:
                self._assign(index, detail.format(*map(self.evaluate, operands)))
        return self._names[index]

    def require(self, condition: int, reason: str) -> None:
        self._requirements.append((condition, reason))
        self._test_requirements()

    def run_all_sums(self) -> None:
        for i, node in enumerate(self._graph):
            if node.kind in ("sum", "exchange"):
                self.evaluate(i)

    def launcher(self, sums: list[int], stores: dict[Stream, int]) -> tuple[str, list[str]]:
        """Build a pass; return the expression for its launcher, and its arguments."""
        graph = self._graph
        roots = [*(graph[i].operands[0] for i in sums), *stores.values()]
        self._evaluate_inputs(roots)
        numbers, vectors = graph.inputs(roots, SCALAR), graph.inputs(roots, PER_ARRAY)
        nodes = [i for i in graph.of_elements(roots) if graph[i].level != SUMMARY]
        position = {i: p for p, i in enumerate(nodes)}
        instructions = []
        for i in nodes:
            kind, _, operands, detail = graph[i]
            if kind == "constant":
                instructions.append(Instruction(kind, (), float(detail[1])))
            elif i in numbers:
                instructions.append(Instruction("argument", (), numbers.index(i)))
            elif i in vectors:
                stream = Stream(str(vectors.index(i)), "vector", False, self._dtype)
                instructions.append(Instruction("load", (), stream))
            else:
                known = () if kind == "load" else tuple(position[j] for j in operands)
                instructions.append(Instruction(kind, known, detail))
        built = Pass(
            self._dtype,
            tuple(instructions),
            len(numbers),
            tuple(position[i] for i in roots[: len(sums)]),
            sum(graph[i].level == PER_ARRAY for i in sums),
            tuple((stream, position[i]) for stream, i in stores.items()),
        )
        return f"runner[{self._name_of(built)}]", list(map(self.evaluate, numbers + vectors))

    def _evaluate_inputs(self, roots: Iterable[int]) -> None:
        for i in self._graph.of_elements(roots):
            if not self._graph[i].is_in_kernel:
                self.evaluate(i)

    def _is_ready(self, roots: Iterable[int]) -> bool:
        """Whether these need no further pass or exchange."""
        return not any(
            i not in self._names and self._graph[i].kind in ("sum", "exchange", "spill")
            for i in self._graph.ancestors(roots, lambda i: i not in self._names)
        )

    def _assign(self, index: int, expression: str) -> None:
        if index not in self._names:  # a requirement may have needed it meanwhile
            self._names[index] = expression if expression.isidentifier() else f"s{index}"
            if not expression.isidentifier():
                self.written.append(f"s{index} = {expression}")

    def _run_sums(self, wanted: int) -> None:
        graph = self._graph
        # Let a function on real arrays run first, so that the sums of its results can join in.
        for i, node in enumerate(graph):
            if node.kind == "spill" and self._is_ready(node.operands):
                self.evaluate(i)
        self._evaluate_inputs(graph[wanted].operands)
        if wanted in self._names:
            return
        ready = [
            i
            for i, node in enumerate(graph)
            if node.kind == "sum" and i not in self._names and self._is_ready(node.operands)
        ]
        ready.sort(key=lambda i: graph[i].level)
        launch, arguments = self.launcher(ready, {})
        self._names |= {i: f"s{i}" for i in ready}
        self.written.append(
            f"{tuple_of(f's{i}' for i in ready)} = {launch}({', '.join(arguments)})"
        )
        self._test_requirements()

    def _run_exchange(self, index: int) -> None:
        # Every part of the model must reach its exchanges in the same order.
        for i in range(index):
            if self._graph[i].kind == "exchange":
                self.evaluate(i)
        _, _, operands, scope = self._graph[index]
        values = tuple_of(map(self.evaluate, operands))
        if index in self._names:
            return
        targets = tuple_of(f"s{index}_{i}" for i in range(len(operands)))
        self._names[index] = f"s{index}"
        self.written.append(Exchange(targets, scope, values))
        self._test_requirements()

    def _test_requirements(self) -> None:
        for requirement in self._requirements.copy():
            condition, reason = requirement
            if self._is_ready([condition]):
                self._requirements.remove(requirement)
                self.written.append(f"if not {self.evaluate(condition)}: raise Refused({reason!r})")


def tuple_of(items: Iterable[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items).rstrip()})"
