"""What is recorded: the step of one leaf, with the options in their order around the rule."""

import inspect
import math
from collections.abc import Collection

from .._arrays.dtypes import part_dtype, precision
from .._arrays.fields import Extent
from .._arrays.types import Traced, cached
from .._policy.fields import fields_of
from .._policy.math import shrink
from .._policy.policy import Policy, rule_decays
from .._policy.settings import wrapper_field
from .._policy.signature import Setting, signature_of
from .._tracing.graph import Level, Node, Pool, Scope, ancestors, kernel_nodes
from .._tracing.passes import Place, Stream
from .._tracing.program import Program
from .._tracing.standins import Element, Scalar, cannot_fuse
from .._tracing.trace import Layout, Trace
from .checks import OUT
from .options import Options, Recipe
from .refusals import ParameterOverflows, SquareOverflows, TunerOverflows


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
    options: Options, values: Traced, held: Traced, elapsed: Traced, is_wary: Traced
) -> tuple[Traced, Traced, Traced]:
    """Store the new x or, for `compute_step`, its change.

    Return the rule's next Python values by key, the gradient's norm, and the next `is_wary`.
    """
    trace, policy, form = options.trace, options.policy, options.recipe.family.form
    trace.norm_overflow = SquareOverflows() if options.checks else None
    _refuse_what_the_dtype_cannot_hold(options)
    x, large_entries = options.exact_x(), options.count_near_overflow()
    decaying = None if rule_decays(form.policy_type) else options.decaying(x)
    added = None if policy.decoupled_weight_decay else decaying

    g, is_due = options.accumulated(held)
    g, norm = options.checked_and_clipped(options.descending(g), added)
    if not is_due:
        return None, norm, is_wary
    if added is not None:
        g = g + policy.weight_decay * added
    t = options.cohort.steps + (steps := elapsed + 1)
    step, state, next_values = _apply_rule(options, x, g, t, values)
    if decaying is not added:
        step = shrink(step, decaying, policy.lr, policy.weight_decay)
    step = options.scaled(step)
    if form.wrapper_type:
        taken = signature_of(form.policy_type.rule).fields
        step, _ = _call(options, form.wrapper_type, vars(options.wrapper), x, step, t, t, {}, taken)

    iterate = new = options.projected(bounded := options.bounded(free := x + step))
    if offset := form.policy_type.offset_to_average:
        iterate = options.bounded(bounded + options.scaled(offset(state, policy)))
        trace.store_state("average", iterate)
    options.add_to_average(iterate, steps)
    rounded = options.rounded(new)
    if options.is_narrow:
        trace.store_state("remainder", new - rounded)
        step = rounded - options.stored_x
    elif new is not free:
        step = options.xp.where(new == free, step, new - x)
    trace.store(OUT, step if options.recipe.gives_change else rounded)
    if options.checks:
        is_wary = _has_large_numbers(options, norm) or is_wary
        if is_wary or large_entries:
            trace.require(
                trace.sum(0 * rounded) < math.inf, ParameterOverflows(options.recipe.dtype)
            )
    return next_values, norm, is_wary


def _has_large_numbers(options: Options, norm: Traced) -> bool:
    """Whether x might overflow. Looking doubles the work, so ordinary steps are spared it."""
    trace, policy = options.trace, options.policy
    nodes = kernel_nodes(trace.graph.stores.values())
    tuned = [Scalar(trace, n) for n in nodes if n.level <= Level.COHORT and _is_tuned(n)]
    rate = policy.lr if "lr_scale" in trace.columns else options.scaled(policy.lr)
    size = rate * (1.0 + norm)
    if tuned:  # a tuned rate is rightly large where gradients are small
        size += sum(map(abs, tuned[1:]), abs(tuned[0])) * (1e-9 + norm)
    if trace.holds_for(all, size < math.sqrt(options.largest)):
        return trace.holds_for(any, policy.weight_decay) and trace.holds_for(
            any, rate * policy.weight_decay > 1
        )
    for number in tuned:
        trace.require(abs(number) <= float(options.limits.max), TunerOverflows())
    return True


def _refuse_what_the_dtype_cannot_hold(options: Options) -> None:
    trace, policy, form, limits = (
        options.trace,
        options.policy,
        options.recipe.family.form,
        options.limits,
    )
    trace.require(policy.lr <= float(limits.max), ValueError(f"lr is too large for {limits.dtype}"))
    smallest = float(limits.smallest_normal)
    for name, field in fields_of(form.policy_type).items():
        if getattr(field.range, "guards_division", False) and Setting(name) in form.numbers:
            reason = f"{name} rounds to zero in {limits.dtype}; use {smallest:.2g} or more"
            trace.require(getattr(policy, name) >= smallest, ValueError(reason))


def _apply_rule(
    options: Options, x: Traced, g: Traced, own_t: Traced, values: Traced
) -> tuple[Traced, Traced, Traced]:
    """Return the step, the next state, and its Python values by their keys."""
    trace, policy_type, tuner = (
        options.trace,
        options.recipe.family.form.policy_type,
        options.recipe.family.tuner,
    )
    defaults = signature_of(policy_type.rule).scalar_defaults
    own = trace.item(values, key := tuner or options.cohort.key)
    t = trace.item(own, -1) + 1 if tuner else own_t
    scalars = {name: trace.item(own, i) for i, name in enumerate(defaults)}
    step, state = _call(options, policy_type, vars(options.policy), x, g, t, own_t, scalars)
    if not tuner and any(map(_is_total, trace.graph.nodes)):
        cannot_fuse("totals behind so many branches", "call it before them")

    results = [getattr(state, name) for name in defaults]
    for value, default in zip(results, defaults.values(), strict=True):
        if options.checks and isinstance(default, float) and _is_tuned(trace.node_of(value)):
            trace.require(abs(value) < math.inf, TunerOverflows())
    results += [t] if tuner else []
    return step, state, trace.by_key(key, tuple(results)) if results else None


def _call(
    options: Options, policy_type: type[Policy], settings: dict[str, Traced], x: Traced, g: Traced,
    t: Traced, own_t: Traced, scalars: dict[str, Traced], taken: Collection[str] = (),
) -> tuple[Traced, Traced]:  # fmt: skip
    """Call a rule on its stored arrays, and store those that it changes."""
    trace, rule = options.trace, signature_of(policy_type.rule)
    names = {name: wrapper_field(name, taken) for name in rule.fields}
    stored = {name: trace.load_state(names[name], field) for name, field in rule.fields.items()}
    starts = {name: x for name, field in rule.fields.items() if field.starts_at_x and own_t == 1}
    state = rule.state_type(**stored | starts, **scalars)
    result = policy_type.rule(
        x, g, state, t, **{name: settings[name] for name in rule.hyperparameters}
    )
    if not isinstance(result, tuple) or len(result) != 2 or type(result[1]) is not type(state):
        raise TypeError(f"{rule.name} must return the step and a {type(state).__name__}")
    for name, field in rule.fields.items():
        if (value := getattr(result[1], name)) is not stored[name]:
            may_decay = (
                field.extent is Extent.ELEMENTS and isinstance(value, Element) and value is not x
            )
            trace.store_state(names[name], options.flushed(value) if may_decay else value, field)
    return result


def _is_total(node: Node) -> bool:
    return isinstance(node.op, Pool) and node.op.scope is Scope.TUNER


def _is_tuned(node: Node) -> bool:
    return any(map(_is_total, ancestors([node])))
