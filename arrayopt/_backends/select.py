"""Chooses the back end for a library's arrays."""

import functools
import importlib.util

from .._arrays.libraries import NUMPY, CuPy, Library
from .backend import Backend
from .portable import PortableBackend


def default_backend_name() -> str:
    return "llvm" if importlib.util.find_spec("llvmlite") else "array-api"


@functools.cache
def backend_for(library: Library, requested: str | None) -> Backend:
    if requested is None and library is NUMPY and default_backend_name() == "llvm":
        from .cpu.backend import LlvmBackend

        return LlvmBackend(library)
    if requested is None and isinstance(library, CuPy):
        from .cuda.backend import CudaBackend

        return CudaBackend(library)
    return PortableBackend(library)
