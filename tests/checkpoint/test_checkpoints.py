"""Saving and loading, and files that are not what they should be."""

import contextlib
import copy
import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import arrayopt as ao

from ..policies import every_policy, random_run
from ..ways import FUSED, assert_close, assert_same

VERSION_1 = Path(__file__).parent / "stored" / "version1.npz"
posix = pytest.mark.skipif(os.name != "posix", reason="uses resource limits")


@pytest.fixture
def file(tmp_path):
    opt, x = ao.Optimizer(ao.YellowFin()), {"w": np.zeros(3)}
    ao.save(tmp_path / "run.npz", opt, opt.step(x, {"w": np.ones(3)}))
    return tmp_path / "run.npz"


@every_policy
def test_a_resumed_run_is_the_straight_one(way, make, tmp_path):
    policy = make(lr=ao.schedules.Warmup(ao.schedules.Cosine(make().lr, 30), 3))
    x, grads = random_run(0, [(5,), (2, 2)], 24, "f4")
    straight, opt, live = way.optimizer(policy), way.optimizer(policy), way.arrays(x)
    if way.library == "jax.numpy":
        pytest.skip("an Optimizer cannot step JAX arrays")
    expected = way.arrays(x)
    for t, g in enumerate(way.arrays(grads)):
        if t in (0, 1, 19, 20, 21):
            ao.save(tmp_path / "run", opt, live)
            opt, loaded = ao.load(tmp_path / "run")
            live = way.arrays(loaded)
        assert_same(way.numpy(opt.step(live, g)), way.numpy(straight.step(expected, g)))
    assert opt.backend == straight.backend


class Layer(NamedTuple):
    w: np.ndarray
    b: float


def test_parameters_come_back_as_they_were(tmp_path):
    arrays = [np.ones((2, 3), dtype, order="F") for dtype in ("f2", "bfloat16", ">f8", "c8")]
    params = {"z": (arrays, None), 3: Layer(np.zeros(()), 0.5), "a": [np.float32(2), 1j, np.inf]}
    ao.save(tmp_path / "run", ao.Optimizer(ao.SGD()), params)
    loaded = ao.load(tmp_path / "run")[1]
    assert_same(loaded, params | {3: params[3]._asdict()})
    assert list(loaded) == ["z", 3, "a"]
    assert list(map(type, loaded["a"])) == [np.float32, complex, float]
    assert all(array.flags.f_contiguous and array.flags.writeable for array in loaded["z"][0])


def test_the_policy_comes_back_with_its_arrays_and_groups(tmp_path):
    groups = {"a": {"frozen": True}, "b": ao.Padam(lr=np.float32(0.1), lr_scale=[1, 2])}
    policy = ao.AdamW(bounds=(np.arange(2.0), None), average="uniform", groups=groups)
    ao.save(tmp_path / "run", ao.Optimizer(policy))
    opt, params = ao.load(tmp_path / "run")
    assert (opt.policy, params) == (policy, None)


def test_user_code_must_be_passed_again(tmp_path):
    policy = ao.SGD(lr=lambda t: 10.0**t)
    opt = ao.Optimizer(policy)
    ao.save(tmp_path / "run", opt, opt.step(np.zeros(()), 1.0))
    with pytest.raises(ValueError, match=r"your own code, .*lambda.*policy="):
        ao.load(tmp_path / "run")
    with pytest.raises(ValueError, match="rule sgd, not adam"):
        ao.load(tmp_path / "run", ao.Adam())
    opt, x = ao.load(tmp_path / "run", policy)
    assert opt.step(x, 1.0) == -11


@pytest.mark.parametrize("leaf", [object(), np.array([None]), np.ma.masked_all(1)], ids=type)
def test_what_cannot_be_saved_leaves_the_old_file(file, leaf):
    before = file.read_bytes()
    with pytest.raises(TypeError, match=r"params\['w'\]"):
        ao.save(file, ao.Optimizer(ao.SGD()), {"w": leaf})
    assert file.read_bytes() == before


@posix
@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_dies_or_runs_out_of_room_leaves_the_old_file(file, killed):
    before = file.read_bytes()
    script = f"""
import resource, signal, numpy as np, arrayopt as ao
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
ao.save({str(file)!r}, ao.Optimizer(ao.SGD()), np.ones(100_000))"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert file.read_bytes() == before
    if killed:
        assert (result.returncode, len(list(file.parent.iterdir()))) == (-signal.SIGXFSZ, 2)
        ao.save(file, ao.Optimizer(ao.SGD()))  # which removes the dead one's draft
    else:
        assert "OSError" in result.stderr
    assert list(file.parent.iterdir()) == [file]


@posix
def test_saves_that_overlap_all_succeed(file):
    def save(_):
        ao.save(file, ao.Optimizer(ao.SGD()), np.ones(50_000))
        return ao.load(file)[1].sum()

    with ThreadPoolExecutor(4) as executor:
        assert set(executor.map(save, range(40))) == {50_000}
    assert list(file.parent.iterdir()) == [file]


@posix
def test_a_pipe_or_a_device_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for path in (pipe, link, tmp_path):
        with pytest.raises(ValueError, match="not a regular file"):
            ao.save(path, ao.Optimizer(ao.SGD()))
    assert link.is_fifo()


def test_what_a_user_keeps_in_extra_is_saved_and_copied(file):
    opt = ao.Optimizer(ao.SGD())
    opt.extra.update(epoch=3, seen={"mean": np.ones(2)})
    ao.save(file, opt)
    copies = ao.load(file)[0], copy.deepcopy(opt)
    opt.extra["seen"]["mean"][...] = 0
    for each in copies:
        assert_same(each.extra, {"epoch": 3, "seen": {"mean": np.ones(2)}})


@posix
def test_saving_keeps_links_and_permissions(file):
    file.chmod(0o600)
    (link := file.with_name("latest")).symlink_to(file)
    ao.save(link, ao.Optimizer(ao.SGD()))
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o600)
    assert ao.load(file)[0].policy == ao.SGD()


def test_a_missing_file_is_not_called_damaged(tmp_path):
    with pytest.raises(FileNotFoundError):
        ao.load(tmp_path / "none")


def test_every_truncation_is_refused(file):
    data = file.read_bytes()
    for length in range(0, len(data), 7):
        with pytest.raises(ValueError, match="damaged"):
            ao.load(io.BytesIO(data[:length]))


def test_a_changed_byte_is_refused_or_harmless(file):
    def contents(data):
        opt, params = ao.load(io.BytesIO(data))
        return opt.state_dict(), params

    data = file.read_bytes()
    expected = contents(data)
    for i in range(len(data)):
        with contextlib.suppress(ValueError):
            assert_same(contents(data[:i] + bytes([data[i] ^ 0x4C]) + data[i + 1 :]), expected)


def test_foreign_files(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=np.ones(2))
    np.savez(tmp_path / "header.npz", header=np.frombuffer(b"[1]", "u1"))
    np.save(tmp_path / "one.npy", np.ones(2))
    (tmp_path / "text").write_text("hello")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}.* not an arrayopt checkpoint"):
            ao.load(path)


def rewritten(file, edit_header=None, **members):
    with np.load(file) as archive:
        arrays = dict(archive)
    header = json.loads(arrays["header"].tobytes())
    arrays["header"] = np.frombuffer(json.dumps(header | (edit_header or {})).encode(), "u1")
    np.savez(result := io.BytesIO(), **{k: v for k, v in arrays.items() if k not in members})
    with zipfile.ZipFile(result, "a") as archive:
        for name, data in members.items():
            archive.writestr(f"{name}.npy", data)
    return result


def test_a_newer_version(file):
    with pytest.raises(ValueError, match=r"format version 3.*newer arrayopt"):
        ao.load(rewritten(file, {"version": 3}))


def test_an_array_that_claims_more_than_the_file_holds(file):
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), claim)
    with pytest.raises(ValueError, match="claims 80000000000000 bytes of data, but holds 8"):
        ao.load(rewritten(file, array0=data.getvalue() + bytes(8)))


def test_loading_unpickles_nothing_and_imports_no_name(file, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "sprung",)

    np.save(data := io.BytesIO(), np.array([Trap()]))
    with pytest.raises(ValueError, match="does not hold numbers"):
        ao.load(rewritten(file, array0=data.getvalue()))
    for name in ("this.s", "Optimizer", "adam", "__builtins__"):
        with pytest.raises(ValueError, match="damaged"):
            ao.load(rewritten(file, {"policy": {"object": [name, {}]}}))
    assert not (tmp_path / "sprung").exists()
    assert "this" not in sys.modules


def version_1_run():
    """The policy, parameters and gradients behind the fixture, which was saved after 7 of them."""
    names = ["Adadelta", "Adam", "AdamW", "Padam", "RumaleYellowFin", "SGD", "YellowFin"]
    groups = {name: getattr(ao, name)() for name in names} | {"SGD": ao.SGD(momentum=0.9)}
    groups |= {"still": {"frozen": True}, "half": {"bounds": (np.full(3, -1.0), None)}}
    lr = ao.schedules.Warmup(ao.schedules.Cosine(0.1, 20), 2)
    policy = ao.Adam(lr=lr, amsgrad=True, accumulate=2, average=0.9, groups=groups)

    def model(t):
        leaves = {name: np.sin(np.arange(3.0) + i + t) for i, name in enumerate([*groups, "z"])}
        return leaves | {"half": leaves["half"].astype("f2"), "z": leaves["z"] * (1 + 2j)}

    return policy, model(0), [model(t) | ({"z": None} if t < 3 else {}) for t in range(1, 13)]


def test_a_version_1_file_opens_and_resumes():
    policy, x, grads = version_1_run()
    run, (opt, params) = FUSED.start(policy, x), ao.load(VERSION_1)
    assert (opt.policy, opt.t) == (policy, 3)
    for g in grads[7:]:
        opt.step(params, g)
    changed = {"YellowFin": 0}  # test_stored_yellowfin.py follows its runs
    assert_close(params | changed, [run.step(g) for g in grads][-1] | changed)
    changed["z"] = 0  # version 0.1.0 left out of an average the steps that its leaf sat out
    assert_close(opt.averaged(params) | changed, run.averaged() | changed)


def test_numpy_reads_every_layout_that_we_write(tmp_path):
    x = np.arange(200_004.0).reshape(-1, 6)
    params = [x, x.T, x[::-2, 1:], x[:, 0], x[:0], x[1, 1, ...], x.astype(">f4"), 1j * x, x > 9]
    ao.save(tmp_path / "run.npz", ao.Optimizer(ao.SGD()), params)
    with np.load(tmp_path / "run.npz") as members:
        assert_same([members[f"array{i}"] for i in range(len(params))], params)
    assert_same(ao.load(tmp_path / "run.npz")[1], params)
