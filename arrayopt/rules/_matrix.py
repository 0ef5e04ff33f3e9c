"""Rules that treat a parameter as a matrix: Adafactor and Muon."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from array_api_compat import array_namespace, device

from .._arrays.fields import Outer
from .._arrays.types import Array, Schedule
from .._policy.direct import update_rule
from .._policy.math import Summary, array_function, ema, norm, rms, takes_stacks
from .._policy.policy import Policy
from .._policy.ranges import (
    Count,
    Decay,
    Epsilon,
    Interval,
    Rate,
    Tuple,
)
from ._sgd import MomentumState

_ANY, _POSITIVE = Interval(-math.inf, math.inf, "()"), Interval(0, math.inf, "()")
Epsilons = Annotated[tuple[float | None, float], Tuple((_POSITIVE, _POSITIVE), optional=(0,))]
Coefficients = Annotated[tuple[float, float, float], Tuple((_ANY,) * 3)]

SHORTEST_ROW_TO_SUM = 128
"""Sums along shorter rows are slow. Products are not, but wake BLAS threads that hold ours up."""


class AdafactorState(NamedTuple):
    rows: Summary
    columns: Summary


@array_function
@takes_stacks
def factored_scale(
    squares: Array,
    rows: Summary,
    columns: Summary,
    beta: float,
    least: float,
    tiny: float,
    stacked: bool = False,
) -> tuple[Outer, Summary, Summary]:
    """Return 1/√V, where V estimates the mean of g², and the next state.

    The roots are taken of the factors, so that no pass over the elements needs one.
    """
    xp = array_namespace(squares)
    if stacked:  # a fresh state is one number for each leaf
        rows = xp.reshape(rows, rows.shape + (1,) * (squares.ndim - rows.ndim))
    if squares.ndim - stacked < 2:
        rows = ema(rows, squares, beta)
        return Outer(1 / xp.sqrt(rows + tiny), 1.0), rows, columns
    if stacked:
        columns = xp.reshape(columns, columns.shape + (1,) * (squares.ndim - columns.ndim))
    height, width = squares.shape[-2:]
    across, down = (
        xp.full((1, length), 1 / (length or 1), dtype=squares.dtype, device=device(squares))
        for length in (width, height)
    )
    if width < SHORTEST_ROW_TO_SUM:
        of_rows, of_columns = squares @ across.mT, down @ squares
    else:
        of_rows = xp.vecdot(squares, across)[..., None]
        of_columns = xp.sum(squares, axis=-2, keepdims=True) / (height or 1)
    rows, columns = ema(rows, of_rows, beta), ema(columns, of_columns, beta)
    mean = down @ rows
    by_row = rows / xp.where(mean < least, least, mean)
    return Outer(1 / xp.sqrt(by_row + tiny), 1 / xp.sqrt(columns + tiny)), rows, columns


@update_rule
def adafactor(
    x: Array, g: Array, state: AdafactorState, t: int,
    *, lr: float, beta2_decay: float, eps: tuple[float | None, float], d: float,
) -> tuple[Array, AdafactorState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Adafactor`."""
    xp = array_namespace(x)
    limits = xp.finfo(x.dtype)
    least, tiny = float(limits.eps) if eps[0] is None else eps[0], float(limits.smallest_normal)
    scale, rows, columns = factored_scale(
        g * g, state.rows, state.columns, 1 - t**beta2_decay, least, tiny
    )
    largest = max(least * least, tiny) ** -0.5
    direction = g * xp.clip(scale, max=largest)
    rate = min(lr, t**-0.5) * xp.clip(rms(x), min=eps[1]) / xp.clip(rms(direction) / d, min=1.0)
    return -rate * direction, AdafactorState(rows, columns)


@dataclass(kw_only=True)
class Adafactor(Policy):
    """RMSprop that keeps a matrix's mean squares as a row and a column, with relative steps.

        β = 1 − t^beta2_decay;  R ⇐_β the row means of g²;  C ⇐_β its column means
        V = R·Cᵀ/max(mean R, ε₁);  U = g/√max(V, ε₁²)
        x ← x − min(lr, 1/√t)·max(ε₂, RMS(x))·U/max(1, RMS(U)/d)

    The last two axes are the matrix; an array with fewer keeps a full V, in `rows`. ε₁ = None means
    the dtype's machine epsilon. Shazeer and Stern 2018, arXiv:1804.04235; the same numbers as
    torch.

    >>> x = np.full(2, 2.0)
    >>> ao.Optimizer(ao.Adafactor(lr=0.1)).step(x, [1.0, -2.0]).round(4).tolist()
    [1.8, 2.2]
    """

    lr: Rate = 0.01
    beta2_decay: Annotated[float | Schedule, Interval(-math.inf, 0, "(]")] = -0.8
    eps: Epsilons = (None, 0.001)
    d: Annotated[float | Schedule, Interval(1, math.inf, "[)")] = 1.0
    decoupled_weight_decay: bool = True

    rule = staticmethod(adafactor)


@array_function
@takes_stacks
def orthogonalised(
    matrix: Array,
    steps: int,
    a: float,
    b: float,
    c: float,
    scaling: str | None,
    stacked: bool = False,
) -> Array:
    """Push the singular values of a matrix, none above 1, towards 1, and scale it by its shape."""
    if matrix.ndim - stacked < 2:
        raise ValueError(
            "Muon steps only matrices and filters; give it those, and another rule the rest, as in "
            "AdamW(groups={'*/weight': Muon()})"
        )
    xp, shape = array_namespace(matrix), matrix.shape
    rows, columns = shape[stacked], math.prod(shape[stacked + 1 :])
    matrix = xp.reshape(matrix, (*shape[:stacked], rows, columns))
    wide = matrix.mT if rows > columns else matrix
    identity = xp.eye(wide.shape[-2], dtype=wide.dtype, device=device(wide))
    diagonal = a * identity
    for _ in range(steps):
        gram = wide @ wide.mT
        wide = (diagonal + b * gram + c * (gram @ gram.mT)) @ wide
    if scaling == "match_rms_adamw":
        scale = 0.2 * math.sqrt(max(rows, columns))
    else:
        scale = math.sqrt(max(1, rows / max(1, columns)))
    return xp.reshape(scale * (wide.mT if rows > columns else wide), shape)


@update_rule
def muon(
    x: Array, g: Array, state: MomentumState, t: int,
    *, lr: float, momentum: float, nesterov: bool, ns_coefficients: tuple[float, float, float],
    ns_steps: int, eps: float, adjust_lr_fn: str | None,
) -> tuple[Array, MomentumState]:  # fmt: skip
    """Return the step to add to `x`, and the next state. See `Muon`."""
    xp = array_namespace(x)
    m = ema(state.m, g, momentum)
    ahead = ema(m, g, momentum) if nesterov else m
    unit = ahead / xp.clip(norm(ahead), min=eps)
    return -lr * orthogonalised(unit, ns_steps, *ns_coefficients, adjust_lr_fn), MomentumState(m)


@dataclass(kw_only=True)
class Muon(Policy):
    """Momentum made nearly orthogonal by Newton–Schulz steps. For matrices and filters.

        m ⇐_μ g;  X = μm + (1 − μ)g, or m without `nesterov`;  X ← X/max(‖X‖, ε)
        `ns_steps` times, with A = XXᵀ:  X ← aX + (bA + cA²)X
        x ← x − lr·k·X

    (a, b, c) are `ns_coefficients`. k is √max(1, rows/columns), or 0.2·√max(rows, columns) for
    "match_rms_adamw". An array with more axes is a matrix with a row for each entry of its first.
    Jordan et al. 2024; torch's steps, in the precision of the state where torch uses bfloat16.

    >>> x = np.zeros((1, 2))
    >>> ao.Optimizer(ao.Muon(lr=1)).step(x, [[3.0, -4.0]]).round(4).tolist()
    [[-0.4179, 0.5571]]
    """

    lr: Rate = 0.001
    momentum: Decay = 0.95
    nesterov: bool = True
    ns_coefficients: Coefficients = (3.4445, -4.775, 2.0315)
    ns_steps: Count = 5
    eps: Epsilon = 1e-7
    adjust_lr_fn: Literal["original", "match_rms_adamw", None] = None
    weight_decay: Rate = 0.1
    decoupled_weight_decay: bool = True

    rule = staticmethod(muon)
