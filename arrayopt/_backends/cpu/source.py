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
    """A loop over whole vectors, then one masked vector for what is left."""

    def __init__(self, step: Pass, vectors: Vectors) -> None:
        self.step, self.vectors, self.spellings = step, vectors, vectors.spellings()
        self.wide = vectors.of("double")
        self.storage = {stream: Storage(stream.dtype, vectors) for stream in step.streams}

    def source(self, name: str) -> str:
        vectors, sums = self.vectors, range(len(self.step.sums))
        indices = vectors.of("i32")
        lane_numbers = ", ".join(f"i32 {lane}" for lane in range(vectors.lanes))

        def merged(target: str, sources: str) -> list[str]:
            return [f"%{target}{k} = phi {self.wide} {sources.format(k)}" for k in sums]

        blocks = {
            "entry": [*self._membership(), "br i1 %is_member, label %begin, label %done"],
            "begin": [*self._prologue(), "br label %test"],
            "test": [
                "%loop.i = phi i64 [0, %begin], [%next, %loop]",
                *merged("sum", "[zeroinitializer, %begin], [%loop.sum{0}, %loop]"),
                f"%next = add i64 %loop.i, {vectors.lanes}",
                "%fits = icmp sle i64 %next, %length",
                "br i1 %fits, label %loop, label %rest",
            ],
            "loop": [*self._body("loop", masked=False), "br label %test"],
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
                "br label %done",
            ],
            "done": [
                *merged(
                    "lanes", "[zeroinitializer, %entry], [%sum{0}, %rest], [%tail.sum{0}, %tail]"
                ),
                *(line for k in sums for line in self._add_lanes(k)),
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
            load("%row", "i32", "%members", "%slot"),
            "%is_member = icmp sge i32 %row, 0",
        ]

    def _prologue(self) -> list[str]:
        scalar, count = self.vectors.scalar, self.step.number_count
        chunk = Chunk(*(f"%{name}" for name in Chunk._fields))
        lines = [
            load("%table", "ptr", "%streams", 1),
            f"%numbers = getelementptr [{count} x double], ptr %table, i32 %row",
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
            if stream.place is Place.VECTOR:
                lines.append(f"%own{k} = load {element}, ptr %p{k}")
                lines.append(self.vectors.broadcast(f"%vector{k}", element, f"%own{k}"))
        return lines

    def _body(self, block: str, masked: bool) -> list[str]:
        step, vectors = self.step, self.vectors
        F, B, mask = self.spellings["F"], self.spellings["B"], "%mask" if masked else None
        number = {s: k for k, s in enumerate(step.streams) if s.place is not Place.VECTOR}
        at = {stream: f"%{block}.p{k}" for stream, k in number.items()}
        lines = [
            f"{at[stream]} = getelementptr {self.storage[stream].element}, ptr %p{k}, i64 %loop.i"
            for stream, k in number.items()
        ]
        values: list[str] = []
        for i, (op, operands) in enumerate(step.instructions):
            value = f"%{block}.{i}"
            match op:
                case Number(position):
                    value = f"%number{position}"
                case Stream(Place.VECTOR):
                    value = f"%vector{step.streams.index(op)}"
                case Stream(gives_rounding=True):
                    lines += self.storage[op].load_rounding(value, at[op], mask)
                case Stream():
                    lines += self.storage[op].load(value, at[op], mask)
                case Operation():
                    lines += self._operation(op, value, [values[j] for j in operands])
                case _:
                    value = vectors.constant(op)
            values.append(value)

        for pointer in at.values() if step.sums and not masked else ():
            lines.append(f"{pointer}.ahead = getelementptr i8, ptr {pointer}, i64 {READ_AHEAD}")
            lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}.ahead, i32 0, i32 3, i32 1)")
        for stream, i in step.stores:
            is_rounded = getattr(step.instructions[i].op, "rounds_to", None) == stream.dtype
            lines += self.storage[stream].store(values[i], at[stream], mask, is_rounded)
        widen = "bitcast" if vectors.scalar == "double" else "fpext"
        for k, i in enumerate(step.sums):
            term = values[i]
            if masked:
                term = f"%tail.term{k}"
                lines.append(f"{term} = select {B} %mask, {F} {values[i]}, {F} zeroinitializer")
            lines.append(f"%{block}.wide{k} = {widen} {F} {term} to {self.wide}")
            lines.append(f"%{block}.sum{k} = fadd {self.wide} %sum{k}, %{block}.wide{k}")
        return lines

    def _operation(self, operation: Operation, result: str, operands: list[str]) -> list[str]:
        if operation.llvm:
            text = operation.llvm.format(*operands, r=result, **self.spellings)
            return list(map(str.strip, text.splitlines()))
        if operation is OPERATIONS["uniform"]:
            return uniform_lines(self.vectors, result, *operands[1:])
        if operation.rounds_to and operation.array_api == "dither":
            return dither_lines(self.vectors, operation.rounds_to, result, *operands)
        if operation.rounds_to:
            return Storage(operation.rounds_to, self.vectors).round(result, *operands)
        return elementary_lines(operation.array_api, self.vectors, result, *operands)

    def _add_lanes(self, k: int) -> list[str]:
        """Fold a sum's lanes pairwise, in a fixed order, and store it."""
        lines, value, lanes = [], f"%lanes{k}", self.vectors.lanes
        while lanes > 1:
            whole, half, name = f"<{lanes} x double>", lanes // 2, f"%fold{k}.{lanes}"
            for side, start in (("low", 0), ("high", half)):
                picks = ", ".join(f"i32 {start + lane}" for lane in range(half))
                operands = f"{whole} {value}, {whole} poison, <{half} x i32> <{picks}>"
                lines.append(f"{name}.{side} = shufflevector {operands}")
            lines.append(f"{name} = fadd <{half} x double> {name}.low, {name}.high")
            value, lanes = name, half
        return [
            *lines,
            f"%result{k} = getelementptr double, ptr %sums, i64 {k}",
            f"store <1 x double> {value}, ptr %result{k}, align 8",
        ]
