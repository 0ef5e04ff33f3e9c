"""Checking a row-sparse gradient, and summing its duplicate rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import state_dtype
from .errors import leaf_name
from .leaves import Leaf, as_gradient, check_like
from .libraries import CuPy, Library, to_numpy
from .row_sums import sum_runs_on_gpu
from .rows import Rows, is_sparse
from .types import Array, Indices


def _from_matrix(library: Library, leaf: Leaf, matrix: Any) -> Rows:
    if matrix.shape != leaf.shape:
        raise ValueError(
            f"{leaf_name(leaf.path, 'grads')} has shape {matrix.shape}, but "
            f"{leaf_name(leaf.path)} has shape {leaf.shape}"
        )
    if hasattr(matrix, "sparse_dim"):  # torch's, which for an embedding holds whole rows
        matrix = matrix.to_sparse_coo()
        matrix = matrix if matrix.sparse_dim() == 1 else matrix.to_dense().to_sparse(1)
        return Rows(matrix._indices()[0], matrix._values())
    entries = (matrix.get() if type(matrix).__module__.startswith("cupyx") else matrix).tocoo()
    indices, position = np.unique(entries.coords[0], return_inverse=True)
    values = np.zeros((len(indices), *leaf.shape[1:]), entries.dtype)
    np.add.at(values, (position, *entries.coords[1:]), entries.data)
    return Rows(indices, library.adopt(values, leaf.device))


def _checked_indices(leaf: Leaf, given: Any) -> Indices:
    name, indices = leaf_name(leaf.path, "grads"), to_numpy(given)
    if not leaf.shape:
        raise ValueError(f"{name} is sparse, but {leaf_name(leaf.path)} has no rows")
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"the indices of {name} have dtype {indices.dtype}; they must be integers")
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= index < leaf.shape[0]:
            raise ValueError(
                f"{name} has the index {index}, but {leaf_name(leaf.path)} has {leaf.shape[0]} rows"
            )
    return indices.astype(np.int64)


def compact(library: Library, leaf: Leaf, given: Any) -> tuple[Indices, Array]:
    """Check a sparse gradient. Return its rows, sorted and distinct, and a dense copy of theirs."""
    rows = given if isinstance(given, Rows) else _from_matrix(library, leaf, given)
    indices, tail = _checked_indices(leaf, rows.indices), leaf.shape[1:]
    values = as_gradient(library, leaf, rows.values)
    name = f"the values of {leaf_name(leaf.path, 'grads')}"
    expected = *indices.shape, *tail
    if not indices.size and tuple(values.shape) == (0,):  # an empty list shows no row's shape
        values = library.full(expected, 0.0, leaf.dtype, leaf.device)
    if tuple(values.shape) != expected:
        raise ValueError(f"{name} have shape {tuple(values.shape)}, but must have {expected}")
    check_like(leaf._replace(shape=expected), name, rows.values, values)

    xp, order = library.xp, np.argsort(indices, axis=None, kind="stable")
    indices = indices.ravel()[order]
    is_first = np.ones(len(indices), bool)
    is_first[1:] = indices[1:] != indices[:-1]
    with library.on(leaf.device), np.errstate(all="ignore"):
        values = library.astype(xp.reshape(values, (len(order), *tail)), state_dtype(leaf.dtype))
        values = library.take_rows(values, order)
        if isinstance(library, CuPy) and not is_first.all():
            return indices[is_first], sum_runs_on_gpu(library, values, is_first)
        return indices[is_first], _sum_runs(library, leaf, values, is_first)


def _sum_runs(library: Library, leaf: Leaf, values: Array, is_first: NDArray[np.bool]) -> Array:
    """Add up each run of rows, by pairs. Unlike atomic adds, this repeats exactly on any device."""
    while not is_first.all():
        position = np.arange(len(is_first))
        within = position - np.maximum.accumulate(np.where(is_first, position, 0))
        kept = np.flatnonzero(within % 2 == 0)
        has_partner = np.append(~is_first, False)[kept + 1]
        partners = library.take_rows(values, kept[has_partner] + 1)
        paired = library.take_rows(values, kept[has_partner]) + partners
        values, is_first = library.take_rows(values, kept), is_first[kept]
        values = library.put_rows(values, np.flatnonzero(has_partner), paired, in_place=True)
    return values


def as_dense(library: Library, leaf: Leaf, given: Any) -> Array:
    """Any gradient, sparse or not, as an array of its parameter's shape."""
    if not is_sparse(given):
        return as_gradient(library, leaf, given)
    zeros = library.full(leaf.shape, 0.0, state_dtype(leaf.dtype), leaf.device)
    return library.put_rows(zeros, *compact(library, leaf, given), in_place=True)


def checked_dense(library: Library, leaf: Leaf, given: Any) -> Array:
    g = as_dense(library, leaf, given)
    check_like(leaf, leaf_name(leaf.path, "grads"), given, g)
    return g
