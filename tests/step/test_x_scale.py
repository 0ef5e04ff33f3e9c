"""The option `x_scale`, against runs that are given the scaled units by hand."""

import pickle

import numpy as np
import pytest

import arrayopt as ao

from ..policies import random_run
from ..ways import FUSED, PORTABLE, assert_close, assert_same

X0 = np.array([[3e-9, -2e7], [0, 0.5], [-40, 1e-3]])
SIZES = np.where(X0 == 0, 1, abs(X0))
GRADS = [g / SIZES for [g] in random_run(0, [X0.shape], 6)[1]]


def assert_equals_the_run_in_its_units(way, policy, x_scale, unit):
    expected = PORTABLE.trajectory(policy, X0 / unit, [g * unit for g in GRADS])
    scaled = type(policy)(**policy.get_params(deep=False) | {"x_scale": x_scale})
    assert_close([x / unit for x in way.trajectory(scaled, X0, GRADS)], expected)


def test_the_start_gives_the_units(way):
    assert_equals_the_run_in_its_units(way, ao.Adam(lr=0.1), "x0", SIZES)


@pytest.mark.parametrize("way", [FUSED, PORTABLE], ids=str)
@pytest.mark.parametrize(
    ("policy", "x_scale", "unit"),
    [
        (ao.SGD(lr=0.1, momentum=0.9), 1e-3, 1e-3),
        (ao.AdamW(lr=0.1, weight_decay=0.5), SIZES[0], SIZES[0]),
        (ao.LAMB(lr=0.1, weight_decay=0.5), SIZES, SIZES),
        (ao.YellowFin(), "x0", SIZES),
    ],
    ids=["number", "row", "array", "x0"],
)
def test_each_form_equals_the_run_in_its_units(way, policy, x_scale, unit):
    assert_equals_the_run_in_its_units(way, policy, x_scale, unit)


def test_a_fit_in_si_units():
    """A count rate that decays in nanoseconds, over a background."""
    true, times = np.array([1e7, 1e-9, 3e5]), np.linspace(0, 5e-9, 60)
    counts = true[0] * np.exp(-times / true[1]) + true[2]

    def squares(p):
        decay = np.exp(-times / p[1])
        residuals = p[0] * decay + p[2] - counts
        jacobian = np.array([decay, p[0] * decay * times / p[1] ** 2, np.ones_like(times)])
        return residuals @ residuals / 2, jacobian @ residuals

    result = ao.minimize(squares, true * [0.5, 2, 3], ao.YellowFin(x_scale="x0"), jac=True)
    assert result.success
    assert_close(result.x, true, 1e-6, 0)


def test_a_resumed_run_keeps_the_units_of_the_first_start(tmp_path):
    policy = ao.YellowFin(x_scale="x0")
    opt, x = ao.Optimizer(policy), X0.copy()
    for t, (g, expected) in enumerate(zip(GRADS, FUSED.trajectory(policy, X0, GRADS), strict=True)):
        if t % 2:
            opt = pickle.loads(pickle.dumps(opt))
        else:
            ao.save(tmp_path / "run", opt, x)
            opt, x = ao.load(tmp_path / "run")
        assert_same(opt.x_scale(x), SIZES)
        assert_same(opt.step(x, g), expected)


def test_a_reset_takes_new_units():
    opt, x = ao.Optimizer(ao.SGD(lr=0.5, x_scale="x0")), np.array([2.0])
    assert opt.step(x, [-1]) == 4
    assert opt.x_scale(x) == 2
    opt.reset("")
    assert opt.x_scale(x) == 4
    assert opt.step(x, [-1]) == 12


@pytest.mark.parametrize("way", [FUSED, PORTABLE], ids=str)
def test_a_row_that_is_touched_late_has_its_own_units(way):
    run, rows = way.start(ao.SGD(lr=0.25, x_scale="x0"), np.array([[2.0], [-4], [8]])), []
    for row in (0, 1, 0, 1):
        run.step_live(ao.Rows(*way.arrays([np.array([row]), np.ones((1, 1))])))
        rows.append(run.params.ravel().tolist())
    assert rows == [[1, -4, 8], [1, -8, 8], [0, -8, 8], [0, -12, 8]]


@pytest.mark.parametrize("x_scale", [SIZES, "x0"], ids=["array", "x0"])
def test_gtol_is_in_the_scaled_units(x_scale):
    def squares(x):
        return np.sum((x / SIZES - 3) ** 2) / 2, (x / SIZES - 3) / SIZES

    # Each step halves the scaled gradient, whose largest entry starts at 4.
    result = ao.minimize(squares, X0, ao.SGD(lr=0.5, x_scale=x_scale), jac=True, gtol=5 * 2.0**-20)
    assert (result.success, result.nit) == (True, 20)
    slope = result.optimizer.projected_gradient(result.x, squares(result.x)[1])
    assert_close(slope, (X0 / SIZES - 3) * 2.0**-20, 1e-6)


def test_bounds_stay_in_the_callers_units():
    run = FUSED.start(ao.SGD(lr=1, x_scale=10, bounds=(-2, None)), np.zeros(2))
    assert run.step(np.array([1, 2.0**-7])).tolist() == [-2, -100 / 128]


def test_a_complex_leaf_takes_numbers_but_not_its_start():
    z = np.array([1j, 1j])
    run = FUSED.start(ao.SGD(lr=1, x_scale=np.array([1, 2])), z)
    assert run.step(z + 1).tolist() == [-1, -4 - 3j]
    with pytest.raises(ValueError, match="complex, so it cannot have x_scale='x0'"):
        FUSED.start(ao.SGD(x_scale="x0"), z).step(z)


@pytest.mark.parametrize("x_scale", [0, -1, np.inf, np.array([1, 0]), "jac", None], ids=str)
def test_it_is_positive_and_finite(x_scale):
    with pytest.raises((TypeError, ValueError), match=r"x_scale=.* is not allowed.* or 'x0'"):
        ao.SGD(x_scale=x_scale)


@pytest.mark.parametrize("x_scale", [1e-50, 1e50])
def test_it_must_fit_the_dtype(x_scale):
    x = np.ones(2, "float32")
    with pytest.raises(ValueError, match="x_scale is out of the range of float32"):
        FUSED.start(ao.Adam(x_scale=x_scale), x).step(x)
