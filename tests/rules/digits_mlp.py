"""A hand-written MLP on scikit-learn's digits."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


def load_data():
    X, y = load_digits(return_X_y=True)
    return train_test_split((X / 16).astype(np.float32), y, stratify=y, random_state=0)


def new_model(hidden=64):
    rng = np.random.default_rng(0)
    w1 = rng.normal(0, (2 / 64) ** 0.5, (64, hidden))
    w2 = rng.normal(0, hidden**-0.5, (hidden, 10))
    return [array.astype(np.float32) for array in (w1, np.zeros(hidden), w2, np.zeros(10))]


def forward(params, X):
    w1, b1, w2, b2 = params
    hidden = np.maximum(X @ w1 + b1, 0)
    return hidden, hidden @ w2 + b2


def loss_and_grads(params, X, y):
    hidden, scores = forward(params, X)
    scores -= scores.max(axis=1, keepdims=True)
    log_p = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    error = (np.exp(log_p) - np.eye(10, dtype=X.dtype)[y]) / len(y)
    back = (error @ params[2].T) * (hidden > 0)
    grads = [X.T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0)]
    return -log_p[np.arange(len(y)), y].mean(), grads
