"""Watches what a user's rule reads from outside its arguments.

A recording holds such numbers as constants, so a change must have the rule recorded again.
"""

import dis
import functools
import inspect
import operator
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np

from .._arrays.types import cached

STEADY_PACKAGES = {"arrayopt", "array_api_compat", "builtins", "math", "operator", "_operator"}
"""Their functions give the same result for the same arguments."""
REVISIONS_BEFORE_WARNING = 20
_PLAIN = (float, int, complex, str, bytes, types.NoneType, np.generic)
_HOLDERS = (functools.partial, types.MethodType, property, staticmethod, classmethod)
_HELD = ("func", "args", "keywords", "__func__", "__self__", "fget")

Reading = Callable[[], Iterable[Any]]


def _package(thing: Any) -> str:
    name = thing.__name__ if inspect.ismodule(thing) else getattr(thing, "__module__", None)
    return (name or "").partition(".")[0]


class Watcher:
    """Follows a function's globals, closure and defaults, and from those the contents of
    containers, the attributes that its code names, and other functions."""

    def __init__(self, rule: Callable[..., Any]) -> None:
        self._rule, self._revision = rule, 0
        self._survey()

    def revision(self) -> int:
        """A number that rises whenever something that the rule reads has changed."""
        now = self._read()
        if len(now) != len(self._seen) or (
            any(map(operator.is_not, now, self._seen)) and not all(map(_same, now, self._seen))
        ):
            self._revision += 1
            self._survey()
            if self._revision == REVISIONS_BEFORE_WARNING:
                warnings.warn(
                    f"{self._rule.__name__} reads a value from outside that keeps changing, and "
                    "is compiled again each time; make that value a field of its policy",
                    stacklevel=2,
                )
        return self._revision

    def _read(self) -> list[Any]:
        return [*chain(*[reading() for reading in self._readings])]

    def _survey(self) -> None:
        self._names: set[str] = set()
        while True:  # an object may be read by a function that is found after it
            known, self._readings = len(self._names), list(self._walk())
            if len(self._names) == known:
                self._seen = self._read()
                return

    def _walk(self) -> Iterator[Reading]:
        pending, visited = [self._rule], {}
        for thing in pending:
            if id(thing) not in visited and not isinstance(thing, _PLAIN):
                visited[id(thing)] = thing
                for reading in self._readings_of(thing):
                    pending += reading()
                    yield reading

    def _readings_of(self, thing: Any) -> Iterator[Reading]:
        if isinstance(thing, types.FunctionType):
            yield from self._readings_of_function(thing)
        elif isinstance(thing, np.ndarray):
            yield lambda: (thing.tobytes(),)
        elif isinstance(thing, dict):
            yield lambda: chain(thing, thing.values())
        elif isinstance(thing, list | tuple | set | frozenset | deque):
            yield lambda: thing
        elif isinstance(thing, _HOLDERS):
            parts = [getattr(thing, name) for name in _HELD if hasattr(thing, name)]
            yield lambda: parts
        elif inspect.isroutine(thing) or isinstance(thing, Iterator):
            self._refuse_unless_steady(thing)
            yield lambda: (getattr(thing, "__self__", None),)
        elif (
            not isinstance(thing, type | types.ModuleType) or _package(thing) not in STEADY_PACKAGES
        ):
            yield from self._readings_of_attributes(thing)

    def _readings_of_attributes(self, thing: Any) -> Iterator[Reading]:
        """From the dicts and slots that hold them, so that none of the user's code runs."""
        names = {"__call__", "__getattr__", "__getitem__", *self._names}
        classes = thing.__mro__ if isinstance(thing, type) else type(thing).__mro__
        scopes = [vars(cls) for cls in classes if _package(cls) not in (*STEADY_PACKAGES, "types")]
        if inspect.ismodule(thing):
            names = self._names
        if not isinstance(thing, type) and hasattr(thing, "__dict__"):
            scopes.append(vars(thing))
        for scope in scopes:
            held = [name for name in names if name in scope]
            slots = [name for name in held if inspect.ismemberdescriptor(scope[name])]
            if held:
                yield functools.partial(map, scope.get, held)
            if slots:
                yield functools.partial(map, lambda name: getattr(thing, name, None), slots)

    def _readings_of_function(self, function: types.FunctionType) -> Iterator[Reading]:
        # By its globals, a marked function is ours. It runs at every step anyway.
        home = function.__globals__.get("__name__", "").partition(".")[0]
        if home in STEADY_PACKAGES:
            inner = getattr(function, "inner_rule", None)
            yield lambda: (inner,)
            return
        if home == "numpy":
            return self._refuse_unless_steady(function)
        loaded, named = set[str](), set[str]()
        for step in _instructions(function.__code__):
            if isinstance(step.argval, str) and step.opcode in (*dis.hasname, *dis.hasconst):
                (loaded if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") else named).add(step.argval)
        self._names |= named  # attributes, and strings that getattr may be given
        scope, cells = function.__globals__, function.__closure__ or ()
        own = list(scope.keys() & (loaded | named if "globals" in loaded else loaded))
        yield lambda: map(scope.get, own)
        if cells:
            yield lambda: [cell.cell_contents for cell in cells]
        if function.__defaults__ or function.__kwdefaults__:
            yield lambda: (function.__defaults__, function.__kwdefaults__)

    def _refuse_unless_steady(self, thing: Any) -> None:
        home = (
            getattr(thing, "__module__", None) or type(getattr(thing, "__self__", thing)).__module__
        )
        steady = home.partition(".")[0] in (*STEADY_PACKAGES, "numpy") and "random" not in home
        if isinstance(thing, Iterator) or not steady:
            raise TypeError(
                f"{self._rule.__name__} uses {getattr(thing, '__name__', thing)!r}, whose result "
                "may differ from step to step; call it in a function marked @scalar_function or "
                "@array_function, which runs at every step"
            )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and bool(a == b))


@cached
def watcher_of(rule: Callable[..., Any]) -> Watcher | None:
    """None for our own rules, which read nothing that changes."""
    rule = inspect.unwrap(rule)
    return None if _package(rule) == "arrayopt" else Watcher(rule)
