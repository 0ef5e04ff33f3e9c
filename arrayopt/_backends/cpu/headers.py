"""Reads NumPy's array headers in native code, at nanoseconds an array.

It refuses nothing: it only tells whether arrays are still what the checks in Python accept.
"""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._arrays.types import Array
from ..reader import CHANGED, GAPS, MOVED, SAME, Expected, Reader
from . import regions
from .jit import BUILTIN_PROLOGUE, Builtin, field_addresses, fields, once, store_on_change
from .numpy_abi import ALIGNED, WRITEABLE, ArrayHeader, DtypeHeader

PARAMETER, GRADIENT = 1, 2
"""The roles of watched arrays."""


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
        ("regions", ctypes.c_void_p),
        ("none", ctypes.c_void_p),
    )


_SOURCE = f"""{regions.SOURCE}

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

; Approves parameters that have moved, if their ranges are plainly apart. Otherwise changes nothing.
define internal i1 @approve(ptr %context) nounwind {{
entry:
  {fields(_Context, "context", "expected", "addresses", "approved", "parameters", "regions")}
  br label %gather
gather:
  %i = phi i64 [0, %entry], [%i.next, %gather]
  %found = phi i64 [0, %entry], [%count, %gather]
  %want = getelementptr [{ctypes.sizeof(_Expected)} x i8], ptr %context.expected, i64 %i
  {fields(_Expected, "want", "role", "low", "high")}
  %address.at = getelementptr i64, ptr %context.addresses, i64 %i
  %address = load i64, ptr %address.at
  %start = add i64 %address, %want.low
  %end = add i64 %address, %want.high
  call void @propose(ptr %context.regions, i64 %found, i64 %start, i64 %end)
  %is_watched = icmp eq i32 %want.role, {PARAMETER}
  %kept = zext i1 %is_watched to i64
  %count = add i64 %found, %kept
  %i.next = add i64 %i, 1
  %more = icmp slt i64 %i.next, %context.parameters
  br i1 %more, label %gather, label %decide
decide:
  %apart = call i1 @adopt(ptr %context.regions, i64 %count)
  br i1 %apart, label %note, label %done
note:
  %bytes = mul i64 %context.parameters, 8
  call void @llvm.memcpy.p0.p0.i64(ptr %context.approved, ptr %context.addresses, i64 %bytes, i1 0)
  br label %done
done:
  ret i1 %apart
}}

define internal i64 @read_one(ptr %context, ptr %array, i64 %i) nounwind {{
entry:
  {fields(_Context, "context", "expected", "addresses", "approved", "regions", "none")}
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
  {store_on_change("%address", "%address.at")}
  switch i32 %want.role, label %same [i32 {PARAMETER}, label %stays i32 {GRADIENT}, label %apart]
stays:
  %approved.at = getelementptr i64, ptr %context.approved, i64 %i
  %approved = load i64, ptr %approved.at
  %stayed = icmp eq i64 %address, %approved
  br i1 %stayed, label %same, label %moved
apart:
  %start = add i64 %address, %want.low
  %end = add i64 %address, %want.high
  %touching = call i1 @touches(ptr %context.regions, i64 %start, i64 %end)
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

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
declare i64 @PyList_Size(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyLong_FromLongLong(i64)"""


@once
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
        self._regions = regions.NativeRegions(len(watched))
        packed = {each: _pack(each) for each in set(expected)}
        table = (_Expected * len(expected))(*[packed[each][0] for each in expected])
        context = _Context(
            ctypes.addressof(table),
            len(expected),
            addresses.ctypes.data,
            self._approved.ctypes.data,
            max(watched, default=-1) + 1,
            ctypes.addressof(self._regions),
            id(None),
        )
        held = table, packed, addresses, self._approved, self._regions
        self.read = _builtin().bind(context, held)  # type: ignore[method-assign]

    def approve(self, starts: list[int], ends: list[int]) -> None:
        self._regions.assign(starts, ends)
        self._approved[:] = self._addresses
