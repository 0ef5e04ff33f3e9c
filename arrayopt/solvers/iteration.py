"""`Optimizer.step` for a solver: one iteration, on a function of the parameters."""

import math
from collections.abc import Callable
from typing import Any, cast

from .._arrays.labels import assign, is_labelled
from .._arrays.leaves import Model, as_parameter
from .._arrays.libraries import NUMPY, library_of
from .._arrays.losses import is_outside_the_domain, loss_and_grads
from .._arrays.types import Array, Tree
from .._optimizer import Optimizer
from .._state.commit import commit
from .._step.team import Team
from .attach import attached, idle_numbers, is_current, numbers_in
from .diagnosis import with_error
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

    forgiven = list[str]()

    def evaluate(x: Vector, forgives: bool = True) -> tuple[float, Vector]:
        try:
            given = fun(space.tree(x, is_own=True))
        except Exception as error:
            if not (forgives and is_outside_the_domain(error)):
                raise
            forgiven.append(repr(error))
            given = math.nan, space.gradient_tree(x * math.nan)
        loss, grads = loss_and_grads(given, source)
        if team.is_parallel:
            loss = team.loss(loss, 1.0)[0]
        if not math.isfinite(loss):  # so its gradient may be anything
            return loss, x * math.nan
        return loss, space.read(opt.mean_gradient(params, grads))

    with team.failing_together():
        if not callable(fun):
            raise TypeError(f"{name} needs a function that returns (loss, grads), not gradients")
        model, source = Model(params), f"the function for {name}"
        # An option's array may have been changed in place.
        if not (is_old := is_old and not method.settings.has_arrays and method.space.fits(model)):
            if (idle := numbers_in(model)) and not in_place:
                idle = idle_numbers(model, loss_and_grads(fun(params), source)[1])
            method = attached(opt, model, team, idle)
        space, problem = method.space, method.problem
        for i in space.moving if in_place else ():
            if not is_labelled(model.given[i]) or library_of(model.given[i]):
                as_parameter(model.library, model.paths[i], True, model.given[i])
        try:
            with model.library.on(space.device):
                space.borrow(model)
                x = space.vector(model.arrays)
                is_known = method.is_at(x) and (is_old or space.equal(x, problem.bounded(x)))
                if not is_known:
                    method.begin(x := problem.feasible(x), *evaluate(x, False))
                elif not is_old:
                    method.begin(*method.at[:3])
                del x
                ending = method.ending or method.step(evaluate)
                # What was kept may be of a function that has changed since.
                if ending and is_known and method.begin(method.at.x, *evaluate(method.at.x, False)):
                    ending = method.step(evaluate)
                method.ending = ending and with_error(ending, "".join(forgiven[-1:]))
                if not in_place:
                    return space.tree(method.at.x, is_own=True)
                _write(model, space.arrays(method.at.x))
        finally:
            space.borrow(None)
    return params


def _write(model: Model, arrays: list[Array]) -> None:
    writes = [
        model.library.assigning(x, ..., new) if library_of(given) else (assign, given, new)
        for given, x, new in zip(model.given, model.arrays, arrays, strict=True)
        if new is not None
    ]
    commit(writes, runs_python=model.has_labels or model.library is not NUMPY)
