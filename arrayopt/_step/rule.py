"""Calling a policy's rule on the stand-ins of its stored state, and storing what it returns."""

import math
from collections.abc import Collection
from typing import NamedTuple

from .._arrays.fields import Extent
from .._arrays.types import Traced
from .._policy.noise import call_rule
from .._policy.policy import Policy
from .._policy.settings import stored_fields, wrapper_field
from .._policy.signature import signature_of
from .._tracing.graph import Node, Pool, Scope, ancestors
from .._tracing.standins import Element, cannot_fuse
from .options import Options
from .refusals import TunerOverflows


class Applied(NamedTuple):
    step: Traced
    state: Traced
    values: Traced
    """The state's Python values by their keys, or None if it has none."""


def apply_rule(options: Options, x: Traced, g: Traced, leaf_t: Traced, values: Traced) -> Applied:
    trace, static = options.trace, options.static
    defaults = signature_of(static.policy_type.rule).scalar_defaults
    key = (options.first_cohort if static.spans_model else options.cohort).key
    stored = trace.item(values, key)
    t = trace.item(stored, -1) + 1 if static.spans_model else leaf_t
    scalars = {name: trace.item(stored, i) for i, name in enumerate(defaults)}
    step, state = _call(options, static.policy_type, options.policy, x, g, t, leaf_t, scalars)
    if not static.spans_model and any(map(_is_total, trace.graph.nodes)):
        cannot_fuse("totals behind so many branches", "call it before them")

    results = [getattr(state, name) for name in defaults]
    for value, default in zip(results, defaults.values(), strict=True):
        if options.checks and isinstance(default, float) and is_tuned(trace.node_of(value)):
            trace.require(abs(value) < math.inf, TunerOverflows())
    results += [t] if static.spans_model else []
    return Applied(step, state, trace.by_key(key, tuple(results)) if results else None)


def apply_wrapper(options: Options, x: Traced, step: Traced, t: Traced) -> Traced:
    if not (wrapper := options.static.wrapper_type):
        return step
    taken = signature_of(options.static.policy_type.rule).fields
    return _call(options, wrapper, options.wrapper, x, step, t, t, {}, taken)[0]


def _call(
    options: Options, policy_type: type[Policy], settings: object, x: Traced, g: Traced,
    t: Traced, leaf_t: Traced, scalars: dict[str, Traced], taken: Collection[str] = (),
) -> tuple[Traced, Traced]:  # fmt: skip
    trace, rule = options.trace, signature_of(policy_type.rule)
    fields = stored_fields(policy_type, getattr(settings, "state_dtype", None))
    names = {name: wrapper_field(name, taken) for name in fields}
    stored = {name: trace.load_state(names[name], field) for name, field in fields.items()}
    starts = {name: x for name, field in fields.items() if field.starts_at_x and leaf_t == 1}
    state = rule.state_type(**stored | starts, **scalars)
    keywords = {name: getattr(settings, name) for name in rule.hyperparameters}
    result = call_rule(policy_type.rule, x, g, state, t, keywords)
    if not isinstance(result, tuple) or len(result) != 2 or type(result[1]) is not type(state):
        raise TypeError(f"{rule.name} must return the step and a {type(state).__name__}")
    for name, field in fields.items():
        if (value := getattr(result[1], name)) is not stored[name]:
            if field.extent is Extent.ELEMENTS and isinstance(value, Element) and value is not x:
                value = options.flushed(value)
            if field.is_narrow:
                value = options.rounded_at_random(value, "bfloat16", leaf_t)
            trace.store_state(names[name], value, field)
    return result


def is_tuned(node: Node) -> bool:
    """Whether a rule has worked a value out from its `totals`."""
    return any(map(_is_total, ancestors([node])))


def _is_total(node: Node) -> bool:
    return isinstance(node.op, Pool) and node.op.scope is Scope.TUNER
