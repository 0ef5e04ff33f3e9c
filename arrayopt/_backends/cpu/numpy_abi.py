"""The parts of NumPy's binary interface that native code reads."""

import ctypes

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
