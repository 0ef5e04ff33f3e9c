"""Our own plain transcription of docs/yellowfin.md. No outside implementation of it exists."""

import numpy as np


def iterates(x, gradient, steps, lr=1.0, decay=0.999, window_width=20, max_momentum=0.96,
             precondition=True):  # fmt: skip
    """`gradient(k, x)` is never zero, `lr` may be a schedule, and the reach meets no limit."""
    x = anchor = np.array(x, float)
    m = velocity = squares = 0 * x
    a = U = r = peak = C = D = 0.0
    G, norms, averages = 1.0, [], np.zeros(4)
    for k in range(1, steps + 1):
        g, rate = gradient(k, x), lr(k - 1) if callable(lr) else lr
        p = np.sqrt(squares + g**2 + 1e-308) if precondition else np.ones_like(g)
        p = p / p.mean()
        n, speed = np.sqrt(np.sum(g**2 / p)), np.sqrt(np.sum(p * velocity**2))
        is_unchanged, peak = np.sum((g - m) ** 2 / p) < 1e-3 * n**2, max(peak, rate)
        share = min(1, rate / peak / max(a, 1e-9) ** 5)
        a += ((-g @ velocity / (n * speed) if k > 1 else 0) - a) / 4
        if k > 1 and n > U:
            g, n = g * U / n, U

        rise, lately = (max(1, n / max(norms)), min(norms[-2:])) if norms else (1, 0)
        w = (1 - decay) / (1 - decay ** max(1, k - 1))
        norms = [*norms, n][-window_width:] if k > 2 else [n]
        averages += w * (np.array([np.log(min(norms)), np.log(max(norms)), n, n**2]) - averages)
        C = (1 - w) * (C + w * np.sum((g - m) ** 2 / p))
        m = m + w * (g - m)
        D += w * (averages[2] / averages[3] - D)
        H = max(np.exp(averages[1]), np.sqrt(averages[3]))
        L = max(np.exp(averages[0]), H * (1 - max_momentum**0.5) / (1 + max_momentum**0.5))

        # The paper minimises μD² + α²C, with α = u²/L², so its u solves a cubic.
        roots = np.roots([2 * C / (D * L**2) ** 2, 0, 1, -1])
        u = roots[np.argmin(abs(roots.imag))].real
        u = min(max(u, 1 - max_momentum**0.5), 2 * L / (L + H))
        mu = (1 - u) ** 2

        kappa, rho = k / (k + 1.5), max(a, 0) ** 5 * min(0.2, 100 / k)
        if k == 1:
            size = np.mean(p * abs(x))
            r = 1e-3 * np.sqrt(x.size) * (min(size, rate) if size else 1e-4 * rate)
        elif k <= 30 and is_unchanged:
            r = 4 * r
        else:
            r = max(kappa * r, np.sqrt(np.sum(p * (x - anchor) ** 2)))
        anchor = kappa * anchor + (1 - kappa) * x
        squares = (1 - rho) * kappa**2 * (squares + g**2)
        fresh = (kappa * U) ** 2 + n**2
        G = max(1, np.sqrt(fresh / ((1 - rho) * (rise * kappa * U / G) ** 2 + (share * n) ** 2)))
        U = max(np.sqrt(fresh), 1.2 * (1 - mu) * L / (3 * u**2))

        alpha = rate / peak * 1.2 * (1 - mu) * G * r / max(U, lately * np.sqrt(k) / 2)
        velocity = mu * velocity - alpha * g / p
        yield (x := x + velocity)
