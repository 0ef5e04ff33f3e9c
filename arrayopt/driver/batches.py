"""Cutting data into minibatches."""

import functools
import numbers
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._arrays.libraries import NUMPY, library_of, to_numpy
from .._policy.ranges import Choice, Integers

Rows = np.ndarray[Any, np.dtype[np.intp]]

SAMPLED_ROWS = 64


def row_taker(data: Any) -> Callable[[Rows], Any]:
    if data is None:
        return lambda _: None
    if hasattr(data, "iloc"):
        return data.take  # type: ignore[no-any-return]
    library = library_of(data)
    if library and library is not NUMPY:
        return functools.partial(library.take_rows, data)
    if hasattr(data, "tocsr"):
        return data.tocsr().__getitem__  # type: ignore[no-any-return]
    if type(data := np.asanyarray(data)) is np.ndarray and data.flags.c_contiguous:
        return functools.partial(data.take, axis=0)  # quicker, but it would copy any other whole
    return data.__getitem__  # type: ignore[no-any-return]


def _length(data: Any, position: int) -> int:
    try:
        if isinstance(data, dict | str):
            raise TypeError
        return int(data.shape[0]) if hasattr(data, "shape") else len(data)
    except TypeError, IndexError:
        raise TypeError(f"argument {position} of minibatches, {data!r:.40}, has no rows") from None


def _as_bytes(rows: Any) -> bytes:
    if not (array := to_numpy(rows.data if hasattr(rows, "tocsr") else rows)).dtype.hasobject:
        return array.tobytes()
    return repr([each for each in array.flat if isinstance(each, str | numbers.Number)]).encode()


class Minibatches:
    """Tuples with the same rows of each array. Every iteration gives the same batches."""

    def __init__(
        self, data: tuple[Any, ...], batch_size: int, epochs: int, shuffle: bool, rng: Any
    ) -> None:
        lengths = [_length(each, i) for i, each in enumerate(data, 1) if each is not None]
        if len(set(lengths)) > 1:
            raise ValueError(f"the arrays have unequal lengths: {lengths}")
        if not any(lengths):
            raise ValueError("there is no data to cut into batches")
        self.rows = lengths[0]
        self.batch_size = Integers(1).read("batch_size", batch_size)
        self.epochs = Integers(1).read("epochs", epochs)
        self.per_epoch = -(-self.rows // self.batch_size)
        shuffles = Choice((False, True)).read("shuffle", shuffle)
        self.seed = int(np.random.default_rng(rng).integers(2**63)) if shuffles else None
        self.has_chosen_seed = isinstance(rng, numbers.Integral)
        """If not, the same script may draw another seed when it runs again."""
        self._takers = list(map(row_taker, data))

    def checksum(self) -> int:
        """Of some rows from all over the data, which is enough to tell data sets apart."""
        rows = np.linspace(0, self.rows - 1, min(self.rows, SAMPLED_ROWS)).astype(np.intp)
        return zlib.crc32(b"".join(_as_bytes(take(rows)) for take in self._takers))

    def __len__(self) -> int:
        return self.epochs * self.per_epoch

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self.starting_at(0)

    def starting_at(self, position: int) -> Iterator[tuple[Any, ...]]:
        first_epoch, skipped = divmod(position, self.per_epoch)
        size, takers = self.batch_size, self._takers
        for epoch in range(first_epoch, self.epochs):
            order = np.arange(self.rows)
            if self.seed is not None:
                np.random.default_rng([self.seed, epoch]).shuffle(order)
            for start in range(skipped * size, self.rows, size):
                rows = order[start : start + size]
                yield tuple([take(rows) for take in takers])
            skipped = 0


def minibatches(
    *data: Any, batch_size: int = 32, epochs: int = 10, shuffle: bool = True, rng: Any = 0
) -> Minibatches:
    """Cut arrays, sparse matrices or pandas objects into batches of rows, by position.

    `None` passes through, and the last batch of an epoch may be short. `rng` is anything that
    `numpy.random.default_rng` takes.

    >>> list(ao.minibatches(np.arange(3), None, batch_size=2, epochs=1, shuffle=False))
    [(array([0, 1]), None), (array([2]), None)]
    """
    return Minibatches(data, batch_size, epochs, shuffle, rng)
