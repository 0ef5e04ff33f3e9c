"""The table of policies, and a Hypothesis strategy that varies their fields."""

import functools
import inspect

import numpy as np
import pytest
from hypothesis import strategies as st

import arrayopt as ao
from arrayopt._policy.signature import signature_of
from arrayopt.testing import vary

REQUIRED = {
    "DemonSGD": {"total_steps": 50},
    "DemonAdam": {"total_steps": 50},
    "Lookahead": {"policy": ao.Adam(lr=0.01)},
}
MAKERS = {
    name: functools.partial(getattr(ao, name), **REQUIRED.get(name, {}))
    for name in ao.rules.__all__
    if inspect.isclass(getattr(ao, name, None))
}
"""For each policy, a function that makes it from any settings."""

POLICIES = [
    make for name, make in MAKERS.items() if name not in ("Muon", "SOAP", "SGLD", "Lookahead")
]
"""Muon takes only matrices, SOAP's first step is zero, SGLD never rests, and Lookahead has no rate.
test_catalogue.py, test_soap.py and test_noise.py have their versions."""
PER_ARRAY_RULES = {"LAMB", "LARS", "NovoGrad", "Adafactor", "Muon", "SOAP"}
REPRESENTATIVES = {"Adadelta", "Padam", "YellowFin", "NovoGrad", "Adafactor"}
"""Between them they use all of the engine. See conftest.py."""


def name_of(make):
    return make.func.__name__


every_policy = pytest.mark.parametrize("make", POLICIES, ids=name_of)
all_policies = pytest.mark.parametrize("make", MAKERS.values(), ids=name_of)
both_floats = pytest.mark.parametrize("dtype", ["float32", "float64"])


def owns_decay(policy):
    return "weight_decay" in signature_of(type(policy).rule).hyperparameters


def call_rule(policy, x, g, state, t):
    """The bare update function, with the policy's settings, and its decay where that belongs."""
    settings = {
        name: getattr(policy, name) for name in signature_of(type(policy).rule).hyperparameters
    }
    if owns_decay(policy) or not policy.weight_decay:
        return policy.rule(x, g, state, t, **settings)
    if not policy.decoupled_weight_decay:
        return policy.rule(x, g + policy.weight_decay * x, state, t, **settings)
    step, state = policy.rule(x, g, state, t, **settings)
    return step - float(policy.lr) * policy.weight_decay * x, state


def policies(make, options=()):
    """A policy with its rule's own fields, and any of `options`, anywhere in their ranges."""
    return st.randoms(use_true_random=False).map(lambda source: vary(make(), source, options))


def random_run(seed, shapes, steps, dtype="float64"):
    """Starting parameters, and gradients for each step."""
    rng = np.random.default_rng(seed)
    x, *grads = (
        [np.asarray(rng.standard_normal(shape), dtype) for shape in shapes]
        for _ in range(steps + 1)
    )
    return x, grads
