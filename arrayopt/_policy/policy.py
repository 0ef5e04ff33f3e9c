"""Policy: a rule's settings, and the options that every rule shares."""

import copy
import dataclasses
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from array_api_compat import array_namespace, device

from .._arrays.dtypes import dtype_name, precision
from .._arrays.fields import Extent, StateField
from .._arrays.types import Array, Schedule
from .direct import as_state
from .fields import Checked, same_value
from .ranges import Averaging, Bounds, Choice, Count, Elements, Instance, Limit, Rate, Scales
from .reach import reach_of
from .selection import Key
from .signature import signature_of

WHOLE_MODEL_OPTIONS = ("nonfinite", "accumulate", "clip_norm", "groups")
INHERITED_OPTIONS = (
    "maximize", "clip_value", "l1", "x_scale", "lr_scale", "bounds", "project", "average",
    "state_dtype",
)  # fmt: skip
"""What a group's own policy takes from the outer one, unless it sets them."""


@dataclass(kw_only=True)
class Policy(Checked):
    """The settings of one update rule. A policy never holds the state of a run.

    Every policy takes these options, which apply in this order:

    - `maximize`: ascend.
    - `nonfinite`: on a NaN or infinite gradient, "raise" `NonFiniteError` with nothing changed,
      "skip" the step, or "propagate" the values without looking.
    - `accumulate`: average this many gradients into each step.
    - `clip_value`, `clip_norm`: clip each element, and then the norm of the whole model.
    - `weight_decay`: add `weight_decay * x` to the gradient or, with `decoupled_weight_decay`,
      shrink `x` by `lr * weight_decay`.
    - `l1`: add `l1 * abs(x)` to the loss. A step stops at zero, so zeros are exact.
    - `x_scale`: run the rule and the stopping test in the units `x / x_scale`. It is a number, an
      array, or "x0" for the size of each starting value.
    - The rule.
    - `lr_scale`: a number or an array that multiplies the whole change.
    - `bounds`: `(low, high)`, each a number, an array or None.
    - `project`: a function from an array to the nearest allowed one, as in `ao.projections`.
    - `average`: keep an average of the iterates, with a decay or "uniform".

    `state_dtype="bfloat16"` halves the memory of the rule's averages, and rounds them at random.

    `groups` maps glob patterns over paths, or functions of `(path, array)`, to a dict of other
    values or to another policy.
    """

    maximize: bool = False
    nonfinite: Literal["raise", "skip", "propagate"] = "raise"
    accumulate: Count = 1
    clip_value: Limit = None
    clip_norm: Limit = None
    weight_decay: Rate = 0.0
    decoupled_weight_decay: bool = False
    l1: Annotated[float | Schedule | Array, Elements(0, math.inf, "[)")] = 0.0
    x_scale: Annotated[float | Array | Literal["x0"], Scales(0, math.inf, "()")] = 1.0
    lr_scale: Annotated[float | Schedule | Array, Elements(0, math.inf, "[)")] = 1.0
    bounds: Annotated[tuple[Any, Any] | None, Bounds()] = None
    project: Annotated[Callable[[Array], Array] | None, Instance(Callable, "a function")] = None
    average: Annotated[float | Schedule | Literal["uniform"] | None, Averaging(0, 1, "()")] = None
    state_dtype: Literal["bfloat16", None] = None
    groups: Annotated[dict[Any, Any] | None, Instance(dict, "a dict keyed by patterns")] = None

    rule: ClassVar[Callable[..., tuple[Array, Any]]]
    searches: ClassVar[bool] = False
    """Whether it is a solver, which calls the function itself."""
    take_iteration: ClassVar[Callable[..., Any]]
    """A solver's step, from an optimizer, the parameters and a function."""
    squares_gradient: ClassVar[bool] = True
    """Whether a gradient whose square overflows would ruin the rule's state."""
    is_isotropic: ClassVar[bool] = False
    """Whether the step is a sum of gradients, each times a fixed number."""
    overflow_advice: ClassVar[str] = ""
    """Ends the message of a `NonFiniteError`."""
    offset_to_average: ClassVar[Callable[..., Array] | None] = None
    """For a rule with an average of its own: from its state and policy, that average less x."""
    offset_to_iterate: ClassVar[str | None] = None
    """For a rule with a second iterate, which constraints hold too: the field of it less x."""
    _given: ClassVar[frozenset[str]] = frozenset()
    """An instance notes here the options that were set, since one may equal its default."""

    def __new__(cls, *_: object, **fields: object) -> Self:
        policy = super().__new__(cls)
        vars(policy)["_given"] = _chosen(fields)
        return policy

    def is_given(self, name: str) -> bool:
        return name in self._given or super().is_given(name)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_given": self._given}

    def __eq__(self, other: object) -> bool:
        """A default that was given counts where it takes the place of an inherited value."""
        if not isinstance(other, Policy) or super().__eq__(other) is not True:
            return False
        return all(map(Checked.__eq__, _resolved(self), _resolved(other)))

    def init_state(self, x: Array) -> Any:
        """Return the starting state for calling the update function directly on `x`."""
        xp, rule, like = array_namespace(x), signature_of(type(self).rule), as_state(x, x)
        real = getattr(xp, precision(dtype_name(x)))

        def start(field: StateField) -> Array:
            if field.extent is not Extent.ELEMENTS:
                return xp.zeros((), dtype=real, device=device(x))
            return xp.asarray(like, copy=True) if field.starts_at_x else xp.zeros_like(like)

        return rule.state_type(**{name: start(field) for name, field in rule.fields.items()})

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        """Pick, from the whole-model values of the state, what `Optimizer.stats` reports."""
        return {}

    def check(self) -> None:
        if self.decoupled_weight_decay and rule_decays(type(self)):
            raise ValueError(
                f"decoupled_weight_decay=True is not allowed: decay is part of the rule of "
                f"{type(self).__name__}"
            )
        for pattern in self.groups or ():
            group_policy(self, pattern)

    def _assign(self, changes: dict[str, Any]) -> None:
        super()._assign(changes)
        vars(self).pop("_settings", None)
        vars(self)["_given"] = self._given | _chosen(changes)


OPTIONS = frozenset(option.name for option in dataclasses.fields(Policy))


def _chosen(fields: Collection[str]) -> frozenset[str]:
    """A call that passes every option is a copy, such as `dataclasses.replace` makes."""
    return frozenset() if OPTIONS.issubset(fields) else OPTIONS.intersection(fields)


@dataclass(kw_only=True)
class Wrapper(Policy):
    """A policy whose rule takes, in place of the gradient, the step of the `policy` inside it.

    An option set on either applies to the whole.
    """

    policy: Annotated[Policy, Instance(Policy, "a policy")] = field(kw_only=False)

    def check(self) -> None:
        check_policy_argument(self.policy, type(self).__name__)
        if isinstance(self.policy, Wrapper):
            raise ValueError(f"{type(self).__name__} cannot hold a {type(self.policy).__name__}")
        unwrapped(self)


def unwrapped(policy: Policy) -> tuple[Policy, Wrapper | None]:
    """The policy that takes the gradient, with all the options, and any wrapper around it."""
    if not isinstance(policy, Wrapper):
        return policy, None
    inner, changes = copy.copy(policy.policy), {}
    for name in filter(policy.is_given, sorted(OPTIONS)):
        changes[name] = getattr(policy, name)
        if inner.is_given(name) and not same_value(getattr(inner, name), changes[name]):
            raise ValueError(f"{name} is set on both {type(policy).__name__} and its policy")
    inner._assign(changes)
    return inner, policy


def ascends(policy: Policy) -> bool:
    return unwrapped(policy)[0].maximize


def rule_decays(policy_type: type[Policy]) -> bool:
    return "weight_decay" in signature_of(policy_type.rule).hyperparameters


def _resolved(policy: Policy) -> list[Policy]:
    inner = unwrapped(policy)[0]
    return [inner, *(group_policy(inner, pattern)[0] for pattern in inner.groups or ())]


def group_policy(policy: Policy, pattern: Key) -> tuple[Policy, Wrapper | None]:
    """The policy that one entry of `policy.groups` stands for, and the entry's own wrapper."""
    entry = (policy.groups or {})[pattern]
    try:
        if not (isinstance(pattern, str) or callable(pattern)):
            raise TypeError("a key must be a string, or a function of a path and an array")
        if isinstance(entry, dict):
            return _overridden(policy, entry), None
        check_policy_argument(entry, "a group")
        inner, wrapper = unwrapped(entry)
        return _replaced(policy, inner), wrapper
    except (TypeError, ValueError) as error:
        raise type(error)(f"in groups[{pattern!r}], {error}") from None


def _overridden(policy: Policy, entry: dict[str, Any]) -> Policy:
    changes = dict(entry)
    Choice((False, True)).read("frozen", changes.pop("frozen", False))
    rule = type(policy).rule
    for name in changes:
        _refuse_whole_model_option(name)
        is_rules = name in signature_of(rule).hyperparameters and name not in OPTIONS
        if is_rules and reach_of(rule, policy).spans_model:
            raise ValueError(
                f"{name} cannot differ, because {type(policy).__name__} tunes itself over the "
                "whole model; use lr_scale, or give the group a policy of its own"
            )
    derived = copy.copy(policy)
    derived._assign(changes | {"groups": None})
    return derived


def _replaced(policy: Policy, entry: Policy) -> Policy:
    changes = {}
    for name in (*WHOLE_MODEL_OPTIONS, *INHERITED_OPTIONS):
        if not entry.is_given(name) or (name == "groups" and not entry.groups):
            changes[name] = getattr(policy, name)
        elif not same_value(getattr(entry, name), getattr(policy, name)):
            _refuse_whole_model_option(name)
    derived = copy.copy(entry)
    derived._assign(changes | {"groups": None})
    return derived


def _refuse_whole_model_option(name: str) -> None:
    if name in WHOLE_MODEL_OPTIONS:
        raise ValueError(f"{name} spans the whole model; set it on the outer policy")


def check_policy_argument(policy: Any, needs_rule: str = "") -> None:
    """`needs_rule` names the caller, if that cannot take a solver."""
    if not isinstance(policy, Policy) or not hasattr(policy, "rule"):
        raise TypeError(f"expected a policy such as arrayopt.Adam(), got {policy!r}")
    if needs_rule and policy.searches:
        raise TypeError(
            f"{needs_rule} needs a rule that steps on gradients at a rate, such as Adam; "
            f"{type(policy).__name__} is a solver, for minimize or Optimizer.step(params, fun)"
        )
