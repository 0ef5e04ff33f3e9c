"""The `Checkpoint` callback, and writing its files while a run goes on."""

import os
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

from .._checkpoint import archive, save
from .._checkpoint.values import Encoder, without_classes
from .._policy.fields import same_value
from .._policy.ranges import NOT_NEGATIVE, Choice, Integers
from .._step.team import Team
from .audience import name_of
from .extras import Extras
from .history import VAST
from .loop import Loop, Outcome
from .points import is_finite
from .policy_edits import edits_to
from .resuming import complete_progress

KEY = "checkpoint"
"""The entry of `optimizer.extra` that only a file has."""


class Checkpoint:
    """Save the run `every` so many steps or `seconds`, at its end, and on SIGTERM or an error.

    With `resume`, the same script goes on from the file if there is one. `extra` is a dict of your
    arrays and NumPy generators, which are saved and put back in place. A run that has blown up
    keeps its last good file.
    """

    def __init__(
        self,
        file: Any,
        every: int | None = 1000,
        seconds: float | None = None,
        resume: bool = True,
        extra: dict[str, Any] | None = None,
    ) -> None:
        if extra is not None and not isinstance(extra, dict):
            raise TypeError(f"extra must be a dict of arrays and generators, not {extra!r:.60}")
        self.file, self.extra = file, extra
        self.every = None if every is None else Integers(1).read("every", every)
        self.seconds = None if seconds is None else NOT_NEGATIVE.read("seconds", seconds)
        self.resume = Choice((False, True)).read("resume", resume)


class Target:
    """One checkpoint's file on this rank, and when it was last written."""

    def __init__(self, checkpoint: Checkpoint, team: Team) -> None:
        self.checkpoint, self.team, self.path = checkpoint, team, None
        self.step, self.time, self.marker = 0, time.monotonic(), object()
        if isinstance(checkpoint.file, str | os.PathLike):
            path = archive.replaceable(checkpoint.file)
            if path in team.gather(path)[: team.rank]:
                path = path.with_stem(f"{path.stem}.rank{team.rank}")
            try:
                tempfile.TemporaryFile(dir=path.parent).close()
            except OSError as error:
                message = f"Checkpoint cannot write {str(path)!r}: {error.strerror}"
                raise type(error)(message) from None
            self.path = path
            if checkpoint.resume:
                archive.adopt_pending(path)
        elif not hasattr(checkpoint.file, "write"):
            raise TypeError(f"the file of a Checkpoint must be a path, not {checkpoint.file!r:.60}")

    @property
    def next_path(self) -> Path | None:
        """Ranks write here first, so that a kill cannot leave them without a common step."""
        if self.path and self.team.is_parallel:
            return self.path.with_name(f".{self.path.name}.next")
        return None

    def is_due(self, step: int, first_step: int) -> bool:
        every, seconds = self.checkpoint.every, self.checkpoint.seconds
        if every and (step - first_step) // every > (self.step - first_step) // every:
            return True
        is_late = (
            seconds is not None and step > self.step and time.monotonic() - self.time >= seconds
        )
        return self.team.any(is_late) if self.team.is_parallel else is_late

    def write(self, loop: Loop) -> None:
        """A full disk or a reader must not end the run, as its result would then be lost too."""
        failure = None
        try:
            save(self.next_path or self.path or self.checkpoint.file, loop.optimizer, loop.point.x)
        except OSError as error:
            failure = str(error)
        if not (failure := self.team.first(failure)) and self.next_path and self.path:
            try:
                archive.put_in_place(self.next_path, self.path)
            except OSError as error:
                failure = str(error)
        if failure:
            message = f"Checkpoint could not save step {loop.run.step}: {failure}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class FileKeeper:
    """A file holds the run as it was before the coming batch was read.

    So a restart repeats the last evaluation, with the same random numbers. What the callbacks did
    after it is not repeated, and so their changes to the extras are kept apart.
    """

    def __init__(
        self, loop: Loop, targets: list[Target], extras: Extras, record: dict[str, Any],
        up_to_date: Target | None = None,
    ) -> None:  # fmt: skip
        self._loop, self._targets, self._extras, self._record = loop, targets, extras, record
        self.has_withheld = False
        self._changes_to_repeat = record.get("changed")
        self._watches_callbacks = extras and (loop.audience.callbacks or self._changes_to_repeat)
        if loop.point.batch:  # the coming batch was evaluated already, to identify the function
            record["evaluations"] = loop.objective.count - 1
        else:
            self.before_batch()
        Encoder().encode(self._record["extra"], "extra")  # to refuse now what a file cannot hold
        Encoder().encode(without_classes(loop.point.x), "x0")
        self._first_marker, self._position = self._marker(), loop.progress.position
        for target in targets:
            target.step = loop.run.step
        if up_to_date:
            up_to_date.marker = self._first_marker

    def _marker(self) -> object:
        """It differs whenever the file would."""
        progress, audience = self._loop.progress, self._loop.audience
        unsettled = len(audience.unheard) + len(audience.stopping)
        return self._loop.run.step, progress.position, progress.is_announced, unsettled

    def before_batch(self) -> None:
        record, self._position = self._record, self._loop.progress.position
        repeated = bool(self._loop.point.batch)  # a search has evaluated the point that it reached
        record["evaluations"], record["changed"] = self._loop.objective.count - repeated, {}
        record["extra"] = self._extras.snapshot() if self._extras else {}

    def before_callbacks(self) -> None:
        if self._watches_callbacks:
            self._evaluated = self._extras.snapshot()
            self._extras.restore(self._changes_to_repeat or {})
            self._changes_to_repeat = None

    def after_callbacks(self) -> None:
        if self._watches_callbacks:
            now, before = self._extras.snapshot(), self._evaluated
            self._record["changed"] = {
                k: now[k] for k in now if not same_value(now[k], before.get(k))
            }

    def between_steps(self) -> None:
        step, first_step = self._loop.run.step, self._loop.progress.first_step
        if due := [target for target in self._targets if target.is_due(step, first_step)]:
            self._write(due)

    def at_end(self, outcome: Outcome) -> None:
        if self._loop.progress.position != self._position:  # an exception came right after a step
            self.before_batch()
        marker, team = self._marker(), self._loop.team
        if team.any(outcome != "error" or marker != self._first_marker):
            behind = [target for target in self._targets if team.any(target.marker != marker)]
            self._write(behind, is_sound=outcome == "success")

    def _write(self, targets: list[Target], is_sound: bool = False) -> None:
        loop = self._loop
        if not targets:
            return
        has_blown_up = not is_sound and bool(loop.blow_up(VAST))
        self.has_withheld = loop.team.any(has_blown_up or not is_finite(loop.point.x))
        if self.has_withheld:
            return
        complete_progress(loop)
        loop.optimizer.extra[KEY] = self._record | {
            "history": loop.history.arrays(),
            "stopping": list(map(name_of, loop.audience.stopping)),
            "edits": edits_to(loop.optimizer.policy, self._record["policy"]),
        }
        try:
            for target in targets:
                target.write(loop)
                target.step, target.time = loop.run.step, time.monotonic()
                target.marker = self._marker()
        finally:
            del loop.optimizer.extra[KEY]
            loop.progress.check = None  # it would not hold after the next step
