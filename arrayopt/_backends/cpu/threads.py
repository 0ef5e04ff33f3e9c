"""The worker threads: how many a job gets, and their lives."""

import _thread
import atexit
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from types import BuiltinFunctionType

import numpy as np

from ..._arrays.types import Indices
from . import workers
from .jit import NativeCode, python_api
from .launch import Job
from .lock import once
from .numpy_abi import address_of
from .quota import cpu_quota

MAX_THREADS = 64
ELEMENTS_PER_THREAD = 1 << 15
"""A thread is worth calling when it gets at least this many."""
FEWEST_TO_SHARE = 1 << 17
"""Below this, moving the arrays between caches can cost a training loop more than sharing saves."""
ELEMENTS_WITH_GIL = 1 << 13
"""A job of up to this many is over too soon to be worth releasing the GIL for."""
CHUNK_OVERHEAD = 128
"""Starting a chunk takes about as long as this many elements."""


def available_threads() -> int:
    """The processors that this process may use, capped by its CPU quota and OMP_NUM_THREADS."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cap = int(requested) if requested.isdecimal() else MAX_THREADS
    return max(1, min(usable or 1, cap, cpu_quota() or cap, MAX_THREADS))


def share(job: Job, lengths: Indices, cost: int = 1) -> Callable[[], None] | None:
    """Give a job with chunks of these lengths as many threads as it is worth.

    If that is more than one, return a function to call before each launch, as a fork ends them.
    """
    size = cost * sum(lengths.tolist())
    job.releases_gil, useful = size > ELEMENTS_WITH_GIL, size // ELEMENTS_PER_THREAD
    if size < FEWEST_TO_SHARE or (count := min(useful, available_threads())) < 2:
        return None
    costs, pool = lengths + CHUNK_OVERHEAD, _pool()
    ends = costs.cumsum()
    shares = np.searchsorted(ends - costs / 2, np.arange(count + 1) * (ends[-1] / count))
    job.threads = count
    job.point_to(shares=shares, mailboxes=pool.memory, share=pool.code.function("share"))
    return functools.partial(pool.start_workers, count)


def _held_lock() -> int:
    lock = python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return int(lock)


def _threads_are_green() -> bool:
    """After gevent's patching, a worker would run on the caller's thread and never give it back."""
    return not isinstance(_thread.start_new_thread, BuiltinFunctionType)


class Pool:
    """Runs one job at a time; a caller who finds it busy works alone."""

    threads: list[threading.Thread]

    def __init__(self) -> None:
        self.code = NativeCode(workers.SOURCE)
        pointer, number, find = ctypes.c_void_p, ctypes.c_int64, self.code.function
        self._serve = ctypes.CFUNCTYPE(None, pointer, number)(find("serve").address)
        self._take = ctypes.CFUNCTYPE(ctypes.c_bool, pointer)(find("take").address)
        self._call_worker = ctypes.CFUNCTYPE(None, pointer, pointer, number)(
            find("call_worker").address
        )
        memory = np.zeros((MAX_THREADS + 1) * workers.MAILBOX_BYTES, np.uint8)
        self.memory = memory[-address_of(memory) % workers.MAILBOX_BYTES :]
        self.mailboxes = (workers.Mailbox * MAX_THREADS).from_buffer(self.memory.data)
        self._reset()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):  # forking is safe only with no threads running
            os.register_at_fork(before=self._stop, after_in_child=self._reset)

    def start_workers(self, count: int) -> None:
        if len(self.threads) + 1 >= count or _threads_are_green():
            return
        with self._lock:
            for me in range(len(self.threads) + 1, count):
                self.mailboxes[me].wake_lock = self.mailboxes[me].wake_lock or _held_lock()
                worker = threading.Thread(
                    None, self._serve, "arrayopt", (self.mailboxes, me), daemon=True
                )
                try:
                    worker.start()
                except RuntimeError:  # no more threads are to be had; the caller does their share
                    return
                self.threads.append(worker)

    def _stop(self) -> None:
        with self._lock:
            while not self._take(self.mailboxes):  # another thread's job is under way
                time.sleep(0)
            try:
                for me, worker in enumerate(self.threads, 1):
                    self._call_worker(self.mailboxes, None, me)
                    worker.join()
                self.threads = []
            finally:
                self.mailboxes[0].status = workers.WAITING

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.threads = []
        ctypes.memset(self.mailboxes, 0, ctypes.sizeof(self.mailboxes))
        self.mailboxes[0].wake_lock = _held_lock()


_pool = once(Pool)
