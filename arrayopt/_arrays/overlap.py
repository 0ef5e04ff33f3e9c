"""Finding arrays that share memory, from their addresses and strides alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .errors import leaf_name
from .types import Indices, cached


class Footprint(NamedTuple):
    """An array's bytes lie from `low` to `high`, relative to its address."""

    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    itemsize: int = 0
    low: int = 0
    high: int = 0
    may_repeat: bool = False
    """False when the strides prove that no two elements share a byte."""


NOWHERE = Footprint()


@cached
def footprint(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> Footprint:
    low, span, may_repeat = 0, itemsize, False
    for stride, length in sorted(zip(strides, shape, strict=True), key=lambda axis: abs(axis[0])):
        may_repeat |= length > 1 and abs(stride) < span
        span += abs(stride) * (length - 1)
        low += min(0, stride * (length - 1))
    return Footprint(shape, strides, itemsize, low, low + span, may_repeat)


class Placed(NamedTuple):
    start: int
    path: str
    footprint: Footprint


class Overlaps:
    """Watches the arrays at `addresses`. Those with `paths` come first, and are the parameters."""

    def __init__(self, paths: Sequence[str], footprints: Sequence[Footprint], addresses: Indices):
        self._paths, self._footprints, self._addresses = paths, footprints, addresses
        self._offsets = np.array([[f.low for f in footprints], [f.high for f in footprints]])
        self._parameters = addresses[: len(paths)], self._offsets[:, : len(paths)]
        self._may_repeat = any(f.may_repeat for f in footprints[: len(paths)])
        self.approved = np.full(len(paths), -1)
        """The addresses at which the parameters were last found disjoint."""
        self.ranges = np.zeros((2, len(paths)), np.int64)
        """Their starts and their ends, each row sorted. The ranges cover the same bytes so."""
        self._neighbours = self.ranges[0, 1:], self.ranges[1, :-1]
        self._clear = b""

    def have_moved(self) -> bool:
        return self._parameters[0].tobytes() != self.approved.tobytes()

    def approve(self) -> None:
        """Refuse parameters that share memory."""
        self.approved.fill(-1)
        np.add(*self._parameters, self.ranges).sort()
        if self._may_repeat or np.count_nonzero(np.less(*self._neighbours)):
            for cluster, end in self._clusters():
                if len(cluster) > 1 or cluster[0].footprint.may_repeat:
                    _refuse_shared_bytes(cluster, end)
        self.approved[:] = self._parameters[0]

    def inputs_at_risk(self) -> list[int]:
        """The other arrays that writing to the approved parameters might change."""
        if (addresses := self._addresses.tobytes()) == self._clear:
            return []
        (starts, ends), (low, high) = self.ranges, self._addresses + self._offsets
        nearest = ends[:-1].searchsorted(low, "right")
        touches = (starts[nearest] < high) & (low < ends[nearest]) & (low < high)
        at_risk = len(starts) + np.flatnonzero(touches[len(starts) :])
        self._clear = b"" if len(at_risk) else addresses
        return list(map(int, at_risk))

    def _clusters(self) -> list[tuple[list[Placed], int]]:
        """The parameters whose ranges touch, and where each such set ends."""
        known = zip(self._addresses.tolist(), self._paths, self._footprints, strict=False)
        clusters: list[tuple[list[Placed], int]] = []
        for placed in sorted(Placed(at + f.low, path, f) for at, path, f in known if f.itemsize):
            touches_last = clusters and placed.start < clusters[-1][1]
            members, end = clusters.pop() if touches_last else ([], 0)
            members.append(placed)
            span = placed.footprint.high - placed.footprint.low
            clusters.append((members, max(end, placed.start + span)))
        return clusters


def _refuse_shared_bytes(cluster: list[Placed], end: int) -> None:
    """Interleaved arrays, such as a matrix's columns, may still be disjoint.

    Each marks its place on a map of the range, which is exact and takes linear time.
    """
    origin = cluster[0].start
    unit = math.gcd(
        *(n for start, _, f in cluster for n in (start - origin, f.itemsize, *f.strides))
    )
    owners = np.zeros((end - origin) // unit, np.min_scalar_type(len(cluster)))
    for mark, (start, path, f) in enumerate(cluster, 1):
        extent = owners[(start - origin) // unit :][: (f.high - f.low) // unit]
        cells = np.lib.stride_tricks.as_strided(
            extent,
            (*f.shape, f.itemsize // unit),
            [abs(stride) // unit * owners.itemsize for stride in (*f.strides, unit)],
        )
        if other := cells.max():
            raise ValueError(
                f"{leaf_name(cluster[other - 1].path)} and {leaf_name(path)} share memory; list a "
                "tied parameter once, with the sum of its gradients"
            )
        cells[...] = mark
        if f.may_repeat and np.count_nonzero(extent == mark) < cells.size:
            raise ValueError(f"elements of {leaf_name(path)} share memory; pass a copy of it")
