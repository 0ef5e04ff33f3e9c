"""How far a run has come. This is kept in `optimizer.extra`, so it is saved with the state."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from .._arrays.types import Tree
from .._optimizer import Optimizer
from .feeds import Signature

KEY = "minimize"


@dataclass
class Progress:
    """These fields are part of the checkpoint format, so a change to them needs a migration."""

    batches: Signature | None = None
    first_step: int = 0
    """The step at which the run began these minibatches."""
    position: int = 0
    """The batches taken, skipped ones included."""
    skips: int = 0
    """How many of the latest of them were skipped."""
    boundary: int = 0
    previous_boundary: int = 0
    """The positions at which the callbacks saw this step, and the one before."""
    is_announced: bool = True
    """Whether the user's callbacks have seen this step."""
    unheard: list[str] = field(default_factory=list)
    """The names of those that an exception has kept from seeing it."""
    has_had_gradient: bool = False
    is_step_flat: bool = False
    """Whether every batch of the latest step has met `gtol`. It is kept only under `accumulate`."""
    is_over: bool = False
    """Set at the end of an iterable that cannot be told from the next one."""

    held_loss: float = 0.0
    held_weight: float = 0.0
    """The weighted sum of the losses of the gradients that are accumulated, and its weight."""
    step_loss: float = math.nan
    step_weight: float = 0.0

    start: Tree = None
    """The first x, which the default test of convergence measures from."""
    trend: dict[str, Any] = field(default_factory=dict)
    memories: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Those of the callbacks."""

    check: tuple[int, float] | None = None
    """The position of a batch and its loss at the last iterate, which identify the function."""
    checksums: list[int] = field(default_factory=list)
    """Of the points that the last call returned."""
    last: Tree = None
    """The last iterate, if the call returned another point as its answer."""

    @classmethod
    def of(cls, optimizer: Optimizer) -> Self:
        progress = cls(**optimizer.extra.get(KEY, {}))
        progress.attach(optimizer)
        return progress

    def attach(self, optimizer: Optimizer) -> None:
        """The optimizer gets the live fields, so that a callback may save it at any step."""
        optimizer.extra[KEY] = vars(self)

    @property
    def accepted(self) -> int:
        """The position of the last batch that was not skipped, or -1."""
        return self.position - self.skips - 1

    def begin_batches(self, first_step: int) -> None:
        self.position = self.skips = self.boundary = self.previous_boundary = 0
        self.first_step = first_step

    def forget_the_problem(self) -> None:
        """What was learnt of another function, other data or another x no longer holds."""
        self.start, self.trend, self.memories, self.check = None, {}, {}, None
