"""The base of the solvers' policies, which refuses the options that a search cannot honour."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from .._arrays.types import Array
from .._policy.fields import fields_of, same_value
from .._policy.policy import OPTIONS, Policy, group_policy
from .iteration import take_iteration
from .method import Method

PENALTIES = ("weight_decay", "l1")


class NoState(NamedTuple):
    """A solver's state spans the model, so a leaf has none of its own."""


def descent(x: Array, g: Array, state: NoState, t: int) -> tuple[Array, NoState]:
    """Stands in for a rule, so that a solver's options and groups resolve as any policy's do."""
    return -g, state


@dataclass(kw_only=True)
class SolverPolicy(Policy):
    """A method that calls the function itself, and so finds the length of each step."""

    rule = staticmethod(descent)
    searches, take_iteration = True, staticmethod(take_iteration)
    method: ClassVar[type[Method[Any]]]
    per_group: ClassVar[tuple[str, ...]] = (*PENALTIES, "bounds", "x_scale")
    """The options that it honours and that groups may set."""

    def check(self) -> None:
        name, fields = type(self).__name__, fields_of(type(self))
        for option in sorted(OPTIONS.difference(self.per_group, ("maximize", "groups"))):
            if not same_value(getattr(self, option), fields[option].default):
                raise ValueError(
                    f"{name} cannot honour {option}; it takes maximize, groups, "
                    f"{', '.join(self.per_group)}"
                    + (". FISTA takes project" if option == "project" else "")
                )
        for option in PENALTIES:
            if callable(getattr(self, option)):
                raise ValueError(f"{name} needs a fixed function, so {option} cannot be a schedule")
        for pattern, entry in (self.groups or {}).items():
            if not isinstance(entry, dict):
                raise TypeError(f"{name} solves for the whole model, so a group must be a dict")
            group_policy(self, pattern)
            for option in entry.keys() - {*self.per_group, "frozen"}:
                if not same_value(entry[option], getattr(self, option)):
                    raise ValueError(f"in groups[{pattern!r}], {name} has one {option} for all")
