"""From one step's sums to its rate and momentum. An overflow shows as a NaN push."""

from math import hypot, isfinite, nan, sqrt

from ..._policy.math import scalar_function
from . import length
from .paper import averaging_weight, estimate, single_step
from .state import Measures, Tuner

NEGLIGIBLE = 1024
"""A sum of squares below this many smallest normal numbers is mostly underflow."""


@scalar_function
def measure_gradient(tiny: float, g_g: float, g_m: float, m_m: float) -> Measures:
    norm = sqrt(g_g) if g_g >= NEGLIGIBLE * tiny else 0.0
    return Measures(norm if isfinite(2 * (g_g + m_m)) else nan, g_m, m_m)


@scalar_function
def measure(
    tiny: float, eps: float, g_g: float, g_m: float, m_m: float, g_v: float, v_v: float,
    moved_squared: float, size: float, divisor: float, count: float,
) -> Measures:  # fmt: skip
    """The sums are weighted by the divisor. This brings its mean to 1."""
    scale, negligible = divisor / (count or 1), NEGLIGIBLE * tiny
    if not isfinite(2 * scale * (g_g + m_m) + g_v + v_v + moved_squared + size):
        return Measures(nan, g_m, m_m)
    if scale * g_g < negligible:
        return Measures(0.0, g_m, m_m)
    cosine = -g_v / sqrt(g_g) / sqrt(v_v) if v_v > negligible else 0.0
    size, root_of_count = size / divisor, sqrt(count)
    return Measures(
        sqrt(scale * g_g), scale * g_m, scale * m_m, cosine, sqrt(moved_squared / scale),
        size, root_of_count, scale,
        root_of_count * max(10 * eps * size, sqrt(negligible / scale)), tiny**-0.25,
    )  # fmt: skip


def coasting(old: Tuner, norm: float) -> Tuner:
    """Learn nothing, and go on with the velocity."""
    push = 0.0 if isfinite(norm) else nan
    return old._replace(rate=0.0, push=push, weight=0.0, clip=0.0, lag=0.0, memory=1.0)


@scalar_function
def tune(
    old: Tuner, seen: Measures, lr: float, decay: float, width: int, max_momentum: float
) -> Tuner:
    peak_lr, step = lr if lr > old.peak_lr else old.peak_lr, old.count + 1
    if not (seen.norm > 0 and peak_lr):
        return coasting(old, seen.norm)
    clip = old.norm_sum / seen.norm if seen.norm > old.norm_sum > 0 else 1.0

    weight = averaging_weight(old.count, decay)
    estimates = estimate(old, seen, clip, weight, width)
    u, low = single_step(estimates, max_momentum)
    momentum = (1 - u) * (1 - u)

    agreement = 0.75 * old.agreement + 0.25 * seen.cosine
    release, lag = length.brake_release(agreement, step), length.anchor_lag(step)
    norm_sum = length.norm_sum(old, clip * seen.norm, lag, u, low)
    gain = length.gain(old, clip * seen.norm, lag, release, lr / peak_lr)
    reach = length.recent_reach(old, seen, lag, lr)

    rate = length.STRIDE * (1 - momentum) * gain * reach / length.brake(old, norm_sum, step)
    rate *= lr / peak_lr
    return Tuner(
        rate, momentum, rate * clip * seen.scale, weight, clip, step, *estimates,
        reach, norm_sum, gain, agreement, peak_lr, lag, (1 - release) * (1 - lag) * (1 - lag),
    )  # fmt: skip


@scalar_function
def tune_as_published(
    old: Tuner, seen: Measures, lr: float, decay: float, width: int, max_momentum: float
) -> Tuner:
    if not seen.norm > 0:
        return coasting(old, seen.norm)
    clip = min(1.0, 10 * old.high / seen.norm) if old.count else 1.0
    weight = averaging_weight(old.count, decay)
    estimates = estimate(old, seen, clip, weight, width)
    u, low = single_step(estimates, max_momentum)
    rate = lr * u * u / low / low * min(1, (old.count or 1) / (10 * width))
    norm_sum = hypot(old.norm_sum, clip * seen.norm)  # in case the run goes on with our rate
    new = Tuner(rate, (1 - u) ** 2, 0.0, weight, clip, old.count + 1, *estimates, 0.0, norm_sum)
    return new._replace(push=rate * min(clip, new.high / seen.norm))
