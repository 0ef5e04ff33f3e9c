"""Recover a complex object, and the detector's background, from coded diffraction patterns.

The object cannot amplify light, so a projection keeps its modulus at most 1. The background is
real and cannot be negative, so it has a bound.
"""

import numpy as np

import arrayopt as ao

SIZE, PATTERNS, STEPS = 32, 24, 1000
rng = np.random.default_rng(0)
u, v = np.meshgrid(*[np.linspace(-1, 1, SIZE)] * 2)
true_object = np.minimum(1, 0.4 + u**2 + v**2) * np.exp(1.5j * np.sin(3 * u) * np.cos(2 * v))
true_background = np.maximum(0, 0.3 - 0.4 * (u**2 + v**2))
masks = np.exp(2j * np.pi * rng.random((PATTERNS, SIZE, SIZE))).astype(np.complex64)


def far_field(obj):
    return np.fft.fft2(masks * obj, norm="ortho")


measured = np.sqrt(np.abs(far_field(true_object)) ** 2 + true_background).astype(np.float32)


def gradients(params):
    """Of Σ(amplitude − measured)². That of a complex number is dL/dre + i·dL/dim."""
    field = far_field(params["object"])
    by_intensity = 1 - measured / np.sqrt(np.abs(field) ** 2 + params["background"] + 1e-9)
    back = masks.conj() * np.fft.ifft2(2 * by_intensity * field, norm="ortho")
    return {"object": back.sum(axis=0), "background": by_intensity.sum(axis=0)}


def into_unit_disc(obj):
    return obj / np.maximum(1, np.abs(obj))


params = {
    "object": np.full((SIZE, SIZE), 0.5, np.complex64),
    "background": np.zeros((SIZE, SIZE), np.float32),
}
groups = {
    "object": {"project": into_unit_disc},
    "background": {"bounds": (0, None), "lr_scale": 0.1},
}
opt = ao.Optimizer(ao.Adam(lr=ao.schedules.Cosine(0.05, STEPS), groups=groups))
for _ in range(STEPS):
    opt.step(params, gradients(params))

# Intensities cannot show the overall phase.
aligned = params["object"] * np.exp(1j * np.angle(np.vdot(params["object"], true_object)))
object_error = np.abs(aligned - true_object).max()
background_error = np.abs(params["background"] - true_background).max()
print(f"largest error: object {object_error:.1e}, background {background_error:.1e}")
