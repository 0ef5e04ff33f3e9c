"""Writes a pass as CUDA C, and describes the one structure that its kernel takes.

The text includes no header, since NVRTC has none.
"""

import textwrap
from collections.abc import Mapping

import numpy as np

from ..._arrays.bits import LARGEST_BFLOAT16
from ..._arrays.random import MULTIPLIERS, SHIFTS, SPREAD
from ..._tracing.operations import OPERATIONS, Operation
from ..._tracing.passes import Number, Pass, Place, Stream
from ..packed import Chunk

THREADS = 256
LANES = 4
"""The elements that a thread takes at a time."""
HEADER = "chunks", "chunk_count", "partials", "numbers", "members", "addresses"
"""The words that begin a kernel's argument. After them come its streams, and then more words.

A stream is an array's address, or where a column starts among the addresses. Each of the last
three here is a position among those further words, or else the address of an upload. `members` is
negative if every leaf takes the first row of numbers.
"""

_PRELUDE = f"""
const int THREADS = {THREADS}, LANES = {LANES};

// A pointer into the argument would make each thread copy all of it.
#define WORD(part, i) (part < 4096 ? a.words[part + (i)] : ((const long long*)part)[i])

template <class S> struct alignas(sizeof(S) * LANES > 16 ? 16 : sizeof(S) * LANES) Pack {{
    S lane[LANES];
}};

template <class S> __device__ inline bool is_wide(const S* p, int count) {{
    return count == LANES && (unsigned long long)p % alignof(Pack<S>) == 0;
}}

template <class S> __device__ inline Pack<S> load(const S* p, int count) {{
    if (is_wide(p, count)) return *(const Pack<S>*)p;
    Pack<S> pack;
    #pragma unroll
    for (int j = 0; j < LANES; j++) pack.lane[j] = p[j < count ? j : 0];
    return pack;
}}

template <class S> __device__ inline void store(S* p, const Pack<S>& pack, int count) {{
    if (is_wide(p, count)) {{
        *(Pack<S>*)p = pack;
        return;
    }}
    #pragma unroll
    for (int j = 0; j < LANES; j++) if (j < count) p[j] = pack.lane[j];
}}

// CuPy has subnormal floats flushed to zero, so a norm would vanish sooner than on the CPU.
__device__ inline double square(float x) {{
    if (fabsf(x) > 1.1e-19f || x != x) return x * x;
    return fabsf(x) > 2.7e-23f ? (double)x * x : 0;
}}

__device__ inline unsigned mixed(unsigned bits) {{
    bits = (bits ^ bits >> {SHIFTS[0]}) * {MULTIPLIERS[0]}u;
    bits = (bits ^ bits >> {SHIFTS[1]}) * {MULTIPLIERS[1]}u;
    return bits ^ bits >> {SHIFTS[2]};
}}

__device__ inline unsigned counter(long long leaf, long long place, unsigned first) {{
    return (unsigned)leaf + (unsigned)place + first * {SPREAD}u;
}}

__device__ inline float dithered(float x, unsigned counter, int dropped) {{
    const unsigned offset = fabsf(x) < {LARGEST_BFLOAT16!r}f ? counter * {SPREAD}u : 0;
    return __uint_as_float((__float_as_uint(x) + (offset >> (32 - dropped))) >> dropped << dropped);
}}

template <class S>
__device__ inline S uniform(long long leaf, long long place, S first, S second) {{
    const unsigned a = counter(leaf, place, first);
    const unsigned b = (unsigned)((leaf >> 32) + (place >> 32)) + (unsigned)second * {SPREAD}u;
    return ((S)(int)(mixed(mixed(a) ^ b) >> 1) + (S)0.5) * (S){2.0**-31!r};
}}

// Adds each thread's sums in a fixed order, and stores the block's row. Shared memory holds a few.
template <int N> __device__ inline void store_sums(const double (&sums)[N], double* partials) {{
    const int GROUP = 16, FEW = N < 8 ? N : 8;
    __shared__ double each[FEW][THREADS], groups[FEW][GROUP];
    #pragma unroll
    for (int first = 0; first < N; first += FEW) {{
        const int count = N - first < FEW ? N - first : FEW;
        #pragma unroll
        for (int k = 0; k < count; k++) each[k][threadIdx.x] = sums[first + k];
        __syncthreads();
        const int n = threadIdx.x;
        if (n < count * GROUP) {{
            double total = 0;
            for (int i = n % GROUP; i < THREADS; i += GROUP) total += each[n / GROUP][i];
            groups[n / GROUP][n % GROUP] = total;
        }}
        __syncthreads();
        if (threadIdx.x < count) {{
            double total = 0;
            for (int i = 0; i < GROUP; i++) total += groups[threadIdx.x][i];
            partials[(long long)blockIdx.x * N + first + threadIdx.x] = total;
        }}
    }}
}}
"""

_CONVERSIONS = {
    "float16": """
#ifdef __CUDA_ARCH__
struct float16 { unsigned short bits; };
__device__ inline float widen(float16 h) {
    float f;
    asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h.bits));
    return f;
}
__device__ inline float16 narrow_to_float16(float f) {
    float16 h;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(f));
    return h;
}
#else
typedef _Float16 float16;
inline float widen(float16 h) { return h; }
inline float16 narrow_to_float16(float f) { return f; }
#endif
""",
    "bfloat16": """
struct bfloat16 { unsigned short bits; };
__device__ inline float widen(bfloat16 b) { return __uint_as_float((unsigned)b.bits << 16); }
__device__ inline bfloat16 narrow_to_bfloat16(float f) {
    const unsigned bits = __float_as_uint(f);
    bfloat16 b;
    b.bits = f != f ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return b;
}
""",
}

ADD_ROWS_DTYPE = np.dtype(
    [(name, "i8") for name in ("partials", "starts", "totals", "rows", "sums")]
)
_ADD_ROWS = """
struct add_rows_arguments { long long partials, starts, totals, rows, sums; };

// Adds each array's chunks, in order, and takes the root.
extern "C" __global__ void add_rows(const add_rows_arguments a) {
    const long long n = (long long)blockIdx.x * THREADS + threadIdx.x;
    if (n >= a.rows * a.sums) return;
    const long long* start = (const long long*)a.starts + n % a.rows;
    double total = 0;
    for (long long c = start[0]; c < start[1]; c++)
        total += ((const double*)a.partials)[c * a.sums + n / a.rows];
    ((RESULT*)a.totals)[n] = sqrt(total);
}
"""


def module(passes: Mapping[str, Pass], heading: str = "", capacity: int = 48) -> str:
    stored = {stream.dtype for step in passes.values() for stream in step.streams}
    conversions = [text for dtype, text in _CONVERSIONS.items() if dtype in stored]
    kernels = [_kernel(name, step, capacity) for name, step in passes.items()]
    kernels += {_add_rows(step.dtype) for step in passes.values() if step.norm_count}
    return "\n".join([textwrap.indent(heading, "// "), _PRELUDE, *conversions, *kernels])


def add_rows_module(dtype: str) -> str:
    return _PRELUDE + _add_rows(dtype)


def _add_rows(dtype: str) -> str:
    return _ADD_ROWS.replace("RESULT", _c_type(dtype))


def _c_type(dtype: str) -> str:
    return {"float32": "float", "float64": "double"}.get(dtype, dtype)


def _kernel(name: str, step: Pass, capacity: int) -> str:
    scalar, chunk, count = _c_type(step.dtype), Chunk(*Chunk._fields), step.number_count
    members = [
        f"long long {', '.join(HEADER)};",
        f"long long streams[{len(step.streams)}], words[{capacity}];",
    ]
    number = "__longlong_as_double(WORD(a.numbers, {}))"
    before, loads, stores, after = [], [], [], []
    pointers = [
        *(f"const long long {name} = chunk[{k}];" for k, name in enumerate(chunk)),
        "const int cohort = a.members < 0 ? 0 : WORD(a.members, slot / 2) >> slot % 2 * 32;",
        "if (cohort < 0) continue;",
        *(
            f"const {scalar} n{k} = {number.format(f'{count} * cohort + {k}')};"
            for k in range(count)
        ),
    ]
    for k, stream in enumerate(step.streams):
        if stream.place.is_uniform:
            own = f"((const {scalar}*)a.streams[{k}])[{chunk.start(stream.place)}]"
            pointers.append(f"const {scalar} own{k} = {own};")
            continue
        is_callers = stream.place >= Place.CALLER
        array = f"WORD(a.addresses, a.streams[{k}] + leaf)" if is_callers else f"a.streams[{k}]"
        stored = _c_type(stream.dtype)
        pointers.append(f"{stored}* p{k} = ({stored}*){array} + {chunk.start(stream.place)};")
        loads.append(
            f"Pack<{stored}> v{k}{'' if stream.is_written else f' = load(p{k} + i, count)'};"
        )
        stores += [f"store(p{k} + i, v{k}, count);"] if stream.is_written else []
    if step.sums:
        before.append(f"double sums[{len(step.sums)}] = {{}};")
        after.append("store_sums(sums, (double*)a.partials);")

    def block(lines: list[str], depth: int) -> str:
        return "".join(f"\n{'    ' * depth}{line}" for line in lines)

    return f"""struct {name}_arguments {{{block(members, 1)}
}};

extern "C" __global__ void {name}(const {name}_arguments a) {{{block(before, 1)}
    for (long long c = blockIdx.x; c < a.chunk_count; c += gridDim.x) {{
        const long long* chunk = (const long long*)a.chunks + {len(chunk)} * c;{block(pointers, 2)}
        for (long long i = threadIdx.x * LANES; i < length; i += THREADS * LANES) {{
            const int count = length - i < LANES ? length - i : LANES;{block(loads, 3)}
            #pragma unroll
            for (int j = 0; j < LANES; j++) {{{block(_element(step, scalar), 4)}
            }}{block(stores, 3)}
        }}
    }}{block(after, 1)}
}}
"""


def _element(step: Pass, scalar: str) -> list[str]:
    lines, suffix = [], "f" * (scalar == "float")
    for i, (op, operands) in enumerate(step.instructions):
        kind = scalar
        match op:
            case Number(position):
                value = f"n{position}"
            case Stream(place) if place.is_uniform:
                value = f"own{step.streams.index(op)}"
            case Stream(gives_rounding=True):
                exact = f"v{step.streams.index(op)}.lane[j]"
                value = f"({exact} > (float){exact}) - ({exact} < (float){exact})"
            case Stream():
                value = f"v{step.streams.index(op)}.lane[j]"
                value = f"widen({value})" if op.dtype in _CONVERSIONS else value
            case Operation():
                kind = "bool" if op.result == "b" else scalar
                value = op.cuda.format(*(f"e{j}" for j in operands), f=suffix)
            case _:
                value = repr(op)
        lines.append(f"const {kind} e{i} = {value};")
    for stream, i in step.stores:
        value = f"narrow_to_{stream.dtype}(e{i})" if stream.dtype in _CONVERSIONS else f"e{i}"
        lines.append(f"v{step.streams.index(stream)}.lane[j] = {value};")
    return lines + [
        f"if (j < count) sums[{k}] += {_term(step, i)};" for k, i in enumerate(step.sums)
    ]


def _term(step: Pass, i: int) -> str:
    op, operands = step.instructions[i]
    is_square = op is OPERATIONS["multiply"] and len(set(operands)) == 1
    return f"square(e{operands[0]})" if is_square and step.dtype == "float32" else f"e{i}"
