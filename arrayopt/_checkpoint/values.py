"""Policies, trees and state as JSON, with their arrays set aside."""

import enum
import importlib
import importlib.util
from collections.abc import Collection
from typing import Any

import numpy as np
import optree

from .. import projections, rules, schedules
from .._arrays.dtypes import dtype_name
from .._arrays.labels import is_labelled
from .._arrays.libraries import library_of, to_numpy
from .._arrays.nodes import PARAMS, is_constant, is_record
from .._arrays.trees import flatten
from .._arrays.types import Tree
from .._policy.fields import Checked, fields_of, same_value
from .._policy.policy import OPTIONS, Policy
from .._policy.ranges import is_array
from ..solvers._fista import FISTA
from ..solvers._lbfgs import LBFGS
from . import labelled
from .archive import Arrays

_PLAIN = {type(None), bool, int, float, str}
BUILT_IN = {
    name: kind
    for module in (projections, rules, schedules)
    for name in module.__all__
    if isinstance(kind := getattr(module, name), type)
} | {"LBFGS": LBFGS, "FISTA": FISTA}
"""The only classes that a file can name."""


class UserCodeError(Exception):
    """The file has only the name of this part of a policy."""


class Encoder:
    """JSON's own values stand for themselves; anything else is a dict with one tag."""

    def __init__(self) -> None:
        self.arrays: Arrays = {}

    def encode(self, value: Any, where: str, allow_code: bool = False) -> Any:
        def inner(entry: Any, key: Any) -> Any:
            if type(entry) in _PLAIN:
                return entry
            return self.encode(entry, f"{where}[{key!r}]", allow_code)

        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.str_):
            return str(value)
        if type(value) is complex:
            return {"complex": [value.real, value.imag]}
        if labelled.kind_of(type(value)):
            return {"labelled": self.encode(labelled.parts_of(value), where)}
        if hasattr(value, "_asdict"):
            value = value._asdict()
        if isinstance(value, dict):
            return {"dict": [[inner(k, k), inner(entry, k)] for k, entry in value.items()]}
        if isinstance(value, list | tuple | range):
            entries = [inner(entry, i) for i, entry in enumerate(value)]
            return entries if isinstance(value, list) else {"tuple": entries}
        if library_of(value) or isinstance(value, np.generic) or (allow_code and is_array(value)):
            return self._set_aside(value, where)
        if isinstance(value, Checked) and BUILT_IN.get(type(value).__name__) is type(value):
            fields = {k: inner(entry, k) for k, entry in value.get_params(deep=False).items()}
            given = sorted(filter(value.is_given, OPTIONS)) if isinstance(value, Policy) else []
            return {"object": [type(value).__name__, fields, given]}
        if allow_code:
            return {"code": getattr(value, "__qualname__", type(value).__qualname__)}
        raise TypeError(f"{where} is a {type(value).__name__}, which a checkpoint cannot hold")

    def _set_aside(self, value: Any, where: str) -> Any:
        array, name = to_numpy(value), f"array{len(self.arrays)}"
        tag = "scalar" if isinstance(value, np.generic) else "array"
        if dtype_name(value if hasattr(value, "dtype") else array) == "bfloat16":
            tag, array = "bfloat16", array.astype(np.float32)  # NumPy's format has no name for it
        if array.dtype.kind not in "biufc" or isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{where} is not a plain array of numbers")
        self.arrays[name] = array
        return {tag: name}


def without_classes(params: Tree, is_in_record: bool = False) -> Tree:
    """Parameters as a file holds them, since it can name no class or function of the user's.

    Any other object is left for the encoder to refuse, unless it is a setting of a dataclass.
    """

    def plain(node: Any) -> Any:
        if is_record(node):
            children, _, names, _ = optree.tree_flatten_one_level(node, namespace=PARAMS)
            return {k: without_classes(each, True) for k, each in zip(names, children, strict=True)}
        if isinstance(node, enum.Enum):
            return node.value if type(node.value) in _PLAIN else node.name
        if is_constant(node):
            is_value = type(node) in _PLAIN or isinstance(node, np.generic | range)
            return None if not is_value and (is_in_record or callable(node)) else node
        is_foreign = is_labelled(node) and not (library_of(node) or labelled.kind_of(type(node)))
        return np.asarray(node) if is_foreign else node

    nodes, structure = flatten(params, is_leaf=lambda node: is_record(node) or is_constant(node))
    return structure.unflatten(map(plain, nodes))


class Decoder:
    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        [(tag, content)] = value.items()
        match tag:
            case "dict":
                return {self.decode(key): self.decode(entry) for key, entry in content}
            case "tuple":
                return tuple(map(self.decode, content))
            case "complex":
                return complex(*content)
            case "array":
                return self._arrays[content]
            case "scalar":
                return self._arrays[content][()]
            case "bfloat16":
                return _as_bfloat16(self._arrays[content])
            case "labelled":
                return labelled.rebuilt(self.decode(content))
            case "object":
                return self._built_in(*content)
            case "code":
                raise UserCodeError(content)
        raise ValueError(f"unknown tag {tag!r}")

    def _built_in(self, name: str, fields: dict[str, Any], given: Collection[str] = ()) -> Checked:
        """An option at its default is left unset, unless it was given."""
        values = {key: self.decode(entry) for key, entry in fields.items()}
        for key in OPTIONS.intersection(values).difference(given):
            if same_value(values[key], fields_of(BUILT_IN[name])[key].default):
                del values[key]
        built: Checked = BUILT_IN[name](**values)
        return built


def _as_bfloat16(array: np.ndarray[Any, Any]) -> Any:
    """Without ml_dtypes NumPy has no such dtype, and float32 holds the same values."""
    if not importlib.util.find_spec("ml_dtypes"):
        return array
    return array.astype(importlib.import_module("ml_dtypes").bfloat16)
