"""`ao.noise`, and SGLD, against the distributions that they should have."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from scipy import stats

import arrayopt as ao
from arrayopt.testing import bare_trajectory

from ..policies import both_floats, random_run
from ..ways import FUSED, assert_close, assert_same

SIZE = 50_000
LIMIT = 5 / SIZE**0.5
"""Five standard errors of a correlation."""


class Draws(NamedTuple):
    first: ao.Array
    second: ao.Array


def draw(x, g, state: Draws, t, *, lr, seed):
    return 0 * g, Draws(ao.noise(x), ao.noise(x))


@dataclass(kw_only=True)
class Draw(ao.Policy):
    lr: ao.Rate = 1.0
    seed: int = 0

    rule = staticmethod(draw)


@pytest.fixture(scope="module", params=["float32", "float64"])
def streams(request):
    """A row for each seed, step, leaf and call."""
    rows, x = [], {path: np.zeros(SIZE, request.param) for path in ("w0", "w1", "0w")}
    for seed in (0, 1, 2**40):
        run = FUSED.start(Draw(seed=seed), x)
        for _ in range(4):
            run.step(x)
            rows += [each for path in x for each in run.state(path).values()]
    return np.array(rows, float)


def test_noise_is_standard_normal(streams):
    assert stats.kstest(streams.ravel(), "norm").pvalue > 1e-3
    assert stats.kstest(stats.kstest(streams, "norm", axis=1).pvalue, "uniform").pvalue > 1e-3
    for reach in (3, 4):
        tail = stats.binomtest(np.sum(abs(streams) > reach), streams.size, 2 * stats.norm.sf(reach))
        assert tail.pvalue > 1e-3


@pytest.mark.parametrize("power", [1, 2])
def test_seeds_steps_leaves_and_calls_are_independent(streams, power):
    assert abs(np.corrcoef(streams**power) - np.eye(len(streams))).max() < LIMIT


def test_no_stream_is_a_shifted_copy_of_itself_or_of_another(streams):
    spectra = np.fft.rfft(streams[:8])
    for (i, a), (j, b) in itertools.combinations_with_replacement(enumerate(spectra), 2):
        assert abs(np.fft.irfft(a * b.conj())[i == j :]).max() / SIZE < 1.2 * LIMIT


@both_floats
def test_every_way_and_order_in_memory_gives_the_same_noise(way, dtype):
    x, grads = random_run(0, [(), (0, 2), (5, 7), (3, 1001)], 3, dtype)
    policy = ao.SGLD(lr=0.5, seed=3, groups={"2": {"temperature": 2}})
    grads[1][2] = None
    found = way.trajectory(policy, [leaf.copy(order="F") for leaf in x], grads)
    assert_close(found, FUSED.trajectory(policy, x, grads), 0, 40 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_direct_call_has_the_noise_of_a_lone_array(way, dtype):
    [x], grads = random_run(0, [(3, 2)], 3, dtype)
    grads, policy = [g for [g] in grads], ao.SGLD(lr=0.1, seed=7)
    assert_close(way.trajectory(policy, x, grads), list(bare_trajectory(policy, x, grads)))


@pytest.mark.parametrize(
    "options",
    [{}, {"lr_scale": 3}, {"lr_scale": np.array([0.5, 2])}, {"x_scale": 2}, {"accumulate": 2}],
    ids=str,
)
def test_sgld_samples_a_gaussian_at_its_temperature(options):
    mean, curvature, lr, temperature = np.array([1, -2]), np.array([4, 1]), 0.05, 3
    x = np.zeros((SIZE, 2))
    opt = ao.Optimizer(ao.SGLD(lr=lr, temperature=temperature, **options))
    while opt.t < 100:
        opt.step(x, curvature * (x - mean))
    rate = lr * options.get("lr_scale", 1) * options.get("x_scale", 1) ** 2
    variance = temperature / curvature / (1 - rate * curvature / 2)  # exact for Euler's steps
    assert_close((x.mean(axis=0) - mean) / variance**0.5, np.zeros(2), 0, LIMIT)
    assert_close(x.var(axis=0), variance, 2**0.5 * LIMIT)


def test_a_zero_lr_scale_holds_its_element(way):
    x = way.start(ao.SGLD(lr_scale=np.array([0, 1])), np.zeros(2)).step(np.zeros(2))
    assert (x == 0).tolist() == [True, False]


def test_rows_without_a_gradient_still_get_noise():
    g = np.eye(4, 2)
    sparse = ao.Optimizer(ao.SGLD()).step(np.zeros((4, 2)), ao.Rows([0, 1], g[:2]))
    assert_same(sparse, ao.Optimizer(ao.SGLD()).step(np.zeros((4, 2)), g))


@pytest.mark.parametrize("policy", [ao.SGLD(seed=5), ao.Lookahead(ao.SGLD(), 2)], ids=repr)
def test_a_chain_resumes_exactly_from_a_file(policy, tmp_path):
    x, grads = random_run(0, [(4,), (3,)], 4, "f2")
    expected, opt = FUSED.trajectory(policy, x, grads)[-1], ao.Optimizer(policy)
    for g in grads:
        ao.save(tmp_path / "run", opt)
        opt, _ = ao.load(tmp_path / "run")
        opt.step(x, g)
    assert_same(x, expected)


def test_noise_names_what_it_needs():
    def unseeded(x, g, state: Draws, t, *, lr):
        return ao.noise(x), state

    @dataclass(kw_only=True)
    class Unseeded(Draw):
        rule = staticmethod(unseeded)

    with pytest.raises(TypeError, match="takes the keyword seed"):
        ao.Optimizer(Unseeded()).step(np.zeros(2), np.zeros(2))
    with pytest.raises(TypeError, match="@update_rule"):
        draw(np.zeros(2), np.zeros(2), None, 1, lr=1, seed=0)
