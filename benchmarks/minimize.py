"""Microseconds an iteration for `minimize` and for a hand-written loop over `Optimizer`, on a
quadratic whose gradient costs almost nothing. Each run includes its own set-up."""

from functools import partial
from typing import Any

import numpy as np

import arrayopt as ao

from .timing import print_header, print_row, race


def quadratic(x: Any) -> tuple[float, Any]:
    g = x - 1
    return g @ g / 2, g


def by_hand(policy: ao.Policy, x0: Any, steps: int) -> None:
    x, opt = x0.copy(), ao.Optimizer(policy)
    for _ in range(steps):
        opt.step(x, quadratic(x)[1])


def main() -> None:
    print_header("rule", "elements", "steps", "by hand", "minimize", "added", "ratio")
    for policy in (ao.Adam(), ao.YellowFin()):
        for size, steps in ((10, 5000), (3_000_000, 200)):
            x0 = np.zeros(size)
            loop = partial(ao.minimize, quadratic, x0, policy, jac=True, maxiter=steps)
            times = race({"hand": partial(by_hand, policy, x0, steps), "loop": loop}, rounds=9)
            hand, ours = (time / steps for time in times.values())
            print_row(
                type(policy).__name__, f"{size:,}", steps, hand, ours, ours - hand, ours / hand
            )
