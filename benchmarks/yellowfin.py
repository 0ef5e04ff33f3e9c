"""Microseconds for a step of the two forms of YellowFin, float32."""

from functools import partial

import arrayopt as ao

from .timing import MODELS, print_header, print_row, race, random_arrays


def main() -> None:
    print_header("model", "YellowFin", "RumaleYellowFin", "ratio")
    for model, shapes in MODELS.items():
        gs = random_arrays(shapes, 1)
        ours, rumale = race(
            {
                policy.__name__: partial(ao.Optimizer(policy()).step, random_arrays(shapes, 0), gs)
                for policy in (ao.YellowFin, ao.RumaleYellowFin)
            }
        ).values()
        print_row(model, ours, rumale, ours / rumale)
