"""Laying a run's state out for the leaves of a call."""

from .._arrays.dtypes import PARTS
from .._arrays.errors import leaf_name
from .._arrays.leaves import Leaf
from .._backends.store import Store
from .._policy.settings import Group, Settings
from .._policy.signature import OPTION_FIELDS
from .._state.cohorts import Cohort, typed_values
from .._state.state import Record, State
from .checks import CheckedCall


def lay_out(settings: Settings, call: CheckedCall, state: State) -> tuple[State, list[list[int]]]:
    """A copy of `state` with a store for each family, dtype and device; and each store's leaves."""
    leaves, new = call.leaves, state.copy()
    state.check_fits(leaves)
    # In the order of the paths, so that sums do not depend on how the leaves are nested.
    by_path = sorted(range(len(leaves)), key=call.paths.__getitem__)
    members: dict[object, list[int]] = {}
    for i in by_path:
        key = settings.family_of[call.groups[i]], leaves[i].dtype, leaves[i].device
        members.setdefault(key, []).append(i)

    new.records, new.stores, new.pending = dict.fromkeys(sorted(call.paths), Record()), [], {}
    earlier = {store.leaves: store for store in state.stores}
    for number, own in enumerate(members.values()):
        group, held = settings.groups[call.groups[own[0]]], tuple([leaves[i] for i in own])
        _refuse_complex_bounds(held[0], group)
        new.stores.append(_store(call, state, held, group, earlier.get(held) if earlier else None))
        for slot, (i, (path, shape, dtype, _, _)) in enumerate(zip(own, held, strict=True)):
            new.records[path] = Record(shape, dtype, group.rule_name, i, number, slot)
    _carry_counts(settings, call, state, new)
    return new, list(members.values())


def _refuse_complex_bounds(leaf: Leaf, group: Group) -> None:
    if leaf.dtype in PARTS and group.is_bounded and not group.frozen:
        raise ValueError(
            f"{leaf_name(leaf.path)} is complex, so it cannot have bounds; use groups to bound "
            "only the real leaves, or project"
        )


def _store(
    call: CheckedCall, state: State, leaves: tuple[Leaf, ...], group: Group, earlier: Store | None
) -> Store:
    """The state of these leaves, copied only if it is not laid out so already."""
    backend, kind = call.backend, earlier and (type(earlier), earlier.library, earlier.fields)
    is_same = kind == (backend.store_type, backend.library, group.fields)
    if earlier and is_same and not any(leaf.path in state.pending for leaf in leaves):
        return earlier
    store = backend.store(leaves, group.fields)
    for slot, leaf in enumerate(leaves) if state.records else ():
        is_own_rule = state.records[leaf.path].rule == group.rule_name
        for name, array in state.arrays(leaf.path).items():
            if is_own_rule or name in OPTION_FIELDS:
                store.write(name, slot, array)
    return store


def _carry_counts(settings: Settings, call: CheckedCall, state: State, new: State) -> None:
    """Give `new` each leaf's counts and Python values, as its present group needs them."""
    before = map(state.cohort, call.paths) if state.records else [Cohort()] * len(call.paths)
    keys = list(zip(before, call.groups, strict=True))
    example, numbers = dict(zip(keys, call.paths, strict=True)), {}
    new.cohorts, new.values, new.since = [], {}, state.t
    # A rule that has only now come to span the model goes on from its most advanced leaf.
    for key in sorted(example, key=lambda key: -key[0].steps):
        (steps, averaged, old_key, moves, _), group = key[0], settings.groups[key[1]]
        state.records.get(example[key], Record()).check_rule(example[key], group.rule_name, steps)
        numbers[key], stored = len(new.cohorts), state.values[old_key] if steps else None
        if not group.tuner:
            new.values[numbers[key]] = typed_values(stored, group.rule)
        elif group.tuner not in new.values:
            stored = state.values.get(group.tuner, stored)
            values = typed_values(stored, group.rule)
            new.values[group.tuner] = (
                *values,
                stored[-1] if stored and stored[len(values) :] else steps,
            )
        averaged = (averaged or 0) if group.averages else None
        new.cohorts.append(Cohort(steps, averaged, group.tuner or numbers[key], moves, key[1]))
    new.cohort_of = list(map(numbers.__getitem__, keys))
