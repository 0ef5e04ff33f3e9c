"""`Optimizer.step` for a solver: one iteration, on a function of the parameters."""

import math
from collections.abc import Callable
from typing import Any, cast

from .._arrays.leaves import Model, as_parameter, like_parameter
from .._arrays.losses import OUTSIDE_THE_DOMAIN, loss_and_grads
from .._arrays.types import Array, Tree
from .._optimizer import Optimizer
from .._state.commit import commit
from .._step.team import Team
from .attach import attached, is_current
from .method import Method
from .packing import Vector


def take_iteration(
    opt: Optimizer, params: Tree, fun: Callable[[Tree], Any], in_place: bool
) -> Tree:
    """The last evaluation serves again if `params` are where the last iteration left them."""
    name, method = type(opt.policy).__name__, cast(Method[Any], opt._state.plan)
    team = (
        method.space.team if (is_old := is_current(method, opt)) else Team(opt.comm, opt.parallel)
    )

    def evaluate(x: Vector, forgiven: Any = OUTSIDE_THE_DOMAIN) -> tuple[float, Vector]:
        try:
            given = fun(_like(model, space.arrays(space.copy(x), model.arrays)))
        except forgiven:
            given = math.nan, space.tree(x * math.nan, [None] * len(model.leaves))
        loss, grads = loss_and_grads(given, f"the function for {name}")
        if team.is_parallel:
            loss, grads = team.loss(loss, 1.0)[0], opt.mean_gradient(params, grads)
        return loss, space.read(grads)

    with team.failing_together():
        if not callable(fun):
            raise TypeError(f"{name} needs a function that returns (loss, grads), not gradients")
        model = Model(params)
        # An option's array may have been changed in place.
        if not (is_old := is_old and not method.settings.has_arrays and method.space.fits(model)):
            method = attached(opt, model, team)
        space, problem = method.space, method.problem
        for i in space.moving if in_place else ():
            as_parameter(model.library, model.paths[i], True, model.given[i])
        try:
            with model.library.on(space.device):
                problem.frozen, x = space.frozen_in(model), space.vector(model.arrays)
                is_known = method.is_at(x) and (is_old or space.equal(x, problem.bounded(x)))
                if not is_known:
                    method.begin(x := problem.feasible(x), *evaluate(x, ()))
                elif not is_old:
                    method.begin(*method.at[:3])
                del x
                ending = method.ending or method.step(evaluate)
                # What was kept may be of a function that has changed since.
                if ending and is_known and method.begin(method.at.x, *evaluate(method.at.x, ())):
                    ending = method.step(evaluate)
                method.ending, new = ending, method.at.x
                arrays = space.arrays(new if in_place else space.copy(new), model.arrays)
        finally:
            problem.frozen = []
    if not in_place:
        return _like(model, arrays)
    writes = [model.library.assigning(model.arrays[i], ..., arrays[i]) for i in space.moving]
    commit(writes, runs_python=model.library.name != "numpy")
    return params


def _like(model: Model, arrays: list[Array]) -> Tree:
    return model.structure.unflatten(map(like_parameter, model.given, arrays))
