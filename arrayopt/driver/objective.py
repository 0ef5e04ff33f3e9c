"""Calling the user's function, so that nothing it does to its arrays reaches the run."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays.libraries import NUMPY, library_of
from .._arrays.losses import as_loss, given_gradient, is_outside_the_domain, loss_and_grads
from .._arrays.nodes import NUMBERS
from .._arrays.trees import leaves_of, map_leaves
from .._arrays.types import Tree
from .._step.team import Team
from .feeds import NO_BATCH, Batch
from .points import copier, copy_of, dense_gradients, is_finite


class UserFunction:
    """`fun`, `jac` and `args` in one form, for parameters like `x`. Each call gets its own copy."""

    def __init__(self, fun: Any, jac: Any, args: Any, x: Tree) -> None:
        if not (jac is True or callable(jac)):
            raise TypeError(
                f"jac={jac!r} gives no gradient: pass a function for it, or jac=True if fun "
                "returns (loss, grads)"
            )
        if not callable(fun) and (fun is not None or jac is True):
            raise TypeError(
                f"fun must be a function, or None beside a function for jac, not {fun!r}"
            )
        self._fun, self._jac, self._copy = fun, jac, copier(x)
        self._args = args if isinstance(args, tuple) else (args,)
        self._is_one_number = bool(library_of(x)) and math.prod(x.shape) == 1

    def loss_and_grads(self, x: Tree, batch: tuple[Any, ...]) -> tuple[Any, Tree]:
        """The loss is a float or, with no `fun`, None."""
        fun, copy, arguments = self._fun, self._copy, batch + self._args
        loss: float | None
        if self._jac is True:
            pair = fun(copy(x), *arguments) if arguments else fun(copy(x))
            loss, grads = loss_and_grads(pair, "with jac=True, fun")
        else:
            loss = None if fun is None else as_loss(fun(copy(x), *arguments))
            grads = given_gradient(self._jac(copy(x), *arguments))
        return loss, _shaped(grads, x.shape) if self._is_one_number else grads

    def loss(self, x: Tree) -> Any:
        """As the user gave it."""
        value = self._fun(self._copy(x), *self._args)
        return value[0] if self._jac is True else value


def _not_a_number(x: Any) -> Any:
    return (library_of(x) or NUMPY).plain(x) * math.nan


def _shaped(gradient: Any, shape: tuple[int, ...]) -> Any:
    """That of one variable may be a bare number, as in SciPy."""
    if isinstance(gradient, numbers.Number):
        return np.full(shape, gradient)
    library = library_of(gradient)
    if library and gradient.shape != shape and math.prod(gradient.shape) == 1:
        return library.xp.reshape(gradient, shape)
    return gradient


@dataclass(slots=True, eq=False)
class Point:
    """Parameters and, unless `batch` is None, what the function gives for them."""

    x: Tree
    batch: Batch | None = None
    loss: Any = math.nan
    weight: float = 0.0
    """That of `loss`, which covers the batches of all ranks."""
    own_loss: Any = math.nan
    own_weight: float = 0.0
    grads: Tree = None
    is_detached: bool = False

    def detach(self) -> None:
        """Call this before more of the user's code runs, which might write to its buffer again."""
        if not self.is_detached:
            self.grads, self.is_detached = copy_of(self.grads), True


class Objective:
    """Counts the evaluations, and gives every rank the same loss."""

    def __init__(self, loss_and_grads: Any, team: Team, maxfev: float = math.inf) -> None:
        self._loss_and_grads, self.team = loss_and_grads, team
        self.count, self.maxfev = 0, maxfev
        self.forgiven = ""
        """The last error that counted as NaN."""

    def evaluate(self, point: Point, batch: Batch, forgives: bool = False) -> None:
        point.batch = point.grads = None  # so that its memory can serve the next gradient
        self.count += 1
        try:
            if weight := batch.weight:
                loss, point.grads = self._loss_and_grads(point.x, batch.arguments)
            else:
                loss, point.grads = None, map_leaves(lambda _: None, point.x)
        except Exception as error:
            if not (forgives and is_outside_the_domain(error)):
                raise
            self.forgiven = repr(error)
            loss, point.grads = math.nan, map_leaves(_not_a_number, point.x)
        point.own_loss, point.own_weight, point.is_detached = loss, weight, False
        if self.team.is_parallel:
            loss, weight = self.team.loss(loss, weight)
        point.loss, point.weight, point.batch = loss, weight, batch

    def at(self, x: Tree, batch: Batch) -> Point:
        """A new point, which is evaluated only if `maxfev` allows."""
        point = Point(x)
        if self.count < self.maxfev:
            self.evaluate(point, batch)
        return point

    def probe(self, x: Tree) -> Point:
        """At a place of our own choosing, which may be outside the function's domain."""
        self.evaluate(point := Point(x), NO_BATCH, forgives=True)
        return point

    def has_finite_gradient(self, point: Point) -> bool:
        return self.team.all(is_finite(dense_gradients(point.x, point.grads)))

    def has_gradient(self, point: Point) -> bool:
        return self.team.any(bool(leaves_of(point.grads, NUMBERS)))
