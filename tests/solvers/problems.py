"""Functions for the solvers' tests. Each returns the loss and its gradient."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import arrayopt as ao

both_solvers = pytest.mark.parametrize("solver", [ao.LBFGS, ao.FISTA])

rng = np.random.default_rng(0)
A = rng.standard_normal((40, 12)) * np.geomspace(1, 5, 12)
b = A @ np.where(np.arange(12) % 3, 0, rng.standard_normal(12)) + rng.standard_normal(40)
LEAST_SQUARES = np.linalg.lstsq(A, b)[0]


def least_squares(x):
    residual = A @ x - b
    return residual @ residual / 2, A.T @ residual


def rosenbrock(x):
    return rosen(x), rosen_der(x)


def solve(fun, x0, policy, **arguments):
    return ao.minimize(fun, x0, policy, jac=True, **arguments)


def recording(fun, points):
    def recorded(x):
        points.append(x.copy())
        return fun(x)

    return recorded
