"""The state of a run."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._arrays.errors import leaf_name
from .._arrays.leaves import Leaf, Model, like_parameter
from .._arrays.libraries import to_numpy
from .._arrays.types import Array, Tree
from .._backends.store import Store
from .._leaf_states import LeafStates
from .._policy.settings import Numbers, Settings
from .cohorts import Cohort, Key, Values, plain

RUN_KEY = "__run__"

Report: TypeAlias = tuple[Settings, list[Numbers], float | None]
"""What `stats` needs of the last step: its settings, their numbers, and the gradient's norm."""


class Record(NamedTuple):
    """What a run knows of one leaf. One that was reset has the defaults, and accepts any array."""

    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    rule: str = ""
    position: int | None = None
    """In `State.cohort_of`."""
    store: int = 0
    slot: int = 0

    def check_rule(self, path: str, rule: str, steps: int) -> None:
        if self.rule != rule and steps:
            raise ValueError(
                f"the state of {leaf_name(path)} belongs to the rule {self.rule}, not {rule}"
            )


class State:
    """What a run carries from step to step. `state[path]` gives one leaf's arrays.

    `t` counts the steps taken, and `skipped` the gradients dropped under `nonfinite="skip"`.
    """

    __module__ = "arrayopt"

    def __init__(self) -> None:
        # A step replaces these and never changes them, so that a copy can share them.
        self.t = self.skipped = 0
        self.held = 0
        """The gradients accumulated towards the next step."""
        self.may_overflow = False
        """Set once a step has been so large that it, or its momentum later, might overflow."""
        self.records: dict[str, Record] = {}
        self.stores: list[Store] = []
        self.pending: dict[str, dict[str, Array]] = {}
        """Arrays that were loaded or edited. They take the place of a store's at the next step."""
        self.cohorts: list[Cohort] = []
        self.cohort_of: list[int] = []
        self.since = 0
        """What `t` was when the cohorts were formed."""
        self.values: dict[Key, Values] = {}
        self.report: Report | dict[str, float] = {}
        self.batches: list[Any] | None = None
        """Which `minibatches` a run of `minimize` was in, and at which step it began them."""
        self.plan: object = None
        """What the last step has worked out, for the next one to use again."""

    def copy(self) -> "State":
        new = State.__new__(State)
        new.__dict__ = vars(self).copy()
        return new

    def successor(self) -> "State":
        """A copy that a step can change while this state stays as it is."""
        new = self.copy()
        new.stores = [store.successor() for store in self.stores]
        return new

    def __getitem__(self, path: str) -> Any:
        return LeafStates(self.records, self.arrays)[path]

    def arrays(self, path: str) -> dict[str, Array]:
        """The live ones."""
        if path in self.pending:
            return self.pending[path]
        record = self.records[path]
        return self.stores[record.store].arrays(record.slot)

    def cohort(self, path: str) -> Cohort:
        """With the leaf's present counts."""
        position = self.records.get(path, Record()).position
        if position is None:
            return Cohort()
        return self.cohorts[self.cohort_of[position]].after(self.t - self.since)

    def resting(self) -> set[int]:
        """The positions of the leaves that do not move."""
        idle = [not cohort.moves for cohort in self.cohorts]
        return (
            {i for i, number in enumerate(self.cohort_of) if idle[number]} if any(idle) else set()
        )

    @property
    def stats(self) -> dict[str, float]:
        """The last step's `lr`, its `grad_norm` if computed, and what a self-tuning rule chose."""
        if isinstance(self.report, dict):
            return self.report.copy()
        lr, norm = self.rate_and_norm()
        return {"lr": lr} | ({} if norm is None else {"grad_norm": norm}) | self.tuned()

    def rate_and_norm(self) -> tuple[float, float | None]:
        if isinstance(self.report, dict):
            return self.report.get("lr", math.nan), self.report.get("grad_norm")
        return self.report[1][0][0], self.report[2]

    def tuned(self) -> dict[str, float]:
        if isinstance(self.report, dict):
            return {k: v for k, v in self.report.items() if k not in ("lr", "grad_norm")}
        found: dict[str, float] = {}
        for group in self.report[0].groups:
            if (tuner := group.tuner) and (values := self.values.get(tuner)):
                by_name = dict(zip(group.rule.scalar_defaults, values, strict=False))
                own = group.static.policy_type.tuned(by_name)
                is_outer = tuner == group.rule.name
                found |= own if is_outer else {f"{group.pattern}:{k}": v for k, v in own.items()}
        return found

    def averaged(self, params: Tree) -> Tree:
        """New arrays like `params`, with the averaged iterates. A leaf with none is copied."""
        model = Model(params)
        self.check_fits(model.leaves)
        results, library = [], model.library
        for leaf, x, given in zip(model.leaves, model.arrays, model.given, strict=True):
            if self.cohort(leaf.path).averaged:
                x = library.adopt(self.arrays(leaf.path)["average"], leaf.device)
            results.append(like_parameter(given, library.astype(x, leaf.dtype, copy=True)))
        return model.structure.unflatten(results)

    def check_fits(self, leaves: Sequence[Leaf]) -> None:
        """Refuse parameters other than those that this state was made for."""
        known, advice = self.records.copy(), "; see reset and map_state, or start a new optimizer"
        for leaf in leaves if known else ():
            name, before = leaf_name(leaf.path), known.pop(leaf.path, None)
            if before is None:
                raise ValueError(f"{name} was not there at earlier steps{advice}")
            if before.shape not in (None, leaf.shape):
                raise ValueError(f"{name} has shape {leaf.shape}, but had {before.shape}{advice}")
            if before.dtype not in (None, leaf.dtype):
                raise TypeError(f"{name} has dtype {leaf.dtype}, but had {before.dtype}{advice}")
        for path in (path for path, record in known.items() if record.dtype):
            raise ValueError(f"{leaf_name(path)} is missing, but has state{advice}")

    # As plain data, which is the form that `state_dict`, pickles and checkpoints share.

    def __getstate__(self, copy: bool = True) -> dict[str, Any]:
        if RUN_KEY in self.records:
            raise ValueError(f"the path {RUN_KEY!r} is reserved; rename that leaf")
        arrays, leaves = {}, dict[str, dict[str, object]]()
        for path, (shape, dtype, rule, *_) in self.records.items():
            arrays[path] = {
                name: _on_host(array, copy) for name, array in self.arrays(path).items()
            }
            steps, averaged, key, moves, _ = self.cohort(path)
            leaves[path] = {"shape": shape, "dtype": dtype, "rule": rule, "steps": steps}
            leaves[path] |= {
                "since": self.t if moves else None,
                "unaveraged": None if averaged is None else steps - averaged,
                "scalars": _key_as_text(key),
                "fields": sorted(arrays[path]),
            }
        run = {"t": self.t, "skipped": self.skipped, "held": self.held, "stats": self.stats}
        values = {_key_as_text(key): plain(each) for key, each in self.values.items()}
        run |= {"may_overflow": self.may_overflow, "batches": plain(self.batches)}
        return arrays | {RUN_KEY: run | {"leaves": leaves, "scalars": values}}

    def __setstate__(self, saved: Mapping[str, Any], copy: bool = True) -> None:
        State.__init__(self)
        run = saved[RUN_KEY]
        self.t = self.since = run["t"]
        self.skipped, self.held = run["skipped"], run["held"]
        self.may_overflow = bool(run.get("may_overflow"))
        self.report, self.batches = dict(run["stats"]), plain(run["batches"])
        self.values = {_key_from_text(key): plain(each) for key, each in run["scalars"].items()}
        for path, entry in run["leaves"].items():
            moves = entry["since"] is not None
            steps = entry["steps"] + (self.t - entry["since"] if moves else 0)
            averaged = None if entry["unaveraged"] is None else steps - entry["unaveraged"]
            shape = None if entry["shape"] is None else tuple(entry["shape"])
            self.records[path] = Record(shape, entry["dtype"], entry["rule"], len(self.cohorts))
            self.cohorts.append(Cohort(steps, averaged, _key_from_text(entry["scalars"]), moves))
            self.pending[path] = {
                name: _on_host(saved[path][name], copy) for name in entry["fields"]
            }
        self.cohort_of = list(range(len(self.cohorts)))


def _key_as_text(key: Key) -> str:
    return key if isinstance(key, str) else f"leaf {key}"


def _key_from_text(text: str) -> Key:
    return int(found[1]) if (found := re.fullmatch(r"leaf (\d+)", text)) else text


def _on_host(array: Array, copy: bool) -> Array:
    return np.array(to_numpy(array), copy=copy or None)
