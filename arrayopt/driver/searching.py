"""The loop's solver for L-BFGS and FISTA, which evaluate the function within their steps."""

import contextlib
import math
from typing import Any

from .._arrays.errors import NonFiniteError
from .._arrays.leaves import Model
from .._arrays.types import Tree
from .._ending import Ending
from .._optimizer import Optimizer
from ..solvers.attach import attached, idle_numbers, is_current
from ..solvers.diagnosis import STATIONARY, with_error
from ..solvers.method import Method
from ..solvers.packing import Vector
from .feeds import NO_BATCH
from .history import History
from .objective import Objective, Point
from .points import copy_of
from .progress import Progress
from .solver import GradientSolver, Solver


class _OutOfEvaluations(Exception):
    """The step is then not taken at all, so that a resumed run repeats it exactly."""


class SearchingSolver:
    """The point's arrays are views of the method's vectors, until the answer is asked for."""

    def __init__(self, optimizer: Optimizer, objective: Objective, gtol: float | None) -> None:
        self.optimizer, self.objective, self.gtol = optimizer, objective, gtol
        self._method: Method[Any] | None = None
        self._own_losses: dict[float, float] = {}
        """This rank's share of each loss of the step."""

    def init(self, x: Tree, is_new: bool, progress: Progress, history: History) -> None:
        self.point = Point(self.optimizer.feasible(x) if is_new else x)
        self._trial = Point(None)

    def _begun(self) -> Method[Any]:
        """At the point, under the policy as it is now. A callback may have changed that."""
        optimizer, point = self.optimizer, self.point
        if (method := self._method) and is_current(method, optimizer):
            return method
        model = Model(point.x)
        method = attached(optimizer, model, self.objective.team, idle_numbers(model, point.grads))
        (space := method.space).borrow(model)
        with space.library.on(space.device):
            if not space.equal(x := space.vector(model.arrays), method.problem.bounded(x)):
                point.x = space.tree(x := method.problem.bounded(x))
                self.objective.evaluate(point, NO_BATCH)
            self._own_losses[point.loss] = point.own_loss
            method.begin(x, point.loss, space.read(self._mean(point)))
        self._has_gradient = self.objective.has_gradient(point)
        if self._has_gradient:
            self._show(method)
        self._method = method
        return method

    def _evaluate(self, x: Vector) -> tuple[float, Vector]:
        objective, trial, space = self.objective, self._trial, self._method.space  # type: ignore[union-attr]
        if objective.count >= objective.maxfev:
            raise _OutOfEvaluations
        trial.x = space.tree(x)
        objective.evaluate(trial, NO_BATCH, forgives=True)
        self._own_losses[trial.loss] = trial.own_loss
        # Where the loss is not finite, the gradient may be anything.
        gradient = space.read(self._mean(trial)) if math.isfinite(trial.loss) else x * math.nan
        trial.x = trial.grads = None
        return trial.loss, gradient

    def _mean(self, point: Point) -> Tree:
        is_parallel = self.objective.team.is_parallel
        return self.optimizer.mean_gradient(point.x, point.grads) if is_parallel else point.grads

    def _show(self, method: Method[Any]) -> None:
        (x, loss, gradient), point, space = method.at[:3], self.point, method.space
        own = self._own_losses.get(loss, loss) if self.objective.team.is_parallel else loss
        self._own_losses = {loss: own}
        point.x, point.grads = space.tree(x), space.gradient_tree(gradient)
        point.loss, point.own_loss, point.is_detached = loss, own, True

    def step(self) -> Ending | None:
        method = self._begun()
        if not self._has_gradient:
            return STATIONARY  # the verdict says more
        try:
            with self.optimizer._lock, method.space.library.on(method.space.device):
                ending = method.step(self._evaluate, stops_when_near=self.gtol is None)
            return ending and with_error(ending, self.objective.forgiven)
        except _OutOfEvaluations:
            return None
        finally:
            if method.state.solver.before:
                self._show(method)

    def flush(self) -> None:
        """A step has no parts."""

    def answer(self) -> Tree:
        point = self.point
        point.x, point.grads = copy_of(point.x), copy_of(point.grads)
        return point.x

    def terminate(self, step: int) -> str | None:
        """Any other ending takes evaluations, and so comes from `step`."""
        with contextlib.suppress(NonFiniteError):  # which the step reports
            if self.gtol is not None and self._begun().is_within(self.gtol):
                return "the projected gradient is within gtol"
        return None

    def judge(self, point: Point) -> str | None:
        if point is not self.point or not math.isfinite(point.loss):
            return None
        if self.gtol is None and self._begun().is_within(0.0):
            return "the projected gradient is zero"
        return self.terminate(0)


def solver_for(optimizer: Optimizer, objective: Objective, gtol: float | None) -> Solver:
    kind = SearchingSolver if optimizer.policy.searches else GradientSolver
    return kind(optimizer, objective, gtol)
