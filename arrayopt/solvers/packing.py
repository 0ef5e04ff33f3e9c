"""The leaves that may move, as one vector of real numbers on their own device."""

import itertools
from collections.abc import Sequence

import numpy as np

from .._arrays.compaction import as_dense
from .._arrays.dtypes import EPSILONS, from_pairs, part_dtype, precision, state_dtype, to_pairs
from .._arrays.errors import leaf_name
from .._arrays.leaves import Leaf, Model, check_like
from .._arrays.libraries import NUMPY
from .._arrays.trees import pair_flattener
from .._arrays.types import Array, Tree
from .._policy.settings import Settings

type Vector = Array
type Frozen = Sequence[Array | None]
"""An entry for each leaf, of which those of the frozen leaves are used."""


class Packing:
    """A vector has the widest precision of any leaf, and a complex number is two entries."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.library, self.xp = model.library, model.library.xp
        self.structure, self.leaves, self.paths = model.structure, model.leaves, model.paths
        self.groups = [settings.groups[i] for i in settings.assign(model.paths)]
        self.moving = [i for i, group in enumerate(self.groups) if not group.static.frozen]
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
        self._is_exact, self._is_numpy = parts == {self.dtype}, self.library is NUMPY
        ends = [0, *itertools.accumulate(leaf.size * leaf.parts for leaf in own)]
        self.size, self._slices = ends[-1], list(itertools.starmap(slice, itertools.pairwise(ends)))
        is_one_array = self._is_numpy and self.structure.is_leaf() and own[0].dtype == self.dtype
        self._plain = (np.dtype(self.dtype), own[0].shape) if is_one_array else None

    def fits(self, model: Model) -> bool:
        own = self.library, self.structure, self.leaves
        return (model.library, model.structure, model.leaves) == own

    def frozen_in(self, model: Model) -> Frozen:
        pairs = zip(model.arrays, self.groups, strict=True)
        return [array if group.static.frozen else None for array, group in pairs]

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
        for i in self.moving:
            given, leaf = arrays[i], self.leaves[i]
            is_plain = self._is_numpy and type(given) is np.ndarray and given.dtype.kind == "f"
            if given is not None and not (is_plain and given.shape == leaf.shape):
                arrays[i] = as_dense(self.library, leaf, given)
                check_like(leaf, leaf_name(leaf.path, name), given, arrays[i])
        return self.vector(arrays)

    def arrays(self, vector: Vector, frozen: Frozen) -> list[Array]:
        """One for each leaf, which is a view if it can be."""
        arrays = list(frozen)
        for i, part in zip(self.moving, self._slices, strict=True):
            leaf, piece = self.leaves[i], vector[part]
            if leaf.parts == 2:
                pairs = self._shaped(piece, (-1, 2))
                piece = from_pairs(self.xp, pairs, self.library.dtype(state_dtype(leaf.dtype)))
            piece = self._shaped(piece, leaf.shape)
            arrays[i] = piece if self._is_exact else self.library.astype(piece, leaf.dtype)
        return arrays

    def tree(self, vector: Vector, frozen: Frozen) -> Tree:
        if self._plain:
            return vector if vector.shape == (shape := self._plain[1]) else vector.reshape(shape)
        return self.structure.unflatten(self.arrays(vector, frozen))

    def rounded(self, vector: Vector) -> Vector:
        """As leaves of a narrower dtype would hold it."""
        return vector if self._is_exact else self.vector(self.arrays(vector, self.leaves))
