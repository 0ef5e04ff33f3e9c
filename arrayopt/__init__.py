"""Fast gradient optimizers for plain arrays, without a deep-learning framework."""

from . import rules, schedules
from ._checkpoint import load, save
from ._errors import NonFiniteError
from ._explain import explain
from ._optimizer import Optimizer
from ._policy import Policy
from ._state import State
from ._step import init, update
from .rules import SGD, Adadelta, Adam, AdamW, Padam, RumaleYellowFin, YellowFin

__all__ = [
    "SGD",
    "Adadelta",
    "Adam",
    "AdamW",
    "NonFiniteError",
    "Optimizer",
    "Padam",
    "Policy",
    "RumaleYellowFin",
    "State",
    "YellowFin",
    "explain",
    "init",
    "load",
    "rules",
    "save",
    "schedules",
    "update",
]
