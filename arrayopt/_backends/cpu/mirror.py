"""Copying large arrays again and again, on the step's threads and into memory that is warm."""

import sys

import numpy as np

from ..._arrays.types import Array
from . import threads
from .copying import dense_copy_job
from .launch import launcher
from .numpy_abi import address_of


class Mirror:
    """New memory would cost more in page faults than the copy itself.

    So a copy's memory serves again, once nothing refers to that copy or to any view of it.
    """

    def __init__(self, like: list[Array]) -> None:
        self._buffers = [np.empty_like(array) for array in like]
        self._unshared = self._references()
        self._layouts = [(each.shape, each.strides, each.dtype) for each in self._buffers]
        self._sources, self._targets = np.zeros((2, len(like)), np.int64)
        self._targets[:] = list(map(address_of, self._buffers))
        job, lengths = dense_copy_job([each.nbytes for each in like], self._sources, self._targets)
        self._start_workers, self._launch = threads.share(job, lengths), launcher().bind(job)

    def _references(self) -> list[int]:
        return list(map(sys.getrefcount, self._buffers))

    def __call__(self, arrays: list[Array]) -> list[Array]:
        if [(each.shape, each.strides, each.dtype) for each in arrays] != self._layouts:
            return list(map(np.array, arrays))
        for i, count in enumerate(self._references()):
            if count != self._unshared[i]:
                self._buffers[i] = np.empty_like(arrays[i])
                self._targets[i] = address_of(self._buffers[i])
        self._sources[:] = list(map(address_of, arrays))
        if self._start_workers:
            self._start_workers()
        self._launch()
        return [buffer.view() for buffer in self._buffers]
