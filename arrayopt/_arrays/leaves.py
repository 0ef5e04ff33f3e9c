"""The checks on each parameter, gradient and option array. Every back end relies on these."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from .dtypes import PARAMETER_DTYPES, PARTS, dtype_name, state_dtype
from .errors import leaf_name
from .labels import as_numpy, conformed, is_labelled, relabelled
from .libraries import NUMPY, Library, library_of, to_numpy
from .rows import is_sparse
from .trees import flatten, leaves_of, pair_flattener, paths_of
from .types import Array, Device, Tree

MOST_UPLOADS = 256
_NUMBER_DTYPES = ("float", "bfloat", "int", "uint")


class Leaf(NamedTuple):
    """One parameter array, as its state and its kernels must know it."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    order: Literal["C", "F"]
    device: Device

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def parts(self) -> int:
        """The real numbers in each element."""
        return 2 if self.dtype in PARTS else 1


class Model:
    """A tree of parameters, flattened and checked for reading."""

    def __init__(self, params: Tree) -> None:
        self.given, self.structure = flatten(params)
        self.paths = paths_of(self.structure)
        self.has_labels = any(map(is_labelled, {type(x): x for x in self.given}.values()))
        self.library = library = _model_library(self.paths, self.given)
        self.arrays = [
            as_parameter(library, path, False, value)
            for path, value in zip(self.paths, self.given, strict=True)
        ]
        self.leaves = [
            _describe(library, *each) for each in zip(self.paths, self.arrays, strict=True)
        ]

    def entries(self, tree: Tree) -> list[Any]:
        """Each leaf's, in a tree with the same paths."""
        both = pair_flattener(self.structure, self.paths, tree)
        return both((self.structure.unflatten(self.given), tree))[len(self.given) :]

    def gradients(self, grads: Tree) -> list[Any]:
        """Each leaf's, as given, but for the order of its labels and for its unit."""
        given = self.entries(grads)
        return list(map(conformed, self.paths, self.given, given)) if self.has_labels else given

    def like(self, arrays: Iterable[Array]) -> Tree:
        """A tree of new values, with the containers and the types of the parameters."""
        return self.structure.unflatten(map(like_parameter, self.given, arrays))


def _model_library(paths: Sequence[str], params: Sequence[Any]) -> Library:
    found: dict[Library, str] = {}
    for path, library in zip(paths, map(library_of, params), strict=True):
        if library and library not in found:
            found[library] = path
    if len(found) > 1:
        mixture = " and ".join(f"{leaf_name(p)} is a {lib.name} array" for lib, p in found.items())
        raise TypeError(f"one step cannot mix array libraries: {mixture}")
    return next(iter(found), NUMPY)


def as_parameter(library: Library, path: str, in_place: bool, value: Any) -> Array:
    """Return a parameter as a plain array of `library`, on the same memory if it has any."""
    if type(value) is np.ndarray and library is NUMPY and (value.flags.writeable or not in_place):
        return value
    _refuse_mask(value, leaf_name(path))
    value = (
        as_numpy(leaf_name(path), value) if is_labelled(value) and not library_of(value) else value
    )
    is_array = library_of(value) is not None
    if not is_array and not isinstance(value, float | int | complex | np.number):
        raise TypeError(
            f"{leaf_name(path)} is a {type(value).__name__}; params must be an array, or lists, "
            "tuples, dicts and dataclasses of arrays"
        )
    if is_array and library_of(value) is not library:
        raise TypeError(f"{leaf_name(path)} is not a {library.name} array")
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


def is_writable(params: Tree) -> bool:
    leaves = leaves_of(params)
    return all((library := library_of(x)) and library.is_writable(x) for x in leaves)


def like_parameter(given: Any, result: Array) -> Any:
    """Undo `as_parameter`: give a result the type of the parameter that it replaces."""
    if type(given) is np.ndarray:
        return np.asarray(result, given.dtype)
    if is_labelled(given):
        return relabelled(given, result)
    return result if library_of(given) else type(given)(to_numpy(result))


def _describe(library: Library, path: str, x: Array) -> Leaf:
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
    if type(value) is np.ndarray and library is NUMPY:
        return value
    source = library_of(value := conformed(leaf.path, None, value))
    if is_sparse(value):
        raise TypeError(f"{leaf_name(leaf.path, 'grads')} is sparse where a dense array is needed")
    if source and "cupy" in (source.name, library.name):
        _refuse_transfer(library, leaf, source, value)
    return adopt(library, leaf, leaf_name(leaf.path, "grads"), value)


def _refuse_transfer(library: Library, leaf: Leaf, source: Library, g: Array) -> None:
    """A copy to or from a GPU at every step is a mistake that should not pass unseen."""
    if source is not library or source.device(g) != leaf.device:
        raise TypeError(
            f"{leaf_name(leaf.path, 'grads')} is a {source.name} array on device "
            f"{source.device(g)}, but {leaf_name(leaf.path)} is a {library.name} array on device "
            f"{leaf.device}; move one of them"
        )


def adopt(library: Library, leaf: Leaf, name: str, value: Any) -> Array:
    _refuse_mask(value, name)
    try:
        return library.adopt(value, leaf.device)
    except (TypeError, ValueError, BufferError) as error:
        raise TypeError(
            f"{name} is a {type(value).__name__} that cannot be read as a {library.name} array: "
            f"{error}"
        ) from None


def check_like(leaf: Leaf, name: str, given: Any, array: Array) -> None:
    """Refuse an array that does not have the leaf's shape, or whose numbers it cannot take."""
    dtype = dtype_name(array)
    if not dtype.startswith(_NUMBER_DTYPES) and not (dtype in PARTS and leaf.dtype in PARTS):
        kind = f"has dtype {dtype}" if library_of(given) else f"is a {type(given).__name__}"
        raise TypeError(f"{name} {kind}, but {leaf_name(leaf.path)} is a {leaf.dtype} array")
    if tuple(array.shape) != leaf.shape:
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, but {leaf_name(leaf.path)} has shape "
            f"{leaf.shape}"
        )


class Uploads(dict[object, tuple[object, Array]]):
    """Options' arrays on a GPU. One is sent again only once it has changed on the host."""

    def resident(self, library: Library, leaf: Leaf, name: str, value: Any) -> Array:
        if library.name != "cupy" or library_of(value) not in (NUMPY, None):
            return adopt(library, leaf, name, value)
        host, key = to_numpy(value), (id(value), leaf.device)
        contents = host.dtype, host.shape, host.tobytes()
        if key not in self or self[key][0] != contents:
            if key not in self and len(self) >= MOST_UPLOADS:  # as if each step had new arrays
                self.clear()
            self[key] = contents, adopt(library, leaf, name, value)
        return self[key][1]


def as_option(library: Library, leaf: Leaf, name: str, uploads: Uploads, value: Any) -> Array:
    """Return an option's array with the leaf's shape: for a complex leaf, once for each part."""
    array = uploads.resident(library, leaf, name, value)
    if leaf.dtype in PARTS:
        with library.on(leaf.device):
            array = (1 + 1j) * library.astype(array, leaf.dtype)
    if array.shape == leaf.shape:
        return array
    sizes = zip(reversed(array.shape), reversed(leaf.shape), strict=False)
    if array.ndim > len(leaf.shape) or any(own not in (1, wanted) for own, wanted in sizes):
        raise ValueError(
            f"{name} has shape {tuple(array.shape)}, which does not broadcast to the shape "
            f"{leaf.shape} of {leaf_name(leaf.path)}; use groups to give it to some leaves only"
        )
    return library.xp.broadcast_to(array, leaf.shape)


def projected_leaf(library: Library, project: Callable[[Array], Array], x: Array) -> Array:
    """Call the user's function, and check what it gives."""
    shape, given = tuple(x.shape), project(library.plain(x))
    if type(given) is type(x) is np.ndarray and (given.shape, given.dtype) == (shape, x.dtype):
        return given
    leaf = Leaf("", shape, dtype_name(x), "C", library.device(x))
    new = adopt(library, leaf, name := "the result of project", given)
    check_like(leaf, name, given, new)
    return library.astype(new, leaf.dtype)


def dtype_as_read(leaf: Leaf, array: Array) -> str:
    """An array beside this leaf keeps its dtype, if a kernel can convert that."""
    dtype = dtype_name(array)
    keeps = dtype in PARAMETER_DTYPES and (dtype in PARTS) == (leaf.dtype in PARTS)
    return dtype if keeps else state_dtype(leaf.dtype)


def _refuse_mask(value: Any, name: str) -> None:
    # The first test spares plain arrays the import of numpy.ma.
    subclass = type(value) is not np.ndarray and isinstance(value, np.ndarray)
    if subclass and isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, and a step cannot know what the mask means; pass its "
            ".data or .filled(0)"
        )
