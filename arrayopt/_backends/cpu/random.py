"""`_arrays.random` as IR, for one vector of a chunk.

The lines read the kernel's %key, %first and %loop.i. LLVM lifts the keys out of the loop.
"""

from ..._arrays.bits import DROPPED_BITS, LARGEST_BFLOAT16
from ..._arrays.random import MULTIPLIERS, SHIFTS, SPREAD
from .vectors import Vectors


def uniform_lines(vectors: Vectors, name: str, first: str, second: str) -> list[str]:
    F, W = vectors.spellings()["F"], vectors.of("i32")
    return [
        *_counters(vectors, f"{name}.counter", first),
        f"{name}.key = lshr i64 %key, 32",
        f"{name}.lap = lshr i64 %first, 32",
        f"{name}.upper = add i64 {name}.key, {name}.lap",
        *_key(vectors, f"{name}.b", second, f"{name}.upper"),
        *_mixed(W, f"{name}.once", f"{name}.counter"),
        f"{name}.keyed = xor {W} {name}.once, {name}.b",
        *_mixed(W, f"{name}.twice", f"{name}.keyed"),
        f"{name}.bits = lshr {W} {name}.twice, {_word(1)}",
        f"{name}.float = sitofp {W} {name}.bits to {F}",
        f"{name}.centred = fadd {F} {name}.float, {vectors.constant(0.5)}",
        f"{name} = fmul {F} {name}.centred, {vectors.constant(2.0**-31)}",
    ]


def dither_lines(vectors: Vectors, dtype: str, name: str, value: str, first: str) -> list[str]:
    (F, B, W, f), dropped = vectors.spellings().values(), DROPPED_BITS[dtype]
    return [
        *_counters(vectors, f"{name}.counter", first),
        f"{name}.spread = mul {W} {name}.counter, {_word(SPREAD)}",
        f"{name}.offset = lshr {W} {name}.spread, {_word(32 - dropped)}",
        f"{name}.size = call {F} @llvm.fabs.{f}({F} {value})",
        f"{name}.fits = fcmp olt {F} {name}.size, {vectors.constant(LARGEST_BFLOAT16)}",
        f"{name}.added = select {B} {name}.fits, {W} {name}.offset, {W} zeroinitializer",
        f"{name}.bits = bitcast {F} {value} to {W}",
        f"{name}.sum = add {W} {name}.bits, {name}.added",
        f"{name}.kept = and {W} {name}.sum, {_word(-(1 << dropped))}",
        f"{name} = bitcast {W} {name}.kept to {F}",
    ]


def _counters(vectors: Vectors, name: str, first: str) -> list[str]:
    lanes = ", ".join(f"i32 {lane}" for lane in range(vectors.lanes))
    return [
        f"{name}.start = add i64 %key, %first",
        f"{name}.place = add i64 {name}.start, %loop.i",
        *_key(vectors, f"{name}.a", first, f"{name}.place"),
        f"{name} = add {vectors.of('i32')} {name}.a, <{lanes}>",
    ]


def _key(vectors: Vectors, name: str, half: str, own: str) -> list[str]:
    """A half of the draw's key, which is a float, plus the low word of an integer."""
    F, W = vectors.spellings()["F"], vectors.of("i32")
    return [
        f"{name}.whole = fptosi {F} {half} to {W}",
        f"{name}.spread = mul {W} {name}.whole, {_word(SPREAD)}",
        f"{name}.own = trunc i64 {own} to i32",
        vectors.broadcast(f"{name}.owns", "i32", f"{name}.own"),
        f"{name} = add {W} {name}.spread, {name}.owns",
    ]


def _mixed(words: str, name: str, bits: str) -> list[str]:
    lines = []
    for k, (shift, multiplier) in enumerate(zip(SHIFTS, (*MULTIPLIERS, 1), strict=True)):
        lines.append(f"{name}.high{k} = lshr {words} {bits}, {_word(shift)}")
        lines.append(f"{name}.fold{k} = xor {words} {bits}, {name}.high{k}")
        bits = name if multiplier == 1 else f"{name}.{k}"
        lines.append(f"{bits} = mul {words} {name}.fold{k}, {_word(multiplier)}")
    return lines


def _word(value: int) -> str:
    return f"splat (i32 {value})"
