"""Rules that find their own rate from sums over the model: WNGrad, DoG and Prodigy."""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array, Schedule
from .._policy.direct import update_rule
from .._policy.math import StartsAtX, scalar_function, totals
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, Interval, Positive, Rate
from ._moments import corrected_rate, moments, saturated

_larger = scalar_function(max)  # one call, where max itself would record two branches


class WNGradState(NamedTuple):
    growth: float = 0.0


@update_rule
def wngrad(
    x: Array, g: Array, state: WNGradState, t: int,
    *, lr: float, b0: float,
) -> tuple[Array, WNGradState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `WNGrad`."""
    [g_g] = totals(g * g)
    growth = state.growth + lr * lr * g_g / (b0 + state.growth)
    return -lr / (b0 + growth) * g, WNGradState(growth)


@dataclass(kw_only=True)
class WNGrad(Policy):
    """Gradient descent with one rate, which falls while gradients are large.

        b ← b + lr²·‖g‖²/b, from `b0`
        x ← x − lr·g/b

    Wu, Ward and Bottou 2018; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.WNGrad(lr=1, b0=5)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1667, 0.3333]
    """

    lr: Rate = 0.562
    b0: Positive = 1.0

    rule = staticmethod(wngrad)

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        return {"growth": shared["growth"]}


class DoGState(NamedTuple):
    x0: StartsAtX
    distance: float = 0.0
    squares: float = 0.0


@update_rule
def dog(
    x: Array, g: Array, state: DoGState, t: int,
    *, lr: float, initial_distance: float, eps: float,
) -> tuple[Array, DoGState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `DoG`."""
    moved = x - state.x0
    if t == 1:
        g_g, x_x = totals(g * g, x * x)
        distance = initial_distance * (1 + x_x**0.5)
    else:
        g_g, moved_squared = totals(g * g, moved * moved)
        distance = _larger(state.distance, moved_squared**0.5)
    squares = state.squares + g_g
    return -lr * distance / (squares + eps) ** 0.5 * g, DoGState(state.x0, distance, squares)


@dataclass(kw_only=True)
class DoG(Policy):
    """Distance over gradients: SGD whose rate follows how far it has come.

        r ← max(r, ‖x − x₀‖), from initial_distance·(1 + ‖x₀‖);  S ← S + ‖g‖²
        x ← x − lr·r/√(S + ε)·g

    Ivgi, Hinder and Carmon 2023, arXiv:2302.12022; the same numbers as optax.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.DoG(initial_distance=1)).step(x, [3.0, -4.0]).round(4).tolist()
    [-0.6, 0.8]
    """

    lr: Rate = 1.0
    initial_distance: Positive = 1e-6
    eps: Positive = 1e-8

    rule = staticmethod(dog)

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        return {"distance": shared["distance"]}


class ProdigyState(NamedTuple):
    m: Array
    v: Array
    s: Array
    x0: StartsAtX
    distance: float = 0.0
    progress: float = 0.0


@update_rule
def prodigy(
    x: Array, g: Array, state: ProdigyState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, beta3: float | None, d0: float,
    d_coef: float, safeguard_warmup: bool, weight_decay: float,
) -> tuple[Array, ProdigyState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Prodigy`."""
    xp = array_namespace(x)
    beta3 = beta2**0.5 if beta3 is None else beta3
    d = _larger(state.distance, d0)
    rate = corrected_rate(lr * d, t, beta1, beta2)
    m, v = moments(state, d * g, beta1, beta2)
    v = saturated(v)
    s = beta3 * state.s + d * (d if safeguard_warmup else rate) * g
    gain, s_size, s_x = totals(g * (state.x0 - x), xp.abs(s), xp.abs(s * x))
    progress = beta3 * state.progress + d * rate * gain
    rounding = 2 * float(xp.finfo(x.dtype).eps) * s_x  # a shorter step would never move x
    d = _larger(d, d_coef * progress / s_size, rounding / s_size) if s_size else d
    step = -rate * (m / (xp.sqrt(v) + d * eps) + weight_decay * x)
    return step, ProdigyState(m, v, s, state.x0, d, progress)


@dataclass(kw_only=True)
class Prodigy(Policy):
    """Adam whose rate is a growing estimate, d, of the distance to the solution.

        a = lr·d·√(1 − β₂ᵗ)/(1 − β₁ᵗ);  m ⇐_β₁ dg;  v ⇐_β₂ (dg)²
        r ← β₃r + d·a·⟨g, x₀ − x⟩;  s ← β₃s + d·a·g, or d²g with `safeguard_warmup`
        d ← max(d, d_coef·r/‖s‖₁), from `d0`
        x ← x − a·(m/(√v + dε) + weight_decay·x)

    `beta3=None` means √β₂. Mishchenko and Defazio 2023, arXiv:2306.06101; the same numbers as
    optax, but finite after a zero first gradient, and d is raised if it is too small to change x.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Prodigy(d0=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 1.0
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8
    beta3: Annotated[float | Schedule | None, Interval(0, 1, "[)")] = None
    d0: Epsilon = 1e-6
    d_coef: Positive = 1.0
    safeguard_warmup: bool = False

    rule = staticmethod(prodigy)

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        return {"distance": shared["distance"]}
