"""The projections, against SciPy."""

import functools
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize

import arrayopt as ao
from arrayopt.projections import Ball, Orthogonal, Simplex, Sphere

from .policies import random_run
from .ways import FUSED, Way, assert_close, assert_same

every_library = pytest.mark.parametrize(
    "library",
    [
        Way("numpy"),
        Way("array_api_strict"),
        pytest.param(Way("torch"), marks=pytest.mark.frameworks),
        pytest.param(Way("jax.numpy"), marks=pytest.mark.frameworks),
        pytest.param(Way("cupy"), marks=pytest.mark.gpu),
    ],
    ids=lambda way: way.library,
)
SETS = {
    Simplex: {"bounds": [(0, None)], "type": "eq", "fun": lambda p: 2 - p.sum()},
    Ball: {"bounds": None, "type": "ineq", "fun": lambda p: 4 - p @ p},
    Sphere: {"bounds": None, "type": "eq", "fun": lambda p: 4 - p @ p},
}
"""Each of size 2, for SLSQP."""
POINTS = np.random.default_rng(0).standard_normal((2, 3, 4)) * [[0.5], [1], [3]]


def applied(library, project, x):
    """It must keep the library, the shape and the dtype, and leave its argument alone."""
    result = project(live := library.arrays(x))
    assert (type(result), result.shape, result.dtype) == (type(live), live.shape, live.dtype)
    assert_same(library.numpy(live), x)
    return library.numpy(result)


@functools.cache
def by_slsqp(kind, axis):
    def nearest(x):
        return scipy.optimize.minimize(
            lambda p: ((p - x) @ (p - x) / 2, p - x),
            np.ones_like(x),
            method="SLSQP",
            jac=True,
            bounds=SETS[kind]["bounds"],
            constraints={key: SETS[kind][key] for key in ("type", "fun")},
            tol=1e-14,
        ).x

    if axis is None:
        return nearest(POINTS.ravel()).reshape(POINTS.shape)
    return np.apply_along_axis(nearest, axis, POINTS)


@every_library
@pytest.mark.parametrize("kind", SETS)
@pytest.mark.parametrize("axis", [None, 0, 1, -1])
def test_it_is_the_nearest_point(library, kind, axis):
    for dtype in ("float64", "float32"):
        result = applied(library, kind(2, axis), POINTS.astype(dtype))
        assert_close(result, by_slsqp(kind, axis), rtol=0, atol=2e-6)


@every_library
@pytest.mark.parametrize("shape", [(3, 3), (5, 2), (2, 5)], ids=str)
@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
def test_orthogonal_is_the_polar_factor(library, shape, dtype):
    real, imaginary = np.random.default_rng(0).standard_normal((2, 2, *shape))
    stack = real + 1j * imaginary if dtype == "complex128" else real
    expected = np.array([scipy.linalg.polar(matrix)[0] for matrix in stack])
    result = applied(library, Orthogonal(), stack.astype(dtype))
    assert_close(result, expected, rtol=0, atol=100 * np.finfo(dtype).eps)


@every_library
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bits_are_kept(library, dtype):
    library.skip_without_16_bits()
    if (library.library, dtype) == ("cupy", "bfloat16"):
        pytest.skip("not every CuPy has bfloat16")
    x = np.array([[384, 0], [0, -512]], dtype)  # their squares overflow float16
    for project, expected in [
        (Simplex(), [[1, 0], [0, 0]]),
        (Ball(5), [[3, 0], [0, -4]]),
        (Sphere(5), [[3, 0], [0, -4]]),
        (Orthogonal(), [[1, 0], [0, -1]]),
    ]:
        assert_same(applied(library, project, x), np.array(expected, dtype))


@every_library
def test_a_complex_point_keeps_its_phase(library):
    x = np.array([[3j, 4], [0.3, -0.4j]], "complex64")
    assert_close(applied(library, Ball(axis=1), x), x / [[5], [1]], 1e-6)
    assert_close(applied(library, Sphere(axis=1), x), x / [[5], [0.5]], 1e-6)


@every_library
def test_zero_and_empty_arrays(library):
    zero = np.zeros((2, 2))
    assert_same(applied(library, Ball(), zero), zero)
    assert_close(applied(library, Sphere(), zero), zero + 0.5)
    assert_close(applied(library, Simplex(), zero), zero + 0.25)
    q = applied(library, Orthogonal(), zero)
    assert_close(q.T @ q, np.eye(2))
    for project in (Simplex(axis=0), Ball(), Sphere(axis=1), Orthogonal()):
        applied(library, project, np.zeros((0, 3)))


@pytest.mark.parametrize("size", [2.0**-140, 2.0**-100, 2.0**100, 2.0**125])
@pytest.mark.parametrize("phase", [np.float32(1), np.complex64(1j)])
def test_no_square_overflows_or_vanishes(size, phase):
    x = np.array([3 * size, -4 * size], "float32") * phase
    on_sphere = np.array([0.6, -0.8]) * phase
    assert_close(Sphere()(x), on_sphere, 1e-6, 0)
    assert_close(Ball()(x), on_sphere if size > 1 else x, 1e-6, 0)


def test_a_large_offset_does_not_swallow_the_simplex():
    x = np.array([2.0**60, 2.0**60, 0, -np.inf], "float32")
    assert Simplex()(x).tolist() == [0.5, 0.5, 0, 0]


def test_rounding_does_not_add_up_over_a_long_axis():
    x = np.random.default_rng(0).random((100_000, 2), "float32") * 2e-5 + 0.5
    assert_close(Simplex(axis=0)(x).sum(axis=0, dtype=float), 1, 1e-6)
    assert_close(np.linalg.norm(Sphere(axis=0)(x).astype(float), axis=0), 1, 1e-6)


def test_they_compare_print_and_pickle():
    each = [Simplex(), Simplex(2), Simplex(axis=-1), Ball(), Sphere(), Sphere(2, 0), Orthogonal()]
    copies = pickle.loads(pickle.dumps(each))
    assert_same(np.array([[a == b for a in each] for b in copies]), np.eye(len(each), dtype=bool))
    assert repr(each[-3:]) == "[Sphere(), Sphere(radius=2, axis=0), Orthogonal()]"


def test_set_params_reaches_the_next_step_of_one_optimizer():
    policy, x = ao.SGD(lr=1, project=Ball()), np.zeros(1)
    opt = ao.Optimizer(policy)
    assert opt.step(x, [-9]) == 1
    opt.policy.set_params(project__radius=3)
    assert opt.step(x, [-9]) == 3
    assert policy.get_params()["project__radius"] == 1


@pytest.mark.parametrize(
    "project", [Simplex(2, axis=0), Ball(0.5), Sphere(axis=-1), Orthogonal()], ids=repr
)
def test_a_checkpoint_holds_them(project, tmp_path):
    opt, x = ao.Optimizer(ao.SGD(lr=0.1, momentum=0.9, project=project)), POINTS[0].copy()
    ao.save(tmp_path / "run", opt, opt.step(x, POINTS[1]))
    loaded, y = ao.load(tmp_path / "run")
    assert loaded.policy.project == project
    assert_same(loaded.step(y, POINTS[1]), opt.step(x, POINTS[1]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Ball(0), ValueError, "radius=0"),
        (lambda: Sphere(np.inf), ValueError, "radius=inf"),
        (lambda: Simplex(np.nan), ValueError, "total=nan"),
        (lambda: Simplex().set_params(total=-1), ValueError, "total=-1"),
        (lambda: Ball(axis=0.5), TypeError, "axis=0.5"),
        (lambda: Ball(axis=(0, 1)), TypeError, r"axis=\(0, 1\)"),
        (lambda: Ball(axis=1)(np.ones(3)), ValueError, r"Ball\(axis=1\) .* shape \(3,\)"),
        (lambda: Ball(axis=-2)(np.ones(3)), ValueError, r"shape \(3,\)"),
        (lambda: Sphere()(np.ones(3, "int64")), TypeError, "floating-point .* not int64"),
        (lambda: Simplex()(np.ones(3, complex)), TypeError, "real numbers"),
        (lambda: Orthogonal()(np.ones(3)), ValueError, "needs a matrix"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_bounds_that_would_spoil_a_projection_are_refused():
    def step(project, bounds):
        return ao.Optimizer(ao.SGD(lr=1, project=project, bounds=bounds)).step(np.zeros(2), [-3, 4])

    assert step(ao.projections.Ball(), (0, None)).tolist() == [1, 0]
    for project, bounds in (ao.projections.Simplex(), (0, None)), (ao.projections.Ball(), (-1, 1)):
        with pytest.raises(ValueError, match="both bounds and"):
            step(project, bounds)


@pytest.mark.parametrize(
    "project", [Ball(2), Sphere(axis=0), Simplex(axis=-1), Orthogonal()], ids=repr
)
def test_equal_leaves_are_projected_together_as_each_would_be_alone(way, project):
    if way.emulated:
        pytest.skip("the emulated arrays lack the arithmetic that projections need")
    x, grads = random_run(0, [(3, 2), (3, 2), (2, 2), (3, 2)], 3)
    policy = ao.Adam(lr=0.1, project=project, groups={"3": {"project": Ball(0.5)}})
    alone = ao.Adam(lr=0.1, project=lambda a: project(a))
    alone.groups = {"3": {"project": lambda a: Ball(0.5)(a)}}
    assert_close(way.trajectory(policy, x, grads), FUSED.trajectory(alone, x, grads))
