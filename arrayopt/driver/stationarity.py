"""The test behind `gtol`."""

from typing import Any

import numpy as np

from .._arrays import leaves as _leaves
from .._arrays.compaction import checked_dense
from .._arrays.libraries import NUMPY
from .._arrays.types import Array, Tree
from .._policy.policy import Policy
from .._policy.settings import Group, settings_of


class Stationarity:
    """Whether the projected gradient is small: what the policy may not follow does not count."""

    def __init__(self, params: Tree, gtol: float) -> None:
        self._model, self._gtol = _leaves.Model(params), gtol
        self._library = self._model.library
        self._settings: Any = None
        self._witness: tuple[int, Any] | None = None
        """The leaf and the flat index of an entry that was too large. It usually still is."""

    def holds(self, policy: Policy, t: int, params: Tree, grads: Tree) -> bool:
        settings, model, library = settings_of(policy), self._model, self._library
        if settings is not self._settings:
            self._settings, self._groups = settings, settings.assign(model.paths)
            self._witness = None
        gs = model.gradients(grads)
        if self._witness:
            i, place = self._witness
            is_plain = type(g := gs[i]) is np.ndarray and g.dtype.kind == "f" and g.size > place
            if is_plain and abs(g.flat[place]) > self._gtol:
                return False

        numbers, xs = settings.at(t, None), model.structure.flatten_up_to(params)
        for i, (leaf, number) in enumerate(zip(model.leaves, self._groups, strict=True)):
            group = settings.groups[number]
            if gs[i] is None or group.frozen or not leaf.size:
                continue
            g = checked_dense(library, leaf, gs[i])
            with library.on(leaf.device):
                sizes = abs(projected := self._projected(group, numbers[number], leaf, xs[i], g))
                if not library.xp.max(sizes) <= self._gtol:
                    varies = any(name != "lr" for _, name, _, _ in group.varying)
                    if library is NUMPY and projected is g and not varies:
                        self._witness = i, np.argmax(sizes)
                    return False
        return True

    def _projected(
        self, group: Group, numbers: list[float], leaf: Any, x: Array, g: Array
    ) -> Array:
        xp, form = self._library.xp, group.form
        options = dict(form.switches) | dict(zip(form.numbers, numbers, strict=True))
        for name, array in group.arrays.items():
            options[name] = _leaves.adopt(self._library, leaf, name, array)
        g = -g if options["maximize"] else g
        if options["weight_decay"] and not options["decoupled_weight_decay"]:
            g = g + options["weight_decay"] * x
        if "lr_scale" in group.arrays or not options["lr_scale"]:
            g = xp.where(xp.asarray(options["lr_scale"]) == 0, 0.0, g)
        if options["low"] is not None:
            g = xp.minimum(g, x - options["low"])
        if options["high"] is not None:
            g = xp.maximum(g, x - options["high"])
        return x - group.project(x - g) if group.project else g
