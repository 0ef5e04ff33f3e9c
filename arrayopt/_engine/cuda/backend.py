"""Launches passes on CuPy arrays, on their own device and its current stream."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._libraries import CuPy
from ..._typing import Array, cached
from ..backend import Leaf, Reader, Runner, Store, Table, Watch
from ..fused import FusedBackend, FusedRunner, Slab
from ..passes import Launch, Pass
from . import source

OPTIONS = ("--fmad=false",)
"""Without contraction, results round as they do on the CPU."""
CAPACITIES = (16, 448)
"""Up to this many addresses go with the launch, within the 4 KB that every device allows."""
SHORTEST_CHUNK, LONGEST_CHUNK, CHUNKS_WANTED = source.THREADS * source.LANES, 1 << 14, 4096
MOST_SUMMING_BLOCKS = 1024
"""Bounds what the host reads and adds. A change alters how sums round."""


@cached
def _compile(cupy: Any, text: str) -> Any:
    return cupy.RawKernel(text, "kernel", options=OPTIONS)


@cached
def _kernel(cupy: Any, step: Pass, capacity: int) -> Any:
    return _compile(cupy, source.module({"kernel": step}, capacity=capacity))


class CudaRunner(FusedRunner):
    _uploaded: tuple[bytes, Array] = (b"", None)

    @functools.cached_property
    def _library(self) -> Any:
        return self.store.backend.library

    @functools.cached_property
    def _chunks(self) -> Array:
        chunks = self.chunks(SHORTEST_CHUNK, LONGEST_CHUNK, CHUNKS_WANTED)
        return self._library.adopt(chunks, self.store.leaves[0].device)

    def _addresses_on_device(self) -> int:
        """New memory for each change, since an earlier launch may not have read the old yet."""
        current = self.table.addresses.tobytes()
        if current != self._uploaded[0]:
            on_device = self._library.adopt(self.table.addresses, self.store.leaves[0].device)
            self._uploaded = current, on_device
        return int(self._uploaded[1].data.ptr)

    def bind(self, step: Pass) -> Launch:
        cupy, leaf, table = self._library.cupy, self.store.leaves[0], self.table
        capacity = next((size for size in CAPACITIES if len(table.addresses) <= size), 0)
        kernel, chunk_count = _kernel(cupy, step, capacity), len(self._chunks)
        blocks = max(1, min(chunk_count, MOST_SUMMING_BLOCKS) if step.sums else chunk_count)
        with cupy.cuda.Device(leaf.device):
            kernel.compile()
            partials = cupy.empty((blocks, len(step.sums)), np.float64)

        # CuPy passes a structured array of one element by value.
        packed = np.zeros(1, source.argument_dtype(step, capacity))
        packed["chunks"], packed["chunk_count"] = self._chunks.data.ptr, chunk_count
        packed["partials"] = partials.data.ptr
        columns = [table.columns[stream.name] for stream in step.streams if not stream.is_state]
        streams, numbers = packed["streams"][0], packed["numbers"][0, : step.argument_count]
        addresses = packed["addresses"].reshape(-1)[: len(table.addresses)]
        find_slabs = self.slab_finder(step)

        def point_at_state() -> list[Slab]:
            slabs = find_slabs(self.store)
            streams[:] = columns + [address for _, address in slabs]
            return slabs

        fixed_slabs = point_at_state() if self.in_place else None

        def launch(*arguments: float) -> tuple[float, ...]:
            _held = point_at_state() if fixed_slabs is None else fixed_slabs
            numbers[:] = arguments
            addresses[:] = table.addresses if capacity else self._addresses_on_device()
            with cupy.cuda.Device(leaf.device):
                kernel((blocks,), (source.THREADS,), (packed,))
                if not step.sums:
                    return ()
                rows = partials.get()  # the only wait
            with np.errstate(all="ignore"):
                return tuple(rows.sum(axis=0).tolist())

        return launch


class CudaBackend(FusedBackend):
    name = "cuda"
    library: CuPy

    def runner(
        self, table: Table, store: Store, rows: Sequence[tuple[int, int]], in_place: bool
    ) -> Runner:
        return CudaRunner(table, store, rows, in_place)

    def reader(
        self, arrays: Sequence[Array], watches: Mapping[int, Watch], addresses: NDArray[np.int64]
    ) -> Reader:
        present = [i for i, array in enumerate(arrays) if array is not None]
        return Reader(self.library, arrays, present, addresses)

    def slab_maker(self, size: int, like: Leaf) -> Callable[[bool], Slab]:
        cupy = self.library.cupy

        def make(zeroed: bool) -> Slab:
            with cupy.cuda.Device(like.device):
                array = (cupy.zeros if zeroed else cupy.empty)(size, like.dtype)
            return array, array.data.ptr

        return make

    def empty(self, leaf: Leaf) -> Array:
        with self.library.on(leaf.device):
            return self.library.cupy.empty(leaf.shape, leaf.dtype, leaf.order)

    def allocator(self, leaves: Sequence[Leaf]) -> Callable[[], list[Array]]:
        return lambda: list(map(self.empty, leaves))

    def copy(self, target: Array, source: Array) -> None:
        with self.library.on(self.library.device(target)):
            target[...] = source
