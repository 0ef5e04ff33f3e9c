"""Statistical models, on minibatches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets

from .networks import cross_entropy
from .problem import Arrays, Problem


def from_zeros(*shapes: int | tuple[int, ...], dtype: str = "f8") -> Any:
    return lambda _: [np.zeros(shape, dtype) for shape in shapes]


def regression_data(seed: int, columns: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Correlated columns whose principal axes differ by `spread`, and noisy targets."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(columns, columns)))[0]
    X = rng.normal(size=(2000, columns)) * np.geomspace(1, 1 / spread, columns) @ rotation
    return X, X @ rng.normal(size=columns) + rng.normal(0, 0.3, 2000)


def least_squares(weights: float, seed: int, columns: int, spread: float, dtype: str) -> Problem:
    X, y = regression_data(seed, columns, spread)

    def loss(params: Arrays, X: Any, y: Any) -> Any:
        return jnp.mean((X @ params[0] - y) ** 2)

    data = (X / weights).astype(dtype), y.astype(dtype)
    start = from_zeros(columns, dtype=dtype)
    return Problem(start, loss, 2000, 0.01 * weights, 0.01 * weights**2, data, 16)


def raw_softmax() -> Problem:
    """The wine data as they come, with columns from 0.1 to 1,000."""

    def loss(params: Arrays, X: Any, y: Any) -> Any:
        return cross_entropy(X @ params[0] + params[1], y) + 1e-3 * jnp.sum(params[0] ** 2)

    data = datasets.load_wine(return_X_y=True)
    return Problem(from_zeros((13, 3), 3), loss, 2000, 3e-3, 1e-5, data, 32)


def poisson() -> Problem:
    X, y = regression_data(3, 15, 5)
    counts = np.random.default_rng(0).poisson(np.exp(1 + y / 2))

    def loss(params: Arrays, X: Any, counts: Any) -> Any:
        log_rate = X @ params[0] + params[1]
        deviance = jax.scipy.special.xlogy(counts, counts) - counts * log_rate - counts
        return jnp.mean(deviance + jnp.exp(log_rate))

    return Problem(from_zeros(15, ()), loss, 1600, 3e-3, 1e-3, (X, counts * 1.0), 32)


def hinge() -> Problem:
    X, y = regression_data(4, 40, 10)

    def loss(params: Arrays, X: Any, sign: Any) -> Any:
        return jax.nn.relu(1 - sign * (X @ params[0])).mean() + 1e-4 * params[0] @ params[0]

    return Problem(from_zeros(40), loss, 2000, 0.01, 0.03, (X, np.sign(y)), 8)


def median_regression() -> Problem:
    """Absolute errors, noise with heavy tails, and weights in the hundreds."""
    X, y = regression_data(5, 12, 4)
    y = 300 * (y + 0.2 * np.random.default_rng(0).standard_t(2, len(y)))

    def loss(params: Arrays, X: Any, y: Any) -> Any:
        return jnp.abs(X @ params[0] - y).mean()

    return Problem(from_zeros(12), loss, 1600, 3, 3, (X, y), 16)


def rare_features() -> Problem:
    """Logistic regression on counts, of which most are nearly always zero."""
    rng = np.random.default_rng(0)
    X = rng.poisson(3 / np.arange(1, 301), (4000, 300)).astype("f4")
    sign = np.sign(X @ rng.normal(size=300) + rng.logistic(size=4000)).astype("f4")

    def loss(params: Arrays, X: Any, sign: Any) -> Any:
        return jax.nn.softplus(-sign * (X @ params[0])).mean()

    start, held = from_zeros(300, dtype="f4"), (X[3000:], sign[3000:])
    return Problem(start, loss, 1200, 0.01, 0.1, (X[:3000], sign[:3000]), 32, held)


def gaussian_mixture() -> Problem:
    points = 10 * datasets.make_blobs(1500, 4, centers=4, random_state=0)[0]

    def start(rng: np.random.Generator) -> Arrays:
        return [points[rng.choice(1500, 8)], np.full((8, 4), np.log(points.std())), np.zeros(8)]

    def loss(params: Arrays, points: Any) -> Any:
        means, log_widths, logits = params
        densities = jax.scipy.stats.norm.logpdf(points[:, None], means, jnp.exp(log_widths))
        return -jax.nn.logsumexp(densities.sum(2) + jax.nn.log_softmax(logits), 1).mean()

    return Problem(start, loss, 1600, 0.1, 0.03, (points,), 32)


def tensor_completion() -> Problem:
    rng = np.random.default_rng(0)
    factors, places = rng.normal(size=(3, 25, 3)), rng.integers(25, size=(5000, 3))

    def predict(factors: Any, places: Any) -> Any:
        a, b, c = (factor[index] for factor, index in zip(factors, places.T, strict=True))
        return (a * b * c).sum(1)

    def loss(params: Arrays, places: Any, values: Any) -> Any:
        return jnp.mean((predict(params, places) - values) ** 2)

    data = places, predict(factors, places) + rng.normal(0, 0.1, 5000)
    return Problem(lambda r: list(r.normal(0, 0.2, (3, 25, 5))), loss, 1600, 0.01, 0.03, data, 64)
