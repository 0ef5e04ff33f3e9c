"""Small neural networks, on minibatches."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from sklearn import datasets

from .problem import Arrays, Problem


def layers(*widths: int, dtype: str = "f8") -> Callable[[np.random.Generator], Arrays]:
    def start(rng: np.random.Generator) -> Arrays:
        pairs = [(rng.normal(0, n**-0.5, (n, m)), np.zeros(m)) for n, m in pairwise(widths)]
        return [array.astype(dtype) for pair in pairs for array in pair]

    return start


def forward(params: Arrays, h: Any, activation: Callable[[Any], Any] = jax.nn.relu) -> Any:
    for W, b in zip(params[:-2:2], params[1:-2:2], strict=True):
        h = activation(h @ W + b)
    return h @ params[-2] + params[-1]


def cross_entropy(logits: Any, labels: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def classifier_loss(params: Arrays, X: Any, y: Any) -> Any:
    return cross_entropy(forward(params, X), y)


def digits(dtype: str = "f8") -> tuple[np.ndarray, np.ndarray]:
    X, y = datasets.load_digits(return_X_y=True)
    return (X / 16).astype(dtype), y


def markov_text(length: int, symbols: int = 16) -> np.ndarray:
    """Sequences in which each symbol depends on the two before it."""
    rng = np.random.default_rng(0)
    table = rng.dirichlet(np.full(symbols, 0.1), (symbols, symbols)).cumsum(-1)
    text = rng.integers(symbols, size=(1000, length))
    for i in range(2, length):
        text[:, i] = (table[text[:, i - 2], text[:, i - 1]] > rng.random((1000, 1))).argmax(1)
    return text


def deep_classifier() -> Problem:
    return Problem(layers(64, 32, 32, 32, 32, 10), classifier_loss, 1600, 3e-3, 0.03, digits(), 32)


def autoencoder() -> Problem:
    def loss(params: Arrays, X: Any) -> Any:
        return jnp.mean((forward(params, X, jnp.tanh) - X) ** 2)

    return Problem(layers(64, 32, 8, 32, 64), loss, 2000, 3e-3, 1, digits()[:1], 32)


def raw_regressor() -> Problem:
    """Targets in the hundreds, from a network that starts near 1."""
    X, y = datasets.make_friedman1(2000, noise=0.5, random_state=0)

    def loss(params: Arrays, X: Any, y: Any) -> Any:
        return jnp.mean((forward(params, X)[:, 0] - y) ** 2)

    return Problem(layers(10, 64, 1), loss, 2000, 0.1, 1e-4, (X, 20 * y), 32)


def word_vectors() -> Problem:
    """Each batch touches few rows, and words are as uneven as in real text."""
    rng = np.random.default_rng(0)
    words = np.minimum(rng.zipf(1.3, 6000), 200) - 1
    logits = rng.normal(size=(200, 4))[words] @ rng.normal(size=(4, 50))
    contexts = (logits + rng.gumbel(size=logits.shape)).argmax(1)

    def start(rng: np.random.Generator) -> Arrays:
        return [rng.normal(0, 0.05, (200, 8)), rng.normal(0, 0.05, (8, 50))]

    def loss(params: Arrays, words: Any, contexts: Any) -> Any:
        return cross_entropy(params[0][words] @ params[1], contexts)

    return Problem(start, loss, 1600, 0.01, 0.1, (words, contexts), 64)


def wide_classifier() -> Problem:
    """125,000 float32 parameters, scored on digits that it does not train on."""
    X, y = digits("f4")
    noisy = np.tile(X[:1300], (8, 1)) + np.random.default_rng(0).normal(0, 0.3, (10400, 64))
    data = noisy.astype("f4"), np.tile(y[:1300], 8)
    start = layers(64, 320, 320, 10, dtype="f4")
    return Problem(start, classifier_loss, 800, 1e-3, 0.03, data, 32, (X[1300:], y[1300:]))


def convolutional() -> Problem:
    X, y = digits("f4")
    windows = np.lib.stride_tricks.sliding_window_view(X.reshape(-1, 8, 8), (4, 4), (1, 2))
    patches = windows[:, ::2, ::2].reshape(-1, 9, 16)

    def start(rng: np.random.Generator) -> Arrays:
        return layers(16, 12, dtype="f4")(rng) + layers(108, 24, 10, dtype="f4")(rng)

    def loss(params: Arrays, patches: Any, y: Any) -> Any:
        features = jax.nn.gelu(forward(params[:2], patches)).reshape(-1, 108)
        return classifier_loss(params[2:], features, y)

    return Problem(start, loss, 1200, 0.01, 0.1, (patches, y), 32)


def gated_recurrent(width: int = 32) -> Problem:
    """A GRU in float32, scored on sequences that it does not train on."""
    text = markov_text(12)

    def start(rng: np.random.Generator) -> Arrays:
        shapes = (16, 3 * width), (width, 3 * width), (width, 16)
        return [rng.uniform(-0.2, 0.2, shape).astype("f4") for shape in shapes]

    def loss(params: Arrays, text: Any) -> Any:
        embedding, recurrent, head = params

        def cell(h: Any, inputs: Any) -> tuple[Any, Any]:
            (xr, xz, xn), (hr, hz, hn) = jnp.split(inputs, 3, 1), jnp.split(h @ recurrent, 3, 1)
            keep = jax.nn.sigmoid(xz + hz)
            h = keep * h + (1 - keep) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
            return h, h

        first = jnp.zeros((len(text), width), "f4")
        states = jax.lax.scan(cell, first, embedding[text.T[:-1]])[1]
        return cross_entropy(states @ head, text.T[1:])

    return Problem(start, loss, 1000, 0.01, 0.3, (text[:800],), 16, (text[800:],))


def long_short_term(width: int = 48) -> Problem:
    """An LSTM in float32 that reads a digit row by row."""
    X, y = digits("f4")

    def start(rng: np.random.Generator) -> Arrays:
        return layers(8 + width, 4 * width, dtype="f4")(rng) + layers(width, 10, dtype="f4")(rng)

    def loss(params: Arrays, images: Any, y: Any) -> Any:
        def cell(carried: tuple[Any, Any], row: Any) -> tuple[Any, None]:
            h, memory = carried
            new, *gates = jnp.split(forward(params[:2], jnp.hstack([row, h])), 4, 1)
            write, keep, read = map(jax.nn.sigmoid, gates)
            memory = keep * memory + write * jnp.tanh(new)
            return (read * jnp.tanh(memory), memory), None

        first = jnp.zeros((len(y), width), "f4")
        (h, _), _ = jax.lax.scan(cell, (first, first), images.swapaxes(0, 1))
        return classifier_loss(params[2:], h, y)

    return Problem(start, loss, 1000, 0.01, 0.1, (X.reshape(-1, 8, 8), y), 16)


def residual(width: int = 32, blocks: int = 4) -> Problem:
    """A regressor with normalised residual blocks, scored on rows that it does not train on."""
    X, y = datasets.make_friedman1(6000, noise=0.3, random_state=1)
    X, y = X - 0.5, (y - y.mean()) / y.std()

    def loss(params: Arrays, X: Any, y: Any) -> Any:
        h = forward(params[:2], X)
        for i in range(2, 2 + 4 * blocks, 4):
            h += forward(params[i : i + 4], jax.nn.standardize(h))
        return jnp.mean((forward(params[-2:], h)[:, 0] - y) ** 2)

    start = layers(10, *[width] * (2 * blocks + 1), 1)
    return Problem(start, loss, 1600, 3e-3, 3e-3, (X[:5000], y[:5000]), 32, (X[5000:], y[5000:]))


def variational_autoencoder(codes: int = 6) -> Problem:
    """Each image comes with four draws of its code's noise."""
    X = np.tile(digits()[0], (4, 1))
    noise = np.random.default_rng(0).normal(size=(len(X), codes))

    def loss(params: Arrays, X: Any, noise: Any) -> Any:
        mean, log_width = jnp.split(forward(params[:4], X), 2, 1)
        logits = forward(params[4:], mean + jnp.exp(log_width) * noise)
        divergence = (mean**2 + jnp.exp(2 * log_width) - 1) / 2 - log_width
        return ((jax.nn.softplus(logits) - X * logits).sum() + divergence.sum()) / len(X)

    def start(rng: np.random.Generator) -> Arrays:
        return layers(64, 48, 2 * codes)(rng) + layers(codes, 48, 64)(rng)

    return Problem(start, loss, 1600, 3e-3, 0.01, (X, noise), 32)


def transformer(width: int = 32, length: int = 8) -> Problem:
    """One block with two heads, in float32."""

    def start(rng: np.random.Generator) -> Arrays:
        shapes = [(16, width), (length, width), (width, 3 * width), (width, width)]
        shapes += [(width, 2 * width), (2 * width, width), (width, 16)]
        return [rng.normal(0, 0.02, shape).astype("f4") for shape in shapes]

    def loss(params: Arrays, text: Any) -> Any:
        tokens, positions, qkv, mix, up, down, head = params
        h = tokens[text[:, :-1]] + positions
        heads = (jax.nn.standardize(h) @ qkv).reshape(len(text), length, 6, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, 2), is_causal=True)
        h += attended.reshape(h.shape) @ mix
        h += jax.nn.gelu(jax.nn.standardize(h) @ up) @ down
        return cross_entropy(jax.nn.standardize(h) @ head, text[:, 1:])

    return Problem(start, loss, 1000, 0.01, 0.1, (markov_text(length + 1),), 16)


def image_fit() -> Problem:
    """A network from a pixel's place to its brightness."""
    places = np.random.default_rng(0).uniform(-1, 1, (2000, 2))
    brightness = np.sin(5 * places[:, 0] * places[:, 1]) + np.cos(6 * np.hypot(*places.T))

    def loss(params: Arrays, places: Any, brightness: Any) -> Any:
        return jnp.mean((forward(params, places, jnp.tanh)[:, 0] - brightness) ** 2)

    return Problem(layers(2, 32, 32, 1), loss, 2000, 0.01, 0.03, (places, brightness), 64)
