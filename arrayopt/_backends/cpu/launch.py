"""A job is one kernel over a list of chunks. This runs one, and adds up its sums."""

import ctypes

from .jit import BUILTIN_PROLOGUE, Builtin, Owner, field_addresses, fields, once, store_on_change
from .numpy_abi import ArrayHeader
from .vectors import VECTOR_BYTES


class Job(Owner):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("streams", ctypes.c_void_p),
        ("column_count", ctypes.c_int64),  # the first streams, which stay as they are
        ("slab_count", ctypes.c_int64),
        ("arguments", ctypes.c_void_p),
        ("argument_count", ctypes.c_int64),
        ("chunks", ctypes.c_void_p),
        ("chunk_count", ctypes.c_int64),
        ("partials", ctypes.c_void_p),  # a row of sums for each chunk
        ("sum_count", ctypes.c_int64),
        ("releases_gil", ctypes.c_int64),
        ("threads", ctypes.c_int64),
        ("shares", ctypes.c_void_p),  # the first chunk of each thread, and then the end
        ("seats", ctypes.c_void_p),
        ("share", ctypes.c_void_p),  # i1 (seats, job): run it on the pool, unless that is busy
    )


RUN_CHUNK = f"""
; Sums go backwards through a share, so each pass starts on what the last one left in the cache.
define internal void @run_chunk(ptr %job, i64 %turn, i64 %start, i64 %end) nounwind {{
  {fields(Job, "job", "kernel", "streams", "arguments", "chunks", "partials", "sum_count")}
  %backwards = icmp sgt i64 %job.sum_count, 0
  %last = sub i64 %end, 1
  %done = sub i64 %turn, %start
  %mirrored = sub i64 %last, %done
  %index = select i1 %backwards, i64 %mirrored, i64 %turn
  %chunk = getelementptr [6 x i64], ptr %job.chunks, i64 %index
  %row = mul i64 %index, %job.sum_count
  %sums = getelementptr double, ptr %job.partials, i64 %row
  call void %job.kernel(ptr %job.streams, ptr %job.arguments, ptr %chunk, ptr %sums)
  ret void
}}"""

_SOURCE = f"""{RUN_CHUNK}

define internal void @run(ptr %job) nounwind {{
entry:
  {fields(Job, "job", "chunk_count", "threads", "seats", "share")}
  %several = icmp sgt i64 %job.threads, 1
  br i1 %several, label %offer, label %test
offer:
  %shared = call i1 %job.share(ptr %job.seats, ptr %job)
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

; Notes the launch's argument number %i: it takes its slabs, then its numbers, then its vectors.
define internal void @unpack(ptr %job, ptr %object, i64 %i) nounwind {{
entry:
  {fields(Job, "job", "streams", "column_count", "slab_count", "arguments", "argument_count")}
  %k = sub i64 %i, %job.slab_count
  %is_number = icmp ult i64 %k, %job.argument_count
  br i1 %is_number, label %number, label %array
number:
  %value = call double @PyFloat_AsDouble(ptr %object)
  %value.at = getelementptr double, ptr %job.arguments, i64 %k
  store double %value, ptr %value.at
  ret void
array:
  {field_addresses(ArrayHeader, "object", "data")}
  %address = load i64, ptr %object.data.at
  %padded = add i64 %address, {VECTOR_BYTES - 1}
  %aligned = and i64 %padded, {-VECTOR_BYTES}
  %is_slab = icmp slt i64 %k, 0
  %start = select i1 %is_slab, i64 %aligned, i64 %address
  %skipped = select i1 %is_slab, i64 0, i64 %job.argument_count
  %among_arrays = sub i64 %i, %skipped
  %stream = add i64 %among_arrays, %job.column_count
  %start.at = getelementptr i64, ptr %job.streams, i64 %stream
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
  %error = call ptr @PyErr_Occurred()
  %failed = icmp ne ptr %error, null
  br i1 %failed, label %fail, label %start
start:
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

declare double @PyFloat_AsDouble(ptr)
declare ptr @PyFloat_FromDouble(double)
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyTuple_New(i64)
declare i32 @PyTuple_SetItem(ptr, i64, ptr)"""


@once
def launcher() -> Builtin:
    return Builtin(_SOURCE, "launch")
