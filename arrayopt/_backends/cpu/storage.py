"""IR that moves vectors between memory, in any real dtype, and the dtype of a pass."""

from ..._arrays.dtypes import itemsize
from .vectors import Vectors

_ELEMENTS = {"float16": "half", "bfloat16": "i16", "float32": "float", "float64": "double"}
_SUFFIXES = {"half": "f16", "i16": "i16", "float": "f32", "double": "f64"}


class Storage:
    """LLVM's own bfloat would call a library on most processors, so that is handled as bits."""

    def __init__(self, dtype: str, vectors: Vectors) -> None:
        self.element, self._vectors, self._align = _ELEMENTS[dtype], vectors, itemsize(dtype)
        self._stored, self._computed = vectors.of(self.element), vectors.of(vectors.scalar)
        self._suffix = f"v{vectors.lanes}{_SUFFIXES[self.element]}.p0"
        self._mask_type, self._words = vectors.of("i1"), vectors.of("i32")

    def declarations(self) -> str:
        stored, mask = self._stored, self._mask_type
        return (
            f"declare {stored} @llvm.masked.load.{self._suffix}(ptr, i32, {mask}, {stored})\n"
            f"declare void @llvm.masked.store.{self._suffix}({stored}, ptr, i32, {mask})"
        )

    def load(self, name: str, pointer: str, mask: str | None) -> list[str]:
        stored = self._stored
        raw = name if stored == self._computed else f"{name}.raw"
        line = f"{raw} = load {stored}, ptr {pointer}, align {self._align}"
        if mask:
            what = f"ptr {pointer}, i32 {self._align}, {self._mask_type} {mask}"
            what += f", {stored} zeroinitializer"
            line = f"{raw} = call {stored} @llvm.masked.load.{self._suffix}({what})"
        return [line] if raw == name else [line, *self._widen(name, raw)]

    def load_rounding(self, name: str, pointer: str, mask: str | None) -> list[str]:
        stored, computed, masks = self._stored, self._computed, self._mask_type
        one, minus_one = map(self._vectors.constant, (1, -1))
        return [
            *self.load(f"{name}.near", pointer, mask),
            f"{name}.back = fpext {computed} {name}.near to {stored}",
            f"{name}.fell = fcmp ogt {stored} {name}.near.raw, {name}.back",
            f"{name}.rose = fcmp olt {stored} {name}.near.raw, {name}.back",
            f"{name}.up = select {masks} {name}.fell, {computed} {one}, {computed} zeroinitializer",
            f"{name} = select {masks} {name}.rose, {computed} {minus_one}, {computed} {name}.up",
        ]

    def store(self, value: str, pointer: str, mask: str | None, is_rounded: bool) -> list[str]:
        lines = []
        if self._stored != self._computed:
            lines, value = self._narrow(f"{pointer}.raw", value, is_rounded), f"{pointer}.raw"
        what = f"{self._stored} {value}, ptr {pointer}"
        if not mask:
            return [*lines, f"store {what}, align {self._align}"]
        what += f", i32 {self._align}, {self._mask_type} {mask}"
        return [*lines, f"call void @llvm.masked.store.{self._suffix}({what})"]

    def round(self, name: str, value: str) -> list[str]:
        return [*self._narrow(f"{name}.raw", value), *self._widen(name, f"{name}.raw")]

    def _widen(self, name: str, raw: str) -> list[str]:
        stored, computed, words = self._stored, self._computed, self._words
        if self.element != "i16":
            cast = "fptrunc" if self.element == "double" else "fpext"
            return [f"{name} = {cast} {stored} {raw} to {computed}"]
        floats = self._vectors.of("float")
        cast = "bitcast" if floats == computed else "fpext"
        return [
            f"{name}.low = zext {stored} {raw} to {words}",
            f"{name}.high = shl {words} {name}.low, splat (i32 16)",
            f"{name}.float = bitcast {words} {name}.high to {floats}",
            f"{name} = {cast} {floats} {name}.float to {computed}",
        ]

    def _narrow(self, name: str, value: str, is_rounded: bool = False) -> list[str]:
        """From float32 to 16 bits, to the nearest value and on a tie to the even one."""
        stored, computed, words = self._stored, self._computed, self._words
        if self.element == "half":
            return [f"{name} = fptrunc {computed} {value} to {stored}"]
        lines = [
            f"{name}.bits = bitcast {computed} {value} to {words}",
            f"{name}.top = lshr {words} {name}.bits, splat (i32 16)",
        ]
        if is_rounded:
            return [*lines, f"{name} = trunc {words} {name}.top to {stored}"]
        return [
            *lines,
            f"{name}.odd = and {words} {name}.top, splat (i32 1)",
            f"{name}.bias = add {words} {name}.odd, splat (i32 32767)",
            f"{name}.biased = add {words} {name}.bits, {name}.bias",
            f"{name}.rounded = lshr {words} {name}.biased, splat (i32 16)",
            f"{name}.nan = fcmp uno {computed} {value}, {value}",
            f"{name}.word = select {self._mask_type} {name}.nan, {words} splat (i32 32704), "
            f"{words} {name}.rounded",
            f"{name} = trunc {words} {name}.word to {stored}",
        ]
