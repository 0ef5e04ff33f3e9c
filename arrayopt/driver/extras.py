"""The user's own arrays and random generators, which a `Checkpoint` saves and puts back."""

import copy
from collections.abc import MutableMapping, Sequence
from typing import Any

import numpy as np

from .._arrays.dtypes import dtype_name
from .._arrays.libraries import library_of
from .points import copy_of


class Extras:
    def __init__(self, dicts: Sequence[MutableMapping[Any, Any]]) -> None:
        self._dicts = dicts

    def __bool__(self) -> bool:
        return bool(self._dicts)

    def snapshot(self) -> dict[Any, Any]:
        return {key: _snapshot(value) for each in self._dicts for key, value in each.items()}

    def restore(self, saved: dict[Any, Any], check_only: bool = False) -> None:
        """Arrays and generators change in place, as the user's code holds them by other names."""
        for each in self._dicts:
            for key in each.keys() & saved.keys():
                _put(each, key, saved[key], f"extra[{key!r}]", check_only)


def _snapshot(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, dict):
        return {key: _snapshot(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_snapshot, value))
    return copy_of(value) if library_of(value) else value


def _put(holder: Any, key: Any, saved: Any, name: str, check_only: bool) -> None:
    value = holder[key]
    if isinstance(value, np.random.Generator | np.random.RandomState):
        generator = copy.deepcopy(value) if check_only else value
        try:
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = saved
            else:
                generator.set_state(saved)
        except TypeError, ValueError, LookupError:
            raise ValueError(f"its {name} is not a generator of this kind") from None
    elif library := library_of(value):
        if (shape := getattr(saved, "shape", None)) != tuple(value.shape):
            raise ValueError(f"its {name} has shape {shape}, and not {tuple(value.shape)}")
        new = library.astype(library.adopt(saved, library.device(value)), dtype_name(value), True)
        if check_only:
            return
        if library.is_writable(value):
            library.plain(value)[...] = new
        elif not isinstance(holder, tuple):
            holder[key] = new
    elif isinstance(value, dict) and isinstance(saved, dict):
        for inner in saved:
            if inner in value:
                _put(value, inner, saved[inner], f"{name}[{inner!r}]", check_only)
            elif not check_only:
                value[inner] = copy.deepcopy(saved[inner])
    elif isinstance(value, list | tuple) and isinstance(saved, list):
        for i in range(min(len(value), len(saved))):
            _put(value, i, saved[i], f"{name}[{i}]", check_only)
        if isinstance(value, list) and not check_only:
            value[len(saved) :], value[len(value) :] = [], copy.deepcopy(saved[len(value) :])
    elif not check_only and not isinstance(holder, tuple):
        holder[key] = saved
