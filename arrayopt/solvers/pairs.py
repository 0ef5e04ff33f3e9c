"""L-BFGS's estimate of the inverse Hessian, in the compact form of Byrd, Nocedal and Schnabel 1994.

It reads the history twice an iteration, by products with one matrix. The rest is on the host.
"""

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
    kept: int = 0
    """The pairs kept so far, those that were overwritten included."""
    gamma: float = 0.0
    """The inverse curvature that is assumed in all other directions, or 0 before any pair."""
    unit: float = 1.0
    """Multiplies gradients, so that their squares stay in range."""

    @classmethod
    def empty(cls, space: Space, memory: int) -> "Pairs":
        square = memory, memory
        rows = space.zeros(2 * memory, space.size)
        return cls(rows, np.zeros(square), np.zeros(square), np.zeros(memory))

    @property
    def newest(self) -> int:
        """The row for the s of the pair that is being added."""
        return 2 * (self.kept % len(self.sy))

    def cleared(self, unit: float) -> "Pairs":
        """The rows serve again, but each is written before it is read."""
        square = self.yy.shape
        return Pairs(self.rows, np.zeros(square), np.zeros(square), np.zeros(square[0]), unit=unit)

    def with_newest(self, rows: Array, products: Numbers, is_sound: bool) -> "Pairs":
        """From the products of all rows with the newest y. An unsound pair leaves a gap to fill."""
        _, inverse, yy, sy, kept, gamma, unit = self
        i, used = kept % len(sy), len(products) // 2
        # Dropping the oldest pair leaves the rest of the inverse as it is.
        inverse[i] = inverse[:, i] = 0
        if not is_sound:
            return Pairs(rows, inverse, yy, sy, kept, gamma, unit)
        sy[i] = curvature = float(products[2 * i])
        inverse[:used, i] = inverse[:used, :used].dot(products[::2]) / -curvature
        inverse[i, i] = 1 / curvature
        yy[i, :used] = yy[:used, i] = products[1::2]
        return Pairs(rows, inverse, yy, sy, kept + 1, curvature / float(yy[i, i]), unit)

    def descent(self, space: Space, q: Vector, products: Numbers) -> Vector:
        """−H·q, from the products of the rows with q."""
        rows, inverse, yy, sy, _, gamma, _ = self
        if (used := len(products) // 2) < len(sy):
            inverse, yy, sy = inverse[:used, :used], yy[:used, :used], sy[:used]
            rows = rows[: 2 * used, :]
        weights, a = np.empty(2 * used), inverse.dot(products[::2])
        weights[::2] = (gamma * (products[1::2] - yy.dot(a)) - sy * a).dot(inverse)
        weights[1::2] = gamma * a
        direction = space.adopt(weights) @ rows
        direction -= gamma * q
        return direction
