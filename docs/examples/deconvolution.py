"""Recover a few sharp lines from a blurred and noisy spectrum.

No line can be negative, so the spectrum has a bound. Most channels are empty, so it has an L1
penalty, which leaves them at exactly zero.
"""

import numpy as np

import arrayopt as ao

channels = np.arange(200)
truth = np.zeros(200)
truth[[25, 62, 71, 110, 150, 159, 180]] = 0.7, 1.0, 0.6, 0.35, 0.5, 0.85, 0.25
blur = np.exp(-0.5 * ((channels[:, None] - channels) / 4) ** 2)
data = blur @ truth + np.random.default_rng(0).normal(scale=0.02, size=200)


def loss_and_grad(x):
    residual = blur @ x - data
    return residual @ residual / 2, blur.T @ residual


policy = ao.YellowFin(bounds=(0, None), l1=0.2)
result = ao.minimize(loss_and_grad, np.zeros(200), policy, jac=True)
print(f"{np.count_nonzero(result.x)} of 200 channels are not zero. {result.message}")
