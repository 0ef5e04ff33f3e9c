"""Run on every rank by test_mpi.py."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import arrayopt as ao

from ..policies import random_run
from ..tracing.test_user_rules import DIRECTIONS, stepping_by
from ..ways import FUSED, assert_close, assert_same

WORLD = MPI.COMM_WORLD
RANK, SIZE, IS_LAST = WORLD.rank, WORLD.size, WORLD.rank == WORLD.size - 1
SHAPES = [(7, 3), (1,), *[(2,)] * 70]
POLICIES = [
    ao.Adadelta(),
    ao.Padam(clip_norm=1.0, accumulate=2),
    ao.YellowFin(clip_norm=5.0, groups={"1": ao.Prodigy(d0=0.1)}),
    ao.LAMB(weight_decay=0.1),
    ao.NovoGrad(),
]


class Counting:
    """Notes the bytes of each allreduce."""

    def __init__(self):
        self.size, self.allgather, self.sizes = SIZE, WORLD.allgather, []

    def Allreduce(self, sent, summed):
        self.sizes.append(sent.nbytes)
        WORLD.Allreduce(sent, summed)


def pieces(arrays):
    """Uneven, and for the short arrays empty on some ranks."""
    return [np.array_split(array, SIZE)[RANK].copy() for array in arrays]


def resumed(opt, x, parallel):
    file = Path(sys.argv[1], f"rank{RANK}.npz")
    ao.save(file, opt, x)
    return ao.load(file, opt.policy, comm=WORLD, parallel=parallel)


def check_sharded(policy):
    x, grads = random_run(0, SHAPES, 6)
    whole, own = FUSED.start(policy, x), pieces(x)
    opt = ao.Optimizer(policy, comm=WORLD, parallel="sharded")
    for t, g in enumerate(grads):
        if t == 3:
            opt, own = resumed(opt, own, "sharded")
        assert_close(opt.step(own, pieces(g)), pieces(whole.step(g)), rtol=1e-10)
        assert_close(opt.stats, whole.holder.stats, rtol=1e-10)


def check_data_parallel(policy):
    x, grads = random_run(0, SHAPES, 6 * SIZE)
    whole, opt = FUSED.start(policy, x), ao.Optimizer(policy, comm=WORLD, parallel="data")
    for t in range(6):
        if t == 3:
            opt, x = resumed(opt, x, "data")
        each = grads[t * SIZE : (t + 1) * SIZE]
        each[-1][0] *= 0
        own = [None, *each[RANK][1:]] if IS_LAST else each[RANK]
        mean = [np.mean(leaf, axis=0) for leaf in zip(*each, strict=True)]
        assert_close(opt.step(x, own), whole.step(mean), rtol=1e-10)
        assert_same(WORLD.allgather(x), [x] * SIZE)


def check_refusals(parallel, policy):
    opt, x = ao.Optimizer(policy, comm=WORLD, parallel=parallel), {"w": np.ones(2)}
    good, read_only = {"w": np.ones(2)}, {"w": np.broadcast_to(x["w"], 2)}
    for _ in range(2):
        before, t = copy.deepcopy(x), opt.t
        for params, grads, error, message in [
            (x, {"w": np.array([1, np.nan])}, ao.NonFiniteError, r"grads\['w'\] holds NaN"),
            (x, {"w": np.ones(3)}, ValueError, r"grads\['w'\] has shape \(3,\)"),
            (x, {"w": "text"}, TypeError, r"grads\['w'\]"),
            (read_only, good, ValueError, "read-only"),
            ({"v": x["w"]}, {"v": good["w"]}, ValueError, "disagree|was not there"),
        ]:
            with pytest.raises(error, match=message):
                opt.step(*((params, grads) if IS_LAST else (x, good)))
            assert_same((x, opt.t), (before, t))
        opt.step(x, good)
    opt.policy.nonfinite, before = "skip", copy.deepcopy(x)
    opt.step(x, {"w": np.full(2, np.inf if RANK == 0 else 1)})
    assert_same((x, opt.skipped, opt.t), (before, 1, 2))


def check_weights():
    opt, x = ao.Optimizer(ao.SGD(lr=1, accumulate=3), comm=WORLD, parallel="data"), np.zeros(1)
    opt.step(x, [8 if IS_LAST else 0], weight=1 if IS_LAST else 3 / (SIZE - 1))
    opt.step(x, [np.nan], weight=0)
    opt.step(x, [7 if IS_LAST else np.nan], weight=1 if IS_LAST else 0)
    assert_close((opt.flush(x), opt.t), (-3, 1))
    means = [opt.mean_gradient(x, [RANK + k]) for k in (0, 1)]
    assert_close(means, [(SIZE - 1) / 2, (SIZE + 1) / 2])
    with pytest.raises(ValueError, match="weight=-1"):
        opt.step(x, [1], weight=-1 if IS_LAST else 1)


def check_special_cases():
    with pytest.raises(ValueError, match="starting values"):
        ao.Optimizer(ao.SGD(), comm=WORLD, parallel="data").step(np.full(1, 1.0 * RANK), [1])
    for policy in (ao.Muon(), ao.Adafactor(), ao.SOAP(), ao.SGLD()):
        with pytest.raises(ValueError, match="cannot be sharded"):
            ao.Optimizer(policy, comm=WORLD, parallel="sharded").step(
                np.ones((2, 2)), np.ones((2, 2))
            )
    # Only one rank needs the extra passes for a norm that overflows.
    opt = ao.Optimizer(ao.SGD(lr=1, clip_norm=1), comm=WORLD, parallel="sharded")
    assert_close(opt.step(np.zeros(1), [1e200 if IS_LAST else 1]), -1 if IS_LAST else 0)


def check_constraints():
    rows = ao.projections.Sphere(axis=1)
    check_sharded(ao.YellowFin(x_scale="x0", l1=0.3, groups={"0": {"project": rows}}))
    for name in ao.projections.__all__:
        policy, x = ao.SGD(project=getattr(ao.projections, name)()), np.ones((2, 2))
        with pytest.raises(ValueError, match=rf"{name}\(\) needs whole arrays"):
            ao.Optimizer(policy, comm=WORLD, parallel="sharded").step(x, x.copy())
        assert_same(x, np.ones((2, 2)))
        ao.Optimizer(policy, comm=WORLD, parallel="data").step(x, x.copy())


def check_the_documented_traffic():
    for parallel, policy, expected in [
        ("data", ao.YellowFin(), [512, 4 * 3000, 512]),
        ("sharded", ao.Adam(), [512]),
        ("sharded", ao.YellowFin(clip_norm=1), [512] * 3),
        ("sharded", ao.LAMB(), [512] * 2),
    ]:
        comm, x = Counting(), [np.ones(1000, "f4") for _ in range(3)]
        ao.Optimizer(policy, comm=comm, parallel=parallel).step(x, copy.deepcopy(x))
        assert comm.sizes == expected


if __name__ == "__main__":
    for policy in [*POLICIES, stepping_by(DIRECTIONS["norms"])]:
        check_sharded(policy)
    for policy in POLICIES:
        check_data_parallel(policy)
    for parallel in ("data", "sharded"):
        for policy in (ao.Adam(), ao.YellowFin(clip_norm=1), ao.LAMB()):
            check_refusals(parallel, policy)
    check_weights()
    check_special_cases()
    check_constraints()
    check_the_documented_traffic()
    print("finished")
