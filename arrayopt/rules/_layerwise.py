"""Rules that scale the step of each array by its norms: LAMB, LARS and NovoGrad."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import PerArray, ema, norm
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, NonNegative, Positive, Rate
from ._moments import Moments, adam_direction, moments
from ._sgd import SGDState


def _trust(x_norm: Array, norm: Array, coefficient: float, padding: Array) -> Array:
    """coefficient·x_norm/(norm + padding), or 1 if either norm is zero."""
    xp, is_zero = array_namespace(x_norm), (x_norm == 0) | (norm == 0)
    return xp.where(is_zero, 1.0, coefficient * x_norm / xp.where(is_zero, 1.0, norm + padding))


@update_rule
def lamb(
    x: Array, g: Array, state: Moments, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, eps_root: float, weight_decay: float,
) -> tuple[Array, Moments]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `LAMB`."""
    m, v = state = moments(state, g, beta1, beta2)
    d = adam_direction(m, v, t, beta1, beta2, eps, eps_root) + weight_decay * x
    return -lr * _trust(norm(x), norm(d), 1, 0) * d, state


@dataclass(kw_only=True)
class LAMB(Policy):
    """Adam whose step for each array has `lr` times that array's norm.

        m ⇐_β₁ g;  v ⇐_β₂ g²;  d = m̂/(√(v̂ + eps_root) + ε) + weight_decay·x
        x ← x − lr·(‖x‖/‖d‖)·d, with 1 for the ratio if either norm is 0

    You et al. 2019, arXiv:1904.00962; the same numbers as optax.

    >>> x = np.full(2, 2.0)
    >>> ao.Optimizer(ao.LAMB(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [1.8, 2.2]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-6
    eps_root: NonNegative = 0.0

    rule = staticmethod(lamb)


@update_rule
def lars(
    x: Array, g: Array, state: SGDState, t: int,
    *, lr: float, momentum: float, nesterov: bool, trust_coefficient: float, eps: float,
    weight_decay: float,
) -> tuple[Array, SGDState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `LARS`."""
    x_norm = norm(x)
    trust = _trust(x_norm, norm(g), trust_coefficient, weight_decay * x_norm + eps)
    push = lr * trust * (g + weight_decay * x)
    velocity = momentum * state.velocity + push
    return -(push + momentum * velocity if nesterov else velocity), SGDState(velocity)


@dataclass(kw_only=True)
class LARS(Policy):
    """Momentum SGD whose rate for each array follows that array's norm.

        r = trust_coefficient·‖x‖/(‖g‖ + weight_decay·‖x‖ + ε), or 1 if ‖x‖ or ‖g‖ is 0
        e = lr·r·(g + weight_decay·x);  velocity ← momentum·velocity + e
        x ← x − velocity, or with `nesterov`, x − e − momentum·velocity

    You, Gitman and Ginsburg 2017, arXiv:1708.03888. optax divides by the norm of g +
    weight_decay·x, so the two agree only without decay.

    >>> x = np.array([2.0, 1.0])
    >>> ao.Optimizer(ao.LARS()).step(x, [1.0, -2.0]).round(4).tolist()
    [1.999, 1.002]
    """

    lr: Rate = 1.0
    momentum: Decay = 0.9
    nesterov: bool = False
    trust_coefficient: Positive = 0.001
    eps: NonNegative = 0.0

    rule = staticmethod(lars)


class NovoGradState(NamedTuple):
    m: Array
    v: PerArray


@update_rule
def novograd(
    x: Array, g: Array, state: NovoGradState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, eps_root: float, weight_decay: float,
) -> tuple[Array, NovoGradState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `NovoGrad`."""
    xp = array_namespace(x)
    v = ema(state.v, xp.square(norm(g)), beta2 * (t > 1))
    m = beta1 * state.m + g / (xp.sqrt(v + eps_root) + eps) + weight_decay * x
    return -lr * m, NovoGradState(m, v)


@dataclass(kw_only=True)
class NovoGrad(Policy):
    """Momentum of gradients that are each divided by their array's recent norm.

        v ⇐_β₂ ‖g‖², starting at the first;  m ← β₁m + g/(√(v + eps_root) + ε) + weight_decay·x
        x ← x − lr·m

    v is one number for each array. Ginsburg et al. 2019, arXiv:1905.11286; the same numbers as
    optax.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.NovoGrad(lr=1)).step(x, [3.0, -4.0]).round(4).tolist()
    [-0.6, 0.8]
    """

    lr: Rate = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.25
    eps: Epsilon = 1e-6
    eps_root: NonNegative = 0.0

    rule = staticmethod(novograd)
