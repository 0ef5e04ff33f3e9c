"""Weighted gradients under `accumulate`, `flush`, and the factor on the rate."""

import pickle

import numpy as np
import pytest

import arrayopt as ao

from ..policies import every_policy, random_run
from ..ways import assert_close, assert_same


@every_policy
def test_weighted_gradients_equal_their_weighted_mean(way, make):
    x, grads = random_run(0, [(3, 2)], 6)
    parts, whole = way.start(make(accumulate=3), x), way.start(make(), x)
    for group, weights in ((grads[:3], [8, 8, 3]), (grads[3:], [1e-200, 5e-200, 2e-200])):
        for g, weight in zip(group, weights, strict=True):
            parts.step([np.full((3, 2), np.nan)], weight=0)
            parts.step(g, weight=weight)
        assert_close(parts.params, whole.step([np.average(group, axis=0, weights=weights)[0]]))


def test_equal_weights_round_as_none_do(way):
    x, grads = random_run(0, [(9,)], 6, "f4")
    plain, weighted = (way.start(ao.Adam(accumulate=3), x) for _ in range(2))
    for g in grads:
        assert_same(weighted.step(g, weight=np.int64(7)), plain.step(g))


@pytest.mark.parametrize("weight", [-1, np.nan, np.inf, None, "3"])
def test_a_bad_weight(weight):
    with pytest.raises((TypeError, ValueError), match="weight="):
        ao.Optimizer(ao.SGD()).step(np.zeros(1), [1], weight=weight)


def test_flush_steps_on_a_partial_group(way):
    opt = way.optimizer(ao.SGD(lr=1, accumulate=9, groups={"2": {"frozen": True}}))
    x = way.arrays([np.zeros(())] * 4)
    assert (opt.flush(x), opt.t) == (x, 0)
    x = opt.update(x, way.arrays([1.0, 4.0, 1.0, None]), weight=3)
    opt = pickle.loads(pickle.dumps(opt))
    x = opt.update(x, way.arrays([5.0, None, 1.0, None]))
    assert (opt.held, opt.t) == (2, 0)
    assert_close(way.numpy(opt.flush(x, lr=2)), [-4, -6, 0, 0])
    assert (opt.held, opt.t) == (0, 1)


def test_update_and_flush_leave_what_cannot_change():
    opt, x = ao.Optimizer(ao.SGD(lr=1, accumulate=2)), {"b": 1.0}
    assert (opt.flush(opt.update(x, {"b": 3.0})), x) == ({"b": -2.0}, {"b": 1.0})


def test_the_factor_reaches_every_rate_down_to_the_floor():
    opt = ao.Optimizer(ao.SGD(lr=lambda t: 8.0, groups={"1": {"lr": 2}, "2": ao.SGD(lr=0.5)}))
    opt.lr_factor, opt.lr_floor, x = 0.25, 1, [0.0] * 3
    assert opt.update(x, [1.0] * 3) == [-2, -1, -0.5]
    assert (opt.update(x, [1.0] * 3, lr=16)[0], opt.stats["lr"]) == (-4, 4)
    opt.reset()
    assert opt.update(x, [1.0] * 3) == [-8, -2, -0.5]


def test_a_flush_rounds_alike_whether_or_not_the_run_was_reloaded():
    for seed in range(20):
        x, grads = random_run(seed, [(5,), (3,)], 1)
        opt = ao.Optimizer(ao.SGD(accumulate=3, clip_norm=0.1))
        opt.step(x, grads[0])
        results = []
        for each in (pickle.loads(pickle.dumps(opt)), opt):
            own = each.step([leaf.copy() for leaf in x], [grads[0][0], None])
            results.append((each.flush(own), each.stats))
        assert_same(*results)
