"""What the docs say of `l1`, `bounds` and `project`, in plain NumPy."""

import numpy as np

from arrayopt._policy.reach import reach_of


def bounded(policy, x):
    return np.clip(x, *policy.bounds) if policy.bounds else x


def projected(policy, x):
    return policy.project(x) if policy.project else x


def free_part(policy, x, g):
    is_blocked = (bounded(policy, x - np.sign(g)) - x) * g >= 0
    return np.where(is_blocked | (np.asarray(policy.lr_scale) == 0), 0, g)


def clipped(g, norm, limit):
    """`norm` is that of the free part, and so does not limit the other entries."""
    return np.clip(g * (limit / norm if norm > limit else 1), -limit, limit)


def slope_for_rule(policy, x, g):
    g = np.where(x == 0, g - np.clip(g, -policy.l1, policy.l1), g + policy.l1 * np.sign(x))
    is_uneven = np.ndim(policy.lr_scale) or np.ndim(policy.x_scale) or not policy.is_isotropic
    maps = policy.project and is_uneven
    if maps or reach_of(policy.rule, policy).needs_whole_arrays:
        g = free_part(policy, x, g)
    if not (maps and g.any()):
        return g
    ratios = [np.linalg.norm(x.ravel(), p) / np.linalg.norm(g.ravel(), p) for p in (2, 8)]
    rate = min(ratios) / 8 or 1e-6 / np.linalg.norm(g)
    held = projected(policy, bounded(policy, tried := x - rate * g))
    is_inside = np.linalg.norm(x - held) <= 2.5 * rate * np.linalg.norm(g)
    return np.where(held == tried, g, (x - held) / rate) if is_inside else g


def held(policy, x, slope, new):
    """Where a step from x to `new` ends."""
    if np.any(policy.l1):
        new = np.where(new * np.where(x == 0, -slope, x) > 0, new, 0)
    return projected(policy, bounded(policy, new))
