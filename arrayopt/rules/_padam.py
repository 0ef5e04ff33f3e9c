"""Padam."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, Exponent, Rate
from ._moments import corrected_rate, moments


class PadamState(NamedTuple):
    m: Array
    v: Array
    v_max: Array


@update_rule
def padam(
    x: Array, g: Array, state: PadamState, t: int,
    *, lr: float, beta1: float, beta2: float, partial: float, eps: float,
) -> tuple[Array, PadamState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Padam`."""
    xp = array_namespace(x)
    rate = corrected_rate(lr, t, beta1, beta2)
    m, v = moments(state, g, beta1, beta2)
    v_max = xp.maximum(state.v_max, v)
    return -rate * m / (v_max + eps) ** partial, PadamState(m, v, v_max)


@dataclass(kw_only=True)
class Padam(Policy):
    """Partially adaptive momentum: between SGD (`partial` near 0) and AMSGrad (0.5).

        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)g²
        v_max ← max(v_max, v)
        x ← x − lr·√(1 − β₂ᵗ)/(1 − β₁ᵗ)·m/(v_max + ε)^partial

    Below `partial=0.5` the best `lr` depends on the units of the loss.
    Chen and Gu 2018, arXiv:1806.06763; the same numbers as ensmallen, with ε inside the power.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Padam(lr=0.1)).step(x, np.array([1.0, -4.0])).round(4)
    array([-0.0178,  0.0356])
    """

    lr: Rate = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    partial: Exponent = 0.25
    eps: Epsilon = 1e-8

    rule = staticmethod(padam)
