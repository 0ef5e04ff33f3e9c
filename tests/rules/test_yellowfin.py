"""Both forms of YellowFin on real problems and on degenerate gradients."""

import functools

import numpy as np
import pytest
from scipy.optimize import minimize, rosen, rosen_der
from scipy.special import expit

import arrayopt as ao

from ..policies import both_floats, random_run
from ..ways import FUSED, assert_close, assert_same
from . import digits_mlp
from .yellowfin_by_hand import iterates

scales = pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
both_forms = pytest.mark.parametrize("form", [ao.YellowFin, ao.RumaleYellowFin])

rng = np.random.default_rng(0)
X = rng.standard_normal((200, 10)) * np.geomspace(1, 0.2, 10)
y = X @ rng.standard_normal(10) + 0.5 * rng.standard_normal(200)


def least_squares(w):
    residual = X @ w - y
    return np.mean(residual**2) / 2, X.T @ residual / len(y)


def logistic(w):
    margin = np.sign(y) * (X @ w)
    return np.mean(np.logaddexp(0, -margin)), -X.T @ (np.sign(y) * expit(-margin)) / len(y)


def rosenbrock(w):
    return rosen(w), rosen_der(w)


def losses(policy, problem, x, steps, scale=1):
    opt, history = ao.Optimizer(policy), []
    for _ in range(steps):
        loss, g = problem(x)
        history.append(loss)
        opt.step(x, [scale * each for each in g] if isinstance(g, list) else scale * g)
    return np.array(history)


@scales
@pytest.mark.parametrize(
    ("problem", "start"),
    [(least_squares, [0.0] * 10), (logistic, [0.0] * 10), (rosenbrock, [-1.2, 1])],
)
def test_converges_untuned_and_stays_converged(problem, start, scale):
    best = minimize(problem, start, jac=True, method="BFGS", tol=1e-12).fun
    history = losses(ao.YellowFin(), problem, np.array(start), 20_000, scale)
    assert history[4999:].max() - best < 1e-6


@pytest.mark.parametrize(
    "settings",
    [{}, {"precondition": False}, {"lr": ao.schedules.Cyclic(0.1, 2, 30), "window_width": 4}],
    ids=repr,
)
@pytest.mark.parametrize("start", [0.0, 0.5, 40.0])
def test_follows_its_documented_equations(settings, start):
    def gradient(k, w):  # a smooth descent releases the brake, and a spike is clipped
        return least_squares(w)[1] * (1e3 if k == 90 else 1)

    x, opt = np.full(10, start), ao.Optimizer(ao.YellowFin(**settings))
    for k, expected in enumerate(iterates(x, gradient, 150, **settings), 1):
        assert_close(opt.step(x, gradient(k, x)), expected, 1e-6, 1e-7)


@scales
def test_converges_untuned_on_the_mlp_and_stays_converged(scale):
    images, _, labels, _ = digits_mlp.load_data()
    problem = functools.partial(digits_mlp.loss_and_grads, X=images[:150], y=labels[:150])
    history = losses(ao.YellowFin(), problem, digits_mlp.new_model(hidden=32), 20_000, scale)
    assert history[0] > 2
    assert history[4999:].max() < 1e-3


def test_rumales_form_converges_and_then_overflows_with_advice():
    policy = ao.RumaleYellowFin()
    history = losses(policy, least_squares, np.zeros(10), 1000)
    assert history.min() < 1.001 * least_squares(np.linalg.lstsq(X, y)[0])[0]
    x = np.zeros(10)
    with np.errstate(over="ignore"), pytest.raises(ao.NonFiniteError, match=r"arrayopt\.YellowFin"):
        losses(policy, least_squares, x, 50_000)
    assert np.isfinite(x).all()


@both_forms
@both_floats
@pytest.mark.parametrize("size", [1, 1e-18, 1e18, 1e-100, 1e100, 1e-160, 1e160])
def test_constant_gradients_of_any_size_never_spoil_the_state(way, form, dtype, size):
    run = way.start(form(), np.ones(3, dtype))
    run.step(np.zeros(3))
    try:
        for _ in range(30):
            run.step(np.full(3, size))
    except ao.NonFiniteError:
        assert size != 1
    assert np.isfinite([run.params, *run.state().values()]).all()


def test_the_papers_rate():
    # On the first step u = 1, L = ‖g‖ = 5 and the warm-up is 1/200.
    g = np.array([3.0, 4])
    assert_close(FUSED.start(ao.YellowFin(paper_rate=True), 0 * g).step(g), -g / 200 / 25)


def test_a_changed_rate_scales_rumales_step_by_its_ratio_to_the_first(way):
    [x], grads = random_run(0, [(4,)], 4)
    steps = np.diff([x, *way.trajectory(ao.RumaleYellowFin(), x, [g for [g] in grads])], axis=0)
    run = way.start(ao.RumaleYellowFin(), x)
    assert_same(run.step(0 * x, lr=0), x)
    for [g], step, ratio in zip(grads, steps, [1, 0.5, 0, 3], strict=True):
        x = x + ratio * step
        assert_close(run.step(g, lr=0.01 * ratio), x)


@pytest.mark.parametrize("policy", [ao.YellowFin(precondition=False), ao.RumaleYellowFin()])
def test_stats_say_what_was_tuned(policy):
    opt, [x], grads = ao.Optimizer(policy), *random_run(0, [(4,)], 30)
    for [g] in grads[:-1]:
        opt.step(x, g)
    velocity, before = opt.state[""].velocity.copy(), x.copy()
    g = 0.1 * grads[-1][0]
    opt.step(x, g)
    assert_close(x - before, opt.stats["momentum"] * velocity - opt.stats["tuned_lr"] * g)
