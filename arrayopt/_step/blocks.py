"""Sorting a model's leaves into cohorts, and the cohorts into blocks that share launches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

from .._backends.backend import ABSENT, Launchers
from .._backends.block import Block
from .._state.cohorts import Cohort
from .._state.state import State
from .._tracing.passes import Stream
from .._tracing.program import Program, as_key
from .checks import G
from .options import Recipe
from .recipe import program_for

Columns = tuple[Stream | None, ...]


class BlockKind:
    """What the leaves that can share a launch have in common: a store, and a recipe."""

    def __init__(self, launchers: Launchers, store: int, tuner: str | None, recipe: Recipe) -> None:
        self.launchers, self.store, self.tuner, self.recipe = launchers, store, tuner, recipe
        self.takes_gradients = any(stream.name == G for stream in recipe.columns)
        self._programs: dict[bool, Program] = {}
        self._variants: dict[Columns, BlockKind] = {}

    def with_columns(self, columns: Columns) -> BlockKind:
        if columns not in self._variants:
            recipe = self.recipe._replace(columns=tuple(filter(None, columns)))
            self._variants[columns] = BlockKind(self.launchers, self.store, self.tuner, recipe)
        return self._variants[columns]

    def program(self, has_several_cohorts: bool) -> Program:
        if has_several_cohorts not in self._programs:
            self._programs[has_several_cohorts] = program_for(self.recipe, has_several_cohorts)
        return self._programs[has_several_cohorts]


class StepBlock(Block):
    """The leaves of one kind that move in this step. Each takes the row of one of `cohorts`."""

    def __init__(self, kind: BlockKind, rows: Iterable[int], cohorts: Sequence[Cohort]) -> None:
        super().__init__(kind.launchers, rows)
        self.kind, self.cohorts, self.program = kind, cohorts, kind.program(len(cohorts) > 1)
        self._split: tuple[list[bool], list[StepBlock]] = [], []

    def halves(self, sides: list[bool]) -> list[StepBlock]:
        """Given the side of a branch that each cohort takes."""
        if sides != self._split[0]:
            self._split = sides, [self._half(sides, side) for side in (True, False)]
        return self._split[1]

    def _half(self, sides: list[bool], side: bool) -> StepBlock:
        kept = {row: new for new, row in enumerate(r for r, own in enumerate(sides) if own is side)}
        rows = [kept.get(row, ABSENT) for row in memoryview(self.members).cast("i")]
        return StepBlock(self.kind, rows, [self.cohorts[row] for row in kept])


@dataclass(slots=True)
class Blocks:
    """They hold for any step from these `cohorts` that has these `missing` gradients."""

    cohorts: list[Cohort]
    missing: bytes | None
    moving: list[StepBlock]
    only: StepBlock | None
    """Set if one cohort moves, and its program may simply be called."""
    checksum: int | None = None
    """What the ranks of a parallel step compare."""


def form_blocks(
    state: State, kinds: list[BlockKind], missing: bytes, needs_run: bool
) -> tuple[State, Blocks]:
    """Cohorts part where only some leaves have gradients, and join where they have come as far."""
    new, elapsed, holds_again = state.copy(), state.t - state.since, True
    new.cohorts, new.values, new.since = [], {}, state.t
    cases = list(zip(kinds, state.cohort_of, missing or repeat(False), strict=False))
    number_of_case = dict.fromkeys(cases, 0)
    number_of_cohort: dict[tuple[object, ...], int] = {}
    rows: dict[BlockKind, dict[int, int]] = {}
    without_gradients: dict[tuple[int, Columns], BlockKind] = {}
    for case in number_of_case:
        kind, old, is_missing = case
        cohort, moves = state.cohorts[old], kind.takes_gradients and not is_missing
        if not moves and cohort.moves and state.held.gradients and not kind.recipe.static.frozen:
            # It still steps, on the gradients that it has accumulated.
            columns = tuple(s for s in kind.recipe.columns if s.name != G)
            # One block for them all, however they came to be planned, as its sums round as one.
            kind = without_gradients.setdefault((kind.store, columns), kind.with_columns(columns))
            moves, holds_again = True, False
        counts, values = cohort.counts_after(elapsed), state.values[cohort.key]
        identity = moves and kind, cohort.group, counts, kind.tuner or as_key(values)
        number_of_case[case] = number = number_of_cohort.setdefault(identity, len(new.cohorts))
        if number == len(new.cohorts):
            new.cohorts.append(Cohort(*counts, kind.tuner or number, moves, cohort.group))
            new.values[kind.tuner or number] = values
            if moves:
                row_of = rows.setdefault(kind, {})
                row_of[number] = len(row_of)
    new.cohort_of = list(map(number_of_case.__getitem__, cases))

    blocks = []
    # In an order that a resumed run shares, since sums are added in it.
    for kind in sorted(rows, key=lambda kind: (kind.store, kind.recipe.columns)):
        by_slot = map(new.cohort_of.__getitem__, kind.launchers.runner.leaves)
        cohorts = list(map(new.cohorts.__getitem__, rows[kind]))
        blocks.append(StepBlock(kind, map(rows[kind].get, by_slot, repeat(ABSENT)), cohorts))
    only = blocks[0] if not needs_run and len(blocks) == 1 == len(blocks[0].cohorts) else None
    return new, Blocks(new.cohorts, missing if holds_again else None, blocks, only)
