"""What a rule may use beside its array namespace."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
from array_api_compat import array_namespace, device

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


def update_rule(rule: F) -> F:
    """Make a direct call of a rule keep the dtype and shape of `x`."""

    @functools.wraps(rule)
    def call(x: Array, g: Array, state: Any, t: int, **hyperparameters: Any) -> Any:
        if not isinstance(x, StandIn):
            xp = array_namespace(x, g)
            if not xp.isdtype(x.dtype, "real floating"):
                raise TypeError(f"x has dtype {x.dtype}; an update function takes real floats")
            if not hasattr(g, "dtype") or g.dtype != x.dtype:
                g = xp.asarray(g, dtype=x.dtype, device=device(x))
            if g.shape != x.shape:
                raise ValueError(f"g has shape {g.shape}, but x has shape {x.shape}")
            if isinstance(t := _weak(t), int) and t < 1:
                raise ValueError(f"t={t} is out of range: steps count from 1")
        return rule(x, g, state, t, **{k: _weak(v) for k, v in hyperparameters.items()})

    return cast(F, call)


def _weak(value: Any) -> Any:
    """NumPy's float64 scalars promote float32 arrays; Python's numbers do not."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
