"""What a run returns."""

import math
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib import pyplot

from .._arrays.types import Tree
from .._ending import Status
from .._optimizer import Optimizer


@dataclass(repr=False, eq=False)
class Result:
    """The outcome of `minimize`."""

    x: Tree
    """The point to use: the best check of `EarlyStopping`, else the average, else `last`."""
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
    last: Tree
    """The last iterate."""

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update({"last": saved["x"]} | saved)  # version 0.1.0 stored only x

    def __repr__(self) -> str:
        with np.printoptions(threshold=12, precision=6):
            x = textwrap.shorten(repr(self.x), 300, placeholder=" ...")
        shown = {name: getattr(self, name) for name in ("message", "success", "fun", "nit", "nfev")}
        shown |= {"x": x, "optimizer": self.optimizer.policy}
        return "\n".join(f"{name:>9}: {value}" for name, value in shown.items())

    def plot(self) -> Any:
        """Draw the history, and return the matplotlib figure."""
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
