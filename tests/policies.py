"""The table of policies, and Hypothesis strategies that read their fields' annotations."""

import inspect

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import arrayopt as ao
from arrayopt._fields import fields_of
from arrayopt._ranges import Choice, Integers

POLICIES = [
    getattr(ao, name) for name in ao.rules.__all__ if inspect.isclass(getattr(ao.rules, name))
]
every_policy = pytest.mark.parametrize("policy_type", POLICIES, ids=lambda cls: cls.__name__)
both_floats = pytest.mark.parametrize("dtype", ["float32", "float64"])


def rule_fields(policy_type):
    parameters = inspect.signature(policy_type.rule).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]


def call_rule(policy, x, g, state, t):
    """The bare update function, with the policy's settings."""
    settings = {name: getattr(policy, name) for name in rule_fields(type(policy))}
    return policy.rule(x, g, state, t, **settings)


def values(field):
    allowed = field.range
    if isinstance(allowed, Choice):
        return st.sampled_from(allowed.options)
    if isinstance(allowed, Integers):
        return st.integers(allowed.low, allowed.low + 4)
    low, high = max(allowed.low, 1e-8), min(allowed.high, 1) * 0.99
    ends = [
        end
        for end, bracket in zip((allowed.low, allowed.high), allowed.ends, strict=True)
        if bracket in "[]" and np.isfinite(end)
    ]
    return st.floats(low, high) | st.sampled_from([field.default, *ends])


@st.composite
def policies(draw, policy_type, options=()):
    """A policy with its rule's own fields, and any of `options`, anywhere in their ranges."""
    fields = fields_of(policy_type)
    chosen = {name: draw(values(fields[name])) for name in (*rule_fields(policy_type), *options)}
    try:
        return policy_type(**{"weight_decay": 0.0} | chosen)
    except ValueError:  # the fields do not fit together
        assume(False)


def random_run(seed, shapes, steps, dtype="float64"):
    """Starting parameters, and gradients for each step."""
    rng = np.random.default_rng(seed)
    x, *grads = (
        [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]
        for _ in range(steps + 1)
    )
    return x, grads
