"""The roll call before a step: which cohorts move, and at which count."""

from collections.abc import Sequence
from typing import NamedTuple

from .._state.records import Count
from .._tracing.program import Program
from .cohorts import Cohort

Mover = tuple[Cohort, Program, str, int, int]
"""A cohort; its program; the key of its scalars; how far its own count is behind the run's; and how
far its count of averaged steps is."""


class Roll(NamedTuple):
    """It holds again for a step with the same `gaps`, from the `counts` that this one leaves."""

    counts: tuple[Count, ...]
    gaps: bytes | None
    """None if it holds only once."""
    movers: list[Mover]
    resting: list[Cohort]


def call_roll(
    cohorts: Sequence[Cohort], counts: Sequence[Count], gaps: bytes, t: int, held: int
) -> Roll:
    """`gaps` says, for each leaf, whether its gradient is None this time. It may be empty."""
    after, movers, resting, holds_again = [], [], [], True
    for cohort, count in zip(cohorts, counts):  # noqa: B905
        steps, since, unaveraged, key = count
        if cohort.takes_gradients and not (gaps and gaps[cohort.leaves[0]]):
            program = cohort.program
        elif held and since is not None and not cohort.is_frozen:
            program, holds_again = cohort.program_without_gradient, False
        else:
            after.append(count if since is None else Count(count.at(t), None, unaveraged, key))
            resting.append(cohort)
            continue
        if since is None:
            count = Count(steps, since := t, unaveraged, key)
        after.append(count)
        movers.append((cohort, program, key, since - steps, since - steps + (unaveraged or 0)))
    return Roll(tuple(after), gaps if holds_again else None, movers, resting)
