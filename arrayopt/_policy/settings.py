"""A policy resolved for stepping: its groups, each split into a form and changing values."""

import operator
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from .fields import fields_of
from .math import Extent
from .outside import watcher_of
from .policy import Policy, group_policy, signature_of, unwrapped
from .ranges import Bounds, Interval, Range, Tuple, is_array


class Form(NamedTuple):
    """The part of a policy that shapes a recorded step. Its values may change freely."""

    policy_type: type[Policy]
    wrapper_type: type[Policy] | None
    switches: tuple[tuple[str, Any], ...]
    numbers: tuple[str, ...]
    """The names of the numbers that each step is given. The rate comes first.

    "etas.0" is an entry of a tuple, and a wrapper's fields begin with "wrapper_".
    """
    arrays: tuple[str, ...]
    revisions: tuple[int, ...]
    """Of what users' rules read from outside their arguments."""


class Group:
    """The settings of the leaves that one pattern takes or, with no pattern, of all others."""

    def __init__(self, given: Policy, pattern: str | None) -> None:
        outer, wrapper = unwrapped(given)
        policy, own_wrapper = (outer, None) if pattern is None else group_policy(outer, pattern)
        wrapper = own_wrapper or wrapper
        entry = {} if pattern is None else (outer.groups or {})[pattern]
        inherits = isinstance(entry, dict)
        self.pattern, self.project = pattern, policy.project
        self.frozen = inherits and bool(entry.get("frozen"))
        self.averages = policy.average is not None or type(policy).offset_to_average is not None
        self.is_bounded = any(limit is not None for limit in policy.bounds or ())
        self.inherits_rate = inherits and "lr" not in entry
        self.rule = signature_of(policy.__class__)
        self.tuner = self.rule.name if inherits else f"{pattern}:{self.rule.name}"
        """Groups with the same tuner pool their sums."""
        self.rule_name, self.fields = self.rule.name, self.rule.array_fields
        if wrapper:
            around = signature_of(wrapper.__class__)
            self.rule_name = f"{around.name}({self.rule.name})"
            self.fields = self.fields | around.array_fields
        self.extents = {k: e for k, e in self.fields.items() if e is not Extent.ELEMENTS}
        self.steps_rows = not (
            wrapper
            or self.averages
            or self.project
            or outer.accumulate > 1
            or self.rule.starts_at_x
            or self.rule.spans_model
        )
        """Whether a row-sparse gradient may leave the other rows alone, as far as is known yet."""
        self.watchers = [w for p in (policy, wrapper) if p and (w := watcher_of(type(p).rule))]

        switches: dict[str, Any] = {"project": policy.project is not None}
        numbers: dict[str, Any] = {}
        self.arrays: dict[str, Any] = {}
        self.varying: list[tuple[int, str, Range, Any]] = []
        for name, allowed, value in sorted(_entries(policy, wrapper), key=lambda e: e[0] != "lr"):
            if value is None or isinstance(value, str) or not isinstance(allowed, Interval):
                switches[name] = None if value is None else allowed.read(name, value)
            elif is_array(value):
                self.arrays[name] = value
            elif isinstance(value, float | int | np.generic):
                numbers[name] = allowed.read(name, value)
            else:  # a schedule, or a 0-d array that may be changed in place
                self.varying.append((len(numbers), name, allowed, value))
                numbers[name] = None
        self.numbers = list(numbers.values())
        self.form = Form(
            type(policy),
            type(wrapper) if wrapper else None,
            tuple(switches.items()),
            tuple(numbers),
            tuple(self.arrays),
            tuple(watcher.revision() for watcher in self.watchers),
        )


def _entries(policy: Policy, wrapper: Policy | None) -> Iterator[tuple[str, Range, Any]]:
    """The values that a recorded step reads, with `bounds` as `low` and `high`."""
    yield from zip(
        ("low", "high"), (Bounds.LOW, Bounds.HIGH), policy.bounds or (None, None), strict=True
    )
    for name, field in fields_of(policy.__class__).items():
        if isinstance(field.range, Tuple):
            pairs = zip(field.range.intervals, getattr(policy, name), strict=True)
            yield from ((f"{name}.{i}", *pair) for i, pair in enumerate(pairs))
        elif name not in ("bounds", "project", "groups"):
            yield name, field.range, getattr(policy, name)
    for name in signature_of(wrapper.__class__).hyperparameters if wrapper else ():
        yield f"wrapper_{name}", fields_of(wrapper.__class__)[name].range, getattr(wrapper, name)


class Settings:
    """All of a policy's groups. The first takes the leaves that no pattern matches."""

    def __init__(self, given: Policy) -> None:
        policy = unwrapped(given)[0]
        self.groups = [Group(given, pattern) for pattern in (None, *(policy.groups or ()))]
        self.key = [(group.pattern, group.frozen, group.tuner, group.form) for group in self.groups]
        self.numbers = [group.numbers for group in self.groups]
        self.accumulate, self.nonfinite = int(policy.accumulate), policy.nonfinite
        self.has_schedules = any(group.varying for group in self.groups)
        self._views = _live_views(given)
        self._contents = [*chain(*self._views)]
        self._revisions = {w: w.revision() for group in self.groups for w in group.watchers}
        self.may_go_stale = bool(self._views or self._revisions)
        self._rate = fields_of(policy.__class__)["lr"].range

    def is_stale(self) -> bool:
        now = [*chain(*self._views)]
        if len(now) != len(self._contents) or any(map(operator.is_not, now, self._contents)):
            return True
        return any(watcher.revision() != seen for watcher, seen in self._revisions.items())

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
        groups = list(map(self.group_of, paths)) if len(self.groups) > 1 else [0] * len(paths)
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
    pending = list(policy.get_params(deep=False).values())
    for value in pending:
        if isinstance(value, Policy | dict):
            entries = value if isinstance(value, dict) else vars(value)
            views += (entries.values(), entries) if entries is value else (entries.values(),)
            pending += entries.values()
        elif isinstance(value, list):
            views.append(value)
    return views


def settings_of(policy: Policy) -> Settings:
    settings: Settings | None = policy._settings
    if settings and settings.is_stale():
        policy.set_params(**policy.get_params(deep=False))  # checks the edit
        settings = None
    if settings is None:
        settings = vars(policy)["_settings"] = Settings(policy)
    return settings
