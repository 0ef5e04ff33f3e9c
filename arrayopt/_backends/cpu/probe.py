"""Decides, once, whether this process can run the CPU back end. This needs no llvmlite."""

import importlib.util
import os
import re
import sys
import warnings
lazy import platform

import numpy as np
lazy import llvmlite

from . import numpy_abi
from .lock import once
lazy from .jit import check_executable_memory
lazy from .launch import launcher

# These two repeat the requirement in pyproject.toml.
OLDEST_LLVMLITE = (0, 50)
PLATFORMS = {("linux", "x86_64"), ("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")}

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def _probe() -> bool:
    """If the back end is not usable, warn of the cause, unless llvmlite has no wheel here."""
    if importlib.util.find_spec("llvmlite"):
        cause = _obstacle()
    elif _has_wheel():
        cause = "llvmlite is not installed"
    else:
        return False
    if cause:
        warnings.warn(
            f"arrayopt cannot use its fused CPU kernels, so the slower portable path runs: {cause}",
            RuntimeWarning,
            skip_file_prefixes=(_PACKAGE,),
        )
    return not cause


is_usable = once(_probe)


def _has_wheel() -> bool:
    is_musl = sys.platform == "linux" and platform.libc_ver()[0] != "glibc"
    return (sys.platform, platform.machine()) in PLATFORMS and not is_musl


def _obstacle() -> str | None:
    if not numpy_abi.matches_numpy():
        return f"the arrays of NumPy {np.__version__} have an unknown layout in memory"
    try:
        version = llvmlite.__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_LLVMLITE:
            return f"llvmlite {version} is older than {'.'.join(map(str, OLDEST_LLVMLITE))}"
        check_executable_memory()
        launcher()  # every step needs it, so it is a trial of the compiler that costs nothing
    except Exception as error:  # a broken or much newer llvmlite can raise anything
        return f"llvmlite does not work here ({type(error).__name__}: {error})"
    return None
