"""Bad input gets an error that names the leaf, and nothing changes."""

import collections

import numpy as np
import pytest

import arrayopt as ao

from ..policies import every_policy, random_run
from ..ways import assert_same


def model(**changes):
    return {"a": np.ones(3), "b": [np.ones((2, 2)), np.ones(2)]} | changes


BAD_GRADIENTS = {
    "shape": (model(b=[np.ones((2, 2)), np.ones(3)]), ValueError, r"grads\['b/1'\] has shape"),
    "broadcast": (model(b=[np.ones(2), np.ones(2)]), ValueError, r"grads\['b/0'\] has shape"),
    "missing": (model(b=[np.ones((2, 2))]), ValueError, r"params\['b/1'\] has no gradient"),
    "extra": (model(c=np.ones(1)), ValueError, r"grads\['c'\] has no parameter"),
    "flat": (np.ones(9), ValueError, r"params\['a'\] \(like 2 more\) has no gradient"),
    "complex": (model(a=np.ones(3, complex)), TypeError, r"grads\['a'\] has dtype complex128"),
    "boolean": (model(a=np.ones(3, bool)), TypeError, r"grads\['a'\] has dtype bool"),
    "nan": (model(a=np.array([0, 0, np.nan])), ao.NonFiniteError, r"grads\['a'\] holds NaN"),
    "infinity": (
        model(b=[np.ones((2, 2)), np.array([0, -np.inf])]),
        ao.NonFiniteError,
        r"grads\['b/1'\] holds an infinity",
    ),
}


@every_policy
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_bad_gradients(way, make, earlier_steps):
    run, straight = (way.start(make(), model()) for _ in range(2))
    for _ in range(earlier_steps):
        run.step(model()), straight.step(model())
    for grads, error, message in BAD_GRADIENTS.values():
        with pytest.raises(error, match=message):
            run.step(grads)
    assert run.holder.t == earlier_steps
    assert_same(run.params, straight.params)
    assert_same(run.step(model()), straight.step(model()))
    assert_same(run.state("b/1"), straight.state("b/1"))


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (model(a=np.ones(4)), ValueError, r"params\['a'\] has shape \(4,\), but had \(3,\)"),
        (model(a=np.ones(3, "f4")), TypeError, r"params\['a'\] has dtype float32, but had float64"),
        (model(a=np.ones(3, int)), TypeError, r"params\['a'\] has dtype int64"),
        (model(c=np.ones(3)), ValueError, r"params\['c'\] was not there"),
        (model(b=[np.ones((2, 2))]), ValueError, r"params\['b/1'\] is missing"),
        (model(**{"b/0": np.ones(1)}), ValueError, "two leaves of params have the path 'b/0'"),
        ({}, ValueError, "holds no arrays"),
    ],
)
def test_parameters_that_do_not_fit_the_state(way, params, error, message):
    run = way.start(ao.Adam(), model())
    run.step(model())
    run.live = way.arrays(params)
    with pytest.raises(error, match=message):
        run.step(params)
    assert_same(run.params, params)


def test_a_refused_first_step_leaves_no_state():
    opt = ao.Optimizer(ao.Adam())
    with pytest.raises(ao.NonFiniteError):
        opt.step(np.ones(2), np.full(2, np.nan))
    assert (dict(opt.state), opt.stats) == ({}, {})
    assert opt.step(np.zeros(3), np.ones(3)) == pytest.approx(-0.001)


JUNK = [
    "text", b"bytes", object(), {1, 2}, iter([1.0]), print, [[1.0], [1.0, 2.0]], [None, None],
    np.array(["a", "b"]), np.array([None, None]), np.zeros(2, "M8[s]"), np.zeros(2, "f8,f8"),
    np.ma.masked_array([1.0, 2.0], [0, 1]), collections.deque([1.0]), np.ndarray, np.dtype("f8"),
]  # fmt: skip


@pytest.mark.parametrize("junk", JUNK, ids=lambda junk: type(junk).__name__)
@pytest.mark.parametrize("backend", [None, "array-api"])
def test_things_that_are_not_arrays(junk, backend):
    opt, good = ao.Optimizer(ao.Adam(), backend=backend), {"w": np.ones(2)}
    opt.step(good, {"w": np.ones(2)})
    with pytest.raises((TypeError, ValueError), match=r"grads\['w'\]"):
        opt.step(good, {"w": junk})
    with pytest.raises((TypeError, ValueError), match="params"):
        opt.step({"w": junk}, good)
    assert opt.t == 1


@pytest.mark.parametrize("leaf", [1.0, np.float32(1), np.broadcast_to(1.0, ())])
def test_step_points_to_update_for_what_it_cannot_change(leaf):
    with pytest.raises((TypeError, ValueError), match=r"params\['b'\] is a .*arrayopt.update"):
        ao.Optimizer(ao.SGD()).step({"b": leaf}, {"b": 1.0})
    policy = ao.SGD(lr=0.5)
    result, _ = ao.update(policy, {"b": leaf}, {"b": 1.0}, ao.init(policy, {"b": leaf}))
    assert (type(result["b"]), result["b"]) == (type(leaf), 0.5)


@pytest.mark.parametrize("backend", [None, "array-api"])
@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda x, g: x.setflags(write=False), "params is a read-only"),
        (lambda x, g: x.resize(2, refcheck=False), r"params has shape \(2,\)"),
        (lambda x, g: g.resize(2, refcheck=False), r"grads has shape \(2,\)"),
        (lambda x, g: x.resize((2, 32), refcheck=False), r"params has shape \(2, 32\)"),
    ],
)
def test_the_same_arrays_are_checked_again_at_every_step(backend, tamper, message):
    opt, x, g = ao.Optimizer(ao.Adam(), backend=backend), np.zeros(64), np.ones(64)
    opt.step(x, g), opt.step(x, g)
    tamper(x, g)
    with pytest.raises(ValueError, match=message):
        opt.step(x, g)


def test_mixed_libraries():
    import array_api_strict

    params = [np.ones(2), array_api_strict.ones(2)]
    with pytest.raises(TypeError, match=r"params\['0'\] is a numpy array and params\['1'\]"):
        ao.Optimizer(ao.SGD()).step(params, [np.ones(2)] * 2)


def test_wrong_policy_or_state():
    [x], [[g]] = random_run(0, [(2,)], 1)
    _, state = ao.update(ao.Adam(), x, g, ao.init(ao.Adam(), x))
    with pytest.raises(ValueError, match="belongs to the rule adam, not padam"):
        ao.update(ao.Padam(), x, g, state)
    with pytest.raises(TypeError, match=r"must come from arrayopt\.init"):
        ao.update(ao.Adam(), x, g, ao.Adam().init_state(x))
    for call in (ao.Optimizer, ao.explain, lambda p: ao.update(p, x, g, state)):
        for wrong in (ao.Adam, "adam", ao.Policy()):
            with pytest.raises(TypeError, match="expected a policy"):
                call(wrong)


@pytest.mark.parametrize(
    ("x", "g", "t", "message"),
    [
        (np.ones(2), np.ones(1), 1, "g has shape"),
        (np.ones(2, int), np.ones(2), 1, "x has dtype int64"),
        (np.ones(2), np.ones(2), 0, "steps count from 1"),
    ],
)
def test_bare_function_refusals(x, g, t, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ao.rules.adadelta(x, g, ao.Adadelta().init_state(x), t, lr=1, rho=0.9, eps=1e-6)
