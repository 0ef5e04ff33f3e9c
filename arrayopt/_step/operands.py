"""Takes the arrays of each step from the caller's trees to a back end's table, and back."""

import operator
import threading
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from .._arrays import compaction as _compaction
from .._arrays import leaves as _leaves
from .._arrays.dtypes import dtype_name, part_dtype, precision
from .._arrays.overlap import OverlapGuard
from .._arrays.rows import is_sparse
from .._arrays.types import Array, Tree
from .._backends.backend import Leaf, Table
from .._backends.reader import CHANGED, GAPS, MOVED, Expected
from .._policy.settings import Settings
from .modes import STEP, UPDATE
from .slots import Inspection


class Operands:
    """Accepts any call that looks like the one inspected, though more gradients may be None.

    Arrays travel in one list: the inspection's slots, and then any new results. No reference to
    the caller's arrays outlives a step.
    """

    def __init__(self, found: Inspection) -> None:
        self.found, self.mode, self.groups = found, found.mode, found.groups
        self.library, self.backend, self.leaves = found.library, found.backend, found.leaves
        self.lock = threading.RLock()
        """Held through a step, since there is one table."""
        self.gaps = b""
        """For each leaf, whether the last call left it without a gradient. It is empty when the
        call had every gradient that is expected."""
        count, slots, backend = len(self.leaves), found.slots, self.backend
        self._flatten_params, self._flatten_grads = (
            found.structure.flatten_up_to,
            found.flatten_grads,
        )
        self._converted = [(i, slot.convert) for i, slot in enumerate(slots) if slot.convert]
        self._gradients = slice(count, 2 * count)
        self._is_plain = not (self._converted or found.options)

        expected = [slot.expected for slot in slots]
        self._allocate = None if self.mode is STEP else backend.allocator(self.leaves)
        for result in self._allocate() if self._allocate else ():
            header = None if result is None else backend.header(result)
            expected.append(header and Expected(type(result), header))
        columns = {name: i * count for i, name in enumerate(("x", "g", *found.options))}
        columns["out"] = self._out = 0 if self.mode is STEP else len(slots)
        self.table = Table(columns, np.zeros(len(expected), np.int64))
        self.table.selections = {i: np.zeros(0, np.int64) for i in found.sparse}
        self._reader = backend.reader(expected, self.table.addresses)
        self._read = self._reader.read

        footprints = {i: slot.footprint for i, slot in enumerate(slots) if slot.footprint}
        paths = [leaf.path for leaf in self.leaves]
        self._overlaps = OverlapGuard(paths, footprints, self._reader.approve)
        staged = {i: slot.staged for i, slot in enumerate(slots) if slot.staged}
        self._stager = backend.stager(staged, self.table) if staged else None
        self.needs_finishing = self.mode is not STEP or any(s.is_written for s in staged.values())
        self._keeps_types = not any(slot.convert or slot.staged for slot in slots[:count])

    def formats(self, leaf: int) -> tuple[tuple[str, str], ...]:
        """The columns that a leaf has, each with the real dtype that a pass reads it in."""
        slots, by_rows = self.found.slots, leaf in self.table.selections
        dense = [
            (name, part_dtype(layout.dtype))
            for name, start in self.table.columns.items()
            if name != "out" and (layout := slots[start + leaf].layout)
        ]
        return (*dense, ("g", precision(self.leaves[leaf].dtype))) if by_rows else tuple(dense)

    def load(self, params: Tree, grads: Tree, settings: Settings) -> list[Array] | None:
        """Fill the table and return the arrays, or None if they differ from those checked."""
        if self.table.arrays:  # a step within a step, from the user's `project`
            return None
        if self.table.pacer:
            self.table.pacer()
        try:
            arrays = self._flatten_params(params) + self._flatten_grads(grads)
            compacted = None if self._is_plain else self._convert(arrays, settings)
        except (TypeError, ValueError):
            return None
        if self._allocate:
            arrays += self._allocate()
        if (verdict := self._read(arrays)) & CHANGED:
            return None
        if verdict & MOVED:
            self._copy_what_would_be_overwritten(arrays)
        if self._stager:
            self._stager.copy_in(arrays)
        if compacted:
            self._select(arrays, compacted)
        self.gaps = _are_none(arrays[self._gradients]) if verdict & GAPS else b""
        return arrays

    def _convert(self, arrays: list[Any], settings: Settings) -> dict[int, tuple[Any, Array]]:
        """Make the arrays plain, and return the rows and values of the sparse gradients.

        Those change size at every step, so they are checked in full each time.
        """
        arrays += self.found.option_arrays(settings)
        compacted = {}
        for i in self.found.sparse:
            if not is_sparse(g := arrays[len(self.leaves) + i]):
                raise TypeError
            compacted[i] = _compaction.compact(self.library, self.leaves[i], g)
        for i, convert in self._converted:
            if arrays[i] is not None:
                arrays[i] = convert(arrays[i])
        return compacted

    def _put(self, arrays: list[Array], place: int, array: Array) -> None:
        arrays[place] = array
        if self.backend.writes_by_address:
            self.table.addresses[place] = self.library.address(array)

    def _select(self, arrays: list[Array], compacted: dict[int, tuple[Any, Array]]) -> None:
        for i, (rows, values) in compacted.items():
            self.table.selections[i], leaf = rows, self.leaves[i]
            layout = leaf._replace(shape=values.shape, dtype=dtype_name(values))
            if not self.backend.can_run_on(values, layout):
                values = self.backend.duplicate(values, layout)
            self._put(arrays, len(self.leaves) + i, values)
            if self.mode is not STEP:  # the pass writes only the selected rows of the result
                self._put(arrays, self._out + i, self._unmoved_result(arrays[i], leaf))

    def _copy_what_would_be_overwritten(self, arrays: list[Array]) -> None:
        for i in self._overlaps.inputs_at_risk(self.table.addresses.tolist()):
            layout: Any = self.found.slots[i].layout
            self._put(arrays, i, self.backend.duplicate(arrays[i], layout))

    def project(self, arrays: list[Array], leaf: int, function: Callable[[Array], Array]) -> None:
        """Pass one leaf's result through the user's function."""
        at, described, name = self._out + leaf, self.leaves[leaf], "the result of project"
        result = self._stager.scratch.get(at, arrays[at]) if self._stager else arrays[at]
        with self.library.on(described.device):
            given = function(result)
        projected = _leaves.adopt(self.library, described, name, given)
        _leaves.check_like(described, name, given, projected)
        # A copy, since it may be a view of the result, or the user's own array.
        projected = self.library.astype(projected, described.dtype, copy=True)
        if self.mode is STEP or self.backend.writes_by_address:
            self.backend.copy(result, projected)
        else:
            arrays[at] = projected

    def finish(self, params: Tree, arrays: list[Array], unmoved: Sequence[int]) -> Tree:
        """Deliver the results. The leaves in `unmoved` have none yet."""
        if self.mode is STEP:
            if self._stager:
                self._stager.copy_out(arrays, set(unmoved))
            return params
        results = arrays[self._out :]
        for i in unmoved:
            results[i] = self._unmoved_result(arrays[i], self.leaves[i])
        if not self._keeps_types or unmoved:
            results = list(map(_leaves.like_parameter, self._flatten_params(params), results))
        return self.found.structure.unflatten(results)

    def _unmoved_result(self, x: Array, leaf: Leaf) -> Array:
        if self.mode is UPDATE:
            return self.backend.duplicate(x, leaf)
        return self.library.full(leaf.shape, 0.0, leaf.dtype, leaf.device)


def _are_none(values: list[Any]) -> bytes:
    return bytes(map(operator.is_, values, repeat(None)))
