"""Rules written with only the public interface."""

import functools
import random
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from array_api_compat import array_namespace

import arrayopt as ao
from arrayopt.testing import bare_trajectory, check_policy

from ..policies import random_run
from ..ways import FUSED, assert_close


class State(NamedTuple):
    m: ao.Array


def policy_for(function, **fields):
    namespace = {"__annotations__": {"lr": ao.Rate}, "lr": 1.0, "rule": staticmethod(function)}
    return dataclass(kw_only=True)(type("Mine", (ao.Policy,), namespace))(**fields)


def stepping_by(direction):
    def rule(x, g, state: State, t, *, lr):
        m = ao.ema(state.m, g, 0.5)
        return -lr * direction(array_namespace(x), x, m), State(m)

    return policy_for(rule)


@ao.array_function
def centred(m):
    return m - array_namespace(m).sum(m, axis=0, keepdims=True) / m.shape[0]


def by_the_model(xp, x, m):
    [total] = ao.totals(xp.abs(m))
    return m / total if total > 1 else m


DIRECTIONS = {
    "composite": lambda xp, x, m: xp.clip(xp.sign(m) * xp.square(m), -1.0, 1.0) / xp.ones_like(m),
    "powers": lambda xp, x, m: m**3 * (1 + m * m) ** -1.5 + 0 * xp.pow(xp.abs(m), 1),
    "masks": lambda xp, x, m: xp.where(~(m * x > 0) | xp.logical_not(m < 1), m, 0.1 * m),
    "norms": lambda xp, x, m: xp.where(ao.norm(m) > 3, m / (1 + ao.rms(m / (1 + ao.norm(x)))), m),
    "totals": by_the_model,
    "real arrays": lambda xp, x, m: centred(2 * centred(m * m) * m) * ao.norm(centred(m)),
}


@pytest.mark.parametrize("name", DIRECTIONS)
def test_a_users_rule_runs_everywhere(way, name):
    policy, ([x], grads) = stepping_by(DIRECTIONS[name]), random_run(0, [(5, 4)], 4)
    grads = [g for [g] in grads]
    assert_close(way.trajectory(policy, x, grads), list(bare_trajectory(policy, x, grads)))


@pytest.mark.parametrize("name", DIRECTIONS)
def test_a_users_rule_passes_the_checks_and_is_fused(name):
    policy = stepping_by(DIRECTIONS[name])
    check_policy(policy, variations=1)
    assert "define void" in ao.explain(policy)


def test_numpys_own_functions_are_recorded_where_they_can_be():
    def rule(x, g, state: State, t, *, lr):
        return -np.sqrt(lr) * np.float64(2) * np.maximum(np.abs(g), 1), state

    assert FUSED.start(policy_for(rule, lr=9), 0.0).step(-2.0) == -12


def ignores_the_rate(x, g, state: State, t, *, lr):
    return -g, state


def divides_by_zero(x, g, state: State, t, *, lr):
    return -lr * g / abs(g), state


def widens(x, g, state: State, t, *, lr):
    return -np.float64(1) * lr * g, state


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (ignores_the_rate, "A run at rate 0 moves nothing"),
        (divides_by_zero, "Zero gradients"),
        (widens, "in float32 fails: .* keeps the dtype"),
    ],
)
def test_check_policy_names_the_property_that_fails(rule, message):
    with pytest.raises(AssertionError, match=message):
        check_policy(policy_for(rule))


def no_annotation(x, g, state, t, *, lr):
    return g, state


def no_field(x, g, state: State, t, *, lr, beta):
    return g, state


def no_state(x, g, state: State, t, *, lr):
    return g


def no_keywords(x, g, state: State, t, lr):
    return g, state


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (no_annotation, "annotated with a NamedTuple"),
        (no_field, "needs a field 'beta'"),
        (no_state, "must return the step and a State"),
        (no_keywords, "the rest by keyword"),
    ],
)
def test_a_malformed_rule_is_explained(rule, message):
    with pytest.raises(TypeError, match=message):
        FUSED.start(policy_for(rule), 0.0).step(1.0)


SCALE = 1.0
TABLE = {"scale": [1.0]}
CONFIG = SimpleNamespace(inner=SimpleNamespace(scale=1.0))
ARRAY = np.ones(2)


class Holder:
    __slots__ = ("_scale",)
    factor = 1.0

    @property
    def scale(self):
        return self._scale

    def scaled(self, m):
        return self.factor * m


HOLDER = Holder()
HOLDER._scale = 1.0


def helper(m):
    return SCALE * m


def set_global(patch):
    patch.setitem(globals(), "SCALE", 2.0)


OUTSIDE = {
    "global": (lambda xp, x, m: SCALE * m, set_global),
    "flag": (lambda xp, x, m: m if SCALE == 1 else m + m, set_global),
    "helper": (lambda xp, x, m: helper(m), set_global),
    "marked helper": (lambda xp, x, m: ao.array_function(helper)(m), set_global),
    "partial": (functools.partial(lambda f, xp, x, m: f(m), helper), set_global),
    "container": (
        lambda xp, x, m: TABLE.get("scale")[0] * m,
        lambda p: p.setitem(TABLE, "scale", [2]),
    ),
    "attribute": (
        lambda xp, x, m: CONFIG.inner.scale * m,
        lambda p: p.setattr(CONFIG.inner, "scale", 2),
    ),
    "property": (lambda xp, x, m: HOLDER.scale * m, lambda p: p.setattr(HOLDER, "_scale", 2)),
    "method": (lambda xp, x, m: HOLDER.scaled(m), lambda p: p.setattr(Holder, "factor", 2)),
    "array": (lambda xp, x, m: ARRAY[1] * m, lambda p: ARRAY.fill(2)),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_a_number_from_outside_does_not_go_stale(name, monkeypatch):
    direction, change = OUTSIDE[name]
    ARRAY.fill(1)
    policy = stepping_by(direction)
    run = FUSED.start(policy, 0.0)
    assert run.step(2.0) == -1
    change(monkeypatch)
    assert run.step(1.0) == -3
    assert FUSED.start(policy, 0.0).step(2.0) == -2


def test_a_closure_that_keeps_changing_is_followed_and_warned_about():
    scale = 0
    run = FUSED.start(stepping_by(lambda xp, x, m: scale * xp.ones_like(m)), 0.0)
    for scale in range(20):  # noqa: B007
        run.step(1.0)
    scale = 20
    with pytest.warns(UserWarning, match="make that value a field"):
        assert run.step(1.0) == -210


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "direction",
    [
        lambda xp, x, m: random.random() * m,
        lambda xp, x, m: np.random.normal() * m,  # noqa: NPY002
        lambda xp, x, m: RNG.normal() * m,
    ],
)
def test_a_source_of_changing_numbers_is_refused(direction):
    with pytest.raises(TypeError, match=r"may differ from step to step.*@scalar_function"):
        FUSED.start(stepping_by(direction), 0.0).step(1.0)


def test_a_marked_function_runs_at_every_step():
    draws = iter([1.0, 10.0, 100.0])
    draw = ao.scalar_function(lambda t: next(draws))

    def rule(x, g, state: State, t, *, lr):
        return -draw(t) * g, state

    assert FUSED.trajectory(policy_for(rule), 0.0, [1.0] * 3) == [-1, -11, -111]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("exponent", [1e-7, 0.3, 0.7, 0.9, 1 - 2**-24])
def test_a_root_is_good_from_the_least_number_to_the_greatest(dtype, exponent):
    class Nothing(NamedTuple):
        pass

    def root(x, g, state: Nothing, t, *, lr):
        return g**lr, state

    @dataclass(kw_only=True)
    class Root(ao.Policy):
        lr: float = exponent
        rule = staticmethod(root)

    info = np.finfo(dtype)
    edges = np.array([info.smallest_subnormal, info.smallest_normal, info.max, 1, 2**0.5], dtype)
    powers = np.random.default_rng(0).uniform(info.minexp - info.nmant, info.maxexp, 50_000)
    g = np.concatenate([edges, np.nextafter(edges, 0), 2**powers]).astype(dtype)
    step = ao.Optimizer(Root(nonfinite="propagate")).step(np.zeros_like(g), g)
    expected = g.astype(np.longdouble) ** g.dtype.type(exponent)
    assert_close(step, expected, rtol=3 * info.eps, atol=info.smallest_subnormal)
