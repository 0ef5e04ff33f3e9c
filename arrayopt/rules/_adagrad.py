"""Rules that divide by a sum or an average of squared gradients, with no first moment of Adam's."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, Fraction, NonNegative, Rate
from ._moments import adam_direction, moments, saturated


class SquaresState(NamedTuple):
    v: Array


@update_rule
def adagrad(
    x: Array, g: Array, state: SquaresState, t: int,
    *, lr: float, lr_decay: float, initial_accumulator_value: float, eps: float,
) -> tuple[Array, SquaresState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Adagrad`."""
    xp = array_namespace(x)
    v = saturated(state.v + g * g)
    size = xp.sqrt(initial_accumulator_value + v)
    return -lr / (1 + (t - 1) * lr_decay) * g / (size + eps), SquaresState(v)


@dataclass(kw_only=True)
class Adagrad(Policy):
    """Divides each gradient by the root of the sum of all its squares so far.

        v ← v + g²
        x ← x − lr/(1 + (t − 1)·lr_decay)·g/(√(initial_accumulator_value + v) + ε)

    Duchi, Hazan and Singer 2011; the same numbers as torch.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Adagrad(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.01
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: Epsilon = 1e-10

    rule = staticmethod(adagrad)


@update_rule
def adasqrt(
    x: Array, g: Array, state: SquaresState, t: int,
    *, lr: float, eps: float,
) -> tuple[Array, SquaresState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `AdaSqrt`."""
    v = saturated(state.v + g * g)
    return -lr * t**0.5 * g / (v + eps), SquaresState(v)


@dataclass(kw_only=True)
class AdaSqrt(Policy):
    """Adagrad without its square root, and with a rate that grows to make up for it.

        v ← v + g²
        x ← x − lr·√t·g/(v + ε)

    Small gradients give large steps. Hu, Lin and Tang 2019; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.AdaSqrt(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.05]
    """

    lr: Rate = 0.01
    eps: Epsilon = 1e-8

    rule = staticmethod(adasqrt)


@update_rule
def ftml(
    x: Array, g: Array, state: SquaresState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float,
) -> tuple[Array, SquaresState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `FTML`."""
    v = ema(state.v, g * g, beta2)
    return -lr * (1 - beta1) * adam_direction(g, v, t, beta1, beta2, eps), SquaresState(v)


@dataclass(kw_only=True)
class FTML(Policy):
    """Follow the moving leader.

        v ⇐_β₂ g²
        x ← x − lr·(1 − β₁)/(1 − β₁ᵗ)·g/(√v̂ + ε)

    The paper sets x = −z/d, where d = (1 − β₁ᵗ)(√v̂ + ε)/lr and z ← β₁z + (1 − β₁)g − (d −
    β₁·d_before)·x. Putting the last x into z leaves the line above, which also holds at rate 0.
    Zheng and Kwok 2017; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.FTML(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8

    rule = staticmethod(ftml)


class RMSpropState(NamedTuple):
    v: Array
    m: Array
    velocity: Array


@update_rule
def rmsprop(
    x: Array, g: Array, state: RMSpropState, t: int,
    *, lr: float, rho: float, eps: float, momentum: float, centered: bool,
) -> tuple[Array, RMSpropState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `RMSprop`."""
    xp = array_namespace(x)
    v = ema(state.v, g * g, rho)
    m = ema(state.m, g, rho) if centered else state.m
    direction = g / (xp.sqrt(xp.clip(v - m * m, min=0.0) if centered else v) + eps)
    if momentum == 0:
        return -lr * direction, RMSpropState(v, m, state.velocity)
    velocity = momentum * state.velocity + direction
    return -lr * velocity, RMSpropState(v, m, velocity)


@dataclass(kw_only=True)
class RMSprop(Policy):
    """Divides each gradient by its recent size or, if `centered`, by its recent spread.

        v ⇐_ρ g²;  m ⇐_ρ g
        velocity ← momentum·velocity + g/(√q + ε), with q = v or max(0, v − m²)
        x ← x − lr·velocity

    Tieleman and Hinton 2012; the same numbers as torch, which calls ρ `alpha`.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.RMSprop()).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.01
    rho: Decay = 0.99
    eps: Epsilon = 1e-8
    momentum: Fraction = 0.0
    centered: bool = False

    rule = staticmethod(rmsprop)


class SMORMS3State(NamedTuple):
    m: Array
    v: Array
    memory: Array


@update_rule
def smorms3(
    x: Array, g: Array, state: SMORMS3State, t: int,
    *, lr: float, eps: float,
) -> tuple[Array, SMORMS3State]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `SMORMS3`."""
    xp = array_namespace(x)
    n = state.memory + 1
    m, v = moments(state, g, n / (n + 1), n / (n + 1))
    signal = m * m / (v + eps)
    step = -g * xp.clip(signal, max=lr) / (xp.sqrt(v) + eps)
    return step, SMORMS3State(m, v, n * (1 - signal))


@dataclass(kw_only=True)
class SMORMS3(Policy):
    """RMSprop whose memory and rate follow each element's ratio of signal to noise.

        n = memory + 1;  m ⇐_β g and v ⇐_β g², with β = n/(n + 1)
        q = m²/(v + ε);  memory ← n·(1 − q)
        x ← x − min(q, lr)·g/(√v + ε)

    Funk 2015. ensmallen updates the memory with the capped q, so the two agree only for lr ≥ 1.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.SMORMS3(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1414, 0.1414]
    """

    lr: Rate = 0.001
    eps: Epsilon = 1e-16

    rule = staticmethod(smorms3)
