"""Problems with exact gradients."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .fits import from_zeros
from .problem import Arrays, Problem


def decay_curve() -> Problem:
    """Two exponentials, with amplitudes in the hundreds and rates below 1."""
    times = np.linspace(0, 10, 60)

    def curve(amplitudes: Any, rates: Any) -> Any:
        return amplitudes @ jnp.exp(-jnp.outer(rates, times))

    counts = np.asarray(curve(np.array([300.0, 80]), np.array([0.9, 0.15])))

    def start(rng: np.random.Generator) -> Arrays:
        return [rng.uniform(80, 120, 2), rng.uniform([0.5, 0.05], [1.5, 0.1])]

    return Problem(start, lambda p: jnp.mean((curve(*p) - counts) ** 2), 3000, 0.1, 1e-5)


def deconvolution() -> Problem:
    """A blurred signal of the order of 1e-4."""
    places = np.arange(100)
    blur = np.exp(-((places - places[:, None]) ** 2) / 8) / 5
    seen = blur @ np.random.default_rng(0).exponential(1e-4, 100) * 1e4

    def loss(params: Arrays) -> Any:
        return jnp.sum((1e4 * blur @ params[0] - seen) ** 2)

    return Problem(from_zeros(100), loss, 2000, 1e-5, 3e-9)


def valley() -> Problem:
    """Rosenbrock's function in ten dimensions."""

    def loss(params: Arrays) -> Any:
        [x] = params
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return Problem(lambda rng: [rng.uniform(-0.5, 0.5, 10)], loss, 3000, 0.03, 3e-4)


def wood() -> Problem:
    """Wood's function, whose way down passes a saddle."""

    def loss(params: Arrays) -> Any:
        a, b, c, d = params[0]
        valleys = 100 * (b - a * a) ** 2 + (1 - a) ** 2 + 90 * (d - c * c) ** 2 + (1 - c) ** 2
        return valleys + 10 * (b + d - 2) ** 2 + (b - d) ** 2 / 10

    return Problem(lambda rng: [rng.normal([-3, -1, -3, -1], 0.01)], loss, 3000, 0.3, 3e-5)


def powell() -> Problem:
    """Powell's function, whose Hessian is singular at the minimum."""

    def loss(params: Arrays) -> Any:
        a, b, c, d = params[0]
        return (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4

    return Problem(lambda rng: [rng.normal([3, -1, 0, 1], 0.1)], loss, 3000, 0.1, 1e-3)


def map_from_distances() -> Problem:
    """Places 30 towns, in metres, from the distances between them."""
    first, second = np.triu_indices(30, 1)

    def distances(places: Any) -> Any:
        return jnp.linalg.norm(places[first] - places[second], axis=1)

    known = np.asarray(distances(np.random.default_rng(100).normal(0, 5e4, (30, 3))))

    def loss(params: Arrays) -> Any:
        return jnp.mean((distances(params[0]) / known - 1) ** 2)

    return Problem(lambda rng: [rng.normal(0, 1e3, (30, 3))], loss, 1000, 1e3, 1e9)


def membrane() -> Problem:
    """A loaded membrane on a grid of 24 by 24, from the residual of Poisson's equation."""
    load = np.random.default_rng(0).random((24, 24))

    def loss(params: Arrays) -> Any:
        u = jnp.pad(params[0], 1)
        pull = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return jnp.mean((pull + load) ** 2)

    return Problem(from_zeros((24, 24)), loss, 3000, 0.1, 10)
