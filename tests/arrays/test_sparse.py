"""Row-sparse gradients, and Dask."""

import importlib
import sys

import numpy as np
import pytest
import scipy.sparse

import arrayopt as ao

from ..policies import PER_ARRAY_RULES, every_policy, name_of, random_run
from ..ways import FUSED, assert_close, assert_same

DENSE_RULES = PER_ARRAY_RULES | {
    "FIRE",
    *("YellowFin", "RumaleYellowFin", "SWATS", "WNGrad", "DoG", "Prodigy", "ScheduleFreeAdamW"),
}


LATE_YOGI = ao.Yogi(beta1=0, beta2=0, initial_accumulator_value=9)  # no bias correction


def step_rows(run, indices, values, beside=None):
    rows = ao.Rows(*run.way.arrays([np.array(indices, int), values]))
    run.step_live(rows if beside is None else [rows, run.way.arrays(beside)])
    return run.params


@every_policy
def test_touching_every_row_is_the_dense_step(way, make):
    policy = make(weight_decay=0.1, clip_norm=2, lr_scale=np.array([1, 0.5, 2]), bounds=(-1, None))
    x, grads = random_run(0, [(5, 2, 3), (3,)], 4)
    run, dense, order = way.start(policy, x), FUSED.start(policy, x), [3, 0, 4, 1, 2]
    for g in grads:
        assert_close(step_rows(run, order, g[0][order], g[1]), dense.step(g))


@every_policy
def test_other_rows_rest_unless_the_rule_needs_them(way, make):
    [x], grads = random_run(0, [(6, 3)], 3)
    run, dense = way.start(make(weight_decay=0.1), x), FUSED.start(make(weight_decay=0.1), x)
    for [g], touched in zip(grads, [[0, 1], [1, 4], [5]], strict=True):
        rest = np.setdiff1d(range(6), touched)
        g[rest] = 0
        before = [run.params, *(run.state().values() if run.holder.t else ())]
        after = [step_rows(run, touched, g[touched]), *run.state().values()]
        if name_of(make) in DENSE_RULES:
            assert_close(after[0], dense.step(g))
            continue
        assert (after[0] != before[0])[touched].any()
        for old, new in zip(before, after, strict=False):
            assert_same(new[rest], old[rest])


@pytest.mark.parametrize(
    "policy",
    [ao.Adagrad(initial_accumulator_value=2), ao.Rprop(), LATE_YOGI],
    ids=repr,
)  # fmt: skip
def test_a_row_that_is_touched_late_starts_as_it_would_have_at_first(policy):
    run = FUSED.start(policy, np.zeros((2, 1)))
    step_rows(run, [0], np.ones((1, 1)))
    assert_close(*step_rows(run, [1], np.ones((1, 1))))


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128"])
@pytest.mark.parametrize("order", "CF")
def test_duplicates_are_summed(way, dtype, order):
    if dtype == "float16":
        way.skip_without_16_bits()
    rng, expected = np.random.default_rng(0), np.zeros((9, 19), dtype, order)
    run = way.start(ao.SGD(lr=1), expected)
    for shape in [(40,), (0,), (2, 3), (1,)]:
        indices, values = rng.zipf(1.7, shape) % 9, rng.integers(-3, 4, (*shape, 19)).astype(dtype)
        np.subtract.at(expected, indices, values)
        assert_same(step_rows(run, indices, values), expected)


@pytest.mark.parametrize("backend", [None, "array-api"])
@pytest.mark.parametrize("project", [None, np.negative])
def test_compute_step_and_a_change_between_sparse_and_dense(backend, project):
    policy = ao.SGD(lr=1, momentum=0.5, project=project)
    x, opt, stepped = (
        np.ones(3),
        ao.Optimizer(policy, backend=backend),
        FUSED.start(policy, np.ones(3)),
    )
    for g in ([1.0, 1, 1], ao.Rows([1], [2]), [1.0, 1, 1], ao.Rows([2], [2])):
        x += opt.compute_step(x, g)
        stepped.step_live(g)
        assert_close(x, stepped.params)
    if not project:
        assert x.tolist() == [-1.5, -4.75, -4.25]


@pytest.mark.parametrize("kind", ["coo_array", "csr_matrix", "csc_array", "lil_matrix"])
def test_scipy_matrices_are_their_rows(kind):
    entries = scipy.sparse.coo_array(([1.0, 2, 4], ([3, 1, 3], [0, 1, 0])), (5, 2))
    ours, expected = (FUSED.start(ao.Adam(weight_decay=0.1), np.ones((5, 2))) for _ in range(2))
    ours.step_live(getattr(scipy.sparse, kind)(entries))
    assert_same(ours.params, step_rows(expected, [1, 3], np.array([[0.0, 2], [5, 0]])))
    with pytest.raises(ValueError, match=r"grads has shape \(2, 5\)"):
        ours.step_live(entries.T)


@pytest.mark.parametrize(
    ("indices", "values", "message"),
    [
        ([0, 4], np.ones((2, 2)), "index 4, but params has 4 rows"),
        ([-1], np.ones((1, 2)), "index -1"),
        (np.array([2**64 - 1], "u8"), np.ones((1, 2)), "index 18446744073709551615"),
        ([0.5], np.ones((1, 2)), "must be integers"),
        ([True], np.ones((1, 2)), "must be integers"),
        ([0, 1], np.ones((1, 2)), r"shape \(1, 2\), but must have \(2, 2\)"),
        ([0], np.ones((1, 2), complex), "dtype complex128"),
        ([0, 1], np.array([[1, 1], [1, np.nan]]), "holds NaN"),
    ],
)
def test_bad_rows_change_nothing(way, indices, values, message):
    run = way.start(ao.Adam(), np.zeros((4, 2)))
    for _ in range(2):
        before = run.params
        with pytest.raises((TypeError, ValueError, ao.NonFiniteError), match=message):
            run.step_live(ao.Rows(indices, way.arrays(values)))
        assert_same(run.params, before)
        step_rows(run, [1], np.ones((1, 2)))


@pytest.mark.frameworks
def test_adagrad_matches_torchs_sparse_adagrad():
    torch, rng = importlib.import_module("torch"), np.random.default_rng(0)
    settings = {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.3}
    x = rng.standard_normal((20, 3))
    tensor, run = torch.tensor(x), FUSED.start(ao.Adagrad(**settings), x)
    theirs = torch.optim.Adagrad([tensor], **settings)
    with torch.sparse.check_sparse_tensor_invariants():
        for _ in range(10):
            indices, values = rng.integers(20, size=8), rng.standard_normal((8, 3))
            tensor.grad = torch.sparse_coo_tensor(indices[None], values, x.shape)
            theirs.step()
            assert_close(step_rows(run, indices, values), tensor.numpy())


@pytest.mark.parametrize("policy", [ao.Adam(), ao.YellowFin()], ids=repr)
def test_empty_lists_are_a_gradient_with_no_rows(way, policy):
    run = way.start(policy, np.ones((3, 2)))
    run.step_live(ao.Rows([], []))
    assert_close((run.params, run.holder.t), (1, 1))


@pytest.mark.parametrize("policy", [ao.Adadelta(), ao.YellowFin(), ao.LAMB()], ids=repr)
def test_dask_runs_through_update_with_a_graph_that_does_not_grow(policy, monkeypatch):
    with monkeypatch.context() as patch:
        for name in ("cupy", "cupyx"):  # Dask would load the real one, which other tests emulate
            patch.setitem(sys.modules, name, None)
        da = importlib.import_module("dask.array")
    x = da.from_array(np.arange(8.0), chunks=4)
    state, run, tasks = ao.init(policy, x), FUSED.start(policy, np.arange(8.0)), []
    for _ in range(6):
        x, state = ao.update(policy, x, 2 * (x - 1), state)
        run.step(2 * (run.params - 1))
        tasks.append(sum(len(array.dask) for array in (x, *state[""])))
    assert x.chunks == ((4, 4),)
    assert_close(x.compute(), run.params)
    assert tasks[-1] == tasks[1]
    with pytest.raises(ValueError, match=r"arrayopt\.update"):
        ao.Optimizer(policy).step(x, x)
