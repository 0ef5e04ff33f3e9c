"""What a recorded program runs on, and its work on whole arrays between the passes."""

import copy
import operator
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arrays.dtypes import PARTS, from_pairs, to_pairs
from .._arrays.errors import leaf_name
from .._arrays.types import Array, Write
from .backend import Launchers, Members
from .stacks import Stacks


class ByLeaf(dict[int, Array | float]):
    """A value for each member of a block, by slot."""


class Spilled(ByLeaf):
    """Each member's elements, in the scratch memory of this name."""

    name: str


class Fresh(ByLeaf):
    """Arrays that nothing else refers to."""


class Block:
    """Some leaves of one store, which take one launch a pass.

    A vector is a dense array with one number for each slot of the store.
    """

    def __init__(self, launchers: Launchers, rows: Iterable[int]) -> None:
        self.launchers, self.runner = launchers, launchers.runner
        self.members = Members(array("i", rows))

    def by_leaf(self, values: Sequence[float]) -> ByLeaf:
        """From a value for each cohort."""
        return ByLeaf((slot, values[row]) for slot, row in self.members.rows.items())

    # Vectors.

    def as_vector(self, values: ArrayLike) -> Array:
        store = self.runner.store
        return store.vectors.adopt(np.asarray(values, self.runner.dtype), store.device)

    def vector(self, field: str) -> Array:
        store = self.runner.store
        with store.vectors.on(store.device):  # a copy, as the commit changes the field in place
            return store.readable(field).copy()

    def on_vectors(self, function: str, *operands: Array | ByLeaf) -> Array:
        store, slots = self.runner.store, range(len(self.runner.leaves))
        plain = [
            self.as_vector([each.get(slot, 0) for slot in slots]) if type(each) is ByLeaf else each
            for each in operands
        ]
        with store.vectors.on(store.device):
            return getattr(store.vectors.xp, function)(*plain)

    def entries(self, vector: Array) -> ByLeaf:
        adopt, device = self.runner.library.adopt, self.runner.store.device
        return ByLeaf((slot, adopt(vector[slot, ...], device)) for slot in self.members.rows)

    def roots_of_sizes(self) -> Array:
        return self._roots_of_sizes

    @cached_property
    def _roots_of_sizes(self) -> Array:
        return self.as_vector(
            np.sqrt([leaf.size * leaf.parts for leaf in self.runner.store.leaves])
        )

    @cached_property
    def _slots(self) -> Array:
        store = self.runner.store
        return store.vectors.adopt(np.array(list(self.members.rows)), store.device)

    # Functions on real arrays.

    def summaries(self, field: str) -> ByLeaf:
        return ByLeaf((slot, self.runner.store.read(field, slot)) for slot in self.members.rows)

    def spilled(self, name: str) -> ByLeaf:
        scratch, library = self.runner.scratch, self.runner.library
        arrays = Spilled((slot, scratch.read(name, slot)) for slot in self.members.rows)
        arrays.name = name
        if self.runner.like.dtype not in PARTS:
            return arrays
        with library.on(scratch.device):
            return ByLeaf((slot, to_pairs(library.xp, each)) for slot, each in arrays.items())

    def call(
        self, function: Callable[..., Array], places: tuple[str | None, ...], *arguments: object
    ) -> list[ByLeaf]:
        """Each result goes to its place in scratch memory or, if it has none, is returned.

        It is copied at once, as the function may use its memory again for the next leaf.
        """
        summaries, store = list[ByLeaf](Fresh() for _ in places), self.runner.store
        with store.library.on(store.device):
            for slots in self._alike(function, arguments):
                try:
                    result = self._result(function, slots, arguments)
                except (TypeError, ValueError) as error:
                    error.args = (f"{leaf_name(store.leaves[slots[0]].path)}: {error}",)
                    raise
                values = result if isinstance(result, tuple) else (result,)
                if len(values) != len(places):
                    raise TypeError(
                        f"{function.__name__} returns {len(values)} values; say so in its return "
                        "annotation, as in -> tuple[Array, Summary]"
                    )
                for place, summary, value in zip(places, summaries, values, strict=True):
                    if place and len(slots) > 1:
                        self._stacks.write(place, slots, value)
                    elif place:
                        self._fill(place, slots[0], value)
                    elif len(slots) > 1:
                        stack = copy.deepcopy(value)
                        summary |= {slot: stack[i, ...] for i, slot in enumerate(slots)}
                    else:
                        summary[slots[0]] = copy.deepcopy(value)
        return summaries

    @cached_property
    def _stacks(self) -> Stacks:
        return Stacks(self.runner.scratch)

    def _alike(self, function: object, arguments: Sequence[object]) -> Iterable[list[int]]:
        """The slots for each call: all with the same shapes and numbers, if the function allows."""
        if not getattr(function, "takes_stacks", False):
            return [[slot] for slot in self.members.rows]
        own = [each for each in arguments if isinstance(each, ByLeaf)]
        found: dict[object, list[int]] = {}
        for slot in self.members.rows:
            looks = [getattr(each[slot], "shape", each[slot]) for each in own]
            found.setdefault((self._stacks.kind(slot), *looks), []).append(slot)
        return found.values()

    def _result(self, function: Any, slots: list[int], arguments: Sequence[object]) -> Any:
        if len(slots) == 1:
            return function(*[a[slots[0]] if isinstance(a, ByLeaf) else a for a in arguments])
        return function(*[self._stacked(each, slots) for each in arguments], stacked=True)

    def _stacked(self, argument: object, slots: list[int]) -> object:
        if isinstance(argument, Spilled):
            return self._stacks.read(argument.name, slots)
        if not isinstance(argument, ByLeaf):
            return argument
        values = [argument[slot] for slot in slots]
        return self.runner.library.xp.stack(values) if hasattr(values[0], "shape") else values[0]

    def _fill(self, name: str, slot: int, result: Array) -> None:
        library, leaf = self.runner.library, self.runner.scratch.leaves[slot]
        if result.shape != (shape := (*leaf.shape, 2) if leaf.parts == 2 else leaf.shape):
            result = library.xp.broadcast_to(result, shape)
        if leaf.parts == 2:
            result = from_pairs(library.xp, result, library.dtype(leaf.dtype))
        self.runner.scratch.write(name, slot, result)

    def storing(self, field: str, value: Array | ByLeaf) -> list[Write]:
        """For a field that is not kept for each element."""
        store = self.runner.store
        memory = store.writable(field)
        if isinstance(value, ByLeaf):
            copies = [
                (slot, store.own_copy(field, each, type(value) is not Fresh))
                for slot, each in value.items()
            ]
            return [(operator.setitem, memory, *copy) for copy in copies]
        if self.members.is_everyone:
            return [store.vectors.assigning(memory, ..., value)]
        with store.vectors.on(store.device):
            return [store.vectors.assigning(memory, self._slots, value.take(self._slots))]
