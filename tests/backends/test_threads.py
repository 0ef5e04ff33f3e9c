"""The CPU back end's pool, and optimizers in several threads or processes."""

import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import arrayopt as ao
from arrayopt._backends.cpu import threads

from ..policies import random_run
from ..ways import FUSED, assert_same
from .test_kernels import run_python


def large_run(seed=0):
    return FUSED.trajectory(ao.YellowFin(), *random_run(seed, [(200_000,)], 8, "f4"))[-1]


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.setattr(threads, "available_threads", lambda: 4)


def workers():
    return sum(thread.name == "arrayopt" for thread in threading.enumerate())


def test_concurrent_optimizers(four_threads):
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(large_run, range(8)))
    assert workers() >= 3
    assert_same(results, list(map(large_run, range(8))))


def test_one_optimizer_from_several_threads(four_threads):
    opt, x = ao.Optimizer(ao.SGD(lr=1)), np.zeros(200_000)
    opt.step(x, x + 1)
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: opt.step(x, np.ones(x.size)), range(99)))
    assert (opt.t, x.min(), x.max()) == (100, -100, -100)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork")  # about the threads of other libraries
def test_fork(four_threads):
    expected = large_run()
    with multiprocessing.get_context("fork").Pool(2) as processes:
        assert_same(processes.map_async(large_run, [0, 0]).get(60), [expected] * 2)
    assert_same(large_run(), expected)
    assert workers() == 3


@pytest.mark.parametrize(("setting", "count"), [("1", 1), ("2,1", 2), ("99", 3), ("", 3), ("x", 3)])
def test_affinity_and_omp_num_threads_are_honoured(monkeypatch, setting, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 4, 5}, raising=False)
    monkeypatch.setattr(threads, "cpu_quota", lambda: None)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads.available_threads() == count


@pytest.mark.parametrize("rows", [4, 40_000])
def test_threads_that_compile_at_the_same_time_share_one_pool(rows):
    script = f"""
import gc, threading, numpy as np, arrayopt as ao
from concurrent.futures import ThreadPoolExecutor
start, policy, make = threading.Barrier(4), ao.SGD(lr=1), ao.Optimizer
def run(_):
    opt, x = make(policy), np.zeros(({rows}, 3))
    start.wait()
    for _ in range(2):
        opt.step(x, np.ones((3, {rows})).T), gc.collect()
    return x.mean()
print(*set(ThreadPoolExecutor(4).map(run, range(4))))
print(sum(thread.name == "arrayopt" for thread in threading.enumerate()))
"""
    mean, worker_count = run_python(script)
    assert mean == "-2.0"
    assert int(worker_count) < threads.available_threads()
