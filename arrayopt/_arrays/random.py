"""The generator of random numbers. It has no state: each number is a hash of where it is used.

The kernels repeat `uniform` and `offsets` in their own languages, with these constants.
"""

import zlib

import numpy as np
from numpy.typing import NDArray

from .types import Array

SHIFTS, MULTIPLIERS = (16, 15, 15), (0x21F0AAAD, 0x735A2D97)
"""Of a bijection on 32 bits with very little bias, from Chris Wellons's hash prospector."""
SPREAD = 0x9E3779B1
"""Odd, so that multiplying by it carries a short key to all 32 bits and loses nothing."""
KEY_BITS = 24
"""Each half of a draw's key is a whole number that float32 holds exactly."""


def leaf_key(path: str) -> int:
    """63 bits that are the same in every process."""
    text = path.encode(errors="surrogatepass")
    return zlib.crc32(text[::-1] + b"/") >> 1 << 32 | zlib.crc32(text)


def draw_key(seed: int, t: int, draw: int) -> tuple[int, int]:
    """For one of a step's draws. These are the rounds of SplitMix64."""
    key = 0
    for part in (seed, t, draw):
        key = (key + part + 0x9E3779B97F4A7C15) % 2**64
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        key = (key ^ key >> 27) * 0x94D049BB133111EB % 2**64
        key ^= key >> 31
    return divmod(key >> 64 - 2 * KEY_BITS, 1 << KEY_BITS)


def uniform(places: NDArray[np.int64], dtype: str, leaf: int, first: int, second: int) -> Array:
    """A number in (0, 1] for each of these places among a leaf's real numbers, in C order."""
    bits = _mixed(_counters(places, leaf, first))
    bits ^= ((places >> 32) + (leaf >> 32) + second * SPREAD).astype(np.uint32)
    return ((_mixed(bits) >> 1).astype(dtype) + 0.5) * 2.0**-31


def offsets(places: NDArray[np.int64], bits: int, leaf: int, first: int) -> Array:
    """Whole numbers of this many bits, for rounding.

    The key makes each place's uniform, and independent from step to step. Rounding needs no more,
    so the counters are only spread, and not mixed.
    """
    return _counters(places, leaf, first) * SPREAD >> 32 - bits


def _counters(places: NDArray[np.int64], leaf: int, first: int) -> NDArray[np.uint32]:
    return (places + (leaf + first * SPREAD) % 2**32).astype(np.uint32)


def _mixed(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    for shift, multiplier in zip(SHIFTS, (*MULTIPLIERS, 1), strict=True):
        bits ^= bits >> shift
        bits *= multiplier
    return bits
