"""Adam, AMSGrad and AdamW."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import shrink
from .._policy.policy import Policy
from .._policy.ranges import Decay, Epsilon, Rate
from ._moments import adam_direction, moments


class AdamState(NamedTuple):
    m: Array
    v: Array
    v_max: Array


@update_rule
def adam(
    x: Array, g: Array, state: AdamState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, amsgrad: bool,
) -> tuple[Array, AdamState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Adam`."""
    xp = array_namespace(x)
    m, v = moments(state, g, beta1, beta2)
    v_max = xp.maximum(state.v_max, v) if amsgrad else state.v_max
    step = adam_direction(m, v_max if amsgrad else v, t, beta1, beta2, eps, times=-lr)
    return step, AdamState(m, v, v_max)


@update_rule
def adamw(
    x: Array, g: Array, state: AdamState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, amsgrad: bool, weight_decay: float,
) -> tuple[Array, AdamState]:  # fmt: skip
    """Return the step to add to `x`, decay included, and the next state. See `AdamW`."""
    step, state = adam(x, g, state, t, lr=lr, beta1=beta1, beta2=beta2, eps=eps, amsgrad=amsgrad)
    return shrink(step, x, lr, weight_decay), state


@dataclass(kw_only=True)
class Adam(Policy):
    """Momentum divided by the gradient's recent size, both corrected for starting at zero.

        m ← β₁m + (1 − β₁)g
        v ← β₂v + (1 − β₂)g²
        x ← x − lr·(m/(1 − β₁ᵗ))/(√(v/(1 − β₂ᵗ)) + ε)

    With `amsgrad`, v_max ← max(v_max, v) takes the place of v in the last line.
    Kingma and Ba 2014, arXiv:1412.6980; the same numbers as torch.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Adam(lr=0.1)).step(x, np.array([1.0, -2.0])).round(5)
    array([-0.1,  0.1])
    """

    lr: Rate = 0.001
    beta1: Decay = 0.9
    beta2: Decay = 0.999
    eps: Epsilon = 1e-8
    amsgrad: bool = False

    rule = staticmethod(adam)


@dataclass(kw_only=True)
class AdamW(Adam):
    """Adam with decoupled weight decay: each step also takes lr·weight_decay·x from x.

    Loshchilov and Hutter 2017, arXiv:1711.05101; the same numbers as torch.

    >>> x = np.ones(2)
    >>> ao.Optimizer(ao.AdamW(lr=0.1)).step(x, np.array([1.0, 0.0])).round(5)
    array([0.899, 0.999])
    """

    weight_decay: Rate = 0.01
    decoupled_weight_decay: bool = True
