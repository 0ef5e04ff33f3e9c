"""Sorting a model's leaves into cohorts, and laying the state out for them."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from .._arrays.dtypes import PARTS, precision
from .._arrays.errors import leaf_name
from .._backends.backend import Backend, Leaf, Store
from .._policy.math import Extent
from .._policy.settings import Group, Settings
from .._state.records import Count, Record
from .._state.scalars import COHORT_KEY, scalars_of
from .._state.state import State
from .._tracing.program import Program
from .modes import CHANGE, UPDATE
from .operands import Operands
from .recipe import Recipe, program_for


class Cohort:
    """Leaves that take one launch a pass.

    They share dtypes, a device and a group, and have always had their gradients at the same calls.
    So when `None` gradients come and go, cohorts soon stop splitting, and only rest or move.
    """

    def __init__(
        self,
        operands: Operands,
        rows: list[tuple[int, int]],
        store: Store,
        store_number: int,
        group: Group,
        shown_dtype: str,
    ) -> None:
        self.leaves = [leaf for leaf, _ in rows]
        first, mode = self.leaves[0], operands.mode
        self.store_number, self.group = store_number, operands.groups[first]
        self.tuner, self.is_frozen, self._averages = group.tuner, group.frozen, group.averages
        self.runner = operands.backend.runner(operands.table, store, rows, mode is not UPDATE)
        columns = operands.formats(first)
        self.takes_gradients = "g" in dict(columns)
        self._recipe = Recipe(
            group.form, columns, shown_dtype, mode is CHANGE, self.runner.is_sparse
        )

    @cached_property
    def program(self) -> Program:
        return program_for(self._recipe)

    @cached_property
    def program_without_gradient(self) -> Program:
        """For a step on the accumulated gradients alone."""
        columns = tuple(column for column in self._recipe.columns if column[0] != "g")
        return program_for(self._recipe._replace(columns=columns))

    @cached_property
    def after_projection(self) -> Program | None:
        recipe = self._recipe
        averages = self._averages and recipe.form.policy_type.offset_to_average is None
        return program_for(recipe, True) if averages or recipe.gives_change else None


def form_cohorts(
    settings: Settings, operands: Operands, state: State
) -> tuple[list[Cohort], State]:
    """The cohorts for the call just loaded, and `state` as they need it. That stays unchanged."""
    leaves = operands.leaves
    state.check_fits(leaves)
    # Sorted by path, so that sums do not depend on how the leaves are nested.
    blocks: dict[tuple[int, str, Any], list[int]] = {}
    for i in sorted(range(len(leaves)), key=lambda i: leaves[i].path):
        blocks.setdefault((operands.groups[i], leaves[i].dtype, leaves[i].device), []).append(i)
    narrowest: dict[str, str] = {}
    for (number, dtype, _), block in blocks.items():
        group = settings.groups[number]
        _refuse_complex_bounds(leaves[block[0]], group)
        narrowest[group.tuner] = min(precision(dtype), narrowest.get(group.tuner, "float64"))

    cohorts: list[Cohort] = []
    new, counts = State(), []
    for (number, dtype, _), block in blocks.items():
        group = settings.groups[number]
        members = _members(block, operands, state.records)
        counts += [_count(leaves[rows[0][0]], group, state, new.scalars) for rows in members]
        store = _store(state, operands.backend, tuple(leaves[i] for i in block), group.extents)
        shown = narrowest[group.tuner] if group.rule.spans_model else precision(dtype)
        for rows in members:
            for leaf in (leaves[i] for i, _ in rows):
                new.records[leaf.path] = Record(leaf.shape, dtype, group.rule_name, len(cohorts))
            cohorts.append(Cohort(operands, rows, store, len(new.stores), group, shown))
        new.stores.append(store)
    new.counts, new.records = tuple(counts), dict(sorted(new.records.items()))
    return cohorts, new


def _refuse_complex_bounds(leaf: Leaf, group: Group) -> None:
    if leaf.dtype in PARTS and group.is_bounded and not group.frozen:
        raise ValueError(
            f"{leaf_name(leaf.path)} is complex, so it cannot have bounds; use groups to bound "
            "only the real leaves, or project"
        )


def _members(
    block: Sequence[int], operands: Operands, records: Mapping[str, Record]
) -> list[list[tuple[int, int]]]:
    """For each cohort of a block, its leaves with their slots in the block's store."""
    members: dict[Any, list[tuple[int, int]]] = {}
    gaps, sparse, unknown = operands.gaps, operands.table.selections, Record()
    for slot, i in enumerate(block):
        before = records.get(operands.leaves[i].path, unknown).cohort
        key = before, operands.formats(i), gaps and gaps[i], i if i in sparse else None
        members.setdefault(key, []).append((i, slot))
    return list(members.values())


def _count(leaf: Leaf, group: Group, state: State, scalars: dict[str, Any]) -> Count:
    """The count of a leaf's cohort under its present settings. Its values are put in `scalars`."""
    before = state.count_of(record := state.records.get(leaf.path, Record()))
    record.check_rule(leaf.path, group.rule_name, steps := before.at(state.t))
    if group.rule.spans_model:
        key = earlier_key = group.tuner
    else:
        key, earlier_key = f"{COHORT_KEY}{len(scalars)}", before.scalars if steps else ""
    scalars[key] = scalars_of(state.scalars, earlier_key, group.rule)
    unaveraged = steps if before.unaveraged is None else before.unaveraged
    since = None if before.since is None else state.t
    return Count(steps, since, unaveraged if group.averages else None, key)


def _store(
    state: State, backend: Backend, leaves: tuple[Leaf, ...], extents: Mapping[str, Extent]
) -> Store:
    """The state of these leaves, copied only if it is not laid out so already."""
    if not any(leaf.path in state.loose for leaf in leaves):
        for store in state.stores:
            if store.backend is backend and (store.leaves, store.extents) == (leaves, extents):
                return store
    store, find = backend.store(leaves, extents), state.array_finder()
    for slot, leaf in enumerate(leaves) if state.records else ():
        store.take(slot, find(leaf.path))
    return store
