"""The three kinds of step."""

from enum import Enum


class Mode(Enum):
    STEP = "parameters and state change in place"
    UPDATE = "parameters and state are made anew"
    CHANGE = "state changes in place, and the change to the parameters is returned"


STEP, UPDATE, CHANGE = Mode  # looking up an enum's member is slow
