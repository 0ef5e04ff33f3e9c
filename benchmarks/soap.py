"""SOAP and Adam on the networks of the tuning benchmark, each with the best rate of a grid. The
target is the least loss that Adam reaches in half its steps. Milliseconds are the steps times the
cost of one step with its gradient. Ratios are Adam's over SOAP's.
"""

from functools import partial

import jax
import numpy as np

import arrayopt as ao

from .problems import DEVELOPMENT, HELD_OUT, networks
from .problems.problem import Problem
from .timing import Step, print_header, print_row, race
from .tuning import SCORINGS, steps_to, tuned_runs

RULES = {"Adam": ao.Adam, "SOAP": partial(ao.SOAP, weight_decay=0)}
STEPS_TIMED = 10
"""These include one refinement of SOAP's bases."""


def training(problem: Problem, policy: ao.Policy) -> Step:
    rng, opt = np.random.default_rng(0), ao.Optimizer(policy)
    params = problem.start(rng)
    return lambda: [opt.step(params, problem.gradient(params, rng)) for _ in range(STEPS_TIMED)]


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    print_header("network", "Adam steps", "SOAP steps", "ratio", "Adam ms", "SOAP ms", "ratio")
    for name, make in (HELD_OUT | DEVELOPMENT).items():
        if getattr(make, "func", make).__module__ != networks.__name__:
            continue
        problem = make()
        results = [tuned_runs(problem, rule, problem.adam_lr) for rule in RULES.values()]
        target = np.median(results[0], 0)[: SCORINGS // 2 + 1].min()
        adam, soap = (steps_to(target, each, problem) for each in results)
        costs = race({k: training(problem, rule()) for k, rule in RULES.items()}, rounds=5)
        adam_ms = adam and adam * costs["Adam"] / STEPS_TIMED / 1e3
        soap_ms = soap and soap * costs["SOAP"] / STEPS_TIMED / 1e3
        ratios = (adam / soap, adam_ms / soap_ms) if adam and soap else (None, None)
        print_row(name, adam, soap, ratios[0], adam_ms, soap_ms, ratios[1])
