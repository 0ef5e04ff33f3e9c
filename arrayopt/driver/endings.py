"""Why the loop ended, before anything is said of how well."""

from typing import NamedTuple

from .result import Status

ADVICE = "Try a lower lr or clip_norm, and test the gradient with check_gradient."


class Ending(NamedTuple):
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


def diverged(step: int, cause: str, advice: str = ADVICE) -> Ending:
    return Ending(Status.DIVERGED, f"Diverged at step {step}: {cause}", advice)


def interrupted(step: int, signal: str) -> Ending:
    advice = "To resume, pass result.x and result.optimizer or, with a Checkpoint, run it again."
    return Ending(Status.INTERRUPTED, f"Interrupted by {signal} at step {step}", advice)
