"""The weights of the gradients that are accumulated towards a step."""

from typing import NamedTuple


class Share(NamedTuple):
    """The part that one gradient takes in a step."""

    has_earlier: bool
    weight: float
    total: float
    """Of this gradient and the earlier ones."""
    is_due: bool


class Held(NamedTuple):
    """The gradients since the last step.

    Their weights count in units of the first, so equal weights round exactly as none do.
    """

    gradients: int = 0
    unit: float = 0.0
    total: float = 0.0

    def adding(self, weight: float, wanted: int) -> tuple[Share, Held]:
        """The share of one more gradient, and what is held after it."""
        unit = self.unit or weight
        after = Held(self.gradients + 1, unit, self.total + weight / unit)
        is_due = after.gradients >= wanted
        share = Share(self.gradients > 0, weight / unit, after.total, is_due)
        return share, NOTHING if is_due else after

    def flushing(self) -> tuple[Share, Held]:
        return Share(True, 0.0, self.total, True), NOTHING


NOTHING = Held()
