"""How one model is stepped: which leaves run which program, on which state."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from ._dtypes import PARTS, precision
from ._engine.program import Prepared, Program, Refused, Unexplored, run_together
from ._engine.runner import Runner
from ._errors import leaf_name
from ._operands import Mode, Operands
from ._recipe import Recipe, program_for
from ._refusals import NON_FINITE_REASONS, explain_refusal
from ._settings import Group, Settings
from ._state import LEAF_KEY, Record, State, scalars_of
from ._typing import Array, Tree, cached


class Cohort(NamedTuple):
    """Leaves that share dtypes, a device, settings and counts, and so take one launch a pass."""

    program: Program
    runner: Runner
    group: int
    scalars: str
    lag: int
    """How far the leaves' own count is behind the run's; `average_lag` likewise."""
    average_lag: int
    block: int
    after_projection: Program | None
    tuner: str


class Plan:
    """Made when a call differs from the last one in more than its values and addresses.

    The state that it is made for changes only once a step has passed every check.
    """

    def __init__(self, settings: Settings, operands: Operands, state: State) -> None:
        self.key, self.mode, self.operands = settings.key, operands.mode, operands
        self.lock, self._ranks = threading.RLock(), state.ranks
        leaves, groups = operands.leaves, [settings.groups[i] for i in operands.groups]
        state.check_fits(leaves)

        # Sorted by path, so that sums do not depend on how the leaves are nested.
        order = sorted(range(len(leaves)), key=lambda i: leaves[i].path)
        blocks: dict[Any, list[int]] = {}
        for i in order:
            blocks.setdefault((operands.groups[i], leaves[i].dtype, leaves[i].device), []).append(i)
        scalars: dict[str, Any] = {}
        keys: dict[Any, str] = {}
        records = {leaves[i].path: self._record(i, groups[i], state, scalars, keys) for i in order}
        self._resting = [i for i in order if records[leaves[i].path].since is None]
        stores = state.stores_for(
            operands.backend,
            {
                tuple(leaves[i] for i in block): groups[block[0]].extents
                for block in blocks.values()
            },
        )
        self._opening: Any = stores, scalars, records

        narrowest: dict[str, str] = {}
        for leaf, group in zip(leaves, groups, strict=True):
            known = narrowest.get(group.tuner, "float64")
            narrowest[group.tuner] = min(precision(leaf.dtype), known)
        self._cohorts: list[Cohort] = []
        self._lasts_one_step = False
        for number, block in enumerate(blocks.values()):
            group = groups[block[0]]
            shown = narrowest[group.tuner] if group.rule.spans_model else leaves[block[0]].dtype
            self._add_cohorts(number, block, group, precision(shown), state.t)
        if self._ranks:
            self._signature = [(leaves[i].path, leaves[i].dtype, i in self._resting) for i in order]
            for cohort in self._cohorts if self._ranks.is_sharded else ():
                cohort.runner.ranks = self._ranks
        self._projecting = [c for c in self._cohorts if settings.groups[c.group].project]

    def _record(
        self, i: int, group: Group, state: State, scalars: dict[str, Any], keys: dict[Any, str]
    ) -> Record:
        """What will be known of a leaf while this plan runs. Its scalars are put in `scalars`."""
        leaf = self.operands.leaves[i]
        if leaf.dtype in PARTS and group.is_bounded and not group.frozen:
            raise ValueError(
                f"{leaf_name(leaf.path)} is complex, so it cannot have bounds; use groups to bound "
                "only the real leaves, or project"
            )
        before = state.records.get(leaf.path, Record())
        before.check_rule(leaf.path, group.rule_name, state.t)
        steps = before.count_at(state.t)
        has_accumulated = state.held and before.since is not None and not group.frozen
        moves = "g" in dict(self.operands.formats(i)) or has_accumulated
        unaveraged = steps if before.unaveraged is None else before.unaveraged
        if group.rule.spans_model:
            key, values = group.tuner, scalars_of(state, group.tuner, group.rule)
        else:  # leaves share scalars for as long as they are bound to stay equal
            values = scalars_of(state, before.scalars if steps else "", group.rule)
            history = group, bool(moves), steps, values
            key = keys.setdefault(history if values else None, f"{LEAF_KEY}{len(keys)}")
        scalars[key] = values
        return Record(
            leaf.shape,
            leaf.dtype,
            group.rule_name,
            steps,
            state.t if moves else None,
            unaveraged if group.averages else None,
            key,
        )

    def _add_cohorts(
        self, number: int, block: list[int], group: Group, narrowest: str, t: int
    ) -> None:
        operands, (stores, _, records) = self.operands, self._opening
        members: dict[Any, list[tuple[int, int]]] = {}
        for slot, i in enumerate(block):
            record = records[operands.leaves[i].path]
            if record.since is not None:
                lags = t - record.steps, t - record.steps + (record.unaveraged or 0)
                alone = i if i in operands.table.selections else None
                members.setdefault((operands.formats(i), lags, record.scalars, alone), []).append(
                    (i, slot)
                )
        for (formats, (lag, average_lag), key, alone), rows in members.items():
            # Leaves that have only accumulated gradients rest again after this step.
            self._lasts_one_step |= "g" not in dict(formats)
            recipe = Recipe(
                group.form, formats, narrowest, self.mode is Mode.CHANGE, alone is not None
            )
            averages = group.averages and group.form.policy_type.offset_to_average is None
            continues = group.project is not None and (averages or recipe.gives_change)
            self._cohorts.append(
                Cohort(
                    program_for(recipe),
                    operands.backend.runner(
                        operands.table, stores[number], rows, self.mode is not Mode.UPDATE
                    ),
                    operands.groups[block[0]],
                    key,
                    lag,
                    average_lag,
                    number,
                    program_for(recipe, True) if continues else None,
                    group.tuner,
                )
            )

    def run(
        self, state: State, settings: Settings, numbers: Any, params: Tree, arrays: list[Array]
    ) -> Tree:
        """Step the arrays that `operands` has just loaded, and advance `state`."""
        operands = self.operands
        stores, scalars = self._opening[:2] if self._opening else (state.stores, state.scalars)
        if self.mode is _UPDATE:
            for cohort in self._cohorts:
                cohort.runner.store = stores[cohort.block]
        operands.table.arrays = arrays
        try:
            try:
                prepare = self._prepare_with_ranks if self._ranks else self._prepare
                writes = prepare(numbers, state.t + 1, scalars, state.held)
            except Refused as refusal:
                self._refuse(refusal.args[0], settings, arrays)
                if self._ranks:
                    self._ranks.skip()
                state.skipped += 1
                return operands.finish(params, arrays, range(len(operands.leaves)))

            # The counts move first: Ctrl-C during a long write is raised just after it.
            if self._opening:
                state.stores, state.scalars, state.records = self._opening
                state.loose, state.plan, self._opening = {}, self, None
            is_due = state.held + 1 >= settings.accumulate
            if is_due:
                self._count_step(state, settings, numbers, writes)
            else:
                state.held += 1
            for write, arguments, _ in writes:
                write(*arguments)

            if not is_due:
                return operands.finish(params, arrays, range(len(operands.leaves)))
            if self._projecting:
                return self._project(state.t, settings, numbers, params, arrays)
            if operands.needs_finishing:
                return operands.finish(params, arrays, self._resting)
            return params
        finally:
            operands.table.arrays = []

    def _prepare(self, numbers: Any, t: int, scalars: dict[str, Any], held: int) -> list[Prepared]:
        while True:
            try:
                if len(self._cohorts) == 1:
                    program, runner, group, key, lag, average_lag, _, _, _ = self._cohorts[0]
                    run = _quiet(program.alone) if program.computes_on_arrays else program.alone
                    return [
                        run(runner, numbers[group], t - lag, scalars[key], held, t - average_lag)
                    ]
                return self._prepare_together(numbers, t, scalars, held, None)
            except Unexplored as branch:
                explore = branch.explore
            explore()  # out here, so that an error in a rule has a plain traceback

    def _prepare_together(
        self, numbers: Any, t: int, scalars: dict[str, Any], held: int, ranks: Any
    ) -> list[Prepared]:
        runs, tuners, drive = [], [], run_together
        for program, runner, group, key, lag, average_lag, _, _, tuner in self._cohorts:
            values = numbers[group], t - lag, scalars[key], held, t - average_lag
            runs.append(program.together(runner, *values))
            tuners.append(tuner)
            drive = _quiet(run_together) if program.computes_on_arrays else drive
        return drive(runs, tuners, ranks)

    def _prepare_with_ranks(
        self, numbers: Any, t: int, scalars: dict[str, Any], held: int
    ) -> list[Prepared]:
        ranks = self._ranks
        cohorts = [(c.tuner, c.lag, len(c.runner.rows)) for c in self._cohorts if ranks.is_sharded]
        signature = t, held, numbers, self._signature, cohorts, [key[2] for key in self.key]
        while True:
            ranks.begin(signature)
            try:
                pieces = ranks if ranks.is_sharded else None
                writes = self._prepare_together(numbers, t, scalars, held, pieces)
                break
            except Unexplored as branch:
                branch.explore()
        norms = [results[1] for _, _, results in writes]
        whole = ranks.confirm(None if None in norms else math.hypot(*norms))
        # The whole norm is reported once, for the first cohort.
        shares = [whole, *[None if whole is None else 0.0] * len(writes)]
        return [
            (*write[:2], (write[2][0], norm)) for write, norm in zip(writes, shares, strict=False)
        ]

    def _count_step(
        self, state: State, settings: Settings, numbers: Any, writes: list[Prepared]
    ) -> None:
        norm = None
        for i, (_, _, (values, part)) in enumerate(writes):
            if values:
                state.scalars = state.scalars | {self._cohorts[i].scalars: values}
            norm = part if norm is None else math.hypot(norm, part)
        state.t += 1
        state.held, state.report = 0, (settings, numbers, norm, state.scalars)
        if self._lasts_one_step:
            state.plan = None

    def _project(
        self, t: int, settings: Settings, numbers: Any, params: Tree, arrays: list[Array]
    ) -> Tree:
        try:
            for cohort in self._projecting:
                function: Any = settings.groups[cohort.group].project
                for leaf, _ in cohort.runner.rows:
                    self.operands.project(arrays, leaf, function)
        finally:  # if the user's function raises, the rest of the step still stands whole
            for cohort in self._projecting:
                if cohort.after_projection:
                    write, arguments, _ = cohort.after_projection.alone(
                        cohort.runner, numbers[cohort.group], 0, (), 0, t - cohort.average_lag
                    )
                    write(*arguments)
            result = self.operands.finish(params, arrays, self._resting)
        return result

    def _refuse(self, reason: str, settings: Settings, arrays: list[Array]) -> None:
        """Raise the error for a refused step, unless the policy skips such steps."""
        if reason not in NON_FINITE_REASONS or settings.nonfinite != "skip":
            advice = {group.form.policy_type.overflow_advice for group in settings.groups}
            library, leaves = self.operands.library, self.operands.leaves
            raise explain_refusal(
                reason, library, leaves, arrays, "".join(sorted(advice))
            ) from None


_quiet = cached(np.errstate(all="ignore"))  # kernels do not warn either
_UPDATE = Mode.UPDATE  # looking up an enum's member is slow
