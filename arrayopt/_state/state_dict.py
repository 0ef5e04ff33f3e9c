"""Checks a state that comes from outside, before an optimizer takes it."""

from collections.abc import Mapping
from typing import Any

from .._arrays.dtypes import PARAMETER_DTYPES, dtype_name
from .._arrays.errors import leaf_name
from .._arrays.fields import ELEMENTWISE, Extent
from .._policy.ranges import NOT_NEGATIVE, Integers
from .._policy.settings import Group, Settings
from .._policy.signature import OPTION_FIELDS
from .cohorts import typed_values
from .migration import RUN_KEY
from .state import Record, State


def checked_state(
    saved: Mapping[str, Any], settings: Settings, current: State, copy: bool = True
) -> State:
    """A new state from `saved`, if it suits the policy and any model that `current` has seen."""
    state = State()
    try:
        state.__setstate__(saved, copy, settings.accumulate)
        _check_counts(state)
        for path, record in state.records.items():
            if record.rule == (group := settings.group_of(path, record.rule)).rule_name:
                typed_values(state.values[state.cohort(path).key], group.rule)
        if extra := saved.keys() - state.records.keys() - {RUN_KEY}:
            raise ValueError(f"it has no record of {min(extra)!r}")
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"this is not a whole state_dict of arrayopt: {cause}") from None

    for path, record in state.records.items():
        group = settings.group_of(path, record.rule)
        record.check_rule(path, group.rule_name, state.cohort(path).steps)
        _check_arrays(path, record, state.pending[path], group)
    if state.records and current.records:
        _check_same_model(state.records, current.records)
    return state


def _check_counts(state: State) -> None:
    for name, count in {"t": state.t, "skipped": state.skipped, "held": state.held[0]}.items():
        Integers(0).read(name, count)
    for number in (*state.held[1:], state.lr_factor, state.lr_floor):
        NOT_NEGATIVE.read("a weight or a rate's factor", number)
    for cohort in state.cohorts:
        Integers(0).read("a leaf's count", cohort.steps)
        Integers(0).read("a leaf's count of averaged steps", cohort.averaged or 0)
        Integers(0).read("a leaf's count of steps at rest", cohort.rested)


def _check_arrays(path: str, record: Record, arrays: dict[str, Any], group: Group) -> None:
    name = leaf_name(path, "state")
    if record.dtype not in (None, *PARAMETER_DTYPES):
        raise ValueError(f"{name} is for dtype {record.dtype!r}")
    for field, array in arrays.items():
        if field not in (*group.fields, *OPTION_FIELDS):
            raise ValueError(f"{name} has a field {field!r}, which its rule does not")
        kind = group.fields.get(field, ELEMENTWISE)
        shapes = {Extent.ELEMENTS: record.shape, Extent.ONE: (), Extent.ANY: array.shape}
        expected = shapes[kind.extent], kind.dtype(str(record.dtype))
        if (array.shape, dtype_name(array)) != expected:
            raise ValueError(
                f"{name}.{field} has shape {array.shape} and dtype {array.dtype}, but must have "
                f"shape {expected[0]} and dtype {expected[1]}"
            )


def _check_same_model(saved: dict[str, Record], current: dict[str, Record]) -> None:
    for path in sorted(saved.keys() ^ current.keys()):
        where = "the saved state" if path in saved else "this optimizer"
        raise ValueError(f"only {where} has {leaf_name(path)}")
    for path, record in saved.items():
        if len({record.shape, current[path].shape} - {None}) > 1:
            raise ValueError(
                f"{leaf_name(path)} has shape {record.shape} in the saved state, but "
                f"{current[path].shape} in this optimizer"
            )
