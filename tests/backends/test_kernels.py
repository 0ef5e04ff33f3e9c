"""What the kernels compute, when they are compiled, and what they need."""

import ctypes
import subprocess
import sys
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from array_api_compat import array_namespace

import arrayopt as ao
from arrayopt._backends.cpu import backend, numpy_abi
from arrayopt._policy.ranges import Rate
from arrayopt._tracing.operations import OPERATIONS

from ..policies import both_floats, every_policy, random_run
from ..ways import FUSED, assert_close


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


RULE_OPERATIONS = [
    name for name in OPERATIONS if not name.startswith(("round", "dither", "uniform"))
]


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


@pytest.mark.parametrize("name", ["exp", "log", "tanh"])
@both_floats
def test_elementary_functions_are_within_four_ulp(name, dtype):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.exp2(rng.uniform(info.minexp - info.nmant, info.maxexp, 10**5))
    near = [rng.uniform(-reach, reach, 10**5) for reach in (2, 20, info.maxexp)]
    with np.errstate(all="ignore"):
        x = np.concatenate([sizes, -sizes, *near, [np.inf, -np.inf, 0, 1]]).astype(dtype)
        exact = getattr(np, name)(x.astype(np.longdouble)).astype(dtype)
    exact[abs(exact) < info.smallest_normal] = 0  # as all state is
    run = FUSED.start(operation_probe(name)[0], x)
    run.step(x)
    np.testing.assert_array_equal(np.isnan(found := run.state()["value"]), np.isnan(exact))
    np.testing.assert_array_max_ulp(found[~np.isnan(exact)], exact[~np.isnan(exact)], 4)


@every_policy
def test_changing_hyperparameters_compiles_nothing(make, monkeypatch):
    def run(scale):
        policy = make(clip_norm=scale, weight_decay=0.1 * scale)
        opt, (x, grads) = ao.Optimizer(policy), random_run(0, [(3,)], 8)
        for g in grads:
            for name, value in opt.policy.get_params().items():
                if isinstance(value, float) and name not in ("d", "f_inc", "max_growth"):  # from 1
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
