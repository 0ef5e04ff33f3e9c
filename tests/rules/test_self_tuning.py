"""YellowFin and Prodigy reach the answer with no arguments, in any units."""

import dataclasses

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from sklearn.datasets import load_diabetes, load_digits, load_iris
from sklearn.linear_model import LinearRegression

import arrayopt as ao
from arrayopt.estimators import MLPClassifier, MLPRegressor

from ..policies import both_floats
from ..ways import assert_close

X, Y = np.array([[1.0, 2], [3, 1], [0, 1]]), np.array([5.0, 5, 2])


def descend(gradient, start, steps, policy=None, dtype="float64"):
    """Every iterate. `gradient` takes x and the number of the step."""
    x, opt = np.array(start, dtype), ao.Optimizer(policy or ao.YellowFin())
    return np.array([opt.step(x, gradient(x, k)).copy() for k in range(steps)])


def noisy_fit(seed=0):
    """Least squares on batches of 8: the gradient, and a loss relative to the least."""
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(400, 6))
    b = A @ rng.normal(size=6) + rng.normal(size=400)

    def gradient(w):
        rows = rng.integers(400, size=8)
        return (A[rows] @ w - b[rows]) @ A[rows]

    return gradient, lambda w: np.sum((A @ w - b) ** 2) / np.linalg.lstsq(A, b)[1][0]


def wood_gradient(x, _):
    a, b, c, d = x
    first, second, shared = 200 * (b - a * a), 180 * (d - c * c), 20 * (b + d - 2)
    return np.array([
        2 * (a - 1 - a * first), first + shared + (b - d) / 5,
        2 * (c - 1 - c * second), second + shared - (b - d) / 5,
    ])  # fmt: skip


@both_floats
@pytest.mark.parametrize("unit", [1e-9, 1e-3, 100, 1000, 1e8])
def test_the_readmes_example_in_other_units(unit, dtype):
    path = descend(lambda w, _: X.T @ (X @ w - unit * Y), [0, 0], 1000, dtype=dtype)
    np.testing.assert_allclose(path[-1] / unit, [1, 2], 1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
@pytest.mark.parametrize("lr", [1e-3, 1, 1e3])
def test_a_noisy_fit_ends_at_its_noise_floor_whatever_the_units_and_lr(unit, lr):
    gradient, loss = noisy_fit()
    path = descend(lambda w, _: gradient(w / unit) / unit, np.zeros(6), 2000, ao.YellowFin(lr=lr))
    assert loss(path[-1] / unit) < 1.02


@pytest.mark.parametrize("precondition", [True, False])
@pytest.mark.parametrize("scale", [2.0**-300, 2.0**300])
def test_the_scale_of_the_loss_changes_no_step(scale, precondition):
    def path(scale):
        gradient, policy = noisy_fit()[0], ao.YellowFin(precondition=precondition)
        return descend(lambda w, _: scale * gradient(w), np.zeros(6), 200, policy)

    assert_close(path(scale), path(1.0), 1e-8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_linear_estimator_fits_diabetes():
    data = load_diabetes(return_X_y=True)
    model = MLPRegressor((), optimizer=ao.YellowFin(), random_state=0).fit(*data)
    assert model.score(*data) > LinearRegression().fit(*data).score(*data) - 0.02


@pytest.mark.parametrize("seed", range(3))
def test_a_dozen_steps_are_enough_for_early_stopping_to_see_progress(seed):
    data = load_iris(return_X_y=True)
    model = MLPClassifier(optimizer=ao.YellowFin(), early_stopping=True, random_state=seed)
    assert model.fit(*data).score(*data) > 0.8


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("scale", [0.01, 10])
@pytest.mark.parametrize("pattern", ["*", "coefs/1"])
def test_lr_scale_neither_starves_nor_inflates_the_reach(pattern, scale):
    images, labels = load_digits(return_X_y=True)
    policy = ao.YellowFin(groups={pattern: {"lr_scale": scale}})
    model = MLPClassifier(32, optimizer=policy, batch_size=32, max_iter=8, random_state=0)
    assert model.fit(images / 16, labels).score(images / 16, labels) > 0.93


@pytest.mark.parametrize(
    "lr", [ao.schedules.InverseTime(1), ao.schedules.Piecewise([5], [1, 0.001])]
)
def test_an_exact_run_makes_up_for_a_rate_that_falls_too_soon(lr):
    path = descend(lambda w, _: X.T @ (X @ w - Y), [0, 0], 5000, ao.YellowFin(lr=lr))
    np.testing.assert_allclose(path[-1], [1, 2], 1e-5)


@both_floats
@pytest.mark.parametrize("seed", range(3))
def test_leaves_woods_saddle_and_then_stays_at_the_minimum(seed, dtype):
    start = np.random.default_rng(seed).normal([-3, -1, -3, -1], 0.3 * bool(seed))
    errors = abs(descend(wood_gradient, start, 15_000, dtype=dtype) - 1)
    assert errors[4000:].max() < 1000 * np.finfo(dtype).eps


@pytest.mark.parametrize(("seed", "box"), [(0, 3.0), (2, 2.0)])
def test_overlapping_atoms_relax_in_spite_of_huge_first_gradients(seed, box):
    def lennard_jones(places):
        offsets, others = places[:, None] - places, 1 - np.eye(38)
        squares = np.sum(offsets**2, 2) + np.eye(38)
        sixths = others / squares**3
        forces = (48 * sixths**2 - 24 * sixths) / squares
        return 2 * np.sum(sixths**2 - sixths), -np.einsum("ij,ijk->ik", forces, offsets)

    start = np.random.default_rng(seed).uniform(0, box, (38, 3))
    assert np.linalg.norm(lennard_jones(start)[1]) > 1e8
    # The lowest known energy is −173.93 (Wales and Doye 1997), and local minima lie above it.
    assert lennard_jones(descend(lambda x, _: lennard_jones(x)[1], start, 3000)[-1])[0] < -155


def test_rare_large_gradients_are_neither_lost_nor_mistaken_for_a_fluke():
    rng = np.random.default_rng(0)
    A = np.c_[rng.normal(size=(20_000, 3)), np.ones(20_000)]
    is_rare = rng.random(20_000) < expit(A @ [0.5, -0.5, 0, -6.5])

    def loss(w):
        return np.mean(np.logaddexp(0, A @ w) - is_rare * (A @ w))

    def gradient(w, _):
        rows = rng.integers(20_000, size=16)
        return (expit(A[rows] @ w) - is_rare[rows]) @ A[rows]

    best = minimize(loss, np.zeros(4), tol=1e-10).fun
    assert loss(descend(gradient, np.zeros(4), 4000)[-1]) < 1.05 * best


def test_a_wild_gradient_does_not_brake_the_run_for_good():
    gradient, loss = noisy_fit()
    path = descend(lambda w, k: gradient(w) + 1e9 * (k in (5, 300)), np.zeros(6), 2000)
    assert loss(path[-1]) < 1.03


def test_a_narrow_peak_far_from_zero_is_not_lost_in_the_first_step():
    def gradient(x, _):
        return (x - 1e5) * np.exp(-((x - 1e5) ** 2))

    assert_close(descend(gradient, [1e5 + 1], 1000)[-1], np.array([1e5]))


@both_floats
def test_a_converged_run_follows_a_minimum_that_moves(dtype):
    path = descend(lambda x, k: x - (7 if k < 3000 else -900), [7.001, 7], 4500, dtype=dtype)
    np.testing.assert_allclose(path[-1], -900, 1e-5)


@both_floats
@pytest.mark.parametrize(("mean", "noise"), [(1, 0), (0, 1)], ids=["constant", "pure noise"])
def test_stays_finite_with_no_minimum(mean, noise, dtype):
    rng = np.random.default_rng(0)
    path = descend(lambda x, _: rng.normal(mean, noise, 20), np.ones(20), 10_000, dtype=dtype)
    assert np.isfinite(path).all()


@pytest.mark.parametrize("field", ["precondition", "paper_rate"])
@pytest.mark.parametrize("first", [True, False])
def test_a_switch_may_change_during_a_run(field, first):
    gradient, loss = noisy_fit()
    x, opt = np.zeros(6), ao.Optimizer(ao.YellowFin(**{field: first}))
    for k in range(1500):
        if k == 500:
            setattr(opt.policy, field, not first)
        opt.step(x, gradient(x))
    assert loss(x) < 1.05


@pytest.mark.parametrize("policy", [ao.Prodigy(), ao.DoG(), ao.YellowFin()], ids=repr)
@pytest.mark.parametrize("size", [40, 1e4, 1e7])
@pytest.mark.parametrize("noise", [0, 1])
def test_float32_parameters_move_however_large_they_are(policy, size, noise):
    rng = np.random.default_rng(0)

    def gradient(x, _):
        return x / size - 2 + rng.normal(0, noise, 5)

    path = descend(gradient, np.full(5, size), 1000, policy, "float32")
    np.testing.assert_allclose(path[-200:].mean(0), 2 * size, 0.2)


@pytest.mark.frameworks
@pytest.mark.parametrize("width", [32, 64])
def test_a_recurrent_network_does_not_blow_up_while_the_reach_grows(width):
    from benchmarks import tuning
    from benchmarks.problems.networks import gated_recurrent

    problem = dataclasses.replace(gated_recurrent(width), steps=400)
    scores = np.array([tuning.losses(problem, ao.YellowFin(), seed) for seed in range(6)])
    assert (scores[:, -1] < 0.85 * scores[:, 0]).all()
