"""Multi-layer perceptrons, with scikit-learn's parameters and `optimizer=` for its solver's."""

from typing import Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.class_weight import compute_class_weight, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets, type_of_target, unique_labels

from .._arrays.libraries import NUMPY, library_of, to_numpy
from .._arrays.types import Array, Tree
from .._policy.policy import Policy
from ._base import on_host
from ._training import TrainedMLP


def _vector_if_column(y: Any) -> Any:
    return column_or_1d(y, warn=True) if y.ndim == 2 and y.shape[1] == 1 else y


class MLPClassifier(ClassifierMixin, TrainedMLP):  # type: ignore[misc]
    """A network trained on the log-loss, for binary, multi-class or multi-label targets.

    `optimizer` is any policy, and Adam by default. The paths of the parameters are "coefs/0",
    "intercepts/0" and so on. `hidden_layer_sizes=()` gives logistic or softmax regression.
    `class_weight` is a dict by label, or "balanced", and multiplies `sample_weight`.

    >>> from arrayopt.estimators import MLPClassifier
    >>> model = MLPClassifier((), optimizer=ao.YellowFin(), max_iter=1000, random_state=0)
    >>> model.fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.9]]).tolist()
    ['yes']
    """

    class_weight: Any = None  # which a model that version 0.1.0 pickled does not have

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
        class_weight: Any = None,
    ) -> None:
        super().__init__(
            hidden_layer_sizes, activation, optimizer=optimizer, alpha=alpha, batch_size=batch_size,
            max_iter=max_iter, shuffle=shuffle, random_state=random_state, tol=tol, verbose=verbose,
            warm_start=warm_start, early_stopping=early_stopping,
            validation_fraction=validation_fraction, n_iter_no_change=n_iter_no_change,
        )  # fmt: skip
        self.class_weight = class_weight

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch, going on from the last. The first call needs all the `classes`."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return self._partial_fit(X, y, sample_weight, on_host(classes))

    def _targets(self, y: Any, is_fresh: bool, classes: Any) -> Array:
        y = _vector_if_column(y.toarray() if sparse.issparse(y) else y)
        check_classification_targets(y)
        if is_fresh:
            is_multi_label = type_of_target(y).startswith("multilabel")
            self._binarizer = LabelBinarizer().fit(
                y if classes is None or is_multi_label else classes
            )
            self.classes_ = self._binarizer.classes_
            is_softmax = len(self.classes_) > 2 and not is_multi_label
            self.out_activation_ = "softmax" if is_softmax else "logistic"
        if classes is not None and not np.array_equal(unique_labels(classes), self.classes_):
            raise ValueError(f"classes={classes!r} differs from the model's, {self.classes_!r}")
        if len(unknown := np.setdiff1d(unique_labels(y), self.classes_)):
            raise ValueError(f"y has classes {unknown!r} that are not among {self.classes_!r}")
        return self._binarizer.transform(y)

    def _class_weights(self, y: Any, weights: Any, is_partial: bool) -> Any:
        if self.class_weight is None:
            return weights
        if is_partial and self.class_weight == "balanced":
            raise ValueError(
                'partial_fit cannot take class_weight="balanced", as it sees only a part of the '
                "data; pass a dict, such as one from sklearn's compute_class_weight"
            )
        if self._binarizer.y_type_.startswith("multilabel"):
            own = compute_sample_weight(self.class_weight, y.toarray() if sparse.issparse(y) else y)
        else:
            y = np.ravel(y)
            classes = np.unique(y) if self.class_weight == "balanced" else self.classes_
            by_class = compute_class_weight(
                self.class_weight, classes=classes, y=y, sample_weight=weights
            )
            own = by_class[np.searchsorted(classes, y)]
        if weights is not None:  # a class with no weight at all is "balanced" by infinity
            own = np.where(weights == 0, 0.0, own) * weights
        if not np.all((own >= 0) & (own < np.inf)):
            raise ValueError(f"class_weight={self.class_weight!r} must be finite and not negative")
        return own

    def _labels(self, X: Any, layers: Tree = None) -> Array:
        """Numbers stay beside `X`; other labels can only be NumPy's."""
        p, library = self._outputs(X, layers), library_of(X) or NUMPY
        xp, device = library.xp, library.device(p)
        with library.on(device):
            if self._binarizer.y_type_.startswith("multilabel"):
                return xp.astype(p > 0.5, xp.int64)
            chosen = xp.argmax(p, axis=1) if p.shape[1] > 1 else xp.astype(p[:, 0] > 0.5, xp.int64)
            chosen = chosen * int(len(self.classes_) > 1)
            if self.classes_.dtype.kind not in "biuf":
                return self.classes_[to_numpy(chosen)]
            return xp.take(library.adopt(self.classes_, device), chosen)

    def _score(self, layers: Tree, X: Any, y: Any, weights: Any) -> float:
        return float(accuracy_score(y, to_numpy(self._labels(X, layers)), sample_weight=weights))

    def predict(self, X: Any) -> Array:
        """The likeliest class of each sample or, for multi-label targets, a row of 0 and 1."""
        return self._labels(self._validated(X))

    def predict_proba(self, X: Any) -> Array:
        """A column for each of `classes_`."""
        p = self._outputs(self._validated(X))
        xp = (library_of(p) or NUMPY).xp
        if len(self.classes_) == 1:
            return xp.ones_like(p)
        return xp.concat([1 - p, p], axis=1) if p.shape[1] == 1 else p

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`."""
        p = self.predict_proba(X)
        with np.errstate(divide="ignore"):
            return (library_of(p) or NUMPY).xp.log(p)


class MLPRegressor(RegressorMixin, TrainedMLP):  # type: ignore[misc]
    """A network trained on the squared error, for one output or several.

    It takes the parameters of `MLPClassifier` but for `class_weight`. `hidden_layer_sizes=()`
    gives linear regression.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch, going on from the last."""
        return self._partial_fit(X, y, sample_weight, None)

    def _targets(self, y: Any, is_fresh: bool, classes: Any) -> Array:
        y = check_array(y, ensure_2d=False, dtype=[np.float64, np.float32], input_name="y")
        if is_fresh:
            self.out_activation_ = "identity"
        return y.reshape(len(y), -1)

    def _score(self, layers: Tree, X: Any, y: Any, weights: Any) -> float:
        return float(r2_score(y, to_numpy(self._outputs(X, layers)), sample_weight=weights))

    def predict(self, X: Any) -> Array:
        """A value for each sample, or a row if there are several outputs."""
        values = self._outputs(self._validated(X))
        return values[:, 0] if self.n_outputs_ == 1 else values
