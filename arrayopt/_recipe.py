"""The options, in their order around the rule. Each is written once, here, on stand-ins."""

import functools
import math
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from ._engine.passes import Stream
from ._engine.program import Program
from ._engine.trace import Trace
from ._fields import fields_of
from ._math import shrink
from ._policy import Form, signature_of
from ._typing import Array, cached

BAD_GRADIENT = "gradient"
SQUARE_OVERFLOWS = "square"
TUNER_OVERFLOWS = "tuner"


class Recipe(NamedTuple):
    """All that a recorded step depends on."""

    form: Form
    dtype: str
    narrowest: str
    """The dtype that the rule is shown, so that all its arrays reach the same conclusions."""


def new_program(recipe: Recipe) -> Program:
    """The step as `program(launchers, t, numbers, shared)`.

    Its results are the next `shared` and the norm of its gradients, or None.
    """
    return Program(functools.partial(_record, recipe), "t, numbers, shared", recipe.narrowest)


program_for = cached(new_program)


def _record(recipe: Recipe, trace: Trace) -> None:
    policy = _stand_in_policy(recipe, trace)
    x, g = trace.load("x"), trace.load("g")
    adds_decay = not policy.decoupled_weight_decay and bool(policy.weight_decay)
    shrinks = policy.decoupled_weight_decay and bool(policy.weight_decay)

    g, norm = _check_and_clip(recipe, trace, policy, x, g, adds_decay)
    if adds_decay:
        g = g + policy.weight_decay * x
    step, state, shared = _apply_rule(recipe, trace, policy, x, g)
    if shrinks:
        step = shrink(step, x, policy.lr, policy.weight_decay)

    stores = {Stream(name, True, True): value for name, value in state.items()}
    stores[Stream("out", False, True)] = x + step
    if policy.nonfinite != "propagate":
        largest = float(np.finfo(recipe.dtype).max)
        for number in trace.tuned_scalars(stores.values()):
            trace.require(abs(number) <= largest, TUNER_OVERFLOWS)
    trace.finish(stores, (shared, norm))


def _stand_in_policy(recipe: Recipe, trace: Trace) -> Any:
    form = recipe.form
    numbers = {name: trace.python(f"numbers[{i}]") for i, name in enumerate(form.numbers)}
    smallest = float(np.finfo(recipe.dtype).smallest_normal)
    for name, number in numbers.items():
        if getattr(fields_of(form.policy_type)[name].range, "guards_division", False):
            reason = f"{name} rounds to zero in {recipe.dtype}; it must be at least {smallest:.2g}"
            trace.require(number >= smallest, reason)
    return SimpleNamespace(**dict(form.switches), **numbers)


def _check_and_clip(
    recipe: Recipe, trace: Trace, policy: Any, x: Array, g: Array, adds_decay: bool
) -> tuple[Array, Any]:
    """Return the clipped gradient, and the norm that it had, if that was needed."""
    looks, clips = policy.nonfinite != "propagate", policy.clip_norm is not None
    if not (looks or clips):
        return g, None
    squares = looks and recipe.form.policy_type.squares_gradient
    # Asked for first, so that it shares the gradient's pass.
    decay_norm = policy.weight_decay * _norm(trace, x) if squares and adds_decay else 0
    norm = _norm(trace, g) if squares and not clips else _careful_norm(trace, g, clips)
    if looks:
        trace.require(norm < math.inf, BAD_GRADIENT)
    clipped_norm = norm
    if clips:
        factor = trace.call(_clip_factor, *trace.exchange("norm", [norm]), policy.clip_norm)
        # A tiny factor would lose its digits in float32.
        g = g * factor**0.5 * factor**0.5 if factor < 1e-30 else g * factor
        clipped_norm = norm * factor
    if squares:
        limit = math.sqrt(np.finfo(recipe.dtype).max)
        trace.require(clipped_norm + decay_norm <= limit, SQUARE_OVERFLOWS)
    return g, norm


def _norm(trace: Trace, array: Array) -> Any:
    return trace.local_sum(array * array) ** 0.5


def _careful_norm(trace: Trace, g: Array, mind_underflow: bool) -> Any:
    """The norm, even where the squares leave the dtype's range. That case takes more passes."""
    norm = _norm(trace, g)
    if norm == math.inf:
        unit = 2.0**64
    elif mind_underflow and norm < 1e-15:
        unit = 2.0**-64
    else:
        return norm
    g = g / unit
    size = trace.local_sum(abs(g))
    return _norm(trace, g / size) * size * unit if sys.float_info.min < size < math.inf else size


def _clip_factor(norm: float, limit: float) -> float:
    return 1.0 if norm <= limit else limit / norm


def _apply_rule(
    recipe: Recipe, trace: Trace, policy: Any, x: Array, g: Array
) -> tuple[Array, dict[str, Array], Any]:
    """Return the step, the state arrays that changed, and the next whole-model values."""
    rule = signature_of(recipe.form.policy_type)
    arrays = {name: trace.load(name, is_state=True) for name in rule.array_fields}
    shared = {name: trace.python(f"shared[{i}]") for i, name in enumerate(rule.shared_defaults)}
    step, state = recipe.form.policy_type.rule(
        x,
        g,
        rule.state_type(**arrays, **shared),
        trace.python("t"),
        **{name: getattr(policy, name) for name in rule.hyperparameters},
    )
    changed = {
        name: value if (value := getattr(state, name)) is x else _flushed(value, recipe.dtype)
        for name, before in arrays.items()
        if getattr(state, name) is not before
    }
    slots = "".join(f"{{{i}}}," for i in range(len(shared)))
    return step, changed, trace.python(f"({slots})", *(getattr(state, name) for name in shared))


def _flushed(value: Array, dtype: str) -> Array:
    """A decaying subnormal number never reaches zero, and slows some processors for good."""
    xp = array_namespace(value)
    return xp.where(abs(value) < np.finfo(dtype).smallest_normal, 0.0, value)
