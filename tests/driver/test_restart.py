"""Checkpoint: a job that is killed, and started again."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import arrayopt as ao

from ..ways import assert_close, assert_same
from .problems import X, bowl, minimize, regression, y

posix = pytest.mark.skipif(os.name != "posix", reason="uses POSIX signals and files")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.npz"


def failing_at(call, action, fun=bowl):
    calls = itertools.count()

    def failing(*arguments):
        if next(calls) == call:
            action()
        return fun(*arguments)

    return failing


def crash():
    raise RuntimeError("the disk is on fire")


def terminate():
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("action", [crash, terminate])
def test_the_file_holds_the_step_at_which_the_run_was_stopped(file, action):
    with contextlib.suppress(RuntimeError):
        callbacks = ao.Checkpoint(file, every=100)
        result = minimize(failing_at(499, action), [0], maxiter=900, callbacks=callbacks)
        assert (result.status, result.success) == (ao.Status.INTERRUPTED, False)
    opt, x = ao.load(file)
    assert (opt.t, x) == (499, minimize(bowl, [0], maxiter=499).x)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_handler_of_ones_own_gets_sigterm_after_the_save(file):
    steps = []
    before = signal.signal(signal.SIGTERM, lambda *_: steps.append(ao.load(file)[0].t))
    try:
        minimize(failing_at(5, terminate), [0], callbacks=ao.Checkpoint(file))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert steps == [5]


SCRIPT = """
import os, signal, sys, numpy as np, arrayopt as ao
rng, calls = np.random.default_rng(0), []
def fun(x, rows):
    calls.append(1)
    if len(calls) == 50:
        os.kill(os.getpid(), getattr(signal, sys.argv[1]))
    return np.mean((x - rows) ** 2), 2 * (x - rows.mean()) + rng.normal()
policy = ao.Padam(project=lambda x: np.minimum(x, 9), average=0.9)
result = ao.minimize(
    fun, [0], policy, jac=True, batches=ao.minibatches(np.arange(20.0), batch_size=3),
    callbacks=[ao.Checkpoint(sys.argv[2], 8, extra={"rng": rng}), ao.ReduceOnPlateau(patience=1)],
)
print(result.success, result.x.tobytes(), result.history["loss"].tobytes(), result.nfev)
"""


@posix
def test_a_real_job_is_killed_and_started_again(tmp_path):
    def run(name, file):
        command = [sys.executable, "-c", SCRIPT, name, tmp_path / file]
        return subprocess.run(command, capture_output=True, text=True).stdout

    unbroken = run("SIGCONT", "whole")
    assert unbroken.startswith("True")
    assert [run("SIGKILL", "killed"), run("SIGKILL", "killed")] == ["", unbroken]
    assert run("SIGTERM", "stopped").startswith("False")
    assert run("SIGTERM", "stopped") == unbroken


class Layer(NamedTuple):
    w: object
    b: object


def test_a_restart_gives_back_the_containers_and_the_library_of_x0(way, file):
    def fun(p):
        return bowl(way.numpy(p.w))[0], Layer(2 * (p.w - 3), p.b)

    def run(fun, *more):
        running[...] = 0
        stop = ao.EarlyStopping(lambda p: abs(way.numpy(p.w).sum() - 1), patience=99)
        result = minimize(fun, x0, ao.Adam(lr=0.1), maxiter=9, callbacks=[stop, count, *more])
        assert type(result.x) is type(result.last) is Layer
        assert type(result.x.w) is type(x0.w)
        return *way.numpy((result.x, result.last)), running.copy()

    def count(run):
        running[...] += run.loss

    x0, running = way.arrays(Layer(np.zeros((2, 2), "f4"), np.ones(()))), np.zeros(())
    checkpoint = ao.Checkpoint(file, extra={"running": running})
    with pytest.raises(RuntimeError, match="on fire"):
        run(failing_at(6, crash, fun), checkpoint)
    assert_same(run(fun, checkpoint), run(fun))


def test_a_finished_run_takes_no_step_and_leaves_its_file(file):
    def run(epochs, **arguments):
        batches, callbacks = ao.minibatches(X, y, epochs=epochs), ao.Checkpoint(file, **arguments)
        return minimize(regression, [0] * 3, batches=batches, callbacks=callbacks)

    first, written = run(3), file.stat().st_ino
    again = run(3)
    assert_same((again.x, again.fun, again.history), (first.x, first.fun, first.history))
    assert (again.success, file.stat().st_ino) == (True, written)
    opt, x = ao.load(file)
    batches, callbacks = ao.minibatches(X, y, epochs=3), ao.Checkpoint(file)
    by_hand = minimize(regression, x, optimizer=opt, batches=batches, callbacks=callbacks)
    assert (by_hand.success, by_hand.nit, file.stat().st_ino) == (True, 0, written)
    assert_same(run(5).x, run(5, resume=False).x)


def test_a_script_that_seeds_nothing_goes_on_until_it_has_finished(file):
    def run(**arguments):
        batches, x0 = ao.minibatches(X, y, rng=None), np.random.default_rng().normal(size=3)
        return minimize(regression, x0, batches=batches, callbacks=ao.Checkpoint(file), **arguments)

    first = run(maxiter=5)
    assert_same(run().history["loss"][:5], first.history["loss"])
    with pytest.raises(ValueError, match="finished run from another x0"):
        run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x0": [0] * 4}, r"its params has shape \(3,\) .* and not \(4,\)"),
        ({"x0": np.zeros(3, "f4")}, "dtype float64, and not .* float32"),
        ({"x0": {"w": np.zeros(3)}}, "only the file has params"),
        ({"policy": ao.SGD()}, "rule adam, not sgd"),
        ({"policy": ao.Adam(lr=0.5)}, "its lr is 0.001, and not 0.5"),
        ({"policy": ao.Adam(bounds=(np.zeros(3), None))}, "its bounds is None"),
        ({"batches": ao.minibatches(X, y, batch_size=9)}, "differ from these in their batch_size"),
        ({"batches": ao.minibatches(X, y, rng=1)}, "in their seed"),
        ({"batches": ao.minibatches(X, -y)}, "in their data"),
        ({"batches": ao.minibatches(X, y, epochs=1)}, "more batches than there are"),
        ({"batches": None, "args": (X, y)}, "in their kind"),
        ({"fun": lambda *a: (2 * regression(*a)[0], regression(*a)[1])}, "gives another loss"),
        ({"extra": {}}, r"in the keys \['mean'\]"),
        ({"extra": {"mean": np.zeros(3)}}, r"extra\['mean'\] has shape \(2,\)"),
        ({"extra": {"mean": np.random.default_rng(0)}}, "not a generator"),
    ],
)
def test_the_file_of_another_problem_is_refused_by_name_and_kept(file, changes, message):
    def run(fun=regression, x0=(0, 0, 0), extra=None, **arguments):
        checkpoint = ao.Checkpoint(file, extra={"mean": np.ones(2)} if extra is None else extra)
        arguments = {"batches": ao.minibatches(X, y)} | arguments
        return minimize(fun, x0, callbacks=checkpoint, **arguments)

    run(maxiter=5)
    before = file.read_bytes()
    with pytest.raises(ValueError, match=rf"run.npz.*{message}.*resume=False"):
        run(**changes)
    assert file.read_bytes() == before


def test_an_optimizer_that_is_passed_in_goes_on_unless_the_file_is_ahead(file):
    first = minimize(bowl, [0], maxiter=3, callbacks=ao.Checkpoint(file))
    minimize(bowl, first.x, optimizer=first.optimizer, maxiter=3, callbacks=ao.Checkpoint(file))
    assert ao.load(file)[0].t == 6
    with pytest.raises(ValueError, match="a file of its own"):
        minimize(bowl, [0], maxiter=3, callbacks=ao.Checkpoint(file))


@pytest.mark.parametrize(("rate", "begins"), [(1.35, 2500), (1e100, 2999)])
@pytest.mark.parametrize("maxiter", [3000, 3100, 9000])
def test_a_run_that_blows_up_keeps_a_file_from_before(file, rate, begins, maxiter):
    def fun(x):
        return bowl(x)[0], bowl(x)[1] + next(noise)

    noise = itertools.cycle([1e-3, -1e-3])
    policy = ao.SGD(lr=ao.schedules.Piecewise([begins], [0.1, rate]))
    result = minimize(fun, [0], policy, maxiter=maxiter, callbacks=ao.Checkpoint(file))
    opt, x = ao.load(file)
    assert (result.status, opt.t) == (ao.Status.DIVERGED, 2000)
    assert_close(x, 3, 1e-3)


def test_seconds(file, monkeypatch):
    now, saved = [0], []
    monkeypatch.setattr("arrayopt.driver.checkpoint.time.monotonic", lambda: now[0])

    def tick(run):
        now[0] += 1
        saved.append(ao.load(file)[0].t if file.exists() else None)

    minimize(bowl, [0], maxiter=8, callbacks=[ao.Checkpoint(file, None, seconds=3), tick])
    assert saved == [None] * 3 + [3, 3, 3, 6, 6]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda d: ao.Checkpoint(d / "missing" / "run.npz"), FileNotFoundError, "missing.run.npz"),
        (lambda d: ao.Checkpoint(d), ValueError, "not a regular file"),
        (lambda d: ao.Checkpoint(None), TypeError, "must be a path"),
        (lambda d: ao.Checkpoint(d / "a", extra={"log": sys}), TypeError, r"extra\['log'\]"),
        (lambda d: ao.Checkpoint(d / "a", extra=[1]), TypeError, "must be a dict"),
        (lambda d: ao.Checkpoint(shutil.copy(__file__, d)), ValueError, "not an arrayopt check"),
    ],
)
def test_what_could_not_be_saved_is_refused_before_the_first_call(tmp_path, make, error, message):
    with pytest.raises(error, match=message):
        minimize(failing_at(0, crash), [0], callbacks=make(tmp_path))


def test_a_save_that_fails_does_not_lose_the_result(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    with pytest.warns(RuntimeWarning, match="could not save step 5"):
        result = minimize(
            failing_at(2, folder.rmdir), [0], maxiter=5, callbacks=ao.Checkpoint(folder / "run")
        )
    assert result.nit == 5


def test_a_job_of_version_0_1_goes_on_from_its_file(file):
    """It saved this after 11 batches, so with one gradient held."""

    def run(**arguments):
        batches, policy = ao.minibatches(X, y, batch_size=10), ao.Padam(accumulate=2)
        return minimize(regression, [0] * 3, policy, batches=batches, **arguments)

    shutil.copy(Path(__file__).parents[1] / "checkpoint" / "stored" / "version1-job.npz", file)
    resumed, unbroken = run(callbacks=ao.Checkpoint(file)), run()
    assert_close((resumed.x, resumed.nit), (unbroken.x, 25))
    assert np.isnan(resumed.history["loss"][:5]).all()
    assert_close(resumed.history["loss"][6:], unbroken.history["loss"][6:])


def test_a_loss_that_soars_on_purpose_is_saved_once_the_run_has_converged(file):
    offset = [0]

    def fun(x):
        return bowl(x)[0] + offset[0], bowl(x)[1]

    def run(maxiter):
        callbacks = [
            ao.Checkpoint(file, 20, resume=False),
            lambda r: offset.insert(0, 1e9 * (r.step > 25)),
        ]
        return minimize(fun, [0], ao.SGD(lr=0.05), maxiter=maxiter, callbacks=callbacks)

    assert (run(50).message.endswith("since its loss soared."), ao.load(file)[0].t) == (True, 20)
    offset.insert(0, 0)
    assert (run(300).success, ao.load(file)[0].t) == (True, 300)


def test_an_empty_file_is_no_checkpoint_and_a_saved_result_is_one(file):
    policy = ao.SGD(lr=0.1, average="uniform")
    file.touch()
    first = minimize(bowl, [0], policy, maxiter=4, callbacks=ao.Checkpoint(file))
    ao.save(file, first.optimizer, first.x)
    second = minimize(bowl, [0], policy, maxiter=9, callbacks=ao.Checkpoint(file))
    assert second.x == minimize(bowl, [0], policy, maxiter=9).x


@pytest.mark.parametrize("maxiter", [4, None])
def test_a_list_of_other_batches_is_refused(file, maxiter):
    minimize(
        regression, [0] * 3, batches=[(X, y)] * 9, maxiter=maxiter, callbacks=ao.Checkpoint(file)
    )
    with pytest.raises(ValueError, match="gives another loss"):
        minimize(regression, [0] * 3, batches=[(X, -y)] * 9, callbacks=ao.Checkpoint(file))
