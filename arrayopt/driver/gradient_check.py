"""Testing a gradient against finite differences."""

import itertools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._arrays import leaves as _leaves
from .._arrays.compaction import checked_dense
from .._arrays.dtypes import EPSILONS, PARTS, dtype_name, part_dtype
from .._arrays.errors import leaf_name
from .._arrays.labels import is_labelled
from .._arrays.libraries import library_of, to_numpy
from .._arrays.losses import as_loss
from .._arrays.types import Tree
from .objective import UserFunction
from .points import copy_of, starting_point

DIRECTIONS = 4
STEP_FACTORS = tuple(10.0**power for power in (0, -1, 1, -2, 2, *range(-3, -13, -1)))
"""The best step is not known, so these multiples of the usual one are tried in turn."""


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
    model = _leaves.Model(starting_point(x))
    library, rng = model.library, np.random.default_rng(0)
    is_wide = library.widest_float(model.leaves[0].device) == library.dtype("float64")
    real, complex_ = ("float64", "complex128") if is_wide else ("float32", "complex64")
    xs = [
        library.astype(array, complex_ if leaf.dtype in PARTS else real)
        for array, leaf in zip(model.arrays, model.leaves, strict=True)
    ]
    # Labels give their dtype to what takes them on.
    types = [
        given.astype(x.dtype) if is_labelled(given) else x if library_of(given) else given
        for given, x in zip(model.given, xs, strict=True)
    ]

    def widened(arrays: list[Any]) -> Tree:
        return model.structure.unflatten(map(_leaves.like_parameter, types, arrays))

    function = UserFunction(fun, jac, args, x := widened(xs))
    loss, grads = function.loss_and_grads(x, ())
    grads = model.gradients(copy_of(grads))  # the function may use its buffer again
    if not np.isfinite(loss):
        raise ValueError(f"the loss at x is {loss}")
    # What the function returns shows what it computes in, whatever it is given.
    results = [
        each
        for each in (*xs, *grads, function.loss(x))
        if library_of(each) or isinstance(each, np.generic)
    ]
    eps = max(EPSILONS.get(part_dtype(dtype_name(each)), 0.0) for each in results)

    def loss_at(i: int, move: Any) -> float:
        moved = np.asarray((start := to_numpy(xs[i])) + move, start.dtype)
        leaves = [*xs[:i], library.adopt(moved, model.leaves[i].device), *xs[i + 1 :]]
        try:
            with np.errstate(all="ignore"):
                return as_loss(function.loss(widened(leaves)))
        except ArithmeticError, ValueError:  # outside the function's domain
            return math.nan

    def error_of(i: int, g: Any) -> float:
        start, errors = to_numpy(xs[i]), [0.0]
        size = eps ** (1 / 3) * (float(np.abs(start).mean()) or 1)
        for _ in range(DIRECTIONS):
            direction = rng.standard_normal(g.shape)
            direction = np.where(start == 0, np.abs(direction), direction)  # a domain may end at 0
            if model.leaves[i].dtype in PARTS:
                direction = direction + 1j * rng.standard_normal(g.shape)
            line = _Line(lambda step, d=direction: loss_at(i, step * d), loss, eps * abs(loss))
            claimed, norm = float(np.vdot(g, direction).real), float(np.linalg.norm(g))
            errors.append(line.error(claimed, norm, size, rtol))
        return max(errors)

    faults, worst = [], 0.0
    for i, (leaf, given) in enumerate(zip(model.leaves, grads, strict=True)):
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


class _Line(NamedTuple):
    """The loss along one direction."""

    loss_at: Callable[..., float]
    loss: float
    rounding: float

    def slope(self, step: float) -> float:
        """One-sided at the edge of the function's domain."""
        ahead, behind = self.loss_at(step), self.loss_at(-step)
        if math.isfinite(ahead - behind):
            return (ahead - behind) / (2 * step)
        return (ahead - self.loss if math.isfinite(ahead) else self.loss - behind) / step

    def error(self, claimed: float, norm: float, size: float, rtol: float) -> float:
        """What is left of the claim's error, beyond that of the differences, relative to `norm`."""
        scale, slopes = norm + self.rounding / size / rtol + sys.float_info.min, {}
        for step in (factor * size for factor in STEP_FACTORS):
            if math.isfinite(slope := self.slope(step)):
                if abs(slope - claimed) + self.rounding / step <= rtol * scale:
                    return abs(slope - claimed) / scale
                slopes[step] = slope
        # The step whose slope differs least from the next one's is the best. Steps too short to
        # change the loss at all say nothing, unless no step changes it.
        steps = sorted((s for s in slopes if slopes[s] or not any(slopes.values())), reverse=True)
        estimates = [
            (2 * abs(slopes[a] - slopes[b]) + self.rounding / b, b, slopes[b])
            for a, b in itertools.pairwise(steps)
        ]
        if not (estimates and math.isfinite(claimed)):
            return math.inf
        doubt, step, slope = min(estimates)
        # Slopes that settle only as the step shrinks are near a singularity. Noise is no excuse.
        excused = doubt if step < size / 10 or doubt < scale / 100 else 0.0
        return max(0.0, abs(slope - claimed) - excused) / scale
