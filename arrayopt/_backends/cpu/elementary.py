"""Roots, exp, log and tanh on whole vectors, each good to a few units in the last place.

LLVM's own go lane by lane. Each function here gives IR from `%x`, and `%p`, to `%result`.
"""

import math
import re

import numpy as np

from .vectors import Vectors

# The first has so few bits that its product with an exponent is exact.
LN2_UPPER, LN2_LOWER = 0.693359375, -2.1219444005469058e-4


def elementary_lines(function: str, vectors: Vectors, name: str, *operands: str) -> list[str]:
    text = FUNCTIONS[function](vectors)
    given = dict(zip(("%result", "%x", "%p"), (name, *operands), strict=False))
    text = re.sub(r"%[\w.]+", lambda found: given.get(found[0], f"{name}.{found[0][1:]}"), text)
    return [line.strip() for line in text.splitlines() if line]


def _root(vectors: Vectors) -> str:
    """With x = m·2ᵉ and p in (0, 1), the result is 2^(pe + p·log₂m)."""
    F, B, I, f = vectors.spellings().values()  # noqa: E741
    number, integer = vectors.constant, vectors.integer
    fraction_bits, rounder = np.finfo(vectors.dtype).nmant, _rounder(vectors)
    log_series = [term / math.log(2) for term in _log_series(vectors)]
    exp_series = [term * math.log(2) ** k for k, term in enumerate(_exp_series(vectors))]
    return f"""{_split(vectors)}
  {_polynomial(vectors, "%series", "%s2", log_series)}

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
  {_polynomial(vectors, "%mantissa", "%fraction", exp_series)}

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


def _log(vectors: Vectors) -> str:
    F, B, _, f = vectors.spellings().values()
    number = vectors.constant
    return f"""{_split(vectors)}
  {_polynomial(vectors, "%series", "%s2", _log_series(vectors))}
  %upper = fmul {F} %e, {number(LN2_UPPER)}
  %lower = fmul {F} %e, {number(LN2_LOWER)}
  %rest = call {F} @llvm.fmuladd.{f}({F} %s, {F} %series, {F} %lower)
  %log = fadd {F} %upper, %rest
  %finite = fcmp olt {F} %x, {number(math.inf)}
  %above.zero = select {B} %finite, {F} %log, {F} %x
  %zero = fcmp oeq {F} %x, zeroinitializer
  %from.zero = select {B} %zero, {F} {number(-math.inf)}, {F} %above.zero
  %negative = fcmp olt {F} %x, zeroinitializer
  %result = select {B} %negative, {F} {number(math.nan)}, {F} %from.zero"""


def _exp(vectors: Vectors) -> str:
    F = vectors.spellings()["F"]
    return f"""{_reduced(vectors, "%x")}
  %near = fadd {F} %q, {vectors.constant(1)}
  %partly = fmul {F} %near, %first
  %result = fmul {F} %partly, %second"""


def _tanh(vectors: Vectors) -> str:
    """With d = exp(−2|x|) − 1, which keeps its digits near zero, tanh |x| is −d/(d + 2)."""
    F, _, _, f = vectors.spellings().values()
    number = vectors.constant
    return f"""
  %size = call {F} @llvm.fabs.{f}({F} %x)
  %y = fmul {F} %size, {number(-2)}
  {_reduced(vectors, "%y")}
  %scale = fmul {F} %first, %second
  %less = fsub {F} %scale, {number(1)}
  %d = call {F} @llvm.fmuladd.{f}({F} %scale, {F} %q, {F} %less)
  %more = fadd {F} %d, {number(2)}
  %ratio = fdiv {F} %d, %more
  %result = call {F} @llvm.copysign.{f}({F} %ratio, {F} %x)"""


FUNCTIONS = {"pow": _root, "exp": _exp, "log": _log, "tanh": _tanh}


def _split(vectors: Vectors) -> str:
    """Gives %e, %s, %s2 and %subnormal, where x = m·2ᵉ and log m is s times a series in s²."""
    F, B, I, _ = vectors.spellings().values()  # noqa: E741
    number, integer, info = vectors.constant, vectors.integer, np.finfo(vectors.dtype)
    fraction_bits = info.nmant
    small = "i32"  # converting 64-bit integers to floats is slow before AVX-512
    narrow = "trunc" if vectors.bits == 64 else "bitcast"
    least_m = int(np.array(math.sqrt(0.5), vectors.dtype).view(f"i{vectors.bits // 8}"))
    return f"""
  ; Split x into m in [sqrt(1/2), sqrt(2)) and e, lifting subnormal numbers first.
  %subnormal = fcmp olt {F} %x, {number(float(info.smallest_normal))}
  %raised = fmul {F} %x, {number(2.0**64)}
  %lifted = select {B} %subnormal, {F} %raised, {F} %x
  %bits = bitcast {F} %lifted to {I}
  %centred = sub {I} %bits, {integer(least_m)}
  %exponent = ashr {I} %centred, {integer(fraction_bits)}
  %exponent.bits = and {I} %centred, {integer(-(1 << fraction_bits))}
  %m.bits = sub {I} %bits, %exponent.bits
  %m = bitcast {I} %m.bits to {F}
  %e.small = {narrow} {I} %exponent to {vectors.of(small)}
  %e.lifted = sitofp {vectors.of(small)} %e.small to {F}
  %e.dropped = fsub {F} %e.lifted, {number(64)}
  %e = select {B} %subnormal, {F} %e.dropped, {F} %e.lifted
  %below = fsub {F} %m, {number(1)}
  %above = fadd {F} %m, {number(1)}
  %s = fdiv {F} %below, %above
  %s2 = fmul {F} %s, %s"""


def _reduced(vectors: Vectors, y: str) -> str:
    """Gives exp(y) as (1 + %q)·%first·%second. Two powers of two reach beyond the range of one."""
    F, B, I, f = vectors.spellings().values()  # noqa: E741
    number, info, rounder = vectors.constant, np.finfo(vectors.dtype), _rounder(vectors)
    limit = 0.9 * info.maxexp  # past which the result is zero or infinite

    def power_of_two(name: str, n: str) -> str:
        return f"""{name}.biased = fadd {F} {n}, {number(rounder + info.maxexp - 1)}
  {name}.low = bitcast {F} {name}.biased to {I}
  {name}.bits = shl {I} {name}.low, {vectors.integer(info.nmant)}
  {name} = bitcast {I} {name}.bits to {F}"""

    return f"""
  %is.high = fcmp ogt {F} {y}, {number(limit)}
  %capped = select {B} %is.high, {F} {number(limit)}, {F} {y}
  %is.low = fcmp olt {F} %capped, {number(-limit)}
  %held = select {B} %is.low, {F} {number(-limit)}, {F} %capped
  %twos = fmul {F} %held, {number(1 / math.log(2))}
  %n.shifted = fadd {F} %twos, {number(rounder)}
  %n = fsub {F} %n.shifted, {number(rounder)}
  %r.rough = call {F} @llvm.fmuladd.{f}({F} %n, {F} {number(-LN2_UPPER)}, {F} %held)
  %r = call {F} @llvm.fmuladd.{f}({F} %n, {F} {number(-LN2_LOWER)}, {F} %r.rough)
  {_polynomial(vectors, "%series", "%r", _exp_series(vectors)[1:])}
  %q = fmul {F} %r, %series
  %half.shifted = call {F} @llvm.fmuladd.{f}({F} %n, {F} {number(0.5)}, {F} {number(rounder)})
  %half = fsub {F} %half.shifted, {number(rounder)}
  %other = fsub {F} %n, %half
  {power_of_two("%first", "%half")}
  {power_of_two("%second", "%other")}"""


def _rounder(vectors: Vectors) -> float:
    """Adding this rounds to an integer, and leaves that integer in the low bits."""
    return math.ldexp(1.5, np.finfo(vectors.dtype).nmant)


def _log_series(vectors: Vectors) -> list[float]:
    return [2 / (2 * k + 1) for k in range(5 if vectors.bits == 32 else 11)]


def _exp_series(vectors: Vectors) -> list[float]:
    return [1 / math.factorial(k) for k in range(8 if vectors.bits == 32 else 14)]


def _polynomial(vectors: Vectors, name: str, x: str, coefficients: list[float]) -> str:
    """Estrin's scheme. The pass is bound by the length of its chain of operations."""
    F, _, _, f = vectors.spellings().values()
    lines, terms, level = [], list(map(vectors.constant, coefficients)), 0
    while len(terms) > 1:
        if level:
            lines.append(f"{name}.x{level} = fmul {F} {x}, {x}")
            x = f"{name}.x{level}"
        pairs = [name if len(terms) == 2 else f"{name}.{level}.{k}" for k in range(len(terms) // 2)]
        for pair, low, high in zip(pairs, terms[::2], terms[1::2], strict=False):
            lines.append(f"{pair} = call {F} @llvm.fmuladd.{f}({F} {high}, {F} {x}, {F} {low})")
        terms, level = pairs + terms[2 * len(pairs) :], level + 1
    return "\n  ".join(lines)
