"""Adam with Nesterov momentum, with a maximum for its second moment, or with both."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, NonNegative, Rate
from ._moments import moments, root_mean_square


class AdamaxState(NamedTuple):
    m: Array
    u: Array


@update_rule
def adamax(
    x: Array, g: Array, state: AdamaxState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float,
) -> tuple[Array, AdamaxState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Adamax`."""
    xp = array_namespace(x)
    m = ema(state.m, g, beta1)
    u = xp.maximum(beta2 * state.u, xp.abs(g) + eps)
    return -lr / (1 - beta1**t) * m / u, AdamaxState(m, u)


@dataclass(kw_only=True)
class Adamax(Policy):
    """Adam with a decaying maximum of |g| in place of the root of its mean square.

        m ⇐_β₁ g;  u ← max(β₂u, |g| + ε)
        x ← x − lr·m̂/u

    Kingma and Ba 2014, arXiv:1412.6980; the same numbers as torch.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Adamax(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.002
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8

    rule = staticmethod(adamax)
    squares_gradient = False


def _look_ahead(
    g: Array, m: Array, product: float, t: int, beta1: float, momentum_decay: float
) -> tuple[Array, float]:
    """NAdam's numerator, and the next product of its momenta."""
    now, after = (beta1 * (1 - 0.5 * 0.96 ** (k * momentum_decay)) for k in (t, t + 1))
    product = product * now
    return (1 - now) / (1 - product) * g + after / (1 - product * after) * m, product


class NAdamState(NamedTuple):
    m: Array
    v: Array
    product: float = 1.0


@update_rule
def nadam(
    x: Array, g: Array, state: NAdamState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, momentum_decay: float,
) -> tuple[Array, NAdamState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `NAdam`."""
    m, v = moments(state, g, beta1, beta2)
    ahead, product = _look_ahead(g, m, state.product, t, beta1, momentum_decay)
    return -lr * ahead / (root_mean_square(v, t, beta2) + eps), NAdamState(m, v, product)


@dataclass(kw_only=True)
class NAdam(Policy):
    """Adam with Nesterov momentum that rises over the run.

        m ⇐_β₁ g;  v ⇐_β₂ g²
        μₜ = β₁(1 − ½·0.96^(t·momentum_decay));  P = μ₁⋯μₜ
        x ← x − lr·((1 − μₜ)g/(1 − P) + μₜ₊₁m/(1 − Pμₜ₊₁))/(√v̂ + ε)

    Dozat 2016; the same numbers as torch.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.NAdam(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1056, 0.1056]
    """

    lr: Rate = 0.002
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8
    momentum_decay: NonNegative = 0.004

    rule = staticmethod(nadam)


class NadaMaxState(NamedTuple):
    m: Array
    u: Array
    product: float = 1.0


@update_rule
def nadamax(
    x: Array, g: Array, state: NadaMaxState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, momentum_decay: float,
) -> tuple[Array, NadaMaxState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `NadaMax`."""
    xp = array_namespace(x)
    m = ema(state.m, g, beta1)
    u = xp.maximum(beta2 * state.u, xp.abs(g))
    ahead, product = _look_ahead(g, m, state.product, t, beta1, momentum_decay)
    return -lr * ahead / (u + eps), NadaMaxState(m, u, product)


@dataclass(kw_only=True)
class NadaMax(Policy):
    """NAdam's momentum over Adamax's maximum.

        m ⇐_β₁ g;  u ← max(β₂u, |g|)
        x ← x − lr·((1 − μₜ)g/(1 − P) + μₜ₊₁m/(1 − Pμₜ₊₁))/(u + ε), with NAdam's μ and P

    Dozat 2016; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.NadaMax(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1056, 0.1056]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8
    momentum_decay: NonNegative = 0.004

    rule = staticmethod(nadamax)
    squares_gradient = False
