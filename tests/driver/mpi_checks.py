"""minimize with a parallel optimizer. Run on every rank by tests/step/test_mpi.py."""

import itertools
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import arrayopt as ao

from ..ways import assert_close, assert_same
from .problems import X, in_order, minimize, regression, to_rows, y

WORLD = MPI.COMM_WORLD
RANK, SIZE, IS_LAST = WORLD.rank, WORLD.size, WORLD.rank == WORLD.size - 1


def together(fun, x0, policy, kind="data", **arguments):
    result = minimize(
        fun, x0, optimizer=ao.Optimizer(policy, comm=WORLD, parallel=kind), **arguments
    )
    shared = result.fun, result.nit, result.nfev, result.success, result.message, result.history
    shared += (result.x, result.jac) if kind == "data" else ()
    assert_same(WORLD.allgather(shared), [shared] * SIZE)
    return result


def check_unequal_shares_of_the_rows():
    rows = [8] if IS_LAST else np.array_split([0, 0, 0], SIZE - 1)[RANK]
    result = together(to_rows, [0], ao.SGD(lr=1), batches=in_order(rows, batch_size=3))
    assert_close((result.x, result.fun, result.history["loss"], result.jac), (2, 6, 8, 0))

    # Only the first rank has a row for the last batch of an epoch.
    count, policy = 4 * SIZE + 1, ao.YellowFin(accumulate=2, average=0.5)
    own = in_order(X[RANK:count:SIZE], y[RANK:count:SIZE], batch_size=2, epochs=9)
    whole = in_order(X[:count], y[:count], batch_size=2 * SIZE, epochs=9)
    ours = together(regression, [0] * 3, policy, batches=own, callbacks=ao.EarlyStopping(tol=0.5))
    alone = minimize(
        regression, [0] * 3, policy, batches=whole, callbacks=ao.EarlyStopping(tol=0.5)
    )
    assert_close(*((each.x, each.fun, each.history) for each in (ours, alone)))

    result = together(to_rows, [0], ao.SGD(lr=1), batches=iter([1.0] + [5.0] * IS_LAST))
    assert (result.x, result.nit, result.success) == (5, 2, True)


def check_convergence(gtol):
    centres = np.arange(1.0, SIZE + 1)

    def fun(x):
        return (x[0] - centres[RANK]) ** 2, 2 * (x - centres[RANK])

    data = together(fun, [0], ao.SGD(lr=0.2), gtol=gtol)
    assert (data.success, data.nit < 100) == (True, True)
    assert_close((data.x, data.fun), (centres.mean(), centres.var()), 1e-7)

    # The last rank's piece is the last to converge.
    def piece(x):
        scale = 0.1 if IS_LAST else 1
        return scale * fun(x)[0] + 1 + RANK, scale * fun(x)[1]

    def whole(x):
        return WORLD.allreduce(piece(x)[0]), piece(x)[1]

    for each in (piece, whole):
        sharded = together(each, [0], ao.SGD(lr=0.4), "sharded", gtol=gtol)
        assert (sharded.success, 150 < sharded.nit < 400) == (True, True)
        assert_close((sharded.x, sharded.fun), (centres[RANK], centres.sum()), 1e-7)


def check_that_one_rank_stops_all(kind):
    def run(trouble=lambda: 0, policy=None, **arguments):
        calls = itertools.count()

        def fun(x):
            return x @ x + (trouble() or 0 if next(calls) == 5 and IS_LAST else 0), 2 * x

        return together(fun, [1], policy or ao.SGD(lr=0.1), kind, maxiter=20, **arguments)

    assert run(callbacks=[lambda run: run.step == 3] if IS_LAST else []).nit == 3
    assert run(callbacks=ao.TimeLimit(0 if IS_LAST else 99)).nit == 1
    assert run(callbacks=ao.EarlyStopping(lambda x: RANK * x[0] - RANK, patience=2)).nit == 20
    assert run(lambda: np.nan).status is ao.Status.DIVERGED
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert run(lambda: signal.raise_signal(signal.SIGINT)).nit == 5
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        run(lambda: 1 / 0)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        run(callbacks=lambda run: 1 / (run.step - 4 * IS_LAST))
    with pytest.raises(ValueError, match="every rank must pass the same"):
        run(callbacks=[ao.EarlyStopping()] if IS_LAST else [])
    with pytest.raises(ValueError, match="maxfev=0"):
        run(maxfev=0 if IS_LAST else 9)


def check_restarts(kind, folder):
    def run(file, trouble=None):
        rng, calls = np.random.default_rng(RANK), itertools.count()

        def fun(w, X, y):
            if next(calls) == 9 and IS_LAST and trouble:
                trouble()
            return regression(w, X, y + rng.normal())

        batches = ao.minibatches(X[RANK::SIZE][:16], y[RANK::SIZE][:16], batch_size=5, epochs=6)
        checkpoint = ao.Checkpoint(folder / file, every=4, seconds=99, extra={"rng": rng})
        callbacks = [checkpoint, ao.EarlyStopping(), ao.ReduceOnPlateau(patience=1)]
        result = together(fun, [0] * 3, ao.Padam(), kind, batches=batches, callbacks=callbacks)
        return result.x, result.history

    unbroken = run(f"{kind}-whole")
    run(f"{kind}-stopped", lambda: signal.raise_signal(signal.SIGTERM))
    assert_same(run(f"{kind}-stopped"), unbroken)
    with pytest.raises((ZeroDivisionError, RuntimeError), match="division by zero"):
        run(f"{kind}-failed", lambda: 1 / 0)
    if IS_LAST:  # as if it had been killed before it could move its file into place
        own = folder / f"{kind}-failed.rank{RANK}"
        shutil.move(own, own.with_name(f".{own.name}.next"))
    assert_same(run(f"{kind}-failed"), unbroken)


def check_solvers(solver):
    options = {"bounds": (-1.5, None), "l1": 0.1, "weight_decay": 0.01}
    alone = minimize(regression, np.zeros(3), solver(**options), args=(X[:48], y[:48]))
    own = X[:48][RANK::SIZE], y[:48][RANK::SIZE]
    result = together(regression, np.zeros(3), solver(**options), args=own)
    assert result.success
    assert_close((result.x, result.jac), (alone.x, alone.jac), 1e-6, 1e-7)

    # The last rank owns nothing.
    pieces = [*np.array_split(np.arange(3), SIZE - 1), np.arange(0)]

    def sharded(piece):
        loss, g = regression(np.concatenate(WORLD.allgather(piece)), X[:48], y[:48])
        return loss, g[pieces[RANK]]

    result = together(sharded, x := np.zeros(len(pieces[RANK])), solver(**options), "sharded")
    opt = ao.Optimizer(solver(**options), comm=WORLD, parallel="sharded")
    while not opt.ending:
        opt.step(x, sharded)
    assert (result.success, result.nit) == (True, opt.t)
    assert_same(result.x, x)
    assert_close(x, alone.x[pieces[RANK]], 1e-6)

    def failing(w, X, y):
        return regression(w, X, y) if not (IS_LAST and w.any()) else {}["key"]

    with pytest.raises((KeyError, RuntimeError), match="key"):
        together(failing, np.zeros(3), solver(), args=own)


if __name__ == "__main__":
    check_unequal_shares_of_the_rows()
    for gtol in (None, 1e-9):
        check_convergence(gtol)
    for kind in ("data", "sharded"):
        check_that_one_rank_stops_all(kind)
        check_restarts(kind, Path(sys.argv[1]))
    for solver in (ao.LBFGS, ao.FISTA):
        check_solvers(solver)
    print("finished")
