"""Microseconds for Adam with `state_dtype="bfloat16"`, beside torch's fused Adam on parameters of
the same dtype. Ratios are torch's time over ours. Then the problems of the tuning benchmark, in
float32, on which the median final loss is below, within or above the range of five seeds without
the option.
"""

from dataclasses import replace
from functools import partial

import jax
import ml_dtypes
import numpy as np
import torch

import arrayopt as ao

from . import peers
from .problems import DEVELOPMENT, HELD_OUT
from .problems.problem import Problem
from .timing import MODELS, print_header, print_row, race, random_arrays
from .tuning import grids, losses

SEEDS = 5
FORMS = {
    "default": {},
    "16 bits": {"state_dtype": "bfloat16"},
    "16 bits, unchecked": {"state_dtype": "bfloat16", "nonfinite": "propagate"},
}


def time_steps() -> None:
    print_header(
        "model", "parameters", "torch", *(f"{k}{c}" for k in FORMS for c in ("", " ratio"))
    )
    for model in ("10k", "1M", "25M"):
        for dtype in map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16)):
            xs, gs = (random_arrays(MODELS[model], seed) for seed in (0, 1))
            tensors = [x.detach().to(getattr(torch, dtype.name)) for x in peers.tensors(xs, gs)]
            for x, g in zip(tensors, gs, strict=True):
                x.grad = torch.tensor(g, dtype=x.dtype)
            steps = {"torch": torch.optim.Adam(tensors, fused=True).step}
            for name, options in FORMS.items():
                arrays = ([each.astype(dtype) for each in column] for column in (xs, gs))
                steps[name] = partial(ao.Optimizer(ao.Adam(**options)).step, *arrays)
            theirs, *ours = race(steps).values()
            print_row(model, dtype, theirs, *(c for own in ours for c in (own, theirs / own)))


def in_float32(problem: Problem) -> Problem:
    return replace(problem, start=lambda rng: [x.astype("f4") for x in problem.start(rng)])


def final_losses(problem: Problem, policy: ao.Policy) -> list[float]:
    return [losses(problem, policy, seed)[-3:].mean() for seed in range(SEEDS)]


def compare_losses() -> None:
    jax.config.update("jax_enable_x64", True)
    problems = {name: in_float32(make()) for name, make in (HELD_OUT | DEVELOPMENT).items()}
    print_header("rule", "below", "within", "above", "above on")
    for rule in ("Adadelta", "Padam", "Adam"):
        below, above = 0, []
        for name, problem in problems.items():
            make, lr = grids(problem)[f"{rule}*"]
            wide = final_losses(problem, make(lr=lr))
            narrow = np.median(final_losses(problem, make(lr=lr, state_dtype="bfloat16")))
            below += int(narrow < min(wide))
            above += [f"{name} (× {narrow / max(wide):.3f})"] if narrow > max(wide) else []
        print_row(rule, below, len(problems) - below - len(above), len(above), ", ".join(above))


def main() -> None:
    time_steps()
    print()
    compare_losses()
