"""Policies as values: checks, printing, copying and scikit-learn's protocol."""

import copy
import pickle

import numpy as np
import pytest
from sklearn.base import clone

import arrayopt as ao

from .policies import every_policy, random_run, rule_fields
from .ways import FUSED


@pytest.mark.parametrize(
    ("policy_type", "name", "value", "allowed"),
    [
        (ao.Adadelta, "rho", 1.5, r"\[0, 1\]"),
        (ao.Adadelta, "eps", 0, r"\(0, inf\)"),
        (ao.Padam, "partial", 0.6, r"\[0, 0.5\]"),
        (ao.Padam, "beta1", 1, r"\[0, 1\)"),
        (ao.Adam, "lr", -0.1, r"\[0, inf\)"),
        (ao.Adam, "lr", np.nan, r"\[0, inf\)"),
        (ao.Adam, "lr", np.inf, r"\[0, inf\)"),
        (ao.Adam, "lr", "0.1", "a number"),
        (ao.Adam, "lr", None, "a number"),
        (ao.Adam, "lr", True, "a number"),
        (ao.Adam, "lr", np.ones(2), "a number"),
        (ao.Adam, "amsgrad", "False", "False or True"),
        (ao.SGD, "clip_norm", 0, r"\(0, inf\]"),
        (ao.SGD, "nonfinite", "ignore", "'raise' or 'skip' or 'propagate'"),
        (ao.YellowFin, "window_width", 0, "an integer, 1 or more"),
        (ao.YellowFin, "window_width", 2.5, "an integer"),
    ],
)
def test_bad_values_are_refused_everywhere(policy_type, name, value, allowed):
    policy = policy_type()
    for attempt in (
        lambda: policy_type(**{name: value}),
        lambda: setattr(policy, name, value),
        lambda: policy.set_params(weight_decay=0.5, **{name: value}),
    ):
        with pytest.raises((TypeError, ValueError), match=f"{name}=.*{allowed}") as error:
            attempt()
        assert repr(value) in str(error.value)
    assert policy == policy_type()


def test_unknown_names():
    with pytest.raises(TypeError, match="beta"):
        ao.Adam(beta=0.5)
    with pytest.raises(ValueError, match="no field 'weight_dacay'; did you mean 'weight_decay'"):
        ao.Adam().weight_dacay = 0.5
    with pytest.raises(ValueError, match="cannot set 'lr__peak'"):
        ao.Adam().set_params(lr__peak=0.5)


def test_fields_that_do_not_fit_together():
    with pytest.raises(ValueError, match="nesterov=True needs momentum"):
        ao.SGD(nesterov=True)
    policy = ao.SGD().set_params(nesterov=True, momentum=0.9)
    with pytest.raises(ValueError, match=r"dampening=0\.1"):
        policy.dampening = 0.1
    assert policy == ao.SGD(nesterov=True, momentum=0.9)


def test_repr_shows_what_differs_from_the_defaults():
    assert repr(ao.AdamW()) == "AdamW()"
    assert repr(ao.Padam(clip_norm=1, lr=0.1)) == "Padam(lr=0.1, clip_norm=1)"


@every_policy
def test_copies_are_equal_and_separate(policy_type):
    lr = np.float64(0.25)
    policy = policy_type(lr=lr)
    ao.update(policy, 1.0, 1.0, ao.init(policy, 1.0))
    assert policy.get_params()["lr"] is lr
    for twin in (
        copy.copy(policy),
        copy.deepcopy(policy),
        pickle.loads(pickle.dumps(policy)),
        clone(policy),
        ao.Optimizer(policy).policy,
    ):
        assert twin == policy
        assert twin.set_params(lr=0.5) is twin
        assert twin != policy


@every_policy
def test_every_field_changes_the_trajectory(policy_type):
    x, grads = random_run(0, [(5,)], 30)
    grads[0][0] *= 10
    base = policy_type(weight_decay=0.1)
    if policy_type is ao.SGD:
        base.momentum = 0.5
    expected = FUSED.trajectory(base, x, grads)[-1]
    for name in (*rule_fields(policy_type), "weight_decay", "decoupled_weight_decay", "clip_norm"):
        value = getattr(base, name)
        changed = not value if isinstance(value, bool) else 3 if isinstance(value, int) else 0.05
        result = FUSED.trajectory(clone(base).set_params(**{name: changed}), x, grads)[-1]
        assert not np.allclose(result, expected, rtol=1e-9, atol=0), name
