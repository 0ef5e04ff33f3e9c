"""Options, callbacks in any order and an interruption at any step give the unbroken run."""

import contextlib
import itertools
import pickle
import shutil
import signal
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import arrayopt as ao

from ..ways import assert_same
from .problems import X, regression, y

RULES = {
    "Adadelta": lambda **options: ao.Adadelta(**options),
    "Padam": lambda **options: ao.Padam(lr=ao.schedules.Cosine(0.3, 30, 0.01), **options),
    "YellowFin": lambda **options: ao.YellowFin(**options),
    "SGD": lambda **options: ao.SGD(lr=0.3, **options),
    "schedule-free": lambda **options: ao.ScheduleFreeAdamW(lr=0.3, **options),
}
OPTIONS = {
    "accumulate": [1, 1, 3],
    "average": [None, None, 0.5, "uniform"],
    "bounds": [None, (-1.5, None)],
    "project": [None, None, lambda x: x / max(1, np.linalg.norm(x) / 2)],
    "nonfinite": ["raise", "skip"],
}
CALLBACKS = ["stop", "stop on loss", "reduce", "log", "edit"]
LIMITS = [{}, {"maxiter": 14}, {"maxfev": 30}, {"gtol": 0.05, "maxiter": 40}]


class Crash(Exception): ...


@dataclass
class Script:
    """What a user would write. Each call of `run` stands for a new process."""

    rule: str
    options: dict
    batches: str
    limits: dict
    callbacks: list
    is_noisy: bool
    every: int
    log: list = field(default_factory=list)

    def run(self, order, x0=None, file=None, trouble=None, **arguments):
        rng, tally, calls = np.random.default_rng(1), np.zeros(()), itertools.count()

        def maybe_trouble(place):
            if trouble and trouble.place == place and next(calls) == trouble.call:
                trouble.strike()

        def fun(p, X, y):
            noise = rng.normal(0, 0.01) if self.is_noisy else 0.0
            maybe_trouble("fun")
            loss, g = regression(p["w"], X, y - p["b"] + noise)
            # The bias sits some batches out.
            slope = None if y[0] > 2 and len(y) < 50 else 2 * np.mean(X @ p["w"] + p["b"] - y)
            return loss, {"w": g, "b": slope}

        def validation(p):
            maybe_trouble("validation")
            return regression(p["w"], X[:9], 0.7 * y[:9] - p["b"])[0]

        def log(run):
            maybe_trouble("callback")
            tally[...] += rng.random() if self.is_noisy else 1
            self.log.append(run.step)

        def edit(run):
            run.optimizer.policy.lr_scale *= 0.99

        known = {
            "stop": ao.EarlyStopping(validation, patience=4),
            "stop on loss": ao.EarlyStopping(patience=3, tol=1e-3, every=2),
            "reduce": ao.ReduceOnPlateau(factor=0.5, patience=1, tol=0.1),
            "log": log,
            "edit": edit,
        }
        callbacks = [known[name] for name in self.callbacks]
        if file:
            callbacks.append(ao.Checkpoint(file, self.every, extra={"rng": rng, "tally": tally}))
        order.shuffle(callbacks)
        if "optimizer" not in arguments:
            arguments["policy"] = RULES[self.rule](**self.options)
        x0 = x0 or {"w": np.zeros(3), "b": 0.0}
        arguments = self.data() | self.limits | arguments
        return ao.minimize(fun, x0, jac=True, callbacks=callbacks, **arguments), tally

    def data(self):
        if self.batches == "none":
            return {"args": (X, y)} | ({} if self.limits else {"maxfev": 150})
        spoilt = np.where((np.arange(50) == 49) & (self.options["nonfinite"] == "skip"), np.nan, y)
        batches = ao.minibatches(
            X, spoilt, batch_size=12, epochs=7, shuffle=self.batches != "fixed"
        )
        return {"batches": {"list": list, "iterator": iter}.get(self.batches, lambda b: b)(batches)}


@dataclass
class Trouble:
    kind: str
    place: str
    call: int
    file: Path | None = None

    def strike(self):
        if self.kind in ("SIGTERM", "SIGINT"):
            return signal.raise_signal(getattr(signal, self.kind))
        if self.kind == "SIGKILL" and self.file.exists():
            shutil.copy(self.file, self.file.with_name("survivor"))
        raise KeyboardInterrupt if self.kind == "second Ctrl-C" else Crash

    @contextlib.contextmanager
    def happening(self, file):
        self.file, survivor = file, file.with_name("survivor")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            yield
        except Crash, KeyboardInterrupt:
            if self.kind == "SIGKILL":  # nothing is saved after that
                survivor.replace(file) if survivor.exists() else file.unlink(missing_ok=True)


def scripts(batches, is_noisy):
    return st.builds(
        Script,
        st.sampled_from(sorted(RULES)),
        st.fixed_dictionaries({name: st.sampled_from(each) for name, each in OPTIONS.items()}),
        st.sampled_from(batches),
        st.sampled_from(LIMITS),
        st.lists(st.sampled_from(CALLBACKS), unique=True),
        is_noisy,
        st.integers(1, 7),
    )


def troubles(*kinds):
    places = st.sampled_from(["fun", "fun", "callback", "validation"])
    return st.builds(Trouble, st.sampled_from(kinds), places, st.integers(0, 30))


def outcome(result):
    names = "x", "last", "fun", "jac", "success", "status"
    return [getattr(result, name) for name in names], result.optimizer.t


@settings(max_examples=6 * settings().max_examples)
@given(
    scripts(["none", "shuffled", "fixed", "list", "iterator"], st.booleans()),
    st.lists(troubles("error", "SIGKILL", "SIGTERM", "SIGINT", "second Ctrl-C"), max_size=3),
    st.randoms(),
)
def test_the_same_script_ends_like_the_unbroken_run(script, mishaps, order):
    def everything(result, tally):
        return outcome(result), result.history, result.nit, result.nfev, result.message, tally

    expected, steps = everything(*script.run(order)), script.log
    script.log = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "run.npz")
        for trouble in mishaps:
            with trouble.happening(file):
                script.run(order, file=file, trouble=trouble)
        for _ in range(2):
            assert_same(everything(*script.run(order, file=file)), expected)
    if all(trouble.kind != "SIGKILL" for trouble in mishaps):
        assert script.log == steps


@settings(max_examples=6 * settings().max_examples)
@given(
    scripts(["none", "shuffled", "fixed"], st.just(False)),
    troubles("SIGINT", "second Ctrl-C", "maxiter"),
    st.sampled_from(["x", "last", "pickle", "file", "checkpoint"]),
    st.randoms(),
)
def test_a_result_resumes_to_the_unbroken_run(script, trouble, handover, order):
    script.limits = {"maxiter": 20} if script.batches == "none" else {}
    unbroken = script.run(order)[0]
    with tempfile.TemporaryDirectory() as folder, trouble.happening(file := Path(folder, "run")):
        cut = (
            {"maxiter": 1 + trouble.call % 20}
            if trouble.kind == "maxiter"
            else {"trouble": trouble}
        )
        first = script.run(order, file=file if handover == "checkpoint" else None, **cut)[0]
        first = (
            pickle.loads(pickle.dumps(first))
            if handover == "pickle" and not script.options["project"]
            else first
        )
        optimizer, x = first.optimizer, first.last if handover == "last" else first.x
        if handover == "file":
            ao.save(file, optimizer, x)
        if file.exists():
            optimizer, x = ao.load(file, optimizer.policy)
    rest = {"maxiter": 20 - first.nit} if script.limits else {}
    second = script.run(order, x, optimizer=optimizer, **rest)[0]
    assert_same(outcome(second)[0][:2], outcome(unbroken)[0][:2])
    assert_same(np.r_[first.history["loss"], second.history["loss"]], unbroken.history["loss"])
