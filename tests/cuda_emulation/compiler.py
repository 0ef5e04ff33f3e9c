"""Builds CUDA text with g++."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
# A misaligned wide load faults on a GPU, so it traps here.
FLAGS = "-O0 -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error -w"


def build(text, mode=ctypes.RTLD_LOCAL):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, f"{abs(hash(text))}.so")
        command = ["g++", *FLAGS.split(), "-shared", "-fPIC", "-fno-gnu-unique", f"-I{HERE}"]
        subprocess.run([*command, "-xc++", "-", "-o", library], input=text.encode(), check=True)
        return ctypes.CDLL(str(library), mode)


@functools.cache
def grid_runner():
    run = build((HERE / "grid.cpp").read_text(), ctypes.RTLD_GLOBAL).run_grid
    run.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 2 + [ctypes.c_bool] * 2
    run.restype = ctypes.c_bool
    return run


class Kernel:
    def __init__(self, code, name):
        self._run_grid = grid_runner()
        self._library = build(f"""#include "cuda.h"
{code}
extern "C" int argument_size() {{ return sizeof({name}_arguments); }}
extern "C" void entry(const void* a) {{ {name}(*(const {name}_arguments*)a); }}""")
        self.argument_size = self._library.argument_size()
        self._has_barriers = "store_sums(sums" in code

    def run(self, argument, blocks, threads, reverse):
        entry = ctypes.cast(self._library.entry, ctypes.c_void_p)
        met = self._run_grid(entry, argument, blocks, threads, reverse, self._has_barriers)
        assert met, "some threads left the kernel while others waited at a barrier"
