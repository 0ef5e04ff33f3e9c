"""Trajectories from other implementations. Each case in `reference/` names its source."""

import json
from pathlib import Path

import numpy as np
import pytest

import arrayopt as ao

from .policies import POLICIES, call_rule, every_policy
from .ways import assert_close

DATA = {
    path.stem: json.loads(path.read_text())["cases"]
    for path in sorted((Path(__file__).parent / "reference").glob("*.json"))
}
every_case = pytest.mark.parametrize(
    ("rule", "case"),
    [pytest.param(r, case, id=f"{r}-{case['name']}") for r in DATA for case in DATA[r]],
)

DEFAULTS = {
    "Adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6},
    "Padam": {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "partial": 0.25, "eps": 1e-8},
    "YellowFin": {
        "lr": 1.0, "decay": 0.999, "window_width": 20, "max_momentum": 0.96, "paper_rate": False
    },
    "RumaleYellowFin": {"lr": 0.01, "momentum": 0.9, "decay": 0.999, "window_width": 20},
    "SGD": {"lr": 0.001, "momentum": 0.0, "dampening": 0.0, "nesterov": False},
    "Adam": {"lr": 0.001, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False},
    "AdamW": {
        "lr": 0.001, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False,
        "weight_decay": 0.01, "decoupled_weight_decay": True,
    },
}  # fmt: skip
OPTION_DEFAULTS = {
    "maximize": False,
    "nonfinite": "raise",
    "accumulate": 1,
    "clip_value": None,
    "clip_norm": None,
    "lr_scale": 1,
    "bounds": None,
    "project": None,
    "average": None,
    "groups": None,
    "weight_decay": 0.0,
    "decoupled_weight_decay": False,
}


def assert_follows(trajectory, case, **tolerance):
    for t, expected in case["expected"].items():
        assert_close(trajectory[int(t) - 1], np.array(expected), **tolerance)


def test_every_policy_has_reference_data():
    assert {cls.__name__ for cls in POLICIES} == DATA.keys()


@every_policy
def test_defaults(policy_type):
    assert policy_type().get_params() == OPTION_DEFAULTS | DEFAULTS[policy_type.__name__]


@every_case
def test_one_array(way, rule, case):
    policy = getattr(ao, rule)(**case["kwargs"])
    assert_follows(way.trajectory(policy, np.array(case["x0"]), np.array(case["grads"])), case)


@every_case
def test_float32(way, rule, case):
    x0, grads = np.array(case["x0"], "float32"), np.array(case["grads"], "float32")
    trajectory = way.trajectory(getattr(ao, rule)(**case["kwargs"]), x0, grads)
    assert_follows(trajectory, case, rtol=2e-4, atol=2e-5)


@every_case
def test_cutting_the_model_into_ragged_arrays_changes_nothing(way, rule, case):
    def cut(vector):
        vector = np.array(vector)
        return {"a": vector[:2], "b": [vector[2:2], vector[2], vector[3:].reshape(1, 3)]}

    policy = getattr(ao, rule)(**case["kwargs"])
    trajectory = way.trajectory(policy, cut(case["x0"]), map(cut, case["grads"]))
    assert_follows([np.concatenate([x["a"], *x["b"]], axis=None) for x in trajectory], case)


@every_case
def test_bare_function(rule, case):
    policy, x = getattr(ao, rule)(**case["kwargs"]), np.array(case["x0"])
    state, trajectory = policy.init_state(x), []
    for t, g in enumerate(np.array(case["grads"]), 1):
        if rule == "AdamW":
            step, state = ao.rules.adamw(x, g, state, t, **case["kwargs"])
        elif policy.decoupled_weight_decay:
            step, state = call_rule(policy, x, g, state, t)
            step -= policy.lr * policy.weight_decay * x
        else:
            step, state = call_rule(policy, x, g + policy.weight_decay * x, state, t)
        x += step
        trajectory.append(x.copy())
    assert_follows(trajectory, case)
