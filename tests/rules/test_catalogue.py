"""Every rule on a real problem, and the rules that the general tests cannot cover."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.datasets import load_digits

import arrayopt as ao
from arrayopt.testing import bare_trajectory, check_policy

from ..policies import MAKERS, all_policies, name_of, random_run
from ..ways import FUSED, assert_close, assert_same

X, y = load_digits(return_X_y=True)
X = np.c_[X / 16, np.ones(len(X))].astype("f4")

TRAINING_SETTINGS = {
    **{name: {"lr": 0.3} for name in ("SGD", "QHSGD", "Adagrad")},
    "FTML": {"lr": 0.01},
    "LAMB": {"lr": 0.01},
    "AdaSqrt": {"lr": 0.01, "eps": 1e-3},
    "DemonSGD": {"lr": 0.1, "total_steps": 1000},
    "DemonAdam": {"total_steps": 1000},
    "LARS": {"trust_coefficient": 0.01},
    "Lion": {"lr": 0.003},
    "SGLD": {"lr": 0.3, "temperature": 1 / len(y)},
    "Muon": {"lr": 0.02},
}
"""Where the defaults, which are those of large networks, are too slow for 1,000 steps."""


@all_policies
def test_trains_softmax_regression_on_the_digits(make):
    rng, opt = (
        np.random.default_rng(0),
        ao.Optimizer(make(**TRAINING_SETTINGS.get(name_of(make), {}))),
    )
    w = rng.normal(0, 0.1, (X.shape[1], 10)).astype("f4")
    for _ in range(1000):
        batch = slice(None) if name_of(make) in ("Rprop", "FIRE") else rng.integers(len(y), size=64)
        error = softmax(X[batch] @ w, axis=1) - np.eye(10, dtype="f4")[y[batch]]
        opt.step(w, X[batch].T @ error / len(error))
    assert np.mean((X @ w).argmax(axis=1) == y) > 0.88


@all_policies
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32))
def test_check_policy(make, seed):
    check_policy(make(), seed=seed, variations=2)


def test_demon_by_hand(way):
    # β is 1/2, 1/3 and then 0.
    sgd = ao.DemonSGD(lr=1, momentum=0.5, total_steps=2)
    assert_close(way.trajectory(sgd, 0.0, [3.0] * 4), [-3, -7, -10, -13])
    adam = ao.DemonAdam(lr=1, momentum=0.5, total_steps=2, beta2=0.5, eps=0.25)
    first = 3 / (4.5 + 0.25) ** 0.5
    assert_close(way.trajectory(adam, 0.0, [3.0] * 2), [-first, -first - 4 / 7**0.5])


def test_lookahead_by_hand(way):
    policy = ao.Lookahead(ao.SGD(lr=1), 2, 0.25)
    assert_close(way.trajectory(policy, 8.0, [1.0, 3.0, 2.0, 6.0]), [7, 7, 5, 5])


def test_lookahead_takes_options_from_either_side_and_follows_its_inner_policy(way):
    policy = ao.Lookahead(ao.SGD(lr=1, maximize=True), period=2, groups={"1": {"lr_scale": 2}})
    run = way.start(policy, [0.0, 0.0])
    run.step([1.0, 1.0])
    run.policy.set_params(policy__lr=3)
    assert_close(run.step([1.0, 1.0]), [2, 4])
    with pytest.raises(ValueError, match="clip_norm is set on both"):
        ao.Lookahead(ao.SGD(clip_norm=1), clip_norm=2)
    with pytest.raises(ValueError, match="cannot hold a Lookahead"):
        ao.Lookahead(policy)


def test_lookahead_around_a_tuner_in_a_group(way):
    x, grads = random_run(0, [(3,), (4,)], 7)
    inner = ao.Lookahead(ao.YellowFin(), period=3)
    *_, expected = bare_trajectory(inner, x[1], [g[1] for g in grads])
    assert_close(way.trajectory(ao.SGD(groups={"1": inner}), x, grads)[-1][1], expected)


def test_a_wide_matrix_under_muon_is_a_tall_one_transposed(way):
    [x], grads = random_run(0, [(5, 3)], 4)
    policy = ao.Muon(lr=0.1, adjust_lr_fn="match_rms_adamw")
    tall = way.trajectory(policy, x, [g for [g] in grads])[-1]
    assert_close(way.trajectory(policy, x.T, [g.T for [g] in grads])[-1], tall.T)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_adafactor_follows_its_equations_however_its_factors_are_held(way, dtype):
    shapes = [(70, 300), (2, 3, 21, 131), (2, 9001), (6000, 3), (5, 4), (5, 4), (17001,)]
    x, grads = random_run(0, shapes, 2, dtype)
    grads[0][0][3], grads[0][0][:, 5] = 0, 0
    reached = way.trajectory(ao.Adafactor(eps=(1e-7, 1e-3)), x, grads)[-1]
    for i, (point, rows, columns) in enumerate((each.astype(float), 0, 0) for each in x):
        for t, g in enumerate((each[i].astype(float) for each in grads), 1):
            is_matrix, weight = g.ndim > 1, t**-0.8
            rows += weight * (((g * g).mean(-1, keepdims=True) if is_matrix else g * g) - rows)
            if is_matrix:
                columns += weight * ((g * g).mean(-2, keepdims=True) - columns)
            v = rows * columns / rows.mean(-2, keepdims=True) if is_matrix else rows
            u = g / np.sqrt(np.maximum(v, 1e-14))
            point -= 0.01 * np.mean(point**2) ** 0.5 * u / max(1, np.mean(u**2) ** 0.5)
        assert_close(reached[i], point, 0, 1e-6 if dtype == "float32" else 1e-12)


def test_muon_with_many_cubic_steps_gives_the_polar_factor():
    [g], _ = random_run(0, [(3, 5)], 0)
    u, _, vt = np.linalg.svd(g, full_matrices=False)
    policy = ao.Muon(lr=1, ns_coefficients=(1.5, -0.5, 0), ns_steps=40)
    assert_close(FUSED.start(policy, 0 * g).step(g), -u @ vt)


def test_muon_steps_filters_as_a_matrix_with_a_row_for_each(way):
    [x], grads = random_run(0, [(4, 3, 2, 2)], 3)
    flat = way.trajectory(ao.Muon(lr=0.1), x.reshape(4, 12), [g.reshape(4, 12) for [g] in grads])
    filters = way.trajectory(ao.Muon(lr=0.1), np.asfortranarray(x), [g for [g] in grads])
    assert_close(filters[-1].reshape(4, 12), flat[-1])


@pytest.mark.parametrize("leaf", [np.ones(3), np.ones(())], ids=np.ndim)
def test_muon_points_to_groups_for_what_is_not_a_matrix(way, leaf):
    params = {"a": np.ones((2, 2)), "b": leaf}
    run = way.start(ao.Muon(), params)
    with pytest.raises(ValueError, match=r"params\['b'\]: Muon steps only matrices.*groups="):
        run.step(params)
    assert_same(run.params, params)


@pytest.mark.parametrize(
    "make", [MAKERS[name] for name in ("Muon", "SOAP", "Lookahead")], ids=name_of
)
def test_hard_cases_on_matrices(make, tmp_path):
    [x], grads = random_run(0, [(4, 3)], 6, "f2")
    expected = FUSED.trajectory(make(), x.astype("f4"), [g for [g] in grads])[-1]
    buffer, opt = np.zeros((3, 8), "f2"), ao.Optimizer(make())
    strided = buffer[:, ::2].T
    strided[...] = x
    for [g] in grads:
        with pytest.raises(ao.NonFiniteError):
            opt.step(strided, np.full(x.shape, 2e19))
        with pytest.raises(ValueError, match="share memory"):
            ao.Optimizer(make()).step([strided, strided], [g, g])
        ao.save(tmp_path / "run", opt)
        opt, _ = ao.load(tmp_path / "run")
        opt.step(strided, g)
    assert_same(strided, expected.astype("f2"))


def test_every_field_of_muon_and_lookahead_matters():
    [x], grads = random_run(0, [(4, 3)], 6)
    base = {"policy__lr": 0.1}
    changes = {"period": 2, "alpha": 0.1, "policy__momentum": 0.1, "policy__nesterov": False}
    changes |= {"policy__ns_coefficients": (1.5, -0.5, 0), "policy__ns_steps": 2, "policy__eps": 9}
    changes |= {"policy__adjust_lr_fn": "match_rms_adamw", "policy__weight_decay": 0}
    results = {
        FUSED.trajectory(ao.Lookahead(ao.Muon()).set_params(**base, **change), [x], grads)[-1][
            0
        ].tobytes()
        for change in [{}, *({name: value} for name, value in changes.items())]
    }
    assert len(results) == len(changes) + 1


def test_swats_switches_to_sgd_and_still_follows_the_rate(way):
    run = way.start(ao.SWATS(lr=0.1, beta1=0.5, eps=1e-6), 0.0)
    run.step(2.0)
    before = run.step(2.0)  # Adam's steps are 0.1, which SGD would take at the rate 0.05
    assert run.holder.stats["switched"]
    assert_close(run.step(2.0) - before, -0.5 * 0.05 * 2, 1e-5)
    assert_same(run.params, run.step(2.0, lr=0))


@pytest.mark.parametrize("rule", [ao.Rprop, ao.AdaBound, ao.AMSBound])
def test_a_changed_rate_scales_the_step_by_its_ratio_to_the_first(rule):
    x, grads = random_run(0, [(4,)], 4)
    steady, changing = ao.Optimizer(rule(lr=0.01)), ao.Optimizer(rule())
    for g, ratio in zip(grads, [1, 0.5, 0, 3], strict=True):
        [expected] = steady.compute_step(x, g)
        assert_close(changing.compute_step(x, g, lr=0.01 * ratio), [ratio * expected])


@pytest.mark.parametrize("rule", [ao.NAdam, ao.Rprop, ao.AdaBound, ao.ScheduleFreeAdamW])
def test_a_rule_with_scalars_but_no_sums_keeps_them_for_each_leaf(way, rule):
    x, grads = random_run(0, [(2,)] * 3, 6)
    grads[0][1] = grads[1][1] = grads[3][2] = None
    result = way.trajectory(rule(groups={"2": {"lr": 0.05}}), x, grads)[-1]
    for i, policy in enumerate([rule(), rule(), rule(lr=0.05)]):
        own = [g[i] for g in grads if g[i] is not None]
        assert_close(result[i], FUSED.trajectory(policy, x[i], own)[-1])


@pytest.mark.parametrize("rule", [ao.Prodigy, ao.DoG, ao.SWATS, ao.WNGrad, ao.FIRE])
def test_a_rule_with_sums_has_one_count(way, rule):
    x, grads = random_run(0, [(2,)] * 2, 6)
    for g in grads[:3]:
        g[1] = np.zeros(2)
    x[1] *= rule is not ao.DoG  # DoG's first distance includes the norm of every leaf that moves
    expected = FUSED.trajectory(rule(), x, grads)[-1]
    for g in grads[:3]:
        g[1] = None
    assert_close(way.trajectory(rule(), x, grads)[-1], expected)


def test_state_that_is_not_for_each_element():
    x, opt = {"w": np.ones((4, 3))}, ao.Optimizer(ao.NovoGrad())
    opt.step(x, {"w": np.ones((4, 3))})
    opt.map_state("w", lambda array: array[:2])
    assert (opt.state["w"].m.shape, opt.state["w"].v) == ((2, 3), pytest.approx(12))
    opt = ao.Optimizer(ao.Adafactor())
    opt.step(x, {"w": np.ones((4, 3))})
    assert (opt.state["w"].rows.shape, opt.state["w"].columns.shape) == ((4, 1), (1, 3))
    with pytest.raises(ValueError, match="not kept for each element; use reset"):
        opt.map_state("w", np.transpose)
