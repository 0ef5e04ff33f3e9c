"""YellowFin with a safeguarded rate."""

from dataclasses import dataclass
from math import asinh, cosh, exp, hypot, isfinite, log, nan, sqrt
from typing import Any, NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import StartsAtX, scalar_function, totals
from .._policy.policy import Policy
from .._policy.ranges import Count, Decay, Rate


class Tuner(NamedTuple):
    rate: float = 0.0
    momentum: float = 0.0
    push: float = 0.0  # the factor of g in the velocity
    weight: float = 0.0  # of this step in the averages
    clip: float = 0.0  # the factor of g in the averages
    count: int = 0  # type: ignore[assignment]
    window: tuple[float, ...] = ()
    log_low: float = 0.0
    log_high: float = 0.0
    high: float = 0.0
    variance: float = 0.0
    mean_norm: float = 0.0
    mean_square: float = 0.0
    distance: float = 0.0
    reach: float = 0.0
    norm_sum: float = 0.0


class YellowFinState(NamedTuple):
    m: Array
    velocity: Array
    x0: StartsAtX
    tuner: Tuner = Tuner()


@scalar_function
def tune(
    tuner: Tuner, g_g: float, g_m: float, m_m: float, moved_squared: float, negligible: float,
    lr: float, decay: float, width: int, max_momentum: float, paper_rate: bool,
) -> Tuner:  # fmt: skip
    """Update the estimates from this step's sums. An overflow shows as a NaN push."""
    if not isfinite(g_g + g_m + m_m + moved_squared):
        return tuner._replace(push=nan)
    if g_g < negligible:  # learn nothing, and coast on the velocity
        return tuner._replace(rate=0.0, push=0.0, weight=0.0)
    count, window, log_low, log_high, high = tuner[5:10]
    variance, mean_norm, mean_square, distance, reach, norm_sum = tuner[10:]

    # The first gradient is often far from typical, so the second one restarts the estimates.
    k = count or 1
    weight = (1 - decay) / (1 - decay**k)
    keep = 1 - weight
    norm = sqrt(g_g)
    n = 10 * high if count and norm > 10 * high else norm
    clip = n / norm
    window = (n, *window[: width - 1]) if k > 1 else (n,) * width
    norm_sum = hypot(norm_sum, n) if k > 1 else n

    log_low = keep * log_low + weight * log(min(window))
    log_high = keep * log_high + weight * log(max(window))
    surprise = n * n - 2 * clip * g_m + m_m
    variance = keep * (variance + weight * surprise if surprise > 0 else variance)
    mean_norm = keep * mean_norm + weight * n
    mean_square = keep * mean_square + weight * n * n
    distance = keep * distance + weight * mean_norm / mean_square

    # u is 1 − √momentum.
    least_u = 1 - sqrt(max_momentum)
    high = max(exp(log_high), sqrt(mean_square))
    low = max(exp(log_low), high * least_u / (2 - least_u))
    u = 3 / (1 + 2 * cosh(2 / 3 * asinh(sqrt(13.5 * variance) / low / (distance * low))))
    u = min(u if u > least_u else least_u, 2 * low / (low + high))
    momentum = (1 - u) * (1 - u)

    reach = max(reach, sqrt(moved_squared), 3 * lr)
    rate = lr * u * u / low
    rate = rate / low if paper_rate else min(rate, (1 - momentum) * reach / norm_sum)
    if k < 10 * width:
        rate *= k / (10 * width)
    push = rate * (n if n < high else high) / norm if isfinite(variance) else nan
    return Tuner(
        rate, momentum, push, weight, clip, count + 1, window, log_low, log_high, high,
        variance, mean_norm, mean_square, distance, reach, norm_sum,
    )  # fmt: skip


@update_rule
def yellowfin(
    x: Array, g: Array, state: YellowFinState, t: int,
    *, lr: float, decay: float, window_width: int, max_momentum: float, paper_rate: bool,
) -> tuple[Array, YellowFinState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `YellowFin`."""
    xp = array_namespace(x)
    moved = x - state.x0
    g_g, g_m, m_m, moved_squared = totals(g * g, g * state.m, state.m * state.m, moved * moved)
    negligible = 1024 * float(xp.finfo(x.dtype).smallest_normal)
    tuner = tune(
        state.tuner, g_g, g_m, m_m, moved_squared, negligible,
        lr, decay, window_width, max_momentum, paper_rate,
    )  # fmt: skip
    m = (1 - tuner.weight) * state.m + tuner.weight * tuner.clip * g
    velocity = tuner.momentum * state.velocity - tuner.push * g
    return velocity, YellowFinState(m, velocity, state.x0, tuner)


@dataclass(kw_only=True)
class YellowFin(Policy):
    """Momentum SGD that tunes its own rate and momentum, whatever the scale of the loss.

    From the norms of the whole model's last `window_width` gradients, and averages of memory
    `decay`, it estimates the range of curvature [L, H], the gradient's variance C and the
    distance D to the optimum. Then, with k steps taken:

        u* = 3/(1 + 2·cosh(⅔·asinh(√(13.5·C)/(D·L²))))
        u = min(max(u*, 1 − √max_momentum), 2L/(L + H));  μ = (1 − u)²
        α = min(1, k/(10·window_width))·min(lr·u²/L, (1 − μ)·r/S)
        velocity ← μ·velocity − α·min(1, H/‖g‖)·g;  x ← x + velocity

    The estimates and μ are those of Zhang and Mitliagkas 2017, arXiv:1706.03471. The paper's rate
    has L² for L and no second term; `paper_rate=True` gives it. The second term is the brake of
    DoG (Ivgi et al. 2023): r is the farthest x has been from its start, and at least 3·lr, and S²
    is the sum of all ‖g‖². `lr` is a length, in the units of x.

    >>> x, opt = np.array([3.0, -2.0]), ao.Optimizer(ao.YellowFin())
    >>> for _ in range(500):
    ...     _ = opt.step(x, 1e6 * (x - 1))
    >>> x.round(4)
    array([1., 1.])
    """

    lr: Rate = 1.0
    decay: Decay = 0.999
    window_width: Count = 20
    max_momentum: Decay = 0.96
    paper_rate: bool = False

    rule = staticmethod(yellowfin)

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        return {"tuned_lr": shared["tuner"].rate, "momentum": shared["tuner"].momentum}
