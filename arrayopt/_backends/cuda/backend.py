"""Launches passes on CuPy arrays, on their own device and its current stream."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._arrays.libraries import CuPy
from ..._arrays.types import Array, cached
from ..._tracing.passes import Launch, Pass
from ..backend import Leaf, Store, Table
from ..fused import FusedBackend, FusedRunner, Slab
from ..runner import Runner
from . import source

OPTIONS = ("--fmad=false",)
"""Without contraction, results round as they do on the CPU."""
CAPACITIES = (16, 448)
"""Up to this many addresses go with the launch, within the 4 KB that every device allows."""
SHORTEST_CHUNK, LONGEST_CHUNK, CHUNKS_WANTED = source.THREADS * source.LANES, 1 << 14, 4096
MOST_SUMMING_BLOCKS = 1024
"""Bounds what the host reads and adds. A change alters how sums round."""


@cached
def _compile(cupy: Any, text: str, name: str = "kernel") -> Any:
    return cupy.RawKernel(text, name, options=OPTIONS)


@cached
def _kernel(cupy: Any, step: Pass, capacity: int) -> Any:
    return _compile(cupy, source.module({"kernel": step}, capacity=capacity))


class CudaRunner(FusedRunner):
    _uploaded: tuple[bytes, Array] = (b"", None)

    def _upload(self, array: NDArray[np.int64]) -> Array:
        return self.backend.library.adopt(array, self.like.device)

    @functools.cached_property
    def _chunks(self) -> tuple[Array, Array]:
        """On the device: the chunks, and where those of each row start."""
        chunks = self.chunks(SHORTEST_CHUNK, LONGEST_CHUNK, CHUNKS_WANTED)
        starts = np.searchsorted(chunks[:, 4], np.arange(len(self.rows) + 1)).astype(np.int64)
        return self._upload(chunks), self._upload(starts)

    def _addresses_on_device(self) -> int:
        """New memory for each change, since an earlier launch may not have read the old yet."""
        current = self.table.addresses.tobytes()
        if current != self._uploaded[0]:
            self._uploaded = current, self._upload(self.table.addresses)
        return int(self._uploaded[1].data.ptr)

    def on_vectors(self, function: str, *operands: Any) -> Array:
        with self.backend.library.on(self.like.device):
            return getattr(self.backend.library.xp, function)(*operands)

    def bind(self, step: Pass) -> Launch:
        cupy, device, table = self.backend.library.cupy, self.like.device, self.table
        capacity = next((size for size in CAPACITIES if len(table.addresses) <= size), 0)
        kernel, chunks = _kernel(cupy, step, capacity), self._chunks[0]
        blocks = max(1, len(chunks))
        if self.is_sparse:  # the chunks differ at every step, and blocks take them in turn
            blocks = min(MOST_SUMMING_BLOCKS, self.store.leaves[self.rows[0][1]].shape[0] or 1)
        elif step.sums and not step.per_array_sums:
            blocks = min(blocks, MOST_SUMMING_BLOCKS)
        with cupy.cuda.Device(device):
            kernel.compile()
            partials = cupy.empty((blocks, len(step.sums)), np.float64)

        # CuPy passes a structured array of one element by value.
        packed = np.zeros(1, source.argument_dtype(step, capacity))
        packed["chunks"], packed["chunk_count"] = chunks.data.ptr, len(chunks)
        packed["partials"] = partials.data.ptr
        columns = [table.columns[s.name] for s in step.streams if s.kind == "column"]
        streams, numbers = packed["streams"][0], packed["numbers"][0, : step.argument_count]
        addresses = packed["addresses"].reshape(-1)[: len(table.addresses)]
        find_slabs, whole = self.slab_finder(step), step.whole_sums

        def point_at_memory(vectors: Sequence[Array]) -> list[Array]:
            memory = [*find_slabs(), *vectors]
            streams[:] = columns + [array.data.ptr for array in memory]
            return memory

        fixed = point_at_memory(()) if self.in_place and not step.has_vectors else None

        def launch(*arguments: Any) -> tuple[Any, ...]:
            _held = point_at_memory(arguments[len(numbers) :]) if fixed is None else fixed
            if self.is_sparse:
                selected = self._upload(self.selected_chunks())
                packed["chunks"], packed["chunk_count"] = selected.data.ptr, len(selected)
            numbers[:] = arguments[: len(numbers)]
            addresses[:] = table.addresses if capacity else self._addresses_on_device()
            with cupy.cuda.Device(device):
                kernel((blocks,), (source.THREADS,), (packed,))
                per_array = self._add_rows(partials)[whole:] if step.per_array_sums else ()
                if not whole:
                    return per_array
                rows = partials.get()  # the only wait
            with np.errstate(all="ignore"):
                return *rows.sum(axis=0).tolist()[:whole], *per_array

        return launch

    def _add_rows(self, partials: Array) -> tuple[Array, ...]:
        """A vector of roots for each of a pass's sums."""
        cupy, rows, sums = self.backend.library.cupy, len(self.rows), partials.shape[1]
        totals = cupy.empty((sums, rows), self.dtype)
        pointers = (array.data.ptr for array in (partials, self._chunks[1], totals))
        packed = np.array([(*pointers, rows, sums)], source.ADD_ROWS_DTYPE)
        kernel = _compile(cupy, source.add_rows_module(self.dtype), "add_rows")
        kernel((-(-totals.size // source.THREADS),), (source.THREADS,), (packed,))
        return tuple(totals[k] for k in range(sums))


class CudaBackend(FusedBackend):
    name = "cuda"
    library: CuPy

    def __init__(self, library: CuPy) -> None:
        super().__init__(library)
        self.vectors = library

    def runner(
        self, table: Table, store: Store, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> Runner:
        return CudaRunner(table, store, rows, in_place)

    def slab_maker(self, size: int, like: Leaf) -> Callable[..., Slab]:
        cupy = self.library.cupy

        def make(zeroed: bool = False) -> Slab:
            with cupy.cuda.Device(like.device):
                return (cupy.zeros if zeroed else cupy.empty)(size, like.dtype)

        return make

    def empty(self, leaf: Leaf) -> Array:
        with self.library.on(leaf.device):
            return self.library.cupy.empty(leaf.shape, leaf.dtype, leaf.order)

    def allocator(self, leaves: Sequence[Leaf]) -> Callable[[], list[Array]]:
        return lambda: list(map(self.empty, leaves))

    def copy(self, target: Array, source: Array) -> None:
        with self.library.on(self.library.device(target)):
            target[...] = source
