"""Bringing a state that version 0.1.0 stored, in a checkpoint or a pickle, to today's form."""

from collections.abc import Mapping
from typing import Any

RUN_KEY = "__run__"

_LATER_YELLOWFIN_FIELDS = {"gain": 1.0, "agreement": 0.0, "peak_lr": 0.0, "lag": 0.0, "memory": 1.0}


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
    run |= {"projected": False, "solver": None}
    # With no unit, the gradients that it holds will weigh as much as the next one.
    run |= {"held": [held, 0.0, float(held)], "lr_factor": 1.0, "lr_floor": 0.0, "extra": extra}
    run["leaves"] = {k: leaf | {"rested": 0, "decay": None} for k, leaf in run["leaves"].items()}
    run["scalars"] = {key: _with_later_fields(key, each) for key, each in run["scalars"].items()}
    return {**saved, RUN_KEY: run}


def _with_later_fields(key: str, values: Any) -> Any:
    """YellowFin's reach and brake carry over, and its preconditioner starts from nothing."""
    is_yellowfin = key.rpartition(":")[2] == "yellowfin"
    return [_LATER_YELLOWFIN_FIELDS | values[0], *values[1:]] if is_yellowfin else values
