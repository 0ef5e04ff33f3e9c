"""The default test of convergence: how far x is from a stationary point, relative to its size.

The distance is a ratio of gradients to their changes, so the loss's scale and offset cancel. The
path so far gives a first estimate for nothing. If that is small, which a huge first gradient also
makes it, a few gradients close to x give the Newton step, by conjugate gradients.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.dtypes import EPSILONS, PARTS, part_dtype, state_dtype
from .._arrays.leaves import Model
from .._arrays.libraries import to_numpy
from .._arrays.types import Tree
from .team import Team

Vector = np.ndarray[Any, np.dtype[np.float64]]

TO_STOP, TO_ACCEPT = 1e-8, 1e-4
"""A run with no `maxiter` stops at the first distance, and any run may end within the second."""
FEWEST_PROBES, MOST_PROBES = 3, 10
PROBE_LENGTH = 10
"""In tolerances. Noise looks like a minimum at the probe's own distance, so that must be too far."""


class Distance:
    """It works on flat vectors in the host's memory, in units of each element's size."""

    def __init__(self, x: Tree, start: Tree, tolerance: float, team: Team) -> None:
        self._model, self._team = Model(x), team
        epsilon = max(EPSILONS[part_dtype(leaf.dtype)] for leaf in self._model.leaves)
        self.tolerance, self._epsilon = max(tolerance, 4 * epsilon), epsilon
        self._x = self._flat(x)
        size, travel = np.abs(self._x), np.abs(self._x - self._flat(start))
        # An element near 0 has no size of its own, and a large one may need only its last digits.
        least = min(1.0, max(self._largest(size), self._largest(travel))) or 1.0
        self._units = np.maximum(np.minimum(size, travel), least)
        size *= 4 * epsilon / self.tolerance
        np.maximum(self._units, size, out=self._units)
        travel /= self._units
        self._travel = self._largest(travel)

    @np.errstate(all="ignore")
    def estimate(
        self, gradient: Tree, peak: float, gradient_at: Callable[[Tree], Tree] | None
    ) -> float:
        """From the projected gradient at x, the largest norm so far, and a way to get more.

        It is infinite if it exceeds the tolerance, or if `gradient_at` gives None.
        """
        g = self._flat(gradient)
        if not (scale := self._largest(np.abs(g))):
            return 0.0
        g /= scale  # so that no square leaves the range
        norm = scale * math.sqrt(self._dot(g, g))
        has_moved = self._travel > self.tolerance / 100
        is_far = has_moved and self._travel * norm > 3 * self.tolerance * (peak - norm)
        if is_far or not math.isfinite(norm) or not gradient_at:
            return math.inf

        def curvature_along(direction: Vector) -> Vector | None:
            length = min(PROBE_LENGTH * self.tolerance, 0.1) / self._largest(np.abs(direction))
            for move in (length, -length):  # one side may be outside the function's domain
                if (
                    other := gradient_at(self._tree(self._x + move * direction * self._units))
                ) is None:
                    return None
                change = (self._flat(other) / scale - g) * self._units / move
                if math.isfinite(self._dot(change, change)):
                    return change
            return None

        return self._newton_length(-g * self._units, curvature_along)

    def _newton_length(self, residual: Vector, times: Callable[[Vector], Vector | None]) -> float:
        step, direction, flattest = np.zeros_like(residual), residual.copy(), math.inf
        first = squares = self._dot(residual, residual)
        for probes in range(1, min(MOST_PROBES, int(sum(self._team.pieces(len(step))))) + 1):
            if (change := times(direction)) is None:
                return math.inf
            curvature = self._dot(direction, change)
            rate = squares / curvature if curvature else math.inf
            step += rate * direction
            if not (length := self._largest(np.abs(step))) <= self.tolerance:
                return math.inf
            residual -= rate * change
            squares, before = self._dot(residual, residual), squares
            flattest = min(flattest, 1 / abs(rate))
            # What is left is rounding, or would not matter even if it were far flatter.
            is_negligible = 1e4 * math.sqrt(squares) < flattest * self.tolerance
            if squares <= self._epsilon**1.2 * first or (is_negligible and probes >= FEWEST_PROBES):
                break
            direction *= squares / before
            direction += residual
        return length

    def _dot(self, a: Vector, b: Vector) -> float:
        return sum(self._team.pieces(float(a @ b)))

    def _largest(self, sizes: Vector) -> float:
        return float(np.max(self._team.pieces(float(sizes.max(initial=0)))))

    def _flat(self, tree: Tree) -> Vector:
        parts = [
            np.ravel(to_numpy(array)).astype(complex if leaf.dtype in PARTS else float, copy=False)
            for leaf, array in zip(self._model.leaves, self._model.gradients(tree), strict=True)
        ]
        return np.concatenate([part.view(float) for part in parts])

    def _tree(self, vector: Vector) -> Tree:
        library, leaves = self._model.library, self._model.leaves
        parts = np.split(vector, np.cumsum([leaf.size * leaf.parts for leaf in leaves])[:-1])
        arrays = []
        for leaf, part in zip(leaves, parts, strict=True):
            values = (part.view(complex) if leaf.dtype in PARTS else part).reshape(leaf.shape)
            values = values.astype(state_dtype(leaf.dtype), order=leaf.order, copy=False)
            arrays.append(library.astype(library.adopt(values, leaf.device), leaf.dtype))
        return self._model.structure.unflatten(arrays)
