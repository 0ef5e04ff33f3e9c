"""The built-in callbacks of `minimize`, but for `Checkpoint`.

A callback is any callable of a `Run`, and stops it by returning True or raising StopIteration. It
may also have methods `start(run)` and `finish(run)`.
"""

import math
import time
from collections.abc import Callable
from typing import Any, Literal

lazy from tqdm.auto import tqdm

from .._arrays.losses import as_loss
from .._arrays.types import Tree
from .._policy.policy import ascends, check_policy_argument
from .._policy.ranges import NOT_NEGATIVE, Choice, Integers, Interval
from .run import Run

Validation = Callable[[Tree], float] | None
Mode = Literal["min", "max"] | None


class Monitor:
    """Checks `validation(x)`, or else the mean loss, every so many steps or once an epoch.

    Its whole state is in the run's memory, and a second call at the same step changes nothing.
    """

    patience: float

    def __init__(
        self, validation: Validation, patience: int, tol: float, every: int | None, mode: Mode
    ) -> None:
        if validation is not None and not callable(validation):
            raise TypeError(f"validation={validation!r} must be a function of the parameters")
        self.validation, self.tol = validation, NOT_NEGATIVE.read("tol", tol)
        self.patience = Integers(1).read("patience", patience)
        self.every = None if every is None else Integers(1).read("every", every)
        self.mode = Choice((None, "min", "max")).read("mode", mode)

    def start(self, run: Run) -> None:
        name, maximizes = type(self).__name__, ascends(run.optimizer.policy)
        if maximizes and self.validation and not self.mode:
            raise ValueError(
                f"under maximize=True, {name} cannot tell which way validation improves; pass "
                'mode="max" if higher is better, or mode="min"'
            )
        mode = self.mode or ("max" if maximizes else "min")
        self._sign = 1 if mode == "min" else -1
        self.memory = run.memory(f"{name} {mode} {'validation' if self.validation else 'loss'}")
        if not self.memory:
            self.memory.update(step=run.step, best=math.inf, checks=0, stalled=0)
            self.memory.update(loss=0.0, weight=0.0)

    def watch(self, run: Run) -> None:
        memory = self.memory
        if memory["step"] == run.step:
            return
        loss, weight = run.step_loss if run.has_batches else (run.loss, 1.0)
        if run.loss is None and not self.validation:
            raise ValueError(f"{type(self).__name__} needs a loss or a validation function")
        total, weights = memory["loss"], memory["weight"]
        if loss is not None and math.isfinite(loss):
            total, weights = total + weight * loss, weights + weight
        if run.is_at_multiple(self.every):
            self.count(run, self.value(run, total / weights if weights else math.nan))
            total = weights = 0.0
        memory["step"], memory["loss"], memory["weight"] = run.step, total, weights

    def value(self, run: Run, mean_loss: float) -> float:
        if not self.validation:
            return mean_loss
        return run.over_ranks(as_loss(self.validation(run.answer())))

    def count(self, run: Run, value: float) -> bool:
        """Take in the value of a check, and return whether it is the best so far."""
        memory, value = self.memory, self._sign * value if math.isfinite(value) else math.inf
        memory["stalled"] = 0 if value < memory["best"] - self.tol else memory["stalled"] + 1
        is_best: bool = value < memory["best"]
        memory["best"], memory["checks"] = min(value, memory["best"]), memory["checks"] + 1
        return is_best

    @property
    def is_on_plateau(self) -> bool:
        return bool(self.memory["stalled"] >= self.patience)

    @property
    def has_seen_only_nan(self) -> bool:
        return bool(self.memory["checks"] and self.memory["best"] == math.inf)

    def __call__(self, run: Run) -> Any:
        raise NotImplementedError


class EarlyStopping(Monitor):
    """Stop after `patience` checks in a row without an improvement of more than `tol`.

    A check is of `validation(x)`, or else of the mean loss since the last. It comes once an epoch,
    or `every` so many steps. Lower is better, unless `mode` is "max". With `restore_best`, the
    result is the `x` of the best check.
    """

    def __init__(
        self,
        validation: Validation = None,
        *,
        patience: int = 10,
        tol: float = 0.0,
        every: int | None = None,
        restore_best: bool = True,
        mode: Mode = None,
    ) -> None:
        super().__init__(validation, patience, tol, every, mode)
        self.restore_best = restore_best

    def __call__(self, run: Run) -> bool:
        self.watch(run)
        return self.is_on_plateau

    def count(self, run: Run, value: float) -> bool:
        if is_best := super().count(run, value):
            self.memory["x"] = run.answer() if self.restore_best else None
        return is_best

    @property
    def best(self) -> Tree:
        return self.memory.get("x") if self.restore_best else None


class ReduceOnPlateau(Monitor):
    """Multiply every rate by `factor`, down to `min_lr`, when `EarlyStopping` would stop.

    It lowers the optimizer's `lr_factor`, so the policy and its schedules stay as they are.
    """

    def __init__(
        self,
        validation: Validation = None,
        *,
        factor: float = 0.1,
        patience: int = 10,
        tol: float = 0.0,
        every: int | None = None,
        min_lr: float = 0.0,
        mode: Mode = None,
    ) -> None:
        super().__init__(validation, patience, tol, every, mode)
        self.factor = Interval(0, 1, "()").read("factor", factor)
        self.min_lr = NOT_NEGATIVE.read("min_lr", min_lr)

    def start(self, run: Run) -> None:
        check_policy_argument(run.optimizer.policy, "ReduceOnPlateau")
        super().start(run)

    def __call__(self, run: Run) -> None:
        self.watch(run)
        if self.is_on_plateau:
            self.memory["stalled"], run.optimizer.lr_floor = 0, self.min_lr
            run.optimizer.lr_factor *= self.factor


class TimeLimit:
    """Stop at the first step after `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = NOT_NEGATIVE.read("seconds", seconds)

    def start(self, run: Run) -> None:
        self._deadline = time.monotonic() + self.seconds

    def __call__(self, run: Run) -> bool:
        return time.monotonic() >= self._deadline


class ProgressBar:
    """What `progress=True` shows."""

    def start(self, run: Run) -> None:
        self._bar = tqdm(initial=run.step, total=run.total, unit="step")

    def __call__(self, run: Run) -> None:
        if self._bar.update(run.step - self._bar.n) or not self._bar.postfix:
            self._describe(run)

    def _describe(self, run: Run) -> None:
        stats = run.optimizer.stats
        shown = {"loss": run.loss, "lr": stats.get("tuned_lr", stats.get("lr"))}
        self._bar.set_postfix({k: v for k, v in shown.items() if v is not None})

    def finish(self, run: Run) -> None:
        self._describe(run)
        self._bar.close()
