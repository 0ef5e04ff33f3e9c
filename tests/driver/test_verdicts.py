"""`success` is true of a run that has solved its problem, and of no other."""

import itertools

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import arrayopt as ao
from arrayopt import Status

from ..ways import assert_close
from .problems import X, bowl, in_order, minimize, regression, to_rows, y


def quadratic(curvatures, angle=0.0):
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    H = turn * curvatures @ turn.T
    return lambda x: ((x - [1, 5]) @ H @ (x - [1, 5]) / 2, H @ (x - [1, 5]))


PROBLEMS = {
    "bowl": (bowl, [0], [3]),
    "far bowl": (bowl, [1e9], [3]),
    "minimum at zero": (lambda x: (x @ x, 2 * x), [1, 2], [0, 0]),
    "Rosenbrock": (lambda x: (rosen(x), rosen_der(x)), [-1.2, 1], [1, 1]),
    "wall": (lambda x: (np.sum(np.exp(x) - 2 * x), np.exp(x) - 2), [30], [np.log(2)]),
    "Morse": (lambda x: (np.sum(np.expm1(-x) ** 2), -2 * np.exp(-x) * np.expm1(-x)), [-5], [0]),
    "stiff": (quadratic([1e10, 1]), [0, 0], [1, 5]),
    "stiff and turned": (quadratic([1e6, 1], 0.6), [0, 0], [1, 5]),
    "near a pole": (lambda x: (np.sum(x - 1e-4 * np.log(x)), 1 - 1e-4 / x), [1], [1e-4]),
}


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.parametrize("dtype", ["f8", "f4"])
def test_the_verdict_follows_the_distance_to_the_known_minimum(name, dtype):
    fun, x0, minimum = PROBLEMS[name]
    policies = ao.Adam(lr=0.1), ao.YellowFin(), ao.SGD(lr=0.1), ao.SGD(lr=9e-11), ao.Rprop()
    for policy, maxiter in itertools.product(policies, (2, 30, 300, 2000)):
        result = minimize(fun, np.array(x0, dtype), policy, maxiter=maxiter)
        error = np.abs(result.x - minimum).max() / max(1, *minimum)
        assert error < 5e-4 if result.success else error > 1e-5, (policy, maxiter)
        assert result.nit == maxiter or result.status is Status.DIVERGED


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-80, 0), (2.0**80, 0), (1, 1e12), (1, -1e12)])
@pytest.mark.parametrize("maxiter", [None, 5, 100])
def test_the_scale_and_the_offset_of_the_loss_change_nothing(scale, offset, maxiter):
    def run(scale, offset):
        def fun(x):
            loss, g = quadratic([1, 3], 1)(x)
            return scale * loss + offset, scale * g

        result = minimize(fun, [0, 0], ao.SGD(lr=0.2 / scale), maxiter=maxiter)
        return result.success, result.nit, result.nfev

    assert run(scale, offset) == run(1, 0)
    assert run(1, 0)[0] == (maxiter != 5)


@pytest.mark.parametrize("dtype", ["f8", "f4", "c16"])
def test_with_no_maxiter_a_run_stops_once_it_is_exact(way, dtype):
    target = way.arrays(np.array([3, 0, -1], dtype) * (1 + 2j if dtype == "c16" else 1))

    def fun(p):
        return np.sum(np.abs(way.numpy(p["w"] - target)) ** 2), {"w": 2 * (p["w"] - target)}

    result = minimize(fun, {"w": way.arrays(np.ones(3, dtype))}, ao.SGD(lr=0.2))
    assert (result.success, result.status, result.nit < 70) == (True, Status.DONE, True)
    assert_close(way.numpy(result.x["w"]), way.numpy(target), 0, 1e-6 if dtype == "f4" else 3e-8)


def test_a_start_at_the_solution_is_told_from_a_run_that_cannot_move():
    solution = np.linalg.lstsq(X, y)[0]
    assert minimize(regression, solution, ao.SGD(lr=1e-3), args=(X, y), maxiter=9).success
    assert not minimize(regression, solution + 1, ao.SGD(lr=1e-30), args=(X, y)).success


def decay_fit(amplitude, lifetime):
    t = np.linspace(0, 4 * lifetime, 50)
    truth = np.array([amplitude, lifetime, amplitude / 10])

    def fun(x):
        fall = np.exp(-t / x[1])
        residual = x[0] * fall + x[2] - amplitude * np.exp(-t / lifetime) - truth[2]
        return residual @ residual / 2, [fall, x[0] * fall * t / x[1] ** 2, 1 + 0 * t] @ residual

    return fun, truth * [0.5, 2, 0.5], truth


def bowl_in_units(*units):
    units = np.array(units)
    return lambda x: (np.sum((x / units - 1) ** 2), 2 * (x / units - 1) / units), 0 * units, units


@pytest.mark.parametrize(
    "problem", [decay_fit(1e-9, 1.0), decay_fit(1e-9, 1e5), bowl_in_units(1e-5, 1.0)]
)
@pytest.mark.parametrize("rule", [ao.YellowFin, ao.Padam, ao.Adam])
@np.errstate(all="ignore")
def test_a_run_is_no_success_while_its_small_parameters_are_wrong(problem, rule):
    fun, x0, truth = problem
    result = minimize(fun, x0, rule(), maxiter=2000)
    assert not result.success or np.allclose(result.x / truth, 1, atol=0.01)


@pytest.mark.parametrize("bounds", [None, (None, 2)])
@pytest.mark.parametrize("x0", [[1.9, 0], [1.9, 1e-17], [1.9, 1e-6], [2, 1e-9]], ids=str)
def test_an_element_whose_minimum_is_zero_need_not_be_exact_relative_to_itself(x0, bounds):
    H, push = np.array([[2.0, 1], [1, 3]]), np.array([-1.0 if bounds else 0, 1e-17])

    def fun(x):
        return (x - [2, 0]) @ (H @ (x - [2, 0]) / 2 + push), H @ (x - [2, 0]) + push

    steps = 5 if x0[0] == 2 else 100
    assert minimize(fun, x0, ao.SGD(lr=0.1, bounds=bounds), maxiter=steps).success


def test_a_noisy_function_on_a_bound_does_not_stop_by_chance():
    rng = np.random.default_rng(0)

    def fun(x):
        return 0.0, x + 1 + 0.1 * rng.standard_normal(1)

    assert minimize(fun, [0], ao.SGD(lr=0.1, bounds=(0, None)), maxfev=500).nit == 499


def not_a_number(x, *_):
    return np.nan, x * np.nan


def no_gradient(x, *_):
    return 1.0, {"w": None}


def squares(x, *_):
    return x @ x, 2 * x


def well(x):
    return -np.exp(-x @ x), 2 * x * np.exp(-x @ x)


SKIP, SOME = ao.SGD(lr=0.1, nonfinite="skip"), {"batches": in_order(range(10), epochs=30)}
ALWAYS_NAN = {"callbacks": ao.EarlyStopping(lambda x: np.nan)}


@pytest.mark.parametrize(
    ("fun", "x0", "policy", "arguments", "message"),
    [
        (bowl, [100], ao.Adam(), {}, "Took 10000 steps, and has not converged. Raise maxiter"),
        (bowl, [1e6], ao.Adam(), {"maxiter": 3}, "has not converged"),
        (bowl, [0], ao.Adam(), {"gtol": 1e-9, "maxiter": 3}, "has not met gtol"),
        (bowl, [0], ao.SGD(lr=0.1, average="uniform"), {"gtol": 1e-9}, "has not met gtol"),
        (bowl, [0], ao.Adam(), {"callbacks": lambda run: True}, "It has not converged"),
        (well, [0.5], ao.SGD(lr=100), {}, "has not converged"),
        (squares, [1], ao.SGD(lr=1.01), {}, "Diverged.*the loss has gone from 1 to.*lower lr"),
        (squares, [1], ao.SGD(lr=1.01), SOME, "Diverged"),
        (squares, [1], ao.SGD(lr=3), {"batches": [()] * 8}, "Diverged"),
        (squares, [1], ao.SGD(lr=1.1), SOME | {"callbacks": ao.EarlyStopping()}, "Diverged"),
        (lambda x, _: (x @ x + 1e30, 2 * x), [1], ao.SGD(lr=1.1), SOME, "Diverged"),
        (lambda x, _: (-x @ x, -2 * x), [1], ao.SGD(lr=1.1, maximize=True), SOME, "Diverged"),
        (squares, [1], ao.SGD(lr=1e200, nonfinite="skip"), SOME, "Diverged"),
        (
            regression,
            [0] * 3,
            ao.Lion(lr=300),
            {"batches": ao.minibatches(X, y)},
            "the loss has gone",
        ),
        (not_a_number, [1], SKIP, {}, "100 gradients were not finite"),
        (not_a_number, [1], SKIP, SOME, "Took no step, as all 300 gradients"),
        (lambda x: (1.0, x * np.nan), [1], SKIP, {"maxiter": 5}, "gradients were not finite"),
        (not_a_number, [1], SKIP, {"batches": itertools.repeat(()), "maxiter": 1}, "not finite"),
        (no_gradient, {"w": 1.0}, ao.SGD(), {"gtol": 1, "maxiter": 9}, "Every gradient was None"),
        (no_gradient, {"w": 1.0}, ao.SGD(), {"maxiter": 9}, "Every gradient was None"),
        (no_gradient, {"w": 1.0}, ao.SGD(), SOME, "Every gradient was None"),
        (squares, [1], ao.SGD(lr=0.5), ALWAYS_NAN, "validation of EarlyStopping was NaN"),
        (squares, [1], ao.SGD(lr=0.5), SOME | ALWAYS_NAN, "validation of EarlyStopping was NaN"),
        (squares, [1], ao.SGD(), SOME | {"callbacks": ao.TimeLimit(0)}, "the time ran out"),
        (squares, [1], ao.SGD(), SOME | {"maxiter": 9}, "before the batches ended"),
        (squares, [1], ao.SGD(accumulate=9), SOME | {"maxfev": 5}, "has not begun"),
    ],
)
def test_what_is_no_success_and_why(fun, x0, policy, arguments, message):
    result = minimize(fun, x0, policy, **arguments)
    assert not result.success
    with pytest.raises(ValueError, match=message):
        raise ValueError(result.message)


@pytest.mark.parametrize("batch_size", [1, 4, 50])
@pytest.mark.parametrize("shuffle", [False, True])
def test_noise_is_not_taken_for_a_blow_up(batch_size, shuffle):
    """The runs start at the solution, where nothing but noise is left, on sorted rows."""
    for seed, epochs in itertools.product(range(20), (1, 3)):
        rows = np.sort(np.random.default_rng(seed).exponential(size=50))
        batches = ao.minibatches(
            rows, batch_size=batch_size, epochs=epochs, shuffle=shuffle, rng=seed
        )
        assert minimize(to_rows, [rows.mean()], ao.Adam(lr=0.01), batches=batches).success


def test_jitter_about_an_exact_fit_is_no_blow_up():
    exact = X @ [0.1, -2, 3]
    start, batches = np.linalg.lstsq(X, exact)[0], ao.minibatches(X, exact)
    assert minimize(regression, start, ao.Adam(), batches=batches).success


def test_endless_batches_are_finished_by_maxiter():
    result = minimize(squares, [1], ao.SGD(), batches=itertools.repeat(()), maxiter=9)
    assert (result.success, result.nit) == (True, 9)


def test_a_first_batch_with_no_slope_does_not_meet_gtol():
    result = minimize(to_rows, [0], ao.SGD(lr=1), batches=in_order([0, 8, 8]), gtol=1e-9)
    assert (result.x, result.success) == (8, True)


@pytest.mark.parametrize(
    ("fun", "jac", "x0", "policy"),
    [
        (rosen, rosen_der, [-1.2, 1], ao.SGD(lr=1)),
        (None, rosen_der, [-1.2, 1], ao.SGD(lr=1)),
        (None, rosen_der, [-1.2, 1], ao.SGD(lr=1, nonfinite="propagate")),
        (rosen, rosen_der, [-1.2, 1], ao.SGD(lr=1, nonfinite="skip")),
        (lambda x: -x[0], lambda x: [-1], np.zeros(1, "f2"), ao.SGD(lr=500)),
    ],
)
def test_divergence_gives_finite_parameters_and_says_so(fun, jac, x0, policy):
    with np.errstate(all="ignore"):
        result = ao.minimize(fun, x0, policy, jac=jac, maxiter=300)
        np.testing.assert_equal(result.fun, fun and fun(result.x))
    assert np.isfinite(result.x).all()
    assert (result.success, result.status) == (False, ao.Status.DIVERGED)
    assert "lower lr" in result.message


def test_an_exact_minimum_counts_even_if_it_is_above_the_start():
    def wells(x):
        return min(x[0] ** 2, (x[0] - 4) ** 2 + 9), 2 * x if x[0] < 3 else 2 * (x - 4)

    result = minimize(wells, [-1], ao.SGD(lr=2.5), maxiter=5)
    assert (result.x, result.success) == (4, True)


def test_decoupled_decay_is_named_when_it_keeps_a_run_from_the_minimum():
    policy = ao.SGD(lr=0.1, weight_decay=0.1, decoupled_weight_decay=True)
    assert "Decoupled weight decay" in minimize(bowl, [0], policy, maxiter=200).message


def test_a_flat_minimum_counts():
    def hinge(x):
        return np.maximum(0, 3 - x[0]), np.where(x < 3, -1.0, 0)

    assert minimize(hinge, [0], ao.Adam(lr=0.1)).success


@pytest.mark.parametrize(("option", "expected"), [("l1", 2.5), ("weight_decay", 2.0)])
def test_a_loss_that_rises_for_a_penalty_is_no_blow_up(option, expected):
    def run(lr, steps):
        policy, batches = ao.SGD(lr=lr, **{option: 1}), [None] * steps
        return minimize(lambda x, _: bowl(x), [3.0001], policy, batches=batches)

    result = run(0.01, 500)
    assert (result.success, result.x) == (True, pytest.approx(expected, 1e-3))
    penalty = expected if option == "l1" else expected**2 / 2
    assert result.optimizer.penalty(result.x) == pytest.approx(penalty, 1e-3)
    assert option == "l1" or run(0.8, 60).status is Status.DIVERGED
