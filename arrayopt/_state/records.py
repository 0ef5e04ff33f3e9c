"""What a run knows of its leaves, beside their arrays."""

from typing import NamedTuple

from .._arrays.errors import leaf_name


class Record(NamedTuple):
    """Of one leaf."""

    shape: tuple[int, ...] | None = None
    """None accepts any shape, and so does `dtype`."""
    dtype: str | None = None
    rule: str = ""
    cohort: int | None = None
    """The position of its `Count`. Leaves that have always been stepped together share one."""

    def check_rule(self, path: str, rule: str, steps: int) -> None:
        if self.rule != rule and steps:
            raise ValueError(
                f"the state of {leaf_name(path)} belongs to the rule {self.rule}, not {rule}"
            )


class Count(NamedTuple):
    """How far a cohort has come."""

    steps: int = 0
    """Its own count when the run's was `since`."""
    since: int | None = None
    """None while the cohort rests. Otherwise its count rises with the run's."""
    unaveraged: int | None = None
    """Its own count when averaging began."""
    scalars: str = ""
    """The key of its rule's scalars in `State.scalars`."""

    def at(self, t: int) -> int:
        return self.steps if self.since is None else self.steps + t - self.since
