"""How an Adam step grows with the arrays and with the elements. "Moved" parameters are at other
addresses every time, and "columns" are interleaved in one matrix, so both need the overlap check.
Memory is the most that the first two steps allocate, the state's 8 bytes an element included."""

import itertools
import tracemalloc
from functools import partial

import numpy as np

import arrayopt as ao

from .by_hand import Arrays
from .timing import print_header, print_row, race


def first_step(xs: Arrays, gs: Arrays) -> None:
    ao.Optimizer(ao.Adam()).step(xs, gs)


def peak_bytes(xs: Arrays, gs: Arrays) -> int:
    opt = ao.Optimizer(ao.Adam())
    tracemalloc.start()
    opt.step(xs, gs), opt.step(xs, gs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def costs(arrays: int, length: int) -> list[float]:
    """Nanoseconds, and then bytes."""
    xs, others, gs = ([np.ones(length, "f4") for _ in range(arrays)] for _ in range(3))
    np.random.default_rng(0).shuffle(others)
    columns, turns = list(np.ones((length, arrays), "f4").T), itertools.cycle([xs, others])
    steady, moved = (ao.Optimizer(ao.Adam()) for _ in range(2))
    steps = {
        "step": partial(steady.step, xs, gs),
        "moved": lambda: moved.step(next(turns), gs),
        "first": partial(first_step, xs, gs),
        "first on columns": partial(first_step, columns, gs),
    }
    times = [1e3 * time for time in race(steps, rounds=3).values()]
    return [*times, peak_bytes(xs, gs), peak_bytes(columns, gs)]


def main() -> None:
    titles = "step", "moved", "first step", "first step, columns", "bytes", "bytes, columns"
    print_header("ns for each array of 16", *titles)
    for arrays in (300, 3000, 30_000):
        print_row(f"{arrays:,} arrays", *(cost / arrays for cost in costs(arrays, 16)))
    print()
    print_header("ns for each element, in 3 arrays", *titles)
    for size in (3 * 10**6, 3 * 10**7, 12 * 10**7):
        print_row(f"{size:,} elements", *(cost / size for cost in costs(3, size // 3)))
