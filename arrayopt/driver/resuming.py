"""Picking a run up where an earlier call left it, and leaving it for the next."""

import contextlib
import math
from collections.abc import Iterator

from .._arrays.types import Tree
from .._ending import Ending, Status
from .._optimizer import Optimizer
from .._policy.settings import settings_of
from .audience import Audience, name_of
from .feeds import Feed, Signature
from .history import History, Trend
from .loop import Loop
from .objective import Point
from .points import checksum, copy_of, dense_gradients, largest_entry, restored, shapes_of
from .progress import Progress
from .solver import Solver


def resumed_loop(solver: Solver, feed: Feed, audience: Audience, x: Tree) -> Loop:
    """A loop from `x`, which goes on with whatever of its optimizer's run is still the same."""
    optimizer, team = solver.optimizer, solver.objective.team
    progress, signature = Progress.of(optimizer), feed.signature()
    is_moved = team.any(_is_moved(x, progress))
    if progress.last is not None and not is_moved:
        x = restored(progress.last, x)
    is_new_x = is_moved or not (optimizer.t or progress.position)
    progress.checksums, progress.last = [], None

    is_same_data = not team.any(progress.is_over or bool(differences(progress.batches, signature)))
    if is_moved or not is_same_data:
        progress.forget_the_problem()
    if not (is_same_data and feed.has_batches and feed.is_repeatable):
        progress.begin_batches(optimizer.t if feed.per_epoch else 0)
    elif is_moved and feed.has_ended(progress.position):
        progress.begin_batches(optimizer.t)
    progress.batches, progress.is_over = signature, False
    if not feed.is_repeatable:
        progress.check = None
        feed.take_up(optimizer)

    history = History(optimizer.t)
    solver.init(x, is_new_x, progress, history)
    is_finished = feed.has_ended(progress.position)
    if has_another_function(solver, feed, progress, is_finished or bool(progress.memories)):
        progress.forget_the_problem()
        if is_finished:
            progress.begin_batches(optimizer.t)
            solver.point.batch = None
    return Loop(solver, feed, audience, progress, history)


def _is_moved(x: Tree, progress: Progress) -> bool:
    """Without checksums, a change of values shows only later, as another loss."""
    if progress.checksums:
        return checksum(x) not in progress.checksums
    return progress.start is not None and shapes_of(progress.start) != shapes_of(x)


@contextlib.contextmanager
def kept_on_error(optimizer: Optimizer) -> Iterator[None]:
    """A call that fails before it takes a batch leaves the run to be resumed as it was."""
    counts, extra = (optimizer.t, optimizer.held, optimizer.skipped), optimizer.extra.copy()
    try:
        yield
    except BaseException:
        if (optimizer.t, optimizer.held, optimizer.skipped) == counts:
            optimizer.extra.clear()
            optimizer.extra.update(extra)
        raise


def differences(saved: Signature | None, given: Signature | None) -> list[str]:
    """The entries in which two feeds differ."""
    if saved is None or given is None or bool(saved) != bool(given):
        return [] if saved == given else ["kind"]
    return [name for name in saved if saved[name] != given[name]]


def has_another_function(
    solver: Solver, feed: Feed, progress: Progress, allows_noise: bool
) -> bool:
    """Repeat the last call's last evaluation, which the loop would begin with in any case.

    With `allows_noise`, a loss that differs is asked for again, to see if it is merely noisy.
    """
    point, objective, team = solver.point, solver.objective, solver.objective.team
    if not (team.all(progress.check is not None) and progress.check):
        return False
    (position, expected), progress.check = progress.check, None
    objective.evaluate(point, batch := feed.at(position))
    found, first = _fingerprint(point), Trend(progress.trend).first_loss
    # Another machine rounds otherwise, which near a loss of 0 is not relative to the loss.
    slack = 1e-9 * abs(first - expected) if math.isfinite(first) else 0.0
    is_other = not team.all(math.isclose(found, expected, rel_tol=1e-5, abs_tol=slack))
    if is_other and allows_noise and objective.count < objective.maxfev:
        objective.evaluate(point, batch)
        is_other, point.batch = team.all(_fingerprint(point) == found), None
    coming = progress.accepted if feed.has_ended(progress.position) else progress.position
    if feed.has_batches and position != coming:
        point.batch = None
    return is_other


def _fingerprint(point: Point) -> float:
    """This rank's loss or, if it has none, the size of its gradient."""
    if point.own_loss is not None:
        return float(point.own_loss)
    return largest_entry(dense_gradients(point.x, point.grads))


def complete_progress(loop: Loop) -> None:
    """Fill in what is not worth keeping up to date at every step."""
    point, loop.progress.check = loop.point, None
    loop.progress.unheard = list(map(name_of, loop.audience.unheard))
    loop.progress.attach(loop.optimizer)  # a callback may have reset it
    if point.batch and loop.feed.has_random_access and math.isfinite(found := _fingerprint(point)):
        loop.progress.check = point.batch.position, found
    loop.history.trend(loop.progress.trend)


def leave(loop: Loop, ending: Ending, answer: Tree) -> None:
    """Note what lets a call from `answer`, or from the last iterate, go on with this run."""
    progress, last = loop.progress, loop.point.x
    complete_progress(loop)
    if (batch := loop.point.batch) and batch.position == progress.position:
        loop.feed.put_back(batch, loop.optimizer)
    is_used_up = ending.status is Status.DONE or ending.is_plateau
    progress.is_over = is_used_up and not loop.feed.is_repeatable
    if answer is not last:
        progress.last, progress.checksums = copy_of(last), [checksum(answer), checksum(last)]
    elif progress.memories or settings_of(loop.optimizer.policy).is_constrained:
        progress.checksums = [checksum(last)]
