"""The labels and units of pandas, xarray and astropy, as plain values that a file can hold."""

from typing import Any

import numpy as np
lazy import pandas as pd
lazy import xarray as xr
lazy from astropy import units

from .._arrays.types import cached

type Parts = list[Any]
"""A kind, and then what `rebuilt` needs for that kind."""

_KINDS = {"pandas": ("Series", "DataFrame"), "xarray": ("DataArray",), "astropy": ("Quantity",)}


@cached
def kind_of(cls: type) -> str | None:
    """This imports nothing."""
    classes = ((each.__module__.partition(".")[0], each.__name__) for each in cls.__mro__)
    return next((name for package, name in classes if name in _KINDS.get(package, ())), None)


def parts_of(value: Any) -> Parts:
    kind, numbers = kind_of(type(value)), np.asarray(value)
    if kind == "Quantity":
        return [kind, numbers, value.unit.to_string()]
    if kind == "DataArray":
        coords = {name: _coordinate(each) for name, each in value.coords.items()}
        attrs = {key: _plain(entry) for key, entry in value.attrs.items()}
        return [kind, numbers, _plain(value.name), value.dims, coords, attrs]
    name = _plain(value.name) if kind == "Series" else None
    return [kind, numbers, name, *map(_labels, value.axes)]


def rebuilt(parts: Parts) -> Any:
    match parts:
        case ["Quantity", numbers, unit]:
            return numbers << units.Unit(unit, parse_strict="silent")
        case ["Series", numbers, name, index]:
            return pd.Series(numbers, _index(index), name=name)
        case ["DataFrame", numbers, _, index, columns]:
            return pd.DataFrame(numbers, _index(index), _index(columns))
        case ["DataArray", numbers, name, dims, coords, attrs]:
            array = xr.DataArray(numbers, dims=dims, name=name, attrs=attrs)
            for key, (own_dims, shape, labels) in coords.items():
                if isinstance(index := _index(labels), pd.MultiIndex):
                    array = array.assign_coords(xr.Coordinates.from_pandas_multiindex(index, key))
                elif key not in array.coords:  # as a level of such an index would be
                    values = index if len(shape) == 1 else index.to_numpy().reshape(shape)
                    array.coords[key] = own_dims, values
            return array
    raise ValueError(f"unknown kind of labelled array {parts[0]!r}")


def _coordinate(array: Any) -> Parts:
    index = array.to_index() if array.ndim == 1 else pd.Index(np.ravel(array))
    return [array.dims, array.shape, _labels(index)]


def _labels(index: Any) -> Parts:
    if isinstance(index, pd.MultiIndex):
        return ["levels", *(_labels(index.get_level_values(i)) for i in range(index.nlevels))]
    name = _plain(index.name)
    if isinstance(index, pd.IntervalIndex):
        return ["intervals", name, _labels(index.left), _labels(index.right), index.closed]
    if isinstance(index, pd.CategoricalIndex):
        return ["categories", name, index.codes, _labels(index.categories), index.ordered]
    labels = ["values", name, list(map(_plain, index.tolist())), str(index.dtype)]
    try:
        _index(labels)
    except TypeError, ValueError:  # pandas cannot read every dtype's name, and the file must open
        labels[-1] = "object"
    return labels


def _index(labels: Parts) -> Any:
    match labels:
        case ["levels", *levels]:
            return pd.MultiIndex.from_arrays(list(map(_index, levels)))
        case ["intervals", name, left, right, closed]:
            return pd.IntervalIndex.from_arrays(_index(left), _index(right), closed, name)
        case ["categories", name, codes, categories, ordered]:
            values = pd.Categorical.from_codes(codes, _index(categories), ordered)
            return pd.CategoricalIndex(values, name=name)
        case ["values", name, values, dtype]:
            return pd.Index(values, dtype, name=name, tupleize_cols=False)
    raise ValueError(f"unknown kind of labels {labels[0]!r}")


def _plain(value: Any) -> Any:
    """Any other object becomes its text, from which pandas reads times and periods back."""
    if value is pd.NA:
        return None
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value if type(value) in (type(None), bool, int, float, complex, str) else str(value)
