"""Bounds under rounding, and what the options say of a point."""

import numpy as np
import pytest

import arrayopt as ao

from ..ways import assert_close, assert_same

LIMITS = np.array([0.1, 0.3, 1 / 3, 0.5, 1 + 1e-12, 1e-8, 1e-300, 0, -0.1, -0.5, 1000.7])


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("side", [1, -1], ids=["low", "high"])
@pytest.mark.parametrize("form", [float, np.float64, np.float32], ids=["number", "f8", "f4"])
def test_x_stops_at_the_last_number_inside_a_bound(way, dtype, side, form):
    if dtype != "float32":
        way.skip_without_16_bits()
    limits = side * (LIMITS.astype(form) if form is not float else LIMITS)
    parts = list(map(float, limits)) if form is float else [limits]
    groups = {str(i): {"bounds": (b, None)[::side]} for i, b in enumerate(parts)}
    x = [np.full(np.shape(b), side * 2000, dtype) for b in parts]
    run = way.start(ao.SGD(lr=1, groups=groups), x)
    reached = np.hstack(run.step([np.full(each.shape, side * 4000, "f4") for each in x]))
    assert np.all(side * reached.astype(float) >= side * limits)
    beyond = np.nextafter(reached, np.array(-side * np.inf, dtype)).astype(float)
    assert np.all((side * beyond < side * limits) | (np.abs(limits) < 1e-38))


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
def test_the_change_from_compute_step_stays_inside_too(view_way, dtype):
    x = np.linspace(0.2, 90, 999).astype(dtype)
    opt = view_way.optimizer(ao.SGD(lr=1, bounds=(0.1, None)))
    x += view_way.numpy(opt.compute_step(*view_way.arrays((x, np.full_like(x, 99)))))
    assert 0.1 <= x.astype(float).min() <= x.max() < 0.1 + 200 * np.finfo(dtype).eps


def test_feasible_and_the_projected_gradient(way):
    groups = {"ball": {"project": lambda x: x / max(1.0, float((x @ x) ** 0.5))}}
    groups |= {"still": {"frozen": True}, "box": {"bounds": (0, 1), "weight_decay": 2}}
    if way.emulated:
        groups["ball"] = {
            "project": lambda x: way.arrays(way.numpy(x) / np.linalg.norm(way.numpy(x)))
        }
    opt = way.optimizer(ao.SGD(groups=groups))
    given = {"ball": np.array([0, 2.0]), "box": np.array([-1, 0, 0.5, 3]), "still": np.ones(1)}
    x = opt.feasible(outside := way.arrays(given))
    assert_same(way.numpy(outside), given)
    assert_close(way.numpy(x), given | {"ball": np.array([0, 1]), "box": np.array([0, 0, 0.5, 1])})

    grads = {"ball": np.array([0, -1e9]), "box": np.array([5, -5, 1, -9.0]), "still": np.ones(1)}
    slope = way.numpy(opt.projected_gradient(x, way.arrays(grads)))
    assert_close(slope, {"ball": 0, "box": np.array([0, -5, 2, 0]), "still": 0})
    assert [opt.is_stationary(x, way.arrays(grads), gtol) for gtol in (4.9, 5)] == [False, True]
    assert opt.t == 0
