"""Which group each leaf belongs to. Group 0 takes the leaves that no key does."""

import numbers
from collections.abc import Callable, Sequence

import numpy as np

from .._arrays.types import Array
from .patterns import Patterns

type Key = str | Callable[[str, Array], object]
"""A glob pattern over paths, or a test of a leaf's path and array."""


def label_of(key: Key, position: int) -> str:
    """It is the same in every process, since checkpoints hold it."""
    return key if isinstance(key, str) else f"<function {position}>"


class Selector:
    """The first key that matches wins."""

    def __init__(self, keys: Sequence[Key]) -> None:
        self.labels = [label_of(key, i) for i, key in enumerate(keys)]
        self._tests = {i: key for i, key in enumerate(keys, 1) if not isinstance(key, str)}
        self._numbers = [i for i in range(1, len(keys) + 1) if i not in self._tests]
        self._patterns = Patterns([self.labels[i - 1] for i in self._numbers])

    def _matching(self, path: str) -> list[int]:
        return [self._numbers[i] for i in self._patterns.matching(path)]

    def candidates(self, path: str) -> list[int]:
        """The tests that come before the first pattern that matches, and then that or group 0."""
        first = next(iter(self._matching(path)), 0)
        return [*(i for i in self._tests if i < first or not first), first]

    def assign(self, paths: Sequence[str], arrays: Sequence[Array]) -> list[int]:
        """A key that gets no leaf is a mistake, unless it is a "*" for whatever is left."""
        if not self.labels:
            return [0] * len(paths)
        arrays = [np.asarray(x) if isinstance(x, numbers.Number) else x for x in arrays]
        groups = list(map(self._group, paths, arrays))
        for i in sorted(set(range(1, len(self.labels) + 1)).difference(groups)):
            if (label := self.labels[i - 1]) != "*":
                raise ValueError(f"groups[{label!r}] {self._why_empty(i, paths, arrays, groups)}")
        return groups

    def _group(self, path: str, array: Array) -> int:
        *tests, otherwise = self.candidates(path)
        return next((i for i in tests if self._tests[i](path, array)), otherwise)

    def _why_empty(
        self, i: int, paths: Sequence[str], arrays: Sequence[Array], groups: list[int]
    ) -> str:
        for path, array, winner in zip(paths, arrays, groups, strict=True):
            if self._tests[i](path, array) if i in self._tests else i in self._matching(path):
                earlier = self.labels[winner - 1]
                return f"can never apply, as {earlier!r} comes first and takes {path!r}; swap them"
        shown = ", ".join(map(repr, paths[:10])) + (", ..." if len(paths) > 10 else "")
        return f"matches no leaf; the paths are {shown}"
