"""From a gradient to the slope that the penalties and the constraints leave of it."""

import math

from .._arrays.types import Traced
from .options import Options

TRIAL_LENGTH = 1 / 8
"""Of the step that is tried against `project`, relative to x, in the 2-norm or the 8-norm,
whichever gives less. The slope changes over this distance at the set's edge, so a much shorter one
makes adaptive rules bounce off a ball."""
TRIAL_LENGTH_AT_ZERO = 1e-6


def penalised(options: Options, x: Traced, g: Traced, decaying: Traced | None) -> Traced:
    if decaying is not None:
        g = g + options.policy.weight_decay * decaying
    return options.with_l1_slope(x, g)


def stopped_at_zero(options: Options, x: Traced, slope: Traced, new: Traced) -> Traced:
    if (l1 := options.l1) is None:
        return new
    side = options.side(x, slope)
    stays = (side * math.inf * new > 0) | (new != new)  # a plain product might underflow
    is_everywhere = "l1" not in options.trace.columns and not options.trace.varies(l1)
    return options.xp.where(stays if is_everywhere else stays | (options.spread(l1) == 0), new, 0.0)


def gradient_mapping(options: Options, x: Traced, g: Traced) -> tuple[Traced, Traced]:
    """(x − project(x − ηg))/η, which is g where nothing is moved; and whether x is in the set."""
    where, size, norm = options.xp.where, options.trace.norm(x), options.trace.norm(g)
    per_length = where(norm > 0, norm, 1.0)
    direction = g / per_length
    # If few rows have all of the gradient, the whole length would take them across their spheres.
    of_x, of_g = _peak(options, x / where(size > 0, size, 1.0)), _peak(options, direction)
    share = where(of_x < of_g, of_x / of_g, 1.0)
    length = where(size > 0, TRIAL_LENGTH * size * share, TRIAL_LENGTH_AT_ZERO)
    tried = x - direction * length
    held = options.projected(options.bounded(tried))
    held = where(held == held, held, tried)  # it may be undefined, as at the centre of a sphere
    distance = options.trace.norm(x - held)
    is_rounding = distance <= 4 * float(options.limits.eps) * size
    mapped = where(is_rounding, 0.0, (x - held) / length * per_length)
    # From a point of the set, no projection lands farther than twice the trial's length.
    return where(held == tried, g, mapped), distance <= 2.5 * length


def _peak(options: Options, unit: Traced) -> Traced:
    """The 8-norm, which is near the largest entry and is a sum, so that ranks can share it."""
    squares = unit * unit
    return options.trace.norm(squares * squares) ** 0.25


def slope_for_rule(options: Options, x: Traced, g: Traced) -> Traced:
    """A rule that weighs elements unequally would settle where `project` undoes its own step."""
    is_even = options.static.policy_type.is_isotropic and not options.scales_each_element
    if options.policy.project is None or is_even:
        return options.free_part(x, g) if options.static.has_sums else g
    slope, is_inside = gradient_mapping(options, x, g := options.free_part(x, g))
    return options.xp.where(is_inside, slope, g)
