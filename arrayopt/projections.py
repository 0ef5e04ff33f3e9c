"""Picklable projections for the option `project`. Each gives the nearest point of a set.

They take an array of any array API library. With `axis=None` the whole array is one point, and
with an axis each of its slices along that axis is.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from array_api_compat import array_namespace, device

from ._arrays.dtypes import PARAMETER_DTYPES, PARTS, dtype_name, state_dtype, widest_float
from ._arrays.types import Array, Namespace
from ._policy.fields import Checked
from ._policy.ranges import Integers, Interval

__all__ = ["Ball", "Orthogonal", "Simplex", "Sphere"]

Size = Annotated[float, Interval(0, math.inf, "()")]
Axis = Annotated[int | None, Integers(-64)]


class _Projection(Checked):
    def __call__(self, x: Array, *, stacked: bool = False) -> Array:
        """With `stacked`, each entry of the first axis is an array to project."""
        xp, dtype = array_namespace(x), dtype_name(x)
        if dtype not in PARAMETER_DTYPES:
            raise TypeError(f"{self!r} needs floating-point numbers, and not {dtype}")
        if not math.prod(x.shape):
            return x
        wide = xp.astype(x, getattr(xp, state_dtype(dtype)), copy=False)
        return xp.astype(self._nearest(xp, wide, tuple(x.shape[stacked:])), x.dtype, copy=False)

    def _nearest(self, xp: Namespace, x: Array, shape: tuple[int, ...]) -> Array:
        """`shape` is that of one array, at the end of the shape of `x`."""
        raise NotImplementedError


class _OfSlices(_Projection):
    axis: int | None

    def _nearest(self, xp: Namespace, x: Array, shape: tuple[int, ...]) -> Array:
        if self.axis is None:
            rows = xp.reshape(x, (*x.shape[: x.ndim - len(shape)], -1))
            return xp.reshape(self._of_rows(xp, rows), x.shape)
        if not -len(shape) <= self.axis < len(shape):
            raise ValueError(
                f"{self!r} cannot take an array of shape {shape}; use groups to give it to some "
                "leaves only"
            )
        axis = int(self.axis) % len(shape) - len(shape)
        return xp.moveaxis(self._of_rows(xp, xp.moveaxis(x, axis, -1)), -1, axis)

    def _of_rows(self, xp: Namespace, x: Array) -> Array:
        raise NotImplementedError


@dataclass
class Simplex(_OfSlices):
    """The points whose entries are not negative and add up to `total`.

    >>> ao.projections.Simplex()(np.array([1.0, 0.5, -2.0])).tolist()
    [0.75, 0.25, 0.0]
    """

    total: Size = 1.0
    axis: Axis = None

    def _of_rows(self, xp: Namespace, x: Array) -> Array:
        if dtype_name(x) in PARTS:
            raise TypeError(f"{self!r} needs real numbers, and not {dtype_name(x)}")
        # Every entry falls by one amount: the most that any k largest entries ask for.
        lead = xp.max(x, axis=-1, keepdims=True)
        x = x - xp.where(xp.abs(lead) > self.total, lead, 0.0)
        wide = widest_float(xp, device(x))
        gaps = xp.cumulative_sum(xp.sort(-x, axis=-1, stable=False), axis=-1, dtype=wide)
        counts = xp.arange(1, x.shape[-1] + 1, dtype=wide, device=device(x))
        rise = xp.min((gaps + float(self.total)) / counts, axis=-1, keepdims=True)
        x = x + rise  # still wide, as its rounding would add up over the entries
        return xp.where(x < 0, 0.0, x)


@dataclass
class Ball(_OfSlices):
    """The points whose Euclidean norm is at most `radius`.

    >>> ao.projections.Ball(axis=1)(np.array([[3.0, 4.0], [0.1, 0.0]])).round(3).tolist()
    [[0.6, 0.8], [0.1, 0.0]]
    """

    radius: Size = 1.0
    axis: Axis = None

    def _of_rows(self, xp: Namespace, x: Array) -> Array:
        scaled, norms, units = _in_units_of_largest(xp, x)
        is_inside = units <= float(self.radius) / norms
        if scaled is x:
            return x * xp.where(is_inside, 1.0, float(self.radius) / norms)
        return xp.where(is_inside, x, scaled * (float(self.radius) / norms))


@dataclass
class Sphere(_OfSlices):
    """The points whose Euclidean norm is `radius`. Zero goes to the one with equal entries.

    >>> ao.projections.Sphere(10)(np.array([3.0, -4.0])).round(3).tolist()
    [6.0, -8.0]
    """

    radius: Size = 1.0
    axis: Axis = None

    def _of_rows(self, xp: Namespace, x: Array) -> Array:
        scaled, norms, _ = _in_units_of_largest(xp, x)
        return scaled * (float(self.radius) / norms)


def _in_units_of_largest(xp: Namespace, x: Array) -> tuple[Any, Any, Any]:
    """Each row over a unit that keeps its squares in range; its norm then; and that unit."""
    limits = xp.finfo(x.dtype)
    with np.errstate(over="ignore", under="ignore"):
        norms = _norms(xp, x)
    if xp.all((norms > float(limits.smallest_normal) ** 0.3) & (norms < float(limits.max) ** 0.5)):
        return x, norms, 1.0
    units = xp.max(xp.abs(x), axis=-1, keepdims=True)
    is_zero = xp.astype(units == 0, units.dtype)
    # Complex division takes the unit's reciprocal, which must be a normal number too.
    least = float(limits.smallest_normal)
    units = xp.where(units < least, least, xp.where(units > 1 / least, 1 / least, units))
    return (scaled := x / units + is_zero), _norms(xp, scaled), units


def _norms(xp: Namespace, x: Array) -> Array:
    squares = xp.abs(x) ** 2 if dtype_name(x) in PARTS else x * x
    wide = widest_float(xp, device(x))  # along a strided axis, NumPy adds one by one
    return xp.astype(xp.sqrt(xp.sum(squares, axis=-1, keepdims=True, dtype=wide)), squares.dtype)


@dataclass
class Orthogonal(_Projection):
    """The matrices with orthonormal columns or, if they are wide, rows. It takes a stack of them.

    >>> ao.projections.Orthogonal()(np.array([[2.0, 0.0], [0.0, -0.5]])).round(3).tolist()
    [[1.0, 0.0], [0.0, -1.0]]
    """

    def _nearest(self, xp: Namespace, x: Array, shape: tuple[int, ...]) -> Array:
        if len(shape) < 2:
            raise ValueError(
                f"{self!r} needs a matrix, and not shape {shape}; use groups to give it to some "
                "leaves only"
            )
        left, _, right = xp.linalg.svd(x, full_matrices=False)
        return left @ right


def is_built_in(project: object) -> bool:
    return isinstance(project, _Projection)


def needs_whole_arrays(project: object) -> bool:
    """Whether it is known to give a wrong result for a piece of an array."""
    return isinstance(project, _Projection) and getattr(project, "axis", None) is None


def is_spoilt_by(project: object, bounds: tuple[Any, Any]) -> bool:
    """Whether clipping first is known to miss the nearest point. A sign does not spoil a norm."""
    is_sign = all(each is None or (isinstance(each, int | float) and not each) for each in bounds)
    return isinstance(project, _Projection) and not (is_sign and isinstance(project, Ball | Sphere))
