"""Decides, by trying both, whether a model that fits in the cache is better off on one thread.

Sharing such a step moves its arrays between caches, twice, and workers may have to compete with
BLAS. Whether that pays depends on the machine and on the caller's loop. No result depends on it.
"""

from time import perf_counter
from typing import Any

from ..._tracing.passes import Launch
from .launch import Job

TIMED_STEPS, SETTLING_STEPS = 5, 5
FIRST_STAY, LONGEST_STAY = 32, 2048
"""The steps between trials grow only while the choice stands, so a chance result is soon undone."""
HANDICAP = 1.05
"""Threads must win clearly, since a median hides their rare long waits."""
AFTERMATH = 4
"""The caller's work counts too, up to this many times the step's. More would only add noise."""


class Pacer:
    """Called at the start of each step."""

    def __init__(self) -> None:
        self.is_alone = False
        self._jobs: list[tuple[Job, int]] = []
        self._stay = self._steps_left = FIRST_STAY
        self._is_timing = False
        self._began = self._busy = 0.0
        self._samples: list[tuple[float, float]] = []
        """For each timed step, the time in launches and the time outside them."""

    def pace(self, job: Job, launch: Launch) -> Launch:
        self._jobs.append((job, job.threads))
        self._set_threads()

        def timed_launch(*arguments: Any) -> tuple[Any, ...]:
            if not self._is_timing:
                return launch(*arguments)
            start = perf_counter()
            sums = launch(*arguments)
            self._busy += perf_counter() - start
            return sums

        return timed_launch

    def __call__(self) -> None:
        self._steps_left -= 1
        if self._steps_left > TIMED_STEPS:
            return
        now = perf_counter()
        if self._is_timing:
            self._samples.append((self._busy, now - self._began - self._busy))
        self._began, self._busy, self._is_timing = now, 0.0, self._steps_left > 0
        if self._steps_left:
            return
        if len(self._samples) == TIMED_STEPS:
            self.is_alone, self._steps_left = not self.is_alone, SETTLING_STEPS + TIMED_STEPS
        else:
            self._decide()
        self._set_threads()

    def _decide(self) -> None:
        limit = AFTERMATH * _median([busy for busy, _ in self._samples])
        costs = [busy + min(between, limit) for busy, between in self._samples]
        before, trial = _median(costs[:TIMED_STEPS]), _median(costs[TIMED_STEPS:])
        alone, shared = (trial, before) if self.is_alone else (before, trial)
        was_alone, self.is_alone = not self.is_alone, alone < HANDICAP * shared
        stands = self.is_alone == was_alone
        self._steps_left = self._stay = min(4 * self._stay, LONGEST_STAY) if stands else FIRST_STAY
        self._samples = []

    def _set_threads(self) -> None:
        for job, threads in self._jobs:
            job.threads = 1 if self.is_alone else threads


def _median(values: list[float]) -> float:
    """Importing `statistics` would lengthen the start of every program."""
    return sorted(values)[len(values) // 2]
