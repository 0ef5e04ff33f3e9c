"""Writes a pass as LLVM IR. This needs no llvmlite.

A kernel is `void f(ptr streams, ptr chunk, ptr sums)`, and does one chunk. `streams` holds the
addresses of the members, of the numbers, and of each stream or, for the caller's arrays, of their
addresses.
"""

import textwrap
from collections.abc import Mapping

from ..._tracing.operations import OPERATIONS, Operation
from ..._tracing.passes import Number, Pass, Place, Stream
from ..packed import Chunk
from .elementary import elementary_lines
from .random import dither_lines, uniform_lines
from .storage import Storage
from .sums import RUN, Sums
from .vectors import Vectors

FIRST_STREAM = 2
READ_AHEAD = 4096
"""Bytes. A pass that only reads has too few streams to keep memory busy by itself."""


def module(passes: Mapping[str, Pass], heading: str = "") -> str:
    [vectors] = {Vectors(step.dtype) for step in passes.values()}
    parts = [textwrap.indent(heading, "; ")]
    parts += [_Kernel(step, vectors).source(name) for name, step in passes.items()]
    declarations = """
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare i64 @llvm.smin.i64(i64, i64)
declare {F} @llvm.copysign.{f}({F}, {F})
declare {F} @llvm.fabs.{f}({F})
declare {F} @llvm.fmuladd.{f}({F}, {F}, {F})
declare {F} @llvm.sqrt.{f}({F})
"""
    stored = {stream.dtype for step in passes.values() for stream in step.streams}
    parts += [Storage(dtype, vectors).declarations() for dtype in sorted(stored)]
    return "\n".join([*parts, declarations.format(**vectors.spellings())])


def load(name: str, kind: str, array: str, index: object) -> str:
    pointer = f"{name}.at = getelementptr {kind}, ptr {array}, i64 {index}"
    return f"{pointer}\n  {name} = load {kind}, ptr {name}.at"


class _Kernel:
    """A loop over runs of whole vectors, then one masked vector for what is left."""

    def __init__(self, step: Pass, vectors: Vectors) -> None:
        self.step, self.vectors, self.spellings = step, vectors, vectors.spellings()
        self.sums = Sums(vectors, len(step.sums))
        self.storage = {stream: Storage(stream.dtype, vectors) for stream in step.streams}
        self.uniform: dict[int, str] = {}
        """The instructions that are the same for a whole chunk, and the names of their values."""

    def source(self, name: str) -> str:
        vectors, sums, indices = self.vectors, self.sums, self.vectors.of("i32")
        lane_numbers = ", ".join(f"i32 {lane}" for lane in range(vectors.lanes))
        run = RUN * vectors.lanes if self.step.sums else "%length"
        blocks = {
            "entry": [*self._membership(), "br i1 %is_member, label %begin, label %done"],
            "begin": [*self._prologue(), *self._invariants(), "br label %run"],
            "run": [
                "%run.i = phi i64 [0, %begin], [%loop.i, %run_over]",
                *sums.wide("%before", begin=None, run_over="%after"),
                f"%run.limit = add i64 %run.i, {run}",
                "%run.end = call i64 @llvm.smin.i64(i64 %run.limit, i64 %length)",
                "br label %test",
            ],
            "test": [
                "%loop.i = phi i64 [%run.i, %run], [%next, %loop]",
                *sums.narrow("%part", run=None, loop="%loop.part"),
                f"%next = add i64 %loop.i, {vectors.lanes}",
                "%fits = icmp sle i64 %next, %run.end",
                "br i1 %fits, label %loop, label %run_over",
            ],
            "loop": [*self._body("loop", masked=False), "br label %test"],
            "run_over": [
                *sums.widened("%after", "%before", "%part"),
                "%more = icmp sle i64 %next, %length",
                "br i1 %more, label %run, label %rest",
            ],
            "rest": [
                "%left = sub i64 %length, %loop.i",
                "%any = icmp sgt i64 %left, 0",
                "br i1 %any, label %tail, label %done",
            ],
            "tail": [
                "%left.small = trunc i64 %left to i32",
                vectors.broadcast("%lefts", "i32", "%left.small"),
                f"%mask = icmp slt {indices} <{lane_numbers}>, %lefts",
                *self._body("tail", masked=True),
                *sums.widened("%tail.sum", "%after", "%tail.pairs"),
                "br label %done",
            ],
            "done": [
                *sums.wide("%lanes", entry=None, rest="%after", tail="%tail.sum"),
                *sums.stored("%lanes"),
                "ret void",
            ],
        }
        body = "\n".join("\n  ".join([f"{label}:", *lines]) for label, lines in blocks.items())
        parameters = "ptr %streams, ptr %chunk, ptr %sums"
        return f"\ndefine void @{name}({parameters}) nounwind {{\n{body}\n}}"

    def _membership(self) -> list[str]:
        return [
            *(load(f"%{name}", "i64", "%chunk", k) for k, name in enumerate(Chunk._fields)),
            load("%members", "ptr", "%streams", 0),
            load("%cohort", "i32", "%members", "%slot"),
            "%is_member = icmp sge i32 %cohort, 0",
        ]

    def _prologue(self) -> list[str]:
        scalar, count = self.vectors.scalar, self.step.number_count
        chunk = Chunk(*(f"%{name}" for name in Chunk._fields))
        lines = [
            load("%table", "ptr", "%streams", 1),
            f"%numbers = getelementptr [{count} x double], ptr %table, i32 %cohort",
        ]
        narrow = "bitcast" if scalar == "double" else "fptrunc"
        for k in range(count):
            lines.append(load(f"%given{k}", "double", "%numbers", k))
            lines.append(f"%narrow{k} = {narrow} double %given{k} to {scalar}")
            lines.append(self.vectors.broadcast(f"%number{k}", scalar, f"%narrow{k}"))
        for k, stream in enumerate(self.step.streams):
            lines.append(load(array := f"%stream{k}", "ptr", "%streams", FIRST_STREAM + k))
            if stream.place >= Place.CALLER:
                lines.append(load(array := f"%array{k}", "ptr", f"%stream{k}", chunk.leaf))
            element, start = self.storage[stream].element, chunk.start(stream.place)
            lines.append(f"%p{k} = getelementptr {element}, ptr {array}, i64 {start}")
            if stream.place.is_uniform:
                lines.append(f"%own{k} = load {element}, ptr %p{k}")
                lines.append(self.vectors.broadcast(f"%vector{k}", element, f"%own{k}"))
        return lines

    def _invariants(self) -> list[str]:
        """LLVM would leave these inside the loop, as none of its optimizing passes run."""
        lines, uniform = [], self.uniform
        for i, (op, operands) in enumerate(self.step.instructions):
            match op:
                case Number(position):
                    uniform[i] = f"%number{position}"
                case Stream(place) if place.is_uniform:
                    uniform[i] = f"%vector{self.step.streams.index(op)}"
                case Operation() if op is OPERATIONS["zeros_like"]:
                    uniform[i] = "zeroinitializer"
                case Operation(is_random=False) if all(j in uniform for j in operands):
                    uniform[i] = f"%begin.{i}"
                    lines += self._operation(op, uniform[i], [uniform[j] for j in operands])
                case float():
                    uniform[i] = self.vectors.constant(op)
        return lines

    def _body(self, block: str, masked: bool) -> list[str]:
        step, mask = self.step, "%mask" if masked else None
        number = {s: k for k, s in enumerate(step.streams) if not s.place.is_uniform}
        at = {stream: f"%{block}.p{k}" for stream, k in number.items()}
        lines = [
            f"{at[stream]} = getelementptr {self.storage[stream].element}, ptr %p{k}, i64 %loop.i"
            for stream, k in number.items()
        ]
        values: list[str] = []
        for i, (op, operands) in enumerate(step.instructions):
            values.append(value := self.uniform.get(i, f"%{block}.{i}"))
            match op:
                case _ if i in self.uniform:
                    pass
                case Stream(gives_rounding=True):
                    lines += self.storage[op].load_rounding(value, at[op], mask)
                case Stream():
                    lines += self.storage[op].load(value, at[op], mask)
                case Operation():
                    lines += self._operation(op, value, [values[j] for j in operands])

        for pointer in at.values() if step.sums and not masked else ():
            lines.append(f"{pointer}.ahead = getelementptr i8, ptr {pointer}, i64 {READ_AHEAD}")
            lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}.ahead, i32 0, i32 3, i32 1)")
        for stream, i in step.stores:
            is_rounded = getattr(step.instructions[i].op, "rounds_to", None) == stream.dtype
            lines += self.storage[stream].store(values[i], at[stream], mask, is_rounded)
        for k, i in enumerate(step.sums):
            lines += self.sums.term(block, k, values[i], mask)
        return lines

    def _operation(self, operation: Operation, result: str, operands: list[str]) -> list[str]:
        if operation.llvm:
            text = operation.llvm.format(*operands, r=result, **self.spellings)
            return list(map(str.strip, text.splitlines()))
        if operation.is_random and operation.rounds_to:
            return dither_lines(self.vectors, operation.rounds_to, result, *operands)
        if operation.is_random:
            return uniform_lines(self.vectors, result, *operands[1:])
        if operation.rounds_to:
            return Storage(operation.rounds_to, self.vectors).round(result, *operands)
        return elementary_lines(operation.array_api, self.vectors, result, *operands)
