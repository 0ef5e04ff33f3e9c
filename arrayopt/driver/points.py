"""Trees of parameters as the loop needs them: checked, copied, compared and restored."""

import copy
import numbers
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from .._arrays.compaction import checked_dense
from .._arrays.dtypes import dtype_name, itemsize
from .._arrays.labels import is_labelled
from .._arrays.leaves import Model
from .._arrays.libraries import NUMPY, library_of, to_numpy
from .._arrays.nodes import NUMBERS, is_record
from .._arrays.overlap import NOWHERE, Overlaps, footprint
from .._arrays.rows import is_sparse
from .._arrays.trees import flatten, leaves_of, map_leaves, paths_of
from .._arrays.types import Array, Tree
from .._backends.select import backend_for


def starting_point(x0: Tree) -> Tree:
    """A checked copy, in which a list of numbers or an integer array is an array of floats.

    So is a lone number, except in a dataclass, where it is as likely to be a setting.
    """
    given, structure = flatten(x0, NUMBERS, lambda node: _is_vector(node) or is_record(node))
    model = Model(structure.unflatten(map(_as_floats, given)))
    if len(model.paths) > 1:
        given, structure = flatten(x0, NUMBERS, _is_vector)
        _refuse_tied(paths_of(structure), given)
    copies = map(_copy, model.given)
    return model.structure.unflatten(
        _copy(array) if is_lone else own
        for array, own, is_lone in zip(model.arrays, copies, _lone_numbers(model), strict=True)
    )


def _lone_numbers(model: Model) -> list[bool]:
    """For each leaf, whether it is a number that is in no dataclass."""
    parts = flatten(model.structure.unflatten(model.given), is_leaf=is_record)[0]
    counts = [len(leaves_of(part)) if is_record(part) else 1 for part in parts]
    flags = zip(parts, counts, strict=True)
    return [isinstance(part, numbers.Number) for part, count in flags for _ in range(count)]


def _is_vector(node: Any) -> bool:
    is_plain = type(node) in (list, tuple) and len(node) > 0
    return is_plain and all(isinstance(entry, numbers.Number) for entry in node)


def _as_floats(leaf: Any) -> Any:
    if isinstance(leaf, list | tuple | int | np.integer) and not is_record(leaf):
        leaf = leaf if isinstance(leaf, bool) else np.asarray(leaf)
    if is_labelled(leaf):
        dtypes = (
            set(leaf.dtypes) if hasattr(type(leaf), "columns") else {getattr(leaf, "dtype", None)}
        )
        is_float = len(dtypes) == 1 and getattr(dtypes.pop(), "kind", "f") not in "iu"
        return leaf if is_float else leaf.astype(float)
    library = library_of(leaf)
    if library and dtype_name(leaf).startswith(("int", "uint")):
        return library.xp.astype(leaf, library.widest_float(library.device(leaf)))
    return leaf


def _refuse_tied(paths: list[str], leaves: list[Any]) -> None:
    """Copying would untie arrays that share memory. A constant that is broadcast is not tied."""
    places, addresses = [NOWHERE] * len(leaves), np.zeros(len(leaves), np.int64)
    for i, x in enumerate(leaves):
        if (library := library_of(x)) and library.has_memory(x) and 0 not in x.shape:
            place = footprint(tuple(x.shape), library.strides(x), itemsize(dtype_name(x)))
            if not place.may_repeat:
                places[i], addresses[i] = place, library.address(x)
    Overlaps(paths, places, addresses).approve()


def _copy(leaf: Any) -> Any:
    if (library := library_of(leaf)) and not (is_labelled(leaf) or is_sparse(leaf)):
        return library.astype(library.plain(leaf), dtype_name(leaf), copy=True)
    return copy.deepcopy(leaf)


def copy_of(tree: Tree) -> Tree:
    """Of parameters or gradients, with the same dtypes and memory orders."""
    return _copy_array(tree) if type(tree) is np.ndarray else map_leaves(_copy, tree)


_copy_array = np.ndarray.__copy__


def copier(x: Tree) -> Callable[[Tree], Tree]:
    """A quicker `copy_of`, for trees like `x`."""
    leaves, structure = flatten(x)
    is_numpy = all(type(leaf) is np.ndarray for leaf in leaves)
    each = _copy_array if is_numpy else _copy
    if mirror := is_numpy and backend_for(NUMPY, None).mirror(leaves):
        return lambda tree: structure.unflatten(mirror(structure.flatten_up_to(tree)))
    if structure.is_leaf():
        return each
    return lambda tree: structure.unflatten(map(each, structure.flatten_up_to(tree)))


def restored(saved: Tree, like: Tree) -> Tree:
    """New arrays with the values of `saved`, and the containers, types and devices of `like`."""
    source, model = Model(saved), Model(like)
    arrays, library = dict(zip(source.paths, source.arrays, strict=True)), model.library
    return model.like(
        library.astype(library.adopt(arrays[leaf.path], leaf.device), leaf.dtype, copy=True)
        for leaf in model.leaves
    )


def shapes_of(x: Tree) -> dict[str, tuple[int, ...]]:
    return {leaf.path: leaf.shape for leaf in Model(x).leaves}


def is_finite(tree: Tree) -> bool:
    return all((own := library_of(x) or NUMPY).is_finite(own.plain(x)) for x in leaves_of(tree))


def largest_entry(x: Tree) -> float:
    sizes = (np.abs(to_numpy(each)).max(initial=0) for each in leaves_of(x))
    return float(np.max([0, *sizes]))


def dense_gradients(x: Tree, grads: Tree) -> list[Array]:
    """Those that are not None, checked."""
    model = Model(x)
    pairs = zip(model.leaves, model.gradients(grads), strict=True)
    return [checked_dense(model.library, leaf, g) for leaf, g in pairs if g is not None]


def checksum(x: Tree) -> int:
    """Of the paths and the values, which are the same whatever holds them."""
    model, total = Model(x), 0
    for leaf, array in sorted(zip(model.leaves, model.arrays, strict=True), key=lambda p: p[0][0]):
        values = to_numpy(array).astype(
            "float32" if leaf.dtype == "bfloat16" else leaf.dtype, copy=False
        )
        total = zlib.crc32(values.ravel().data, zlib.crc32(repr(leaf[:2]).encode(), total))
    return total
