"""Microseconds for every rule, float32, beside the fastest form of its twin in torch (fused or
foreach) or optax (jitted). A rule with no twin has Adam's. Matrix rules get matrices."""

import inspect
from functools import partial
from typing import Any

import optax
import optax.contrib
import torch

import arrayopt as ao

from . import peers
from .timing import Shapes, Step, print_header, print_row, race, random_arrays

MODELS: dict[str, Shapes] = {
    "10k": [(100, 100)],
    "200 × 1k": [(25, 40)] * 200,
    "1M": [(2000, 500)],
}
LARGE_MATRIX: Shapes = [(4096, 3000)]
SETTINGS: dict[str, dict[str, Any]] = {
    "DemonSGD": {"total_steps": 10**9},
    "DemonAdam": {"total_steps": 10**9},
    # On a constant gradient these would grow until they overflowed.
    "DoG": {"lr": 1e-6},
    "LARS": {"trust_coefficient": 1e-9},
    "Prodigy": {"d_coef": 1e-9},
    "Lookahead": {"policy": ao.Adam()},
}
IN_OPTAX = {
    "AdaBelief": lambda: optax.adabelief(1e-3),
    "Adan": lambda: optax.adan(1e-3),
    "AdEMAMix": lambda: optax.contrib.ademamix(1e-3),
    "DoG": optax.contrib.dog,
    "LAMB": lambda: optax.lamb(1e-3),
    "LARS": lambda: optax.lars(1.0),
    "Lion": lambda: optax.lion(1e-4),
    "NovoGrad": lambda: optax.novograd(1e-2),
    "OptimisticAdam": lambda: optax.optimistic_adam_v2(1e-3),
    "Prodigy": optax.contrib.prodigy,
    "ScheduleFreeAdamW": optax.contrib.schedule_free_adamw,
    "Yogi": lambda: optax.yogi(1e-2),
}


def twins(rule: str, xs: list[Any], gs: list[Any]) -> dict[str, Step]:
    if rule in IN_OPTAX:
        return {"optax": peers.jitted(*peers.from_optax(IN_OPTAX[rule](), xs), gs)}
    kind = getattr(torch.optim, rule, torch.optim.Adam)
    label = "torch" if hasattr(torch.optim, rule) else "torch Adam"
    forms = [
        {name: True} for name in ("fused", "foreach") if name in inspect.signature(kind).parameters
    ]
    return {f"{label}:{form}": kind(peers.tensors(xs, gs), **form).step for form in [{}, *forms]}


def muon_in_float32(x: Any, g: Any) -> Step:
    """torch's own step, but for its bfloat16 products, which many processors only emulate."""
    x, g, m = torch.tensor(x), torch.tensor(g), torch.zeros(x.shape)

    def step() -> None:
        ahead = g.lerp(m.lerp_(g, 0.05), 0.95)
        wide = ahead.T if x.shape[0] > x.shape[1] else ahead
        wide = wide / wide.norm()
        for _ in range(5):
            gram = wide @ wide.T
            update = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
            wide = torch.addmm(wide, update, wide, beta=3.4445)
        x.mul_(0.9999).sub_(wide.T if x.shape[0] > x.shape[1] else wide, alpha=1e-3)

    return step


def matrix_rules() -> None:
    print_header("rule", "model", "arrayopt", "torch", "ratio")
    xs, gs = random_arrays(LARGE_MATRIX, 0), random_arrays(LARGE_MATRIX, 1)
    step = partial(ao.Optimizer(ao.Adafactor()).step, xs, gs)
    ours, *theirs = race({"ours": step, **twins("Adafactor", xs, gs)}, rounds=5).values()
    print_row("Adafactor", "12M", ours, min(theirs), min(theirs) / ours)
    for model in ("10k", "1M"):
        [x], [g] = (random_arrays(MODELS[model], seed) for seed in (0, 1))
        steps = {
            "torch": muon_in_float32(x, g),
            "ours": partial(ao.Optimizer(ao.Muon()).step, x, g),
        }
        theirs, ours = race(steps, rounds=5).values()
        print_row("Muon, both in float32", model, ours, theirs, theirs / ours)


def main() -> None:
    print_header("rule", "twin", *(f"{m}{column}" for m in MODELS for column in ("", " ratio")))
    for rule in sorted(name for name in ao.rules.__all__ if name[0].isupper()):
        cells = []
        for shapes in MODELS.values():
            xs, gs = random_arrays(shapes, 0), random_arrays(shapes, 1)
            opt = ao.Optimizer(getattr(ao, rule)(**SETTINGS.get(rule, {})))
            others = twins(rule, xs, gs)
            ours, *theirs = race({"ours": partial(opt.step, xs, gs), **others}, rounds=5).values()
            cells += ours, min(theirs) / ours
        print_row(rule, min(others).partition(":")[0], *cells)
    print()
    matrix_rules()
