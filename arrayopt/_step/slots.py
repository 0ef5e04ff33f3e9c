"""Checks one call's arguments in full, and notes what later calls must look like."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from .._arrays import compaction as _compaction
from .._arrays import leaves as _leaves
from .._arrays.dtypes import dtype_name, itemsize
from .._arrays.errors import leaf_name
from .._arrays.overlap import Footprint, footprint
from .._arrays.rows import is_sparse
from .._arrays.trees import gradient_flattener
from .._arrays.types import Array, Tree
from .._backends.backend import Leaf
from .._backends.reader import Expected, Watch
from .._backends.select import backend_for
from .._backends.stager import Staged
from .._policy.settings import Settings
from .modes import STEP, Mode

Convert = Callable[[Any], Array]


class Slot(NamedTuple):
    """One place in a step's list of arrays. With no `expected`, the place holds None."""

    convert: Convert | None = None
    """Makes a plain array of what the caller gives, where that is needed."""
    expected: Expected | None = None
    layout: Leaf | None = None
    """How a pass reads it."""
    staged: Staged | None = None
    footprint: Footprint | None = None
    """Where its overlap with the parameters matters."""


class Inspection:
    """`slots` come a column at a time: parameters, gradients, and then the options' arrays.

    No reference to the caller's arrays is kept.
    """

    def __init__(
        self,
        params: Tree,
        grads: Tree,
        settings: Settings,
        mode: Mode,
        backend: str | None,
        dense_rules: Collection[type],
    ) -> None:
        model = _leaves.Model(params)
        self.mode, self.library, self.leaves = mode, model.library, model.leaves
        self.structure, self.backend = model.structure, backend_for(model.library, backend)
        self.groups = settings.assign(model.paths)
        self.flatten_grads = gradient_flattener(model.structure, model.paths, grads)
        groups = [settings.groups[i] for i in self.groups]
        self.options = sorted({name for group in set(groups) for name in group.arrays})
        self._frozen = [group.frozen for group in groups]

        gradients = self.flatten_grads(grads)
        converts: dict[int, Convert] = {}
        self.sparse: list[int] = []
        """The leaves that are stepped by rows."""
        for i, (leaf, g, group) in enumerate(zip(self.leaves, gradients, groups, strict=True)):
            if group.frozen or not is_sparse(g):
                continue
            converts[i] = partial(_compaction.as_dense, self.library, leaf)
            if group.steps_rows and group.form.policy_type not in dense_rules:
                _compaction.compact(self.library, leaf, g)  # raises, where a later step would not
                self.leaves[i], converts[i] = leaf._replace(order="C"), _ignore
                self.sparse.append(i)
        self.slots = [
            *self._parameters(model.given),
            *self._gradients(gradients, converts),
            *self._options(self.option_arrays(settings)),
        ]

    def option_arrays(self, settings: Settings) -> list[Any]:
        return [settings.groups[i].arrays.get(name) for name in self.options for i in self.groups]

    def remember_gradients(self, earlier: "Inspection") -> None:
        """Expect a gradient that is None now to come back as it was, under the same settings."""
        if self.backend is earlier.backend and self.leaves == earlier.leaves:
            for i in range(len(self.leaves), 2 * len(self.leaves)):
                if self.slots[i] == Slot() and earlier.slots[i].expected:
                    self.slots[i] = earlier.slots[i]

    def _parameters(self, given: list[Any]) -> Iterator[Slot]:
        for leaf, value, frozen in zip(self.leaves, given, self._frozen, strict=True):
            in_place = self.mode is STEP and not frozen
            convert = partial(_leaves.as_parameter, self.library, leaf.path, in_place=in_place)
            yield self._slot(leaf, value, convert, convert(value), "x", frozen)

    def _gradients(self, given: list[Any], converts: dict[int, Convert]) -> Iterator[Slot]:
        for i, (leaf, value) in enumerate(zip(self.leaves, given, strict=True)):
            convert = converts.get(i) or partial(_leaves.as_gradient, self.library, leaf)
            if self._frozen[i] or convert is _ignore:
                yield Slot(_ignore)
            elif value is None:
                yield Slot()
            else:
                _leaves.check_like(leaf, leaf_name(leaf.path, "grads"), value, g := convert(value))
                yield self._slot(leaf, value, convert, g, "g")

    def _options(self, given: list[Any]) -> Iterator[Slot]:
        values = iter(given)
        for name in self.options:
            for leaf, frozen, value in zip(self.leaves, self._frozen, values, strict=False):
                if frozen or value is None:
                    yield Slot(_ignore if frozen else None)
                else:
                    convert = partial(_leaves.as_option, self.library, leaf, name)
                    yield self._slot(leaf, value, convert, convert(value), name)

    def _slot(
        self,
        leaf: Leaf,
        given: Any,
        convert: Convert,
        array: Array,
        column: str,
        unused: bool = False,
    ) -> Slot:
        library, backend, in_place = self.library, self.backend, self.mode is STEP
        layout, is_parameter = _leaves.layout_for(leaf, array), column == "x"
        staged = extent = watch = None
        if not unused and not backend.can_run_on(array, layout):
            staged = Staged(layout, array.dtype, array.strides, in_place and is_parameter)
        # Overlap matters among parameters, and with what is read while they are written.
        if in_place and 0 not in leaf.shape and (is_parameter or not staged):
            extent = footprint(leaf.shape, library.strides(array), itemsize(dtype_name(array)))
            watch = Watch(is_parameter, extent.low, extent.high)
        expected = Expected(type(array), backend.header(array), column == "g", watch)
        return Slot(None if array is given else convert, expected, layout, staged, extent)


def _ignore(value: Any) -> None:
    """The reader is not shown a frozen leaf's gradient, nor a sparse one."""
