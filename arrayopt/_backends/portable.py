"""The portable back end: passes are interpreted with the arrays' own namespace."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays.bits import DROPPED_BITS, dithered
from .._arrays.dtypes import PARTS, from_pairs, to_pairs
from .._arrays.leaves import Leaf
from .._arrays.libraries import to_numpy
from .._arrays.random import leaf_key, offsets, uniform
from .._arrays.types import Array, Write
from .._tracing.operations import Operation
from .._tracing.passes import Number, Pass, Place, Stream
from .backend import Backend, Launch, Members, Runner
from .store import Store


class PortableRunner(Runner):
    def bind(self, step: Pass) -> Launch:
        return functools.partial(self._launch, step)

    @np.errstate(all="ignore")  # kernels do not warn either
    def _launch(self, step: Pass, members: Members, numbers: bytes, *vectors: Array) -> list[Any]:
        """A final pass computes every result before any is written, as memory may run out."""
        library, xp = self.library, self.library.xp
        given = {
            row: self._given(step, memoryview(numbers).cast("d")[row * step.number_count :])
            for row in set(members.rows.values())
        }
        sums, writes = np.zeros((len(step.sums), len(self.leaves))), list[Write]()
        with library.on(self.like.device):
            wide = library.widest_float(self.like.device) if step.sums else None
            for slot, row in members.rows.items():
                results = self._evaluate(step, slot, given[row].copy(), vectors)
                for k in range(len(step.sums)):  # flat, so that the order in memory has no effect
                    sums[k, slot] = float(xp.sum(xp.reshape(results[k], (-1,)), dtype=wide))
                for (stream, _), result in zip(step.stores, results, strict=False):
                    writes += self._storing(step, stream, slot, result)
        if step.is_final:
            return writes
        totals, norms = sums[: step.total_count], np.sqrt(sums[step.total_count :])
        return [*map(sum, totals.tolist()), *norms.astype(self.dtype)]

    def _number(self, value: float) -> Array:
        rounded = float(np.dtype(self.dtype).type(value))  # torch refuses one that overflows
        return self.library.full((), rounded, self.dtype, self.like.device)

    def _given(self, step: Pass, row: Sequence[float]) -> dict[int, Array]:
        return {
            i: self._number(row[op.position] if isinstance(op, Number) else op)
            for i, (op, _) in enumerate(step.instructions)
            if isinstance(op, Number | float)
        }

    def _evaluate(
        self, step: Pass, slot: int, values: dict[int, Array], vectors: Sequence[Array]
    ) -> list[Array]:
        """One leaf's sums or stores. A value is dropped after its last use."""
        library, outputs = self.library, [*step.sums, *(value for _, value in step.stores)]
        last_use = {j: i for i, each in enumerate(step.instructions) for j in each.operands}
        for i, (op, operands) in enumerate(step.instructions):
            if isinstance(op, Stream) and op.place is Place.VECTOR:
                values[i] = self._number(vectors[step.streams.index(op)][slot])
            elif isinstance(op, Stream) and op.gives_rounding:
                exact = self._load(step, op, slot)
                lost = exact - library.astype(library.astype(exact, self.dtype), op.dtype)
                values[i] = library.astype(library.xp.sign(lost), self.dtype)
            elif isinstance(op, Stream):
                # What is stored as it was loaded must not stay tied to its source.
                values[i] = library.astype(self._load(step, op, slot), self.dtype, i in outputs)
            elif isinstance(op, Operation) and op.is_random:
                values[i] = self._random(step, op, slot, *(values[j] for j in operands))
            elif isinstance(op, Operation) and op.rounds_to:
                rounded = library.astype(values[operands[0]], op.rounds_to)
                values[i] = library.astype(rounded, self.dtype)
            elif isinstance(op, Operation):
                values[i] = getattr(library.xp, op.array_api)(*(values[j] for j in operands))
            for j in set(operands).difference(outputs):
                if last_use[j] == i:
                    del values[j]
        results = [values[i] for i in outputs]
        return library.settled(results) if step.stores else results

    def _random(self, step: Pass, op: Operation, slot: int, value: Array, *key: Array) -> Array:
        """On the host, as libraries differ in the unsigned integers that they have."""
        leaf = self.store.leaves[slot]
        if step.is_sparse:
            width = math.prod(value.shape[1:])
            places = self.table.selections[self.leaves[slot]][:, None] * width + np.arange(width)
        else:
            places = np.arange(leaf.size * leaf.parts)
        keys = leaf_key(leaf.path), *map(int, key)
        if op.rounds_to:
            bits = DROPPED_BITS[op.rounds_to]
            result = dithered(to_numpy(value).ravel(), offsets(places.ravel(), bits, *keys), bits)
        else:
            result = uniform(places, self.dtype, *keys)
        return self.library.adopt(result.reshape(value.shape), leaf.device)

    def _place(self, stream: Stream, slot: int) -> tuple[list[Array], int]:
        if stream.place >= Place.CALLER:
            return self.table.arrays, self.table.columns[stream.name] + self.leaves[slot]
        store = self.store if stream.place is Place.STATE else self.scratch_for(stream.place)
        return (store.writable if stream.is_written else store.readable)(stream.name), slot

    def _load(self, step: Pass, stream: Stream, slot: int) -> Array:
        library, array = self.library, operator.getitem(*self._place(stream, slot))
        if step.is_sparse and stream.place is not Place.ROWS:
            array = library.take_rows(array, self.table.selections[self.leaves[slot]])
        if self.like.dtype in PARTS:
            return to_pairs(library.xp, library.astype(array, self.like.dtype))
        return array

    def _storing(self, step: Pass, stream: Stream, slot: int, value: Array) -> list[Write]:
        library, (arrays, index) = self.library, self._place(stream, slot)
        if self.like.dtype in PARTS:
            value = from_pairs(library.xp, value, library.dtype(self.like.dtype))
        elif stream.place is not Place.STATE:  # here even a narrow field is stored in float32
            value = library.astype(value, stream.dtype)
        if isinstance(value, np.generic):  # NumPy's arithmetic turns 0-d arrays into scalars
            value = np.asarray(value)
        is_result = stream.place is Place.CALLER and index >= self.table.first_result
        is_live = step.is_final and self.in_place and not is_result
        if step.is_sparse:
            rows = self.table.selections[self.leaves[slot]]
            if is_live and library.assigns_rows:
                return [
                    library.assigning(arrays[index], library.adopt(rows, self.like.device), value)
                ]
            value = library.put_rows(arrays[index], rows, value, in_place=False)
        if is_live and library.has_memory(value):
            return [library.assigning(arrays[index], ..., value)]
        if step.is_final:
            return [(operator.setitem, arrays, index, value)]
        arrays[index] = value
        return []


class PortableBackend(Backend):
    store_type, runner_type, writes_by_address = Store, PortableRunner, False

    def can_run_on(self, array: Array, dtype: str, order: str) -> bool:
        return True

    def empty(self, like: Leaf) -> Array:
        return None  # a pass makes its own results

    def duplicate(self, array: Array, like: Leaf) -> Array:
        with self.library.on(like.device):
            return self.library.xp.asarray(array, copy=True)
