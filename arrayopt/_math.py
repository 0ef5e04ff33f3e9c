"""What a rule may use beside its array namespace."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from array_api_compat import array_namespace, device

from ._dtypes import PARAMETER_DTYPES, PARTS, dtype_name, state_dtype
from ._typing import Array, F, Namespace

P = ParamSpec("P")
R = TypeVar("R")


class StandIn:
    """Takes the place of an array or a number while a step is being recorded."""

    trace: Any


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

    return cast(F, call)


def _map_arrays(function: Callable[[Array], Array], state: Any) -> Any:
    names = (name for name in state._fields if name not in state._field_defaults)
    return state._replace(**{name: function(getattr(state, name)) for name in names})


def _weak(value: Any) -> Any:
    """NumPy's float64 scalars promote float32 arrays; Python's numbers do not."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
