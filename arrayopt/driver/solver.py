"""What the loop asks of a solver, and the solver that steps an `Optimizer` on gradients."""

import math
from typing import Protocol

from .._arrays.leaves import is_writable
from .._arrays.types import Tree
from .._ending import Ending
from .._optimizer import Optimizer
from .._policy.policy import ascends
from .._policy.settings import settings_of
from .convergence import TO_ACCEPT, TO_STOP, Distance
from .feeds import NO_BATCH
from .history import History
from .objective import Objective, Point
from .progress import Progress


class Solver(Protocol):
    """It knows how to move and when it has arrived. Budgets, callbacks and files are the loop's."""

    optimizer: Optimizer
    """It holds the solver's whole state, and counts its steps."""
    objective: Objective
    point: Point
    """The iterate. The loop evaluates it, unless a step has, as a line search would."""
    gtol: float | None

    def init(self, x: Tree, is_new: bool, progress: Progress, history: History) -> None:
        """Set `point`. An x that is not from an earlier step may be outside the constraints."""

    def step(self) -> Ending | None:
        """Go on from an evaluated point, or say why not. It may be a part of a step, or skipped."""

    def flush(self) -> None:
        """Complete a step of which there are only parts."""

    def answer(self) -> Tree:
        """The point to use, which may be `point.x` itself."""

    def terminate(self, step: int) -> str | None:
        """Between steps, say why to stop, if the run has converged."""

    def judge(self, point: Point) -> str | None:
        """At the end, say how, if the run has converged at this evaluated point."""


class GradientSolver:
    def __init__(self, optimizer: Optimizer, objective: Objective, gtol: float | None) -> None:
        self.optimizer, self.objective, self.gtol = optimizer, objective, gtol

    def init(self, x: Tree, is_new: bool, progress: Progress, history: History) -> None:
        optimizer, self._progress, self._history = self.optimizer, progress, history
        self.point = Point(optimizer.feasible(x) if is_new else x)
        # One batch of a step says little of their mean, so under `accumulate` all must pass.
        is_split = progress.batches is not None and settings_of(optimizer.policy).accumulate > 1
        self._tests_each_batch = is_split and self.gtol is not None
        self._advance = optimizer.step if is_writable(x) else optimizer.update

    def step(self) -> None:
        point, progress = self.point, self._progress
        if self._tests_each_batch:
            is_flat_so_far = progress.is_step_flat or not self.optimizer.held
            progress.is_step_flat = is_flat_so_far and self._meets_gtol(point)
        point.batch = None
        point.x = self._advance(point.x, point.grads, weight=point.own_weight)

    def flush(self) -> None:
        self.point.batch = None
        self.point.x = self.optimizer.flush(self.point.x)

    def answer(self) -> Tree:
        optimizer, x = self.optimizer, self.point.x
        return optimizer.averaged(x) if optimizer.t and averages(optimizer) else x

    def terminate(self, step: int) -> str | None:
        # What takes evaluations is tried at gaps of about a tenth of the steps so far.
        is_due = step and not step % (1 << max(3, step.bit_length() - 4))
        if self.gtol is not None and not averages(self.optimizer):
            return self._test(self.point, TO_STOP)
        if not is_due:
            return None
        if self.gtol is None and not self._history.trend(self._progress.trend).is_steady(1e-6):
            return None
        self.point.detach()
        if (answer := self.answer()) is self.point.x or self._stands_for(answer, TO_STOP):
            return self._test(self.point, TO_STOP, spares=2)
        if self.objective.count + 3 > self.objective.maxfev:
            return None
        return self._test(self.objective.at(answer, self.point.batch or NO_BATCH), TO_STOP, 2)

    def judge(self, point: Point) -> str | None:
        point.detach()
        how = self._test(point, TO_ACCEPT)
        if not how and point is not self.point and self._stands_for(point.x, TO_ACCEPT):
            return self._test(self.point, TO_ACCEPT)
        return how

    def _stands_for(self, average: Tree, tolerance: float) -> bool:
        """Whether to test the iterate instead. An average nears a bound, but never rests on it."""
        x, start = self.point.x, self._progress.start
        if not (self.point.batch and settings_of(self.optimizer.policy).is_constrained):
            return False
        start, team = x if start is None else start, self.objective.team
        return Distance(x, start, self._x_scale(x), tolerance, team).is_beside(average)

    def _x_scale(self, x: Tree) -> Tree | None:
        return self.optimizer.x_scale(x) if settings_of(self.optimizer.policy).has_x_scale else None

    def _meets_gtol(self, point: Point) -> bool:
        is_met = self.optimizer.is_stationary(point.x, self._mean(point), self.gtol or 0.0)
        return self.objective.team.all(is_met) if self.objective.team.is_parallel else is_met

    def _test(self, point: Point, tolerance: float, spares: int = 0) -> str | None:
        """It leaves `spares` of the evaluations that `maxfev` allows."""
        optimizer, objective, team = self.optimizer, self.objective, self.objective.team
        if self.gtol is not None:
            may_be_flat = self._progress.is_step_flat or not self._tests_each_batch
            if may_be_flat and self._meets_gtol(point) and objective.has_gradient(point):
                return "the projected gradient is within gtol"
            return None
        if not objective.has_gradient(point):
            return None

        def gradient_at(x: Tree) -> Tree:
            if objective.count + spares >= objective.maxfev:
                return None
            probe = objective.probe(optimizer.feasible(x))
            return optimizer.projected_gradient(probe.x, self._mean(probe))

        trend = self._history.trend(self._progress.trend)
        start, gradient = (
            self._progress.start,
            optimizer.projected_gradient(point.x, self._mean(point)),
        )
        around = point.x, start, (x_scale := self._x_scale(point.x))
        peak = trend.peak if x_scale is None else math.inf  # the history has other units
        if Distance(*around, tolerance, team, is_sample=True).is_far(gradient, peak):
            return None
        sign = -1 if ascends(optimizer.policy) else 1
        distance = Distance(*around, tolerance, team).estimate(
            gradient,
            peak,
            None if trend.is_empty else gradient_at,
            is_uphill=point.loss is not None and sign * (point.loss - trend.first_loss) > 0,
        )
        if not distance:
            return "the projected gradient is zero"
        how = f"x is about {distance:.0e} of its size from a stationary point"
        return how if math.isfinite(distance) else None

    def _mean(self, point: Point) -> Tree:
        if not self.objective.team.is_parallel:
            return point.grads
        return self.optimizer.mean_gradient(point.x, point.grads, weight=point.own_weight)


def averages(optimizer: Optimizer) -> bool:
    return settings_of(optimizer.policy).averages
