"""What callbacks see of a run, and what it returns."""

import enum
import math
import textwrap
from array import array
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._arrays.types import Tree
from .._optimizer import Optimizer


class Status(enum.IntEnum):
    """Why a run ended."""

    DONE = 0
    """It met `gtol` or, with none asked for, spent its steps."""
    NOT_CONVERGED = 1
    STOPPED = 2
    """By a callback."""
    DIVERGED = 3
    INTERRUPTED = 4


@dataclass(slots=True, eq=False)
class Run:
    """What a callback is given. `loss` and `grad` are those at `x`, on the coming batch."""

    x: Tree
    """The live parameters: copy them to keep them."""
    optimizer: Optimizer
    step: int
    """The gradients that the optimizer has taken, those before a resume included."""
    loss: Any = None
    grad: Tree = None
    total: int | None = None
    """What `step` will be at the end, if that is known."""
    first_step: int = 0
    """What `step` was at the first batch."""
    per_epoch: int = 1
    """Batches in an epoch. Without `minibatches`, each step counts as one."""
    losses: "array[float]" = field(default_factory=lambda: array("d"))
    """The loss before each step of this call."""
    status: Status | None = None
    message: str = ""

    @property
    def epoch(self) -> int:
        """The epochs completed."""
        return (self.step - self.first_step) // self.per_epoch

    def is_at_multiple(self, steps: int | None) -> bool:
        """Of `steps`, or of an epoch."""
        return (self.step - self.first_step) % (steps or self.per_epoch) == 0


@dataclass(repr=False, eq=False)
class Result:
    """The outcome of `minimize`."""

    x: Tree
    fun: float | None
    """The loss at `x`; with batches, that of the last batch evaluated."""
    jac: Tree
    nit: int
    nfev: int
    success: bool
    status: Status
    message: str
    history: dict[str, np.ndarray[Any, Any]]
    """For each step, the "loss" before it, and the entries of `Optimizer.stats` after it."""
    optimizer: Optimizer

    def __repr__(self) -> str:
        with np.printoptions(threshold=12, precision=6):
            x = textwrap.shorten(repr(self.x), 300, placeholder=" ...")
        shown = {name: getattr(self, name) for name in ("message", "success", "fun", "nit", "nfev")}
        shown |= {"x": x, "optimizer": self.optimizer.policy}
        return "\n".join(f"{name:>9}: {value}" for name, value in shown.items())

    def plot(self) -> Any:
        """Draw the history, and return the matplotlib figure."""
        from matplotlib import pyplot

        titles = {"grad_norm": "gradient norm", "lr": "rate", "tuned_lr": "tuned rate"}
        curves = {
            name: values for name, values in self.history.items() if np.isfinite(values).any()
        }
        if not curves:
            raise ValueError("the run took no step, so there is nothing to plot")
        if "tuned_lr" in curves and np.nanmin(curves["lr"]) == np.nanmax(curves["lr"]):
            del curves["lr"]
        rows, columns = math.ceil(len(curves) / 2), min(2, len(curves))
        figure = pyplot.figure(figsize=(4.5 * columns, 2.8 * rows), layout="constrained")
        for i, (name, values) in enumerate(curves.items(), 1):
            axes = figure.add_subplot(rows, columns, i, title=titles.get(name, name), xlabel="step")
            axes.plot(values, linewidth=1)
            finite = values[np.isfinite(values)]
            spans_decades = finite.min() >= 0 and finite.max() / 30 > np.quantile(finite, 0.05)
            if spans_decades and name not in ("momentum", "lr"):
                axes.set_yscale("log", nonpositive="mask")
            axes.grid(alpha=0.3)
        return figure
