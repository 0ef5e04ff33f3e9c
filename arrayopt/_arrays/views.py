"""torch's and JAX's memory as NumPy's or CuPy's arrays, so that the fused kernels can run on it."""

import contextlib
import functools
import importlib
import importlib.util
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .errors import CAPTURE_REFUSAL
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


class _Memory:
    """Another library's, which that keeps alive."""

    def __init__(self, **interface: Any) -> None:
        self.__array_interface__ = interface | {"version": 3}


class TorchViews(Views):
    def __init__(self) -> None:
        self._torch = importlib.import_module("torch")
        self._bfloat16 = self._torch.bfloat16

    def _numpy_dtype(self, dtype: Any) -> np.dtype[Any]:
        if dtype is not self._bfloat16:
            return np.dtype(str(dtype).removeprefix("torch."))
        if not importlib.util.find_spec("ml_dtypes"):
            raise TypeError("NumPy has no bfloat16 of its own")
        importlib.import_module("ml_dtypes")  # which teaches NumPy the name
        return np.dtype("bfloat16")

    def wrapped(self, views: list[Array]) -> list[Array]:
        load = self._torch.from_dlpack
        return [
            load(each.view("i2")).view(self._bfloat16) if each.dtype.kind == "V" else load(each)
            for each in views
        ]

    def note_changes(self, arrays: list[Array]) -> None:
        # Or else a pending backward pass would use the new values, and say nothing.
        self._torch.autograd.graph.increment_version(arrays)


class TorchOnHost(TorchViews):
    """A view is made from an address, since `Tensor.numpy` would forbid any later `resize_`.

    It owns nothing, and so can serve whatever tensor is next found with the same layout there.
    """

    def __init__(self) -> None:
        super().__init__()
        tensor, field = self._torch.Tensor, operator.attrgetter
        self._readers: tuple[Any, ...] = (
            tensor.data_ptr,
            field("shape"),
            tensor.stride,
            field("dtype"),
        )
        self._readers += type, field("is_cpu"), tensor.is_neg, tensor.is_conj
        self._at = functools.lru_cache(4096)(self._view_at)

    def view(self, array: Array) -> Array:
        return self.view_all([array])[0]

    def view_all(self, arrays: list[Array]) -> list[Array]:
        return list(map(self._at, *[map(read, arrays) for read in self._readers]))

    def _view_at(self, address: int, shape: Any, strides: Any, dtype: Any, *rest: Any) -> Array:
        kind, is_cpu, *pending = rest
        if not is_cpu or any(pending) or kind not in (self._torch.Tensor, self._torch.nn.Parameter):
            raise TypeError("its values are not simply in the host's memory")
        own = self._numpy_dtype(dtype)
        if not address:
            return np.empty(0, own).reshape(shape)
        strides, typestr = tuple(own.itemsize * each for each in strides), f"|V{own.itemsize}"
        memory = _Memory(
            data=(address, False), shape=tuple(shape), strides=strides, typestr=typestr
        )
        return np.asarray(memory).view(own)


class TorchOnGpu(TorchViews):
    def __init__(self, device: int) -> None:
        super().__init__()
        self._cupy, self._device = importlib.import_module("cupy"), device

    def view(self, array: Array) -> Array:
        if array.get_device() != self._device or array.is_neg():
            raise TypeError("it is on another device, or its sign is pending")
        if array.dtype is not self._bfloat16:
            return self._cupy.from_dlpack(array.detach())
        bits = self._cupy.from_dlpack(array.view(self._torch.int16))
        return bits.view(self._numpy_dtype(array.dtype))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        cuda, theirs = self._cupy.cuda, self._torch.cuda.current_stream(self._device)
        if self._torch.cuda.is_current_stream_capturing():
            raise RuntimeError(CAPTURE_REFUSAL)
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
        are_shared = [
            each.nbytes >= FEWEST_BYTES_TO_SHARE and each.dtype.kind != "V" for each in views
        ]
        pairs = list(zip(views, are_shared, strict=True))
        copies = iter(self._put([each for each, is_shared in pairs if not is_shared]))
        return [take(each) if is_shared else next(copies) for each, is_shared in pairs]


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
    with views.running():
        try:
            list(map(views.view, arrays))
        except NOT_VIEWABLE:
            return None
    return views
