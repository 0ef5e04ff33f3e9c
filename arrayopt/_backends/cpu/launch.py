"""A job is one kernel over a list of chunks. This runs one, and adds up its sums."""

import ctypes

import numpy as np

from ..._arrays.types import Array, Indices
from .jit import (
    BUILTIN_PROLOGUE,
    Builtin,
    NativeFunction,
    Owner,
    field_addresses,
    fields,
    store_on_change,
)
from .lock import once
from .numpy_abi import ArrayHeader, address_of
from .source import FIRST_STREAM


class Job(Owner):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("streams", ctypes.c_void_p),
        ("chunks", ctypes.c_void_p),
        ("chunk_count", ctypes.c_int64),
        ("chunk_bytes", ctypes.c_int64),
        ("partials", ctypes.c_void_p),  # a row of sums for each chunk
        ("sum_count", ctypes.c_int64),
        ("releases_gil", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("shares", ctypes.c_void_p),  # the first chunk of each thread, and then the end
        ("mailboxes", ctypes.c_void_p),
        ("share", ctypes.c_void_p),  # i1 (mailboxes, job): run it on the pool, unless that is busy
    )

    def __init__(
        self, kernel: NativeFunction, free: int, fixed: list[Array], chunks: Indices, sums: int
    ) -> None:
        """Its streams are `free` ones, which each launch fills in, and then the `fixed`."""
        self.chunk_count, self.chunk_bytes, self.sum_count = len(chunks), chunks.strides[0], sums
        self.terms, self._fixed = np.zeros(len(chunks) * sums), fixed
        streams = np.array([*[0] * free, *map(address_of, fixed)], np.int64)
        self.point_to(kernel=kernel, streams=streams, chunks=chunks, partials=self.terms)


RUN_CHUNK = f"""
; Sums go backwards through a share, so each pass starts on what the last one left in the cache.
define internal void @run_chunk(ptr %job, i64 %turn, i64 %start, i64 %end) nounwind {{
  {fields(Job, "job", "kernel", "streams", "chunks", "chunk_bytes", "partials", "sum_count")}
  %backwards = icmp sgt i64 %job.sum_count, 0
  %last = sub i64 %end, 1
  %done = sub i64 %turn, %start
  %mirrored = sub i64 %last, %done
  %index = select i1 %backwards, i64 %mirrored, i64 %turn
  %offset = mul i64 %index, %job.chunk_bytes
  %chunk = getelementptr i8, ptr %job.chunks, i64 %offset
  %row = mul i64 %index, %job.sum_count
  %sums = getelementptr double, ptr %job.partials, i64 %row
  call void %job.kernel(ptr %job.streams, ptr %chunk, ptr %sums)
  ret void
}}"""

_SOURCE = f"""{RUN_CHUNK}

define internal void @run(ptr %job) nounwind {{
entry:
  {fields(Job, "job", "chunk_count", "threads", "mailboxes", "share")}
  %several = icmp sgt i64 %job.threads, 1
  br i1 %several, label %offer, label %test
offer:
  %shared = call i1 %job.share(ptr %job.mailboxes, ptr %job)
  br i1 %shared, label %done, label %test
test:
  %i = phi i64 [0, %entry], [0, %offer], [%next, %loop]
  %more = icmp slt i64 %i, %job.chunk_count
  br i1 %more, label %loop, label %done
loop:
  call void @run_chunk(ptr %job, i64 %i, i64 0, i64 %job.chunk_count)
  %next = add i64 %i, 1
  br label %test
done:
  ret void
}}

; Adds the chunks in order, whichever thread did each.
define internal double @total(ptr %job, i64 %which) nounwind {{
entry:
  {fields(Job, "job", "chunk_count", "partials", "sum_count")}
  %end = mul i64 %job.chunk_count, %job.sum_count
  br label %test
test:
  %i = phi i64 [%which, %entry], [%next, %loop]
  %sum = phi double [0.0, %entry], [%larger, %loop]
  %more = icmp slt i64 %i, %end
  br i1 %more, label %loop, label %done
loop:
  %at = getelementptr double, ptr %job.partials, i64 %i
  %part = load double, ptr %at
  %larger = fadd double %sum, %part
  %next = add i64 %i, %job.sum_count
  br label %test
done:
  ret double %sum
}}

; Puts the address of the launch's argument number %i among the streams: bytes, and then arrays.
define internal void @unpack(ptr %job, ptr %object, i64 %i) nounwind {{
entry:
  {fields(Job, "job", "streams")}
  %is_bytes = icmp ult i64 %i, {FIRST_STREAM}
  br i1 %is_bytes, label %bytes, label %array
bytes:
  %text = call i64 @PyBytes_AsString(ptr %object)
  br label %note
array:
  {field_addresses(ArrayHeader, "object", "data")}
  %data = load i64, ptr %object.data.at
  br label %note
note:
  %start = phi i64 [%text, %bytes], [%data, %array]
  %start.at = getelementptr i64, ptr %job.streams, i64 %i
  {store_on_change("%start", "%start.at")}
  ret void
}}

define ptr @launch(ptr %self, ptr %args, i64 %count) nounwind {{
entry:{BUILTIN_PROLOGUE}
  {fields(Job, "context", "sum_count", "releases_gil")}
  br label %unpack.test
unpack.test:
  %i = phi i64 [0, %entry], [%i.next, %unpack]
  %unpack.more = icmp slt i64 %i, %count
  br i1 %unpack.more, label %unpack, label %unpacked
unpack:
  %object.at = getelementptr ptr, ptr %args, i64 %i
  %object = load ptr, ptr %object.at
  call void @unpack(ptr %context, ptr %object, i64 %i)
  %i.next = add i64 %i, 1
  br label %unpack.test
unpacked:
  %long = icmp ne i64 %context.releases_gil, 0
  br i1 %long, label %without_gil, label %with_gil
without_gil:
  %thread = call ptr @PyEval_SaveThread()
  call void @run(ptr %context)
  call void @PyEval_RestoreThread(ptr %thread)
  br label %finished
with_gil:
  call void @run(ptr %context)
  br label %finished
finished:
  %sums = call ptr @PyTuple_New(i64 %context.sum_count)
  %no_tuple = icmp eq ptr %sums, null
  br i1 %no_tuple, label %fail, label %pack.test
pack.test:
  %k = phi i64 [0, %finished], [%k.next, %pack]
  %pack.more = icmp slt i64 %k, %context.sum_count
  br i1 %pack.more, label %pack, label %done
pack:
  %sum = call double @total(ptr %context, i64 %k)
  %sum.object = call ptr @PyFloat_FromDouble(double %sum)
  call i32 @PyTuple_SetItem(ptr %sums, i64 %k, ptr %sum.object)
  %k.next = add i64 %k, 1
  %no_float = icmp eq ptr %sum.object, null
  br i1 %no_float, label %fail, label %pack.test
done:
  ret ptr %sums
fail:
  ret ptr null
}}

declare i64 @PyBytes_AsString(ptr)
declare ptr @PyFloat_FromDouble(double)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)"""


@once
def launcher() -> Builtin:
    return Builtin(_SOURCE, "launch")
