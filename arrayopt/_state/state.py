"""The state of a run."""

import numbers
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import optree

from .._arrays.dtypes import state_dtype
from .._arrays.errors import leaf_name
from .._arrays.leaves import Leaf, Model, projected_leaf
from .._arrays.libraries import library_of, to_numpy
from .._arrays.trees import flatten, paths_of
from .._arrays.types import Array, Tree
from .._backends.store import Store
from .._leaf_states import LeafStates
from .._policy.policy import Policy
from .._policy.settings import Numbers, Settings, settings_of
from .accumulation import NOTHING, Held
from .cohorts import Cohort, Key, Values, plain, share_of_latest
from .migration import RUN_KEY, migrated

type Report = tuple[Settings, list[Numbers], float | None]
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
        self.held = NOTHING
        self.lr_factor, self.lr_floor = 1.0, 0.0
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
        self.loaded_decays: dict[str, float | str | None] = {}
        self.was_projected = False
        """Both are of the leaves' averages, until a step's report tells them again."""
        self.extra: dict[str, Any] = {}
        self.solver: Any = None
        """The state of L-BFGS or FISTA, which spans the model. It is plain data once loaded."""
        self.bridge: Any = None
        """What shows the last step's arrays to the kernels, if they are not plain ones."""
        self.originals: tuple[list[str], list[Array]] | None = None
        """While it does so, the paths and the parameters as they were given."""
        self.plan: object = None
        """What the last step has worked out, for the next one to use again."""
        self.spare_plans: list[Any] = []
        """Those of earlier steps, if they suit the same stores."""

    def copy(self) -> State:
        new = State.__new__(State)
        new.__dict__ = vars(self).copy()
        return new

    def successor(self) -> State:
        """A copy that a step can change while this state stays as it is."""
        new = self.copy()
        new.stores = [store.successor() for store in self.stores]
        return new

    def __getitem__(self, path: str) -> Any:
        return LeafStates(self.records, self.shown_arrays)[path]

    def shown_arrays(self, path: str) -> dict[str, Array]:
        """In the library of the parameters, even if the steps ran on views of them."""
        arrays, views = self.arrays(path), self.bridge and self.bridge.views
        if not views or path in self.pending:
            return arrays
        return dict(zip(arrays, views.wrapped(list(arrays.values())), strict=True))

    def arrays(self, path: str) -> dict[str, Array]:
        """The live ones."""
        if path in self.pending:
            return self.pending[path]
        record = self.records[path]
        return self.stores[record.store].arrays(record.slot)

    def _array(self, path: str, name: str) -> Array:
        """One field alone, as reading a narrow one copies it."""
        if path in self.pending:
            return self.pending[path][name]
        record = self.records[path]
        return self.stores[record.store].read(name, record.slot)

    def cohort(self, path: str) -> Cohort:
        """With the leaf's present counts."""
        position = self.records.get(path, Record()).position
        if position is None:
            return Cohort()
        return self.cohorts[self.cohort_of[position]].after(self.t - self.since)

    def without_settings(self, params: Tree) -> Tree:
        """With None for each Python number that has had no gradient, as it may be a setting."""
        leaves, structure = flatten(params)
        if not any(isinstance(x, numbers.Number) for x in leaves):
            return params
        cohorts = map(self.cohort, paths_of(structure))
        return structure.unflatten(
            None if isinstance(x, numbers.Number) and not (own.steps or own.moves) else x
            for x, own in zip(leaves, cohorts, strict=True)
        )

    def resting(self) -> set[int]:
        """The positions of the leaves that do not move."""
        idle = [not cohort.moves for cohort in self.cohorts]
        return (
            {i for i, number in enumerate(self.cohort_of) if idle[number]} if any(idle) else set()
        )

    @property
    def stats(self) -> dict[str, float]:
        """The last step's `lr`, its `grad_norm` if computed, and what a self-tuning rule chose."""
        if not isinstance(report := self.report, tuple):
            return report.copy()
        settings, numbers, norm = report
        stats = {"lr": numbers[0][0]} if norm is None else {"lr": numbers[0][0], "grad_norm": norm}
        for tuner, prefix, names, pick in settings.tuners:
            if values := self.values.get(tuner):
                own = pick(dict(zip(names, values)))  # noqa: B905  # a keyword doubles its time
                stats |= _prefixed(prefix, own) if prefix else own
        return stats

    def averaged(self, params: Tree, policy: Policy | None = None) -> Tree:
        """New arrays like `params`, with the averaged iterates. A leaf with none is copied.

        They are projected as the last step was, or as `policy` would.
        """
        model, settings = Model(params), self._settings(policy)
        self.check_fits(model.leaves)
        results, library = [], model.library
        groups = settings.assign(model.paths, model.given) if settings else []
        for i, (leaf, x) in enumerate(zip(model.leaves, model.arrays, strict=True)):
            _, averaged, rested, *_ = self.cohort(leaf.path)
            if averaged:
                average = library.adopt(self._array(leaf.path, "average"), leaf.device)
                if rested and (decay := self._decay(leaf.path)):
                    with library.on(leaf.device):
                        lead = library.astype(x, state_dtype(leaf.dtype)) - average
                        average = average + share_of_latest(rested, averaged + rested, decay) * lead
                x = library.adopt(average, leaf.device)
            x = library.astype(x, leaf.dtype, copy=True)
            if averaged and settings and (project := settings.groups[groups[i]].project):
                with library.on(leaf.device):
                    x = library.astype(projected_leaf(library, project, x), leaf.dtype, copy=True)
            results.append(x)
        return model.like(results)

    def _settings(self, policy: Policy | None) -> Settings | None:
        if policy is not None:
            return settings_of(policy)
        if isinstance(self.report, tuple):
            return self.report[0]
        if self.was_projected:
            raise ValueError("a loaded state does not hold project; call averaged(params, policy)")
        return None

    def _projects(self) -> bool:
        if isinstance(self.report, dict):
            return self.was_projected
        return any(group.project and group.averages for group in self.report[0].groups)

    def _decay(self, path: str) -> float | str | None:
        """That of a leaf's average, at the last step."""
        if isinstance(self.report, dict):
            return self.loaded_decays.get(path)
        return self.report[0].decay_of(path, self.cohort(path).group, self.report[1])

    def check_fits(self, leaves: Sequence[Leaf]) -> None:
        """Refuse parameters other than those that this state was made for."""
        known, advice = self.records.copy(), "; see reset and map_state, or start a new optimizer"
        added = tuple(f"{path}/" for path, record in known.items() if not record.dtype)
        for leaf in leaves if known else ():
            name = leaf_name(leaf.path)
            if not (
                before := known.pop(leaf.path, Record() if leaf.path.startswith(added) else None)
            ):
                raise ValueError(
                    f"{name} was not there at earlier steps; announce it with "
                    f"opt.add({leaf.path!r}), or start a new optimizer"
                )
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
            steps, averaged, rested, key, moves, _ = self.cohort(path)
            leaves[path] = {"shape": shape, "dtype": dtype, "rule": rule, "steps": steps}
            leaves[path] |= {
                "since": self.t if moves else None,
                "unaveraged": None if averaged is None else steps - averaged,
                "rested": rested,
                "decay": None if averaged is None else self._decay(path),
                "scalars": _key_as_text(key),
                "fields": sorted(arrays[path]),
            }
        run = {"t": self.t, "skipped": self.skipped, "held": list(self.held), "stats": self.stats}
        values = {_key_as_text(key): plain(each) for key, each in self.values.items()}
        run |= {"may_overflow": self.may_overflow, "extra": _copied(self.extra, copy)}
        run |= {"lr_factor": self.lr_factor, "lr_floor": self.lr_floor}
        run |= {"projected": self._projects(), "solver": _copied(plain(self.solver), copy)}
        return arrays | {RUN_KEY: run | {"leaves": leaves, "scalars": values}}

    def __setstate__(
        self, saved: Mapping[str, Any], copy: bool = True, accumulate: int = 1
    ) -> None:
        State.__init__(self)
        run = migrated(saved, accumulate)[RUN_KEY]
        self.t = self.since = run["t"]
        self.skipped, self.held = run["skipped"], Held(*run["held"])
        self.may_overflow, self.report = bool(run["may_overflow"]), dict(run["stats"])
        self.lr_factor, self.lr_floor = run["lr_factor"], run["lr_floor"]
        self.extra, self.was_projected = dict(_copied(run["extra"], copy)), bool(run["projected"])
        self.solver = _copied(run["solver"], copy)
        self.values = {_key_from_text(key): plain(each) for key, each in run["scalars"].items()}
        for path, entry in run["leaves"].items():
            moves = entry["since"] is not None
            steps = entry["steps"] + (self.t - entry["since"] if moves else 0)
            averaged = None if entry["unaveraged"] is None else steps - entry["unaveraged"]
            shape = None if entry["shape"] is None else tuple(entry["shape"])
            self.records[path] = Record(shape, entry["dtype"], entry["rule"], len(self.cohorts))
            key, self.loaded_decays[path] = _key_from_text(entry["scalars"]), entry["decay"]
            self.cohorts.append(Cohort(steps, averaged, entry["rested"], key, moves))
            self.pending[path] = {
                name: _on_host(saved[path][name], copy) for name in entry["fields"]
            }
        self.cohort_of = list(range(len(self.cohorts)))


def _prefixed(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {prefix + name: value for name, value in values.items()}


def _key_as_text(key: Key) -> str:
    return key if isinstance(key, str) else f"leaf {key}"


def _key_from_text(text: str) -> Key:
    return int(found[1]) if (found := re.fullmatch(r"leaf (\d+)", text)) else text


def _on_host(array: Array, copy: bool) -> Array:
    return np.array(to_numpy(array), copy=copy or None)


def _copied(extra: Tree, copy: bool) -> Any:
    def copied(leaf: object) -> object:
        return _on_host(leaf, True) if library_of(leaf) else deepcopy(leaf)

    return optree.tree_map(copied, extra) if copy else extra
