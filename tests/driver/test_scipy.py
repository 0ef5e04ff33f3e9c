"""Through the real scipy.optimize."""

import pickle

import numpy as np
import pytest
from scipy.optimize import Bounds, OptimizeResult, basinhopping, minimize, rosen, rosen_der

import arrayopt as ao

from ..ways import assert_close

METHOD = pickle.loads(pickle.dumps(ao.scipy_method(ao.YellowFin())))


def test_rosenbrock_with_x0_left_alone():
    x0 = np.array([-1.2, 1])
    result = minimize(rosen, x0, jac=rosen_der, method=METHOD, tol=1e-6)
    assert isinstance(result, OptimizeResult)
    assert result.success
    assert "gtol" in repr(result)
    assert np.abs(result.jac).max() <= 1e-6
    assert_close([result.x, x0], [np.ones(2), np.array([-1.2, 1])], atol=1e-5)


@pytest.mark.parametrize("bounds", [[(None, 0.5), (0, None)], Bounds([-np.inf, 0], [0.5, np.inf])])
def test_bounds_hold_from_the_first_call(bounds):
    seen = []

    def fun(x):
        seen.append(x)
        return rosen(x), rosen_der(x)

    result = minimize(fun, [2, -1], jac=True, bounds=bounds, method=METHOD, options={"gtol": 1e-6})
    assert_close(result.x, np.array([0.5, 0.25]), atol=1e-6)
    assert seen[0].tolist() == [0.5, 0]
    assert all(x[0] <= 0.5 and x[1] >= 0 for x in seen)


def test_a_noisy_function_resting_on_a_bound_is_called_again():
    slopes = iter([1, 1, 1, -1, 0])
    method = ao.scipy_method(ao.SGD(lr=1))
    result = minimize(
        lambda x: (0.0, [next(slopes)]), [0.0], jac=True, bounds=[(0, 9)], method=method,
        options={"maxiter": 4},
    )  # fmt: skip
    assert result.x == 1


def test_both_kinds_of_callback():
    points, losses = [], []

    def stop_at_third(intermediate_result):
        losses.append(intermediate_result.fun)
        if len(losses) == 3:
            raise StopIteration

    common = {"jac": rosen_der, "method": METHOD, "options": {"maxiter": 5}}
    assert minimize(rosen, [0, 0], callback=points.append, **common).nit == len(points) == 5
    result = minimize(rosen, [0, 0], callback=stop_at_third, **common)
    assert (result.nit, result.success, result.status) == (3, False, 99)
    assert losses == list(map(rosen, points[:3]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"constraints": {"type": "eq", "fun": sum}}, "no constraints"),
        ({"options": {"max_iter": 5}}, "unknown option 'max_iter'"),
        ({"jac": "2-point"}, "needs jac="),
        ({"bounds": [(0, 1)] * 3}, "3 bounds for 2"),
        ({"bounds": [(1, 0)] * 2}, "low ≤ high"),
    ],
)
def test_what_is_not_supported_is_refused(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(rosen, [0, 0], **{"jac": rosen_der, "method": METHOD} | changes)


def test_an_argument_of_a_later_scipy_is_accepted_but_not_a_misspelt_option(monkeypatch):
    def later_minimize(fun, x0, *, method, jac, workers=None, options):
        return method(fun, x0, jac=jac, workers=workers, **options)

    monkeypatch.setattr("arrayopt.driver.scipy.scipy_minimize", later_minimize)
    common = {"jac": rosen_der, "method": METHOD, "workers": 2}
    assert later_minimize(rosen, [0, 0], options={"maxiter": 3}, **common).nit == 3
    with pytest.raises(ValueError, match="unknown option 'max_iter'"):
        later_minimize(rosen, [0, 0], options={"max_iter": 3}, **common)


def test_basinhopping_keeps_runs_that_spent_their_budget():
    def wells(x):
        return (x @ x - 1) ** 2 + 0.3 * x[0], 4 * x * (x @ x - 1) + 0.3

    local = {"jac": True, "method": ao.scipy_method(ao.Adam(lr=0.05)), "options": {"maxiter": 200}}
    result = basinhopping(wells, [1.0], niter=15, stepsize=2, minimizer_kwargs=local, rng=0)
    assert (result.minimization_failures, result.x[0]) == (0, pytest.approx(-1.0356, abs=1e-3))
