"""Whether a solver seems to have arrived or stalled, by the steps that it has taken.

No test depends on the scale or the offset of the loss. Lengths are relative to each element's size.
"""

import math
from typing import NamedTuple

from .._arrays.types import Array
from .packing import Vector
from .problem import Iterate, Problem
from .space import Space


def tolerance_in(space: Space) -> float:
    """The distance from a stationary point at which a run with no `gtol` ends."""
    return max(1e-8, 4 * space.epsilon)


class Outlook(NamedTuple):
    """What a method has found at an iterate, in the units of `x_scale`."""

    slope: Vector
    """The least gradient that the constraints and penalties allow."""
    norm: float
    stride: float
    """The length of the step that led here."""
    softness: float
    """Along that step, the inverse of the curvature, or 0 if that is not positive."""


class Watch(NamedTuple):
    """How a run has gone."""

    value_at_start: float
    size_at_start: float
    """That of the largest element."""
    elements: int
    """On all ranks."""
    steps: int = 0
    path: float = 0.0
    softest: float = 0.0
    least_value: float = math.inf
    least_norm: float = math.inf
    idle: int = 0
    """The steps since one gained anything."""
    near: int = 0
    """The steps in a row that have seemed to be within the tolerance."""

    def after(self, problem: Problem, at: Iterate, outlook: Outlook) -> Watch:
        first, size, elements, steps, path, softest, least_value, least_norm, idle, near = self
        slope, norm, stride, softness = outlook
        fading = 1 - 32 / (160 + steps)  # a long run shows its softest direction seldom
        is_rounding = stride < 1000 * problem.space.epsilon * min(1.0, size + path)
        path, softest = path + stride, max(softness, softest if is_rounding else fading * softest)
        tolerance = tolerance_in(problem.space)
        # Beside a kink, ever shorter steps lower the loss for ever.
        has_gained = at.value < least_value and stride > tolerance * min(1.0, size + path)
        idle = 0 if has_gained or norm < 0.99 * least_norm else idle + 1
        may_be_near = 0 < softest * norm <= tolerance * max(path, 1.0) * elements**0.5
        is_near = may_be_near and self._distance(problem, at, slope, softest, path) <= tolerance
        least = min(least_value, at.value), least_norm if idle else min(least_norm, norm)
        return Watch(
            first, size, elements, steps + 1, path, softest, *least, idle, is_near * (near + 1)
        )

    def _distance(
        self, problem: Problem, at: Iterate, slope: Vector, softest: float, path: float
    ) -> float:
        return softest * problem.space.largest(slope / self.units(problem, at, path))

    def units(self, problem: Problem, at: Iterate, path: float) -> Array:
        """An element near 0 has no size of its own. One that has hardly moved needs more digits."""
        space, size = problem.space, abs(problem.unscaled(at.x))
        least = min(1.0, max(self.size_at_start, space.largest(size))) or 1.0
        return problem.within(size, space.number(least), space.number(max(least, path)))
