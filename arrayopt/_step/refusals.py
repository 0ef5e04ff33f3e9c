"""Why a step was refused, and the message for that. Finding the cause is slow."""

import numpy as np

from .._arrays.dtypes import precision
from .._arrays.errors import NonFiniteError, leaf_name
from .._arrays.types import Array
from .._policy.settings import Settings
from .operands import Operands


class NotFinite(Exception):
    """Raised before anything is written. `nonfinite` decides what becomes of it."""


class BadGradient(NotFinite): ...


class SquareOverflows(NotFinite): ...


class ParameterOverflows(NotFinite): ...


class TunerOverflows(NotFinite): ...


@np.errstate(all="ignore")
def explain_refusal(
    refusal: NotFinite, settings: Settings, operands: Operands, arrays: list[Array]
) -> NonFiniteError:
    advice = "".join(
        sorted({group.static.policy_type.overflow_advice for group in settings.groups})
    )
    return NonFiniteError(
        f"{_cause(refusal, operands, arrays)}. Nothing was changed. {advice}".rstrip()
    )


def _cause(refusal: NotFinite, operands: Operands, arrays: list[Array]) -> str:
    library, leaves = operands.library, operands.leaves
    xp, count, is_of_x = library.xp, len(leaves), isinstance(refusal, ParameterOverflows)
    largest: list[tuple[float, float, str, str]] = []
    for tree, column in (("grads", arrays[count : 2 * count]), ("params", arrays[:count])):
        for leaf, array, g in zip(leaves, column, arrays[count:], strict=False):
            if g is None or 0 in g.shape or (is_of_x and leaf.dtype != refusal.args[0]):
                continue
            name = leaf_name(leaf.path, tree)
            dtype = leaf.dtype if is_of_x else precision(leaf.dtype)
            with library.on(leaf.device):
                if not (is_of_x or library.is_finite(array)):
                    return f"{name} holds {'NaN' if xp.any(xp.isnan(array)) else 'an infinity'}"
                if tree == "grads" or not isinstance(refusal, BadGradient):
                    size = float(xp.max(xp.abs(xp.where(xp.isfinite(array), array, 0))))
                    share = size / np.finfo(precision(dtype)).max ** 0.5
                    largest.append((share, size, name, dtype))
    if isinstance(refusal, TunerOverflows):
        return "the values that the rule tunes have overflowed"
    if not largest:
        return "the accumulated gradient is not finite"
    _, size, name, dtype = max(largest)
    return (
        f"{name} reaches {size:.3g}, so {'the new parameter' if is_of_x else 'a squared norm'} "
        f"overflows {dtype}; lower the rate, set clip_norm or rescale the loss"
    )
