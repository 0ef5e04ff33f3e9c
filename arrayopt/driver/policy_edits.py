"""Describing a policy, to tell a changed script from changes that a callback made in mid-run."""

import numbers
import zlib
from typing import Any

from .._arrays.libraries import to_numpy
from .._checkpoint.values import Encoder
from .._policy.fields import Checked
from .._policy.policy import Policy
from .._policy.selection import label_of


def described(policy: Policy) -> dict[str, str]:
    """A text for each field, nested ones too. All code looks alike, as it comes from the script."""
    return {
        name: _text(value)
        for name, value in ({"policy's type": policy} | policy.get_params()).items()
    }


def _text(value: Any, is_listed: bool = True) -> str:
    """The fields of an object that `is_listed` have entries of their own."""
    if isinstance(value, Checked):
        return type(value).__name__ + ("" if is_listed else _text(value.get_params(deep=False)))
    if isinstance(value, dict):
        entries = (f"{label_of(k, i)}: {_text(value[k], False)}" for i, k in enumerate(value))
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        return "(" + ", ".join(_text(entry, False) for entry in value) + ")"
    if hasattr(value, "shape") and not isinstance(value, numbers.Real):
        return f"an array with the checksum {zlib.crc32(to_numpy(value).astype(float).tobytes())}"
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return repr(float(value))
    return repr(value) if isinstance(value, bool | str | None) else "a function"


def edits_to(policy: Policy, before: dict[str, str]) -> dict[str, Any]:
    """The fields that differ from a description, for `set_params`, if a file can hold them."""
    changed = {k: v for k, v in policy.get_params().items() if _text(v) != before.get(k)}
    return {name: value for name, value in changed.items() if _can_be_saved(value)}


def _can_be_saved(value: object) -> bool:
    try:
        Encoder().encode(value, "")
    except TypeError:
        return False
    return True
