"""Calling a run's callbacks, with an outcome that does not depend on their order."""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from .._arrays.dtypes import dtype_name
from .._arrays.libraries import NUMPY, library_of
from .._arrays.types import Tree
from .._ending import Ending, Status
from .callbacks import EarlyStopping, Monitor, ProgressBar, TimeLimit
from .objective import Point
from .run import Run, show

Callback = Callable[[Run], Any]


class Audience:
    """The monitors come first, and each callback is called even if another has said stop."""

    def __init__(self, callbacks: list[Callback]) -> None:
        self.callbacks = callbacks
        self.stops = [each for each in callbacks if isinstance(each, EarlyStopping)]
        self.monitors = [each for each in callbacks if isinstance(each, Monitor)]
        self.others = [each for each in callbacks if not isinstance(each, Monitor)]
        self.unheard: list[Callback] = []
        """Those of the others that have yet to be called at this step."""
        self.stopping: list[Callback] = []
        """Those of the others that have said stop."""
        self._runs_user_code = any(type(c) not in (TimeLimit, ProgressBar) for c in self.others)

    def tell(self, event: str, run: Run, point: Point) -> None:
        for callback in (*self.monitors, *self.others):
            if hasattr(callback, event):
                point.detach()
                show(run, point)
                getattr(callback, event)(run)

    def ask(self, run: Run, point: Point) -> Ending | None:
        """Call the monitors and the unheard, and return the ending that any asks for."""
        ending = None
        for monitor in self.monitors:
            show(run, point)
            if _says_stop(monitor, run):
                ending = ending or _stopped(monitor, run)
        if self.unheard and self._runs_user_code:
            point.detach()
        for callback in self.unheard:
            show(run, point)
            if _says_stop(callback, run):
                self.stopping.append(callback)
                ending = ending or _stopped(callback, run)
            self.unheard = self.unheard[1:]
        return ending

    def named(self, names: Collection[str]) -> list[Callback]:
        return [each for each in self.others if name_of(each) in names]

    def best(self) -> Tree:
        """The best x of an `EarlyStopping`, if there is one. A validation counts before a loss."""
        ranked = sorted(self.stops, key=lambda each: each.validation is not None)
        return next((each.best for each in reversed(ranked) if each.best is not None), None)


def name_of(callback: Callback) -> str:
    return getattr(callback, "__name__", type(callback).__name__)


def _says_stop(callback: Callback, run: Run) -> bool:
    """Only a boolean does, of any library. A callback may return something else by chance."""
    try:
        answer = callback(run)
    except StopIteration:
        return True
    if answer is None or answer is False or answer is True:
        return answer is True
    if not (library := NUMPY if isinstance(answer, np.generic) else library_of(answer)):
        return False
    is_boolean = dtype_name(answer) == "bool" and math.prod(answer.shape) == 1
    return is_boolean and bool(library.to_numpy(answer))


def _stopped(callback: Callback, run: Run) -> Ending:
    event = f"Stopped by {name_of(callback)} at step {run.step}"
    if isinstance(callback, TimeLimit):
        return Ending(Status.STOPPED, f"{event}, as the time ran out", "Resume it, or allow more.")
    if isinstance(callback, EarlyStopping):
        return Ending(Status.STOPPED, f"{event}, on a plateau", is_plateau=True)
    return Ending(Status.STOPPED, event)
