"""Train a small network to tell two spirals apart, with Adadelta, Padam and YellowFin."""

import numpy as np

import arrayopt as ao

rng = np.random.default_rng(0)


def spirals(count):
    label, radius = rng.integers(2, size=count), rng.uniform(0.3, 2.5, count)
    angle = 2.5 * radius + np.pi * label + rng.normal(0, 0.2, count)
    return radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], axis=1), label


def forward(params, X):
    hidden = np.tanh(X @ params["w1"] + params["b1"])
    return hidden, hidden @ params["w2"]


def gradients(params, X, y):
    hidden, score = forward(params, X)
    error = (0.5 + 0.5 * np.tanh(score / 2) - y) / len(y)
    back = np.outer(error, params["w2"]) * (1 - hidden**2)
    return {"w1": X.T @ back, "b1": back.sum(axis=0), "w2": hidden.T @ error}


X_test, y_test = spirals(1000)
for policy in (ao.Adadelta(), ao.Padam(lr=0.1), ao.YellowFin()):
    params = {"w1": rng.normal(size=(2, 32)), "b1": rng.normal(size=32), "w2": np.zeros(32)}
    opt = ao.Optimizer(policy)
    for _ in range(4000):
        opt.step(params, gradients(params, *spirals(64)))
    accuracy = np.mean((forward(params, X_test)[1] > 0) == y_test)
    print(f"{type(policy).__name__:10} held-out accuracy {accuracy:.1%}")
