"""Recording, compilation and threads."""

import ctypes
import math
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from array_api_compat import array_namespace

import arrayopt as ao
from arrayopt._backends.cpu import backend, numpy_abi, threads
from arrayopt._policy.ranges import Rate
from arrayopt._tracing.operations import OPERATIONS

from ..policies import both_floats, every_policy, random_run
from ..ways import FUSED, assert_close, assert_same


class Result(NamedTuple):
    value: np.ndarray


def policy_of(function):
    """A policy that leaves `function(xp, x, g, lr)` in its state."""

    def rule(x, g, state: Result, t, *, lr):
        xp = array_namespace(x)
        return xp.zeros_like(x), Result(function(xp, x, g, lr))

    @dataclass(kw_only=True)
    class Probe(ao.Policy):
        lr: Rate = 0.3

    Probe.rule = staticmethod(rule)
    return Probe(nonfinite="propagate")


RULE_OPERATIONS = [name for name in OPERATIONS if not name.startswith("round_to_")]


def operation_probe(name):
    operation = OPERATIONS[name]

    def function(xp, x, g, lr):
        if name == "root":
            return x**lr
        floats, booleans = iter((x, g)), iter((x < g, x > 1))
        operands = [next(floats if kind == "f" else booleans) for kind in operation.operands]
        result = getattr(xp, operation.array_api)(*operands)
        return result if operation.result == "f" else xp.where(result, x, 7.0)

    return policy_of(function), function


@pytest.mark.parametrize("name", RULE_OPERATIONS)
@both_floats
def test_each_operation_matches_numpy(way, name, dtype):
    policy, function = operation_probe(name)
    x, g = np.meshgrid(*[np.array([-2.5, 0, 0.3, 1, 3, np.inf, np.nan], dtype)] * 2)
    run = way.start(policy, x)
    run.step(g)
    with np.errstate(all="ignore"):
        assert_close(run.state()["value"], function(np, x, g, 0.3), 2 * np.finfo(dtype).eps, 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda xp, x, g, lr: xp.sort(g), r"xp\.sort cannot be used"),
        (lambda xp, x, g, lr: g if g > 0 else x, r"`if` on an array.*xp\.where"),
        (lambda xp, x, g, lr: g * math.exp(lr), "scalar_function"),
        (lambda xp, x, g, lr: g * np.ones(2), "ndarray from outside"),
        (lambda xp, x, g, lr: g * (x > 0), "multiply with these operands"),
        (lambda xp, x, g, lr: g**x, "an array as an exponent"),
        (lambda xp, x, g, lr: g @ x, "the operator @.*array_function"),
        (lambda xp, x, g, lr: g[0], "indexing"),
        (lambda xp, x, g, lr: g / g.size, r"\.size"),
        (lambda xp, x, g, lr: np.exp(g), r"xp\.exp.*array_function"),
        (lambda xp, x, g, lr: np.linalg.norm(g), "a NumPy function"),
        (lambda xp, x, g, lr: xp.sum(g), "totals, norm or rms"),
        (lambda xp, x, g, lr: g > 0, "booleans into numbers"),
        (lambda xp, x, g, lr: g if ao.norm(g) > 1 else x, "`if` on an array"),
    ],
)
def test_what_cannot_be_recorded_is_named(function, message):
    with pytest.raises(TypeError, match=message):
        FUSED.start(policy_of(function), np.ones(2)).step(np.ones(2))


@every_policy
def test_changing_hyperparameters_compiles_nothing(make, monkeypatch):
    def run(scale):
        policy = make(clip_norm=scale, weight_decay=0.1 * scale)
        opt, (x, grads) = ao.Optimizer(policy), random_run(0, [(3,)], 8)
        for g in grads:
            for name, value in opt.policy.get_params().items():
                if isinstance(value, float) and name != "d":  # Adafactor's is at its least
                    setattr(opt.policy, name, value * scale)
            opt.step(x, g)

    run(0.9)
    monkeypatch.setattr(backend, "_compile", None)
    run(0.8)
    with pytest.raises(TypeError, match="not callable"):  # so a compilation would have shown
        FUSED.start(policy_of(lambda xp, x, g, lr: g), 1.0).step(1.0)


def test_array_headers_are_where_we_read_them():
    array = np.zeros((6, 5), "f4")[1::2]
    header = numpy_abi.ArrayHeader.from_address(id(array))
    assert (header.type, header.dtype) == (id(np.ndarray), id(array.dtype))
    assert (header.data, header.ndim, header.flags) == (array.ctypes.data, 2, array.flags.num)
    assert header.flags == numpy_abi.ALIGNED | numpy_abi.WRITEABLE
    for address, expected in ((header.shape, array.shape), (header.strides, array.strides)):
        assert tuple((ctypes.c_int64 * 2).from_address(address)) == expected
    dtypes = [np.dtype(name) for name in ("<f4", ">f4", "i4", "f8", "i8", "c8")]
    assert len({numpy_abi.DtypeHeader.from_address(id(d)).identity for d in dtypes}) == len(dtypes)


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
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert threads.available_threads() == count


def run_python(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60).split()


def test_without_llvmlite_the_portable_path_runs():
    script = """
import sys
sys.modules["llvmlite"] = None
import numpy as np, arrayopt as ao
opt = ao.Optimizer(ao.SGD(lr=1))
print(opt.step(np.zeros(()), 2.0), opt.backend, "define" in ao.explain(ao.SGD()))
"""
    assert run_python(script) == ["-2.0", "array-api", "True"]


def test_a_numpy_step_imports_no_optional_library():
    script = """
import sys, numpy as np, arrayopt as ao
ao.Optimizer(ao.Adam()).step(np.zeros(10**6), np.ones(10**6))
print(*{"cupy", "torch", "jax", "scipy", "sklearn", "pandas", "llvmlite"} & sys.modules.keys())
"""
    assert run_python(script) == ["llvmlite"]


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
