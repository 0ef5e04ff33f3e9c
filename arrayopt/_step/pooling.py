"""Running the programs of a model's blocks side by side, and pooling their sums."""

import math
from collections.abc import Iterable, Sequence

from .._arrays.libraries import to_numpy
from .._arrays.types import Array
from .._tracing.graph import Scope
from .._tracing.program import Calls, Outcome
from .._tracing.trace import Diverged
from .blocks import StepBlock
from .ranks import Ranks

type Pools = dict[tuple[Scope, str | None], dict[int, Sequence[float]]]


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
            pools: Pools = {}
            while answers:
                launched: dict[int, Sequence[Array] | None] = {}
                for i, answer in answers.items():
                    try:
                        scope, values = runs[i].send(answer)
                        # Ranks must exchange in one order, whatever passes each takes.
                        while scope is Scope.LEAF or (scope is Scope.BLOCK and ranks):
                            whole = (
                                values
                                if scope is Scope.BLOCK
                                else _whole_norms(blocks[i], values, ranks)
                            )
                            scope, values = runs[i].send(whole)
                    except StopIteration as end:
                        outcomes[i] = end.value
                        continue
                    if scope is Scope.BLOCK:
                        launched[i] = values
                    else:
                        tuner = blocks[i].kind.tuner if scope is Scope.TUNER else None
                        pools.setdefault((scope, tuner), {})[i] = values
                answers = launched or _answers(pools, ranks)
            return [outcomes[i] for i in range(len(runs))]
        except Diverged as branch:
            blocks = [*blocks[:i], *blocks[i].halves(branch.args[0]), *blocks[i + 1 :]]


def _answers(pools: Pools, ranks: Ranks | None) -> dict[int, Sequence[Array] | None]:
    """This empties the pools. Terms are added in the order of their blocks."""
    answers: dict[int, Sequence[Array] | None] = {}
    for (scope, _), terms in pools.items():
        pooled = _pooled(map(terms.__getitem__, sorted(terms)), scope is Scope.MODEL, ranks)
        answers |= dict.fromkeys(terms, pooled)
    pools.clear()
    return dict(sorted(answers.items()))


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
