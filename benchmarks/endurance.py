"""Growth of the process's resident memory, in KB, over long use. Linux only."""

import gc
import resource
from collections.abc import Callable
from pathlib import Path

import numpy as np

import arrayopt as ao
from arrayopt._backends.cpu.backend import _compile

from .timing import print_header, print_row


def growth(action: Callable[[int], object], repeats: int) -> tuple[int, int]:
    """Memory gained and kernels compiled after the first tenth."""

    def measure() -> np.ndarray:
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.array([pages * resource.getpagesize() // 1024, _compile.cache_info().misses])

    for i in range(repeats // 10):
        action(i)
    before = measure()
    for i in range(repeats // 10, repeats):
        action(i)
    return tuple(measure() - before)


def main() -> None:
    x, g = np.zeros(30, "f4"), np.ones(30, "f4")
    opt = ao.Optimizer(ao.Padam(lr=ao.schedules.Cosine(1e-3, 10**7)))

    def new_optimizer(i: int) -> None:
        policy = ao.YellowFin(lr=1 + i, decay=1 - 1 / (2 + i), window_width=1 + i % 1000)
        ao.Optimizer(policy).step(x, g)

    print_header("", "KB", "kernels compiled")
    print_row("10 million steps with a schedule", *growth(lambda _: opt.step(x, g), 10**7))
    print_row("10,000 optimizers, all different", *growth(new_optimizer, 10**4))
