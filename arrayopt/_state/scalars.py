"""The Python values in rules' states, and their form as plain data."""

from collections.abc import Mapping
from typing import Any

from .._policy.policy import RuleSignature

COHORT_KEY = "leaf "
"""Begins the key of scalars that belong to a cohort, and not to a tuner."""


def plain(value: Any) -> Any:
    """Named tuples as dicts and tuples as lists, all copied."""
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: plain(entry) for key, entry in value.items()}
    return list(map(plain, value)) if isinstance(value, tuple | list) else value


def _revived(value: Any, like: Any) -> Any:
    """Undo `plain`, taking types from a rule's default values and never from the data."""
    if hasattr(like, "_fields"):
        return type(like)(
            **{name: _revived(value[name], getattr(like, name)) for name in like._fields}
        )
    if isinstance(like, tuple):
        return tuple(map(float, value))
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r} is not a number")
    return value


def scalars_of(scalars: Mapping[str, Any], key: str, rule: RuleSignature) -> tuple[Any, ...]:
    """The values under `key` as the rule's own types, or those that it starts with."""
    defaults = (*rule.scalar_defaults.values(), *[0] * rule.spans_model)
    values = scalars.get(key, defaults)
    if isinstance(values, tuple):
        return values
    return tuple(_revived(*each) for each in zip(values, defaults, strict=True))
