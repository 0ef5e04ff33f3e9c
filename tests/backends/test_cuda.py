"""What is particular to the CUDA back end. The rest of the suite reaches it through `way`."""

import importlib.util
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse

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
    fake.settings.reverse = fake.settings.is_capturing = False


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


@pytest.mark.thorough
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
    assert f"words[{capacity}]" in text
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
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="cannot be captured"):
            opt.step(x, g)
        with pytest.raises(RuntimeError, match="cannot be captured"):
            ao.Optimizer(ao.LARS()).step(x, g)
        stream.end_capture()
        opt.step(x, g)
        assert (x.get().tolist(), opt.t) == ([-2] * 1000, 2)


@pytest.mark.gpu
def test_the_state_is_read_after_the_work_on_its_own_devices_stream():
    cupy = importlib.import_module("cupy")
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("this needs two devices")
    opt = ao.Optimizer(ao.SGD(lr=1, momentum=0.5, nonfinite="propagate"))
    with cupy.cuda.Device(1), cupy.cuda.Stream(non_blocking=True):
        opt.step(cupy.zeros(9), cupy.ones(9))
        with cupy.cuda.Device(0):
            assert opt.state_dict()[""]["velocity"].tolist() == [1] * 9


@pytest.mark.gpu
def test_a_launch_runs_no_python_that_a_signal_could_interrupt():
    cupy, frames = importlib.import_module("cupy"), []
    opt, x = ao.Optimizer(ao.Adam()), cupy.ones(9)
    opt.step(x, x + 1)

    def note(frame, event, _):
        if event == "call" and frame.f_back.f_code.co_name == "commit":
            frames.append(frame.f_code)

    g, reserved = x + 1, cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(reserved.malloc):
        sys.setprofile(note)
        opt.step(x, g)
        sys.setprofile(None)
    assert (frames, reserved.total_bytes()) == ([], 0)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["csr", "coo"])
def test_cupys_own_sparse_matrix_is_a_gradient(form):
    cupy, sparse = map(importlib.import_module, ("cupy", "cupyx.scipy.sparse"))
    g = getattr(sparse, f"{form}_matrix")(getattr(scipy.sparse, f"{form}_matrix")(np.eye(3, 2)))
    assert_same(
        ao.Optimizer(ao.SGD(lr=1, maximize=True)).step(cupy.zeros((3, 2)), g).get(), np.eye(3, 2)
    )


def test_a_scipy_gradient_and_a_numpy_number_go_with_device_arrays(cuda_way):
    x = {"w": cuda_way.arrays(np.zeros((3, 2))), "b": np.float32(1)}
    new = ao.Optimizer(ao.SGD(lr=1, maximize=True)).update(
        x, {"w": scipy.sparse.eye_array(3, 2), "b": np.float32(2)}
    )
    assert_same((cuda_way.numpy(new["w"]), new["b"]), (np.eye(3, 2), np.float32(3)))


@pytest.mark.parametrize("size", [1e-19, 1e-20, 1e-21, 1e-25])
def test_a_norm_of_tiny_gradients_is_the_cpus(cuda_way, size):
    x, grads = np.ones(2, "f4"), [np.full(2, size, "f4")]
    found, expected = (way.trajectory(ao.LARS(lr=1), x, grads) for way in (cuda_way, FUSED))
    assert_close(found, expected, 1e-5)


class NoState(NamedTuple):
    pass


@ao.update_rule
def many_sums(x, g, state: NoState, t, *, lr):
    return -lr * g * sum(
        k * each for k, each in enumerate(ao.totals(*[g * k for k in range(40)]))
    ), state


@dataclass(kw_only=True)
class ManySums(ao.Policy):
    lr: ao.Rate = 1e-6
    rule = staticmethod(many_sums)


def test_a_pass_may_have_many_sums(cuda_way):
    x, grads = random_run(0, [(3000,)], 1)
    assert_close(*(way.trajectory(ManySums(), x, grads) for way in (cuda_way, FUSED)))


def test_many_sums_fit_in_shared_memory(nvrtc):
    sizes = re.findall(r"\.shared .*\[(\d+)\]", nvrtc(ao.explain(ManySums(), "float32", "cuda")))
    assert 0 < sum(map(int, sizes)) < 48 * 1024


@pytest.mark.emulated
def test_a_captured_step_is_refused(cupy):
    opt, x = ao.Optimizer(ao.Adam()), EMULATED.arrays(np.ones(2))
    for steps in range(2):
        cupy.settings.is_capturing = True
        cupy.events.clear()
        with pytest.raises(RuntimeError, match="cannot be captured"):
            opt.step(x, x)
        assert (opt.t, list(cupy.events)) == (steps, [])
        cupy.settings.is_capturing = False
        opt.step(x, x)


def steady_counts(cupy, policy, shapes, gradients=lambda grads, _: grads):
    """The events of a later step, and CuPy's own operations; its result is the CPU's."""
    x, grads = random_run(0, shapes, 5, "float32")
    grads[1:] = [gradients(each, np.random.default_rng(i)) for i, each in enumerate(grads[1:])]
    run = EMULATED.start(policy, x)
    for g in grads:
        g = [
            ao.Rows(e.indices, EMULATED.arrays(e.values))
            if type(e) is ao.Rows
            else EMULATED.arrays(e)
            for e in g
        ]
        cupy.events.clear()
        cupy.operations.clear()
        run.step_live(g)
    counts = Counter(kind for kind, _ in cupy.events) + Counter(
        operation=sum(f is not np.astype for f in cupy.operations)
    )
    on_host = FUSED.start(policy, x)
    for g in grads:
        on_host.step_live(g)
    assert_close(run.params, on_host.params, 1e-4, 1e-6)
    return counts


@pytest.mark.emulated
@pytest.mark.parametrize("rule", [ao.Adam, ao.YellowFin])
@pytest.mark.parametrize(
    ("options", "count", "share_missing"),
    [
        ({"groups": {str(i): {"lr_scale": 1 / (2 + i)} for i in range(40)}}, 40, 0),
        ({}, 64, 0.5),
        ({}, 300, 0),
        ({"bounds": (np.zeros(8), np.ones(8))}, 50, 0),
    ],
)
def test_a_steady_step_is_one_wait_and_two_launches(cupy, rule, options, count, share_missing):
    def gradients(grads, rng):
        return [None if rng.random() < share_missing else g for g in grads]

    counts = steady_counts(cupy, rule(**options), [(8,)] * count, gradients)
    counts["upload"] -= count == 300  # here each step's gradients are at new addresses
    assert +counts == {"launch": 2, "wait": 1}


@pytest.mark.emulated
@pytest.mark.parametrize("rule", [ao.Adam, ao.YellowFin])
def test_groups_with_other_switches_share_the_wait(cupy, rule):
    policy = rule(groups={"0": {"bounds": (0, 1)}, "1": ao.SGD()})
    assert steady_counts(cupy, policy, [(8,)] * 3) == {"launch": 6, "wait": 1}


@pytest.mark.emulated
def test_repeated_rows_take_a_few_launches(cupy):
    def gradients(grads, rng):
        return [ao.Rows(rng.integers(3, size=4096), rng.standard_normal((4096, 2), "f4"))]

    counts = steady_counts(cupy, ao.SGD(), [(9, 2)], gradients)
    assert max(counts.values()) <= 4


@pytest.mark.emulated
@pytest.mark.parametrize("rule", [ao.Adafactor, ao.Muon])
def test_equal_matrices_share_their_launches(cupy, rule):
    few, many = (steady_counts(cupy, rule(), [(4, 6), (3, 2, 2)] * n) for n in (2, 25))
    assert few == many
