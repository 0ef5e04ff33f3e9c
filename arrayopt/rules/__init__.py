"""Update functions, each pure and for one array of any array API library, and their policies.

Every function takes `(x, g, state, t)` and its hyperparameters by keyword, and returns the step
to add to `x` and the next state. `t` counts from 1; `policy.init_state(x)` makes the first state.

In the equations, a ⇐_β b means a ← βa + (1 − β)b, m̂ = m/(1 − β₁ᵗ) and v̂ = v/(1 − β₂ᵗ).
"""

# Importing each name on first use shortens the start of a program.
lazy from ._adabound import AdaBound, AMSBound, adabound, amsbound
lazy from ._adadelta import Adadelta, adadelta
lazy from ._adagrad import (
    FTML,
    SMORMS3,
    Adagrad,
    AdaSqrt,
    RMSprop,
    adagrad,
    adasqrt,
    ftml,
    rmsprop,
    smorms3,
)
lazy from ._adam import Adam, AdamW, adam, adamw
lazy from ._adam_momentum import (
    Adan,
    AdEMAMix,
    OptimisticAdam,
    QHAdam,
    adan,
    ademamix,
    optimistic_adam,
    qhadam,
)
lazy from ._adam_scale import AdaBelief, RAdam, Yogi, adabelief, radam, yogi
lazy from ._averaging import Lookahead, ScheduleFreeAdamW, lookahead, schedule_free_adamw
lazy from ._demon import DemonAdam, DemonSGD, demon_adam, demon_sgd
lazy from ._fire import FIRE, fire
lazy from ._layerwise import LAMB, LARS, NovoGrad, lamb, lars, novograd
lazy from ._matrix import Adafactor, Muon, adafactor, muon
lazy from ._nadam import Adamax, NAdam, NadaMax, adamax, nadam, nadamax
lazy from ._padam import Padam, padam
lazy from ._rate_free import DoG, Prodigy, WNGrad, dog, prodigy, wngrad
lazy from ._rprop import Rprop, rprop
lazy from ._rumale_yellowfin import RumaleYellowFin, rumale_yellowfin
lazy from ._sgd import QHSGD, SGD, Lion, lion, qhsgd, sgd
lazy from ._sgld import SGLD, sgld
lazy from ._soap import SOAP, soap
lazy from ._swats import SWATS, swats
lazy from ._yellowfin import YellowFin, yellowfin

__all__ = [
    "FIRE",
    "FTML",
    "LAMB",
    "LARS",
    "QHSGD",
    "SGD",
    "SGLD",
    "SMORMS3",
    "SOAP",
    "SWATS",
    "AMSBound",
    "AdEMAMix",
    "AdaBelief",
    "AdaBound",
    "AdaSqrt",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Adan",
    "DemonAdam",
    "DemonSGD",
    "DoG",
    "Lion",
    "Lookahead",
    "Muon",
    "NAdam",
    "NadaMax",
    "NovoGrad",
    "OptimisticAdam",
    "Padam",
    "Prodigy",
    "QHAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "RumaleYellowFin",
    "ScheduleFreeAdamW",
    "WNGrad",
    "YellowFin",
    "Yogi",
    "adabelief",
    "adabound",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "adan",
    "adasqrt",
    "ademamix",
    "amsbound",
    "demon_adam",
    "demon_sgd",
    "dog",
    "fire",
    "ftml",
    "lamb",
    "lars",
    "lion",
    "lookahead",
    "muon",
    "nadam",
    "nadamax",
    "novograd",
    "optimistic_adam",
    "padam",
    "prodigy",
    "qhadam",
    "qhsgd",
    "radam",
    "rmsprop",
    "rprop",
    "rumale_yellowfin",
    "schedule_free_adamw",
    "sgd",
    "sgld",
    "smorms3",
    "soap",
    "swats",
    "wngrad",
    "yellowfin",
    "yogi",
]
