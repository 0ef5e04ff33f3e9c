"""What Adam's many relatives share."""

from typing import Any, NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.math import ema


class Moments(NamedTuple):
    m: Array
    v: Array


def moments(state: Any, g: Array, beta1: float, beta2: float) -> Moments:
    """The next `state.m` and `state.v`."""
    return Moments(ema(state.m, g, beta1), ema(state.v, g * g, beta2))


def saturated(v: Array) -> Array:
    """For a v that can outgrow g²: at infinity it would freeze its element for good."""
    xp = array_namespace(v)
    largest = float(xp.finfo(v.dtype).max)
    return xp.where(v > largest, largest, v)


def root_mean_square(v: Array, t: int, beta2: float, eps_root: float = 0) -> Array:
    """√(v̂ + eps_root)."""
    xp, correction = array_namespace(v), 1 - beta2**t
    if eps_root:
        v = v + eps_root * correction
    return xp.sqrt(v) * correction**-0.5


def adam_direction(
    m: Array, v: Array, t: int, beta1: float, beta2: float, eps: float,
    eps_root: float = 0, *, times: float = 1,
) -> Array:  # fmt: skip
    """times·m̂/(√(v̂ + eps_root) + ε). A factor given here costs no work for each element."""
    return times / (1 - beta1**t) * m / (root_mean_square(v, t, beta2, eps_root) + eps)


def corrected_rate(lr: float, t: int, beta1: float, beta2: float) -> float:
    """lr·√(1 − β₂ᵗ)/(1 − β₁ᵗ), for rules that correct the rate and not the moments."""
    return lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t)  # type: ignore[no-any-return]
