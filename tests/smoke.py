"""A short check of a platform, which needs only the required dependencies. Run it as a script."""

import platform
import sys
import tempfile
import threading
import warnings
from pathlib import Path

import numpy as np

import arrayopt as ao
from arrayopt._backends.cpu.threads import available_threads

TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-11}
rng = np.random.default_rng(0)


def descend(opt, x, steps=4):
    for _ in range(steps):
        opt.step(x, x - 1)
    return x


def compare(policy, x):
    """The fused path steps `x` itself, so that it sees its strides."""
    start, fused = x.copy(), ao.Optimizer(policy)
    expected = descend(ao.Optimizer(policy, backend="array-api"), x.copy())
    descend(fused, x)
    assert fused.backend == "llvm"
    tolerance = TOLERANCES[x.dtype.name]
    assert not np.allclose(x, start, tolerance, tolerance), "too little moved to tell"
    np.testing.assert_allclose(x, expected, tolerance, tolerance)


def rules():
    for policy in (ao.Adadelta(), ao.Padam(), ao.YellowFin()):
        for dtype in ("float32", "float64"):
            compare(policy, rng.normal(size=101).astype(dtype))


def threads():
    for policy in (ao.Padam(), ao.YellowFin()):
        compare(policy, rng.normal(size=200_003).astype("float32"))
    has_workers = any(thread.name == "arrayopt" for thread in threading.enumerate())
    assert has_workers == (available_threads() > 1)


def strides():
    compare(ao.Padam(), rng.normal(size=(70, 50))[::2, ::-1])
    compare(ao.Padam(), rng.normal(size=(70, 50)).T[1:])


def float16():
    compare(ao.Padam(), rng.normal(size=101).astype("float16"))


def lbfgs():
    scales = np.geomspace(1, 100, 30)

    def bowl(x):
        return scales @ (x - 1) ** 2 / 2, scales * (x - 1)

    for high in (np.inf, 0.5):
        result = ao.minimize(bowl, np.zeros(30), ao.LBFGS(bounds=(0, high)), jac=True, gtol=1e-7)
        assert result.success, result
        np.testing.assert_allclose(result.x, min(1, high), atol=1e-6)


def save_and_load():
    opt = ao.Optimizer(ao.YellowFin())
    x = descend(opt, rng.normal(size=101))
    with tempfile.TemporaryDirectory() as directory:
        ao.save(file := Path(directory, "run.npz"), opt, x)
        loaded = ao.load(file)
    np.testing.assert_array_equal(descend(*loaded), descend(opt, x))


if __name__ == "__main__":
    warnings.simplefilter("error")
    print(sys.platform, platform.machine(), sys.version, "NumPy", np.__version__)
    for check in (rules, threads, strides, float16, lbfgs, save_and_load):
        check()
        print("passed:", check.__name__, flush=True)
