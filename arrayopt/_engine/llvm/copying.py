"""A kernel that copies boxes of elements between arrays of any strides."""

import ctypes
import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .jit import NativeCode, fields

BOX_ELEMENTS = 1 << 14
"""Both ends of a box stay in the cache, even where one is the other's transpose."""
ITEMSIZES = (2, 4, 8, 16)
UNROLLED = 8


class _Chunk(ctypes.Structure):
    """The kernel's two streams are tables of addresses: the sources, and the targets."""

    _fields_ = (
        ("array", ctypes.c_int64),
        ("source", ctypes.c_int64),  # in bytes from the array's address
        ("target", ctypes.c_int64),
        ("itemsize", ctypes.c_int64),
        ("axes", ctypes.c_void_p),
        ("ndim", ctypes.c_int64),
    )


class _Axis(ctypes.Structure):
    _fields_ = (("length", ctypes.c_int64), ("source", ctypes.c_int64), ("target", ctypes.c_int64))


def _move(name: str, element: str, index: str) -> str:
    return f"""%{name}.read = mul i64 {index}, %axis.source
  %{name}.written = mul i64 {index}, %axis.target
  %{name}.from = getelementptr i8, ptr %from, i64 %{name}.read
  %{name}.to = getelementptr i8, ptr %to, i64 %{name}.written
  %{name} = load {element}, ptr %{name}.from, align 1
  store {element} %{name}, ptr %{name}.to, align 1"""


def _box(itemsize: int) -> str:
    element = f"i{8 * itemsize}"
    several = "\n  ".join(_move(f"e{k}", element, str(k)) for k in range(UNROLLED))
    return f"""
define internal void @box{itemsize}(ptr %source, ptr %target, ptr %axis, i64 %ndim) nounwind {{
entry:
  {fields(_Axis, "axis", "length", "source", "target")}
  %innermost = icmp eq i64 %ndim, 1
  br i1 %innermost, label %row, label %outer
outer:
  %n = phi i64 [0, %entry], [%n.next, %outer]
  %read = mul i64 %n, %axis.source
  %written = mul i64 %n, %axis.target
  %inner.source = getelementptr i8, ptr %source, i64 %read
  %inner.target = getelementptr i8, ptr %target, i64 %written
  %inner.axis = getelementptr i8, ptr %axis, i64 {ctypes.sizeof(_Axis)}
  %inner.ndim = sub i64 %ndim, 1
  call void @box{itemsize}(ptr %inner.source, ptr %inner.target, ptr %inner.axis, i64 %inner.ndim)
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %axis.length
  br i1 %more, label %outer, label %done
row:
  %reads.densely = icmp eq i64 %axis.source, {itemsize}
  %writes.densely = icmp eq i64 %axis.target, {itemsize}
  %dense = and i1 %reads.densely, %writes.densely
  br i1 %dense, label %whole, label %test
whole:
  %bytes = mul i64 %axis.length, {itemsize}
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  br label %done
test:
  %left = phi i64 [%axis.length, %row], [%left.next, %advance]
  %from = phi ptr [%source, %row], [%from.next, %advance]
  %to = phi ptr [%target, %row], [%to.next, %advance]
  %many = icmp sge i64 %left, {UNROLLED}
  br i1 %many, label %several, label %one
several:
  {several}
  br label %advance
one:
  {_move("last", element, "0")}
  br label %advance
advance:
  %count = phi i64 [{UNROLLED}, %several], [1, %one]
  %from.step = mul i64 %count, %axis.source
  %to.step = mul i64 %count, %axis.target
  %from.next = getelementptr i8, ptr %from, i64 %from.step
  %to.next = getelementptr i8, ptr %to, i64 %to.step
  %left.next = sub i64 %left, %count
  %any = icmp sgt i64 %left.next, 0
  br i1 %any, label %test, label %done
done:
  ret void
}}"""


def _source() -> str:
    cases = " ".join(f"i64 {size}, label %size{size}" for size in ITEMSIZES)
    calls = "\n".join(
        f"""size{size}:
  call void @box{size}(ptr %source, ptr %target, ptr %chunk.axes, i64 %chunk.ndim)
  ret void"""
        for size in ITEMSIZES
    )
    return f"""{"".join(map(_box, ITEMSIZES))}

; An array whose address is 0 at either end is left alone.
define void @copy(ptr %streams, ptr %arguments, ptr %chunk, ptr %sums) nounwind {{
entry:
  {fields(_Chunk, "chunk", "array", "source", "target", "itemsize", "axes", "ndim")}
  %targets.at = getelementptr ptr, ptr %streams, i64 1
  %sources = load ptr, ptr %streams
  %targets = load ptr, ptr %targets.at
  %from.at = getelementptr ptr, ptr %sources, i64 %chunk.array
  %to.at = getelementptr ptr, ptr %targets, i64 %chunk.array
  %from = load ptr, ptr %from.at
  %to = load ptr, ptr %to.at
  %source = getelementptr i8, ptr %from, i64 %chunk.source
  %target = getelementptr i8, ptr %to, i64 %chunk.target
  %no.source = icmp eq ptr %from, null
  %no.target = icmp eq ptr %to, null
  %absent = or i1 %no.source, %no.target
  br i1 %absent, label %done, label %choose
choose:
  switch i64 %chunk.itemsize, label %done [{cases}]
{calls}
done:
  ret void
}}

declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"""


@functools.cache
def code() -> NativeCode:
    return NativeCode(_source())


class Boxes(NamedTuple):
    chunks: NDArray[np.int64]
    """With 0 for the array."""
    sizes: NDArray[np.int64]
    axes: NDArray[np.int64]
    """What the chunks point to."""


def boxes(
    shape: tuple[int, ...], source: tuple[int, ...], target: tuple[int, ...], itemsize: int
) -> Boxes:
    """Cut the copying of a non-empty array with these strides into chunks."""
    axes = np.array(_merged(shape, source, target), np.int64)
    lengths, strides = axes[:, 0], axes[:, 1:]
    # Halving where even the nearer end reaches farthest leaves both ends with long runs.
    box, nearer = lengths.tolist(), np.maximum(abs(strides).min(axis=1), 1).tolist()
    while math.prod(box) > BOX_ELEMENTS:
        widest = max(range(len(box)), key=lambda k: (box[k] - 1) * nearer[k])
        box[widest] = -(-box[widest] // 2)
    starts = map(range, [0] * len(box), lengths, box)
    corners = np.array(list(itertools.product(*starts)), np.int64)
    own = np.tile(axes, (len(corners), 1, 1))
    own[:, :, 0] = np.minimum(box, lengths - corners)
    chunks = np.empty((len(corners), len(_Chunk._fields_)), np.int64)
    chunks[:] = 0, 0, 0, itemsize, own.ctypes.data, len(axes)
    chunks[:, 1:3] = corners @ strides
    chunks[:, 4] += own[0].nbytes * np.arange(len(corners))
    return Boxes(chunks, own[:, :, 0].prod(axis=1), own)


def _merged(
    shape: tuple[int, ...], source: tuple[int, ...], target: tuple[int, ...]
) -> list[tuple[int, int, int]]:
    """As few axes as will do, with the one on which the target is densest last."""
    axes = [axis for axis in zip(shape, source, target, strict=True) if axis[0] > 1]
    merged: list[tuple[int, int, int]] = []
    for length, read, written in sorted(axes, key=lambda axis: -abs(axis[2])):
        continues = merged and merged[-1][1:] == (length * read, length * written)
        merged.append((length * (merged.pop()[0] if continues else 1), read, written))
    return merged or [(1, 0, 0)]
