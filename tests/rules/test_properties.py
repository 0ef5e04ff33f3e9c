"""Every policy crossed with the properties that every rule must have."""

import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import arrayopt as ao

from ..policies import both_floats, call_rule, every_policy, policies, random_run
from ..ways import FUSED, PORTABLE, assert_close, assert_same

OPTIONS = ("clip_norm", "weight_decay", "decoupled_weight_decay")
seeds = st.integers(0, 2**32)
shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=7)
models = st.lists(shapes, min_size=1, max_size=3)
TOLERANCE = {"float32": {"rtol": 1e-4, "atol": 1e-5}, "float64": {"rtol": 1e-10, "atol": 1e-12}}


@every_policy
@both_floats
@settings(max_examples=5)
@given(data=st.data(), seed=seeds, shape=shapes)
def test_equals_the_bare_function(way, make, dtype, data, seed, shape):
    policy = data.draw(policies(make))
    [x], grads = random_run(seed, [shape], 5, dtype)
    run, state = way.start(policy, x), policy.init_state(x)
    for t, [g] in enumerate(grads, 1):
        step, state = call_rule(policy, x, g, state, t)
        x = x + step
        assert step.dtype == dtype
        assert_close(run.step(g), x, **TOLERANCE[dtype])


def diverge_together(run, portable, grads, dtype):
    """Compare each step. Only a run that has blown up may be refused, and then on both paths."""
    for g in grads:
        live = run.way.arrays(g)
        try:
            expected = portable.step(g)
        except ao.NonFiniteError:
            assert max(np.abs(leaf).max(initial=0) for leaf in portable.params) > 1e9
            with pytest.raises(ao.NonFiniteError):
                run.step_live(live)
            return True
        run.step_live(live)
        assert_same(run.way.numpy(live), g)
        assert_close(run.params, expected, **TOLERANCE[dtype])
    return False


def test_a_divergent_draw_is_refused_on_both_paths():
    """With no memory AdaBelief's variance is zero, so each step is the gradient over eps."""
    policy = ao.AdaBelief(lr=0.58, beta1=0, beta2=0, eps_root=0, nesterov=True, clip_norm=0.99)
    policy.set_params(weight_decay=0.044, decoupled_weight_decay=False)
    x, grads = random_run(3310395, [(), ()], 4, "float32")
    run = FUSED.start(policy, x)
    assert diverge_together(run, PORTABLE.start(policy, x), grads, "float32")
    assert np.abs(run.params).max() > 1e29


@every_policy
@both_floats
@settings(max_examples=5)
@given(data=st.data(), seed=seeds, model=models)
def test_equals_the_portable_path_and_keeps_dtypes(way, make, dtype, data, seed, model):
    policy = data.draw(policies(make, OPTIONS))
    x, grads = random_run(seed, model, 4, dtype)
    run, portable = way.start(policy, x), PORTABLE.start(policy, x)
    if diverge_together(run, portable, grads, dtype):
        reject()
    for i, shape in enumerate(model):
        assert_close(run.state(str(i)), portable.state(str(i)), **TOLERANCE[dtype])
        assert run.params[i].shape == shape
        assert {a.dtype.name for a in (run.params[i], *run.state(str(i)).values())} == {dtype}


@pytest.mark.parametrize("policy", [ao.Adadelta(), ao.Padam(), ao.AdamW(), ao.SGD(momentum=0.9)])
@both_floats
def test_elementwise_rules_match_numpy_bit_for_bit(policy, dtype):
    x, grads = random_run(0, [(20_011,), (3, 5)], 5, dtype)
    assert_same(FUSED.trajectory(policy, x, grads), PORTABLE.trajectory(policy, x, grads))


@every_policy
@both_floats
@settings(max_examples=5)
@given(data=st.data(), seed=seeds)
def test_zero_gradients_move_nothing(way, make, dtype, data, seed):
    [x], [[g]] = random_run(seed, [(3,)], 1, dtype)
    run = way.start(data.draw(policies(make, ["clip_norm"])).set_params(weight_decay=0), x)
    for _ in range(4):
        assert_same(run.step(np.zeros_like(x)), x)
    assert all(np.isfinite(a).all() for a in (run.step(g), *run.state().values()))


@every_policy
@both_floats
def test_zero_gradients_in_mid_run_stay_finite(way, make, dtype):
    [x], [[g]] = random_run(0, [(3,)], 1, dtype)
    run = way.start(make(), x)
    for scale in [1] * 3 + [0] * 30 + [1] * 30:
        run.step(scale * g)
    assert all(np.isfinite(a).all() for a in (run.params, *run.state().values()))


@every_policy
@both_floats
@settings(max_examples=2)
@given(data=st.data(), seed=seeds, size=st.integers(230_000, 300_000))
def test_the_thread_count_changes_no_bit(make, dtype, data, seed, size):
    policy = data.draw(policies(make, OPTIONS))
    x, grads = random_run(seed, [(size,), (5,), (33, 1001)], 3, dtype)
    results = []
    for count in (1, 2, 7):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("arrayopt._backends.cpu.threads.available_threads", lambda n=count: n)
            run = FUSED.start(policy, x)
            results.append([(run.step(g), run.holder.stats) for g in grads])
    assert_same(results[1:], results[:1] * 2)


@every_policy
def test_a_run_at_rate_zero_moves_nothing(way, make):
    x, grads = random_run(0, [(4,)], 25)
    assert_same(way.trajectory(make(lr=0, weight_decay=0.1), x, grads)[-1], x)


@every_policy
def test_mixed_dtypes_are_one_model(way, make):
    policy = make(clip_norm=1.0)
    x, grads = random_run(0, [(4,), (3,)], 8)

    def mixed(pair):
        return [pair[0].astype("float32"), pair[1]]

    result = way.trajectory(policy, mixed(x), map(mixed, grads))[-1]
    assert [leaf.dtype for leaf in result] == ["float32", "float64"]
    assert_close(result, PORTABLE.trajectory(policy, x, grads)[-1], rtol=2e-6, atol=1e-7)
