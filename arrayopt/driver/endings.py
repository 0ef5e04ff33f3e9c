"""Why the loop ended, before anything is said of how well."""

from .._ending import Ending, Status

ADVICE = "Try a lower lr or clip_norm, and test the gradient with check_gradient."


def finished(steps: int, is_cut_from_endless: bool) -> Ending:
    if not steps:
        advice = "To train further, pass other batches, such as minibatches with another rng."
        return Ending(Status.DONE, "Took no step, as the run had finished these batches", advice)
    how = "as maxiter asks" if is_cut_from_endless else "and finished the batches"
    return Ending(Status.DONE, f"Took {steps} steps, {how}")


def diverged(step: int, cause: str) -> Ending:
    advice = ADVICE if step else "Check the function and its data at x0."
    return Ending(Status.DIVERGED, f"Diverged at step {step}: {cause}", advice)


def interrupted(step: int, signal: str) -> Ending:
    advice = "To resume, pass result.x and result.optimizer or, with a Checkpoint, run it again."
    return Ending(Status.INTERRUPTED, f"Interrupted by {signal} at step {step}", advice)
