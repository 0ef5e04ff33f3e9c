"""Arithmetic on a model's vectors. Sums span the ranks of a sharded model."""

import math
from collections.abc import Collection
from functools import reduce
from operator import add
from typing import Any

import numpy as np

from .._arrays.leaves import Model
from .._arrays.libraries import NUMPY
from .._arrays.types import Array
from .._policy.settings import Settings
from .._step.team import Team
from .packing import Packing, Vector

type Numbers = np.ndarray[Any, np.dtype[np.float64]]
"""A few, on the host."""
type Pair = tuple[Vector, Vector]


class Space(Packing):
    """For any array library. Each method that returns numbers waits for a device once."""

    def __init__(self, model: Model, settings: Settings, team: Team, idle: Collection[int]) -> None:
        super().__init__(model, settings, idle)
        self.team = team

    def adopt(self, array: Array) -> Array:
        return self.library.astype(self.library.adopt(array, self.device), self.dtype)

    def number(self, value: float) -> Array:
        return self.library.full((), value, self.dtype, self.device)

    def only(self, vector: Vector, is_kept: Array) -> Vector:
        """With zeros elsewhere."""
        return self.xp.where(is_kept, vector, 0.0)

    # A matrix's row changes in place, if the library's arrays can change.

    def with_row(self, matrix: Array, index: int, row: Vector) -> Array:
        if self.library.has_memory(matrix):
            matrix[index, :] = row
            return matrix
        new = self.library.put_rows(matrix, np.array([index]), row[None, :], False)
        return self.library.settled([new])[0]

    def with_difference(self, matrix: Array, index: int, a: Vector, b: Vector) -> Array:
        return self.with_row(matrix, index, a - b)

    def with_product(self, matrix: Array, index: int, factor: Array | float) -> Array:
        factor = factor if isinstance(factor, float) else self.library.astype(factor, self.dtype)
        return self.with_row(matrix, index, matrix[index, :] * factor)

    # Sums.

    def totals(self, *sums: Array) -> Numbers:
        """From this rank's sums, each a number or a vector."""
        joined = self.xp.concat([self.xp.reshape(each, (-1,)) for each in sums])
        return self._over_ranks(self.library.to_numpy(joined).astype(float))

    def _over_ranks[Sums: (float, Numbers)](self, own: Sums) -> Sums:
        return reduce(add, self.team.gather(own)) if self.team.is_sharded else own

    def dot(self, a: Vector, b: Vector) -> float:
        return self._over_ranks(float(a @ b))

    def dots(self, *pairs: Pair) -> list[float]:
        return list(self.totals(*[a @ b for a, b in pairs]).tolist())

    def products(self, rows: Array, vectors: list[Vector], *pairs: Pair) -> list[Any]:
        """The numbers of `rows` times each vector, and then each pair's product."""
        sums = self.totals(*[rows @ each for each in vectors], *[a @ b for a, b in pairs])
        return [*sums[: -len(pairs)].reshape(len(vectors), -1), *sums[-len(pairs) :].tolist()]

    def combination(self, weights: Numbers, rows: Array) -> Vector:
        return self.adopt(weights) @ rows

    def largest(self, vector: Vector) -> float:
        """The size of the largest entry, or NaN if there is one."""
        own = self._largest(vector) if self.size else 0.0
        return float(np.max(self.team.gather(own))) if self.team.is_sharded else own

    def _largest(self, vector: Vector) -> float:
        return float(self.xp.max(abs(vector)))

    def norm(self, vector: Vector) -> float:
        """Even where the squares leave the dtype's range."""
        if self.greatest**-0.9 < (squares := self.dot(vector, vector)) < math.inf:
            return math.sqrt(squares)
        if not 0 < (unit := self.largest(vector)) < math.inf:
            return unit
        return unit * math.sqrt(self.dot(vector := vector / unit, vector))

    def equal(self, a: Vector, b: Vector) -> bool:
        return self.team.all(bool(self.xp.all(a == b)))


class NumPySpace(Space):
    """The same, with fewer calls for small vectors and fewer copies for large ones."""

    def zeros(self, *shape: int) -> Array:
        return np.zeros(shape, self.dtype)  # whose pages cost nothing until they are used

    def only(self, vector: Vector, is_kept: Array) -> Vector:
        return vector * is_kept

    def with_difference(self, matrix: Array, index: int, a: Vector, b: Vector) -> Array:
        np.subtract(a, b, matrix[index])
        return matrix

    def with_product(self, matrix: Array, index: int, factor: Array | float) -> Array:
        np.multiply(row := matrix[index], factor, row)
        return matrix

    def totals(self, *sums: Array) -> Numbers:
        return self._over_ranks(np.concatenate(sums, axis=None, dtype=float))

    def dot(self, a: Vector, b: Vector) -> float:
        return super().dot(a, b) if self.team.is_sharded else float(a.dot(b))

    def dots(self, *pairs: Pair) -> list[float]:
        return super().dots(*pairs) if self.team.is_sharded else [float(a.dot(b)) for a, b in pairs]

    def products(self, rows: Array, vectors: list[Vector], *pairs: Pair) -> list[Any]:
        if self.team.is_sharded:
            return super().products(rows, vectors, *pairs)
        return [rows.dot(each).astype(float, copy=False) for each in vectors] + self.dots(*pairs)

    def combination(self, weights: Numbers, rows: Array) -> Vector:
        return weights.astype(rows.dtype, copy=False).dot(rows)

    def _largest(self, vector: Vector) -> float:
        return float(max(vector.max(), -vector.min()))


def space_of(model: Model, settings: Settings, team: Team, idle: Collection[int]) -> Space:
    return (NumPySpace if model.library is NUMPY else Space)(model, settings, team, idle)
