"""The part of CuPy that arrayopt calls, over host memory. It is as strict as CuPy, or stricter.

`events` lists each launch, upload, and wait for the device.
"""

import collections
import functools
import operator
from types import SimpleNamespace

import array_api_strict
import numpy as np

from . import compiler

events = collections.deque(maxlen=1000)
operations = collections.deque(maxlen=10_000)
"""CuPy's own, each of which would be a launch or a view."""
settings = SimpleNamespace(reverse=False, is_capturing=False)
_devices = [0]


class Device:
    __hash__ = None

    def __init__(self, device):
        self.id = operator.index(device)

    def __enter__(self):
        _devices.append(self.id)

    def __exit__(self, *_):
        _devices.pop()


_stream = SimpleNamespace(is_capturing=lambda: settings.is_capturing)
cuda = SimpleNamespace(
    Device=Device,
    get_current_stream=lambda device: _stream,
    runtime=SimpleNamespace(getDevice=lambda: _devices[-1]),
)


class ndarray:
    def __init__(self, memory, device=None):
        self._memory = memory = np.asarray(memory)
        device = _devices[-1] if device is None else device
        self.data = SimpleNamespace(ptr=memory.ctypes.data if memory.size else 0, device_id=device)
        self.flags = SimpleNamespace(
            c_contiguous=memory.flags.c_contiguous, f_contiguous=memory.flags.f_contiguous
        )
        for name in ("shape", "strides", "dtype", "itemsize", "size", "ndim"):
            setattr(self, name, getattr(memory, name))

    def _view(self, memory):
        assert not memory.size or np.shares_memory(memory, self._memory)
        return ndarray(memory, self.data.device_id)

    def __getitem__(self, index):
        index = np.index_exp[index]
        return self._view(self._memory[index if ... in index else (*index, ...)])

    def __setitem__(self, index, value):
        with np.errstate(all="ignore"):
            _operand(self)[_operand(index)] = _operand(value)

    @property
    def mT(self):
        return self._view(self._memory.mT)

    def reshape(self, shape, order="C"):
        return self._view(self._memory.reshape(shape, order=order))

    @property
    def T(self):
        return self._view(self._memory.T)

    @property
    def device(self):
        return Device(self.data.device_id)

    def take(self, indices, axis=None):
        return _on_device(np.take)(self, indices, axis=axis)

    def __deepcopy__(self, _):
        return self.copy()

    def copy(self):
        return ndarray(_operand(self).copy())

    def __len__(self):
        return len(self._memory)

    def get(self, order="C"):
        assert self.data.device_id == _devices[-1], "get would wait for another device's stream"
        events.append(("wait", self.size))
        return self._memory.copy(order)

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")


def _operand(value):
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if not isinstance(value, ndarray):
        return value
    assert value.data.device_id == _devices[-1], "the array is not on the current device"
    return value._memory


def _on_device(function):
    def call(*args, device=None, **kwargs):
        assert device is None or device.id == _devices[-1]
        operations.append(function)
        with np.errstate(all="ignore"):
            return ndarray(function(*map(_operand, args), **kwargs))

    return call


for _name, _function in {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}.items():
    setattr(ndarray, f"__{_name}__", _on_device(_function))
    setattr(ndarray, f"__r{_name}__", _on_device(lambda a, b, f=_function: f(b, a)))
for _name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", _on_device(getattr(operator, _name)))


def __getattr__(name):
    """The array API's functions, which are NumPy's on device arrays."""
    if name.startswith("_") or not hasattr(array_api_strict, name):
        raise AttributeError(name)
    found = getattr(np, name)
    return found if isinstance(found, type) else _on_device(found)


def _factoring(function):
    return lambda array: tuple(map(ndarray, function(_operand(array))))


linalg = SimpleNamespace(eigh=_factoring(np.linalg.eigh), qr=_factoring(np.linalg.qr))


def concat(arrays):
    return ndarray(np.concat(list(map(_operand, arrays))))


def stack(arrays, axis=0):
    return ndarray(np.stack(list(map(_operand, arrays)), axis))


def clip(array, min=None, max=None):
    return _on_device(np.clip)(array, min, max)


def broadcast_to(array, shape):
    return array._view(np.broadcast_to(array._memory, shape))


def empty(shape, dtype, order="C"):
    return ndarray(np.full(shape, 0xFFFF if dtype == "uint16" else np.nan, dtype, order))


def asarray(value, dtype=None, copy=None):
    if isinstance(value, ndarray):
        return (
            value
            if value.data.device_id == _devices[-1] and not copy
            else ndarray(value._memory.copy("K"))
        )
    events.append(("upload", np.size(value)))
    host = np.array(value, dtype, order="K")
    if host.dtype.kind not in "biufc" and host.dtype.name != "bfloat16":
        raise ValueError(f"Unsupported dtype {host.dtype}")
    return ndarray(host)


class RawKernel:
    def __init__(self, code, name, options=()):
        self.code, self.name, self.options = code, name, options

    @functools.cached_property
    def _compiled(self):
        return compiler.Kernel(self.code, self.name)

    def compile(self):
        assert self._compiled.argument_size <= 4096

    def __call__(self, grid, block, args):
        [blocks], [threads], [argument] = grid, block, args
        assert 0 < blocks < 2**31
        assert 0 < threads <= 1024
        assert (argument.size, argument.nbytes) == (1, self._compiled.argument_size)
        events.append(("launch", _devices[-1]))
        self._compiled.run(argument.ctypes.data, blocks, threads, settings.reverse)
