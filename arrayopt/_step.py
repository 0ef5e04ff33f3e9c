"""Taking a step: `init` and `update`, and the path that `Optimizer` shares with them."""

import optree

from . import _leaves
from ._operands import Operands
from ._plan import Plan
from ._policy import Policy, check_policy_argument
from ._state import State
from ._trees import paths_of
from ._typing import Tree


def take_step(
    policy: Policy,
    params: Tree,
    grads: Tree,
    state: State,
    in_place: bool,
    backend: str | None = None,
    lr: float | None = None,
) -> Tree:
    """Advance `state`, and return the parameters after the step."""
    settings = policy._settings
    # Schedules are user code, so they run before any address is read.
    numbers = settings.at(state.t, lr) if settings.varying or lr is not None else settings.numbers
    plan = state.plan
    if plan is not None and plan.in_place is in_place and plan.form == settings.form:
        with plan.lock:  # a plan has one table of addresses
            arrays = plan.operands.load(params, grads)
            if arrays is not None:
                return plan.run(state, numbers, params, arrays)

    plan = Plan(settings.form, Operands(params, grads, in_place, backend), state, in_place)
    with plan.lock:
        arrays = plan.operands.load(params, grads)
        if arrays is None:
            raise ValueError("params or grads changed while the step was checking them")
        return plan.run(state, numbers, params, arrays)


def init(policy: Policy, params: Tree) -> State:
    """Check `params`, and return the state of a run that has taken no step."""
    check_policy_argument(policy)
    values, structure = optree.tree_flatten(params)
    paths = paths_of(structure)
    library = _leaves.model_library(paths, values)
    for path, value in zip(paths, values, strict=True):
        _leaves.describe(library, path, _leaves.as_parameter(library, path, value, in_place=False))
    return State()


def update(
    policy: Policy, params: Tree, grads: Tree, state: State, *, lr: float | None = None
) -> tuple[Tree, State]:
    """Take one step, and return the new parameters and the new state. No argument is modified.

    >>> policy, x = ao.SGD(lr=0.5), {"w": np.ones(2), "b": 1.0}
    >>> x, state = ao.update(policy, x, {"w": np.ones(2), "b": 4.0}, ao.init(policy, x))
    >>> x, state.t
    ({'w': array([0.5, 0.5]), 'b': -1.0}, 1)
    """
    check_policy_argument(policy)
    if type(state) is not State:
        raise TypeError(f"state must come from arrayopt.init or update, not be a {type(state)}")
    state = state.successor()
    return take_step(policy, params, grads, state, False, None, lr), state
