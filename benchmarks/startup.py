"""Milliseconds from the first import to the end of a first Adam step, in a new process, and the
most memory that later steps allocate. Bytecode is cached, as pip leaves it."""

import os
import statistics
import subprocess
import sys
import tempfile
import tracemalloc

import arrayopt as ao

from .timing import print_header, print_row, random_arrays

FIRST_STEPS = {
    "NumPy's import alone": "\nimport numpy",
    "arrayopt": """
import numpy as np, arrayopt as ao
ao.Optimizer(ao.Adam()).step(np.zeros(1000, "f4"), np.ones(1000, "f4"))""",
    "optax": """
import jax, jax.numpy as jnp, optax
adam, x = optax.adam(1e-3), jnp.zeros(1000)
def step(x, g, state):
    updates, state = adam.update(g, state)
    return optax.apply_updates(x, updates), state
jax.block_until_ready(jax.jit(step)(x, jnp.ones(1000), adam.init(x)))""",
    "torch": """
import torch
x = torch.zeros(1000)
x.grad = torch.ones(1000)
torch.optim.Adam([x], fused=True).step()""",
}


def milliseconds(script: str, cache: str) -> float:
    timed = f"import time\nt = time.perf_counter(){script}\nprint(time.perf_counter() - t)"
    cached = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
    return 1e3 * float(subprocess.check_output([sys.executable, "-c", timed], env=cached))


def steady_peak_bytes(policy: ao.Policy) -> int:
    opt, (x, g) = ao.Optimizer(policy), random_arrays([(1_000_000,)] * 2, 0)
    for _ in range(3):
        opt.step(x, g)
    tracemalloc.start()
    for _ in range(10):
        opt.step(x, g)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        scripts = FIRST_STEPS.values()
        _, *rounds = ([milliseconds(script, cache) for script in scripts] for _ in range(8))
    times = list(map(statistics.median, zip(*rounds, strict=True)))
    print_header(*FIRST_STEPS, "optax over arrayopt")
    print_row(*times, times[2] / times[1])
    print()
    policies = (ao.Adadelta(), ao.Padam(), ao.YellowFin(), ao.Adam())
    print_header("4 MB of parameters", *(type(policy).__name__ for policy in policies))
    print_row("peak bytes in 10 steps", *map(steady_peak_bytes, policies))
