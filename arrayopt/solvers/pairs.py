"""L-BFGS's estimate of the inverse Hessian, in the compact form of Byrd, Nocedal and Schnabel 1994.

An iteration sweeps the history twice, or three times with bounds. The rest is on the host.
"""

import math
from typing import NamedTuple

import numpy as np

from .._arrays.types import Array
from .packing import Vector
from .space import Numbers, Space


class Pairs(NamedTuple):
    """A ring of steps s, and of the changes y in the gradient along them."""

    rows: Array
    """s and y by turns."""
    inverse: Numbers
    """That of the triangular matrix of each s times the y that are no older."""
    yy: Numbers
    sy: Numbers
    with_q: Numbers
    """The rows that are in use, times the present gradient q."""
    kept: int = 0
    """The pairs kept so far, those that were overwritten included."""
    gamma: float = 0.0
    """The inverse curvature that is assumed in all other directions, or 0 before any pair."""
    unit: float = 1.0
    """Multiplies gradients, so that their squares stay in range."""

    @classmethod
    def empty(cls, space: Space, memory: int) -> Pairs:
        return _unused(space.zeros(2 * memory, space.size), 1.0)

    def cleared(self, unit: float) -> Pairs:
        """The rows serve again, but each is written before it is read."""
        return _unused(self.rows, unit)

    @property
    def newest(self) -> int:
        """The row for the s of the pair that is being added."""
        return 2 * (self.kept % len(self.sy))

    def facing(self, space: Space, q: Vector) -> tuple[Pairs, float]:
        """For another gradient, with its square."""
        if not self.kept:
            return self, space.dot(q, q)
        with_q, qq = space.products(_first(self.rows, self.kept), [q], (q, q))
        return self._replace(with_q=with_q), qq

    def learnt(
        self, space: Space, rows: Array, q: Vector, y_is_change: bool
    ) -> tuple[Pairs, float, float, float]:
        """With the pair that `rows` now has in place of the oldest; q·q; ‖s‖; and s·s/s·y.

        If y is the change in q, its products are the changes in q's, which spares a sweep.
        The small matrices change in place, in such a way that a second call gives the same.
        """
        _, inverse, yy, sy, earlier, kept, _, unit = self
        i, used = kept % len(sy), min(kept + 1, len(sy))
        s, y, filled = rows[2 * i, :], rows[2 * i + 1, :], _first(rows, used)
        if y_is_change:
            with_q, qq, ss, *own = space.products(filled, [q], (q, q), (s, s), (s, y), (y, y))
            with_y = with_q.copy()
            with_y[: len(earlier)] -= earlier
            with_y[2 * i], with_y[2 * i + 1] = curvature, square = own
        else:
            with_q, with_y, qq, ss = space.products(filled, [q, y], (q, q), (s, s))
            curvature, square = with_y[2 * i : 2 * i + 2].tolist()
        inverse[i] = inverse[:, i] = 0  # the rest of the inverse does not depend on the oldest pair
        if not (0 < square < math.inf and 0 < curvature / square < math.inf):
            zeros, with_q[2 * i : 2 * i + 2] = space.zeros(space.size), 0  # it may not be finite
            rows = space.with_row(space.with_row(rows, 2 * i, zeros), 2 * i + 1, zeros)
            return self._replace(rows=rows, with_q=with_q[: 2 * kept]), qq, math.sqrt(ss), 0.0
        inverse[:used, i] = inverse[:used, :used].dot(with_y[::2]) / -curvature
        inverse[i, i], sy[i], gamma = 1 / curvature, curvature, curvature / square
        yy[i, :used] = yy[:used, i] = with_y[1::2]
        pairs = Pairs(rows, inverse, yy, sy, with_q, kept + 1, gamma, unit)
        return pairs, qq, math.sqrt(ss), ss / curvature * unit

    def descent(self, space: Space, q: Vector) -> Vector:
        """−H·q."""
        rows, inverse, yy, sy, with_q, used, gamma, _ = self
        if used < len(sy):
            inverse, yy, sy = inverse[:used, :used], yy[:used, :used], sy[:used]
        weights = np.empty(len(with_q))
        weights[1::2] = a = inverse.dot(with_q[::2])
        weights[::2] = (with_q[1::2] - yy.dot(a) - sy * a / gamma).dot(inverse)
        direction = space.combination(weights, _first(rows, used))
        direction -= q
        direction *= gamma
        return direction


def _unused(rows: Array, unit: float) -> Pairs:
    inverse, yy = np.zeros((2, memory := rows.shape[0] // 2, memory))
    return Pairs(rows, inverse, yy, np.zeros(memory), np.zeros(0), unit=unit)


def _first(rows: Array, pairs: int) -> Array:
    return rows if 2 * pairs >= rows.shape[0] else rows[: 2 * pairs, :]
