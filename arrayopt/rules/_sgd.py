"""Stochastic gradient descent."""

from dataclasses import dataclass
from typing import NamedTuple

from .._math import update_rule
from .._policy import Policy
from .._ranges import Fraction, Rate
from .._typing import Array


class SGDState(NamedTuple):
    velocity: Array


@update_rule
def sgd(
    x: Array, g: Array, state: SGDState, t: int,
    *, lr: float, momentum: float, dampening: float, nesterov: bool,
) -> tuple[Array, SGDState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `SGD`."""
    if momentum == 0:
        return -lr * g, state
    velocity = momentum * state.velocity + (1 if t == 1 else 1 - dampening) * g
    direction = g + momentum * velocity if nesterov else velocity
    return -lr * direction, SGDState(velocity)


@dataclass(kw_only=True)
class SGD(Policy):
    """Gradient descent, with optional heavy-ball or Nesterov momentum μ.

        velocity ← μ·velocity + (1 − dampening)g
        x ← x − lr·velocity, or with `nesterov`, x − lr·(g + μ·velocity)

    The first step, and any step without momentum, ignores `dampening`. The same numbers as torch.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.SGD(lr=0.1)).step(x, np.array([1.0, -2.0]))
    array([-0.1,  0.2])
    """

    lr: Rate = 0.001
    momentum: Fraction = 0.0
    dampening: Fraction = 0.0
    nesterov: bool = False

    rule = staticmethod(sgd)
    squares_gradient = False

    def check(self) -> None:
        super().check()
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError(
                "nesterov=True needs momentum above 0 and dampening=0, "
                f"not momentum={self.momentum!r} and dampening={self.dampening!r}"
            )
