"""Microseconds for a whole iteration of a NumPy MLP with Adam, where the step's threads compete
with those of BLAS. One thread is timed twice, to show the noise. Then milliseconds for two joblib
workers to run 1,000 such iterations each."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import joblib
import numpy as np

import arrayopt as ao

from . import by_hand
from .timing import Step, print_header, print_row, race, random_arrays

Weights = list[Any]


def iteration(batch: int, hidden: int, step: Callable[[Weights, Weights], Any]) -> Step:
    inputs, *weights = random_arrays([(batch, 784), (784, hidden), (hidden, 10)], 0)

    def run() -> None:
        active = np.maximum(inputs @ weights[0], 0)
        error = np.tanh(active @ weights[1]) / batch
        step(weights, [inputs.T @ ((error @ weights[1].T) * (active > 0)), active.T @ error])

    run()
    return run


def pasted_adam() -> Callable[[Weights, Weights], None]:
    states = [(0.0, 0.0)] * 2

    def step(weights: Weights, grads: Weights) -> None:
        weights[:], states[:] = by_hand.FORMULAS["Adam"].step(np, weights, grads, states)

    return step


def in_a_worker(threads: str) -> None:
    with mock.patch.dict(os.environ, OMP_NUM_THREADS=threads):
        run = iteration(32, 256, ao.Optimizer(ao.Adam()).step)
    for _ in range(1000):
        run()


def main() -> None:
    print_header("batch", "hidden units", "arrayopt", "on one thread", "and again", "NumPy by hand")
    for batch, hidden in ((8, 128), (32, 256), (200, 256), (200, 1024)):
        steps = {"threads": iteration(batch, hidden, ao.Optimizer(ao.Adam()).step)}
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # BLAS has read it already
            for name in ("one", "again"):
                steps[name] = iteration(batch, hidden, ao.Optimizer(ao.Adam()).step)
        steps["by hand"] = iteration(batch, hidden, pasted_adam())
        print_row(batch, hidden, *race(steps, rounds=15).values())

    print()
    print_header("joblib, two threads a worker", "one, which is joblib's default here")
    with joblib.Parallel(n_jobs=2) as workers:
        times = race({n: partial(workers, [joblib.delayed(in_a_worker)(n)] * 2) for n in "21"})
    print_row(*(time / 1e3 for time in times.values()))
