"""Reads NumPy's array headers in native code, at nanoseconds an array.

It refuses nothing: it only tells whether arrays are still what the checks in Python accept.
"""

import ctypes
import itertools
from collections.abc import Sequence

import numpy as np

from ..._arrays.overlap import NOWHERE, Overlaps
from ..._arrays.types import Indices, cached
from ..reader import CHANGED, MAY_OVERLAP, MISSING, MOVED, SAME, Expected, Read
from .jit import BUILTIN_PROLOGUE, Builtin, Owner, field_addresses, fields, store_on_change
from .lock import once
from .numpy_abi import ALIGNED, WRITEABLE, ArrayHeader, DtypeHeader
from .source import load

UNWATCHED, PARAMETER, INPUT = range(3)
"""What matters about the place of an array in memory."""


class _Expected(ctypes.Structure):
    """A length and a stride for each axis follow it. `flags` are those that must be set."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in ("type", "dtype", "ndim", "flags", "may_be_none", "role", "low", "high")
    )


class _Context(Owner):
    _fields_ = (
        ("records", ctypes.c_void_p),
        ("record_of", ctypes.c_void_p),  # for each array, the word at which its record starts
        ("count", ctypes.c_int64),
        ("addresses", ctypes.c_void_p),
        ("approved", ctypes.c_void_p),
        ("ranges", ctypes.c_void_p),
        ("range_count", ctypes.c_int64),
        ("none", ctypes.c_void_p),
    )


_SOURCE = f"""
define internal i1 @matches(ptr %array, ptr %want) nounwind {{
entry:
  {fields(ArrayHeader, "array", "ndim", "shape", "strides", "dtype", "flags")}
  {fields(_Expected, "want", "dtype", "ndim", "flags")}
  {fields(DtypeHeader, "array.dtype", "identity")}
  %axes = getelementptr i8, ptr %want, i64 {ctypes.sizeof(_Expected)}
  %ndim = zext i32 %array.ndim to i64
  %all.flags = zext i32 %array.flags to i64
  %flags = and i64 %all.flags, %want.flags
  %same.flags = icmp eq i64 %flags, %want.flags
  %same.dtype = icmp eq i64 %array.dtype.identity, %want.dtype
  %same.ndim = icmp eq i64 %ndim, %want.ndim
  %same.kind = and i1 %same.flags, %same.dtype
  %same = and i1 %same.kind, %same.ndim
  br i1 %same, label %test, label %no
test:
  %i = phi i64 [0, %entry], [%next, %axis]
  %more = icmp slt i64 %i, %ndim
  br i1 %more, label %axis, label %yes
axis:
  %pair = getelementptr [2 x i64], ptr %axes, i64 %i
  {load("%length", "i64", "%array.shape", "%i")}
  {load("%stride", "i64", "%array.strides", "%i")}
  {load("%want.length", "i64", "%pair", "0")}
  {load("%want.stride", "i64", "%pair", "1")}
  %same.length = icmp eq i64 %length, %want.length
  %same.stride = icmp eq i64 %stride, %want.stride
  %same.axis = and i1 %same.length, %same.stride
  %next = add i64 %i, 1
  br i1 %same.axis, label %test, label %no
yes:
  ret i1 true
no:
  ret i1 false
}}

; Compares a range with the first of the parameters' that ends after its start, or with their last.
define internal i1 @touches(ptr %context, i64 %start, i64 %end) nounwind {{
entry:
  {fields(_Context, "context", "ranges", "range_count")}
  %ends = getelementptr i64, ptr %context.ranges, i64 %context.range_count
  %last = sub i64 %context.range_count, 1
  br label %test
test:
  %low = phi i64 [0, %entry], [%low.next, %halve]
  %high = phi i64 [%last, %entry], [%high.next, %halve]
  %open = icmp slt i64 %low, %high
  br i1 %open, label %halve, label %found
halve:
  %twice = add i64 %low, %high
  %middle = lshr i64 %twice, 1
  %after = add i64 %middle, 1
  {load("%middle.end", "i64", "%ends", "%middle")}
  %before = icmp sle i64 %middle.end, %start
  %low.next = select i1 %before, i64 %after, i64 %low
  %high.next = select i1 %before, i64 %high, i64 %middle
  br label %test
found:
  {load("%found.start", "i64", "%context.ranges", "%low")}
  {load("%found.end", "i64", "%ends", "%low")}
  %starts.in.time = icmp slt i64 %found.start, %end
  %ends.in.time = icmp slt i64 %start, %found.end
  %touching = and i1 %starts.in.time, %ends.in.time
  ret i1 %touching
}}

define internal i64 @read_one(ptr %context, ptr %array, i64 %i) nounwind {{
entry:
  {fields(_Context, "context", "records", "record_of", "addresses", "approved", "none")}
  {load("%record", "i64", "%context.record_of", "%i")}
  %want = getelementptr i64, ptr %context.records, i64 %record
  {fields(_Expected, "want", "type", "may_be_none", "role", "low", "high")}
  {fields(ArrayHeader, "array", "type")}
  %address.at = getelementptr i64, ptr %context.addresses, i64 %i
  %type = ptrtoint ptr %array.type to i64
  %same.type = icmp eq i64 %type, %want.type
  %is_none = icmp eq ptr %array, %context.none
  br i1 %is_none, label %none, label %some
none:
  br i1 %same.type, label %same, label %unexpected
unexpected:
  store i64 0, ptr %address.at
  %may_be_none = icmp ne i64 %want.may_be_none, 0
  %verdict = select i1 %may_be_none, i64 {MISSING}, i64 {CHANGED}
  ret i64 %verdict
some:
  br i1 %same.type, label %compare, label %changed
compare:
  %matching = call i1 @matches(ptr %array, ptr %want)
  br i1 %matching, label %note, label %changed
note:
  {field_addresses(ArrayHeader, "array", "data")}
  %address = load i64, ptr %array.data.at
  {store_on_change("%address", "%address.at")}
  switch i64 %want.role, label %same [i64 {PARAMETER}, label %stays i64 {INPUT}, label %apart]
stays:
  {load("%approved", "i64", "%context.approved", "%i")}
  %stayed = icmp eq i64 %address, %approved
  %moved = select i1 %stayed, i64 {SAME}, i64 {MOVED}
  ret i64 %moved
apart:
  %start = add i64 %address, %want.low
  %end = add i64 %address, %want.high
  %touching = call i1 @touches(ptr %context, i64 %start, i64 %end)
  %overlap = select i1 %touching, i64 {MAY_OVERLAP}, i64 {SAME}
  ret i64 %overlap
same:
  ret i64 {SAME}
changed:
  ret i64 {CHANGED}
}}

define ptr @read_headers(ptr %self, ptr %args, i64 %count) nounwind {{
entry:{BUILTIN_PROLOGUE}
  {fields(_Context, "context", "count")}
  %list = load ptr, ptr %args
  %size = call i64 @PyList_Size(ptr %list)
  %same.size = icmp eq i64 %size, %context.count
  br i1 %same.size, label %loop, label %done
loop:
  %i = phi i64 [0, %entry], [%next, %loop]
  %so_far = phi i64 [{SAME}, %entry], [%all, %loop]
  %array = call ptr @PyList_GetItem(ptr %list, i64 %i)
  %one = call i64 @read_one(ptr %context, ptr %array, i64 %i)
  %all = or i64 %one, %so_far
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %size
  br i1 %more, label %loop, label %done
done:
  %verdict = phi i64 [{CHANGED}, %entry], [%all, %loop]
  %result = call ptr @PyLong_FromLongLong(i64 %verdict)
  ret ptr %result
}}

declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyLong_FromLongLong(i64)"""


@once
def _builtin() -> Builtin:
    return Builtin(_SOURCE, "read_headers")


@cached
def _record(expected: Expected | None) -> list[int]:
    """The words of an `_Expected`, and of its axes."""
    if expected is None:
        return [id(type(None)), *[0] * (len(_Expected._fields_) - 1)]
    (dtype, _, flags, shape, strides), place = expected.header, expected.footprint
    role = UNWATCHED if place is NOWHERE else PARAMETER if expected.is_parameter else INPUT
    flags &= ALIGNED | WRITEABLE if role == PARAMETER else ALIGNED
    identity = DtypeHeader.from_address(id(dtype)).identity
    record = [id(expected.kind), identity, len(shape), flags, expected.may_be_none, role]
    return [*record, place.low, place.high, *itertools.chain(*zip(shape, strides, strict=True))]


def native_reader(
    expected: Sequence[Expected | None], addresses: Indices, overlaps: Overlaps
) -> Read:
    """Each array is None or exactly an ndarray."""
    words: list[int] = []
    starts = {}
    for each in set(expected):
        starts[each] = len(words)
        words += _record(each)
    context = _Context(count=len(expected), range_count=len(overlaps.approved), none=id(None))
    context.point_to(
        records=np.array(words, np.int64),
        record_of=np.array(list(map(starts.get, expected)), np.int64),
        addresses=addresses,
        approved=overlaps.approved,
        ranges=overlaps.ranges,
    )
    return _builtin().bind(context)
