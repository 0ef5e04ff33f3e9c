"""Explains a step that its program refused. This is slow, and runs only then."""

from collections.abc import Sequence

import numpy as np

from .._arrays.dtypes import precision
from .._arrays.errors import NonFiniteError, leaf_name
from .._arrays.libraries import Library
from .._arrays.types import Array
from .._backends.backend import Leaf
from .recipe import BAD_GRADIENT, SQUARE_OVERFLOWS, TUNER_OVERFLOWS

NON_FINITE_REASONS = (BAD_GRADIENT, SQUARE_OVERFLOWS, TUNER_OVERFLOWS)


def explain_refusal(
    reason: str, library: Library, leaves: Sequence[Leaf], arrays: Sequence[Array], advice: str
) -> Exception:
    if reason not in NON_FINITE_REASONS:
        return ValueError(reason)
    with np.errstate(all="ignore"):
        cause = _cause(reason, library, leaves, arrays)
    return NonFiniteError(f"{cause}. Nothing was changed. {advice}".rstrip())


def _cause(reason: str, library: Library, leaves: Sequence[Leaf], arrays: Sequence[Array]) -> str:
    xp, count = library.xp, len(leaves)
    largest: list[tuple[float, str, str]] = []
    for tree, column in (("grads", arrays[count : 2 * count]), ("params", arrays[:count])):
        for leaf, array, g in zip(leaves, column, arrays[count:], strict=False):
            if g is None or 0 in g.shape:
                continue
            name = leaf_name(leaf.path, tree)
            with library.on(leaf.device):
                if not library.is_finite(array):
                    return f"{name} holds {'NaN' if xp.any(xp.isnan(array)) else 'an infinity'}"
                if tree == "grads" or reason == SQUARE_OVERFLOWS:
                    largest.append((float(xp.max(xp.abs(array))), name, precision(leaf.dtype)))
    if reason == TUNER_OVERFLOWS:
        return "the values that the rule tunes have overflowed"
    if not largest:
        return "the accumulated gradient is not finite"
    size, name, dtype = max(largest, key=lambda found: found[0] / np.finfo(found[2]).max ** 0.5)
    return (
        f"{name} reaches {size:.3g}, so a squared norm overflows {dtype}; "
        "lower the rate, set clip_norm or rescale the loss"
    )
