"""Takes the arrays of each step from the caller's trees to a back end's table, and back."""

from collections.abc import Callable, Collection, Sequence
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from . import _leaves, _rows
from ._dtypes import dtype_name, itemsize, part_dtype, precision
from ._engine.backend import CHANGED, MOVED, Leaf, Table, Watch
from ._engine.select import backend_for
from ._errors import leaf_name
from ._overlap import Placed, Regions, footprint
from ._settings import Settings
from ._trees import gradient_flattener
from ._typing import Array, Tree


class Mode(Enum):
    STEP = "parameters and state change in place"
    UPDATE = "parameters and state are made anew"
    CHANGE = "state changes in place, and the change to the parameters is returned"


class Operands:
    """Checks one call's arguments in full, and then accepts any later ones that look the same.

    Arrays travel in one list, a column at a time: parameters, gradients, the options' arrays, and
    any new results. No reference to the caller's arrays outlives a step.
    """

    def __init__(
        self,
        params: Tree,
        grads: Tree,
        settings: Settings,
        mode: Mode,
        backend: str | None,
        dense_rules: Collection[type],
    ) -> None:
        model = _leaves.Model(params)
        self.mode, self.library, self.leaves = mode, model.library, model.leaves
        self.backend = backend_for(model.library, backend)
        self.groups = settings.assign(model.paths)
        self._count = count = len(self.leaves)
        self._unflatten = model.structure.unflatten
        self._flatten_params = model.structure.flatten_up_to
        self._flatten_grads = gradient_flattener(model.structure, model.paths, grads)
        self._options = sorted(
            {name for i in set(self.groups) for name in settings.groups[i].arrays}
        )
        frozen = [settings.groups[i].frozen for i in self.groups]

        given = model.given + self._flatten_grads(grads) + self._option_arrays(settings)
        readers = self._readers(frozen)
        self._sparse: list[int] = []
        """The leaves that are stepped by rows."""
        for i, leaf in enumerate(self.leaves):
            group = settings.groups[self.groups[i]]
            if not _rows.is_sparse(given[count + i]) or frozen[i]:
                continue
            readers[count + i] = partial(_rows.as_dense, self.library, leaf)
            if group.steps_rows and group.form.policy_type not in dense_rules:
                _rows.compact(self.library, leaf, given[count + i])  # raises, where load would not
                self.leaves[i], readers[count + i] = leaf._replace(order="C"), _ignore
                self._sparse.append(i)
        arrays: list[Any] = [
            None if a is None else read(a) for read, a in zip(readers, given, strict=True)
        ]
        for leaf, value, g in zip(self.leaves, given[count:], arrays[count:], strict=False):
            if g is not None:
                _leaves.check_like(leaf, leaf_name(leaf.path, "grads"), value, g)
        self._converted = [
            (i, read)
            for i, read in enumerate(readers)
            if arrays[i] is not given[i] or read is _ignore
        ]
        self._layouts = {
            i: _leaves.layout_for(self.leaves[i % count], array)
            for i, array in enumerate(arrays)
            if array is not None
        }
        # The kernels need dense, native arrays; any other is copied through a scratch array.
        self._staged = {
            i: self.backend.empty(layout)
            for i, layout in self._layouts.items()
            if not frozen[i % count] and not self.backend.can_run_on(arrays[i], layout)
        }
        self._staged_places = np.array(list(self._staged), np.intp)
        self._staged_addresses = np.array(list(map(self.library.address, self._staged.values())))
        self._staged_parameters = [i for i in self._staged if i < count]
        self._copy_in = self.backend.copy_each
        if any(arrays[i].itemsize > scratch.itemsize for i, scratch in self._staged.items()):
            # The finite check reports a gradient that is too large.
            self._copy_in = np.errstate(over="ignore")(self._copy_in)
        self._watch(arrays)
        self.needs_finishing = mode is not Mode.STEP or bool(self._staged_parameters)

    def _readers(self, frozen: Sequence[bool]) -> list[Callable[[Any], Array]]:
        """For each place in the list, the function that checks and converts what is given."""
        library, pairs = self.library, list(zip(self.leaves, frozen, strict=True))
        in_place = self.mode is Mode.STEP
        return [
            *(
                partial(_leaves.as_parameter, library, leaf.path, in_place=in_place and not still)
                for leaf, still in pairs
            ),
            *(
                _ignore if still else partial(_leaves.as_gradient, library, leaf)
                for leaf, still in pairs
            ),
            *(
                _ignore if still else partial(_leaves.as_option, library, leaf, name)
                for name in self._options
                for leaf, still in pairs
            ),
        ]

    def _option_arrays(self, settings: Settings) -> list[Any]:
        return [settings.groups[i].arrays.get(name) for name in self._options for i in self.groups]

    def _watch(self, arrays: list[Array]) -> None:
        """Make the table, and the reader that compares later arrays with these."""
        count, in_place = self._count, self.mode is Mode.STEP
        columns = {name: i * count for i, name in enumerate(("x", "g", *self._options))}
        columns["out"] = self._out = 0 if in_place else len(arrays)
        # Overlap matters among parameters, and with what is read while they are written.
        self._footprints = {
            i: footprint(
                leaf.shape, self.library.strides(arrays[i]), itemsize(dtype_name(arrays[i]))
            )
            for i, leaf in self._layouts.items()
            if in_place and leaf.size and (i < count or i not in self._staged)
        }
        self._parameter_addresses: list[int] | None = None
        self._clear_addresses: list[int] | None = None
        self._allocate = None if in_place else self.backend.allocator(self.leaves)
        arrays = arrays + (self._allocate() if self._allocate else [])
        self.table = Table(columns, np.zeros(len(arrays), np.int64))
        self.table.selections = {i: np.zeros(0, np.int64) for i in self._sparse}
        watches = {i: Watch(i < count, f.low, f.high) for i, f in self._footprints.items()}
        self._reader = self.backend.reader(arrays, watches, self.table.addresses)
        self._read = self._reader.read

    def formats(self, leaf: int) -> tuple[tuple[str, str], ...]:
        """The columns that a leaf has, each with the real dtype that a pass reads it in."""
        sparse = [("g", precision(self.leaves[leaf].dtype))] if leaf in self._sparse else []
        dense = (
            (name, part_dtype(self._layouts[start + leaf].dtype))
            for name, start in self.table.columns.items()
            if name != "out" and start + leaf in self._layouts
        )
        return (*dense, *sparse)

    def load(self, params: Tree, grads: Tree, settings: Settings) -> list[Array] | None:
        """Fill the table and return the arrays, or None if they differ from those checked."""
        if self.table.arrays:  # a step within a step, from the user's `project`
            return None
        try:
            arrays = self._flatten_params(params) + self._flatten_grads(grads)
            if self._options:
                arrays += self._option_arrays(settings)
            compacted = self._sparse and self._compact(arrays)
            for i, convert in self._converted:
                if arrays[i] is not None:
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
            self._copy_in(self._staged.values(), map(arrays.__getitem__, self._staged))
            self.table.addresses[self._staged_places] = self._staged_addresses
        if compacted:
            self._select(arrays, compacted)
        return arrays

    def _compact(self, arrays: list[Any]) -> dict[int, tuple[Any, Array]]:
        """Sparse gradients change size at every step, so they are checked in full each time."""
        given = {i: arrays[self._count + i] for i in self._sparse}
        if not all(map(_rows.is_sparse, given.values())):
            raise TypeError
        return {i: _rows.compact(self.library, self.leaves[i], g) for i, g in given.items()}

    def _select(self, arrays: list[Array], compacted: dict[int, tuple[Any, Array]]) -> None:
        backend, library = self.backend, self.library
        for i, (rows, values) in compacted.items():
            self.table.selections[i], at = rows, self._count + i
            layout = self.leaves[i]._replace(shape=values.shape, dtype=dtype_name(values))
            arrays[at] = (
                values if backend.can_run_on(values, layout) else backend.duplicate(values, layout)
            )
            if backend.writes_by_address:
                self.table.addresses[at] = library.address(arrays[at])
            if self.mode is Mode.STEP:
                continue
            # The pass writes only the selected rows of the result.
            rest = self._unmoved_result(arrays[i], self.leaves[i])
            arrays[self._out + i] = rest
            if backend.writes_by_address:
                self.table.addresses[self._out + i] = library.address(rest)

    def _check_memory(self, arrays: list[Array]) -> None:
        """Refuse parameters that overlap, and copy any input that the step would overwrite."""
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
                arrays[i] = self.backend.duplicate(arrays[i], self._layouts[i])
                self.table.addresses[i] = self.library.address(arrays[i])

    def project(self, arrays: list[Array], leaf: int, function: Callable[[Array], Array]) -> None:
        """Pass one leaf's result through the user's function."""
        at, described = self._out + leaf, self.leaves[leaf]
        result, name = self._staged.get(at, arrays[at]), "the result of project"
        with self.library.on(described.device):
            given = function(result)
        projected = _leaves.adopt(self.library, described, name, given)
        _leaves.check_like(described, name, given, projected)
        # A copy, since it may be a view of the result, or the user's own array.
        projected = self.library.astype(projected, described.dtype, copy=True)
        if self.mode is Mode.STEP or self.backend.writes_by_address:
            self.backend.copy(result, projected)
        else:
            arrays[at] = projected

    def finish(self, params: Tree, arrays: list[Array], unmoved: Sequence[int]) -> Tree:
        """Deliver the results. The leaves in `unmoved` have none yet."""
        if self.mode is Mode.STEP:
            moved = self._staged_parameters
            moved = sorted(set(moved) - set(unmoved)) if unmoved else moved
            self.backend.copy_each(map(arrays.__getitem__, moved), map(self._staged.get, moved))
            return params
        results = arrays[self._out :]
        for i in unmoved:
            results[i] = self._unmoved_result(arrays[i], self.leaves[i])
        if self._converted or self._staged or unmoved:
            results = list(map(_leaves.like_parameter, self._flatten_params(params), results))
        return self._unflatten(results)

    def _unmoved_result(self, x: Array, leaf: Leaf) -> Array:
        if self.mode is Mode.UPDATE:
            return self.backend.duplicate(x, leaf)
        return self.library.full(leaf.shape, 0.0, leaf.dtype, leaf.device)


def _ignore(value: Any) -> None:
    """The reader is not shown a frozen leaf's gradient, nor a sparse one."""
