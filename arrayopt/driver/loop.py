"""minimize."""

import itertools
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np

from .._arrays.errors import NonFiniteError
from .._arrays.types import Tree
from .._optimizer import Optimizer
from .._policy.policy import Policy
from .._policy.ranges import NOT_NEGATIVE, Integers
from .._policy.settings import settings_of
from .._step.checks import STEP, UPDATE
from .._step.stationarity import Stationarity
from ..rules import Adam
from .batches import Minibatches
from .callbacks import ProgressBar
from .interrupts import Interrupts
from .objective import Evaluate, copy_of, is_finite, is_writable, objective, starting_point
from .result import Result, Run, Status

DEFAULT_MAXITER = 10_000
SNAPSHOT_STEPS = 100
"""How often a finite copy of the parameters is kept, in case a step makes them overflow."""
ADVICE = "Try a lower lr or clip_norm, and test the gradient with check_gradient."

Callback = Callable[[Run], Any]


def minimize(
    fun: Callable[..., Any] | None,
    x0: Tree,
    policy: Policy | None = None,
    *,
    jac: Callable[..., Tree] | bool | None = None,
    args: Any = (),
    batches: Iterable[Any] | None = None,
    maxiter: int | None = None,
    gtol: float | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    progress: bool = False,
    optimizer: Optimizer | None = None,
) -> Result:
    """Step a copy of `x0` with `policy`, or Adam, until the batches or `maxiter` steps are spent.

    `jac` is a function for the gradient, or True if `fun` returns `(loss, grads)`. Both are called
    as `fun(x, *batch, *args)`. `gtol` stops the run once no entry of the projected gradient is
    larger. To resume, pass `result.x` and `optimizer=result.optimizer`.

    >>> result = ao.minimize(lambda x: (x @ x, 2 * x), [3, 4], ao.YellowFin(), jac=True, gtol=1e-8)
    >>> result.success, result.fun < 1e-15
    (True, True)
    """
    if optimizer is None:
        optimizer = Optimizer(Adam() if policy is None else policy)
    elif not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer= resumes an Optimizer; pass {optimizer!r} as the policy")
    elif policy is not None and policy != optimizer.policy:
        raise ValueError("the optimizer has a policy of its own; pass only one of the two")
    if optimizer._parallel:
        raise ValueError("minimize cannot drive a parallel optimizer, as one rank may stop alone")
    if maxiter is not None:
        maxiter = Integers(0 if batches is None else 1).read("maxiter", maxiter)
    elif batches is None:
        maxiter = DEFAULT_MAXITER
    chosen = [callbacks] if callable(callbacks) else list(callbacks)
    for callback in chosen:
        if not callable(callback) or isinstance(callback, type):
            raise TypeError(f"{callback!r} is not a callback, such as EarlyStopping()")

    run = Run(starting_point(x0), optimizer, _gradients_taken(optimizer))
    if not is_finite(run.x):
        raise ValueError("x0 is not finite")
    loop = _Loop(run, objective(fun, jac, args), [ProgressBar()] * bool(progress) + chosen)
    if gtol is not None:
        loop.stationarity = Stationarity(NOT_NEGATIVE.read("gtol", gtol), optimizer._backend)
    loop.may_take_no_step = batches is None
    return loop.result_of(_remaining(batches, maxiter, run))


def _gradients_taken(optimizer: Optimizer) -> int:
    state = optimizer._state
    return state.t * settings_of(optimizer.policy).accumulate + state.held + state.skipped


def _remaining(batches: Iterable[Any] | None, maxiter: int | None, run: Run) -> Iterator[Any]:
    """The batches of this call. An optimizer goes on where it left the same `minibatches`."""
    state = run.optimizer._state
    left = len(batches) if isinstance(batches, Sized) else None
    if isinstance(batches, Minibatches):
        signature, began = state.batches or (None, 0)
        if signature != batches.signature or not 0 <= run.step - began < len(batches):
            began = run.step
        state.batches = [batches.signature, began]
        run.first_step, run.per_epoch = began, batches.per_epoch
        left, batches = len(batches) - (run.step - began), batches.starting_at(run.step - began)
    limits = [limit for limit in (left, maxiter) if limit is not None]
    run.total = run.step + min(limits) if limits else None
    return itertools.islice(itertools.repeat(()) if batches is None else batches, maxiter)


class _Stop(Exception):
    """Its arguments are a status and a message."""


class _Loop:
    def __init__(self, run: Run, evaluate: Evaluate, callbacks: list[Any]) -> None:
        self.run, self.evaluate, self.callbacks = run, evaluate, callbacks
        self.stationarity: Stationarity | None = None
        self.may_take_no_step = False
        self.norms, self.rates = array("d"), array("d")
        self.tuned: dict[str, array[float]] = {}
        self.batch: tuple[Any, ...] | None = None
        self.nfev, self.evaluated_at = 0, -1
        self.snapshot = run.step, copy_of(run.x)
        self.skips = settings_of(run.optimizer.policy).nonfinite == "skip"

    def result_of(self, batches: Iterator[Any]) -> Result:
        run = self.run
        self._tell("start")
        with Interrupts() as interrupts:
            try:
                self._iterate(batches, interrupts)
            except _Stop as stop:
                run.status, run.message = stop.args
            except KeyboardInterrupt:
                run.status, run.message = _interruption().args
        stopped_at, is_current = run.x, self.evaluated_at == run.step
        if not is_finite(run.x):
            step, run.x = self.snapshot
            run.status = Status.DIVERGED
            run.message = f"Diverged: the parameters overflowed, so x is from step {step}. {ADVICE}"
        self._tell("finish")
        if run.x is not stopped_at or not is_current:
            run.loss, run.grad = math.nan, None
            # After a second Ctrl-C the user does not want to wait for the loss.
            if self.batch is not None and (is_current or not interrupts.requested):
                self._evaluate(self.batch)

        columns = {"loss": run.losses, "grad_norm": self.norms, "lr": self.rates, **self.tuned}
        status = Status(run.status or Status.DONE)
        return Result(
            x=run.x,
            fun=run.loss,
            jac=run.grad,
            nit=len(run.losses),
            nfev=self.nfev,
            success=status is Status.DONE or (status is Status.STOPPED and not self.stationarity),
            status=status,
            message=run.message,
            history={name: np.array(values) for name, values in columns.items()},
            optimizer=run.optimizer,
        )

    def _tell(self, event: str) -> None:
        for callback in self.callbacks:
            if hasattr(callback, event):
                getattr(callback, event)(self.run)

    def _evaluate(self, batch: tuple[Any, ...]) -> None:
        run, self.batch = self.run, batch
        self.nfev += 1
        run.grad = None  # so that its memory can serve the next one
        run.loss, run.grad = self.evaluate(run.x, batch)
        self.evaluated_at = run.step

    def _iterate(self, batches: Iterator[Any], interrupts: Interrupts) -> None:
        """Always ends by raising."""
        run, opt = self.run, self.run.optimizer
        mode = STEP if is_writable(run.x) else UPDATE
        is_tuned = any(group.tuner for group in settings_of(opt.policy).groups)
        for batch in batches:
            self._look(tuple(batch) if isinstance(batch, tuple | list) else (batch,))
            interrupts.shielded = True
            try:
                run.x = opt._advance(run.x, run.grad, mode, None)
            except NonFiniteError as error:
                cause = str(error).replace(" Nothing was changed.", "")
                raise _Stop(
                    Status.DIVERGED, f"Diverged at step {run.step}: {cause} {ADVICE}"
                ) from None
            run.step += 1
            self._record(is_tuned)
            interrupts.shielded = False
            if interrupts.requested:
                break
            if not run.step % SNAPSHOT_STEPS and is_finite(run.x):
                self.snapshot = run.step, copy_of(run.x)

        if self.batch is None and not self.may_take_no_step:
            raise ValueError("batches is empty; has an iterator been used up?")
        self.skips = False  # a run must not end well on a loss that is not finite
        self._look(self.batch or ())
        if interrupts.requested:
            raise _interruption()
        if self.stationarity:
            raise _Stop(Status.NOT_CONVERGED, f"Took {len(run.losses)} steps without meeting gtol.")
        raise _Stop(Status.DONE, f"Took {len(run.losses)} steps.")

    def _look(self, batch: tuple[Any, ...]) -> None:
        """Evaluate, and end the run if the loss, the gradient or a callback says so."""
        self._evaluate(batch)
        run = self.run
        if run.loss is not None and not math.isfinite(run.loss) and not self.skips:
            raise _Stop(
                Status.DIVERGED, f"Diverged at step {run.step}: the loss is {run.loss}. {ADVICE}"
            )
        if self.callbacks and run.losses:
            for callback in [each for each in self.callbacks if _asks_to_stop(each, run)]:
                name = getattr(callback, "__name__", type(callback).__name__)
                raise _Stop(Status.STOPPED, f"Stopped by {name} at step {run.step}.")
        opt = run.optimizer
        if self.stationarity and self.stationarity.holds(opt.policy, opt.t, run.x, run.grad):
            raise _Stop(Status.DONE, "Converged: the projected gradient is within gtol.")

    def _record(self, is_tuned: bool) -> None:
        run, state = self.run, self.run.optimizer._state
        lr, norm = state.rate_and_norm()
        if is_tuned:
            for name, value in state.tuned().items():
                if name not in self.tuned:
                    self.tuned[name] = array("d", [math.nan] * len(run.losses))
                self.tuned[name].append(value)
        run.losses.append(math.nan if run.loss is None else run.loss)
        self.norms.append(math.nan if norm is None else norm)
        self.rates.append(lr)


def _interruption() -> _Stop:
    return _Stop(Status.INTERRUPTED, "Interrupted. Pass result.x and result.optimizer to resume.")


def _asks_to_stop(callback: Callback, run: Run) -> bool:
    try:
        answer = callback(run)
    except StopIteration:
        return True
    return answer is True or answer is np.True_
