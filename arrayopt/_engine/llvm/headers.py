"""Reads NumPy's array headers in native code, at nanoseconds an array.

It refuses nothing: it only tells whether arrays are still what the checks in Python accept.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._typing import Array
from ..reader import CHANGED, GAPS, MOVED, SAME, Expected, Reader
from .jit import BUILTIN_PROLOGUE, Builtin, field_addresses, fields
from .numpy_abi import ALIGNED, WRITEABLE, ArrayHeader, DtypeHeader

UNWATCHED, PARAMETER, GRADIENT = 0, 1, 2
_BEYOND = 2**63 - 1


class _Expected(ctypes.Structure):
    _fields_ = (
        ("type", ctypes.c_void_p),
        ("dtype", ctypes.c_int64),
        ("ndim", ctypes.c_int32),
        ("flags", ctypes.c_int32),  # those that must be set
        ("axes", ctypes.c_void_p),  # a length and a stride for each
        ("may_be_none", ctypes.c_int32),
        ("role", ctypes.c_int32),
        ("low", ctypes.c_int64),
        ("high", ctypes.c_int64),
    )


class _Context(ctypes.Structure):
    _fields_ = (
        ("expected", ctypes.c_void_p),
        ("count", ctypes.c_int64),
        ("addresses", ctypes.c_void_p),
        ("approved", ctypes.c_void_p),  # the addresses at which the parameters were disjoint
        ("parameters", ctypes.c_int64),  # they come first
        ("bounds", ctypes.c_void_p),  # a start and an end for each region, in order
        ("spare", ctypes.c_void_p),
        ("regions", ctypes.c_int64),
        ("none", ctypes.c_void_p),
    )


_SOURCE = f"""
define internal i1 @matches(ptr %array, ptr %want) nounwind {{
entry:
  {fields(ArrayHeader, "array", "ndim", "shape", "strides", "dtype", "flags")}
  {fields(_Expected, "want", "dtype", "ndim", "flags", "axes")}
  {fields(DtypeHeader, "array.dtype", "identity")}
  %flags = and i32 %array.flags, %want.flags
  %same.flags = icmp eq i32 %flags, %want.flags
  %same.dtype = icmp eq i64 %array.dtype.identity, %want.dtype
  %same.ndim = icmp eq i32 %array.ndim, %want.ndim
  %same.kind = and i1 %same.flags, %same.dtype
  %same = and i1 %same.kind, %same.ndim
  br i1 %same, label %test, label %no
test:
  %i = phi i32 [0, %entry], [%next, %axis]
  %more = icmp slt i32 %i, %want.ndim
  br i1 %more, label %axis, label %yes
axis:
  %length.at = getelementptr i64, ptr %array.shape, i32 %i
  %stride.at = getelementptr i64, ptr %array.strides, i32 %i
  %want.length.at = getelementptr [2 x i64], ptr %want.axes, i32 %i, i32 0
  %want.stride.at = getelementptr [2 x i64], ptr %want.axes, i32 %i, i32 1
  %length = load i64, ptr %length.at
  %stride = load i64, ptr %stride.at
  %want.length = load i64, ptr %want.length.at
  %want.stride = load i64, ptr %want.stride.at
  %same.length = icmp eq i64 %length, %want.length
  %same.stride = icmp eq i64 %stride, %want.stride
  %same.axis = and i1 %same.length, %same.stride
  %next = add i32 %i, 1
  br i1 %same.axis, label %test, label %no
yes:
  ret i1 true
no:
  ret i1 false
}}

; Finds the first region that ends after %start. The last region is beyond every address.
define internal i1 @touches(ptr %context, i64 %start, i64 %end) nounwind {{
entry:
  {fields(_Context, "context", "bounds", "regions")}
  br label %test
test:
  %low = phi i64 [0, %entry], [%low.next, %halve]
  %high = phi i64 [%context.regions, %entry], [%high.next, %halve]
  %open = icmp slt i64 %low, %high
  br i1 %open, label %halve, label %found
halve:
  %twice = add i64 %low, %high
  %middle = lshr i64 %twice, 1
  %after = add i64 %middle, 1
  %middle.at = getelementptr [2 x i64], ptr %context.bounds, i64 %middle, i32 1
  %middle.end = load i64, ptr %middle.at
  %before = icmp sle i64 %middle.end, %start
  %low.next = select i1 %before, i64 %after, i64 %low
  %high.next = select i1 %before, i64 %high, i64 %middle
  br label %test
found:
  %region.at = getelementptr [2 x i64], ptr %context.bounds, i64 %low
  %region = load i64, ptr %region.at
  %touching = icmp slt i64 %region, %end
  ret i1 %touching
}}

define internal i32 @compare(ptr %first, ptr %second) nounwind {{
  %a = load i64, ptr %first
  %b = load i64, ptr %second
  %less = icmp slt i64 %a, %b
  %greater = icmp sgt i64 %a, %b
  %at_least = zext i1 %greater to i32
  %order = select i1 %less, i32 -1, i32 %at_least
  ret i32 %order
}}

; Approves parameters that have moved, if their ranges are plainly apart. Otherwise changes nothing.
define internal i1 @approve(ptr %context) nounwind {{
entry:
  {fields(_Context, "context", "expected", "addresses", "approved", "parameters")}
  {fields(_Context, "context", "bounds", "spare", "regions")}
  %were_approved = icmp ne i64 %context.regions, 0
  br i1 %were_approved, label %gather, label %no
gather:
  %i = phi i64 [0, %entry], [%i.next, %gather]
  %found = phi i64 [0, %entry], [%count, %gather]
  %want = getelementptr [{ctypes.sizeof(_Expected)} x i8], ptr %context.expected, i64 %i
  {fields(_Expected, "want", "role", "low", "high")}
  %address.at = getelementptr i64, ptr %context.addresses, i64 %i
  %address = load i64, ptr %address.at
  %start = add i64 %address, %want.low
  %end = add i64 %address, %want.high
  %start.at = getelementptr [2 x i64], ptr %context.spare, i64 %found, i32 0
  %end.at = getelementptr [2 x i64], ptr %context.spare, i64 %found, i32 1
  store i64 %start, ptr %start.at
  store i64 %end, ptr %end.at
  %is_watched = icmp eq i32 %want.role, {PARAMETER}
  %kept = zext i1 %is_watched to i64
  %count = add i64 %found, %kept
  %i.next = add i64 %i, 1
  %gather.more = icmp slt i64 %i.next, %context.parameters
  br i1 %gather.more, label %gather, label %sort
sort:
  call void @qsort(ptr %context.spare, i64 %count, i64 16, ptr @compare)
  %last.at = getelementptr [2 x i64], ptr %context.spare, i64 %count
  store <2 x i64> splat (i64 {_BEYOND}), ptr %last.at, align 8
  br label %test
test:
  %k = phi i64 [0, %sort], [%k.next, %next]
  %k.next = add i64 %k, 1
  %earlier.at = getelementptr [2 x i64], ptr %context.spare, i64 %k, i32 1
  %later.at = getelementptr [2 x i64], ptr %context.spare, i64 %k.next, i32 0
  %earlier = load i64, ptr %earlier.at
  %later = load i64, ptr %later.at
  %apart = icmp sle i64 %earlier, %later
  br i1 %apart, label %next, label %no
next:
  %test.more = icmp slt i64 %k.next, %count
  br i1 %test.more, label %test, label %yes
yes:
  store ptr %context.spare, ptr %context.bounds.at
  store ptr %context.bounds, ptr %context.spare.at
  store i64 %count, ptr %context.regions.at
  %bytes = mul i64 %context.parameters, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %context.approved, ptr %context.addresses, i64 %bytes, i1 0)
  ret i1 true
no:
  ret i1 false
}}

define internal i64 @read_one(ptr %context, ptr %array, i64 %i) nounwind {{
entry:
  {fields(_Context, "context", "expected", "addresses", "approved", "none")}
  %address.at = getelementptr i64, ptr %context.addresses, i64 %i
  %want = getelementptr [{ctypes.sizeof(_Expected)} x i8], ptr %context.expected, i64 %i
  {fields(_Expected, "want", "type", "axes", "may_be_none", "role", "low", "high")}
  {fields(ArrayHeader, "array", "type")}
  %same.type = icmp eq ptr %array.type, %want.type
  br i1 %same.type, label %typed, label %other
other:
  %is_missing = icmp eq ptr %array, %context.none
  %may_miss = icmp ne i32 %want.may_be_none, 0
  %is_gap = and i1 %is_missing, %may_miss
  br i1 %is_gap, label %gap, label %changed
gap:
  store i64 0, ptr %address.at
  ret i64 {GAPS}
typed:
  %is_none = icmp eq ptr %want.axes, null
  br i1 %is_none, label %same, label %compare
compare:
  %matching = call i1 @matches(ptr %array, ptr %want)
  br i1 %matching, label %note, label %changed
note:
  {field_addresses(ArrayHeader, "array", "data")}
  %address = load i64, ptr %array.data.at
  %noted = load i64, ptr %address.at
  %is_noted = icmp eq i64 %address, %noted
  br i1 %is_noted, label %placed, label %renote
renote:
  ; Only on a change, since a store takes the table out of the workers' caches.
  store i64 %address, ptr %address.at
  br label %placed
placed:
  switch i32 %want.role, label %same [i32 {PARAMETER}, label %stays i32 {GRADIENT}, label %apart]
stays:
  %approved.at = getelementptr i64, ptr %context.approved, i64 %i
  %approved = load i64, ptr %approved.at
  %stayed = icmp eq i64 %address, %approved
  br i1 %stayed, label %same, label %moved
apart:
  %start = add i64 %address, %want.low
  %end = add i64 %address, %want.high
  %touching = call i1 @touches(ptr %context, i64 %start, i64 %end)
  br i1 %touching, label %moved, label %same
same:
  ret i64 {SAME}
moved:
  ret i64 {MOVED}
changed:
  ret i64 {CHANGED}
}}

define ptr @read_headers(ptr %self, ptr %args, i64 %count) nounwind {{
entry:{BUILTIN_PROLOGUE}
  {fields(_Context, "context", "count", "parameters")}
  %list = load ptr, ptr %args
  %size = call i64 @PyList_Size(ptr %list)
  %same.size = icmp eq i64 %size, %context.count
  br i1 %same.size, label %loop, label %done
loop:
  %i = phi i64 [0, %entry], [%next, %go_on]
  %so_far = phi i64 [{SAME}, %entry], [%all, %go_on]
  %array = call ptr @PyList_GetItem(ptr %list, i64 %i)
  %one = call i64 @read_one(ptr %context, ptr %array, i64 %i)
  %both = or i64 %one, %so_far
  %next = add i64 %i, 1
  %has_parameters = icmp eq i64 %next, %context.parameters
  %have_moved = icmp eq i64 %both, {MOVED}
  %may_approve = and i1 %has_parameters, %have_moved
  br i1 %may_approve, label %try, label %go_on
try:
  %approved = call i1 @approve(ptr %context)
  %after = select i1 %approved, i64 {SAME}, i64 {MOVED}
  br label %go_on
go_on:
  %all = phi i64 [%both, %loop], [%after, %try]
  %more = icmp slt i64 %next, %size
  br i1 %more, label %loop, label %done
done:
  %verdict = phi i64 [{CHANGED}, %entry], [%all, %go_on]
  %result = call ptr @PyLong_FromLongLong(i64 %verdict)
  ret ptr %result
}}

declare void @qsort(ptr, i64, i64, ptr)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyLong_FromLongLong(i64)"""


@functools.cache
def _builtin() -> Builtin:
    return Builtin(_SOURCE, "read_headers")


def _pack(expected: Expected | None) -> tuple[_Expected, Any]:
    """The structure, and the memory that it points to."""
    if expected is None:
        return _Expected(id(type(None))), None
    kind, (dtype, flags, shape, strides), may_be_none, watch = expected
    pairs = [number for axis in zip(shape, strides, strict=True) for number in axis]
    axes = (ctypes.c_int64 * (len(pairs) + 1))(*pairs)
    want = _Expected(id(kind), dtype, len(shape), 0, ctypes.addressof(axes), may_be_none)
    if watch:
        want.role, want.low, want.high = PARAMETER if watch.is_parameter else GRADIENT, *watch[1:]
    want.flags = flags & (ALIGNED | WRITEABLE if want.role == PARAMETER else ALIGNED)
    return want, axes


def header_of(array: Array) -> Any:
    fixed = DtypeHeader.from_address(id(array.dtype)).identity, array.flags.num
    return *fixed, array.shape, array.strides


class NativeReader(Reader):
    """Each array is None or exactly an ndarray."""

    def __init__(self, expected: Sequence[Expected | None], addresses: NDArray[np.int64]) -> None:
        self._addresses = addresses
        self._approved = np.zeros_like(addresses)
        watched = [i for i, e in enumerate(expected) if e and e.watch and e.watch.is_parameter]
        self._bounds = np.full((2, len(watched) + 1, 2), _BEYOND)
        packed = {each: _pack(each) for each in set(expected)}
        table = (_Expected * len(expected))(*[packed[each][0] for each in expected])
        self._context = _Context(
            ctypes.addressof(table),
            len(expected),
            addresses.ctypes.data,
            self._approved.ctypes.data,
            max(watched, default=-1) + 1,
            *(half.ctypes.data for half in self._bounds),
            none=id(None),
        )
        held = table, packed, addresses, self._approved, self._bounds
        self.read = _builtin().bind(self._context, held)  # type: ignore[method-assign]

    def approve(self, starts: list[int], ends: list[int]) -> None:
        self._bounds[:, : len(starts) + 1] = np.transpose([[*starts, _BEYOND], [*ends, _BEYOND]])
        self._context.regions = len(starts)
        self._approved[:] = self._addresses
