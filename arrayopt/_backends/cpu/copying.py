"""Stages strided arrays in one launch, on the step's threads. NumPy takes several times as long."""

import ctypes
import itertools
from collections.abc import Callable, Collection, Mapping

import numpy as np

from ..._arrays.libraries import Library
from ..._arrays.types import Array, Indices, Write, cached
from ..stager import Staged, Stager
from . import threads
from .jit import NativeCode, NativeFunction, fields
from .launch import Job, launcher
from .source import load

BOX_ELEMENTS, SIDE = 1 << 16, 16
"""A box that transposes is one square wide, so that both its ends stay in the cache."""
_NAMES = (
    "array", "start", "own_start", "rows", "columns", "down", "own_down", "across", "own_across",
)  # fmt: skip


class _Box(ctypes.Structure):
    """A chunk: where it starts, and its strides, in the caller's array and in our own copy."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _NAMES)


def _transpose_square(itemsize: int, source: str, target: str) -> str:
    """IR that turns a square over in registers, from `%from.row` to `%to.row`."""
    vector, half, rounds = f"<{SIDE} x i{8 * itemsize}>", SIDE // 2, SIDE.bit_length() - 1
    lines, strides = [], {"": "%box.down", "own_": "%box.own_across"}
    for k in range(SIDE):
        for end, stride in (("from", strides[source]), ("to", strides[target])):
            lines.append(f"%{end}{k}.offset = mul i64 {stride}, {k}")
            lines.append(f"%{end}{k} = getelementptr i8, ptr %{end}.row, i64 %{end}{k}.offset")
        lines.append(f"%v0.{k} = load {vector}, ptr %from{k}, align 1")
    for n, k in itertools.product(range(rounds), range(SIDE)):  # each interleaves the two halves
        picks = ", ".join(f"i32 {k % 2 * half + i // 2 + i % 2 * SIDE}" for i in range(SIDE))
        pair = f"{vector} %v{n}.{k // 2}, {vector} %v{n}.{k // 2 + half}"
        lines.append(f"%v{n + 1}.{k} = shufflevector {pair}, <{SIDE} x i32> <{picks}>")
    lines += [f"store {vector} %v{rounds}.{k}, ptr %to{k}, align 1" for k in range(SIDE)]
    return "\n  ".join(lines)


@cached
def _kernel(itemsize: int, source: str, target: str) -> NativeFunction:
    """Its streams are the addresses of the caller's arrays, 0 where absent, and those of ours."""
    return NativeCode(f"""
define void @copy(ptr %streams, ptr %box, ptr %sums) nounwind {{
entry:
  {fields(_Box, "box", *_NAMES)}
  {load("%arrays", "ptr", "%streams", 0)}
  {load("%own_arrays", "ptr", "%streams", 1)}
  {load("%array", "ptr", "%arrays", "%box.array")}
  {load("%own_array", "ptr", "%own_arrays", "%box.array")}
  %source = getelementptr i8, ptr %{source}array, i64 %box.{source}start
  %target = getelementptr i8, ptr %{target}array, i64 %box.{target}start
  %dense.across = icmp eq i64 %box.across, {itemsize}
  %own_dense.across = icmp eq i64 %box.own_across, {itemsize}
  %own_dense.down = icmp eq i64 %box.own_down, {itemsize}
  %is_dense = and i1 %dense.across, %own_dense.across
  %is_transposed = and i1 %dense.across, %own_dense.down
  %is_one_wide = icmp eq i64 %box.columns, {SIDE}
  %has_squares = and i1 %is_transposed, %is_one_wide
  %absent = icmp eq ptr %array, null
  br i1 %absent, label %done, label %row
row:
  %rows = phi i64 [%box.rows, %entry], [%rows.left, %row.end]
  %from.row = phi ptr [%source, %entry], [%from.below, %row.end]
  %to.row = phi ptr [%target, %entry], [%to.below, %row.end]
  %has_room = icmp sge i64 %rows, {SIDE}
  %is_square = and i1 %has_squares, %has_room
  br i1 %is_square, label %square, label %one_row
square:
  {_transpose_square(itemsize, source, target)}
  br label %row.end
one_row:
  br i1 %is_dense, label %whole, label %element
whole:
  %bytes = mul i64 %box.columns, {itemsize}
  call void @llvm.memcpy.p0.p0.i64(ptr %to.row, ptr %from.row, i64 %bytes, i1 false)
  br label %row.end
element:
  %columns = phi i64 [%box.columns, %one_row], [%columns.left, %element]
  %from = phi ptr [%from.row, %one_row], [%from.next, %element]
  %to = phi ptr [%to.row, %one_row], [%to.next, %element]
  %value = load i{8 * itemsize}, ptr %from, align 1
  store i{8 * itemsize} %value, ptr %to, align 1
  %from.next = getelementptr i8, ptr %from, i64 %box.{source}across
  %to.next = getelementptr i8, ptr %to, i64 %box.{target}across
  %columns.left = sub i64 %columns, 1
  %more.columns = icmp ne i64 %columns.left, 0
  br i1 %more.columns, label %element, label %row.end
row.end:
  %copied = phi i64 [{SIDE}, %square], [1, %whole], [1, %element]
  %from.down = mul i64 %copied, %box.{source}down
  %to.down = mul i64 %copied, %box.{target}down
  %from.below = getelementptr i8, ptr %from.row, i64 %from.down
  %to.below = getelementptr i8, ptr %to.row, i64 %to.down
  %rows.left = sub i64 %rows, %copied
  %more.rows = icmp ne i64 %rows.left, 0
  br i1 %more.rows, label %row, label %done
done:
  ret void
}}
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)""").function("copy")


@cached
def _boxes(shape: tuple[int, ...], strides: tuple[int, ...], own: tuple[int, ...]) -> Indices:
    """Boxes lie in the plane of each end's densest axis, and their rows run along the caller's."""
    axes = [(1, 1 << 62, 0)] * 2  # a length and two strides each, and as few as will do
    for length, step, own_step in sorted(
        zip(shape, strides, own, strict=True), key=lambda axis: -axis[2]
    ):
        continues = axes[-1][1:] == (length * step, length * own_step)
        axes += (
            [(length * (axes.pop()[0] if continues else 1), step, own_step)] if length > 1 else []
        )
    *outer, across = axes
    table = np.array([*sorted(outer, key=lambda axis: -abs(axis[1])), across])
    if transposes := 0 < abs(table[-2, 1]) < abs(across[1]):
        table[-2:] = table[[-1, -2]]
    lengths, steps = table[:, 0], table[:, 1:]
    width = min(lengths[-1], SIDE if transposes else BOX_ELEMENTS)
    box = [*[1] * (len(table) - 2), BOX_ELEMENTS // width, width]
    corners = np.array(list(itertools.product(*map(range, itertools.repeat(0), lengths, box))))
    sizes = np.minimum(box, lengths - corners)
    plane = np.tile(steps[-2:].ravel(), (len(corners), 1))
    return np.column_stack([0 * corners[:, 0], corners @ steps, sizes[:, -2:], plane])


def dense_copy_job(sizes: list[int], sources: Indices, targets: Indices) -> tuple[Job, Indices]:
    """It copies these numbers of bytes between addresses. With the words in each of its chunks."""
    longest = 8 * BOX_ELEMENTS
    boxes = np.array(
        [
            (i, first, first, 1, min(longest, size - first), 0, 0, 1, 1)
            for i, size in enumerate(sizes)
            for first in range(0, size, longest)
        ]
    )
    job = Job(_kernel(1, "", "own_"), 0, [sources, targets], boxes, 0)
    return job, boxes[:, _NAMES.index("columns")] // 8


class NativeStager(Stager):
    """Arrays that also change dtype or byte order are left to NumPy."""

    def __init__(self, library: Library, staged: Mapping[int, Staged], addresses: Indices) -> None:
        super().__init__(library, staged, addresses)
        native = {
            i: each
            for i, each in staged.items()
            if each.expected.header[0] == each.scratch.dtype and each.scratch.size
        }
        self.staged = {i: each for i, each in staged.items() if i not in native}
        self._given, self._own = np.zeros_like(addresses), np.zeros_like(addresses)
        self._own[self.places], self._memory = self.own_addresses, native
        self._inward = self._launches(native, "", "own_")
        self._outward = self._launches(
            {i: s for i, s in native.items() if s.expected.is_parameter}, "own_", ""
        )

    def _launches(
        self, staged: Mapping[int, Staged], source: str, target: str
    ) -> list[Callable[[], object]]:
        by_itemsize: dict[int, dict[int, Indices]] = {}
        for i, (scratch, expected) in staged.items():
            strides = expected.header[-1]
            by_itemsize.setdefault(scratch.itemsize, {})[i] = _boxes(
                scratch.shape, strides, scratch.strides
            )
        launches = []
        for itemsize, own in by_itemsize.items():
            boxes = np.concatenate(list(own.values()))
            boxes[:, 0] = np.repeat(list(own), list(map(len, own.values())))
            job = Job(_kernel(itemsize, source, target), 0, [self._given, self._own], boxes, 0)
            threads.share(job, boxes[:, _NAMES.index("rows")] * boxes[:, _NAMES.index("columns")])
            launches.append(launcher().bind(job))
        return launches

    def copy_in(self, arrays: list[Array]) -> None:
        self._given[:] = self.addresses
        for launch in self._inward:
            launch()
        super().copy_in(arrays)

    def copying_out(self, arrays: list[Array], unmoved: Collection[int]) -> list[Write]:
        if unmoved:
            self._given[list(unmoved)] = 0
        return [*zip(self._outward), *super().copying_out(arrays, unmoved)]
