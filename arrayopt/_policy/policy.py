"""Policy: a rule's settings, and the options that every rule shares."""

import copy
import inspect
import math
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from array_api_compat import array_namespace, device

from .._arrays.dtypes import dtype_name, precision
from .._arrays.types import Array, Schedule, cached
from .direct import as_state
from .fields import Checked, fields_of, same_value
from .math import Extent, StartsAtX, extent_of
from .ranges import Averaging, Bounds, Choice, Count, Elements, Instance, Limit, Rate

WHOLE_MODEL_OPTIONS = ("nonfinite", "accumulate", "clip_norm", "groups")
OPTION_FIELDS = ("accumulated", "average", "remainder")
"""The state that options keep beside the rule's."""
INHERITED_OPTIONS = ("maximize", "clip_value", "lr_scale", "bounds", "project", "average")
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
    - The rule.
    - `lr_scale`: a number or an array that multiplies the whole change.
    - `bounds`: `(low, high)`, each a number, an array or None.
    - `project`: a function from each new parameter array to the one to keep.
    - `average`: keep an average of the iterates, with a decay or "uniform".

    `groups` maps glob patterns over paths to a dict of other values, or to another policy.
    """

    maximize: bool = False
    nonfinite: Literal["raise", "skip", "propagate"] = "raise"
    accumulate: Count = 1
    clip_value: Limit = None
    clip_norm: Limit = None
    weight_decay: Rate = 0.0
    decoupled_weight_decay: bool = False
    lr_scale: Annotated[float | Schedule | Array, Elements(0, math.inf, "[)")] = 1.0
    bounds: Annotated[tuple[Any, Any] | None, Bounds()] = None
    project: Annotated[Callable[[Array], Array] | None, Instance(Callable, "a function")] = None
    average: Annotated[float | Schedule | Literal["uniform"] | None, Averaging(0, 1, "()")] = None
    groups: Annotated[dict[str, Any] | None, Instance(dict, "a dict keyed by patterns")] = None

    rule: ClassVar[Callable[..., tuple[Array, Any]]]
    squares_gradient: ClassVar[bool] = True
    """Whether a gradient whose square overflows would ruin the rule's state."""
    overflow_advice: ClassVar[str] = ""
    """Ends the message of a `NonFiniteError`."""
    offset_to_average: ClassVar[Any] = None
    """For a rule with an average of its own: from its state and policy, that average less x."""
    _settings: ClassVar[Any] = None
    """An instance caches here what its fields resolve to."""

    def init_state(self, x: Array) -> Any:
        """Return the starting state for calling the update function directly on `x`."""
        xp, rule, like = array_namespace(x), signature_of(self.__class__), as_state(x, x)
        real = getattr(xp, precision(dtype_name(x)))

        def start(name: str, extent: Extent) -> Array:
            if extent is not Extent.ELEMENTS:
                return xp.zeros((), dtype=real, device=device(x))
            return xp.asarray(like, copy=True) if name in rule.starts_at_x else xp.zeros_like(like)

        return rule.state_type(**{name: start(name, e) for name, e in rule.array_fields.items()})

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        """Pick, from the whole-model values of the state, what `Optimizer.stats` reports."""
        return {}

    def check(self) -> None:
        takes = signature_of(self.__class__).hyperparameters if self.decoupled_weight_decay else ()
        if "weight_decay" in takes:
            raise ValueError(
                f"decoupled_weight_decay=True is not allowed: decay is part of the rule of "
                f"{type(self).__name__}"
            )
        for pattern in self.groups or ():
            group_policy(self, pattern)

    def _assign(self, changes: dict[str, Any]) -> None:
        super()._assign(changes)
        self.__dict__.pop("_settings", None)


@dataclass(kw_only=True)
class Wrapper(Policy):
    """A policy whose rule takes, in place of the gradient, the step of the `policy` inside it.

    An option set on either applies to the whole.
    """

    policy: Annotated[Policy, Instance(Policy, "a policy")] = field(kw_only=False)

    def check(self) -> None:
        check_policy_argument(self.policy)
        if isinstance(self.policy, Wrapper):
            raise ValueError(f"{type(self).__name__} cannot hold a {type(self.policy).__name__}")
        unwrapped(self)


def unwrapped(policy: Policy) -> tuple[Policy, Wrapper | None]:
    """The policy that takes the gradient, with all the options, and any wrapper around it."""
    if not isinstance(policy, Wrapper):
        return policy, None
    inner, changes = copy.copy(policy.policy), {}
    for name, option in fields_of(Policy).items():
        if not same_value(value := getattr(policy, name), option.default):
            own = getattr(inner, name)
            if not (
                same_value(own, fields_of(type(inner))[name].default) or same_value(own, value)
            ):
                raise ValueError(f"{name} is set on both {type(policy).__name__} and its policy")
            changes[name] = value
    inner._assign(changes)
    return inner, policy


def ascends(policy: Policy) -> bool:
    return policy.maximize or (isinstance(policy, Wrapper) and policy.policy.maximize)


class RuleSignature(NamedTuple):
    """What an update function takes."""

    name: str
    hyperparameters: tuple[str, ...]
    state_type: Any
    array_fields: dict[str, Extent]
    starts_at_x: tuple[str, ...]
    scalar_defaults: dict[str, Any]
    """The fields of the state that have a default are plain Python values."""
    spans_model: bool
    """Whether it uses `totals`. Its count and its scalars are then kept once, for all arrays."""


@cached
def signature_of(policy_type: type[Policy]) -> RuleSignature:
    rule, name = inspect.unwrap(policy_type.rule), policy_type.__name__
    parameters = list(inspect.signature(rule).parameters.values())
    keywords = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    if len(parameters) - len(keywords) != 4:
        raise TypeError(f"the rule of {name} must take (x, g, state, t), and the rest by keyword")
    state_type: Any = typing.get_type_hints(rule).get(parameters[2].name)
    if not hasattr(state_type, "_fields"):
        raise TypeError(f"the state of {name}'s rule must be annotated with a NamedTuple class")
    needed = keywords if issubclass(policy_type, Wrapper) else ("lr", *keywords)
    for missing in (key for key in needed if key not in fields_of(policy_type)):
        raise TypeError(f"{name} needs a field {missing!r}, and @dataclass(kw_only=True)")
    for taken in set(state_type._fields) & set(OPTION_FIELDS):
        raise TypeError(f"the state of {name} cannot have a field {taken!r}; an option uses it")
    hints = typing.get_type_hints(state_type, include_extras=True)
    arrays = [key for key in state_type._fields if key not in state_type._field_defaults]
    return RuleSignature(
        rule.__name__,
        keywords,
        state_type,
        {key: extent_of(hints.get(key)) for key in arrays},
        tuple(key for key in arrays if hints.get(key) == StartsAtX),
        state_type._field_defaults,
        "totals" in (*rule.__code__.co_names, *rule.__code__.co_freevars),
    )


def group_policy(policy: Policy, pattern: str) -> tuple[Policy, Wrapper | None]:
    """The policy that one entry of `policy.groups` stands for, and the entry's own wrapper."""
    entry = (policy.groups or {})[pattern]
    try:
        if not isinstance(pattern, str):
            raise TypeError("a pattern must be a string")
        if isinstance(entry, dict):
            return _overridden(policy, entry), None
        check_policy_argument(entry)
        inner, wrapper = unwrapped(entry)
        return _replaced(policy, inner), wrapper
    except (TypeError, ValueError) as error:
        raise type(error)(f"in groups[{pattern!r}], {error}") from None


def _overridden(policy: Policy, entry: dict[str, Any]) -> Policy:
    changes = dict(entry)
    Choice((False, True)).read("frozen", changes.pop("frozen", False))
    rule = signature_of(policy.__class__)
    for name in changes:
        _refuse_whole_model_option(name)
        if rule.spans_model and name in rule.hyperparameters and name != "weight_decay":
            raise ValueError(
                f"{name} cannot differ, because {type(policy).__name__} tunes itself over the "
                "whole model; use lr_scale, or give the group a policy of its own"
            )
    derived = copy.copy(policy)
    derived._assign(changes | {"groups": None})
    return derived


def _replaced(policy: Policy, entry: Policy) -> Policy:
    fields, changes = fields_of(entry.__class__), {}
    for name in (*WHOLE_MODEL_OPTIONS, *INHERITED_OPTIONS):
        if same_value(getattr(entry, name), fields[name].default):
            changes[name] = getattr(policy, name)
        elif not same_value(getattr(entry, name), getattr(policy, name)):
            _refuse_whole_model_option(name)
    derived = copy.copy(entry)
    derived._assign(changes | {"groups": None})
    return derived


def _refuse_whole_model_option(name: str) -> None:
    if name in WHOLE_MODEL_OPTIONS:
        raise ValueError(f"{name} spans the whole model; set it on the outer policy")


def check_policy_argument(policy: Any) -> None:
    if not isinstance(policy, Policy) or not hasattr(policy, "rule"):
        raise TypeError(f"expected a policy such as arrayopt.Adam(), got {policy!r}")
