"""Worker threads that share a job's chunks.

Workers live in native code and never take the GIL. The caller starts on the job at once, and
takes over any chunk that no worker has claimed, so a slow or absent worker delays little.
"""

import atexit
import ctypes
import functools
import os
import threading

from .jit import NativeCode, field_addresses, fields, python_api
from .launch import RUN_CHUNK, Job

MAX_THREADS = 64
WORKER_YIELDS = 100
"""An idle worker offers its processor this often before it sleeps. Spinning instead would hold up
the caller or BLAS, and make a training loop slower than with one thread."""
CALLER_SPINS = 100_000
"""The caller waits about a chunk's time for the last worker. A yield could cost it a time slice."""
YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"
NAP_MICROSECONDS = 20
WAITING, CALLED, ASLEEP = 0, 1, 2


def available_threads() -> int:
    """The processors that this process may use, capped by OMP_NUM_THREADS."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    cap = int(requested) if requested.isdecimal() else MAX_THREADS
    return max(1, min(usable or 1, cap, MAX_THREADS))


class _Seat(ctypes.Structure):
    """One thread's share of a job, and the means to wake it. Seats share no cache line."""

    _fields_ = (
        ("next", ctypes.c_int64),
        ("start", ctypes.c_int64),
        ("end", ctypes.c_int64),
        ("_gap", ctypes.c_char * 104),
        ("signal", ctypes.c_int64),
        ("bell", ctypes.c_void_p),  # a held lock; releasing it wakes the worker
        ("_end_gap", ctypes.c_char * 112),
    )


class _Shared(ctypes.Structure):
    _fields_ = (
        ("taken", ctypes.c_int64),
        ("job", ctypes.c_void_p),
        ("working", ctypes.c_int64),
        ("stopping", ctypes.c_int64),
        ("seats", ctypes.c_void_p),
    )


def _source() -> str:
    seat_type = f"[{ctypes.sizeof(_Seat)} x i8]"
    return f"""{RUN_CHUNK}

; Claims chunks from this thread's own share, and then from the others'.
define internal void @drain(ptr %pool, ptr %job, i64 %me) nounwind {{
entry:
  {fields(_Shared, "pool", "seats")}
  {fields(Job, "job", "threads")}
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%visited.next, %exhausted]
  %turn = add i64 %me, %visited
  %owner = urem i64 %turn, %job.threads
  %seat = getelementptr {seat_type}, ptr %pool.seats, i64 %owner
  {field_addresses(_Seat, "seat", "next")}
  {fields(_Seat, "seat", "start", "end")}
  br label %claim
claim:
  %index = atomicrmw add ptr %seat.next.at, i64 1 monotonic
  %mine = icmp slt i64 %index, %seat.end
  br i1 %mine, label %work, label %exhausted
work:
  call void @run_chunk(ptr %job, i64 %index, i64 %seat.start, i64 %seat.end)
  br label %claim
exhausted:
  %visited.next = add i64 %visited, 1
  %more = icmp slt i64 %visited.next, %job.threads
  br i1 %more, label %visit, label %done
done:
  ret void
}}

define void @call_worker(ptr %seat) nounwind {{
entry:
  {field_addresses(_Seat, "seat", "signal")}
  %was = atomicrmw xchg ptr %seat.signal.at, i64 {CALLED} seq_cst
  %asleep = icmp eq i64 %was, {ASLEEP}
  br i1 %asleep, label %ring, label %done
ring:
  {fields(_Seat, "seat", "bell")}
  call void @PyThread_release_lock(ptr %seat.bell)
  br label %done
done:
  ret void
}}

define i1 @share(ptr %pool, ptr %job) nounwind {{
entry:
  {field_addresses(_Shared, "pool", "taken", "job", "working")}
  {fields(_Shared, "pool", "seats")}
  {fields(Job, "job", "threads", "chunk_count")}
  %taken = atomicrmw xchg ptr %pool.taken.at, i64 1 seq_cst
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %deal, label %busy
deal:
  %i = phi i64 [0, %entry], [%i.next, %deal]
  %start = phi i64 [0, %entry], [%end, %deal]
  %i.next = add i64 %i, 1
  %scaled = mul i64 %i.next, %job.chunk_count
  %end = udiv i64 %scaled, %job.threads
  %seat = getelementptr {seat_type}, ptr %pool.seats, i64 %i
  {field_addresses(_Seat, "seat", "next", "start", "end")}
  store i64 %start, ptr %seat.start.at
  store i64 %start, ptr %seat.next.at
  store i64 %end, ptr %seat.end.at
  %deal.more = icmp slt i64 %i.next, %job.threads
  br i1 %deal.more, label %deal, label %publish
publish:
  store atomic ptr %job, ptr %pool.job.at seq_cst, align 8
  br label %summon
summon:
  %k = phi i64 [1, %publish], [%k.next, %summon]
  %helper = getelementptr {seat_type}, ptr %pool.seats, i64 %k
  call void @call_worker(ptr %helper)
  %k.next = add i64 %k, 1
  %summon.more = icmp slt i64 %k.next, %job.threads
  br i1 %summon.more, label %summon, label %work
work:
  call void @drain(ptr %pool, ptr %job, i64 0)
  ; A worker counts itself in before it looks for the job, so none can start after this wait.
  store atomic ptr null, ptr %pool.job.at seq_cst, align 8
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%spins.next, %spin], [%spins, %nap]
  %working = load atomic i64, ptr %pool.working.at seq_cst, align 8
  %finished = icmp eq i64 %working, 0
  br i1 %finished, label %done, label %unfinished
unfinished:
  %patient = icmp slt i64 %spins, {CALLER_SPINS}
  br i1 %patient, label %spin, label %nap
spin:
  %spins.next = add i64 %spins, 1
  br label %wait
nap:
  ; The worker has lost its processor, so offer ours. Nobody rings the caller's bell.
  %own = getelementptr i8, ptr %pool.seats, i64 0
  {fields(_Seat, "own", "bell")}
  call i32 @PyThread_acquire_lock_timed(ptr %own.bell, i64 {NAP_MICROSECONDS}, i32 0)
  br label %wait
done:
  store atomic i64 0, ptr %pool.taken.at seq_cst, align 8
  ret i1 true
busy:
  ret i1 false
}}

define void @serve(ptr %pool, ptr %seat, i64 %me) nounwind {{
entry:
  {field_addresses(_Shared, "pool", "job", "working", "stopping")}
  {field_addresses(_Seat, "seat", "signal")}
  {fields(_Seat, "seat", "bell")}
  br label %wait
wait:
  %spins = phi i64 [0, %entry], [%spins.next, %spin], [0, %leave]
  %signal = load atomic i64, ptr %seat.signal.at seq_cst, align 8
  %called = icmp eq i64 %signal, {CALLED}
  br i1 %called, label %answer, label %spin
spin:
  call i32 @{YIELD}()
  %spins.next = add i64 %spins, 1
  %patient = icmp slt i64 %spins, {WORKER_YIELDS}
  br i1 %patient, label %wait, label %tire
tire:
  %swap = cmpxchg ptr %seat.signal.at, i64 {WAITING}, i64 {ASLEEP} seq_cst seq_cst
  %may_sleep = extractvalue {{i64, i1}} %swap, 1
  br i1 %may_sleep, label %sleep, label %answer
sleep:
  call i32 @PyThread_acquire_lock(ptr %seat.bell, i32 1)
  br label %answer
answer:
  store atomic i64 {WAITING}, ptr %seat.signal.at seq_cst, align 8
  %stopping = load atomic i64, ptr %pool.stopping.at seq_cst, align 8
  %stop = icmp ne i64 %stopping, 0
  br i1 %stop, label %done, label %join
join:
  atomicrmw add ptr %pool.working.at, i64 1 seq_cst
  %job = load atomic ptr, ptr %pool.job.at seq_cst, align 8
  %over = icmp eq ptr %job, null
  br i1 %over, label %leave, label %work
work:
  call void @drain(ptr %pool, ptr %job, i64 %me)
  br label %leave
leave:
  atomicrmw sub ptr %pool.working.at, i64 1 seq_cst
  br label %wait
done:
  ret void
}}

declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @{YIELD}()"""


def _held_lock() -> int:
    lock = python_api("PyThread_allocate_lock", ctypes.c_void_p)()
    python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 0)
    return int(lock)


class Pool:
    """Runs one job at a time; a caller who finds it busy works alone."""

    _workers: list[threading.Thread]

    def __init__(self) -> None:
        self._code = NativeCode(_source())
        pointer = ctypes.c_void_p
        serve = ctypes.CFUNCTYPE(None, pointer, pointer, ctypes.c_int64)
        self._serve = serve(self._code.address("serve"))
        self._call_worker = ctypes.CFUNCTYPE(None, pointer)(self._code.address("call_worker"))
        self._seats = (_Seat * MAX_THREADS)()
        self._shared = _Shared(seats=ctypes.addressof(self._seats))
        self._reset()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):  # forking is safe only with no threads running
            os.register_at_fork(before=self._stop, after_in_child=self._reset)

    def enlist(self, job: Job, threads: int) -> None:
        job.threads, job.pool = threads, ctypes.addressof(self._shared)
        job.share = self._code.address("share")

    def staff(self, threads: int) -> None:
        """See that enough workers are running."""
        if len(self._workers) + 1 >= threads:
            return
        with self._lock:
            for me in range(len(self._workers) + 1, threads):
                seat = self._seats[me]
                seat.bell = seat.bell or _held_lock()
                arguments = ctypes.addressof(self._shared), ctypes.addressof(seat), me
                worker = threading.Thread(None, self._serve, "arrayopt", arguments, daemon=True)
                try:
                    worker.start()
                except RuntimeError:  # no more threads are to be had; the caller does their share
                    return
                self._workers.append(worker)

    def _stop(self) -> None:
        with self._lock:
            self._shared.stopping = 1
            for me, worker in enumerate(self._workers, 1):
                self._call_worker(ctypes.addressof(self._seats[me]))
                worker.join()
            self._workers = []
            self._shared.stopping = 0

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._workers = []
        ctypes.memset(self._seats, 0, ctypes.sizeof(self._seats))
        self._seats[0].bell = _held_lock()
        self._shared.taken = self._shared.working = self._shared.stopping = 0
        self._shared.job = None


@functools.cache
def pool() -> Pool:
    return Pool()
