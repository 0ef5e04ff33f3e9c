"""Changing a run all at once, whatever signals and other threads do."""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result, slowly
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from itertools import starmap
from operator import call

from .._arrays.types import Write

_SIGNALS = list(map(int, signal.valid_signals()))


def commit(writes: list[Write], runs_python: bool = False) -> None:
    """Python runs signal handlers only between bytecodes, so none can split a series of C calls."""
    if runs_python:
        with signals_deferred():
            commit(writes)
    else:
        any(starmap(call, writes))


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


class RunLock:
    """Keeps the steps, edits and saves of one run apart."""

    def __init__(self) -> None:
        self._lock, self._readers = threading.RLock(), list[None]()
        self._is_mine: Callable[[], bool] = self._lock._is_owned  # type: ignore[attr-defined]

    def writing(self) -> contextlib.AbstractContextManager[bool]:
        if self._is_mine():
            raise RuntimeError("an optimizer cannot be stepped or edited from within its own step")
        if self._readers:  # locks are not fair, so a tight loop of steps would starve a save
            time.sleep(1e-3)
        return self._lock

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Within a step, as from a signal handler, this sees the run before or after the commit."""
        self._readers.append(None)
        try:
            with self._lock:
                yield
        finally:
            self._readers.pop()
