"""torch's `param_groups`, which are dicts that schedulers assign to, as a policy's fields."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._arrays.libraries import library_of
from .fields import fields_of, own_copy, same_value
from .policy import Policy, Wrapper

type Fields = dict[str, Any]


@dataclass(eq=False)
class _Number:
    """A schedule whose value is assigned, which is much quicker than changing the policy."""

    value: float

    def __call__(self, t: int) -> float:
        return self.value

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class _Among:
    paths: frozenset[str]

    def __call__(self, path: str, _: object) -> bool:
        return path in self.paths

    def __repr__(self) -> str:
        return f"<the group of {min(self.paths)!r}>"


def _rule_of(policy: Policy) -> Any:
    return policy.policy if isinstance(policy, Wrapper) else policy


class ParamGroups:
    """The first group's values become the policy's, and each later group's differences a group.

    If the policy has a schedule or groups of its own, "lr" scales all of its rates instead.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy, self._rule = policy, _rule_of(policy)
        self._fields = fields_of(type(self._rule))
        self._has_betas = {"beta1", "beta2"} <= self._fields.keys()
        self._has_groups = bool(policy.groups or self._rule.groups)
        self.keys = self._fields.keys() - {"groups"} | ({"betas"} if self._has_betas else set())
        self.paths: list[frozenset[str]] = []
        """Those of each group."""
        self._seen: list[list[object]] = []
        self._live: list[Fields] = []

    def defaults(self) -> Fields:
        """What torch's schedulers look for."""
        rule, names = self._rule, ("weight_decay", "momentum")
        found: Fields = {
            k: v for k in names if isinstance(v := getattr(rule, k, None), numbers.Real)
        }
        if self._has_betas and not (callable(rule.beta1) or callable(rule.beta2)):
            found["betas"] = rule.beta1, rule.beta2
        return {"lr": self._own_rate()} | found

    def _own_rate(self) -> float:
        rate = getattr(self._rule, "lr", 1.0)
        return 1.0 if callable(rate) else float(rate)

    def apply(self, groups: Sequence[Fields], opt: Any) -> None:
        """Bring an optimizer's policy up to date."""
        now = [[*group.values()] for group in groups]
        if list(map(_identities, now)) == list(map(_identities, self._seen)):
            return
        changes = self._changes(groups)
        if self._has_groups or self._rule.searches or callable(self._rule.lr):
            if any(changes[1:]) and self._has_groups:
                raise ValueError("set groups in the policy or in param_groups, but not in both")
            if any("lr" in own for own in changes[1:]):
                raise ValueError(f"{self._policy!r} has no one rate for a group to replace")
            rate, own_rate = changes[0].pop("lr"), self._own_rate()
            opt.lr_factor = rate / own_rate if own_rate else 1.0
        if not self._assigned(changes):
            live = [{k: self._as_live(k, value) for k, value in own.items()} for own in changes]
            opt.policy, self._live = self._policy_with(opt.policy, live), live
        # A tensor may be changed in place, so it is read again at every step.
        self._seen = [] if any(library_of(value) for own in now for value in own) else now

    def _changes(self, groups: Sequence[Fields]) -> list[Fields]:
        """The first group's fields, and then how each other group differs from it."""
        first, *others = map(self._fields_in, groups)
        for name in first.keys() & self._fields.keys():
            for own in others:  # what the first group sets for itself is not for the others
                own.setdefault(name, getattr(self._rule, name))
        inherited = self._rule.get_params(deep=False) | first
        differences = (
            {k: v for k, v in own.items() if not same_value(v, inherited[k])} for own in others
        )
        return [first, *differences]

    def _fields_in(self, group: Fields) -> Fields:
        own = {key: group[key] for key in group.keys() & self.keys - {"betas"}}
        if "betas" in group:
            own = dict(zip(("beta1", "beta2"), group["betas"], strict=True)) | own
        own["lr"] = group["lr"]
        return {k: float(v) if getattr(v, "ndim", 1) == 0 else v for k, v in own.items()}

    def _as_live(self, name: str, value: Any) -> Any:
        """Only what has moved from the policy's own value is likely to move again."""
        may_move = self._fields[name].schedulable and isinstance(value, numbers.Real)
        is_moved = may_move and value != getattr(self._rule, name) and not self._rule.searches
        return _Number(value) if is_moved else value

    def _assigned(self, changes: list[Fields]) -> bool:
        if [own.keys() for own in changes] != [own.keys() for own in self._live]:
            return False
        for own, live in zip(changes, self._live, strict=True):
            for name, value in own.items():
                if type(live[name]) is _Number and isinstance(value, numbers.Real):
                    live[name].value = value
                elif not same_value(live[name], value):
                    return False
        return True

    def _policy_with(self, current: Policy, live: list[Fields]) -> Policy:
        policy: Policy = own_copy(current)
        rule, (first, *others) = _rule_of(policy), live
        changed = {k: v for k, v in first.items() if not same_value(v, getattr(rule, k))}
        pairs = zip(self.paths[1:], others, strict=True)
        groups = {_Among(paths): own for paths, own in pairs if own and paths}
        rule.set_params(**changed | ({} if self._has_groups else {"groups": groups or None}))
        return policy


def _identities(values: list[object]) -> list[int]:
    return list(map(id, values))
