"""Finding a step that meets the strong Wolfe conditions.

Where the loss changes by no more than its noise, only slopes count, as in Hager and Zhang 2005.
The brackets and their interpolation follow Moré and Thuente 1994.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

SUFFICIENT_DECREASE, SUFFICIENT_FLATNESS = 1e-4, 0.9
MOST_TRIALS = 30


class Trial(NamedTuple):
    length: float
    value: float
    slope: float
    predicted: float
    """The change in value, if the function were linear."""
    iterate: Any = None
    """The caller's, which only a trial that may be returned keeps."""


def line_search(
    attempt: Callable[[float], Trial], origin: Trial, length: float, noise: float
) -> Trial | None:
    """From a first `length`. Failing the conditions, it gives any trial that was clearly lower."""
    low, high, best = origin, None, None
    flat_enough, width, outside = -SUFFICIENT_FLATNESS * origin.slope, math.inf, 0
    for count in range(MOST_TRIALS):
        trial = attempt(length)
        if not math.isfinite(trial.value + trial.slope):
            high, outside = Trial(length, math.inf, math.nan, math.nan), outside + 1
            if best and outside > 2:
                return best
            share = 0.5 if low.length else max(0.5**outside**2, 1e-6)
            length = low.length + share * (length - low.length)
            continue

        change = trial.value - origin.value
        is_lower = change <= SUFFICIENT_DECREASE * trial.predicted < 0 or (
            abs(change) <= noise and trial.slope <= flat_enough
        )
        if is_lower and abs(trial.slope) <= flat_enough:
            return trial
        before, bare = low, trial._replace(iterate=None)
        if not is_lower or trial.value > low.value + noise:
            high = bare
        else:
            best = trial if change < -noise else best
            high, low = low if trial.slope * (length - low.length) > 0 else high, bare
        del trial  # its vectors make room for the next

        if high is None:
            length = _beyond(before, low, noise, reach=4 * 2**count)
            continue
        gap = high.length - low.length
        if abs(gap) <= (0.1 if best else 1e-3) * max(low.length, high.length):
            return best  # at a kink, such as where the path meets a bound
        share = _share_of_bracket(low, high, noise)
        if count % 2:  # a bracket that shrinks slowly is halved
            share, width = 0.5 if abs(gap) > 0.66 * width else share, abs(gap)
        length = low.length + share * gap
    return best


def _beyond(before: Trial, last: Trial, noise: float, reach: float) -> float:
    stride, guess = last.length - before.length, _minimizer(before, last, noise)
    farthest = last.length + reach * stride
    return (
        min(max(guess, last.length + 1.1 * stride), farthest) if guess > last.length else farthest
    )


def _share_of_bracket(low: Trial, high: Trial, noise: float) -> float:
    if not math.isfinite(high.value):
        return 0.5
    gap, rise = high.length - low.length, high.value - low.value
    share = (_minimizer(low, high, noise) - low.length) / gap
    if rise > noise and (bend := 2 * (rise - low.slope * gap)):
        parabola = -low.slope * gap / bend  # which a steep far end misleads less
        share = min(share, (share + parabola) / 2) if 0 < share < 1 else parabola
    return min(max(share, 1e-3), 0.9) if 0 <= share <= 1 else 0.5


def _minimizer(a: Trial, b: Trial, noise: float) -> float:
    """Of the cubic through two trials or, if their values tell nothing, the zero of the slope."""
    gap = b.length - a.length
    try:
        if abs(a.value - b.value) <= noise:
            return a.length - a.slope * gap / (b.slope - a.slope)
        bend = a.slope + b.slope - 3 * (b.value - a.value) / gap
        unit = max(abs(bend), abs(a.slope), abs(b.slope))
        root = unit * math.sqrt((bend / unit) ** 2 - (a.slope / unit) * (b.slope / unit))
        root = math.copysign(root, gap)
        return b.length - gap * (b.slope + root - bend) / (b.slope - a.slope + 2 * root)
    except ZeroDivisionError, ValueError:  # it has no minimum
        return math.nan
