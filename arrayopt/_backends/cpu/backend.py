"""Binds compiled passes to NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..._arrays.leaves import Leaf
from ..._arrays.overlap import Overlaps
from ..._arrays.types import Array, Indices, Write, cached
from ..._tracing.operations import Operation
from ..._tracing.passes import Pass
from ..backend import Backend, Launch, Members, Table
from ..packed import LENGTH, SLOT, PackedRunner, PackedStore
from ..reader import Expected, Read
from ..stager import Staged, Stager
from . import source, threads
from .elementary import FUNCTIONS
from .headers import native_reader
from .jit import NativeCode, NativeFunction
from .launch import Job, launcher
from .numpy_abi import address_of
from .vectors import VECTOR_BYTES
lazy from .copying import NativeStager
lazy from .mirror import Mirror

ELEMENTARY_COST = 3
"""An element of a pass with an elementary function takes as long as this many of another."""
SMALLEST_ALIGNED_SLAB = 2048
"""Aligning a smaller one takes longer than it saves."""
FEWEST_BYTES_TO_MIRROR, BYTES_TO_MIRROR_AN_ARRAY = 1 << 20, 1 << 15


@cached
def _compile(text: str) -> NativeCode:
    return NativeCode(text)


@cached
def _kernel(step: Pass) -> tuple[NativeFunction, int]:
    """With the cost of an element."""
    names = {op.array_api for op, _ in step.instructions if isinstance(op, Operation)}
    cost = ELEMENTARY_COST if names & FUNCTIONS.keys() else 1
    return _compile(source.module({"kernel": step})).function("kernel"), cost


def _aligned(make: Callable[..., Array], size: int, dtype: np.dtype) -> Array:
    if size < SMALLEST_ALIGNED_SLAB:
        return make(size, dtype)
    padded = make(size + VECTOR_BYTES // dtype.itemsize, dtype)
    start = -address_of(padded) % VECTOR_BYTES // dtype.itemsize
    return padded[start : start + size]


class LlvmStore(PackedStore):
    def allocate(self, dtype: np.dtype, zeroed: bool) -> Array:
        return _aligned(np.zeros if zeroed else np.empty, self.offsets[-1], dtype)


class LlvmRunner(PackedRunner):
    # Long chunks stream better, and short ones share out better. A change alters how sums round.
    shortest_chunk, longest_chunk, chunks_wanted = 1 << 13, 1 << 17, 32

    def bind(self, step: Pass) -> Launch:
        if not step.is_sparse:
            return self._bind(step, self.chunks_of(step))
        return lambda members, *rest: self._bind(step, self.selected(members))(members, *rest)

    def _bind(self, step: Pass, chunks: Indices) -> Launch:
        kernel, cost = _kernel(step)
        # A launch fills in the first streams. Those whose memory stays are filled in here.
        fixed = self.slabs(step)[0] if self.in_place else []
        fixed += [self.table.addresses[self.table.columns[name] :] for name in step.names.columns]
        free = source.FIRST_STREAM + len(step.streams) - len(fixed)
        job = Job(kernel, free, fixed, chunks, len(step.sums))
        native, start_workers = launcher().bind(job), threads.share(job, chunks[:, LENGTH], cost)
        if free == source.FIRST_STREAM and not (start_workers or step.norm_count):
            return (lambda members, row: [(native, members, row)]) if step.is_final else native
        count, slots = step.total_count, len(self.leaves)
        bins = (chunks[:, SLOT, None] + slots * np.arange(len(step.sums))).ravel()

        def launch(members: Members, *arguments: Array) -> Sequence[Array | Write]:
            if start_workers:
                start_workers()
            slabs, writes = ((), ()) if self.in_place else self.slabs(step, members)
            if step.is_final:
                return [(native, members, *arguments, *slabs), *writes]
            sums: Sequence[float] = native(members, *arguments, *slabs)
            if not step.norm_count:
                return sums
            squares = np.bincount(bins, job.terms, slots * len(sums))
            norms = np.sqrt(squares).astype(self.dtype).reshape(-1, slots)
            return [*sums[:count], *map(norms.__getitem__, range(count, len(sums)))]

        return launch


class LlvmBackend(Backend):
    store_type, runner_type, writes_by_address = LlvmStore, LlvmRunner, True
    address = staticmethod(address_of)

    def reader(self, expected: Sequence[Expected | None], table: Table, overlaps: Overlaps) -> Read:
        return native_reader(expected, table.addresses, overlaps)

    def stager(self, staged: Mapping[int, Staged], table: Table) -> Stager:
        return NativeStager(self.library, staged, table.addresses)

    def mirror(self, like: list[Array]) -> Callable[[list[Array]], list[Array]] | None:
        size = sum(array.nbytes for array in like)
        if size < max(FEWEST_BYTES_TO_MIRROR, BYTES_TO_MIRROR_AN_ARRAY * len(like)):
            return None
        return Mirror(like)

    def empty(self, like: Leaf) -> Array:
        return np.empty(like.shape, like.dtype, like.order)

    def allocator(self, leaves: Sequence[Leaf], is_shared: bool) -> Callable[[], list[Array]]:
        if is_shared and max(leaf.size for leaf in leaves) > 1 << 16:  # JAX copies an unaligned one
            return lambda: [
                _aligned(np.empty, leaf.size, np.dtype(leaf.dtype)).reshape(
                    leaf.shape, order=leaf.order
                )
                for leaf in leaves
            ]
        _, shapes, dtypes, orders, _ = zip(*leaves, strict=True)
        arguments = shapes, list(map(np.dtype, dtypes)), orders
        return lambda: list(map(np.empty, *arguments))
