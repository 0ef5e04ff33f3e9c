"""Rules whose only state is momentum: SGD, QHSGD and Lion."""

from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import ema
from .._policy.policy import Policy
from .._policy.ranges import Decay, Fraction, Rate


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
    is_isotropic = True
    squares_gradient = False

    def check(self) -> None:
        super().check()
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError(
                "nesterov=True needs momentum above 0 and dampening=0, "
                f"not momentum={self.momentum!r} and dampening={self.dampening!r}"
            )


class MomentumState(NamedTuple):
    m: Array


@update_rule
def qhsgd(
    x: Array, g: Array, state: MomentumState, t: int,
    *, lr: float, momentum: float, nu: float,
) -> tuple[Array, MomentumState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `QHSGD`."""
    m = ema(state.m, g, momentum)
    return -lr * ema(m, g, nu), MomentumState(m)


@dataclass(kw_only=True)
class QHSGD(Policy):
    """Quasi-hyperbolic momentum: a mix of the gradient and its average.

        m ⇐_momentum g
        x ← x − lr·((1 − ν)g + νm)

    Ma and Yarats 2018, arXiv:1810.06801; the same numbers as ensmallen.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.QHSGD(lr=1, momentum=0.5, nu=0.5)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.75, 1.5]
    """

    lr: Rate = 0.01
    momentum: Decay = 0.999
    nu: Fraction = 0.7

    rule = staticmethod(qhsgd)
    squares_gradient = False


@update_rule
def lion(
    x: Array, g: Array, state: MomentumState, t: int,
    *, lr: float, beta1: float, beta2: float,
) -> tuple[Array, MomentumState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Lion`."""
    xp = array_namespace(x)
    return -lr * xp.sign(ema(state.m, g, beta1)), MomentumState(ema(state.m, g, beta2))


@dataclass(kw_only=True)
class Lion(Policy):
    """Steps by the sign of the momentum, so every element moves by `lr`.

        x ← x − lr·sign(β₁m + (1 − β₁)g)
        m ⇐_β₂ g

    Chen et al. 2023, arXiv:2302.06675; the same numbers as optax.

    >>> x = np.zeros(2)
    >>> ao.Optimizer(ao.Lion(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [-0.1, 0.1]
    """

    lr: Rate = 0.0001
    beta1: Decay = 0.9
    beta2: Decay = 0.99
    weight_decay: Rate = 0.001
    decoupled_weight_decay: bool = True

    rule = staticmethod(lion)
    squares_gradient = False
