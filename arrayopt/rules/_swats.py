"""SWATS."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema, scalar_function, totals
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, Rate
from ._moments import adam_direction, moments


class SWATSState(NamedTuple):
    m: Array
    v: Array
    velocity: Array
    mean_rate: float = 0.0
    sgd_rate: float = 0.0  # as a multiple of lr, and 0 until the switch


class Estimate(NamedTuple):
    mean_rate: float
    sgd_rate: float


@scalar_function
def estimate_rate(
    mean_rate: float, d_d: float, d_g: float, t: int, lr: float, beta2: float, eps: float
) -> Estimate:
    if d_g == 0:
        return Estimate(mean_rate, 0.0)
    mean_rate = ema(mean_rate, d_d / d_g, beta2)
    estimate = mean_rate / (1 - beta2**t)
    has_settled = t > 1 and abs(estimate - d_d / d_g) < eps
    return Estimate(mean_rate, estimate / lr if has_settled else 0.0)


@update_rule
def swats(
    x: Array, g: Array, state: SWATSState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float,
) -> tuple[Array, SWATSState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `SWATS`."""
    if state.sgd_rate:
        velocity = beta1 * state.velocity + g
        return -(1 - beta1) * state.sgd_rate * lr * velocity, state._replace(velocity=velocity)
    m, v = moments(state, g, beta1, beta2)
    d = lr * adam_direction(m, v, t, beta1, beta2, eps)
    d_d, d_g = totals(d * d, d * g)
    found = estimate_rate(state.mean_rate, d_d, d_g, t, lr, beta2, eps)
    return -d, SWATSState(m, v, state.velocity, found.mean_rate, found.sgd_rate)


@dataclass(kw_only=True)
class SWATS(Policy):
    """Starts as Adam, and switches to SGD once the rate that SGD would need has settled.

        d = Adam's step;  x ← x − d;  γ = ⟨d, d⟩/⟨d, g⟩;  ℓ ⇐_β₂ γ
        once t > 1 and |ℓ/(1 − β₂ᵗ) − γ| < ε, fix Λ = ℓ/(1 − β₂ᵗ), and from the next step:
        velocity ← β₁·velocity + g;  x ← x − (1 − β₁)·Λ·velocity

    The products span the whole model. Λ follows later changes of `lr` in proportion. Keskar and
    Socher 2017; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.SWATS(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8

    rule = staticmethod(swats)

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        return {"switched": float(shared["sgd_rate"] != 0)}
