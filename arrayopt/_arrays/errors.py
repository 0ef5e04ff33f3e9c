"""The exception of our own, and how messages name a leaf."""


class NonFiniteError(FloatingPointError):
    """A step met a NaN, an infinity or an overflow, and changed nothing."""

    __module__ = "arrayopt"


def leaf_name(path: str, tree: str = "params") -> str:
    return f"{tree}[{path!r}]" if path else tree
