"""Launches passes on CuPy arrays, on their own device and its current stream."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ..._arrays.leaves import Leaf
from ..._arrays.libraries import CuPy
from ..._arrays.types import Array, Write, cached
from ..._tracing.passes import Pass
from ..backend import Backend, Launch, Members, Table
from ..packed import SLOT, PackedRunner, PackedStore
from ..store import Store
from . import source

OPTIONS = ("--fmad=false",)
"""Without contraction, results round as they do on the CPU."""
CAPACITIES = (16, 448)
"""Up to this many addresses go with the launch, if it then takes no more than `MOST_BYTES`."""
MOST_BYTES = 4096
MOST_SUMMING_BLOCKS = 1024
"""Bounds what the host reads and adds. A change alters how sums round."""


@cached
def _compile(cupy: ModuleType, text: str, name: str = "kernel") -> Any:
    return cupy.RawKernel(text, name, options=OPTIONS)


@cached
def _kernel(cupy: ModuleType, step: Pass, capacity: int) -> Any:
    return _compile(cupy, source.module({"kernel": step}, capacity=capacity))


class CudaStore(PackedStore):
    library: CuPy

    def new_slab(self, zeroed: bool) -> Array:
        cupy = self.library.cupy
        with self.library.on(self.device):
            return (cupy.zeros if zeroed else cupy.empty)(self.offsets[-1], self.dtype)


class CudaRunner(PackedRunner):
    library: CuPy
    shortest_chunk, longest_chunk, chunks_wanted = source.THREADS * source.LANES, 1 << 14, 4096

    def __init__(self, table: Table, store: Store, leaves: Sequence[int], in_place: bool) -> None:
        super().__init__(table, store, leaves, in_place)
        # New memory for each change, since an earlier launch may not have read the old yet.
        self._upload = functools.lru_cache(8)(functools.partial(_upload, self.library, self.like))

    @functools.cached_property
    def _chunks(self) -> tuple[Array, Array]:
        """On the device: the chunks, and where those of each slot start."""
        starts = self.chunks[:, SLOT].searchsorted(np.arange(len(self.leaves) + 1)).astype(np.int64)
        adopt, device = self.library.adopt, self.like.device
        return adopt(self.chunks, device), adopt(starts, device)

    def bind(self, step: Pass) -> Launch:
        table, cupy = self.table, self.library.cupy
        columns = [table.columns[name] for name in step.names.columns]
        fitting = (n for n in CAPACITIES if source.argument_dtype(step, n).itemsize <= MOST_BYTES)
        capacity = next((n for n in fitting if len(table.addresses) <= n), 0)
        kernel, layout = _kernel(cupy, step, capacity), source.argument_dtype(step, capacity)
        with self.library.on(self.like.device):
            kernel.compile()
            # If there are fewer CUDA blocks than chunks, they take them in turn.
            blocks = max(1, len(self.chunks))
            blocks = blocks if step.norm_count or step.stores else min(blocks, MOST_SUMMING_BLOCKS)
            partials = cupy.empty((blocks, len(step.sums)), np.float64)

        def launch(members: Members, numbers: bytes, *vectors: Array) -> Sequence[Array | Write]:
            chunks = self._chunks[0]
            if step.is_sparse:
                chunks = self.library.adopt(self.selected(members), self.like.device)
            # CuPy passes a structured array of one element by value.
            packed, on_device = np.zeros(1, layout), {"chunks": chunks, "partials": partials}
            if any(members):  # otherwise every leaf takes the first row
                on_device["members"] = self._upload(members)
            if len(numbers) > layout["numbers"].itemsize:
                on_device["more_numbers"] = self._upload(numbers)
            else:
                packed["numbers"][0, : len(numbers) // 8] = np.frombuffer(numbers)
            if capacity:
                packed["addresses"][0, : len(table.addresses)] = table.addresses
            else:
                on_device["addresses"] = self._upload(table.addresses.tobytes())
            for name, array in on_device.items():
                packed[name] = array.data.ptr
            slabs, writes = self.slabs(step, members)
            memory = [*vectors, *slabs]
            packed["streams"][0] = [array.data.ptr for array in memory] + columns
            packed["chunk_count"] = len(chunks)
            if step.is_final:
                return [(self._start, kernel, blocks, packed, on_device, memory), *writes]
            self._start(kernel, blocks, packed)
            return self._sums(step, partials)

        return launch

    def _start(self, kernel: Any, blocks: int, packed: Array, *pointed_to: object) -> None:
        with self.library.on(self.like.device):
            kernel((blocks,), (source.THREADS,), (packed,))

    def _sums(self, step: Pass, partials: Array) -> Sequence[Array | Write]:
        norms = self._norms(partials)[step.total_count :] if step.norm_count else []
        if not step.total_count:
            return norms
        with self.library.on(self.like.device), np.errstate(all="ignore"):
            totals = partials.get().sum(axis=0)  # the only wait
        return [*totals.tolist()[: step.total_count], *norms]

    def _norms(self, partials: Array) -> list[Array]:
        """A vector of roots for each of a pass's sums."""
        cupy, leaves, count = self.library.cupy, len(self.leaves), partials.shape[1]
        with self.library.on(self.like.device):
            roots = cupy.empty((count, leaves), self.dtype)
        pointers = (array.data.ptr for array in (partials, self._chunks[1], roots))
        packed = np.array([(*pointers, leaves, count)], source.ADD_ROWS_DTYPE)
        kernel = _compile(cupy, source.add_rows_module(self.dtype), "add_rows")
        self._start(kernel, -(-roots.size // source.THREADS), packed)
        return [roots[k] for k in range(count)]


def _upload(library: CuPy, like: Leaf, data: bytes) -> Array:
    return library.adopt(np.frombuffer(data, np.uint8), like.device)


class CudaBackend(Backend):
    store_type, runner_type, writes_by_address = CudaStore, CudaRunner, True
    library: CuPy

    def empty(self, like: Leaf) -> Array:
        with self.library.on(like.device):
            return self.library.cupy.empty(like.shape, like.dtype, like.order)
