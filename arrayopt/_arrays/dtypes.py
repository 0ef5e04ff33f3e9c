"""The dtypes that parameters may have, by name, and what each is computed in."""

import functools
import math
from typing import Any

import numpy as np

from .types import Array, Device, Namespace, cached

REAL_DTYPES = ("float16", "bfloat16", "float32", "float64")
PARTS = {"complex64": "float32", "complex128": "float64"}
"""A complex number is two real parameters."""
PARAMETER_DTYPES = (*REAL_DTYPES, *PARTS)
EPSILONS = dict(zip(REAL_DTYPES, (2.0**-10, 2.0**-7, 2.0**-23, 2.0**-52), strict=True))
"""The gap between 1 and the next number."""
LEAST = dict(zip(REAL_DTYPES, (2.0**-24, 2.0**-126, 2.0**-126, 2.0**-1022), strict=True))
"""The smallest positive number that every back end can compute with."""


def dtype_name(array: Any) -> str:
    dtype = array.dtype
    if isinstance(dtype, np.dtype):
        return _numpy_name(dtype)
    return getattr(dtype, "name", None) or str(dtype).rpartition(".")[2]


@functools.lru_cache(maxsize=64)
def _numpy_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # which takes microseconds


def part_dtype(dtype: str) -> str:
    return PARTS.get(dtype, dtype)


def state_dtype(dtype: str) -> str:
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def precision(dtype: str) -> str:
    """The real dtype that arithmetic is done in."""
    return state_dtype(part_dtype(dtype))


@functools.cache
def itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


@cached
def rounded_towards(value: float, direction: int, dtype: str) -> float:
    """The nearest number of a real dtype at or above `value` or, for -1, at or below it."""
    if not abs(value) < 2.0**1023:
        return value
    gap = max(math.ldexp(EPSILONS[dtype], math.frexp(value)[1] - 1), LEAST[dtype])
    return direction * math.ceil(direction * value / gap) * gap


def widest_float(xp: Namespace, on_device: Device) -> Any:
    floats = xp.__array_namespace_info__().dtypes(device=on_device, kind="real floating")
    return floats.get("float64", xp.float32)


def to_pairs(xp: Namespace, array: Array) -> Array:
    """A complex array as real numbers, with a last axis for the two parts."""
    return xp.stack([xp.real(array), xp.imag(array)], axis=-1)


def from_pairs(xp: Namespace, pairs: Array, dtype: Any) -> Array:
    return xp.astype(pairs[..., 0], dtype) + 1j * xp.astype(pairs[..., 1], dtype)
