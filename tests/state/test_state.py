"""Reading, editing and copying an optimizer's state."""

import copy
import io
import pickle

import joblib
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import arrayopt as ao

from ..policies import POLICIES, every_policy, random_run
from ..ways import FUSED, assert_close, assert_same


def stepped(policy=None, **params):
    opt = ao.Optimizer(policy or ao.Adam(lr=0.1))
    opt.step(params, {path: np.ones_like(x) for path, x in params.items()})
    return opt


def test_cropping_and_padding_state(view_way):
    [x], grads = random_run(0, [(5,)], 4)
    whole, run = (view_way.start(ao.Padam(), {"x": x, "y": 0.0}) for _ in range(2))
    for [g] in grads[:2]:
        whole.step({"x": g, "y": 1.0}), run.step({"x": g, "y": 1.0})
    run.holder.map_state("x", lambda array: array[1:4])
    with pytest.raises(ValueError, match=r"has shape \(5,\), but had \(3,\)"):
        run.step({"x": x, "y": 1.0})
    run.live["x"] = run.live["x"][1:4]
    for [g] in grads[2:]:
        expected = whole.step({"x": g, "y": 1.0})
        assert_same(run.step({"x": g[1:4], "y": 1.0}), expected | {"x": expected["x"][1:4]})
    before = run.state("x")
    run.holder.map_state("x", lambda array: np.pad(view_way.numpy(array), 1))
    assert_same(run.state("x"), {name: np.pad(array, 1) for name, array in before.items()})


def test_a_failed_edit_changes_nothing():
    opt, lengths = stepped(a=np.zeros(3)), iter([1, 2])
    before = opt.state_dict()

    def ragged(array):
        array[:] = 0
        return array[: next(lengths)]

    with pytest.raises(ValueError, match=r"the new v has shape \(2,\)"):
        opt.map_state("a", ragged)
    for edit in (lambda: opt.map_state("b", np.abs), lambda: opt.reset("b")):
        with pytest.raises(ValueError, match=r"no state for 'b'; the paths are \['a'\]"):
            edit()
    assert_same(opt.state_dict(), before)


def test_reset():
    opt = stepped(a=np.zeros(1), b=np.zeros(1))
    opt.reset("b")
    result = opt.step({"a": np.zeros(1), "b": np.zeros(2, "f4")}, {"a": [-1], "b": [-1, 1]})
    assert_close(result, {"a": 0.1 / 19, "b": np.array([0.1, -0.1])}, 1e-6)
    opt.reset()
    assert (opt.t, dict(opt.state)) == (0, {})
    assert_close(opt.step(np.zeros(1), [-1]), 0.1, 1e-7)


def test_assigning_t_moves_schedules_and_leaves_a_resting_leafs_count():
    opt = ao.Optimizer(ao.Adam(lr=ao.schedules.Piecewise([10], [0, 0.1]), average="uniform"))
    x = [np.zeros(()), np.zeros(())]
    opt.step(x, [0.0, None])
    opt.t = 10**6
    assert_close(opt.step(x, [1.0, 1.0]), [-0.01 / 0.001**0.5, -0.1], 1e-6)
    assert_close(opt.averaged(x), [x[0] / 2, x[1] / 2])
    with pytest.raises(ValueError, match="t=-1"):
        opt.t = -1
    with pytest.raises(AttributeError):
        opt.lr = 0.1


@every_policy
def test_a_snapshot_is_nobodys_state(way, make):
    x, grads = random_run(0, [(3,)], 4)
    first, second = way.optimizer(make()), way.optimizer(make())
    first.step(x := [np.array(x[0])], grads[0])
    snapshot = first.state_dict()
    kept = copy.deepcopy(snapshot)
    second.load_state_dict(snapshot)
    changes = [opt.compute_step(way.arrays(x), way.arrays(grads[1])) for opt in (first, second)]
    assert_same(*way.numpy(changes))
    assert_same(snapshot, kept)


def test_state_follows_names_and_not_positions():
    first, second = ao.Optimizer(ao.Adam()), ao.Optimizer(ao.Adam())
    first.step({"a": np.zeros(1), "b": np.zeros(1)}, {"a": [1], "b": [-3]})
    second.load_state_dict(dict(reversed(first.state_dict().items())))
    second.step({"b": np.zeros(1), "a": np.zeros(1)}, {"b": [0], "a": [0]})
    assert_close([second.state[path].m for path in "ab"], [0.09, -0.27])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: stepped(ao.Padam(), a=np.zeros(2)).state_dict(), "rule padam, not adam"),
        (lambda: stepped(b=np.zeros(2)).state_dict(), r"only this optimizer has params\['a'\]"),
        (lambda: stepped(a=np.zeros(3)).state_dict(), r"shape \(3,\) in the saved state"),
        (lambda: stepped(a=np.zeros(2)).state_dict() | {"a": {}}, "'m' is missing"),
        (lambda: stepped(a=np.zeros(2)).state_dict() | {"c": {}}, "no record of 'c'"),
        (
            lambda: stepped(a=np.zeros(2)).state_dict() | {"a": {"m": [0.0], "v": [0.0]}},
            r"state\['a'\]\.m has shape \(1,\)",
        ),
        (lambda: {"state": {}, "param_groups": []}, "not a whole state_dict"),
        (lambda: None, "not a whole state_dict"),
    ],
)
def test_a_state_dict_that_does_not_fit(make, message):
    opt = stepped(a=np.zeros(2))
    before = opt.state_dict()
    with pytest.raises(ValueError, match=message):
        opt.load_state_dict(make())
    assert_same(opt.state_dict(), before)


@every_policy
def test_reloaded_parameters_move_after_joblib(make, tmp_path):
    x, grads = random_run(0, [(3,)], 3)
    expected, opt = FUSED.trajectory(make(), x, grads)[-1], ao.Optimizer(make())
    for g in grads:
        joblib.dump((x, opt), tmp_path / "run")
        x, opt = joblib.load(tmp_path / "run")
        opt.step(x, g)
    assert_same(x, expected)


def model(seed):
    rng = np.random.default_rng(seed)
    return {
        "w": np.asfortranarray(rng.standard_normal((3, 7), "f4")),
        "half": rng.standard_normal(4).astype("f2"),
        "layers": [rng.standard_normal(2), rng.standard_normal(2) * (1 + 1j)],
    }


class InterruptedRun(RuleBasedStateMachine):
    """Whatever happens between its steps, a run equals one that only steps."""

    @initialize(
        make=st.sampled_from(POLICIES),
        accumulate=st.sampled_from([1, 3]),
        clip_norm=st.sampled_from([None, 2.0]),
    )
    def start(self, make, **options):
        lr = ao.schedules.Cosine(make().lr, 30)
        groups = {"layers/0": {"weight_decay": 0.1, "bounds": (-1, None)}}
        policy = make(lr=lr, average=0.9, groups=groups, **options)
        self.x, self.opt = model(0), ao.Optimizer(policy)
        self.plain_x, self.plain = model(0), ao.Optimizer(policy)

    @rule(
        seed=st.integers(1, 99),
        missing=st.sets(st.sampled_from(["w", "half", "layers"])),
        lr=st.sampled_from([None, 0, 0.01]),
        repeats=st.integers(1, 4),
    )
    def step(self, seed, missing, lr, repeats):
        grads = model(seed) | dict.fromkeys(missing)
        for _ in range(repeats):
            self.opt.step(self.x, grads, lr=lr)
            self.plain.step(self.plain_x, grads, lr=lr)

    @rule(bad=st.sampled_from([np.full((3, 7), np.nan), np.ones(7), "text"]), alone=st.booleans())
    def refused_step(self, bad, alone):
        with pytest.raises((ao.NonFiniteError, ValueError, TypeError), match=r"grads\['w'\]"):
            self.opt.step(self.x, (dict.fromkeys(model(1)) if alone else model(1)) | {"w": bad})

    @rule(lr=st.sampled_from([0.0, 0.003, 0.02]))
    def change_the_rate(self, lr):
        self.opt.policy.lr = self.plain.policy.lr = lr

    @rule()
    def save_and_load(self):
        ao.save(file := io.BytesIO(), self.opt, self.x)
        self.opt, self.x = ao.load(file)

    @rule()
    def pickle(self):
        self.opt, self.x = pickle.loads(pickle.dumps((self.opt, self.x)))

    @rule()
    def move_to_a_new_optimizer(self):
        saved, self.opt = self.opt.state_dict(), ao.Optimizer(self.opt.policy)
        self.opt.load_state_dict(saved)

    @invariant()
    def equals_the_plain_run(self):
        assert_same(
            (self.x, self.opt.t, self.opt.stats, self.opt.averaged(self.x)),
            (self.plain_x, self.plain.t, self.plain.stats, self.plain.averaged(self.plain_x)),
        )


TestInterruptedRun = InterruptedRun.TestCase
TestInterruptedRun.settings = settings(max_examples=60, stateful_step_count=25)


@pytest.mark.parametrize("rule", [ao.ScheduleFreeAdamW, ao.NAdam, ao.Rprop, ao.YellowFin])
def test_a_run_whose_count_was_set_to_zero_resumes_exactly(rule):
    x, opt = np.ones(2), ao.Optimizer(rule())
    for _ in range(3):
        opt.step(x, x.copy())
    opt.t = 0
    resumed, y = pickle.loads(pickle.dumps(opt)), x.copy()
    for _ in range(3):
        opt.step(x, x.copy()), resumed.step(y, y.copy())
    assert_same(x, y)
