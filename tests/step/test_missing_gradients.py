"""Gradients that are None at some steps and not at others."""

import copy
import io

import numpy as np
import pytest

import arrayopt as ao
from arrayopt._step import plan

from ..policies import random_run
from ..ways import FUSED, assert_close, assert_same

SHAPES = [(3, 4), (5,), (), (2, 7), (17,), (4, 2)]


def with_gaps(seed, steps, dtype="f8"):
    x, grads = random_run(seed, SHAPES, steps, dtype)
    rng = np.random.default_rng(seed)
    return x, [[g if rng.random() < 0.6 else None for g in each] for each in grads]


@pytest.mark.parametrize(
    "policy", [ao.NAdam(), ao.Padam(average=0.5), ao.NovoGrad(), ao.Lookahead(ao.Adam())], ids=repr
)
def test_each_leaf_moves_as_it_would_alone(way, policy):
    x, grads = with_gaps(0, 14)
    together = way.trajectory(policy, x, grads)[-1]
    for i, leaf in enumerate(x):
        own = [each[i] for each in grads if each[i] is not None]
        assert_close(together[i], FUSED.trajectory(policy, leaf, own)[-1])


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, np.ndarray.tolist, np.float32, lambda g: np.stack([g, g], -1)[..., 0]],
)
def test_odd_arrays_come_and_go(view_way, form):
    rng, opt = np.random.default_rng(0), view_way.optimizer(ao.SGD(lr=1))
    buffer, expected = view_way.arrays(np.zeros((3, 2, 6))), np.zeros((3, 2, 6))
    for _ in range(12):
        gs, present = rng.integers(9, size=(3, 2, 3)).astype(float), rng.random(3) < 0.5
        grads = [form(g) if there else None for g, there in zip(gs, present, strict=True)]
        if view_way.library == "cupy":
            grads = [None if g is None else view_way.arrays(np.asarray(g)) for g in grads]
        opt.step([buffer[i, :, ::2] for i in range(3)], grads)
        expected[present, :, ::2] -= gs[present]
        assert_same(view_way.numpy(buffer), expected)


def test_a_gradient_that_comes_back_is_checked_again(view_way):
    x, g = view_way.arrays([[np.zeros(2), np.zeros(2)], np.ones(2)])
    opt = view_way.optimizer(ao.SGD(lr=1))
    for grads in ([g, None], [None, g], [g, None]):
        opt.step(x, grads)
    with pytest.raises(ValueError, match=r"grads\['1'\] has shape \(1,\)"):
        opt.step(x, [None, g[:1]])
    with pytest.raises(ao.NonFiniteError, match=r"grads\['1'\] holds NaN"):
        opt.step(x, [None, view_way.arrays(np.full(2, np.nan))])
    opt.step(x, [None, x[1]])
    assert_same(view_way.numpy(x), [np.full(2, -2.0), np.zeros(2)])


@pytest.mark.parametrize(
    "policy",
    [ao.NAdam(clip_norm=0.5), ao.YellowFin(), ao.Adam(clip_norm=0.5, accumulate=2)],
    ids=repr,
)
@pytest.mark.parametrize("seed", range(3))
def test_a_resumed_run_adds_its_sums_in_the_same_order(policy, seed):
    x, grads = with_gaps(seed, 8)
    grads += random_run(seed, SHAPES, 4)[1]  # equal counts must not join leaves in one run only
    whole, y, resumed = ao.Optimizer(policy), copy.deepcopy(x), ao.Optimizer(policy)
    for each in grads:
        ao.save(file := io.BytesIO(), resumed)
        resumed = ao.load(file)[0]
        assert_same(resumed.step(y, each), whole.step(x, each))
        assert resumed.stats == whole.stats


def test_an_old_state_goes_on_from_its_own_counts():
    policy, (x, grads) = ao.NAdam(), with_gaps(1, 12)
    states = [(x, ao.init(policy, x))]
    for each in grads:
        states.append(ao.update(policy, states[-1][0], each, states[-1][1]))
    for t in (9, 2, 10, 10, 7):
        assert_same(ao.update(policy, states[t][0], grads[t], states[t][1])[0], states[t + 1][0])


def test_planning_ends(view_way, monkeypatch):
    x, grads = with_gaps(0, 60)
    run = view_way.start(ao.Adam(), x)
    for each in grads[:20]:
        run.step(each)
    monkeypatch.setattr(plan, "CheckedCall", None)
    monkeypatch.setattr(plan, "lay_out", None)
    for each in grads[20:]:
        run.step(each)
    assert run.holder.t == 60
