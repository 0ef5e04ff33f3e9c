"""FIRE, the fast inertial relaxation engine."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from .._arrays.types import Array, Schedule
from .._policy.direct import update_rule
from .._policy.math import scalar_function, totals
from .._policy.policy import Policy
from .._policy.ranges import Fraction, Interval, Positive, Rate

Growth = Annotated[float | Schedule, Interval(1, math.inf, "[)")]


class FIREState(NamedTuple):
    velocity: Array
    growth: float = 1.0
    downhill_steps: int = 0


@scalar_function
def _time_step_within(dt: float, speed_squared: float, max_step: float) -> float:
    speed = math.sqrt(max(speed_squared, 0))
    return max_step / speed if dt * speed > max_step else dt


@update_rule
def fire(
    x: Array, g: Array, state: FIREState, t: int,
    *, lr: float, max_step: float, max_growth: float, n_min: int, f_inc: float, f_dec: float,
    alpha: float, f_alpha: float,
) -> tuple[Array, FIREState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `FIRE`."""
    v, growth, steps = state
    g_v, g_g, v_v = totals(g * v, g * g, v * v)
    if g_v < 0 and g_g > 0:
        if steps > n_min:
            alpha = alpha * f_alpha ** (steps - n_min - 1)
            growth = min(growth * f_inc, max_growth)
        keep, turn, steps = 1 - alpha, alpha * v_v**0.5 / g_g**0.5, steps + 1
    else:
        keep, turn, steps, growth = 0.0, 0.0, 0, growth * f_dec if g_v > 0 else growth
    push = turn + lr * growth
    v = keep * v - push * g
    # The new speed follows from the three sums, which spares a pass.
    speed_squared = keep * keep * v_v - 2 * keep * push * g_v + push * push * g_g
    return _time_step_within(lr * growth, speed_squared, max_step) * v, FIREState(v, growth, steps)


@dataclass(kw_only=True)
class FIRE(Policy):
    """Motion that speeds up downhill and stops when it turns uphill. For full-batch gradients.

        while g·v < 0:  v ← (1 − α)v − α‖v‖·g/‖g‖
            and after `n_min` such steps:  dt ← min(dt·f_inc, lr·max_growth);  α ← α·f_alpha
        otherwise:  v ← 0;  α ← alpha;  and if g·v > 0, dt ← dt·f_dec
        v ← v − dt·g;  x ← x + dt·v, shortened to the length `max_step`

    The time step dt starts at `lr`, and follows later changes of `lr` in proportion. `max_step` is
    in the units of x, and its default suits atoms in ångströms. Bitzek et al. 2006, Phys. Rev.
    Lett. 97, 170201; the same numbers as ASE.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.FIRE()).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.01, 0.02]
    """

    lr: Rate = 0.1
    max_step: Positive = 0.2
    max_growth: Growth = 10.0
    n_min: int = 5
    f_inc: Growth = 1.1
    f_dec: Annotated[float | Schedule, Interval(0, 1, "()")] = 0.5
    alpha: Fraction = 0.1
    f_alpha: Fraction = 0.99

    rule = staticmethod(fire)

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        return {"growth": shared["growth"]}
