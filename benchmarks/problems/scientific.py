"""Jobs with exact gradients, for the solvers. Each gives a function, a start and its bounds."""

import itertools
from typing import Any

import numpy as np
import scipy.fft
import scipy.special


def deconvolution() -> tuple[Any, Any, Any]:
    """A blurred and noisy field of stars, which cannot be negative."""
    rng, side = np.random.default_rng(0), 256
    truth = rng.exponential(1, (side, side)) * (rng.random((side, side)) < 0.01)
    squares = np.fft.fftfreq(side)[:, None] ** 2 + np.fft.rfftfreq(side) ** 2
    transfer = np.exp(-2 * np.pi**2 * 1.5**2 * squares)

    def blur(image: Any) -> Any:
        return scipy.fft.irfft2(scipy.fft.rfft2(image.reshape(side, side)) * transfer).ravel()

    data = blur(truth) + rng.normal(0, 0.002, side**2)

    def fun(x: Any) -> tuple[float, Any]:
        residual = blur(x) - data
        return residual @ residual / 2, blur(residual)

    return fun, np.zeros(side**2), (0, None)


def likelihood() -> tuple[Any, Any, Any]:
    """Players' strengths from who won each match (Bradley and Terry), with a normal prior."""
    rng, players, matches = np.random.default_rng(0), 20_000, 100_000
    strength, activity = rng.standard_normal(players), rng.lognormal(0, 1.2, players)
    first, second = rng.choice(players, (2, matches), p=activity / activity.sum())
    has_won = rng.random(matches) < scipy.special.expit(strength[first] - strength[second])
    winner, loser = np.where(has_won, first, second), np.where(has_won, second, first)

    def fun(x: Any) -> tuple[float, Any]:
        odds = np.exp(x[loser] - x[winner])
        upset = odds / (1 + odds)
        slope = np.bincount(loser, upset, players) - np.bincount(winner, upset, players)
        return np.log1p(odds).sum() + x @ x / 2, slope + x

    return fun, np.zeros(players), None


def cluster() -> tuple[Any, Any, Any]:
    """108 Lennard-Jones atoms, shaken out of a face-centred cubic lattice."""
    cells = np.array(list(itertools.product(range(6), repeat=3)))
    start = cells[cells.sum(axis=1) % 2 == 0] * 0.8
    start = start + np.random.default_rng(0).normal(0, 0.05, start.shape)

    def fun(x: Any) -> tuple[float, Any]:
        atoms = x.reshape(-1, 3)
        sizes = np.sum(atoms**2, axis=1)
        squares = sizes[:, None] + sizes - 2 * atoms @ atoms.T
        np.fill_diagonal(squares, np.inf)
        sixth = (inverse := 1 / squares) * inverse * inverse
        pull = (24 - 48 * sixth) * sixth * inverse
        forces = pull.sum(axis=1)[:, None] * atoms - pull @ atoms
        return 2 * np.sum(sixth * (sixth - 1)), forces.ravel()

    return fun, start.ravel(), None


def lasso(rows: int, columns: int) -> tuple[Any, Any, float]:
    """Correlated columns, of which a twentieth matter; the targets; and the weight of L1."""
    rng = np.random.default_rng(0)
    A = rng.standard_normal((rows, columns))
    A += 0.7 * np.roll(A, 1, axis=1)
    b = A @ (rng.standard_normal(columns) * (rng.random(columns) < 0.05))
    b += 0.1 * rng.standard_normal(rows)
    return A, b, 0.02 * float(abs(A.T @ b).max())


JOBS = {"deconvolution": deconvolution, "likelihood": likelihood, "Lennard-Jones": cluster}
