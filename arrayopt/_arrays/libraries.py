"""What the array API leaves unsaid about each library: memory, writability and conversion."""

import contextlib
import functools
import importlib
import operator
from typing import Any

import array_api_compat as compat
import numpy as np

from .dtypes import widest_float
from .types import Array, Device, Indices, Namespace, Write, cached

_ANYWHERE = contextlib.nullcontext()


class Library:
    """Any array API library whose arrays live in host memory or cannot be written."""

    def __init__(self, name: str, xp: Namespace) -> None:
        self.name, self.xp = name, xp
        self.assigns_rows = name in ("numpy", "cupy", "torch")
        """The standard has no assignment through indices."""

    def plain(self, array: Array) -> Array:
        """The same memory as an ordinary array: no subclass, no autograd."""
        return array

    def adopt(self, value: Any, device: Device) -> Array:
        """Bring host data, or an array of this library, to `device`."""
        if library_of(value) is not self:
            return self.xp.asarray(to_numpy(value), device=device, copy=True)
        value = self.plain(value)
        return value if self.device(value) == device else compat.to_device(value, device)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        array = self.plain(array)
        return np.from_dlpack(array, device="cpu") if self.has_memory(array) else np.asarray(array)

    def device(self, array: Array) -> Device:
        return compat.device(array)

    def on(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        """The context in which to compute on a device's arrays."""
        return _ANYWHERE

    def full(self, shape: tuple[int, ...], value: float, dtype: str, device: Device) -> Array:
        return self.xp.full(shape, value, dtype=self.dtype(dtype), device=device)

    def dtype(self, name: str) -> Any:
        """NumPy and CuPy know bfloat16 only by name, once ml_dtypes has registered it."""
        return getattr(self.xp, name, None) or np.dtype(name)

    def astype(self, array: Array, dtype: str, copy: bool = False) -> Array:
        with self.on(self.device(array)):
            return self.xp.astype(array, self.dtype(dtype), copy=copy)

    def widest_float(self, device: Device) -> Any:
        return widest_float(self.xp, device)

    def is_finite(self, array: Array) -> bool:
        with self.on(self.device(array)):
            return bool(self.xp.all(self.xp.isfinite(array)))

    def take_rows(self, array: Array, rows: Indices) -> Array:
        """A dense copy in C order."""
        with self.on(device := self.device(array)):
            return self.xp.take(array, self.adopt(rows, device), axis=0)

    def put_rows(self, array: Array, rows: Indices, values: Array, in_place: bool) -> Array:
        """`array` with some distinct rows replaced; with `in_place`, in its memory if it can."""
        with self.on(device := self.device(array)):
            if in_place and self.assigns_rows:
                array[self.adopt(rows, device)] = values
                return array
            source = np.arange(array.shape[0])
            source[rows] = len(source) + np.arange(len(rows))
            return self.take_rows(self.xp.concat([array, values], axis=0), source)

    def assigning(self, target: Array, index: object, value: Array) -> Write:
        return operator.setitem, target, index, value

    def settled(self, arrays: list[Array]) -> list[Array]:
        """The results of a step, in a form that does not grow from step to step."""
        return arrays

    def has_memory(self, array: Array) -> bool:
        """Whether the array is a view of memory, and not an immutable or lazy value."""
        return bool(compat.is_writeable_array(array) and not compat.is_lazy_array(array))

    def is_writable(self, array: Array) -> bool:
        return self.has_memory(array) and np.from_dlpack(array).flags.writeable

    def address(self, array: Array) -> int:
        return int(np.from_dlpack(array).ctypes.data)

    def strides(self, array: Array) -> tuple[int, ...]:
        """In bytes."""
        return np.from_dlpack(array).strides

    def header(self, array: Array) -> tuple[Any, ...]:
        """All that the checks of a step depend on, except the address."""
        strides = self.strides(array) if self.has_memory(array) else None
        return array.shape, array.dtype, self.device(array), self.is_writable(array), strides


class NumPy(Library):
    def plain(self, array: Array) -> Array:
        return np.asarray(array)

    def adopt(self, value: Any, device: Device) -> Array:
        return to_numpy(value)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        return np.asarray(array)

    def device(self, array: Array) -> Device:
        return "cpu"

    def full(self, shape: tuple[int, ...], value: float, dtype: str, device: Device) -> Array:
        return np.full(shape, value, dtype)

    def astype(self, array: Array, dtype: str, copy: bool = False) -> Array:
        return array.astype(dtype, copy=copy)

    def is_finite(self, array: Array) -> bool:
        finite = np.isfinite(array)
        return bool(np.count_nonzero(finite) == finite.size)  # all() costs a microsecond more

    def has_memory(self, array: Array) -> bool:
        return True

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def address(self, array: Array) -> int:
        return int(array.ctypes.data)

    def strides(self, array: Array) -> tuple[int, ...]:
        return array.strides  # type: ignore[no-any-return]

    def header(self, array: Array) -> tuple[Any, ...]:
        return (dtype := array.dtype), dtype.num, array.flags.num, array.shape, array.strides


class Torch(Library):
    def plain(self, array: Array) -> Array:
        # The result shares the version counter, so a pending backward pass sees our write.
        return array.detach()

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        array = array.detach().resolve_conj().resolve_neg()
        return super().to_numpy(array.float() if array.dtype == self.xp.bfloat16 else array)

    @cached
    def widest_float(self, device: Device) -> Any:
        return super().widest_float(device)  # whose search would swallow a Ctrl-C

    def is_writable(self, array: Array) -> bool:
        return not array.is_inference() or self.xp.is_inference_mode_enabled()

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def strides(self, array: Array) -> tuple[int, ...]:
        return tuple(stride * array.element_size() for stride in array.stride())


class Dask(Library):
    def plain(self, array: Array) -> Array:
        return array.persist()  # each pass would otherwise compute it again

    def settled(self, arrays: list[Array]) -> list[Array]:
        return list(importlib.import_module("dask").persist(*arrays))

    def device(self, array: Array) -> Device:
        return "cpu"


class CuPy(Library):
    """Devices go by number, since CuPy's own cannot be hashed."""

    # These run for every array at every step.
    address: Any = operator.attrgetter("data.ptr")
    device: Device = operator.attrgetter("data.device_id")
    strides: Any = operator.attrgetter("strides")
    header: Any = operator.attrgetter("shape", "strides", "dtype", "data.device_id")

    def __init__(self, name: str, xp: Namespace) -> None:
        super().__init__(name, xp)
        self.cupy = importlib.import_module("cupy")

    def adopt(self, value: Any, device: Device) -> Array:
        if library_of(value) is not self:
            value = to_numpy(value).copy(order="K")  # the upload may outlast this call
        elif self.device(value) == device:
            return value
        with self.on(device):
            return self.cupy.asarray(value)

    def to_numpy(self, array: Array) -> np.ndarray[Any, Any]:
        with self.on(self.device(array)):  # `get` waits for the current device's stream
            return array.get(order="A")  # type: ignore[no-any-return]

    def on(self, device: Device) -> contextlib.AbstractContextManager[Any]:
        return self.cupy.cuda.Device(device)  # type: ignore[no-any-return]

    def full(self, shape: tuple[int, ...], value: float, dtype: str, device: Device) -> Array:
        with self.on(device):
            return self.cupy.full(shape, value, dtype)

    def widest_float(self, device: Device) -> Any:
        return np.float64

    def assigning(self, target: Array, index: object, value: Array) -> Write:
        return self._assign, target, index, value

    def _assign(self, target: Array, index: object, value: Array) -> None:
        with self.on(self.device(target)):
            target[index] = value

    def is_writable(self, array: Array) -> bool:
        return True


NUMPY = NumPy("numpy", np)
_by_type: dict[type, Library | None] = {np.ndarray: NUMPY}


def library_of(value: Any) -> Library | None:
    """The library of an array; None for anything else, NumPy's scalars included."""
    kind = type(value)
    if kind not in _by_type:
        if isinstance(value, np.ndarray):
            _by_type[kind] = NUMPY
        elif isinstance(value, np.generic | type) or not compat.is_array_api_obj(value):
            _by_type[kind] = None
        else:
            _by_type[kind] = _library(compat.array_namespace(value).__name__)
    return _by_type[kind]


@functools.cache
def _library(namespace: str) -> Library:
    name = namespace.removeprefix("array_api_compat.").partition(".")[0]
    return {"torch": Torch, "cupy": CuPy, "dask": Dask}.get(name, Library)(
        name, importlib.import_module(namespace)
    )


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """An array, a number, a list or a pandas object as a NumPy array, copied only if need be."""
    return (library_of(value) or NUMPY).to_numpy(value)
