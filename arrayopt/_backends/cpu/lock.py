"""The lock under which LLVM runs, and under which the back end's shared objects are made."""

import functools
import os
import threading
from collections.abc import Callable

LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in mid-compilation
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


def once[T](make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, which would let two threads make one each."""
    cached = functools.cache(make)

    @functools.cache  # so that later calls do not wait for another thread's compilation
    def get() -> T:
        with LOCK:
            return cached()

    return get
