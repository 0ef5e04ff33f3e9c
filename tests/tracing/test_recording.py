"""A recorded rule means what a direct call of it means."""

import itertools
import math
import traceback
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from array_api_compat import array_namespace

import arrayopt as ao
from arrayopt._backends.cpu import backend
from arrayopt._policy.settings import settings_of
from arrayopt._step.checks import G
from arrayopt._step.modes import READ
from arrayopt._step.plan import planned
from arrayopt._tracing.graph import Scope

from ..backends.test_kernels import policy_of
from ..ways import FUSED, assert_close, assert_same
from .test_user_rules import State, policy_for


def test_equal_passes_keep_their_results_apart(way):
    def rule(x, g, state: State, t, *, lr):
        a = ao.norm(g)
        b = ao.norm(g * a)
        return -g * b / ao.norm(g * b), state

    step = way.start(policy_for(rule), np.zeros(2)).step(np.array([3.0, 4]))
    assert_close(step, np.array([-0.6, -0.8]))


def add_up(array):
    return ao.totals(array)[0]


def in_a_helper(x, g, state: State, t, *, lr):
    return -t * g + 0 * add_up(g), state


def on_a_later_branch(x, g, state: State, t, *, lr):
    return -t * g + (add_up(g) if t > 100 else 0), state


def named_but_not_called(x, g, state: State, t, *, lr):
    return -t * g + (ao.totals is None), state


@pytest.mark.parametrize(
    ("rule", "late"), [(in_a_helper, -2.0), (on_a_later_branch, -2.0), (named_but_not_called, -1.0)]
)
def test_a_rule_has_one_count_if_its_trace_has_a_total(way, rule, late):
    result = way.trajectory(policy_for(rule), [0.0, 0.0], [[1.0, None], [1.0, 1.0]])[-1]
    assert_same(result, [-3.0, late])


def test_fields_named_like_bounds_are_only_fields(way):
    def rule(x, g, state: State, t, *, lr, low, high):
        return (low + high) * g, state

    @dataclass(kw_only=True)
    class Ranged(ao.Policy):
        lr: float = 1
        low: float = -1
        high: float = 1

    Ranged.rule, x = staticmethod(rule), np.array([5.0, -7])
    assert way.start(Ranged(), x).step(x).tolist() == [5, -7]
    assert way.start(Ranged(bounds=(-6, 2)), x).step(x).tolist() == [2, -6]


@pytest.mark.parametrize("mark", [ao.scalar_function, ao.array_function])
def test_a_marked_function_runs_once_for_each_call_in_each_step(way, mark):
    numbers, xp = itertools.count(1), way.xp
    is_scalar = mark is ao.scalar_function
    draw = mark(
        lambda *_: next(numbers) if is_scalar else xp.asarray(np.array(1.0 * next(numbers)))
    )

    def rule(x, g, state: State, t, *, lr):
        first, _, third = draw(), draw(t), draw(t)
        return (10 * first + third) * g if t % 2 else first * g, state

    assert_same(way.trajectory(policy_for(rule), 0.0, [1.0] * 3), [13.0, 17.0, 96.0])


def test_every_dtype_and_group_shares_a_scalar_functions_call(way):
    numbers = itertools.count(1)
    draw = ao.scalar_function(lambda lr: next(numbers))

    def rule(x, g, state: State, t, *, lr):
        return draw(lr) * g if draw(0) and t % 2 else -draw(lr) * g, state

    x = [np.float32(0), 0.0, 0.0, 0.0]
    run = way.start(policy_for(rule, groups={"2": {"maximize": True}}), x)
    assert_close(run.step([1.0, 1.0, 1.0, None]), [2, 2, -2, 0])
    assert_close(run.step([1.0] * 4), [-2, -2, 2, 4])


def test_a_total_of_norms_is_refused():
    def rule(x, g, state: State, t, *, lr):
        return add_up(ao.norm(g)) * g, state

    with pytest.raises(TypeError, match="totals of a norm"):
        FUSED.start(policy_for(rule), np.zeros(2)).step(np.ones(2))


@ao.array_function
def axes(array):
    return 0 * array + array.ndim


@pytest.mark.parametrize(("function", "expected"), [(ao.norm, 5), (ao.rms, 5), (axes, 0)])
def test_a_norm_is_one_number(way, function, expected):
    def rule(x, g, state: State, t, *, lr):
        return function(ao.norm(g)), state

    assert_close(way.start(policy_for(rule), np.zeros(2)).step(np.array([3.0, 4])), expected)


m = 0


def test_a_global_that_only_shares_a_fields_name_is_not_watched(monkeypatch):
    def rule(x, g, state: State, t, *, lr):
        return -state.m, State(g)

    run = FUSED.start(policy_for(rule), 0.0)
    run.step(1.0)
    monkeypatch.setattr(backend, "_compile", None)
    monkeypatch.setitem(globals(), "m", np.random.default_rng(0).normal)
    assert run.step(1.0) == -1


@pytest.mark.parametrize("grads", [[1.0, 1.0], [1.0, None]])
def test_an_error_points_at_the_rules_own_line(grads):
    def rule(x, g, state: State, t, *, lr):
        return lr / (2 - t) * g, state

    run = FUSED.start(policy_for(rule), [0.0, 0.0])
    run.step(grads)
    with pytest.raises(ZeroDivisionError) as error:
        run.step([1.0, 1.0])
    last = traceback.extract_tb(error.tb)[-1]
    assert (last.name, last.line) == ("rule", "return lr / (2 - t) * g, state")


def test_a_number_that_is_not_real_is_refused_before_any_write():
    def rule(x, g, state: State, t, *, lr):
        return (1 - lr) ** 0.5 * g, state

    run = FUSED.start(policy_for(rule, lr=0, groups={"1": {"lr": 2, "maximize": True}}), [0.0, 0.0])
    with pytest.raises(TypeError, match="not a real number"):
        run.step([1.0, 1.0])
    assert run.params == [0, 0]


class Nothing(NamedTuple):
    pass


@pytest.mark.parametrize("order", [(False, True, False), (True, False)])
def test_a_sparse_step_does_not_depend_on_other_optimizers(order):
    def rule(x, g, state: Nothing, t, *, lr, by_norm):
        return array_namespace(x).ones_like(x) * (ao.norm(g) if by_norm else 1), state

    @dataclass(kw_only=True)
    class Either(ao.Policy):
        lr: float = 1
        by_norm: bool = False

    Either.rule = staticmethod(rule)
    for by_norm in order:
        x = ao.Optimizer(Either(by_norm=by_norm)).step(np.zeros(2), ao.Rows([0], [1.0]))
        assert x.tolist() == [1, by_norm]


def test_any_function_of_two_trees_can_be_recorded(view_way):
    way = view_way

    def cosine(options):
        trace, x, g = options.trace, options.stored_x, options.trace.load(G)
        lengths = (trace.pool(Scope.MODEL, trace.sum(a * a) ** 0.5)[0] for a in (x, g))
        return trace.totals(x * g)[0] / next(lengths) / next(lengths)

    x, g = way.arrays([{"a": np.float32(3), "b": 4.0}, {"a": np.float32(4), "b": 3.0}])
    settings = settings_of(ao.SGD())
    plan, arrays, state = planned(cosine, settings, x, g, ao.State(), READ, way.backend)
    outcomes = plan.run(state, arrays, None, (settings.numbers,))
    assert [result for _, result in outcomes] == pytest.approx([0.96] * 2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda xp, x, g, lr: xp.sort(g), r"xp\.sort cannot be used"),
        (lambda xp, x, g, lr: g if g > 0 else x, r"`if` on an array.*xp\.where"),
        (lambda xp, x, g, lr: g * math.exp(lr), "scalar_function"),
        (lambda xp, x, g, lr: g * np.ones(2), "ndarray from outside"),
        (lambda xp, x, g, lr: g * (x > 0), "multiply with these operands"),
        (lambda xp, x, g, lr: g**x, "an array as an exponent"),
        (lambda xp, x, g, lr: g @ x, "the operator @.*array_function"),
        (lambda xp, x, g, lr: g[0], "indexing"),
        (lambda xp, x, g, lr: g / g.size, r"\.size"),
        (lambda xp, x, g, lr: np.sin(g), r"xp\.sin.*array_function"),
        (lambda xp, x, g, lr: np.linalg.norm(g), "a NumPy function"),
        (lambda xp, x, g, lr: xp.sum(g), "totals, norm or rms"),
        (lambda xp, x, g, lr: g > 0, "booleans into numbers"),
        (lambda xp, x, g, lr: g if ao.norm(g) > 1 else x, "`if` on an array"),
    ],
)
def test_what_cannot_be_recorded_is_named(function, message):
    with pytest.raises(TypeError, match=message):
        FUSED.start(policy_of(function), np.ones(2)).step(np.ones(2))


def test_a_call_with_a_nan_runs_once_too():
    calls = []
    note = ao.scalar_function(lambda value: calls.append(value) or 1)

    def rule(x, g, state: State, t, *, lr):
        return note(t * math.nan) * g, state

    run = FUSED.start(policy_for(rule), [0.0, 0.0])
    run.step([1.0, None]), run.step([1.0, 1.0])
    assert 2 <= len(calls) <= 3  # the leaves' counts differ in the second step


def test_a_function_on_arrays_may_reuse_its_result(way):
    class Kept(NamedTuple):
        last: ao.Summary

    buffer = way.arrays(np.zeros(1))

    def reusing(array):
        if way.library != "jax.numpy":
            buffer[...] = array
            return buffer
        return array

    @ao.array_function
    def twice(g) -> tuple[np.ndarray, ao.Summary]:
        return reusing(g), reusing(g)

    def rule(x, g, state: Kept, t, *, lr):
        step, last = twice(g)
        return step, Kept(last)

    run, g = way.start(policy_for(rule, project=reusing), [np.zeros(1)] * 2), [[1.0], [2.0]]
    assert_close(np.array(run.step(list(np.array(g)))), np.array(g))
    assert [run.state(path)["last"].tolist() for path in "01"] == g


def test_groups_with_their_own_tuners_share_one_recording():
    x = [np.ones(1)] * 3
    run = FUSED.start(ao.SGD(groups={k: ao.Prodigy() for k in "012"}), x)
    alone = [FUSED.trajectory(ao.Prodigy(), x[0], [k * x[0]] * 4)[-1] for k in (1, -2, 3)]
    assert_close([run.step([k * x[0] for k in (1, -2, 3)]) for _ in range(4)][-1], alone)
    assert len({block.program for block in run.holder._state.plan.blocks.moving}) == 1


@pytest.mark.parametrize("start", [[], np.zeros(0)], ids=["list", "array"])
def test_python_values_need_no_hash_and_marked_functions_take_keywords(start):
    class History(NamedTuple):
        steps: object = start

    @ao.scalar_function
    def extended(steps, *, by):
        return [*steps, by] if isinstance(steps, list) else np.append(steps, by)

    total, scaled = ao.scalar_function(sum), ao.array_function(lambda a, *, by: a * by)

    def rule(x, g, state: History, t, *, lr):
        steps = extended(state.steps, by=t)
        return scaled(g, by=total(steps)), History(steps)

    all_grads = [[1.0, 1.0, 1.0], [1.0, None, 1.0], [1.0, 1.0, 1.0]]
    last = FUSED.trajectory(policy_for(rule), [0.0, 0.0, np.float32(0)], all_grads)[-1]
    assert last == [1 + 3 + 6, 1 + 3, 1 + 3 + 6]
