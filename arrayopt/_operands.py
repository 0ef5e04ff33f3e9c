"""Takes the arrays of each step from the caller's trees to a back end's table."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import optree

from . import _leaves
from ._engine.backend import CHANGED, MOVED, Table, Watch
from ._engine.select import backend_for
from ._overlap import Footprint, Placed, Regions, footprint
from ._trees import gradient_flattener, paths_of
from ._typing import Array, Tree


class Operands:
    """Checks one call's arguments in full, and then accepts any later ones that look the same.

    Arrays travel in one list: all parameters, then all gradients, then any new results.
    No reference to the caller's arrays outlives a step.
    """

    def __init__(self, params: Tree, grads: Tree, in_place: bool, backend: str | None) -> None:
        xs, self.structure = optree.tree_flatten(params)
        paths = paths_of(self.structure)
        self._flatten_params = self.structure.flatten_up_to
        self._flatten_grads = gradient_flattener(self.structure, paths, grads)
        given = xs + self._flatten_grads(grads)
        self.library = library = _leaves.model_library(paths, xs)
        self.backend = backend_for(library, backend)
        self._in_place, self._count = in_place, len(paths)

        readers = [partial(_leaves.as_parameter, library, p, in_place=in_place) for p in paths]
        arrays = [read(x) for read, x in zip(readers, xs, strict=True)]
        self.leaves = [_leaves.describe(library, p, x) for p, x in zip(paths, arrays, strict=True)]
        for leaf, value in zip(self.leaves, given[self._count :], strict=True):
            readers.append(partial(_leaves.as_gradient, library, leaf))
            arrays.append(None if value is None else readers[-1](value))
            if value is not None:
                _leaves.check_gradient(leaf, value, arrays[-1])
        self.has_gradient = [g is not None for g in arrays[self._count :]]
        self._converted: list[tuple[int, Callable[[Any], Array]]] = [
            (i, read) for i, read in enumerate(readers) if arrays[i] is not given[i]
        ]

        # The kernels need dense, native arrays; any other is copied through a scratch array.
        self._staged = {
            i: self.backend.empty(leaf)
            for i, (array, leaf) in enumerate(zip(arrays, self.leaves * 2, strict=True))
            if self.has_gradient[i % self._count] and not self.backend.can_run_on(array, leaf)
        }
        self._footprints = self._find_footprints(arrays) if in_place else {}
        self._parameter_addresses: list[int] | None = None
        self._clear_addresses: list[int] | None = None
        self._allocate = None if in_place else self.backend.allocator(self.leaves)
        arrays += self._allocate() if self._allocate else []
        columns = {"x": 0, "g": self._count, "out": 0 if in_place else 2 * self._count}
        self.table = Table(columns, np.zeros(len(arrays), np.int64))
        watches = {i: Watch(i < self._count, f.low, f.high) for i, f in self._footprints.items()}
        self._reader = self.backend.reader(arrays, watches, self.table.addresses)
        self._read = self._reader.read
        self.needs_finishing = not in_place or any(i < self._count for i in self._staged)

    def _find_footprints(self, arrays: list[Array]) -> dict[int, Footprint]:
        """Of the parameters, and of the gradients that are read while parameters are written."""
        library = self.library
        return {
            i: footprint(leaf.shape, library.strides(array), _itemsize(library.xp, array))
            for i, (array, leaf) in enumerate(zip(arrays, self.leaves * 2, strict=True))
            if array is not None and leaf.size and (i < self._count or i not in self._staged)
        }

    def load(self, params: Tree, grads: Tree) -> list[Array] | None:
        """Fill the table and return the arrays, or None if they differ from those checked."""
        try:
            arrays = self._flatten_params(params) + self._flatten_grads(grads)
            for i, convert in self._converted:
                arrays[i] = convert(arrays[i])
        except (TypeError, ValueError):
            return None
        if self._allocate:
            arrays += self._allocate()
        verdict = self._read(arrays)
        if verdict == CHANGED:
            return None
        if verdict == MOVED:
            self._check_memory(arrays)
        if self._staged:
            with np.errstate(over="ignore"):  # the finite check reports a gradient too large
                for i, scratch in self._staged.items():
                    self.backend.copy(scratch, arrays[i])
                    self.table.addresses[i] = self.library.address(scratch)
        return arrays

    def _check_memory(self, arrays: list[Array]) -> None:
        """Refuse parameters that overlap, and copy gradients that the step would overwrite."""
        count, addresses = self._count, self.table.addresses.tolist()
        if addresses == self._clear_addresses or not self._footprints:
            return
        if addresses[:count] != self._parameter_addresses:
            self._regions = Regions(
                [
                    Placed(addresses[i] + f.low, self.leaves[i].path, f)
                    for i, f in self._footprints.items()
                    if i < count
                ]
            )
            self._parameter_addresses = addresses[:count]
            self._reader.approve(self._regions.starts, self._regions.ends)
        self._clear_addresses = addresses
        for i, f in self._footprints.items():
            if i >= count and self._regions.touch(addresses[i] + f.low, addresses[i] + f.high):
                self._clear_addresses = None
                arrays[i] = self.backend.duplicate(arrays[i], self.leaves[i - count])
                self.table.addresses[i] = self.library.address(arrays[i])

    def finish(self, params: Tree, arrays: list[Array], stepped: bool) -> Tree:
        """Deliver the results, and return the parameters after the step."""
        count = self._count
        if self._in_place:
            for i, scratch in self._staged.items() if stepped else ():
                if i < count:
                    self.backend.copy(arrays[i], scratch)
            return params
        results = arrays[2 * count :]
        if not stepped or not all(self.has_gradient):
            for i, leaf in enumerate(self.leaves):
                if not (stepped and self.has_gradient[i]):
                    results[i] = self.backend.duplicate(arrays[i], leaf)
        if self._converted or self._staged:
            results = list(map(_leaves.like_parameter, self._flatten_params(params), results))
        return self.structure.unflatten(results)


def _itemsize(xp: Any, array: Array) -> int:
    if hasattr(array, "itemsize"):
        return int(array.itemsize)
    info = xp.iinfo if xp.isdtype(array.dtype, "integral") else xp.finfo
    return int(info(array.dtype).bits // 8)
