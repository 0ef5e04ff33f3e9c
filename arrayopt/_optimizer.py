"""Optimizer: a policy and the state of one run."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, cast

from ._arrays.types import Array, Tree
from ._backends.select import default_backend_name
from ._leaf_states import LeafStates
from ._policy.fields import own_copy
from ._policy.policy import Policy, check_policy_argument
from ._policy.ranges import Choice, Integers
from ._policy.settings import settings_of
from ._state import editing as _editing
from ._state.state import State
from ._state.state_dict import checked_state
from ._step.modes import CHANGE, STEP
from ._step.parallel import Ranks
from ._step.step import take_step

Params = TypeVar("Params")


class Optimizer:
    """Steps parameters in place. It keeps their state by path, and never the parameters.

    It works on `policy`, its own copy, whose fields may be assigned between steps.
    `backend="array-api"` forces the portable path. With an mpi4py `comm`, `parallel="data"`
    averages the ranks' gradients, and "sharded" is for ranks that each own a piece of every array.

    >>> opt, x = ao.Optimizer(ao.SGD(lr=0.5)), np.ones(2)
    >>> opt.step(x, np.array([1.0, 4.0]))
    array([ 0.5, -1. ])
    """

    # So that `opt.lr = 0.1`, which would do nothing, is an error.
    __slots__ = ("__weakref__", "_backend", "_ranks", "_state", "_take_step", "policy")

    def __init__(
        self,
        policy: Policy,
        *,
        backend: Literal["array-api"] | None = None,
        comm: Any = None,
        parallel: Literal["data", "sharded"] | None = None,
    ) -> None:
        check_policy_argument(policy)
        self.policy: Policy = own_copy(policy)
        self._backend = Choice((None, "array-api")).read("backend", backend)
        self._state, self._ranks = State(), None
        if comm is not None or parallel is not None:
            self._ranks = Ranks(comm, Choice(("data", "sharded")).read("parallel", parallel))
        self._take_step = self._ranks.take_step if self._ranks else take_step

    def step(self, params: Params, grads: Tree, *, lr: float | None = None) -> Params:
        """Change `params` in place, and return them. `lr` overrides this step's rate.

        A refused step has changed nothing.
        """
        self._take_step(self.policy, params, grads, self._state, STEP, self._backend, lr)
        return params

    def compute_step(self, params: Params, grads: Tree, *, lr: float | None = None) -> Params:
        """Advance the state, and return the change for the caller to add to `params`."""
        change = self._take_step(self.policy, params, grads, self._state, CHANGE, self._backend, lr)
        return cast(Params, change)

    def averaged(self, params: Params) -> Params:
        """Return new arrays like `params`, holding the iterates averaged under `average`."""
        if not any(group.averages for group in settings_of(self.policy).groups):
            raise ValueError("the policy keeps no average; set average= to a decay or 'uniform'")
        return cast(Params, self._state.averaged(params))

    @property
    def t(self) -> int:
        """The number of steps taken."""
        return self._state.t

    @t.setter
    def t(self, steps: int) -> None:
        _editing.set_count(self._state, Integers(0).read("t", steps))

    @property
    def skipped(self) -> int:
        """The number of gradients dropped under `nonfinite="skip"`."""
        return self._state.skipped

    @property
    def state(self) -> Mapping[str, Any]:
        """For each leaf's path, a named tuple of its live state arrays."""
        return LeafStates(self._state.records, self._state.array_finder())

    @property
    def stats(self) -> dict[str, float]:
        """The last step's `lr`, its `grad_norm` if computed, and what a self-tuning rule chose."""
        return self._state.stats

    @property
    def backend(self) -> str:
        """What ran the last step or, before any, what NumPy arrays would get."""
        stores = self._state.stores
        return stores[0].backend.name if stores else self._backend or default_backend_name()

    def map_state(self, path: str, function: Callable[[Array], Array]) -> None:
        """Replace each of a leaf's state arrays by `function` of it, to crop, pad or rotate."""
        settings = settings_of(self.policy)
        extents = settings.groups[settings.group_of(path)].extents
        _editing.map_arrays(self._state, path, function, extents)

    def reset(self, path: str | None = None) -> None:
        """Forget one leaf's state and count, or the whole run."""
        if path is None:
            self._state = State()
        else:
            _editing.forget(self._state, path)

    def state_dict(self) -> dict[str, Any]:
        """NumPy copies of the state by path and field, with all the rest under "__run__"."""
        return self._state.__getstate__()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` returned, once its rule, paths and shapes are checked."""
        self._state = checked_state(saved, settings_of(self.policy), self._state)

    def __getstate__(self) -> dict[str, Any]:
        ranks = {"comm": self._ranks.comm, "parallel": self._ranks.parallel} if self._ranks else {}
        return {
            "policy": self.policy,
            "backend": self._backend,
            "state": self.state_dict(),
            **ranks,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Optimizer.__init__(self, **{key: saved[key] for key in saved.keys() - {"state"}})
        self._state.__setstate__(saved["state"])

    def __repr__(self) -> str:
        return f"<Optimizer {self.policy!r} after {self.t} steps>"
