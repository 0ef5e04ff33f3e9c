"""Runs of YellowFin that version 0.1.0 stored go on under today's tuner, with no jolt."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import arrayopt as ao

from ..ways import assert_close

PICKLES = Path(__file__).parent / "stored" / "0.1.0-yellowfin.pickle"

X = np.sin(np.arange(200.0) ** 2).reshape(40, 5) * np.geomspace(1, 0.1, 5)
BEST = np.arange(5.0)
KEYWORDS = {"lr": 1.0, "decay": 0.999, "window_width": 20, "max_momentum": 0.96}


def gradient(x):
    return X.T @ (X @ (x - BEST))


def trained(opt, x, steps):
    for _ in range(steps):
        opt.step(x, gradient(x))
    return opt, x


def make_objects():
    """What the file holds, as version 0.1.0 made it."""
    runs = {n: trained(ao.Optimizer(ao.YellowFin()), np.zeros(5), n) for n in (150, 1000)}
    ao.save(checkpoint := io.BytesIO(), *runs[150])
    state = ao.YellowFin().init_state(x := np.zeros(5))
    for t in range(1, 151):
        step, state = ao.rules.yellowfin(x, gradient(x), state, t, **KEYWORDS, paper_rate=False)
        x = x + step
    paper = [trained(ao.Optimizer(ao.YellowFin(paper_rate=True)), np.zeros(5), n) for n in (50, 90)]
    return runs | {"checkpoint": checkpoint.getvalue(), "bare": (state, x), "paper": paper}


@pytest.fixture
def stored():
    return pickle.loads(PICKLES.read_bytes())


@pytest.mark.parametrize("steps", [150, 1000])
def test_a_run_converges_and_is_never_set_back(stored, steps):
    opt, x = stored[steps]
    assert (opt.policy, opt.t) == (ao.YellowFin(), steps)
    before = np.linalg.norm(x - BEST)
    errors = [np.linalg.norm(trained(opt, x, 1)[1] - BEST) for _ in range(1500)]
    assert max(errors) < 2 * before
    assert errors[-1] < 1e-9


def test_a_checkpoint_and_a_bare_state_go_on_as_the_optimizer_does(stored):
    expected = trained(*stored[150], 20)[1]
    assert_close(trained(*ao.load(io.BytesIO(stored["checkpoint"])), 20)[1], expected)
    state, x = stored["bare"]
    for t in range(151, 171):
        step, state = ao.rules.yellowfin(x, gradient(x), state, t, **KEYWORDS, paper_rate=False)
        x = x + step
    assert_close(x, expected)


def test_the_papers_rate_keeps_its_numbers(stored):
    (opt, x), (_, expected) = stored["paper"]
    assert_close(trained(opt, x, 40)[1], expected)


def test_a_stored_policy_takes_the_new_field(stored):
    opt, x = stored[150]
    opt.policy.precondition = False
    assert "squares" not in trained(opt, x, 1)[0].state[""]._fields
