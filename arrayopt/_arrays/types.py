"""Types shared by the whole package."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

Array: TypeAlias = Any
"""An array of any array API library."""

Namespace: TypeAlias = Any
"""The array API namespace of such a library."""

Tree: TypeAlias = Any
"""An array, or any nesting of lists, tuples, named tuples and dicts of arrays."""

Schedule: TypeAlias = Callable[[int], float]
"""Gives a hyperparameter's value from the number of steps already taken."""

Traced: TypeAlias = Any
"""A stand-in, where it is used as the array or the number that it stands for."""

Device: TypeAlias = Any
"""A hashable name for where an array is."""

Indices: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]

Write: TypeAlias = tuple[Any, ...]
"""A function and its arguments. The call allocates nothing, cannot fail and returns nothing."""

F = TypeVar("F", bound=Callable[..., Any])


def cached(function: F) -> F:
    """A bounded `functools.lru_cache` that keeps the function's signature for type checkers."""
    return cast(F, functools.lru_cache(maxsize=256)(function))
