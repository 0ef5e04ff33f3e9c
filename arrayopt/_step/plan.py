"""What a step works out once, and uses again while its calls look alike."""

import threading

import numpy as np

from .._arrays.dtypes import precision
from .._arrays.types import Array, Tree
from .._backends.backend import Launchers
from .._policy.settings import Settings
from .._state.state import State
from .._tracing.graph import Function
from .._tracing.program import Outcome
from .blocks import BlockKind, Blocks, form_blocks
from .checks import CheckedCall
from .layout import lay_out
from .modes import CHANGE, UPDATE, Mode
from .operands import Operands
from .options import Recipe
from .pooling import run_blocks
from .ranks import Ranks

MOST_SPARE_PLANS = 2
_run_quietly = np.errstate(all="ignore")(run_blocks)  # kernels do not warn either


class Plan:
    """Making or using one changes no state: it works on copies, which the commit adopts."""

    def __init__(self, settings: Settings, operands: Operands) -> None:
        self.key, self.mode, self.operands = settings.key, operands.mode, operands
        self.lock = threading.Lock()
        """Held by `update`, as the states that share a plan may be stepped at the same time."""
        self.launchers: list[Launchers] = []
        """For each store."""
        self.kinds: list[BlockKind] = []
        """For each leaf."""
        self.blocks = Blocks([], None, [], None)

    def lay_out(self, function: Function, settings: Settings, state: State) -> State:
        call = self.operands.call
        state, members = lay_out(settings, call, state)
        groups = [settings.groups[call.groups[own[0]]] for own in members]
        # A tuner is shown one dtype, so that all its blocks reach the same conclusions.
        dtypes = [precision(store.leaves[0].dtype) for store in state.stores]
        narrow = {g.tuner for g, dtype in zip(groups, dtypes, strict=True) if dtype == "float32"}
        kinds: dict[int, BlockKind] = {}
        for number, (group, own) in enumerate(zip(groups, members, strict=True)):
            store = state.stores[number]
            runner = call.backend.runner_type(
                self.operands.table, store, own, self.mode is not UPDATE
            )
            self.launchers.append(Launchers(runner))
            shown = "float32" if group.tuner and group.tuner in narrow else runner.dtype
            recipe = Recipe(function, group.static, runner.like.dtype, shown, self.mode is CHANGE)
            first = BlockKind(self.launchers[number], number, group.tuner, recipe)
            kinds |= {leaf: first.with_columns(call.columns_of(leaf)) for leaf in own}
        self.kinds = [kinds[leaf] for leaf in range(len(kinds))]
        self._is_quiet = any(group.computes_outside_kernels for group in groups)
        state.plan = self
        return state

    def run(
        self, state: State, arrays: list[Array], ranks: Ranks | None, inputs: tuple[object, ...]
    ) -> list[Outcome]:
        if self.mode is UPDATE:
            for launchers, store in zip(self.launchers, state.stores, strict=True):
                launchers.runner.store = store
        table, run = self.operands.table, _run_quietly if self._is_quiet else run_blocks
        try:
            table.arrays = arrays
            return run(self.blocks.moving, inputs, ranks)
        finally:
            table.arrays = []  # the caller's arrays are never kept

    @property
    def needs_run(self) -> bool:
        """Whether even a model of one cohort needs what `run` sets up."""
        return self._is_quiet or self.mode is UPDATE or not self.operands.backend.writes_by_address


def planned(
    function: Function, settings: Settings, params: Tree, grads: Tree,
    state: State, mode: Mode, backend: str | None,
) -> tuple[Plan, list[Array], State]:  # fmt: skip
    """A plan with the call loaded, the call's arrays, and the state as the plan needs it."""
    plan = state.plan
    if not (
        type(plan) is Plan
        and (plan.key is settings.key or plan.key == settings.key)
        and plan.mode is mode
        and not state.pending
        and (arrays := plan.operands.load(params, grads, settings))
    ):
        plan, arrays, state = _replanned(function, settings, params, grads, state, mode, backend)
    if plan.blocks.cohorts is not state.cohorts or plan.blocks.missing != plan.operands.missing:
        state, plan.blocks = form_blocks(state, plan.kinds, plan.operands.missing, plan.needs_run)
    return plan, arrays, state


def _replanned(
    function: Function, settings: Settings, params: Tree, grads: Tree,
    state: State, mode: Mode, backend: str | None,
) -> tuple[Plan, list[Array], State]:  # fmt: skip
    """A loop may alternate between kinds of call, so the last few plans for a layout are kept."""
    last = state.plan if type(state.plan) is Plan and state.plan.key == settings.key else None
    # Each state of `update` has its own stores, and holds only the lock of its last plan.
    known = [last, *state.spare_plans] if last and mode is not UPDATE and not state.pending else []
    for plan in known[1:]:
        if plan.mode is mode and (arrays := plan.operands.load(params, grads, settings)):
            state = state.copy()
            state.plan, state.spare_plans = plan, [each for each in known if each is not plan]
            return plan, arrays, state

    call = CheckedCall(params, grads, settings, mode, backend, state.originals)
    if last and last.mode is mode:
        call.remember_gradients(last.operands.call)
    plan = Plan(settings, Operands(call))
    if not (arrays := plan.operands.load(params, grads, settings)):
        raise ValueError("params or grads changed while the step was checking them")
    new = plan.lay_out(function, settings, state)
    is_laid_out_alike = (
        last and last.operands.call.groups == call.groups
        and (new.stores, new.records) == (state.stores, state.records)
    )  # fmt: skip
    new.spare_plans = known[:MOST_SPARE_PLANS] if is_laid_out_alike else []
    return plan, arrays, new
