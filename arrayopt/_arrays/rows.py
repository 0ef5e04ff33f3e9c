"""Row-sparse gradients."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Rows:
    """A gradient that is zero outside some rows: `values[k]` belongs to row `indices[k]`.

    Only those rows and their state change. Duplicate indices are summed.

    >>> table = np.zeros((3, 2))
    >>> ao.Optimizer(ao.SGD(lr=1)).step(table, ao.Rows([2, 2], [[1, 2], [1, 2]])).tolist()
    [[0.0, 0.0], [0.0, 0.0], [-2.0, -4.0]]
    """

    __module__ = "arrayopt"

    indices: Any
    values: Any


def is_sparse(value: Any) -> bool:
    """Whether it is `Rows`, one of SciPy's sparse arrays, or a sparse tensor of torch's."""
    if hasattr(kind := type(value), "sparse_dim"):
        return bool(value.sparse_dim())
    return isinstance(value, Rows) or hasattr(kind, "tocoo")
