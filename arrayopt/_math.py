"""What a rule may use beside its array namespace."""

import enum
import functools
import math
import typing
from collections.abc import Callable
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar, cast

import numpy as np
from array_api_compat import array_namespace, device

from ._dtypes import PARAMETER_DTYPES, PARTS, dtype_name, state_dtype
from ._typing import Array, F, Namespace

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


def to_pairs(xp: Namespace, array: Array) -> Array:
    """A complex array as real numbers, with a last axis for the two parts."""
    return xp.stack([xp.real(array), xp.imag(array)], axis=-1)


def from_pairs(xp: Namespace, pairs: Array, dtype: Any) -> Array:
    return xp.astype(pairs[..., 0], dtype) + 1j * xp.astype(pairs[..., 1], dtype)


def as_state(x: Array, array: Array) -> Array:
    """`array` in the dtype of the state of `x`."""
    xp, name = array_namespace(x), dtype_name(x)
    if name not in PARAMETER_DTYPES:
        raise TypeError(f"x has dtype {name}; it must be one of {', '.join(PARAMETER_DTYPES)}")
    dtype = getattr(xp, state_dtype(name))
    if not hasattr(array, "dtype"):
        return xp.asarray(array, dtype=dtype, device=device(x))
    if name not in PARTS and dtype_name(array) in PARTS:
        raise TypeError(f"g has dtype {dtype_name(array)}, but x is real")
    return xp.astype(array, dtype, copy=False)


def update_rule(rule: F) -> F:
    """Let a rule written for real numbers be called directly on any parameter dtype.

    The step then keeps the dtype and shape of `x`.
    """

    @functools.wraps(rule)
    def call(x: Array, g: Array, state: Any, t: int, **hyperparameters: Any) -> Any:
        if isinstance(x, StandIn):
            return rule(x, g, state, t, **hyperparameters)
        if isinstance(t := _weak(t), int) and t < 1:
            raise ValueError(f"t={t} is out of range: steps count from 1")
        xp, dtype, x, g = array_namespace(x, g), x.dtype, as_state(x, x), as_state(x, g)
        if g.shape != x.shape:
            raise ValueError(f"g has shape {g.shape}, but x has shape {x.shape}")
        settings = {name: _weak(value) for name, value in hyperparameters.items()}
        if dtype_name(x) not in PARTS:
            step, state = rule(x, g, state, t, **settings)
            return xp.astype(step, dtype, copy=False), state
        state = _map_arrays(functools.partial(to_pairs, xp), state)
        step, state = rule(to_pairs(xp, x), to_pairs(xp, g), state, t, **settings)
        return from_pairs(xp, step, dtype), _map_arrays(lambda a: from_pairs(xp, a, dtype), state)

    vars(call)["inner_rule"] = rule
    return cast(F, call)


def _map_arrays(function: Callable[[Array], Array], state: Any) -> Any:
    hints = typing.get_type_hints(type(state), include_extras=True)
    names = (name for name in state._fields if name not in state._field_defaults)
    names = (name for name in names if extent_of(hints.get(name)) is Extent.ELEMENTS)
    return state._replace(**{name: function(getattr(state, name)) for name in names})


def _weak(value: Any) -> Any:
    """NumPy's float64 scalars promote float32 arrays; Python's numbers do not."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
