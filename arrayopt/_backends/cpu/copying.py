"""A kernel that copies boxes of elements between arrays of any strides."""

import ctypes
import functools

from .jit import NativeCode, fields
from .vectors import VECTOR_BYTES

UNROLLED = 8


class Chunk(ctypes.Structure):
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


def _at(name: str, base: str, index: object, stride: object) -> str:
    return f"""%{name}.offset = mul i64 {index}, {stride}
  %{name} = getelementptr i8, ptr {base}, i64 %{name}.offset"""


def _row(name: str, itemsize: int, reads: object, writes: object) -> str:
    """A loop over one axis. A stride that is known here leaves more registers for the other."""

    def move(label: str, index: int) -> str:
        return f"""{_at(f"{label}.from", "%from", index, reads)}
  {_at(f"{label}.to", "%to", index, writes)}
  %{label} = load i{8 * itemsize}, ptr %{label}.from, align 1
  store i{8 * itemsize} %{label}, ptr %{label}.to, align 1"""

    several = "\n  ".join(move(f"e{k}", k) for k in range(UNROLLED))
    return f"""
define internal void @{name}{itemsize}(ptr %source, ptr %target, ptr %axis) nounwind {{
entry:
  {fields(_Axis, "axis", "length", "source", "target")}
  br label %test
test:
  %left = phi i64 [%axis.length, %entry], [%left.many, %several], [%left.one, %one]
  %from = phi ptr [%source, %entry], [%from.many, %several], [%from.one, %one]
  %to = phi ptr [%target, %entry], [%to.many, %several], [%to.one, %one]
  %many = icmp sge i64 %left, {UNROLLED}
  br i1 %many, label %several, label %few
several:
  {several}
  {_at("from.many", "%from", UNROLLED, reads)}
  {_at("to.many", "%to", UNROLLED, writes)}
  %left.many = sub i64 %left, {UNROLLED}
  br label %test
few:
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %one, label %done
one:
  {move("last", 0)}
  {_at("from.one", "%from", 1, reads)}
  {_at("to.one", "%to", 1, writes)}
  %left.one = sub i64 %left, 1
  br label %test
done:
  ret void
}}"""


def _transpose(itemsize: int, side: int) -> str:
    """Turns squares over in registers. The last of a row or a column overlaps its neighbour."""
    vector, half = f"<{side} x i{8 * itemsize}>", side // 2
    lines, rounds = [], side.bit_length() - 1
    for k in range(side):
        lines.append(_at(f"from{k}", "%from", k, "%inner.source"))
        lines.append(f"%r0.{k} = load {vector}, ptr %from{k}, align 1")
    for n in range(rounds):  # interleaving the two halves this often transposes
        for k in range(side):
            picks = (f"i32 {k % 2 * half + lane // 2 + lane % 2 * side}" for lane in range(side))
            lines.append(
                f"%r{n + 1}.{k} = shufflevector {vector} %r{n}.{k // 2}, "
                f"{vector} %r{n}.{k // 2 + half}, <{side} x i32> <{', '.join(picks)}>"
            )
    for k in range(side):
        lines.append(_at(f"to{k}", "%to", k, "%outer.target"))
        lines.append(f"store {vector} %r{rounds}.{k}, ptr %to{k}, align 1")
    square = "\n  ".join(lines)
    return f"""
define internal void @transpose{itemsize}(
  ptr %source, ptr %target, ptr %outer, ptr %inner
) nounwind {{
entry:
  {fields(_Axis, "outer", "length", "target")}
  {fields(_Axis, "inner", "length", "source")}
  %i.last = sub i64 %outer.length, {side}
  %j.last = sub i64 %inner.length, {side}
  br label %strip
strip:
  %i = phi i64 [0, %entry], [%i.next, %strip.done]
  {_at("from.strip", "%source", "%i", itemsize)}
  {_at("to.strip", "%target", "%i", "%outer.target")}
  br label %square
square:
  %j = phi i64 [0, %strip], [%j.next, %square]
  {_at("from", "%from.strip", "%j", "%inner.source")}
  {_at("to", "%to.strip", "%j", itemsize)}
  {square}
  %j.after = add i64 %j, {side}
  %j.next = call i64 @llvm.smin.i64(i64 %j.after, i64 %j.last)
  %j.more = icmp slt i64 %j, %j.last
  br i1 %j.more, label %square, label %strip.done
strip.done:
  %i.after = add i64 %i, {side}
  %i.next = call i64 @llvm.smin.i64(i64 %i.after, i64 %i.last)
  %i.more = icmp slt i64 %i, %i.last
  br i1 %i.more, label %strip, label %done
done:
  ret void
}}"""


def _box(itemsize: int) -> str:
    """Goes down the axes until it has one row, or a plane that is the other end's transpose."""
    side = min(16, VECTOR_BYTES // itemsize)
    return f"""{_row("gather", itemsize, "%axis.source", itemsize)}
{_row("scatter", itemsize, itemsize, "%axis.target")}
{_row("strided", itemsize, "%axis.source", "%axis.target")}
{_transpose(itemsize, side)}

define internal void @box{itemsize}(ptr %source, ptr %target, ptr %axis, i64 %ndim) nounwind {{
entry:
  {fields(_Axis, "axis", "length", "source", "target")}
  %inner = getelementptr i8, ptr %axis, i64 {ctypes.sizeof(_Axis)}
  %inner.ndim = sub i64 %ndim, 1
  %reads.densely = icmp eq i64 %axis.source, {itemsize}
  %writes.densely = icmp eq i64 %axis.target, {itemsize}
  switch i64 %ndim, label %outer [i64 1, label %row i64 2, label %plane]
plane:
  {fields(_Axis, "inner", "length", "target")}
  %inner.writes.densely = icmp eq i64 %inner.target, {itemsize}
  %crosses = and i1 %reads.densely, %inner.writes.densely
  %shorter = call i64 @llvm.smin.i64(i64 %axis.length, i64 %inner.length)
  %fits = icmp sge i64 %shorter, {side}
  %in.squares = and i1 %crosses, %fits
  br i1 %in.squares, label %transpose, label %outer
transpose:
  call void @transpose{itemsize}(ptr %source, ptr %target, ptr %axis, ptr %inner)
  ret void
outer:
  %n = phi i64 [0, %entry], [0, %plane], [%n.next, %outer]
  {_at("from", "%source", "%n", "%axis.source")}
  {_at("to", "%target", "%n", "%axis.target")}
  call void @box{itemsize}(ptr %from, ptr %to, ptr %inner, i64 %inner.ndim)
  %n.next = add i64 %n, 1
  %more = icmp slt i64 %n.next, %axis.length
  br i1 %more, label %outer, label %done
row:
  br i1 %reads.densely, label %dense.source, label %sparse.source
dense.source:
  br i1 %writes.densely, label %whole, label %scatter
sparse.source:
  br i1 %writes.densely, label %gather, label %strided
whole:
  %bytes = mul i64 %axis.length, {itemsize}
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  ret void
gather:
  call void @gather{itemsize}(ptr %source, ptr %target, ptr %axis)
  ret void
scatter:
  call void @scatter{itemsize}(ptr %source, ptr %target, ptr %axis)
  ret void
strided:
  call void @strided{itemsize}(ptr %source, ptr %target, ptr %axis)
  ret void
done:
  ret void
}}"""


def _source(itemsizes: list[int]) -> str:
    cases = " ".join(f"i64 {size}, label %size{size}" for size in itemsizes)
    calls = "\n".join(
        f"""size{size}:
  call void @box{size}(ptr %source, ptr %target, ptr %chunk.axes, i64 %chunk.ndim)
  ret void"""
        for size in itemsizes
    )
    return f"""{"".join(map(_box, itemsizes))}

; An array whose address is 0 at either end is left alone.
define void @copy(ptr %streams, ptr %arguments, ptr %chunk, ptr %sums) nounwind {{
entry:
  {fields(Chunk, "chunk", "array", "source", "target", "itemsize", "axes", "ndim")}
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

declare i64 @llvm.smin.i64(i64, i64)
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)"""


@functools.cache
def code(itemsizes: frozenset[int]) -> NativeCode:
    return NativeCode(_source(sorted(itemsizes)))
