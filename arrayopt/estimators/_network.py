"""The maths of a multi-layer perceptron, for any array library whose arrays can be changed."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._arrays.types import Array, Namespace


class Activation(NamedTuple):
    function: Callable[[Namespace, Array], Array]
    slope: Callable[[Namespace, Array], Array]
    """From the function's value."""


def _logistic(xp: Namespace, z: Array) -> Array:
    return xp.exp(-xp.logaddexp(xp.zeros_like(z), -z))


def _log_softmax(xp: Namespace, z: Array) -> Array:
    z = z - xp.max(z, axis=1, keepdims=True)
    return z - xp.log(xp.sum(xp.exp(z), axis=1, keepdims=True))


ACTIVATIONS = {
    "identity": Activation(lambda xp, z: z, lambda xp, a: 1.0),
    "logistic": Activation(lambda xp, z: 0.5 + 0.5 * xp.tanh(0.5 * z), lambda xp, a: a * (1 - a)),
    "tanh": Activation(lambda xp, z: xp.tanh(z), lambda xp, a: 1 - a * a),
    "relu": Activation(
        lambda xp, z: xp.maximum(z, xp.zeros_like(z[:1, :])),
        lambda xp, a: xp.astype(a > 0, a.dtype),
    ),
}


def output(xp: Namespace, kind: str, scores: Array) -> Array:
    if kind == "softmax":
        return xp.exp(_log_softmax(xp, scores))
    return _logistic(xp, scores) if kind == "logistic" else scores


def _losses_and_errors(
    xp: Namespace, kind: str, scores: Array, targets: Array
) -> tuple[Array, Array]:
    """For each sample and output: the loss, and its slope in the score."""
    if kind == "softmax":
        log_p = _log_softmax(xp, scores)
        return -targets * log_p, xp.exp(log_p) - targets
    if kind == "logistic":
        softplus = xp.logaddexp(xp.zeros_like(scores), scores)
        return softplus - targets * scores, xp.exp(scores - softplus) - targets
    errors = scores - targets
    return errors * errors / 2, errors


def initial_layers(
    units: list[int], activation: str, rng: np.random.RandomState
) -> dict[str, list[Array]]:
    """Glorot's uniform start, drawn in scikit-learn's order."""
    layers: dict[str, list[Array]] = {"coefs": [], "intercepts": []}
    for fan_in, fan_out in itertools.pairwise(units):
        bound = ((2 if activation == "logistic" else 6) / (fan_in + fan_out)) ** 0.5
        layers["coefs"].append(rng.uniform(-bound, bound, (fan_in, fan_out)))
        layers["intercepts"].append(rng.uniform(-bound, bound, fan_out))
    return layers


class Network(NamedTuple):
    xp: Namespace
    coefs: list[Array]
    intercepts: list[Array]
    hidden: Activation
    kind: str
    """The output activation."""

    def forward(self, X: Any) -> list[Array]:
        """The input of each layer, and then the scores."""
        values = [X]
        for i, (coef, intercept) in enumerate(zip(self.coefs, self.intercepts, strict=True), 1):
            z = (coef.T @ values[-1].T).T  # OpenBLAS is quicker this way round
            z += intercept
            values.append(z if i == len(self.coefs) else self.hidden.function(self.xp, z))
        return values

    def loss_and_grads(
        self,
        X: Any,
        targets: Array,
        weights: Array | None,
        total: float,
        alpha: float,
        decay: float,
    ) -> tuple[float, dict[str, list[Array]]]:
        """The penalised loss of a batch over its weight `total`, and the slope of that.

        The penalty's part in the slope is `decay` times the coefficients.
        """
        xp, (*inputs, scores) = self.xp, self.forward(X)
        losses, delta = _losses_and_errors(xp, self.kind, scores, targets)
        if weights is not None:
            losses, delta = losses * weights, delta * weights
        # As in scikit-learn, a regression reports the mean over its outputs but follows their sum.
        loss = xp.sum(losses) / (targets.shape[1] if self.kind == "identity" else 1)
        delta /= total
        coef_grads, intercept_grads = [], []
        for i in reversed(range(len(inputs))):
            coef, grad = self.coefs[i], inputs[i].T @ delta
            if alpha:
                flat = xp.reshape(coef, (-1,))
                loss = loss + alpha / 2 * (flat @ flat)
            if decay:
                grad += decay * coef
            coef_grads.append(grad)
            intercept_grads.append(xp.sum(delta, axis=0))
            if i:
                delta = (coef @ delta.T).T
                delta *= self.hidden.slope(xp, inputs[i])
        return float(loss) / total, {"coefs": coef_grads[::-1], "intercepts": intercept_grads[::-1]}
