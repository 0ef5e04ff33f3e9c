"""Callbacks for `minimize`.

A callback is any callable of a `Run`, and stops it by returning True or raising StopIteration. It
may also have methods `start(run)` and `finish(run)`.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from .._arrays.types import Tree
from .._checkpoint import save
from .._policy.policy import Policy, Wrapper, ascends
from .._policy.ranges import NOT_NEGATIVE, Integers, Interval
from .objective import as_loss, copy_of
from .result import Run, Status


class Plateau:
    """Counts the values in a row that have not fallen below the best by more than `tol`."""

    def __init__(self, patience: int, tol: float) -> None:
        self.patience, self.tol = patience, tol
        self.best, self.stalled = math.inf, 0

    def is_new_best(self, value: float) -> bool:
        self.stalled = 0 if value < self.best - self.tol else self.stalled + 1
        is_best = value < self.best
        self.best = value if is_best else self.best
        return is_best

    @property
    def is_reached(self) -> bool:
        return self.stalled >= self.patience


class _Monitor:
    """Watches `validation(x)`, or else the mean loss, every so many steps or once an epoch."""

    def __init__(
        self,
        validation: Callable[[Tree], float] | None,
        patience: int,
        tol: float,
        every: int | None,
    ) -> None:
        if validation is not None and not callable(validation):
            raise TypeError(f"validation={validation!r} must be a function of the parameters")
        self.validation, self.tol = validation, NOT_NEGATIVE.read("tol", tol)
        self.patience = Integers(1).read("patience", patience)
        self.every = None if every is None else Integers(1).read("every", every)
        self._interrupted: Any = None

    def start(self, run: Run) -> None:
        if run.optimizer is not self._interrupted:
            self._forget()

    def _forget(self) -> None:
        self.plateau = Plateau(self.patience, self.tol)
        self._recent: list[float] = []

    def finish(self, run: Run) -> None:
        self._interrupted = run.optimizer if run.status is Status.INTERRUPTED else None

    def _value(self, run: Run) -> float | None:
        """What to judge at this step, if anything. Lower is better."""
        if self.validation:
            return as_loss(self.validation(run.x)) if run.is_at_multiple(self.every) else None
        if run.loss is None:
            raise ValueError(f"{type(self).__name__} needs a loss or a validation function")
        self._recent.append(run.loss)
        if not run.is_at_multiple(self.every):
            return None
        mean, self._recent = sum(self._recent) / len(self._recent), []
        return -mean if ascends(run.optimizer.policy) else mean


class EarlyStopping(_Monitor):
    """Stop after `patience` checks in a row without an improvement of more than `tol`.

    A check is of `validation(x)`, where lower is better, or else of the mean loss since the last.
    It comes once an epoch, or `every` so many steps. With `restore_best`, the result is the `x` of
    the best check.
    """

    def __init__(
        self,
        validation: Callable[[Tree], float] | None = None,
        *,
        patience: int = 10,
        tol: float = 0.0,
        every: int | None = None,
        restore_best: bool = True,
    ) -> None:
        super().__init__(validation, patience, tol, every)
        self.restore_best = restore_best

    def _forget(self) -> None:
        super()._forget()
        self._best: Tree = None

    def __call__(self, run: Run) -> bool:
        value = self._value(run)
        if value is not None and self.plateau.is_new_best(value) and self.restore_best:
            self._best = copy_of(run.x)
        return self.plateau.is_reached

    def finish(self, run: Run) -> None:
        super().finish(run)
        if self._best is not None and run.status is not Status.INTERRUPTED:
            run.x = self._best


class ReduceOnPlateau(_Monitor):
    """Multiply every rate by `factor`, down to `min_lr`, when `EarlyStopping` would stop."""

    def __init__(
        self,
        validation: Callable[[Tree], float] | None = None,
        *,
        factor: float = 0.1,
        patience: int = 10,
        tol: float = 0.0,
        every: int | None = None,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(validation, patience, tol, every)
        self.factor = Interval(0, 1, "()").read("factor", factor)
        self.min_lr = NOT_NEGATIVE.read("min_lr", min_lr)

    def start(self, run: Run) -> None:
        super().start(run)
        self._scale_rates(run.optimizer.policy, 1)

    def __call__(self, run: Run) -> None:
        if (value := self._value(run)) is not None:
            self.plateau.is_new_best(value)
        if self.plateau.is_reached:
            self.plateau.stalled = 0
            self._scale_rates(run.optimizer.policy, self.factor)

    def _scale_rates(self, policy: Policy, factor: float) -> None:
        def scaled(lr: Any) -> float:
            if callable(lr):
                raise ValueError(f"ReduceOnPlateau cannot lower a rate that is a schedule, {lr!r}")
            return max(float(lr) * factor, min(float(lr), self.min_lr))

        if isinstance(policy, Wrapper):
            self._scale_rates(policy.policy, factor)
        else:
            policy.set_params(lr=scaled(policy.get_params()["lr"]))
        for entry in (policy.groups or {}).values():
            if isinstance(entry, Policy):
                self._scale_rates(entry, factor)
            elif "lr" in entry:
                entry["lr"] = scaled(entry["lr"])


class TimeLimit:
    """Stop at the first step after `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = NOT_NEGATIVE.read("seconds", seconds)

    def start(self, run: Run) -> None:
        self._deadline = time.monotonic() + self.seconds

    def __call__(self, run: Run) -> bool:
        return time.monotonic() >= self._deadline


class Checkpoint:
    """Save the optimizer and the parameters to a path `every` so many steps, and at the end.

    A run that diverges keeps its last good checkpoint.
    """

    def __init__(self, file: Any, every: int = 1000) -> None:
        self.file, self.every = file, Integers(1).read("every", every)

    def __call__(self, run: Run) -> None:
        if run.is_at_multiple(self.every):
            save(self.file, run.optimizer, run.x)

    def finish(self, run: Run) -> None:
        if run.status is not Status.DIVERGED:
            save(self.file, run.optimizer, run.x)


class ProgressBar:
    """What `progress=True` shows."""

    def start(self, run: Run) -> None:
        from tqdm.auto import tqdm

        self._bar = tqdm(initial=run.step, total=run.total, unit="step")

    def __call__(self, run: Run) -> None:
        if self._bar.update() or not self._bar.postfix:
            self._describe(run)

    def _describe(self, run: Run) -> None:
        stats = run.optimizer.stats
        shown = {"loss": run.loss, "lr": stats.get("tuned_lr", stats.get("lr"))}
        self._bar.set_postfix({k: v for k, v in shown.items() if v is not None})

    def finish(self, run: Run) -> None:
        self._describe(run)
        self._bar.close()
