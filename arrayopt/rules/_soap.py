"""SOAP: Adam in the eigenbases of Shampoo's preconditioner."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from array_api_compat import array_namespace, device

from .._arrays.types import Array
from .._policy.direct import update_rule
from .._policy.math import Summary, array_function, ema, takes_stacks
from .._policy.policy import Policy
from .._policy.ranges import Count, Decay, Epsilon, Rate
from ._moments import corrected_rate


class SOAPState(NamedTuple):
    m: Summary
    v: Summary
    left: Summary
    left_basis: Summary
    right: Summary
    right_basis: Summary


class Side(NamedTuple):
    """The mean of GGᵀ, and its eigenvectors. A side that is not rotated has one zero for each."""

    gram: Array
    basis: Array

    @classmethod
    def first(cls, g: Array, beta: float, is_rotated: bool) -> Side:
        xp = array_namespace(g)
        if not is_rotated:
            return cls(*[xp.zeros(g.shape[:-2], dtype=g.dtype, device=device(g))] * 2)
        gram = (1 - beta) * (g @ g.mT)
        _, basis = xp.linalg.eigh(xp.where(xp.isfinite(gram), gram, 0.0))
        return cls(gram, xp.asarray(xp.flip(basis, axis=-1), copy=True))

    @property
    def is_rotated(self) -> bool:
        return bool(self.basis.ndim > 1)

    def into(self, a: Array) -> Array:
        return self.basis.mT @ a if self.is_rotated else a

    def back(self, a: Array) -> Array:
        return self.basis @ a if self.is_rotated else a

    def seen(self, g: Array, beta: float) -> Side:
        return Side(ema(self.gram, g @ g.mT, beta), self.basis) if self.is_rotated else self

    def refined(self, m: Array, v: Array) -> tuple[Side, Array, Array]:
        """One step of power iteration. The rows of m are turned with it, and those of v sorted."""
        if not self.is_rotated:
            return self, m, v
        xp, image = array_namespace(m), self.gram @ self.basis
        order = xp.argsort(-xp.sum(self.basis * image, axis=-2), axis=-1)[..., None]

        def ordered(rows: Array) -> Array:
            return xp.take_along_axis(rows, xp.broadcast_to(order, rows.shape), axis=-2)

        new = Side(self.gram, xp.linalg.qr(ordered(image.mT).mT)[0])
        return new, new.into(self.back(m)), ordered(v)


@array_function
@takes_stacks
def rotated_adam(
    g: Array, m: Summary, v: Summary,
    left_gram: Summary, left_basis: Summary, right_gram: Summary, right_basis: Summary,
    t: int, beta1: float, beta2: float, eps: float, period: int, longest: int,
    stacked: bool = False,
) -> tuple[Array, Summary, Summary, Summary, Summary, Summary, Summary]:  # fmt: skip
    """Return the direction, and the next state."""
    xp, shape = array_namespace(g), g.shape
    rows, columns = math.prod(shape[stacked : stacked + 1]), math.prod(shape[stacked + 1 :])
    g = xp.reshape(g, (*shape[:stacked], rows, columns))
    if t == 1:
        zeros, is_matrix = xp.zeros_like(g), len(shape) - stacked > 1 and rows * columns > 0
        left = Side.first(g, beta2, is_matrix and rows <= longest)
        right = Side.first(g.mT, beta2, is_matrix and columns <= longest)
        return xp.reshape(zeros, shape), zeros, zeros, *left, *right
    left, right = Side(left_gram, left_basis), Side(right_gram, right_basis)
    rotated = left.into(right.into(g.mT).mT)
    m, v = ema(m, rotated, beta1), ema(v, rotated * rotated, beta2)
    direction = left.back(right.back((m / (xp.sqrt(v) + eps)).mT).mT)
    left, right = left.seen(g, beta2), right.seen(g.mT, beta2)
    if (t - 1) % period == 0:
        left, m, v = left.refined(m, v)
        right, m, v = right.refined(m.mT, v.mT)
        m, v = m.mT, v.mT
    return xp.reshape(direction, shape), m, v, *left, *right


@update_rule
def soap(
    x: Array, g: Array, state: SOAPState, t: int,
    *, lr: float, beta1: float, beta2: float, eps: float, precondition_frequency: int,
    max_precondition_dim: int,
) -> tuple[Array, SOAPState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `SOAP`."""
    direction, *following = rotated_adam(
        g, *state, t, beta1, beta2, eps, precondition_frequency, max_precondition_dim
    )
    return -corrected_rate(lr, max(t - 1, 1), beta1, beta2) * direction, SOAPState(*following)


@dataclass(kw_only=True)
class SOAP(Policy):
    """Adam on each matrix in the eigenbases of its gradients, where their entries are decoupled.

        G′ = PᵀGQ;  m ⇐_β₁ G′;  v ⇐_β₂ G′²
        x ← x − lr·√(1 − β₂ⁿ)/(1 − β₁ⁿ)·P(m/(√v + ε))Qᵀ, where n = t − 1
        L ⇐_β₂ GGᵀ;  R ⇐_β₂ GᵀG

    P and Q hold the eigenvectors of L and R. The first gradient only sets them, and one step of
    power iteration refines them every `precondition_frequency` steps. Vectors, and sides longer
    than `max_precondition_dim`, are not rotated, which leaves Adam. An array with more axes is a
    matrix with a row for each entry of its first. Vyas et al. 2024, arXiv:2409.11321; the same
    numbers on matrices as pytorch_optimizer, which decays x after the step and not with it.

    >>> x, opt = np.zeros((1, 2)), ao.Optimizer(ao.SOAP(lr=1))
    >>> opt.step(x, [[3.0, 4.0]]).tolist()
    [[0.0, 0.0]]
    >>> opt.step(x, [[3.0, -4.0]]).round(4).tolist()
    [[-0.2, 1.4]]
    """

    lr: Rate = 0.003
    beta1: Decay = 0.95
    beta2: Decay = 0.95
    eps: Epsilon = 1e-8
    precondition_frequency: Count = 10
    max_precondition_dim: Count = 2048
    weight_decay: Rate = 0.01
    decoupled_weight_decay: bool = True

    rule = staticmethod(soap)
