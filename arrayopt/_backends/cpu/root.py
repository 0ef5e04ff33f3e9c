"""x to a power between 0 and 1, on whole vectors. LLVM's own `pow` goes lane by lane."""

import math
import re

import numpy as np

from .vectors import Vectors


def root_lines(vectors: Vectors, name: str, x: str, p: str) -> list[str]:
    """With x = m·2ᵉ, the result is 2^(pe + p·log₂m), good to a few units in the last place."""
    spellings, number, integer = vectors.spellings(), vectors.constant, vectors.integer
    F, B, I, f = (spellings[key] for key in "FBIf")  # noqa: E741
    info = np.finfo(vectors.dtype)
    fraction_bits = info.nmant
    small = "i32"  # converting 64-bit integers to floats is slow before AVX-512
    narrow = "trunc" if vectors.bits == 64 else "bitcast"
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    rounder = 1.5 * 2.0**fraction_bits
    log_terms, exp_terms = (5, 8) if vectors.bits == 32 else (11, 14)
    log_series = [2 / math.log(2) / (2 * k + 1) for k in range(log_terms)]
    exp_series = [math.log(2) ** k / math.factorial(k) for k in range(exp_terms)]

    def bits_of(value: float) -> str:
        return integer(int(np.array(value, vectors.dtype).view(f"i{vectors.bits // 8}")))

    def polynomial(name: str, x: str, coefficients: list[float]) -> str:
        """Estrin's scheme. The pass is bound by the length of its chain of operations."""
        lines, terms, level = [], list(map(number, coefficients)), 0
        while len(terms) > 1:
            if level:
                lines.append(f"{name}.x{level} = fmul {F} {x}, {x}")
                x = f"{name}.x{level}"
            pairs = [
                name if len(terms) == 2 else f"{name}.{level}.{k}" for k in range(len(terms) // 2)
            ]
            for pair, low, high in zip(pairs, terms[::2], terms[1::2], strict=False):
                lines.append(f"{pair} = call {F} @llvm.fmuladd.{f}({F} {high}, {F} {x}, {F} {low})")
            terms, level = pairs + terms[2 * len(pairs) :], level + 1
        return "\n  ".join(lines)

    text = f"""
  ; Split x into m in [sqrt(1/2), sqrt(2)) and e, lifting subnormal numbers first.
  %subnormal = fcmp olt {F} %x, {number(float(info.smallest_normal))}
  %raised = fmul {F} %x, {number(2.0**64)}
  %lifted = select {B} %subnormal, {F} %raised, {F} %x
  %bits = bitcast {F} %lifted to {I}
  %centred = sub {I} %bits, {bits_of(math.sqrt(0.5))}
  %exponent = ashr {I} %centred, {integer(fraction_bits)}
  %exponent.bits = and {I} %centred, {integer(-(1 << fraction_bits))}
  %m.bits = sub {I} %bits, %exponent.bits
  %m = bitcast {I} %m.bits to {F}
  %e.small = {narrow} {I} %exponent to {vectors.of(small)}
  %e.lifted = sitofp {vectors.of(small)} %e.small to {F}
  %e.dropped = fsub {F} %e.lifted, {number(64)}
  %e = select {B} %subnormal, {F} %e.dropped, {F} %e.lifted

  ; log2(m) is s times a series in s², where s = (m - 1)/(m + 1).
  %below = fsub {F} %m, {number(1)}
  %above = fadd {F} %m, {number(1)}
  %s = fdiv {F} %below, %above
  %s2 = fmul {F} %s, %s
  {polynomial("%series", "%s2", log_series)}

  ; p's upper bits times e is exact, so a large e costs no accuracy.
  %p.bits = bitcast {F} %p to {I}
  %upper.bits = and {I} %p.bits, {integer(-(1 << 12))}
  %upper = bitcast {I} %upper.bits to {F}
  %lower = fsub {F} %p, %upper
  %exact = fmul {F} %upper, %e
  ; The whole part comes from the series' first term, so that it need not wait for the others.
  %ps = fmul {F} %p, %s
  %e.rest = fmul {F} %lower, %e
  %e.all = fadd {F} %exact, %e.rest
  %rough = call {F} @llvm.fmuladd.{f}({F} %ps, {F} {number(log_series[0])}, {F} %e.all)
  %shifted = fadd {F} %rough, {number(rounder)}
  %whole = fsub {F} %shifted, {number(rounder)}
  %exact.fraction = fsub {F} %exact, %whole
  %e.fraction = fadd {F} %exact.fraction, %e.rest
  %fraction = call {F} @llvm.fmuladd.{f}({F} %ps, {F} %series, {F} %e.fraction)
  {polynomial("%mantissa", "%fraction", exp_series)}

  ; Add the whole part to the exponent. A subnormal x goes by way of a larger number again.
  %shifted.bits = bitcast {F} %shifted to {I}
  %n = shl {I} %shifted.bits, {integer(fraction_bits)}
  %n.raised = add {I} %n, {integer(64 << fraction_bits)}
  %scale = select {B} %subnormal, {I} %n.raised, {I} %n
  %mantissa.bits = bitcast {F} %mantissa to {I}
  %scaled.bits = add {I} %mantissa.bits, %scale
  %scaled = bitcast {I} %scaled.bits to {F}
  %dropped = fmul {F} %scaled, {number(2.0**-64)}
  %power = select {B} %subnormal, {F} %dropped, {F} %scaled

  ; Zero, infinity and NaN give themselves; a negative number gives NaN.
  %positive = fcmp ogt {F} %x, zeroinitializer
  %finite = fcmp olt {F} %x, {number(math.inf)}
  %ordinary = and {B} %positive, %finite
  %negative = fcmp olt {F} %x, zeroinitializer
  %special = select {B} %negative, {F} {number(math.nan)}, {F} %x
  %result = select {B} %ordinary, {F} %power, {F} %special"""
    given = {"%x": x, "%p": p, "%result": name}
    text = re.sub(r"%[\w.]+", lambda found: given.get(found[0], f"{name}.{found[0][1:]}"), text)
    return [line.strip() for line in text.splitlines() if line]
