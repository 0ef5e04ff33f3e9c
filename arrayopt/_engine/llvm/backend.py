"""Binds compiled passes to NumPy arrays."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._typing import Array, cached
from ..backend import Leaf, Store, Table
from ..fused import FusedBackend, FusedRunner, Slab
from ..passes import Launch, Pass
from ..reader import Expected, Reader
from ..runner import Runner
from ..stager import Staged, Stager
from . import source, threads
from .headers import ArrayHeader, NativeReader, header_of
from .jit import NativeCode
from .launch import Job, launcher
from .staging import NativeStager
from .vectors import VECTOR_BYTES

SHORTEST_CHUNK, LONGEST_CHUNK, CHUNKS_WANTED = 1 << 13, 1 << 17, 32
"""Long chunks stream better, short ones share out better. A change alters how sums round."""
ROOT_COST = 3
"""An element of a pass with a general power takes as long as this many of another."""


@cached
def _compile(text: str) -> NativeCode:
    return NativeCode(text)


@cached
def _kernel(step: Pass) -> NativeCode:
    return _compile(source.module({"kernel": step}))


class LlvmRunner(FusedRunner):
    _selected: tuple[Any, Any] = (None, None)

    @functools.cached_property
    def _chunks(self) -> NDArray[np.int64]:
        return self.chunks(SHORTEST_CHUNK, LONGEST_CHUNK, CHUNKS_WANTED)

    def bind(self, step: Pass) -> Launch:
        code, chunks, table = _kernel(step), self._chunks, self.table
        columns = [
            table.addresses[table.columns[stream.name] :].ctypes.data
            for stream in step.streams
            if stream.kind == "column"
        ]
        streams = (ctypes.c_int64 * len(step.streams))(*columns)
        arguments = (ctypes.c_double * step.argument_count)()
        partials = np.zeros((len(chunks), len(step.sums)))
        job = Job(
            kernel=code.address("kernel"),
            streams=ctypes.addressof(streams),
            arguments=ctypes.addressof(arguments),
            chunks=chunks.ctypes.data,
            chunk_count=len(chunks),
            partials=partials.ctypes.data,
            sum_count=len(step.sums),
        )
        find_slabs, is_fixed = self.slab_finder(step), self.in_place and not step.has_vectors
        slabs = find_slabs(()) if is_fixed else []
        for i, (_, address) in enumerate(slabs, len(columns)):
            streams[i] = address
        held = code, streams, arguments, chunks, partials, table.addresses, slabs
        if self.is_sparse:
            job.releases_gil = self.size > threads.ELEMENTS_WITH_GIL
            launch = self._on_selection(launcher().bind(job, held), job)
        else:
            has_root = any(each.operation == "root" for each in step.instructions)
            launch = threads.shared_launcher(
                job, chunks[:, 2] * (ROOT_COST if has_root else 1), held
            )
        if not is_fixed and len(columns) < len(streams):
            cells = memoryview(streams).cast("B").cast("q")[len(columns) :]
            launch = _finding_memory(launch, find_slabs, cells, step.argument_count)
        if step.per_array_sums:
            launch = self._with_array_sums(launch, step, partials)
        return launch

    def _on_selection(self, launch: Launch, job: Job) -> Launch:
        def launch_on_selection(*numbers: float) -> tuple[Any, ...]:
            if self._selected[0] is not self.selection:
                self._selected = self.selection, self.selected_chunks()
            chunks, address = self._selected[1], self.backend.address
            partials = np.empty((len(chunks), job.sum_count))
            job.chunks, job.chunk_count, job.partials = (
                address(chunks),
                len(chunks),
                address(partials),
            )
            return launch(*numbers)

        return launch_on_selection

    def _with_array_sums(self, launch: Launch, step: Pass, partials: NDArray[Any]) -> Launch:
        count, rows = len(step.sums), len(self.rows)
        whole = step.whole_sums
        bins = (self._chunks[:, 4:5] + rows * np.arange(count)).ravel()
        terms, roots = partials.reshape(-1), np.empty(step.per_array_sums * rows, self.dtype)
        vectors = tuple(roots.reshape(-1, rows))

        def launch_and_add(*arguments: Any) -> tuple[Any, ...]:
            sums = launch(*arguments)[:whole]
            roots[...] = np.sqrt(np.bincount(bins, terms, count * rows)[whole * rows :])
            return sums + vectors

        return launch_and_add


def _finding_memory(
    launch: Launch, find_slabs: Callable[..., list[Slab]], cells: Any, numbers: int
) -> Launch:
    def launch_on_current_memory(*arguments: Any) -> tuple[Any, ...]:
        slabs = find_slabs(arguments[numbers:])
        for i, slab in enumerate(slabs):
            cells[i] = slab[1]
        return launch(*arguments[:numbers])

    return launch_on_current_memory


class LlvmBackend(FusedBackend):
    name = "llvm"

    def address(self, array: Array) -> int:
        return ArrayHeader.from_address(id(array)).data  # type: ignore[no-any-return]

    def runner(
        self, table: Table, store: Store, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> Runner:
        return LlvmRunner(table, store, rows, in_place)

    header = staticmethod(header_of)

    def reader(self, expected: Sequence[Expected | None], addresses: NDArray[np.int64]) -> Reader:
        return NativeReader(expected, addresses)

    def stager(self, staged: Mapping[int, Staged], addresses: NDArray[np.int64]) -> Stager:
        return NativeStager(self, staged, addresses)

    def slab_maker(self, size: int, like: Leaf) -> Callable[[bool], Slab]:
        dtype, header_at = np.dtype(like.dtype), ArrayHeader.from_address
        padded = size + VECTOR_BYTES // dtype.itemsize

        def make(zeroed: bool) -> Slab:
            array = np.zeros(padded, dtype) if zeroed else np.empty(padded, dtype)
            address = header_at(id(array)).data
            return array, address + -address % VECTOR_BYTES

        return make

    def empty(self, leaf: Leaf) -> Array:
        return np.empty(leaf.shape, leaf.dtype, leaf.order)

    def allocator(self, leaves: Sequence[Leaf]) -> Callable[[], list[Array]]:
        shapes = [leaf.shape for leaf in leaves]
        dtypes = [np.dtype(leaf.dtype) for leaf in leaves]
        orders = [leaf.order for leaf in leaves]
        return lambda: list(map(np.empty, shapes, dtypes, orders))
