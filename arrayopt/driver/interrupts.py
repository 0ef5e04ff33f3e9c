"""Holding Ctrl-C back until a step is over."""

import signal
import threading
from typing import Any, Self


class Interrupts:
    """The first Ctrl-C only sets `requested`. Another raises, unless `shielded`."""

    def __init__(self) -> None:
        self.requested = self.shielded = False

    def _handle(self, *_: Any) -> None:
        if self.requested and not self.shielded:
            raise KeyboardInterrupt
        self.requested = True

    def __enter__(self) -> Self:
        # A handler of the user's own stays, and only the main thread may set one.
        self._is_installed = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._is_installed:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: Any) -> None:
        if self._is_installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)
