"""Adding up runs of rows on a GPU, in one launch and with no atomics, so that a run repeats."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .dtypes import dtype_name, itemsize, part_dtype
from .libraries import CuPy
from .types import Array, cached

THREADS = 256
_SOURCE = """
struct add_runs_arguments { long long rows, starts, sums, runs, width; };

extern "C" __global__ void add_runs(const add_runs_arguments a) {
    const long long n = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (n >= a.runs * a.width) return;
    const long long* start = (const long long*)a.starts + n / a.width;
    double total = 0;
    for (long long row = start[0]; row < start[1]; row++)
        total += ((const REAL*)a.rows)[row * a.width + n % a.width];
    ((REAL*)a.sums)[n] = total;
}
"""


@cached
def _kernel(cupy: Any, dtype: str) -> Any:
    text = _SOURCE.replace("REAL", "double" if dtype == "float64" else "float")
    return cupy.RawKernel(text.replace("THREADS", str(THREADS)), "add_runs")


def sum_runs_on_gpu(library: CuPy, rows: Array, is_first: NDArray[np.bool]) -> Array:
    """`rows` are dense and in C order, on the current device."""
    starts, real = np.append(np.flatnonzero(is_first), len(is_first)), part_dtype(dtype_name(rows))
    sums = library.cupy.empty((runs := len(starts) - 1, *rows.shape[1:]), rows.dtype)
    if width := sums.size * sums.itemsize // itemsize(real) // runs:
        on_device = library.adopt(starts.astype(np.int64), library.device(rows))
        words = np.array([*map(library.address, (rows, on_device, sums)), runs, width], np.int64)
        launch = _kernel(library.cupy, real)
        launch((-(-runs * width // THREADS),), (THREADS,), (words.view(f"V{words.nbytes}"),))
    return sums
