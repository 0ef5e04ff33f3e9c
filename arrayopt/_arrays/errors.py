"""The exception of our own, and how messages name a leaf."""


class NonFiniteError(FloatingPointError):
    """A step met a NaN, an infinity or an overflow, and changed nothing."""

    __module__ = "arrayopt"


def leaf_name(path: str, tree: str = "params") -> str:
    return f"{tree}[{path!r}]" if path else tree


CAPTURE_REFUSAL = (
    "a step cannot be captured in a CUDA graph, which would replay this step's count, rate and "
    "addresses; end the capture before it. Nothing was changed."
)
