"""Every element operation that a step may use, and how each back end spells it."""

from typing import NamedTuple


class Operation(NamedTuple):
    operands: str
    """A letter for each operand: f is a float, b a boolean."""
    result: str
    array_api: str
    """The function of the array API namespace."""
    llvm: str
    """Lines of IR that define {r}. {F} and {B} are the float and boolean vector types, and {f} is
    the suffix of an intrinsic."""


def _arithmetic(name: str, instruction: str) -> Operation:
    return Operation("ff", "f", name, f"{{r}} = {instruction} {{F}} {{0}}, {{1}}")


def _comparison(name: str, predicate: str) -> Operation:
    return Operation("ff", "b", name, f"{{r}} = fcmp {predicate} {{F}} {{0}}, {{1}}")


def _logical(name: str, instruction: str) -> Operation:
    return Operation("bb", "b", name, f"{{r}} = {instruction} {{B}} {{0}}, {{1}}")


def _unary(name: str, intrinsic: str) -> Operation:
    return Operation("f", "f", name, f"{{r}} = call {{F}} @llvm.{intrinsic}.{{f}}({{F}} {{0}})")


def _extremum(name: str, predicate: str) -> Operation:
    # A NaN in either operand wins, as in NumPy.
    llvm = f"""{{r}}.first = fcmp {predicate} {{F}} {{0}}, {{1}}
        {{r}}.plain = select {{B}} {{r}}.first, {{F}} {{0}}, {{F}} {{1}}
        {{r}}.nan = fcmp uno {{F}} {{0}}, {{0}}
        {{r}} = select {{B}} {{r}}.nan, {{F}} {{0}}, {{F}} {{r}}.plain"""
    return Operation("ff", "f", name, llvm)


OPERATIONS = {
    "add": _arithmetic("add", "fadd"),
    "subtract": _arithmetic("subtract", "fsub"),
    "multiply": _arithmetic("multiply", "fmul"),
    "divide": _arithmetic("divide", "fdiv"),
    "negative": Operation("f", "f", "negative", "{r} = fneg {F} {0}"),
    "abs": _unary("abs", "fabs"),
    "sqrt": _unary("sqrt", "sqrt"),
    "maximum": _extremum("maximum", "ogt"),
    "minimum": _extremum("minimum", "olt"),
    "zeros_like": Operation("f", "f", "zeros_like", "{r} = bitcast {F} zeroinitializer to {F}"),
    # The exponent is in (0, 1).
    "root": Operation("ff", "f", "pow", "{r} = call {F} @root({F} {0}, {F} {1})"),
    "less": _comparison("less", "olt"),
    "less_equal": _comparison("less_equal", "ole"),
    "greater": _comparison("greater", "ogt"),
    "greater_equal": _comparison("greater_equal", "oge"),
    "equal": _comparison("equal", "oeq"),
    "not_equal": _comparison("not_equal", "une"),
    "logical_and": _logical("logical_and", "and"),
    "logical_or": _logical("logical_or", "or"),
    "where": Operation("bff", "f", "where", "{r} = select {B} {0}, {F} {1}, {F} {2}"),
}
