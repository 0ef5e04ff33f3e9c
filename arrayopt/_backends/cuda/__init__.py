"""The GPU back end: passes as CUDA kernels, launched through CuPy."""
