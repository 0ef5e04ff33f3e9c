"""The portable back end: passes are interpreted with the arrays' own namespace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from .._arrays.dtypes import PARTS, from_pairs, state_dtype, to_pairs
from .._arrays.types import Array
from .._policy.math import Extent
from .._tracing.operations import OPERATIONS
from .._tracing.passes import Launch, Pass, Stream
from .backend import Backend, Leaf, Store, Table
from .runner import Runner


class PortableStore(Store):
    """A list of separate arrays for each field."""

    __slots__ = ()
    backend: "PortableBackend"

    def field(self, name: str) -> list[Array]:
        if name not in self.fields:
            self.fields[name] = [
                self.backend.zeros(leaf._replace(dtype=state_dtype(leaf.dtype)))
                for leaf in self.leaves
            ]
        return self.fields[name]  # type: ignore[no-any-return]

    def read(self, name: str, slot: int) -> Array:
        return self.field(name)[slot]

    def write(self, name: str, slot: int, array: Array) -> None:
        leaf, library = self.leaves[slot], self.backend.library
        array = library.adopt(array, leaf.device)
        self.field(name)[slot] = library.astype(array, state_dtype(leaf.dtype), copy=True)

    def successor(self) -> Self:
        new = type(self)(self.backend, self.leaves, self.extents)
        new.fields = {name: held.copy() for name, held in self.fields.items()}
        return new


class PortableRunner(Runner):
    store: PortableStore

    def bind(self, step: Pass) -> Launch:
        library, device = self.backend.library, self.like.device
        wide, whole = library.widest_float(device), step.whole_sums

        @np.errstate(all="ignore")  # a warning turned into an error would leave half a step
        def launch(*arguments: Any) -> tuple[Any, ...]:
            numbers = {
                i: self._number(arguments[detail] if operation == "argument" else detail)
                for i, (operation, _, detail) in enumerate(step.instructions)
                if operation in ("argument", "constant")
            }
            sums: list[list[Array]] = [[] for _ in step.sums]
            with library.on(device):
                for i, row in enumerate(self.rows):
                    own = [vector[i] for vector in arguments[step.argument_count :]]
                    results = self._evaluate(step, row, numbers, own)
                    for terms, result in zip(sums, results, strict=False):
                        terms.append(library.xp.sum(result, dtype=wide))
                    for (stream, _), result in zip(step.stores, results, strict=False):
                        self._store(stream, row, result)
                return (
                    *(float(sum(terms)) for terms in sums[:whole]),
                    *(
                        np.sqrt(list(map(float, terms))).astype(self.dtype)
                        for terms in sums[whole:]
                    ),
                )

        return launch

    def _number(self, value: float) -> Array:
        rounded = float(np.dtype(self.dtype).type(value))  # torch refuses one that overflows
        return self.backend.library.full((), rounded, self.dtype, self.like.device)

    def _evaluate(
        self, step: Pass, row: tuple[int, int], numbers: dict[int, Array], own: list[float]
    ) -> list[Array]:
        """One leaf's sums or stores. A value is dropped after its last use."""
        library, values = self.backend.library, numbers.copy()
        outputs = [*step.sums, *(value for _, value in step.stores)]
        last_use = {j: i for i, each in enumerate(step.instructions) for j in each.operands}
        for i, (operation, operands, detail) in enumerate(step.instructions):
            if operation == "load" and detail.kind == "vector":
                values[i] = self._number(own[int(detail.name)])
            elif operation == "load":
                array = self._load(detail, row)
                if self.like.dtype in PARTS:
                    array = to_pairs(library.xp, library.astype(array, self.like.dtype))
                # What is stored as it was loaded must not stay tied to its source.
                values[i] = library.astype(array, self.dtype, copy=i in outputs)
            elif narrow := operation.partition("round_to_")[2]:
                values[i] = library.astype(library.astype(values[operands[0]], narrow), self.dtype)
            elif i not in numbers:
                function = getattr(library.xp, OPERATIONS[operation].array_api)
                values[i] = function(*(values[j] for j in operands))
            for j in set(operands).difference(outputs):
                if last_use[j] == i:
                    del values[j]
        results = [values[i] for i in outputs]
        return library.settled(results) if step.stores else results

    def _place(self, stream: Stream, row: tuple[int, int]) -> tuple[list[Array], int]:
        if stream.kind == "column":
            return self.table.arrays, self.table.columns[stream.name] + row[0]
        return (self.store if stream.kind == "state" else self.scratch).field(stream.name), row[1]

    def _load(self, stream: Stream, row: tuple[int, int]) -> Array:
        arrays, index = self._place(stream, row)
        if self.is_sparse and (stream.name, stream.kind) != ("g", "column"):
            return self.backend.library.take_rows(arrays[index], self.selection)
        return arrays[index]

    def _store(self, stream: Stream, row: tuple[int, int], value: Array) -> None:
        library, columns = self.backend.library, self.table.columns
        if self.like.dtype in PARTS:
            value = from_pairs(library.xp, value, library.dtype(self.like.dtype))
        else:
            value = library.astype(value, stream.dtype)
        if isinstance(value, np.generic):  # NumPy's arithmetic turns 0-d arrays into scalars
            value = np.asarray(value)
        in_place = columns["out"] == columns["x"] if stream.kind == "column" else self.in_place
        arrays, index = self._place(stream, row)
        if self.is_sparse:
            value = library.put_rows(arrays[index], self.selection, value, in_place)
        if in_place and library.has_memory(value):
            if value is not arrays[index]:
                arrays[index][...] = value
        else:
            arrays[index] = value


class PortableBackend(Backend):
    name = "array-api"
    writes_by_address = False

    def store(self, leaves: tuple[Leaf, ...], extents: Mapping[str, Extent]) -> Store:
        return PortableStore(self, leaves, extents)

    def runner(
        self, table: Table, store: Store, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> Runner:
        return PortableRunner(table, store, rows, in_place)

    def can_run_on(self, array: Array, leaf: Leaf) -> bool:
        return True

    def zeros(self, leaf: Leaf) -> Array:
        return self.library.full(leaf.shape, 0.0, leaf.dtype, leaf.device)

    empty = zeros

    def allocator(self, leaves: Sequence[Leaf]) -> Callable[[], list[Any]]:
        return lambda: [None] * len(leaves)  # the pass makes its own results

    def duplicate(self, array: Array, leaf: Leaf) -> Array:
        with self.library.on(leaf.device):
            return self.library.xp.asarray(array, copy=True)
