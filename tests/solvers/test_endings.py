"""A solver says why it has ended, and refuses by name what it cannot honour."""

import math

import numpy as np
import pytest

import arrayopt as ao
from arrayopt import Status

from ..ways import assert_close
from .problems import LEAST_SQUARES, both_solvers, least_squares, rosenbrock, solve


def noisy(x):
    noise = np.random.default_rng(x.view("u8")).normal(0, 1e-3, 3)
    return x @ x + noise[0], 2 * x + noise[1:]


def ridge(x):
    return abs(x[1] - x[0] ** 2) + (1 - x[0]) ** 2 / 9, np.sign(x[1] - x[0] ** 2) * np.array(
        [-2 * x[0], 1]
    ) + [2 * (x[0] - 1) / 9, 0]


@both_solvers
@pytest.mark.parametrize(
    ("fun", "x0", "status", "words"),
    [
        (lambda x: (abs(x[0]), np.where(x < 0, -1.0, 1)), [1.3], Status.STALLED, "kink"),
        (ridge, [0.5, 0.25], Status.STALLED, "kink"),
        (noisy, [3.0, 2], Status.STALLED, "noisy"),
        (lambda x: (math.sqrt(x[0]) ** 2, x**0), [3.0], Status.STALLED, "edge.*bounds"),
        (lambda x: (x @ x, -2 * x), [1.3, 2], Status.WRONG_GRADIENT, "check_gradient"),
        (lambda x: (x @ x, 2 * x - 2), [3.0, 2], Status.WRONG_GRADIENT, "disagrees"),
        (lambda x: (x[0], x**0), [0.0], Status.DIVERGED, "no least value"),
        (lambda x: (math.nan, x), [1.0], Status.DIVERGED, "the loss is nan"),
        (lambda x: (1.0, x * math.nan), [1.0], Status.DIVERGED, "gradient is not finite"),
        (lambda x: (1.0, {"w": None}), {"w": 1.0}, Status.NOT_CONVERGED, "was None"),
    ],
)
def test_failures_are_named_soon(solver, fun, x0, status, words):
    with np.errstate(all="ignore"):
        result = solve(fun, x0, solver())
    assert (result.status, result.success) == (status, False)
    with pytest.raises(ValueError, match=words):
        raise ValueError(result.message)
    assert result.nfev < (2000 if fun is ridge else 600)


@both_solvers
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_limit_of_the_dtype_is_a_success(solver, dtype):
    result = solve(least_squares, np.zeros(12, dtype), solver(), gtol=1e-30)
    assert (result.success, result.message) == (
        True,
        f"Converged: x is as exact as {dtype} allows.",
    )
    assert_close(result.x, LEAST_SQUARES, 0, 300 * np.finfo(dtype).eps)


@both_solvers
def test_gtol_ends_a_run_at_the_first_point_within_it(solver):
    largest = []
    watch = lambda run: largest.append(abs(run.grad).max())  # noqa: E731
    result = solve(least_squares, np.zeros(12), solver(), gtol=1e-3, callbacks=watch)
    assert "within gtol" in result.message
    assert largest[-1] <= 1e-3 < min(largest[:-1])


@both_solvers
def test_a_budget_is_kept_and_is_no_success(solver):
    for maxfev in range(1, 12):
        result = solve(rosenbrock, [-1.2, 1], solver(), maxfev=maxfev)
        assert (result.status, result.nfev) == (Status.NOT_CONVERGED, maxfev)
        assert result.fun == rosenbrock(result.x)[0] <= 24.2
    result = solve(rosenbrock, [-1.2, 1], solver(), maxiter=5)
    assert (result.nit, result.success, "Raise maxiter" in result.message) == (5, False, True)


@both_solvers
def test_an_error_that_is_not_of_the_domain_reaches_the_caller(solver):
    with pytest.raises(KeyError):
        solve(lambda x: (x @ x, 2 * x) if x[0] == 1 else {}[0], [1.0], solver())
    with pytest.raises(ValueError, match=r"math domain|positive input"):
        solve(lambda x: (math.log(x[0]), 1 / x), [-1.0], solver())
    with pytest.raises(ValueError, match=r"grads has shape \(3,\)"):
        solve(lambda x: (x @ x, 2 * x if x[0] == 1 else np.ones(3)), [1.0, 1], solver())


def test_lbfgs_is_the_default_where_it_can_be():
    assert ao.minimize(rosenbrock, [0, 0], jac=True).optimizer.policy == ao.LBFGS()
    assert ao.minimize(None, [0], jac=lambda x: x, maxiter=1).optimizer.policy == ao.Adam()
    assert (
        ao.minimize(lambda x, _: (0, x), [0], jac=True, batches=[1]).optimizer.policy == ao.Adam()
    )


@both_solvers
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"accumulate": 2}, "cannot honour accumulate"),
        ({"average": 0.5}, "cannot honour average"),
        ({"clip_norm": 1}, "cannot honour clip_norm"),
        ({"clip_value": 1}, "cannot honour clip_value"),
        ({"decoupled_weight_decay": True}, "cannot honour decoupled_weight_decay"),
        ({"lr_scale": 0.5}, "cannot honour lr_scale"),
        ({"nonfinite": "skip"}, "cannot honour nonfinite"),
        ({"l1": lambda t: 1}, "l1 cannot be a schedule"),
        ({"groups": {"a": {"lr_scale": 0}}}, r"groups\['a'\].*lr_scale"),
        ({"groups": {"a": {"maximize": True}}}, "one maximize for all"),
        ({"groups": {"a": ao.Adam()}}, "a group must be a dict"),
    ],
)
def test_options_are_refused_by_name(solver, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        solver(**options)


def step(policy, method="step", fun=rosenbrock, **arguments):
    return getattr(ao.Optimizer(policy), method)(np.zeros(2), fun, **arguments)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: ao.LBFGS(project=abs), "FISTA takes project"),
        (lambda: ao.LBFGS(groups={"a": {"memory": 3}}), "one memory for all"),
        (lambda: ao.FISTA(prox=min, l1=1), "cannot join prox and l1"),
        (lambda: ao.FISTA(l1=1, groups={"a": {"project": abs}}), "cannot join project and l1"),
        (lambda: ao.Lookahead(ao.LBFGS()), "Lookahead needs a rule"),
        (lambda: ao.Adam(groups={"a": ao.LBFGS()}), "a group needs a rule"),
        (lambda: ao.init(ao.LBFGS(), np.zeros(2)), "init needs a rule"),
        (lambda: ao.explain(ao.LBFGS()), "explain needs a rule"),
        (lambda: ao.find_lr(rosenbrock, [0, 0], ao.LBFGS(), jac=True), "find_lr needs a rule"),
        (lambda: solve(rosenbrock, [0, 0], None, callbacks=ao.ReduceOnPlateau()), "Plateau needs"),
        (lambda: solve(rosenbrock, [0, 0], ao.LBFGS(), batches=[1]), "cannot take batches"),
        (lambda: ao.minimize(None, [0], ao.LBFGS(), jac=abs), "needs the loss"),
        (lambda: solve(lambda z: (0, z), [0j, 0], ao.LBFGS(l1=1)), "complex, so it cannot have l1"),
        (lambda: step(ao.LBFGS(), fun=np.ones(2)), "needs a function"),
        (lambda: step(ao.LBFGS(), fun=lambda x: 1.0), r"must return \(loss, grads\)"),
        (lambda: step(ao.LBFGS(), lr=1), "lr= needs a rule"),
        (lambda: step(ao.LBFGS(), "compute_step"), "compute_step needs a rule"),
        (lambda: step(ao.FISTA(prox=lambda x, _: x[:1])), "result of prox has shape"),
        (lambda: step(ao.FISTA(prox=lambda x, _: None)), "result of prox is None"),
        (lambda: step(ao.Adam()), "function"),
    ],
)
def test_uses_are_refused_by_name(use, words):
    with pytest.raises((TypeError, ValueError), match=words):
        use()


def decay(tau, dtype):
    t = np.linspace(0, 5 * tau, 50, dtype=dtype)
    data = 1000 * np.exp(-t / tau)

    def fun(x):
        curve = np.exp(-t / x[1])
        residual = x[0] * curve - data
        return residual @ residual, 2 * np.array(
            [curve, x[0] * curve * (t / x[1]) / x[1]]
        ) @ residual

    return fun, np.array([500, tau / 2], dtype), [1000, tau]


def unequal_columns(size, dtype):
    columns = (np.random.default_rng(0).standard_normal((40, 2)) * [1, size]).astype(dtype)
    data = columns @ np.array([1, 2 / size], dtype)

    def fun(x):
        residual = columns @ x - data
        return residual @ residual, 2 * residual @ columns

    return fun, np.zeros(2, dtype), [1, 2 / size]


def spectral_line(height, dtype):
    grid = np.linspace(640, 670, 60, dtype=dtype)

    def fun(x):
        z = (grid - x[1]) / x[2]
        shape = np.exp(-z * z / 2)
        residual = x[0] / height * shape - np.exp(-(((grid - 656.3) / 2) ** 2) / 2)
        along = x[0] / height * shape * z / x[2]
        return residual @ residual, 2 * np.array([shape / height, along, along * z]) @ residual

    return fun, np.array([height / 2, 655, 3], dtype), [height, 656.3, 2]


@both_solvers
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("make", "size"), [(decay, 1e-3), (decay, 1e-7), (unequal_columns, 1e8), (spectral_line, 1e-15)]
)
def test_parameters_of_unequal_size_give_no_false_success(solver, dtype, make, size):
    fun, x0, truth = make(size, dtype)
    result = solve(fun, x0, solver(), maxiter=500)
    assert np.allclose(result.x, truth, 1e-3, 0) or not result.success
    assert result.success or solver is ao.FISTA or dtype == "f4"


def test_a_loss_that_underflows_has_converged():
    result = solve(lambda x: (np.exp(-x[0]), -np.exp(-x)), [0.0], ao.LBFGS())
    assert (result.success, result.fun < 1e-300) == (True, True)


@both_solvers
def test_a_stall_quotes_the_error_that_counted_as_nan(solver):
    result = solve(lambda x: (x @ x, 2 * x) if x[0] == 1 else int("oops"), [1.0], solver())
    assert (result.status, "'oops'" in result.message) == (Status.STALLED, True)
    result = solve(
        lambda x: ((x[0] - 2) ** 2, 2 * x - 4) if x < 2.1 else (np.inf, []), [1.9], solver()
    )
    assert_close(result.x, np.array([2.0]), 1e-7)
