"""Complex and 16-bit parameters."""

import numpy as np
import pytest

import arrayopt as ao

from ..policies import call_rule, every_policy, random_run
from ..ways import FUSED, assert_close, assert_same

sixteen_bits = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def as_complex(pairs):
    return np.asarray(pairs[..., 0] + 1j * pairs[..., 1])


def test_a_complex_number_is_two_parameters(way):
    assert_close(way.start(ao.Adam(lr=0.1), 0j).step(3 + 4j), -0.1 - 0.1j, 1e-7)


@every_policy
@pytest.mark.parametrize(("dtype", "rtol"), [("float32", 1e-5), ("float64", 1e-11)])
def test_complex_equals_pairs_of_reals(way, make, dtype, rtol):
    def policy(scale):
        return make(clip_value=1, clip_norm=2, weight_decay=0.1, lr_scale=scale, average=0.9)

    x, grads = random_run(0, [(7, 3, 2), (3, 2)], 5, dtype)
    scale = np.array([1, 0, 0.5])
    real = FUSED.start(policy(scale[:, None]), x)
    run = way.start(policy(scale), [np.asfortranarray(as_complex(x[0])), as_complex(x[1])])
    for g in grads:
        result = run.step(list(map(as_complex, g)))
        assert_close(result, list(map(as_complex, real.step(g))), rtol)
    assert_close(run.averaged(), list(map(as_complex, real.averaged())), rtol)
    shaped = [a for a in (*result, *run.state("0").values()) if a.shape == (7, 3)]
    assert {a.dtype for a in shaped} == {as_complex(x[0]).dtype}


def test_a_complex_leaf_takes_real_and_wider_gradients(way):
    run = way.start(ao.SGD(lr=1), np.zeros(2, "c8"))
    run.step(np.array([1.0, 2]))
    assert_same(run.step(np.array([1j, 3], "c16")), np.array([-1 - 1j, -5], "c8"))


def test_bounds_are_refused_on_a_complex_leaf(way):
    params = {"z": 0j, "r": 0.0}
    with pytest.raises(ValueError, match=r"params\['z'\] is complex"):
        way.start(ao.SGD(bounds=(0, None)), params).step(params)
    run = way.start(ao.SGD(lr=1, groups={"r": {"bounds": (0, None)}}), params)
    assert_same(run.step({"z": 1j, "r": 1.0}), {"z": -1j, "r": 0.0})


def test_a_nan_in_an_imaginary_part_is_found(way):
    with pytest.raises(ao.NonFiniteError, match="holds NaN"):
        way.start(ao.SGD(), np.zeros(2, complex)).step(np.array([1, complex(0, np.nan)]))


@every_policy
@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_bare_functions_take_these_dtypes(make, dtype):
    policy, x = make(weight_decay=0), np.zeros(3, dtype)
    g = np.array([0, 2**-10, 3], dtype) * (1 if dtype == "float16" else 1 - 2j)
    step, state = call_rule(policy, x, g, policy.init_state(x), 1)
    assert_same(x + step, FUSED.start(policy, x).step(g))
    arrays = [a for a in state if isinstance(a, np.ndarray | np.generic)]
    assert {a.real.dtype.name for a in arrays} <= {"float32"}


def test_float16_does_not_lose_eps_or_decays(way):
    way.skip_without_16_bits()
    run = way.start(ao.Adam(lr=0.1), np.ones(2, "f2"))
    assert_same(run.step(np.array([0, 2**-10], "f2")), np.array([1, 0.9], "f2"))
    run = way.start(ao.Adam(lr=0.1, beta2=0.9999), np.float16(0))
    assert_same(run.step(np.float16(1)), np.float16(-0.1))


@sixteen_bits
def test_small_steps_add_up(way, dtype):
    way.skip_without_16_bits()
    one = np.ones(1, dtype)
    assert_same(way.trajectory(ao.SGD(lr=1e-4), one, [one] * 1000)[-1], np.array([0.9], dtype))


@sixteen_bits
def test_small_steps_add_up_through_compute_step(dtype):
    x, opt = np.ones(1, dtype), ao.Optimizer(ao.SGD(lr=1e-4))
    for _ in range(1000):
        x += opt.compute_step(x, np.ones(1))
    assert_same(x, np.array([0.9], dtype))


@every_policy
@sixteen_bits
def test_16_bits_are_a_float32_run_rounded(way, make, dtype):
    way.skip_without_16_bits()
    policy = make(weight_decay=0.1, bounds=(-1, 1))
    [x], grads = random_run(0, [(37,)], 6, dtype)
    run, wide = way.start(policy, x), way.start(policy, x.astype("f4"))
    for [g] in grads:
        assert_same(run.step(g), wide.step(g.astype("f4")).astype(dtype))
    assert {array.dtype.name for array in run.state().values()} == {"float32"}


@sixteen_bits
def test_rounding_matches_numpy_on_every_value_and_tie(way, dtype):
    way.skip_without_16_bits()
    values = np.arange(2**16, dtype="u2").view(dtype)
    with np.errstate(all="ignore"):
        exact = values.astype("f4")
        ties = exact[:-1] / 2 + exact[1:] / 2
        wanted = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
        wanted = wanted[~(np.abs(wanted) < 1e-37)]  # some devices flush these
        expected = wanted.astype(dtype).astype("f4")
    run = way.start(ao.SGD(lr=1, nonfinite="propagate"), np.zeros(wanted.size, dtype))
    assert_same(run.step(-wanted).astype("f4"), expected)


def test_a_wide_gradient_is_not_rounded_to_16_bits(way):
    way.skip_without_16_bits()
    run = way.start(ao.Adam(lr=0.5, eps=1e-15), np.zeros(2, "f2"))
    assert run.step(np.array([1e-9, 1e9])).tolist() == [-0.5, -0.5]


def test_the_remainder_does_not_outlive_an_edit():
    x, opt = np.full(1, 1024, "f2"), ao.Optimizer(ao.SGD(lr=1))
    opt.step(x, [-0.25])
    x[0] = 0
    assert opt.step(x, [0.0]) == 0


@every_policy
def test_every_dtype_in_one_model(way, make):
    way.skip_without_16_bits()
    dtypes = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]

    def model(arrays):
        return [a.astype(dtype) for a, dtype in zip(arrays, dtypes, strict=True)]

    # Multiples of 1/8, which every dtype holds exactly.
    x, *grads = np.random.default_rng(0).integers(-16, 16, (6, len(dtypes), 5)) / 8
    policy = make(clip_norm=3)
    result = way.trajectory(policy, model(x), map(model, grads))[-1]
    wide = [[a.astype(np.result_type(a.dtype, "f8")) for a in model(each)] for each in (x, *grads)]
    expected = model(FUSED.trajectory(policy, wide[0], wide[1:])[-1])
    for actual, wanted, rtol in zip(result, expected, [1e-3, 1e-2] + [1e-5] * 4, strict=True):
        assert actual.dtype == wanted.dtype
        assert_close(actual.astype(complex), wanted.astype(complex), rtol, 1e-7)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64", "complex128"])
def test_these_dtypes_are_fused_in_any_layout(dtype):
    x, g = np.zeros((4, 6), dtype), np.arange(6).reshape(3, 2).astype(dtype)
    opt = ao.Optimizer(ao.SGD(lr=1))
    opt.step(x[::2, ::2].T, g)
    assert_same(x[::2, ::2].T, -g)
    assert (opt.backend, np.count_nonzero(x)) == ("llvm", 5)
