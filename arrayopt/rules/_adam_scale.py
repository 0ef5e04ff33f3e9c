"""Adam with another denominator: RAdam, AdaBelief and Yogi."""

from dataclasses import dataclass

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, NonNegative, Rate
from ._moments import Moments, adam_direction, moments, saturated


@update_rule
def radam(
    x: Array, g: Array, state: Moments, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float,
) -> tuple[Array, Moments]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `RAdam`."""
    m, v = state = moments(state, g, beta1, beta2)
    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * t * beta2**t / (1 - beta2**t)
    if rho <= 5:
        return -lr / (1 - beta1**t) * m, state
    r = ((rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)) ** 0.5
    return -lr * r * adam_direction(m, v, t, beta1, beta2, eps / (1 - beta2**t) ** 0.5), state


@dataclass(kw_only=True)
class RAdam(Policy):
    """Rectified Adam: momentum alone until v can be trusted, and a warm-up after that.

        m ⇐_β₁ g;  v ⇐_β₂ g²;  ρ∞ = 2/(1 − β₂) − 1;  ρ = ρ∞ − 2tβ₂ᵗ/(1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2)ρ∞/((ρ∞ − 4)(ρ∞ − 2)ρ))
        x ← x − lr·m̂·r·√(1 − β₂ᵗ)/(√v + ε) if ρ > 5, and x − lr·m̂ otherwise

    Liu et al. 2019, arXiv:1908.03265; the same numbers as torch.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.RAdam(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.2]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8

    rule = staticmethod(radam)


@update_rule
def adabelief(
    x: Array, g: Array, state: Moments, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, eps_root: float, nesterov: bool,
) -> tuple[Array, Moments]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `AdaBelief`."""
    m = ema(state.m, g, beta1)
    v = saturated(ema(state.v, (g - m) * (g - m), beta2) + eps_root)
    ahead = ema((1 - beta1**t) / (1 - beta1 ** (t + 1)) * m, g, beta1) if nesterov else m
    return -lr * adam_direction(ahead, v, t, beta1, beta2, eps), Moments(m, v)


@dataclass(kw_only=True)
class AdaBelief(Policy):
    """Adam that divides by the gradient's spread about its average, not by its size.

        m ⇐_β₁ g;  v ← β₂v + (1 − β₂)(g − m)² + eps_root
        x ← x − lr·m̂/(√v̂ + ε)

    With `nesterov`, β₁m/(1 − β₁ᵗ⁺¹) + (1 − β₁)g/(1 − β₁ᵗ) takes the place of m̂. Zhuang et al.
    2020, arXiv:2010.07468; the same numbers as optax.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.AdaBelief(lr=0.09)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-16
    eps_root: NonNegative = 1e-16
    nesterov: bool = False
    decoupled_weight_decay: bool = True

    rule = staticmethod(adabelief)


@update_rule
def yogi(
    x: Array, g: Array, state: Moments, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, eps_root: float,
    initial_accumulator_value: float,
) -> tuple[Array, Moments]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Yogi`."""
    xp = array_namespace(x)
    m = ema(state.m, g, beta1)
    v = xp.where(state.v == 0, initial_accumulator_value + state.v, state.v)  # a row may start late
    v = v - (1 - beta2) * xp.sign(v - g * g) * (g * g)
    return -lr * adam_direction(m, v, t, beta1, beta2, eps, eps_root), Moments(m, v)


@dataclass(kw_only=True)
class Yogi(Policy):
    """Adam whose v changes by addition, so that the rate cannot rise quickly.

        m ⇐_β₁ g;  v ← v − (1 − β₂)·sign(v − g²)·g², from `initial_accumulator_value`
        x ← x − lr·m̂/(√(v̂ + eps_root) + ε)

    Zaheer et al. 2018; the same numbers as optax's `scale_by_yogi` with m starting at zero.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Yogi(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.0999, 0.0999]
    """

    lr: Rate = 0.01
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 0.001
    eps_root: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 1e-6

    rule = staticmethod(yogi)
