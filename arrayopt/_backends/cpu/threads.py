"""The worker threads: how many a job gets, and their lives."""

import atexit
import ctypes
import os
import threading
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._tracing.passes import Launch
from ..backend import Table
from . import sharing
from .jit import NativeCode, once, python_api
from .launch import Job, launcher
from .pacer import Pacer

MAX_THREADS = 64
ELEMENTS_PER_THREAD = 1 << 15
"""A thread is worth calling when it gets at least this many."""
MOST_ELEMENTS_ALONE = 1 << 19
"""A larger job is always shared: it would not stay in one core's cache anyway."""
ELEMENTS_WITH_GIL = 1 << 13
"""A job of up to this many is over too soon to be worth releasing the GIL for."""
CHUNK_OVERHEAD = 128
"""Starting a chunk takes about as long as this many elements."""


def available_threads() -> int:
    """The processors that this process may use, capped by OMP_NUM_THREADS."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cap = int(requested) if requested.isdecimal() else MAX_THREADS
    return max(1, min(usable or 1, cap, MAX_THREADS))


def plain_launcher(job: Job, size: int, *keep_alive: Any) -> Launch:
    """Launches a job of this many elements as it stands, and starts no worker."""
    job.releases_gil = size > ELEMENTS_WITH_GIL
    return launcher().bind(job, keep_alive)


def shared_launcher(job: Job, lengths: NDArray[np.int64], table: Table, *keep_alive: Any) -> Launch:
    """Launches a job whose chunks have these lengths, on as many threads as it is worth."""
    size = int(lengths.sum())
    useful = size // ELEMENTS_PER_THREAD
    if useful < 2 or (count := min(useful, available_threads())) < 2:
        return plain_launcher(job, size, keep_alive)
    costs, pool = lengths + CHUNK_OVERHEAD, _pool()
    shares = np.searchsorted(costs.cumsum() - costs / 2, np.linspace(0, costs.sum(), count + 1))
    job.threads = count
    job.point_to(shares=shares, seats=pool.seats, share=pool.code.function("share"))
    launch = plain_launcher(job, size, keep_alive)

    def launch_on_pool(*arguments: Any) -> tuple[float, ...]:
        if len(pool.workers) + 1 < count:  # a fork ends the workers
            pool.staff(count)
        return launch(*arguments)

    if size > MOST_ELEMENTS_ALONE:
        return launch_on_pool
    table.pacer = table.pacer or Pacer()
    return table.pacer.pace(job, launch_on_pool)  # type: ignore[no-any-return]


def _held_lock() -> int:
    lock = python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return int(lock)


class Pool:
    """Runs one job at a time; a caller who finds it busy works alone."""

    workers: list[threading.Thread]

    def __init__(self) -> None:
        self.code = NativeCode(sharing.SOURCE)
        pointer, number, find = ctypes.c_void_p, ctypes.c_int64, self.code.function
        self._serve = ctypes.CFUNCTYPE(None, pointer, number)(find("serve").address)
        self._take = ctypes.CFUNCTYPE(ctypes.c_bool, pointer)(find("take").address)
        self._call_worker = ctypes.CFUNCTYPE(None, pointer, pointer, number)(
            find("call_worker").address
        )
        memory = (sharing.Seat * (MAX_THREADS + 1))()
        aligned = -ctypes.addressof(memory) % sharing.SEAT_BYTES
        self.seats = (sharing.Seat * MAX_THREADS).from_buffer(memory, aligned)
        self._reset()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):  # forking is safe only with no threads running
            os.register_at_fork(before=self._stop, after_in_child=self._reset)

    def staff(self, threads: int) -> None:
        with self._lock:
            for me in range(len(self.workers) + 1, threads):
                self.seats[me].bell = self.seats[me].bell or _held_lock()
                worker = threading.Thread(
                    None, self._serve, "arrayopt", (self.seats, me), daemon=True
                )
                try:
                    worker.start()
                except RuntimeError:  # no more threads are to be had; the caller does their share
                    return
                self.workers.append(worker)

    def _stop(self) -> None:
        with self._lock:
            while not self._take(self.seats):  # another thread's job is under way
                time.sleep(0)
            try:
                for me, worker in enumerate(self.workers, 1):
                    self._call_worker(self.seats, None, me)
                    worker.join()
                self.workers = []
            finally:
                self.seats[0].status = sharing.WAITING

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self.workers = []
        ctypes.memset(self.seats, 0, ctypes.sizeof(self.seats))
        self.seats[0].bell = _held_lock()


_pool = once(Pool)
