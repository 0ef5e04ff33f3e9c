"""Adam with another numerator: QHAdam, OptimisticAdam, Adan and AdEMAMix."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, Fraction, NonNegative, Rate
from ._moments import Moments, adam_direction, moments, root_mean_square, saturated


@update_rule
def qhadam(
    x: Array, g: Array, state: Moments, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, nu1: float, nu2: float,
) -> tuple[Array, Moments]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `QHAdam`."""
    xp = array_namespace(x)
    m, v = state = moments(state, g, beta1, beta2)
    size = xp.sqrt(ema(v / (1 - beta2**t), g * g, nu2))
    return -lr * ema(m / (1 - beta1**t), g, nu1) / (size + eps), state


@dataclass(kw_only=True)
class QHAdam(Policy):
    """Quasi-hyperbolic Adam: each moment is mixed with the gradient itself.

        m ⇐_β₁ g;  v ⇐_β₂ g²
        x ← x − lr·((1 − ν₁)g + ν₁m̂)/(√((1 − ν₂)g² + ν₂v̂) + ε)

    Ma and Yarats 2018, arXiv:1810.06801; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.QHAdam(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8
    nu1: Fraction = 0.7
    nu2: Fraction = 1.0

    rule = staticmethod(qhadam)


class OptimisticAdamState(NamedTuple):
    m: Array
    v: Array
    direction: Array


@update_rule
def optimistic_adam(
    x: Array, g: Array, state: OptimisticAdamState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float,
) -> tuple[Array, OptimisticAdamState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `OptimisticAdam`."""
    m, v = moments(state, g, beta1, beta2)
    direction = adam_direction(m, v, t, beta1, beta2, eps)
    return -lr * (2 * direction - state.direction), OptimisticAdamState(m, v, direction)


@dataclass(kw_only=True)
class OptimisticAdam(Policy):
    """Adam that anticipates its next direction, which damps the cycling of min-max games.

        m ⇐_β₁ g;  v ⇐_β₂ g²;  dₜ = m̂/(√v̂ + ε)
        x ← x − lr·(2dₜ − dₜ₋₁)

    Daskalakis et al. 2017, arXiv:1711.00141; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.OptimisticAdam(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.2, 0.2]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8

    rule = staticmethod(optimistic_adam)


class AdanState(NamedTuple):
    m: Array
    u: Array
    v: Array
    previous: Array


@update_rule
def adan(
    x: Array, g: Array, state: AdanState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, beta3: float, eps_root: float,
    weight_decay: float,
) -> tuple[Array, AdanState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Adan`."""
    xp = array_namespace(x)
    change = (t > 1) * (g - state.previous)
    ahead = g + beta2 * change
    m, u = ema(state.m, g, beta1), ema(state.u, change, beta2)
    v = saturated(ema(state.v, ahead * ahead, beta3))
    push = 1 / (1 - beta1**t) * m + beta2 / (1 - beta2**t) * u
    direction = push / (root_mean_square(v, t, beta3, eps_root) + eps) + weight_decay * x
    return -lr / (1 + lr * weight_decay) * direction, AdanState(m, u, v, xp.asarray(g, copy=True))


@dataclass(kw_only=True)
class Adan(Policy):
    """Adaptive Nesterov momentum, from the differences between gradients.

        δ = gₜ − gₜ₋₁, or 0 at first;  m ⇐_β₁ g;  u ⇐_β₂ δ;  v ⇐_β₃ (g + β₂δ)²
        d = (m̂ + β₂u/(1 − β₂ᵗ))/(√(v/(1 − β₃ᵗ) + eps_root) + ε)
        x ← (x − lr·d)/(1 + lr·weight_decay)

    Xie et al. 2022, arXiv:2208.06677. optax weights δ by 1 − β₂ and subtracts the decay, so the two
    agree only at `beta2=0.5` without decay.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Adan(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.98
    beta2: Decay = 0.92
    eps: Epsilon = 1e-8
    beta3: Decay = 0.99
    eps_root: NonNegative = 1e-8

    rule = staticmethod(adan)


class AdEMAMixState(NamedTuple):
    m: Array
    v: Array
    u: Array


@update_rule
def ademamix(
    x: Array, g: Array, state: AdEMAMixState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, beta3: float, alpha: float,
    eps_root: float,
) -> tuple[Array, AdEMAMixState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `AdEMAMix`."""
    m, v = moments(state, g, beta1, beta2)
    u = ema(state.u, g, beta3)
    mixed = m + alpha * (1 - beta1**t) * u
    return -lr * adam_direction(mixed, v, t, beta1, beta2, eps, eps_root), AdEMAMixState(m, v, u)


@dataclass(kw_only=True)
class AdEMAMix(Policy):
    """Adam with a second, much slower, average of the gradient.

        m ⇐_β₁ g;  v ⇐_β₂ g²;  u ⇐_β₃ g
        x ← x − lr·(m̂ + α·u)/(√(v̂ + eps_root) + ε)

    Pagliardini et al. 2024, arXiv:2409.03137; the same numbers as optax.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.AdEMAMix(lr=0.1, beta3=0.9)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.15, 0.15]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8
    beta3: Decay = 0.9999
    alpha: NonNegative = 5.0
    eps_root: NonNegative = 0.0
    decoupled_weight_decay: bool = True

    rule = staticmethod(ademamix)
