"""Types shared by the whole package."""

import functools
from collections.abc import Callable
from typing import Any, TypeAliasType, cast

import numpy as np

type Array = Any
"""An array of any array API library."""

type Namespace = Any
"""The array API namespace of such a library."""

type Tree = Any
"""An array, or any nesting of lists, tuples, named tuples and dicts of arrays."""

type Schedule = Callable[[int], float]
"""Gives a hyperparameter's value from the number of steps already taken."""

type Traced = Any
"""A stand-in, where it is used as the array or the number that it stands for."""

type Device = Any
"""A hashable name for where an array is."""

type Indices = np.ndarray[Any, np.dtype[np.int64]]

type Write = tuple[Any, ...]
"""A function and its arguments. The call allocates nothing, cannot fail and returns nothing."""


def cached[F: Callable[..., Any]](function: F) -> F:
    """A bounded `functools.lru_cache` that keeps the function's signature for type checkers."""
    return cast(F, functools.lru_cache(maxsize=256)(function))


def unaliased(hint: Any) -> Any:
    """What an annotation stands for, if it was named by a `type` statement."""
    return unaliased(hint.__value__) if isinstance(hint, TypeAliasType) else hint
