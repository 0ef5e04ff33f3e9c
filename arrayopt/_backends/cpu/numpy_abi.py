"""The parts of NumPy's binary interface that native code reads."""

import ctypes
import struct

import numpy as np

from ..._arrays.types import Array

_OBJECT_HEAD = (
    ("_references", ctypes.c_char * (object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p))),
    ("type", ctypes.c_void_p),
)


class ArrayHeader(ctypes.Structure):
    """The start of PyArrayObject, which is part of NumPy's binary interface."""

    _fields_ = (
        *_OBJECT_HEAD,
        ("data", ctypes.c_void_p),
        ("ndim", ctypes.c_int32),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("dtype", ctypes.c_void_p),
        ("flags", ctypes.c_int32),
    )


class DtypeHeader(ctypes.Structure):
    """The start of PyArray_Descr. `identity` spans its kind, byte order and type number."""

    _fields_ = (*_OBJECT_HEAD, ("scalar_type", ctypes.c_void_p), ("identity", ctypes.c_int64))


ALIGNED, WRITEABLE = 0x100, 0x400


def address_of(array: Array) -> int:
    return ArrayHeader.from_address(id(array)).data or 0


def matches_numpy() -> bool:
    """Whether a sample array has each field where we read it."""
    array = np.zeros((6, 5), np.float32)[1::2]
    dtype, header = array.dtype, ArrayHeader.from_address(id(array))
    descriptor, pair = DtypeHeader.from_address(id(dtype)), ctypes.c_int64 * 2
    letters = f"{dtype.kind}{dtype.char}{dtype.byteorder}".encode()
    return (
        (header.type, header.data, header.ndim, header.base, header.dtype)
        == (id(np.ndarray), array.__array_interface__["data"][0], 2, id(array.base), id(dtype))
        and header.flags == ALIGNED | WRITEABLE
        and struct.unpack("=3sxi", struct.pack("=q", descriptor.identity)) == (letters, dtype.num)
        # Pointers come last: to follow a wrong one would crash.
        and tuple(pair.from_address(header.shape)) == array.shape
        and tuple(pair.from_address(header.strides)) == array.strides
    )
