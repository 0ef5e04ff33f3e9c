"""Native code with which threads share a job's chunks.

Workers never take the GIL. The caller starts on the job at once, and takes over the share of any
worker that has not begun, so a slow or absent worker delays little.
"""

import ctypes
import os

from .jit import field_addresses, fields
from .launch import RUN_CHUNK, Job

WORKER_YIELDS = 100
"""An idle worker offers its processor this often before it sleeps. Spinning instead would hold up
the caller or BLAS, and make a training loop slower than with one thread."""
CALLER_SPINS = 100_000
"""The caller waits about a chunk's time for the last worker. A yield could cost it a time slice."""
YIELD = "SwitchToThread" if os.name == "nt" else "sched_yield"
NAP_MICROSECONDS = 20
WAITING, ASLEEP, CALLED, WORKING = range(4)
MAILBOX_BYTES = 128


class Mailbox(ctypes.Structure):
    """All that a thread shares with the others, on a cache line of its own.

    Moving a line between cores can take as long as stepping a thousand elements. The first mailbox
    is the caller's, and its `status` is WORKING while any caller has the pool.
    """

    _fields_ = (
        ("status", ctypes.c_int64),
        ("next", ctypes.c_int64),
        ("job", ctypes.c_void_p),  # null dismisses the worker
        ("wake_lock", ctypes.c_void_p),  # a held lock; releasing it wakes the worker
        ("_gap", ctypes.c_char * (MAILBOX_BYTES - 32)),
    )


def _mailbox(name: str, number: str) -> str:
    return f"""%{name} = getelementptr [{MAILBOX_BYTES} x i8], ptr %mailboxes, i64 {number}
  {field_addresses(Mailbox, name, "status", "next", "job", "wake_lock")}"""


SOURCE = f"""{RUN_CHUNK}

; Claims chunks from this thread's own share, and then from the others'. The last chunk of a share
; is left to an owner who is at work: moving it to another cache costs more than waiting does.
define internal void @drain(ptr %mailboxes, ptr %job, i64 %me) nounwind {{
entry:
  {fields(Job, "job", "threads", "shares")}
  br label %visit
visit:
  %visited = phi i64 [0, %entry], [%visited.next, %exhausted]
  %turn = add i64 %me, %visited
  %owner = urem i64 %turn, %job.threads
  {_mailbox("mailbox", "%owner")}
  %start.at = getelementptr i64, ptr %job.shares, i64 %owner
  %end.at = getelementptr i64, ptr %start.at, i64 1
  %start = load i64, ptr %start.at
  %end = load i64, ptr %end.at
  %is_own = icmp eq i64 %visited, 0
  br i1 %is_own, label %claim, label %peek
peek:
  %status = load atomic i64, ptr %mailbox.status.at monotonic, align 8
  %next = load atomic i64, ptr %mailbox.next.at monotonic, align 8
  %attended = icmp eq i64 %status, {WORKING}
  %reserved = zext i1 %attended to i64
  %left = sub i64 %end, %next
  %spare = icmp sgt i64 %left, %reserved
  br i1 %spare, label %claim, label %exhausted
claim:
  %index = atomicrmw add ptr %mailbox.next.at, i64 1 monotonic
  %mine = icmp slt i64 %index, %end
  br i1 %mine, label %work, label %exhausted
work:
  call void @run_chunk(ptr %job, i64 %index, i64 %start, i64 %end)
  br i1 %is_own, label %claim, label %peek
exhausted:
  %visited.next = add i64 %visited, 1
  %more = icmp slt i64 %visited.next, %job.threads
  br i1 %more, label %visit, label %done
done:
  ret void
}}

define zeroext i1 @take(ptr %mailboxes) nounwind {{
  {_mailbox("own", "0")}
  %was = atomicrmw xchg ptr %own.status.at, i64 {WORKING} seq_cst
  %free = icmp ne i64 %was, {WORKING}
  ret i1 %free
}}

define void @call_worker(ptr %mailboxes, ptr %job, i64 %number) nounwind {{
entry:
  {_mailbox("mailbox", "%number")}
  store ptr %job, ptr %mailbox.job.at
  %was = atomicrmw xchg ptr %mailbox.status.at, i64 {CALLED} seq_cst
  %asleep = icmp eq i64 %was, {ASLEEP}
  br i1 %asleep, label %wake, label %done
wake:
  %wake_lock = load ptr, ptr %mailbox.wake_lock.at
  call void @PyThread_release_lock(ptr %wake_lock)
  br label %done
done:
  ret void
}}

; Waits for a worker that has begun, and takes back the call from one that has not.
define internal void @recall_worker(ptr %mailboxes, i64 %number) nounwind {{
entry:
  {_mailbox("own", "0")}
  {_mailbox("mailbox", "%number")}
  br label %wait
wait:
  %spins = phi i64 [0, %entry], [0, %cancel], [%spins.next, %spin], [%spins, %nap]
  %status = load atomic i64, ptr %mailbox.status.at seq_cst, align 8
  switch i64 %status, label %done [i64 {CALLED}, label %cancel i64 {WORKING}, label %unfinished]
cancel:
  cmpxchg ptr %mailbox.status.at, i64 {CALLED}, i64 {WAITING} seq_cst seq_cst
  br label %wait
unfinished:
  %patient = icmp slt i64 %spins, {CALLER_SPINS}
  br i1 %patient, label %spin, label %nap
spin:
  %spins.next = add i64 %spins, 1
  br label %wait
nap:
  ; The worker has lost its processor, so offer ours. Nobody releases the caller's lock.
  %wake_lock = load ptr, ptr %own.wake_lock.at
  call i32 @PyThread_acquire_lock_timed(ptr %wake_lock, i64 {NAP_MICROSECONDS}, i32 0)
  br label %wait
done:
  ret void
}}

define i1 @share(ptr %mailboxes, ptr %job) nounwind {{
entry:
  {fields(Job, "job", "threads", "shares")}
  %free = call i1 @take(ptr %mailboxes)
  br i1 %free, label %deal, label %busy
deal:
  %i = phi i64 [0, %entry], [%i.next, %deal]
  {_mailbox("mailbox", "%i")}
  %start.at = getelementptr i64, ptr %job.shares, i64 %i
  %start = load i64, ptr %start.at
  store i64 %start, ptr %mailbox.next.at
  %i.next = add i64 %i, 1
  %deal.more = icmp slt i64 %i.next, %job.threads
  br i1 %deal.more, label %deal, label %summon
summon:
  %j = phi i64 [1, %deal], [%j.next, %summon]
  call void @call_worker(ptr %mailboxes, ptr %job, i64 %j)
  %j.next = add i64 %j, 1
  %summon.more = icmp slt i64 %j.next, %job.threads
  br i1 %summon.more, label %summon, label %work
work:
  call void @drain(ptr %mailboxes, ptr %job, i64 0)
  br label %recall
recall:
  %k = phi i64 [1, %work], [%k.next, %recall]
  call void @recall_worker(ptr %mailboxes, i64 %k)
  %k.next = add i64 %k, 1
  %recall.more = icmp slt i64 %k.next, %job.threads
  br i1 %recall.more, label %recall, label %done
done:
  {_mailbox("own", "0")}
  store atomic i64 {WAITING}, ptr %own.status.at release, align 8
  ret i1 true
busy:
  ret i1 false
}}

define void @serve(ptr %mailboxes, i64 %me) nounwind {{
entry:
  {_mailbox("mailbox", "%me")}
  br label %wait
wait:
  %spins = phi i64 [0, %entry], [%spins.next, %spin], [0, %give_up], [0, %sleep], [0, %answer],
    [0, %work]
  %status = load atomic i64, ptr %mailbox.status.at seq_cst, align 8
  %called = icmp eq i64 %status, {CALLED}
  br i1 %called, label %answer, label %spin
spin:
  call i32 @{YIELD}()
  %spins.next = add i64 %spins, 1
  %patient = icmp slt i64 %spins, {WORKER_YIELDS}
  br i1 %patient, label %wait, label %give_up
give_up:
  %asleep = cmpxchg ptr %mailbox.status.at, i64 {WAITING}, i64 {ASLEEP} seq_cst seq_cst
  %may_sleep = extractvalue {{i64, i1}} %asleep, 1
  br i1 %may_sleep, label %sleep, label %wait
sleep:
  %wake_lock = load ptr, ptr %mailbox.wake_lock.at
  call i32 @PyThread_acquire_lock(ptr %wake_lock, i32 1)
  br label %wait
answer:
  %answered = cmpxchg ptr %mailbox.status.at, i64 {CALLED}, i64 {WORKING} seq_cst seq_cst
  %in_time = extractvalue {{i64, i1}} %answered, 1
  br i1 %in_time, label %begin, label %wait
begin:
  %job = load ptr, ptr %mailbox.job.at
  %dismissed = icmp eq ptr %job, null
  br i1 %dismissed, label %done, label %work
work:
  call void @drain(ptr %mailboxes, ptr %job, i64 %me)
  store atomic i64 {WAITING}, ptr %mailbox.status.at release, align 8
  br label %wait
done:
  store atomic i64 {WAITING}, ptr %mailbox.status.at release, align 8
  ret void
}}

declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare void @PyThread_release_lock(ptr)
declare i32 @{YIELD}()"""
