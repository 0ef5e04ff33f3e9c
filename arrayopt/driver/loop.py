"""The one training loop: evaluate, ask whether to stop, step."""

import math
from typing import Protocol

from .._arrays.errors import NonFiniteError
from .._arrays.types import Tree
from .._policy.policy import ascends
from .._policy.settings import settings_of
from . import endings
from .audience import Audience
from .endings import Ending
from .feeds import Batch, Feed
from .history import History
from .points import copy_of, is_finite
from .progress import Progress
from .result import Status
from .run import Run
from .signals import Signals
from .solver import Solver, averages

HOUSEKEEPING_STEPS = 100
"""How often a finite copy of the parameters is kept, in case a step makes them overflow."""


class Keeper(Protocol):
    """Keeps a run in files, from which it can start again."""

    def before_batch(self) -> None: ...
    def before_callbacks(self) -> None: ...
    def after_callbacks(self) -> None: ...
    def between_steps(self) -> None: ...
    def at_end(self, is_error: bool) -> None: ...


class Loop:
    """`last_step` is the value of `run.step` at which to end, and may be infinite.

    The loop learns what a call of `solver.step` did from the optimizer's counts. So it stays right
    even if an exception arrives just after a step.
    """

    def __init__(
        self, solver: Solver, feed: Feed, audience: Audience, progress: Progress, history: History
    ) -> None:
        self.solver, self.feed, self.audience = solver, feed, audience
        self.progress, self.history = progress, history
        self.optimizer, self.objective = solver.optimizer, solver.objective
        self.team, self.point = solver.objective.team, solver.point
        self.run = Run(solver, feed, progress, history)
        self.last_step = math.inf
        self.stops_when_converged = self.looks_at_end = True
        self.keeper: Keeper | None = None
        self.accepted = feed.at(progress.accepted) if progress.accepted >= 0 else None
        """The last batch that was not skipped."""
        self._has_audience = bool(audience.monitors or audience.others)
        has_decided = progress.is_announced and progress.skips
        self._is_between_steps = not (self.optimizer.held or has_decided)
        """Whether the callbacks and the solver have yet to be asked about this step."""
        self._skipped = self.optimizer.skipped
        self._finite = self.run.step, copy_of(self.point.x)

    def until_the_end(self, signals: Signals) -> Ending:
        self._signals, keeper = signals, self.keeper
        self._start()
        try:
            with self.team.failing_together():
                ending = self._iterate()
        except KeyboardInterrupt:
            ending = endings.interrupted(self.run.step, "Ctrl-C")
        except BaseException:
            if keeper:
                keeper.at_end(is_error=True)
            raise
        if not self.team.all(is_finite(self.point.x)):
            step, self.point.x = self._finite[0], copy_of(self._finite[1])
            self.point.batch, cause = None, f"the parameters overflowed, so x is from step {step}"
            return endings.diverged(self.run.step, cause)
        if keeper and ending.status is not Status.DIVERGED:
            keeper.at_end(is_error=False)
        return ending

    def _start(self) -> None:
        run, length, settings = self.run, self.feed.length, settings_of(self.optimizer.policy)
        left = math.inf if length is None else length - self.progress.position + self.optimizer.held
        total = min(
            self.last_step,
            run.step + math.ceil(left / settings.accumulate) if length is not None else math.inf,
        )
        run.total = int(total) if total < math.inf else None
        if not self.feed.has_batches and self.solver.gtol is None and self.progress.start is None:
            self.progress.start = self._finite[1]
        self.audience.tell("start", run, self.point)
        # One evaluation is for the point after a step, and one for an answer that is elsewhere.
        is_elsewhere = averages(self.optimizer) or bool(self.audience.monitors)
        self._most_evaluations = self.objective.maxfev - 1 - is_elsewhere

    def _iterate(self) -> Ending:
        point, signals, objective, run = self.point, self._signals, self.objective, self.run
        can_peek, is_parallel, evaluate = (
            self.feed.can_peek,
            self.team.is_parallel,
            self.solver.evaluate,
        )
        self._limit: Ending | None = None
        for batch in self.feed.batches(self.progress.position, self._wants_more):
            if point.batch is None:
                evaluate(batch)
            if point.loss is None or math.isfinite(point.loss):
                ending = self._decide() if self._is_between_steps else None
            else:
                ending = self._cope()
            if can_peek and not ending:
                if (
                    signals.received
                    or run.step >= self.last_step
                    or objective.count > self._most_evaluations
                ):
                    ending = self._exhausted()
            if is_parallel:
                ending = self.team.first(ending)
            if ending or (ending := self._step(batch)):
                return ending
        return self._end()

    def _wants_more(self) -> bool:
        """A feed that cannot peek asks before it gives up a batch."""
        self._limit = self.team.first(self._exhausted(1))
        return not self._limit

    def _exhausted(self, evaluations: int = 0) -> Ending | None:
        """The limit, if any, that forbids a step after this many more evaluations."""
        run, steps = self.run, len(self.history.losses)
        if run.step >= self.last_step and (evaluations or not self._is_between_steps):
            return Ending(Status.NOT_CONVERGED, f"Took {steps} steps", "Raise maxiter")
        if self._signals.received:
            return endings.interrupted(run.step, self._signals.received)
        if self.objective.count + evaluations > self._most_evaluations:
            event = f"Spent maxfev={self.objective.maxfev} evaluations on {steps} steps"
            return Ending(Status.NOT_CONVERGED, event, "Raise maxfev")
        return None

    def _cope(self) -> Ending | None:
        """With a loss that is not finite. Callbacks do not see a batch that will be skipped."""
        if not self.skips:
            return endings.diverged(self.run.step, f"the loss is {self.point.loss}")
        is_usable = self.objective.has_finite_gradient(self.point)
        return self._decide() if is_usable and self._is_between_steps else None

    @property
    def skips(self) -> bool:
        return settings_of(self.optimizer.policy).nonfinite == "skip"

    def _decide(self) -> Ending | None:
        """Once for each step, at the evaluated point that it has reached."""
        progress, ending, keeper = self.progress, None, self.keeper
        progress.boundary, self._is_between_steps = progress.position, False
        if self._has_audience or keeper:
            ending = self._ask_callbacks()
        progress.is_announced = True
        if self.stops_when_converged and not ending:
            is_first_batch = self.feed.has_batches and not self.run.step
            if not is_first_batch and (how := self.solver.terminate(self.run.step)):
                return endings.converged(how)
        if keeper and not ending:
            keeper.between_steps()
        return ending

    def _ask_callbacks(self) -> Ending | None:
        audience, progress, keeper = self.audience, self.progress, self.keeper
        if not progress.is_announced:
            audience.unsettled, progress.is_announced = audience.others, True
        if keeper:
            keeper.before_callbacks()
        try:
            ending = audience.ask(self.run, self.point)
        finally:
            if keeper:
                keeper.after_callbacks()
        return self.team.first(ending) if self.team.is_parallel else ending

    def _step(self, batch: Batch | None) -> Ending | None:
        """On the evaluated batch or, with None, on the gradients that are held."""
        optimizer, progress, signals = self.optimizer, self.progress, self._signals
        if batch and not progress.has_had_gradient:
            progress.has_had_gradient = self.objective.has_gradient(self.point)
        signals.shielded, t, held = True, optimizer.t, optimizer.held
        try:
            self.solver.step() if batch else self.solver.flush()
        except NonFiniteError as error:
            cause = str(error).replace(" Nothing was changed.", "").removesuffix(".")
            return endings.diverged(self.run.step, cause)
        finally:
            if optimizer.t != t:
                self._count_step(batch, held)
            elif batch:
                self._count_part(batch, optimizer.held != held)
            signals.shielded = False
        if progress.skips and progress.skips >= self.feed.most_skips:
            return self.gave_up()
        return self._step(None) if batch and batch.ends_step and optimizer.held else None

    def _count_step(self, batch: Batch | None, held: int) -> None:
        progress, point, history = self.progress, self.point, self.history
        loss, weight = math.nan if point.loss is None else point.loss, point.weight
        if batch:
            if held:
                self._hold_loss()
            progress.position, progress.skips, self.accepted = progress.position + 1, 0, batch
        if held:
            weight, total = progress.held_weight, progress.held_loss
            loss, progress.held_loss, progress.held_weight = (
                total / weight if weight else math.nan,
                0.0,
                0.0,
            )
        history.losses.append(loss)
        history.stats.append(self.optimizer.stats)
        progress.step_loss, progress.step_weight, progress.is_announced = loss, weight, False
        progress.previous_boundary, point.batch = progress.boundary, None
        self.run.step, self._is_between_steps = self.run.step + 1, True
        if self.keeper:
            self.keeper.before_batch()
        if not self.run.step % HOUSEKEEPING_STEPS:
            history.sort()
            if is_finite(point.x):
                self._finite = self.run.step, copy_of(point.x)

    def _count_part(self, batch: Batch, is_held: bool) -> None:
        """The gradient is held for a later step, or was skipped, or an error has stopped it."""
        progress, skipped = self.progress, self.optimizer.skipped
        if is_held:
            self._hold_loss()
            progress.skips, self.accepted = 0, batch
        elif skipped != self._skipped:
            progress.skips, self._skipped = progress.skips + 1, skipped
        else:
            return
        progress.position, self.point.batch = progress.position + 1, None
        if self.keeper:
            self.keeper.before_batch()

    def _hold_loss(self) -> None:
        if (loss := self.point.loss) is not None and math.isfinite(loss):
            self.progress.held_loss += self.point.weight * loss
            self.progress.held_weight += self.point.weight

    def _end(self) -> Ending:
        """The batches have run out, or a limit has kept the next one from being taken."""
        progress, limit = self.progress, self._limit
        if not (progress.position or limit):
            raise ValueError("batches is empty; has an iterator been used up?")
        has_reached_maxiter = self.run.step >= self.last_step
        if self.feed.has_ended(progress.position) or (
            self.feed.length is None and has_reached_maxiter
        ):
            limit = None
        if not limit and self.optimizer.held and (ending := self._step(None)):
            return ending
        if self.accepted and self.looks_at_end:
            if self.point.batch is None and self.objective.count < self.objective.maxfev:
                self.solver.evaluate(self.accepted)
            if self.point.batch and not math.isfinite(self.point.loss or 0):
                return endings.diverged(self.run.step, f"the loss is {self.point.loss}")
        if self.accepted and self._is_between_steps and (ending := self._decide()):
            if limit or ending.has_converged or ending.is_plateau:
                return ending
        return limit or self._finished(has_reached_maxiter)

    def _finished(self, has_reached_maxiter: bool) -> Ending:
        if not (steps := len(self.history.losses)):
            advice = "To train further, pass other batches, such as minibatches with another rng."
            return Ending(
                Status.DONE, "Took no step, as the run had finished these batches", advice
            )
        is_endless = has_reached_maxiter and self.feed.length is None
        return Ending(
            Status.DONE,
            f"Took {steps} steps" + ("" if is_endless else ", and finished the batches"),
        )

    def gave_up(self) -> Ending:
        cause = f"the last {self.progress.skips} gradients were not finite, and were skipped"
        return endings.diverged(self.run.step, cause)

    def blow_up(self, factor: float = 4) -> str | None:
        """How the run has become far worse than it began, if it has."""
        sign, point = -1 if ascends(self.optimizer.policy) else 1, self.point
        trend = self.history.trend(self.progress.trend)
        loss = point.loss if point.batch else None
        return trend.blow_up(sign, loss, self.feed.steps_to_trust, factor)

    def answer(self) -> Tree:
        """The best check, else the solver's answer, else the iterate."""
        if (best := self.audience.best()) is not None:
            return copy_of(best)
        answer = self.solver.answer()
        return (
            answer if answer is self.point.x or self.team.all(is_finite(answer)) else self.point.x
        )
