"""Stages all of a step's strided arrays in one launch, on the step's threads."""

import ctypes
import functools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._arrays.types import Array
from ..._tracing.passes import Launch
from ..backend import Table
from ..stager import Staged, Stager
from . import copying, threads
from .boxes import boxes
from .launch import Job


class NativeStager(Stager):
    """Arrays that also change dtype or byte order are left to NumPy."""

    def __init__(self, backend: Any, staged: Mapping[int, Staged], table: Table) -> None:
        super().__init__(backend, staged, addresses := table.addresses)
        native = {
            i: each
            for i, each in staged.items()
            if each.dtype == self.scratch[i].dtype and self.scratch[i].size
        }
        self._incoming = [i for i in self._incoming if i not in native]
        self._outgoing = [i for i in self._outgoing if i not in native]
        self._given, own = np.zeros_like(addresses), np.zeros_like(addresses)
        own[self._places] = self._own_addresses
        written = {i: each for i, each in native.items() if each.is_written}
        self._launch_in = self._launcher(native, self._given, own, table)
        self._launch_out = self._launcher(written, own, self._given, table)

    def _launcher(
        self,
        staged: Mapping[int, Staged],
        sources: NDArray[np.int64],
        targets: NDArray[np.int64],
        table: Table,
    ) -> Launch:
        if not staged:
            return tuple
        parts, cut = [], functools.cache(boxes)
        for i, each in staged.items():
            scratch = self.scratch[i]
            strides = each.strides, scratch.strides
            source, target = strides if sources is self._given else reversed(strides)
            parts.append(cut(scratch.shape, source, target, scratch.itemsize))
        chunks = np.concatenate([part.chunks for part in parts])
        chunks[:, 0] = np.repeat(list(staged), [len(part.chunks) for part in parts])
        streams = (ctypes.c_int64 * 2)(sources.ctypes.data, targets.ctypes.data)
        code = copying.code(frozenset(self.scratch[i].itemsize for i in staged))
        job = Job(chunk_count=len(chunks))
        job.point_to(kernel=code.function("copy"), streams=streams, chunks=chunks)
        sizes = np.concatenate([part.sizes for part in parts])
        return threads.shared_launcher(job, sizes, table, sources, targets, parts)

    def copy_in(self, arrays: list[Array]) -> None:
        self._given[:] = self._addresses
        self._launch_in()
        Stager.copy_in(self, arrays)

    def copy_out(self, arrays: list[Array], unmoved: Collection[int]) -> None:
        if unmoved:
            self._given[list(unmoved)] = 0
        self._launch_out()
        if self._outgoing:
            Stager.copy_out(self, arrays, unmoved)
