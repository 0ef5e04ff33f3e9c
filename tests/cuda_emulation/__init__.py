"""Runs the generated CUDA text on the CPU, through the real launch code.

Only CuPy is replaced. This cannot show CuPy's own behaviour, races between blocks, or speed.
"""

import functools
import os
import shutil
import sys

import pytest

from . import fake_cupy


@functools.cache
def obstacle():
    if not shutil.which("g++") or sys.platform != "linux":
        return "emulating CUDA needs g++ on Linux"
    if sys.modules.get("cupy", fake_cupy) is not fake_cupy:
        return "the real CuPy is already loaded; run the gpu tests on their own"
    return None


def skip(reason):
    (pytest.fail if os.environ.get("ARRAYOPT_REQUIRE_TOOLS") else pytest.skip)(reason)


@functools.cache
def install():
    """Make the stand-in answer as CuPy, and as its array API namespace, from now on."""
    fake_cupy.__name__ = "cupy"
    sys.modules["cupy"] = sys.modules["array_api_compat.cupy"] = fake_cupy
    return fake_cupy
