"""What a rule may use beside its array namespace."""

import functools
import math
import typing
from collections.abc import Callable
from typing import Annotated, cast

from array_api_compat import array_namespace, device

from .._arrays.dtypes import widest_float
from .._arrays.fields import Extent, Outer, StateField
from .._arrays.types import Array, cached
from .._tracing.graph import Function
from .._tracing.standins import Element
from .._tracing.trace import ACTIVE, Trace

type PerArray = Annotated[Array, StateField(Extent.ONE)]
"""A state field with one number for each array, worked out from `norm` or `rms`."""
type Summary = Annotated[Array, StateField(Extent.ANY)]
"""A state field, or a result of an `array_function`, of any shape. It starts as a 0-d zero."""
type StartsAtX = Annotated[Array, StateField(starts_at_x=True)]
"""A state field that starts as a copy of the parameter, and not at zero."""
type StartsAtZero = Annotated[Array, StateField()]
"""Marks a state field as an array although it has a default, which must be 0."""


def ema(average: Array, value: Array, decay: float) -> Array:
    """Move an exponential moving average one step towards `value`."""
    return decay * average + (1 - decay) * value


def shrink(step: Array, x: Array, lr: float, weight_decay: float) -> Array:
    """Add decoupled weight decay to a step."""
    return step - (lr * weight_decay) * x


def totals(*arrays: Array) -> tuple[float, ...]:
    """Sum each argument over every array of the model. The sums accumulate in float64."""
    if trace := ACTIVE.get():
        return trace.totals(*arrays)
    xp = array_namespace(*arrays)
    wide = widest_float(xp, device(arrays[0]))
    return tuple(float(xp.sum(array, dtype=wide)) for array in arrays)


def norm(array: Array) -> Array:
    """The Euclidean norm of one array, as a 0-d array. It accumulates in float64."""
    if isinstance(array, Element):
        return array._trace.norm(array)
    xp = array_namespace(array)
    squares = xp.sum(array * array, dtype=widest_float(xp, device(array)))
    return xp.astype(xp.sqrt(squares), array.dtype)


def rms(array: Array) -> Array:
    """The root mean square of one array, as a 0-d array."""
    if isinstance(array, Element):
        return array._trace.norm(array, is_mean=True)
    return norm(array) / math.sqrt(max(1, math.prod(array.shape)))


def _marked[**P, R](
    function: Callable[P, R], record: Callable[[Trace, Function, tuple[object, ...]], object]
) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not (trace := ACTIVE.get()):
            return cast(R, _multiplied(function(*args, **kwargs)))
        by_position = _by_position(function, tuple(kwargs)) if kwargs else function
        return cast(R, record(trace, by_position, (*args, *kwargs.values())))

    return call


def _multiplied(result: object) -> object:
    if type(result) is tuple:
        return tuple(map(_multiplied, result))
    return result.rows * result.columns if isinstance(result, Outer) else result


@cached
def _by_position(function: Function, keywords: tuple[str, ...]) -> Function:
    @functools.wraps(function)
    def call(*values: object) -> object:
        count = len(values) - len(keywords)
        return function(*values[:count], **dict(zip(keywords, values[count:], strict=True)))

    return call


def scalar_function[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function of plain numbers, which then runs as ordinary Python at every step.

    It returns a number or a named tuple.
    """
    return _marked(function, lambda trace, called, args: trace.call(called, *args))


def array_function[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a pure function that runs on each leaf's real arrays, unfused: for matrix work.

    It returns an array that broadcasts to the leaf's shape, or a tuple of those and of `Summary`
    arrays, which its return annotation must then spell out.
    """

    def record(trace: Trace, called: Function, args: tuple[object, ...]) -> object:
        returns = typing.get_type_hints(function, include_extras=True).get("return")
        is_tuple = typing.get_origin(returns) is tuple
        annotations = typing.get_args(returns) if is_tuple else [returns]
        results = trace.call_on_arrays(called, annotations, args)
        return tuple(results) if is_tuple else results[0]

    return _marked(function, record)


def takes_stacks[F: Callable[..., object]](function: F) -> F:
    """Mark, inside `array_function`, one that may also get several leaves along a first axis.

    It is then called with `stacked=True`.
    """
    vars(function)["takes_stacks"] = True
    return function


def follow_rate(first_lr: float, lr: float) -> tuple[float, float]:
    """For a rule that only starts from its rate: the first non-zero one, and `lr` over that."""
    first_lr = first_lr or lr
    return first_lr, lr / first_lr if first_lr else 0.0
