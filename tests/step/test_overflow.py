"""No step turns a finite parameter into an infinite one."""

import pickle

import numpy as np
import pytest

import arrayopt as ao

from ..tracing.test_user_rules import State, policy_for
from ..ways import assert_same


@pytest.mark.parametrize(
    ("policy", "dtype", "x", "g"),
    [
        (ao.SGD(lr=1), "float16", 60000, -6000),
        (ao.Adam(lr=100), "float16", 65500, -1e-3),
        (ao.SGD(lr=1000), "float16", 0, 100),
        (ao.SGD(lr=1), "bfloat16", 3e38, -1e38),
        (ao.SGD(lr=1), "float32", 3e38, -1e38),
        (ao.SGD(lr=1), "complex64", 3e38j, -1e38j),
        (ao.Adam(lr=1e38), "float32", 3e38, -1),
        (ao.SGD(lr=1, weight_decay=5), "float32", 1e38, 0),
        (ao.SGD(lr=1, lr_scale=np.array([1e30], "f4")), "float32", 0, 1e10),
        (ao.SGD(lr=1e200), "float64", 0, 1e200),
    ],
    ids=repr,
)
def test_a_step_that_would_overflow_the_parameter_is_refused(way, policy, dtype, x, g):
    way.skip_without_16_bits()
    x, g = ({"v": np.zeros(1, dtype), "w": np.full(3, value, dtype)} for value in (x, g))
    run = way.start(policy, x)
    with pytest.raises(ao.NonFiniteError, match=rf"\['w'\] reaches .* overflows {dtype}"):
        run.step(g)
    run.policy.nonfinite = "skip"
    assert_same((run.step(g), run.holder.t), (x, 0))
    run.policy.nonfinite = "raise"


@pytest.mark.parametrize("resume", [lambda run: run, lambda run: pickle.loads(pickle.dumps(run))])
def test_momentum_cannot_carry_a_parameter_out_of_range(way, resume):
    run = way.start(ao.SGD(lr=1, momentum=0.9), np.float32(2e38))
    before = run.step(np.float32(-1e38))
    run.holder = resume(run.holder)
    with pytest.raises(ao.NonFiniteError, match="overflows float32"):
        run.step(np.float32(0))
    assert_same(run.params, before)


def test_nor_can_a_users_rule(way):
    def rule(x, g, state: State, t, *, lr):
        return 1e10 * x, state

    run = way.start(policy_for(rule), np.float32(1))
    before = [run.step(np.float32(1)) for _ in range(3)][-1]
    with pytest.raises(ao.NonFiniteError, match=r"params reaches 1e\+30, .* overflows float32"):
        run.step(np.float32(1))
    assert_same(run.params, before)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_mask_of_infinities_is_no_overflow(way, dtype):
    way.skip_without_16_bits()
    x = {"half": np.zeros(1, "f2"), "mask": np.array([-np.inf, 0], dtype)}
    run = way.start(ao.SGD(lr=1, weight_decay=0.1, groups={"mask": {"weight_decay": 0}}), x)
    for size in (1, 300, 1, 1):  # the large one has every later step looked at in full
        run.step({"half": np.full(1, size, "f2"), "mask": np.array([0, 1], dtype)})
    assert run.params["mask"].tolist() == [-np.inf, -4]
