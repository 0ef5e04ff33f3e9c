"""Checks one call's arguments in full, and notes what later calls must look like."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._arrays import leaves
from .._arrays.compaction import as_dense, compact
from .._arrays.dtypes import dtype_name, itemsize, part_dtype, precision
from .._arrays.errors import leaf_name
from .._arrays.leaves import Leaf, Model, Uploads
from .._arrays.libraries import library_of
from .._arrays.overlap import footprint
from .._arrays.rows import is_sparse
from .._arrays.trees import pair_flattener
from .._arrays.types import Array, Tree
from .._backends.reader import Expected
from .._backends.select import backend_for
from .._policy.settings import Settings
from .._tracing.passes import Place, Stream
from .bridge import NeedsBridge, needs_bridge
from .modes import READ, STEP, Mode

X, G, OUT = "x", "g", "out"
"""The columns of a step's table, beside one for each option that is an array."""
MOST_KNOWN_OPERANDS = 4096

Convert = Callable[[object], Array]


class Operand(NamedTuple):
    """One entry of a step's table. With no `expected`, it holds None."""

    expected: Expected | None = None
    stream: Stream | None = None
    """How a pass reads it."""
    staged_as: str | None = None
    """For an array that a kernel cannot use as it is, the dtype of its dense copy."""


_known: dict[object, Operand] = {}
"""By all that they depend on, since a model has many arrays alike."""


class CheckedCall:
    """`operands` come a column at a time. No reference to the caller's arrays is kept."""

    def __init__(
        self, params: Tree, grads: Tree, settings: Settings, mode: Mode, backend: str | None,
        originals: tuple[list[str], list[Array]] | None,
    ):  # fmt: skip
        if needs_bridge(model := Model(params), settings, backend):
            raise NeedsBridge
        self.is_viewed = bool(originals)
        shown = dict(zip(*originals, strict=True)) if originals else None
        self.mode, self.library, self.leaves = mode, model.library, model.leaves
        self.structure, self.backend = model.structure, backend_for(model.library, backend)
        self.backend.refuse_capture({leaf.device for leaf in model.leaves})
        self.paths, self.groups = (
            model.paths,
            settings.assign(
                model.paths, [shown[path] for path in model.paths] if shown else model.given
            ),
        )
        self.flatten = pair_flattener(model.structure, model.paths, grads)
        self.options = sorted({key for i in set(self.groups) for key in settings.groups[i].arrays})
        self.operands: list[Operand] = []
        self.converters: dict[int, Convert] = {}
        """For the entries that the caller does not give as plain arrays."""
        self.sparse: set[int] = set()
        """The leaves that are stepped by rows."""
        self._check(model.given, self.flatten((params, grads))[len(self.leaves) :], settings)

    def _check(self, params: list[Array], grads: list[Array], settings: Settings) -> None:
        library, groups = self.library, [settings.groups[i] for i in self.groups]
        frozen = [group.static.frozen for group in groups]
        self._settings = {i for i, x in enumerate(params) if grads[i] is None and not library_of(x)}
        """The Python numbers that have no gradient."""
        sparse = {i for i, g in enumerate(grads) if is_sparse(g) and not frozen[i]}
        self.sparse = {i for i in sparse if groups[i].steps_rows and self.mode is not READ}
        for i in sorted(self.sparse):
            compact(library, self.leaves[i], grads[i])  # a later step would not raise
        for i, group in enumerate(groups):
            # Rows and random numbers go by an element's place in C order.
            if i in self.sparse or group.reach.draws_noise or group.state_dtype:
                self.leaves[i] = self.leaves[i]._replace(order="C")

        for i, leaf in enumerate(self.leaves):
            in_place = self.mode is STEP and not (frozen[i] or i in self._settings)
            convert = partial(leaves.as_parameter, library, leaf.path, in_place)
            self._add(X, leaf, params[i], convert, is_unused=frozen[i])
        for i, leaf in enumerate(self.leaves):
            if i in self.sparse:
                self._add_unread(Stream(Place.ROWS, G, precision(leaf.dtype)))
            else:
                convert = partial(as_dense if i in sparse else leaves.as_gradient, library, leaf)
                self._add(G, leaf, grads[i], convert, is_unused=frozen[i])
        uploads = Uploads()
        for key in self.options:
            for i, leaf in enumerate(self.leaves):
                convert = partial(leaves.as_option, library, leaf, str(key), uploads)
                is_unused = frozen[i] or i in self._settings
                self._add(str(key), leaf, groups[i].arrays.get(key), convert, is_unused)

    def option_arrays(self, settings: Settings) -> list[Array]:
        return [settings.groups[i].arrays.get(key) for key in self.options for i in self.groups]

    def columns_of(self, leaf: int) -> tuple[Stream | None, ...]:
        return tuple([operand.stream for operand in self.operands[leaf :: len(self.leaves)]])

    def remember_gradients(self, earlier: CheckedCall) -> None:
        """Expect a gradient that is None now to come back as it was, under the same settings."""
        if self.backend is not earlier.backend or self.leaves != earlier.leaves:
            return
        for leaf in set(range(len(self.leaves))) - self._settings:
            if self.operands[i := len(self.leaves) + leaf] == Operand():
                self.operands[i] = earlier.operands[i]
                self.converters |= {i: earlier.converters[i]} if i in earlier.converters else {}
                self.sparse |= earlier.sparse & {leaf}

    def _add_unread(self, stream: Stream | None = None) -> None:
        self.converters[len(self.operands)] = lambda _: None
        self.operands.append(Operand(None, stream))

    def _add(
        self, column: str, leaf: Leaf, given: object, convert: Convert, is_unused: bool
    ) -> None:
        if is_unused and column != X:
            return self._add_unread()
        if given is None:
            return self.operands.append(Operand())
        if (array := convert(given)) is not given:
            self.converters[len(self.operands)] = convert
        header = self.library.header(array)
        key = column, leaf[1:], type(array), header, self.backend, self.mode is STEP, is_unused
        if not (operand := _known.get(key)):
            if column == G:
                leaves.check_like(leaf, leaf_name(leaf.path, "grads"), given, array)
            if len(_known) >= MOST_KNOWN_OPERANDS:
                _known.clear()
            operand = _known[key] = self._describe(column, leaf, array, is_unused)
        self.operands.append(operand)

    def _describe(self, column: str, leaf: Leaf, array: Array, is_unused: bool) -> Operand:
        library, dtype = self.library, leaves.dtype_as_read(leaf, array)
        expected = Expected(type(array), library.header(array), column == G, column == X)
        is_staged = not (is_unused or self.backend.can_run_on(array, dtype, leaf.order))
        # Overlap matters among parameters, and with what is read while they are written.
        if self.mode is STEP and 0 not in leaf.shape and (column == X or not is_staged):
            size = itemsize(dtype_name(array))
            expected.footprint = footprint(leaf.shape, library.strides(array), size)
        stream = Stream(Place.CALLER, column, part_dtype(dtype))
        return Operand(expected, stream, dtype if is_staged else None)
