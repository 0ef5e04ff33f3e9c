"""A policy resolved for stepping: its groups, each split into a form and changing values."""

import operator
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ._fields import fields_of
from ._policy import Policy, group_policy, signature_of
from ._ranges import Bounds, Interval, Range, is_array


class Form(NamedTuple):
    """The part of a policy that shapes a recorded step. Its values may change freely."""

    policy_type: type[Policy]
    switches: tuple[tuple[str, Any], ...]
    numbers: tuple[str, ...]
    """The names of the numbers that each step is given. The rate comes first."""
    arrays: tuple[str, ...]


class Group:
    """The settings of the leaves that one pattern takes or, with no pattern, of all others."""

    def __init__(self, outer: Policy, pattern: str | None) -> None:
        policy = outer if pattern is None else group_policy(outer, pattern)
        entry = {} if pattern is None else (outer.groups or {})[pattern]
        inherits = isinstance(entry, dict)
        self.pattern, self.project = pattern, policy.project
        self.frozen = inherits and bool(entry.get("frozen"))
        self.averages = policy.average is not None
        self.is_bounded = any(limit is not None for limit in policy.bounds or ())
        self.inherits_rate = inherits and "lr" not in entry
        self.rule = signature_of(policy.__class__)
        self.tuner = self.rule.name if inherits else f"{pattern}:{self.rule.name}"
        """Groups with the same tuner pool their sums, and share the rule's whole-model values."""

        switches: dict[str, Any] = {"project": policy.project is not None}
        numbers: dict[str, Any] = {}
        self.arrays: dict[str, Any] = {}
        self.varying: list[tuple[int, str, Range, Any]] = []
        for name, allowed, given in sorted(_entries(policy), key=lambda each: each[0] != "lr"):
            if given is None or isinstance(given, str) or not isinstance(allowed, Interval):
                switches[name] = None if given is None else allowed.read(name, given)
            elif is_array(given):
                self.arrays[name] = given
            elif isinstance(given, float | int | np.generic):
                numbers[name] = allowed.read(name, given)
            else:  # a schedule, or a 0-d array that may be changed in place
                self.varying.append((len(numbers), name, allowed, given))
                numbers[name] = None
        self.numbers = list(numbers.values())
        self.form = Form(type(policy), tuple(switches.items()), tuple(numbers), tuple(self.arrays))


def _entries(policy: Policy) -> list[tuple[str, Range, Any]]:
    """The fields that a recorded step reads, with `bounds` as `low` and `high`."""
    low, high = policy.bounds or (None, None)
    return [("low", Bounds.LOW, low), ("high", Bounds.HIGH, high)] + [
        (name, field.range, getattr(policy, name))
        for name, field in fields_of(policy.__class__).items()
        if name not in ("bounds", "project", "groups")
    ]


class Settings:
    """All of a policy's groups. The first takes the leaves that no pattern matches."""

    def __init__(self, policy: Policy) -> None:
        self.groups = [Group(policy, pattern) for pattern in (None, *(policy.groups or ()))]
        self.key = [(group.pattern, group.frozen, group.tuner, group.form) for group in self.groups]
        self.numbers = [group.numbers for group in self.groups]
        self.accumulate, self.nonfinite = int(policy.accumulate), policy.nonfinite
        self.has_schedules = any(group.varying for group in self.groups)
        self.views = _live_views(policy)
        self.contents = [*chain(*self.views)]
        self._rate = fields_of(policy.__class__)["lr"].range

    def at(self, steps_taken: int, lr: float | None) -> list[list[float]]:
        """Each group's numbers for one step, with schedules called and `lr` overriding the rate."""
        results, values = [], {}
        for group in self.groups:
            results.append(numbers := group.numbers.copy())
            for index, name, allowed, source in group.varying:
                if id(source) not in values:
                    values[id(source)] = source(steps_taken) if callable(source) else source
                try:
                    numbers[index] = Interval.read(allowed, name, values[id(source)])  # type: ignore[arg-type]
                except (TypeError, ValueError) as error:
                    raise type(error)(f"after {steps_taken} steps, {error}") from None
            if lr is not None and group.inherits_rate:
                numbers[0] = self._rate.read("lr", lr)
        return results

    def group_of(self, path: str) -> int:
        """The first pattern that matches wins."""
        matches = (i for i, group in enumerate(self.groups) if _matches(path, group.pattern))
        return next(matches, 0)

    def assign(self, paths: Sequence[str]) -> list[int]:
        """The group of each path. A pattern that takes no leaf is a mistake."""
        groups = list(map(self.group_of, paths))
        for i in sorted(set(range(1, len(self.groups))) - set(groups)):
            pattern = self.groups[i].pattern
            if any(_matches(path, pattern) for path in paths):
                continue
            shown = ", ".join(map(repr, paths[:10])) + (", ..." if len(paths) > 10 else "")
            raise ValueError(f"groups[{pattern!r}] matches no leaf; the paths are {shown}")
        return groups


def _matches(path: str, pattern: str | None) -> bool:
    return pattern is not None and (path == pattern or fnmatchcase(path, pattern))


def _live_views(policy: Policy) -> list[Collection[Any]]:
    """Views of all that can change inside a policy's fields without an assignment to one."""
    views: list[Collection[Any]] = []
    pending: list[Any] = [policy.groups, policy.bounds]
    for value in pending:
        if isinstance(value, Policy | dict):
            entries = value if isinstance(value, dict) else vars(value)
            views += entries.keys(), entries.values()
            pending += entries.values()
        elif isinstance(value, list):
            views.append(value)
    return views


def settings_of(policy: Policy) -> Settings:
    settings: Settings | None = policy._settings
    if settings and settings.views:
        now = [*chain(*settings.views)]
        if len(now) != len(settings.contents) or any(map(operator.is_not, now, settings.contents)):
            policy.set_params(**policy.get_params(deep=False))  # checks the edit
            settings = None
    if settings is None:
        settings = vars(policy)["_settings"] = Settings(policy)
    return settings
