"""Picklable schedules. Any float hyperparameter may be one, or any other such callable.

A schedule is called with the number of steps already taken, so the first step uses `schedule(0)`.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from ._arrays.types import Schedule
from ._policy.fields import Checked
from ._policy.ranges import NOT_NEGATIVE, Count, Integers, Interval, Several

__all__ = [
    "Constant",
    "Cosine",
    "CosineRestarts",
    "Cyclic",
    "Exponential",
    "InverseTime",
    "Linear",
    "OneCycle",
    "Piecewise",
    "Polynomial",
    "Step",
    "Warmup",
]

Value = Annotated[float, NOT_NEGATIVE]
Factor = Annotated[float, Interval(0, math.inf, "()")]
Length = Annotated[int, Integers(0)]


def _progress(t: int, steps: int) -> float:
    return t / steps if t < steps else 1.0


def _line(start: float, end: float, progress: float) -> float:
    return end if progress >= 1 else start + (end - start) * progress


def _cosine(start: float, end: float, progress: float) -> float:
    return _line(start, end, math.sin(math.pi / 2 * min(progress, 1)) ** 2)


@dataclass
class Constant(Checked):
    """Always `value`."""

    value: Value

    def __call__(self, t: int) -> float:
        return self.value


@dataclass
class Linear(Checked):
    """A straight line from `start` to `end` over `steps`, and `end` from then on."""

    start: Value
    end: Value
    steps: Length

    def __call__(self, t: int) -> float:
        return _line(self.start, self.end, _progress(t, self.steps))


@dataclass
class Polynomial(Checked):
    """end + (start − end)·(1 − t/steps)^power, and `end` after `steps`."""

    start: Value
    end: Value
    steps: Length
    power: Factor = 2.0

    def __call__(self, t: int) -> float:
        return _line(self.end, self.start, (1 - _progress(t, self.steps)) ** self.power)


@dataclass
class Exponential(Checked):
    """start·factor^(t/steps)."""

    start: Value
    factor: Factor
    steps: Count = 1

    def __call__(self, t: int) -> float:
        return self.start * math.pow(self.factor, t / self.steps)


@dataclass
class Step(Checked):
    """`start`, multiplied by `factor` after every `steps`."""

    start: Value
    factor: Factor
    steps: Count

    def __call__(self, t: int) -> float:
        return self.start * math.pow(self.factor, t // self.steps)


@dataclass
class Piecewise(Checked):
    """`values[0]` at first, and `values[i + 1]` once `boundaries[i]` steps are taken."""

    boundaries: Annotated[Sequence[int], Several(Integers(0))]
    values: Annotated[Sequence[float], Several(NOT_NEGATIVE)]

    def check(self) -> None:
        if len(self.values) != len(self.boundaries) + 1:
            raise ValueError(f"values={self.values!r} must have one more entry than boundaries")
        if any(a >= b for a, b in itertools.pairwise(self.boundaries)):
            raise ValueError(f"boundaries={self.boundaries!r} must increase")

    def __call__(self, t: int) -> float:
        return self.values[bisect.bisect_right(self.boundaries, t)]


@dataclass
class InverseTime(Checked):
    """start/(1 + rate·t)^power."""

    start: Value
    rate: Value = 1.0
    power: Factor = 1.0

    def __call__(self, t: int) -> float:
        return self.start / math.pow(1 + self.rate * t, self.power)


@dataclass
class Cosine(Checked):
    """Half a cosine from `peak` to `end` over `steps`, and `end` from then on."""

    peak: Value
    steps: Length
    end: Value = 0.0

    def __call__(self, t: int) -> float:
        return _cosine(self.peak, self.end, _progress(t, self.steps))


@dataclass
class CosineRestarts(Checked):
    """`Cosine` again and again: first over `steps`, and each time `growth` times as long."""

    peak: Value
    steps: Count
    growth: Count = 1
    end: Value = 0.0

    def __call__(self, t: int) -> float:
        length = int(self.steps)
        while self.growth > 1 and t >= length:
            t, length = t - length, length * int(self.growth)
        return _cosine(self.peak, self.end, t % length / length)


@dataclass
class OneCycle(Checked):
    """A cosine up to `peak` over the share `rise` of `steps`, and a cosine down over the rest.

    It starts at peak/start_divisor, and ends at that over `end_divisor`.
    """

    peak: Value
    steps: Count
    rise: Annotated[float, Interval(0, 1, "()")] = 0.3
    start_divisor: Factor = 25.0
    end_divisor: Factor = 1e4

    def __call__(self, t: int) -> float:
        start, top = self.peak / self.start_divisor, self.rise * self.steps - 1
        if t < top:
            return _cosine(start, self.peak, t / top)
        return _cosine(self.peak, start / self.end_divisor, (t - top) / (self.steps - 1 - top))


@dataclass
class Cyclic(Checked):
    """Triangles: from `start` to `peak` over `steps`, and back over as many.

    Each is `factor` times as high as the last.
    """

    start: Value
    peak: Value
    steps: Count
    factor: Annotated[float, Interval(0, 1, "(]")] = 1.0

    def __call__(self, t: int) -> float:
        cycle, within = divmod(t, 2 * self.steps)
        return _line(self.start, self.peak, (1 - abs(within / self.steps - 1)) * self.factor**cycle)


@dataclass
class Warmup(Checked):
    """A straight line from `start` over `steps`, and then `schedule`, from its own beginning.

    `schedule` may be a number.
    """

    schedule: Annotated[float | Schedule, NOT_NEGATIVE]
    steps: Length
    start: Value = 0.0

    def __call__(self, t: int) -> float:
        after = self.schedule(max(0, t - self.steps)) if callable(self.schedule) else self.schedule
        return _line(self.start, after, _progress(t, self.steps))
