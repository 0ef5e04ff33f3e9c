"""Rules built on averaged iterates: schedule-free AdamW and Lookahead."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from .._arrays.types import Array, Schedule
from .._policy.direct import update_rule
from .._policy.math import StartsAtX, ema
from .._policy.policy import Policy, Wrapper
from .._policy.ranges import Count, Decay, Epsilon, Fraction, Integers, Interval, NonNegative, Rate
from ._moments import root_mean_square


class ScheduleFreeState(NamedTuple):
    v: Array
    lead: Array  # z − x
    weight_sum: float = 0.0


@update_rule
def schedule_free_adamw(
    x: Array, g: Array, state: ScheduleFreeState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, warmup_steps: int, weight_lr_power: float,
    weight_decay: float,
) -> tuple[Array, ScheduleFreeState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `ScheduleFreeAdamW`."""
    rate = lr * t / warmup_steps if warmup_steps and t < warmup_steps else lr
    weight = rate**weight_lr_power
    weight_sum = state.weight_sum + weight
    share = weight / weight_sum if weight_sum else 0.0
    v = ema(state.v, g * g, beta2)
    push = rate * (g / (root_mean_square(v, t, beta2) + eps) + weight_decay * x)
    step = share * state.lead - (1 - beta1 * (1 - share)) * push
    return step, ScheduleFreeState(v, state.lead - push - step, weight_sum)


def _to_average(state: ScheduleFreeState, policy: Any) -> Array:
    return (1 - 1 / policy.beta1) * state.lead


@dataclass(kw_only=True)
class ScheduleFreeAdamW(Policy):
    """AdamW that averages its iterates in place of a decaying rate. Evaluate at `opt.averaged`.

        γ = lr·min(1, t/warmup_steps);  v ⇐_β₂ g²;  z ← z − γ·(g/(√v̂ + ε) + weight_decay·x)
        q = γ^weight_lr_power;  S ← S + q;  w ← (1 − q/S)·w + (q/S)·z
        x = β₁w + (1 − β₁)z

    z and w start at x, and are kept relative to it. `opt.averaged(params)` returns w. Defazio et
    al. 2024, arXiv:2405.15682; the same numbers as optax, whose warm-up is one step later.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.ScheduleFreeAdamW(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.0025
    beta1: Annotated[float | Schedule, Interval(0, 1, "()")] = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8
    warmup_steps: Annotated[int, Integers(0)] = 0
    weight_lr_power: NonNegative = 2.0

    rule = staticmethod(schedule_free_adamw)
    offset_to_average = staticmethod(_to_average)
    offset_to_iterate = "lead"


class LookaheadState(NamedTuple):
    slow: StartsAtX


@update_rule
def lookahead(
    x: Array, step: Array, state: LookaheadState, t: int,
    *, period: int, alpha: float,
) -> tuple[Array, LookaheadState]:  # fmt: skip
    """Return what to add to `x` in place of another rule's `step`, and the next state."""
    if t % period:
        return step, state
    slow = state.slow + alpha * (x + step - state.slow)
    return slow - x, LookaheadState(slow)


@dataclass
class Lookahead(Wrapper):
    """Runs another policy, and now and then pulls back towards a slow copy of the parameters.

        after every `period` steps:  slow ← slow + α·(x − slow);  x ← slow

    The rate is that of the inner policy, `policy__lr`. Zhang et al. 2019, arXiv:1907.08610.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Lookahead(ao.SGD(lr=1), period=1)).step(x, [1.0, -2.0]).tolist()
    [-0.5, 1.0]
    """

    period: Count = 5
    alpha: Fraction = 0.5

    rule = staticmethod(lookahead)
