"""Optimizer: a policy and the state of one run."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, cast

from ._arrays.labels import is_labelled
from ._arrays.leaves import Model, is_writable
from ._arrays.libraries import NUMPY
from ._arrays.trees import leaves_of, map_leaves
from ._arrays.types import Array, Tree
from ._backends.select import backend_name
from ._ending import Ending
from ._leaf_states import LeafStates
from ._policy.fields import own_copy
from ._policy.policy import Policy, check_policy_argument, unwrapped
from ._policy.ranges import NOT_NEGATIVE, Choice, Integers
from ._policy.settings import settings_of
from ._state import editing
from ._state.state import Record, State
from ._state.state_dict import checked_state
from ._step.modes import CHANGE, RENEW, STEP, Mode
from ._step.parallel import Parallel
from ._step.stationarity import Stationarity
from ._step.step import FLUSH, take_step

_BUSY = "an optimizer cannot be stepped or edited from within its own step, save or edit"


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
    __slots__ = (
        "__weakref__", "_backend", "_is_busy", "_lock", "_parallel", "_state", "_stationarity",
        "_waiting", "policy",
    )  # fmt: skip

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
        self._state, self._parallel = State(), None
        self._stationarity = Stationarity(self._backend)
        self._lock, self._is_busy, self._waiting = threading.RLock(), False, list[None]()
        if comm is not None or parallel is not None:
            self._parallel = Parallel(comm, Choice(("data", "sharded")).read("parallel", parallel))

    def step[Params](
        self, params: Params, grads: Tree, *, lr: float | None = None, weight: float = 1.0
    ) -> Params:
        """Change `params` in place, and return them. `lr` overrides this step's rate.

        `weight`, such as the rows of a batch, is the gradient's share under `accumulate` and
        across data-parallel ranks. A gradient of weight 0 is ignored.

        `LBFGS` and `FISTA` take, in place of `grads`, a function of the parameters that returns
        `(loss, grads)`.

        A refused step has changed nothing, and an interrupted one is whole or not begun.
        """
        self._advance(params, grads, STEP, lr, weight)
        return params

    def compute_step[Params](
        self, params: Params, grads: Tree, *, lr: float | None = None, weight: float = 1.0
    ) -> Params:
        """Advance the state, and return the change for the caller to add to `params`."""
        return cast(Params, self._advance(params, grads, CHANGE, lr, weight))

    def update[Params](
        self, params: Params, grads: Tree, *, lr: float | None = None, weight: float = 1.0
    ) -> Params:
        """Advance the state, and return new parameters. This suits arrays that cannot change."""
        return cast(Params, self._advance(params, grads, RENEW, lr, weight))

    def flush[Params](self, params: Params, *, lr: float | None = None) -> Params:
        """Step on the gradients that `accumulate` holds, if any, and return the parameters.

        They change in place if they all can. Otherwise the result is new, as from `update`.
        """
        if not self.held:
            return params
        absent = map_leaves(lambda _: None, params)
        moving = leaves_of(self._state.without_settings(params))
        mode = STEP if is_writable([x for x in moving if not is_labelled(x)]) else RENEW
        return cast(Params, self._advance(params, absent, mode, lr, FLUSH))

    def _advance(
        self, params: Tree, grads: Tree, mode: Mode, lr: float | None, weight: float
    ) -> Tree:
        if self._waiting:  # locks are not fair, so a tight loop of steps would starve a save
            time.sleep(1e-3)
        with self._lock:
            if self._is_busy:
                raise RuntimeError(_BUSY)
            try:
                self._is_busy = True
                if (policy := self.policy).searches:
                    result = self._search(params, grads, mode, lr, weight)
                else:
                    step = self._parallel.take_step if self._parallel else take_step
                    state, backend = self._state, self._backend
                    result = step(policy, params, grads, state, mode, backend, lr, weight)
                self._is_busy = False
            except BaseException:  # in a `finally`, an interrupt could leave the flag set
                self._is_busy = False
                raise
        return result

    def _search(self, params: Tree, fun: Any, mode: Mode, lr: float | None, weight: float) -> Tree:
        asked = {"compute_step": mode is CHANGE, "lr=": lr is not None, "weight=": weight != 1}
        for name in filter(asked.__getitem__, asked):
            check_policy_argument(self.policy, name)
        return self.policy.take_iteration(self, params, fun, in_place=mode is STEP)

    @contextlib.contextmanager
    def _holding(self, to_edit: bool = False) -> Iterator[None]:
        """Keep steps out. A signal handler within one reads the run before or after its commit."""
        try:
            self._waiting.append(None)
            with self._lock, contextlib.ExitStack() as restore:
                if self._is_busy and to_edit:
                    raise RuntimeError(_BUSY)
                restore.callback(setattr, self, "_is_busy", self._is_busy)
                self._is_busy = True
                yield
        finally:
            del self._waiting[-1:]

    def averaged[Params](self, params: Params) -> Params:
        """Return new arrays like `params`, holding the iterates averaged under `average`."""
        if not settings_of(self.policy).averages:
            raise ValueError("the policy keeps no average; set average= to a decay or 'uniform'")
        with self._holding():
            return cast(Params, self._state.averaged(params, self.policy))

    def feasible[Params](self, params: Params) -> Params:
        """Return the parameters as `bounds` and `project` would leave them. `params` stay as is."""
        with self._lock:
            return cast(Params, self._stationarity.feasible(self.policy, self._state, params))

    def projected_gradient[Params](self, params: Params, grads: Tree) -> Params:
        """Return the slope that the policy is free to descend, which is zero at a solution.

        L2 decay and `l1` count. What `bounds`, `project`, a zero `lr_scale` or freezing forbids
        does not. It is in the units of `x_scale`.
        """
        with self._lock:
            slope = self._stationarity.gradient(self.policy, self._state, params, grads)
        return cast(Params, slope)

    def x_scale[Params](self, params: Params) -> Params:
        """Return each element's unit under the option `x_scale`. A frozen leaf has zeros."""
        with self._lock:
            return cast(
                Params,
                self._stationarity.option("x_scale", self.policy, self._state, params, params),
            )

    def penalty(self, params: Tree) -> float:
        """Return what `l1` and an L2 `weight_decay` add to the loss. Frozen leaves add nothing."""
        with self._lock:
            return self._stationarity.penalty(self.policy, self._state, params)

    def is_stationary(self, params: Tree, grads: Tree, gtol: float) -> bool:
        """Whether no entry of the projected gradient is larger than `gtol`."""
        gtol = NOT_NEGATIVE.read("gtol", gtol)
        with self._lock:
            return self._stationarity.holds(self.policy, self._state, params, grads, gtol)

    def mean_gradient(self, params: Tree, grads: Tree, *, weight: float = 1.0) -> Tree:
        """Return the mean of the ranks' gradients under `parallel="data"`, and else `grads`.

        Every rank must call it.
        """
        if not self._parallel or self._parallel.kind != "data":
            return grads
        with self._lock:
            return self._parallel.mean_gradient(self.policy, params, grads, weight)

    @property
    def t(self) -> int:
        """The number of steps taken."""
        return self._state.t

    @t.setter
    def t(self, steps: int) -> None:
        with self._holding(to_edit=True):
            editing.set_count(self._state, Integers(0).read("t", steps))

    @property
    def ending(self) -> Ending | None:
        """Why the last `step` of `LBFGS` or `FISTA` has left the parameters as they were, if so."""
        method: Any = self._state.plan
        is_current = getattr(method, "settings", None) is settings_of(self.policy)
        return method.ending if is_current and method.records == self._state.records else None

    @property
    def skipped(self) -> int:
        """The number of gradients dropped under `nonfinite="skip"`."""
        return self._state.skipped

    @property
    def held(self) -> int:
        """The number of gradients accumulated towards the next step."""
        return self._state.held.gradients

    @property
    def lr_factor(self) -> float:
        """Multiplies every group's rate, whatever its source. It is saved with the run."""
        return self._state.lr_factor

    @lr_factor.setter
    def lr_factor(self, factor: float) -> None:
        with self._holding(to_edit=True):
            self._state.lr_factor = NOT_NEGATIVE.read("lr_factor", factor)

    @property
    def lr_floor(self) -> float:
        """`lr_factor` lowers no rate below this."""
        return self._state.lr_floor

    @lr_floor.setter
    def lr_floor(self, floor: float) -> None:
        with self._holding(to_edit=True):
            self._state.lr_floor = NOT_NEGATIVE.read("lr_floor", floor)

    @property
    def extra(self) -> dict[str, Any]:
        """A dict for plain values and arrays that are saved, pickled and reset with the run."""
        return self._state.extra

    @property
    def comm(self) -> Any:
        """The communicator of a parallel optimizer, or None."""
        return self._parallel and self._parallel.comm

    @property
    def parallel(self) -> str | None:
        """The kind of a parallel optimizer, or None."""
        return self._parallel.kind if self._parallel else None

    @property
    def state(self) -> Mapping[str, Any]:
        """For each leaf's path, a named tuple of its live state arrays."""
        return LeafStates(self._state.records, self._state.shown_arrays)

    @property
    def stats(self) -> dict[str, float]:
        """The last step's `lr`, its `grad_norm` if computed, and what a self-tuning rule chose."""
        return self._state.stats

    @property
    def backend(self) -> str:
        """What ran the last step or, before any, what NumPy arrays would get."""
        stores = self._state.stores
        forced = "array-api" if self.policy.searches else self._backend
        return backend_name(stores[0].library if stores else NUMPY, forced)

    def map_state(self, path: str, function: Callable[[Array], Array]) -> None:
        """Replace each of a leaf's state arrays by `function` of it, to crop, pad or rotate."""
        with self._holding(to_edit=True):
            rule = self._state.records.get(path, Record()).rule
            fields = settings_of(self.policy, may_be_stale=True).group_of(path, rule).fields
            editing.map_arrays(self._state, path, function, fields)

    def add(self, path: str) -> None:
        """Admit a new leaf, or a branch of them, at the next step. Its state starts afresh."""
        with self._holding(to_edit=True):
            editing.admit(self._state, path)

    def leaves_by_group(self, params: Tree) -> dict[Any, list[str]]:
        """Return the paths that each key of `groups` takes, and under None those that are left."""
        model, keys = Model(params), [None, *(unwrapped(self.policy)[0].groups or ())]
        found: dict[Any, list[str]] = {key: [] for key in keys}
        groups = settings_of(self.policy).assign(model.paths, model.given)
        for path, group in zip(model.paths, groups, strict=True):
            found[keys[group]].append(path)
        return found

    def reset(self, path: str | None = None) -> None:
        """Forget one leaf's state and count, or the whole run."""
        with self._holding(to_edit=True):
            if path is None:
                self._state = State()
            else:
                editing.forget(self._state, path)

    def state_dict(self) -> dict[str, Any]:
        """NumPy copies of the state by path and field, with all the rest under "__run__"."""
        with self._holding():
            return self._state.__getstate__()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Copy in what `state_dict` returned, once its rule, paths and shapes are checked."""
        with self._holding(to_edit=True):
            self._state = checked_state(saved, settings_of(self.policy), self._state)

    def __getstate__(self) -> dict[str, Any]:
        saved = {"policy": self.policy, "backend": self._backend, "state": self.state_dict()}
        parallel = self._parallel
        return saved | {"comm": parallel.comm, "parallel": parallel.kind} if parallel else saved

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Optimizer.__init__(self, **{key: saved[key] for key in saved.keys() - {"state"}})
        accumulate = unwrapped(self.policy)[0].accumulate
        self._state.__setstate__(saved["state"], accumulate=accumulate)

    def __repr__(self) -> str:
        return f"<Optimizer {self.policy!r} after {self.t} steps>"
