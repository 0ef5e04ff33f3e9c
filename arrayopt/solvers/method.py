"""What L-BFGS and FISTA share: the state of a run, and one iteration from it."""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .._arrays.errors import NonFiniteError
from .._ending import Ending, converged
from .._policy.policy import Policy
from .._policy.settings import Settings
from .._state.cohorts import plain
from .._state.state import State
from .diagnosis import UNBOUNDED, Prober
from .packing import Vector
from .problem import Evaluate, Iterate, Problem
from .watch import Outlook, Watch, tolerance_in

ROUNDING = 100
"""A change in the loss of fewer ulps than this may be rounding."""
STEPS_TO_CONFIRM = 3
"""Each tries another direction, in which the function may be far softer than in those so far."""


class Course[Memory](NamedTuple):
    """All of a run's state. It is replaced at once, so a step is whole or not begun.

    These fields, and those within them, are part of the checkpoint format.
    """

    at: Iterate
    before: Iterate | None
    """The last iterate, until the method has learnt from the step."""
    memory: Memory
    watch: Watch
    noise: float = 0.0
    """That of the loss, once it has shown more than rounding."""


class Found[Memory](NamedTuple):
    iterate: Iterate
    memory: Memory
    length: float


class Method[Memory]:
    """It works on `state.solver`, and is made again whenever the policy or the model changes."""

    patience: ClassVar[int]
    """The steps that may gain nothing, beside an eighth of those taken."""

    def __init__(self, policy: Policy, settings: Settings, state: State, problem: Problem) -> None:
        self.policy: Any = policy
        self.settings, self.state, self.problem = settings, state, problem
        self.space, self.records = problem.space, state.records.copy()
        self.ending: Ending | None = None
        self._reviewed: Course[Memory] | None = None
        if state.solver is not None:
            state.solver = self._taken_up(plain(state.solver))

    def _fresh(self) -> Memory:
        raise NotImplementedError

    def _restored(self, saved: dict[str, Any]) -> Memory | None:
        """None if it does not suit the policy any more."""
        raise NotImplementedError

    def _review(self, course: Course[Memory]) -> tuple[Memory, Outlook]:
        """Learn from the last step, if there is one. Doing so twice must change nothing."""
        raise NotImplementedError

    def _search(
        self, course: Course[Memory], evaluate: Evaluate, noise: float, way_on: Vector | None
    ) -> Found[Memory] | None:
        """From a course that has been reviewed. It changes nothing, and may follow `way_on`."""
        raise NotImplementedError

    def allowed(self, x: Vector) -> Vector:
        """The nearest point that the function may be given."""
        return self.problem.feasible(x)

    def pull(self, at: Iterate) -> Vector:
        """A gradient whose changes show all of the curvature."""
        return at.g

    def _is_still_right(self, course: Course[Memory]) -> bool:
        """Whether the memory holds under the present options, at the same loss and gradient."""
        return True

    def _taken_up(self, saved: dict[str, Any]) -> Course[Memory] | None:
        """From plain data, which may be on another device, or of other leaves than move now."""
        if saved["at"]["x"].shape != (self.space.size,):
            return None
        if (memory := self._restored(saved["memory"])) is None:
            return None
        at, before = (
            each and Iterate(**self._adopted(each)) for each in (saved["at"], saved["before"])
        )
        return Course(at, before, memory, Watch(**saved["watch"]), saved["noise"])

    def _adopted(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {k: self.space.adopt(v) if hasattr(v, "shape") else v for k, v in fields.items()}

    @property
    def at(self) -> Iterate:
        iterate: Iterate = self.state.solver.at
        return iterate

    def is_at(self, x: Vector) -> bool:
        return self.state.solver is not None and self.space.equal(x, self.at.x)

    @np.errstate(all="ignore")
    def begin(self, x: Vector, loss: float, gradient: Vector) -> bool:
        """Go on from here. Return whether that is a new start, as x or the function has changed."""
        space, at = self.space, self.problem.iterate(x, loss, gradient)
        if not math.isfinite(at.value + space.largest(at.g)):
            what = "gradient" if math.isfinite(at.value) else "loss"
            raise NonFiniteError(f"the {what} is not finite. Nothing was changed.")
        is_same = self.is_at(x) and at.value == self.at.value and space.equal(at.g, self.at.g)
        if is_same and self._is_still_right(self.state.solver):
            return False
        elements = int(sum(space.team.pieces(space.size)))
        watch = Watch(at.value, space.largest(self.problem.unscaled(x)), elements)
        self.state.solver, self.ending = Course(at, None, self._fresh(), watch), None
        return True

    def _outlook(self) -> Outlook:
        if (course := self.state.solver) is not self._reviewed:
            at, before, _, watch, noise = course
            memory, self._latest = self._review(course)
            watch = watch.after(self.problem, at, self._latest) if before else watch
            self._reviewed = self.state.solver = Course(at, None, memory, watch, noise)
        return self._latest

    @np.errstate(all="ignore")
    def is_within(self, gtol: float) -> bool:
        slope, norm, *_ = self._outlook()
        may_be = norm <= gtol * self.state.solver.watch.elements**0.5 * 1.001
        return may_be and self.space.largest(slope) <= gtol

    @np.errstate(all="ignore")  # which covers the function too, as trials may leave its domain
    def step(self, evaluate: Evaluate, stops_when_near: bool = True) -> Ending | None:
        """Take one iteration, or else say why there are no more."""
        _, norm, _, softness = self._outlook()
        at, _, _, watch, noise = course = self.state.solver
        if not softness and watch.path > self.space.greatest**0.4 * max(1.0, watch.size_at_start):
            return UNBOUNDED
        is_near = stops_when_near and watch.near and not watch.near % STEPS_TO_CONFIRM
        is_in_doubt = (
            is_near or norm < self.space.least or watch.idle > self.patience + watch.steps // 8
        )
        found = None if is_in_doubt else self._search(course, evaluate, self._noise(course), None)
        if not found:
            if isinstance(outcome := self._examined(course, evaluate, is_near), Ending):
                return outcome
            found, noise = outcome
        vars(self.state).update(
            solver=Course(found.iterate, at, found.memory, watch, noise),
            report={"lr": found.length, "grad_norm": norm},
            t=self.state.t + 1,
        )
        return None

    def _noise(self, course: Course[Memory]) -> float:
        return max(
            course.noise, ROUNDING * self.space.epsilon * abs(course.at.value), self.space.least
        )

    def _examined(
        self, course: Course[Memory], evaluate: Evaluate, is_near: bool
    ) -> Ending | tuple[Found[Memory], float]:
        """Why the run is over; or else a step after all, with the noise that is now known."""
        (slope, norm, *_), watch, noise = self._latest, course.watch, self._noise(course)
        prober = Prober(self, course.at, slope, noise, evaluate)
        ending, seen, way_on = prober.diagnosis(watch)
        if norm < self.space.least:
            return ending
        if is_near and ending.has_converged:
            within = f"{tolerance_in(self.space):.0e}"
            return converged(f"x is within about {within} of its size from a stationary point")
        patience = (self.patience + watch.steps // 8) * (1 if way_on is None else 2)
        if watch.idle > patience or not (is_near or seen or way_on is not None):
            return ending
        # The gradient may be more exact than the loss, as where large terms cancel.
        found = self._search(course, evaluate, max(noise, 4 * seen), way_on)
        return (found, max(course.noise, 4 * seen)) if found else ending
