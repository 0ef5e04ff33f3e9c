"""The state of a run."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ._engine.backend import Backend, Leaf, Store
from ._engine.select import backend_for
from ._errors import leaf_name
from ._libraries import NUMPY, to_numpy
from ._typing import Array


class State:
    """What a run carries from step to step. `state[path]` gives one leaf's arrays.

    `t` counts the steps taken, and `skipped` those dropped under `nonfinite="skip"`.
    """

    __slots__ = ("lags", "plan", "report", "rule", "shared", "skipped", "stores", "t")

    def __init__(self) -> None:
        self.t = 0
        self.skipped = 0
        self.rule: Any = None
        """The class of the policy that has used this state."""
        self.stores: list[Store] = []
        self.lags: dict[str, int] = {}
        """How many steps a leaf has missed, if any. Replaced, never changed in place."""
        self.shared: tuple[Any, ...] = ()
        """The rule's whole-model values."""
        self.report: tuple[float, float | None] | None = None
        """The last step's rate and gradient norm."""
        self.plan: Any = None

    def successor(self) -> "State":
        """A state that shares these arrays until a step replaces them."""
        new = State.__new__(State)
        new.t, new.skipped, new.rule, new.lags = self.t, self.skipped, self.rule, self.lags
        new.shared, new.report, new.plan = self.shared, self.report, self.plan
        new.stores = [store.successor() for store in self.stores]
        return new

    def __getstate__(self) -> dict[str, Any]:
        """Plain values and NumPy arrays; addresses and compiled code stay behind."""
        leaves = [
            (
                leaf._replace(device="cpu"),
                {name: to_numpy(array) for name, array in store.arrays(slot).items()},
            )
            for store in self.stores
            for slot, leaf in enumerate(store.leaves)
        ]
        return {name: getattr(self, name) for name in self.__slots__} | {
            "plan": None,
            "stores": leaves,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        for name, value in saved.items():
            setattr(self, name, value)
        self.stores = [_loose_store(leaf, arrays) for leaf, arrays in saved["stores"]]

    def __getitem__(self, path: str) -> Any:
        return LeafStates(self)[path]

    def set_count(self, t: int) -> None:
        """A leaf that has missed steps keeps its own count; the others follow `t`."""
        self.lags = {path: lag + t - self.t for path, lag in self.lags.items()}
        self.t, self.plan = t, None if self.lags else self.plan

    def places(self) -> dict[str, tuple[Store, int]]:
        return {
            leaf.path: (store, i) for store in self.stores for i, leaf in enumerate(store.leaves)
        }

    def check_fits(self, leaves: Sequence[Leaf]) -> None:
        """Refuse parameters other than those that this state was made for."""
        known = {leaf.path: leaf for store in self.stores for leaf in store.leaves}
        advice = "; a different model needs a new optimizer or state"
        for leaf in leaves if known else ():
            name, before = leaf_name(leaf.path), known.pop(leaf.path, None)
            if before is None:
                raise ValueError(f"{name} was not there at earlier steps{advice}")
            if leaf.shape != before.shape:
                raise ValueError(f"{name} has shape {leaf.shape}, but had {before.shape}{advice}")
            if leaf.dtype != before.dtype:
                raise TypeError(f"{name} has dtype {leaf.dtype}, but had {before.dtype}{advice}")
        if known:
            raise ValueError(f"{leaf_name(min(known))} is missing, but has state{advice}")

    def stores_for(self, backend: Backend, blocks: Sequence[Sequence[Leaf]]) -> list[Store]:
        """This state's arrays, laid out in these blocks. Only what must move is copied."""
        existing = {store.leaves: store for store in self.stores if store.backend is backend}
        places, stores = self.places(), []
        for block in map(tuple, blocks):
            stores.append(existing.get(block) or backend.store(block))
            for i, leaf in enumerate(block) if places and block not in existing else ():
                source, position = places[leaf.path]
                for name, array in source.arrays(position).items():
                    stores[-1].write(name, i, array)
        return stores


def _loose_store(leaf: Leaf, arrays: Mapping[str, Array]) -> Store:
    """Holds one leaf's arrays until the next step lays them out where its parameter is."""
    store = backend_for(NUMPY, "array-api").store((leaf,))
    for name, array in arrays.items():
        store.write(name, 0, array)
    return store


class LeafStates(Mapping[str, Any]):
    """Maps each leaf's path to a named tuple of its live state arrays."""

    def __init__(self, state: State) -> None:
        self._places = state.places()

    def __getitem__(self, path: str) -> Any:
        store, position = self._places[path]
        return _leaf_state(store.arrays(position))

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return repr(dict(self))


def _leaf_state(arrays: dict[str, Array]) -> Any:
    return _leaf_state_type(tuple(arrays))(**arrays)


@functools.cache
def _leaf_state_type(fields: tuple[str, ...]) -> Any:
    methods = {"__slots__": (), "__reduce__": lambda self: (_leaf_state, (self._asdict(),))}
    return type("LeafState", (collections.namedtuple("LeafState", fields),), methods)
