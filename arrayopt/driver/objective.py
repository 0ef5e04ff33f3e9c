"""The user's function and starting point, in one form each."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from .._arrays.dtypes import dtype_name
from .._arrays.leaves import Model
from .._arrays.libraries import NUMPY, library_of
from .._arrays.types import Tree

Evaluate = Callable[[Tree, tuple[Any, ...]], tuple[Any, Tree]]
"""From parameters and a batch to the loss, as a float or None, and the gradients."""


def objective(fun: Any, jac: Any, args: Any) -> Evaluate:
    if not (jac is True or callable(jac)):
        raise TypeError(
            f"jac={jac!r} gives no gradient: pass a function for it, or jac=True if fun returns "
            "(loss, grads)"
        )
    if not callable(fun) and (fun is not None or jac is True):
        raise TypeError(f"fun must be a function, or None beside a function for jac, not {fun!r}")
    args = args if isinstance(args, tuple) else (args,)

    def evaluate(x: Tree, batch: tuple[Any, ...]) -> tuple[Any, Tree]:
        if jac is True:
            pair = fun(x, *batch, *args)
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"with jac=True, fun must return (loss, grads), not {pair!r:.60}")
            loss, grads = pair
        else:
            loss, grads = fun(x, *batch, *args) if fun else None, jac(x, *batch, *args)
        if grads is None:
            raise TypeError("the gradient is None; is a return missing?")
        return float(loss) if isinstance(loss, float) else fun and as_loss(loss), grads

    return evaluate


def as_loss(value: Any) -> float:
    library = library_of(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if library and not any(n != 1 for n in value.shape) and "complex" not in dtype_name(value):
        return float(library.plain(value)[(0,) * value.ndim])
    raise TypeError(f"the loss must be one real number, not {value!r:.60}")


def _is_vector(node: Any) -> bool:
    is_plain = type(node) in (list, tuple) and len(node) > 0
    return is_plain and all(isinstance(entry, numbers.Number) for entry in node)


def _as_floats(leaf: Any) -> Any:
    if isinstance(leaf, list | tuple | int | np.integer) or hasattr(leaf, "iloc"):
        leaf = np.asarray(leaf)
    library = library_of(leaf)
    if library and dtype_name(leaf).startswith(("int", "uint")):
        return library.xp.astype(leaf, library.widest_float(library.device(leaf)))
    return leaf


def _copy(leaf: Any) -> Any:
    library = library_of(leaf)
    return library.astype(library.plain(leaf), dtype_name(leaf), copy=True) if library else leaf


def copy_of(params: Tree) -> Tree:
    """New plain arrays, with the same dtypes and memory orders."""
    return optree.tree_map(_copy, params)


def starting_point(x0: Tree) -> Tree:
    """A checked copy, in which a list of numbers or an integer array is an array of floats."""
    model = Model(optree.tree_map(_as_floats, x0, is_leaf=_is_vector))
    return model.structure.unflatten(map(_copy, model.arrays))


def is_finite(params: Tree) -> bool:
    return all((library_of(x) or NUMPY).is_finite(x) for x in optree.tree_leaves(params))


def is_writable(params: Tree) -> bool:
    leaves = optree.tree_leaves(params)
    return all((library := library_of(x)) and library.is_writable(x) for x in leaves)
