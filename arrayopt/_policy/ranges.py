"""The values a policy's field may take, written once in its annotation."""

import math
import numbers
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from .._arrays.libraries import to_numpy
from .._arrays.types import Schedule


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
    """Whole numbers from `low` up, however they are written: 1e3 is one."""

    low: int

    def read(self, name: str, value: Any) -> int:
        is_whole = isinstance(value, numbers.Real) and float(value).is_integer()
        if not is_whole or isinstance(value, bool):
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


@dataclass(frozen=True)
class Several(Range):
    """A sequence, each of whose entries is in one range."""

    each: Range

    def read(self, name: str, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple | range) and getattr(value, "ndim", None) != 1:
            raise TypeError(self.refusal(name, value))
        return tuple(self.each.read(f"{name}[{i}]", entry) for i, entry in enumerate(value))

    def __str__(self) -> str:
        return f"a sequence, each entry {self.each}"


@dataclass(frozen=True)
class Tuple(Range):
    """A few numbers, each with an interval of its own. Those in `optional` may be None."""

    intervals: tuple[Interval, ...]
    optional: tuple[int, ...] = ()

    def read(self, name: str, value: Any) -> tuple[Any, ...]:
        if not is_array(value) or len(value) != len(self.intervals):
            raise TypeError(self.refusal(name, value))
        return tuple(
            None if entry is None and i in self.optional else allowed.read(f"{name}[{i}]", entry)
            for i, (allowed, entry) in enumerate(zip(self.intervals, value, strict=True))
        )

    def __str__(self) -> str:
        each = (f"{r}{' or None' * (i in self.optional)}" for i, r in enumerate(self.intervals))
        return f"({'; '.join(each)})"


def is_array(value: Any) -> bool:
    """Whether an option's value gives a number for each element, and not one for all."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


@dataclass(frozen=True)
class Elements(Interval):
    """A number in an interval, or an array of them, which is returned as it is."""

    def read(self, name: str, value: Any) -> Any:
        if not is_array(value):
            return super().read(name, value)
        try:
            array = to_numpy(value).astype(float, casting="same_kind")
        except TypeError, ValueError:
            raise TypeError(self.refusal(name, value)) from None
        for extreme in (array.min(), array.max()) if array.size else ():
            super().read(f"an entry of {name}", float(extreme))
        return value

    def __str__(self) -> str:
        return f"{super().__str__()}, or an array of them"


class Bounds(Range):
    """A pair of limits."""

    LOW, HIGH = Elements(-math.inf, math.inf, "[)"), Elements(-math.inf, math.inf, "(]")
    intervals = LOW, HIGH

    def read(self, name: str, value: Any) -> Any:
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise TypeError(self.refusal(name, value))
        are_pairs = all(isinstance(entry, list | tuple) and len(entry) == 2 for entry in value)
        if are_pairs and (isinstance(value, list) or isinstance(value[0], tuple)):
            raise ValueError(
                f"{name}={value!r} could be a pair for each element, as in SciPy, or (low, high); "
                "pass (low, high) as two arrays"
            )
        low = -math.inf if value[0] is None else self.LOW.read(f"{name}[0]", value[0])
        high = math.inf if value[1] is None else self.HIGH.read(f"{name}[1]", value[1])
        if np.any(to_numpy(low) > to_numpy(high)):
            raise ValueError(self.refusal(name, value))
        return value

    def __str__(self) -> str:
        return "(low, high), each a number, an array or None, with low ≤ high"


@dataclass(frozen=True)
class Averaging(Interval):
    """A decay, or the word for equal weights."""

    def read(self, name: str, value: Any) -> Any:
        return value if isinstance(value, str) and value == "uniform" else super().read(name, value)

    def __str__(self) -> str:
        return f"{super().__str__()} or 'uniform'"


@dataclass(frozen=True)
class Scales(Elements):
    """The sizes of the elements, or the word for their starting values."""

    def read(self, name: str, value: Any) -> Any:
        return value if isinstance(value, str) and value == "x0" else super().read(name, value)

    def __str__(self) -> str:
        return f"{super().__str__()}, or 'x0'"


@dataclass(frozen=True)
class Instance(Range):
    """Any instance of a class."""

    kind: Any
    description: str

    def read(self, name: str, value: Any) -> Any:
        if not isinstance(value, self.kind):
            raise TypeError(self.refusal(name, value))
        return value

    def __str__(self) -> str:
        return self.description


NOT_NEGATIVE = Interval(0, math.inf, "[)")

type Rate = Annotated[float | Schedule, NOT_NEGATIVE]
type NonNegative = Rate
type Exponent = Annotated[float | Schedule, Interval(0, 0.5, "[]")]
type Positive = Annotated[float | Schedule, Interval(0, math.inf, "()")]
type Epsilon = Annotated[float | Schedule, Interval(0, math.inf, "()", guards_division=True)]
type Decay = Annotated[float | Schedule, Interval(0, 1, "[)")]
type Fraction = Annotated[float | Schedule, Interval(0, 1, "[]")]
type Count = Annotated[int, Integers(1)]
type Limit = Annotated[float | Schedule | None, Interval(0, math.inf, "(]")]
