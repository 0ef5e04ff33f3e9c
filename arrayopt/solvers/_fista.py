"""FISTA: accelerated proximal gradient descent."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from .._arrays.types import Tree
from .._policy.fields import same_value
from .._policy.ranges import Instance
from .method import Course, Found, Method
from .packing import Vector
from .policy import SolverPolicy
from .problem import Evaluate, Iterate
from .watch import Outlook

MOST_TRIALS = 60


class Momentum(NamedTuple):
    step: Vector = None
    change: Vector = None
    """The last step, and that of the gradient along it."""
    free: Vector | None = None
    """What the last prox was given."""
    length: float = 0.0
    t: float = 1.0
    streak: int = 0
    """The iterations since the length was last cut."""
    stride: float = 0.0
    softness: float = 0.0


class Accelerated(Method[Momentum]):
    """The gradient at the extrapolated point is extrapolated too, which is exact for a quadratic.

    So an iteration takes one evaluation, at a point that prox has given.
    """

    patience = 50

    def _fresh(self) -> Momentum:
        return Momentum()

    def _restored(self, saved: dict[str, Any]) -> Momentum | None:
        return Momentum(**self._adopted(saved)) if saved.keys() == set(Momentum._fields) else None

    def _review(self, course: Course[Momentum]) -> tuple[Momentum, Outlook]:
        at, memory, scaled = course.at, course.memory, self.problem.scaled
        if memory.free is None:  # only a prox can tell whether the start is a solution
            return memory, Outlook(scaled(at.g), math.inf, 0.0, 0.0)
        # What prox has taken away is a subgradient of its term.
        slope = scaled((memory.free - at.x) / self._rate(memory.length) + at.g)
        return memory, Outlook(slope, self.space.norm(slope), memory.stride, memory.softness)

    def allowed(self, x: Vector) -> Vector:
        """With almost no step, a prox only projects."""
        return self._prox(x, 1e-12 * self._length()) if self.policy.prox else super().allowed(x)

    def pull(self, at: Iterate) -> Vector:
        """The gradient mapping, since a prox or a projection may be what bends the objective."""
        if not self._calls_user:
            return at.g
        free = at.x - (rate := self._rate(self._length())) * at.g
        return (free - self._prox(free, rate)) / rate + at.g

    @property
    def _calls_user(self) -> bool:
        return bool(self.policy.prox) or any(group.project for group in self.settings.groups)

    def _may_grow(self, course: Course[Momentum], length: float, strain: float) -> bool:
        """A linear loss sets no limit, but a projection from far away loses the digits of x."""
        if strain > 1e-3 or not self._calls_user:
            return True
        size = max(self.space.norm(course.at.x), course.watch.path) or 1.0
        return length * self.space.norm(course.at.g) < 10 * size

    def _length(self) -> float:
        return float(self.state.solver.memory.length) or 1.0

    def _is_still_right(self, course: Course[Momentum]) -> bool:
        free, rate = course.memory.free, self._rate(course.memory.length)
        return free is None or self.space.equal(self._prox(free, rate), course.at.x)

    def _rate(self, length: float) -> Any:
        return self.problem.scaled(self.problem.scaled(length))

    def _search(
        self, course: Course[Momentum], evaluate: Evaluate, noise: float, way_on: Vector | None
    ) -> Found[Momentum] | None:
        at, memory, problem, space = course.at, course.memory, self.problem, self.space
        length, t, streak = memory.length * (1 + memory.streak / 100), memory.t, memory.streak + 1
        slack = 1e-12 if length else 0.25  # a length with less strain than this is sought anew
        if not length:
            length = 1 / (space.norm(problem.scaled(at.g)) or 1.0)
        for trial in range(MOST_TRIALS):
            next_t = 0.5 + math.sqrt(0.25 + t * t * (memory.length or length) / length)
            y, g = at.x, at.g
            if (share := (t - 1) / next_t) > 0:
                y, g = y + share * memory.step, g + share * memory.change
            rate = self._rate(length)
            x = self._prox(free := y - rate * g, rate)
            new = problem.iterate(x, *evaluate(x))
            step, change, beyond = x - at.x, new.g - at.g, x - y
            own, ahead = problem.unscaled(step), problem.unscaled(beyond)
            ss, sy, predicted, bb, bend, turn = space.dots(
                (own, own), (step, change), (at.g, step),
                (ahead, ahead), (beyond, new.g - g), (ahead, own),
            )  # fmt: skip
            strain = length * bend / bb if bb else 0.0  # at most 1, if the length suits
            is_low = new.smooth - at.smooth - predicted <= ss / length + noise
            if not (math.isfinite(new.smooth + sy) and strain <= 1 and is_low):
                # The extrapolation itself may be at fault, and no shorter length would mend that.
                t, streak, slack = 1.0 if trial or not is_low else t, 0, 0.0
                length *= 0.5 if trial < 2 else 0.1 if trial < 8 else 1e-3
                if trial > 2 and not ss:
                    return None
                continue
            may_grow = self._may_grow(course, length, strain)
            if may_grow and 0 <= strain < slack and trial < 10 and (ss or space.equal(free, y)):
                length *= 0.9 / max(strain, 0.1 if self._calls_user else 1e-3)
                continue
            next_t = 1.0 if turn < 0 else next_t  # O'Donoghue and Candès 2015
            learnt = math.sqrt(ss), ss / sy if sy > 0 else 0.0
            memory = Momentum(step, change, free, length, next_t, streak * may_grow, *learnt)
            return Found(new, memory, length)
        return None

    def _prox(self, x: Vector, rate: Any) -> Vector:
        problem, space = self.problem, self.space
        if prox := self.policy.prox:
            if (tree := prox(space.tree(x, is_own=True), rate)) is None:
                raise TypeError("the result of prox is None; is a return missing?")
            return space.rounded(space.read(tree, "the result of prox"))
        if problem.l1 is not None:
            x = x - problem.within(x, -(threshold := rate * problem.l1), threshold)
        return problem.feasible(x)


@dataclass(kw_only=True)
class FISTA(SolverPolicy):
    """Accelerated proximal gradient descent, for a smooth function plus a simple convex term.

    That term is `l1`, `bounds`, `project`, or your own `prox(x, step)`, which returns the z that
    minimizes `step * term(z) + ½‖z − x‖²`. It finds its step by backtracking, and restarts its
    momentum when that turns uphill. Beck and Teboulle 2009.

    >>> fun = lambda x: ((x - [3, 0.5]) @ (x - [3, 0.5]) / 2, x - [3, 0.5])
    >>> ao.minimize(fun, [0, 0], ao.FISTA(l1=1), jac=True).x.round(6)
    array([2., 0.])
    """

    prox: Annotated[Callable[[Tree, float], Tree] | None, Instance(Callable, "a function")] = None

    method = Accelerated
    per_group = (*SolverPolicy.per_group, "project")

    def check(self) -> None:
        super().check()
        neutral = {"project": None, "l1": 0.0, "bounds": None, "x_scale": 1.0}
        given = [name for name, off in neutral.items() if not same_value(getattr(self, name), off)]
        given = ["prox"] * bool(self.prox) + given
        if len(given) > 1 and given[0] in ("prox", "project"):
            raise ValueError(
                f"FISTA cannot join {given[0]} and {given[1]}, as one after the other is not the "
                "prox of both; write a single prox"
            )
