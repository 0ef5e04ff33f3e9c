"""Giving an optimizer's run the method that its policy and its model need."""

import numbers
from collections.abc import Collection
from typing import Any

from .._arrays.leaves import Model
from .._arrays.types import Array, Tree
from .._optimizer import Optimizer
from .._policy.settings import settings_of
from .._state.cohorts import Cohort
from .._state.state import Record, State
from .._step.bridge import check_options
from .._step.team import Team
from .method import Method
from .problem import Problem
from .space import Space, space_of


def is_current(method: Any, opt: Optimizer) -> bool:
    """Whether the policy and the run are as they were when the method was made."""
    return (
        method is (state := opt._state).plan
        and isinstance(method, Method)
        and method.settings is settings_of(opt.policy)
        and method.records == state.records
    )


def attached(opt: Optimizer, model: Model, team: Team, idle: Collection[int]) -> Method[Any]:
    """A new method, which goes on with what the run has learnt unless that no longer fits.

    The `idle` leaves are numbers that have no gradient, and so are settings.
    """
    policy, state, params = opt.policy, opt._state, _plain(model, idle)
    space = space_of(model, settings := settings_of(policy), team, idle)
    check_options(model, settings)
    state.check_fits(model.leaves)
    for path, record in state.records.items():
        record.check_rule(path, settings.groups[0].rule_name, state.cohort(path).steps)
    moving = model.structure.unflatten(None if i in idle else x for i, x in enumerate(model.arrays))
    options = {
        name: model.entries(opt._stationarity.option(name, policy, state, params, moving))
        for name in sorted(set[str]().union(*(group.options_on for group in settings.groups)))
    }
    _note_leaves(state, space, options.get("x_scale", []))
    with space.library.on(space.device):
        problem = Problem(space, policy.maximize, options)
        method: Method[Any] = policy.method(policy, settings, state, problem)  # type: ignore[attr-defined]
    state.plan = method
    return method


def _plain(model: Model, idle: Collection[int]) -> Tree:
    pairs = enumerate(zip(model.given, model.arrays, strict=True))
    return model.structure.unflatten(given if i in idle else x for i, (given, x) in pairs)


def numbers_in(model: Model) -> list[int]:
    return [i for i, x in enumerate(model.given) if isinstance(x, numbers.Number)]


def idle_numbers(model: Model, grads: Tree) -> list[int]:
    found = numbers_in(model)
    given = model.entries(grads) if found else []
    return [i for i in found if given[i] is None]


def _note_leaves(state: State, space: Space, scales: list[Array]) -> None:
    """With the sizes that `x_scale="x0"` keeps. After an edit of a leaf, the method starts anew."""
    records, kept = {}, {}
    for i, (leaf, group) in enumerate(zip(space.leaves, space.groups, strict=True)):
        counts = () if i in space.idle else (group.rule_name, 0)
        records[leaf.path] = Record(leaf.shape, leaf.dtype, *counts)
        kept[leaf.path] = {"x_scale": scales[i]} if group.scales_by_start else {}
    if {k: v[:3] for k, v in state.records.items()} != {k: v[:3] for k, v in records.items()}:
        cohorts = {"cohorts": [Cohort(key=0, moves=True)], "cohort_of": [0], "since": state.t}
        vars(state).update(cohorts, records=records, values={0: ()}, stores=[], solver=None)
    state.pending = kept
