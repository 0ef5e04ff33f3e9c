"""The address ranges that hold a step's parameters, where native code can search them."""

import ctypes

import numpy as np

from .jit import fields

_BEYOND = 2**63 - 1


class NativeRegions(ctypes.Structure):
    """The checks in Python give the first ranges, since they also rule out self-overlap."""

    _fields_ = (
        ("count", ctypes.c_int64),
        ("bounds", ctypes.c_void_p),  # a start and an end for each, in order
        ("proposed", ctypes.c_void_p),
    )

    def __init__(self, most: int) -> None:
        self._memory = np.full((2, most + 1, 2), _BEYOND)
        super().__init__(0, *(half.ctypes.data for half in self._memory))

    def assign(self, starts: list[int], ends: list[int]) -> None:
        self._memory[:, : len(starts) + 1] = np.transpose([[*starts, _BEYOND], [*ends, _BEYOND]])
        self.count = len(starts)


SOURCE = f"""
; Finds the first region that ends after %start. The last region is beyond every address.
define internal i1 @touches(ptr %regions, i64 %start, i64 %end) nounwind {{
entry:
  {fields(NativeRegions, "regions", "bounds", "count")}
  br label %test
test:
  %low = phi i64 [0, %entry], [%low.next, %halve]
  %high = phi i64 [%regions.count, %entry], [%high.next, %halve]
  %open = icmp slt i64 %low, %high
  br i1 %open, label %halve, label %found
halve:
  %twice = add i64 %low, %high
  %middle = lshr i64 %twice, 1
  %after = add i64 %middle, 1
  %middle.at = getelementptr [2 x i64], ptr %regions.bounds, i64 %middle, i32 1
  %middle.end = load i64, ptr %middle.at
  %before = icmp sle i64 %middle.end, %start
  %low.next = select i1 %before, i64 %after, i64 %low
  %high.next = select i1 %before, i64 %high, i64 %middle
  br label %test
found:
  %region.at = getelementptr [2 x i64], ptr %regions.bounds, i64 %low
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

define internal void @propose(ptr %regions, i64 %k, i64 %start, i64 %end) nounwind {{
  {fields(NativeRegions, "regions", "proposed")}
  %start.at = getelementptr [2 x i64], ptr %regions.proposed, i64 %k, i32 0
  %end.at = getelementptr [2 x i64], ptr %regions.proposed, i64 %k, i32 1
  store i64 %start, ptr %start.at
  store i64 %end, ptr %end.at
  ret void
}}

; The proposed ranges take the place of earlier ones, if no two of them touch.
define internal i1 @adopt(ptr %regions, i64 %count) nounwind {{
entry:
  {fields(NativeRegions, "regions", "count", "bounds", "proposed")}
  %has_earlier = icmp ne i64 %regions.count, 0
  br i1 %has_earlier, label %sort, label %no
sort:
  call void @qsort(ptr %regions.proposed, i64 %count, i64 16, ptr @compare)
  call void @propose(ptr %regions, i64 %count, i64 {_BEYOND}, i64 {_BEYOND})
  br label %test
test:
  %k = phi i64 [0, %sort], [%k.next, %next]
  %k.next = add i64 %k, 1
  %earlier.at = getelementptr [2 x i64], ptr %regions.proposed, i64 %k, i32 1
  %later.at = getelementptr [2 x i64], ptr %regions.proposed, i64 %k.next, i32 0
  %earlier = load i64, ptr %earlier.at
  %later = load i64, ptr %later.at
  %apart = icmp sle i64 %earlier, %later
  br i1 %apart, label %next, label %no
next:
  %more = icmp slt i64 %k.next, %count
  br i1 %more, label %test, label %yes
yes:
  store ptr %regions.proposed, ptr %regions.bounds.at
  store ptr %regions.bounds, ptr %regions.proposed.at
  store i64 %count, ptr %regions.count.at
  ret i1 true
no:
  ret i1 false
}}

declare void @qsort(ptr, i64, i64, ptr)"""
