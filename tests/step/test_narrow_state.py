"""The option `state_dtype`: averages in 16 bits, rounded at random."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import arrayopt as ao

from ..policies import all_policies, random_run
from ..ways import FUSED, assert_close, assert_same

NARROW = {"state_dtype": "bfloat16"}
SIZE = 20_000
sixteen_bits = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def is_bfloat16(array):
    return np.array_equal(array.astype(ml_dtypes.bfloat16).astype("f4"), array)


def test_a_value_goes_to_its_two_neighbours_in_proportion():
    g = np.float32([1 + 2**-9, -3 - 3 * 2**-8, 5, 0])[:, None] * np.ones(SIZE, "f4")
    run = FUSED.start(ao.SGD(momentum=0.5, **NARROW), 0 * g)
    run.step(g)
    stored = run.state()["velocity"]
    assert [set(row) for row in stored] == [{1, 1 + 2**-7}, {-3, -3 - 2**-6}, {5}, {0}]
    assert_close(stored.mean(axis=1, dtype=float), g[:, 0], 0, 5 * 2**-7 / SIZE**0.5)


def test_each_element_is_rounded_afresh_at_each_step():
    g = np.full(50, 1 + 2**-9, "f4")
    run, ups = FUSED.start(ao.Adam(beta1=0, **NARROW), g), []
    for _ in range(1000):
        run.step(g)
        ups.append(run.state()["m"] > 1)
    assert_close(np.mean(ups, axis=0), 1 / 4, 0, 0.06)
    assert_close(np.mean(np.logical_and(ups[1:], ups[:-1]), axis=0), 1 / 16, 0, 0.04)


def test_an_average_with_a_slow_decay_keeps_moving():
    g = np.ones(SIZE, "f4")
    opt, x = ao.Optimizer(ao.Adam(**NARROW)), 0 * g
    for _ in range(2000):
        opt.step(x, g)
    assert_close(opt.state[""].v.mean(), 1 - 0.999**2000, 2e-3)  # to the nearest, it stops at 0.25


@sixteen_bits
@pytest.mark.parametrize("start", [1.0, 2.0**-16])
def test_a_16_bit_parameter_takes_small_steps_with_no_remainder(dtype, start):
    x, g = np.full(SIZE, start, dtype), np.ones(SIZE, dtype)
    opt = ao.Optimizer(ao.SGD(lr=start * 1e-4, **NARROW))
    for _ in range(500):
        opt.step(x, g)
    assert_close(x.mean(dtype=float), 0.95 * start, 1e-3)
    assert opt.state[""] == ()


@pytest.mark.parametrize("rule", [ao.Adadelta, ao.Padam, ao.SGD])
@pytest.mark.parametrize("dtype", ["f4", np.float16, ml_dtypes.bfloat16])
def test_every_way_and_order_in_memory_gives_the_same_bits(way, rule, dtype):
    if dtype != "f4":
        way.skip_without_16_bits()
    x, grads = random_run(0, [(), (0, 2), (5, 7), (3, 9)], 4, dtype)
    policy = rule(lr=0.25, groups={"3": {"state_dtype": None}}, bounds=(-1.01, 1.01), **NARROW)
    grads[1][2] = None
    run = way.start(policy, [leaf.copy(order="F") for leaf in x])
    assert_same([run.step(g) for g in grads], FUSED.trajectory(policy, x, grads))
    assert all(map(is_bfloat16, run.state("2").values()))
    assert np.abs(run.params[2].astype(float)).max() <= 1.01


def test_sparse_rows_round_as_they_would_in_a_dense_step(way):
    [x], [[g]] = random_run(0, [(6, 3)], 1, "f4")
    run, dense = (each.start(ao.Adam(**NARROW), x) for each in (way, FUSED))
    run.step_live(ao.Rows([4, 1], way.arrays(g[[4, 1]])))
    dense.step(g)
    assert_same(run.state()["m"][[1, 4]], dense.state()["m"][[1, 4]])


@all_policies
def test_every_rule_stays_near_its_wide_run_and_resumes_exactly(make, tmp_path):
    [x], grads = random_run(0, [(20, 20)], 7, "f4")
    grads = [g + 1 for [g] in grads]
    wide = FUSED.trajectory(make(), x, grads)[-1]
    narrow = FUSED.trajectory(make(**NARROW), x, grads)[-1]
    assert np.linalg.norm(narrow - wide) < 0.03 * np.linalg.norm(wide - x)
    opt = ao.Optimizer(make(**NARROW))
    for g in grads:
        ao.save(tmp_path / "run", opt)
        opt = pickle.loads(pickle.dumps(ao.load(tmp_path / "run")[0]))
        opt.step(x, g)
    assert_same(x, narrow)


def test_the_thread_count_changes_no_bit(monkeypatch):
    x, grads = random_run(0, [(300_001,), (5,)], 3, "f4")
    results = []
    for count in (1, 3):
        monkeypatch.setattr("arrayopt._backends.cpu.threads.available_threads", lambda n=count: n)
        results.append(FUSED.trajectory(ao.Adam(**NARROW), x, grads))
    assert_same(*results)


def test_adam_holds_four_bytes_for_each_element():
    x, opt = np.zeros(10**6, "f4"), ao.Optimizer(ao.Adam(**NARROW))
    tracemalloc.start()
    opt.step(x, x + 1)
    arrays = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    tracemalloc.stop()
    assert round(sum(trace.size for trace in arrays.traces) / x.size, 1) == 4


@pytest.mark.parametrize(
    ("policy", "wide"),
    [
        (ao.YellowFin(average=0.5, accumulate=2, **NARROW), {"x0", "average", "accumulated"}),
        (ao.ScheduleFreeAdamW(**NARROW), {"lead", "average"}),
        (ao.Lookahead(ao.Adam(x_scale="x0"), **NARROW), {"slow", "x_scale"}),
    ],
)
def test_what_holds_a_point_stays_wide(policy, wide):
    [x], grads = random_run(0, [(9,)], 7, "f4")
    run = FUSED.start(policy, x)
    for [g] in grads:
        run.step(g)
    assert {name for name, array in run.state().items() if not is_bfloat16(array)} == wide


def test_the_option_may_change_in_mid_run(way):
    [x], [[g]] = random_run(0, [(9,)], 1, "f4")
    run = way.start(ao.SGD(momentum=0.5), x)
    for steps, dtype in enumerate([None, "bfloat16", None], 1):
        run.policy.state_dtype = dtype
        run.step(g)
        velocity = run.state()["velocity"]
        assert is_bfloat16(velocity) == bool(dtype)
        assert_close(velocity, g * (2 - 2 * 0.5**steps), 0.01)


def test_the_state_is_edited_through_map_state_and_not_in_place():
    x, opt = np.zeros(3, "f4"), ao.Optimizer(ao.SGD(lr=1, momentum=0.5, **NARROW))
    opt.step(x, x + 1)
    with pytest.raises(ValueError, match="read-only"):
        opt.state[""].velocity[...] = 0
    opt.map_state("", lambda array: 8 * array[:2])
    assert opt.step(x[:2], x[:2] * 0).tolist() == [-5, -5]


def test_the_largest_values_do_not_round_to_infinity(way):
    g = np.float32([np.finfo("f4").max, np.inf, np.nan])
    run = way.start(ao.SGD(lr=0, momentum=0.5, nonfinite="propagate", **NARROW), np.zeros(3, "f4"))
    run.step(g)
    largest = float(ml_dtypes.finfo(ml_dtypes.bfloat16).max)
    assert_same(run.state()["velocity"], np.float32([largest, np.inf, np.nan]))


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_other_dtypes_are_refused_by_name(dtype):
    x = {"w": np.zeros(2, dtype)}
    with pytest.raises(ValueError, match=rf"params\['w'\] has dtype {dtype}, but state_dtype"):
        ao.Optimizer(ao.Adam(**NARROW)).step(x, x)
    with pytest.raises(ValueError, match="state_dtype is for float32"):
        ao.explain(ao.Adam(**NARROW), dtype)
