"""What a recorded program runs on, and its work on whole arrays between the passes."""

import copy
import operator
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._arrays.errors import leaf_name
from .._arrays.fields import Outer
from .._arrays.types import Array, Write
from .._tracing.program import as_key
from .backend import Launchers, Members


class ByLeaf(dict[int, Array | float]):
    """A value for each member of a block, by slot."""


class Spilled(NamedTuple):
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
        arrays = self.runner.store.readable(field)
        return ByLeaf({slot: arrays[slot] for slot in self.members.rows})

    def spilled(self, name: str) -> Spilled:
        return Spilled(name)

    def call(
        self, function: Callable[..., Array], places: tuple[str | None, ...], *arguments: object
    ) -> list[ByLeaf]:
        """Each result goes to its place in scratch memory or, if it has none, is returned.

        It is copied at once, as the function may use its memory again for the next leaf.
        """
        summaries, runner = list[ByLeaf](Fresh() for _ in places), self.runner
        with runner.library.on(runner.store.device):
            for slots in self._alike(function, arguments):
                try:
                    given = [self._argument(each, slots) for each in arguments]
                    result = function(*given, stacked=True) if slots[1:] else function(*given)
                except (TypeError, ValueError) as error:
                    error.args = (f"{leaf_name(runner.store.leaves[slots[0]].path)}: {error}",)
                    raise
                values = result if isinstance(result, tuple) else (result,)
                if len(values) != len(places):
                    raise TypeError(
                        f"{function.__name__} returns {len(values)} values; say so in its return "
                        "annotation, as in -> tuple[Array, Summary]"
                    )
                for place, summary, value in zip(places, summaries, values, strict=True):
                    if place:
                        memory = runner.factors if type(value) is Outer else runner.scratch
                        memory.write(place, slots, value)
                    elif len(slots) > 1:
                        stack = copy.deepcopy(value)
                        summary |= {slot: stack[i, ...] for i, slot in enumerate(slots)}
                    else:
                        summary[slots[0]] = copy.deepcopy(value)
        return summaries

    def _alike(self, function: object, arguments: Sequence[object]) -> Iterable[list[int]]:
        """The slots for each call: all with the same shapes and numbers, if the function allows."""
        slots = self.members.rows
        if len(slots) == 1 or not getattr(function, "takes_stacks", False):
            return [[slot] for slot in slots]
        traits = [
            [getattr(value, "shape", value) for value in map(each.__getitem__, slots)]
            for each in arguments
            if isinstance(each, ByLeaf)
        ]
        found: dict[object, list[int]] = {}
        kinds = map(self.runner.scratch.kinds.__getitem__, slots)
        for slot, key in zip(slots, zip(kinds, *traits, strict=True), strict=True):
            found.setdefault(as_key(key), []).append(slot)
        return found.values()

    def _argument(self, argument: object, slots: list[int]) -> object:
        if type(argument) is Spilled:
            return self.runner.scratch.read(argument.name, slots)
        if not isinstance(argument, ByLeaf):
            return argument
        if len(slots) == 1 or not hasattr(argument[slots[0]], "shape"):
            return argument[slots[0]]
        return self.runner.library.xp.stack([argument[slot] for slot in slots])

    def storing(self, field: str, value: Array | ByLeaf) -> list[Write]:
        """For a field that is not kept for each element."""
        store = self.runner.store
        memory = store.writable(field)
        if isinstance(value, ByLeaf):
            # A fresh array that is like the one it replaces needs no conversion.
            kept = (type(memory[0]), memory[0].dtype) if type(value) is Fresh else None
            return [
                (operator.setitem, memory, slot, each)
                if (type(each), getattr(each, "dtype", None)) == kept
                else (operator.setitem, memory, slot, store.own_copy(field, each))
                for slot, each in value.items()
            ]
        if self.members.is_everyone:
            return [store.vectors.assigning(memory, ..., value)]
        with store.vectors.on(store.device):
            return [store.vectors.assigning(memory, self._slots, value.take(self._slots))]
