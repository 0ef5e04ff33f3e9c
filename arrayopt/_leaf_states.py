"""The view of a run's arrays that users get: a named tuple for each path."""

import collections
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ._arrays.types import Array


class LeafStates(Mapping[str, Any]):
    """Maps each leaf's path to a named tuple of its live state arrays."""

    def __init__(self, paths: Collection[str], find: Callable[[str], dict[str, Array]]) -> None:
        self._paths, self._find = paths, find

    def __getitem__(self, path: str) -> Any:
        return _leaf_state(dict(sorted(self._find(path).items())))

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return repr(dict(self))


def _leaf_state(arrays: dict[str, Array]) -> Any:
    return _leaf_state_type(tuple(arrays))(**arrays)


@functools.cache
def _leaf_state_type(fields: tuple[str, ...]) -> Any:
    methods = {"__slots__": (), "__reduce__": lambda self: (_leaf_state, (self._asdict(),))}
    return type("LeafState", (collections.namedtuple("LeafState", fields),), methods)
