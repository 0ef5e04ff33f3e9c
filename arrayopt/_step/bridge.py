"""Stepping arrays that the kernels cannot take as they are, through plain views of them.

The engine then sees a dict of plain arrays by path, and knows nothing of torch, JAX or labels.
"""

import contextlib
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._arrays import labels
from .._arrays.errors import leaf_name
from .._arrays.leaves import Model, as_parameter
from .._arrays.libraries import NUMPY, library_of
from .._arrays.trees import pair_flattener
from .._arrays.types import Array, Tree
from .._arrays.views import NOT_VIEWABLE, Views, views_of
from .._backends.select import backend_name
from .._policy.settings import Settings
from .._state.commit import signals_deferred
from .._state.state import State
from ..projections import is_built_in
from .modes import READ, STEP, Mode

type Run = Callable[[Tree, Tree], Any]


class NeedsBridge(Exception):
    """Raised where a call is checked in full, so that plain arrays pay nothing for the test."""


class Crossing(NamedTuple):
    """The leaves of one call: the parameters and gradients as given, and then as plain arrays."""

    given: list[Any]
    slopes: list[Any]
    plain: list[Array]
    plain_slopes: list[Any]


def _views_for(model: Model, settings: Settings, backend: str | None) -> Views | None:
    """A user's `project` is written for the user's own arrays."""
    if backend or model.library is NUMPY or backend_name(NUMPY, None) != "llvm":
        return None
    if any(group.project and not is_built_in(group.project) for group in settings.groups):
        return None
    return views_of(model.library, list(filter(library_of, model.given)))


def needs_bridge(model: Model, settings: Settings, backend: str | None) -> bool:
    return model.has_labels or _views_for(model, settings, backend) is not None


def check_options(model: Model, settings: Settings) -> None:
    groups = settings.assign(model.paths, model.given) if model.has_labels else ()
    for path, x, group in zip(model.paths, model.given, groups, strict=False):
        for name, option in settings.groups[group].arrays.items():
            labels.check_option(path, x, str(name), option)


class Bridge:
    """It serves while the trees keep their structure and their leaves' types."""

    def __init__(
        self, model: Model, grads: Tree, settings: Settings, mode: Mode, backend: str | None
    ) -> None:
        self.views, self._key, self._mode = _views_for(model, settings, backend), settings.key, mode
        self._paths, self._structure = model.paths, model.structure
        self._flatten = pair_flattener(model.structure, model.paths, grads)
        self._kinds = list(map(type, model.given))
        self._labelled = [i for i, x in enumerate(model.given) if labels.is_labelled(x)]
        self._viewed = [i for i, x in enumerate(model.given) if self.views and library_of(x)]
        self._is_all_viewed = len(self._viewed) == len(model.given)
        self._options = settings if self._labelled else None
        self._accumulates = settings.accumulate > 1
        self._numbers = {
            i: np.dtype(leaf.dtype).type
            for i, (leaf, x) in enumerate(zip(model.leaves, model.given, strict=True))
            if isinstance(x, numbers.Number)
        }
        """They take the dtype that they would have beside the library's own arrays."""
        self.marks = {model.paths[i]: labels.marks(model.given[i]) for i in self._labelled}
        check_options(model, settings)
        groups = settings.assign(model.paths, model.given)
        self._moving = [i for i, own in enumerate(groups) if not settings.groups[own].static.frozen]
        self._written = sorted(set(self._moving).intersection(self._viewed))
        for i in self._written if mode is STEP else ():
            as_parameter(model.library, model.paths[i], True, model.given[i])
        written = [i for i in self._labelled if mode is STEP and i in self._moving]
        _refuse_unwritable({model.paths[i]: model.given[i] for i in written})

    def crossing(
        self, params: Tree, grads: Tree, settings: Settings, mode: Mode
    ) -> Crossing | None:
        """None if the call differs from the one that the bridge was built for."""
        if mode is not self._mode or settings.key != self._key:
            return None
        try:
            both = self._flatten((params, grads))
            given, slopes = both[: len(self._kinds)], both[len(self._kinds) :]
            if list(map(type, given)) != self._kinds or self._options not in (None, settings):
                return None
            if self._is_all_viewed and self.views:
                with contextlib.suppress(*NOT_VIEWABLE, AttributeError):  # a gradient may be odd
                    views = self.views.view_all(both)
                    return Crossing(given, slopes, views[: len(given)], views[len(given) :])
            plain = self._viewing(given) if self._viewed else given.copy()
        except NOT_VIEWABLE:
            return None
        for i, kind in self._numbers.items():
            plain[i] = kind(given[i])
        for i in self._labelled:
            if labels.has_other_marks(given[i], self.marks[self._paths[i]]):
                return None
            slopes[i] = labels.conformed(self._paths[i], given[i], slopes[i])
            plain[i] = _memory_of(given[i]) if mode is STEP else np.asarray(given[i])
        gradients = list(map(self._gradient, slopes)) if self._viewed else slopes
        return Crossing(given, slopes, plain, gradients)

    def _viewing(self, given: list[Array]) -> list[Array]:
        view = self.views.view  # type: ignore[union-attr]
        return [view(x) if library_of(x) else x for x in given]

    def _gradient(self, g: Any) -> Any:
        """One that cannot be viewed is left for the engine to convert or refuse."""
        try:
            return g if g is None else self.views.view(g)  # type: ignore[union-attr]
        except (*NOT_VIEWABLE, AttributeError):
            return g

    def run(self, run: Run, params: Tree, crossed: Crossing, state: State) -> Any:
        given, slopes, plain, gradients = crossed
        paths, mode = self._paths, self._mode
        trees = dict(zip(paths, plain, strict=True)), dict(zip(paths, gradients, strict=True))
        copied = [i for i in self._labelled if mode is STEP and not _is_view(plain[i], given[i])]
        state.originals = paths, given
        try:
            with signals_deferred() if copied else contextlib.nullcontext():
                before, result = state.t, None
                try:
                    result = run(*trees)
                finally:
                    if mode is STEP and state.t != before:
                        self._publish(given, slopes, plain, copied)
        finally:
            state.originals = None
        if mode is STEP or mode is READ:
            return params if mode is STEP else result
        return self._wrapped(given, [result[path] for path in paths])

    def _publish(
        self, given: list[Any], slopes: list[Any], plain: list[Any], copied: list[int]
    ) -> None:
        for i in set(copied).intersection(self._moving):
            labels.assign(given[i], plain[i])
        if self.views:
            # A leaf with no gradient has moved only if the step was on earlier ones too.
            always = self._accumulates
            self.views.note_changes(
                [given[i] for i in self._written if always or slopes[i] is not None]
            )

    def _wrapped(self, given: list[Any], results: list[Array]) -> Tree:
        wrapped = self.views.wrapped([results[i] for i in self._viewed]) if self.views else []
        for i, array in zip(self._viewed, wrapped, strict=True):
            results[i] = array
        for i in self._numbers:
            results[i] = type(given[i])(results[i])
        for i in self._labelled:
            results[i] = labels.relabelled(given[i], results[i])
        return self._structure.unflatten(results)


def _refuse_unwritable(given: dict[str, Any]) -> None:
    """Of arrays that are written back by assignment, which must not fail after the step."""
    seen: dict[int, str] = {}
    for path, x in given.items():
        if (other := seen.setdefault(id(x), path)) != path:
            raise ValueError(f"{leaf_name(other)} and {leaf_name(path)} share memory; list it once")
        if not isinstance(x, np.ndarray):
            try:
                labels.assign(x, np.array(x))
            except ValueError:
                raise ValueError(f"{leaf_name(path)} is read-only; use update") from None


def _refuse_other_marks(model: Model, state: State) -> None:
    """The state goes by position, and holds bare numbers."""
    for path, x in zip(model.paths, model.given, strict=True):
        earlier = state.bridge.marks.get(path) if state.bridge and labels.is_labelled(x) else None
        if earlier and state.cohort(path).steps and labels.has_other_marks(x, earlier):
            raise ValueError(
                f"{leaf_name(path)} has other labels, another order or another unit than at "
                "earlier steps; put them back, or reset its state"
            )


def _memory_of(x: Any) -> Array:
    """Its own memory if it will lend that for writing, as pandas will not; or else a copy."""
    if isinstance(x, np.ndarray) or (array := np.asarray(x)).flags.writeable:
        return np.asarray(x)
    return np.array(array)


def _is_view(plain: Array, x: Any) -> bool:
    return np.may_share_memory(plain, np.asarray(x))


def bridged(
    run: Run, params: Tree, grads: Tree, state: State,
    settings: Settings, mode: Mode, backend: str | None,
) -> Any:  # fmt: skip
    """Call `run` on plain arrays, and give what it returns the types of the parameters."""
    if isinstance(bridge := state.bridge, Bridge):
        with bridge.views.running() if bridge.views else contextlib.nullcontext():
            if crossed := bridge.crossing(params, grads, settings, mode):
                return bridge.run(run, params, crossed, state)
    if not needs_bridge(model := Model(params), settings, backend):
        state.bridge = None
        return run(params, grads)
    _refuse_other_marks(model, state)
    state.bridge = bridge = Bridge(model, grads, settings, mode, backend)
    with bridge.views.running() if bridge.views else contextlib.nullcontext():
        if not (crossed := bridge.crossing(params, grads, settings, mode)):
            raise ValueError("params or grads changed while the step was checking them")
        return bridge.run(run, params, crossed, state)
