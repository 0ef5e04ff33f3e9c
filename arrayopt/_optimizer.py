"""Optimizer: a policy and the state of one run."""

import copy
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

from ._engine.select import default_backend_name
from ._policy import Policy, check_policy_argument, signature_of
from ._ranges import Choice, Integers
from ._state import LeafStates, State
from ._step import take_step
from ._typing import Tree

Params = TypeVar("Params")


class Optimizer:
    """Steps parameters in place. It keeps their state by path, and never the parameters.

    It works on `policy`, its own copy, whose fields may be assigned between steps.
    `backend="array-api"` forces the portable path.

    >>> opt, x = ao.Optimizer(ao.SGD(lr=0.5)), np.ones(2)
    >>> opt.step(x, np.array([1.0, 4.0]))
    array([ 0.5, -1. ])
    """

    def __init__(self, policy: Policy, *, backend: Literal["array-api"] | None = None) -> None:
        check_policy_argument(policy)
        self.policy = copy.copy(policy)
        self._backend = Choice((None, "array-api")).read("backend", backend)
        self._state = State()

    def step(self, params: Params, grads: Tree, *, lr: float | None = None) -> Params:
        """Change `params` in place, and return them. `lr` overrides this step's rate.

        A step that raises has changed nothing.
        """
        take_step(self.policy, params, grads, self._state, True, self._backend, lr)
        return params

    @property
    def t(self) -> int:
        """The number of steps taken."""
        return self._state.t

    @t.setter
    def t(self, steps: int) -> None:
        self._state.set_count(Integers(0).read("t", steps))

    @property
    def skipped(self) -> int:
        """The number of steps dropped under `nonfinite="skip"`."""
        return self._state.skipped

    @property
    def state(self) -> Mapping[str, Any]:
        """For each leaf's path, a named tuple of its live state arrays."""
        return LeafStates(self._state)

    @property
    def stats(self) -> dict[str, float]:
        """The last step's `lr`, its `grad_norm` if computed, and what a self-tuning rule chose."""
        state = self._state
        if state.report is None:
            return {}
        lr, norm = state.report
        shared = dict(zip(signature_of(state.rule).shared_defaults, state.shared, strict=True))
        measured = {} if norm is None else {"grad_norm": norm}
        return {"lr": lr, **measured, **state.rule.tuned(shared)}

    @property
    def backend(self) -> str:
        """What ran the last step or, before any, what NumPy arrays would get."""
        plan = self._state.plan
        return str(plan.operands.backend.name if plan else self._backend or default_backend_name())

    def __repr__(self) -> str:
        return f"<Optimizer {self.policy!r} after {self.t} steps>"
