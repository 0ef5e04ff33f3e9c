"""The values of a recorded step, and what each depends on."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .standins import Value, cannot_fuse

SCALAR, PER_ARRAY, ELEMENT, SUMMARY = range(4)
"""A value is one number for the model, one for each array, one for each element, or real arrays."""


class Node(NamedTuple):
    """An element's `kind` is "load" or an operation. Other kinds, with their `detail`:

    "constant" (text and value), "python" (a template), "sum", "exchange" (the scope), "part" (a
    position in an exchange) and "spill" (elements written out as real arrays).
    """

    kind: str
    level: int
    operands: tuple[int, ...]
    detail: Any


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
        """The element nodes behind these, and the nodes that those take directly."""
        return self.ancestors(roots, lambda i: self[i].level == ELEMENT)

    def inputs(self, roots: Iterable[int], level: int) -> list[int]:
        """What a pass over these elements needs at one level, other than constants."""
        nodes = self.of_elements(roots)
        return [i for i in nodes if self[i].level == level and self[i].kind != "constant"]
