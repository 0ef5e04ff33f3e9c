"""Binds compiled passes to NumPy arrays."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._arrays.types import Array, cached
from ..._tracing.passes import Launch, Pass
from ..backend import Leaf, Store, Table
from ..fused import FusedBackend, FusedRunner, Slab
from ..reader import Expected, Reader
from ..runner import Runner
from ..stager import Staged, Stager
from . import source, threads
from .headers import NativeReader, header_of
from .jit import NativeCode
from .launch import Job
from .numpy_abi import ArrayHeader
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
            column_count=len(columns),
            slab_count=sum(stream.kind in ("state", "scratch") for stream in step.streams),
            argument_count=step.argument_count,
            chunk_count=len(chunks),
            sum_count=len(step.sums),
        )
        job.point_to(kernel=code.function("kernel"), streams=streams, arguments=arguments)
        job.point_to(chunks=chunks, partials=partials)
        held = table.addresses
        if self.is_sparse:
            launch = self._on_selection(threads.plain_launcher(job, self.size, held), job)
        else:
            cost = ROOT_COST if any(each.operation == "root" for each in step.instructions) else 1
            launch = threads.shared_launcher(job, cost * chunks[:, 2], table, held)
        if job.slab_count:
            launch = self._on_slabs(launch, step)
        if step.per_array_sums:
            launch = self._with_array_sums(launch, step, partials)
        return launch

    def _on_slabs(self, launch: Launch, step: Pass) -> Launch:
        find_slabs = self.slab_finder(step)
        if self.in_place:
            return functools.partial(launch, *find_slabs())
        return lambda *arguments: launch(*find_slabs(), *arguments)

    def _on_selection(self, launch: Launch, job: Job) -> Launch:
        def launch_on_selection(*arguments: Any) -> tuple[Any, ...]:
            if self._selected[0] is not self.selection:
                self._selected = self.selection, self.selected_chunks()
            chunks = self._selected[1]
            job.point_to(chunks=chunks, partials=np.empty((len(chunks), job.sum_count)))
            job.chunk_count = len(chunks)
            return launch(*arguments)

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


class LlvmBackend(FusedBackend):
    name, slab_alignment = "llvm", VECTOR_BYTES

    def address(self, array: Array) -> int:
        return ArrayHeader.from_address(id(array)).data  # type: ignore[no-any-return]

    def runner(
        self, table: Table, store: Store, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> Runner:
        return LlvmRunner(table, store, rows, in_place)

    header = staticmethod(header_of)

    def reader(self, expected: Sequence[Expected | None], addresses: NDArray[np.int64]) -> Reader:
        return NativeReader(expected, addresses)

    def stager(self, staged: Mapping[int, Staged], table: Table) -> Stager:
        from .staging import NativeStager  # most programs never need it

        return NativeStager(self, staged, table)

    def slab_maker(self, size: int, like: Leaf) -> Callable[..., Slab]:
        dtype = np.dtype(like.dtype)
        padded = size + VECTOR_BYTES // dtype.itemsize
        return lambda zeroed=False: (np.zeros if zeroed else np.empty)(padded, dtype)

    def empty(self, leaf: Leaf) -> Array:
        return np.empty(leaf.shape, leaf.dtype, leaf.order)

    def allocator(self, leaves: Sequence[Leaf]) -> Callable[[], list[Array]]:
        shapes = [leaf.shape for leaf in leaves]
        dtypes = [np.dtype(leaf.dtype) for leaf in leaves]
        orders = [leaf.order for leaf in leaves]
        return lambda: list(map(np.empty, shapes, dtypes, orders))
