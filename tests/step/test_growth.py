"""What a step costs in launches, calls and retained memory. Times are in the benchmarks."""

import gc
import itertools
import sys
import weakref

import numpy as np
import pytest

import arrayopt as ao

from ..ways import EMULATED, FUSED, assert_close


@pytest.mark.emulated
@pytest.mark.parametrize("rule", [ao.Adam, ao.NAdam, ao.YellowFin, ao.SGD])
def test_leaves_share_launches_whatever_their_groups_and_history(rule):
    groups = {"1*": {"weight_decay": 0}, "2*": {"lr_scale": 2}}
    rng, x = np.random.default_rng(0), [np.ones(2)] * 30
    run, fused = (way.start(rule(weight_decay=0.1, groups=groups), x) for way in (EMULATED, FUSED))
    for grads in [[g if rng.random() < 0.7 else None for g in x] for _ in range(12)] + [x]:
        assert_close(run.step(grads), fused.step(grads))
    grads = EMULATED.arrays(x)
    EMULATED.xp.events.clear()
    run.step_live(grads)
    assert [e for e, _ in EMULATED.xp.events if e != "upload"] == ["launch", "wait", "launch"]


@pytest.mark.parametrize("gradient", [np.ones((4, 2), order="F"), ao.Rows([1], np.ones((1, 2)))])
@pytest.mark.parametrize("backend", [None, "array-api"])
@pytest.mark.parametrize("policy", [ao.Adam(), ao.NovoGrad(), ao.Adam(project=abs)], ids=repr)
def test_a_dropped_optimizer_is_freed_without_the_collector(gradient, backend, policy):
    gc.disable()
    try:
        opt, x = ao.Optimizer(policy, backend=backend), [np.zeros((4, 2)), np.zeros(2, "f4")]
        for grads in ([gradient, None], [gradient, x[1]], [gradient, x[1]]):
            opt.step(x, grads)
        m = opt.state["0"].m
        memory = weakref.ref(m if m.base is None else m.base)
        del opt, m
        assert memory() is None
    finally:
        gc.enable()


def calls_made(action):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(calls)


def reading(opt, x):
    return [opt.state[path] for path in x]


def editing(opt, x):
    return [opt.map_state(path, abs) for path in x]


def in_groups(pattern):
    def step(_, x):
        groups = {pattern.format(i): {"lr": 1 / (1 + i)} for i in range(len(x))}
        return ao.Optimizer(ao.Adam(groups=groups)).step(x, x)

    return step


@pytest.mark.parametrize(
    "action", [reading, editing, *map(in_groups, ["net/{}/w", "net/{}/*", "*/{}/?", "[n]et/{}/w"])]
)
def test_work_grows_no_faster_than_the_leaves(action):
    def cost(count):
        opt, x = ao.Optimizer(ao.Adam()), {f"net/{i}/w": np.ones(1) for i in range(count)}
        opt.step(x, x)
        action(opt, x)
        return calls_made(lambda: action(opt, x))

    assert cost(400) < 5 * cost(100)
