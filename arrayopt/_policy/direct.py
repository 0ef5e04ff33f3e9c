"""Calling a rule directly, on arrays of any parameter dtype."""

import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from array_api_compat import array_namespace, device

from .._arrays.dtypes import PARAMETER_DTYPES, PARTS, dtype_name, from_pairs, state_dtype, to_pairs
from .._arrays.fields import Extent, array_fields
from .._arrays.types import Array
from .._tracing.standins import StandIn
from .noise import call_rule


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


def update_rule[F: Callable[..., Any]](rule: F) -> F:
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
            step, state = call_rule(rule, x, g, state, t, settings)
            return xp.astype(step, dtype, copy=False), state
        state = _map_arrays(functools.partial(to_pairs, xp), state)
        step, state = call_rule(rule, to_pairs(xp, x), to_pairs(xp, g), state, t, settings)
        return from_pairs(xp, step, dtype), _map_arrays(lambda a: from_pairs(xp, a, dtype), state)

    vars(call)["inner_rule"] = rule
    return cast(F, call)


def _map_arrays(function: Callable[[Array], Array], state: Any) -> Any:
    names = (k for k, field in array_fields(type(state)).items() if field.extent is Extent.ELEMENTS)
    names = (name for name in names if hasattr(getattr(state, name), "dtype"))
    return state._replace(**{name: function(getattr(state, name)) for name in names})


def _weak(value: Any) -> Any:
    """NumPy's float64 scalars promote float32 arrays; Python's numbers do not."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
