"""Running a recorded function on a model's blocks, side by side."""

import math
from collections.abc import Iterable, Sequence

from .._arrays.libraries import to_numpy
from .._arrays.types import Array
from .._backends.backend import ABSENT, Launchers
from .._backends.block import Block
from .._state.cohorts import Cohort
from .._tracing.graph import Scope
from .._tracing.program import Calls, Outcome, Program
from .._tracing.trace import Diverged
from .checks import G
from .options import Recipe
from .ranks import Ranks
from .recipe import program_for


class BlockKind:
    """What the leaves that can share a launch have in common: a store, and a recipe."""

    def __init__(self, launchers: Launchers, store: int, recipe: Recipe) -> None:
        self.launchers, self.store, self.recipe = launchers, store, recipe
        self.order, self.tuner = (store, recipe.columns), recipe.family.tuner
        self.takes_gradients = any(stream.name == G for stream in recipe.columns)
        self._programs: dict[bool, Program] = {}

    def program(self, has_several_cohorts: bool) -> Program:
        if has_several_cohorts not in self._programs:
            self._programs[has_several_cohorts] = program_for(self.recipe, has_several_cohorts)
        return self._programs[has_several_cohorts]


class StepBlock(Block):
    """The leaves of one kind that move in this step."""

    def __init__(self, kind: BlockKind, rows: Iterable[int], cohorts: Sequence[Cohort]) -> None:
        super().__init__(kind.launchers, rows, cohorts)
        self.kind, self.program = kind, kind.program(len(cohorts) > 1)
        self._split: tuple[list[bool], list[StepBlock]] = [], []

    def halves(self, sides: list[bool]) -> list["StepBlock"]:
        if sides != self._split[0]:
            self._split = sides, [self._half(sides, side) for side in (True, False)]
        return self._split[1]

    def _half(self, sides: list[bool], side: bool) -> "StepBlock":
        kept = {row: new for new, row in enumerate(r for r, own in enumerate(sides) if own is side)}
        rows = [kept.get(row, ABSENT) for row in memoryview(self.members).cast("i")]
        return StepBlock(self.kind, rows, [self.cohorts[row] for row in kept])


def run_blocks(
    blocks: list[StepBlock], inputs: tuple[object, ...], ranks: Ranks | None
) -> list[Outcome]:
    """A block whose cohorts take different sides of a branch is split, and the run begins again."""
    calls, ranks = Calls(), ranks if ranks and ranks.is_sharded else None
    while True:
        i = 0
        try:
            if len(blocks) == 1 and not ranks:
                return [blocks[0].program.alone(blocks[0], calls, inputs)]
            runs = [block.program.among_blocks(block, calls, inputs) for block in blocks]
            outcomes: dict[int, Outcome] = {}
            answers: dict[int, Sequence[Array] | None] = dict.fromkeys(range(len(runs)))
            while answers:
                pools: dict[tuple[Scope, str | None], dict[int, Sequence[float]]] = {}
                for i, answer in answers.items():
                    try:
                        scope, values = runs[i].send(answer)
                        while scope is Scope.LEAF:
                            scope, values = runs[i].send(_whole_norms(blocks[i], values, ranks))
                        tuner = blocks[i].kind.tuner if scope is Scope.TUNER else None
                        pools.setdefault((scope, tuner), {})[i] = values
                    except StopIteration as end:
                        outcomes[i] = end.value
                answers = {}
                for (scope, _), terms in pools.items():
                    answers |= dict.fromkeys(
                        terms, _pooled(terms.values(), scope is Scope.MODEL, ranks)
                    )
            return [outcomes[i] for i in range(len(runs))]
        except Diverged as branch:
            blocks = [*blocks[:i], *blocks[i].halves(branch.args[0]), *blocks[i + 1 :]]


def _pooled(terms: Iterable[Sequence[float]], are_norms: bool, ranks: Ranks | None) -> list[float]:
    """This is the one place where the sums of blocks, and of processes, meet."""
    pooled = [math.hypot(*each) if are_norms else sum(each) for each in zip(*terms, strict=True)]
    return list((ranks.norms if are_norms else ranks.add)(pooled).tolist()) if ranks else pooled


def _whole_norms(
    block: StepBlock, vectors: Sequence[Array], ranks: Ranks | None
) -> Sequence[Array]:
    if not ranks:
        return vectors
    return list(map(block.as_vector, ranks.norms(list(map(to_numpy, vectors)))))
