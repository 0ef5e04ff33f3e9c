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
    fraction_bits, bias = info.nmant, info.maxexp - 1
    small = "i32"  # converting 64-bit integers to floats is slow before AVX-512
    narrow = "trunc" if vectors.bits == 64 else "bitcast"
    # Adding this rounds to an integer, and leaves that integer in the low bits.
    rounder = 1.5 * 2.0**fraction_bits
    log_terms, exp_terms = (5, 8) if vectors.bits == 32 else (11, 14)
    log_series = [2 / math.log(2) / (2 * k + 1) for k in range(log_terms)]
    exp_series = [math.log(2) ** k / math.factorial(k) for k in range(exp_terms)]

    def bits_of(value: float) -> str:
        return integer(int(np.array(value, vectors.dtype).view(f"i{vectors.bits // 8}")))

    def horner(name: str, variable: str, coefficients: list[float]) -> str:
        lines, value = [], number(coefficients[-1])
        for k in reversed(range(len(coefficients) - 1)):
            target = f"{name}.{k}" if k else name
            operands = f"{F} {value}, {F} {variable}, {F} {number(coefficients[k])}"
            lines.append(f"{target} = call {F} @llvm.fmuladd.{f}({operands})")
            value = target
        return "\n  ".join(lines)

    text = f"""
  ; Split x into m in [sqrt(1/2), sqrt(2)) and e, lifting subnormal numbers first.
  %subnormal = fcmp olt {F} %x, {number(float(info.smallest_normal))}
  %lift = select {B} %subnormal, {F} {number(2.0**64)}, {F} {number(1)}
  %lifted = fmul {F} %x, %lift
  %bits = bitcast {F} %lifted to {I}
  %centred = sub {I} %bits, {bits_of(math.sqrt(0.5))}
  %exponent = ashr {I} %centred, {integer(fraction_bits)}
  %exponent.bits = shl {I} %exponent, {integer(fraction_bits)}
  %m.bits = sub {I} %bits, %exponent.bits
  %m = bitcast {I} %m.bits to {F}
  %e.small = {narrow} {I} %exponent to {vectors.of(small)}
  %e.lifted = sitofp {vectors.of(small)} %e.small to {F}
  %drop = select {B} %subnormal, {F} {number(64)}, {F} zeroinitializer
  %e = fsub {F} %e.lifted, %drop

  ; log2(m) is a series in s = (m - 1)/(m + 1).
  %below = fsub {F} %m, {number(1)}
  %above = fadd {F} %m, {number(1)}
  %s = fdiv {F} %below, %above
  %s2 = fmul {F} %s, %s
  {horner("%series", "%s2", log_series)}
  %log = fmul {F} %s, %series

  ; p's upper bits times e is exact, so a large e costs no accuracy.
  %p.bits = bitcast {F} %p to {I}
  %upper.bits = and {I} %p.bits, {integer(-(1 << 12))}
  %upper = bitcast {I} %upper.bits to {F}
  %lower = fsub {F} %p, %upper
  %exact = fmul {F} %upper, %e
  %lower.e = fmul {F} %lower, %e
  %rest = call {F} @llvm.fmuladd.{f}({F} %p, {F} %log, {F} %lower.e)
  %power = fadd {F} %exact, %rest
  %shifted = fadd {F} %power, {number(rounder)}
  %whole = fsub {F} %shifted, {number(rounder)}
  %exact.fraction = fsub {F} %exact, %whole
  %fraction = fadd {F} %exact.fraction, %rest
  {horner("%mantissa", "%fraction", exp_series)}

  ; Scale in two halves, since 2^whole itself may be out of range.
  %shifted.bits = bitcast {F} %shifted to {I}
  %n = sub {I} %shifted.bits, {bits_of(rounder)}
  %n.first = ashr {I} %n, {integer(1)}
  %n.second = sub {I} %n, %n.first
  %first.biased = add {I} %n.first, {integer(bias)}
  %first.bits = shl {I} %first.biased, {integer(fraction_bits)}
  %first = bitcast {I} %first.bits to {F}
  %second.biased = add {I} %n.second, {integer(bias)}
  %second.bits = shl {I} %second.biased, {integer(fraction_bits)}
  %second = bitcast {I} %second.bits to {F}
  %half.scaled = fmul {F} %mantissa, %first
  %scaled = fmul {F} %half.scaled, %second

  ; Zero, infinity and NaN give themselves; a negative number gives NaN.
  %positive = fcmp ogt {F} %x, zeroinitializer
  %finite = fcmp olt {F} %x, {number(math.inf)}
  %ordinary = and {B} %positive, %finite
  %negative = fcmp olt {F} %x, zeroinitializer
  %special = select {B} %negative, {F} {number(math.nan)}, {F} %x
  %result = select {B} %ordinary, {F} %scaled, {F} %special"""
    given = {"%x": x, "%p": p, "%result": name}
    text = re.sub(r"%[\w.]+", lambda found: given.get(found[0], f"{name}.{found[0][1:]}"), text)
    return [line.strip() for line in text.splitlines() if line]
