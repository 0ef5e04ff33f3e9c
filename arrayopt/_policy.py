"""Policy: a rule's settings, and the options that every rule shares."""

import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from ._fields import Checked, Field, fields_of
from ._ranges import Interval, Limit, Rate
from ._typing import Array, cached


@dataclass(kw_only=True)
class Policy(Checked):
    """The settings of one update rule. A policy never holds the state of a run.

    Every policy takes these options, which apply in this order:

    - `nonfinite`: on a NaN or infinite gradient, "raise" `NonFiniteError` with nothing changed,
      "skip" the step, or "propagate" the values without looking.
    - `clip_norm`: scale the gradient down to at most this norm, taken over the whole model.
    - `weight_decay`: add `weight_decay * x` to the gradient or, with `decoupled_weight_decay`,
      shrink `x` by `lr * weight_decay`.
    """

    nonfinite: Literal["raise", "skip", "propagate"] = "raise"
    clip_norm: Limit = None
    weight_decay: Rate = 0.0
    decoupled_weight_decay: bool = False

    rule: ClassVar[Callable[..., tuple[Array, Any]]]
    squares_gradient: ClassVar[bool] = True
    """Whether a gradient whose square overflows would ruin the rule's state."""
    overflow_advice: ClassVar[str] = ""
    """Ends the message of a `NonFiniteError`."""

    def init_state(self, x: Array) -> Any:
        """Return the starting state for calling the update function directly on `x`."""
        xp, rule = array_namespace(x), signature_of(self.__class__)
        return rule.state_type(**{name: xp.zeros_like(x) for name in rule.array_fields})

    @staticmethod
    def tuned(shared: dict[str, Any]) -> dict[str, float]:
        """Pick, from the whole-model values of the state, what `Optimizer.stats` reports."""
        return {}

    @functools.cached_property
    def _settings(self) -> "Settings":
        return Settings(self)

    def _assign(self, changes: dict[str, Any]) -> None:
        super()._assign(changes)
        self.__dict__.pop("_settings", None)


class RuleSignature(NamedTuple):
    """What an update function takes."""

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
        tuple(name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY),
        state_type,
        tuple(name for name in state_type._fields if name not in state_type._field_defaults),
        state_type._field_defaults,
    )


class Form(NamedTuple):
    """The part of a policy that shapes a recorded step. Its numbers may change freely."""

    policy_type: type[Policy]
    switches: tuple[tuple[str, Any], ...]
    numbers: tuple[str, ...]


class Settings:
    """A policy's fields, split into its form and the numbers that each step is given."""

    def __init__(self, policy: Policy) -> None:
        switches = []
        numbers: dict[str, Any] = {"lr": None}  # the rate comes first
        self.varying: list[tuple[int, Field, Any]] = []
        for name, field in fields_of(policy.__class__).items():
            given = getattr(policy, name)
            value = field.read(given)
            if value is None or not isinstance(field.range, Interval):
                switches.append((name, value))
                continue
            if not isinstance(given, float | int | np.generic):  # a schedule or a mutable array
                self.varying.append((0 if name == "lr" else len(numbers), field, given))
            numbers[name] = value
        self.form = Form(type(policy), tuple(switches), tuple(numbers))
        self.numbers = list(numbers.values())
        self.lr_range = fields_of(policy.__class__)["lr"].range

    def at(self, steps_taken: int, lr: float | None) -> list[float]:
        """The numbers for one step, with schedules called and `lr` overriding the rate."""
        numbers = self.numbers.copy()
        for index, field, source in self.varying:
            value = source(steps_taken) if callable(source) else source
            try:
                numbers[index] = field.range.read(field.name, value)
            except (TypeError, ValueError) as error:
                raise type(error)(f"after {steps_taken} steps, {error}") from None
        if lr is not None:
            numbers[0] = self.lr_range.read("lr", lr)
        return numbers


def check_policy_argument(policy: Any) -> None:
    if not isinstance(policy, Policy) or not hasattr(policy, "rule"):
        raise TypeError(f"expected a policy such as arrayopt.Adam(), got {policy!r}")
