"""L-BFGS, with bounds and L1."""

import math
from dataclasses import dataclass
from typing import Any

from .._arrays.types import Array
from .._policy.ranges import Count
from .._step.constraints import Bounds, is_blocked
from .line_search import Trial, line_search
from .method import Course, Found, Method
from .packing import Vector
from .pairs import Pairs
from .policy import SolverPolicy
from .problem import Evaluate, Iterate
from .watch import Outlook


class LimitedMemory(Method[Pairs]):
    """Elements that rest on a bound are left out, and the search follows the clipped path.

    Under L1 an iteration stays in one orthant, where the penalty is linear, so 0 is a bound too.
    """

    patience = 20

    def _fresh(self) -> Pairs:
        return Pairs.empty(self.space, int(self.policy.memory))

    def _restored(self, saved: dict[str, Any]) -> Pairs | None:
        if saved.keys() != set(Pairs._fields) or len(saved["sy"]) != self.policy.memory:
            return None
        return Pairs(**saved | {"rows": self.space.adopt(saved["rows"])})

    def _review(self, course: Course[Pairs]) -> tuple[Pairs, Outlook]:
        at, before, pairs, _, _ = course
        problem, space, stride, softness = self.problem, self.space, 0.0, 0.0
        rows = self._with_pair(pairs, at, before) if before else pairs.rows
        slope = problem.scaled(at.g if problem.is_free else self._free_slope(at))
        self._q = q = slope if pairs.unit == 1 else slope * pairs.unit
        if before:
            pairs, qq, stride, softness = pairs.learnt(space, rows, q, y_is_change=problem.is_free)
        else:
            pairs, qq = pairs.facing(space, q)
        limit = space.greatest ** (0.9 if pairs.kept else 0.3)  # a start leaves room to fall
        if not 1 / limit < qq < limit and (largest := space.largest(slope)):
            unit = min(1 / largest, space.greatest / 4)
            self._q = slope * unit
            pairs, qq = pairs.cleared(unit).facing(space, self._q)
        return pairs, Outlook(slope, math.sqrt(qq) / pairs.unit, stride, softness)

    def _with_pair(self, pairs: Pairs, at: Iterate, before: Iterate) -> Array:
        problem, space, i = self.problem, self.space, pairs.newest
        rows = space.with_difference(pairs.rows, i, at.x, before.x)
        rows = space.with_difference(rows, i + 1, at.g, before.g)
        if not problem.is_free:  # an element that could not move tells nothing of the others
            rows = space.with_product(rows, i + 1, at.x != before.x)
        if problem.scale is not None:
            rows = space.with_product(rows, i, 1 / problem.scale)
            rows = space.with_product(rows, i + 1, problem.scale)
        return rows if pairs.unit == 1 else space.with_product(rows, i + 1, pairs.unit)

    def _free_slope(self, at: Iterate) -> Vector:
        """This also notes the box that the next iteration stays in."""
        problem, xp = self.problem, self.space.xp
        slope, (low, high) = problem.with_l1_slope(at.x, at.g), problem.bounds
        if problem.l1 is not None:
            side, zero = xp.sign(problem.side(at.x, slope)), self.space.number(0.0)
            self._tilt, has_kink = problem.l1 * side, problem.l1 > 0
            low = problem.within(xp.where(has_kink & (side >= 0), zero, -math.inf), low, None)
            high = problem.within(xp.where(has_kink & (side <= 0), zero, math.inf), None, high)
        self._box: Bounds = low, high
        self._is_free = ~is_blocked(at.x, slope, self._box)
        return self.space.only(slope, self._is_free)

    def _search(
        self, course: Course[Pairs], evaluate: Evaluate, noise: float, way_on: Vector | None
    ) -> Found[Pairs] | None:
        at, space, pairs = course.at, self.space, course.memory
        if way_on is not None and (trial := self._along(at, way_on, evaluate, noise)):
            return Found(trial.iterate, pairs, trial.length)
        if pairs.kept:
            trial = self._along(at, pairs.descent(space, self._q), evaluate, noise)
            if trial:
                return Found(trial.iterate, pairs, trial.length)
            pairs = pairs.cleared(pairs.unit)
        steepest = self._q / -math.sqrt(space.dot(self._q, self._q))
        trial = self._along(at, steepest, evaluate, noise)
        return trial and Found(trial.iterate, pairs, trial.length)

    def _along(
        self, at: Iterate, direction: Vector, evaluate: Evaluate, noise: float
    ) -> Trial | None:
        problem, space, x = self.problem, self.space, at.x
        d, g = problem.scaled(direction), at.g
        del direction
        if not problem.is_free:
            d = space.only(d, self._is_free & ~is_blocked(x, -d, self._box))
            g = g if problem.l1 is None else g + self._tilt
        if not -math.inf < (slope := space.dot(g, d)) < 0:
            return None

        def on_line(length: float) -> Trial:
            new = space.rounded(x + d if length == 1 else x + length * d)
            there, [onward] = problem.measured(new, *evaluate(new), d)
            return Trial(length, there.value, onward, length * slope, there)

        def on_clipped_path(length: float) -> Trial:
            free = x + d if length == 1 else x + length * d
            new = problem.within(free, *self._box)
            is_moving, new = new == free, space.rounded(new)
            del free
            loss, gradient = evaluate(new)
            tangent = space.only(d, is_moving)
            tilt = [] if problem.l1 is None else [(self._tilt, tangent)]
            there, (onward, predicted, *of_l1) = problem.measured(
                new, loss, gradient, tangent, (g, new - x), *tilt
            )
            return Trial(length, there.value, onward + sum(of_l1), predicted, there)

        origin = Trial(0.0, at.value, slope, 0.0)
        return line_search(on_line if problem.is_free else on_clipped_path, origin, 1.0, noise)


@dataclass(kw_only=True)
class LBFGS(SolverPolicy):
    """A quasi-Newton method for smooth functions with exact gradients. It has no rate.

    It learns the curvature from its last `memory` steps, and searches along each direction. It
    honours `bounds`, `l1`, `weight_decay`, `x_scale`, `maximize` and `groups`.

    >>> result = ao.minimize(lambda x: (x @ x, 2 * x), [3, 4], ao.LBFGS(bounds=(1, None)), jac=True)
    >>> result.success, result.x
    (True, array([1., 1.]))
    """

    memory: Count = 10

    method = LimitedMemory
