"""Policies as values: checks, printing, copying and scikit-learn's protocol."""

import contextlib
import copy
import pickle

import numpy as np
import pytest
from sklearn.base import clone

import arrayopt as ao

from ..policies import REPRESENTATIVES, every_policy, name_of, owns_decay, random_run
from ..ways import FUSED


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
        (ao.SGD, "accumulate", 0, "an integer, 1 or more"),
        (ao.SGD, "lr_scale", -1, "or an array of them"),
        (ao.SGD, "average", 1, r"\(0, 1\) or 'uniform'"),
        (ao.SGD, "average", "ema", "'uniform'"),
        (ao.SGD, "bounds", (1, 0), "low ≤ high"),
        (ao.SGD, "bounds", (np.array([0, 2]), 1), "low ≤ high"),
        (ao.SGD, "bounds", [(0, 1), (0, 1)], "as in SciPy"),
        (ao.SGD, "bounds", 1, "low, high"),
        (ao.SGD, "project", 1, "a function"),
        (ao.SGD, "groups", ["bias"], "a dict"),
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
def test_copies_are_equal_and_separate(make):
    lr = np.float64(0.25)
    policy = make(lr=lr)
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


OTHER_VALUES = {
    "nonfinite": "skip",
    "bounds": (-0.1, 0.1),
    "project": ao.projections.Ball(0.1),
    "x_scale": np.arange(1, 6),
    "groups": {"0": {"frozen": True}},
    "beta2_decay": -0.3,
    "d": 1.5,
    "f_inc": 1.5,
    "max_growth": 1.0,
    "step_sizes": (0.02, 0.03),
}
# See test_all_options_together.
CROSSED_WITH_EVERY_RULE = {
    "maximize", "accumulate", "clip_value", "clip_norm", "l1", "x_scale", "lr_scale", "bounds",
    "project",
}  # fmt: skip
NEEDED_TO_MATTER = {
    "AdaSqrt": {"eps": 0.1},  # without which it has the units of x
    "FIRE": {"n_min": 0, "f_dec": 0.99},
    "SGD": {"momentum": 0.5},
    "Prodigy": {"d0": 0.01, "d_coef": 20},
    "Rprop": {"weight_decay": 5},
    "ScheduleFreeAdamW": {"warmup_steps": 9},
}


@every_policy
def test_every_field_changes_the_outcome(make):
    x, grads = random_run(0, [(5,)], 30)
    grads[0][0] *= 10

    def outcome(policy):
        run = FUSED.start(policy, x)
        for g in grads:
            run.step(g)
        with contextlib.suppress(ao.NonFiniteError):
            run.step([np.full(5, np.nan)])
        return [*run.params[0], *run.averaged()[0], run.holder.skipped]

    base = make(weight_decay=0.1, average=0.5)
    base.set_params(**NEEDED_TO_MATTER.get(name_of(make), {}))
    unchanged = outcome(base)
    for name, value in base.get_params().items():
        if name == "state_dtype":  # which needs float32; see test_narrow_state.py
            continue
        if name in CROSSED_WITH_EVERY_RULE and name_of(make) not in REPRESENTATIVES:
            continue
        other = not value if isinstance(value, bool) else 3 if isinstance(value, int) else 0.05
        other = tuple(0.9 * (v or 1) for v in value) if isinstance(value, tuple) else other
        if name == "decoupled_weight_decay" and owns_decay(base):
            with pytest.raises(ValueError, match="decay is part of the rule"):
                base.decoupled_weight_decay = True
            continue
        changed = clone(base).set_params(**{name: OTHER_VALUES.get(name, other)})
        assert not np.allclose(outcome(changed), unchanged, rtol=1e-9, atol=0), name


def test_policies_with_arrays_and_groups_are_values_too():
    policy = ao.Adam(
        lr=ao.schedules.Cosine(0.1, 10),
        bounds=(np.zeros(2), None),
        groups={"a": {"lr_scale": np.ones(2)}, "b": ao.SGD()},
    )
    assert repr(policy).startswith("Adam(lr=Cosine(peak=0.1, steps=10), bounds=(array([0., 0.])")
    for twin in (clone(policy), pickle.loads(pickle.dumps(policy)), ao.Optimizer(policy).policy):
        for edit in (
            lambda p: p.set_params(lr__peak=p.get_params()["lr__peak"] * 2),
            lambda p: p.groups["a"]["lr_scale"].fill(3),
            lambda p: p.groups["b"].set_params(lr=3),
        ):
            edited = ao.Optimizer(twin).policy
            edit(edited)
            assert edited != twin == policy


def test_a_bound_method_keeps_its_object():
    class Estimator:
        rate = 1.0

        def schedule(self, t):
            return self.rate

    estimator = Estimator()
    opt = ao.Optimizer(ao.SGD(lr=estimator.schedule))
    estimator.rate = 2.0
    assert opt.step(np.zeros(()), 1.0) == -2
