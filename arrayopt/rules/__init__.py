"""Update functions, each pure and for one array of any array API library, and their policies.

Every function takes `(x, g, state, t)` and its hyperparameters by keyword, and returns the step
to add to `x` and the next state. `t` counts from 1; `policy.init_state(x)` makes the first state.
"""

from ._adadelta import Adadelta, adadelta
from ._adam import Adam, AdamW, adam, adamw
from ._padam import Padam, padam
from ._rumale_yellowfin import RumaleYellowFin, rumale_yellowfin
from ._sgd import SGD, sgd
from ._yellowfin import YellowFin, yellowfin

__all__ = [
    "SGD",
    "Adadelta",
    "Adam",
    "AdamW",
    "Padam",
    "RumaleYellowFin",
    "YellowFin",
    "adadelta",
    "adam",
    "adamw",
    "padam",
    "rumale_yellowfin",
    "sgd",
    "yellowfin",
]
