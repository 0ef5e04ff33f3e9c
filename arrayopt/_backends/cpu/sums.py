"""IR for a kernel's sums, which adds their terms in the same order on every processor.

Widening every term to float64 would be most of the work of a pass that sums. So each short run of
vectors is added up in the pass's own dtype, and only that part is widened.
"""

from .vectors import Vectors

RUN = 8
"""Vectors. Over so few, the additions round about as much as the terms themselves were."""


class Sums:
    """A name stands for a value of each sum, with its number appended.

    Values have half a vector's lanes, so that those of many sums fit in the registers.
    """

    def __init__(self, vectors: Vectors, count: int) -> None:
        self._vectors, self._numbers, self._lanes = vectors, range(count), vectors.lanes // 2
        self._narrow = f"<{self._lanes} x {vectors.scalar}>"
        self._wide = f"<{self._lanes} x double>"

    def narrow(self, name: str, **by_block: str | None) -> list[str]:
        """The value that comes from each earlier block, where None is zero."""
        return [_phi(f"{name}{k}", self._narrow, k, by_block) for k in self._numbers]

    def wide(self, name: str, **by_block: str | None) -> list[str]:
        return [_phi(f"{name}{k}", self._wide, k, by_block) for k in self._numbers]

    def term(self, block: str, k: int, value: str, mask: str | None) -> list[str]:
        """Fold a vector to `%block.pairs`. Within a run, add that to `%part`, as `%block.part`."""
        vectors, pairs, lines = self._vectors, f"%{block}.pairs{k}", []
        if mask:
            F = vectors.of(vectors.scalar)
            lines.append(
                f"{pairs}.term = select {vectors.of('i1')} {mask}, {F} {value}, {F} zeroinitializer"
            )
            return lines + _folded(pairs, f"{pairs}.term", vectors.lanes, vectors.scalar)
        lines += _folded(pairs, value, vectors.lanes, vectors.scalar)
        return [*lines, f"%{block}.part{k} = fadd {self._narrow} %part{k}, {pairs}"]

    def widened(self, name: str, total: str, part: str) -> list[str]:
        cast, lines = "bitcast" if self._narrow == self._wide else "fpext", []
        for k in self._numbers:
            lines.append(f"{name}{k}.wide = {cast} {self._narrow} {part}{k} to {self._wide}")
            lines.append(f"{name}{k} = fadd {self._wide} {total}{k}, {name}{k}.wide")
        return lines

    def stored(self, name: str) -> list[str]:
        """Add up the lanes, into the kernel's `%sums`."""
        lines = []
        for k in self._numbers:
            value, lanes = f"{name}{k}", self._lanes
            while lanes > 1:
                lines += _folded(f"%fold{k}.{lanes}", value, lanes, "double")
                value, lanes = f"%fold{k}.{lanes}", lanes // 2
            lines.append(f"%result{k} = getelementptr double, ptr %sums, i64 {k}")
            lines.append(f"store <1 x double> {value}, ptr %result{k}, align 8")
        return lines


def _phi(name: str, kind: str, k: int, by_block: dict[str, str | None]) -> str:
    sources = (
        f"[{f'{value}{k}' if value else 'zeroinitializer'}, %{block}]"
        for block, value in by_block.items()
    )
    return f"{name} = phi {kind} {', '.join(sources)}"


def _folded(name: str, value: str, lanes: int, scalar: str) -> list[str]:
    """The sum of a vector's two halves."""
    whole, half, lines = f"<{lanes} x {scalar}>", lanes // 2, []
    for side, start in (("low", 0), ("high", half)):
        picks = ", ".join(f"i32 {start + lane}" for lane in range(half))
        operands = f"{whole} {value}, {whole} poison, <{half} x i32> <{picks}>"
        lines.append(f"{name}.{side} = shufflevector {operands}")
    return [*lines, f"{name} = fadd <{half} x {scalar}> {name}.low, {name}.high"]
