"""Judging a run that has ended, and making its `Result`."""

import math

from .._arrays.types import Tree
from .._ending import Ending, Status, converged
from .._policy.policy import unwrapped
from . import endings
from .audience import name_of
from .feeds import NO_BATCH
from .loop import Loop
from .objective import Point
from .result import Result
from .resuming import leave
from .signals import Signals


def result_of(loop: Loop, ending: Ending, signals: Signals) -> Result:
    optimizer, run, team = loop.optimizer, loop.run, loop.team
    point, success = Point(loop.answer()), False
    try:
        with team.failing_together():
            # After a second Ctrl-C the user does not want to wait for the loss.
            if not team.any(signals.insists):
                point = _evaluated(loop, point.x)
            if ending.status in (Status.DONE, Status.NOT_CONVERGED, Status.STOPPED):
                ending, success = _judged(loop, ending, point)
    except KeyboardInterrupt:
        ending = endings.interrupted(run.step, "Ctrl-C")
    if team.is_parallel and team.all(bool(point.batch)):
        point.grads = optimizer.mean_gradient(point.x, point.grads, weight=point.own_weight)
    if success and loop.keeper and loop.keeper.has_withheld:
        loop.keeper.at_end("success")
    leave(loop, ending, point.x)

    run.status, run.message = ending.status, ending.message + _remarks(loop)
    loop.audience.tell("finish", run, point)
    team.gather(None)  # the exchange that a rank which has just failed would join
    return Result(
        x=point.x,
        fun=point.loss if point.batch else math.nan,
        jac=point.grads,
        nit=len(loop.history.losses),
        nfev=loop.objective.count,
        success=success,
        status=ending.status,
        message=run.message,
        history=loop.history.arrays(),
        optimizer=optimizer,
        last=loop.point.x,
    )


def _remarks(loop: Loop) -> str:
    skipped, has_withheld = loop.optimizer.skipped, loop.keeper and loop.keeper.has_withheld
    remarks = f" It skipped {skipped} gradients." if skipped else ""
    remarks += " x is the best check of EarlyStopping." * (loop.audience.best() is not None)
    return remarks + (" It has not been saved since its loss soared." if has_withheld else "")


def _evaluated(loop: Loop, x: Tree) -> Point:
    """On the coming batch if the loop has looked at it, but never on one that would be skipped."""
    point, objective = loop.point, loop.objective
    point.detach()
    batch = point.batch
    if batch and loop.skips and loop.stepper.accepted and not _is_finite(loop, point):
        batch = None
    if batch and x is point.x:
        return point
    batch = batch or loop.stepper.accepted if loop.feed.has_batches else NO_BATCH
    if not batch:
        return Point(x)
    (new := objective.at(x, batch)).detach()
    return new


def _is_finite(loop: Loop, point: Point) -> bool:
    return math.isfinite(point.loss or 0) and loop.objective.has_finite_gradient(point)


def _judged(loop: Loop, ending: Ending, point: Point) -> tuple[Ending, bool]:
    if failure := _failure(loop, ending, point):
        return failure, False
    if ending.has_converged:
        return ending, True
    has_gtol = loop.solver.gtol is not None
    if (has_gtol or not loop.feed.has_batches) and (how := _convergence(loop, point)):
        if ending.status is Status.STOPPED:
            return ending._replace(advice=f"It has converged: {how}."), True
        return converged(how), True
    if how := loop.blow_up():
        return endings.diverged(loop.run.step, how), False
    if has_gtol or not loop.feed.has_batches:
        return _unconverged(loop, ending), False
    if ending.status is Status.NOT_CONVERGED:
        event = f"{ending.event}, before the batches ended"
        return ending._replace(event=event, advice=f"{ending.advice}, or resume."), False
    return ending, ending.status is Status.DONE or ending.is_plateau


def _unconverged(loop: Loop, ending: Ending) -> Ending:
    has_gtol, policy = loop.solver.gtol is not None, unwrapped(loop.optimizer.policy)[0]
    unmet = "has not met gtol" if has_gtol else "has not converged"
    if ending.status is Status.STOPPED:
        advice = f"Try more patience{' or another lr' * (not policy.searches)}."
        advice = advice if ending.is_plateau else ending.advice
        return ending._replace(advice=f"It {unmet}. {advice or 'Resume it to go on.'}")
    if policy.searches:
        advice = f"{ending.advice}, or give x_scale if the parameters differ in size."
        return Ending(Status.NOT_CONVERGED, f"{ending.event}, and {unmet}", advice)
    advice = f"{ending.advice or 'Give it more batches'}, or try another lr or policy."
    if policy.decoupled_weight_decay and policy.weight_decay:
        advice += " Decoupled weight decay may be holding x away from the minimum."
    elif not has_gtol:
        advice += " The test needs a gradient that falls to zero, with no noise or kink."
    return Ending(Status.NOT_CONVERGED, f"{ending.event}, and {unmet}", advice)


def _failure(loop: Loop, ending: Ending, point: Point) -> Ending | None:
    """What is no success, however the run ended."""
    progress, step = loop.progress, loop.run.step
    if progress.position and progress.accepted < 0:
        cause = f"Took no step, as all {progress.skips} gradients were not finite"
        return Ending(Status.DIVERGED, cause, "Check the data, and the function at x0.")
    if point.batch and not _is_finite(loop, point):
        return endings.diverged(step, "the loss or the gradient at x is not finite")
    for monitor in loop.audience.monitors:
        if monitor.has_seen_only_nan:
            what = "validation" if monitor.validation else "loss"
            cause = f"The {what} of {name_of(monitor)} was NaN or infinite at every check"
            return Ending(Status.DIVERGED, cause, "Check that function and its data.")
    if not (progress.has_had_gradient or not point.batch or loop.objective.has_gradient(point)):
        advice = "Return an array for each leaf that should move."
        return Ending(Status.NOT_CONVERGED, "Every gradient was None, so nothing moved", advice)
    if loop.feed.has_batches and not step:
        event = f"{ending.event}, so it has not begun"
        return Ending(Status.NOT_CONVERGED, event, "Allow it more.")
    return None


def _convergence(loop: Loop, point: Point) -> str | None:
    """At the answer or, if that is an earlier check, where the run ended."""
    how = loop.solver.judge(point) if point.batch else None
    if how or loop.audience.best() is None:
        return how
    latest = _evaluated(loop, loop.solver.answer())
    return loop.solver.judge(latest) if latest.batch else None
