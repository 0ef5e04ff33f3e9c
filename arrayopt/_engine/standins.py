"""The objects that a step is run on while it is recorded."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from .._math import StandIn
from .operations import OPERATIONS


def cannot_fuse(what: str, way_out: str) -> NoReturn:
    raise TypeError(f"{what} cannot be used in an update rule; {way_out}")


class Value(StandIn):
    """A node of a trace."""

    __array_ufunc__ = None  # NumPy's scalars then defer to our reflected operators

    def __init__(self, trace: Any, node: int) -> None:
        self.trace, self.node = trace, node


def _python(template: str) -> Callable[..., Any]:
    def method(self: "Scalar", *others: Any) -> Any:
        if any(isinstance(other, Element) for other in others):
            return NotImplemented
        return self.trace.python(template, self, *others)

    return method


class Scalar(Value):
    """A value of the whole model. Arithmetic is recorded as Python, and `if` as a branch."""

    __add__, __radd__ = _python("{0} + {1}"), _python("{1} + {0}")
    __sub__, __rsub__ = _python("{0} - {1}"), _python("{1} - {0}")
    __mul__, __rmul__ = _python("{0} * {1}"), _python("{1} * {0}")
    __truediv__, __rtruediv__ = _python("{0} / {1}"), _python("{1} / {0}")
    __pow__, __rpow__ = _python("{0} ** {1}"), _python("{1} ** {0}")
    __mod__, __floordiv__ = _python("{0} % {1}"), _python("{0} // {1}")
    __neg__, __abs__ = _python("-{0}"), _python("abs({0})")
    __lt__, __le__ = _python("{0} < {1}"), _python("{0} <= {1}")
    __gt__, __ge__ = _python("{0} > {1}"), _python("{0} >= {1}")
    __eq__, __ne__ = _python("{0} == {1}"), _python("{0} != {1}")

    def __bool__(self) -> bool:
        return bool(self.trace.branch(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.trace.python(f"{{0}}.{name}", self)

    def __float__(self) -> NoReturn:
        cannot_fuse(
            "float(), int() or a math function of a hyperparameter, of t or of a sum",
            "use arithmetic operators, or move it into a function marked @scalar_function",
        )

    __index__ = __float__


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Element", *others: Any) -> Any:
        return self.trace.apply(name, *((*others, self) if reflected else (self, *others)))

    return method


class Element(Value):
    """One element of every array of the model."""

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __neg__, __abs__ = _operator("negative"), _operator("abs")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(str(self.trace.dtype))

    def __array_namespace__(self, api_version: str | None = None) -> "RecordingNamespace":
        return RecordingNamespace(self.trace)

    def __pow__(self, exponent: Any) -> Any:
        if isinstance(exponent, Element):
            cannot_fuse("an array as an exponent", "raise arrays to numbers only")
        # Square roots are much faster than a general power.
        for roots in (2, 1, 3):
            if exponent == 0.5**roots:
                return functools.reduce(lambda a, _: a.trace.apply("sqrt", a), range(roots), self)
        if 0 < exponent < 1:
            return self.trace.apply("root", self, exponent)
        if exponent == 0:
            return self.trace.apply("zeros_like", self) + 1
        if exponent == 2:
            return self * self
        cannot_fuse("a power outside [0, 1), other than 2,", "multiply or divide instead")

    def __bool__(self) -> NoReturn:
        cannot_fuse("`if` on an array", "use xp.where")


class RecordingNamespace:
    """The `xp` of an `Element`."""

    __name__ = "arrayopt.recording"
    finfo = np.finfo

    def __init__(self, trace: Any) -> None:
        self._trace = trace

    def asarray(self, element: Element, *, copy: bool | None = None) -> Element:
        return element  # recorded values never change, so a copy is the value itself

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in OPERATIONS:
            cannot_fuse(f"xp.{name}", f"build it from {', '.join(OPERATIONS)}")
        return functools.partial(self._trace.apply, name)
