"""Checks one call's arguments in full, and notes what later calls must look like."""

from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import NamedTuple

from .._arrays import compaction
from .._arrays.dtypes import dtype_name, itemsize, part_dtype, precision
from .._arrays.errors import leaf_name
from .._arrays.leaves import (
    Leaf,
    Model,
    as_gradient,
    as_option,
    as_parameter,
    check_like,
    dtype_as_read,
)
from .._arrays.overlap import NOWHERE, footprint
from .._arrays.rows import is_sparse
from .._arrays.trees import pair_flattener
from .._arrays.types import Array, Tree
from .._backends.reader import Expected
from .._backends.select import backend_for
from .._backends.stager import Staged
from .._policy.settings import Settings
from .._tracing.passes import Place, Stream

X, G, OUT = "x", "g", "out"
"""The columns of a step's table, beside one for each option that is an array."""
MOST_KNOWN_OPERANDS = 4096


class Mode(Enum):
    STEP = "parameters and state change in place"
    UPDATE = "parameters and state are made anew"
    CHANGE = "state changes in place, and the change to the parameters is returned"
    READ = "nothing changes"


STEP, UPDATE, CHANGE, READ = Mode  # looking up an enum's member is slow


class Operand(NamedTuple):
    """One entry of a step's table. With no `expected`, it holds None."""

    expected: Expected | None = None
    stream: Stream | None = None
    """How a pass reads it."""
    staged: Staged | None = None
    """For an array that a kernel cannot use as it is. Its `scratch` is still only a `Leaf`."""


_known: dict[object, Operand] = {}
"""By all that they depend on, since a model has many arrays alike."""


class CheckedCall:
    """`operands` come a column at a time. No reference to the caller's arrays is kept."""

    def __init__(
        self, params: Tree, grads: Tree, settings: Settings, mode: Mode, backend: str | None
    ):
        model = Model(params)
        self.mode, self.library, self.leaves = mode, model.library, model.leaves
        self.structure, self.backend = model.structure, backend_for(model.library, backend)
        self.paths, self.groups = model.paths, settings.assign(model.paths)
        self.flatten = pair_flattener(model.structure, model.paths, grads)
        self.options = sorted({key for i in set(self.groups) for key in settings.groups[i].arrays})
        self.operands: list[Operand] = []
        self.converters: dict[int, Callable[[object], Array]] = {}
        """For the entries that the caller does not give as plain arrays."""
        self.sparse: set[int] = set()
        """The leaves that are stepped by rows."""
        groups, library, leaves = (
            [settings.groups[i] for i in self.groups],
            self.library,
            self.leaves,
        )
        gradients = self.flatten((params, grads))[len(leaves) :]
        sparse = {i for i, g in enumerate(gradients) if is_sparse(g) and not groups[i].frozen}
        for i in sorted(i for i in sparse if groups[i].steps_rows and mode is not READ):
            compaction.compact(library, leaves[i], gradients[i])  # a later step would not raise
            leaves[i] = leaves[i]._replace(order="C")
            self.sparse.add(i)

        for leaf, group, x in zip(leaves, groups, model.given, strict=True):
            in_place = mode is STEP and not group.frozen
            self._add(X, leaf, x, partial(as_parameter, library, leaf.path, in_place), group.frozen)
        for i, (leaf, group, g) in enumerate(zip(leaves, groups, gradients, strict=True)):
            if i in self.sparse or group.frozen:
                self._add_unread(
                    None if group.frozen else Stream(Place.ROWS, G, precision(leaf.dtype))
                )
            else:
                self._add(
                    G,
                    leaf,
                    g,
                    partial(compaction.as_dense if i in sparse else as_gradient, library, leaf),
                )
        for key in self.options:
            for leaf, group in zip(leaves, groups, strict=True):
                if group.frozen:
                    self._add_unread(None)
                else:
                    self._add(
                        str(key),
                        leaf,
                        group.arrays.get(key),
                        partial(as_option, library, leaf, str(key)),
                    )

    def option_arrays(self, settings: Settings) -> list[Array]:
        return [settings.groups[i].arrays.get(key) for key in self.options for i in self.groups]

    def remember_gradients(self, earlier: "CheckedCall") -> None:
        """Expect a gradient that is None now to come back as it was, under the same settings."""
        if (self.backend, self.mode, self.leaves) != (
            earlier.backend,
            earlier.mode,
            earlier.leaves,
        ):
            return
        for leaf in range(len(self.leaves)):
            if self.operands[i := len(self.leaves) + leaf] == Operand():
                self.operands[i] = earlier.operands[i]
                self.converters |= {i: earlier.converters[i]} if i in earlier.converters else {}
                self.sparse |= earlier.sparse & {leaf}

    def _add_unread(self, stream: Stream | None) -> None:
        self.converters[len(self.operands)] = lambda _: None
        self.operands.append(Operand(None, stream))

    def _add(
        self,
        column: str,
        leaf: Leaf,
        given: object,
        convert: Callable[[object], Array],
        is_unused: bool = False,
    ) -> None:
        if given is None:
            return self.operands.append(Operand())
        if (array := convert(given)) is not given:
            self.converters[len(self.operands)] = convert
        header, in_place = self.library.header(array), self.mode is STEP
        key = column, leaf[1:], type(array), header, self.backend, in_place, is_unused
        if not (operand := _known.get(key)):
            if column == G:
                check_like(leaf, leaf_name(leaf.path, "grads"), given, array)
            if len(_known) >= MOST_KNOWN_OPERANDS:
                _known.clear()
            operand = _known[key] = self._describe(column, leaf, array, header, is_unused)
        self.operands.append(operand)

    def _describe(
        self, column: str, leaf: Leaf, array: Array, header: tuple[object, ...], is_unused: bool
    ) -> Operand:
        dtype, in_place, place, staged = (
            dtype_as_read(leaf, array),
            self.mode is STEP,
            NOWHERE,
            None,
        )
        if not (is_unused or self.backend.can_run_on(array, dtype, leaf.order)):
            staged = Staged(
                leaf._replace(dtype=dtype), array.dtype, array.strides, in_place and column == X
            )
        # Overlap matters among parameters, and with what is read while they are written.
        if in_place and 0 not in leaf.shape and (column == X or not staged):
            place = footprint(leaf.shape, self.library.strides(array), itemsize(dtype_name(array)))
        expected = Expected(type(array), header, column == G, column == X, place)
        return Operand(expected, Stream(Place.CALLER, column, part_dtype(dtype)), staged)
