"""Testing a gradient against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays import leaves as _leaves
from .._arrays.compaction import checked_dense
from .._arrays.dtypes import PARTS
from .._arrays.errors import leaf_name
from .._arrays.libraries import to_numpy
from .._arrays.types import Tree
from .objective import as_loss, objective, starting_point

DIRECTIONS = 4
STEP_FACTORS = (1, 1e-1, 1e1, 1e-2, 1e2, 1e-3)
"""A slope counts as right if any of these step sizes confirms it, since the best is not known."""


def check_gradient(
    fun: Callable[..., Any],
    jac: Callable[..., Tree] | bool,
    x: Tree,
    args: Any = (),
    *,
    rtol: float = 1e-4,
) -> float:
    """Raise ValueError, naming each leaf, if the gradient at `x` is not the slope of `fun`.

    Each leaf is tested in a few random directions, in float64 where its library has that. Returns
    the largest error, relative to the norm of the leaf's gradient.

    >>> ao.check_gradient(lambda x: x @ x, lambda x: 2 * x, [1, 2]) < 1e-8
    True
    """
    evaluate, model = objective(fun, jac, args), _leaves.Model(starting_point(x))
    library, rng = model.library, np.random.default_rng(0)
    is_wide = library.widest_float(model.leaves[0].device) == library.dtype("float64")
    real, complex_ = ("float64", "complex128") if is_wide else ("float32", "complex64")
    xs = [
        library.astype(array, complex_ if leaf.dtype in PARTS else real)
        for array, leaf in zip(model.arrays, model.leaves, strict=True)
    ]
    loss, grads = evaluate(model.structure.unflatten(xs), ())
    if not np.isfinite(loss):
        raise ValueError(f"the loss at x is {loss}")
    eps, extra = float(np.finfo(real).eps), args if isinstance(args, tuple) else (args,)

    def slope(i: int, direction: Any, size: float) -> float:
        start, losses = to_numpy(xs[i]), []
        for sign in (1, -1):
            moved = np.asarray(start + sign * size * direction, start.dtype)
            leaves = [*xs[:i], library.adopt(moved, model.leaves[i].device), *xs[i + 1 :]]
            value = fun(model.structure.unflatten(leaves), *extra)
            losses.append(as_loss(value[0] if jac is True else value))
        return (losses[0] - losses[1]) / (2 * size)

    def error_of(i: int, g: Any) -> float:
        size, errors = eps ** (1 / 3) * (float(np.abs(to_numpy(xs[i])).mean()) or 1), [0.0]
        scale = np.linalg.norm(g) + eps * abs(loss) / size / rtol + np.finfo(float).tiny
        for _ in range(DIRECTIONS):
            direction = rng.standard_normal(g.shape)
            if model.leaves[i].dtype in PARTS:
                direction = direction + 1j * rng.standard_normal(g.shape)
            claimed, best = np.vdot(g, direction).real, np.inf
            for factor in STEP_FACTORS:
                best = min(best, float(abs(slope(i, direction, factor * size) - claimed) / scale))
                if best <= rtol:
                    break
            errors.append(best)
        return max(errors)

    faults, worst = [], 0.0
    for i, (leaf, given) in enumerate(zip(model.leaves, model.gradients(grads), strict=True)):
        if given is None or not leaf.size:
            continue
        name, g = leaf_name(leaf.path, "grads"), to_numpy(checked_dense(library, leaf, given))
        if (error := error_of(i, g)) > rtol:
            mistakes = {
                "is conjugated (we need dL/dre + i·dL/dim)": g.conj(),
                "has the wrong sign": -g,
            }
            mistakes |= {"is half the gradient": 2 * g, "is conjugated and halved": 2 * g.conj()}
            found = (text for text, fixed in mistakes.items() if error_of(i, fixed) <= rtol)
            faults.append(f"{name} {next(found, f'is wrong, by {error:.2g} of its norm')}")
        worst = max(worst, error)
    if faults:
        raise ValueError("; ".join(faults))
    return worst
