"""The objects that a step is run on while it is recorded."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from .._arrays.types import Traced
from .graph import Function, Node
from .operations import OPERATIONS

if TYPE_CHECKING:
    from .trace import Trace

_ESCAPE = "move that part into a function marked @array_function, which runs on the real arrays"
SPELLINGS: dict[Function, str] = {operator.getitem: "{}[{}]", operator.neg: "-{}"}
"""Of Python's operators. `Scalar` adds those that it records."""


def cannot_fuse(what: str, way_out: str) -> NoReturn:
    raise TypeError(f"{what} cannot be used in an update rule; {way_out}")


class StandIn:
    """A node of a trace. Its own names are private, as any other may be a named tuple's field."""

    def __init__(self, trace: Trace, node: Node) -> None:
        self._trace, self._node = trace, node

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Traced:
        """Reached through NumPy's scalars, and through NumPy's functions in place of xp's."""
        plain = [value.item() if isinstance(value, np.generic) else value for value in inputs]
        if method != "__call__" or options:
            cannot_fuse(f"np.{ufunc.__name__}.{method} with these arguments", _ESCAPE)
        if any(isinstance(value, Element) for value in plain):
            name = {"absolute": "abs", "power": "pow"}.get(ufunc.__name__, ufunc.__name__)
            return getattr(RecordingNamespace(self._trace), name)(*plain)
        return self._trace.pure(float, self._trace.pure(ufunc, *plain))


def _pure(function: Function, reflected: bool = False) -> Callable[..., Traced]:
    def method(self: Scalar, *others: object) -> Traced:
        if any(isinstance(other, Element) for other in others):
            return NotImplemented
        return self._trace.pure(function, *((*others, self) if reflected else (self, *others)))

    return method


def _infix(function: Function, symbol: str) -> tuple[Callable[..., Traced], Callable[..., Traced]]:
    SPELLINGS[function] = f"{{}} {symbol} {{}}"
    return _pure(function), _pure(function, reflected=True)


class Scalar(StandIn):
    """A plain Python value. Arithmetic is recorded as Python, and `if` as a branch."""

    __add__, __radd__ = _infix(operator.add, "+")
    __sub__, __rsub__ = _infix(operator.sub, "-")
    __mul__, __rmul__ = _infix(operator.mul, "*")
    __truediv__, __rtruediv__ = _infix(operator.truediv, "/")
    __floordiv__, __rfloordiv__ = _infix(operator.floordiv, "//")
    __mod__, __rmod__ = _infix(operator.mod, "%")
    __pow__, __rpow__ = _infix(operator.pow, "**")
    __lt__, __gt__ = _infix(operator.lt, "<")
    __le__, __ge__ = _infix(operator.le, "<=")
    __eq__, __ne__ = _infix(operator.eq, "==")[0], _infix(operator.ne, "!=")[0]
    __neg__, __abs__ = _pure(operator.neg), _pure(abs)

    def __bool__(self) -> bool:
        return self._trace.branch(self)

    def __getattr__(self, name: str) -> Traced:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._trace.pure(getattr, self, name)

    def __float__(self) -> NoReturn:
        cannot_fuse(
            "float(), int() or a math function of a hyperparameter, of t or of a sum",
            "use arithmetic operators, or move it into a function marked @scalar_function",
        )

    __index__ = __float__


def _operator(name: str, reflected: bool = False) -> Callable[..., Traced]:
    def method(self: Element, *others: Traced) -> Traced:
        return self._trace.apply(name, *((*others, self) if reflected else (self, *others)))

    return method


def _unfused(what: str) -> Callable[..., NoReturn]:
    return lambda *_, **__: cannot_fuse(what, _ESCAPE)


class Summary(StandIn):
    """A real array for each leaf, of any shape. It can only be passed to an array function."""


class Element(StandIn):
    """One element of every array of a block, or one number for each array."""

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __neg__, __abs__ = _operator("negative"), _operator("abs")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")

    def __invert__(self) -> Traced:
        return self._trace.apply("equal", self._trace.apply("where", self, 1, 0), 0)

    def __pos__(self) -> Element:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        cannot_fuse(f"an array's .{name}", _ESCAPE)

    __matmul__ = __rmatmul__ = _unfused("the operator @")
    __getitem__ = __setitem__ = __iter__ = __len__ = _unfused("indexing an array")
    __mod__ = __floordiv__ = _unfused("% or // on an array")
    __rpow__ = _unfused("an array as an exponent")
    __array__ = __array_function__ = _unfused("a NumPy function (use xp)")
    __float__ = __index__ = _unfused("float() or a math function of an array")

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return np.dtype(self._trace.layout.shown_dtype)

    def __array_namespace__(self, api_version: str | None = None) -> RecordingNamespace:
        return RecordingNamespace(self._trace)

    def __pow__(self, exponent: Traced) -> Traced:
        if isinstance(exponent, Element):
            cannot_fuse("an array as an exponent", _ESCAPE)
        # Square roots are much faster than a general power.
        for roots in (2, 1, 3):
            if exponent == 0.5**roots:
                return functools.reduce(lambda a, _: a._trace.apply("sqrt", a), range(roots), self)
        if 0 < exponent < 1:
            return self._trace.apply("root", self, exponent)
        if exponent == 0:
            return self._trace.apply("zeros_like", self) + 1
        if exponent < 0:
            return 1 / self**-exponent
        if exponent <= 8:
            return self if exponent == 1 else self * self ** (exponent - 1)
        cannot_fuse("a power above 8", _ESCAPE)

    def __bool__(self) -> NoReturn:
        cannot_fuse("`if` on an array", "use xp.where")


class RecordingNamespace:
    """The `xp` of an `Element`."""

    __name__ = "arrayopt.recording"
    finfo, inf, pi, e = np.finfo, np.inf, np.pi, np.e

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def asarray(self, element: Element, *, copy: bool | None = None) -> Element:
        return element  # recorded values never change, so a copy is the value itself

    def square(self, x: Traced) -> Traced:
        return x * x

    def reciprocal(self, x: Traced) -> Traced:
        return 1 / x

    def pow(self, x: Traced, exponent: Traced) -> Traced:
        return x**exponent

    def logical_not(self, x: Traced) -> Traced:
        return ~x

    def full_like(self, x: Traced, fill_value: Traced) -> Traced:
        return self.zeros_like(x) + fill_value

    def ones_like(self, x: Traced) -> Traced:
        return self.full_like(x, 1)

    def sign(self, x: Traced) -> Traced:
        return self.where(x > 0, 1, self.where(x < 0, -1, x))

    def clip(self, x: Traced, min: Traced = None, max: Traced = None) -> Traced:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def __getattr__(self, name: str) -> Callable[..., Traced]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("sum", "mean", "linalg"):
            cannot_fuse(f"xp.{name}", f"use arrayopt's totals, norm or rms, or {_ESCAPE}")
        if name not in OPERATIONS:
            cannot_fuse(f"xp.{name}", _ESCAPE)
        return functools.partial(self._trace.apply, name)
