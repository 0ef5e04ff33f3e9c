"""The description of one field of a leaf's state."""

from enum import Enum
from typing import Any, NamedTuple, get_type_hints

from .dtypes import precision, state_dtype
from .types import Array, unaliased


class Extent(Enum):
    """How much of a state field there is for each leaf."""

    ELEMENTS = "a number for each element"
    ONE = "one number"
    ANY = "an array of any shape"


class StateField(NamedTuple):
    extent: Extent = Extent.ELEMENTS
    starts_at_x: bool = False
    """Otherwise it starts at zero."""
    is_narrow: bool = False
    """Whether it holds only the values of bfloat16. Users still see it in its `dtype`."""

    def dtype(self, parameter_dtype: str) -> str:
        return (state_dtype if self.extent is Extent.ELEMENTS else precision)(parameter_dtype)


ELEMENTWISE = StateField()


class Outer(NamedTuple):
    """As a result of an array function, it stands for the product of its two arrays.

    Over the last two axes of a leaf, they have a number for each row and one for each column.
    """

    rows: Array
    columns: Array


def field_of(annotation: object) -> StateField:
    marks = getattr(unaliased(annotation), "__metadata__", ())
    return next((mark for mark in marks if isinstance(mark, StateField)), ELEMENTWISE)


def array_fields(state_type: Any) -> dict[str, StateField]:
    """Those of a rule's named tuple that have no default, or are marked as arrays."""
    hints = get_type_hints(state_type, include_extras=True)
    fields = {name: field_of(hints.get(name)) for name in state_type._fields}
    defaults = state_type._field_defaults
    return {k: f for k, f in fields.items() if k not in defaults or f is not ELEMENTWISE}
