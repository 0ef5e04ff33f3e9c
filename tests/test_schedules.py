"""Schedules against hand values, and against torch's and optax's."""

import importlib
import pickle

import numpy as np
import pytest

import arrayopt as ao
from arrayopt import schedules as s

from .ways import assert_close

HAND_VALUES = [
    (s.Constant(2), [2, 2]),
    (s.Linear(4, 1, 3), [4, 3, 2, 1, 1]),
    (s.Polynomial(5, 1, 2), [5, 2, 1, 1]),
    (s.Exponential(8, 0.25, 2), [8, 4, 2, 1]),
    (s.Step(8, 0.5, 2), [8, 8, 4, 4, 2]),
    (s.Piecewise([1, 3], [5, 6, 7]), [5, 6, 6, 7, 7]),
    (s.InverseTime(12), [12, 6, 4, 3]),
    (s.Cosine(5, 3, 1), [5, 4, 2, 1, 1]),
    (s.CosineRestarts(2, 1, growth=2), [2, 2, 1, 2, 1 + 0.5**0.5, 1]),
    (s.OneCycle(8, 5, 0.6, 2, 2), [4, 6, 8, 5, 2, 2]),
    (s.OneCycle(8, 2, 0.5, 2, 2), [8, 2]),
    (s.Cyclic(1, 5, 2, factor=0.5), [1, 3, 5, 3, 1, 2, 3]),
    (s.Warmup(s.Linear(4, 2, 1), 2), [0, 2, 4, 2]),
    (s.Warmup(3, 2, start=1), [1, 2, 3, 3]),
]


def test_every_schedule_has_hand_values():
    assert {type(schedule).__name__ for schedule, _ in HAND_VALUES} == set(s.__all__)


@pytest.mark.parametrize(("schedule", "expected"), HAND_VALUES, ids=repr)
def test_hand_values_after_pickling_and_saving(schedule, expected, tmp_path):
    ao.save(tmp_path / "run", ao.Optimizer(ao.SGD(lr=pickle.loads(pickle.dumps(schedule)))))
    (opt, _), x = ao.load(tmp_path / "run"), np.zeros(())
    assert opt.policy.lr == schedule
    assert_close([-opt.compute_step(x, 1.0) for _ in expected], expected)
    assert 0 <= schedule(2**40) <= 12


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.Cosine(0.1, -1), "steps=-1"),
        (lambda: s.Step(0.1, 0.5, 0), "steps=0"),
        (lambda: s.Linear(np.nan, 1, 5), "start=nan"),
        (lambda: s.Piecewise([2, 1], [1, 2, 3]), "must increase"),
        (lambda: s.Piecewise([1], [1]), "one more entry"),
        (lambda: s.Piecewise([1.5], [1, 2]), r"boundaries\[0\]=1.5"),
    ],
)
def test_bad_fields(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_any_float_field_may_be_a_schedule(way):
    policy = ao.SGD(lr=1, momentum=s.Piecewise([2], [0.5, 0.25]), clip_value=s.Linear(4, 2, 2))
    assert_close(way.trajectory(policy, 0.0, [9.0] * 3), [-4, -9, -12.25])


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("ours", "name", "settings"),
    [
        (s.Linear(0.25, 1, 7), "LinearLR", {"start_factor": 0.25, "total_iters": 7}),
        (s.Polynomial(1, 0, 30, 1.5), "PolynomialLR", {"total_iters": 30, "power": 1.5}),
        (s.Exponential(1, 0.9), "ExponentialLR", {"gamma": 0.9}),
        (s.Step(1, 0.3, 7), "StepLR", {"step_size": 7, "gamma": 0.3}),
        (s.Piecewise([3, 9], [1, 0.5, 0.25]), "MultiStepLR", {"milestones": [3, 9], "gamma": 0.5}),
        (s.Cosine(1, 40, 0.1), "CosineAnnealingLR", {"T_max": 40, "eta_min": 0.1}),
        (s.CosineRestarts(1, 7), "CosineAnnealingWarmRestarts", {"T_0": 7}),
        (
            s.CosineRestarts(1, 3, 2, 0.1),
            "CosineAnnealingWarmRestarts",
            {"T_0": 3, "T_mult": 2, "eta_min": 0.1},
        ),
        (s.OneCycle(2, 41), "OneCycleLR", {"max_lr": 2, "total_steps": 41}),
        (
            s.Cyclic(1, 3, 6, 0.5),
            "CyclicLR",
            {"base_lr": 1, "max_lr": 3, "step_size_up": 6, "mode": "triangular2"},
        ),
    ],
)
def test_against_torch(ours, name, settings):
    torch = importlib.import_module("torch")
    opt = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = getattr(torch.optim.lr_scheduler, name)(opt, **settings)
    for t in range(40):
        assert_close(ours(t), theirs.get_last_lr()[0])
        opt.step(), theirs.step()


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("ours", "name", "arguments"),
    [
        (s.Constant(2), "constant_schedule", (2,)),
        (s.Linear(3, 1, 9), "linear_schedule", (3, 1, 9)),
        (s.Polynomial(3, 1, 9, 3), "polynomial_schedule", (3, 1, 3, 9)),
        (s.Exponential(3, 0.5, 9), "exponential_decay", (3, 9, 0.5)),
        (s.Cosine(2, 9, 0.5), "cosine_decay_schedule", (2, 9, 0.25)),
        (s.Warmup(s.Cosine(2, 25), 5, 0.1), "warmup_cosine_decay_schedule", (0.1, 2, 5, 30)),
    ],
)
def test_against_optax(ours, name, arguments):
    theirs = getattr(importlib.import_module("optax"), name)(*arguments)
    assert_close([ours(t) for t in range(40)], [float(theirs(t)) for t in range(40)], 1e-5, 1e-6)


@pytest.mark.parametrize("steps", [0, 1e1])
def test_a_length_of_zero_is_over_at_once_and_may_be_written_as_a_float(steps):
    ramps = s.Cosine(1, steps, 0.5), s.Linear(1, 0.5, steps), s.Polynomial(1, 0.5, steps)
    assert [ramp(int(steps)) for ramp in (*ramps, s.Warmup(0.5, steps))] == [0.5] * 4
