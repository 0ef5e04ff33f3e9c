"""Teaching optree, as each type is first seen, whether it is a leaf, a branch or a constant.

A *constant*, such as a name or a function, is a node with no children. So it is part of a tree's
structure, and no code that works on leaves meets it.
"""

import dataclasses
import numbers
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
import optree

from .libraries import library_of
from .rows import is_sparse

PARAMS, NUMBERS = "arrayopt", "arrayopt.numbers"
"""Namespaces of optree. An integer is a constant in the first, and a leaf in the second."""

_judged: set[type] = set()
_records: set[type] = set()
_constants: set[type] = set()
_lock = threading.Lock()


class Constant:
    """It equals the very same object or, for plain values, an equal one."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return type(other) is Constant and (
            self.value is other.value or _is_same(self.value, other.value)
        )

    def __hash__(self) -> int:
        return 0


class _Unchecked(Constant):
    """A gradient's constants are made anew at each step."""

    def __eq__(self, other: object) -> bool:
        return True

    __hash__ = Constant.__hash__


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is dict and type(b) is dict:
        return a.keys() == b.keys() and all(map(_is_same, a.values(), b.values()))
    return a is b or (type(a) is type(b) and isinstance(a, str | bytes | numbers.Number) and a == b)


def is_record(node: object) -> bool:
    """Whether it is a dataclass, or of a class that is registered with JAX."""
    return type(node) in _records


def is_constant(node: object) -> bool:
    return type(node) in _constants


def holds_arrays(constant: Any) -> bool:
    """Whether it looks like a part of the model, in a container that is not known as a branch."""
    if isinstance(constant, type | ModuleType | str | bytes | range):
        return False
    inside = list(
        constant.values()
        if isinstance(constant, Mapping)
        else constant
        if isinstance(constant, Sequence)
        else ()
    )
    contents: Any = inside, getattr(constant, "__dict__", None)
    return any(map(library_of, optree.tree_leaves(contents))) or hasattr(
        constant, "named_parameters"
    )


def learn(leaves: list[Any]) -> bool:
    """Judge the types that are new. Return whether there were any."""
    if _judged.issuperset(map(type, leaves)):
        return False
    with _lock:
        for kind, example in {type(leaf): leaf for leaf in leaves}.items():
            if kind not in _judged:
                _judge(kind, example)
                _judged.add(kind)
    return True


def _judge(kind: type, example: Any) -> None:
    if not optree.tree_is_leaf(example):  # a list, say, that the caller has taken as a leaf
        return None
    if isinstance(example, int | np.integer | np.bool):
        return _register_constant(kind, [PARAMS])
    is_number = isinstance(example, numbers.Number)
    if is_number or library_of(example) or is_sparse(example):
        return None
    jax = sys.modules.get("jax")
    if jax and jax.tree_util.is_tree_node(kind):
        return _register_record(kind, lambda node, _: _flatten_with_jax(jax, node), _unflatten)
    if dataclasses.is_dataclass(kind):
        return _register_record(kind, _dataclass_flattener(kind), _unflatten_dataclass)
    is_array_like = hasattr(kind, "__array__") and not isinstance(example, str | bytes | type)
    return None if is_array_like else _register_constant(kind, [PARAMS, NUMBERS])


def _register(
    kind: type, namespace: str, flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    holder = Constant if namespace == PARAMS else _Unchecked
    optree.register_pytree_node(
        kind,
        lambda node: flatten(node, holder),
        unflatten,
        path_entry_type=optree.PyTreeEntry,
        namespace=namespace,
    )


def _register_constant(kind: type, namespaces: list[str]) -> None:
    for namespace in namespaces:
        _register(kind, namespace, lambda node, holder: ((), holder(node)), lambda c, _: c.value)
    _constants.add(kind)


def _register_record(
    kind: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]
) -> None:
    for namespace in (PARAMS, NUMBERS):
        _register(kind, namespace, flatten, unflatten)
    _records.add(kind)


def _dataclass_flattener(kind: type) -> Callable[[Any, type[Constant]], tuple[Any, ...]]:
    fields = tuple(field.name for field in dataclasses.fields(kind))
    usual = kind, fields, None

    def flatten(node: Any, holder: type[Constant]) -> tuple[Any, ...]:
        attributes = getattr(node, "__dict__", {})
        if tuple(attributes) == fields:
            return attributes.values(), usual, fields
        names = tuple([name for name in fields if hasattr(node, name)])
        # What was cached from the old arrays would be wrong for the new.
        others = {
            name: value
            for name, value in attributes.items()
            if name not in names and not isinstance(getattr(kind, name, None), cached_property)
        }
        return (
            [getattr(node, k) for k in names],
            (kind, names, holder(others) if others else None),
            names,
        )

    return flatten


def _unflatten_dataclass(known: tuple[Any, ...], children: Iterable[Any]) -> Any:
    """As `copy` does, without `__init__`, which may check or convert its arguments."""
    kind, names, others = known
    node = object.__new__(kind)
    for name, value in (
        *zip(names, children, strict=True),
        *(others.value.items() if others else ()),
    ):
        object.__setattr__(node, name, value)
    return node


def _flatten_with_jax(jax: Any, node: object) -> tuple[Any, ...]:
    pairs, structure = jax.tree.flatten_with_path(node, is_leaf=lambda each: each is not node)
    names = [jax.tree_util.keystr(keys, simple=True) for keys, _ in pairs]
    return [child for _, child in pairs], structure, tuple(names)


def _unflatten(structure: Any, children: Iterable[Any]) -> Any:
    return structure.unflatten(children)
