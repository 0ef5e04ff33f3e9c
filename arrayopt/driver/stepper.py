"""Having the solver take a batch, and keeping count of what came of it."""

import math

from .._arrays.errors import NonFiniteError
from .._arrays.types import Tree
from .._ending import Ending
from .._policy.settings import settings_of
from . import endings
from .feeds import Batch, Feed
from .history import History
from .points import copy_of, is_finite
from .progress import Progress
from .run import Run
from .signals import Signals
from .solver import Solver

SNAPSHOT_STEPS = 100


class Stepper:
    """A batch completes a step, is held for a later one, or is skipped.

    The optimizer's own counts say which, so ours stay right even if an exception arrives just
    after a step.
    """

    def __init__(
        self, solver: Solver, feed: Feed, progress: Progress, history: History, run: Run
    ) -> None:
        self._solver, self._optimizer, self._point = solver, solver.optimizer, solver.point
        self._progress, self._history, self._run = progress, history, run
        self._most_skips = feed.most_skips
        self.accepted = feed.at(progress.accepted) if progress.accepted >= 0 else None
        """The last batch that was not skipped."""
        self.finite: tuple[int, Tree] = run.step, copy_of(self._point.x)
        """A recent step and its x, in case a later one makes the parameters overflow."""
        self.read_counts()
        has_skipped_since = progress.skips and progress.position > progress.boundary
        self.is_new_step = not (self._held or (progress.is_announced and has_skipped_since))
        """Whether the run is at a step that the loop has yet to decide on."""

    def read_counts(self) -> None:
        """Call this after code that may have edited the optimizer."""
        optimizer = self._optimizer
        self._t, self._held, self._skipped = optimizer.t, optimizer.held, optimizer.skipped

    def take(self, batch: Batch | None, signals: Signals) -> Ending | None:
        """The batch that the point is evaluated on or, for None, the gradients that are held."""
        progress = self._progress
        if not progress.has_had_gradient:
            progress.has_had_gradient = self._solver.objective.has_gradient(self._point)
        signals.shielded = not self._optimizer.policy.searches  # which may take many evaluations
        try:
            if not batch:
                self._solver.flush()
            elif ending := self._solver.step():
                return ending
        except NonFiniteError as error:
            cause = str(error).replace(" Nothing was changed.", "").removesuffix(".")
            return endings.diverged(self._run.step, cause)
        finally:
            if (t := self._optimizer.t) != self._t:
                self._t = t
                self._count_step(batch)
            elif batch:
                self._count_batch(batch)
            signals.shielded = False
        if self.is_new_step and not progress.skips:
            return None
        if progress.skips >= self._most_skips:
            cause = f"the last {progress.skips} gradients were not finite, and were skipped"
            return endings.diverged(self._run.step, cause)
        return self.take(None, signals) if batch and batch.ends_step and self._held else None

    def _count_step(self, batch: Batch | None) -> None:
        progress, point, run = self._progress, self._point, self._run
        loss, weight = point.loss, point.weight
        if self._held:
            loss, weight = self._mean_loss(batch)
        if batch:
            progress.position += 1
            progress.skips, self.accepted = 0, batch
        progress.step_loss = loss = math.nan if loss is None else loss
        progress.step_weight, progress.is_announced = weight, False
        progress.previous_boundary = progress.boundary
        self._history.add(loss, self._optimizer.stats)
        self.is_new_step = True
        run.step = step = run.step + 1
        if not step % SNAPSHOT_STEPS and self._may_overflow() and is_finite(point.x):
            self.finite = step, copy_of(point.x)

    def _may_overflow(self) -> bool:
        """Whether a step could write an infinity. One that checks a built-in rule refuses to."""
        settings = settings_of(self._optimizer.policy)
        return settings.nonfinite == "propagate" or any(each.watchers for each in settings.groups)

    def _mean_loss(self, last: Batch | None) -> tuple[float, float]:
        """Of the batches of the step that has just ended, with their weight."""
        progress = self._progress
        if last:
            self._hold_loss()
        total, weight = progress.held_loss, progress.held_weight
        progress.held_loss, progress.held_weight, self._held = 0.0, 0.0, 0
        return total / weight if weight else math.nan, weight

    def _count_batch(self, batch: Batch) -> None:
        progress, held, skipped = self._progress, self._held, self._skipped
        self.read_counts()
        if self._held != held:
            self._hold_loss()
            progress.skips, self.accepted = 0, batch
        elif self._skipped != skipped:
            progress.skips += 1
        else:  # an error has come before the step
            return
        progress.position += 1

    def _hold_loss(self) -> None:
        if (loss := self._point.loss) is not None and math.isfinite(loss):
            self._progress.held_loss += self._point.weight * loss
            self._progress.held_weight += self._point.weight
