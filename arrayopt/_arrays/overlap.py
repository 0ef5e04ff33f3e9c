"""Finding arrays that share memory, from their addresses and strides alone."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .errors import leaf_name
from .types import cached


class Footprint(NamedTuple):
    """Where a non-empty array's bytes lie, relative to its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    low: int
    high: int
    may_repeat: bool
    """False when the strides prove that no two elements share a byte."""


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


class Regions:
    """The sorted, separate address ranges that hold some parameters, none of which overlap."""

    def __init__(self, parameters: Sequence[Placed]) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        clusters: list[list[Placed]] = []
        for placed in sorted(parameters):
            end = placed.start + placed.footprint.high - placed.footprint.low
            if clusters and placed.start < self.ends[-1]:
                clusters[-1].append(placed)
                self.ends[-1] = max(self.ends[-1], end)
            else:
                clusters.append([placed])
                self.starts.append(placed.start)
                self.ends.append(end)
        for cluster, end in zip(clusters, self.ends, strict=True):
            if len(cluster) > 1 or cluster[0].footprint.may_repeat:
                _refuse_shared_bytes(cluster, end)

    def touch(self, start: int, end: int) -> bool:
        after = bisect.bisect_right(self.ends, start)
        return after < len(self.starts) and self.starts[after] < end


class OverlapGuard:
    """Watches a step's arrays, of which those with `paths` come first and are written.

    `on_approval` is given the ranges of the parameters whenever they have been found disjoint.
    """

    def __init__(
        self,
        paths: Sequence[str],
        footprints: Mapping[int, Footprint],
        on_approval: Callable[[list[int], list[int]], None],
    ) -> None:
        self._paths, self._on_approval = paths, on_approval
        self._parameters = {i: f for i, f in footprints.items() if i < len(paths)}
        self._inputs = {i: f for i, f in footprints.items() if i >= len(paths)}
        self._approved: list[int] | None = None
        self._clear: list[int] | None = None

    def inputs_at_risk(self, addresses: list[int]) -> list[int]:
        """Refuse parameters that overlap, and find the inputs that the step would overwrite."""
        if not self._parameters:
            return []
        if (own := addresses[: len(self._paths)]) != self._approved:
            placed = [
                Placed(own[i] + f.low, self._paths[i], f) for i, f in self._parameters.items()
            ]
            self._regions, self._approved = Regions(placed), own
        self._on_approval(self._regions.starts, self._regions.ends)
        if addresses == self._clear:
            return []
        at_risk = [
            i
            for i, f in self._inputs.items()
            if addresses[i] and self._regions.touch(addresses[i] + f.low, addresses[i] + f.high)
        ]
        self._clear = None if at_risk else addresses
        return at_risk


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
