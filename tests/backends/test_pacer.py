"""The choice between one thread and several, on a made-up clock."""

import numpy as np
import pytest

import arrayopt as ao
from arrayopt._backends.cpu import pacer, threads
from arrayopt._backends.cpu.launch import Job

from ..policies import random_run
from ..ways import assert_same


class Loop:
    """Costs are (the step, the caller's work after it)."""

    def __init__(self, monkeypatch):
        self.now, self.pacer, self.job = 0.0, pacer.Pacer(), Job(threads=4)
        monkeypatch.setattr(pacer, "perf_counter", lambda: self.now)
        self.launch = self.pacer.pace(self.job, self.spend)

    def spend(self, time):
        self.now += time

    def time_over_the_best(self, alone, shared, steps=20_000):
        start = self.now
        for _ in range(steps):
            self.pacer()
            step, between = {1: alone, 4: shared}[self.job.threads]
            self.launch(step)
            self.spend(between)
        return (self.now - start) / steps / min(sum(alone), sum(shared))


@pytest.mark.parametrize(
    ("alone", "shared"),
    [
        ((60, 1), (35, 1)),
        ((100, 1), (40, 1)),
        ((30, 30), (45, 40)),
        ((30, 30), (25, 50)),  # the step gains, but the caller then waits for its arrays
        ((100, 100), (100, 100)),
    ],
)
def test_a_loop_runs_within_two_percent_of_the_better_way(monkeypatch, alone, shared):
    assert Loop(monkeypatch).time_over_the_best(alone, shared) < 1.02


def test_the_choice_follows_a_change(monkeypatch):
    loop, fast, slow = Loop(monkeypatch), (30, 1), (50, 1)
    for alone, shared in [(fast, slow), (slow, fast), (fast, slow)]:
        loop.time_over_the_best(alone, shared, 2 * pacer.LONGEST_STAY)
        assert loop.time_over_the_best(alone, shared) < 1.02


def test_the_choice_changes_no_bit(monkeypatch):
    [x], grads = random_run(0, [(301, 299)], 3, "f4")

    def run(count):
        monkeypatch.setattr(threads, "available_threads", lambda: count)
        opt, y, seen = ao.Optimizer(ao.YellowFin()), x.copy(), set()
        for t in range(60):
            opt.step(y, np.asfortranarray(grads[t % 3][0]))
            own = opt._state.plan.operands.table.pacer
            seen.add(own and own.is_alone)
        return y, seen

    (expected, unpaced), (y, seen) = run(1), run(2)
    assert (unpaced, seen) == ({None}, {False, True})
    assert_same(y, expected)
