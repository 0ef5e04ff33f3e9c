"""What a call does with the parameters and the state."""

from enum import Enum


class Mode(Enum):
    STEP = "parameters and state change in place"
    UPDATE = "parameters and state are made anew"
    RENEW = "state changes in place, and the parameters are made anew"
    CHANGE = "state changes in place, and the change to the parameters is returned"
    READ = "nothing changes"


STEP, UPDATE, RENEW, CHANGE, READ = Mode  # looking up an enum's member is slow
