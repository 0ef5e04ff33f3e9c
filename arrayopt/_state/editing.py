"""The changes that a user may make to a state between steps."""

from collections.abc import Callable, Mapping

from .._arrays import leaves as _leaves
from .._arrays.dtypes import state_dtype
from .._arrays.libraries import NUMPY, library_of
from .._arrays.types import Array
from .._backends.backend import Leaf
from .._policy.math import Extent
from .records import Count, Record
from .scalars import COHORT_KEY
from .state import State


def set_count(state: State, t: int) -> None:
    """Counts that have missed no step follow `t`. The others, and those at 0, stay."""

    def moved(count: Count) -> Count:
        steps = count.at(state.t)
        shift = t - state.t if steps == state.t > 0 else 0
        return count._replace(
            steps=steps + shift,
            since=None if count.since is None else t,
            unaveraged=None if count.unaveraged is None else count.unaveraged + shift,
        )

    scalars = state.scalars.copy()
    for key, values in state.scalars.items():
        if not key.startswith(COHORT_KEY) and values[-1] == state.t > 0:
            scalars[key] = type(values)([*values[:-1], t])
    state.counts, state.scalars, state.t = tuple(map(moved, state.counts)), scalars, t


def forget(state: State, path: str) -> None:
    _record(state, path)
    _replace(state, path, Record(), {})


def map_arrays(
    state: State, path: str, function: Callable[[Array], Array], extents: Mapping[str, Extent]
) -> None:
    record, shape = _record(state, path), None
    arrays = state.array_finder()(path).copy()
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
    _replace(state, path, record._replace(shape=shape), arrays)


def _record(state: State, path: str) -> Record:
    if path not in state.records:
        raise ValueError(f"there is no state for {path!r}; the paths are {list(state.records)}")
    return state.records[path]


def _replace(state: State, path: str, record: Record, arrays: dict[str, Array]) -> None:
    state.records, state.loose = state.records | {path: record}, state.loose | {path: arrays}
    state.plan = None
