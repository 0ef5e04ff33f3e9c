"""Models as users hold them, with AdamW in float32. First, the time of a step over that on a list
of plain NumPy arrays, which is in microseconds. Then microseconds beside each framework's own
fastest AdamW: torch's fused one, and jitted optax."""

import dataclasses
from functools import partial
from typing import Any

import jax
import optax
import pandas as pd
import torch
import xarray as xr
from astropy import units

import arrayopt as ao
from arrayopt.torch import Optimizer

from . import peers
from .timing import Shapes, Step, print_header, print_row, race, random_arrays

MODELS: dict[str, Shapes] = {
    "24 small": [(32, 32), (32,)] * 12,
    "MLP, 235k": [(784, 256), (256,), (256, 128), (128,), (128, 10), (10,)],
    "25M": [(2500, 2500)] * 4,
}


@dataclasses.dataclass
class Layer:
    first: Any
    second: Any
    name: str = "layer"


def in_layers(arrays: list[Any]) -> list[Layer]:
    return list(map(Layer, arrays[::2], arrays[1::2]))


def each(convert: Any) -> Any:
    return lambda arrays: list(map(convert, arrays))


HOLDERS = {
    "NumPy": list,
    "dataclasses": in_layers,
    "torch": each(torch.from_numpy),
    "astropy": each(lambda x: x * units.m),
    "xarray": each(xr.DataArray),
    "pandas": each(lambda x: pd.Series(x) if x.ndim == 1 else pd.DataFrame(x)),
}


def updating(update: Any, *state: Any) -> Step:
    """Each call goes on from what the last returned."""
    held = list(state)

    def step() -> None:
        held[:] = jax.block_until_ready(update(*held))

    return step


def beside_frameworks(xs: list[Any], gs: list[Any]) -> dict[str, Step]:
    ours, theirs = Optimizer(peers.tensors(xs, gs), ao.AdamW()), peers.tensors(xs, gs)
    scheduled = Optimizer(peers.tensors(xs, gs), ao.AdamW())
    grads, opt, adamw = list(map(jax.numpy.array, gs)), ao.Optimizer(ao.AdamW()), optax.adamw(1e-3)

    def with_a_new_rate() -> None:
        scheduled.param_groups[0]["lr"] *= 0.999999
        scheduled.step()

    @partial(jax.jit, donate_argnums=(0, 1))
    def with_optax(x: Any, state: Any, grads: Any) -> Any:
        change, state = adamw.update(grads, state, x)
        return optax.apply_updates(x, change), state

    start = [list(map(jax.numpy.array, xs)) for _ in range(2)]
    return {
        "arrayopt.torch": ours.step,
        "with a new rate": with_a_new_rate,
        "torch": torch.optim.AdamW(theirs, fused=True).step,
        "JAX arrays": updating(lambda x: [opt.update(x, grads)], start[0]),
        "optax": updating(partial(with_optax, grads=grads), start[1], adamw.init(start[1])),
    }


def main() -> None:
    print_header("model", *HOLDERS, "a function for a group")
    for model, shapes in MODELS.items():
        xs, gs = random_arrays(shapes, 0), random_arrays(shapes, 1)
        steps = {
            name: partial(ao.Optimizer(ao.AdamW()).step, hold([x.copy() for x in xs]), hold(gs))
            for name, hold in HOLDERS.items()
        }
        policy = ao.AdamW(groups={lambda path, _: path == "1": {"weight_decay": 0}})
        plain, *others = race(steps | {"test": partial(ao.Optimizer(policy).step, xs, gs)}).values()
        print_row(model, plain, *(time / plain for time in others))
    print()
    print_header(
        "model",
        "arrayopt.torch",
        "with a new rate",
        "torch",
        "ratio",
        "JAX arrays",
        "optax",
        "ratio",
    )
    for model, shapes in MODELS.items():
        a, b, c, d, e = race(
            beside_frameworks(random_arrays(shapes, 0), random_arrays(shapes, 1))
        ).values()
        print_row(model, a, b, c, c / a, d, e, e / d)
