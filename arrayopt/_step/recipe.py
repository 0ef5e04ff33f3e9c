"""The options, in their order around the rule. Each is written once, here, on stand-ins."""

import functools
import math
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from .._arrays.dtypes import precision
from .._arrays.types import Array, cached
from .._policy.fields import fields_of
from .._policy.math import Extent, shrink
from .._policy.policy import Policy, signature_of
from .._policy.settings import Form
from .._tracing.program import Program
from .._tracing.standins import Element
from .._tracing.trace import Trace

BAD_GRADIENT = "gradient"
SQUARE_OVERFLOWS = "square"
TUNER_OVERFLOWS = "tuner"

PARAMETERS = "numbers, t, scalars, held, averaged"
"""A step's numbers; the leaves' own count; the scalars of the rule's state, which for a rule that
spans the model end with its one count; how many gradients are already accumulated; and how many
iterates the average will then hold."""


class Recipe(NamedTuple):
    """All that a recorded step depends on."""

    form: Form
    columns: tuple[tuple[str, str], ...]
    """The real dtype in which each of the caller's arrays is stored. "g" may be missing."""
    narrowest: str
    """The dtype that the rule is shown, so that all its arrays reach the same conclusions."""
    gives_change: bool = False
    """Whether the result is the change to x, and not the new x."""
    is_sparse: bool = False

    @property
    def stored(self) -> str:
        return dict(self.columns)["x"]

    @property
    def dtype(self) -> str:
        return precision(self.stored)


def new_program(recipe: Recipe, after_projection: bool = False) -> Program:
    """A step's results are the next `scalars`, and the norm of its gradients or None."""

    def record(trace: Trace) -> None:
        trace.sparse_rule = recipe.is_sparse and recipe.form.policy_type
        step = _Step(recipe, trace)
        step.finish_projection() if after_projection else step.take()

    formats = dict(recipe.columns, out=recipe.stored)
    return Program(record, PARAMETERS, functools.partial(Trace, formats, recipe.narrowest))


program_for = cached(new_program)


class _Step:
    def __init__(self, recipe: Recipe, trace: Trace) -> None:
        self.recipe, self.trace, self.limits = recipe, trace, np.finfo(recipe.dtype)
        form = recipe.form
        numbers = {name: trace.python(f"numbers[{i}]") for i, name in enumerate(form.numbers)}
        arrays = {name: trace.load(name) for name in form.arrays}
        values = dict(form.switches) | numbers | arrays
        for name in sorted(name for name in values if "." in name):
            whole = name.partition(".")[0]
            values[whole] = (*values.get(whole, ()), values[name])
        self.policy: Any = SimpleNamespace(**values)
        self.extents: dict[str, Extent] = {}
        self.looks = self.policy.nonfinite != "propagate"
        trace.norm_overflow = SQUARE_OVERFLOWS if self.looks else None
        self.state: dict[str, Array] = {}
        self.stored_x = trace.load("x")
        self.xp = array_namespace(self.stored_x)

    def take(self) -> None:
        trace, policy = self.trace, self.policy
        self._refuse_what_the_dtype_cannot_hold()
        x = self._exact_x()
        form = self.recipe.form
        rule_decays = "weight_decay" in signature_of(form.policy_type).hyperparameters
        decays = not rule_decays and bool(policy.weight_decay)
        adds_decay = decays and not policy.decoupled_weight_decay

        g, is_due = self._mean_gradient()
        g, norm = self._check_and_clip(x, g, adds_decay)
        if not is_due:
            return trace.finish({}, self.state, {}, (trace.python("scalars"), norm))
        if adds_decay:
            g = g + policy.weight_decay * x
        step, state, scalars = self._apply_rule(form.policy_type, "", x, g)
        if decays and not adds_decay:
            step = shrink(step, x, policy.lr, policy.weight_decay)
        step = self._scaled(step)
        if form.wrapper_type:
            step = self._apply_rule(form.wrapper_type, "wrapper_", x, step)[0]
        out = self._move(x, step, state)

        for number in trace.tuned_scalars([out, *self.state.values()]) if self.looks else ():
            trace.require(abs(number) <= float(self.limits.max), TUNER_OVERFLOWS)
        trace.finish({"out": out}, self.state, self.extents, (scalars, norm))

    def finish_projection(self) -> None:
        """What comes after the user's `project`, which has changed the results."""
        projected = self.trace.load("out")
        if self.recipe.form.policy_type.offset_to_average is None:
            self._average(projected)
        out = {"out": projected - self.stored_x} if self.recipe.gives_change else {}
        self.trace.finish(out, self.state, {}, ())

    def _refuse_what_the_dtype_cannot_hold(self) -> None:
        smallest, form = float(self.limits.smallest_normal), self.recipe.form
        too_large = f"lr is too large for {self.limits.dtype}"
        self.trace.require(self.policy.lr <= float(self.limits.max), too_large)
        for name, field in fields_of(form.policy_type).items():
            if getattr(field.range, "guards_division", False) and name in form.numbers:
                reason = f"{name} rounds to zero in {self.limits.dtype}; use {smallest:.2g} or more"
                self.trace.require(getattr(self.policy, name) >= smallest, reason)

    def _round(self, value: Array) -> Array:
        return self.trace.apply(f"round_to_{self.recipe.stored}", value)

    def _exact_x(self) -> Array:
        """A 16-bit x with what rounding took from it, unless the caller has changed x since."""
        if self.recipe.stored == self.recipe.dtype:
            return self.stored_x
        exact = self.stored_x + self.trace.load_state("remainder")
        return self.xp.where(self._round(exact) == self.stored_x, exact, self.stored_x)

    def _mean_gradient(self) -> tuple[Array, bool]:
        """The mean of the gradients since the last step, and whether a step is due."""
        trace, held = self.trace, self.trace.python("held")
        terms: list[Array] = [trace.load_state("accumulated")] if held else []
        if "g" in dict(self.recipe.columns):
            terms.append(trace.load("g"))
        total = sum(terms[1:], terms[0])
        is_due = self.policy.accumulate == 1 or bool(held >= self.policy.accumulate - 1)
        if held or not is_due:
            self.state["accumulated"] = self.xp.zeros_like(total) if is_due else total
        mean = total / (held + 1) if held else total
        return -mean if self.policy.maximize else mean, is_due

    def _check_and_clip(self, x: Array, g: Array, adds_decay: bool) -> tuple[Array, Any]:
        """Return the clipped gradient, and its norm before `clip_norm`, if that was needed."""
        trace, policy, looks = self.trace, self.policy, self.looks
        if policy.clip_value is not None:
            if looks:  # clipping would hide an infinity
                trace.require(trace.local_sum(0 * g) < math.inf, BAD_GRADIENT)
            g = self._within(g, -policy.clip_value, policy.clip_value)
        clips = policy.clip_norm is not None
        if not (looks or clips):
            return g, None
        squares = looks and self.recipe.form.policy_type.squares_gradient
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
            bound = clipped_norm + decay_norm if adds_decay else clipped_norm
            trace.require(bound <= math.sqrt(self.limits.max), SQUARE_OVERFLOWS)
        return g, norm

    def _apply_rule(
        self, policy_type: type[Policy], prefix: str, x: Array, g: Array
    ) -> tuple[Array, Any, Any]:
        """Return the step, the next state and its scalars, and note the arrays that changed."""
        trace, rule = self.trace, signature_of(policy_type)
        stored = {name: trace.load_state(name, e) for name, e in rule.array_fields.items()}
        t = trace.python("t")
        starts = dict.fromkeys(rule.starts_at_x, x) if rule.starts_at_x and t == 1 else {}
        if rule.spans_model:
            t = trace.python("scalars[-1] + 1")
        scalars = {
            name: trace.python(f"scalars[{i}]") for i, name in enumerate(rule.scalar_defaults)
        }
        settings = {name: getattr(self.policy, prefix + name) for name in rule.hyperparameters}
        result = policy_type.rule(
            x, g, rule.state_type(**stored | starts, **scalars), t, **settings
        )
        if (
            not isinstance(result, tuple)
            or len(result) != 2
            or type(result[1]) is not rule.state_type
        ):
            raise TypeError(f"{rule.name} must return the step and a {rule.state_type.__name__}")
        step, state = result

        self.extents |= rule.array_fields
        for name, before in stored.items():
            if (value := getattr(state, name)) is not before:
                is_flushed = value is not x and rule.array_fields[name] is Extent.ELEMENTS
                self.state[name] = self._flushed(value) if is_flushed else value
        values = [getattr(state, name) for name in scalars]
        for value, default in zip(values, rule.scalar_defaults.values(), strict=True):
            if self.looks and isinstance(default, float) and trace.is_tuned(value):
                trace.require(abs(value) < math.inf, TUNER_OVERFLOWS)
        values += [t] if rule.spans_model else []
        slots = "".join(f"{{{i}}}," for i in range(len(values)))
        return step, state, trace.python(f"({slots})", *values)

    def _flushed(self, value: Array) -> Array:
        """A decaying subnormal number never reaches zero, and slows some processors for good."""
        if not isinstance(value, Element):
            return value
        return self.xp.where(abs(value) < self.limits.smallest_normal, 0.0, value)

    def _scaled(self, change: Array) -> Array:
        scale = self.policy.lr_scale
        return scale * change if "lr_scale" in self.recipe.form.arrays or scale != 1 else change

    def _move(self, x: Array, step: Array, state: Any) -> Array:
        """Take the step within the bounds, and return what the caller is given."""
        xp, policy, recipe = self.xp, self.policy, self.recipe
        free = x + step
        new = self._within(free, policy.low, policy.high)
        if offset := recipe.form.policy_type.offset_to_average:
            own = new + self._scaled(offset(state, policy))
            self.state["average"] = own = self._within(own, policy.low, policy.high)
            self._average(own)
        elif not policy.project:
            self._average(new)
        if recipe.stored != recipe.dtype:
            rounded = self._round(new)
            self.state["remainder"] = new - rounded
            new, step = rounded, rounded - self.stored_x
        elif new is not free:
            step = xp.where(new == free, step, new - x)
        return step if recipe.gives_change and not policy.project else new

    def _within(self, value: Array, low: Any, high: Any) -> Array:
        """Limits are never NaN, so this needs fewer instructions than `maximum` does."""
        value = value if low is None else self.xp.where(value < low, low, value)
        return value if high is None else self.xp.where(value > high, high, value)

    def _average(self, iterate: Array) -> None:
        if (decay := self.policy.average) is None:
            return
        count = self.trace.python("averaged")
        average: Array = self.trace.load_state("average")
        weight = 1 / count if isinstance(decay, str) else (1 - decay) / (1 - decay**count)
        self.state["average"] = self._flushed(average + weight * (iterate - average))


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
