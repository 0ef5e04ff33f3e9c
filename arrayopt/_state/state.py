"""The state of a run."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._arrays import leaves as _leaves
from .._arrays.errors import leaf_name
from .._arrays.libraries import to_numpy
from .._arrays.types import Array, Tree
from .._backends.backend import Leaf, Store
from .._leaf_states import LeafStates
from .records import Count, Record
from .scalars import plain

RUN_KEY = "__run__"


class State:
    """What a run carries from step to step. `state[path]` gives one leaf's arrays.

    `t` counts the steps taken, and `skipped` the gradients dropped under `nonfinite="skip"`.
    """

    # The dicts are replaced and never changed, so that a successor can share them.
    __slots__ = (
        "batches",
        "counts",
        "held",
        "loose",
        "plan",
        "ranks",
        "records",
        "report",
        "scalars",
        "skipped",
        "stores",
        "t",
    )

    def __init__(self) -> None:
        self.t = self.skipped = 0
        self.held = 0
        """The gradients accumulated towards the next step."""
        self.records: dict[str, Record] = {}
        self.counts: tuple[Count, ...] = ()
        self.stores: list[Store] = []
        self.loose: dict[str, dict[str, Array]] = {}
        """Arrays that were loaded or edited. They take the place of a store's at the next step."""
        self.scalars: dict[str, Any] = {}
        """The Python values of rules' states: each entry a tuple, or a plain list once loaded."""
        self.report: Any = {}
        """The last step's statistics, or what `stats` needs to make them."""
        self.batches: Any = None
        """Which `minibatches` a run of `minimize` was in, and at which step it began them."""
        self.plan: Any = None
        self.ranks: Any = None
        """The other processes of a parallel run."""

    def successor(self) -> "State":
        """A state that shares these arrays until a step replaces them."""
        new = State.__new__(State)
        new.t, new.skipped, new.held, new.plan = self.t, self.skipped, self.held, self.plan
        new.records, new.loose, new.scalars = self.records, self.loose, self.scalars
        new.counts, new.batches, new.ranks = self.counts, self.batches, None
        new.report, new.stores = self.report, [store.successor() for store in self.stores]
        return new

    def __getitem__(self, path: str) -> Any:
        return LeafStates(self.records, self.array_finder())[path]

    @property
    def stats(self) -> dict[str, float]:
        """The last step's `lr`, its `grad_norm` if computed, and what a self-tuning rule chose."""
        if isinstance(self.report, dict):
            return self.report.copy()
        lr, norm = self.rate_and_norm()
        return {"lr": lr} | ({} if norm is None else {"grad_norm": norm}) | self.tuned()

    def rate_and_norm(self) -> tuple[float, float | None]:
        if type(self.report) is dict:
            return self.report.get("lr", math.nan), self.report.get("grad_norm")
        return self.report[1][0][0], self.report[2]

    def tuned(self) -> dict[str, float]:
        if type(self.report) is dict:
            return {k: v for k, v in self.report.items() if k not in ("lr", "grad_norm")}
        found: dict[str, float] = {}
        for group in self.report[0].groups:
            values = self.report[3].get(group.tuner)
            if group.rule.spans_model and values:
                own = group.form.policy_type.tuned(dict(zip(group.rule.scalar_defaults, values)))  # noqa: B905
                is_outer = group.tuner == group.rule.name
                found |= own if is_outer else {f"{group.pattern}:{k}": v for k, v in own.items()}
        return found

    def averaged(self, params: Tree) -> Tree:
        """New arrays like `params`, with the averaged iterates. A leaf with none is copied."""
        model, find = _leaves.Model(params), self.array_finder()
        self.check_fits(model.leaves)
        results, library = [], model.library
        for leaf, x, given in zip(model.leaves, model.arrays, model.given, strict=True):
            count = self.count_of(self.records.get(leaf.path, Record()))
            if count.unaveraged is not None and count.at(self.t) > count.unaveraged:
                x = library.adopt(find(leaf.path)["average"], leaf.device)
            results.append(_leaves.like_parameter(given, library.astype(x, leaf.dtype, copy=True)))
        return model.structure.unflatten(results)

    def count_of(self, record: Record) -> Count:
        return Count() if record.cohort is None else self.counts[record.cohort]

    def array_finder(self) -> Callable[[str], dict[str, Array]]:
        """A function that gives a path's live arrays."""
        loose = self.loose
        places = {
            leaf.path: (store, i) for store in self.stores for i, leaf in enumerate(store.leaves)
        }
        return lambda path: loose[path] if path in loose else Store.arrays(*places[path])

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
        find = self.array_finder()
        arrays = {
            path: {name: _on_host(array, copy) for name, array in find(path).items()}
            for path in self.records
        }
        run = {
            "t": self.t,
            "skipped": self.skipped,
            "held": self.held,
            "stats": self.stats,
            "batches": plain(self.batches),
            "leaves": {
                path: record._asdict()
                | self.count_of(record)._asdict()
                | {"fields": sorted(arrays[path])}
                for path, record in self.records.items()
            },
            "scalars": plain(self.scalars),
        }
        return arrays | {RUN_KEY: run}

    def __setstate__(self, saved: Mapping[str, Any], copy: bool = True) -> None:
        State.__init__(self)
        run = saved[RUN_KEY]
        self.t, self.skipped, self.held = run["t"], run["skipped"], run["held"]
        self.report, self.scalars = dict(run["stats"]), plain(run["scalars"])
        self.batches = plain(run["batches"])
        cohorts: dict[tuple[Any, ...], int] = {}
        for path, entry in run["leaves"].items():
            count = Count(*(entry[name] for name in Count._fields))
            cohort = cohorts.setdefault((entry.get("cohort"), entry["rule"], count), len(cohorts))
            shape = None if entry["shape"] is None else tuple(entry["shape"])
            self.records[path] = Record(shape, entry["dtype"], entry["rule"], cohort)
            self.loose[path] = {name: _on_host(saved[path][name], copy) for name in entry["fields"]}
        self.counts = tuple(count for _, _, count in cohorts)


def _on_host(array: Array, copy: bool) -> Array:
    return np.array(to_numpy(array), copy=copy or None)
