"""What a step works out once, and uses again while its calls look alike."""

import threading
from itertools import repeat
from operator import attrgetter

import numpy as np

from .._arrays.dtypes import precision
from .._arrays.types import Array, Tree
from .._backends.backend import ABSENT, Launchers
from .._policy.settings import Settings
from .._state.cohorts import Cohort
from .._state.state import State
from .._tracing.graph import Function
from .._tracing.passes import Stream
from .._tracing.program import Outcome
from .blocks import BlockKind, StepBlock, run_blocks
from .checks import CHANGE, UPDATE, CheckedCall, G, Mode
from .layout import lay_out
from .operands import Operands
from .options import Recipe
from .ranks import Ranks

_run_quietly = np.errstate(all="ignore")(run_blocks)  # kernels do not warn either


class Plan:
    """Making or using one changes no state. Its methods give copies, for the commit to adopt."""

    def __init__(self, settings: Settings, operands: Operands, function: Function) -> None:
        self.key, self.mode, self.operands = settings.key, operands.mode, operands
        self.lock = threading.Lock()
        """Held by `update`, as the states that share a plan may be stepped at the same time."""
        self.blocks: list[StepBlock] = []
        self._function, self._run = function, run_blocks
        self._kinds: dict[tuple[int, tuple[Stream, ...]], BlockKind] = {}
        self._launchers: list[Launchers] = []
        self._recipes: list[Recipe] = []
        self.cohorts: list[Cohort] = []
        self.missing: bytes | None = None
        """The blocks hold for a state with those cohorts, and for these missing gradients."""
        self.only: StepBlock | None = None
        """Set if the model is one cohort, whose program needs nothing of `run`."""

    def lay_out(self, settings: Settings, state: State) -> State:
        call, table = self.operands.call, self.operands.table
        state, members = lay_out(settings, call, state)
        state.plan = self
        families = [settings.families[settings.family_of[call.groups[own[0]]]] for own in members]
        narrowest: dict[str | None, str] = {}
        for family, store in zip(families, state.stores, strict=True):
            dtype = precision(store.leaves[0].dtype)
            narrowest[family.tuner] = min(dtype, narrowest.get(family.tuner, dtype))
        for family, store, own in zip(families, state.stores, members, strict=True):
            runner = call.backend.runner_type(table, store, own, self.mode is not UPDATE)
            self._launchers.append(Launchers(runner))
            shown = narrowest[family.tuner] if family.tuner else runner.dtype
            self._recipes.append(
                Recipe(self._function, family, runner.like.dtype, shown, self.mode is CHANGE)
            )
            if settings.groups[call.groups[own[0]]].computes_outside_kernels:
                self._run = _run_quietly

        is_direct = self._run is run_blocks and call.backend.writes_by_address
        self._needs_no_setup = is_direct and self.mode is not UPDATE

        count, streams = len(call.leaves), [operand.stream for operand in call.operands]
        columns = (streams[start : start + count] for start in range(0, len(streams), count))
        keys = list(zip([state.records[path].store for path in call.paths], *columns, strict=True))
        kinds = {key: self._kind(key[0], tuple(filter(None, key[1:]))) for key in set(keys)}
        self._kind_of = list(map(kinds.__getitem__, keys))
        return state

    def _kind(self, store: int, columns: tuple[Stream, ...]) -> BlockKind:
        if (store, columns) not in self._kinds:
            recipe = self._recipes[store]._replace(columns=columns)
            self._kinds[store, columns] = BlockKind(self._launchers[store], store, recipe)
        return self._kinds[store, columns]

    def form_blocks(self, state: State) -> State:
        """Sort the leaves into cohorts and blocks, by their counts and by the gradients given."""
        missing: bytes | None = self.operands.missing
        keys = list(zip(self._kind_of, state.cohort_of, missing or repeat(False), strict=False))
        new, elapsed, numbers = state.copy(), state.t - state.since, dict.fromkeys(keys, 0)
        new.cohorts, new.values, new.since = [], {}, state.t
        alike: dict[tuple[object, ...], int] = {}
        rows: dict[BlockKind, dict[int, int]] = {}
        for key in numbers:
            kind, old, is_missing = key
            cohort, moves = state.cohorts[old], kind.takes_gradients and not is_missing
            if not moves and cohort.moves and state.held and not kind.recipe.family.frozen:
                # It steps on the gradients that it has accumulated, so these blocks hold only once.
                columns = tuple(stream for stream in kind.recipe.columns if stream.name != G)
                kind, moves, missing = self._kind(kind.store, columns), True, None
            counts, values = cohort.counts_after(elapsed), state.values[cohort.key]
            identity = moves and kind, cohort.group, counts, kind.tuner or values
            numbers[key] = number = alike.setdefault(identity, len(alike))
            if number == len(new.cohorts):
                new.cohorts.append(Cohort(*counts, kind.tuner or number, moves, cohort.group))
                new.values[kind.tuner or number] = values
                if moves:
                    own = rows.setdefault(kind, {})
                    own[number] = len(own)
        new.cohort_of = list(map(numbers.__getitem__, keys))

        self.cohorts, self.blocks = [], []  # an interrupt from here on must leave them outdated
        for kind in sorted(rows, key=attrgetter("order")):
            cohort_of = map(new.cohort_of.__getitem__, kind.launchers.runner.leaves)
            members = map(rows[kind].get, cohort_of, repeat(ABSENT))
            self.blocks.append(
                StepBlock(kind, members, list(map(new.cohorts.__getitem__, rows[kind])))
            )
        is_alone = len(rows) == 1 == len(self.blocks[0].cohorts) and self._needs_no_setup
        self.only, self.missing, self.cohorts = (
            self.blocks[0] if is_alone else None,
            missing,
            new.cohorts,
        )
        return new

    def run(
        self, state: State, arrays: list[Array], ranks: Ranks | None, inputs: tuple[object, ...]
    ) -> list[Outcome]:
        if self.mode is UPDATE:
            for launchers, store in zip(self._launchers, state.stores, strict=True):
                launchers.runner.store = store
        table = self.operands.table
        try:
            table.arrays = arrays
            return self._run(self.blocks, inputs, ranks)
        finally:
            table.arrays = []  # the caller's arrays are never kept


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
        call = CheckedCall(params, grads, settings, mode, backend)
        if type(plan) is Plan and plan.key == settings.key:
            call.remember_gradients(plan.operands.call)
        plan = Plan(settings, Operands(call), function)
        if not (arrays := plan.operands.load(params, grads, settings)):
            raise ValueError("params or grads changed while the step was checking them")
        state = plan.lay_out(settings, state)
    if plan.cohorts is not state.cohorts or plan.missing != plan.operands.missing:
        state = plan.form_blocks(state)
    return plan, arrays, state
