"""Microseconds for AdamW, float32: plain, and with a cosine schedule, `clip_norm`, bounds and a
group without decay. Each model has a bias of 100 added for that group. torch does the same with
fused AdamW, its scheduler, `clip_grad_norm_` and a clamp."""

from functools import partial
from typing import Any

import torch

import arrayopt as ao

from . import peers
from .timing import MODELS, Step, print_header, print_row, race, random_arrays

STEPS = 10**7


def with_torch(xs: list[Any], gs: list[Any]) -> Step:
    params = peers.tensors(xs, gs)
    groups = [{"params": params[:-1]}, {"params": params[-1:], "weight_decay": 0}]
    opt = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, STEPS)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        opt.step()
        for param in params:
            param.clamp_(-3, 3)
        schedule.step()

    return step


def around_the_rule() -> None:
    """Times as long as the plain Adam step, which moves 32 bytes an element."""
    options = {"l1": {"l1": 1e-3}, "x_scale": {"x_scale": 2}, "x0": {"x_scale": "x0"}}
    options |= {"bounds, clip_norm": {"bounds": (-3, 3), "clip_norm": 1}}
    options |= {"Ball": {"project": ao.projections.Ball(1e5)}}
    print_header("model", "plain Adam", *options)
    for model, shapes in MODELS.items():
        xs, gs = random_arrays(shapes, 0), random_arrays(shapes, 1)
        steps = {
            name: partial(ao.Optimizer(ao.Adam(**each)).step, [x.copy() for x in xs], gs)
            for name, each in ({"plain": {}} | options).items()
        }
        plain, *others = race(steps).values()
        print_row(model, plain, *(each / plain for each in others))


def main() -> None:
    print_header("model", "plain", "with options", "over plain", "torch", "torch over arrayopt")
    for model, shapes in MODELS.items():
        xs, gs = (random_arrays([*shapes, (100,)], seed) for seed in (0, 1))
        policy = ao.AdamW(
            lr=ao.schedules.Cosine(1e-3, STEPS),
            clip_norm=1.0,
            bounds=(-3, 3),
            groups={str(len(shapes)): {"weight_decay": 0}},
        )
        plain, full, theirs = race(
            {
                "plain": partial(ao.Optimizer(ao.AdamW()).step, [x.copy() for x in xs], gs),
                "options": partial(ao.Optimizer(policy).step, [x.copy() for x in xs], gs),
                "torch": with_torch(xs, gs),
            }
        ).values()
        print_row(model, plain, full, full / plain, theirs, theirs / full)
    print()
    around_the_rule()
