"""What the classifier and the regressor share: their parameters, and the forward pass."""

import math
import numbers
from typing import Any, Self

import optree
from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, validate_data

from .._arrays.dtypes import dtype_name
from .._arrays.libraries import NUMPY, Library, library_of, to_numpy
from .._arrays.types import Array, Tree
from .._policy.policy import Policy
from .._policy.ranges import NOT_NEGATIVE, Choice, Integers, Interval, Range, Several
from ..rules import Adam
from ._network import ACTIVATIONS, Network, output

_FLAG = Choice((False, True))
_RANGES: dict[str, Range] = {
    "activation": Choice(tuple(ACTIVATIONS)),
    "alpha": NOT_NEGATIVE,
    "max_iter": Integers(1),
    "shuffle": _FLAG,
    "tol": NOT_NEGATIVE,
    "warm_start": _FLAG,
    "early_stopping": _FLAG,
    "validation_fraction": Interval(0, 1, "()"),
    "n_iter_no_change": Interval(1, math.inf, "[]"),
}


def on_host(value: Any) -> Any:
    return to_numpy(value) if library_of(value) else value


class BaseMLP(BaseEstimator):  # type: ignore[misc]
    coefs_: list[Array]
    intercepts_: list[Array]
    out_activation_: str

    def __init__(
        self,
        hidden_layer_sizes: Any = (100,),
        activation: str = "relu",
        *,
        optimizer: Policy | None = None,
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 10,
    ) -> None:
        self.hidden_layer_sizes, self.activation = hidden_layer_sizes, activation
        self.optimizer, self.alpha, self.batch_size = optimizer, alpha, batch_size
        self.max_iter, self.shuffle, self.random_state = max_iter, shuffle, random_state
        self.tol, self.verbose, self.warm_start = tol, verbose, warm_start
        self.early_stopping, self.validation_fraction = early_stopping, validation_fraction
        self.n_iter_no_change = n_iter_no_change

    def set_params(self, **params: Any) -> Self:
        """With no `optimizer`, names such as `optimizer__lr` set the fields of Adam."""
        is_nested = any(name.startswith("optimizer__") for name in params)
        if is_nested and params.get("optimizer", self.optimizer) is None:
            params = params | {"optimizer": Adam()}
        super().set_params(**params)
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coefs_")

    def _check_parameters(self) -> tuple[int, ...]:
        """Return the hidden sizes."""
        for name, allowed in _RANGES.items():
            allowed.read(name, getattr(self, name))
        if self.batch_size != "auto":
            Integers(1).read("batch_size", self.batch_size)
        sizes = self.hidden_layer_sizes
        sizes = [sizes] if isinstance(sizes, numbers.Number) else sizes
        return Several(Integers(1)).read("hidden_layer_sizes", sizes)

    def _dtypes(self, X: Any, is_fresh: bool = False) -> list[Any]:
        names = ["float64", "float32"] if is_fresh else [dtype_name(self.coefs_[0])]
        dispatches = get_config()["array_api_dispatch"]
        return list(map(((dispatches and library_of(X)) or NUMPY).dtype, names))

    def _network(self, library: Library, layers: Tree) -> Network:
        hidden, kind = ACTIVATIONS[self.activation], self.out_activation_
        return Network(library.xp, layers["coefs"], layers["intercepts"], hidden, kind)

    def _layers(self) -> Tree:
        return {"coefs": self.coefs_, "intercepts": self.intercepts_}

    def _validated(self, X: Any) -> Any:
        check_is_fitted(self)
        return validate_data(
            self, X, accept_sparse=["csr", "csc"], dtype=self._dtypes(X), reset=False
        )

    def _outputs(self, X: Any, layers: Tree = None) -> Array:
        library = library_of(X) or NUMPY
        device = library.device(X)
        layers = optree.tree_map(lambda a: library.adopt(a, device), layers or self._layers())
        with library.on(device):
            scores = self._network(library, layers).forward(X)[-1]
            return output(library.xp, self.out_activation_, scores)
