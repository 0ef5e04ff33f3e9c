"""What a problem of the tuning benchmark is. JAX supplies the gradients."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

Arrays = list[np.ndarray]


@dataclass
class Problem:
    start: Callable[[np.random.Generator], Arrays]
    loss: Callable[..., Any]
    """Of the parameters, and of some rows of each array in `data`."""
    steps: int
    adam_lr: float
    sgd_lr: float
    """The middles of the grids that the tuned rules search."""
    data: tuple[np.ndarray, ...] = ()
    batch_size: int = 0
    validation: tuple[np.ndarray, ...] = ()
    """If given, a run is scored on these rows."""

    @cached_property
    def _gradient(self) -> Callable[..., Any]:
        return jax.jit(jax.grad(self.loss))

    @cached_property
    def _loss(self) -> Callable[..., Any]:
        return jax.jit(self.loss)

    def gradient(self, params: Arrays, rng: np.random.Generator) -> Arrays:
        rows = rng.integers(len(self.data[0]), size=self.batch_size) if self.data else None
        return [np.asarray(g) for g in self._gradient(params, *(a[rows] for a in self.data))]

    def score(self, params: Arrays) -> float:
        return float(self._loss(params, *(self.validation or self.data)))
