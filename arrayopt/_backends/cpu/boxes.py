"""Cuts the copying of an array into boxes, which are the chunks of the copying kernel."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

BOX_ELEMENTS = 1 << 16
"""Both ends of a box stay in the cache, even where one is the other's transpose."""


class Boxes(NamedTuple):
    chunks: NDArray[np.int64]
    """Rows like `copying.Chunk`, with 0 for the array."""
    sizes: NDArray[np.int64]
    axes: NDArray[np.int64]
    """What the chunks point to."""


def boxes(
    shape: tuple[int, ...], source: tuple[int, ...], target: tuple[int, ...], itemsize: int
) -> Boxes:
    """Cut the copying of a non-empty array with these strides into chunks."""
    axes = np.array(_merged(shape, source, target), np.int64)
    lengths, strides = axes[:, 0], axes[:, 1:]
    # Halving where even the nearer end reaches farthest leaves both ends with long runs.
    box, nearer = lengths.tolist(), np.maximum(abs(strides).min(axis=1), 1).tolist()
    while math.prod(box) > BOX_ELEMENTS:
        widest = max(range(len(box)), key=lambda k: (box[k] - 1) * nearer[k])
        box[widest] = -(-box[widest] // 2)
    starts = map(range, [0] * len(box), lengths, box)
    corners = np.array(list(itertools.product(*starts)), np.int64)
    own = np.tile(axes, (len(corners), 1, 1))
    own[:, :, 0] = np.minimum(box, lengths - corners)
    chunks = np.empty((len(corners), 6), np.int64)
    chunks[:] = 0, 0, 0, itemsize, own.ctypes.data, len(axes)
    chunks[:, 1:3] = corners @ strides
    chunks[:, 4] += own[0].nbytes * np.arange(len(corners))
    return Boxes(chunks, own[:, :, 0].prod(axis=1), own)


def _merged(
    shape: tuple[int, ...], source: tuple[int, ...], target: tuple[int, ...]
) -> list[tuple[int, int, int]]:
    """As few axes as will do. The last is the target's densest, and before it the source's."""
    axes = [axis for axis in zip(shape, source, target, strict=True) if axis[0] > 1]
    merged: list[tuple[int, int, int]] = []
    for length, read, written in sorted(axes, key=lambda axis: -abs(axis[2])):
        continues = merged and merged[-1][1:] == (length * read, length * written)
        merged.append((length * (merged.pop()[0] if continues else 1), read, written))
    merged[:-1] = sorted(merged[:-1], key=lambda axis: -abs(axis[1]))
    return merged or [(1, 0, 0)]
