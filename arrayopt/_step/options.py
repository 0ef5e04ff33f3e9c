"""The options that every policy takes. Each is written once, here, on stand-ins."""

import math
import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from .._arrays.dtypes import (
    EPSILONS,
    LEAST,
    PARTS,
    from_pairs,
    part_dtype,
    precision,
    rounded_towards,
    to_pairs,
)
from .._arrays.leaves import projected_leaf
from .._arrays.libraries import NUMPY, library_of
from .._arrays.random import draw_key
from .._arrays.types import Array, Traced
from .._policy.math import takes_stacks
from .._policy.settings import StaticSettings
from .._policy.signature import Setting, by_field
from .._state.cohorts import share_of_latest
from .._tracing.graph import Scope
from .._tracing.passes import Stream
from .._tracing.standins import Element
from .._tracing.trace import Trace
from ..projections import is_built_in
from .checks import G, X
from .constraints import Constraints, is_blocked
from .refusals import BadGradient, SquareOverflows


class Recipe(NamedTuple):
    """All that a recorded function depends on."""

    function: Callable[..., object]
    """Written for one leaf. It takes `Options`, and then any inputs that its caller passes."""
    static: StaticSettings
    dtype: str
    shown_dtype: str
    gives_change: bool = False
    columns: tuple[Stream, ...] = ()


class Options(Constraints):
    """`policy` and `wrapper` have the fields of the leaves' group, mostly as stand-ins."""

    def __init__(self, trace: Trace, recipe: Recipe) -> None:
        self.trace, self.static, self.gives_change = trace, recipe.static, recipe.gives_change
        self.cohort, self.first_cohort = trace.cohort(), trace.item(trace.input("cohorts"), 0)
        self.dtype = dtype = recipe.dtype
        values = dict(self.static.switches) | {
            key: trace.load(str(key)) for key in self.static.arrays
        }
        for i, key in enumerate(self.static.numbers):
            owner = self.cohort if i in self.static.differing else self.first_cohort
            values[key] = trace.item(trace.item(trace.input("numbers"), owner.group), i)
        self.policy = SimpleNamespace(**by_field(values))
        self.wrapper = SimpleNamespace(**by_field(values, of_wrapper=True))
        self.stored_x, self.limits = trace.load(X), np.finfo(precision(dtype))
        self.xp = array_namespace(self.stored_x)
        self.is_narrow = part_dtype(dtype) != precision(dtype)
        self.largest = float(np.finfo("float16" if dtype == "float16" else self.limits.dtype).max)
        self.checks = self.policy.nonfinite != "propagate"
        self.guards_squares = self.checks and self.static.policy_type.squares_gradient

    # Each is None if it is off.

    @cached_property
    def l1(self) -> Traced | None:
        return self._unless("l1", 0.0)

    @cached_property
    def lr_scale(self) -> Traced | None:
        return self._unless("lr_scale", 1.0)

    @cached_property
    def x_scale(self) -> Traced | None:
        if not isinstance(self.policy.x_scale, str):
            return self._unless("x_scale", 1.0)
        known, size, where = self.trace.load_state("x_scale"), abs(self.stored_x), self.xp.where
        return where(known > 0, known, where((size > 0) & (size < math.inf), size, 1.0))

    def _unless(self, option: str, neutral: float) -> Traced | None:
        value = getattr(self.policy, option)
        is_on = option in self.trace.columns or self.trace.holds_for(any, value != neutral)
        return value if is_on else None

    @property
    def scales_each_element(self) -> bool:
        return isinstance(self.lr_scale, Element) or isinstance(self.x_scale, Element)

    # On the gradient.

    def accumulated(self, share: Traced) -> tuple[Traced, bool]:
        """The mean of the gradients since the last step, and whether a step is due."""
        trace = self.trace
        if not share:
            return trace.load(G), True
        terms = [trace.load_state("accumulated")] if share.has_earlier else []
        terms += [share.weight * trace.load(G)] if G in trace.columns else []
        total, is_due = sum(terms[1:], terms[0]), bool(share.is_due)
        trace.store_state("accumulated", self.xp.zeros_like(total) if is_due else total)
        return total / share.total, is_due

    def descending(self, g: Traced) -> Traced:
        return -g if self.policy.maximize else g

    def decaying(self, x: Traced) -> Traced | None:
        """What weight decay acts on, if there is any. Without decay, x may be infinite."""
        decay = self.policy.weight_decay
        if not self.trace.holds_for(any, decay):
            return None
        return self.xp.where(self.spread(decay) == 0, 0.0, x) if self.trace.varies(decay) else x

    def checked_and_clipped(
        self, g: Traced, decaying: Traced | None
    ) -> tuple[Traced, Traced | None]:
        """With its norm before `clip_norm`, if that was needed. `decaying` will be added to it."""
        trace, policy = self.trace, self.policy
        if policy.clip_value is not None:
            if self.checks:  # clipping would hide an infinity
                trace.require(trace.sum(0 * g) < math.inf, BadGradient())
            g = self.within(g, -policy.clip_value, policy.clip_value)
        clips = policy.clip_norm is not None
        if not (self.checks or clips):
            return g, None
        squares = self.guards_squares and self.x_scale is None
        # These are asked for first, so that they share the gradient's pass.
        if self.checks and self.x_scale is not None and not clips:
            self._norm(g * self.x_scale)
        x_norm = self._norm(decaying) if squares and decaying is not None else None
        counted = self.free_part(self.stored_x, g) if clips else g
        if self.checks and counted is not g:
            trace.require(trace.sum(0 * g) < math.inf, BadGradient())
        bound = norm = (
            self._norm(g) if squares and not clips else self._careful_norm(counted, clips)
        )
        if self.checks:
            trace.require(norm < math.inf, BadGradient())
        if clips:
            factor = trace.pure(_clip_factor, *trace.pool(Scope.MODEL, norm), policy.clip_norm)
            # A tiny factor would lose its digits in float32.
            scaled = g * factor**0.5 * factor**0.5 if factor < 1e-30 else g * factor
            # An entry that was not counted may still be huge.
            g = scaled if counted is g else self.within(scaled, -policy.clip_norm, policy.clip_norm)
            bound = norm * factor
        if squares:
            bound = bound if x_norm is None else bound + policy.weight_decay * x_norm
            if self.l1 is not None:
                bound += self._norm(self.l1) if "l1" in trace.columns else self.l1
            trace.require(bound <= math.sqrt(self.limits.max), SquareOverflows())
        return g, norm

    def in_rules_units(self, x: Traced, g: Traced) -> tuple[Traced, Traced, Traced | None]:
        """With the norm of that gradient, if it is not the one that was checked already."""
        if (unit := self.x_scale) is None:
            return x, g, None
        if self.policy.x_scale is not unit:
            self.trace.store_state("x_scale", unit)
        g, norm = g * unit, None
        if self.checks:
            norm = self._norm(g) if self.guards_squares else self._careful_norm(g, False)
            self.trace.require(norm < math.inf, SquareOverflows())
        return x / unit, g, norm

    def _norm(self, array: Traced) -> Traced:
        return self.trace.sum(array * array) ** 0.5

    def _careful_norm(self, g: Traced, minds_underflow: bool) -> Traced:
        """The norm, even where the squares leave the dtype's range. That case takes more passes."""
        if (norm := self._norm(g)) == math.inf:
            unit = 2.0**64
        elif minds_underflow and norm < 1e-15:
            unit = 2.0**-64
        else:
            return norm
        size = self.trace.sum(abs(g := g / unit))
        return self._norm(g / size) * size * unit if sys.float_info.min < size < math.inf else size

    # On the step, and on the new parameter.

    def scaled(self, change: Traced) -> Traced:
        """From the rule's units to a change of x."""
        change = change if self.x_scale is None else self.x_scale * change
        return change if self.lr_scale is None else self.lr_scale * change

    @cached_property
    def bounds(self) -> tuple[Traced | None, Traced | None]:
        """Rounded inwards to the dtype of x, so that no later rounding can cross them."""
        return self._bound(0, 1), self._bound(1, -1)

    def _bound(self, entry: int, inwards: int) -> Traced | None:
        trace, dtype, limit = self.trace, part_dtype(self.dtype), self.policy.bounds[entry]
        stream = trace.columns.get(str(Setting("bounds", entry)))
        if limit is None or dtype == "float64" or (stream and stream.dtype == dtype):
            return limit
        if not stream:
            return trace.pure(rounded_towards, limit, inwards, dtype)
        near = self.rounded(limit)
        lost = self.xp.where(limit == near, trace.load_rounding(stream.name), limit - near)
        # From 0.625 to 1.25 of the gap to the next number, so that the sum rounds to that number.
        gap = self.xp.maximum(abs(near) * (0.625 * EPSILONS[dtype]), LEAST[dtype])
        return self.xp.where(inwards * lost > 0, self.rounded(near + inwards * gap), near)

    def change_within_bounds(self, change: Traced) -> Traced:
        """A change that the caller can add to x, with no rounding that crosses a bound."""
        if all(limit is None for limit in self.bounds):
            return change
        change = self.rounded(change)
        reached = self.rounded(self.stored_x + change)
        back = self.xp.sign(self.bounded(reached) - reached)
        return change + back * abs(change) * EPSILONS[part_dtype(self.dtype)]

    def free_part(self, x: Traced, g: Traced) -> Traced:
        """Of a gradient, what neither a zero `lr_scale` nor a bound keeps x from following."""
        if self.lr_scale is not None:
            g = self.xp.where(self.spread(1) * self.lr_scale == 0, 0.0, g)
        blocked = is_blocked(x, g, self.bounds)
        return g if blocked is None else self.xp.where(blocked, 0.0, g)

    def projected(self, x: Traced) -> Traced:
        if self.policy.project is None:
            return x
        takes_all = self.trace.holds_for(all, self.trace.pure(is_built_in, self.policy.project))
        function = _project_stack if takes_all else _project
        [new] = self.trace.call_on_arrays(function, [Array], [self.policy.project, x, self.dtype])
        return self.xp.where(new == self.rounded(x), x, new) if self.is_narrow else new

    def confined(self, x: Traced, offset: Traced, hold: Callable[[Traced], Traced]) -> Traced:
        """An offset from x, cut back so that it leads to a point that `hold` would give."""
        free, scale, where = x + self.scaled(offset), self.scaled(self.spread(1)), self.xp.where
        held = hold(free)
        return where((held == free) | (scale == 0), offset, (held - x) / scale)

    def add_to_average(self, x: Traced, iterate: Traced, steps: Traced) -> None:
        """This is the last of `steps` since the cohort was formed. Before those, it rested at x."""
        if (decay := self.policy.average) is None:
            return
        trace, cohort = self.trace, self.cohort
        count, average = cohort.averaged + cohort.rested + steps, trace.load_state("average")
        rested = cohort.rested * (steps == 1)
        if not self.static.policy_type.offset_to_average and trace.holds_for(any, rested):
            average += trace.pure(share_of_latest, rested, count - 1, decay) * (x - average)
        average += trace.pure(share_of_latest, 1, count, decay) * (iterate - average)
        trace.store_state("average", self.flushed(average))

    # What a dtype can hold.

    def rounded(self, value: Traced) -> Traced:
        return self.trace.apply(f"round_to_{self.dtype}", value) if self.is_narrow else value

    def rounded_at_random(self, value: Traced, dtype: str, t: Traced) -> Traced:
        """Up or down, so that the mean is exact. One draw, apart from the rule's, serves all."""
        key = self.trace.pure(draw_key, 0, t, -1)
        if dtype == "bfloat16":
            return self.trace.dithered(value, dtype, key)
        # The subnormal numbers of float16 are spaced like its least normal ones.
        least = self.xp.where(value < 0, -(2.0**-14), 2.0**-14)
        lift = self.xp.where(abs(value) < 2.0**-14, least, 0.0)
        return self.rounded(self.trace.dithered(value + lift, dtype, key) - lift)

    def exact_x(self) -> Traced:
        """A 16-bit x with what rounding took from it, unless the caller has changed x since."""
        if not self.is_narrow or self.policy.state_dtype:
            return self.stored_x
        exact = self.stored_x + self.trace.load_state("remainder")
        return self.xp.where(self.rounded(exact) == self.stored_x, exact, self.stored_x)

    def has_large_entries(self) -> Traced:
        """Whether x might overflow although the rate and the gradient are modest.

        That takes float16, a user's rule, or a large entry in an array of scales.
        """
        signs, size, where = [], abs(self.stored_x), self.xp.where
        if self.dtype == "float16" or self.static.revisions:
            near = self.largest / 4 if self.dtype == "float16" else math.sqrt(self.largest)
            signs.append(where((size >= near) & (size < math.inf), math.inf, 0.0))
        for scale in (self.lr_scale, self.x_scale):
            if isinstance(scale, Element):
                signs.append(where(scale > self.largest**0.25, math.inf, 0.0))
        return self.checks and bool(signs) and self.trace.sum(sum(signs[1:], signs[0])) == math.inf

    def flushed(self, value: Traced) -> Traced:
        """A decaying subnormal number never reaches zero, and slows some processors for good."""
        return self.xp.where(abs(value) < self.limits.smallest_normal, 0.0, value)

    def spread(self, number: Traced) -> Traced:
        return self.xp.full_like(self.stored_x, number)


def _clip_factor(norm: float, limit: float) -> float:
    return 1.0 if norm <= limit else limit / norm


def _project(function: Callable[[Array], Array], x: Array, dtype: str) -> Array:
    """Call the user's function in the parameter's own dtype."""
    library = library_of(x) or NUMPY
    x = (
        from_pairs(library.xp, x, library.dtype(dtype))
        if dtype in PARTS
        else library.astype(x, dtype)
    )
    new = projected_leaf(library, function, x)
    return to_pairs(library.xp, new) if dtype in PARTS else new


@takes_stacks
def _project_stack(function: Any, x: Array, dtype: str, stacked: bool = False) -> Array:
    return _project(partial(function, stacked=stacked), x, dtype)
