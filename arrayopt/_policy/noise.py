"""Normal noise for rules, which needs no stored state."""

import itertools
import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device

from .._arrays.dtypes import dtype_name
from .._arrays.random import draw_key, leaf_key, uniform
from .._arrays.types import Array
from .._tracing.standins import Element

_DRAWS: ContextVar[tuple[Any, Any, itertools.count[int]]] = ContextVar("draws")
_SINE = [(-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(8)]
"""sin(πa) is a times this series in a², to 10⁻¹¹ where |a| ≤ ½."""


def call_rule(
    rule: Callable[..., Any], x: Any, g: Any, state: Any, t: Any, keywords: Mapping[str, Any]
) -> Any:
    """Call an update function, and tell `noise` its seed and its step."""
    if "seed" not in keywords:
        return rule(x, g, state, t, **keywords)
    with _DRAWS.set((keywords["seed"], t, itertools.count())):
        return rule(x, g, state, t, **keywords)


def noise(like: Array) -> Array:
    """Standard normal noise for each element, in a rule that takes the keyword `seed`.

    It depends only on the seed, the leaf's path, `t`, the element and the calls before this one.
    """
    xp = array_namespace(like)
    # Box and Muller's transform. Half a turn of the sine has the distribution of a whole one.
    radius, angle = xp.sqrt(-2 * xp.log(_uniform(like))), _uniform(like) - 0.5
    series, squared = _SINE[-1], angle * angle
    for term in reversed(_SINE[:-1]):
        series = series * squared + term
    return radius * (angle * series)


def _uniform(like: Array) -> Array:
    if not (draws := _DRAWS.get(None)):
        raise TypeError(
            "noise needs a rule that takes the keyword seed and, if it is called directly, has the "
            "decorator @update_rule"
        )
    seed, t, count = draws
    if isinstance(like, Element):
        key = like._trace.pure(draw_key, seed, t, next(count))
        return like._trace.uniform(like, key)
    key, xp = draw_key(seed, t, next(count)), array_namespace(like)
    values = uniform(np.arange(math.prod(like.shape)), dtype_name(like), leaf_key(""), *key)
    return xp.asarray(values.reshape(like.shape), device=device(like))
