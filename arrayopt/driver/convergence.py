"""The default test of convergence: how far x is from a stationary point, relative to its size.

The distance is a ratio of gradients to their changes, so the loss's scale and offset cancel. The
path so far gives a first estimate for nothing. If that is small, which a huge first gradient also
makes it, a few gradients close to x give the Newton step, by conjugate gradients.
"""

import heapq
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._arrays.dtypes import EPSILONS, part_dtype, state_dtype
from .._arrays.leaves import Model
from .._arrays.libraries import to_numpy
from .._arrays.types import Tree
from .._step.team import Team

Vector = np.ndarray[Any, np.dtype[np.float64]]
GradientAt = Callable[[Tree], Tree]
"""Gives the projected gradient at a point, or None if no evaluation is left."""

TO_STOP, TO_ACCEPT = 1e-8, 1e-4
"""A run with no `maxiter` stops at the first distance, and any run may end within the second."""
FEWEST_PROBES, MOST_PROBES = 3, 10
PROBE_LENGTH = 10
"""In tolerances. Noise looks like a minimum at the probe's own distance, which must be too far."""
FAR = 30
UNEVEN = 100
"""Within this factor, the units of the elements are as good as their own sizes."""
BLOCK = 1 << 14
"""Work goes by blocks of this many elements where that spares the memory of a whole vector."""


class Distance:
    """It works on flat vectors in the host's memory, in units of each element's size.

    Points are divided by any `x_scale`, and gradients come in those units already.
    With `is_sample` it reads only a few elements, so `is_far` is cheap and may miss, but not err.
    """

    def __init__(
        self, x: Tree, start: Tree, x_scale: Tree | None, tolerance: float, team: Team,
        is_sample: bool = False,
    ) -> None:  # fmt: skip
        self._model, self._team, self._is_sample = Model(x), team, is_sample
        self._epsilon = max(EPSILONS[part_dtype(leaf.dtype)] for leaf in self._model.leaves)
        self._tolerance = max(tolerance, 4 * self._epsilon)
        self._probe_length = min(PROBE_LENGTH * self._tolerance, 0.1)
        self._scale = None
        if x_scale is not None:
            self._scale = np.where((scale := self._flat(x_scale)) > 0, scale, 1.0)
        self._x, self._start = self._point(x), self._point(start)
        self._blocks = [slice(i, i + BLOCK) for i in range(0, len(self._x), BLOCK)]
        self._moved = moved = self._largest(self._x[b] - self._start[b] for b in self._blocks)
        largest = 1.0 if is_sample else max(self._largest([self._x]), moved)
        self._least_unit = min(1.0, largest) or 1.0

    def _units(self, block: slice) -> Vector:
        """An element near 0 has no size of its own. One that began large may need all digits."""
        size, travel = np.abs(self._x[block]), np.abs(self._x[block] - self._start[block])
        least = np.maximum(self._least_unit, size * (4 * self._epsilon / self._tolerance))
        units: Vector = np.maximum(np.minimum(size, travel), least)
        return units

    def _all_units(self) -> Vector:
        return np.concatenate([np.empty(0), *map(self._units, self._blocks)])

    def is_beside(self, other: Tree) -> bool:
        gaps = self._point(other) - self._x
        return self._largest(gaps[b] / self._units(b) for b in self._blocks) <= self._tolerance

    @np.errstate(all="ignore")
    def is_far(self, gradient: Tree, peak: float) -> bool:
        """By the path: how far x has moved for the fall of the gradient from its largest norm."""
        return self._is_far(self._flat(gradient), peak)

    def _is_far(self, g: Vector, peak: float) -> bool:
        scale = self._largest([g]) or 1.0
        squares = sum(float(np.sum(np.square(g[b] / scale))) for b in self._blocks)
        norm = scale * math.sqrt(sum(self._team.pieces(squares)))
        travel = self._largest((self._x[b] - self._start[b]) / self._units(b) for b in self._blocks)
        has_moved = travel > self._tolerance / 100
        is_far = has_moved and travel * norm > 3 * self._tolerance * (peak - norm)
        return is_far or not math.isfinite(norm)

    @np.errstate(all="ignore")
    def estimate(
        self, gradient: Tree, peak: float, gradient_at: GradientAt | None, is_uphill: bool
    ) -> float:
        """From the projected gradient at x, its largest norm so far, and a way to get more.

        The result is infinite if it exceeds the tolerance, or if it cannot be confirmed.
        """
        g = self._flat(gradient)
        if not (scale := self._largest([g])):
            # A run that was thrown uphill or far away may be on a plateau, with no slope at all.
            is_thrown = is_uphill or self._moved > FAR * max(1.0, self._largest([self._start]))
            is_flat = is_thrown and not (gradient_at and self._is_curved(g, gradient_at))
            return math.inf if is_flat else 0.0
        if not gradient_at or self._is_far(g, peak):
            return math.inf
        length = self._newton_length(g, scale, gradient_at)
        return length if length == math.inf or self._is_level(g, gradient_at) else math.inf

    def _is_level(self, g: Vector, gradient_at: GradientAt) -> bool:
        """Whether a small change of each element, relative to itself, outweighs the gradient.

        The Newton step can miss an element that is far smaller than its unit, or far larger.
        """
        sizes = np.maximum(np.abs(self._x), np.abs(self._start))
        ratios = (sizes / self._all_units())[sizes > 0]
        if self._largest([ratios]) * self._largest([1 / ratios]) <= UNEVEN:
            return True
        slope, back = self._largest([g * sizes]), np.where(self._start < self._x, -1.0, 1.0)
        for direction in (back, -back):  # a bound may be in the way of one
            change = self._hessian_times(direction, g, sizes, gradient_at)
            if change is not None and slope <= self._probe_length * self._largest([change]):
                return True
        return False

    def _is_curved(self, g: Vector, gradient_at: GradientAt) -> bool:
        units = self._all_units()
        change = self._hessian_times((self._start - self._x) / units, g, units, gradient_at)
        return change is not None and self._largest([change]) > 0

    def _newton_length(self, g: Vector, scale: float, gradient_at: GradientAt) -> float:
        """The residual and the step count in units of `scale`, so that no square overflows."""
        units = self._all_units()
        residual = g / -scale * units
        step, direction, flattest, length = np.zeros(len(g)), residual.copy(), math.inf, math.inf
        first = squares = self._dot(residual, residual)
        for probes in range(1, min(MOST_PROBES, int(sum(self._team.pieces(len(g))))) + 1):
            change = self._hessian_times(direction, g, units, gradient_at)
            if change is None or not (curvature := self._dot(direction, change)):
                return length if squares <= self._epsilon * first else math.inf
            rate = squares / curvature
            for b in self._blocks:
                step[b] += rate * direction[b]
                residual[b] -= rate * change[b]
            if not (length := scale * self._largest([step])) <= self._tolerance:
                return math.inf
            squares, before = self._dot(residual, residual), squares
            flattest = min(flattest, abs(curvature / before))
            # What is left is rounding, or would not matter even where it is far flatter.
            is_negligible = 1e4 * scale * math.sqrt(squares) < flattest * self._tolerance
            if squares <= 1e-24 * first or (is_negligible and probes >= FEWEST_PROBES):
                break
            direction *= squares / before
            direction += residual
        return length

    def _hessian_times(
        self, direction: Vector, g: Vector, units: Vector, gradient_at: GradientAt
    ) -> Vector | None:
        length = self._probe_length / (self._largest([direction]) or 1.0)
        for move in (length, -length):  # one side may be outside the function's domain
            if (other := gradient_at(self._tree(move * direction * units + self._x))) is None:
                return None
            change = (self._flat(other) - g) * units / move
            if math.isfinite(self._largest([change])):
                return change
        return None

    def _dot(self, a: Vector, b: Vector) -> float:
        return sum(self._team.pieces(float(a @ b)))

    def _largest(self, vectors: Iterable[Vector]) -> float:
        """The largest size of an entry, or NaN if there is one."""
        sizes = [size for each in vectors for size in (each.max(initial=0), -each.min(initial=0))]
        return float(np.max(self._team.pieces(float(np.max(sizes, initial=0)))))

    def _point(self, x: Tree) -> Vector:
        return self._flat(x) if self._scale is None else self._flat(x) / self._scale

    def _flat(self, tree: Tree) -> Vector:
        arrays = self._model.entries(tree)
        if self._is_sample:
            largest = heapq.nlargest(4, arrays, key=lambda array: math.prod(np.shape(array)))
            arrays = [to_numpy(array).flat[:BLOCK] for array in largest]
        parts = [np.ravel(to_numpy(array)) for array in arrays]
        parts = [part.view(part.real.dtype) for part in parts]
        if len(parts) == 1:
            return parts[0].astype(float, copy=False)
        return np.concatenate(parts, dtype=float, casting="unsafe")

    def _tree(self, vector: Vector) -> Tree:
        library, leaves = self._model.library, self._model.leaves
        vector = vector if self._scale is None else vector * self._scale
        parts = np.split(vector, np.cumsum([leaf.size * leaf.parts for leaf in leaves])[:-1])
        arrays = []
        for leaf, part in zip(leaves, parts, strict=True):
            values = (part.view(complex) if leaf.parts == 2 else part).reshape(leaf.shape)
            values = values.astype(state_dtype(leaf.dtype), order=leaf.order, copy=False)
            arrays.append(library.astype(library.adopt(values, leaf.device), leaf.dtype))
        return self._model.like(arrays)
