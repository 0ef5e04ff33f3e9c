"""What is recorded: the step of one leaf, with the options in their order around the rule."""

import inspect
import math

from .._arrays.dtypes import part_dtype, precision
from .._arrays.errors import NonFiniteError
from .._arrays.types import Traced, cached
from .._policy.fields import fields_of
from .._policy.math import shrink
from .._policy.policy import rule_decays
from .._policy.signature import Setting
from .._tracing.graph import Level, kernel_nodes
from .._tracing.passes import Place, Stream
from .._tracing.program import Program
from .._tracing.standins import Scalar
from .._tracing.trace import Layout, Trace
from .checks import OUT
from .options import Options, Recipe
from .refusals import NotFinite, ParameterOverflows, SquareOverflows, TunerOverflows
from .rule import apply_rule, apply_wrapper, is_tuned
from .slopes import penalised, slope_for_rule, stopped_at_zero


def new_program(recipe: Recipe, has_several_cohorts: bool) -> Program:
    """It takes each group's numbers, and then the function's own inputs."""
    _, *inputs = inspect.signature(recipe.function).parameters

    def run(trace: Trace) -> object:
        options = Options(trace, recipe)
        return recipe.function(options, *map(trace.input, inputs))

    columns = *recipe.columns, Stream(Place.CALLER, OUT, part_dtype(recipe.dtype), is_written=True)
    layout = Layout(columns, precision(recipe.dtype), recipe.shown_dtype, has_several_cohorts)
    return Program(run, layout, ["numbers", *inputs])


program_for = cached(new_program)


def step_leaf(
    options: Options, values: Traced, share: Traced, elapsed: Traced, may_overflow: Traced
) -> tuple[Traced, Traced, Traced]:
    """Store the new x or, for `compute_step`, its change.

    `share` is a `Share` or None, `elapsed` counts the steps since the cohorts were formed, and the
    other inputs are the `State`'s.
    Return the next `values`, the gradient's norm, and the next `may_overflow`.
    """
    trace, policy = options.trace, options.policy
    trace.norm_overflow = SquareOverflows() if options.checks else None
    _refuse_what_the_dtype_cannot_hold(options)
    x, has_large_entries = options.exact_x(), options.has_large_entries()
    decaying = None if rule_decays(options.static.policy_type) else options.decaying(x)
    l2 = None if policy.decoupled_weight_decay else decaying

    # Before the rule.
    g, is_due = options.accumulated(share)
    g, norm = options.checked_and_clipped(options.descending(g), l2)
    if not is_due:
        return None, norm, may_overflow
    slope = slope_for_rule(options, x, penalised(options, x, g, l2))
    rules_x, g, rules_norm = options.in_rules_units(x, slope)

    t = options.cohort.steps + (elapsed + 1)
    step, state, next_values = apply_rule(options, rules_x, g, t, values)

    # After it.
    if decaying is not None and policy.decoupled_weight_decay:
        decaying = decaying if options.x_scale is None else decaying / options.x_scale
        step = shrink(step, decaying, policy.lr, policy.weight_decay)
    step = apply_wrapper(options, x, options.scaled(step), t)

    def hold(point: Traced) -> Traced:
        return options.projected(options.bounded(stopped_at_zero(options, x, slope, point)))

    iterate = new = hold(free := x + step)
    if (field := options.static.policy_type.offset_to_iterate) and new is not free:
        state = state._replace(**{field: options.confined(new, getattr(state, field), hold)})
        trace.store_state(field, options.flushed(getattr(state, field)))
    if offset := options.static.policy_type.offset_to_average:
        iterate = options.bounded(new + options.scaled(offset(state, policy)))
        trace.store_state("average", iterate)
    options.add_to_average(x, iterate, elapsed + 1)

    rounded = options.rounded(new)
    if options.is_narrow:
        if policy.state_dtype:
            rounded = options.rounded_at_random(new, options.dtype, t)
        else:
            trace.store_state("remainder", new - rounded)
        step = rounded - options.stored_x
    elif new is not free:
        step = options.xp.where(new == free, step, new - x)
    trace.store(OUT, options.change_within_bounds(step) if options.gives_change else rounded)
    size = norm if rules_norm is None else rules_norm
    may_overflow = options.checks and (_has_large_numbers(options, size) or may_overflow)
    if may_overflow or has_large_entries:
        trace.require(_stays_finite(options, rounded), ParameterOverflows(options.dtype))
    elif options.checks and policy.project is not None:
        error = NonFiniteError("the result of project is not finite. Nothing was changed.")
        refusal = NotFinite() if policy.nonfinite == "skip" else error
        trace.require(_stays_finite(options, rounded), refusal)
    return next_values, norm, may_overflow


def _stays_finite(options: Options, new: Traced) -> Traced:
    was_finite = abs(options.stored_x) < math.inf  # a mask is rightly infinite
    return options.trace.sum(options.xp.where(was_finite, 0 * new, 0.0)) < math.inf


def _has_large_numbers(options: Options, norm: Traced) -> bool:
    """Whether x might overflow. Looking doubles the work, so ordinary steps are spared it."""
    trace, policy = options.trace, options.policy
    nodes = kernel_nodes(trace.graph.stores.values())
    tuned = [Scalar(trace, n) for n in nodes if n.level <= Level.COHORT and is_tuned(n)]
    rate = policy.lr * options.lr_scale if isinstance(options.lr_scale, Scalar) else policy.lr
    size = rate * (1.0 + (norm + options.l1 if isinstance(options.l1, Scalar) else norm))
    if isinstance(options.x_scale, Scalar):
        size *= options.x_scale
    if tuned:  # a tuned rate is rightly large where gradients are small
        size += trace.pure(math.hypot, *tuned) * (1e-9 + norm)
    if trace.holds_for(all, size < math.sqrt(options.largest)):
        decay = policy.weight_decay
        return trace.holds_for(any, decay) and trace.holds_for(any, rate * decay > 1)
    for number in tuned:
        trace.require(abs(number) <= float(options.limits.max), TunerOverflows())
    return True


def _refuse_what_the_dtype_cannot_hold(options: Options) -> None:
    require, limits = options.trace.require, options.limits
    smallest, largest = float(limits.smallest_normal), float(limits.max)
    require(options.policy.lr <= largest, ValueError(f"lr is too large for {limits.dtype}"))
    if isinstance(unit := options.x_scale, Scalar):
        reason = f"x_scale is out of the range of {limits.dtype}"
        require(unit >= smallest, ValueError(reason))
        require(unit <= largest, ValueError(reason))
    for name, field in fields_of(options.static.policy_type).items():
        if (
            getattr(field.range, "guards_division", False)
            and Setting(name) in options.static.numbers
        ):
            reason = f"{name} rounds to zero in {limits.dtype}; use {smallest:.2g} or more"
            require(getattr(options.policy, name) >= smallest, ValueError(reason))
