"""Changing a run all at once, whatever signals and other threads do."""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result, slowly
import contextlib
import signal
import threading
from collections.abc import Iterator
from itertools import starmap
from operator import call
from types import FunctionType, MethodType

from .._arrays.types import Write, cached

_SIGNALS = list(map(int, signal.valid_signals()))


def commit(writes: list[Write], runs_python: bool = False) -> None:
    """Python runs signal handlers only between bytecodes, so none can split a series of C calls."""
    if runs_python:
        with signals_deferred():
            commit(writes)
    else:
        any(starmap(call, writes))


def has_python(writes: list[Write]) -> bool:
    """Whether a write is itself written in Python. It may still call into Python if not."""
    return any(map(_is_python, [type(write[0]) for write in writes]))


@cached
def _is_python(kind: type) -> bool:
    return kind in (FunctionType, MethodType) or isinstance(kind.__call__, FunctionType)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Run Python's signal handlers, Ctrl-C's among them, only once the block is over."""
    is_main = threading.current_thread() is threading.main_thread()
    installed = zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True) if is_main else ()
    handlers = {number: handler for number, handler in installed if callable(handler)}
    pending, is_deferring = [], True

    def defer(number: int, frame: object) -> None:
        if is_deferring:
            pending.append((number, frame))
        else:  # another handler raised before this one was put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, defer)
        yield
    finally:
        is_deferring = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in pending:
            handlers[number](number, frame)
