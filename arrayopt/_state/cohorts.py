"""How far the leaves of a run have come, and the Python values of their rules."""

from typing import Any, NamedTuple

from .._policy.signature import RuleSignature

type Key = int | str
"""Of a rule's Python values: the number of the cohort that owns them, or the name of a tuner."""
type Values = tuple[Any, ...] | list[Any]
"""A tuner's end with its count of steps. Those that were just loaded are a list of plain data."""


class Cohort(NamedTuple):
    """Leaves whose steps take the same numbers. Any that have come equally far share one."""

    steps: int = 0
    averaged: int | None = None
    """The iterates in their average, if they keep one."""
    rested: int = 0
    """The steps that they have sat out since, whose iterates their average has yet to take in."""
    key: Key = ""
    moves: bool = False
    """Whether they have moved, or else rested, in every step since `State.since`."""
    group: int = 0

    def after(self, elapsed: int) -> Cohort:
        return Cohort(*self.counts_after(elapsed), self.key, self.moves, self.group)

    def counts_after(self, elapsed: int) -> tuple[int, int | None, int]:
        """`steps`, `averaged` and `rested`, once the run has taken that many more."""
        if self.averaged is None:
            return self.steps + elapsed * self.moves, None, 0
        if self.moves and elapsed:
            return self.steps + elapsed, self.averaged + self.rested + elapsed, 0
        return self.steps, self.averaged, self.rested + elapsed


def share_of_latest(latest: int, count: int, decay: float | str) -> float:
    """The weight of the `latest` iterates in an average of `count`."""
    if not latest:
        return 0.0
    return latest / count if isinstance(decay, str) else (1 - decay**latest) / (1 - decay**count)


def typed_values(stored: Values | None, rule: RuleSignature) -> tuple[Any, ...]:
    """Stored values, less any count, as the rule's own types; or those that it starts with."""
    defaults = tuple(rule.scalar_defaults.values())
    if stored is None:
        return defaults
    if len(stored) - len(defaults) not in (0, 1):
        raise ValueError(f"the state has {len(stored)} values, and {rule.name} {len(defaults)}")
    return (
        stored[: len(defaults)] if type(stored) is tuple else tuple(map(_typed, stored, defaults))
    )


def _typed(value: Any, like: object) -> object:
    """Undo `plain`, taking types from a rule's default values and never from the data."""
    if hasattr(like, "_fields"):
        return type(like)(
            **{name: _typed(value[name], getattr(like, name)) for name in like._fields}
        )
    if isinstance(like, tuple):
        return tuple(map(float, value))
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r} is not a number")
    return value


def plain(value: Any) -> Any:
    """Named tuples as dicts and tuples as lists, all copied."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    return list(map(plain, value)) if isinstance(value, tuple | list) else value
