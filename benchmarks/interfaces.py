"""Microseconds for an Adam step through each way in, on odd shapes. Saving and loading use memory,
not a disk. The last rows are the peers, on dense float32."""

import io
import itertools
from functools import partial
from typing import Any

import numpy as np
import torch

import arrayopt as ao

from . import by_hand, peers
from .timing import Shapes, Step, print_header, print_row, race, random_arrays

ODD_MODELS: dict[str, Shapes] = {
    "30": [(5, 6)],
    "30k in 3": [(131, 77), (211, 93), (293,)],
    "3,000 × 33": [(11, 3)] * 3000,
    "30M": [(5477, 5479)],
}


def stepping(xs: Any, gs: Any, policy: ao.Policy | None = None) -> Step:
    return partial(ao.Optimizer(policy or ao.Adam()).step, xs, gs)


def updating(xs: Any, gs: Any) -> Step:
    policy = ao.Adam()
    held = [xs, ao.init(policy, xs)]

    def run() -> None:
        held[:] = ao.update(policy, held[0], gs, held[1])

    return run


def nested(arrays: list[Any]) -> dict[str, Any]:
    return {"layers": [{"weight": array} for array in arrays]}


def contenders(shapes: Shapes) -> dict[str, Step]:
    def params(dtype: Any = np.float32) -> list[Any]:
        return random_arrays(shapes, 0, dtype)

    def fortran(arrays: list[Any]) -> list[Any]:
        return list(map(np.asfortranarray, arrays))

    gs, wide_gs = random_arrays(shapes, 1), random_arrays(shapes, 1, np.float64)
    alternating, fresh = itertools.cycle([gs, random_arrays(shapes, 2)]), ao.Optimizer(ao.Adam())
    xs, tensors = params(), peers.tensors(params(), gs)
    theirs = torch.optim.Adam(tensors, fused=True)
    fresh.step(xs, gs), theirs.step()
    ao.save(saved := io.BytesIO(), fresh, xs)
    torch.save([theirs.state_dict(), tensors], saved_by_torch := io.BytesIO())
    return {
        "step": stepping(params(), gs),
        "other gradient arrays each time": lambda: fresh.step(xs, next(alternating)),
        "nested dicts": stepping(nested(params()), nested(gs)),
        "lr= given": partial(stepping(params(), gs), lr=1e-3),
        'nonfinite="propagate"': stepping(params(), gs, ao.Adam(nonfinite="propagate")),
        "clip_norm": stepping(params(), gs, ao.Adam(clip_norm=1.0)),
        "Fortran order": stepping(fortran(params()), fortran(gs)),
        "strided parameters": stepping([np.stack([x, x], -1)[..., 0] for x in params()], gs),
        "float64": stepping(params(np.float64), wide_gs),
        "float16": stepping(params(np.float16), [g.astype(np.float16) for g in gs]),
        "complex64": stepping(params(np.complex64), [g.astype(np.complex64) for g in gs]),
        "float64 gradients": stepping(params(), wide_gs),
        "Padam(partial=0.3)": stepping(params(), gs, ao.Padam(partial=0.3)),
        "groups": stepping(params(), gs, ao.Adam(groups={"*0": {"lr": 1e-4}})),
        "compute_step": partial(ao.Optimizer(ao.Adam()).compute_step, params(), gs),
        "update": updating(params(), gs),
        "save": lambda: ao.save(io.BytesIO(), fresh, xs),
        "load": lambda: ao.load(saved),
        "torch.save": lambda: torch.save([theirs.state_dict(), tensors], io.BytesIO()),
        "torch.load": lambda: torch.load(io.BytesIO(saved_by_torch.getvalue())),
        "torch fused": theirs.step,
        "NumPy by hand": by_hand.stepper(np, "Adam", params(), gs),
        **({"optax, no donation": peers.jax_jit("Adam", xs, gs, False)} if len(gs) < 500 else {}),
    }


def main() -> None:
    columns = [race(contenders(shapes)) for shapes in ODD_MODELS.values()]
    print_header("", *ODD_MODELS)
    for name in columns[0]:
        print_row(name, *(column.get(name) for column in columns))
