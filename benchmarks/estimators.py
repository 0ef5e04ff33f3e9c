"""Milliseconds for `MLPClassifier.fit`: 784-256-10, float32, 5 epochs of 6,000 samples."""

import warnings
from functools import partial

import numpy as np
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning

from arrayopt import estimators

from .timing import print_header, print_row, race, random_arrays


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    X, mixing = random_arrays([(6000, 784), (784, 10)], 0)
    y = np.argmax(X @ mixing, axis=1)
    print_header("batch", "arrayopt", "scikit-learn", "ratio")
    for batch in (32, 200):
        settings = {
            "hidden_layer_sizes": 256,
            "batch_size": batch,
            "max_iter": 5,
            "random_state": 0,
        }
        fits = {
            module.__name__: partial(module.MLPClassifier(**settings).fit, X, y)
            for module in (estimators, neural_network)
        }
        ours, theirs = race(fits, rounds=5).values()
        print_row(batch, ours / 1e3, theirs / 1e3, theirs / ours)
