"""Arrays with labels or units, such as those of pandas, xarray and astropy, known by protocol."""

import contextlib
import copy
from typing import Any

import numpy as np

from .errors import leaf_name
from .libraries import library_of
from .types import Array, cached

type Axes = list[tuple[Any, Any]]
"""For each axis, its name and its index. Either may be None."""


def is_labelled(value: object) -> bool:
    """Whether it is a subclass of NumPy's array, or holds one that it gives to `np.asarray`."""
    if isinstance(value, np.ndarray | np.generic):
        return isinstance(value, np.ndarray) and type(value) is not np.ndarray
    return not library_of(value) and hasattr(type(value), "__array__")


def as_numpy(name: str, value: Any) -> Array:
    """Refuse what one array of numbers would not stand for."""
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    inner = value.data if hasattr(type(value), "dims") and hasattr(type(value), "data") else value
    if unit_of(inner) is not None:
        raise TypeError(
            f"{name} has a unit, which a step cannot give back to a {type(value).__name__}; pass "
            "its bare values"
        )
    if hasattr(type(value), "columns") and len(set(value.dtypes)) > 1:
        raise TypeError(f"{name} has columns of several dtypes; give them one, with astype")
    try:
        return np.asarray(value)
    except TypeError:
        raise TypeError(
            f"{name} is a {type(value).__name__}, which is not one array; pass a dict of its arrays"
        ) from None


def marks(value: Any) -> tuple[Any, ...]:
    return value.shape, _axes(value), unit_of(value)


def has_other_marks(value: Any, earlier: tuple[Any, ...]) -> bool:
    """Whether it has the same shape as before, but other labels or another unit."""
    (shape, axes, unit), (old_shape, old_axes, old_unit) = marks(value), earlier
    is_same = (unit is old_unit or unit == old_unit) and _agree(axes or [], old_axes or [])
    return bool(shape == old_shape and not is_same)


def relabelled(like: Any, values: Array) -> Any:
    """`values`, with the type, labels and unit of `like`."""
    if isinstance(like, np.ndarray):
        return like.__array_wrap__(np.asarray(values, dtype=like.dtype), None, False)
    assign(new := copy.deepcopy(like), values)
    return new


def assign(target: Any, values: Array) -> None:
    target[slice(None) if values.ndim else ...] = values


def unit_of(value: Any) -> Any:
    if not (is_labelled(value) and hasattr(type(value), "to")):
        return None
    return getattr(value, "unit", None) or getattr(value, "units", None)


def _axes(value: Any) -> Axes | None:
    if hasattr(type(value), "dims"):
        return [(name, getattr(value, "indexes", {}).get(name)) for name in value.dims]
    return [(None, index) for index in value.axes] if hasattr(type(value), "axes") else None


def _agree(ours: Axes, theirs: Axes) -> bool:
    """From the last axis, as in broadcasting."""
    return all(
        (None in (name, other_name) or name == other_name)
        and (index is None or other is None or index is other or index.equals(other))
        for (name, index), (other_name, other) in zip(ours[::-1], theirs[::-1], strict=False)
    )


def conformed(path: str, x: Any, g: Any) -> Any:
    """A gradient, in the order of its parameter's labels and as numbers in its unit."""
    if not is_labelled(g):
        return g
    if (ours := _axes(x)) is not None and (theirs := _axes(g)) is not None:
        g = g if _agree(ours, theirs) else _aligned(path, x, g, ours)
    if unit_of(g) is None:
        return (
            g if isinstance(g, np.ndarray) else as_numpy(leaf_name(path, "grads"), _of_one_dtype(g))
        )
    return _as_numbers(path, unit_of(x), g)


def _of_one_dtype(g: Any) -> Any:
    return np.asarray(g) if hasattr(type(g), "columns") else g


def _aligned(path: str, x: Any, g: Any, ours: Axes) -> Any:
    names = [name for name, _ in ours]
    if hasattr(type(g), "dims") and set(g.dims) == set(names):
        g = g.transpose(*names)
    pairs = zip(ours, _axes(g) or [], strict=False)
    is_reordering = (type(g), g.shape) == (type(x), x.shape) and all(
        name == other_name and (a is None or b is None or a.equals(b) or _is_shuffle(a, b))
        for (name, a), (other_name, b) in pairs
    )
    if not is_reordering:
        raise ValueError(
            f"{leaf_name(path, 'grads')} has other labels than {leaf_name(path)}; give it the "
            "same ones, or pass its bare values to go by position"
        )
    return g.reindex_like(x)


def _is_shuffle(a: Any, b: Any) -> bool:
    return bool(a.is_unique and b.is_unique and b.isin(a).all())


@cached
def _factor(own: Any, unit: Any) -> float | None:
    """A gradient has the unit of a residual, or its inverse if the loss is a pure number."""
    for wanted in ("",) if unit is None else (unit**-1, unit):
        with contextlib.suppress(TypeError, ValueError):
            return float(np.asarray((1.0 * own).to(wanted)))
    return None


def _as_numbers(path: str, unit: Any, g: Any) -> Array:
    if factor := _factor(unit_of(g), unit):
        return np.asarray(g) if factor == 1 else np.asarray(g) * factor
    own = "has no unit" if unit is None else f"is in {unit}"
    raise ValueError(
        f"{leaf_name(path, 'grads')} is in {unit_of(g)}, but {leaf_name(path)} {own}; make the "
        "loss a pure number, or pass the gradient's bare values"
    )


def check_option(path: str, x: Any, name: str, option: Any) -> None:
    """An option's array is used as bare numbers, so it must already agree with its parameter."""
    ours, theirs, unit = _axes(x), _axes(option), unit_of(option)
    if ours and theirs and not _agree(ours, theirs):
        raise ValueError(f"{name} has other labels than {leaf_name(path)}, or another order")
    if unit is not None and unit != unit_of(x):
        raise ValueError(f"{name} is in {unit}, and {leaf_name(path)} is not; convert it")
