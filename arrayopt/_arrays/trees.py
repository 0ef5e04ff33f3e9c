"""Flattening parameters and gradients side by side, and naming their leaves by path."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import optree

from .errors import leaf_name
from .types import Tree

Keys = tuple[Any, ...]
Flatten = Callable[[Tree], list[Any]]
"""Lists the parameters, and then their gradients in the same order."""


def _path(keys: Keys) -> str:
    return "/".join(map(str, keys))


def _keys(structure: optree.PyTreeSpec) -> list[Keys]:
    """The keys that lead to each leaf, with a named tuple's fields by name."""
    if structure.num_nodes == structure.num_leaves + 1 and structure.type in (list, tuple, dict):
        return structure.paths()  # accessors are fifty times slower
    return [
        tuple([getattr(entry, "field", entry.entry) for entry in accessor])
        for accessor in structure.accessors()
    ]


def paths_of(structure: optree.PyTreeSpec) -> list[str]:
    paths = [_path(keys) for keys in _keys(structure)]
    if not paths:
        raise ValueError("params holds no arrays")
    if len(set(paths)) < len(paths):
        repeated = Counter(paths).most_common(1)[0][0]
        raise ValueError(f"two leaves of params have the path {repeated!r}; rename one")
    return paths


def pair_flattener(structure: optree.PyTreeSpec, paths: list[str], grads: Tree) -> Flatten:
    """For `(params, grads)` like these. It raises ValueError for trees of another structure."""
    if structure.is_leaf():
        return list
    try:
        structure.flatten_up_to(grads)
    except ValueError:
        return _flattener_by_path(structure, paths, grads)
    return optree.treespec_tuple([structure, structure]).flatten_up_to


def _flattener_by_path(structure: optree.PyTreeSpec, paths: list[str], grads: Tree) -> Flatten:
    """Match leaves whose containers differ: a tuple for a list, or None for a whole branch."""
    own = optree.tree_structure(grads)
    position = {path: i for i, path in enumerate(map(_path, _keys(own)))}
    absent = {_path(keys) for keys in _keys(optree.tree_structure(grads, none_is_leaf=True))}
    absent -= position.keys()
    missing = [
        path
        for path, keys in zip(paths, _keys(structure), strict=True)
        if path not in position and not any(_path(keys[:n]) in absent for n in range(len(keys) + 1))
    ]
    extra = sorted(position.keys() - set(paths))
    if missing or extra or len(position) < own.num_leaves:
        faults = [f"{_listing(missing, 'params')} has no gradient"] if missing else []
        faults += [f"{_listing(extra, 'grads')} has no parameter"] if extra else []
        detail = ", and ".join(faults) or "two of its leaves have one path"
        raise ValueError(f"grads does not have the structure of params: {detail}")
    picks = [position.get(path) for path in paths]

    def flatten(pair: Tree) -> list[Any]:
        params, leaves = structure.flatten_up_to(pair[0]), own.flatten_up_to(pair[1])
        return params + [None if pick is None else leaves[pick] for pick in picks]

    return flatten


def _listing(paths: Iterable[str], tree: str) -> str:
    first, *rest = paths
    return leaf_name(first, tree) + (f" (like {len(rest)} more)" if rest else "")
