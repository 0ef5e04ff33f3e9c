"""Launches passes on CuPy arrays, on their own device and its current stream."""

import functools
import math
import operator
import struct
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ..._arrays.errors import CAPTURE_REFUSAL
from ..._arrays.leaves import Leaf
from ..._arrays.libraries import CuPy
from ..._arrays.types import Array, cached
from ..._tracing.passes import Pass
from ..backend import Backend, Launch, Members, Table
from ..packed import SLOT, PackedRunner, PackedStore
from ..store import Store
from . import source
from .sums import Partials, Pending

OPTIONS = ("--fmad=false",)
"""Without contraction, results round as they do on the CPU."""
CAPACITIES = (48, 464)
"""Up to this many words of numbers, members and addresses go with a launch, in under 4 KB."""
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

    def allocate(self, dtype: np.dtype, zeroed: bool) -> Array:
        cupy = self.library.cupy
        with self.library.on(self.device):
            return (cupy.zeros if zeroed else cupy.empty)(self.offsets[-1], dtype)


class CudaRunner(PackedRunner):
    library: CuPy
    shortest_chunk, longest_chunk, chunks_wanted = source.THREADS * source.LANES, 1 << 14, 4096
    shortest_row = math.inf  # a CUDA block needs more than a row to keep its threads busy

    def __init__(self, table: Table, store: Store, leaves: Sequence[int], in_place: bool) -> None:
        super().__init__(table, store, leaves, in_place)
        # New memory for each change, since an earlier launch may not have read the old yet.
        self._upload = functools.lru_cache(8)(functools.partial(_upload, self.library, self.like))
        device = self.like.device
        self._device, self._current = (
            self.library.on(device),
            self.library.cupy.cuda.runtime.getDevice,
        )
        self._partials = table.shared.setdefault(device, Partials(self.library, device))
        self._tables: dict[bool, Array] = {}

    @functools.cached_property
    def _starts(self) -> Array:
        """On the device, where the chunks of each slot start."""
        starts = self.chunks[:, SLOT].searchsorted(np.arange(len(self.leaves) + 1))
        return self.library.adopt(starts.astype(np.int64), self.like.device)

    def _chunks_on_device(self, step: Pass) -> Array:
        if (key := step.reads_factors) not in self._tables:
            self._tables[key] = self.library.adopt(self.chunks_of(step), self.like.device)
        return self._tables[key]

    def bind(self, step: Pass) -> Launch:
        table, count = self.table, len(step.sums)
        all_chunks = self._chunks_on_device(step)
        columns = [table.columns[name] for name in step.names.columns]
        header = struct.Struct(f"{len(source.HEADER) + len(step.streams)}q").pack
        kernels = functools.cache(functools.partial(self._kernel, step))
        # If there are fewer CUDA blocks than chunks, they take them in turn.
        blocks = max(1, len(self.chunks))
        blocks = blocks if step.norm_count or step.stores else min(blocks, MOST_SUMMING_BLOCKS)
        is_sparse, is_final, totals = step.is_sparse, step.is_final, step.total_count

        def launch(members: Members, numbers: bytes, *vectors: Array) -> Any:
            chunks = all_chunks
            if is_sparse:
                chunks = self.library.adopt(self.selected(members), self.like.device)
            slabs, writes = self.slabs(step, members)
            memory = [*vectors, *slabs]
            partials = self._partials.reserve(blocks * count) if count else 0
            words, places, uploads = self._words(numbers, members.as_words)
            kernel, dtype = kernels(CAPACITIES[len(words) > 8 * CAPACITIES[0]])
            streams = *map(self.library.address, memory), *columns
            data = header(chunks.data.ptr, chunks.shape[0], partials, *places, *streams) + words
            # CuPy passes an array of one element by value.
            argument = np.frombuffer(data.ljust(dtype.itemsize, b"\0"), dtype)
            if is_final:
                start = (
                    (kernel,) if self._current() == self.like.device else (self._on_device, kernel)
                )
                held = operator.not_, (chunks, memory, uploads)  # until the launch, which is later
                return [(*start, (blocks,), (source.THREADS,), (argument,)), held, *writes]
            self._start(kernel, blocks, argument)
            norms = self._norms(partials, count)[totals:] if step.norm_count else []
            if not totals:
                return norms
            self._partials.expect(
                pending := Pending(self._partials, count, totals, norms), blocks * count
            )
            return pending

        return launch

    def _kernel(self, step: Pass, capacity: int) -> tuple[Any, np.dtype[Any]]:
        with self._device:
            (kernel := _kernel(self.library.cupy, step, capacity)).compile()
        # CuPy would go through a structured dtype field by field, at every launch.
        return kernel, np.dtype(f"V{8 * (len(source.HEADER) + len(step.streams) + capacity)}")

    def _words(self, numbers: bytes, members: bytes) -> tuple[bytes, list[int], list[Array]]:
        """What goes with the launch; the place of each part; and the parts that did not fit."""
        words, places, uploads = b"", [], []
        for part in (numbers, members, self.table.addresses.tobytes()):
            if len(words) + len(part) <= 8 * CAPACITIES[-1]:
                places.append(len(words) // 8 if part else -1)
                words += part
            else:
                uploads.append(self._upload(part))
                places.append(uploads[-1].data.ptr)
        return words, places, uploads

    def _start(self, kernel: Any, blocks: int, argument: Array) -> None:
        if self._current() == self.like.device:
            kernel((blocks,), (source.THREADS,), (argument,))
        else:
            self._on_device(kernel, (blocks,), (source.THREADS,), (argument,))

    def _on_device(self, kernel: Any, *arguments: object) -> None:
        with self._device:
            kernel(*arguments)

    def _norms(self, partials: int, count: int) -> list[Array]:
        """A vector of roots for each of a pass's sums."""
        cupy, leaves = self.library.cupy, len(self.leaves)
        with self._device:
            roots = cupy.empty((count, leaves), self.dtype)
        pointers = partials, self._starts.data.ptr, roots.data.ptr
        packed = np.array([(*pointers, leaves, count)], source.ADD_ROWS_DTYPE)
        kernel = _compile(cupy, source.add_rows_module(self.dtype), "add_rows")
        self._start(kernel, -(-roots.size // source.THREADS), packed)
        return [roots[k] for k in range(count)]


def _upload(library: CuPy, like: Leaf, data: bytes) -> Array:
    return library.adopt(np.frombuffer(data, np.uint8), like.device)


class CudaBackend(Backend):
    store_type, runner_type, writes_by_address = CudaStore, CudaRunner, True
    library: CuPy

    def refuse_capture(self, devices: Iterable[int]) -> None:
        for device in devices:
            if self.library.cupy.cuda.get_current_stream(device).is_capturing():
                raise RuntimeError(CAPTURE_REFUSAL)

    def empty(self, like: Leaf) -> Array:
        with self.library.on(like.device):
            return self.library.cupy.empty(like.shape, like.dtype, like.order)
