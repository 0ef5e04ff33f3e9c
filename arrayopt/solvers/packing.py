"""The leaves that may move, as one vector of real numbers on their own device."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from .._arrays.compaction import as_dense
from .._arrays.dtypes import EPSILONS, from_pairs, part_dtype, precision, state_dtype, to_pairs
from .._arrays.errors import leaf_name
from .._arrays.labels import conformed, is_labelled
from .._arrays.leaves import Leaf, Model, as_parameter, check_like, like_parameter
from .._arrays.libraries import NUMPY, library_of
from .._arrays.trees import pair_flattener
from .._arrays.types import Array, Tree
from .._policy.settings import Settings

type Vector = Array


class Packing:
    """A vector has the widest precision of any leaf, and a complex number is two entries."""

    def __init__(self, model: Model, settings: Settings, idle: Collection[int]) -> None:
        self.library, self.xp = model.library, model.library.xp
        self.structure, self.leaves, self.paths = model.structure, model.leaves, model.paths
        self._kinds = list(map(type, model.given))
        self.groups = [settings.groups[i] for i in settings.assign(model.paths, model.given)]
        self.idle, self._lent = idle, dict[int, Any]()
        frozen = {*idle, *(i for i, group in enumerate(self.groups) if group.static.frozen)}
        self.moving = [i for i in range(len(self.leaves)) if i not in frozen]
        if not (own := [self.leaves[i] for i in self.moving]):
            raise ValueError("every leaf is frozen, so there is nothing to solve for")
        self.device = own[0].device
        for leaf in (leaf for leaf in own if leaf.device != self.device):
            raise ValueError(
                f"a solver needs one device, but {leaf_name(own[0].path)} is on {self.device} and "
                f"{leaf_name(leaf.path)} on {leaf.device}"
            )
        parts = {part_dtype(leaf.dtype) for leaf in own}
        self.dtype, self.coarsest = max(map(precision, parts)), max(parts, key=EPSILONS.__getitem__)
        self.epsilon, self.greatest = EPSILONS[self.coarsest], float(np.finfo(self.dtype).max)
        self.least = 1e4 * float(np.finfo(self.dtype).smallest_normal)
        """A smaller gradient has lost its digits to underflow."""
        self._is_exact, self._is_numpy = parts == {self.dtype}, self.library is NUMPY
        ends = [0, *itertools.accumulate(leaf.size * leaf.parts for leaf in own)]
        self.size, self._slices = ends[-1], list(itertools.starmap(slice, itertools.pairwise(ends)))
        is_one_array = (
            type(model.given[0]) is np.ndarray
            and self.structure.is_leaf()
            and own[0].dtype == self.dtype
        )
        self._plain = (np.dtype(self.dtype), own[0].shape) if is_one_array else None

    def fits(self, model: Model) -> bool:
        own = self.library, self.structure, self.leaves, self._kinds
        return (model.library, model.structure, model.leaves, list(map(type, model.given))) == own

    def borrow(self, model: Model | None) -> None:
        """Keep, or let go of, the caller's leaves that a tree needs: frozen ones, and labels."""
        moving = set(self.moving)
        self._lent = {
            i: x
            for i, x in enumerate(model.given if model else ())
            if i not in moving or is_labelled(x) or not library_of(x)
        }

    def zeros(self, *shape: int) -> Array:
        return self.library.full(shape, 0.0, self.dtype, self.device)

    def copy(self, vector: Vector) -> Vector:
        return self.library.astype(vector, self.dtype, copy=True)

    def vector(self, arrays: Sequence[Array | None]) -> Vector:
        """A new one, from an array for each leaf. None counts as zeros."""
        pieces = [self._piece(self.leaves[i], arrays[i]) for i in self.moving]
        return self.xp.concat(pieces) if len(pieces) > 1 else self.copy(pieces[0])

    def _piece(self, leaf: Leaf, array: Array | None) -> Vector:
        if array is None:
            return self.zeros(leaf.size * leaf.parts)
        if leaf.parts == 2:
            array = to_pairs(self.xp, self.library.astype(array, leaf.dtype))
        return self._shaped(self.library.astype(array, self.dtype), (-1,))

    def _shaped(self, array: Array, shape: tuple[int, ...]) -> Array:
        return array.reshape(shape) if self._is_numpy else self.xp.reshape(array, shape)

    def read(self, tree: Tree, name: str = "grads") -> Vector:
        """What the user's code gave for the leaves, checked, and copied out of its buffer."""
        if type(tree) is np.ndarray and (tree.dtype, tree.shape) == self._plain:
            return tree.flatten()
        flatten = pair_flattener(self.structure, self.paths, tree)
        arrays = flatten((self.structure.unflatten(self.paths), tree))[len(self.leaves) :]
        for i, x in self._lent.items():
            if i in self.idle and name == "grads" and arrays[i] is not None:
                as_parameter(self.library, self.paths[i], True, x)  # which refuses a number
            arrays[i] = conformed(self.paths[i], x, arrays[i])
        for i in self.moving:
            given, leaf = arrays[i], self.leaves[i]
            is_plain = self._is_numpy and type(given) is np.ndarray and given.dtype.kind == "f"
            if given is not None and not (is_plain and given.shape == leaf.shape):
                arrays[i] = as_dense(self.library, leaf, given)
                check_like(leaf, leaf_name(leaf.path, name), given, arrays[i])
        return self.vector(arrays)

    def arrays(self, vector: Vector) -> list[Array]:
        """One for each leaf that moves, which is a view if it can be; and None for the others."""
        arrays: list[Array] = [None] * len(self.leaves)
        for i, part in zip(self.moving, self._slices, strict=True):
            leaf, piece = self.leaves[i], vector[part]
            if leaf.parts == 2:
                pairs = self._shaped(piece, (-1, 2))
                piece = from_pairs(self.xp, pairs, self.library.dtype(state_dtype(leaf.dtype)))
            piece = self._shaped(piece, leaf.shape)
            arrays[i] = piece if self._is_exact else self.library.astype(piece, leaf.dtype)
        return arrays

    def tree(self, vector: Vector, is_own: bool = False) -> Tree:
        """Like the parameters. If it `is_own`, it shares no memory with them or with the vector."""
        vector = self.copy(vector) if is_own else vector
        if self._plain:
            return vector if vector.shape == (shape := self._plain[1]) else vector.reshape(shape)
        arrays = self.arrays(vector)
        for i, x in self._lent.items():
            if arrays[i] is None and is_own:
                plain = as_parameter(self.library, self.paths[i], False, x)
                arrays[i] = self.library.astype(plain, self.leaves[i].dtype, copy=True)
            arrays[i] = x if arrays[i] is None else like_parameter(x, arrays[i])
        return self.structure.unflatten(arrays)

    def gradient_tree(self, vector: Vector) -> Tree:
        return self.tree(vector) if self._plain else self.structure.unflatten(self.arrays(vector))

    def rounded(self, vector: Vector) -> Vector:
        """As leaves of a narrower dtype would hold it."""
        return vector if self._is_exact else self.vector(self.arrays(vector))
