"""Laying a run's state out for the leaves of a call."""

from .._arrays.dtypes import PARTS
from .._arrays.errors import leaf_name
from .._arrays.leaves import Leaf
from .._backends.backend import Backend
from .._backends.store import Store
from .._policy.settings import Group, Settings
from .._policy.signature import OPTION_FIELDS
from .._state.cohorts import Cohort, typed_values
from .._state.state import Record, State
from ..projections import is_spoilt_by
from .checks import CheckedCall


def lay_out(settings: Settings, call: CheckedCall, state: State) -> tuple[State, list[list[int]]]:
    """A copy of `state` with a store for each set of alike leaves, and the leaves of each."""
    state.check_fits(call.leaves)
    members: dict[object, list[int]] = {}
    # In the order of the paths, so that sums do not depend on how the leaves are nested.
    for i in sorted(range(len(call.paths)), key=call.paths.__getitem__):
        key = settings.first_alike[call.groups[i]], call.leaves[i].dtype, call.leaves[i].device
        members.setdefault(key, []).append(i)

    new, earlier = state.copy(), {store.leaves: store for store in state.stores}
    new.records, new.stores, new.pending = dict.fromkeys(sorted(call.paths), Record()), [], {}
    for number, own in enumerate(members.values()):
        group, leaves = settings.groups[call.groups[own[0]]], tuple([call.leaves[i] for i in own])
        _refuse_real_options(leaves[0], group)
        _refuse_bounds_beside_projection(leaves[0], group)
        group.check_state_dtype(leaf_name(leaves[0].path), leaves[0].dtype)
        new.stores.append(_store(call.backend, state, leaves, group, earlier.get(leaves)))
        for slot, (i, leaf) in enumerate(zip(own, leaves, strict=True)):
            new.records[leaf.path] = Record(
                leaf.shape, leaf.dtype, group.rule_name, i, number, slot
            )
    _carry_counts(settings, call, state, new)
    return new, list(members.values())


def _refuse_bounds_beside_projection(leaf: Leaf, group: Group) -> None:
    if group.is_bounded and not group.static.frozen and is_spoilt_by(group.project, group.bounds):
        raise ValueError(
            f"{leaf_name(leaf.path)} has both bounds and {group.project!r}, and one after the "
            "other does not give the nearest point of both sets; drop the bounds, or write one "
            "function for project"
        )


def _refuse_real_options(leaf: Leaf, group: Group) -> None:
    """These would treat the two parts of a complex number apart."""
    given = {"bounds": group.is_bounded, "l1": group.has_l1, "x_scale='x0'": group.scales_by_start}
    if leaf.dtype in PARTS and not group.static.frozen:
        for option in filter(given.get, given):
            raise ValueError(
                f"{leaf_name(leaf.path)} is complex, so it cannot have {option}; use groups to "
                "give that to the real leaves only"
            )


def _store(
    backend: Backend, state: State, leaves: tuple[Leaf, ...], group: Group, earlier: Store | None
) -> Store:
    """The state of these leaves, copied only if it is not laid out so already."""
    kind = earlier and (type(earlier), earlier.library, earlier.fields)
    is_same = kind == (backend.store_type, backend.library, group.fields)
    if earlier and is_same and not any(leaf.path in state.pending for leaf in leaves):
        return earlier
    store = backend.store(leaves, group.fields)
    for slot, leaf in enumerate(leaves) if state.records else ():
        if leaf.path not in state.records:  # it is on a branch that was added
            continue
        is_own_rule = state.records[leaf.path].rule == group.rule_name
        for name, array in state.arrays(leaf.path).items():
            if is_own_rule or name in OPTION_FIELDS:
                store.write(name, slot, array)
    return store


def _carry_counts(settings: Settings, call: CheckedCall, state: State, new: State) -> None:
    """Give `new` each leaf's counts and Python values, as its present group needs them."""
    before = map(state.cohort, call.paths) if state.records else [Cohort()] * len(call.paths)
    cases = list(zip(before, call.groups, strict=True))
    example, numbers = dict(zip(cases, call.paths, strict=True)), {}
    new.cohorts, new.values, new.since = [], {}, state.t
    # A rule that has only now come to span the model goes on from its most advanced leaf.
    for case in sorted(example, key=lambda case: -case[0].steps):
        cohort, group, path = case[0], settings.groups[case[1]], example[case]
        record = state.records.get(path, Record())
        record.check_rule(path, group.rule_name, cohort.steps)
        numbers[case], tuner = len(new.cohorts), group.tuner
        # A count of 0 may have been assigned, and that keeps the rest of the state.
        has_values = cohort.steps or (record.rule == group.rule_name and not tuner)
        stored = state.values.get(cohort.key) if has_values else None
        if not tuner:
            new.values[numbers[case]] = typed_values(stored, group.rule)
        elif tuner not in new.values:
            values = typed_values(stored := state.values.get(tuner, stored), group.rule)
            count = stored[-1] if stored and len(stored) > len(values) else cohort.steps
            new.values[tuner] = *values, count
        averaged, rested = (cohort.averaged or 0, cohort.rested) if group.averages else (None, 0)
        new.cohorts.append(
            Cohort(cohort.steps, averaged, rested, tuner or numbers[case], cohort.moves, case[1])
        )
    new.cohort_of = list(map(numbers.__getitem__, cases))
