"""What a rule may use beside its array namespace."""

import enum
import functools
import math
import typing
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar, cast

from array_api_compat import array_namespace, device

from .._arrays.types import Array, Namespace

P = ParamSpec("P")
R = TypeVar("R")


class StandIn:
    """Takes the place of an array or a number while a step is being recorded."""

    trace: Any


class Extent(enum.Enum):
    """How much of a state field there is for each array."""

    ELEMENTS = "a number for each element"
    ONE = "one number"
    ANY = "an array of any shape"


PerArray: TypeAlias = Annotated[Array, Extent.ONE]
"""A state field with one number for each array, worked out from `norm` or `rms`."""
Summary: TypeAlias = Annotated[Array, Extent.ANY]
"""A state field, or a result of an `array_function`, of any shape. It starts as a 0-d zero."""
StartsAtX: TypeAlias = Annotated[Array, "starts at x"]
"""A state field that starts as a copy of the parameter, and not at zero."""


def extent_of(annotation: Any) -> Extent:
    marks = getattr(annotation, "__metadata__", ())
    return next((mark for mark in marks if isinstance(mark, Extent)), Extent.ELEMENTS)


def ema(average: Array, value: Array, decay: float) -> Array:
    """Move an exponential moving average one step towards `value`."""
    return decay * average + (1 - decay) * value


def shrink(step: Array, x: Array, lr: float, weight_decay: float) -> Array:
    """Add decoupled weight decay to a step."""
    return step - (lr * weight_decay) * x


def totals(*arrays: Array) -> tuple[float, ...]:
    """Sum each argument over every array of the model, in float64."""
    if isinstance(arrays[0], StandIn):
        return cast("tuple[float, ...]", arrays[0].trace.totals(arrays))
    xp = array_namespace(*arrays)
    wide = widest_float(xp, device(arrays[0]))
    return tuple(float(xp.sum(array, dtype=wide)) for array in arrays)


def norm(array: Array) -> Array:
    """The Euclidean norm of one array, as a 0-d array. It is summed in float64."""
    if isinstance(array, StandIn):
        return array.trace.norm(array)
    xp = array_namespace(array)
    squares = xp.sum(array * array, dtype=widest_float(xp, device(array)))
    return xp.astype(xp.sqrt(squares), array.dtype)


def rms(array: Array) -> Array:
    """The root mean square of one array, as a 0-d array."""
    if isinstance(array, StandIn):
        return norm(array) / array.trace.root_of_size()
    return norm(array) / math.sqrt(max(1, math.prod(array.shape)))


def widest_float(xp: Namespace, on_device: Any) -> Any:
    floats = xp.__array_namespace_info__().dtypes(device=on_device, kind="real floating")
    return floats.get("float64", xp.float32)


def scalar_function(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a pure function of plain numbers, which then runs as ordinary Python at every step.

    It takes positional arguments, and returns a number or a named tuple.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        for value in args:
            if isinstance(value, StandIn):
                return cast(R, value.trace.call(function, *args, **kwargs))
        return function(*args, **kwargs)

    return call


def array_function(function: Callable[P, R]) -> Callable[P, R]:
    """Mark a pure function that runs on each leaf's real arrays, unfused: for matrix work.

    It takes positional arguments. It returns an array that broadcasts to the leaf's shape, or a
    tuple of those and of `Summary` arrays, which its return annotation must then spell out.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        stand_in = next((value for value in args if isinstance(value, StandIn)), None)
        if stand_in is None:
            return function(*args, **kwargs)
        if kwargs:
            raise TypeError(f"pass the arguments of {function.__name__} by position")
        returns = typing.get_type_hints(function, include_extras=True).get("return")
        is_tuple = typing.get_origin(returns) is tuple
        extents = list(map(extent_of, typing.get_args(returns) if is_tuple else [returns]))
        results = stand_in.trace.call_on_arrays(function, extents, args)
        return cast(R, tuple(results) if is_tuple else results[0])

    return call


def follow_rate(first_lr: float, lr: float) -> tuple[float, float]:
    """For a rule that only starts from its rate: the first non-zero one, and `lr` over that."""
    first_lr = first_lr or lr
    return first_lr, lr / first_lr if first_lr else 0.0
