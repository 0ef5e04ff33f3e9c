"""Running a step on the arrays that have been loaded, and advancing the state."""

import math
import operator
from functools import cached_property
from typing import Any

import numpy as np

from .._arrays.types import Array, Tree, cached
from .._policy.settings import Settings
from .._state.state import State
from .._tracing.program import NeedsOthers, Prepared, Refused, Unexplored, run_together
from .cohorts import form_cohorts
from .modes import UPDATE
from .operands import Operands
from .refusals import NON_FINITE_REASONS, explain_refusal
from .roll import Mover, Roll, call_roll

_quiet = cached(np.errstate(all="ignore"))  # kernels do not warn either


class Plan:
    """Made when a call differs from the last one in more than its values and addresses.

    The state that it is made for changes only once a step has passed every check.
    """

    def __init__(self, settings: Settings, operands: Operands, state: State) -> None:
        self.key, self.mode, self.operands = settings.key, operands.mode, operands
        self._cohorts, opening = form_cohorts(settings, operands, state)
        self._opening: State | None = opening
        self._roll = Roll((), None, [], [])
        leaders = {leaf: cohort.leaves[0] for cohort in self._cohorts for leaf in cohort.leaves}
        # The extra 0 makes the result a tuple even for one leaf.
        self._of_leaders = operator.itemgetter(*map(leaders.get, range(len(leaders))), 0)
        self._projects = any(settings.groups[cohort.group].project for cohort in self._cohorts)
        self._pools_sums, self._ranks = False, state.ranks
        for cohort in self._cohorts if self._ranks and self._ranks.is_sharded else ():
            cohort.runner.ranks = self._ranks

    @cached_property
    def _model(self) -> Any:
        """What ranks must agree on, and no step changes."""
        leaves = sorted((leaf.path, leaf.dtype) for leaf in self.operands.leaves)
        return leaves, [key[2] for key in self.key]

    def run(
        self, state: State, settings: Settings, numbers: Any, params: Tree, arrays: list[Array]
    ) -> Tree:
        """Step the arrays that `operands` has just loaded, and advance `state`."""
        operands, source, roll = self.operands, self._opening or state, self._roll
        if roll.counts is not source.counts or roll.gaps != operands.gaps:
            if (gaps := operands.gaps) and bytes(self._of_leaders(gaps))[:-1] != gaps:
                split = Plan(settings, operands, state)  # a cohort has only some of its gradients
                return split.run(state, settings, numbers, params, arrays)
            roll = self._roll = call_roll(self._cohorts, source.counts, gaps, state.t, state.held)
        if self.mode is UPDATE:
            for cohort in self._cohorts:
                cohort.runner.store = source.stores[cohort.store_number]
        operands.table.arrays, movers = arrays, roll.movers
        try:
            try:
                writes = self._prepare(movers, numbers, state.t + 1, source.scalars, state.held)
            except Refused as refusal:
                self._refuse(refusal.args[0], settings, arrays)
                state.skipped += 1
                return operands.finish(params, arrays, range(len(operands.leaves)))

            # The counts move first: Ctrl-C during a long write is raised just after it.
            if source is not state:
                state.stores, state.records = source.stores, source.records
                state.scalars, state.loose = source.scalars, {}
                state.plan, self._opening = self, None
            state.counts = roll.counts
            if is_due := state.held + 1 >= settings.accumulate:
                _count_step(state, settings, numbers, movers, writes)
            else:
                state.held += 1
            for write, arguments, _ in writes:
                write(*arguments)

            if not is_due:
                return operands.finish(params, arrays, range(len(operands.leaves)))
            if not (self._projects or operands.needs_finishing):
                return params
            try:
                if self._projects:
                    self._project(movers, state.t, settings, numbers, arrays)
            finally:  # if the user's function raises, the rest of the step still stands whole
                resting = [i for cohort in roll.resting for i in cohort.leaves]
                result = operands.finish(params, arrays, resting)
            return result
        finally:
            operands.table.arrays = []

    def _prepare(
        self, movers: list[Mover], numbers: Any, t: int, scalars: dict[str, Any], held: int
    ) -> list[Prepared]:
        """Run each mover's program up to its write."""
        while True:
            try:
                if self._ranks or (self._pools_sums and len(movers) > 1):
                    return self._prepare_together(movers, numbers, t, scalars, held)
                writes = []
                for cohort, program, key, lag, average_lag in movers:
                    run = program.alone if len(movers) == 1 else program.apart
                    if program.computes_on_arrays:
                        run = _quiet(run)
                    own = numbers[cohort.group]
                    writes.append(
                        run(cohort.runner, own, t - lag, scalars[key], held, t - average_lag)
                    )
                return writes
            except NeedsOthers:
                self._pools_sums = True
                continue
            except Unexplored as branch:
                explore = branch.explore
            explore()  # out here, so that an error in a rule has a plain traceback

    def _prepare_together(
        self, movers: list[Mover], numbers: Any, t: int, scalars: dict[str, Any], held: int
    ) -> list[Prepared]:
        runs, tuners, drive = [], [], run_together
        for cohort, program, key, lag, average_lag in movers:
            values = numbers[cohort.group], t - lag, scalars[key], held, t - average_lag
            runs.append(program.together(cohort.runner, *values))
            tuners.append(cohort.tuner)
            drive = _quiet(run_together) if program.computes_on_arrays else drive
        if not (ranks := self._ranks):
            return drive(runs, tuners)
        leaves = self.operands.leaves
        resting = sorted(leaves[i].path for cohort in self._roll.resting for i in cohort.leaves)
        shares = [(c.tuner, lag, len(c.leaves)) for c, _, _, lag, _ in movers if ranks.is_sharded]
        ranks.begin((t, held, numbers, self._model, resting, shares))
        writes: list[Prepared] = ranks.confirm(
            drive(runs, tuners, ranks if ranks.is_sharded else None)
        )
        return writes

    def _project(
        self, movers: list[Mover], t: int, settings: Settings, numbers: Any, arrays: list[Array]
    ) -> None:
        movers = [mover for mover in movers if settings.groups[mover[0].group].project]
        try:
            for cohort, *_ in movers:
                function: Any = settings.groups[cohort.group].project
                for leaf in cohort.leaves:
                    self.operands.project(arrays, leaf, function)
        finally:
            for cohort, _, _, _, average_lag in movers:
                if cohort.after_projection:
                    write, arguments, _ = cohort.after_projection.alone(
                        cohort.runner, numbers[cohort.group], 0, (), 0, t - average_lag
                    )
                    write(*arguments)

    def _refuse(self, reason: str, settings: Settings, arrays: list[Array]) -> None:
        """Raise the error for a refused step, unless the policy skips such steps."""
        if reason not in NON_FINITE_REASONS or settings.nonfinite != "skip":
            advice = {group.form.policy_type.overflow_advice for group in settings.groups}
            library, leaves = self.operands.library, self.operands.leaves
            raise explain_refusal(
                reason, library, leaves, arrays, "".join(sorted(advice))
            ) from None
        if self._ranks:
            self._ranks.skip()


def _count_step(
    state: State, settings: Settings, numbers: Any, movers: list[Mover], writes: list[Prepared]
) -> None:
    norm, scalars = None, state.scalars
    for i, (_, _, (values, part)) in enumerate(writes):
        if values:
            scalars = scalars.copy() if scalars is state.scalars else scalars
            scalars[movers[i][2]] = values
        norm = part if norm is None else math.hypot(norm, part)
    state.t, state.held, state.scalars = state.t + 1, 0, scalars
    state.report = settings, numbers, norm, scalars
