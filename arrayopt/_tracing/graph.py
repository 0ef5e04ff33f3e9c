"""A recorded function as data: its values, what each depends on, and what it does with them."""

from collections.abc import Callable, Iterable
from enum import Enum, IntEnum
from typing import NamedTuple

from .._arrays.fields import Extent
from .operations import Operation
from .passes import Stream

type Function = Callable[..., object]


class Level(IntEnum):
    """A value is the same for a whole block, or differs by cohort, by leaf or by element."""

    BLOCK = 0
    COHORT = 1
    LEAF = 2
    ELEMENT = 3
    ARRAYS = 4
    """A real array for each leaf, which only an array function can use."""


class Scope(Enum):
    """What a pooled value spans."""

    TUNER = "sums, over the blocks that share a self-tuning rule"
    MODEL = "norms, over every block"
    LEAF = "each leaf's norms, over the processes that hold its pieces"
    BLOCK = "a launch's own sums, which are read once the other blocks have launched too"


class Constant(NamedTuple):
    value: object


class Input(NamedTuple):
    name: str


class Pure(NamedTuple):
    """Python's work on plain values. It may be shared, repeated or left out."""

    function: Function


class Call(NamedTuple):
    """A user's function, which runs once. `position` tells equal calls apart."""

    function: Function
    position: int
    places: tuple[str | None, ...] = ()
    """For a function on the real arrays: each result's scratch memory, or None for a summary."""


class Gather(NamedTuple):
    """A list of its operand's value for each cohort."""


class Sum(NamedTuple):
    """Over a block's elements; at the level of a leaf, the root of each leaf's own sum."""


class Pool(NamedTuple):
    scope: Scope
    position: int


class Read(NamedTuple):
    """A field of the state that is not kept for each element."""

    field: str
    extent: Extent


class RootOfSize(NamedTuple):
    """The square root of each leaf's count of real numbers."""


class Spill(NamedTuple):
    """Elements written to scratch memory, as real arrays."""

    stream: Stream


type Op = (
    Constant | Input | Pure | Call | Gather | Sum | Pool | Read | RootOfSize | Spill
    | Stream | Operation
)  # fmt: skip


class Origin(NamedTuple):
    file: str
    function: str
    line: int


class Node:
    """One value. `after` is a node that must be computed first, though it is not an operand."""

    def __init__(
        self, number: int, op: Op, level: Level, operands: tuple[Node, ...], after: Node | None
    ) -> None:
        self.number, self.op, self.level, self.operands = number, op, level, operands
        self.needs = (after, *operands) if after else operands
        self.origin: Origin | None = None
        self.is_boolean = isinstance(op, Operation) and op.result == "b"
        self.is_in_kernel = isinstance(op, Stream | Operation)
        """Arithmetic on a leaf's numbers is too, since that costs less than a call outside."""


class Condition(NamedTuple):
    """A branch or, with a `refusal`, a requirement. It came after `node_count` nodes."""

    node: Node
    node_count: int
    refusal: Exception | None = None


class Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.conditions: list[Condition] = []
        self.stores: dict[Stream, Node] = {}
        self.other_stores: dict[Read, Node] = {}
        self.result: Node | None = None
        """None if the recording stopped at its last condition."""
        self._known: dict[object, Node] = {}

    def add(self, op: Op, level: Level, *operands: Node, after: Node | None = None) -> Node:
        """The same value is never there twice."""
        # A constant's text keeps 1, 1.0 and True apart, and 0.0 from -0.0.
        identity = (repr(op), id(op.value) * (not is_literal(op))) if type(op) is Constant else op
        if (key := (type(op), identity, level, operands)) not in self._known:
            self._known[key] = Node(len(self.nodes), op, level, operands, after)
            self.nodes.append(self._known[key])
        return self._known[key]


def is_literal(op: Op) -> bool:
    return isinstance(op, Constant) and type(op.value) in (float, int, bool, str, type(None))


def ancestors(roots: Iterable[Node], through: Callable[[Node], object] = bool) -> list[Node]:
    """The roots and what they need, in order. The search goes on only `through` some nodes."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.needs if through(node) else ()
    return sorted(found, key=lambda node: node.number)


def kernel_nodes(roots: Iterable[Node]) -> list[Node]:
    """The nodes that a kernel computes for these, and those that it is given."""
    return ancestors(roots, lambda node: node.is_in_kernel)
