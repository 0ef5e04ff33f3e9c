"""The changes that a user may make to a state between steps."""

import operator
from collections.abc import Callable, Mapping

from .._arrays.fields import ELEMENTWISE, Extent, StateField
from .._arrays.leaves import Leaf, adopt, check_like
from .._arrays.libraries import NUMPY, library_of
from .._arrays.types import Array
from .commit import commit
from .state import Record, State


def set_count(state: State, t: int) -> None:
    """Counts that have missed no step follow `t`. The others, and those at 0, stay."""
    cohorts = [each.after(state.t - state.since) for each in state.cohorts]
    cohorts = [each._replace(steps=t) if each.steps == state.t > 0 else each for each in cohorts]
    values = state.values.copy()
    for key, own in state.values.items():
        if isinstance(key, str) and own[-1] == state.t > 0:
            values[key] = type(own)([*own[:-1], t])
    vars(state).update(t=t, since=t, cohorts=cohorts, values=values)


def forget(state: State, path: str) -> None:
    _record(state, path)
    _replace(state, path, Record(), {})


def admit(state: State, path: str) -> None:
    if not isinstance(path, str):
        raise TypeError(f"add takes a path, such as 'layers/2', and not {type(path).__name__}")
    if state.records.get(path, Record()).dtype:
        raise ValueError(f"{path!r} is there already; use reset to give it fresh state")
    if state.records:  # the first step takes any model
        _replace(state, path, Record(), {})


def map_arrays(
    state: State, path: str, function: Callable[[Array], Array], fields: Mapping[str, StateField]
) -> None:
    record, shape = _record(state, path), None
    arrays = state.shown_arrays(path).copy()
    for name, old in arrays.items():
        if (field := fields.get(name, ELEMENTWISE)).extent is Extent.ANY:
            raise ValueError(f"the state's {name!r} is not kept for each element; use reset")
        if field.extent is Extent.ONE:
            continue
        library, label = library_of(old) or NUMPY, f"the new {name}"
        leaf = Leaf(path, (), field.dtype(str(record.dtype)), "C", library.device(old))
        given = function(library.astype(old, leaf.dtype, copy=True))
        new = adopt(library, leaf, label, given)
        shape = tuple(new.shape) if shape is None else shape
        check_like(leaf._replace(shape=shape), label, given, new)
        arrays[name] = library.astype(new, leaf.dtype, copy=True)
    _replace(state, path, record._replace(shape=shape), arrays)


def _record(state: State, path: str) -> Record:
    if path not in state.records:
        raise ValueError(f"there is no state for {path!r}; the paths are {list(state.records)}")
    return state.records[path]


def _replace(state: State, path: str, record: Record, arrays: dict[str, Array]) -> None:
    """In place, since only an optimizer's state is edited, and that shares nothing."""
    put = operator.setitem
    commit([(put, state.records, path, record), (put, state.pending, path, arrays)])
