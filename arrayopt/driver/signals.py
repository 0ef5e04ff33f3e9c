"""Holding Ctrl-C and SIGTERM back until the loop is between steps."""

import signal
import threading
from typing import Any, Self


class Signals:
    """The first one only sets `received`. A second Ctrl-C raises, unless `shielded`."""

    def __init__(self, takes_sigterm: bool) -> None:
        self.received, self.shielded, self.insists = "", False, False
        self._takes_sigterm, self._replaced = takes_sigterm, dict[int, Any]()

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGTERM:
            self.received = "SIGTERM"
        elif self.received and not self.shielded:
            self.insists = True
            raise KeyboardInterrupt
        else:
            self.received = self.received or "Ctrl-C"

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # only it may set a handler
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._take(signal.SIGINT)
            if self._takes_sigterm and signal.getsignal(signal.SIGTERM) not in (
                None,
                signal.SIG_IGN,
            ):
                self._take(signal.SIGTERM)
        return self

    def _take(self, number: int) -> None:
        self._replaced[number] = signal.signal(number, self._handle)

    def __exit__(self, *_: object) -> None:
        for number, handler in self._replaced.items():
            signal.signal(number, handler)
        # The user's own handler may end the process, so it has waited for the save.
        if self.received == "SIGTERM" and callable(self._replaced[signal.SIGTERM]):
            signal.raise_signal(signal.SIGTERM)
