"""The values a policy's field may take, written once in its annotation."""

import math
import numbers
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from ._typing import Schedule


class Range:
    """The values of one field."""

    def read(self, name: str, value: Any) -> Any:
        """Return `value` as a plain Python value, or raise an error that names the field."""
        raise NotImplementedError

    def refusal(self, name: str, value: Any) -> str:
        return f"{name}={value!r} is not allowed: it must be {self}"


@dataclass(frozen=True)
class Interval(Range):
    """Real numbers from `low` to `high`. `ends` says which ends belong, as in "[)"."""

    low: float
    high: float
    ends: Literal["[]", "[)", "(]", "()"]
    guards_division: bool = False
    """Whether a value that rounds to zero in the parameters' dtype must be refused."""

    def read(self, name: str, value: Any) -> float:
        number = value
        if type(value) is not float:
            if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
                number = value.item()
            if not isinstance(number, numbers.Real) or isinstance(number, bool):
                raise TypeError(self.refusal(name, value))
            number = float(number)
        if (
            self.low < number < self.high
            or (number == self.low and self.ends[0] == "[")
            or (number == self.high and self.ends[1] == "]")
        ):
            return number  # type: ignore[no-any-return]
        raise ValueError(self.refusal(name, value))

    def __str__(self) -> str:
        return f"a number in {self.ends[0]}{self.low:g}, {self.high:g}{self.ends[1]}"


@dataclass(frozen=True)
class Integers(Range):
    """Whole numbers from `low` up."""

    low: int

    def read(self, name: str, value: Any) -> int:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise TypeError(self.refusal(name, value))
        if int(value) < self.low:
            raise ValueError(self.refusal(name, value))
        return int(value)

    def __str__(self) -> str:
        return f"an integer, {self.low} or more"


@dataclass(frozen=True)
class Choice(Range):
    """One of a few values: the range of a `bool` or `Literal` field."""

    options: tuple[Any, ...]

    def read(self, name: str, value: Any) -> Any:
        plain = value.item() if isinstance(value, np.generic) else value
        for option in self.options:
            if type(plain) is type(option) and plain == option:
                return option
        raise ValueError(self.refusal(name, value))

    def __str__(self) -> str:
        return " or ".join(map(repr, self.options))


Rate: TypeAlias = Annotated[float | Schedule, Interval(0, math.inf, "[)")]
Positive: TypeAlias = Annotated[float | Schedule, Interval(0, math.inf, "()")]
Epsilon: TypeAlias = Annotated[float | Schedule, Interval(0, math.inf, "()", guards_division=True)]
Decay: TypeAlias = Annotated[float | Schedule, Interval(0, 1, "[)")]
Fraction: TypeAlias = Annotated[float | Schedule, Interval(0, 1, "[]")]
Count: TypeAlias = Annotated[int, Integers(1)]
Limit: TypeAlias = Annotated[float | Schedule | None, Interval(0, math.inf, "(]")]
