"""torch's and JAX's memory as NumPy's or CuPy's arrays, so that the fused kernels can run on it."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .libraries import Library
from .types import Array

FEWEST_BYTES_TO_SHARE = 1 << 19
NOT_VIEWABLE = TypeError, ValueError, RuntimeError, BufferError
"""What `view` raises for an array of another device or layout."""


class Views:
    def view(self, array: Array) -> Array:
        raise NotImplementedError

    def view_all(self, arrays: list[Array]) -> list[Array]:
        return list(map(self.view, arrays))

    def wrapped(self, views: list[Array]) -> list[Array]:
        """The other way, with no copy where the library allows."""
        raise NotImplementedError

    def note_changes(self, arrays: list[Array]) -> None:
        """These have been written through their views."""

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to work on the views."""
        return contextlib.nullcontext()


class TorchOnHost(Views):
    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")
        self._bfloat16 = self._torch.bfloat16

    def view(self, array: Array) -> Array:
        if array.dtype is not self._bfloat16:
            return self._export(array)
        if not importlib.util.find_spec("ml_dtypes"):
            raise TypeError("NumPy has no bfloat16 of its own")
        bits = self._export(array.view(self._torch.int16))
        return bits.view(importlib.import_module("ml_dtypes").bfloat16)

    def view_all(self, arrays: list[Array]) -> list[Array]:
        """With no Python for each tensor, which would double the time of a small model's step."""
        try:
            with self._torch.no_grad():
                return list(map(self._torch.Tensor.numpy, arrays))
        except TypeError:
            return super().view_all(arrays)

    def _export(self, array: Array) -> Array:
        return (array.detach() if array.requires_grad else array).numpy()

    def wrapped(self, views: list[Array]) -> list[Array]:
        load = self._torch.from_dlpack
        return [
            load(each.view("i2")).view(self._bfloat16) if each.dtype.kind == "V" else load(each)
            for each in views
        ]

    def note_changes(self, arrays: list[Array]) -> None:
        # Or else a pending backward pass would use the new values, and say nothing.
        self._torch.autograd.graph.increment_version(arrays)


class TorchOnGpu(TorchOnHost):
    def __init__(self, device: int) -> None:
        super().__init__()
        self._cupy, self._device = importlib.import_module("cupy"), device

    view_all = Views.view_all

    def _export(self, array: Array) -> Array:
        if array.get_device() != self._device or array.is_neg():
            raise TypeError("it is on another device, or its sign is pending")
        return self._cupy.from_dlpack(array.detach())

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        cuda, theirs = self._cupy.cuda, self._torch.cuda.current_stream(self._device)
        with cuda.Device(self._device):
            outer = cuda.get_current_stream()
            if outer.ptr == theirs.cuda_stream:
                yield
                return
            # The state is loaded and read on CuPy's own stream, so each waits for the other.
            with cuda.Stream.from_external(theirs) as stream:
                stream.wait_event(outer.record())
                try:
                    yield
                finally:
                    outer.wait_event(stream.record())


class JaxOnHost(Views):
    def __init__(self) -> None:
        self._jax = importlib.import_module("jax")
        importlib.import_module("jax.dlpack")
        first = self._jax.devices()[0]
        self._device = first if first.platform == "cpu" else None
        self._put = self._jax.jit(lambda arrays: arrays)  # many times as quick as `device_put`

    def view(self, array: Array) -> Array:
        if isinstance(array, self._jax.core.Tracer) or array.device is not self._device:
            raise TypeError("it is not in the memory of the default device")
        return np.asarray(array)

    def wrapped(self, views: list[Array]) -> list[Array]:
        take = self._jax.dlpack.from_dlpack  # which copies nothing, but is slow to start
        small = iter(self._put([each for each in views if each.nbytes < FEWEST_BYTES_TO_SHARE]))
        return [
            next(small) if each.nbytes < FEWEST_BYTES_TO_SHARE else take(each) for each in views
        ]


@functools.cache
def _views(name: str, device: int) -> Views | None:
    if name == "torch" and device >= 0:
        return TorchOnGpu(device) if importlib.util.find_spec("cupy") else None
    return TorchOnHost() if name == "torch" else JaxOnHost() if name == "jax" else None


def views_of(library: Library, arrays: Sequence[Array]) -> Views | None:
    """If every one of these arrays can be viewed."""
    is_cuda = library.name == "torch" and arrays[0].is_cuda
    views = _views(library.name, arrays[0].get_device() if is_cuda else -1)
    if views is None:
        return None
    try:
        with views.running():
            list(map(views.view, arrays))
    except NOT_VIEWABLE:
        return None
    return views
