"""Under `bounds` and `project`, a run ends at the constrained minimum."""

import numpy as np
import pytest
import scipy.linalg
from sklearn.base import clone

import arrayopt as ao
from arrayopt.projections import Ball, Orthogonal, Simplex, Sphere

from ..policies import all_policies, both_floats, name_of, random_run
from ..ways import FUSED, PORTABLE, assert_close, assert_same


def descended(policy, x, gradient, steps, way=FUSED):
    run = way.start(policy, x)
    for _ in range(steps):
        x = run.step(gradient(x))
    return run


def rule_of(policy):
    return type(policy).__name__


@both_floats
@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [(ao.Adam(lr=0.02), 1e-4), (ao.Adadelta(), 2e-2), (ao.Rprop(), 1e-4), (ao.Prodigy(), 1e-4)],
    ids=["Adam", "Adadelta", "Rprop", "Prodigy"],
)
def test_the_likeliest_probabilities_are_the_frequencies(policy, tolerance, dtype):
    n, policy = np.array([0.6, 0.3, 0.1]), policy.set_params(project=Simplex())
    run = descended(policy, np.full(3, 1 / 3, dtype), lambda p: -n / p, 250, PORTABLE)
    assert_close(run.params, n, 0, tolerance)


@pytest.mark.parametrize("dtype", ["complex128", "complex64"])
def test_the_nearest_point_of_the_disc_from_zero(dtype):
    run = descended(
        ao.Adam(lr=0.05, project=Ball()), np.zeros((), dtype), lambda z: z - (3 + 1j), 250
    )
    assert_close(run.params, (3 + 1j) / 10**0.5, 1e-4)


@both_floats
def test_orthogonal_procrustes(dtype):
    a, b = np.random.default_rng(0).standard_normal((2, 6, 3))
    expected = scipy.linalg.orthogonal_procrustes(a, b)[0]
    start = np.diag([1, 1, np.linalg.det(expected)]).astype(dtype)  # no path changes that sign
    run = descended(ao.Adam(lr=0.05, project=Orthogonal()), start, lambda q: a.T @ (a @ q - b), 250)
    assert_close(run.params, expected, 0, 1e-4)


def test_one_row_of_many_with_a_gradient_is_not_tried_across_its_sphere():
    target, x = np.array([0.4, 0.2, 0.1]), np.tile([1.0, 0, 0], (300, 1))

    def gradient(x):
        return (x - target) * np.eye(len(x), 1)

    run = descended(ao.Adam(lr=0.02, project=Sphere(axis=1)), x, gradient, 250)
    x[0] = target / np.linalg.norm(target)
    assert_close(run.params, x, 0, 1e-4)
    assert run.holder.is_stationary(x, gradient(x), 1e-9)


def test_a_schedule_free_average_reaches_the_bound():
    policy = ao.ScheduleFreeAdamW(lr=0.1, bounds=(0, None))
    run = descended(policy, np.ones(2), lambda x: x - [-1, 2], 1000)
    assert_close(run.averaged(), np.array([0, 2]), 0, 1e-3)


@pytest.mark.parametrize(
    "policy", [ao.YellowFin(), ao.DoG(), ao.Prodigy(), ao.SGD(lr=0.1, clip_norm=1)], ids=rule_of
)
def test_a_blocked_entry_counts_as_zero(policy):
    """A low bound, a high one and a zero `lr_scale` each block one."""
    policy.set_params(bounds=(0, 5), lr_scale=np.array([1, 1, 0, 1, 1]))
    start, target = np.array([0, 5, 1, 1, 1.0]), np.array([2, 3])
    large, zero = (
        descended(policy, start, lambda x, g=g: np.r_[g, -g, g, x[3:] - target], 200).params
        for g in (1e6, 0)
    )
    assert_same(large, zero)
    assert_close(large, np.r_[start[:3], target], 0, 0.1)


def test_an_average_is_on_the_sphere(way):
    if way.emulated:
        pytest.skip("the emulated arrays lack the arithmetic that Sphere needs")
    run = way.start(ao.SGD(lr=1, average="uniform", project=Sphere(5)), np.array([5.0, 0]))
    assert_close(run.step(np.array([2.0, -4])), np.array([3, 4]))
    assert_close(run.step(np.array([0, 8.0])), np.array([3, -4]))
    assert_close(run.averaged(), np.array([5, 0]))


@pytest.mark.parametrize("way", [FUSED, PORTABLE], ids=str)
@pytest.mark.parametrize("good_calls", [0, 1, 2, 3])
def test_an_error_in_project_changes_nothing(way, good_calls):
    """Each of two leaves is projected for the trial, and then for the step."""

    def project(x):
        next(allowed)
        return Ball()(x)

    x, [first, second] = random_run(0, [(3,), (2,)], 2)
    run, straight = (way.start(ao.Adam(lr=0.05, project=p), x) for p in (project, Ball()))
    allowed = iter(range(4))
    before = run.step(first), run.state("0"), run.state("1"), 1
    allowed = (1 / (good_calls - i) for i in range(4))
    with pytest.raises(ZeroDivisionError):
        run.step(second)
    assert_same((run.params, run.state("0"), run.state("1"), run.holder.t), before)
    allowed = iter(range(4))
    assert_same(run.step(second), [straight.step(g) for g in (first, second)][-1])


@pytest.mark.parametrize("rule", [ao.SGD, ao.Adam])
def test_an_undefined_projection_is_refused_or_skipped(rule):
    opt = ao.Optimizer(rule(project=lambda x: np.where(x.any(), x, np.nan)))
    x = np.zeros(2)
    with pytest.raises(ao.NonFiniteError, match="the result of project is not finite"):
        opt.step(x, np.zeros(2))
    opt.policy.nonfinite = "skip"
    assert_same((opt.step(x, np.zeros(2)), opt.t, opt.skipped), (np.zeros(2), 0, 1))


# One quadratic's minimum, and the slope there that each constraint holds. All are exact in binary.
BEST, CURVATURES = np.array([[0.5, -0.375], [0, 0]]), np.array([[1, 2], [0.5, 1]])
START = np.array([[0.25, 0.125], [0.25, -0.125]])
CONSTRAINTS = {
    "bounds": ({"bounds": (-0.375, 0.5)}, np.array([[-1, 2], [0, 0]])),
    "project": ({"project": Ball(0.625)}, -2 * BEST),
    "l1": ({"l1": 0.5}, np.array([[-0.5, 0.5], [0.25, -0.125]])),
}
RATES = {"AdaSqrt": 0.18, "Adadelta": 10, "DoG": 4, "LARS": 10, "Prodigy": 3, "QHSGD": 1}
RATES |= dict.fromkeys(
    ["Adafactor", "Adagrad", "Adan", "FTML", "Muon", "Padam", "SGD", "SGLD"], 0.3
)
RATES |= dict.fromkeys(["ScheduleFreeAdamW", "WNGrad"], 0.3)
"""For the rules that do not converge in 100 steps from a rate of 0.1."""
SETTLING = {"SOAP": {"beta1": 0.8}, "SGLD": {"temperature": 0}}


@all_policies
def test_every_rule_stays_at_a_constrained_minimum_and_finds_it(make):
    def error(start, steps, options, slope):
        policy = clone(make(**SETTLING.get(name_of(make), {})))
        # A falling rate ends the limit cycles that some rules have, with or without a constraint.
        rate = ao.schedules.Cosine(RATES.get(name_of(make), 0.1), 100)
        getattr(policy, "policy", policy).set_params(lr=rate, weight_decay=0, **options)
        opt, x = PORTABLE.optimizer(policy), start.copy()
        for _ in range(steps):
            opt.step(x, CURVATURES * (x - BEST) + slope)
        return np.abs(x - BEST).max()

    free = error(START, 100, {}, 0)
    assert free < 1e-2
    for name, constraint in CONSTRAINTS.items():
        assert error(BEST, 7, *constraint) < 1e-15, name
        assert error(START, 100, *constraint) < free + 1e-2, name
