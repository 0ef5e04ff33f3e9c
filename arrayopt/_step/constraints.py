"""What `bounds` and `l1` make of a point and its gradient, for stand-ins and for real arrays."""

import math
from typing import Any

from .._arrays.types import Array, Namespace

Bounds = tuple[Array | None, Array | None]


class Constraints:
    """A subclass has `bounds` and `l1`, in which None means that there is none."""

    xp: Namespace
    bounds: Any
    l1: Any

    def within(self, value: Array, low: Array | None, high: Array | None) -> Array:
        """Limits are never NaN, so a kernel needs fewer instructions than for `maximum`."""
        value = value if low is None else self.xp.where(value < low, low, value)
        return value if high is None else self.xp.where(value > high, high, value)

    def bounded(self, x: Array) -> Array:
        return self.within(x, *self.bounds)

    def with_l1_slope(self, x: Array, g: Array) -> Array:
        """At 0, L1 has a range of slopes, and the sum that is least counts: the pseudo-gradient."""
        if (l1 := self.l1) is None:
            return g
        return g + self.within(self.xp.where(x == 0, -g, x * math.inf), -l1, l1)

    def side(self, x: Array, slope: Array) -> Array:
        """Under L1, a step keeps this sign: it may not cross zero, nor leave it except downhill."""
        return self.xp.where(x == 0, -slope, x)


def is_blocked(x: Array, g: Array, bounds: Bounds) -> Array:
    """Where descending would push against a bound that x rests on, or None if there is none."""
    low, high = bounds
    below = None if low is None else (x <= low) & (g > 0)
    above = None if high is None else (x >= high) & (g < 0)
    return below if above is None else above if below is None else below | above
