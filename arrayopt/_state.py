"""The state of a run."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import _leaves
from ._dtypes import state_dtype
from ._engine.backend import Backend, Leaf, Store
from ._errors import leaf_name
from ._libraries import NUMPY, library_of, to_numpy
from ._math import Extent
from ._policy import RuleSignature
from ._typing import Array, Tree

RUN_KEY = "__run__"
LEAF_KEY = "leaf "
"""Begins a key of scalars that belong to some leaves, and not to a tuner."""


class Record(NamedTuple):
    """What is known of one leaf, beside its arrays."""

    shape: tuple[int, ...] | None = None
    """None accepts any shape, and so does `dtype`."""
    dtype: str | None = None
    rule: str = ""
    steps: int = 0
    """Its own count when the run's was `since`."""
    since: int | None = None
    """None while the leaf rests. Otherwise its count rises with the run's."""
    unaveraged: int | None = None
    """Its own count when averaging began."""
    scalars: str = ""
    """The key of its rule's scalars in `State.scalars`."""

    def count_at(self, t: int) -> int:
        return self.steps if self.since is None else self.steps + t - self.since

    def check_rule(self, path: str, rule: str, t: int) -> None:
        if self.rule != rule and self.count_at(t):
            raise ValueError(
                f"the state of {leaf_name(path)} belongs to the rule {self.rule}, not {rule}"
            )


class State:
    """What a run carries from step to step. `state[path]` gives one leaf's arrays.

    `t` counts the steps taken, and `skipped` the gradients dropped under `nonfinite="skip"`.
    """

    # The dicts are replaced and never changed, so that a successor can share them.
    __slots__ = (
        "batches",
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
        new.batches, new.ranks = self.batches, None
        new.report, new.stores = self.report, [store.successor() for store in self.stores]
        return new

    def __getitem__(self, path: str) -> Any:
        return LeafStates(self)[path]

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
            record = self.records.get(leaf.path, Record())
            if record.unaveraged is not None and record.count_at(self.t) > record.unaveraged:
                x = library.adopt(find(leaf.path)["average"], leaf.device)
            results.append(_leaves.like_parameter(given, library.astype(x, leaf.dtype, copy=True)))
        return model.structure.unflatten(results)

    # Editing.

    def set_count(self, t: int) -> None:
        """Counts that have missed no step follow `t`. The others, and those at 0, stay."""
        records, scalars = {}, self.scalars.copy()
        for key, values in self.scalars.items():
            if not key.startswith(LEAF_KEY) and values[-1] == self.t > 0:
                scalars[key] = type(values)([*values[:-1], t])
        for path, record in self.records.items():
            steps = record.count_at(self.t)
            shift = t - self.t if steps == self.t > 0 else 0
            records[path] = record._replace(
                steps=steps + shift,
                since=None if record.since is None else t,
                unaveraged=None if record.unaveraged is None else record.unaveraged + shift,
            )
        self.t, self.records, self.scalars, self.plan = t, records, scalars, None

    def forget(self, path: str) -> None:
        self._record(path)
        self._replace(path, Record(), {})

    def map_arrays(
        self, path: str, function: Callable[[Array], Array], extents: Mapping[str, Extent]
    ) -> None:
        record, shape = self._record(path), None
        arrays = self.array_finder()(path).copy()
        for name, old in arrays.items():
            if extents.get(name) is Extent.ANY:
                raise ValueError(f"the state's {name!r} is not kept for each element; use reset")
            if name in extents:
                continue
            library, label = library_of(old) or NUMPY, f"the new {name}"
            dtype = state_dtype(str(record.dtype))
            leaf = Leaf(path, (), dtype, "C", library.device(old))
            given = function(library.astype(old, dtype, copy=True))
            new = _leaves.adopt(library, leaf, label, given)
            shape = tuple(new.shape) if shape is None else shape
            _leaves.check_like(leaf._replace(shape=shape), label, given, new)
            arrays[name] = library.astype(new, dtype, copy=True)
        self._replace(path, record._replace(shape=shape), arrays)

    def _record(self, path: str) -> Record:
        if path not in self.records:
            raise ValueError(f"there is no state for {path!r}; the paths are {list(self.records)}")
        return self.records[path]

    def _replace(self, path: str, record: Record, arrays: dict[str, Array]) -> None:
        self.records, self.loose = self.records | {path: record}, self.loose | {path: arrays}
        self.plan = None

    # Laying it out for a model.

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

    def stores_for(
        self, backend: Backend, blocks: Mapping[tuple[Leaf, ...], Mapping[str, Extent]]
    ) -> list[Store]:
        """This state's arrays, laid out in these blocks. Only blocks that differ are copied."""
        reusable = {
            store.leaves: store
            for store in self.stores
            if store.backend is backend
            and not any(leaf.path in self.loose for leaf in store.leaves)
        }
        find, stores = self.array_finder(), []
        for block, extents in blocks.items():
            if block in reusable and reusable[block].extents == extents:
                stores.append(reusable[block])
                continue
            stores.append(backend.store(block, extents))
            for i, leaf in enumerate(block) if self.records else ():
                stores[-1].take(i, find(leaf.path))
        return stores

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
            "batches": _plain(self.batches),
            "leaves": {
                path: record._asdict() | {"fields": sorted(arrays[path])}
                for path, record in self.records.items()
            },
            "scalars": _plain(self.scalars),
        }
        return arrays | {RUN_KEY: run}

    def __setstate__(self, saved: Mapping[str, Any], copy: bool = True) -> None:
        State.__init__(self)
        run = saved[RUN_KEY]
        self.t, self.skipped, self.held = run["t"], run["skipped"], run["held"]
        self.report, self.scalars = dict(run["stats"]), _plain(run["scalars"])
        self.batches = _plain(run["batches"])
        for path, entry in run["leaves"].items():
            shape = None if entry["shape"] is None else tuple(entry["shape"])
            self.records[path] = Record(shape, *(entry[name] for name in Record._fields[1:]))
            self.loose[path] = {name: _on_host(saved[path][name], copy) for name in entry["fields"]}


def _on_host(array: Array, copy: bool) -> Array:
    return np.array(to_numpy(array), copy=copy or None)


def _plain(value: Any) -> Any:
    """Named tuples as dicts and tuples as lists, all copied."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value


def revived(value: Any, like: Any) -> Any:
    """Undo `_plain`, taking types from a rule's default values and never from the data."""
    if hasattr(like, "_fields"):
        return type(like)(
            **{name: revived(value[name], getattr(like, name)) for name in like._fields}
        )
    if isinstance(like, tuple):
        return tuple(map(float, value))
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r} is not a number")
    return value


def scalars_of(state: State, key: str, rule: RuleSignature) -> tuple[Any, ...]:
    """The values under `key` as the rule's own types, or those that it starts with."""
    defaults = (*rule.scalar_defaults.values(), *[0] * rule.spans_model)
    values = state.scalars.get(key, defaults)
    if isinstance(values, tuple):
        return values
    return tuple(revived(*each) for each in zip(values, defaults, strict=True))


class LeafStates(Mapping[str, Any]):
    """Maps each leaf's path to a named tuple of its live state arrays."""

    def __init__(self, state: State) -> None:
        self._paths, self._find = state.records.keys(), state.array_finder()

    def __getitem__(self, path: str) -> Any:
        return _leaf_state(dict(sorted(self._find(path).items())))

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def __len__(self) -> int:
        return len(self._paths)

    def __repr__(self) -> str:
        return repr(dict(self))


def _leaf_state(arrays: dict[str, Array]) -> Any:
    return _leaf_state_type(tuple(arrays))(**arrays)


@functools.cache
def _leaf_state_type(fields: tuple[str, ...]) -> Any:
    methods = {"__slots__": (), "__reduce__": lambda self: (_leaf_state, (self._asdict(),))}
    return type("LeafState", (collections.namedtuple("LeafState", fields),), methods)
