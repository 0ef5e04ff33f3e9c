"""Every element operation that a step may use, and how each back end spells it."""

from typing import NamedTuple

from .._arrays.bits import DROPPED_BITS


class Operation(NamedTuple):
    array_api: str
    """The function of the array API namespace, where it has one."""
    operands: str
    """A letter for each operand: f is a float, b a boolean."""
    result: str
    llvm: str | None
    """Lines of IR that define {r}. {F} and {B} are the float and boolean vector types, and {f} is
    the suffix of an intrinsic. None where the lines are generated."""
    cuda: str
    """A C expression. {f} is the suffix of a maths function."""
    rounds_to: str | None = None
    is_random: bool = False
    """If so, it also depends on the leaf and on the element's place. See _arrays/random.py."""

    def __str__(self) -> str:
        return f"{self.array_api}({self.rounds_to})" if self.rounds_to else self.array_api


def _infix(operands: str, result: str, name: str, instruction: str, symbol: str) -> Operation:
    vector = "{F}" if operands == "ff" else "{B}"
    llvm = f"{{r}} = {instruction} {vector} {{0}}, {{1}}"
    return Operation(name, operands, result, llvm, f"{{0}} {symbol} {{1}}")


def _unary(name: str, function: str) -> Operation:
    llvm = f"{{r}} = call {{F}} @llvm.{function}.{{f}}({{F}} {{0}})"
    return Operation(name, "f", "f", llvm, f"{function}{{f}}({{0}})")


def _extremum(name: str, predicate: str, symbol: str) -> Operation:
    # A NaN in either operand wins, as in NumPy.
    llvm = f"""{{r}}.first = fcmp {predicate} {{F}} {{0}}, {{1}}
        {{r}}.plain = select {{B}} {{r}}.first, {{F}} {{0}}, {{F}} {{1}}
        {{r}}.nan = fcmp uno {{F}} {{0}}, {{0}}
        {{r}} = select {{B}} {{r}}.nan, {{F}} {{0}}, {{F}} {{r}}.plain"""
    cuda = f"{{0}} {symbol} {{1}} || {{0}} != {{0}} ? {{0}} : {{1}}"
    return Operation(name, "ff", "f", llvm, cuda)


def _rounding(dtype: str) -> Operation:
    """To the nearest value of a 16-bit dtype. Each back end has its own conversions."""
    return Operation("astype", "f", "f", None, f"widen(narrow_to_{dtype}({{0}}))", dtype)


def _dithering(dtype: str) -> Operation:
    """To one of the two nearest, at random. The second operand is half of a draw's key."""
    cuda = f"dithered({{0}}, counter(key, first + i + j, {{1}}), {DROPPED_BITS[dtype]})"
    return Operation("dither", "ff", "f", None, cuda, dtype, is_random=True)


OPERATIONS = {
    "add": _infix("ff", "f", "add", "fadd", "+"),
    "subtract": _infix("ff", "f", "subtract", "fsub", "-"),
    "multiply": _infix("ff", "f", "multiply", "fmul", "*"),
    "divide": _infix("ff", "f", "divide", "fdiv", "/"),
    "negative": Operation("negative", "f", "f", "{r} = fneg {F} {0}", "-{0}"),
    "abs": _unary("abs", "fabs"),
    "sqrt": _unary("sqrt", "sqrt"),
    "maximum": _extremum("maximum", "ogt", ">"),
    "minimum": _extremum("minimum", "olt", "<"),
    "zeros_like": Operation("zeros_like", "f", "f", None, "0"),
    # The exponent is in (0, 1).
    "root": Operation("pow", "ff", "f", None, "pow{f}({0}, {1})"),
    "exp": Operation("exp", "f", "f", None, "exp{f}({0})"),
    "log": Operation("log", "f", "f", None, "log{f}({0})"),
    "tanh": Operation("tanh", "f", "f", None, "tanh{f}({0})"),
    # The last two operands are the halves of a draw's key.
    "uniform": Operation(
        "uniform", "fff", "f", None, "uniform(key, first + i + j, {1}, {2})", is_random=True
    ),
    "round_to_float16": _rounding("float16"),
    "round_to_bfloat16": _rounding("bfloat16"),
    "dither_to_float16": _dithering("float16"),
    "dither_to_bfloat16": _dithering("bfloat16"),
    "less": _infix("ff", "b", "less", "fcmp olt", "<"),
    "less_equal": _infix("ff", "b", "less_equal", "fcmp ole", "<="),
    "greater": _infix("ff", "b", "greater", "fcmp ogt", ">"),
    "greater_equal": _infix("ff", "b", "greater_equal", "fcmp oge", ">="),
    "equal": _infix("ff", "b", "equal", "fcmp oeq", "=="),
    "not_equal": _infix("ff", "b", "not_equal", "fcmp une", "!="),
    "logical_and": _infix("bb", "b", "logical_and", "and", "&&"),
    "logical_or": _infix("bb", "b", "logical_or", "or", "||"),
    "where": Operation(
        "where", "bff", "f", "{r} = select {B} {0}, {F} {1}, {F} {2}", "{0} ? {1} : {2}"
    ),
}
