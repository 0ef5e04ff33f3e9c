"""What YellowFin keeps between steps, and what it measures in each."""

from typing import NamedTuple

from ..._arrays.types import Array
from ..._policy.math import StartsAtX, StartsAtZero


class Tuner(NamedTuple):
    """Stored runs rely on this order, and on a default for each field that they lack."""

    rate: float = 0.0
    momentum: float = 0.0
    push: float = 0.0  # the factor of the preconditioned g in the velocity
    weight: float = 0.0  # of this step in the averages
    clip: float = 0.0  # the factor of g in the averages
    count: int = 0  # type: ignore[assignment]

    # The paper's estimates.
    window: tuple[float, ...] = ()
    log_low: float = 0.0
    log_high: float = 0.0
    high: float = 0.0
    variance: float = 0.0
    mean_norm: float = 0.0
    mean_square: float = 0.0
    distance: float = 0.0

    # What gives the rate its length.
    reach: float = 0.0
    norm_sum: float = 0.0
    gain: float = 1.0
    agreement: float = 0.0
    peak_lr: float = 0.0
    lag: float = 0.0  # how far x0 moves towards x
    memory: float = 1.0  # the factor of the squares


class YellowFinState(NamedTuple):
    m: Array
    velocity: Array
    x0: StartsAtX
    tuner: Tuner = Tuner()
    squares: StartsAtZero = 0.0


class Measures(NamedTuple):
    """Of one step, over the whole model, in the coordinates of the preconditioner."""

    norm: float
    """‖g‖: 0 if it is too small to learn from, and NaN if a sum or ‖g − m‖² may overflow."""
    g_m: float
    m_m: float
    cosine: float = 0.0
    """Between −g and the velocity."""
    moved: float = 0.0
    """‖x − x0‖."""
    size: float = 0.0
    """The mean of |x|."""
    root_of_count: float = 1.0
    """Turns a length for each element into one for the model."""
    scale: float = 1.0
    """The mean of the preconditioner's divisor."""
    least_reach: float = 0.0
    most_reach: float = 0.0
    """Between these, the dtype can both move x and square the distance."""

    def surprise(self, clip: float) -> float:
        """‖clip·g − m‖², which rounding may leave below zero."""
        return (clip * self.norm) * (clip * self.norm) - 2 * clip * self.g_m + self.m_m
