"""Takes the arrays of each step from the caller's trees to a back end's table, and back."""

import operator
from collections.abc import Collection
from itertools import repeat

import numpy as np

from .._arrays.compaction import compact
from .._arrays.dtypes import dtype_name
from .._arrays.leaves import like_parameter
from .._arrays.overlap import NOWHERE, Overlaps
from .._arrays.rows import is_sparse
from .._arrays.types import Array, Indices, Tree, Write
from .._backends.backend import Table
from .._backends.reader import CHANGED, MAY_OVERLAP, MISSING, MOVED, Expected
from .._backends.stager import Staged
from .._policy.settings import Settings
from .checks import OUT, CheckedCall, G, X
from .modes import CHANGE, RENEW, STEP, UPDATE


class Operands:
    """Accepts any call that looks like the one checked, though more gradients may be None.

    Arrays travel in one list: those of the call's columns, and then any new results.
    """

    def __init__(self, call: CheckedCall) -> None:
        self.call, self.mode, self.leaves = call, call.mode, call.leaves
        self.library, self.backend = call.library, call.backend
        self._gpus = {leaf.device for leaf in call.leaves} if call.library.name == "cupy" else ()
        self.missing = b""
        """For each leaf, whether the last call's gradient was None; or empty, if none was."""
        self._flatten, self._converts = call.flatten, bool(call.converters or call.options)
        has_results = self.mode in (UPDATE, RENEW, CHANGE)
        self._allocate = (
            self.backend.allocator(call.leaves, call.is_viewed) if has_results else None
        )

        count, expected = len(call.leaves), [operand.expected for operand in call.operands]
        for new in self._allocate() if self._allocate else ():
            expected.append(None if new is None else Expected(type(new), call.library.header(new)))
        columns = {name: i * count for i, name in enumerate((X, G, *map(str, call.options)))}
        columns[OUT] = len(call.operands) if has_results else 0
        self.table = Table(columns, np.zeros(len(expected), np.int64), len(call.operands))
        footprints = [each.footprint if each else NOWHERE for each in expected]
        self._overlaps = Overlaps(call.paths, footprints, self.table.addresses)
        self._read = self.backend.reader(expected, self.table, self._overlaps)

        staged = {
            i: Staged(self.backend.empty(call.leaves[i % count]._replace(dtype=dtype)), each)
            for i, (each, _, dtype) in enumerate(call.operands)
            if each and dtype
        }
        self._stager = self.backend.stager(staged, self.table) if staged else None
        self._is_plain = not (self._converts or staged)
        self._keeps_types = all(i >= count for i in (*call.converters, *staged))
        self.delivers = has_results or any(i < count for i in staged)
        """Whether a step has more to do than write the parameters where they are."""

    def load(self, params: Tree, grads: Tree, settings: Settings) -> list[Array] | None:
        """Fill the table and return the arrays, or None if they differ from those checked."""
        if self._gpus:
            self.backend.refuse_capture(self._gpus)
        try:
            arrays = self._flatten((params, grads))
            selected = self._convert(arrays, settings) if self._converts else None
        except TypeError, ValueError:
            return None
        if self._allocate:
            arrays += self._allocate()
        self.missing = b""
        if not (verdict := self._read(arrays)) and self._is_plain:
            return arrays
        if verdict & CHANGED:
            return None
        if verdict & MOVED:
            self._overlaps.approve()
            verdict = self._read(arrays)
        for i in self._overlaps.inputs_at_risk() if verdict & MAY_OVERLAP else ():
            like = self.leaves[i % len(self.leaves)]._replace(dtype=dtype_name(arrays[i]))
            self._put(arrays, i, self.backend.duplicate(arrays[i], like))
        if self._stager:
            self._stager.copy_in(arrays)
        if selected:
            self._select(arrays, selected)
        if verdict & MISSING or self.call.sparse:
            gradients = arrays[len(self.leaves) : 2 * len(self.leaves)]
            self.missing = bytes(map(operator.is_, gradients, repeat(None)))
        return arrays

    def _convert(self, arrays: list[Array], settings: Settings) -> dict[int, tuple[Indices, Array]]:
        """Make the arrays plain, and return the rows and values of the sparse gradients.

        Those change size at every step, so they are checked in full each time.
        """
        arrays += self.call.option_arrays(settings)
        selected = {}
        for i in self.call.sparse:
            if is_sparse(g := arrays[len(self.leaves) + i]):
                selected[i] = compact(self.library, self.leaves[i], g)
            elif g is not None:
                raise TypeError
        for i, convert in self.call.converters.items():
            if arrays[i] is not None:
                arrays[i] = convert(arrays[i])
        return selected

    def _put(self, arrays: list[Array], place: int, array: Array) -> None:
        arrays[place] = array
        if self.backend.writes_by_address:
            self.table.addresses[place] = self.backend.address(array)

    def _select(self, arrays: list[Array], selected: dict[int, tuple[Indices, Array]]) -> None:
        self.table.selected_chunks.clear()
        for i, (rows, values) in selected.items():
            self.table.selections[i], dtype = rows, dtype_name(values)
            if not self.backend.can_run_on(values, dtype, "C"):
                like = self.leaves[i]._replace(shape=values.shape, dtype=dtype)
                values = self.backend.duplicate(values, like)
            self._put(arrays, len(self.leaves) + i, values)
            if self.mode is not STEP:  # the pass writes only the selected rows of the result
                self._put(arrays, self.table.first_result + i, self._unmoved(arrays, i))

    def delivering(self, arrays: list[Array], unmoved: Collection[int]) -> list[Write]:
        """What a commit must do after the passes, which give the `unmoved` leaves no result."""
        if self.mode is STEP:
            return self._stager.copying_out(arrays, unmoved) if self._stager else []
        for i in unmoved:
            arrays[self.table.first_result + i] = self._unmoved(arrays, i)
        return []

    def _unmoved(self, arrays: list[Array], i: int) -> Array:
        leaf = self.leaves[i]
        if self.mode is not CHANGE:
            return self.backend.duplicate(arrays[i], leaf)
        return self.library.full(leaf.shape, 0.0, leaf.dtype, leaf.device)

    def unchanged(self, params: Tree, arrays: list[Array]) -> Tree:
        """The results of a call that moves nothing."""
        self.delivering(arrays, range(len(self.leaves)))
        return self.results(params, arrays, has_unmoved=True)

    def results(self, params: Tree, arrays: list[Array], has_unmoved: bool) -> Tree:
        if self.mode is STEP:
            return params
        results = arrays[self.table.first_result :]
        if has_unmoved or not self._keeps_types:
            results = list(map(like_parameter, self.call.structure.flatten_up_to(params), results))
        return self.call.structure.unflatten(results)
