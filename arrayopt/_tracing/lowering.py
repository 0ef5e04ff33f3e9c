"""Turns a graph into passes, and the lines of Python that run between them.

The lines use the variables `block`, `launch`, `members`, `cohorts` and `calls` of `program.py`.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

from .._arrays.fields import Extent
from . import graph as ops
from .graph import Graph, Level, Node, Origin, Scope, ancestors, kernel_nodes
from .operations import Operation
from .passes import Instruction, Number, Pass, Place, Stream
from .standins import SPELLINGS
from .trace import Layout, make_dict, make_tuple


class Line(NamedTuple):
    text: str
    origin: Origin | None = None
    among_blocks: str | None = None
    """What takes the place of `text` when the model has other blocks, or other processes."""


class Segment(NamedTuple):
    """The lines from a branch that was taken to the next branch, or to the end."""

    lines: list[Line]
    condition: Line | None


class Lowering:
    """A value's line is written only when something needs it.

    So sums wait as long as they can, and those that are then ready share a pass. `name_of` gives
    the name by which the lines can reach an object.
    """

    def __init__(self, layout: Layout, name_of: Callable[[object], str]) -> None:
        self._layout, self._name_of = layout, name_of
        self._lines: list[Line] = []
        self._done: set[Node] = set()
        self._nodes: Sequence[Node] = ()
        self._requirements: list[tuple[Node, Exception]] = []

    def last_segment(self, graph: Graph) -> Segment:
        for condition in graph.conditions:
            self._nodes = graph.nodes[: condition.node_count]
            if condition.refusal:
                self._requirements.append((condition.node, condition.refusal))
                self._test_requirements()
            else:
                test = self._test(condition.node)
                if condition is graph.conditions[-1] and not graph.result:
                    return Segment(self._lines, test)
                self._lines = []
        self._nodes = graph.nodes
        for node in graph.nodes:
            if isinstance(node.op, ops.Sum | ops.Pool | ops.Call | ops.Gather):
                self._evaluate(node)
        writes = [f"*{self._launch([], graph.stores)}"] if graph.stores else []
        for (field, _), node in graph.other_stores.items():
            writes.append(f"*block.storing({field!r}, {self._evaluate(node)})")
        result = graph.result and self._evaluate(graph.result)
        joined = writes[0][1:] if len(writes) == 1 else f"[{', '.join(writes)}]"
        return Segment([*self._lines, Line(f"return {joined}, {result}")], None)

    def _name(self, node: Node) -> str:
        match node.op:
            case ops.Constant(float(value)) if not math.isfinite(value):
                return self._name_of(value)
            case ops.Constant(value):
                text = repr(value) if ops.is_literal(node.op) else self._name_of(value)
                return f"({text})" if text.startswith("-") else text
            case ops.Input(name):
                return name
        return f"s{node.number}"

    def _evaluate(self, node: Node) -> str:
        """Write the lines that compute a node, and return its name.

        One that differs by cohort is left to the loops that use it.
        """
        if node not in self._done:
            is_pass = isinstance(node.op, ops.Sum | ops.Spill)
            if isinstance(node.op, ops.Sum):
                # Let functions on real arrays run first, so that sums of their results can join.
                for spill in self._ready(ops.Spill):
                    self._evaluate(spill)
            for needed in _given(node.needs) if is_pass else node.needs:
                self._evaluate(needed)
        if node not in self._done:  # a requirement may have needed it meanwhile
            if isinstance(node.op, ops.Sum):
                self._write_sums(sorted(self._ready(ops.Sum), key=lambda each: each.level))
            elif node.level is not Level.COHORT:
                self._write(node)
            self._done.add(node)
        return self._name(node)

    def _test(self, node: Node) -> Line:
        """Python is quicker to compare within an `if`, so a condition gets no line of its own."""
        if not isinstance(node.op, ops.Pure):
            return Line(self._evaluate(node))
        for needed in node.needs:
            self._evaluate(needed)
        return Line(self._pure(node.op.function, node.operands), node.origin)

    def _write(self, node: Node) -> None:
        name = self._name(node)
        match node.op:
            case ops.Pool(scope):
                self._write_pool(name, scope, _tuple(map(self._name, node.operands)))
                self._done.add(node)
                self._test_requirements()
            case ops.RootOfSize():
                self._lines.append(Line(f"{name} = block.roots_of_sizes()"))
                self._write_pool(f"({name},)", Scope.LEAF, f"({name},)")
            case ops.Spill(stream):
                self._lines.append(Line(self._launch([], {stream: node.operands[0]})))
                self._lines.append(Line(f"{name} = block.spilled({stream.name!r})"))
            case ops.Constant() | ops.Input():
                pass
            case _:
                self._lines.append(self._assignment(node))

    def _assignment(self, node: Node, indent: str = "") -> Line:
        target, names = f"{indent}{self._name(node)} = ", list(map(self._name, node.operands))
        match node.op:
            case ops.Pure(function):
                text = self._pure(function, node.operands)
            case ops.Gather():
                text = self._for_each_cohort(node.operands, names[0])
            case ops.Call(function, position, ()):
                called, arguments = self._name_of(function), ", ".join(names)
                shared = f"{target}calls.result({position}, {called}, {arguments})"
                alone = f"{target}{called}({arguments})"
                return Line(
                    shared if self._layout.has_several_cohorts else alone, node.origin, shared
                )
            case ops.Call(function, _, places):
                arguments = ", ".join(self._by_leaf(operand, True) for operand in node.operands)
                text = f"block.call({self._name_of(function)}, {places}, {arguments})"
            case Operation():  # on the way to a state or an argument of one number for each leaf
                arguments = ", ".join(self._by_leaf(operand, False) for operand in node.operands)
                text = f"block.on_vectors({node.op.array_api!r}, {arguments})"
            case ops.Read(field, extent):
                text = f"block.{'vector' if extent is Extent.ONE else 'summaries'}({field!r})"
        return Line(target + text, node.origin)

    def _pure(self, function: ops.Function, operands: Sequence[Node]) -> str:
        names = list(map(self._name, operands))
        if function in SPELLINGS:
            return SPELLINGS[function].format(*names)
        if function is make_dict:
            return f"{{{names[0]}: {names[1]}}}"
        if function is getattr:
            return f"{names[0]}.{names[1][1:-1]}"
        return _tuple(names) if function is make_tuple else self._name_of(function) + _tuple(names)

    def _for_each_cohort(self, nodes: Sequence[Node], expression: str) -> str:
        """A list of the values of an expression in these nodes."""
        needed = ancestors(nodes, lambda node: node.level is Level.COHORT)
        if not (varying := [node for node in needed if node.level is Level.COHORT]):
            return f"[{expression}]" + " * len(cohorts)" * self._layout.has_several_cohorts
        name = f"each{len(self._done)}_{len(self._lines)}"
        self._lines += [Line(f"{name} = []"), Line("for cohort in cohorts:")]
        self._lines += [self._assignment(n, "    ") for n in varying if type(n.op) is not ops.Input]
        self._lines.append(Line(f"    {name}.append({expression})"))
        return name

    def _by_leaf(self, node: Node, splits_vectors: bool) -> str:
        if node.level is Level.COHORT:
            return f"block.by_leaf({self._for_each_cohort([node], self._name(node))})"
        is_split = splits_vectors and node.level is Level.LEAF
        return f"block.entries({self._name(node)})" if is_split else self._name(node)

    def _write_pool(self, target: str, scope: Scope, values: str) -> None:
        alone = "" if target == values else f"{target} = {values}"
        self._lines.append(Line(alone, None, f"{target} = yield Scope.{scope.name}, {values}"))

    def _write_sums(self, sums: list[Node]) -> None:
        self._done.update(sums)
        target, launch = _tuple(map(self._name, sums)), self._launch(sums, {})
        waiting = f"{target} = yield Scope.BLOCK, {launch}"
        self._lines.append(Line(f"{target} = {launch}", None, waiting))
        if norms := [self._name(node) for node in sums if node.level is Level.LEAF]:
            self._write_pool(_tuple(norms), Scope.LEAF, _tuple(norms))
        self._test_requirements()

    def _launch(self, sums: list[Node], stores: dict[Stream, Node]) -> str:
        """Build a pass, and return the expression that launches it."""
        terms = [node.operands[0] for node in sums]
        roots = [*terms, *stores.values()]
        for node in _given(roots):
            self._evaluate(node)
        nodes = [node for node in kernel_nodes(roots) if node.level is not Level.ARRAYS]
        position = {node: i for i, node in enumerate(nodes)}
        instructions, numbers, vectors = [], list[Node](), list[str]()
        for node in nodes:
            if isinstance(node.op, Stream | Operation):
                instructions.append(
                    Instruction(node.op, tuple(map(position.__getitem__, node.operands)))
                )
            elif isinstance(node.op, ops.Constant) and math.isfinite(
                value := cast(float, node.op.value)
            ):
                instructions.append(Instruction(float(value)))
            elif node.level is Level.LEAF:
                stream = Stream(Place.VECTOR, str(len(vectors)), self._layout.dtype)
                instructions.append(Instruction(stream))
                vectors.append(self._name(node))
            else:
                instructions.append(Instruction(Number(len(numbers))))
                numbers.append(node)
        built = Pass(
            self._layout.dtype,
            tuple(instructions),
            tuple(position[term] for term in terms),
            sum(node.level is Level.LEAF for node in sums),
            tuple((stream, position[node]) for stream, node in stores.items()),
            any(stream.place is Place.ROWS for stream in self._layout.columns),
        )
        arguments = ", ".join(["members", self._packed(numbers), *vectors])
        return f"launch[{self._name_of(built)}]({arguments})"

    def _packed(self, numbers: list[Node]) -> str:
        """A row of doubles for each cohort, as bytes."""
        if not numbers:
            return 'b""'
        row = self._name_of(_packer(len(numbers))) + _tuple(map(self._name, numbers))
        if not self._layout.has_several_cohorts:
            return row
        return f'b"".join({self._for_each_cohort(numbers, row)})'

    def _is_ready(self, roots: Iterable[Node]) -> bool:
        """Whether these need no further pass or pool."""
        waiting = (
            n for n in ancestors(roots, lambda n: n not in self._done) if n not in self._done
        )
        return not any(isinstance(node.op, ops.Sum | ops.Pool | ops.Spill) for node in waiting)

    def _ready(self, kind: type) -> list[Node]:
        nodes = (node for node in self._nodes if type(node.op) is kind and node not in self._done)
        return [node for node in nodes if self._is_ready(node.needs)]

    def _test_requirements(self) -> None:
        while ready := [each for each in self._requirements if self._is_ready([each[0]])]:
            self._requirements.remove(ready[0])
            test, refusal = self._test(ready[0][0]), ready[0][1]
            error = self._name_of(type(refusal)) + _tuple(map(repr, refusal.args))
            self._lines.append(Line(f"if not ({test.text}): raise {error}", test.origin))


@functools.cache
def _packer(count: int) -> Callable[..., bytes]:
    return struct.Struct(f"{count}d").pack


def _given(roots: Iterable[Node]) -> list[Node]:
    return [node for node in kernel_nodes(roots) if not node.is_in_kernel]


def _tuple(items: Iterable[str]) -> str:
    names = list(items)
    return f"({names[0]},)" if len(names) == 1 else f"({', '.join(names)})"
