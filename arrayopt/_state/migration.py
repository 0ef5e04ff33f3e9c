"""Bringing a state that version 0.1.0 stored, in a checkpoint or a pickle, to today's form."""

from collections.abc import Mapping
from typing import Any

RUN_KEY = "__run__"


def migrated(saved: Mapping[str, Any], accumulate: int) -> Mapping[str, Any]:
    """A state that has today's form already is returned as it is."""
    if "batches" not in (run := saved[RUN_KEY]):
        return saved
    held, extra = run["held"], {}
    if run["batches"]:  # its steps counted gradients
        (rows, batch_size, epochs, seed), began = run["batches"]
        extra["minimize"] = {
            "batches": {"rows": rows, "batch_size": batch_size, "epochs": epochs, "seed": seed},
            "position": max(0, run["t"] * accumulate + held + run["skipped"] - began),
            "first_step": began // accumulate,
        }
    run = {key: run[key] for key in run.keys() - {"batches"}}
    run.setdefault("may_overflow", False)
    # With no unit, the gradients that it holds will weigh as much as the next one.
    run |= {"held": [held, 0.0, float(held)], "lr_factor": 1.0, "lr_floor": 0.0, "extra": extra}
    run["leaves"] = {k: leaf | {"rested": 0, "decay": None} for k, leaf in run["leaves"].items()}
    return {**saved, RUN_KEY: run}
