"""The user's function together with the policy's options, on vectors."""

from collections.abc import Callable
from typing import NamedTuple

from .._arrays.leaves import projected_leaf
from .._arrays.types import Array
from .._step.constraints import Constraints
from .packing import Vector
from .space import Pair, Space

type Evaluate = Callable[[Vector], tuple[float, Vector]]
"""Gives the user's loss and gradient."""


class Iterate(NamedTuple):
    x: Vector
    loss: float
    gradient: Vector
    """Both are as the user's function gave them."""
    smooth: float
    g: Vector
    """The loss to descend, with its weight decay; and the gradient of that."""
    value: float
    """With L1 too."""


class Problem(Constraints):
    """Each option is a vector, or one number for all elements, or None if it is off."""

    def __init__(self, space: Space, ascends: bool, options: dict[str, list[Array]]) -> None:
        self.space, self.xp, self.ascends = space, space.xp, ascends
        values = {name: self._compact(space.vector(arrays)) for name, arrays in options.items()}
        self.bounds = values.get("low"), values.get("high")
        self.l1, self.decay = values.get("l1"), values.get("weight_decay")
        self.scale = values.get("x_scale")
        self.is_free = not values.keys() & {"low", "high", "l1"}
        self._projected = {i: each for i in space.moving if (each := space.groups[i].project)}

    def _compact(self, vector: Vector) -> Array:
        is_uniform = self.space.size and self.xp.all(vector == vector[0])
        return self.space.number(float(vector[0])) if is_uniform else vector

    def within(self, value: Vector, low: Array | None, high: Array | None) -> Vector:
        """On whole arrays these are several times as quick as a choice by `where`."""
        value = value if low is None else self.xp.maximum(value, low)
        return value if high is None else self.xp.minimum(value, high)

    def feasible(self, x: Vector) -> Vector:
        space, x = self.space, self.bounded(x)
        if not self._projected:
            return space.rounded(x)
        arrays = space.arrays(space.copy(x))
        for i, project in self._projected.items():
            arrays[i] = projected_leaf(space.library, project, arrays[i])
        return space.vector(arrays)

    def iterate(self, x: Vector, loss: float, gradient: Vector) -> Iterate:
        return self.measured(x, loss, gradient, None)[0]

    def measured(
        self, x: Vector, loss: float, gradient: Vector, direction: Vector, *pairs: Pair
    ) -> tuple[Iterate, list[float]]:
        """With the slope along any direction and the products of some pairs, all in one wait."""
        smooth, g = (-loss, -gradient) if self.ascends else (loss, gradient)
        if self.decay is not None:
            g = g + (pull := self.decay * x)
            pairs = *pairs, (pull, x)
        if self.l1 is not None:
            pairs = *pairs, (self.xp.copysign(self.l1, x), x)
        pairs = pairs if direction is None else ((g, direction), *pairs)
        sums = self.space.dots(*pairs) if pairs else []
        penalty = 0.0 if self.l1 is None else sums.pop()
        smooth += 0.0 if self.decay is None else sums.pop() / 2
        return Iterate(x, loss, gradient, smooth, g, smooth + penalty), sums

    def scaled(self, vector: Vector) -> Vector:
        """A gradient into the units of `x_scale`, or a step out of them."""
        return vector if self.scale is None else vector * self.scale

    def unscaled(self, vector: Vector) -> Vector:
        return vector if self.scale is None else vector / self.scale
