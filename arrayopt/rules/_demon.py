"""Decaying momentum, for SGD and for Adam."""

from dataclasses import dataclass

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema
from .._policy.policy import Policy
from .._policy.ranges import Count, Decay, Epsilon, Rate
from ._moments import Moments
from ._sgd import MomentumState


def _decayed(momentum: float, t: int, total_steps: int) -> float:
    left = momentum * max(0, 1 - (t - 1) / total_steps)
    return left / (1 - momentum + left)


@update_rule
def demon_sgd(
    x: Array, g: Array, state: MomentumState, t: int,
    *, lr: float, momentum: float, total_steps: int,
) -> tuple[Array, MomentumState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `DemonSGD`."""
    m = g + _decayed(momentum, t, total_steps) * state.m
    return -lr * m, MomentumState(m)


@dataclass(kw_only=True)
class DemonSGD(Policy):
    """SGD whose momentum falls to zero over `total_steps`.

        q = momentum·max(0, 1 − (t − 1)/total_steps);  β = q/(1 − momentum + q)
        m ← g + βm;  x ← x − lr·m

    Chen et al. 2019, arXiv:1910.04952. ensmallen applies β to x instead of m.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.DemonSGD(lr=0.1, total_steps=9)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.2]
    """

    total_steps: Count
    lr: Rate = 0.001
    momentum: Decay = 0.9

    rule = staticmethod(demon_sgd)
    squares_gradient = False


@update_rule
def demon_adam(
    x: Array, g: Array, state: Moments, t: int,
    *, lr: float, momentum: float, beta2: float, eps: float, total_steps: int,
) -> tuple[Array, Moments]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `DemonAdam`."""
    xp = array_namespace(x)
    m = g + _decayed(momentum, t, total_steps) * state.m
    v = ema(state.v, g * g, beta2)
    return -lr * m / xp.sqrt(v + eps), Moments(m, v)


@dataclass(kw_only=True)
class DemonAdam(Policy):
    """DemonSGD's momentum over the root of Adam's v, with no bias correction.

        m ← g + βm, with DemonSGD's β;  v ⇐_β₂ g²
        x ← x − lr·m/√(v + ε)

    Chen et al. 2019, arXiv:1910.04952. ensmallen applies β to x instead of m.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.DemonAdam(total_steps=9)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.0316, 0.0316]
    """

    total_steps: Count
    lr: Rate = 0.001
    momentum: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8

    rule = staticmethod(demon_adam)
