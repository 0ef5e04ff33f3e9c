"""Small functions for the loop's tests. Each returns the loss and its gradient."""

import numpy as np

import arrayopt as ao

rng = np.random.default_rng(0)
X = rng.standard_normal((50, 3))
y = X @ [1, -2, 3] + 0.1 * rng.standard_normal(50)


def bowl(x):
    return np.sum((x - 3) ** 2), 2 * (x - 3)


def regression(w, X, y):
    residual = X @ w - y
    return np.mean(residual**2), 2 * X.T @ residual / len(y)


def to_rows(x, rows):
    """Its minimum is the mean of the rows."""
    return np.mean((x - rows) ** 2) / 2, x - np.mean(rows)


def minimize(fun, x0, policy=None, **arguments):
    """With Adam unless told otherwise, as it takes every step that it is allowed."""
    policy = policy or (None if "optimizer" in arguments else ao.Adam())
    with np.errstate(all="ignore"):
        return ao.minimize(fun, x0, policy, jac=True, **arguments)


def in_order(*data, batch_size=1, epochs=1):
    data = (np.asarray(each, float) for each in data)
    return ao.minibatches(*data, batch_size=batch_size, epochs=epochs, shuffle=False)
