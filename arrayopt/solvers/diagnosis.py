"""Why a solver has come to rest, from a few evaluations around its iterate.

They lie downhill, at lengths that are short but far above the rounding of x. At a smooth minimum
the slope there is much larger than at x, and grows with the length. At a kink, or under noise, it
is the same at every length. A wrong gradient misjudges the loss by the same ratio at every length.
"""

import itertools
import math
from typing import NamedTuple, Protocol

from .._ending import Ending, Status, converged
from .packing import Vector
from .problem import Evaluate, Iterate, Problem
from .watch import Watch

PROBES, PROBE_RATIO = 4, 8
NEAR, CLEARLY = 1 / 30, 1e-6
"""Shares of a probe's length: x is at a minimum this near, and needs no second probe if clearly."""

STATIONARY = converged("the projected gradient is zero")
ROUGH = Ending(
    Status.STALLED,
    "Stalled at a kink, or on a noisy function: the gradient does not fall to zero",
    "Give an absolute value to l1 or to FISTA's prox, or else use a gradient rule.",
)
AT_EDGE = Ending(
    Status.STALLED,
    "Stalled at the edge of where the function is finite",
    "Give bounds that keep x inside.",
)
UNBOUNDED = Ending(
    Status.DIVERGED, "Diverged: the loss has no least value", "Check its sign, or give bounds."
)
DISAGREES = Ending(
    Status.WRONG_GRADIENT,
    "Stalled, because the gradient disagrees with the function",
    "Test it with check_gradient.",
)
BADLY_SCALED = Ending(
    Status.STALLED,
    "Stalled, because the function is far steeper in some parameters than in others",
    'Give their typical sizes as x_scale, or x_scale="x0".',
)


class Diagnosis(NamedTuple):
    ending: Ending
    noise: float = 0.0
    """Of the loss, as far as the probes have shown any."""
    way_on: Vector | None = None
    """A direction in which the loss still falls."""


class Probe(NamedTuple):
    length: float
    fall: float
    """What the slope at x predicts."""
    resistance: float
    """How much less the slope at its far end predicts."""
    excess: float
    """The change in the loss that the gradients at its two ends cannot explain."""

    @property
    def share(self) -> float:
        """Of the length, to where the slope along it would be zero."""
        return self.fall / self.resistance if self.resistance > 0 else math.inf


class Surroundings(Protocol):
    """What a method knows of the function around an iterate."""

    problem: Problem

    def allowed(self, x: Vector) -> Vector: ...
    def pull(self, at: Iterate) -> Vector: ...


class Prober:
    def __init__(
        self, method: Surroundings, at: Iterate, slope: Vector, noise: float, evaluate: Evaluate
    ) -> None:
        self._method, self._pull, problem = method, method.pull(at), method.problem
        self._problem, self._space, self._evaluate = problem, problem.space, evaluate
        self._at, self._slope, self._noise = at, slope, noise
        self._change: Vector = None
        """Of the gradient, over the first probe."""
        self._longest = max(1e-4, problem.space.epsilon ** (1 / 3))

    def diagnosis(self, watch: Watch) -> Diagnosis:
        space, slope, probes = self._space, self._slope, list[Probe]()
        self._units = watch.units(self._problem, self._at, math.inf)
        is_level = space.largest(slope) < space.least
        uphill = slope + 1 if is_level else slope
        downhill = uphill / -space.largest(uphill / self._units)
        for k in range(PROBES):
            if probe := self._probe(downhill, self._longest / PROBE_RATIO**k):
                probes.append(probe)
                if not probe.excess and (is_level or probe.share <= CLEARLY):
                    break
        ratios = [probe.excess / probe.length for probe in probes[-3:]]
        if len(ratios) == 3 and all(a and 0.7 < b / a < 1.4 for a, b in itertools.pairwise(ratios)):
            return Diagnosis(DISAGREES)
        if is_level:
            return Diagnosis(STATIONARY)
        if not probes:
            is_vast = max(abs(self._at.value), watch.path) > space.greatest**0.5
            return Diagnosis(UNBOUNDED if is_vast else AT_EDGE)
        noise = _noise_in(probes)
        if not _is_smooth_minimum(probes):
            return Diagnosis(ROUGH, noise)
        fallen = watch.value_at_start - self._at.value
        if (way_on := self._hidden_descent(max(noise, self._noise), fallen, watch)) is not None:
            return Diagnosis(BADLY_SCALED, noise, way_on)
        return Diagnosis(converged(f"x is as exact as {space.coarsest} allows"), noise)

    def _hidden_descent(self, noise: float, fallen: float, watch: Watch) -> Vector | None:
        """The steepest elements hide the others from any probe that moves them.

        So one more probe weighs each element by how little the first one changed its gradient, and
        another by its own size, however small. Elements that tend to 0 would never pass the
        second, so it must promise a share of what the loss has `fallen` by.
        """
        problem, space = self._problem, self._space
        slope, tiny = self._slope / space.largest(self._slope), space.greatest**-0.45
        stiffness = abs(problem.scaled(self._change)) + abs(self._slope)
        stiffness = stiffness / space.largest(stiffness) + tiny
        # A start at zero has told nothing of the size of an element that has hardly moved.
        units = problem.within(self._units, space.number(float(not watch.size_at_start)), None)
        noise = max(noise, (100 * space.epsilon) ** 2 * fallen)
        way_on = self._descent(slope / stiffness / stiffness, units, noise)
        size = abs(problem.unscaled(self._at.x))
        if way_on is not None or not (largest := space.largest(size)):
            return way_on
        size = size / largest + tiny
        return self._descent(slope * size * size, size * largest, max(noise, 1e-12 * fallen))

    def _descent(self, uphill: Vector, units: Vector, least_gain: float) -> Vector | None:
        if not (reach := self._space.largest(uphill / units)):
            return None
        if probe := self._probe(direction := uphill / -reach, self._longest):
            share = min(probe.share, 1 / probe.length)
            if share > NEAR and probe.fall * share > least_gain:
                return direction * (probe.length * share)
        return None

    def _probe(self, direction: Vector, length: float) -> Probe | None:
        """Along a direction in the units of `x_scale`. None where the function is not finite."""
        problem, at = self._problem, self._at
        x = self._method.allowed(at.x + problem.scaled(length * direction))
        other = problem.iterate(x, *self._evaluate(x))
        step, rise = x - at.x, other.smooth - at.smooth
        first, bend = self._space.dots((at.g, step), (other.g - at.g, step))
        if not math.isfinite(rise + bend):
            return None
        change, excess = self._method.pull(other) - self._pull, rise - first - bend / 2
        self._change = change if self._change is None else self._change
        is_explained = abs(excess) <= 0.51 * abs(bend) + self._noise + 1e-3 * abs(first)
        fall, resistance = self._space.dots((self._slope, problem.unscaled(step)), (change, step))
        return Probe(length, abs(fall), resistance, 0.0 if is_explained else excess)


def with_error(ending: Ending, error: str) -> Ending:
    """An error that counted as NaN may be what the run has stalled on, and may be a bug."""
    if not error or ending.status is not Status.STALLED:
        return ending
    return ending._replace(advice=f"{ending.advice} At a trial point it raised {error}.")


def _noise_in(probes: list[Probe]) -> float:
    """Where the gradient is linear, what it cannot explain of the loss is noise."""
    linear = [
        max(abs(far.excess), abs(near.excess))
        for far, near in itertools.pairwise(probes)
        if PROBE_RATIO / 1.5 * far.share < near.share < PROBE_RATIO * 1.5 * far.share
        or abs(far.resistance) < far.fall / 10
    ]
    return max(linear, default=0.0)


def _is_smooth_minimum(probes: list[Probe]) -> bool:
    pairs = itertools.pairwise(probes)
    return any(probe.share <= CLEARLY for probe in probes) or any(
        far.share <= NEAR and near.share > 2 * far.share for far, near in pairs
    )
