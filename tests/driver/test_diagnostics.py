"""find_lr and check_gradient."""

import math

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import arrayopt as ao

from .problems import X, regression, y

matplotlib.use("agg")


def test_find_lr_suggests_a_rate_that_trains():
    batches = ao.minibatches(100 * X, y, batch_size=10, epochs=1)
    found = ao.find_lr(regression, [0] * 3, ao.SGD(), jac=True, batches=batches, low=1e-9)
    assert 1e-6 < found.lr < 1e-4  # descent is stable below about 1e-4
    figure = found.plot()
    assert figure.axes[0].get_xscale() == "log"
    pyplot.close(figure)
    with pytest.raises(ValueError, match="fell at no rate"):
        ao.find_lr(lambda x: (x[0], [-1]), [1], jac=True)


def mixed_loss(p):
    return np.sum(np.abs(p["z"] - 1j) ** 2) + np.sum(np.sin(p["w"])) + 1e3


def mixed_gradient(p):
    return {"z": 2 * (p["z"] - 1j), "w": np.cos(p["w"]), "unused": np.zeros(1)}


@pytest.mark.parametrize(
    ("path", "spoil", "message"),
    [
        ("z", np.conj, "is conjugated "),
        ("z", lambda g: g / 2, "is half"),
        ("w", np.negative, "has the wrong sign"),
        ("w", lambda g: np.r_[g[:-1], 0], "is wrong"),
        ("w", lambda g: g * np.nan, "is wrong"),
        ("w", np.zeros_like, "is wrong"),
        ("unused", np.ones_like, "is wrong"),
    ],
)
def test_check_gradient_names_the_leaf(path, spoil, message):
    x = {"z": np.array([1 + 2j, 3j], "c8"), "w": np.linspace(0, 1, 500, dtype="f4"), "unused": [0]}
    assert ao.check_gradient(mixed_loss, mixed_gradient, x) < 1e-4

    def spoilt(p):
        return mixed_loss(p), mixed_gradient(p) | {path: spoil(mixed_gradient(p)[path])}

    with pytest.raises(ValueError, match=rf"^grads\['{path}'\] {message}[^;]*$"):
        ao.check_gradient(spoilt, True, x)


def in_float32(x):
    x = x.astype("f4")
    return np.sum(np.exp(x) + x**4), np.exp(x) + 4 * x**3


@pytest.mark.parametrize(
    ("fun", "x"),
    [
        (lambda x: (np.sum(np.log(x)), 1 / x), [1e-9]),
        (lambda x: (np.sum(np.log(x)), 1 / x), [1e-9, 1, 1e-4]),
        (lambda x: (math.log(x[0]) + x[1], [1 / x[0], 1]), [1e-9, 100]),
        (lambda x: (np.sum(x**1.5), 1.5 * x**0.5), [0]),
        (lambda x: (np.sum(x**1.5) + 7, 1.5 * x**0.5), [0] * 9),
        (lambda x: (np.sum(x**1.5), 1.5 * x**0.5), [0, 2, 0]),
        (lambda x: (np.sum((-x) ** 1.5), -1.5 * (-x) ** 0.5), [0, 0]),
        (lambda x: (np.sum(np.sin(x)), np.cos(x).astype("f4")), [0.3, 1e3]),
        (lambda x: (np.sum(np.sin(1e4 * x)), 1e4 * np.cos(1e4 * x)), [50.0]),
        (in_float32, np.linspace(-1, 2, 30)),
        (lambda x: (float(in_float32(x)[0]), in_float32(x)[1]), [0.1, 0.7]),
    ],
)
def test_check_gradient_tells_right_from_wrong_where_differences_are_hard(fun, x):
    assert ao.check_gradient(fun, True, x) < 1e-4

    def wrong(x):
        loss, g = fun(x)
        return loss, np.asarray(g) * 1.1 + 0.1

    with pytest.raises(ValueError, match="is wrong"):
        ao.check_gradient(wrong, True, x)


def test_check_gradient_of_a_function_that_changes_x_and_reuses_its_buffer():
    buffer = np.zeros(2)

    def fun(x):
        x -= 3
        return x @ x, np.multiply(2, x, out=buffer)

    assert ao.check_gradient(fun, True, [1, 2]) < 1e-8


def test_noise_does_not_excuse_a_wrong_gradient():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="grads"):
        ao.check_gradient(lambda x: (x @ x + rng.normal(0, 0.1), 5 * x), True, [1, 2])
