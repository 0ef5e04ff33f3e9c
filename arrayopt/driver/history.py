"""The record of a run's steps, and what it shows of where the run is heading."""

import math
import statistics
from array import array
from collections.abc import Callable
from typing import Any

import numpy as np

COLUMNS = "loss", "grad_norm", "lr"
EARLY_STEPS, RECENT_STEPS = 100, 10
VAST = 1000
"""A growth that noise does not explain."""


class History:
    """For each step after `origin`, its loss and the optimizer's `stats`."""

    def __init__(self, origin: int, columns: dict[str, Any] | None = None) -> None:
        given = columns or dict.fromkeys(COLUMNS, ())
        self._columns = {name: array("d", values) for name, values in given.items()}
        self.origin, self.losses = origin, self._columns["loss"]
        self._norms, self._rates = self._columns["grad_norm"], self._columns["lr"]
        self._tuned = {name: self._columns[name] for name in given if name not in COLUMNS}

    def add(self, loss: float, stats: dict[str, float]) -> None:
        """This uses `stats` up."""
        self.losses.append(loss)
        self._rates.append(stats.pop("lr"))
        self._norms.append(stats.pop("grad_norm", math.nan))
        if stats or self._tuned:
            for name, column in self._tuned.items():
                column.append(stats.pop(name, math.nan))
            for name in stats:
                earlier = array("d", [math.nan]) * (len(self.losses) - 1)
                self._columns[name] = self._tuned[name] = earlier + array("d", [stats[name]])

    def arrays(self) -> dict[str, np.ndarray[Any, Any]]:
        return {name: np.array(values) for name, values in self._columns.items()}

    def trend(self, summary: dict[str, Any]) -> Trend:
        """Bring up to date a summary that may also cover the steps of earlier calls."""
        first = max(0, summary.get("step", 0) - self.origin)
        for name in ("loss", "grad_norm"):
            early, recent = summary.get(name, ([], []))
            new = self._columns[name][first:]
            early = early + new[: EARLY_STEPS - len(early)].tolist()
            summary[name] = early, (recent + new[-RECENT_STEPS:].tolist())[-RECENT_STEPS:]
        summary["peak"] = float(np.max(self._norms[first:], initial=summary.get("peak", 0.0)))
        summary["step"] = self.origin + len(self.losses)
        return Trend(summary)


class Trend:
    def __init__(self, summary: dict[str, Any]) -> None:
        self._losses, self._norms = summary["loss"], summary["grad_norm"]
        self.peak: float = summary["peak"]
        """The largest norm of a gradient, or NaN if the steps did not compute them."""
        self.first_loss: float = next(iter(self._losses[0]), math.nan)
        self.is_empty = not self._losses[0]

    def is_steady(self, tolerance: float) -> bool:
        """Whether the gradient's norm has settled, as it does at a solution, even on a bound."""
        recent = self._norms[1]
        return bool(recent) and not max(recent) - min(recent) > tolerance * self.peak

    def blow_up(
        self, sign: int, loss: float | None, size: Callable[[], float], trusted: int, factor: float
    ) -> str | None:
        """Say how, if the run is far worse than it began. `loss` and `size` are those of x now.

        The recent losses must exceed the early ones by `factor` times their size and spread, or by
        their spread while the gradient has grown vastly, which no offset of the loss can hide. It
        takes `trusted` steps to show what is ordinary. On less evidence, the factor is vast too.
        """
        count = max(1, min(trusted, len(self._losses[0]) // 2))
        factor = factor if count >= min(trusted, EARLY_STEPS // 2) else VAST
        # A start at a solution has no slope, so the norms of the first few steps are no yardstick.
        settled = max(1, min(RECENT_STEPS, len(self._norms[0]) // 2))
        first, last = _ends(self._norms, settled, 1)
        norm = statistics.median(last) if last else 0.0
        has_grown = any(first) and norm > VAST * max(first)
        first, last = _ends(self._losses, count, sign)
        present = [] if loss is None or math.isnan(loss) else [sign * loss]
        if not (first and last + present):
            return f"the gradient's norm has grown to {norm:.3g}" if has_grown else None
        worst, spread = max(first), max(first) - min(first)
        levels = [(statistics.median(last + present), factor), *((now, VAST) for now in present)]
        for now, times in levels:
            rise = now - worst
            is_far_worse = rise > times * (abs(worst) + spread) > 0 or (
                has_grown and settled >= 5 and rise > spread
            )
            # The rise over the slope is a distance. From an exact solution, any jitter is worse.
            if is_far_worse and rise >= norm * size() / 100:
                return f"the loss has gone from {sign * first[0]:.3g} to {sign * now:.3g}"
        return None


def _ends(column: Any, count: int, sign: int) -> tuple[list[float], list[float]]:
    """The first `count` values, and the recent ones that are not among them."""
    early, recent = column
    ends = early[:count], recent[max(0, len(recent) - len(early) + count) :]
    first, last = ([sign * value for value in end if not math.isnan(value)] for end in ends)
    return first, last
