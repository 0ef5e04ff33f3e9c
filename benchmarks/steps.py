"""Microseconds for `Optimizer.step`, float32, default settings. Only arrayopt looks for NaN;
"unchecked" is `nonfinite="propagate"`. The floor is a threaded add over the bytes of one sweep.
The ratio is the fastest peer's time over arrayopt's."""

from functools import partial

import numpy as np

import arrayopt as ao

from . import by_hand, peers
from .timing import MODELS, print_header, print_row, race, random_arrays

PEERS = ("NumPy", *peers.FRAMEWORKS)


def main() -> None:
    print_header("rule", "model", "arrayopt", "unchecked", *PEERS, "floor", "ratio")
    for rule in ("Adadelta", "Padam", "YellowFin", "Adam"):
        for model, shapes in MODELS.items():
            xs, gs = random_arrays(shapes, 0), random_arrays(shapes, 1)
            opt = ao.Optimizer(getattr(ao, rule)())
            unchecked = ao.Optimizer(getattr(ao, rule)(nonfinite="propagate"))
            times = race(
                {
                    "arrayopt": partial(opt.step, [x.copy() for x in xs], gs),
                    "unchecked": partial(unchecked.step, [x.copy() for x in xs], gs),
                    "NumPy": by_hand.stepper(np, rule, xs, gs),
                    **peers.frameworks(rule, xs, gs),
                    "floor": peers.memory_floor(rule, sum(x.size for x in xs)),
                }
            )
            ratio = min(times[peer] for peer in PEERS if peer in times) / times["arrayopt"]
            print_row(
                rule, model, *map(times.get, ("arrayopt", "unchecked", *PEERS, "floor")), ratio
            )
