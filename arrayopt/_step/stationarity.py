"""What a policy's options say of a point. This is recorded and run like a step, to share them."""

import math

from .._arrays.dtypes import precision
from .._arrays.types import Array, Traced, Tree
from .._policy.policy import Policy
from .._policy.settings import settings_of
from .._state.commit import commit
from .._state.state import State
from .._tracing.graph import Function
from .._tracing.program import Outcome
from .checks import CHANGE, OUT, READ, UPDATE, G, Mode
from .operands import Operands
from .options import Options
from .plan import planned

TRIAL_LENGTH = 1 / 16
"""Of the step that is tried against `project`, relative to the norm of x."""
TRIAL_LENGTH_AT_ZERO = 1e-6


def projected_gradient(options: Options) -> Traced:
    """The slope that the policy is free to descend, whatever the scales of x and of the loss."""
    trace, policy, where = options.trace, options.policy, options.xp.where
    x, g = options.stored_x, options.descending(trace.load(G))
    if not policy.decoupled_weight_decay and (decaying := options.decaying(x)) is not None:
        g = g + policy.weight_decay * decaying
    g = options.free_part(x, g)
    if policy.project is None:
        return g
    size, slope = trace.norm(x), trace.norm(g)
    length = where(size > 0, TRIAL_LENGTH * size, TRIAL_LENGTH_AT_ZERO)
    rate = length / where(slope > 0, slope, 1.0)
    return (x - options.projected(options.bounded(x - rate * g))) / rate


def count_too_large(options: Options, gtol: Traced) -> Traced:
    return options.trace.sum(options.xp.where(abs(projected_gradient(options)) <= gtol, 0.0, 1.0))


def store_projected_gradient(options: Options) -> None:
    options.trace.store(OUT, projected_gradient(options), precision(options.dtype))


def store_feasible_point(options: Options) -> None:
    bounded = options.bounded(options.stored_x)
    new = options.projected(bounded)  # which may be undefined, as at the centre of a sphere
    options.trace.store(OUT, options.xp.where(abs(new) < math.inf, new, bounded))


class Stationarity:
    """Only `holds` runs at every step, so the others are spared the time to compile."""

    def __init__(self, backend: str | None) -> None:
        self._backend, self._states = backend, dict[Function, State]()

    def holds(self, policy: Policy, t: int, params: Tree, grads: Tree, gtol: float) -> bool:
        outcomes = self._run(count_too_large, READ, policy, t, params, grads, gtol)[2]
        return not any(count for _, count in outcomes)

    def gradient(self, policy: Policy, t: int, params: Tree, grads: Tree) -> Tree:
        operands, arrays = self._stored(store_projected_gradient, CHANGE, policy, t, params, grads)
        return operands.call.structure.unflatten(arrays[operands.table.first_result :])

    def feasible(self, policy: Policy, t: int, params: Tree) -> Tree:
        if not settings_of(policy).is_constrained:
            return params
        operands, arrays = self._stored(store_feasible_point, UPDATE, policy, t, params, params)
        return operands.results(params, arrays, has_unmoved=True)

    def _stored(
        self, function: Function, mode: Mode, policy: Policy, t: int, params: Tree, grads: Tree
    ) -> tuple[Operands, list[Array]]:
        operands, arrays, outcomes = self._run(function, mode, policy, t, params, grads)
        operands.delivering(arrays, self._states[function].resting())
        commit([write for writes, _ in outcomes for write in writes])
        return operands, arrays

    def _run(
        self, function: Function, mode: Mode, policy: Policy, t: int,
        params: Tree, grads: Tree, *inputs: object,
    ) -> tuple[Operands, list[Array], list[Outcome]]:  # fmt: skip
        settings, state = settings_of(policy), self._states.get(function) or State()
        numbers = settings.at(t, None) if settings.has_schedules else settings.numbers
        backend = self._backend if mode is READ else "array-api"
        try:
            plan, arrays, state = planned(function, settings, params, grads, state, mode, backend)
        except (TypeError, ValueError):  # the model may have changed, as after `map_state`
            plan, arrays, state = planned(function, settings, params, grads, State(), mode, backend)
        self._states[function] = state
        return plan.operands, arrays, plan.run(state, arrays, None, (numbers, *inputs))
