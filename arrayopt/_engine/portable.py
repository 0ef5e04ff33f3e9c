"""The portable back end: passes are interpreted with the arrays' own namespace."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._dtypes import PARTS, state_dtype
from .._math import from_pairs, to_pairs
from .._typing import Array
from .backend import Backend, Leaf, Reader, Runner, Store, Table, Watch
from .operations import OPERATIONS
from .passes import Launch, Pass, Stream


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
        leaf, backend = self.leaves[slot], self.backend
        self.field(name)[slot] = backend.duplicate(backend.library.adopt(array, leaf.device), leaf)

    def successor(self) -> Self:
        new = type(self)(self.backend, self.leaves)
        new.fields = {name: arrays.copy() for name, arrays in self.fields.items()}
        return new


class PortableRunner(Runner):
    store: PortableStore

    def bind(self, step: Pass) -> Launch:
        library, leaf = self.store.backend.library, self.store.leaves[0]
        xp, wide = library.xp, library.widest_float(leaf.device)
        dtype = library.dtype(step.dtype)
        outputs = [*step.sums, *(value for _, value in step.stores)]
        last_use = {j: i for i, each in enumerate(step.instructions) for j in each.operands}

        def evaluate(row: tuple[int, int], scalars: dict[int, Array]) -> list[Array]:
            values = scalars.copy()
            for i, (operation, operands, detail) in enumerate(step.instructions):
                if operation == "load":
                    array = self._load(detail, row)
                    if leaf.dtype in PARTS:
                        array = to_pairs(xp, library.astype(array, leaf.dtype))
                    # What is stored as it was loaded must not stay tied to its source.
                    values[i] = xp.astype(array, dtype, copy=i in outputs)
                elif i not in scalars:
                    values[i] = apply(operation, *(values[j] for j in operands))
                    for j in set(operands).difference(outputs):
                        if last_use[j] == i:
                            del values[j]
            return [values[i] for i in outputs]

        def apply(operation: str, *operands: Array) -> Array:
            if narrow := operation.partition("round_to_")[2]:
                return xp.astype(library.astype(operands[0], narrow), dtype)
            return getattr(xp, OPERATIONS[operation].array_api)(*operands)

        def number(value: float) -> Array:
            rounded = float(np.dtype(step.dtype).type(value))  # torch refuses one that overflows
            return library.full((), rounded, step.dtype, leaf.device)

        @np.errstate(all="ignore")  # a warning turned into an error would leave half a step
        def launch(*arguments: float) -> tuple[float, ...]:
            scalars = {
                i: number(arguments[detail] if operation == "argument" else detail)
                for i, (operation, _, detail) in enumerate(step.instructions)
                if operation in ("argument", "constant")
            }
            sums = [0.0] * len(step.sums)
            with library.on(leaf.device):
                for row in self.rows:
                    results = evaluate(row, scalars)
                    for i in range(len(sums)):
                        sums[i] = sums[i] + xp.sum(results[i], dtype=wide)
                    for (stream, _), result in zip(step.stores, results, strict=False):
                        self._store(stream, row, result)
            return tuple(map(float, sums))

        return launch

    def _load(self, stream: Stream, row: tuple[int, int]) -> Array:
        if stream.is_state:
            return self.store.read(stream.name, row[1])
        return self.table.arrays[self.table.columns[stream.name] + row[0]]

    def _store(self, stream: Stream, row: tuple[int, int], value: Array) -> None:
        library, dtype = self.store.backend.library, self.store.leaves[0].dtype
        if dtype in PARTS:
            value = from_pairs(library.xp, value, library.dtype(dtype))
        else:
            value = library.astype(value, stream.dtype)
        if isinstance(value, np.generic):  # NumPy's arithmetic turns 0-d arrays into scalars
            value = np.asarray(value)
        columns = self.table.columns
        in_place = self.in_place if stream.is_state else columns[stream.name] == columns["x"]
        if in_place and library.has_memory(value):
            self._load(stream, row)[...] = value
        elif stream.is_state:
            self.store.field(stream.name)[row[1]] = value
        else:
            self.table.arrays[self.table.columns[stream.name] + row[0]] = value


class PortableBackend(Backend):
    name = "array-api"
    writes_by_address = False

    def store(self, leaves: tuple[Leaf, ...]) -> Store:
        return PortableStore(self, leaves)

    def runner(
        self, table: Table, store: Store, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> Runner:
        return PortableRunner(table, store, rows, in_place)

    def reader(
        self, arrays: Sequence[Array], watches: Mapping[int, Watch], addresses: NDArray[np.int64]
    ) -> Reader:
        return Reader(self.library, arrays, list(watches), addresses)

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
