"""Different settings for different leaves."""

import copy
import dataclasses
import fnmatch
import io
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

import arrayopt as ao
from arrayopt._policy.patterns import Patterns

from ..policies import every_policy, random_run
from ..ways import FUSED, assert_close, assert_same


def model(value):
    return {"embed": value, "layers": [{"w": value, "bias": value}], "out_bias": value}


def test_the_first_match_wins_and_inherits_the_rest(way):
    groups = {"out*": {"lr": 2}, "*bias": {"weight_decay": 0}, "embed": {"frozen": True}}
    run = way.start(ao.SGD(lr=1, weight_decay=0.5, groups=groups), model(2.0))
    expected = {"embed": 2.0, "layers": [{"w": 0.0, "bias": 1.0}], "out_bias": -2.0}
    assert_same(run.step(model(1.0) | {"embed": np.nan}), expected)


def test_a_rate_for_one_step_reaches_the_groups_that_inherit_it(way):
    groups = {"0": {"lr_scale": 2}, "1": {"lr": 5}, "2": ao.SGD(lr=7)}
    run = way.start(ao.SGD(groups=groups), [0.0] * 4)
    assert_same(run.step([1.0] * 4, lr=1), [-2.0, -5.0, -7.0, -1.0])


@every_policy
def test_a_policy_replaces_the_rule_and_clipping_spans_both(way, make):
    x, grads = random_run(0, [(3,), (4,)], 6)
    inner = make(weight_decay=0)
    policy = ao.YellowFin(clip_norm=1, maximize=True, groups={"1": inner})
    clipped = [[-g / np.linalg.norm(np.concatenate(pair)) for g in pair] for pair in grads]
    expected = [
        FUSED.trajectory(rule, x[i], [pair[i] for pair in clipped])[-1]
        for i, rule in enumerate([ao.YellowFin(), inner])
    ]
    assert_close(way.trajectory(policy, x, grads)[-1], expected)


@every_policy
def test_per_array_options_do_not_split_a_rules_sums(way, make):
    x, grads = random_run(0, [(3,), (4,)], 6)
    run, whole = way.start(make(groups={"1": {"lr_scale": 0.5}}), x), ao.Optimizer(make())
    for g in grads:
        change = whole.compute_step(x, g)
        x = [x[0] + change[0], x[1] + 0.5 * change[1]]
        assert_close(run.step(g), x)


def test_the_finite_check_spans_every_group(way):
    run = way.start(ao.SGD(groups={"1": ao.Adam()}), [0.0, 0.0])
    with pytest.raises(ao.NonFiniteError, match=r"grads\['1'\]"):
        run.step([1.0, np.nan])
    assert_same(run.params, [0.0, 0.0])


def test_a_leaf_may_be_thawed(way):
    run = way.start(ao.Adam(lr=0.1, groups={"1": {"frozen": True}}), [0.0, 0.0])
    for _ in range(5):
        run.step([1.0, 1.0])
    assert run.state("1") == {}
    run.policy.groups["1"]["frozen"] = False
    assert_close(run.step([1.0, 1.0]), [-0.6, -0.1], 1e-7)


def test_a_frozen_leaf_need_not_be_writable():
    params = [np.zeros(1), np.broadcast_to(np.ones(()), 1), 3.0]
    opt = ao.Optimizer(ao.SGD(lr=1, groups={"[12]": {"frozen": True}}))
    for _ in range(2):
        opt.step(params, [[1], [1], None])
    assert_close(params, [-2, 1, 3])


def test_edits_inside_groups_take_effect_and_are_checked():
    opt, x = ao.Optimizer(ao.SGD(groups={"0": ao.SGD(lr=1), "1": {"lr": 1}})), np.zeros((2, 1))
    opt.step(list(x), [[1], [1]])
    opt.policy.groups["0"].lr = 2
    opt.step(list(x), [[1], [1]])
    opt.policy.groups["1"]["lr"] = -1
    with pytest.raises(ValueError, match=r"in groups\['1'\], lr=-1"):
        opt.step(list(x), [[1], [1]])
    assert x.tolist() == [[-3], [-2]]


def test_a_schedule_is_called_once_a_step():
    calls = []
    policy = ao.SGD(lr=lambda t: calls.append(t) or 1.0, groups={"0": {"weight_decay": 1}})
    FUSED.trajectory(policy, [0.0, 0.0], [[1.0, 1.0]] * 2)
    assert calls == [0, 1]


def test_a_pattern_that_matches_nothing(way):
    with pytest.raises(ValueError, match=r"groups\['bias'\] matches no leaf.*'layers/0/bias'"):
        way.start(ao.SGD(groups={"bias": {"lr": 1}}), model(0.0)).step(model(1.0))


@pytest.mark.parametrize(
    ("policy_type", "entry", "message"),
    [
        (ao.Adam, {"beta": 0.5}, "no field 'beta'"),
        (ao.Adam, {"frozen": "yes"}, "frozen='yes'"),
        (ao.Adam, {"clip_norm": 1}, "clip_norm spans the whole model"),
        (ao.Adam, ao.SGD(accumulate=2), "accumulate spans the whole model"),
        (ao.Adam, 0.1, "expected a policy"),
        (ao.YellowFin, {"lr": 0.1}, "use lr_scale"),
        (ao.RumaleYellowFin, {"decay": 0.1}, "use lr_scale"),
    ],
)
def test_bad_groups(policy_type, entry, message):
    with pytest.raises((TypeError, ValueError), match=rf"in groups\['w'\], .*{message}"):
        policy_type(groups={"w": entry})


def test_stats_name_a_groups_own_tuner():
    run = FUSED.start(ao.SGD(groups={"w": ao.YellowFin()}), {"w": 0.0, "b": 0.0})
    run.step({"w": 3.0, "b": 4.0})
    assert run.holder.stats.keys() == {"lr", "grad_norm", "w:tuned_lr", "w:momentum"}
    assert run.holder.stats["grad_norm"] == 5


def reloaded(policy):
    ao.save(file := io.BytesIO(), ao.Optimizer(policy))
    return ao.load(file)[0].policy


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        clone,
        reloaded,
        lambda policy: pickle.loads(pickle.dumps(policy)),
        lambda policy: eval(
            repr(policy), {"SGD": ao.SGD, "Lookahead": ao.Lookahead, "AdamW": ao.AdamW}
        ),
    ],
)
@pytest.mark.parametrize(
    ("explicit", "unset", "moves"),
    [
        (
            ao.SGD(maximize=True, groups={"0": ao.SGD(lr=1, maximize=False)}),
            ao.SGD(maximize=True, groups={"0": ao.SGD(lr=1)}),
            (0, 2),
        ),
        (
            ao.SGD(bounds=(0.5, None), groups={"0": ao.SGD(lr=1).set_params(bounds=None)}),
            ao.SGD(bounds=(0.5, None), groups={"0": ao.SGD(lr=1)}),
            (0, 0.5),
        ),
        (ao.Lookahead(ao.AdamW(lr=1), weight_decay=0), ao.Lookahead(ao.AdamW(lr=1)), (0, -0.01)),
    ],
)
def test_a_default_that_was_given_holds(duplicate, explicit, unset, moves):
    assert duplicate(explicit) == explicit != unset == duplicate(unset)
    results = [FUSED.start(duplicate(policy), [1.0]).step([1.0])[0] for policy in (explicit, unset)]
    assert_close(tuple(results), moves, atol=1e-7)


@pytest.mark.parametrize(
    "rebuild",
    [
        dataclasses.replace,
        lambda policy: type(policy)(**policy.get_params(deep=False)),
        lambda policy: policy.set_params(**policy.get_params(deep=False)),
    ],
)
def test_a_policy_rebuilt_from_all_its_fields_still_inherits(rebuild):
    policy = ao.SGD(maximize=True, clip_norm=9, groups={"0": rebuild(ao.SGD(lr=1))})
    assert FUSED.start(policy, [1.0]).step([1.0]) == [2]
    wrapped = ao.Lookahead(ao.AdamW(weight_decay=0.1))
    assert rebuild(copy.copy(wrapped)) == wrapped


def test_a_groups_policy_may_say_that_it_has_no_groups():
    assert FUSED.start(ao.SGD(groups={"0": ao.SGD(lr=1, groups=None)}), [1.0]).step([1.0]) == [0]


@given(st.lists(st.text("ab/*?[]!", max_size=5), unique=True), st.text("ab/[]", max_size=6))
@settings(max_examples=300)
def test_patterns_match_as_fnmatch_does(patterns, path):
    expected = [i for i, p in enumerate(patterns) if p == path or fnmatch.fnmatchcase(path, p)]
    assert Patterns(patterns).matching(path) == expected
