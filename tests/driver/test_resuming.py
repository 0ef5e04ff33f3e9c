"""Going on from `result.x` and `result.optimizer`."""

import itertools
import signal

import numpy as np
import pytest

import arrayopt as ao

from ..ways import assert_close, assert_same
from .problems import X, bowl, in_order, minimize, regression, to_rows, y


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt", [press_ctrl_c, raise_interrupt])
@pytest.mark.parametrize("where", ["fun", "step"])
def test_an_interrupted_run_resumes_to_the_same_result(interrupt, where):
    calls = itertools.count()

    def maybe_interrupt(place):
        if place == where and next(calls) == 9:
            interrupt()

    def fun(*arguments):
        maybe_interrupt("fun")
        return regression(*arguments)

    def run(x, **options):
        batches = ao.minibatches(X, y, batch_size=8, epochs=4, rng=3)
        return ao.minimize(fun, x, jac=True, batches=batches, **options)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    policy = ao.YellowFin(lr=lambda t: maybe_interrupt("step") or 1.0, accumulate=2)
    first = run(np.zeros(3), policy=policy)
    assert (first.status, first.success) == (ao.Status.INTERRUPTED, False)
    resumed, straight = run(first.x, optimizer=first.optimizer), run(np.zeros(3), policy=policy)
    assert_same((resumed.x, first.nit + resumed.nit), (straight.x, 14))
    assert run(resumed.x, optimizer=resumed.optimizer).nit == 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_stops_the_function_at_once():
    def fun(x):
        if x[0] > 2:
            press_ctrl_c(), press_ctrl_c()
        return bowl(x)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    result = minimize(fun, [0], ao.SGD(lr=0.25))
    assert (result.status, result.x, np.isnan(result.fun)) == (ao.Status.INTERRUPTED, 2.25, True)


def test_an_iterator_loses_no_batch_to_a_limit():
    rows, policy = iter(np.arange(9.0)), ao.SGD(lr=0.5, accumulate=2)
    result = minimize(to_rows, [0], policy, batches=rows, maxiter=1)
    for limit in ({"maxfev": 4}, {"callbacks": ao.TimeLimit(0)}, {}):
        result = minimize(to_rows, result.x, optimizer=result.optimizer, batches=rows, **limit)
    assert_same(result.x, minimize(to_rows, [0], policy, batches=np.arange(9.0)).x)


@pytest.mark.parametrize("change", ["data", "args", "x", "rng"])
def test_finished_batches_are_taken_again_if_anything_is_new(change):
    def run(x, rows=(1, 2, 3), shift=0, rng=0, **arguments):
        batches = ao.minibatches(np.array(rows), batch_size=1, epochs=2, rng=rng)
        fun = lambda x, rows, shift: to_rows(x, rows + shift)  # noqa: E731
        return minimize(fun, x, batches=batches, args=shift, **arguments)

    first = run([0])
    new = {"data": {"rows": (1, 5, 3)}, "args": {"shift": 1}, "x": {"x": [9]}, "rng": {"rng": 1}}
    assert run(**{"x": first.x} | new[change], optimizer=first.optimizer).nit == 6


@pytest.mark.parametrize("batches", [None, in_order([0], epochs=300), [0] * 300], ids=type)
def test_the_best_of_another_function_is_forgotten(batches):
    def run(x, centre, **arguments):
        def fun(x, *_):
            return (x[0] - centre) ** 2 + centre, 2 * (x - centre)

        return minimize(fun, x, batches=batches, callbacks=ao.EarlyStopping(), **arguments)

    first = run([5], 0, policy=ao.SGD(lr=0.25, average=0.1))
    assert_close(run(first.x, 7, optimizer=first.optimizer).x, 7, 1e-6)


@pytest.mark.parametrize("has_loss", [False, True])
def test_a_run_goes_on_after_its_model_has_grown(has_loss):
    def run(x, **arguments):
        fun = (lambda x: bowl(x)[0]) if has_loss else None
        return ao.minimize(fun, x, jac=lambda x: bowl(x)[1], **arguments)

    first = run([0], policy=ao.Adam(lr=0.1), maxiter=5)
    first.optimizer.map_state("", lambda array: np.pad(array, 1))
    assert run(np.r_[3, first.x, 3], optimizer=first.optimizer).success


def test_a_resume_that_fails_at_once_can_be_tried_again():
    def run(x, fun=bowl, **arguments):
        stop = ao.EarlyStopping(lambda x: abs(x[0] - 1), patience=99)
        return minimize(fun, x, callbacks=stop, **{"maxiter": 5} | arguments)

    policy = ao.SGD(lr=0.1)
    first, whole = run([0], policy=policy), run([0], policy=policy, maxiter=10)
    for broken in (lambda x: 1 / 0, lambda x: (bowl(x)[0], np.ones(2))):
        with pytest.raises((ZeroDivisionError, ValueError)):
            run(first.x, broken, optimizer=first.optimizer)
    second = run(first.x, optimizer=first.optimizer)
    assert (second.x, second.last) == (whole.x, whole.last)


@pytest.mark.parametrize("maxfev", [1, 2, 3, 4])
def test_maxfev_holds_while_a_noisy_function_is_told_from_another(maxfev):
    calls = itertools.count()

    def run(x, **arguments):
        fun = lambda x: (bowl(x)[0] + next(calls), bowl(x)[1])  # noqa: E731
        return minimize(fun, x, callbacks=ao.EarlyStopping(), **arguments)

    first = run([0], maxiter=3)
    second = run(first.x, optimizer=first.optimizer, maxfev=maxfev)
    assert next(calls) - first.nfev == second.nfev <= maxfev
