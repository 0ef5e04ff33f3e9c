"""Taking a step: `init` and `update`, and the path that `Optimizer` shares with them."""

import math
from typing import Any

from .._arrays.leaves import Model
from .._arrays.libraries import NUMPY
from .._arrays.types import Tree, Write
from .._policy.policy import Policy, check_policy_argument
from .._policy.ranges import NOT_NEGATIVE
from .._policy.settings import Numbers, settings_of
from .._state.cohorts import Key, Values
from .._state.commit import commit, has_python
from .._state.state import State
from .._tracing.program import Outcome
from .bridge import NeedsBridge, bridged
from .modes import UPDATE, Mode
from .plan import Plan, planned
from .ranks import Ranks
from .recipe import step_leaf
from .refusals import BadGradient, NotFinite, explain_refusal

FLUSH = float("nan")
"""In place of a weight, and known by its identity: there is no gradient, and the step is due."""


def take_step(
    policy: Policy, params: Tree, grads: Tree, state: State,
    mode: Mode, backend: str | None, lr: float | None, weight: float, ranks: Ranks | None = None,
) -> Tree:  # fmt: skip
    """Advance `state`, and return the tree that `mode` asks for. Only the commit changes either."""
    settings, t = settings_of(policy), state.t
    if state.bridge and not state.originals:
        return _bridged_step(policy, params, grads, state, mode, backend, lr, weight, ranks)
    # Schedules are user code, so they run before any address is read.
    numbers = settings.at(t, lr) if settings.has_schedules or lr is not None else settings.numbers
    if state.lr_factor != 1.0:
        numbers = _with_rates_scaled(numbers, state.lr_factor, state.lr_floor)
    share, held, is_due = None, state.held, True
    if weight != 1.0 and weight is not FLUSH:
        weight = NOT_NEGATIVE.read("weight", weight)
    if (settings.accumulate > 1 or held.gradients) and weight:
        share, held = (
            held.flushing() if weight is FLUSH else held.adding(weight, settings.accumulate)
        )
        is_due = share.is_due
    try:
        plan, arrays, source = planned(step_leaf, settings, params, grads, state, mode, backend)
    except NeedsBridge:
        return _bridged_step(policy, params, grads, state, mode, backend, lr, weight, ranks)
    operands = plan.operands
    inputs = numbers, source.values, share, t - source.since, state.may_overflow
    try:
        if ranks:
            ranks.agree_on(source, settings, numbers, share, plan.blocks)
        if not weight:
            if ranks:
                ranks.signature = "no weight"
                ranks.confirm(None)
            return operands.unchanged(params, arrays)
        if (only := plan.blocks.only) is not None and not ranks:
            writes, (values, norm, may_overflow) = only.program.alone(only, None, inputs)
        else:
            writes, (values, norm, may_overflow) = _merged(plan.run(source, arrays, ranks, inputs))
        if operands.delivers:
            unmoved = source.resting() if is_due else range(len(operands.leaves))
            writes += operands.delivering(arrays, unmoved)
        if ranks:
            norm = ranks.confirm(norm)
    except NotFinite as refusal:
        if settings.nonfinite != "skip":
            raise explain_refusal(refusal, settings, operands, arrays) from None
        if ranks:
            ranks.fail(BadGradient())
        state.skipped += 1
        return operands.unchanged(params, arrays)

    changes: dict[str, object] = {"t": t + 1, "report": (settings, numbers, norm)} if is_due else {}
    if share:
        changes["held"] = held
    if values:
        changes["values"] = source.values | values
    if may_overflow:
        changes["may_overflow"] = True
    writes.append((state.__dict__.update, changes if source is state else vars(source) | changes))
    is_native = operands.library is NUMPY or mode is UPDATE
    commit(writes, not is_native and (not operands.backend.writes_by_address or has_python(writes)))
    return operands.results(params, arrays, bool(unmoved)) if operands.delivers else params


def _bridged_step(
    policy: Policy, params: Tree, grads: Tree, state: State,
    mode: Mode, backend: str | None, *rest: Any,
) -> Tree:  # fmt: skip
    def run(params: Tree, grads: Tree) -> Tree:
        return take_step(policy, params, grads, state, mode, backend, *rest)

    return bridged(run, params, grads, state, settings_of(policy), mode, backend)


def _with_rates_scaled(numbers: list[Numbers], factor: float, floor: float) -> list[Numbers]:
    return [[max(lr * factor, min(lr, floor)), *rest] for lr, *rest in numbers]


def _merged(outcomes: list[Outcome]) -> Outcome:
    writes: list[Write] = []
    values: dict[Key, Values] = {}
    norm, may_overflow = None, False
    for own_writes, (own_values, own_norm, own_may_overflow) in outcomes:
        writes += own_writes
        values |= own_values or {}
        norm = own_norm if norm is None else math.hypot(norm, own_norm)
        may_overflow |= own_may_overflow
    return writes, (values, norm, may_overflow)


def init(policy: Policy, params: Tree) -> State:
    """Check `params`, and return the state of a run that has taken no step."""
    check_policy_argument(policy, "init")
    settings_of(policy).assign((model := Model(params)).paths, model.given)
    return State()


def update(
    policy: Policy, params: Tree, grads: Tree, state: State,
    *, lr: float | None = None, weight: float = 1.0,
) -> tuple[Tree, State]:  # fmt: skip
    """Take one step, and return the new parameters and the new state. No argument is modified.

    >>> policy, x = ao.SGD(lr=0.5), {"w": np.ones(2), "b": 1.0}
    >>> x, state = ao.update(policy, x, {"w": np.ones(2), "b": 4.0}, ao.init(policy, x))
    >>> x, state.t
    ({'w': array([0.5, 0.5]), 'b': -1.0}, 1)
    """
    check_policy_argument(policy, "update")
    if type(state) is not State:
        raise TypeError(f"state must come from arrayopt.init or update, not be a {type(state)}")
    state, plan = state.successor(), state.plan
    if not (isinstance(plan, Plan) and plan.lock.acquire(blocking=False)):
        state.plan = None
        return take_step(policy, params, grads, state, UPDATE, None, lr, weight), state
    try:
        return take_step(policy, params, grads, state, UPDATE, None, lr, weight), state
    finally:
        plan.lock.release()
