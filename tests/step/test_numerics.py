"""Values at the edges of floating point, worked out by hand."""

import contextlib

import numpy as np
import pytest

import arrayopt as ao

from ..policies import POLICIES, both_floats, call_rule, every_policy, name_of
from ..ways import FUSED, assert_close, assert_same


def last(way, policy, x, *grads):
    return way.trajectory(policy, np.array(x), [np.array(g, np.array(x).dtype) for g in grads])[-1]


def test_eps_is_added_after_bias_correction(way):
    assert_close(last(way, ao.Adam(lr=0.1), 0.0, 1e-8), -0.05)


def test_adadelta_keeps_the_rate_out_of_its_average(way):
    assert_close(last(way, ao.Adadelta(lr=0.5), 0.0, 1, 1), -0.00320334, atol=5e-9)


def test_centred_rmsprops_variance_never_rounds_below_zero(way):
    g = np.arange(1, 101, dtype="f4")
    assert np.isfinite(last(way, ao.RMSprop(rho=0.9, centered=True), 0 * g, *[g] * 500)).all()


def test_leaves_share_one_count(way):
    assert_close(way.start(ao.Adam(lr=0.1), [0.0, 0.0]).step([1.0, -1.0]), [-0.1, 0.1], 1e-7)


def test_moments_advance_at_rate_zero(way):
    run = way.start(ao.Adam(lr=0), np.array([1.0, 2]))
    assert run.step(np.array([0.0, 1])).tolist() == [1, 2]
    assert_close(run.state(), {"m": np.array([0, 0.1]), "v": np.array([0, 0.001])})


@pytest.mark.parametrize(
    ("dtype", "scale", "limit"),
    [
        ("float32", 1, 1),
        ("float32", 1e20, 1),
        ("float32", 5e37, 1e-3),
        ("float32", 1e-25, 1e-26),
        ("float64", 1e200, 1),
        ("float64", 1e-200, 1e-201),
    ],
)
def test_clip_norm_at_any_scale(way, dtype, scale, limit):
    run = way.start(ao.SGD(lr=1, clip_norm=limit), [np.zeros((), dtype)] * 2)
    result = run.step([np.array(3 * scale, dtype), np.array(4 * scale, dtype)])
    assert_close(result, [-0.6 * limit, -0.8 * limit], rtol=1e-6, atol=0)


def test_clip_norm_leaves_a_short_gradient_alone_and_comes_before_decay(way):
    policy = ao.SGD(lr=1, clip_norm=5, weight_decay=0.5)
    assert last(way, policy, [8.0, 8], [1, 2]).tolist() == [3, 2]
    assert last(way, policy, [8.0, 8], [6, 8]).tolist() == [1, 0]


@pytest.mark.parametrize("make", [m for m in POLICIES if m.func.squares_gradient], ids=name_of)
@pytest.mark.parametrize(("dtype", "size"), [("float32", 2e19), ("float64", 2e154)])
def test_a_square_that_overflows_is_refused_unless_clipped(way, make, dtype, size):
    x, g = {"w": np.zeros(2, dtype)}, {"w": np.array([1, size], dtype)}
    run = way.start(make(), x)
    with pytest.raises(ao.NonFiniteError, match=rf"grads\['w'\].*norm overflows {dtype}"):
        run.step(g)
    assert_same(run.params, x)
    assert -2 < way.start(make(clip_norm=1), x).step(g)["w"][1] < 0


@every_policy
def test_gradients_just_below_the_limit_never_spoil_the_state(way, make):
    run = way.start(make(), np.zeros(2, "f4"))
    for sign in [1] * 20 + [-1, 1] * 3:
        with contextlib.suppress(ao.NonFiniteError):
            run.step(np.array([1, sign * 1.5e19], "f4"))
    assert all(np.isfinite(array).all() for array in (run.params, *run.state().values()))


def test_a_rate_beyond_the_dtype_is_refused(way):
    with pytest.raises(ValueError, match="lr is too large for float32"):
        last(way, ao.SGD(lr=1e300), np.ones(2, "f4"), [0, 1])


def test_decay_that_makes_the_square_overflow_is_refused(way):
    run = way.start(ao.Padam(weight_decay=0.1), np.full(2, 1e21, "f4"))
    with pytest.raises(ao.NonFiniteError, match=r"params reaches 1e\+21"):
        run.step(np.ones(2, "f4"))


def test_sgd_accepts_a_gradient_whose_square_overflows(way):
    assert_close(last(way, ao.SGD(lr=1), np.zeros(2, "f4"), [1, 2e19]), np.array([-1, -2e19]), 1e-6)


def test_eps_that_would_round_to_zero_is_refused(way):
    with pytest.raises(ValueError, match="eps rounds to zero in float32"):
        last(way, ao.Adam(eps=1e-50), np.zeros(2, "f4"), [0, 1])
    assert last(way, ao.Adam(eps=1e-50), [0.0], [0]) == 0


@every_policy
def test_nonfinite_skip(way, make):
    x, g = np.array([1.0, 2]), np.array([3.0, 4])
    bad, run = np.array([1, np.nan]), way.start(make(nonfinite="skip"), x)
    assert_same(run.step(bad), x)
    run.step(g), run.step(bad)
    assert_same(run.step(g), last(way, make(), x, g, g))
    assert (run.holder.t, run.holder.skipped) == (2, 2)


@every_policy
@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nonfinite_propagate(way, make, clip_norm, bad):
    policy = make(nonfinite="propagate", clip_norm=clip_norm)
    result = last(way, policy, [1.0, 2], [1, 1], [1, bad], [1, 1])[1]
    takes_signs = name_of(make) in ("Lion", "Rprop") and bad == np.inf and not clip_norm
    assert np.isfinite(result) == takes_signs


def test_subnormal_state_reaches_zero(way):
    run = way.start(ao.Adam(), np.zeros(1, "f4"))
    for g in [1] + [0] * 2000:
        run.step(np.array([g], "f4"))
    assert run.state()["m"] == 0


@every_policy
@pytest.mark.parametrize("lr", [0.5, np.float64(0.5), np.array(0.5)], ids=repr)
def test_the_rate_does_not_widen_float32(way, make, lr):
    x, policy = np.ones(2, "f4"), make(lr=lr)
    run = way.start(policy, x)
    step, _ = call_rule(policy, x, x.astype("f8"), policy.init_state(x), np.int64(1))
    assert {a.dtype.name for a in (run.step(x, lr=lr), step, *run.state().values())} == {"float32"}


@pytest.mark.parametrize("t", [2**24, 2**31 - 1, 2**63])
def test_the_count_does_not_narrow(t):
    opt = ao.Optimizer(ao.Adam(lr=0.1))
    opt.step(np.zeros(1), np.zeros(1))
    opt.t = t
    assert_close(opt.step(np.zeros(1), np.ones(1)), -0.01 / (0.001**0.5 + 1e-8))
    assert opt.t == t + 1


@both_floats
@pytest.mark.parametrize("partial", [0, 1e-9, 0.01, 0.125, 0.3, 0.49999])
def test_padams_power_is_good_to_a_few_ulp(way, dtype, partial):
    info = np.finfo(dtype)
    g = np.geomspace(info.smallest_normal**0.49, info.max**0.45, 20_001).astype(dtype)
    policy = ao.Padam(lr=1, beta1=0, beta2=0, partial=partial, eps=info.smallest_normal)
    step = way.start(policy, np.zeros_like(g)).step(g)
    base, exponent = (g * g + info.smallest_normal).astype(np.longdouble), g.dtype.type(partial)
    assert_close(step, -g / base**exponent, rtol=4 * info.eps, atol=0)


def test_the_error_of_a_float32_sum_does_not_grow_with_its_length():
    """In float32 throughout, a lane that holds the first square would lose every other."""
    g, run = np.ones(2**20, "f4"), FUSED.start(ao.Adam(), np.zeros(2**20, "f4"))
    g[:: 2**13] = 2.0**13
    run.step(g)
    exact = np.sum(g.astype(float) ** 2)
    assert run.holder.stats["grad_norm"] ** 2 == pytest.approx(exact, rel=3e-7)
