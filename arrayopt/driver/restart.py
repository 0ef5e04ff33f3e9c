"""Starting a killed job again from its `Checkpoint`, and refusing the file of another."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._arrays.errors import leaf_name
from .._arrays.leaves import Model
from .._arrays.types import Tree
from .._checkpoint import load
from .._optimizer import Optimizer
from .audience import Audience
from .checkpoint import KEY, Checkpoint, FileKeeper, Target
from .extras import Extras
from .feeds import Feed
from .history import COLUMNS, History
from .loop import Loop
from .points import checksum, restored
from .policy_edits import described
from .progress import Progress
from .resuming import differences, has_another_function, resumed_loop
from .solver import Solver


class Saved(NamedTuple):
    path: Path
    optimizer: Optimizer
    x: Tree
    record: dict[str, Any]
    """It is empty in a file that `save` wrote, or version 0.1.0."""

    @property
    def place(self) -> tuple[int, int]:
        return _place(self.optimizer)


def _place(optimizer: Optimizer) -> tuple[int, int]:
    return optimizer.t, Progress.of(optimizer).position


class Restart:
    """Builds the loop of a run that has checkpoints."""

    def __init__(self, checkpoints: list[Checkpoint], solver: Solver, feed: Feed, x0: Tree) -> None:
        self._solver, self._feed, self._x0 = solver, feed, x0
        self._optimizer, self._team = solver.optimizer, solver.objective.team
        self._targets = [Target(checkpoint, self._team) for checkpoint in checkpoints]
        self._extras = Extras([each.extra for each in checkpoints if each.extra is not None])
        self._record: dict[str, Any] = {
            "origin": self._optimizer.t,
            "ranks": self._team.size,
            "policy": described(self._optimizer.policy),
            "x0": checksum(x0),
        }
        self._from_another_x0: tuple[Path, tuple[int, int]] | None = None

    def loop(self, audience: Audience) -> Loop:
        found = [(saved, each) for each in self._targets if (saved := self._read(each))]
        saved, target = max(found, key=lambda pair: pair[0].place, default=(None, None))
        # An optimizer that was passed in and has come as far as the file is the one to go on with.
        if not (saved and target) or 0 < self._optimizer.t >= saved.optimizer.t:
            is_level = saved and saved.place == _place(self._optimizer)
            return self._from_the_optimizer(audience, target if is_level else None)
        with _refusing(saved.path):
            self._compare(saved)
        self._team.gather(None)  # no rank changes anything unless all can
        record = self._record | self._stand_in_record(saved) | saved.record
        loop = self._from_the_file(saved, record, audience)
        loop.keeper = FileKeeper(loop, self._targets, self._extras, record, up_to_date=target)
        if self._team.any(record["x0"] != self._record["x0"]):
            self._from_another_x0 = saved.path, saved.place
        return loop

    def _from_the_optimizer(self, audience: Audience, up_to_date: Target | None) -> Loop:
        loaded = self._optimizer.extra.get(KEY, {})  # it has one if it comes from `load`
        self._extras.restore(loaded.get("extra", {}))
        record = self._record | {"extra": self._extras.snapshot(), "changed": loaded.get("changed")}
        loop = resumed_loop(self._solver, self._feed, audience, self._x0)
        if loop.point.batch is None:  # what was evaluated is not used, so it must leave no trace
            self._extras.restore(record["extra"])
        loop.keeper = FileKeeper(loop, self._targets, self._extras, record, up_to_date)
        return loop

    def _stand_in_record(self, saved: Saved) -> dict[str, Any]:
        """For a file that has none."""
        steps = 0 if saved.record else saved.optimizer.t - self._record["origin"]
        history = dict.fromkeys(COLUMNS, [math.nan] * steps)
        blank: dict[str, Any] = {
            "history": history,
            "evaluations": steps,
            "edits": {},
            "stopping": [],
        }
        return blank | {"extra": self._extras.snapshot()}

    def _from_the_file(self, saved: Saved, record: dict[str, Any], audience: Audience) -> Loop:
        optimizer, solver, feed = self._optimizer, self._solver, self._feed
        optimizer.reset()
        optimizer.load_state_dict(saved.optimizer.state_dict())
        optimizer.policy.set_params(**record["edits"])
        progress, history = Progress.of(optimizer), History(record["origin"], record["history"])
        x = restored(saved.x if progress.last is None else progress.last, self._x0)
        progress.batches, progress.checksums, progress.last = feed.signature(), [], None
        # A callback that stopped the run is asked again, as it may mean that the run is finished.
        progress.unheard += record["stopping"]
        solver.init(x, False, progress, history)
        feed.wind_on(progress.position, progress.accepted)

        def put_back() -> None:
            self._extras.restore(record["extra"])
            solver.objective.count = record["evaluations"]

        put_back()
        if has_another_function(solver, feed, progress, allows_noise=True):
            raise _refusal(
                saved.path,
                "the function gives another loss at its x. If the function changes as the run "
                "goes on, put what changes into the Checkpoint's extra",
            )
        if solver.point.batch is None:
            put_back()
        return Loop(solver, feed, audience, progress, history)

    def _read(self, target: Target) -> Saved | None:
        if not (target.path and target.checkpoint.resume):
            return None
        saved = self._load(target.path)
        places = self._team.gather(saved.place if saved else (-1, -1))
        if places[self._team.rank] < max(places) and target.next_path:
            saved = self._load(target.next_path)
            if not saved or saved.place != max(places):
                steps = [None if step < 0 else step for step, _ in places]
                raise ValueError(f"the ranks' checkpoints are from different steps, {steps}")
            saved = saved._replace(path=target.next_path.replace(target.path))
        return saved

    def _load(self, path: Path) -> Saved | None:
        if not (path.exists() and path.stat().st_size):  # `tempfile` makes empty ones
            return None
        with _refusing(path):
            optimizer, x = load(path, self._optimizer.policy)
        return Saved(path, optimizer, x, optimizer.extra.pop(KEY, {}))

    def _compare(self, saved: Saved) -> None:
        record, own = saved.record, self._record
        if record.get("origin", own["origin"]) != own["origin"]:
            raise ValueError(
                f"its run began at step {record['origin']}, and this one at {own['origin']}; give "
                "each call of minimize a file of its own"
            )
        if record.get("ranks", own["ranks"]) != own["ranks"]:
            raise ValueError(
                f"its run had {record['ranks']} ranks, and this one has {own['ranks']}"
            )
        _compare_parameters(saved.x, self._x0)
        for name, text in (record.get("policy") or _stored_policy(saved.path)).items():
            if text != (given := own["policy"].get(name)):
                raise ValueError(f"its {name} is {text:.200}, and not {given!s:.200}")
        batches = Progress.of(saved.optimizer).batches
        self._feed.adopt_seed(batches)
        if record or batches:  # more epochs only lengthen a run, as a larger maxiter does
            for name in set(differences(batches, self._feed.signature())) - {"epochs"}:
                raise ValueError(f"its batches differ from these in their {name}")
        if Progress.of(saved.optimizer).position > (self._feed.length or math.inf):
            raise ValueError("its run has taken more batches than there are here")
        if record and (keys := record["extra"].keys() ^ self._extras.snapshot().keys()):
            raise ValueError(f"its extra differs from this one in the keys {sorted(keys)}")
        self._extras.restore(record.get("extra", {}), check_only=True)

    def refuse_a_finished_run_from_another_x0(self, loop: Loop) -> None:
        """A script may draw its x0 afresh, but a search over starts must not repeat one answer."""
        if self._from_another_x0:
            path, place = self._from_another_x0
            if place == _place(loop.optimizer):
                raise _refusal(path, "it holds a finished run from another x0")


def _refusal(path: Path, cause: object) -> ValueError:
    return ValueError(
        f"Checkpoint cannot go on from {str(path)!r}: {cause}. To start afresh, choose another "
        "file, or pass resume=False to overwrite it."
    )


@contextlib.contextmanager
def _refusing(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise _refusal(path, error) from None


def _compare_parameters(saved: Tree, x0: Tree) -> None:
    if saved is None:
        raise ValueError("it holds no parameters")
    theirs, ours = ({leaf.path: leaf for leaf in Model(x).leaves} for x in (saved, x0))
    for path in sorted(theirs.keys() ^ ours.keys()):
        raise ValueError(f"only {'the file' if path in theirs else 'x0'} has {leaf_name(path)}")
    numbers = {path for path, x in zip(theirs, Model(saved).given, strict=True) if type(x) is float}
    for path, leaf in ours.items():
        dtypes = leaf.dtype, "float32" if leaf.dtype == "bfloat16" else leaf.dtype
        is_number = path in numbers  # whose dtype depends on the library beside it
        if theirs[path].shape != leaf.shape or not (is_number or theirs[path].dtype in dtypes):
            raise ValueError(
                f"its {leaf_name(path)} has shape {theirs[path].shape} and dtype "
                f"{theirs[path].dtype}, and not {leaf.shape} and {leaf.dtype}"
            )


def _stored_policy(path: Path) -> dict[str, str]:
    with contextlib.suppress(ValueError):  # it holds code, so only its rule could be compared
        return described(load(path)[0].policy)
    return {}
