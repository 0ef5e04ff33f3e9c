"""Type aliases shared by the whole package."""

from collections.abc import Callable
from typing import Any, TypeAlias

Array: TypeAlias = Any
"""An array of any array API library."""

Namespace: TypeAlias = Any
"""The array API namespace of such a library."""

Tree: TypeAlias = Any
"""An array, or any nesting of lists, tuples, named tuples and dicts of arrays."""

Schedule: TypeAlias = Callable[[int], float]
"""Gives a hyperparameter's value from the number of steps already taken."""
