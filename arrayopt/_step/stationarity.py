"""What a policy's options say of a point. This is recorded and run like a step, to share them."""

import contextlib
import math
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from .._arrays.dtypes import precision
from .._arrays.types import Array, Traced, Tree
from .._policy.policy import Policy
from .._policy.settings import settings_of
from .._state.commit import commit
from .._state.state import Record, State
from .._tracing.graph import Function
from .bridge import NeedsBridge, bridged
from .checks import OUT, G
from .modes import CHANGE, READ, UPDATE, Mode
from .options import Options
from .plan import Plan, planned
from .slopes import gradient_mapping, penalised


def projected_gradient(options: Options) -> Traced:
    """The slope that the policy is free to descend, in the units of `x_scale`."""
    x, g = options.stored_x, options.descending(options.trace.load(G))
    l2 = None if options.policy.decoupled_weight_decay else options.decaying(x)
    g = options.free_part(x, penalised(options, x, g, l2))
    g = g if options.policy.project is None else gradient_mapping(options, x, g)[0]
    return g if options.x_scale is None else g * options.x_scale


def count_too_large(options: Options, gtol: Traced) -> Traced:
    return options.trace.sum(options.xp.where(abs(projected_gradient(options)) <= gtol, 0.0, 1.0))


def sum_penalties(options: Options) -> Traced:
    x, terms = options.stored_x, options.spread(0)
    if not options.policy.decoupled_weight_decay and (l2 := options.decaying(x)) is not None:
        terms += options.policy.weight_decay * l2 * l2 / 2
    return options.trace.sum(terms if options.l1 is None else terms + options.l1 * abs(x))


def store_projected_gradient(options: Options) -> None:
    options.trace.store(OUT, projected_gradient(options), precision(options.dtype))


def store_feasible_point(options: Options) -> None:
    bounded = options.bounded(options.stored_x)
    new = options.projected(bounded)  # which may be undefined, as at the centre of a sphere
    options.trace.store(OUT, options.xp.where(abs(new) < math.inf, new, bounded))


def _storing(read: Callable[[Options], Traced | None], neutral: float) -> Function:
    def store_option(options: Options) -> None:
        value = neutral if (value := read(options)) is None else value
        options.trace.store(OUT, options.spread(1) * value, precision(options.dtype))

    return store_option


STORE_OPTION = {
    "low": _storing(lambda options: options.bounds[0], -math.inf),
    "high": _storing(lambda options: options.bounds[1], math.inf),
    "l1": _storing(lambda options: options.l1, 0.0),
    "weight_decay": _storing(lambda options: options.policy.weight_decay, 0.0),
    "x_scale": _storing(lambda options: options.x_scale, 1.0),
}


class Stationarity:
    """Only `holds` runs at every step, so the others are spared the time to compile."""

    def __init__(self, backend: str | None) -> None:
        self._backend, self._states = backend, dict[Function, State]()
        self._holders = defaultdict[Function, State](State)
        """Of each function's bridge, which outlasts a change of the scales."""
        self._scales_seen: dict[Function, tuple[object, ...]] = {}

    def holds(self, policy: Policy, run: State, params: Tree, grads: Tree, gtol: float) -> bool:
        return not self._run(count_too_large, READ, policy, run, params, grads, gtol)

    def penalty(self, policy: Policy, run: State, params: Tree) -> float:
        return float(
            self._run(sum_penalties, READ, policy, run, params, run.without_settings(params))
        )

    def gradient(self, policy: Policy, run: State, params: Tree, grads: Tree) -> Tree:
        return self._run(store_projected_gradient, CHANGE, policy, run, params, grads)

    def option(self, name: str, policy: Policy, run: State, params: Tree, moving: Tree) -> Tree:
        """Its value for each element, after groups and rounding; or 0, where `moving` is None."""
        return self._run(STORE_OPTION[name], CHANGE, policy, run, params, moving)

    def feasible(self, policy: Policy, run: State, params: Tree) -> Tree:
        if not any(group.is_bounded or group.project for group in settings_of(policy).groups):
            return params
        return self._run(
            store_feasible_point, UPDATE, policy, run, params, run.without_settings(params)
        )

    def _run(
        self, function: Function, mode: Mode, policy: Policy, run: State,
        params: Tree, grads: Tree, *inputs: object,
    ) -> Any:  # fmt: skip
        """The sum that the function returns under `READ`, and else the tree that it stores."""
        settings, holder = settings_of(policy), self._holders[function]
        numbers = settings.at(run.t, None) if settings.has_schedules else settings.numbers
        backend = self._backend if mode is READ else "array-api"
        if settings.has_x_scale and self._has_new_scales(function, run):
            self._states[function] = _with_scales_of(run)

        def plainly(params: Tree, grads: Tree) -> Any:
            def plan_from(state: State) -> tuple[Plan, list[Array], State]:
                state.originals = holder.originals
                try:
                    return planned(function, settings, params, grads, state, mode, backend)
                finally:
                    state.originals = None

            try:
                plan, arrays, state = plan_from(self._states.get(function) or State())
            except TypeError, ValueError:  # the model may have changed, as after `map_state`
                plan, arrays, state = plan_from(State())
            self._states[function], state.originals, operands = state, None, plan.operands
            outcomes = plan.run(state, arrays, None, (numbers, *inputs))
            if mode is READ:
                return sum(own for _, own in outcomes)
            operands.delivering(arrays, state.resting())
            commit([write for writes, _ in outcomes for write in writes])
            if mode is UPDATE:
                return operands.results(params, arrays, has_unmoved=True)
            return operands.call.structure.unflatten(arrays[operands.table.first_result :])

        with contextlib.suppress(NeedsBridge):
            if not holder.bridge:
                return plainly(params, grads)
        return bridged(plainly, params, grads, holder, settings, mode, backend)

    def _has_new_scales(self, function: Function, run: State) -> bool:
        """A leaf's first step, a load and an edit all replace one of these."""
        now = run.cohorts, run.stores, *run.pending.values()
        before, self._scales_seen[function] = self._scales_seen.get(function, ()), now
        return len(now) != len(before) or any(map(operator.is_not, now, before))


def _with_scales_of(run: State) -> State:
    """A state with nothing but the sizes that `x_scale="x0"` has noted."""
    state = State()
    for path, record in run.records.items():
        state.records[path] = Record(record.shape, record.dtype)
        state.pending[path] = {k: a for k, a in run.arrays(path).items() if k == "x_scale"}
    return state
