"""The values of a recorded step, and what each depends on."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .operations import OPERATIONS
from .standins import Value, cannot_fuse

SCALAR, PER_ARRAY, ELEMENT, SUMMARY = range(4)
"""A value is one number for the model, one for each array, one for each element, or real arrays."""


class Node(NamedTuple):
    """`kind` is an operation or one of these, with their `detail`:

    "load" (a stream), "constant" (text and value), "python" (a template), "sum" (for one array,
    its root), "exchange" (the scope), "part" (a position in an exchange) and "spill" (elements
    written out as real arrays).
    """

    kind: str
    level: int
    operands: tuple[int, ...]
    detail: Any

    @property
    def is_in_kernel(self) -> bool:
        """Arithmetic on one array's numbers is too, since that costs less than a call outside."""
        return self.kind == "load" or self.kind in OPERATIONS


class Graph(list[Node]):
    """Nodes in the order they were made. The same value is never there twice."""

    def __init__(self) -> None:
        self._index: dict[Node, int] = {}
        self.booleans: set[int] = set()

    def add(self, kind: str, level: int, operands: Iterable[int] = (), detail: Any = None) -> int:
        node = Node(kind, level, tuple(operands), detail)
        if node not in self._index:
            self._index[node] = len(self)
            self.append(node)
        return self._index[node]

    def node_of(self, value: Any) -> int:
        if isinstance(value, Value):
            return value.node
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):  # these have no literal
            return self.add("python", SCALAR, (), str(value))
        if type(value) is tuple:
            template = f"({''.join(f'{{{i}}},' for i in range(len(value)))})"
            return self.add("python", SCALAR, map(self.node_of, value), template)
        if not isinstance(value, float | int | str | None):
            cannot_fuse(f"a {type(value).__name__} from outside", "pass numbers as hyperparameters")
        # The text keeps 1, 1.0 and True apart, and 0.0 from -0.0.
        return self.add("constant", SCALAR, (), (repr(value), value))

    def ancestors(
        self, roots: Iterable[int], through: Callable[[int], bool] = lambda _: True
    ) -> list[int]:
        found, stack = set(), list(roots)
        while stack:
            if (i := stack.pop()) not in found:
                found.add(i)
                stack += self[i].operands if through(i) else ()
        return sorted(found)

    def of_elements(self, roots: Iterable[int]) -> list[int]:
        """The nodes that a kernel computes for these, and those that it takes directly."""
        return self.ancestors(roots, lambda i: self[i].is_in_kernel)

    def inputs(self, roots: Iterable[int], level: int) -> list[int]:
        """What a pass over these elements needs at one level, other than constants."""
        given = [i for i in self.of_elements(roots) if not self[i].is_in_kernel]
        return [i for i in given if self[i].level == level and self[i].kind != "constant"]
