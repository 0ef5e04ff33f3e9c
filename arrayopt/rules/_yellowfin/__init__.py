"""YellowFin, with a rate that finds its own length."""

from dataclasses import dataclass
from typing import Any

from array_api_compat import array_namespace

from ..._arrays.types import Array
from ..._policy.direct import update_rule
from ..._policy.math import totals
from ..._policy.policy import Policy
from ..._policy.ranges import Count, Decay, Rate
from .state import Tuner, YellowFinState
from .tuning import measure, measure_gradient, tune, tune_as_published

__all__ = ["Tuner", "YellowFin", "YellowFinState", "yellowfin"]  # pickles look for them here


def _undoing(lr_scale: Array) -> Array:
    """Fed back through the reach, a scale above 1 would inflate it, and one below ½ starve it."""
    xp = array_namespace(lr_scale)
    is_small = (lr_scale > 0) & (lr_scale < 0.5)
    return 1 / xp.where(lr_scale > 1, lr_scale, xp.where(is_small, 2 * lr_scale, 1.0))


@update_rule
def yellowfin(
    x: Array, g: Array, state: YellowFinState, t: int,
    *, lr: float, decay: float, window_width: int, max_momentum: float, paper_rate: bool,
    precondition: bool = True, lr_scale: float | Array = 1.0,
) -> tuple[Array, YellowFinState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `YellowFin`.

    `lr_scale` is what the caller will multiply the step by.
    """
    xp = array_namespace(x)
    m, velocity, x0, tuner, squares = state
    tiny, eps = float(xp.finfo(x.dtype).smallest_normal), float(xp.finfo(x.dtype).eps)
    if paper_rate:
        direction, seen = g, measure_gradient(tiny, *totals(g * g, g * m, m * m))
        tuner = tune_as_published(tuner, seen, lr, decay, window_width, max_momentum)
    else:
        ones, moved = xp.ones_like(g), x - x0
        divisor = xp.sqrt(squares + g * g + tiny) if precondition else ones
        factor, own = 1 / divisor, moved * _undoing(ones * lr_scale)
        direction = factor * g
        sums = totals(
            direction * g, direction * m, factor * m * m, g * velocity,
            divisor * velocity * velocity, divisor * own * own, divisor * xp.abs(x),
            divisor, ones,
        )  # fmt: skip
        tuner = tune(tuner, measure(tiny, eps, *sums), lr, decay, window_width, max_momentum)
        x0 = x0 + tuner.lag * moved
        if precondition:
            squares = tuner.memory * (squares + xp.square(tuner.clip * g))
    m = (1 - tuner.weight) * m + tuner.weight * tuner.clip * g
    velocity = tuner.momentum * velocity - tuner.push * direction
    return velocity, YellowFinState(m, velocity, x0, tuner, squares)


@dataclass(kw_only=True)
class YellowFin(Policy):
    """Momentum SGD that tunes its own rate and momentum, whatever the scale of the loss or of x.

    From the norms of the whole model's last `window_width` gradients, and averages of memory
    `decay`, it estimates the range of curvature [L, H], the gradient's variance C and the
    distance D to the optimum, as Zhang and Mitliagkas 2017 do (arXiv:1706.03471). Then:

        u* = 3/(1 + 2·cosh(⅔·asinh(√(13.5·C)/(D·L²))))
        u = min(max(u*, 1 − √max_momentum), 2L/(L + H));  μ = (1 − u)²
        α = G·r·min(3u²/L, 1.2·(1 − μ)/B)
        velocity ← μ·velocity − α·g/p;  x ← x + velocity

    The reach r is how far x has lately moved, and the brake B is about the root of the recent sum
    of ‖g‖². The gain G, at least 1, grows while the gradient and the velocity agree. With
    `precondition`, p is the root of each element's own sum, over its mean; otherwise it is 1.
    `lr` needs no tuning: it caps the first step, and a fall from its highest value so far scales α.
    `paper_rate=True` gives the published rate, lr·u²/L², and p = 1.

    >>> x, opt = np.array([3.0, -2.0]), ao.Optimizer(ao.YellowFin())
    >>> for _ in range(700):
    ...     _ = opt.step(x, 1e6 * (x - 5000))
    >>> x.round(1)
    array([5000., 5000.])
    """

    lr: Rate = 1.0
    decay: Decay = 0.999
    window_width: Count = 20
    max_momentum: Decay = 0.96
    paper_rate: bool = False
    precondition: bool = True

    rule = staticmethod(yellowfin)

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        return {"tuned_lr": shared["tuner"].rate, "momentum": shared["tuner"].momentum}
