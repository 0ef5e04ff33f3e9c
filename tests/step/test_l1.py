"""The option `l1`, against scikit-learn's Lasso and soft thresholding."""

import numpy as np
import pytest
from sklearn.linear_model import ElasticNet, Lasso

import arrayopt as ao

from ..ways import FUSED, PORTABLE, assert_close, assert_same

RNG = np.random.default_rng(0)
A = RNG.standard_normal((40, 8))
Y = A[:, :3] @ [2, -1, 0.5] + 3 + 0.1 * RNG.standard_normal(40)


def squares(p):
    residuals = (A @ p["w"] + p["b"] - Y) / len(Y)
    return residuals @ residuals * len(Y) / 2, {"w": A.T @ residuals, "b": residuals.sum()}


@pytest.mark.parametrize(
    ("policy", "options", "model"),
    [
        (ao.SGD(lr=0.3), {}, Lasso(0.1)),
        (ao.Adam(lr=0.05), {}, Lasso(0.1)),
        (ao.YellowFin(), {}, Lasso(0.1)),
        (ao.Adam(lr=0.05), {"bounds": (0, None)}, Lasso(0.1, positive=True)),
        (ao.Adam(lr=0.05), {"weight_decay": 0.3}, ElasticNet(0.4, l1_ratio=0.25)),
    ],
    ids=["SGD", "Adam", "YellowFin", "positive", "elastic"],
)
def test_minimize_meets_gtol_at_the_lasso_with_a_free_intercept(policy, options, model):
    model.set_params(tol=1e-12).fit(A, Y)
    policy.groups = {"w": {"l1": 0.1, **options}}
    result = ao.minimize(squares, {"w": np.ones(8), "b": 0.0}, policy, jac=True, gtol=1e-8)
    assert result.success
    assert_close(result.x, {"w": model.coef_, "b": model.intercept_}, 0, 1e-6)
    assert_same(result.x["w"] == 0, model.coef_ == 0)
    assert 0 < np.count_nonzero(model.coef_) < 8


def test_a_step_stops_at_zero_and_leaves_it_only_downhill(way):
    x, g = np.array([2, 0.25, -0.25, 0, 0, 0]), np.array([1, 1, -1, 0.5, 3, -3])
    run = way.start(ao.SGD(lr=0.5, l1=1), x)
    assert_same(run.step(g), np.array([1, 0, 0, 0, -1, 1.0]))


def test_momentum_does_not_carry_an_entry_off_zero():
    run = FUSED.start(ao.SGD(lr=0.5, momentum=0.9, l1=1), 0.25)
    assert_same([run.step(g) for g in (1.0, 0.5, -0.5)], [0.0] * 3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"l1": np.array([0, 1, 0.125])}, [3, -1, 0.125]),
        ({"l1": 0.5, "maximize": True}, [2.5, -1.5, 0]),
        ({"l1": 0.5, "bounds": (-1, -0.5)}, [-0.5, -1, -0.5]),
        ({"l1": 0.5, "x_scale": np.array([2, 1, 0.5])}, [2.5, -1.5, 0]),
        ({"l1": 0.5, "project": ao.projections.Ball(8.5**0.5 / 2)}, [1.25, -0.75, 0]),
        ({"l1": lambda t: 5.0 if t < 20 else 0.5}, [2.5, -1.5, 0]),
    ],
    ids=["array", "maximize", "bounds", "x_scale", "project", "schedule"],
)
def test_it_ends_at_the_soft_threshold(options, expected):
    opt, x = ao.Optimizer(ao.SGD(lr=0.4, **options), backend="array-api"), -np.ones(3)
    for _ in range(200):
        g = (x - [3, -2, 0.25]) * (-1 if opt.policy.maximize else 1)
        opt.step(x, g)
    assert_close(x, np.array(expected), 1e-6, 0)
    assert opt.is_stationary(x, g, 1e-6)


def test_an_entry_with_no_penalty_crosses_zero():
    run = FUSED.start(ao.SGD(lr=1, l1=np.array([0, 1.0])), np.ones(2))
    assert run.step(np.full(2, 3.0)).tolist() == [-2, 0]


@pytest.mark.parametrize("way", [FUSED, PORTABLE], ids=str)
def test_gtol_sees_the_least_slope(way):
    opt = way.optimizer(ao.SGD(l1=1))
    x, g = way.arrays([np.array([2, -2, 0, 0, 0.0]), np.array([-1, 0.5, 0.75, 3, -1.5])])
    assert_same(way.numpy(opt.projected_gradient(x, g)), np.array([0, -0.5, 0, 2, -0.5]))
    assert [opt.is_stationary(x, g, gtol) for gtol in (1.9, 2)] == [False, True]


@pytest.mark.parametrize("way", [FUSED, PORTABLE], ids=str)
def test_rows_without_a_gradient_do_not_shrink(way):
    run = way.start(ao.SGD(lr=0.5, l1=1), np.array([[0.25, 2], [0.25, 2], [0, -2]]))
    run.step_live(ao.Rows(*way.arrays([np.array([2, 0]), np.full((2, 2), 0.5)])))
    assert run.params.tolist() == [[0, 1.25], [0.25, 2], [0, -1.75]]


def test_a_complex_leaf_is_refused_unless_its_group_has_none():
    x, g = {"z": np.array([1j]), "w": np.ones(1)}, {"z": np.array([4j]), "w": np.full(1, 4.0)}
    with pytest.raises(ValueError, match=r"params\['z'\] is complex, so it cannot have l1"):
        FUSED.start(ao.SGD(lr=0.5, l1=1), x).step(g)
    result = FUSED.start(ao.SGD(lr=0.5, l1=1, groups={"z": {"l1": 0}}), x).step(g)
    assert_same(result, {"z": np.array([-1j]), "w": np.zeros(1)})


@pytest.mark.parametrize("l1", [-1, np.inf, np.array([1, np.nan])], ids=str)
def test_it_is_finite_and_not_negative(l1):
    with pytest.raises(ValueError, match=r"l1=.* is not allowed"):
        ao.SGD(l1=l1)
