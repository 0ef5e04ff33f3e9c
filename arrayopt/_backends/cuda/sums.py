"""Reading the sums of kernels back, with one wait for all that have been launched on a device."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..._arrays.libraries import CuPy
from ..._arrays.types import Array

FEW = 64
"""Python adds up to this many numbers sooner than NumPy has begun."""


class Pending:
    """The results of one launch. The first to be unpacked fetches those of the others too."""

    __slots__ = ("_count", "_fetch", "_norms", "_totals", "values")
    values: Array

    def __init__(self, partials: Partials, count: int, totals: int, norms: Sequence[Array]) -> None:
        self._fetch, self._count, self._totals, self._norms = partials.fetch, count, totals, norms
        self.values = None

    def __iter__(self) -> Iterator[Array]:
        if self.values is None:
            self._fetch()
        values, count = self.values, self._count
        if len(values) <= FEW:
            listed = values.tolist()
            totals = [sum(listed[k::count]) for k in range(self._totals)]
        else:
            with np.errstate(all="ignore"):
                totals = values.reshape(-1, count).sum(axis=0).tolist()[: self._totals]
        return iter([*totals, *self._norms])


class Partials:
    """Memory in which each CUDA block stores its sums. Launches take parts of it in turn."""

    def __init__(self, library: CuPy, device: int) -> None:
        self._library, self._device = library, device
        self._pending: list[tuple[Pending, int, int]] = []
        self._size = self._used = 0

    def reserve(self, size: int) -> int:
        """The address of that many free doubles, which stay free unless `expect` is called."""
        if self._used + size > self._size:
            self._size = 2 * (self._used + size)
            self.fetch()
            with self._library.on(self._device):
                self._memory = self._library.cupy.empty(self._size, np.float64)
            self._address, self._heads = self._memory.data.ptr, dict[int, Array]()
        return int(self._address) + 8 * self._used

    def expect(self, pending: Pending, size: int) -> None:
        self._pending.append((pending, self._used, self._used + size))
        self._used += size

    def fetch(self) -> None:
        if not self._pending:
            return
        if (head := self._heads.get(self._used)) is None:
            head = self._heads[self._used] = self._memory[: self._used]
        values = self._library.to_numpy(head)
        for pending, start, end in self._pending:
            pending.values = values[start:end]
        self._pending, self._used = [], 0
