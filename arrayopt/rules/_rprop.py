"""Rprop."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import follow_rate
from .._policy.policy import Policy
from .._policy.ranges import (
    Interval,
    Rate,
    Tuple,
)

Etas = Annotated[tuple[float, float], Tuple((Interval(0, 1, "()"), Interval(1, math.inf, "()")))]
Sizes = Annotated[tuple[float, float], Tuple((Interval(0, math.inf, "()"),) * 2)]


class RpropState(NamedTuple):
    size: Array
    sign: Array
    first_lr: float = 0.0


@update_rule
def rprop(
    x: Array, g: Array, state: RpropState, t: int,
    *, lr: float, etas: tuple[float, float], step_sizes: tuple[float, float],
) -> tuple[Array, RpropState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Rprop`."""
    xp = array_namespace(x)
    first_lr, ratio = follow_rate(state.first_lr, lr)
    size = xp.where(state.size == 0, first_lr, state.size)  # a row may start late
    sign = xp.sign(g)
    turn = sign * state.sign
    size = xp.where(turn > 0, etas[1] * size, xp.where(turn < 0, etas[0] * size, size))
    size = xp.clip(size, *step_sizes) if first_lr else size
    sign = xp.where(turn < 0, 0.0, sign)
    return -ratio * size * sign, RpropState(size, sign, first_lr)


@dataclass(kw_only=True)
class Rprop(Policy):
    """Uses only signs, with a step size for each element. For full-batch gradients.

        size ← size·etas[1] where g keeps its sign, and size·etas[0] where it turns
        size ← size clipped to `step_sizes`
        x ← x − size·sign(g), except where it turned

    Sizes start at `lr`; a later change of `lr` scales the step in proportion. Riedmiller and Braun
    1993, in the form called iRprop⁻; the same numbers as torch.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Rprop()).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.01, 0.01]
    """

    lr: Rate = 0.01
    etas: Etas = (0.5, 1.2)
    step_sizes: Sizes = (1e-6, 50.0)

    rule = staticmethod(rprop)
    squares_gradient = False

    def check(self) -> None:
        super().check()
        if self.step_sizes[0] > self.step_sizes[1]:
            raise ValueError(f"step_sizes={self.step_sizes!r} must be (least, greatest)")
