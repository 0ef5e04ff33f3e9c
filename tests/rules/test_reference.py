"""Trajectories from other implementations. Each case in `reference/` names its source."""

import json
from pathlib import Path

import numpy as np
import pytest

import arrayopt as ao

from ..policies import MAKERS, PER_ARRAY_RULES, all_policies, call_rule, name_of
from ..ways import assert_close

DATA = {
    path.stem: json.loads(path.read_text())["cases"]
    for path in sorted((Path(__file__).parent / "reference").glob("*.json"))
}


def cases(rules, which=slice(None)):
    chosen = [(rule, case) for rule in sorted(rules) for case in DATA[rule][which]]
    return pytest.mark.parametrize(
        ("rule", "case"), chosen, ids=[f"{r}-{c['name']}" for r, c in chosen]
    )


every_case = cases(DATA)

DEFAULTS = json.loads((Path(__file__).parent / "defaults.json").read_text())
OPTION_DEFAULTS = {
    "maximize": False,
    "nonfinite": "raise",
    "accumulate": 1,
    "clip_value": None,
    "clip_norm": None,
    "l1": 0,
    "x_scale": 1,
    "lr_scale": 1,
    "bounds": None,
    "project": None,
    "average": None,
    "state_dtype": None,
    "groups": None,
    "weight_decay": 0.0,
    "decoupled_weight_decay": False,
}


def assert_follows(trajectory, case, **tolerance):
    for t, expected in case["expected"].items():
        assert_close(trajectory[int(t) - 1], np.array(expected), **tolerance)


def test_every_policy_has_reference_data_or_hand_values():
    assert MAKERS.keys() - DATA.keys() == {"DemonSGD", "DemonAdam", "Lookahead", "SGLD"}


@all_policies
def test_defaults(make):
    params = make().get_params(deep=False).items()
    found = {k: list(v) if isinstance(v, tuple) else v for k, v in params if k not in make.keywords}
    assert found == OPTION_DEFAULTS | DEFAULTS[name_of(make)]


@every_case
def test_one_array(way, rule, case):
    policy = getattr(ao, rule)(**case["kwargs"])
    run = way.start(policy, np.array(case["x0"]))
    for t, g in enumerate(np.array(case["grads"]), 1):
        result = run.step(g)
        if str(t) in case["expected"]:
            assert_close(result, np.array(case["expected"][str(t)]))
        if str(t) in case.get("expected_average", ()):
            assert_close(run.averaged(), np.array(case["expected_average"][str(t)]))
    assert str(t) in case["expected"]


@cases(DATA, slice(1))
def test_float32(way, rule, case):
    x0, grads = np.array(case["x0"], "float32"), np.array(case["grads"], "float32")
    trajectory = way.trajectory(getattr(ao, rule)(**case["kwargs"]), x0, grads)
    assert_follows(trajectory, case, rtol=2e-4, atol=2e-5)


@cases(DATA.keys() - PER_ARRAY_RULES, slice(-1, None))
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
        else:
            step, state = call_rule(policy, x, g, state, t)
        x += step
        trajectory.append(x.copy())
    assert_follows(trajectory, case)
