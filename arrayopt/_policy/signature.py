"""What an update function takes, and what its trace shows that it does."""

import inspect
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .._arrays.fields import StateField, array_fields
from .._arrays.types import Traced, cached
from .fields import Checked, fields_of
from .ranges import Bounds, Interval, Range, Tuple

OPTION_FIELDS = ("accumulated", "average", "remainder", "x_scale")
"""The state that options keep beside the rule's."""


class RuleSignature(NamedTuple):
    name: str
    hyperparameters: tuple[str, ...]
    state_type: Callable[..., Any]
    fields: dict[str, StateField]
    scalar_defaults: dict[str, object]
    """The fields of the state that have a default are plain Python values."""


@cached
def signature_of(rule: Callable[..., object]) -> RuleSignature:
    rule = inspect.unwrap(rule)
    name, parameters = rule.__name__, list(inspect.signature(rule).parameters.values())
    keywords = tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)
    if len(parameters) - len(keywords) != 4:
        raise TypeError(f"the rule {name} must take (x, g, state, t), and the rest by keyword")
    state_type: Any = typing.get_type_hints(rule).get(parameters[2].name)
    if not hasattr(state_type, "_fields"):
        raise TypeError(f"the state of the rule {name} must be annotated with a NamedTuple class")
    for taken in set(state_type._fields) & set(OPTION_FIELDS):
        raise TypeError(f"the state of {name} cannot have a field {taken!r}; an option uses it")
    fields = array_fields(state_type)
    defaults = {k: value for k, value in state_type._field_defaults.items() if k not in fields}
    return RuleSignature(name, keywords, state_type, fields, defaults)


class Setting(NamedTuple):
    """One value of a policy: a field, or an entry of a field that holds a tuple."""

    name: str
    entry: int | None = None
    of_wrapper: bool = False

    def value_in(self, policy: Checked) -> Any:
        value = getattr(policy, self.name)
        return value if self.entry is None or value is None else value[self.entry]

    def __str__(self) -> str:
        return self.name if self.entry is None else f"{self.name}[{self.entry}]"


@cached
def settings_in(kind: type[Checked], names: tuple[str, ...]) -> list[tuple[Setting, Range]]:
    fields, settings = fields_of(kind), list[tuple[Setting, Range]]()
    for name in names:
        if name not in fields:
            raise TypeError(f"{kind.__name__} needs a field {name!r}, and @dataclass(kw_only=True)")
        if isinstance(allowed := fields[name].range, Tuple | Bounds):
            settings += [(Setting(name, i), each) for i, each in enumerate(allowed.intervals)]
        else:
            settings.append((Setting(name), allowed))
    return settings


def is_switch(allowed: Range, value: object) -> bool:
    """A switch is compiled into the step. Any other setting may change freely."""
    return value is None or isinstance(value, str) or not isinstance(allowed, Interval)


def by_field(values: Mapping[Setting, object], of_wrapper: bool = False) -> dict[str, Traced]:
    """Put the entries of tuples together again."""
    fields: dict[str, Traced] = {}
    for key in sorted(values, key=lambda key: key.entry or 0):
        if key.of_wrapper is of_wrapper:
            whole = key.entry is None
            fields[key.name] = values[key] if whole else (*fields.get(key.name, ()), values[key])
    return fields
