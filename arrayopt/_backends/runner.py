"""What a recorded step calls: launchers, and the work on whole arrays that goes between them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays.dtypes import PARTS, from_pairs, precision, to_pairs
from .._arrays.errors import leaf_name
from .._arrays.libraries import to_numpy
from .._arrays.types import Array
from .._tracing.passes import Launch, Pass


class PerLeaf(list[Array]):
    """One real array for each of a runner's rows."""


class Runner(dict[Pass, Launch], ABC):
    """Maps a pass to its launcher over some leaves, each a row of (table position, store slot).

    A step whose state is not `in_place` sets `store` first, and new arrays are put in that.
    A vector is a dense array of `dtype`, with one number for each row.
    """

    def __init__(self, table: Any, store: Any, rows: Sequence[tuple[int, int]], in_place: bool):
        self.table, self.store, self.rows, self.in_place = table, store, rows, in_place
        self.backend, self.like = store.backend, store.leaves[0]
        self.dtype = precision(self.like.dtype)
        self._views: dict[str, PerLeaf] = {}
        self.is_sparse = rows[0][0] in table.selections
        """It then has one leaf, and touches only the selected rows."""
        self.ranks: Any = None
        """Set when its arrays are pieces, whose other pieces are in other processes."""

    @property
    def selection(self) -> Any:
        return self.table.selections[self.rows[0][0]]

    def __missing__(self, wanted: Pass) -> Launch:
        self[wanted] = launch = self.bind(wanted)
        if self.ranks and wanted.per_array_sums:
            whole = wanted.whole_sums

            def launch_on_pieces(*arguments: Any) -> tuple[Any, ...]:
                sums = launch(*arguments)
                return *sums[:whole], *self._whole_norms(list(map(to_numpy, sums[whole:])))

            self[wanted] = launch_on_pieces
        return self[wanted]

    def _whole_norms(self, pieces: list[Array], least: float = 0) -> list[Array]:
        norms = self.ranks.norms(np.ravel(pieces)) if self.ranks else np.ravel(pieces)
        rows = np.maximum(norms, least).astype(self.dtype).reshape(len(pieces), -1)
        return [self.backend.vectors.adopt(row, self.like.device) for row in rows]

    @abstractmethod
    def bind(self, step: Pass) -> Launch:
        """Compile, and allocate state, so that little can fail once writing has begun."""

    # Vectors.

    def on_vectors(self, function: str, *operands: Any) -> Array:
        return getattr(np, function)(*operands)

    def read_vector(self, name: str) -> Array:
        with self.backend.vectors.on(self.like.device):
            return self.store.vector(name).take(self._slots)

    @cached_property
    def _slots(self) -> Array:
        slots = np.array([slot for _, slot in self.rows])
        return self.backend.vectors.adopt(slots, self.like.device)

    @cached_property
    def _own_roots_of_sizes(self) -> Array:
        return np.sqrt([self.store.leaves[slot].size * self.like.parts for _, slot in self.rows])

    @cached_property
    def _roots_of_sizes(self) -> Array:
        return self._whole_norms([self._own_roots_of_sizes], 1)[0]

    @property
    def roots_of_sizes(self) -> Array:
        """Ranks plan anew at different steps, so each must ask the others every time."""
        return (
            self._whole_norms([self._own_roots_of_sizes], 1)[0]
            if self.ranks
            else self._roots_of_sizes
        )

    # Functions on real arrays.

    @cached_property
    def scratch(self) -> Any:
        return self.backend.store(self.store.leaves, {})

    def _scratch_arrays(self, name: str) -> PerLeaf:
        if name not in self._views or not self.backend.writes_by_address:
            self._views[name] = PerLeaf(self.scratch.read(name, slot) for _, slot in self.rows)
        return self._views[name]

    def spilled(self, name: str) -> PerLeaf:
        arrays, library = self._scratch_arrays(name), self.backend.library
        if self.like.dtype not in PARTS:
            return arrays
        with library.on(self.like.device):
            return PerLeaf(to_pairs(library.xp, array) for array in arrays)

    def read_summaries(self, name: str) -> PerLeaf:
        return PerLeaf(self.store.summaries(name)[slot] for _, slot in self.rows)

    def call(self, function: Callable[..., Any], count: int, *arguments: Any) -> list[PerLeaf]:
        if self.ranks:
            raise ValueError(
                f"{function.__name__} needs whole arrays, so its rule cannot be sharded"
            )
        results = []
        with self.backend.library.on(self.like.device):
            for i, (_, slot) in enumerate(self.rows):
                try:
                    result = function(*[a[i] if type(a) is PerLeaf else a for a in arguments])
                except ValueError as error:
                    name = leaf_name(self.store.leaves[slot].path)
                    raise ValueError(f"{name}: {error}") from error
                results.append(result if isinstance(result, tuple) else (result,))
        if len(results[0]) != count:
            raise TypeError(
                f"{function.__name__} returns {len(results[0])} values; say so in its return "
                "annotation, as in -> tuple[Array, Summary]"
            )
        return list(map(PerLeaf, zip(*results, strict=True)))

    def fill(self, name: str, results: PerLeaf) -> None:
        library, xp = self.backend.library, self.backend.library.xp
        targets = self._scratch_arrays(name)
        with library.on(self.like.device):
            for (_, slot), target, result in zip(self.rows, targets, results, strict=True):
                shape = (*target.shape, 2) if self.like.dtype in PARTS else target.shape
                if result.shape != shape:
                    result = xp.broadcast_to(result, shape)
                if self.like.dtype in PARTS:
                    result = from_pairs(xp, result, target.dtype)
                if self.backend.writes_by_address:
                    target[...] = result
                else:
                    self.scratch.write(name, slot, result)

    def also_storing(self, write: Launch, state: dict[str, Any]) -> Launch:
        """Add to the writing pass the state that is not kept for each element."""

        def write_all(*arguments: Any) -> tuple[Any, ...]:
            for name, value in state.items():
                if type(value) is PerLeaf:
                    self.store.write_summaries(name, [slot for _, slot in self.rows], value)
                else:
                    self.store.write_vector(name, self._slots, value, self.in_place)
            return write(*arguments)

        return write_all
