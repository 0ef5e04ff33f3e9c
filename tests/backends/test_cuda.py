"""What is particular to the CUDA back end. The rest of the suite reaches it through `way`."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest

import arrayopt as ao
from arrayopt._backends.cuda import backend, source

from .. import cuda_emulation
from ..policies import all_policies, both_floats, random_run
from ..rules.test_reference import assert_follows, every_case
from ..ways import EMULATED, FUSED, assert_close, assert_same
from .test_kernels import RULE_OPERATIONS, operation_probe


@pytest.fixture
def cupy():
    fake = EMULATED.xp
    yield fake
    fake.settings.reverse = False


@pytest.fixture(scope="session")
def nvrtc():
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        cuda_emulation.skip("NVRTC is missing; install the nvrtc extra")
    nvrtc = importlib.import_module("cuda.bindings.nvrtc")

    def ptx(text):
        _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"step.cu", 0, [], [])
        flags = [f.encode() for f in ("--gpu-architecture=sm_90", "-ftz=true", *backend.OPTIONS)]
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        result = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, result)
        nvrtc.nvrtcDestroyProgram(program)
        return result.decode()

    return ptx


@all_policies
@both_floats
def test_every_policy_compiles_for_sm_90(nvrtc, make, dtype):
    ptx = nvrtc(ao.explain(make(clip_norm=1.0, weight_decay=0.1), dtype, "cuda"))
    assert ptx.count(".entry") >= 2
    assert {"float32": ".v4.", "float64": ".v2."}[dtype] in ptx  # wide loads


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "complex64", "complex128"])
def test_every_option_and_dtype_compiles(nvrtc, dtype):
    policy = ao.AdamW(
        maximize=True, accumulate=2, clip_value=1, clip_norm=1, lr_scale=[1, 2], bounds=(0, [1, 2]),
        average=0.9, groups={"a": {"weight_decay": 0}, "b": ao.YellowFin()},
    )  # fmt: skip
    assert nvrtc(ao.explain(policy, dtype, "cuda")).count(".entry") == 7


@pytest.mark.parametrize("name", RULE_OPERATIONS)
def test_every_operation_compiles(nvrtc, name):
    assert ".entry" in nvrtc(ao.explain(operation_probe(name)[0], "float32", "cuda"))


@pytest.mark.parametrize("capacity", backend.CAPACITIES)
def test_addresses_passed_by_value_are_not_copied_to_each_thread(nvrtc, monkeypatch, capacity):
    module = source.module
    monkeypatch.setattr(source, "module", lambda *a, **k: module(*a, **k, capacity=capacity))
    text = ao.explain(ao.YellowFin(), "float32", "cuda")
    assert f"addresses[{capacity}]" in text
    assert ".local" not in nvrtc(text)


def test_the_real_cupy_has_what_the_stand_in_has(nvrtc):
    script = """
import cupy, inspect
from cupy._core.flags import Flags
cupy.RawKernel("", "kernel", options=("--fmad=false",)).compile
assert {"shape", "strides", "dtype", "itemsize", "data", "flags", "get"} <= set(dir(cupy.ndarray))
assert {"ptr", "device_id"} <= set(dir(cupy.cuda.MemoryPointer))
assert {"c_contiguous", "f_contiguous"} <= set(dir(Flags))
assert list(inspect.signature(cupy.empty).parameters)[:3] == ["shape", "dtype", "order"]
assert list(inspect.signature(cupy.full).parameters)[:3] == ["shape", "fill_value", "dtype"]
from arrayopt._arrays.libraries import _library
from arrayopt._backends.select import backend_for
print(type(backend_for(_library("array_api_compat.cupy"), None)).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "CudaBackend\n"


@pytest.mark.emulated
@every_case
def test_reference_with_threads_in_reverse_order(cupy, rule, case):
    cupy.settings.reverse = True
    policy = getattr(ao, rule)(**case["kwargs"])
    assert_follows(EMULATED.trajectory(policy, np.array(case["x0"]), np.array(case["grads"])), case)


@pytest.mark.emulated
@pytest.mark.parametrize("count", [8, 9, 224, 225, 1100])
def test_ragged_arrays_in_both_orders_take_one_launch_a_pass(cupy, count):
    sizes = [*np.random.default_rng(0).integers(1, 50, count - 3), 0, 1025, 5000]
    x, grads = random_run(0, [(size,) for size in sizes], 3)
    results = []
    for cupy.settings.reverse in (False, True):
        run = EMULATED.start(ao.YellowFin(), x)
        for g in EMULATED.arrays(grads):
            cupy.events.clear()
            run.step_live(g)
        assert [kind for kind, _ in cupy.events if kind != "upload"] == ["launch", "wait", "launch"]
        results.append(run.params)
    assert_same(*results)
    assert_close(results[0], FUSED.trajectory(ao.YellowFin(), x, grads)[-1])


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("policy", "waits"),
    [
        (ao.Adam(nonfinite="propagate"), 0),
        (ao.Adam(), 1),
        (ao.Adam(clip_norm=1.0, weight_decay=0.1), 1),
        (ao.YellowFin(clip_norm=1.0), 2),
    ],
    ids=repr,
)
def test_a_step_waits_only_for_sums(cupy, policy, waits):
    x, grads = EMULATED.arrays(random_run(0, [(500,), (20, 30)], 3))
    opt, state = ao.Optimizer(policy), ao.init(policy, x)
    for g in grads:
        cupy.events.clear()
        opt.step(x, g)
        _, state = ao.update(policy, x, g, state)
        assert all(size <= 20 for kind, size in cupy.events if kind == "wait")
    kinds = [kind for kind, _ in cupy.events]
    assert kinds == (["launch", "wait"] * waits + ["launch"]) * 2


@pytest.mark.emulated
@pytest.mark.parametrize("rule", [ao.LAMB, ao.NovoGrad, ao.Adafactor, ao.Muon])
def test_norms_and_matrix_work_stay_on_the_device(cupy, rule):
    x, grads = random_run(0, [(40, 90), (0, 3), (3, 2)], 3)
    run = EMULATED.start(rule(nonfinite="propagate"), x)
    for g in EMULATED.arrays(grads):
        cupy.events.clear()
        run.step_live(g)
        assert "wait" not in dict(cupy.events)
    assert_close(run.params, FUSED.trajectory(rule(), x, grads)[-1])


@pytest.mark.emulated
def test_each_array_is_stepped_on_its_own_device(cupy):
    def spread(pair):
        with cupy.cuda.Device(2):
            first = cupy.asarray(pair[0])
        with cupy.cuda.Device(1):
            return [first, cupy.asarray(np.stack([pair[1]] * 2, -1))[:, 0]]

    x, grads = random_run(0, [(5,), (7,)], 4)
    params, opt = spread(x), ao.Optimizer(ao.YellowFin())
    cupy.events.clear()
    for g in grads[:2]:
        opt.step(params, spread(g))
    assert {device for kind, device in cupy.events if kind == "launch"} == {1, 2}
    assert [opt.state[path].m.data.device_id for path in "01"] == [2, 1]
    with pytest.raises(ao.NonFiniteError, match=r"grads\['1'\]"):
        opt.step(params, spread([x[0], x[1] * np.nan]))
    with pytest.raises(TypeError, match=r"grads\['0'\] is a cupy array on device 0.*device 2"):
        opt.step(params, EMULATED.arrays(x))

    params = EMULATED.arrays(EMULATED.numpy(params))
    for g in grads[2:]:
        opt.step(params, EMULATED.arrays(g))
    assert_close(EMULATED.numpy(params), FUSED.trajectory(ao.YellowFin(), x, grads)[-1])


def test_mixing_numpy_and_cupy_is_refused(cuda_way):
    host = np.ones(2)
    device = cuda_way.arrays(host)
    for params, grads in [(host, device), (device, host), ([host, device], [host, device])]:
        with pytest.raises(TypeError, match=r"numpy array.*cupy array|cupy array.*numpy array"):
            ao.Optimizer(ao.SGD()).step(params, grads)


def test_state_follows_the_parameters_between_host_and_device(cuda_way):
    x, grads = random_run(0, [(3, 2)], 4)
    expected, opt = FUSED.trajectory(ao.Padam(), x, grads)[-1], ao.Optimizer(ao.Padam())
    for way, name, g in zip([FUSED, cuda_way] * 2, ["llvm", "cuda"] * 2, grads, strict=True):
        x = way.numpy(opt.step(way.arrays(x), way.arrays(g)))
        assert opt.backend == name
    assert_same(x, expected)


@both_floats
def test_alignment_changes_no_bit(cuda_way, dtype):
    [x], [[g]] = random_run(0, [(3001,)], 1, dtype)
    results = []
    for shift in range(4):
        shifted = [a[shift:] for a in cuda_way.arrays([np.pad(a, (shift, 0)) for a in (x, g)])]
        results.append(cuda_way.numpy(ao.Optimizer(ao.Adam(clip_norm=1.0)).step(*shifted)))
    assert_same(results, results[:1] * 4)


@pytest.mark.gpu
def test_a_step_runs_on_the_current_stream():
    cupy = importlib.import_module("cupy")
    opt = ao.Optimizer(ao.SGD(lr=1, nonfinite="propagate"))
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, g = cupy.zeros(1000), cupy.ones(1000)
        opt.step(x, g)
        stream.begin_capture()  # records only this stream's work, and fails on any wait
        opt.step(x, g)
        graph = stream.end_capture()
        graph.launch(), graph.launch()
        assert x.get().tolist() == [-3] * 1000
