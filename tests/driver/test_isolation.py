"""Arrays that user code is given never change, and what it does to arrays stays with it."""

import numpy as np
import pytest

import arrayopt as ao

from ..ways import FUSED, assert_close, assert_same
from .problems import bowl, minimize

POLICY = ao.SGD(lr=0.25)
sizes = pytest.mark.parametrize("shape", [(1,), (500, 401)], ids=["small", "mirrored"])


@sizes
def test_a_cache_that_keeps_x(shape):
    cache = {"x": None}

    def both(x):
        if not np.array_equal(x, cache["x"]):
            cache.update(x=x, value=bowl(x))
        return cache["value"]

    result = ao.minimize(lambda x: both(x)[0], np.ones(shape), POLICY, jac=lambda x: both(x)[1])
    assert result.success
    assert_close(result.x, 3, 1e-8)


@sizes
@pytest.mark.parametrize("keep", [lambda x: x, lambda x: x.T[:1], memoryview])
def test_what_is_kept_is_the_path(shape, keep):
    by_fun, by_callback, by_validation = [], [], []

    def fun(p):
        by_fun.append(keep(p["w"]))
        return bowl(p["w"])[0], {"w": bowl(p["w"])[1], "empty": None}

    callbacks = [
        lambda run: by_callback.append(keep(run.x["w"])),
        ao.EarlyStopping(lambda p: by_validation.append(keep(p["w"])) or 0, restore_best=False),
    ]
    x0 = {"w": np.ones(shape, order="F"), "empty": np.zeros(0)}
    result = minimize(fun, x0, POLICY, maxiter=3, callbacks=callbacks)
    result.x["w"][...] = 0
    paths = [[np.unique(x).item() for x in each] for each in (by_fun, by_callback, by_validation)]
    assert paths == [[1, 2, 2.5, 2.75], [2, 2.5, 2.75], [2, 2.5, 2.75]]


@pytest.mark.parametrize("options", [{}, {"average": 0.5}], ids=str)
def test_writing_to_every_array_changes_nothing(view_way, options):
    size = 200_000 if view_way == FUSED else 2
    buffer = view_way.arrays(np.zeros(size))

    def fun(x):
        x -= 3
        return np.sum(view_way.numpy(x) ** 2)

    def jac(x):
        x -= 3
        buffer[...] = 2 * x
        return buffer

    def scribble(run):
        run.x[...] = run.grad[...] = run.answer()[...] = buffer[...] = 99

    def validation(x):
        jac(0 * x)
        return fun(x)

    def clean(x):
        return np.sum(view_way.numpy(x - 3) ** 2), 2 * (x - 3)

    x0, policy = view_way.arrays(np.ones(size)), ao.SGD(lr=0.25, **options)
    expected = minimize(clean, x0, policy, maxiter=20)
    for callbacks in ([], [scribble, scribble], [ao.EarlyStopping(validation)]):
        result = ao.minimize(fun, x0, policy, jac=jac, maxiter=20, callbacks=callbacks)
        jac(0 * x0)
        for name in ("x", "last", "jac"):
            assert_same(*(view_way.numpy(getattr(each, name)) for each in (result, expected)))
        assert (result.fun, result.success) == (expected.fun, expected.success)


def test_a_callback_that_assigns_x_is_told_what_to_use():
    def clip(run):
        run.x = np.maximum(run.x, 0)

    with pytest.raises(AttributeError, match="project"):
        minimize(bowl, [0], callbacks=clip)


def test_a_result_does_not_change_when_its_run_goes_on():
    stop = ao.EarlyStopping(lambda x: abs(x[0] - 2.1), patience=99)
    first = minimize(bowl, [1], POLICY, maxiter=3, callbacks=stop)
    minimize(bowl, first.x, optimizer=first.optimizer, maxiter=3, callbacks=stop).x[...] = 0
    assert (first.x, first.last, first.jac) == (2, 2.75, -2)
