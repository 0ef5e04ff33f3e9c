"""Strides, shared memory, and the odd but ordinary arrays that users pass."""

import pickle
import weakref
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import arrayopt as ao

from ..policies import every_policy, random_run
from ..ways import FUSED, PORTABLE, assert_close, assert_same


@pytest.mark.parametrize(
    "tie", [lambda w: w, lambda w: w[:], lambda w: w.T, lambda w: w[::-1, ::-1]]
)
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_tied_parameters_are_refused(view_way, tie, earlier_steps):
    w, other, g = view_way.arrays([np.zeros((2, 2))] * 3)
    opt = view_way.optimizer(ao.SGD())
    for _ in range(earlier_steps):
        opt.step({"a": w, "b": tie(other)}, {"a": g, "b": g})
    with pytest.raises(ValueError, match=r"params\['a'\] and params\['b'\] share memory"):
        opt.step({"a": w, "b": tie(w)}, {"a": g + 1, "b": g + 1})
    assert_same(view_way.numpy(w), np.zeros((2, 2)))


slices = st.builds(
    slice, st.integers(0, 5), st.integers(0, 6) | st.none(), st.sampled_from([1, 2, 3, -1, -2])
)


@settings(max_examples=150)
@given(st.lists(st.tuples(slices, slices), min_size=2, max_size=4))
def test_views_of_one_buffer_are_refused_exactly_when_they_overlap(view_way, indices):
    uses = np.zeros((6, 6))
    buffer = view_way.arrays(uses)
    for index in indices:
        uses[index] += 1
    views = [buffer[index] for index in indices]
    grads = view_way.arrays([np.ones(view.shape) for view in views])
    opt = view_way.optimizer(ao.SGD(lr=1))
    if uses.max() > 1:
        with pytest.raises(ValueError, match="share memory"):
            opt.step(views, grads)
        uses[:] = 0
    else:
        opt.step(views, grads)
    assert_same(view_way.numpy(buffer), -uses)


def test_a_parameter_that_overlaps_itself_is_refused():
    x = np.lib.stride_tricks.as_strided(np.zeros(4), (3, 2), (8, 8))
    with pytest.raises(ValueError, match="elements of params share memory"):
        ao.Optimizer(ao.SGD()).step(x, np.ones((3, 2)))


def test_strided_parameter(view_way):
    buffer, g = view_way.arrays([np.zeros((2, 4)), np.array([[1.0, 2], [3, 4]])])
    view_way.optimizer(ao.SGD(lr=1)).step(buffer[:, ::2].T, g)
    assert view_way.numpy(buffer).tolist() == [[-1, 0, -3, 0], [-2, 0, -4, 0]]


@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_gradients_that_overlap_parameters(view_way, earlier_steps):
    def step(params, make_grads):
        params, opt = view_way.arrays(params), view_way.optimizer(ao.SGD(lr=0.5))
        for _ in range(earlier_steps):
            opt.step(params, make_grads([0 * x for x in params]))
        return view_way.numpy(opt.step(params, make_grads(params)))

    x, long = np.array([[1.0, 2], [3, 4]]), np.arange(100.0)
    assert step([x], lambda p: [p[0].T])[0].tolist() == [[0.5, 0.5], [2, 2]]
    assert_same(step([x], lambda p: p), [x / 2])
    assert_same(step([long, 2 * long], lambda p: p[::-1]), [0 * long, 1.5 * long])


def test_one_read_only_gradient_for_two_leaves():
    g = np.ones(1)
    g.setflags(write=False)
    params = [np.array([2.0]), np.array([4.0])]
    ao.Optimizer(ao.SGD(lr=0.1, weight_decay=0.5)).step(params, [g, g])
    assert_close(params, [1.8, 3.7])


class Subclass(np.ndarray):
    pass


def unaligned(array, _):
    copy = np.zeros(array.nbytes + 1, "u1")[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def memmap(array, folder):
    copy = np.memmap(
        folder / str(len(list(folder.iterdir()))), array.dtype, "w+", shape=array.shape
    )
    copy[...] = array
    return copy


ODD = {
    "fortran": lambda a, _: np.asfortranarray(a),
    "strided": lambda a, _: np.stack([a, a], -1)[..., 0],
    "reversed": lambda a, _: a[::-1].copy()[::-1],
    "subclass": lambda a, _: a.copy().view(Subclass),
    "matrix": lambda a, _: a.copy().view(np.matrix),
    "big-endian": lambda a, _: a.astype(">f8"),
    "unaligned": unaligned,
    "memmap": memmap,
}


@pytest.mark.parametrize("policy", [ao.Padam(), ao.YellowFin()], ids=repr)
@pytest.mark.parametrize("kind", ODD)
@pytest.mark.parametrize("backend", [None, "array-api"])
def test_odd_arrays_give_what_plain_ones_do(policy, kind, backend, tmp_path):
    [x], grads = random_run(0, [(5, 7)], 6)
    expected = FUSED.trajectory(policy, [x], grads)[-1][0]
    opt, state, stateless = ao.Optimizer(policy, backend=backend), ao.init(policy, x), x.copy()
    for t, [g] in enumerate(grads):
        # Every pairing of odd and plain, changing in mid-run.
        x, stateless = (
            ODD[kind](a, tmp_path) if t % 4 > 1 else np.array(a, "f8", order="C")
            for a in (x, stateless)
        )
        g = ODD[kind](g, tmp_path) if t % 2 else g
        opt.step(x, g)
        before, (stateless, state) = stateless, ao.update(policy, stateless, g, state)
        assert stateless.dtype == before.dtype
        assert type(stateless) is (np.ndarray if kind == "memmap" else type(before))
    assert_close([np.asarray(x), np.asarray(stateless)], [expected] * 2)


@pytest.mark.parametrize(
    "convert",
    [list, tuple, pd.Series, np.int32, np.float16, np.float64, np.longdouble],
    ids=lambda convert: convert.__name__,
)
@pytest.mark.parametrize("backend", [None, "array-api"])
def test_gradients_are_converted(convert, backend):
    opt, x = ao.Optimizer(ao.SGD(lr=0.5), backend=backend), np.zeros(2, "f4")
    opt.step({"w": x}, {"w": convert([1, 2])})
    opt.step({"w": x}, {"w": convert([3, 4])})
    assert_same(x, np.array([-2, -3], "f4"))


def test_a_wide_gradient_that_overflows_the_parameters_dtype(way):
    run = way.start(ao.SGD(), np.zeros(2, "f4"))
    with pytest.raises(ao.NonFiniteError, match=r"1e\+60.*float32"):
        run.step(np.array([1, 1e60]))


class Layer(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


def test_leaves_are_matched_by_path():
    opt = ao.Optimizer(ao.SGD(lr=1, momentum=0.5))
    params = {"layers": [Layer(np.zeros(2), np.zeros(()))], "unused": None}
    for _ in range(2):
        opt.step(params, {"layers": ({"bias": np.float64(2), "weight": np.ones(2)},)})
    assert list(opt.state) == ["layers/0/bias", "layers/0/weight"]
    assert_close(params["layers"][0], Layer(-2.5, -5))


@every_policy
def test_parameters_may_be_rebound_and_are_not_kept(make):
    [x], grads = random_run(0, [(9,)], 4)
    expected, opt = FUSED.trajectory(make(), [x], grads)[-1], ao.Optimizer(make())
    for [g] in grads:
        x = opt.step(x.copy(), g)
    assert_same([x], expected)
    references = weakref.ref(x), weakref.ref(g)
    del x, g, grads
    assert [reference() for reference in references] == [None, None]


def test_no_byte_outside_an_array_is_written(view_way):
    for size in range(1, 40):
        buffer, g = view_way.arrays([np.zeros(80, "f4"), np.ones(size, "f4")])
        view_way.optimizer(ao.SGD(lr=1)).step(buffer[size : 2 * size], g)
        assert np.flatnonzero(view_way.numpy(buffer)).tolist() == list(range(size, 2 * size))


def test_many_ragged_arrays(way):
    sizes = [*np.random.default_rng(0).integers(0, 70, 150), 8191, 8193, 40_001]
    x, grads = random_run(0, [(size,) for size in sizes], 3)
    policy = ao.YellowFin(clip_norm=50.0)
    assert_close(way.trajectory(policy, x, grads), PORTABLE.trajectory(policy, x, grads))


@pytest.mark.slow
def test_more_elements_than_32_bits_count(view_way):
    if view_way.backend:
        pytest.skip("the portable path has no indices of its own")
    x, g = (view_way.xp.zeros(2**31 + 8, "f4") for _ in range(2))
    g[-1] = 1
    view_way.optimizer(ao.SGD(lr=1)).step(x, g)
    assert view_way.numpy(x[-2:]).tolist() == [0, -1]


@st.composite
def views(draw, shape):
    """A function that takes a view of this shape from a larger array, and that array's shape."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, 3, -1, -2])) for _ in shape]
    larger = [abs(steps[k]) * shape[k] + draw(st.integers(0, 1)) for k in order]

    def view(array):
        array = array.transpose(np.argsort(order))
        return array[tuple(slice(None, None, n) for n in steps)][tuple(map(slice, shape))]

    return view, larger


@settings(max_examples=60)
@given(
    st.sampled_from([(1,), (9,), (70_001,), (301, 233), (2, 9001), (17, 1, 23, 5), (41, 43, 47)]),
    st.sampled_from(["f2", "f4", "f8", "c8", "c16"]),
    st.data(),
)
def test_any_view_gives_the_bits_of_a_dense_array(shape, dtype, data):
    rng = np.random.default_rng(0)
    (view_x, x_shape), (view_g, g_shape) = (data.draw(views(shape)) for _ in range(2))
    buffer, g = rng.random(x_shape).astype(dtype), view_g(rng.random(g_shape).astype(dtype))
    expected = buffer.copy()
    view_x(expected)[...] = ao.Optimizer(ao.Padam()).step(view_x(buffer).copy(), g.copy())
    ao.Optimizer(ao.Padam()).step(view_x(buffer), g)
    assert_same(buffer, expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(16, 16), (15, 40), (33, 17), (19, 3, 21), (523, 301)])
def test_a_transposed_gradient(shape, dtype):
    g = (np.arange(np.prod(shape)) % 2039).astype(dtype).reshape(shape[::-1]).T
    assert_same(ao.Optimizer(ao.SGD(lr=1, maximize=True)).step(np.zeros(shape, dtype), g), g)


@settings(max_examples=100)
@given(st.lists(st.lists(st.integers(0, 40), min_size=6, max_size=6), min_size=2, max_size=8))
def test_overlaps_are_found_wherever_the_arrays_move(view_way, all_starts):
    """Three parameters and three gradients, all views of one buffer, with an empty leaf between."""
    expected, opt = np.arange(48.0), view_way.optimizer(ao.SGD(lr=1))
    buffer, empty = view_way.arrays([expected, np.zeros(0)])
    for starts in [*all_starts, *all_starts]:
        places = [np.arange(start, start + 6, 2) for start in starts]
        views = [buffer[start : start + 6 : 2] for start in starts[:3]]
        views += [buffer[start : start + 3] for start in starts[3:]]
        params, grads = ([part[0], empty, *part[1:]] for part in (views[:3], views[3:]))
        if len(np.unique(places[:3])) < 9:
            with pytest.raises(ValueError, match="share memory"):
                opt.step(params, grads)
        else:
            opt.step(params, grads)
            expected[places[:3]] -= [expected[start : start + 3].copy() for start in starts[3:]]
        assert_same(view_way.numpy(buffer), expected)


@given(st.lists(st.permutations(range(8)), min_size=2, max_size=6), st.integers(0, 7))
def test_a_gradient_is_copied_wherever_its_parameter_has_moved(orders, shared):
    expected, opt = np.arange(32.0).reshape(8, 4), ao.Optimizer(ao.SGD(lr=1))
    buffer = expected.copy()
    for order in orders:
        opt.step([buffer[i] for i in order[:3]], [buffer[shared]] * 3)
        expected[order[:3]] -= expected[shared].copy()
        assert_same(buffer, expected)


def test_unaligned_arrays_with_no_axes():
    x, g = (unaligned(np.array(value), None) for value in (1.0, 0.25))
    assert ao.Optimizer(ao.SGD(lr=1)).step(x, g) == 0.75


@pytest.mark.parametrize("backend", [None, "array-api"])
@pytest.mark.parametrize(
    "view", [lambda a: a[::2].T, lambda a: a.reshape(20, 30, -1).swapaxes(0, 1)]
)
def test_a_resumed_run_on_a_permuted_view_is_the_unbroken_one(backend, view):
    x = view(np.random.default_rng(0).normal(size=(600, 70)))
    (opt := ao.Optimizer(ao.LAMB(), backend=backend)).step(x, np.sin(x))
    resumed, y = pickle.loads(pickle.dumps(opt)), x.copy()
    for _ in range(5):
        opt.step(x, np.sin(x)), resumed.step(y, np.sin(y))
    assert_same(x, y)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c16"])
@pytest.mark.parametrize("shape", [(16, 16), (37, 50), (3, 33, 17), (20, 4200)])
def test_transposed_arrays_are_copied_in_and_out_whole(dtype, shape):
    start, g = np.random.default_rng(0).integers(99, size=(2, *shape)).astype(dtype)
    base = np.full((*shape[:0:-1], shape[0] + 3), -1, dtype)
    x = base[..., : shape[0]].T
    x[...] = start
    ao.Optimizer(ao.SGD(lr=1)).step(x, np.asfortranarray(g))
    assert_same(x, start - g)
    assert (base[..., shape[0] :] == -1).all()
