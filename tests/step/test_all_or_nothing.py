"""Signals, other threads and a lack of memory leave a step whole or not begun."""

import contextlib
import io
import itertools
import linecache
import pickle
import signal
import sys
import threading

import numpy as np
import pytest

import arrayopt as ao
from arrayopt._arrays.libraries import Library, NumPy

from ..ways import assert_same

GROUPS = {"1": {"lr": 2}, "2": ao.NovoGrad(), "3": {"project": lambda x: 1 * x, "average": 0.5}}
POLICY = ao.SGD(lr=1, momentum=0.5, groups=GROUPS)


class Run:
    """Two dtypes, four groups, a sparse gradient and, where the library has them, strides."""

    def __init__(self, way, steps=0):
        self.way, self.opt = way, way.optimizer(POLICY)
        self.x = way.arrays([np.ones(6), np.ones(3, "f4"), np.ones(3), np.ones(3), np.ones(3)])
        self.x[0] = self.x[0][::2]
        self.grads = [*way.arrays([np.ones(3)] * 4), ao.Rows([1], way.arrays(np.ones(1)))]
        for _ in range(steps):
            self.step()

    def step(self):
        self.opt.step(self.x, self.grads)

    def contents(self, opt=None, x=None):
        return self.way.numpy(x or self.x), (opt or self.opt).state_dict()


@pytest.fixture
def in_place_way(way):
    if way.interface != "step":
        pytest.skip("update changes none of its arguments")
    return way


@contextlib.contextmanager
def signal_at(moment, handler):
    """Send SIGINT just before that line of the package runs."""
    lines = itertools.count()

    def trace(frame, event, _):
        # A trace may raise just before a `with` lets go of its lock, as no real signal can.
        is_with = "with " in linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)[:30]
        if event == "line" and not is_with and next(lines) == moment:
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_globals.get("__name__", "").startswith("arrayopt") else None

    earlier, tracer = signal.signal(signal.SIGINT, handler), sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(tracer)
        signal.signal(signal.SIGINT, earlier)


def moments_of(way, earlier):
    """Some lines from all over a step, and each of the last, where it commits."""
    counts = []
    for run in (Run(way, earlier), Run(way, earlier)):  # one may have a cache to fill again
        with signal_at(None, signal.default_int_handler) as lines:
            run.step()
        counts.append(next(lines))
    count = min(counts)
    return sorted({*range(0, count, count // 25), *range(count - 60, count)})


@pytest.mark.parametrize("earlier", [0, 2])
def test_ctrl_c(in_place_way, earlier):
    expected = [Run(in_place_way, steps).contents() for steps in range(earlier + 3)]
    outcomes, _ = set(), Run(in_place_way, 3)  # which compiles what the first runs recorded
    for moment in moments_of(in_place_way, earlier):
        run = Run(in_place_way, earlier)
        with pytest.raises(KeyboardInterrupt), signal_at(moment, signal.default_int_handler):
            run.step()
        outcomes.add(t := run.opt.t)
        assert_same(run.contents(), expected[t])
        run.step()
        assert_same(run.contents(), expected[t + 1])
    assert outcomes == {earlier, earlier + 1}


def test_a_signal_handler_that_saves(in_place_way):
    expected, outcomes = [Run(in_place_way, steps).contents() for steps in range(4)], set()
    for moment in moments_of(in_place_way, 2):
        run, file = Run(in_place_way, 2), io.BytesIO()
        with signal_at(moment, lambda *_, run=run, file=file: ao.save(file, run.opt, run.x)):
            run.step()
        opt, x = ao.load(file, POLICY)
        outcomes.add(opt.t)
        assert_same([run.contents(opt, x), run.contents()], [expected[opt.t], expected[3]])
    assert outcomes == {2, 3}


@pytest.mark.parametrize("backend", [None, "array-api"])
def test_saving_from_another_thread(backend, tmp_path):
    opt, done = ao.Optimizer(ao.SGD(lr=1, average="uniform"), backend=backend), threading.Event()
    x = [np.zeros(200_000), np.zeros(400_000, "f4")[::2]]
    grads = [np.ones(200_000)] * 2
    opt.step(x, grads)

    def keep_stepping():
        while not done.is_set():
            opt.step(x, grads)

    (stepper := threading.Thread(target=keep_stepping)).start()
    try:
        for _ in range(8):
            ao.save(tmp_path / "run", opt, x)
            (saved, params), pickled = ao.load(tmp_path / "run"), pickle.loads(pickle.dumps(opt))
            assert np.unique(params).tolist() == [-saved.t]
            for each in (saved, pickled):
                assert np.unique(each.state["0"].average).tolist() == [-(each.t + 1) / 2]
    finally:
        done.set()
        stepper.join()


def test_memory_runs_out_at_any_conversion(in_place_way, monkeypatch):
    expected = [Run(in_place_way, steps).contents() for steps in range(3)]
    kind = NumPy if in_place_way.library == "numpy" else Library
    astype, run = kind.astype, Run(in_place_way, 1)
    for failing in itertools.count():
        calls = itertools.count()

        def short_of_memory(*arguments, calls=calls, failing=failing, **options):
            if next(calls) == failing:
                raise MemoryError
            return astype(*arguments, **options)

        with monkeypatch.context() as patch, contextlib.suppress(MemoryError):
            patch.setattr(kind, "astype", short_of_memory)
            run.step()
        assert_same(run.contents(), expected[run.opt.t])
        if run.opt.t == 2:
            break
    assert failing >= 2  # the argument of each call of project is converted


def test_an_error_in_project_changes_nothing(way):
    def project(x):
        if x.shape == (2,) and is_broken:
            raise ZeroDivisionError
        return x

    run, is_broken = way.start(ao.SGD(lr=1, momentum=0.5, project=project), [0.0, np.zeros(2)]), 0
    before, is_broken = (run.step([1.0, np.ones(2)]), run.state("0")), True
    with pytest.raises(ZeroDivisionError):
        run.step([1.0, np.ones(2)])
    assert_same((run.params, run.state("0"), run.holder.t), (*before, 1))


@pytest.mark.parametrize("meddle", [ao.Optimizer.reset, lambda opt: opt.step(np.zeros(1), [1])])
def test_an_optimizer_refuses_to_change_within_its_own_step(meddle):
    opt, x = ao.Optimizer(ao.SGD(lr=1, project=lambda x: meddle(opt))), np.zeros(1)
    with pytest.raises(RuntimeError, match="within its own step"):
        opt.step(x, [1])
    opt.policy.project = None
    assert (opt.step(x, [1]), opt.t) == (-1, 1)


def test_update_may_be_called_within_itself_on_the_same_state():
    def project(x):
        return ao.update(policy, 5.0, 1.0, states.pop())[0] + x if states else x

    policy, states = ao.SGD(lr=1, project=project), []
    _, state = ao.update(policy, 0.0, 1.0, ao.init(policy, 0.0))
    states.append(state)
    assert ao.update(policy, 0.0, 2.0, state)[0] == 2
