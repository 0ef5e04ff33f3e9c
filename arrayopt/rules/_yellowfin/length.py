"""The length that the paper's rate lacks: how far the run has lately come, and a brake on it."""

from math import hypot, sqrt

from .state import Measures, Tuner

FIRST_STEP = 1e-3
"""As a share of the parameters' size. The reach then grows by itself, exponentially."""
OPENING_STEPS = 30
"""In these, the reach quadruples for as long as the gradient has hardly changed."""
RECENCY = 1.5
"""A distance from step i counts at step k by about (i/k)^RECENCY."""
STRIDE = 1.2
"""At 1 a random walk would only keep its pace, and a run would be slow to leave a saddle."""
HEADROOM = 3.0
"""The length in the paper's rate, in reaches."""


def anchor_lag(step: int) -> float:
    return RECENCY / (step + RECENCY)


def recent_reach(old: Tuner, seen: Measures, lag: float, lr: float) -> float:
    """The distance from the average of the iterates. It falls no faster than they are forgotten."""
    if not old.reach:
        size = min(max(seen.size, 1e-12 * lr), lr) if seen.size else 1e-4 * lr
        reach = FIRST_STEP * size * seen.root_of_count
    elif old.count < OPENING_STEPS and seen.surprise(1.0) < 1e-3 * seen.norm * seen.norm:
        reach = 4 * old.reach
    else:
        reach = max(seen.moved, (1 - lag) * old.reach)
    return min(max(reach, seen.least_reach), seen.most_reach)


def norm_sum(old: Tuner, norm: float, lag: float, u: float, low: float) -> float:
    """The root of the recent sum of ‖g‖², raised if the rate would exceed the paper's.

    The sum remembers that, so the rate of a converged run never creeps up as the estimates fade.
    """
    return max(hypot((1 - lag) * old.norm_sum, norm), STRIDE * (2 - u) * low / (HEADROOM * u))


def brake(old: Tuner, norm_sum: float, step: int) -> float:
    """The sum lags behind gradients that keep growing, so it is at least that of the last two.

    Otherwise longer steps and steeper slopes feed each other, as in a recurrent network.
    """
    return max(norm_sum, min(old.window[:2], default=0.0) * sqrt(step / (2 * RECENCY + 1)))


def brake_release(agreement: float, step: int) -> float:
    """The share of the sum of ‖g‖² to let go, while the gradient and the velocity agree.

    Only close agreement counts, and less as the run ages: the calm between rare, large gradients
    looks the same.
    """
    return agreement**5 * min(0.2, 100 / step) if agreement > 0 else 0.0


def gain(old: Tuner, norm: float, lag: float, release: float, fall: float) -> float:
    """The root of the sum of ‖g‖², over what the releases leave of it.

    A norm above all those in the window may be an instability, so it takes back as much gain.
    Agreement also makes up for the `fall` of lr, which would otherwise starve the reach.
    """
    kept, rise = (1 - lag) * old.norm_sum, norm / max(old.window, default=norm)
    released = kept / old.gain * sqrt(1 - release) * max(rise, 1.0)
    share = fall / max(fall, max(old.agreement, 0.0) ** 5) if 0 < fall < 1 else 1.0
    return max(1.0, hypot(kept, norm) / hypot(released, share * norm))
