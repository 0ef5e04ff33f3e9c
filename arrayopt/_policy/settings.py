"""A policy resolved for stepping: its groups, each split into static settings and numbers."""

import operator
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np

from .._arrays.dtypes import state_dtype
from .._arrays.fields import ELEMENTWISE, Extent, StateField
from .._arrays.types import Array, cached
from .fields import IMMUTABLE, fields_of, same_value
from .outside import watcher_of
from .policy import OPTIONS, Policy, group_policy, unwrapped
from .ranges import Interval, Range, is_array
from .reach import Switches, reach_of
from .selection import Key, Selector
from .signature import Setting, is_switch, settings_in, signature_of

Numbers = list[Any]
"""The values that a group gives each step. The rate comes first."""


class StaticSettings(NamedTuple):
    """What shapes a recorded step. Groups that agree on it, and on a tuner, share launches."""

    policy_type: type[Policy]
    wrapper_type: type[Policy] | None
    switches: Switches
    numbers: tuple[Setting, ...]
    arrays: tuple[Setting, ...]
    revisions: tuple[int, ...]
    """Of what users' rules read from outside their arguments."""
    spans_model: bool
    has_sums: bool
    """Whether the rule looks at more than one element at a time."""
    frozen: bool
    differing: frozenset[int] = frozenset()
    """The positions of the numbers that are not the same in all such groups."""


def wrapper_field(name: str, inner: Collection[str]) -> str:
    """The name under which a field of a wrapper's state is kept, beside those of its rule."""
    return wrapper_field(f"outer_{name}", inner) if name in inner else name


def stored_fields(kind: type[Policy], narrow: str | None) -> dict[str, StateField]:
    """A rule's fields. Those that hold a point, or an offset to one, are never narrow."""

    def is_average(name: str, field: StateField) -> bool:
        return field == ELEMENTWISE and name != kind.offset_to_iterate

    return {
        name: field._replace(is_narrow=True) if narrow and is_average(name, field) else field
        for name, field in signature_of(kind.rule).fields.items()
    }


@cached
def _settings_read(kind: type[Policy], wrapper: type[Policy] | None) -> list[tuple[Setting, Range]]:
    """All that a recorded step reads, but for `project`."""
    names = ("lr", *(name for name in fields_of(kind) if name not in ("lr", "project", "groups")))
    if kind.searches:
        names = tuple(name for name in names if name in OPTIONS)
    around = settings_in(wrapper, signature_of(wrapper.rule).hyperparameters) if wrapper else []
    return settings_in(kind, names) + [(key._replace(of_wrapper=True), r) for key, r in around]


class Group:
    """The settings of the leaves that one key of `groups` takes or, with no key, of all others."""

    def __init__(
        self, outer: Policy, wrapper: Policy | None, key: Key | None, label: str | None
    ) -> None:
        policy, own_wrapper = (outer, None) if key is None else group_policy(outer, key)
        wrapper, kind = own_wrapper or wrapper, type(policy)
        entry = {} if key is None else (outer.groups or {})[key]
        inherits = isinstance(entry, dict)
        self.pattern, self.inherits_rate = label, inherits and "lr" not in entry
        self.averages = policy.average is not None or kind.offset_to_average is not None
        self.bounds = policy.bounds or (None, None)
        limits = zip(("low", "high"), self.bounds, strict=True)
        neutral = {"l1": 0.0, "weight_decay": 0.0, "x_scale": 1.0}
        self.options_on = {name for name, limit in limits if limit is not None} | {
            name for name, off in neutral.items() if not same_value(getattr(policy, name), off)
        }
        """Of those that may have a value for each element, with `bounds` as "low" and "high"."""
        self.is_bounded = not self.options_on.isdisjoint(("low", "high"))
        self.project, self.has_l1 = policy.project, "l1" in self.options_on
        self.is_constrained = self.is_bounded or self.has_l1 or policy.project is not None
        self.has_x_scale = "x_scale" in self.options_on
        self.scales_by_start = isinstance(policy.x_scale, str)
        self.rule, self.reach = signature_of(kind.rule), reach_of(kind.rule, policy)
        self.rule_name = kind.__name__.lower() if kind.searches else self.rule.name
        self.fields, self.state_dtype = stored_fields(kind, policy.state_dtype), policy.state_dtype
        if wrapper:
            around = signature_of(type(wrapper).rule)
            extra = {wrapper_field(k, self.fields): field for k, field in around.fields.items()}
            self.rule_name, self.fields = f"{around.name}({self.rule.name})", self.fields | extra
        self.steps_rows = not (
            self.averages
            or policy.project
            or outer.accumulate > 1
            or self.reach.needs_whole_arrays
            or self.reach.draws_noise
            or any(field.starts_at_x for field in self.fields.values())
        )
        """Whether a row-sparse gradient may leave the other rows alone."""
        has_vectors = any(field.extent is Extent.ONE for field in self.fields.values())
        self.computes_outside_kernels = has_vectors or policy.project or self.reach.array_function
        self.watchers = [w for p in (policy, wrapper) if p and (w := watcher_of(type(p).rule))]

        self.arrays: dict[Setting, Array] = {}
        self.schedules: list[tuple[int, Setting, Interval]] = []
        """The numbers that are a schedule, or a 0-d array that may be changed in place."""
        switches, numbers = self._sort_settings(policy, wrapper)
        self.numbers: Numbers = list(numbers.values())
        name = self.rule.name if inherits else f"{label}:{self.rule.name}"
        self.tuner = name if self.reach.spans_model else None
        """Groups with the same tuner pool their sums, and share their Python values."""
        self.static = StaticSettings(
            kind,
            type(wrapper) if wrapper else None,
            tuple(switches.items()),
            tuple(numbers),
            tuple(self.arrays),
            tuple(watcher.revision() for watcher in self.watchers),
            self.reach.spans_model,
            self.reach.needs_whole_arrays,
            frozen=inherits and bool(entry.get("frozen")),
        )

    def check_state_dtype(self, name: str, dtype: str) -> None:
        if self.state_dtype and state_dtype(dtype) != "float32" and not self.static.frozen:
            raise ValueError(
                f"{name} has dtype {dtype}, but state_dtype is for float32 and 16-bit parameters; "
                "convert it, or use groups to give it state_dtype=None"
            )

    def _sort_settings(
        self, policy: Policy, wrapper: Policy | None
    ) -> tuple[dict[Setting, object], ...]:
        switches, numbers = {}, dict[Setting, object]()
        for key, allowed in _settings_read(type(policy), type(wrapper) if wrapper else None):
            value = key.value_in(wrapper if wrapper and key.of_wrapper else policy)
            if is_switch(allowed, value):
                switches[key] = None if value is None else allowed.read(key.name, value)
            elif isinstance(value, float | int | np.generic):
                numbers[key] = float(value)
            elif is_array(value):
                self.arrays[key] = value
            elif isinstance(allowed, Interval):
                self.schedules.append((len(numbers), key, allowed))
                numbers[key] = value
        (numbers if policy.project else switches)[Setting("project")] = policy.project
        return switches, numbers


class Settings:
    """All of a policy's groups. The first takes the leaves that no pattern matches."""

    def __init__(self, given: Policy) -> None:
        policy, wrapper = unwrapped(given)
        self.selector = Selector(keys := list(policy.groups or ()))
        labelled = zip((None, *keys), (None, *self.selector.labels), strict=True)
        self.groups = [Group(policy, wrapper, *each) for each in labelled]
        self.first_alike = _find_alike(self.groups)
        """For each group, the first with the same static settings and tuner."""
        self.key = keys, [(group.static, group.tuner) for group in self.groups]
        """All that a plan depends on."""
        self.numbers = [group.numbers for group in self.groups]
        self.accumulate, self.nonfinite = int(policy.accumulate), policy.nonfinite
        self.tuners = [
            (
                group.tuner,
                "" if group.tuner == group.rule.name else f"{group.pattern}:",
                tuple(group.rule.scalar_defaults),
                group.static.policy_type.tuned,
            )
            for group in self.groups
            if group.tuner
        ]
        """For `stats`: each one's name and prefix, the names of its values, and what picks some."""
        self.averages = any(group.averages for group in self.groups)
        self.is_constrained = any(group.is_constrained for group in self.groups)
        self.has_x_scale = any(group.has_x_scale for group in self.groups)
        self.has_schedules = any(group.schedules for group in self.groups)
        self.has_arrays = self.has_schedules or any(group.arrays for group in self.groups)
        self._views = _live_views(given)
        self._contents = [*chain(*self._views)]
        self._revisions = {w: w.revision() for group in self.groups for w in group.watchers}
        self.may_go_stale = bool(self._views or self._revisions)
        self._fields = fields_of(policy.__class__)

    def is_stale(self) -> bool:
        now = [*chain(*self._views)]
        if len(now) != len(self._contents) or any(map(operator.is_not, now, self._contents)):
            return True
        return any(watcher.revision() != seen for watcher, seen in self._revisions.items())

    def at(self, steps_taken: int, lr: float | None) -> list[Numbers]:
        """Each group's numbers for one step, with schedules called and `lr` overriding the rate."""
        results, values = [], {}
        for group in self.groups:
            results.append(numbers := group.numbers.copy())
            for index, setting, allowed in group.schedules:
                if id(source := numbers[index]) not in values:
                    values[id(source)] = source(steps_taken) if callable(source) else source
                try:
                    numbers[index] = Interval.read(allowed, setting.name, values[id(source)])
                except (TypeError, ValueError) as error:
                    raise type(error)(f"after {steps_taken} steps, {error}") from None
            if lr is not None and group.inherits_rate:
                numbers[0] = self._fields["lr"].range.read("lr", lr)
        return results

    def decay_of(self, path: str, last_group: int, numbers: list[Numbers]) -> float | str | None:
        """The `average` option of a leaf's group, unless its rule keeps an average of its own."""
        candidates = self.selector.candidates(path)
        static = self.groups[i := last_group if last_group in candidates else candidates[-1]].static
        if static.policy_type.offset_to_average:
            return None
        values = dict(static.switches) | dict(zip(static.numbers, numbers[i], strict=True))
        return cast(float | str | None, values[Setting("average")])

    def group_of(self, path: str, rule: str) -> Group:
        """With no array to test: of the groups that the leaf may have, one with its rule."""
        groups = [self.groups[i] for i in self.selector.candidates(path)]
        return next((group for group in groups if group.rule_name == rule), groups[-1])

    def assign(self, paths: Sequence[str], arrays: Sequence[Array]) -> list[int]:
        return self.selector.assign(paths, arrays)


def _find_alike(groups: Sequence[Group]) -> list[int]:
    """For each group, the first that shares its launches. Note which of their numbers differ."""
    firsts: dict[tuple[StaticSettings, str | None], int] = {}
    first_alike = [
        firsts.setdefault((group.static, group.tuner), i) for i, group in enumerate(groups)
    ]
    differing: dict[int, set[int]] = {}
    for group, i in zip(groups, first_alike, strict=True):
        if group is not (first := groups[i]):
            pairs = enumerate(zip(group.numbers, first.numbers, strict=True))
            found = {
                k
                for k, (a, b) in pairs
                if a is not b and not (type(a) is type(b) is float and a == b)
            }
            if not (group.inherits_rate and first.inherits_rate):  # `lr=` reaches only those
                found.add(0)
            differing.setdefault(i, set()).update(found)
    for group, i in zip(groups, first_alike, strict=True):
        if i in differing:
            group.static = group.static._replace(differing=frozenset(differing[i]))
    return first_alike


def _live_views(policy: Policy) -> list[Collection[Any]]:
    """Views of all that can change inside a policy's fields without an assignment to one."""
    views: list[Collection[Any]] = []
    pending = [value for value in vars(policy).values() if type(value) not in IMMUTABLE]
    for value in pending:
        if isinstance(value, Policy | dict):
            entries = value if isinstance(value, dict) else vars(value)
            views += (entries.values(), entries) if entries is value else (entries.values(),)
            pending += entries.values()
        elif isinstance(value, list):
            views.append(value)
    return views


def settings_of(policy: Policy, may_be_stale: bool = False) -> Settings:
    """A policy keeps its settings until one of its fields is assigned."""
    settings: Settings | None = policy.__dict__.get("_settings")
    if settings and settings.may_go_stale and not may_be_stale and settings.is_stale():
        policy.check_again()
        settings = None
    if settings is None:
        is_plain = IMMUTABLE.issuperset(map(type, vars(policy).values()))
        if is_plain and not watcher_of(type(policy).rule):
            settings = _shared_settings(policy.__class__, tuple(vars(policy).items()))
        vars(policy)["_settings"] = settings = settings or Settings(policy)
    return settings


@cached
def _shared_settings(kind: type[Policy], fields: tuple[tuple[str, object], ...]) -> Settings:
    """Cross-validation makes many optimizers from equal policies."""
    vars(policy := object.__new__(kind)).update(fields)
    return Settings(policy)
