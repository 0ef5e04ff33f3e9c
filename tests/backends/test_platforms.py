"""Machines that are not like this one. `tests/smoke.py` runs on some real ones."""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import math
import os
import platform
import sys
import time
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

import arrayopt as ao
from arrayopt._backends.cpu import jit, numpy_abi, probe, quota, threads
from arrayopt._checkpoint import archive

from .test_kernels import run_python

STEPS = """
import warnings, numpy as np, arrayopt as ao
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for x in (np.zeros(3), np.zeros(300_000, "f4")[::2]):
        opt = ao.Optimizer(ao.SGD(lr=1))
        opt.step(x, x + 2)
        print(x.mean(), opt.backend)
print(len(caught), *(f"{each.filename} {each.message}" for each in caught))
"""
OBSTACLES = {
    "executable memory": "import ctypes\nif ctypes.CDLL(None).prctl(65, 1, 0, 0, 0): exit()",
    "0.44.0 is older": "import llvmlite; llvmlite.__version__ = '0.44.0'",
    "create_mcjit_compiler": "from llvmlite import binding; del binding.create_mcjit_compiler",
    "shared object": "import ctypes\ndef refuse(*_): raise OSError\nctypes.CDLL = refuse",
    "unknown layout": "from arrayopt._backends.cpu import numpy_abi; numpy_abi.ALIGNED = 0x800",
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_an_obstacle_gives_one_warning_and_the_right_answer(cause):
    is_prctl = "prctl" in OBSTACLES[cause]
    words = [] if is_prctl and sys.platform != "linux" else run_python(OBSTACLES[cause] + STEPS)
    if is_prctl and not words:
        pytest.skip("needs Linux 6.3 to forbid executable memory")
    assert words[:6] == ["-2.0", "array-api", "-2.0", "array-api", "1", "<string>"]
    assert cause in " ".join(words)


@pytest.mark.parametrize(
    ("machine", "libc", "warning_count"),
    [("aarch64", "glibc", 1), ("aarch64", "musl", 0), ("riscv64", "glibc", 0)],
)
def test_a_missing_llvmlite_is_reported_only_where_it_has_a_wheel(
    monkeypatch, machine, libc, warning_count
):
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setitem(sys.modules, "llvmlite", None)
        patch.setattr(platform, "machine", lambda: machine)
        patch.setattr(platform, "libc_ver", lambda: (libc, ""))
        patch.setattr(sys, "platform", "linux")
        assert not probe._probe()
    assert ["not installed" in str(each.message) for each in caught] == [True] * warning_count


def test_the_probe_agrees_with_the_requirement():
    text = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
    requirements = map(Requirement, tomllib.loads(text)["project"]["dependencies"])
    [llvmlite] = [each for each in requirements if each.name == "llvmlite"]
    assert str(llvmlite.specifier) == ">={}.{}".format(*probe.OLDEST_LLVMLITE)
    assert {
        (system, machine)
        for system in ("linux", "darwin", "win32")
        for machine in ("x86_64", "aarch64", "arm64", "AMD64", "ARM64")
        if llvmlite.marker.evaluate({"sys_platform": system, "platform_machine": machine})
    } == probe.PLATFORMS


@pytest.mark.parametrize(
    ("name", "swapped"),
    [
        ("ArrayHeader", ("data", "base")),
        ("ArrayHeader", ("shape", "strides")),
        ("ArrayHeader", ("ndim", "flags")),
        ("DtypeHeader", ("scalar_type", "identity")),
    ],
)
def test_fields_in_other_places_are_noticed(monkeypatch, name, swapped):
    assert numpy_abi.matches_numpy()
    other = dict(zip(swapped, reversed(swapped), strict=True))
    fields = [(other.get(field, field), kind) for field, kind in getattr(numpy_abi, name)._fields_]
    monkeypatch.setattr(numpy_abi, name, type(name, (ctypes.Structure,), {"_fields_": fields}))
    assert not numpy_abi.matches_numpy()


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="F16C is part of x86")
def test_float16_converts_exactly_with_no_f16c(monkeypatch):
    nehalem = functools.partial(jit._host(), cpu="nehalem", features="-f16c")
    monkeypatch.setattr(jit, "_host", lambda: nehalem)

    def convert(values, dtype, source, cast, target):
        given, wanted = f"<4 x {source}>", f"<4 x {target}>"
        code = jit.NativeCode(f"""
define void @convert(ptr %from, ptr %to) {{
entry:
  br label %loop
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %from.at = getelementptr {given}, ptr %from, i64 %i
  %to.at = getelementptr {wanted}, ptr %to, i64 %i
  %value = load {given}, ptr %from.at, align 1
  %converted = {cast} {given} %value to {wanted}
  store {wanted} %converted, ptr %to.at, align 1
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, {values.size // 4}
  br i1 %more, label %loop, label %done
done:
  ret void
}}""")
        found, signature = np.zeros(values.size, dtype), (None, ctypes.c_void_p, ctypes.c_void_p)
        call = ctypes.CFUNCTYPE(*signature)(code.function("convert").address)
        call(values.ctypes.data, found.ctypes.data)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(found, values.astype(dtype))
        assert np.array_equal(np.signbit(found), np.signbit(values))

    halves = np.arange(1 << 16, dtype="u2").view("f2")
    convert(halves, "f4", "half", "fpext", "float")
    convert(halves, "f8", "half", "fpext", "double")
    ties = np.arange(1 << 20, dtype="u4") << 12
    convert(np.concat([ties - 1, ties, ties + 1]).view("f4"), "f2", "float", "fptrunc", "half")


@pytest.mark.skipif(not importlib.util.find_spec("gevent"), reason="needs gevent")
@pytest.mark.parametrize("steps_before", [0, 1])
def test_gevent_does_not_hang_a_threaded_step(steps_before):
    script = f"""
import gevent.monkey
def step():
    import numpy as np, arrayopt as ao
    from arrayopt._backends.cpu import threads
    threads.available_threads = lambda: 2
    return ao.Optimizer(ao.SGD(lr=1)).step(np.zeros(200_000), np.ones(200_000)).max()
for _ in range({steps_before}):
    step()
gevent.monkey.patch_all()
print(step(), gevent.spawn(step).get())
"""
    assert run_python(script) == ["-1.0", "-1.0"]


def version_1(allowed):
    directory = "cpu,cpuacct/cpu.cfs"
    return {f"{directory}_quota_us": f"{allowed}\n", f"{directory}_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "count"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "5000 100000\n"}, 1),
        ("0::/", {"cpu.max": "max 100000\n"}, 32),
        ("0::/a/b", {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 2),
        ("5:cpuset:/\n4:cpu,cpuacct:/docker/1f\n0::/", version_1(400000), 4),
        ("4:cpu,cpuacct:/", version_1(-1), 32),
        (None, {}, 32),
    ],
)
def test_a_cpu_quota_caps_the_threads(monkeypatch, tmp_path, groups, files, count):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups} if groups else {}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota.cpu_quota(str(tmp_path)))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads.available_threads() == count


@contextlib.contextmanager
def held_open(file, attempts=math.inf):
    """As on Windows, `file` cannot be replaced until its reader leaves."""
    replace, attempt = os.replace, itertools.count()

    def refusing(source, target):
        if Path(target) == file and next(attempt) < attempts:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", refusing)
        patch.setattr(archive, "_PAUSES", [0] * len(archive._PAUSES))
        yield


@pytest.fixture
def file(tmp_path):
    """It holds step 2."""
    run(file := tmp_path.resolve() / "run.npz", 2)
    return file


def run(file, steps):
    """Returns the points at which the function was called."""
    seen = []

    def slope(x):
        seen.append(x[0])
        return x[0], np.ones(1)

    checkpoint = ao.Checkpoint(file, every=2)
    ao.minimize(slope, np.zeros(1), ao.SGD(lr=1), jac=True, maxiter=steps, callbacks=checkpoint)
    return seen


def test_a_save_waits_for_a_brief_reader(file):
    with held_open(file, attempts=2):
        ao.save(file, ao.Optimizer(ao.Adam()))
    assert ao.load(file)[0].policy == ao.Adam()
    assert list(file.parent.iterdir()) == [file]


def test_a_save_that_a_reader_outlasts_keeps_both_files(file):
    with held_open(file), pytest.raises(PermissionError, match=r"run\.npz\.arrayopt-new"):
        ao.save(file, ao.Optimizer(ao.Adam()))
    assert ao.load(file)[0].t == 2
    assert ao.load(f"{file}.arrayopt-new")[0].policy == ao.Adam()
    ao.save(file, ao.Optimizer(ao.SGD()))
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(("since", "first_x"), [("kept", -6), ("rewritten", -2), ("deleted", 0)])
def test_a_run_outlives_a_reader_and_resumes_from_the_newest_file(file, since, first_x):
    with held_open(file), pytest.warns(RuntimeWarning, match="open in another program"):
        assert run(file, 6)[-1] == -6
    if since == "rewritten":
        os.utime(file, (time.time() + 10,) * 2)
    elif since == "deleted":
        file.unlink()
    assert run(file, 8)[0] == first_x
    assert list(file.parent.iterdir()) == [file]
