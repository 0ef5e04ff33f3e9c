"""The ways to take a step. A test that asks for the `way` fixture runs through all of them."""

import importlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import optree
import pytest

import arrayopt as ao

from . import cuda_emulation


@dataclass(frozen=True)
class Way:
    library: str
    interface: str = "step"
    backend: str | None = None
    emulated: bool = False

    def __str__(self):
        parts = (self.emulated and "emulated", self.library, self.interface, self.backend)
        return "-".join(filter(None, parts))

    @property
    def xp(self):
        if self.emulated:
            return cuda_emulation.install()
        if self.library == "jax.numpy":
            importlib.import_module("jax").config.update("jax_enable_x64", True)
        return importlib.import_module(self.library)

    def arrays(self, tree):
        """Copy a tree of NumPy arrays into this way's library."""

        def convert(leaf):
            leaf = np.array(leaf, order="K")
            if self.library == "torch" and leaf.dtype.name == "bfloat16":
                return self.xp.asarray(leaf.astype("f4")).bfloat16()
            return self.xp.asarray(leaf)

        return optree.tree_map(convert, tree)

    def numpy(self, tree):
        """Copy a tree of this way's arrays into NumPy."""

        def convert(leaf):
            if isinstance(leaf, np.ndarray):  # the portable path keeps per-array state in NumPy
                return leaf.copy(order="K")
            if self.library == "cupy":
                with self.xp.cuda.Device(leaf.data.device_id):
                    return leaf.get(order="A")
            if self.library == "torch" and leaf.dtype == self.xp.bfloat16:
                return leaf.float().numpy().astype(ml_dtypes.bfloat16)
            strict = self.library == "array_api_strict"
            return np.asarray(np.from_dlpack(leaf) if strict else leaf).copy(order="K")

        return optree.tree_map(convert, tree)

    def skip_without_16_bits(self):
        if self.library == "array_api_strict":
            pytest.skip("the array API standard has no 16-bit floats")

    def optimizer(self, policy):
        return ao.Optimizer(policy, backend=self.backend)

    def start(self, policy, params):
        return (InPlaceRun if self.interface == "step" else StatelessRun)(self, policy, params)

    def trajectory(self, policy, params, all_grads):
        run = self.start(policy, params)
        return [run.step(grads) for grads in all_grads]


class Run:
    """Takes and gives NumPy arrays, whatever the library."""

    def __init__(self, way, params):
        self.way, self.live = way, way.arrays(params)

    @property
    def params(self):
        return self.way.numpy(self.live)

    def averaged(self):
        return self.way.numpy(self.holder.averaged(self.live))

    def step(self, grads, **options):
        self.step_live(self.way.arrays(grads), **options)
        return self.params


class InPlaceRun(Run):
    def __init__(self, way, policy, params):
        super().__init__(way, params)
        self.holder = way.optimizer(policy)
        self.policy = self.holder.policy

    def step_live(self, grads, **options):
        assert self.holder.step(self.live, grads, **options) is self.live

    def state(self, path=""):
        return self.way.numpy(self.holder.state[path]._asdict())


class StatelessRun(Run):
    def __init__(self, way, policy, params):
        super().__init__(way, params)
        self.policy, self.holder = policy, ao.init(policy, self.live)

    def step_live(self, grads, **options):
        self.live, self.holder = ao.update(self.policy, self.live, grads, self.holder, **options)

    def state(self, path=""):
        return self.way.numpy(self.holder[path]._asdict())


FUSED = Way("numpy")
PORTABLE = Way("numpy", backend="array-api")
EMULATED = Way("cupy", emulated=True)
CUDA_WAYS = [
    pytest.param(EMULATED, marks=pytest.mark.emulated),
    pytest.param(Way("cupy"), marks=pytest.mark.gpu),
]
VIEW_WAYS = [FUSED, PORTABLE, *CUDA_WAYS]
WAYS = [
    *VIEW_WAYS,
    pytest.param(Way("cupy", "update", emulated=True), marks=pytest.mark.emulated),
    pytest.param(Way("cupy", "update"), marks=pytest.mark.gpu),
    pytest.param(Way("cupy", backend="array-api"), marks=pytest.mark.gpu),
    Way("numpy", "update"),
    Way("array_api_strict"),
    pytest.param(Way("array_api_strict", "update"), marks=pytest.mark.thorough),
    pytest.param(Way("torch"), marks=pytest.mark.frameworks),
    pytest.param(Way("jax.numpy", "update"), marks=pytest.mark.frameworks),
]


def assert_same(actual, expected):
    """Two trees hold the same bits."""
    optree.tree_map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


def assert_close(actual, expected, rtol=1e-9, atol=1e-12):
    optree.tree_map(lambda a, b: np.testing.assert_allclose(a, b, rtol, atol), actual, expected)
