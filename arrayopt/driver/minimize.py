"""minimize."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from .._arrays.errors import leaf_name
from .._arrays.leaves import Model
from .._arrays.types import Tree
from .._ending import Status
from .._optimizer import Optimizer
from .._policy.policy import Policy
from .._policy.ranges import NOT_NEGATIVE, Integers
from .._step.team import Team
from ..rules import Adam
from ..solvers._lbfgs import LBFGS
from .audience import Audience, Callback
from .callbacks import Monitor, ProgressBar
from .checkpoint import KEY, Checkpoint
from .feeds import feed_of
from .objective import Objective, UserFunction
from .points import is_finite, starting_point
from .restart import Restart
from .result import Result
from .resuming import kept_on_error, resumed_loop
from .searching import solver_for
from .signals import Signals
from .verdict import result_of

DEFAULT_MAXITER = 10_000


def minimize(
    fun: Callable[..., Any] | None,
    x0: Tree,
    policy: Policy | None = None,
    *,
    jac: Callable[..., Tree] | bool | None = None,
    args: Any = (),
    batches: Iterable[Any] | None = None,
    maxiter: int | None = None,
    maxfev: int | None = None,
    gtol: float | None = None,
    callbacks: Callback | Checkpoint | Iterable[Callback | Checkpoint] = (),
    progress: bool = False,
    optimizer: Optimizer | None = None,
) -> Result:
    """Step a copy of `x0` with `policy` until it converges or the batches end.

    The default policy is `LBFGS()`, or `Adam()` if there are batches or there is no loss.
    `jac` is a function for the gradient, or True if `fun` returns `(loss, grads)`. Both are called
    as `fun(x, *batch, *args)`. `maxiter` is a number of steps to take, and `maxfev` the most
    evaluations. `gtol` stops the run once no entry of the projected gradient is larger. To resume,
    pass `result.x` and `optimizer=result.optimizer`.

    >>> result = ao.minimize(lambda x: (x @ x, 2 * x), [3, 4], jac=True)
    >>> result.success, result.fun < 1e-15
    (True, True)
    """
    optimizer = _optimizer(policy, optimizer, fun is not None, batches is not None)
    team = Team(optimizer.comm, optimizer.parallel)
    with team.failing_together():
        steps = _count("maxiter", maxiter, 0 if batches is None else 1)
        evaluations = _count("maxfev", maxfev, 1)
        if batches is None and maxiter is None and maxfev is None:
            steps = DEFAULT_MAXITER
        gtol = None if gtol is None else NOT_NEGATIVE.read("gtol", gtol)
        chosen, checkpoints = _sorted(callbacks)
        if not is_finite(x := starting_point(x0)):
            model = Model(x)
            path = next(
                p for p, each in zip(model.paths, model.arrays, strict=True) if not is_finite(each)
            )
            raise ValueError(f"{leaf_name(path, 'x0')} is not finite")
        objective = Objective(UserFunction(fun, jac, args, x).loss_and_grads, team, evaluations)
        _refuse_disagreement(team, (maxiter, maxfev, gtol, batches is None), chosen, checkpoints)

        solver, feed = solver_for(optimizer, objective, gtol), feed_of(batches, team)
        audience = Audience([ProgressBar()] * bool(progress) + chosen)
        with Signals(takes_sigterm=bool(checkpoints)) as signals, kept_on_error(optimizer):
            restart = Restart(checkpoints, solver, feed, x) if checkpoints else None
            loop = restart.loop(audience) if restart else resumed_loop(solver, feed, audience, x)
            optimizer.extra.pop(KEY, None)
            loop.last_step = loop.history.origin + steps
            is_open_ended = batches is None and maxiter is None and not optimizer.policy.searches
            loop.stops_when_converged = gtol is not None or is_open_ended
            ending = loop.until_the_end(signals)
            if restart and ending.status not in (Status.INTERRUPTED, Status.DIVERGED):
                restart.refuse_a_finished_run_from_another_x0(loop)
            return result_of(loop, ending, signals)


def _optimizer(
    policy: Policy | None, optimizer: Optimizer | None, has_loss: bool, has_batches: bool
) -> Optimizer:
    if optimizer is None:
        default = LBFGS if has_loss and not has_batches else Adam
        optimizer, policy = Optimizer(default() if policy is None else policy), None
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer= resumes an Optimizer; pass {optimizer!r} as the policy")
    if policy is not None and policy != optimizer.policy:
        raise ValueError("the optimizer has a policy of its own; pass only one of the two")
    if optimizer.policy.searches and (has_batches or not has_loss):
        lack = "cannot take batches" if has_batches else "needs the loss, so fun cannot be None"
        raise ValueError(f"{type(optimizer.policy).__name__} {lack}; use a rule such as YellowFin")
    return optimizer


def _count(name: str, value: int | None, least: int) -> float:
    return math.inf if value is None else Integers(least).read(name, value)


def _sorted(callbacks: Any) -> tuple[list[Callback], list[Checkpoint]]:
    is_one = callable(callbacks) or isinstance(callbacks, Checkpoint)
    given = [callbacks] if is_one else list(callbacks)
    others = [each for each in given if not isinstance(each, Checkpoint)]
    for callback in others:
        if not callable(callback) or isinstance(callback, type):
            raise TypeError(f"{callback!r} is not a callback, such as EarlyStopping()")
    return others, [each for each in given if isinstance(each, Checkpoint)]


def _refuse_disagreement(
    team: Team, limits: object, callbacks: list[Callback], checkpoints: list[Checkpoint]
) -> None:
    """Ranks may differ only in their own callbacks, a `TimeLimit` and the progress bar."""
    if not team.is_parallel:
        return
    monitors = [
        (type(each).__name__, not each.validation, each.every, each.patience, each.tol)
        for each in callbacks
        if isinstance(each, Monitor)
    ]
    shared = limits, monitors, [(each.every, each.resume) for each in checkpoints]
    if any(each != shared for each in team.gather(shared)):
        raise ValueError(
            "every rank must pass the same maxiter, maxfev and gtol, and the same EarlyStopping, "
            "ReduceOnPlateau and Checkpoint callbacks"
        )
