"""L-BFGS and FISTA find the minimum that an outside solver or a formula gives."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.special
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression

import arrayopt as ao

from ..ways import assert_close, assert_same
from .problems import LEAST_SQUARES, A, b, both_solvers, least_squares, recording, rosenbrock, solve

ZEROS = np.zeros(12)


def barrier(x):
    return 10 * x[0] - math.log(x[0]), 10 - 1 / x  # which raises outside its domain


def barrier_with_nan(x):
    return 10 * x[0] - np.log(x[0]), 10 - 1 / x


def steep(x):
    return math.exp(1000 * x[0]) - 2000 * x[0], 1000 * np.exp(1000 * x) - 2000


def in_other_units(x):
    residual = x * [1, 1e12] - [2, 5]
    return residual @ residual, 2 * residual * [1, 1e12]


@both_solvers
@pytest.mark.parametrize(
    ("fun", "x0", "options", "expected"),
    [
        (barrier, [1.0], {}, 0.1),
        (barrier_with_nan, [1.0], {}, 0.1),
        (steep, [0.0], {}, math.log(2) / 1000),
        (steep, [0.5], {}, math.log(2) / 1000),
        (lambda z: (abs(z - 1 - 2j) ** 2, 2 * (z - 1 - 2j)), np.array(0j), {}, 1 + 2j),
        (lambda x: (x @ [1, -2], np.array([1.0, -2])), [0.5, 0.5], {"bounds": (0, 1)}, [0, 1]),
        (in_other_units, [1.0, 0], {}, [2, 5e-12]),
        (lambda x: (-((x - 3) @ (x - 3)), 6 - 2 * x), [0.0], {"maximize": True, "l1": 2}, 2),
        (least_squares, ZEROS, {}, LEAST_SQUARES),
        (least_squares, LEAST_SQUARES, {}, LEAST_SQUARES),
    ],
)
def test_known_minima(solver, fun, x0, options, expected):
    result = solve(fun, x0, solver(**options))
    assert result.success
    np.testing.assert_allclose(result.x, expected, rtol=1e-5)
    assert_close((result.fun, result.jac), fun(result.x))


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [
        (1, 1e9, "f8"),
        (1e-8, 0, "f8"),
        (1e-200, 0, "f8"),
        (1e200, 0, "f8"),
        (1, 1000, "f4"),
        (1e25, 0, "f4"),
        (1e-25, 0, "f4"),
    ],
)
def test_lbfgs_ignores_the_scale_and_offset_of_the_loss(scale, offset, dtype):
    def fun(x):
        loss, g = rosenbrock(x)
        return loss * scale + offset, g * scale

    result = solve(fun, np.array([-1.2, 1], dtype), ao.LBFGS())
    assert (result.success, result.x.dtype) == (True, dtype)
    assert result.nfev < 60
    assert_close(result.x, np.ones(2), 1e-5 if dtype == "f4" else 1e-8)


@pytest.mark.parametrize("spoil", [lambda f, _: f + 1e9 - 1e9, lambda f, e: f + 1e-3 * e])
def test_lbfgs_follows_an_exact_gradient_through_a_noisy_loss(spoil):
    rng = np.random.default_rng(0)

    def fun(x):
        loss, g = rosenbrock(x)
        return spoil(loss, rng.normal()), g

    assert_close(solve(fun, [-1.2, 1], ao.LBFGS()).x, np.ones(2), 1e-7)


def test_lbfgs_takes_about_as_many_evaluations_as_scipy():
    ours = solve(rosenbrock, x0 := np.zeros(30), ao.LBFGS(), gtol=1e-6)
    options = {"gtol": 1e-6, "ftol": 0}
    theirs = scipy.optimize.minimize(rosenbrock, x0, jac=True, method="L-BFGS-B", options=options)
    assert abs(ours.jac).max() <= 1e-6
    assert ours.nfev < 1.1 * theirs.nfev


def test_the_direction_is_that_of_the_two_loop_recursion():
    points, iterates = [], []
    callback = lambda run: iterates.append((run.x, run.grad, len(points)))  # noqa: E731
    solve(recording(rosenbrock, points), np.zeros(6), ao.LBFGS(memory=3), callbacks=callback)
    iterates.insert(0, (points[0], rosenbrock(points[0])[1], 1))
    steps, changes = (np.diff([each[i] for each in iterates], axis=0) for i in (0, 1))
    for k, (x, q, evaluations) in enumerate(iterates[1:20], 1):
        pairs, weights = list(zip(steps[:k], changes[:k], strict=True))[-3:], []
        for s, y in reversed(pairs):
            weights.append(s @ q / (s @ y))
            q = q - weights[-1] * y
        q = q * (steps[k - 1] @ changes[k - 1]) / (changes[k - 1] @ changes[k - 1])
        for s, y in pairs:
            q = q + (weights.pop() - y @ q / (s @ y)) * s
        assert_close(points[evaluations], x - q)


@both_solvers
def test_bounds_give_scipys_answer_and_hold_at_every_evaluation(solver):
    low, high, points = np.linspace(-0.2, 0.1, 12), 0.3, []
    result = solve(recording(least_squares, points), ZEROS - 5, solver(bounds=(low, high)))
    expected = scipy.optimize.lsq_linear(A, b, (low, high), method="bvls")
    assert_close(result.x, expected.x, 0, 1e-7)
    assert_same((result.x == low, result.x == high), tuple(expected.active_mask == [[-1], [1]]))
    assert ((low <= np.array(points)) & (np.array(points) <= high)).all()


@both_solvers
@pytest.mark.parametrize(
    ("options", "model"),
    [
        ({"l1": 40}, Lasso(1)),
        ({"l1": 40, "x_scale": np.geomspace(1, 0.2, 12)}, Lasso(1)),
        ({"l1": 10, "bounds": (0, None)}, Lasso(0.25, positive=True)),
        ({"l1": 20, "weight_decay": 20}, ElasticNet(1)),
    ],
)
def test_l1_gives_scikit_learns_lasso_with_its_zeros(solver, options, model):
    expected = model.set_params(fit_intercept=False, tol=1e-14).fit(A, b).coef_
    result = solve(least_squares, ZEROS + 1, solver(**options))
    assert result.success
    assert 0 < np.count_nonzero(expected) < 12
    assert_close(result.x, expected, 1e-5, 0)


@both_solvers
def test_groups_give_a_logistic_regression_with_a_free_intercept(solver):
    labels = b > 1

    def fun(p):
        scores = A @ p["w"] + p["b"] + p["fixed"][0]
        errors = scipy.special.expit(scores) - labels
        loss = np.sum(np.logaddexp(0, scores) - labels * scores)
        return loss, {"w": A.T @ errors, "b": errors.sum(), "fixed": None}

    model = LogisticRegression(alpha=2, l1_ratio=1, solver="saga", tol=1e-10, max_iter=10**5)
    model.set_params(random_state=0).fit(A, labels)
    policy = solver(l1=2, groups={"b": {"l1": 0}, "fixed": {"frozen": True}})
    result = solve(fun, {"w": ZEROS, "b": 0.0, "fixed": np.ones(1)}, policy)
    expected = {"w": model.coef_[0], "b": model.intercept_[0] - 1, "fixed": np.ones(1)}
    assert_close(result.x, expected, 1e-4, 0)


@both_solvers
def test_x_scale_solves_a_fit_in_si_units(solver):
    t, truth = np.linspace(0, 5e-7, 50), np.array([2e-9, 2e-7, 1e7])

    def wave(x):
        return np.exp((2j * np.pi * x[2] - 1 / x[1]) * t)

    def misfit(x):
        residual = x[0] * wave(x).real - truth[0] * wave(truth).real
        slopes = np.real([wave(x), x[0] * wave(x) * t / x[1] ** 2, x[0] * wave(x) * 2j * np.pi * t])
        return residual @ residual / 2, slopes @ residual

    result = solve(misfit, x0 := np.array([1e-9, 1e-7, 9.5e6]), solver(x_scale="x0"))
    assert result.success
    assert_close((result.x, result.optimizer.x_scale(result.x)), (truth, x0), 1e-6, 0)
    plain = solve(misfit, x0, solver(), maxiter=300)
    assert not plain.success or np.allclose(plain.x, truth, 1e-4, 0)


def test_fista_with_a_prox_solves_a_nuclear_norm_problem():
    """With orthogonal U and V, ½‖U·X·V − M‖² + λ‖X‖ has a closed form."""
    rng = np.random.default_rng(1)
    U, V = (np.linalg.qr(rng.standard_normal((n, n)))[0] for n in (6, 4))
    left, right = (np.linalg.qr(rng.standard_normal((n, 4)))[0] for n in (6, 4))
    M = 3 * U @ (left * [5, 3, 0.2, 0.1]) @ right.T @ V

    def fun(X):
        residual = 3 * U @ X @ V - M
        return np.sum(residual**2) / 2, 3 * U.T @ residual @ V.T

    def prox(X, step):
        u, s, vt = np.linalg.svd(X, full_matrices=False)
        return u * np.maximum(s - 9 * step, 0) @ vt

    result = solve(fun, np.zeros((6, 4)), ao.FISTA(prox=prox))
    assert result.success
    assert_close(result.x, left * [4, 2, 0, 0] @ right.T, 0, 1e-7)


def test_fista_with_a_projection_sees_only_points_of_the_set():
    shares, points = np.array([0.6, 0.3, 0.1]), []
    fun = recording(lambda p: (-shares @ np.log(p), -shares / p), points)
    result = solve(fun, np.ones(3), ao.FISTA(project=ao.projections.Simplex()))
    assert result.success
    assert_close((result.x, np.sum(points, axis=1)), (shares, np.ones(len(points))), 1e-6)


def test_fista_takes_fewer_gradients_than_the_textbook_at_the_exact_step():
    best = Lasso(0.1, fit_intercept=False, tol=1e-14).fit(A, b).coef_
    x = y = ZEROS
    step, t, by_hand, points = np.linalg.norm(A, 2) ** -2, 1, 0, []
    while abs(x - best).max() > 1e-6:
        free = y - step * least_squares(y)[1]
        new, next_t = (
            np.sign(free) * np.maximum(abs(free) - 4 * step, 0),
            0.5 + (0.25 + t * t) ** 0.5,
        )
        x, y, t, by_hand = new, new + (t - 1) / next_t * (new - x), next_t, by_hand + 1
    solve(recording(least_squares, points), ZEROS, ao.FISTA(l1=4))
    assert 0 < np.argmax(abs(points - best).max(axis=1) <= 1e-6) < by_hand / 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"project": ao.projections.Ball(5)}, [-3, -4]),
        ({"prox": lambda x, step: x / (1 + step)}, [-6, -8]),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_fista_converges_where_only_its_term_is_curved(options, expected, dtype):
    slope = np.array([6, 8], dtype)
    result = solve(lambda x: (slope @ x, slope), np.array([1, 0], dtype), ao.FISTA(**options))
    assert result.success
    assert_close(result.x, np.array(expected), 1e-5)


def test_fista_does_not_project_from_so_far_that_x_is_lost():
    def simplex(x):
        return np.maximum(x - np.max((np.cumsum(np.sort(x)[::-1]) - 1) / [1, 2, 3]), 0)

    costs = np.array([3.0, 1, 2])
    result = solve(lambda x: (costs @ x, costs), np.ones(3) / 3, ao.FISTA(project=simplex))
    assert result.success
    assert_close(result.x, np.array([0.0, 1, 0]))
