"""Chooses the back end for a library's arrays."""

import functools

from .._arrays.libraries import NUMPY, CuPy, Library
from .backend import Backend
lazy from .cpu.backend import LlvmBackend
lazy from .cpu.probe import is_usable
lazy from .cuda.backend import CudaBackend
lazy from .portable import PortableBackend


def backend_name(library: Library, requested: str | None) -> str:
    if requested is None and library is NUMPY and is_usable():
        return "llvm"
    return "cuda" if requested is None and isinstance(library, CuPy) else "array-api"


@functools.cache
def backend_for(library: Library, requested: str | None) -> Backend:
    name = backend_name(library, requested)
    if name == "llvm":
        return LlvmBackend(library)
    if name == "cuda":
        return CudaBackend(library, vectors=library)
    return PortableBackend(library)
