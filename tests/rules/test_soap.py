"""What is particular to SOAP. Its outside trajectories are in test_reference.py."""

import numpy as np
import pytest
from scipy.stats import ortho_group

import arrayopt as ao

from ..policies import random_run
from ..ways import FUSED, PORTABLE, assert_close, assert_same


def soap(**changes):
    return ao.SOAP(**{"lr": 0.1, "precondition_frequency": 3, "weight_decay": 0} | changes)


def test_rotating_the_problem_rotates_the_steps():
    [x], grads = random_run(0, [(4, 4)], 12)
    p, q = ortho_group.rvs(4, 2, random_state=0)
    plain = FUSED.trajectory(soap(), x, [g for [g] in grads])[-1]
    rotated = FUSED.trajectory(soap(), p @ x @ q, [p @ g @ q for [g] in grads])[-1]
    assert_close(rotated, p @ plain @ q)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (5,), (3, 4)])
def test_what_is_not_rotated_takes_adams_steps_from_the_second(way, shape):
    x, grads = random_run(0, [shape], 8)
    found = way.trajectory(soap(eps=1e-30, max_precondition_dim=2), x, grads)
    adam = ao.Adam(lr=0.1, beta1=0.95, beta2=0.95, eps=1e-30)
    assert_close(found, [x, *FUSED.trajectory(adam, x, grads[1:])])


def test_leaves_of_one_shape_step_as_each_would_alone(way):
    x, grads = random_run(0, [(3, 3)] * 3 + [(4,)] * 2 + [(2, 3)] * 2 + [(6, 2)] * 2, 9)
    grads[0][1] = grads[4][2] = None
    policy = soap(max_precondition_dim=5)
    for i, found in enumerate(way.trajectory(policy, x, grads)[-1]):
        own = [g[i] for g in grads if g[i] is not None]
        assert_close(found, PORTABLE.trajectory(policy, x[i], own)[-1], 1e-7)


def test_a_filter_is_a_matrix_with_a_row_for_each(way):
    [x], grads = random_run(0, [(4, 2, 2)], 8)
    flat = FUSED.trajectory(soap(), x.reshape(4, 4), [g.reshape(4, 4) for [g] in grads])
    filters = way.trajectory(soap(), np.asfortranarray(x), [g for [g] in grads])
    assert_close(filters[-1].reshape(4, 4), flat[-1])


def test_a_zero_first_gradient_does_not_keep_it_from_learning_the_curvature():
    p, q = ortho_group.rvs(8, 2, random_state=0)
    a, b = (each * np.logspace(0, -2, 8) @ each.T for each in (p, q))

    def loss_after_200_steps(rule):
        x, opt = np.ones((8, 8)), ao.Optimizer(rule(lr=ao.schedules.Cosine(0.1, 200)))
        opt.step(x, 0 * x)
        for _ in range(200):
            opt.step(x, a @ x @ b)
        return np.vdot(x, a @ x @ b)

    assert loss_after_200_steps(soap) < 0.2 * loss_after_200_steps(ao.Adam)


def test_a_nan_is_propagated_on_request():
    run = FUSED.start(soap(nonfinite="propagate"), np.zeros((3, 3)))
    for _ in range(5):
        run.step(np.full((3, 3), np.nan))
    assert np.isnan(run.params).all()


def test_minimize_resumes_exactly_and_does_not_take_the_idle_step_for_convergence():
    def fun(x):
        return float(np.sum((x - np.eye(3)) ** 2)), 2 * (x - np.eye(3))

    x0 = random_run(0, [(3, 3)], 0)[0][0]
    first = ao.minimize(fun, x0, soap(), jac=True, maxiter=2)
    assert not first.success
    resumed = ao.minimize(fun, first.x, jac=True, maxiter=9, optimizer=first.optimizer)
    assert_same(resumed.x, ao.minimize(fun, x0, soap(), jac=True, maxiter=11).x)
