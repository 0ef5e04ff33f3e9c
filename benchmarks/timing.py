"""Timing contenders in turns, and printing the results."""

import gc
import os
import platform
import statistics
import time
from collections.abc import Callable
from importlib import metadata
from typing import Any

import numpy as np

Step = Callable[[], Any]
Shapes = list[tuple[int, ...]]

MODELS: dict[str, Shapes] = {
    "100": [(100,)],
    "10k": [(10_000,)],
    "MLP, 235k": [(784, 256), (256,), (256, 128), (128,), (128, 10), (10,)],
    "200 × 1k": [(1000,)] * 200,
    "1M": [(1_000_000,)],
    "25M": [(25_000_000,)],
}


def random_arrays(shapes: Shapes, seed: int, dtype: Any = np.float32) -> list[Any]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, dtype=np.float32).astype(dtype) for shape in shapes]


def race(steps: dict[str, Step], rounds: int = 7, wait: Step = lambda: None) -> dict[str, float]:
    """Median microseconds a call. Taking turns spreads the machine's noise over all contenders."""

    def seconds_a_call(step: Step, calls: int) -> float:
        if calls:  # none are asked of a step that is too long to need warming up
            step()
        wait()
        start = time.perf_counter()
        for _ in range(calls or 1):
            step()
        wait()
        return (time.perf_counter() - start) / (calls or 1)

    for step in steps.values():
        start = time.perf_counter()
        for _ in range(10):  # any of the first steps may compile
            step()
            if time.perf_counter() - start > 0.3:
                break
    calls = {name: int(0.02 / seconds_a_call(step, 1)) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    gc.freeze()  # or one contender would pay for collections among the frameworks' objects
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(0.02)  # the last contender's threads may still be spinning
            samples[name].append(1e6 * seconds_a_call(step, calls[name]))
    gc.unfreeze()
    return {name: statistics.median(times) for name, times in samples.items()}


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def print_row(*cells: Any) -> None:
    print("|", " | ".join(map(_cell, cells)), "|", flush=True)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.{1 if value >= 10 else 2}f}"
    return "" if value is None else str(value)


def describe_machine() -> str:
    installed = {each.name: each.version for each in metadata.distributions()}
    names = ("numpy", "llvmlite", "torch", "jax", "optax")
    versions = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    return (
        f"{os.cpu_count()} × {platform.machine()}, Python {platform.python_version()}, {versions}"
    )
