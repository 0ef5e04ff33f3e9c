"""The options that every policy takes, each against plain NumPy around the bare rule."""

import pickle
from functools import partial

import numpy as np
import pytest
from array_api_compat import array_namespace
from sklearn.base import clone

import arrayopt as ao

from ..policies import MAKERS, POLICIES, call_rule, every_policy, name_of, owns_decay, random_run
from ..ways import FUSED, assert_close, assert_same
from . import by_hand


def unit_ball(x):
    return x / max(1.0, float(array_namespace(x).sum(x * x)) ** 0.5)


def by_the_book(policy, x, grads):
    """The options in their documented order. Returns the iterates."""
    state, iterates, unit = policy.init_state(x / policy.x_scale), [], policy.x_scale
    is_l2 = not (policy.decoupled_weight_decay or owns_decay(policy))
    bare = clone(policy).set_params(weight_decay=0) if is_l2 else policy
    for t, batch in enumerate(np.reshape(grads, (-1, policy.accumulate, *x.shape)), 1):
        g = np.clip(-batch.mean(axis=0), -policy.clip_value, policy.clip_value)
        g = by_hand.clipped(g, np.linalg.norm(by_hand.free_part(policy, x, g)), policy.clip_norm)
        g = by_hand.slope_for_rule(policy, x, g + is_l2 * policy.weight_decay * x)
        step, state = call_rule(bare, x / unit, g * unit, state, t)
        hold, scale = partial(by_hand.held, policy, x, g), policy.lr_scale * unit
        x = hold(x + scale * step)
        if field := policy.offset_to_iterate:
            free = x + scale * (offset := getattr(state, field))
            offset = np.divide(hold(free) - x, scale, out=offset.copy(), where=scale > 0)
            state = state._replace(**{field: offset})
        iterates.append(x)
    return iterates


def with_every_option(make, **changes):
    options = {
        "maximize": True,
        "accumulate": 2,
        "clip_value": 0.9,
        "clip_norm": 1.3,
        "weight_decay": 0.1,
        "l1": 0.05,
        "x_scale": np.array([[0.5], [2]]),
        "lr_scale": np.array([0, 1, 20]),
        "bounds": (np.array([[-0.5], [-9]]), 5.0),
        "project": unit_ball,
        "average": "uniform",
    }
    return make(**options | changes)


@every_policy
@pytest.mark.parametrize("decoupled", [False, True])
def test_all_options_together(way, make, decoupled):
    policy = with_every_option(make, decoupled_weight_decay=decoupled and not owns_decay(make()))
    [x], grads = random_run(1, [(2, 3)], 12)
    expected, run = by_the_book(policy, 2 * x, grads), way.start(policy, 2 * x)
    iterates = [run.step(g) for [g] in grads]
    assert_close(iterates[1::2], expected)
    assert_same(iterates[2::2], iterates[1:-1:2])
    if not policy.offset_to_average:
        assert_close(run.averaged(), unit_ball(np.mean(expected, axis=0)))
    assert run.holder.t == 6


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("make", "project"),
    [pytest.param(make, None, id=name_of(make)) for make in POLICIES]
    + [pytest.param(MAKERS[name], unit_ball, id=f"{name}-ball") for name in ("Padam", "SGD")],
)
def test_compute_step_gives_the_change_that_step_makes(way, make, project):
    policy = with_every_option(make, project=project, nonfinite="skip")
    x, grads = random_run(1, [(2, 3), (2, 3)], 8)
    grads[1][1] = grads[2][1] = grads[3][1] = None
    grads[4][0] *= np.nan
    run, opt = way.start(policy, x), way.optimizer(policy)
    for g in grads:
        live = way.arrays(x)
        change = way.numpy(opt.compute_step(live, way.arrays(g)))
        assert_same(way.numpy(live), x)
        x = [a + b for a, b in zip(x, change, strict=True)]
        assert_close(x, run.step(g))
    assert_close(way.numpy(opt.averaged(way.arrays(x))), run.averaged())


def test_compute_step_keeps_a_step_too_small_to_show_in_x(way):
    opt = way.optimizer(ao.SGD(lr=1e-30, bounds=(0, 2)))
    assert way.numpy(opt.compute_step(*way.arrays([1.0, 1.0]))) == -1e-30


def test_clip_value_does_not_hide_an_infinity(way):
    run = way.start(ao.Adam(lr=0.1, clip_value=1), np.zeros(2))
    with pytest.raises(ao.NonFiniteError, match="holds an infinity"):
        run.step(np.array([1, np.inf]))
    assert_close(run.step(np.array([-1e300, 1e300])), np.array([0.1, -0.1]), 1e-7)


def test_a_bad_gradient_does_not_spoil_those_accumulated(way):
    run = way.start(ao.Adam(lr=0.1, accumulate=3, nonfinite="skip"), np.float32(0))
    for g in (1, np.nan, 1e30, 2, np.inf, 6):
        run.step(np.float32(g))
    assert (run.holder.t, run.holder.skipped) == (1, 3)
    assert_close(run.state()["m"], 0.3, 1e-6)


def test_accumulation_counts_a_missing_gradient_as_zero(way):
    run = way.start(ao.SGD(lr=1, accumulate=2, weight_decay=0.5), [2.0, 2.0, 2.0])
    run.step([4.0, None, None])
    assert_same(run.step([None, 8.0, None]), [-1.0, -3.0, 2.0])
    run.step([None, 8.0, None])
    assert_same(run.step([None, 8.0, None]), [-1.0, -9.5, 2.0])


def test_accumulate_may_change_in_mid_window(way):
    run = way.start(ao.SGD(lr=1, accumulate=5), 0.0)
    run.step(1.0), run.step(2.0)
    run.policy.accumulate = 1
    assert_same([run.step(6.0), run.step(1.0)], [-3.0, -4.0])


def test_a_late_leaf_takes_a_first_step(way):
    run = way.start(ao.Adam(lr=0.1, weight_decay=0.1, decoupled_weight_decay=True), [0.0, 0.0, 1.0])
    for _ in range(1000 if way.library == "numpy" else 20):
        run.step([1.0, None, None])
    assert_close(run.step([None, 1.0, None])[1:], [-0.1, 1], 1e-7)


@every_policy
def test_a_leaf_with_no_gradient_is_left_out(way, make):
    policy, (x, grads) = make(weight_decay=0.1, clip_norm=1), random_run(0, [(3,)] * 2, 5)
    result = way.trajectory(
        policy, {"a": x[0], "b": [x[1]]}, [{"a": g[0], "b": None} for g in grads]
    )
    assert_close(result[-1]["a"], FUSED.trajectory(policy, x[0], [g[0] for g in grads])[-1])
    assert_same(result[-1]["b"], [x[1]])


def test_yellowfin_measures_a_late_leaf_from_where_it_starts(way):
    def distance_moved(start):
        grads = [[1.0, None]] * 3 + [[1.0, 1.0]] * 20
        return way.trajectory(ao.YellowFin(), [1.0, start], grads)[-1][1] - start

    assert_close(distance_moved(1000.0), distance_moved(0.0), 1e-6)


def test_option_arrays_are_read_at_every_step():
    opt, x = ao.Optimizer(ao.SGD(lr=1, lr_scale=np.array([True, False]))), np.zeros((2, 2))
    opt.step(x, np.ones((2, 2)))
    opt.policy.lr_scale[1] = True
    assert opt.step(x, np.ones((2, 2))).tolist() == [[-2, -1]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_scale": np.ones(3)}, r"lr_scale has shape \(3,\).*params\['w'\]"),
        ({"bounds": (None, np.ones((2, 2)))}, r"bounds\[1\] has shape \(2, 2\)"),
    ],
)
def test_option_arrays_must_broadcast(way, options, message):
    with pytest.raises(ValueError, match=message):
        way.start(ao.SGD(**options), {"w": np.zeros(2)}).step({"w": np.ones(2)})


def test_option_arrays_must_be_in_range():
    with pytest.raises(ValueError, match="an entry of lr_scale=nan"):
        ao.SGD(lr_scale=[1, np.nan])


@pytest.mark.parametrize(
    ("project", "message"),
    [
        (lambda x: None, "NoneType"),
        (lambda x: x[:1], r"shape \(1,\)"),
        (lambda x: 1j * x, "complex"),
    ],
)
def test_a_bad_projection_is_named(project, message):
    with pytest.raises((TypeError, ValueError), match=f"the result of project .*{message}"):
        FUSED.start(ao.SGD(project=project), np.zeros(2)).step(np.ones(2))


def test_a_projection_may_return_a_view_and_sees_strided_parameters(view_way):
    buffer, g = view_way.arrays([np.zeros(6), np.arange(3.0)])
    view_way.optimizer(ao.SGD(lr=1, project=lambda x: x[::-1])).step(buffer[::2], g)
    assert view_way.numpy(buffer).tolist() == [-2, 0, -1, 0, 0, 0]


def test_a_decaying_average_has_no_bias_towards_its_start(way):
    run = way.start(ao.SGD(lr=1, average=0.5), 100.0)
    assert_same(run.averaged(), 100.0)
    iterates = [run.step(g) for g in (1.0, 2.0, 4.0)]
    assert_close(run.averaged(), np.average(iterates, weights=[1, 2, 4]))


def test_averaging_may_begin_in_mid_run(way):
    run = way.start(ao.SGD(lr=1), 0.0)
    run.step(10.0)
    run.policy.average = "uniform"
    run.step(1.0), run.step(None), run.step(3.0)
    assert_close(run.averaged(), (-11 - 11 - 14) / 3)


def test_averaged_needs_the_option():
    with pytest.raises(ValueError, match="keeps no average"):
        ao.Optimizer(ao.SGD()).averaged(np.zeros(1))


@pytest.mark.parametrize("decay", ["uniform", 0.5])
def test_a_leaf_that_rests_goes_on_into_its_average(way, decay):
    run, iterates = way.start(ao.SGD(lr=1, average=decay), [0.0, 0.0, 0.0]), []
    for t, rests in enumerate(["c", "c", "ac", *["a"] * 3, "ab", "abc", "b", "", ""]):
        if t == 5 and way.library == "numpy":
            before, run.holder = run.averaged(), pickle.loads(pickle.dumps(run.holder))
            assert_close(run.averaged(), before)
        iterates.append(run.step([None if name in rests else 1.0 for name in "abc"]))
        weights = (1 if decay == "uniform" else decay) ** np.arange(t, -1.0, -1)
        expected = list(np.average(iterates, axis=0, weights=weights))
        assert_close(run.averaged(), expected)
