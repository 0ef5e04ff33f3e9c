"""Types shared by the whole package."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

Array: TypeAlias = Any
"""An array of any array API library."""

Namespace: TypeAlias = Any
"""The array API namespace of such a library."""

Tree: TypeAlias = Any
"""An array, or any nesting of lists, tuples, named tuples and dicts of arrays."""

Schedule: TypeAlias = Callable[[int], float]
"""Gives a hyperparameter's value from the number of steps already taken."""

F = TypeVar("F", bound=Callable[..., Any])


def cached(function: F) -> F:
    """A bounded `functools.lru_cache` that keeps the function's signature for type checkers."""
    return cast(F, functools.lru_cache(maxsize=256)(function))
