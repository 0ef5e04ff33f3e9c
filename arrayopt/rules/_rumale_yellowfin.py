"""YellowFin exactly as Rumale has it."""

from dataclasses import dataclass
from math import cbrt, isfinite, nan, sqrt
from typing import Any, NamedTuple

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema, follow_rate, scalar_function, totals
from .._policy.policy import Policy
from .._policy.ranges import Count, Decay, Rate

DELTA = 1e-8


class RumaleTuner(NamedTuple):
    rate: float = 0.0
    momentum: float = 0.0
    first_lr: float = 0.0
    lr_ratio: float = 0.0
    window: tuple[float, ...] = ()
    h_min: float = 0.0
    h_max: float = 0.0
    mean_square: float = 0.0
    mean_norm: float = 0.0
    distance: float = 0.0


class RumaleYellowFinState(NamedTuple):
    m: Array
    velocity: Array
    tuner: RumaleTuner = RumaleTuner()


@scalar_function
def tune_like_rumale(
    tuner: RumaleTuner, g_g: float, m_m: float,
    lr: float, first_momentum: float, decay: float, width: int,
) -> RumaleTuner:  # fmt: skip
    """Update the estimates from this step's sums. An overflow shows as a NaN rate."""
    rate, momentum, first_lr, _, window, h_min, h_max, mean_square, mean_norm, distance = tuner
    rate = rate if first_lr else lr
    first_lr, lr_ratio = follow_rate(first_lr, lr)
    if not window:
        momentum = first_momentum
        if g_g == 0:  # nothing to estimate from yet
            return RumaleTuner(rate, momentum, first_lr, lr_ratio)

    weight = 1 - decay
    window = (g_g, *window[: width - 1])
    h_min = decay * h_min + weight * min(window)
    h_max = decay * h_max + weight * max(window)
    mean_square = decay * mean_square + weight * g_g
    if not (h_min and mean_square):  # zero gradients have emptied the estimates
        return tuner._replace(rate=rate, first_lr=first_lr, lr_ratio=lr_ratio, window=window)
    variance = mean_square - m_m if mean_square > m_m else 0.0
    mean_norm = decay * mean_norm + weight * sqrt(g_g + DELTA)
    distance = decay * distance + weight * mean_norm / mean_square

    p = distance * distance * h_min * h_min / (2 * variance + DELTA)
    w = -cbrt((p + sqrt(p * p + 4 / 27 * p * p * p)) / 2)
    root = 1 + w - p / (3 * w + DELTA)
    spread = sqrt(h_max / h_min + DELTA)
    floor = (spread - 1) / (spread + 1)
    momentum = decay * momentum + weight * max(root * root, floor * floor)
    if first_lr:
        rate = decay * rate + weight * (1 - sqrt(first_momentum)) ** 2 / (h_min + DELTA)
    if not isfinite(root + floor + momentum):
        rate = nan
    return RumaleTuner(
        rate, momentum, first_lr, lr_ratio, window, h_min, h_max, mean_square, mean_norm, distance
    )


@update_rule
def rumale_yellowfin(
    x: Array, g: Array, state: RumaleYellowFinState, t: int,
    *, lr: float, momentum: float, decay: float, window_width: int,
) -> tuple[Array, RumaleYellowFinState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `RumaleYellowFin`."""
    m = ema(state.m, g, decay)
    g_g, m_m = totals(g * g, m * m)
    tuner = tune_like_rumale(state.tuner, g_g, m_m, lr, momentum, decay, window_width)
    velocity = tuner.momentum * state.velocity - tuner.rate * g
    return tuner.lr_ratio * velocity, RumaleYellowFinState(m, velocity, tuner)


@dataclass(kw_only=True)
class RumaleYellowFin(Policy):
    """YellowFin with Rumale's numbers, for reproducing its results. Otherwise use `YellowFin`.

    With ⇐ for an average of memory `decay`, δ = 1e-8, and norms over the whole model:

        h₋, h₊ ⇐ the least and greatest of the last `window_width` values of ‖g‖²
        m ⇐ g;  h ⇐ ‖g‖²;  C = max(0, h − ‖m‖²);  a ⇐ √(‖g‖² + δ);  D ⇐ a/h
        p = D²h₋²/(2C + δ);  w = −∛((p + √(p² + 4p³/27))/2);  y = 1 + w − p/(3w + δ)
        r = √(h₊/h₋ + δ);  μ ⇐ max(y², ((r − 1)/(r + 1))²)
        α ⇐ (1 − √momentum)²/(h₋ + δ)
        velocity ← μ·velocity − αg;  x ← x + velocity

    μ starts at `momentum` and α at `lr`; a later change of `lr` scales the step in proportion.
    The tuner waits for the first non-zero gradient. α grows as gradients shrink, so a run that
    has converged can blow up afterwards, which ends in `NonFiniteError`.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.RumaleYellowFin()).step(x, np.array([1.0, -2.0])).round(4)
    array([-0.0105,  0.021 ])
    """

    lr: Rate = 0.01
    momentum: Decay = 0.9
    decay: Decay = 0.999
    window_width: Count = 20

    rule = staticmethod(rumale_yellowfin)
    overflow_advice = (
        "RumaleYellowFin raises its rate as gradients shrink, and can diverge; "
        "arrayopt.YellowFin has a safeguarded rate."
    )

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        tuner = shared["tuner"]
        return {"tuned_lr": tuner.rate * tuner.lr_ratio, "momentum": tuner.momentum}
