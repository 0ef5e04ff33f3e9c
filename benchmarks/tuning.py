"""Steps to a target loss, untuned and with the best rate of a grid (starred). The target is the
least loss that tuned Adam or tuned momentum SGD reaches in half the steps. A run is scored 40
times, by the median of 3 seeds. Then the targets that YellowFin reaches without each of its parts.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from statistics import geometric_mean
from unittest import mock

import jax
import numpy as np

import arrayopt as ao
from arrayopt.rules._yellowfin import length

from .problems import DEVELOPMENT, HELD_OUT
from .problems.problem import Problem
from .timing import print_header, print_row

SCORINGS, SEEDS, LEAST_TARGET = 40, 3, 1e-8
UNTUNED = (ao.YellowFin, ao.Adadelta, ao.Padam, ao.Prodigy, ao.Adam)

ABLATIONS = {
    "nothing": ({}, {}),
    "the preconditioner": ({"precondition": False}, {}),
    "the tuned momentum, for none": ({"max_momentum": 0.0}, {}),
    "the reach, for a length of 1": ({}, {"recent_reach": lambda *_: 1.0}),
    "the quick opening": ({}, {"OPENING_STEPS": 0}),
    "forgetting": ({}, {"RECENCY": 0.0}),
    "the gain": ({}, {"brake_release": lambda *_: 0.0}),
    "the brake's floor under growing gradients": ({}, {"brake": lambda _, norm_sum, __: norm_sum}),
    "the brake's factor of 1.2": ({}, {"STRIDE": 1.0}),
    "the paper's rate as a ceiling": ({}, {"HEADROOM": math.inf}),
}
"""What is taken away: by fields of the policy, or by replacing parts of its tuner."""


def losses(problem: Problem, policy: ao.Policy, seed: int) -> np.ndarray:
    """At the start, and at evenly spaced steps. They are infinite once the run has diverged."""
    params, opt = problem.start(np.random.default_rng(seed)), ao.Optimizer(policy)
    rng, scores = np.random.default_rng(1000 + seed), np.full(SCORINGS + 1, np.inf)
    with suppress(ao.NonFiniteError):
        for i in range(SCORINGS + 1):
            for _ in range(problem.steps // SCORINGS if i else 0):
                opt.step(params, problem.gradient(params, rng))
            scores[i] = problem.score(params)
    return np.where(np.isnan(scores), np.inf, scores)


def runs(problem: Problem, policy: ao.Policy) -> np.ndarray:
    return np.array([losses(problem, policy, seed) for seed in range(SEEDS)])


def tuned_runs(problem: Problem, make: Callable[..., ao.Policy], middle: float) -> np.ndarray:
    """Five rates, half a decade apart, on the first seed; and more while the best is at an end."""

    def policy(place: int) -> ao.Policy:
        return make(lr=middle * 10 ** (place / 2))

    final_loss = cache(lambda place: losses(problem, policy(place), 0)[-3:].mean())
    low, high = -2, 2
    while (best := min(range(low, high + 1), key=final_loss)) in (low, high) and abs(best) < 16:
        low, high = min(low, best - 1), max(high, best + 1)
    return runs(problem, policy(best))


def grids(problem: Problem) -> dict[str, tuple[Callable[..., ao.Policy], float]]:
    """Each rule, with the rate in the middle of its search."""
    return {
        "Adadelta*": (ao.Adadelta, 1.0),
        "Padam*": (ao.Padam, 5 * problem.sgd_lr**0.75 * problem.adam_lr**0.25),
        "Adam*": (ao.Adam, problem.adam_lr),
        "SGD*": (partial(ao.SGD, momentum=0.9), problem.sgd_lr),
    }


def contenders(problem: Problem) -> dict[str, np.ndarray]:
    untuned = {rule.__name__: runs(problem, rule()) for rule in UNTUNED}
    return untuned | {name: tuned_runs(problem, *grid) for name, grid in grids(problem).items()}


def steps_to(target: float, scores: np.ndarray, problem: Problem) -> int | None:
    reached = np.flatnonzero(np.median(scores, 0) <= target)
    return int(reached[0]) * (problem.steps // SCORINGS) if len(reached) else None


def ended_worse(scores: np.ndarray) -> int:
    return int(np.sum(scores[:, -1] > scores[:, 0]))


def compare(problems: dict[str, Problem]) -> dict[str, float]:
    """Print one table, and return its targets."""
    targets, reached, worse = {}, [], []
    for name, problem in problems.items():
        results = contenders(problem)
        if not targets:
            print_header("problem", "steps", *results)
        halfway = [np.median(results[k], 0)[: SCORINGS // 2 + 1] for k in ("Adam*", "SGD*")]
        targets[name] = max(np.min(halfway), LEAST_TARGET)
        steps = [steps_to(targets[name], each, problem) for each in results.values()]
        print_row(name, problem.steps, *steps)
        reached.append([each is not None for each in steps])
        worse.append(list(map(ended_worse, results.values())))
    print_row(f"**targets reached, of {len(problems)}**", None, *np.sum(reached, 0))
    print_row("runs that ended worse than they began", None, *np.sum(worse, 0))
    print()
    return targets


def ablate(problems: dict[str, Problem], targets: dict[str, float]) -> None:
    """Steps are a geometric mean, over the targets that the whole rule reaches too."""
    print_header("without", f"targets, of {len(problems)}", "steps", "runs that ended worse")
    whole: dict[str, int | None] = {}
    for part, (fields, replaced) in ABLATIONS.items():
        with mock.patch.dict(vars(length), replaced):
            results = {name: runs(p, ao.YellowFin(**fields)) for name, p in problems.items()}
        steps = {name: steps_to(targets[name], results[name], problems[name]) for name in problems}
        whole = whole or steps
        ratios = [steps[name] / whole[name] for name in problems if steps[name] and whole[name]]
        worse = sum(map(ended_worse, results.values()))
        print_row(part, sum(map(bool, steps.values())), geometric_mean(ratios), worse)


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    problems = {name: make() for name, make in (HELD_OUT | DEVELOPMENT).items()}
    targets = compare({name: problems[name] for name in HELD_OUT})
    targets |= compare({name: problems[name] for name in DEVELOPMENT})
    ablate(problems, targets)
