"""The checks on each parameter and gradient. Every back end relies on these."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._engine.backend import Leaf
from ._errors import leaf_name
from ._libraries import NUMPY, Library, dtype_name, library_of
from ._typing import Array

PARAMETER_DTYPES = ("float32", "float64")


def model_library(paths: Sequence[str], params: Sequence[Any]) -> Library:
    """The one library that all the arrays among `params` belong to."""
    found: dict[Library, str] = {}
    for path, value in zip(paths, params, strict=True):
        if library := library_of(value):
            found.setdefault(library, path)
    if len(found) > 1:
        mixture = " and ".join(f"{leaf_name(p)} is a {lib.name} array" for lib, p in found.items())
        raise TypeError(f"one step cannot mix array libraries: {mixture}")
    return next(iter(found), NUMPY)


def as_parameter(library: Library, path: str, value: Any, in_place: bool) -> Array:
    """Return a parameter as a plain array of `library`: when `in_place`, on the same memory."""
    _refuse_mask(value, path, "params")
    is_array = library_of(value) is not None
    if not is_array and not isinstance(value, float | int | complex | np.number):
        raise TypeError(
            f"{leaf_name(path)} is a {type(value).__name__}; params must be an array, or lists, "
            "tuples and dicts of arrays"
        )
    if in_place and not (is_array and library.is_writable(value)):
        kind = f"read-only {library.name} array" if is_array else type(value).__name__
        raise (ValueError if is_array else TypeError)(
            f"{leaf_name(path)} is a {kind}, which step cannot change in place; "
            "arrayopt.update accepts it, and returns new parameters"
        )
    if is_array:
        return library.plain(value)
    dtype = library.widest_float(None) if type(value) is float else None
    return library.xp.asarray(value, dtype=dtype)


def like_parameter(given: Any, result: Array) -> Any:
    """Undo `as_parameter`: give a result the type of the parameter that it replaces."""
    if isinstance(given, np.ndarray):
        return given.__array_wrap__(np.asarray(result, dtype=given.dtype), None, False)
    return result if library_of(given) else type(given)(result)


def describe(library: Library, path: str, x: Array) -> Leaf:
    dtype = dtype_name(x)
    if dtype not in PARAMETER_DTYPES:
        raise TypeError(
            f"{leaf_name(path)} has dtype {dtype}; parameters must be one of "
            f"{', '.join(PARAMETER_DTYPES)}"
        )
    flags = getattr(x, "flags", None)
    fortran = flags is not None and flags.f_contiguous and not flags.c_contiguous
    return Leaf(path, tuple(x.shape), dtype, "F" if fortran else "C", library.device(x))


def as_gradient(library: Library, leaf: Leaf, value: Any) -> Array:
    """Return a gradient as a plain array of `library`, on its parameter's device."""
    _refuse_mask(value, leaf.path, "grads")
    source = library_of(value)
    if source and "cupy" in (source.name, library.name):
        _refuse_transfer(library, leaf, source, value)
    try:
        return library.adopt(value, leaf.device)
    except (TypeError, ValueError, BufferError) as error:
        raise TypeError(
            f"{leaf_name(leaf.path, 'grads')} is a {type(value).__name__} that cannot be read as a "
            f"{library.name} array: {error}"
        ) from None


def _refuse_transfer(library: Library, leaf: Leaf, source: Library, g: Array) -> None:
    """A copy to or from a GPU at every step is a mistake that should not pass unseen."""
    if source is not library or source.device(g) != leaf.device:
        raise TypeError(
            f"{leaf_name(leaf.path, 'grads')} is a {source.name} array on device "
            f"{source.device(g)}, but {leaf_name(leaf.path)} is a {library.name} array on device "
            f"{leaf.device}; move one of them"
        )


def check_gradient(leaf: Leaf, given: Any, g: Array) -> None:
    name, dtype = leaf_name(leaf.path, "grads"), dtype_name(g)
    if not dtype.startswith(("float", "bfloat", "int", "uint")):
        kind = f"has dtype {dtype}" if library_of(given) else f"is a {type(given).__name__}"
        raise TypeError(f"{name} {kind}, but {leaf_name(leaf.path)} is a {leaf.dtype} array")
    if tuple(g.shape) != leaf.shape:
        raise ValueError(
            f"{name} has shape {tuple(g.shape)}, but {leaf_name(leaf.path)} has shape {leaf.shape}"
        )


def _refuse_mask(value: Any, path: str, tree: str) -> None:
    # The first test spares plain arrays the import of numpy.ma.
    subclass = type(value) is not np.ndarray and isinstance(value, np.ndarray)
    if subclass and isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{leaf_name(path, tree)} is a masked array, and a step cannot know what the mask "
            "means; pass its .data or .filled(0)"
        )
