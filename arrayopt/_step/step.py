"""Taking a step: `init` and `update`, and the path that `Optimizer` shares with them."""

from .._arrays.leaves import Model
from .._arrays.types import Tree
from .._policy.policy import Policy, check_policy_argument
from .._policy.settings import settings_of
from .._state.state import State
from .._tracing.trace import NeedsWholeArrays
from .modes import UPDATE, Mode
from .operands import Operands
from .plan import Plan
from .slots import Inspection

_dense_rules: set[type] = set()
"""Policies whose rule turned out, when recorded, to need more than a sparse gradient's rows."""


def take_step(
    policy: Policy,
    params: Tree,
    grads: Tree,
    state: State,
    mode: Mode,
    backend: str | None,
    lr: float | None,
) -> Tree:
    """Advance `state`, and return the tree that `mode` asks for."""
    settings = policy._settings
    if settings is None or settings.may_go_stale:
        settings = settings_of(policy)
    # Schedules are user code, so they run before any address is read.
    varies = settings.has_schedules or lr is not None
    numbers = settings.at(state.t, lr) if varies else settings.numbers
    plan, earlier = state.plan, None
    try:
        if plan is not None and plan.mode is mode and plan.key == settings.key:
            earlier = plan.operands
            with earlier.lock:
                arrays = earlier.load(params, grads, settings)
                if arrays is not None:
                    return plan.run(state, settings, numbers, params, arrays)

        found = Inspection(params, grads, settings, mode, backend, _dense_rules)
        if earlier:
            found.remember_gradients(earlier.found)
        operands = Operands(found)
        with operands.lock:
            arrays = operands.load(params, grads, settings)
            if arrays is None:
                raise ValueError("params or grads changed while the step was checking them")
            return Plan(settings, operands, state).run(state, settings, numbers, params, arrays)
    except NeedsWholeArrays as need:
        _dense_rules.add(need.args[0])
        state.plan = None
    return take_step(policy, params, grads, state, mode, backend, lr)


def init(policy: Policy, params: Tree) -> State:
    """Check `params`, and return the state of a run that has taken no step."""
    check_policy_argument(policy)
    settings_of(policy).assign(Model(params).paths)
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
    return take_step(policy, params, grads, state, UPDATE, None, lr), state
