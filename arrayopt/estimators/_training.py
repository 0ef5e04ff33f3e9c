"""How the classifier and the regressor are trained."""

import math
import warnings
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.utils import check_random_state
from sklearn.utils.validation import _check_sample_weight, validate_data

from .._arrays.dtypes import dtype_name
from .._arrays.errors import NonFiniteError
from .._arrays.libraries import NUMPY, Library, library_of
from .._arrays.types import Array
from .._optimizer import Optimizer
from .._policy.fields import own_copy
from .._policy.policy import Policy, check_policy_argument
from ..driver.batches import minibatches, row_taker
from ..driver.callbacks import Plateau
from ..driver.objective import copy_of, is_finite
from ..rules import Adam
from ._base import BaseMLP, on_host
from ._network import Network, initial_layers


class TrainedMLP(BaseMLP):
    def _targets(self, y: Any, is_fresh: bool, classes: Any) -> Array:
        """`y` as a matrix of numbers. On a fresh start this also sets `out_activation_`."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train from a new start or, with `warm_start`, from the last weights and state."""
        is_fresh = not (self.warm_start and self.__sklearn_is_fitted__())
        if not self._train(X, y, sample_weight, is_fresh, self.max_iter, None):
            message = f"max_iter={self.max_iter} epochs ended before the training converged"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any) -> Self:
        if self.early_stopping:
            raise ValueError("partial_fit does not support early_stopping=True")
        self._train(X, y, sample_weight, not self.__sklearn_is_fitted__(), 1, classes)
        return self

    def _train(
        self, X: Any, y: Any, sample_weight: Any, is_fresh: bool, epochs: int, classes: Any
    ) -> bool:
        """Return whether the training converged."""
        hidden = self._check_parameters()
        policy = Adam() if self.optimizer is None else self.optimizer
        check_policy_argument(policy)
        X, y = validate_data(
            self, X, on_host(y), accept_sparse="csr", multi_output=True, reset=is_fresh,
            dtype=self._dtypes(X, is_fresh),
        )  # fmt: skip
        if is_fresh and self.__sklearn_is_fitted__():
            del self.coefs_  # a failure from here on must not leave the last model half there
        targets = self._targets(y, is_fresh, classes)
        weights = None
        if sample_weight is not None:
            weights = _check_sample_weight(
                on_host(sample_weight), targets, ensure_non_negative=True
            )
        units = [X.shape[1], *hidden, targets.shape[1]]
        library = library_of(X) or NUMPY
        if is_fresh:
            self._start(units, policy)
        elif units[1:] != [coef.shape[1] for coef in self.coefs_]:
            raise ValueError(f"the layers would now have sizes {units}, so training cannot go on")
        self.optimizer_.policy = own_copy(policy)
        self.coefs_ = [self._beside(library, X, coef) for coef in self.coefs_]
        self.intercepts_ = [self._beside(library, X, b) for b in self.intercepts_]
        try:
            with np.errstate(all="ignore"), library.on(library.device(X)):
                return self._run_epochs(library, X, y, targets, weights, epochs)
        except NonFiniteError as error:
            if is_fresh:
                del self.coefs_
            raise ValueError(
                f"The fit diverged in epoch {self.n_iter_ + 1}: {error} Scale the data, or give "
                "the optimizer a lower lr or a clip_norm."
            ) from error

    def _start(self, units: list[int], policy: Policy) -> None:
        rng = check_random_state(self.random_state)
        self.coefs_, self.intercepts_ = initial_layers(units, self.activation, rng).values()
        self._split_seed = rng.randint(2**31)
        self._shuffler = np.random.default_rng(rng.randint(2**31))
        self.optimizer_ = Optimizer(policy)
        self.n_layers_, self.n_outputs_, self.t_ = len(units), units[-1], 0
        self.loss_curve_: list[float] = []
        self.validation_scores_: Any = None
        self.best_validation_score_: float | None = None

    @staticmethod
    def _beside(library: Library, X: Any, array: Array) -> Array:
        """In the library, device and dtype of `X`, and writable."""
        array = library.adopt(array, library.device(X))
        return library.astype(array, dtype_name(X), copy=not library.is_writable(array))

    def _run_epochs(
        self, library: Library, X: Any, y: Any, targets: Array, weights: Any, epochs: int
    ) -> bool:
        held_out: Any = None
        if self.early_stopping:
            X, targets, weights, held_out = self._hold_out(X, y, targets, weights)
            self.validation_scores_ = self.validation_scores_ or []
        network = self._network(library, self.coefs_, self.intercepts_)
        params = {"coefs": self.coefs_, "intercepts": self.intercepts_}
        data = X, self._beside(library, X, targets), weights
        size = 200 if self.batch_size == "auto" else int(self.batch_size)
        plateau, best, self.n_iter_ = Plateau(self.n_iter_no_change + 1, self.tol), None, 0

        while self.n_iter_ < epochs and not plateau.is_reached:
            batches = minibatches(
                *data, batch_size=size, epochs=1, shuffle=self.shuffle, rng=self._shuffler
            )
            self.loss_ = self._epoch(library, network, params, batches)
            if not (math.isfinite(self.loss_) and is_finite(params)):
                raise NonFiniteError("the loss or the weights are no longer finite.")
            self.n_iter_, self.t_ = self.n_iter_ + 1, self.t_ + X.shape[0]
            self.loss_curve_.append(self.loss_)
            if self.verbose:
                print(f"Iteration {self.n_iter_}, loss = {self.loss_:.8f}")
            if held_out is None:
                plateau.is_new_best(self.loss_)
                continue
            self.validation_scores_.append(score := self._score(*held_out))
            if self.verbose:
                print(f"Validation score: {score:f}")
            if plateau.is_new_best(-score):
                best, self.best_validation_score_ = copy_of(params), score

        if best:
            self.coefs_, self.intercepts_ = best["coefs"], best["intercepts"]
        self.best_loss_ = None if self.early_stopping else min(self.loss_curve_)
        return plateau.is_reached

    def _epoch(self, library: Library, network: Network, params: Any, batches: Any) -> float:
        """Return the mean loss."""
        loss_sum, weight_sum, alpha = 0.0, 0.0, float(self.alpha)
        for X, targets, weights in batches:
            total = float(targets.shape[0] if weights is None else weights.sum())
            if not total:
                continue
            if weights is not None:
                weights = self._beside(library, targets, weights[:, None])
            loss, grads = network.loss_and_grads(X, targets, weights, total, alpha)
            self.optimizer_.step(params, grads)
            del grads  # so that its memory, still in the cache, serves the next batch
            loss_sum, weight_sum = loss_sum + loss, weight_sum + total
        if not weight_sum:
            raise ValueError("sample_weight is zero for every training sample")
        return float(loss_sum) / weight_sum

    def _hold_out(self, X: Any, y: Any, targets: Array, weights: Any) -> tuple[Any, Any, Any, Any]:
        is_binary = self.out_activation_ == "logistic" and self.n_outputs_ == 1
        kept, out = train_test_split(
            np.arange(len(targets)),
            test_size=self.validation_fraction,
            random_state=self._split_seed,
            stratify=targets if is_binary else None,
        )
        if len(out) < 2:
            raise ValueError("The validation set is too small; raise validation_fraction.")
        take_X, take_y, take_weights = map(row_taker, (X, y, weights))
        held_out = take_X(out), take_y(out), take_weights(out)
        return take_X(kept), targets[kept], take_weights(kept), held_out

    def _score(self, X: Any, y: Any, weights: Any) -> float:
        """Of data that is validated already."""
        raise NotImplementedError
