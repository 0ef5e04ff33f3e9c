"""How IR spells a dtype's vectors and constants."""

import struct
from typing import NamedTuple

import numpy as np

VECTOR_BYTES = 64
"""The same on every processor, so that sums are too. LLVM splits vectors that are too wide."""


class Vectors(NamedTuple):
    dtype: str

    @property
    def bits(self) -> int:
        return 8 * np.dtype(self.dtype).itemsize

    @property
    def lanes(self) -> int:
        return 8 * VECTOR_BYTES // self.bits

    @property
    def scalar(self) -> str:
        return {32: "float", 64: "double"}[self.bits]

    def of(self, element: str) -> str:
        return f"<{self.lanes} x {element}>"

    def spellings(self) -> dict[str, str]:
        """Float, boolean and integer vectors, and the suffix of a float intrinsic."""
        return {
            "F": self.of(self.scalar),
            "B": self.of("i1"),
            "I": self.of(f"i{self.bits}"),
            "f": f"v{self.lanes}f{self.bits}",
        }

    def constant(self, value: float) -> str:
        with np.errstate(over="ignore"):
            rounded = float(np.dtype(self.dtype).type(value))
        return f"splat ({self.scalar} 0x{struct.pack('>d', rounded).hex()})"

    def integer(self, value: int) -> str:
        return f"splat (i{self.bits} {value})"

    def broadcast(self, name: str, element: str, value: str) -> str:
        vector = self.of(element)
        return (
            f"{name}.lane = insertelement {vector} poison, {element} {value}, i64 0\n  "
            f"{name} = shufflevector {vector} {name}.lane, {vector} poison, "
            f"{self.of('i32')} zeroinitializer"
        )
