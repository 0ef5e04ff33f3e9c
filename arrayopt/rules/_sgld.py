"""Stochastic gradient Langevin dynamics."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.noise import noise
from .._policy.policy import Policy
from .._policy.ranges import Rate


class SGLDState(NamedTuple):
    pass


@update_rule
def sgld(
    x: Array, g: Array, state: SGLDState, t: int,
    *, lr: float, temperature: float, seed: int, lr_scale: float | Array = 1.0,
) -> tuple[Array, SGLDState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `SGLD`.

    `lr_scale` is what the caller will multiply the step by. Give each array its own `seed`.
    """
    xp = array_namespace(x)
    scale = xp.ones_like(x) * lr_scale
    spread = (2 * lr * temperature) ** 0.5 / xp.sqrt(xp.where(scale > 0, scale, 1.0))
    return spread * noise(x) - lr * g, state


@dataclass(kw_only=True)
class SGLD(Policy):
    """Gradient steps with noise, which sample from the density exp(−loss/temperature).

        x ← x − lr·g + √(2·lr·temperature)·noise

    The noise is standard normal, and the same for the same `seed`, so give each chain its own.
    `lr_scale` and `x_scale` change an element's rate and not its temperature. The samples' bias
    falls in proportion to `lr`. Welling and Teh 2011, whose ε is 2·lr.

    >>> x = ao.Optimizer(ao.SGLD(lr=0.5)).step(np.zeros(10_000), np.full(10_000, 4.0))
    >>> print(f"{x.mean():.1f} ± {x.std():.1f}")
    -2.0 ± 1.0
    """

    lr: Rate = 0.001
    temperature: Rate = 1.0
    seed: int = 0

    rule = staticmethod(sgld)
    squares_gradient = False
