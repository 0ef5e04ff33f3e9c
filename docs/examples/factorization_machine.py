"""A scikit-learn estimator of your own that trains with any policy: a factorization machine."""

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.model_selection import GridSearchCV
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import arrayopt as ao


def scores(params, X):
    """A linear model, and a low-rank term for every pair of features."""
    V = params["factors"]
    return params["bias"] + X @ params["weights"] + ((X @ V) ** 2 - X**2 @ V**2).sum(axis=1) / 2


def loss_and_grads(params, X, y):
    V, error = params["factors"], (scores(params, X) - y) / len(y)
    factors = X.T @ (error[:, None] * (X @ V)) - (error @ X**2)[:, None] * V
    return len(y) * error @ error / 2, {
        "bias": error.sum(),
        "weights": error @ X,
        "factors": factors,
    }


class FactorizationMachine(RegressorMixin, BaseEstimator):
    def __init__(self, rank=4, optimizer=None, epochs=100, random_state=None):
        self.rank, self.optimizer, self.epochs = rank, optimizer, epochs
        self.random_state = random_state

    def fit(self, X, y):
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        rng = check_random_state(self.random_state)
        factors = rng.normal(0, 0.01, (X.shape[1], self.rank))
        start = {"bias": 0.0, "weights": np.zeros(X.shape[1]), "factors": factors}
        batches = ao.minibatches(X, y, epochs=self.epochs, rng=rng.randint(2**31))
        policy = self.optimizer or ao.YellowFin()
        result = ao.minimize(loss_and_grads, start, policy, jac=True, batches=batches)
        if not result.success:
            raise ValueError(result.message)
        self.params_ = result.x
        return self

    def predict(self, X):
        check_is_fitted(self)
        return scores(self.params_, validate_data(self, X, dtype=np.float64, reset=False))


if __name__ == "__main__":
    X = np.random.default_rng(0).normal(size=(400, 6))
    y = 1 + X[:, 0] + X[:, 1] * X[:, 2] + X[:, 3] * X[:, 4]
    grid = {"optimizer": [ao.Adadelta(), ao.Padam(), ao.YellowFin()]}
    search = GridSearchCV(FactorizationMachine(random_state=0), grid, cv=3).fit(X, y)
    print(f"{search.best_params_} reaches R² = {search.best_score_:.3f}")
