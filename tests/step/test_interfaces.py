"""What is particular to `Optimizer`, `update` and `explain`."""

import copy
import itertools
import pickle

import array_api_strict
import numpy as np
import pytest
from llvmlite import binding

import arrayopt as ao
from arrayopt._step import plan

from ..policies import all_policies, both_floats, every_policy, name_of, random_run
from ..ways import FUSED, Way, assert_close, assert_same


@every_policy
def test_update_modifies_no_argument(way, make):
    policy, (x, grads) = make(), way.arrays(random_run(0, [(40,), (2, 3)], 4))
    state = ao.init(policy, x)
    for g in grads:
        before = way.numpy((x, g))
        first, _ = ao.update(policy, x, g, state)
        second, next_state = ao.update(policy, x, g, state)
        assert_same(way.numpy((x, g, second)), (*before, way.numpy(first)))
        assert next_state.t == state.t + 1
        x, state = second, next_state


def test_state_is_live_and_holds_only_the_fields_in_use(view_way):
    opt, (x, g) = view_way.optimizer(ao.Adam()), view_way.arrays([np.zeros(2), np.ones(2)])
    opt.step(x, g)
    state = opt.state[""]
    assert state._fields == ("m", "v")
    state.m[...] = 1
    opt.step(x, g)
    assert view_way.numpy(state.m).tolist() == [1, 1]


def test_the_rate_may_change_by_any_means(way):
    rates = [1, 0.1, 0.01]
    scheduled = way.start(ao.SGD(lr=rates.__getitem__), 0.0)
    assigned, overridden = way.start(ao.SGD(), 0.0), way.start(ao.SGD(), 0.0)
    for lr, expected in zip(rates, [-1, -1.1, -1.11], strict=True):
        assigned.policy.lr = lr
        results = [scheduled.step(1.0), assigned.step(1.0), overridden.step(1.0, lr=lr)]
        assert_close(results, [expected] * 3)
    assert_close(overridden.step(1.0), -1.111)


def test_a_bad_rate_is_refused():
    x = np.zeros(1)
    with pytest.raises(ValueError, match="after 0 steps, lr=-1 is not allowed"):
        ao.Optimizer(ao.SGD(lr=lambda t: -1)).step(x, x + 1)
    with pytest.raises(ValueError, match="lr=nan is not allowed"):
        ao.Optimizer(ao.SGD()).step(x, x + 1, lr=np.nan)
    assert x == 0


def test_two_runs_of_one_policy_share_nothing(way):
    policy = ao.Adam(lr=0.1)
    for _ in range(2):
        assert_close(way.trajectory(policy, 0.0, [1.0, -5.0])[0], -0.1, 1e-7)


@every_policy
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_a_copy_resumes_bit_for_bit(way, make, duplicate):
    x, grads = random_run(0, [(3, 4), ()], 6)
    run = way.start(make(), x)
    for g in grads:
        twin = way.start(make(), run.params)
        twin.holder = duplicate(run.holder)
        assert_same(twin.step(g), run.step(g))


def test_stats_and_backend():
    opt = ao.Optimizer(ao.SGD(lr=0.5, clip_norm=1))
    opt.step([np.zeros(1), np.zeros(1, "f4")], [[3.0], [4.0]])
    assert (opt.stats, opt.backend) == ({"lr": 0.5, "grad_norm": 5}, "llvm")
    opt = ao.Optimizer(ao.SGD(nonfinite="propagate"), backend="array-api")
    opt.step(np.zeros(1), np.ones(1), lr=2)
    assert (opt.stats, opt.backend) == ({"lr": 2}, "array-api")
    with pytest.raises(ValueError, match="backend='gpu'"):
        ao.Optimizer(ao.SGD(), backend="gpu")


@every_policy
@pytest.mark.parametrize("name", ["device1", "no_float64"])
def test_results_stay_on_their_device(make, name):
    device, (x, grads) = array_api_strict.Device(name), random_run(0, [(3,)], 3, "f4")
    run = Way("array_api_strict", "update").start(make(), x)
    run.live = [array_api_strict.asarray(x[0], device=device)]
    for g in grads:
        run.step(g)
    assert run.live[0].device == device
    assert_close(run.params, FUSED.trajectory(make(), x, grads)[-1], 1e-5)


@all_policies
@both_floats
def test_explain_gives_valid_ir(make, dtype):
    source = ao.explain(make(), dtype)
    binding.parse_assembly(source).verify()
    assert {"float32": "<16 x float>", "float64": "<8 x double>"}[dtype] in source
    passes = {"Adafactor": 3, "Muon": 3, "SOAP": 3}.get(name_of(make), 2)
    assert source.count("define void @pass") == passes  # the check shares the rule's own pass


def test_explain_shows_one_pass_when_nothing_is_summed():
    assert ao.explain(ao.Adam(nonfinite="propagate"), np.float64).count("define void") == 1
    with pytest.raises(ValueError, match="dtype='int8'"):
        ao.explain(ao.Adam(), "int8")


@pytest.mark.parametrize(
    "policy",
    [ao.Padam(groups={"1": {"lr": 0.1}}), ao.YellowFin(average=0.9, accumulate=2)],
    ids=str,
)
def test_a_loop_that_alternates_its_calls_plans_each_kind_once(view_way, policy, monkeypatch):
    def call(opt, x, g, kind):
        g = view_way.arrays(g)
        if kind == "rows":
            return opt.step(x, [ao.Rows([1], g[0][:1]), g[1]])
        if kind == "none":
            return opt.step(x, [None, g[1]])
        changes = opt.compute_step(x, g)
        for each, change in zip(x, changes, strict=True):
            each += change

    start, grads = random_run(0, [(3, 2), (4,)], 12)
    x, y, opt = view_way.arrays(start), view_way.arrays(start), view_way.optimizer(policy)
    reloaded, checked_call = copy.deepcopy(opt), plan.CheckedCall
    for t, (g, kind) in enumerate(zip(grads, itertools.cycle(["rows", "change", "none"]))):
        monkeypatch.setattr(plan, "CheckedCall", checked_call)
        if t == 9:  # the earlier plans are for memory that is now given up
            opt.reset("1")
            reloaded.reset("1")
        call(reloaded := copy.deepcopy(reloaded), y, g, kind)
        monkeypatch.setattr(plan, "CheckedCall", checked_call if t % 9 < 3 else None)
        call(opt, x, g, kind)
        assert_same(view_way.numpy(x), view_way.numpy(y))
