"""Records one path through a function of arrays, by running it on stand-ins."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from .._arrays.fields import ELEMENTWISE, Extent, Outer, StateField, field_of
from .._arrays.types import Traced
from . import graph as ops
from .graph import Condition, Function, Graph, Level, Node, Origin, Scope
from .operations import OPERATIONS
from .passes import FACTORS, Place, Stream
from .standins import Element, Scalar, StandIn, Summary, cannot_fuse

ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Layout(NamedTuple):
    """What a function is recorded for."""

    columns: tuple[Stream, ...]
    """The caller's arrays. The first is the parameter."""
    dtype: str
    """What the passes compute in."""
    shown_dtype: str
    """What the function is told, so that the blocks of one model reach the same conclusions."""
    has_several_cohorts: bool = False


class Diverged(Exception):
    """The cohorts of a block take different sides of a branch. Its argument is each one's side."""


class _Undecided(BaseException):
    """Stops a recording at a branch that has not been taken yet. A rule must not catch it."""


def record(function: Callable[[Trace], object], layout: Layout, sides: Sequence[bool]) -> Graph:
    """Take these sides of the branches, and stop at any further one."""
    trace = Trace(layout, sides)
    token = ACTIVE.set(trace)
    try:
        trace.graph.result = trace.node_of(function(trace))
    except _Undecided:
        pass
    finally:
        ACTIVE.reset(token)
    return trace.graph


def make_tuple(*items: object) -> tuple[object, ...]:
    return items


def make_dict(key: object, value: object) -> dict[object, object]:
    return {key: value}


def common_side(conditions: list[object]) -> bool:
    if not any(conditions) or all(conditions):
        return bool(conditions[0])
    raise Diverged(list(map(bool, conditions)))


class Trace:
    """The function is written for one leaf. Its stand-ins stand for every leaf of a block."""

    def __init__(self, layout: Layout, sides: Sequence[bool]) -> None:
        self.layout, self.graph = layout, Graph()
        self.columns = {stream.name: stream for stream in layout.columns}
        self.norm_overflow: Exception | None = None
        """If set, the refusal for a leaf whose norm overflows."""
        self._sides, self._taken = iter(sides), dict[Node, bool]()
        self._effects: list[Node] = []
        self._scratch_count = 0

    def node_of(self, value: object) -> Node:
        if isinstance(value, StandIn):
            return value._node
        if isinstance(value, tuple):
            make = type(value) if hasattr(value, "_fields") else make_tuple
            return self._scalar(ops.Pure(make), value)._node
        if isinstance(value, list | dict):
            cannot_fuse(f"a {type(value).__name__} as a value", "use a tuple")
        value = value.item() if isinstance(value, np.generic) else value
        return self.graph.add(ops.Constant(value), Level.BLOCK)

    # Inputs.

    def input(self, name: str) -> Traced:
        return Scalar(self, self.graph.add(ops.Input(name), Level.BLOCK))

    def cohort(self) -> Traced:
        """Whichever entry of the input "cohorts" a leaf belongs to."""
        if not self.layout.has_several_cohorts:
            return self.item(self.input("cohorts"), 0)
        return Scalar(self, self.graph.add(ops.Input("cohort"), Level.COHORT))

    def load(self, column: str) -> Traced:
        return Element(self, self.graph.add(self.columns[column], Level.ELEMENT))

    def load_rounding(self, column: str) -> Traced:
        """The sign of what `load` has rounded away."""
        stream = self.columns[column]
        if (stream.dtype, self.layout.dtype) != ("float64", "float32"):
            return 0.0
        return Element(self, self.graph.add(stream._replace(gives_rounding=True), Level.ELEMENT))

    def load_state(self, name: str, field: StateField = ELEMENTWISE) -> Traced:
        if field.extent is Extent.ELEMENTS:
            return Element(self, self.graph.add(self._state_stream(name, field), Level.ELEMENT))
        kind, level = _OTHER_STATE[field.extent]
        return kind(self, self.graph.add(ops.Read(name, field.extent), level))

    def _state_stream(self, name: str, field: StateField) -> Stream:
        return Stream(Place.STATE, name, "bfloat16" if field.is_narrow else self.layout.dtype)

    # Plain values.

    def pure(self, function: Function, *operands: object) -> Traced:
        return self._scalar(ops.Pure(function), operands)

    def item(self, container: object, key: object) -> Traced:
        return self.pure(operator.getitem, container, key)

    def call(self, function: Function, *arguments: object) -> Traced:
        result = self._scalar(ops.Call(function, len(self._effects)), arguments, self._last_effect)
        self._effects.append(self.node_of(self.gather(result) if self.varies(result) else result))
        return result

    def gather(self, value: object) -> Traced:
        return Scalar(self, self.graph.add(ops.Gather(), Level.BLOCK, self.node_of(value)))

    def by_key(self, key: object, value: object) -> Traced:
        """A dict with an entry for each cohort."""
        if self.varies(key) or self.varies(value):
            return self.pure(dict, self.gather((key, value)))
        return self.pure(make_dict, key, value)

    def _scalar(self, op: ops.Op, values: Iterable[object], after: Node | None = None) -> Scalar:
        operands = list(map(self.node_of, values))
        level = max((node.level for node in operands), default=Level.BLOCK)
        if level > Level.COHORT:
            cannot_fuse("an array where a number is needed", "reduce it with totals first")
        node = self.graph.add(op, level, *operands, after=after)
        node.origin = node.origin or _origin()
        return Scalar(self, node)

    @property
    def _last_effect(self) -> Node | None:
        """Calls and pools keep their order, which every block and every process must share."""
        return self._effects[-1] if self._effects else None

    # Sums.

    def sum(self, element: Element) -> Traced:
        """Over this block alone."""
        return Scalar(self, self.graph.add(ops.Sum(), Level.BLOCK, self._spread(element)))

    def pool(self, scope: Scope, *values: Scalar) -> tuple[Traced, ...]:
        op, nodes = ops.Pool(scope, len(self._effects)), map(self.node_of, values)
        self._effects.append(self.graph.add(op, Level.BLOCK, *nodes, after=self._last_effect))
        return tuple(self.item(Scalar(self, self._effects[-1]), i) for i in range(len(values)))

    def totals(self, *elements: Element) -> tuple[Traced, ...]:
        if any(self.node_of(each).level is not Level.ELEMENT for each in elements):
            cannot_fuse("totals of a norm or a number", "give it a value for each element")
        return self.pool(Scope.TUNER, *map(self.sum, elements))

    def norm(self, element: Element, is_mean: bool = False) -> Traced:
        if element._node.level is not Level.ELEMENT:
            return self.apply("abs", element)
        squares = element * element
        if self.norm_overflow:
            self.require(self.sum(squares) < np.inf, self.norm_overflow)
        norm = Element(self, self.graph.add(ops.Sum(), Level.LEAF, squares._node))
        if not is_mean:
            return norm
        root_of_size = Element(self, self.graph.add(ops.RootOfSize(), Level.LEAF))
        return norm / self.apply("maximum", root_of_size, 1)

    # Elements, and real arrays.

    def apply(self, name: str, *operands: object) -> Traced:
        operation, nodes = OPERATIONS[name], list(map(self.node_of, operands))
        for op in (node.op for node in nodes):
            if isinstance(op, ops.Constant) and not isinstance(op.value, float | int):
                what = f"a {type(op.value).__name__} from outside"
                cannot_fuse(what, "pass numbers as hyperparameters")
        level = max(node.level for node in nodes)
        kinds = "".join("b" if node.is_boolean else "f" for node in nodes)
        if kinds != operation.operands or level not in (Level.LEAF, Level.ELEMENT):
            cannot_fuse(
                f"{name} with these operands",
                "give it at least one array, and turn booleans into numbers with xp.where",
            )
        return Element(self, self.graph.add(operation, level, *nodes))

    def uniform(self, like: Element, key: Scalar) -> Traced:
        if like._node.level is not Level.ELEMENT:
            cannot_fuse("noise like a norm", "give it a value for each element")
        x = self.load(self.layout.columns[0].name)
        return self.apply("uniform", x, self.item(key, 0), self.item(key, 1))

    def dithered(self, value: object, dtype: str, key: Scalar) -> Traced:
        element = Element(self, self._spread(value))
        return self.apply(f"dither_to_{dtype}", element, self.item(key, 0))

    def _spread(self, value: object) -> Node:
        """The node of a value, given to every element if it is not theirs already."""
        if (node := self.node_of(value)).is_boolean:
            cannot_fuse("a boolean array as a result", "turn it into numbers with xp.where")
        if node.level is Level.ELEMENT:
            return node
        zeros = self.apply("zeros_like", self.load(self.layout.columns[0].name))
        return self.node_of(zeros + value)

    def call_on_arrays(
        self, function: Function, results: Sequence[object], arguments: Sequence[object]
    ) -> list[Traced]:
        """Run a function on each leaf's real arrays, which pass through scratch memory.

        `results` has the annotation of each value that it returns.
        """
        add, nodes = self.graph.add, list(map(self.node_of, arguments))
        for i, node in enumerate(nodes):
            if node.level is Level.ELEMENT:
                stream = self._scratch()._replace(is_written=True)
                nodes[i] = add(ops.Spill(stream), Level.ARRAYS, self._spread(arguments[i]))
        extents = [field_of(annotation).extent for annotation in results]
        streams = [self._scratch() if extent is Extent.ELEMENTS else None for extent in extents]
        op = ops.Call(function, len(self._effects), tuple(s.name if s else None for s in streams))
        self._effects.append(call := add(op, Level.ARRAYS, *nodes, after=self._last_effect))
        call.origin = _origin()

        def result(i: int, stream: Stream | None) -> Traced:
            if not stream:
                item = ops.Pure(operator.getitem)
                return Summary(self, add(item, Level.ARRAYS, call, self.node_of(i)))
            places = FACTORS if results[i] is Outer else [Place.SCRATCH]
            loads = (add(stream._replace(place=each), Level.ELEMENT, after=call) for each in places)
            return functools.reduce(operator.mul, (Element(self, load) for load in loads))

        return list(itertools.starmap(result, enumerate(streams)))

    def _scratch(self) -> Stream:
        self._scratch_count += 1
        return Stream(Place.SCRATCH, str(self._scratch_count), self.layout.dtype)

    # Control.

    def varies(self, value: object) -> bool:
        return self.node_of(value).level is Level.COHORT

    def _for_all_cohorts(self, combine: Function, value: object) -> Node:
        return self.node_of(self.pure(combine, self.gather(value)) if self.varies(value) else value)

    def require(self, condition: object, refusal: Exception) -> None:
        """Raise a copy of `refusal` unless `condition` holds, as soon as its sums exist."""
        node = self._for_all_cohorts(all, condition)
        self.graph.conditions.append(Condition(node, len(self.graph.nodes), refusal))

    def holds_for(self, combine: Function, condition: object) -> bool:
        """A branch on `any` or `all` of the cohorts, which keeps them together."""
        return self.branch(Scalar(self, self._for_all_cohorts(combine, condition)))

    def branch(self, condition: Scalar) -> bool:
        if (node := self._for_all_cohorts(common_side, condition)) not in self._taken:
            self.graph.conditions.append(Condition(node, len(self.graph.nodes)))
            if (side := next(self._sides, None)) is None:
                raise _Undecided
            self._taken[node] = side
        return self._taken[node]

    # Outputs.

    def store(self, column: str, value: object, dtype: str | None = None) -> None:
        stream = self.columns[column]
        self.graph.stores[stream._replace(dtype=dtype or stream.dtype)] = self._spread(value)

    def store_state(self, name: str, value: object, field: StateField = ELEMENTWISE) -> None:
        if field.extent is Extent.ELEMENTS:
            stream = self._state_stream(name, field)._replace(is_written=True)
            self.graph.stores[stream] = self._spread(value)
        elif (node := self.node_of(value)).level is _OTHER_STATE[field.extent][1]:
            self.graph.other_stores[ops.Read(name, field.extent)] = node
        else:
            source = "norm" if field.extent is Extent.ONE else "an @array_function"
            cannot_fuse(f"this value for the state's {name!r}", f"it must come from {source}")


_OTHER_STATE = {Extent.ONE: (Element, Level.LEAF), Extent.ANY: (Summary, Level.ARRAYS)}


def _origin() -> Origin:
    """The line of the recorded function that is running."""
    frame, ours = (
        sys._getframe(),
        ("arrayopt._tracing.", "arrayopt._policy.math", "arrayopt._policy.noise"),
    )
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno)
