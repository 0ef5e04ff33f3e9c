"""Adadelta."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema
from .._policy.policy import Policy
from .._policy.ranges import Epsilon, Fraction, Rate


class AdadeltaState(NamedTuple):
    v: Array
    u: Array


@update_rule
def adadelta(
    x: Array, g: Array, state: AdadeltaState, t: int, *, lr: float, rho: float, eps: float
) -> tuple[Array, AdadeltaState]:
    """Return the step to add to `x`, and the next state. See `Adadelta`."""
    xp = array_namespace(x)
    v = ema(state.v, g * g, rho)
    delta = g * xp.sqrt((state.u + eps) / (v + eps))
    return -lr * delta, AdadeltaState(v, ema(state.u, delta * delta, rho))


@dataclass(kw_only=True)
class Adadelta(Policy):
    """Scales each gradient by the ratio of recent step sizes to recent gradient sizes.

        v ← ρv + (1 − ρ)g²
        Δ = g·√((u + ε)/(v + ε))
        u ← ρu + (1 − ρ)Δ²
        x ← x − lr·Δ

    `rho` is the memory of both averages. `eps` sets the size of the first steps.
    Zeiler 2012, arXiv:1212.5701; the same numbers as torch.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Adadelta()).step(x, np.array([1.0, -2.0])).round(5)
    array([-0.00316,  0.00316])
    """

    lr: Rate = 1.0
    rho: Fraction = 0.9
    eps: Epsilon = 1e-6

    rule = staticmethod(adadelta)
