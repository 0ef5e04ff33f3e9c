"""L-BFGS and FISTA. First, microseconds an iteration outside the function, over 60 iterations with
their set-up, on a quadratic in float64. Then milliseconds until the loss is within 1e-8 of the
least, as a share of its whole fall, and milliseconds until each stops with its defaults."""

import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax
import scipy.optimize
import torch

import arrayopt as ao

from .problems.scientific import JOBS, lasso
from .timing import print_header, print_row, race

ITERATIONS = 60
Function = Callable[[Any], tuple[Any, Any]]


def ours(fun: Function, x0: Any, bounds: Any, **limits: Any) -> Any:
    return ao.minimize(fun, x0, ao.LBFGS(bounds=bounds), jac=True, **limits)


def with_scipy(fun: Function, x0: Any, bounds: Any, callback: Any = None, **options: Any) -> Any:
    box = bounds and scipy.optimize.Bounds(bounds[0], bounds[1] or np.inf)
    return scipy.optimize.minimize(
        fun, x0, jac=True, method="L-BFGS-B", bounds=box, callback=callback, options=options
    )


def noting(losses: list[float]) -> Callable[[Any], None]:
    return lambda intermediate_result: losses.append(intermediate_result.fun)


class Quadratic:
    """It adds up its own time, and is too ill-conditioned to be solved within the iterations."""

    def __init__(self, size: int) -> None:
        rng = np.random.default_rng(0)
        self.curvature, self.centre = np.geomspace(1e-4, 1, size), rng.standard_normal(size)
        self.seconds = 0.0

    def __call__(self, x: Any) -> tuple[float, Any]:
        start = time.perf_counter()
        g = self.curvature * (gap := x - self.centre)
        loss = g @ gap / 2
        self.seconds += time.perf_counter() - start
        return loss, g


def rosenbrock(x: Any) -> tuple[float, Any]:
    return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)


def by_steps(fun: Function, x: Any, bounds: Any) -> int:
    opt, x = ao.Optimizer(ao.LBFGS(bounds=bounds)), x.copy()
    while opt.t < ITERATIONS and not opt.ending:
        opt.step(x, fun)
    return opt.t


def with_torch(fun: Function, x0: Any, _: Any) -> int:
    x = torch.tensor(x0, requires_grad=True)
    opt = torch.optim.LBFGS([x], 1, ITERATIONS, 999, 0, 0, 10, "strong_wolfe")

    def closure() -> float:
        loss, g = fun(x.detach().numpy())
        x.grad = torch.from_numpy(g)
        return loss

    opt.step(closure)
    return opt.state[x]["n_iter"]


def optax_iteration(fun: Quadratic) -> float:
    """Jitted, so its function cannot time itself. That is timed apart, and taken off."""
    with jax.enable_x64():
        data = jax.numpy.asarray(fun.curvature), jax.numpy.asarray(fun.centre)
        opt, x = optax.lbfgs(memory_size=10), jax.numpy.zeros(len(fun.centre))

        def loss(x: Any, data: Any) -> Any:
            return (data[0] * (x - data[1])) @ (x - data[1]) / 2

        @partial(jax.jit, donate_argnums=(0, 1))
        def step(x: Any, state: Any, data: Any) -> Any:
            f = partial(loss, data=data)
            value, grad = optax.value_and_grad_from_state(f)(x, state=state)
            change, state = opt.update(grad, state, x, value=value, grad=grad, value_fn=f)
            return x + change, state

        state, both = jax.tree.map(jax.numpy.copy, opt.init(x)), jax.jit(jax.value_and_grad(loss))
        for _ in range(12):
            x, state = jax.block_until_ready(step(x, state, data))
        start = time.perf_counter()
        for _ in range(20):
            x, state = jax.block_until_ready(step(x, state, data))
        whole = (time.perf_counter() - start) / 20
        own = min(timeit.repeat(lambda: jax.block_until_ready(both(x, data)), number=1))
    return 1e6 * (whole - own)


def iterations() -> None:
    contenders = {
        "minimize": lambda *problem: ours(*problem, maxiter=ITERATIONS).nit,
        "step": by_steps,
        "SciPy": lambda *problem: with_scipy(*problem, maxiter=ITERATIONS, ftol=0, gtol=0).nit,
        "torch": with_torch,
    }
    print_header("elements", "bounds", *contenders, "optax", "SciPy over minimize")
    for size in (2, 100, 10_000, 300_000, 2_000_000):
        for bounds in (None, (-1.5, 1.5)):
            fun, x0 = Quadratic(size), np.zeros(size)
            samples: dict[str, list[float]] = {name: [] for name in contenders}
            for _ in range(1 if size > 10**6 else 3 if size > 10_000 else 21):
                for name in list(contenders)[: 3 if bounds else 4]:
                    fun.seconds, start = 0.0, time.perf_counter()
                    count = contenders[name](
                        *(timed_rosenbrock(fun) if size == 2 else (fun, x0)), bounds
                    )
                    samples[name].append(1e6 * (time.perf_counter() - start - fun.seconds) / count)
            times = [float(np.median(each)) if each else None for each in samples.values()]
            jitted = optax_iteration(fun) if size >= 10_000 and not bounds else None
            print_row(f"{size:,}", "yes" if bounds else "", *times, jitted, times[2] / times[0])


def timed_rosenbrock(clock: Quadratic) -> tuple[Function, Any]:
    """A quadratic of two variables would be solved at once."""

    def fun(x: Any) -> tuple[float, Any]:
        start, pair = time.perf_counter(), rosenbrock(x)
        clock.seconds += time.perf_counter() - start
        return pair

    return fun, np.array([-1.2, 1])


def steps_to(goal: float, losses: list[float]) -> int:
    return 1 + int(np.flatnonzero(np.array(losses) <= goal)[0])


def solutions() -> None:
    titles = "job", "parameters", "iterations", "SciPy's", "ms", "SciPy's", "ratio"
    print_header(*titles, "ms to stop", "gap left", "SciPy's", "gap left")
    for name, make in JOBS.items():
        fun, x0, _ = problem = make()
        exact, losses = {"ftol": 0, "gtol": 0}, []

        own, theirs = ours(*problem), with_scipy(*problem)
        with_scipy(*problem, callback=noting(losses), **exact)
        # Each has its own least loss, as a cluster has many minima.
        first, curves = fun(x0)[0], ([*own.history["loss"][1:], own.fun], losses)
        counts = [steps_to(c[-1] + 1e-8 * (first - c[-1]), c) for c in curves]
        runs = {
            "ours": partial(ours, *problem, maxiter=counts[0]),
            "SciPy": partial(with_scipy, *problem, maxiter=counts[1], **exact),
            "ours to stop": partial(ours, *problem),
            "SciPy to stop": partial(with_scipy, *problem),
        }
        a, b, c, d = (each / 1000 for each in race(runs, rounds=3).values())
        least = min(own.fun, losses[-1]) if np.isclose(own.fun, losses[-1]) else None
        ends = zip((own, theirs), curves, strict=True)
        gaps = [f"{(r.fun - (least or e[-1])) / (first - e[-1]):.0e}" for r, e in ends]
        print_row(name, f"{x0.size:,}", *counts, a, b, b / a, c, gaps[0], d, gaps[1])


def fista_by_hand(A: Any, b: Any, l1: float, step: float, iterations: int, log: Any = None) -> None:
    x = y = np.zeros(A.shape[1])
    t = 1.0
    for _ in range(iterations):
        free = y - step * (A.T @ (A @ y - b))
        new, next_t = free - np.clip(free, -step * l1, step * l1), 0.5 + (0.25 + t * t) ** 0.5
        x, y, t = new, new + (t - 1) / next_t * (new - x), next_t
        if log and log(x):
            return


def lassos() -> None:
    """To within 1e-6 of the answer's largest entry. The hand-written one is given 1/L for free."""
    print_header("lasso", "by hand", "FISTA", "LBFGS", "ms by hand", "FISTA", "LBFGS", "ratio")
    for shape in ((60, 100), (500, 2000), (3000, 1000)):
        A, b, l1 = lasso(*shape)

        def fun(x: Any, A: Any = A, b: Any = b) -> tuple[float, Any]:
            residual = A @ x - b
            return residual @ residual / 2, A.T @ residual

        solve = partial(ao.minimize, fun, np.zeros(shape[1]), jac=True)
        best, seen = solve(ao.LBFGS(l1=l1), gtol=0).x, []

        def is_close(x: Any, best: Any = best, seen: list[None] = seen) -> bool:
            seen.append(None)
            return bool(abs(x - best).max() <= 1e-6 * abs(best).max())

        by_hand = partial(fista_by_hand, A, b, l1, np.linalg.norm(A, 2) ** -2)
        by_hand(10**6, is_close)
        counts, runs = [len(seen)], {"hand": partial(by_hand, len(seen))}
        for policy in (ao.FISTA(l1=l1), ao.LBFGS(l1=l1)):
            counts.append(solve(policy, callbacks=lambda run: is_close(run.x)).nit)
            runs[repr(policy)] = partial(solve, policy, maxiter=counts[-1])
        times = [each / 1000 for each in race(runs, rounds=3).values()]
        print_row("{} × {}".format(*shape), *counts, *times, times[0] / times[1])


def main() -> None:
    for table in (iterations, solutions, lassos):
        table()
        print()
