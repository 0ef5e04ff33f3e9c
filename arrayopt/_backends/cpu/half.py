"""The routines that LLVM calls to convert float16 on an x86 processor with no F16C.

A C compiler would link them from its runtime library, which a Python process may lack.
"""

SOURCE = f"""
define float @__extendhfsf2(half %x) nounwind {{
  %short = bitcast half %x to i16
  %word = zext i16 %short to i32
  %size = and i32 %word, {0x7FFF}
  %shifted = shl i32 %size, 13
  %normal = add i32 %shifted, {(127 - 15) << 23}
  %special = or i32 %shifted, {0x7F800000}
  %units = sitofp i32 %size to float
  %scaled = fmul float %units, {2.0**-24:.20e}
  %subnormal = bitcast float %scaled to i32
  %is_subnormal = icmp ult i32 %size, {0x0400}
  %is_finite = icmp ult i32 %size, {0x7C00}
  %finite = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %unsigned = select i1 %is_finite, i32 %finite, i32 %special
  %sign.low = xor i32 %word, %size
  %sign = shl i32 %sign.low, 16
  %bits = or i32 %unsigned, %sign
  %result = bitcast i32 %bits to float
  ret float %result
}}

; To the nearest value, and on a tie to the even one.
define half @__truncsfhf2(float %x) nounwind {{
  %word = bitcast float %x to i32
  %size = and i32 %word, {0x7FFFFFFF}
  %kept = lshr i32 %size, 13
  %odd = and i32 %kept, 1
  %rebased = add i32 %size, {((15 - 127) << 23) + 0xFFF}
  %rounded = add i32 %rebased, %odd
  %normal = lshr i32 %rounded, 13
  ; The last place of 0.5 is that of a subnormal float16, so this sum does the rounding.
  %magnitude = bitcast i32 %size to float
  %sum = fadd float %magnitude, 0.5
  %sum.bits = bitcast float %sum to i32
  %subnormal = sub i32 %sum.bits, {(127 - 1) << 23}
  %is_subnormal = icmp ult i32 %size, {(127 - 14) << 23}
  %fits = icmp ult i32 %size, {(127 + 16) << 23}
  %is_nan = icmp ugt i32 %size, {0x7F800000}
  %finite = select i1 %is_subnormal, i32 %subnormal, i32 %normal
  %special = select i1 %is_nan, i32 {0x7E00}, i32 {0x7C00}
  %unsigned = select i1 %fits, i32 %finite, i32 %special
  %sign.high = xor i32 %word, %size
  %sign = lshr i32 %sign.high, 16
  %bits = or i32 %unsigned, %sign
  %short = trunc i32 %bits to i16
  %result = bitcast i16 %short to half
  ret half %result
}}"""
