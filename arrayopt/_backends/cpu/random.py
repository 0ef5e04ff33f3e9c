"""`_arrays.random.uniform` as IR, for one vector of a chunk."""

from ..._arrays.random import MULTIPLIERS, SHIFTS, SPREAD
from .vectors import Vectors


def uniform_lines(vectors: Vectors, name: str, first: str, second: str) -> list[str]:
    """It reads the kernel's %key, %first and %loop.i. LLVM lifts the keys out of the loop."""
    F, W = vectors.spellings()["F"], vectors.of("i32")
    lanes = ", ".join(f"i32 {lane}" for lane in range(vectors.lanes))

    def word(value: int) -> str:
        return f"splat (i32 {value})"

    def key(target: str, half: str, leafs: str) -> list[str]:
        return [
            f"{target}.whole = fptosi {F} {half} to {W}",
            f"{target}.spread = mul {W} {target}.whole, {word(SPREAD)}",
            f"{target}.own = trunc i64 {leafs} to i32",
            vectors.broadcast(f"{target}.owns", "i32", f"{target}.own"),
            f"{target} = add {W} {target}.spread, {target}.owns",
        ]

    def mixed(target: str, bits: str) -> list[str]:
        lines = []
        for k, (shift, multiplier) in enumerate(zip(SHIFTS, (*MULTIPLIERS, 1), strict=True)):
            lines.append(f"{target}.high{k} = lshr {W} {bits}, {word(shift)}")
            lines.append(f"{target}.fold{k} = xor {W} {bits}, {target}.high{k}")
            bits = target if multiplier == 1 else f"{target}.{k}"
            lines.append(f"{bits} = mul {W} {target}.fold{k}, {word(multiplier)}")
        return lines

    return [
        f"{name}.start = add i64 %key, %first",
        f"{name}.place = add i64 {name}.start, %loop.i",
        *key(f"{name}.a", first, f"{name}.place"),
        f"{name}.key = lshr i64 %key, 32",
        f"{name}.lap = lshr i64 %first, 32",
        f"{name}.upper = add i64 {name}.key, {name}.lap",
        *key(f"{name}.b", second, f"{name}.upper"),
        f"{name}.counter = add {W} {name}.a, <{lanes}>",
        *mixed(f"{name}.once", f"{name}.counter"),
        f"{name}.keyed = xor {W} {name}.once, {name}.b",
        *mixed(f"{name}.twice", f"{name}.keyed"),
        f"{name}.bits = lshr {W} {name}.twice, {word(1)}",
        f"{name}.float = sitofp {W} {name}.bits to {F}",
        f"{name}.centred = fadd {F} {name}.float, {vectors.constant(0.5)}",
        f"{name} = fmul {F} {name}.centred, {vectors.constant(2.0**-31)}",
    ]
