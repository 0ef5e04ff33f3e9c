"""AdaBound and AMSBound."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import follow_rate
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, Positive, Rate
from ._moments import corrected_rate, moments


class BoundState(NamedTuple):
    m: Array
    v: Array
    v_max: Array
    first_lr: float = 0.0


def _bounded(
    state: BoundState, v: Array, t: int,
    lr: float, beta1: float, beta2: float, eps: float, final_lr: float, gamma: float,
) -> tuple[Array, BoundState]:  # fmt: skip
    xp = array_namespace(v)
    first_lr, ratio = follow_rate(state.first_lr, lr)
    rate = corrected_rate(first_lr, t, beta1, beta2) / (xp.sqrt(v) + eps)
    rate = xp.clip(rate, final_lr * (1 - 1 / (gamma * t + 1)), final_lr * (1 + 1 / (gamma * t)))
    return -ratio * rate * state.m, state._replace(first_lr=first_lr)


@update_rule
def adabound(
    x: Array, g: Array, state: BoundState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, final_lr: float, gamma: float,
) -> tuple[Array, BoundState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `AdaBound`."""
    m, v = moments(state, g, beta1, beta2)
    return _bounded(state._replace(m=m, v=v), v, t, lr, beta1, beta2, eps, final_lr, gamma)


@update_rule
def amsbound(
    x: Array, g: Array, state: BoundState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, final_lr: float, gamma: float,
) -> tuple[Array, BoundState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `AMSBound`."""
    xp = array_namespace(x)
    m, v = moments(state, g, beta1, beta2)
    state = state._replace(m=m, v=v, v_max=xp.maximum(state.v_max, v))
    return _bounded(state, state.v_max, t, lr, beta1, beta2, eps, final_lr, gamma)


@dataclass(kw_only=True)
class AdaBound(Policy):
    """Adam whose rates are held between bounds that close in on SGD's `final_lr`, f.

        m ⇐_β₁ g;  v ⇐_β₂ g²
        s = clip(lr·√(1 − β₂ᵗ)/(1 − β₁ᵗ)/(√v + ε), f·(1 − 1/(γt + 1)), f·(1 + 1/(γt)))
        x ← x − s·m

    A change of `lr` scales the whole step, bounds included. Luo et al. 2019; the same numbers as
    ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.AdaBound(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8
    final_lr: Rate = 0.1
    gamma: Positive = 0.001

    rule = staticmethod(adabound)


@dataclass(kw_only=True)
class AMSBound(AdaBound):
    """AdaBound on the running maximum of v, as in AMSGrad.

        v_max ← max(v_max, v), in place of v

    Luo et al. 2019; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.AMSBound(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    rule = staticmethod(amsbound)
