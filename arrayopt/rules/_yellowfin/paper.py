"""The estimators of Zhang and Mitliagkas 2017, and the momentum that follows from them.

The paper takes ‖g‖² for a curvature. These work with ‖g‖, whose square may overflow.
"""

from math import asinh, cosh, exp, log, sqrt

from .state import Measures, Tuner

Estimates = tuple[tuple[float, ...], float, float, float, float, float, float, float]
"""The fields of `Tuner` from `window` to `distance`."""


def averaging_weight(count: int, decay: float) -> float:
    """The first gradient is often far from typical, so the second one restarts the averages."""
    return (1 - decay) / (1 - decay ** (count or 1))


def estimate(old: Tuner, seen: Measures, clip: float, weight: float, width: int) -> Estimates:
    """Take in a gradient, times `clip`, with the given weight."""
    norm = clip * seen.norm
    window, log_low, log_high = curvature_range(old, norm, weight, width)
    variance = gradient_variance(old, seen.surprise(clip), weight)
    mean_norm, mean_square, distance = distance_to_optimum(old, norm, weight)
    high = max(exp(log_high), sqrt(mean_square))
    return window, log_low, log_high, high, variance, mean_norm, mean_square, distance


def curvature_range(
    old: Tuner, norm: float, weight: float, width: int
) -> tuple[tuple[float, ...], float, float]:
    """The latest norms, and averages of the logarithms of their least and their greatest."""
    window, keep = (norm, *old.window[: width - 1]) if old.count > 1 else (norm,), 1 - weight
    log_low = keep * old.log_low + weight * log(min(window))
    return window, log_low, keep * old.log_high + weight * log(max(window))


def gradient_variance(old: Tuner, surprise: float, weight: float) -> float:
    return (1 - weight) * (old.variance + weight * surprise if surprise > 0 else old.variance)


def distance_to_optimum(old: Tuner, norm: float, weight: float) -> tuple[float, float, float]:
    """The averages of ‖g‖ and of ‖g‖², and that of their ratio."""
    keep = 1 - weight
    mean_norm = keep * old.mean_norm + weight * norm
    mean_square = keep * old.mean_square + weight * norm * norm
    return mean_norm, mean_square, keep * old.distance + weight * mean_norm / mean_square


def single_step(estimates: Estimates, max_momentum: float) -> tuple[float, float]:
    """The u = 1 − √momentum that comes closest to the optimum in one step, and the least norm."""
    _, log_low, _, high, variance, _, _, distance = estimates
    least_u = 1 - sqrt(max_momentum)
    low = max(exp(log_low), high * least_u / (2 - least_u))
    u = 3 / (1 + 2 * cosh(2 / 3 * asinh(sqrt(13.5 * variance) / low / (distance * low))))
    return min(u if u > least_u else least_u, 2 * low / (low + high)), low
