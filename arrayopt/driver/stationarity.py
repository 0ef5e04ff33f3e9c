"""The test behind `gtol`."""

from typing import Any

from .. import _leaves
from .._compaction import checked_dense
from .._policy import Policy
from .._settings import Group, settings_of
from .._typing import Array, Tree


class Stationarity:
    """Whether the projected gradient is small: what the policy may not follow does not count."""

    def __init__(self, params: Tree, gtol: float) -> None:
        model = _leaves.Model(params)
        self._gtol, self._library, self._leaves = gtol, model.library, model.leaves
        self._model = model
        self._settings: Any = None

    def holds(self, policy: Policy, t: int, params: Tree, grads: Tree) -> bool:
        settings, library = settings_of(policy), self._library
        if settings is not self._settings:
            self._settings, self._groups = settings, settings.assign(self._model.paths)
        numbers = settings.at(t, None)
        xs, gs = self._model.structure.flatten_up_to(params), self._model.gradients(grads)
        for leaf, x, given, i in zip(self._leaves, xs, gs, self._groups, strict=True):
            if given is None or settings.groups[i].frozen or not leaf.size:
                continue
            g = checked_dense(library, leaf, given)
            with library.on(leaf.device):
                g = self._projected(settings.groups[i], numbers[i], leaf, x, g)
                if not library.xp.max(abs(g)) <= self._gtol:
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
