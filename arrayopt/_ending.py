"""Why a run has ended."""

import enum
from typing import NamedTuple


class Status(enum.IntEnum):
    """Why a run ended."""

    __module__ = "arrayopt"

    DONE = 0
    """It converged, or finished its batches."""
    NOT_CONVERGED = 1
    """Its steps or its evaluations ran out first."""
    STOPPED = 2
    """By a callback."""
    DIVERGED = 3
    """It blew up, or met values that are not finite."""
    INTERRUPTED = 4
    """By Ctrl-C or SIGTERM."""
    STALLED = 5
    """A solver met a kink, noise, or the edge of where the function is finite."""
    WRONG_GRADIENT = 6
    """A solver found that the gradient disagrees with the function."""


class Ending(NamedTuple):
    """Why a run ended. `Optimizer.ending` is one."""

    status: Status
    event: str
    """What happened, as a sentence with no full stop."""
    advice: str = ""
    has_converged: bool = False
    is_plateau: bool = False

    @property
    def message(self) -> str:
        return f"{self.event}. {self.advice}".rstrip()


def converged(how: str) -> Ending:
    return Ending(Status.DONE, f"Converged: {how}", has_converged=True)
