"""Reading what a user's function returns."""

import numbers
from typing import Any

import numpy as np

from .dtypes import dtype_name
from .libraries import library_of
from .types import Tree

_FLOAT64, _REAL = np.float64, (float, np.floating, numbers.Real)  # the quickest tests come first


def is_outside_the_domain(error: Exception) -> bool:
    """At a point of our own choosing these count as NaN. `math.log` and `cholesky` raise them."""
    is_singular = type(error).__name__.endswith("LinAlgError")  # torch's is a RuntimeError
    return is_singular or isinstance(error, ArithmeticError | ValueError)


def as_loss(value: Any) -> float:
    if isinstance(value, _REAL):
        return float(value)
    library = library_of(value)
    if library and not any(n != 1 for n in value.shape) and "complex" not in dtype_name(value):
        return float(library.plain(value)[(0,) * value.ndim])
    raise TypeError(f"the loss must be one real number, not {value!r:.60}")


def loss_and_grads(pair: Any, source: str) -> tuple[float, Tree]:
    if not (type(pair) is tuple or isinstance(pair, tuple | list)) or len(pair) != 2:
        raise TypeError(f"{source} must return (loss, grads), not {pair!r:.60}")
    loss, grads = pair
    return float(loss) if type(loss) is _FLOAT64 else as_loss(loss), given_gradient(grads)


def given_gradient(grads: Tree) -> Tree:
    if grads is None:
        raise TypeError("the gradient is None; is a return missing?")
    return grads
