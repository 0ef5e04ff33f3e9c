"""Callbacks, and the built-in ones but for Checkpoint."""

import itertools
import re

import numpy as np
import pytest

import arrayopt as ao

from ..ways import assert_close, assert_same
from .problems import X, bowl, in_order, minimize, regression, to_rows, y


def test_callbacks_see_a_loss_and_gradient_that_belong_to_x():
    seen = []

    def watch(run):
        assert_same((run.loss, run.grad), bowl(run.x))
        seen.append((run.step, run.epoch, run.optimizer.t))
        return run.step == 3

    batches = ao.minibatches(np.zeros(4), batch_size=2)
    result = ao.minimize(lambda x, _: bowl(x), [0], jac=True, batches=batches, callbacks=[watch])
    assert seen == [(1, 0, 1), (2, 1, 2), (3, 1, 3)]
    assert (result.nit, result.status, result.message) == (3, 2, "Stopped by watch at step 3.")


def test_early_stopping_restores_the_best_and_starts_afresh_each_run():
    stop = ao.EarlyStopping(lambda x: abs(x[0] - 0.3), patience=4)
    for _ in range(2):
        result = ao.minimize(lambda x: (-x[0], [-1]), [0], ao.SGD(lr=0.1), jac=True, callbacks=stop)
        assert_close((result.x, result.fun, result.nit), (0.3, -0.3, 7))


def test_early_stopping_on_the_mean_loss_of_an_epoch():
    batches, stop = ao.minibatches(X, y, batch_size=10, epochs=999), ao.EarlyStopping(tol=1e-3)
    result = ao.minimize(
        regression, [0] * 3, ao.Adam(lr=0.1), jac=True, batches=batches, callbacks=stop
    )
    assert result.success
    assert result.nit % 5 == 0
    assert result.nit < 500
    assert_close(result.x, np.array([1, -2, 3]), atol=0.1)


def test_reduce_on_plateau_lowers_every_rate():
    policy = ao.Lookahead(ao.SGD(lr=1, groups={"a": {"lr": 4}, "b": ao.Adam(lr=8)}))
    reduce, x0 = ao.ReduceOnPlateau(factor=0.5, patience=2, min_lr=0.3), dict.fromkeys("abc", 0.0)
    result = ao.minimize(lambda x: (1.0, x), x0, policy, jac=True, maxiter=6, callbacks=reduce)
    assert result.history["lr"].tolist() == [1, 1, 1, 0.5, 0.5, 0.3]
    assert result.optimizer.policy == policy
    opt = result.optimizer
    opt.policy.alpha = 1
    change = opt.compute_step(result.x, {"a": 1.0, "b": None, "c": 1.0})
    assert (change["a"], change["c"]) == (-1, -0.3)


def test_time_limit(monkeypatch):
    monkeypatch.setattr("arrayopt.driver.callbacks.time.monotonic", itertools.count().__next__)
    assert ao.minimize(bowl, [0], ao.Adam(), jac=True, callbacks=ao.TimeLimit(4)).nit == 4


def test_progress_shows_loss_rate_and_time_left(capsys):
    ao.minimize(bowl, [0], ao.SGD(lr=0.25), jac=True, maxiter=2, progress=True)
    assert re.search(r"2/2 \[[\d:]+<00:00.*loss=0.562, lr=0.25", capsys.readouterr().err)


def test_a_boolean_of_any_library_stops_the_run_and_nothing_else_does(way):
    x0 = way.arrays(np.zeros(1))
    for answer, steps in [(lambda x: x[0] > 2, 2), (lambda x: x > 2, 2), (lambda x: x[0], 5)]:
        callback = lambda run, answer=answer: way.arrays(answer(way.numpy(run.x)))  # noqa: E731
        result = minimize(
            lambda x: (0.0, 2 * (x - 3)), x0, ao.SGD(lr=0.25), maxiter=5, callbacks=callback
        )
        assert result.nit == steps


@pytest.mark.parametrize("kind", [ao.EarlyStopping, ao.ReduceOnPlateau])
def test_under_maximize_a_validation_needs_a_mode(kind):
    with pytest.raises(ValueError, match='mode="max"'):
        minimize(bowl, [0], ao.SGD(maximize=True), callbacks=kind(lambda x: 0))


@pytest.mark.parametrize(("mode", "best"), [("max", 0.3), ("min", 0.5)])
def test_the_mode_says_which_check_is_best(mode, best):
    stop = ao.EarlyStopping(lambda x: -abs(x[0] - 0.29), mode=mode)
    policy = ao.SGD(lr=0.1, maximize=True)
    result = minimize(lambda x: (x[0], [1]), [0], policy, maxiter=5, callbacks=stop)
    assert_close((result.x, result.last, result.fun), (best, 0.5, best))


def test_reduce_on_plateau_scales_a_schedule_and_the_lowered_rate_is_saved(tmp_path):
    policy = ao.SGD(lr=ao.schedules.Warmup(8, 4))
    reduce = ao.ReduceOnPlateau(factor=0.5, patience=2)
    result = minimize(lambda x: (1.0, [1]), [0], policy, maxiter=6, callbacks=reduce)
    assert result.history["lr"].tolist() == [0, 2, 4, 3, 4, 2]
    ao.save(tmp_path / "run", result.optimizer)
    assert ao.load(tmp_path / "run", policy)[0].step(np.zeros(1), [1]) == -2


@pytest.mark.parametrize(("accumulate", "steps"), [(2, [3, 5, 8, 10]), (16, [1, 2])])
def test_a_check_comes_with_the_first_step_that_ends_an_epoch(accumulate, steps):
    seen, checked = [], []
    stop = ao.EarlyStopping(lambda x: checked.append(len(seen) + 1) or 0)
    policy, batches = ao.SGD(accumulate=accumulate), in_order(range(5), epochs=4)
    minimize(to_rows, [0], policy, batches=batches, callbacks=[seen.append, stop])
    assert checked == steps


def test_a_callback_of_ones_own_can_keep_its_state_with_the_run():
    class Count:
        def start(self, run):
            self.memory = run.memory("count")

        def __call__(self, run):
            self.memory["calls"] = self.memory.get("calls", 0) + 1

    first = minimize(bowl, [0], maxiter=3, callbacks=Count())
    minimize(bowl, first.x, optimizer=first.optimizer, maxiter=4, callbacks=(count := Count()))
    assert count.memory == {"calls": 7}
