"""Pickles that version 0.1.0 made still open, and their runs go on."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest

import arrayopt as ao
from arrayopt.estimators import MLPClassifier

from ..ways import assert_close

PICKLES = Path(__file__).parent / "stored" / "0.1.0.pickle"

pytestmark = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning",
    "ignore::sklearn.exceptions.InconsistentVersionWarning",
)

GROUPS = {
    "a": ao.YellowFin(),
    "b": ao.Lookahead(ao.NovoGrad(), period=2),
    "c": ao.Adafactor(),
    "d": {"frozen": True},
    "e": {"beta1": 0.5},
}
POLICY = ao.NAdam(lr=ao.schedules.Cosine(0.1, 20), accumulate=2, average=0.9, groups=GROUPS)
X = np.sin(np.arange(60.0)).reshape(20, 3)
LABELS = np.arange(20) % 3


def model(t):
    return {name: np.sin(np.arange(6.0) + i + t).reshape(2, 3) for i, name in enumerate("abcdefg")}


def gradients(t):
    return model(t) | dict.fromkeys({1: "fg", 2: "fg", 3: "f", 4: "f", 6: "a", 7: "g"}.get(t, ""))


def bowl(x, rows):
    return np.sum((x - rows) ** 2), 2 * np.sum(x - rows, axis=0)


def minimize(x, **arguments):
    return ao.minimize(bowl, x, jac=True, batches=ao.minibatches(X, batch_size=8), **arguments)


def make_objects():
    """What the file holds, as version 0.1.0 made it."""
    opt, x = ao.Optimizer(POLICY), model(0)
    y, state = model(0), ao.init(POLICY, x)
    for t in range(1, 8):
        opt.step(x, gradients(t))
        y, state = ao.update(POLICY, y, gradients(t), state)
    ao.save(checkpoint := io.BytesIO(), opt, x)
    return {
        "policy": POLICY,
        "optimizer": (opt, x),
        "checkpoint": checkpoint.getvalue(),
        "state": (state, y),
        "leaf states": dict(opt.state),
        "result": minimize(np.ones(3), policy=ao.Padam(lr=0.1), maxiter=7),
        "estimator": MLPClassifier(4, max_iter=3, random_state=0).fit(X, LABELS),
        "method": ao.scipy_method(ao.YellowFin()),
    }


def same_rule(tree):
    """YellowFin has changed since; test_stored_yellowfin.py follows its runs."""
    return {name: entry for name, entry in tree.items() if name[0] != "a"}


def never_rested(tree):
    """Version 0.1.0 left out of an average the steps that its leaf sat out."""
    return {name: entry for name, entry in same_rule(tree).items() if name not in "fg"}


@pytest.fixture
def stored():
    return pickle.loads(PICKLES.read_bytes())


@pytest.fixture
def fresh():
    return make_objects()


def test_policies_and_leaf_states(stored, fresh):
    assert (stored["policy"], stored["method"]) == (POLICY, fresh["method"])
    assert_close(never_rested(stored["leaf states"]), never_rested(fresh["leaf states"]))


@pytest.mark.parametrize("kind", ["optimizer", "checkpoint"])
def test_an_optimizer_goes_on(stored, fresh, kind):
    opt, x = stored[kind] if kind == "optimizer" else ao.load(io.BytesIO(stored[kind]))
    unbroken, y = fresh["optimizer"]
    assert_close((opt.t, same_rule(opt.stats)), (3, same_rule(unbroken.stats)))
    iterates = [x["f"].copy()]  # it had moved in just one step
    for t in range(8, 15):
        assert_close(*map(same_rule, (opt.step(x, gradients(t)), unbroken.step(y, gradients(t)))))
        iterates += [] if opt.held else [x["f"].copy()]
    assert_close(never_rested(opt.averaged(x)), never_rested(unbroken.averaged(y)))
    assert_close(opt.averaged(x)["f"], np.average(iterates, 0, 0.9 ** np.arange(4, -1, -1)))


def test_a_state_goes_on(stored, fresh):
    results = []
    for state, x in (stored["state"], fresh["state"]):
        for t in range(8, 15):
            x, state = ao.update(POLICY, x, gradients(t), state)
        results.append((same_rule(x), never_rested(state.averaged(x)), state.t))
    assert_close(*results)


def test_a_result_resumes(stored, fresh):
    result = stored["result"]
    assert (result.nit, result.status) == (7, ao.Status.DONE)
    assert result.last is result.x
    assert_close(result.history, fresh["result"].history)
    resumed = minimize(result.x, optimizer=result.optimizer)
    assert_close(resumed.x, minimize(np.ones(3), policy=ao.Padam(lr=0.1)).x)


def test_an_estimator_predicts_and_trains_on(stored, fresh):
    estimators = stored["estimator"], fresh["estimator"]
    assert estimators[0].get_params() == estimators[1].get_params()
    assert_close(*(each.predict_proba(X) for each in estimators))
    assert_close(*(each.partial_fit(X, LABELS).coefs_ for each in estimators))
