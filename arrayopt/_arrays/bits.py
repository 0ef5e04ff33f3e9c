"""The 16-bit floats within float32, by way of NumPy's integers, so that no dtype is needed."""

import numpy as np

from .types import Array

DROPPED_BITS = {"bfloat16": 16, "float16": 13}
"""Of the fraction of a float32."""
LARGEST_BFLOAT16 = float.fromhex("0x1.fep127")


def dithered(values: Array, offsets: Array, dropped: int) -> Array:
    """Add whole numbers to the last bits of float32 values, and drop those bits.

    Uniform offsets round without bias. No finite value becomes infinite.
    """
    offsets = np.where(abs(values) < LARGEST_BFLOAT16, offsets, 0).astype(np.uint32)
    return np.asarray((values.view(np.uint32) + offsets) >> dropped << dropped).view(np.float32)


def nearest_bfloat16(values: Array) -> Array:
    return dithered(np.asarray(values, np.float32), 1 << 15, 16)


def packed(values: Array) -> Array:
    """The bits of float32 values that bfloat16 holds exactly."""
    return np.asarray(values.view(np.uint32) >> 16, np.uint16)


def unpacked(bits: Array) -> Array:
    wide = bits.astype(np.uint32)
    wide <<= 16
    return wide.view(np.float32)
