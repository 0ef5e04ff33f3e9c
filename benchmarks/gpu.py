"""Microseconds a step on the GPU, float32. The peers check nothing, so the ratio and the share of
the card's copy bandwidth are those of `nonfinite="propagate"`."""

from functools import partial

import cupy
import jax

import arrayopt as ao

from . import by_hand, peers
from .timing import MODELS, Shapes, print_header, print_row, race, random_arrays

PEERS = ("CuPy", *peers.FRAMEWORKS)
GPU_MODELS = {name: MODELS[name] for name in ("10k", "200 × 1k", "1M")} | {"100M": [(10**8,)]}
BYTES_MOVED = {"Adadelta": 28, "Padam": 36, "YellowFin": 68, "Adam": 28}
"""For each element, with no finite check."""


def measure(rule: str, shapes: Shapes) -> dict[str, float]:
    xs, gs = random_arrays(shapes, 0), random_arrays(shapes, 1)
    grads, policy = list(map(cupy.asarray, gs)), getattr(ao, rule)
    source = cupy.zeros(sum(x.size for x in xs) * BYTES_MOVED[rule] // 8, "float32")

    def params() -> list[cupy.ndarray]:
        return list(map(cupy.asarray, xs))

    steps = {
        "propagate": partial(ao.Optimizer(policy(nonfinite="propagate")).step, params(), grads),
        "default": partial(ao.Optimizer(policy()).step, params(), grads),
        "CuPy": by_hand.stepper(cupy, rule, params(), grads),
        **peers.frameworks(rule, xs, gs, "cuda"),
        "copy": partial(cupy.copyto, cupy.empty_like(source), source),
    }
    return race(steps, wait=cupy.cuda.Device().synchronize)


def main() -> None:
    if jax.default_backend() != "gpu":
        raise SystemExit("this section needs the CUDA builds of JAX and torch")
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"{card}, CuPy {cupy.__version__}\n")
    print_header("rule", "model", "propagate", "default", *PEERS, "ratio", "% of copy")
    for rule in BYTES_MOVED:
        for model, shapes in GPU_MODELS.items():
            times = measure(rule, shapes)
            ratio = min(times[peer] for peer in PEERS if peer in times) / times["propagate"]
            cells = map(times.get, ("propagate", "default", *PEERS))
            print_row(rule, model, *cells, ratio, 100 * times["copy"] / times["propagate"])
            cupy.get_default_memory_pool().free_all_blocks()
