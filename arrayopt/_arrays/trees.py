"""Flattening parameters and gradients side by side, and naming their leaves by path."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import optree

from .errors import leaf_name
from .nodes import PARAMS, Constant, holds_arrays, is_constant, learn
from .types import Tree

Keys = tuple[Any, ...]
Flatten = Callable[[Tree], list[Any]]
"""Lists the parameters, and then their gradients in the same order."""


def flatten(
    tree: Tree, namespace: str = PARAMS, is_leaf: Any = None, **options: bool
) -> tuple[list[Any], optree.PyTreeSpec]:
    """Dataclasses and JAX's classes are branches, and constants are part of the structure."""
    while True:
        leaves, structure = optree.tree_flatten(tree, is_leaf, namespace=namespace, **options)
        if not learn(leaves):
            return leaves, structure


def leaves_of(tree: Tree, namespace: str = PARAMS) -> list[Any]:
    return flatten(tree, namespace)[0]


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    leaves, structure = flatten(tree)
    return structure.unflatten(map(function, leaves))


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
        raise ValueError(
            "params holds no arrays; it must be an array of floats, or lists, tuples, dicts and "
            "dataclasses of them"
        )
    if len(set(paths)) < len(paths):
        repeated = Counter(paths).most_common(1)[0][0]
        raise ValueError(f"two leaves of params have the path {repeated!r}; rename one")
    return paths


def pair_flattener(structure: optree.PyTreeSpec, paths: list[str], grads: Tree) -> Flatten:
    """For `(params, grads)` like these. It raises ValueError for trees of another structure."""
    if structure.is_leaf():
        return list
    constants = _checked_constants(structure, grads) if structure.namespace else []
    try:
        structure.flatten_up_to(grads)
    except ValueError:
        return _flattener_by_path(structure, paths, constants, grads)
    return optree.treespec_tuple([structure, structure], namespace=PARAMS).flatten_up_to


def _flattener_by_path(
    structure: optree.PyTreeSpec, paths: list[str], constants: list[str], grads: Tree
) -> Flatten:
    """Match leaves whose containers differ: a tuple for a list, or None for a whole branch."""
    own = flatten(grads, is_leaf=is_constant)[1]
    position = {path: i for i, path in enumerate(map(_path, _keys(own)))}
    absent = {
        _path(keys) for keys in _keys(flatten(grads, is_leaf=is_constant, none_is_leaf=True)[1])
    }
    absent -= position.keys()
    missing = [
        path
        for path, keys in zip(paths, _keys(structure), strict=True)
        if path not in position and not any(_path(keys[:n]) in absent for n in range(len(keys) + 1))
    ]
    extra = sorted(position.keys() - {*paths, *constants})
    if missing or extra or len(position) < own.num_leaves:
        faults = [f"{_listing(missing, 'params')} has no gradient"] if missing else []
        faults += [f"{_listing(extra, 'grads')} has no parameter"] if extra else []
        detail = ", and ".join(faults) or "two of its leaves have one path"
        raise ValueError(f"grads does not have the structure of params: {detail}")
    picks = [position.get(path) for path in paths]

    def flatten_pair(pair: Tree) -> list[Any]:
        params, leaves = structure.flatten_up_to(pair[0]), own.flatten_up_to(pair[1])
        return params + [None if pick is None else leaves[pick] for pick in picks]

    return flatten_pair


def _checked_constants(structure: optree.PyTreeSpec, grads: Tree) -> list[str]:
    """The paths of the parameters' constants. A gradient may repeat one, or have None or 0."""

    def by_path(tree: Tree) -> dict[str, Any]:
        leaves, own = flatten(tree, is_leaf=is_constant, none_is_leaf=True)
        return dict(zip(map(_path, _keys(own)), leaves, strict=True))

    params, given = by_path(structure.unflatten([0.0] * structure.num_leaves)), by_path(grads)
    constants = [path for path, value in params.items() if is_constant(value)]
    for path in constants:
        value, prefixes = params[path], itertools.accumulate(path.split("/"), "{}/{}".format)
        if any(given.get(prefix, ...) is None for prefix in ("", *prefixes)):
            continue
        if holds_arrays(value):
            raise TypeError(
                f"{leaf_name(path)} is of type {type(value).__name__}, whose arrays cannot be "
                "trained; put them in a dict or a dataclass, or give it a gradient of None"
            )
        g = given.get(path, value)
        is_void = isinstance(g, np.ndarray) and g.dtype.names is not None  # JAX's float0
        if not (is_void or Constant(g) in (Constant(value), Constant(0))):
            raise TypeError(
                f"{leaf_name(path)} is of type {type(value).__name__}, which cannot be trained, "
                "but it has a gradient; make it a float or an array, or give it None"
            )
    return constants


def _listing(paths: Iterable[str], tree: str) -> str:
    first, *rest = paths
    return leaf_name(first, tree) + (f" (like {len(rest)} more)" if rest else "")
