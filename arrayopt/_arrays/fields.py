"""The description of one field of a leaf's state."""

from enum import Enum
from typing import NamedTuple

from .dtypes import precision, state_dtype


class Extent(Enum):
    """How much of a state field there is for each leaf."""

    ELEMENTS = "a number for each element"
    ONE = "one number"
    ANY = "an array of any shape"


class StateField(NamedTuple):
    extent: Extent = Extent.ELEMENTS
    starts_at_x: bool = False
    """Otherwise it starts at zero."""

    def dtype(self, parameter_dtype: str) -> str:
        return (state_dtype if self.extent is Extent.ELEMENTS else precision)(parameter_dtype)


ELEMENTWISE = StateField()


def field_of(annotation: object) -> StateField:
    marks = getattr(annotation, "__metadata__", ())
    return next((mark for mark in marks if isinstance(mark, StateField)), ELEMENTWISE)
