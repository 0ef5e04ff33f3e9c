"""The one training loop: evaluate, decide whether to stop, step."""

import math
import statistics
from typing import Literal, Protocol

from .._arrays.types import Tree
from .._ending import Ending, Status, converged
from .._policy.policy import ascends
from .._policy.settings import settings_of
from . import endings
from .audience import Audience
from .feeds import Feed
from .history import RECENT_STEPS, History
from .points import copy_of, is_finite, largest_entry
from .progress import Progress
from .run import Run
from .signals import Signals
from .solver import Solver, averages
from .stepper import Stepper

Outcome = Literal["error", "unjudged", "success"]


class Keeper(Protocol):
    """Keeps a run in files, from which it can start again."""

    has_withheld: bool
    """Whether it left out the last save, as the run seemed to have blown up."""

    def before_batch(self) -> None: ...
    def before_callbacks(self) -> None: ...
    def after_callbacks(self) -> None: ...
    def between_steps(self) -> None: ...
    def at_end(self, outcome: Outcome) -> None: ...


class Loop:
    """Its caller may set the four attributes that follow the parts, and then runs it once."""

    def __init__(
        self, solver: Solver, feed: Feed, audience: Audience, progress: Progress, history: History
    ) -> None:
        self.solver, self.feed, self.audience = solver, feed, audience
        self.progress, self.history = progress, history
        self.optimizer, self.objective = solver.optimizer, solver.objective
        self.team, self.point = solver.objective.team, solver.point
        self.run = Run(solver, feed, progress, history)
        self.stepper = Stepper(solver, feed, progress, history, self.run)
        self._limit: Ending | None = None
        audience.unheard, progress.unheard = audience.named(progress.unheard), []

        self.last_step = math.inf
        self.stops_when_converged = False
        self.evaluates_last_step = True
        self.keeper: Keeper | None = None

    def until_the_end(self, signals: Signals) -> Ending:
        self._signals, keeper = signals, self.keeper
        self._start()
        try:
            with self.team.failing_together():
                ending = self._iterate() or self._end()
        except KeyboardInterrupt:
            ending = endings.interrupted(self.run.step, "Ctrl-C")
        except BaseException:
            if keeper:
                keeper.at_end("error")
            raise
        if not self.team.all(is_finite(self.point.x)):
            step, x = self.stepper.finite
            self.point.x, self.point.batch = copy_of(x), None
            cause = f"the parameters overflowed, so x is from step {step}"
            return endings.diverged(self.run.step, cause)
        if keeper and ending.status is not Status.DIVERGED:
            keeper.at_end("unjudged")
        return ending

    def _start(self) -> None:
        run, total, progress = self.run, self.last_step, self.progress
        if self.feed.length is not None:
            left = self.feed.length - progress.position + self.optimizer.held
            total = min(total, run.step - -left // settings_of(self.optimizer.policy).accumulate)
        run.total = int(total) if total < math.inf else None
        is_measured = not (self.feed.has_batches or self.optimizer.policy.searches)
        if is_measured and self.solver.gtol is None and progress.start is None:
            progress.start = self.stepper.finite[1]
        # Another rank may have callbacks, even if this one has none.
        self._has_listeners = bool(self.audience.callbacks or self.keeper or self.team.is_parallel)
        self.audience.tell("start", run, self.point)
        self.stepper.read_counts()
        # One evaluation is for the point after a step, and one for an answer that is elsewhere.
        is_elsewhere = averages(self.optimizer) or bool(self.audience.stops)
        self._most_evaluations = self.objective.maxfev - 1 - is_elsewhere

    def _iterate(self) -> Ending | None:
        """Return None if the feed ends first."""
        point, run, progress, stepper = self.point, self.run, self.progress, self.stepper
        signals, objective, keeper, team = self._signals, self.objective, self.keeper, self.team
        last_step, most = self.last_step, self._most_evaluations
        has_questions = self.stops_when_converged or self._has_listeners
        if point.batch is None and objective.count >= objective.maxfev:  # resuming has spent them
            return self._exhausted(1)
        for batch in self.feed.batches(progress.position, self._wants_more):
            ending, is_usable = None, True
            if point.batch is None:
                objective.evaluate(point, batch)
            if point.loss is not None and not math.isfinite(point.loss):
                if not self.skips:
                    return self._diverged()
                is_usable = objective.has_finite_gradient(point)  # or else no callback sees it
            if stepper.is_new_step and is_usable:
                progress.boundary, stepper.is_new_step = progress.position, False
                ending = self._decide() if has_questions else None
                progress.is_announced = True
            if run.step >= last_step or objective.count > most or signals.received:
                ending = ending or (self._exhausted(0) if self.feed.can_peek else None)
            if team.is_parallel:
                ending = team.first(ending)
            if ending or (ending := stepper.take(batch, signals)):
                return ending
            if keeper:
                keeper.before_batch()
        return None

    def _decide(self) -> Ending | None:
        """Once for each step, at the evaluated point that it has reached."""
        audience, progress, keeper, step = self.audience, self.progress, self.keeper, self.run.step
        if self._has_listeners:
            if not progress.is_announced:
                audience.unheard, progress.is_announced = audience.others, True
            if keeper:
                keeper.before_callbacks()
            try:
                ending = audience.ask(self.run, self.point)
            finally:
                if keeper:
                    keeper.after_callbacks()
            self.stepper.read_counts()
            if ending := self.team.first(ending) if self.team.is_parallel else ending:
                return ending
        # One batch may have no slope by chance, so it cannot end a run before its first step.
        is_tested = self.stops_when_converged and (step or not self.feed.has_batches)
        if is_tested and (how := self.solver.terminate(step)):
            return converged(how)
        if keeper:
            keeper.between_steps()
        return None

    def _wants_more(self) -> bool:
        """A feed that cannot peek asks before it gives up a batch."""
        limit = self._exhausted(1)
        self._limit = self.team.first(limit) if self.team.is_parallel else limit
        return not self._limit

    def _exhausted(self, evaluations: int) -> Ending | None:
        """The limit, if any, that forbids a step after this many more evaluations."""
        run, steps = self.run, len(self.history.losses)
        if run.step >= self.last_step and (evaluations or not self.stepper.is_new_step):
            return Ending(Status.NOT_CONVERGED, f"Took {steps} steps", "Raise maxiter")
        if self._signals.received:
            return endings.interrupted(run.step, self._signals.received)
        if self.objective.count + evaluations > self._most_evaluations:
            event = f"Spent maxfev={self.objective.maxfev} evaluations on {steps} steps"
            return Ending(Status.NOT_CONVERGED, event, "Raise maxfev")
        return None

    def _end(self) -> Ending:
        """The batches have run out, or a limit has kept the next one from being read."""
        progress, stepper, point, limit = self.progress, self.stepper, self.point, self._limit
        if not (progress.position or limit):
            raise ValueError("batches is empty; has an iterator been used up?")
        is_cut_from_endless = self.feed.length is None and self.run.step >= self.last_step
        if is_cut_from_endless or self.feed.has_ended(progress.position):
            limit = None
        if limit and limit.status is Status.INTERRUPTED:
            return limit  # the callbacks will see this step on the coming batch, if it is resumed
        if not limit and self.optimizer.held and (ending := stepper.take(None, self._signals)):
            return ending
        if stepper.accepted and self.evaluates_last_step:
            if point.batch is None and self.objective.count < self.objective.maxfev:
                self.objective.evaluate(point, stepper.accepted)
            if point.batch and not math.isfinite(point.loss or 0):
                return self._diverged()
        if stepper.accepted and stepper.is_new_step:
            progress.boundary = progress.position
            ending, progress.is_announced = self._decide(), True
            if ending and (limit or ending.has_converged or ending.is_plateau):
                return ending
        return limit or endings.finished(len(self.history.losses), is_cut_from_endless)

    def _diverged(self) -> Ending:
        return endings.diverged(self.run.step, f"the loss is {self.point.loss}")

    @property
    def skips(self) -> bool:
        return settings_of(self.optimizer.policy).nonfinite == "skip"

    def blow_up(self, factor: float = 4) -> str | None:
        """How the run has become far worse than it began, if it has."""
        if self.optimizer.policy.searches:  # its steps descend, and a loss rises only for a penalty
            return None
        sign, point = -1 if ascends(self.optimizer.policy) else 1, self.point
        trend = self.history.trend(self.progress.trend)
        loss = point.loss if point.batch else None

        def size() -> float:
            return max(self.team.pieces(largest_entry(point.x)))

        how = trend.blow_up(sign, loss, size, self.feed.steps_to_trust, factor)
        return None if how and self._is_paid_for(sign) else how

    def _is_paid_for(self, sign: int) -> bool:
        """Whether the penalties, which the loss leaves out, explain its rise in this call."""
        groups, (step, x) = settings_of(self.optimizer.policy).groups, self.stepper.finite
        if not any(group.options_on & {"l1", "weight_decay"} for group in groups):
            return False
        losses = [sign * loss for loss in self.history.losses[step - self.history.origin :]] or [0]
        rise = statistics.median(losses[-RECENT_STEPS:]) - losses[0]
        before, now = (sum(self.team.pieces(self.optimizer.penalty(p))) for p in (x, self.point.x))
        return before > 0 and rise + now <= 2 * before

    def answer(self) -> Tree:
        """The best check, else the solver's answer, else the iterate."""
        if (best := self.audience.best()) is not None:
            return copy_of(best)
        answer = self.solver.answer()
        is_usable = answer is self.point.x or self.team.all(is_finite(answer))
        return answer if is_usable else self.point.x
