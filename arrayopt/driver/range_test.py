"""Finding a rate, by raising it until the loss blows up."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy from matplotlib import pyplot

from .._arrays.types import Tree
from .._policy.fields import own_copy
from .._policy.policy import Policy, Wrapper, ascends, check_policy_argument
from .._policy.ranges import Integers, Interval
from ..rules import Adam
from ..schedules import Exponential
from .minimize import minimize
from .run import Run

SMOOTHING_STEPS = 5


@dataclass(repr=False, eq=False)
class RangeTest:
    lr: float
    """The suggested rate: a tenth of that at the lowest smoothed loss."""
    rates: np.ndarray[Any, Any]
    losses: np.ndarray[Any, Any]
    """After a step at each rate."""

    def __repr__(self) -> str:
        return f"<RangeTest suggesting lr={self.lr:.2g}, from {len(self.rates)} steps>"

    def plot(self) -> Any:
        """Draw the loss against the rate, and return the matplotlib figure."""
        figure, axes = pyplot.subplots(figsize=(6, 3.5), layout="constrained")
        axes.semilogx(self.rates, self.losses)
        axes.axvline(self.lr, color="C1", linestyle="--", label=f"suggested: {self.lr:.2g}")
        first, span = self.losses[0], np.abs(np.min(self.losses) - self.losses[0])
        if np.max(self.losses) > first + span > first:  # the blow-up would flatten the rest
            axes.set_ylim(first - 1.1 * span, first + 0.5 * span)
        axes.set(xlabel="rate", ylabel="loss")
        axes.legend()
        return figure


def find_lr(
    fun: Callable[..., Any],
    x0: Tree,
    policy: Policy | None = None,
    *,
    jac: Callable[..., Tree] | bool | None = None,
    args: Any = (),
    batches: Iterable[Any] | None = None,
    low: float = 1e-6,
    high: float = 100.0,
    steps: int = 100,
) -> RangeTest:
    """Take `steps` steps from a copy of `x0`, with the rate rising from `low` to `high`."""
    low = Interval(0, math.inf, "()").read("low", low)
    high = Interval(low, math.inf, "()").read("high", high)
    rising = Exponential(low, high / low, Integers(2 * SMOOTHING_STEPS).read("steps", steps) - 1)
    if fun is None:
        raise TypeError("find_lr needs the loss, so fun cannot be None")
    check_policy_argument(tested := own_copy(policy or Adam()), "find_lr")
    tested.set_params(**{"policy__lr" if isinstance(tested, Wrapper) else "lr": rising})
    sign, losses = -1 if ascends(tested) else 1, []

    def has_blown_up(run: Run) -> bool:
        losses.append(sign * run.loss)
        early = losses[: 2 * SMOOTHING_STEPS]
        return bool(losses[-1] > max(early) + 4 * (abs(losses[0]) + max(early) - min(losses)))

    cycled = None if batches is None else itertools.cycle(batches)
    with np.errstate(all="ignore"):
        result = minimize(
            fun,
            x0,
            tested,
            jac=jac,
            args=args,
            batches=cycled,
            maxiter=steps,
            callbacks=has_blown_up,
        )
    if len(losses) <= SMOOTHING_STEPS:
        raise ValueError(f"the range test ended at once; lower `low`. {result.message}")
    smoothed = np.convolve(losses, np.ones(SMOOTHING_STEPS), "valid")
    if (lowest := int(np.argmin(smoothed))) == 0:
        raise ValueError(f"the loss fell at no rate from {low:g} up; test it with check_gradient")
    rates = result.history["lr"][: len(losses)]
    return RangeTest(
        float(rates[lowest + SMOOTHING_STEPS // 2]) / 10, rates, sign * np.array(losses)
    )
