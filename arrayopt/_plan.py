"""How one model is stepped: which leaves run which program, on which state."""

import math
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._engine.backend import Leaf, Runner
from ._engine.program import Prepared, Program, Refused, Unexplored, run_together
from ._operands import Operands
from ._policy import Form, signature_of
from ._recipe import Recipe, program_for
from ._refusals import NON_FINITE_REASONS, explain_refusal
from ._state import State
from ._typing import Array, Tree


class Cohort(NamedTuple):
    """Leaves that share a dtype, a device and a step count, and so take one launch a pass."""

    program: Program
    runner: Runner
    lag: int
    block: int


class Plan:
    """Made when a call differs from the last one in more than its numbers and addresses.

    Making it changes nothing in the state that it is made for.
    """

    def __init__(self, form: Form, operands: Operands, state: State, in_place: bool) -> None:
        self.form, self.operands, self.in_place = form, operands, in_place
        self.lock = threading.RLock()
        self._rule = signature_of(form.policy_type)
        if state.rule and state.rule.rule is not form.policy_type.rule:
            raise TypeError(
                f"this state belongs to {state.rule.__name__}, not {form.policy_type.__name__}"
            )
        leaves = operands.leaves
        state.check_fits(leaves)
        self._resting = [
            leaf.path for leaf, has in zip(leaves, operands.has_gradient, strict=True) if not has
        ]

        # Sorted by path, so that sums do not depend on how the leaves are nested.
        blocks: dict[Any, list[int]] = {}
        for i in sorted(range(len(leaves)), key=lambda i: leaves[i].path):
            blocks.setdefault((leaves[i].dtype, leaves[i].device), []).append(i)
        self._stores = state.stores_for(
            operands.backend, [[leaves[i] for i in block] for block in blocks.values()]
        )
        self._cohorts = [
            cohort
            for number, block in enumerate(blocks.values())
            for cohort in self._cohorts_of(number, block, leaves, state)
        ]
        self._is_new = True

    def _cohorts_of(
        self, number: int, block: list[int], leaves: Sequence[Leaf], state: State
    ) -> list[Cohort]:
        members: dict[int, list[tuple[int, int]]] = {}
        for slot, i in enumerate(block):
            if self.operands.has_gradient[i]:
                members.setdefault(state.lags.get(leaves[i].path, 0), []).append((i, slot))
        narrowest = min(leaf.dtype for leaf in leaves)
        program = program_for(Recipe(self.form, leaves[block[0]].dtype, narrowest))
        backend, table, store = self.operands.backend, self.operands.table, self._stores[number]
        return [
            Cohort(program, backend.runner(table, store, rows, self.in_place), lag, number)
            for lag, rows in members.items()
        ]

    def run(self, state: State, numbers: list[float], params: Tree, arrays: list[Array]) -> Tree:
        """Step the arrays that `operands` has just loaded, and advance `state`."""
        stores, shared = state.stores, state.shared
        if self._is_new:
            stores = self._stores
            shared = shared or tuple(self._rule.shared_defaults.values())
        if not self.in_place:
            for cohort in self._cohorts:
                cohort.runner.store = stores[cohort.block]
        operands = self.operands
        operands.table.arrays = arrays
        try:
            try:
                writes = self._prepare(state.t + 1, numbers, shared)
            except Refused as refusal:
                self._refuse(refusal.args[0], arrays)
                state.skipped += 1
                return operands.finish(params, arrays, stepped=False)

            # The count moves first: Ctrl-C during a long write is raised just after it.
            if len(writes) == 1:
                shared, norm = writes[0][2]
            else:
                norms = [results[1] for _, _, results in writes]
                norm = None if None in norms else math.hypot(*norms)
                shared = writes[0][2][0] if writes else shared
            state.t, state.shared, state.report = state.t + 1, shared, (numbers[0], norm)
            if self._is_new:
                state.stores, state.rule, state.plan = stores, self.form.policy_type, self
                self._is_new, self._stores = False, []
            if self._resting:
                state.lags = state.lags | {p: state.lags.get(p, 0) + 1 for p in self._resting}
            for write, arguments, _ in writes:
                write(*arguments)
            return operands.finish(params, arrays, True) if operands.needs_finishing else params
        finally:
            operands.table.arrays = []

    def _prepare(self, t: int, numbers: list[float], shared: tuple[Any, ...]) -> list[Prepared]:
        while True:
            try:
                if len(self._cohorts) == 1:
                    program, runner, lag, _ = self._cohorts[0]
                    return [program.alone(runner, t - lag, numbers, shared)]
                return run_together(
                    [
                        c.program.together(c.runner, t - c.lag, numbers, shared)
                        for c in self._cohorts
                    ]
                )
            except Unexplored as branch:
                explore = branch.explore
            explore()  # out here, so that an error in a rule has a plain traceback

    def _refuse(self, reason: str, arrays: list[Array]) -> None:
        """Raise the error for a refused step, unless the policy skips such steps."""
        if reason not in NON_FINITE_REASONS or dict(self.form.switches)["nonfinite"] != "skip":
            advice, operands = self.form.policy_type.overflow_advice, self.operands
            raise explain_refusal(
                reason, operands.library, operands.leaves, arrays, advice
            ) from None
