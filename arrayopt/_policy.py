"""Policy: a rule's settings, and the options that every rule shares."""

import copy
import inspect
import math
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from array_api_compat import array_namespace

from ._fields import Checked, fields_of, same_value
from ._math import as_state
from ._ranges import Averaging, Bounds, Choice, Count, Elements, Instance, Limit, Rate
from ._typing import Array, Schedule, cached

WHOLE_MODEL_OPTIONS = ("nonfinite", "accumulate", "clip_norm", "groups")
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
    _settings: ClassVar[Any] = None
    """An instance caches here what its fields resolve to."""

    def init_state(self, x: Array) -> Any:
        """Return the starting state for calling the update function directly on `x`."""
        xp, rule, like = array_namespace(x), signature_of(self.__class__), as_state(x, x)
        return rule.state_type(**{name: xp.zeros_like(like) for name in rule.array_fields})

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        """Pick, from the whole-model values of the state, what `Optimizer.stats` reports."""
        return {}

    def check(self) -> None:
        for pattern in self.groups or ():
            group_policy(self, pattern)

    def _assign(self, changes: dict[str, Any]) -> None:
        super()._assign(changes)
        self.__dict__.pop("_settings", None)


class RuleSignature(NamedTuple):
    """What an update function takes."""

    name: str
    hyperparameters: tuple[str, ...]
    state_type: Any
    array_fields: tuple[str, ...]
    shared_defaults: dict[str, Any]
    """The fields of the state that have a default are kept once, for the whole model."""


@cached
def signature_of(policy_type: type[Policy]) -> RuleSignature:
    parameters = inspect.signature(policy_type.rule).parameters
    state_type = typing.get_type_hints(policy_type.rule)["state"]
    return RuleSignature(
        policy_type.rule.__name__,
        tuple(name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY),
        state_type,
        tuple(name for name in state_type._fields if name not in state_type._field_defaults),
        state_type._field_defaults,
    )


def group_policy(policy: Policy, pattern: str) -> Policy:
    """The policy that one entry of `policy.groups` stands for."""
    entry = (policy.groups or {})[pattern]
    try:
        if not isinstance(pattern, str):
            raise TypeError("a pattern must be a string")
        if isinstance(entry, dict):
            return _overridden(policy, entry)
        check_policy_argument(entry)
        return _replaced(policy, entry)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in groups[{pattern!r}], {error}") from None


def _overridden(policy: Policy, entry: dict[str, Any]) -> Policy:
    changes = dict(entry)
    Choice((False, True)).read("frozen", changes.pop("frozen", False))
    rule = signature_of(policy.__class__)
    for name in changes:
        _refuse_whole_model_option(name)
        if rule.shared_defaults and name in rule.hyperparameters and name != "weight_decay":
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
