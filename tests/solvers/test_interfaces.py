"""The solvers through each way in, on each kind of array, and across an interruption."""

import itertools
import pickle
import signal

import numpy as np
import optree
import pytest
import scipy.optimize
from sklearn import neural_network
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

import arrayopt as ao
from arrayopt.estimators import MLPClassifier, MLPRegressor

from ..cuda_emulation import fake_cupy
from ..ways import EMULATED, assert_close, assert_same
from .problems import LEAST_SQUARES, A, b, both_solvers, least_squares, rosenbrock, solve

OPTIONS = [{}, {"bounds": (-0.3, np.full(12, 0.4)), "l1": 2, "weight_decay": 1, "x_scale": "x0"}]
START = np.linspace(0.3, 0.1, 12)


def on(way, dtype="float64"):
    """Least squares for a tree of two leaves, in the way's own arithmetic."""
    first, second, target = way.arrays([each.astype(dtype) for each in (A[:, :8], A[:, 8:], b)])

    def fun(p):
        residual = first @ way.xp.reshape(p["w"], (-1,)) + second @ p["v"] - target
        grads = {"w": way.xp.reshape(residual @ first, (2, 4)), "v": residual @ second}
        return residual @ residual / 2, grads

    return fun, way.arrays({"w": np.zeros((2, 4), dtype, order="F"), "v": np.zeros(4, dtype)})


@both_solvers
@pytest.mark.parametrize(("dtype", "options"), [("f4", {}), ("f8", {"bounds": (-0.3, 1), "l1": 9})])
def test_every_library_keeps_its_arrays_and_their_dtype(way, solver, dtype, options):
    expected, (fun, x) = solve(least_squares, np.zeros(12), solver(**options)).x, on(way, dtype)
    opt = way.optimizer(solver(**options))
    if way.interface == "step":
        result = ao.minimize(fun, x, jac=True, optimizer=opt, maxiter=5)
        x = result.x
    while not opt.ending:
        x = getattr(opt, way.interface)(x, fun)
    assert opt.ending.has_converged
    assert type(x["v"]) is type(way.arrays(np.zeros(1)))
    found = np.concatenate([way.numpy(x[key]).ravel() for key in "wv"])
    assert found.dtype == dtype
    assert_close(found, expected, 0, 1e-4 if dtype == "f4" else 1e-6)


@both_solvers
def test_leaves_of_mixed_dtypes_and_none_or_sparse_gradients(solver):
    targets = {"half": [0.5, -3], "single": [[0.1]], "z": [1 + 2j], "rows": [[0], [4]], "idle": 7}
    dtypes = {"half": "f2", "single": "f4", "z": "c8", "rows": "f8", "idle": "f8"}
    targets = {key: np.array(each, dtypes[key]) for key, each in targets.items()}

    def fun(p):
        assert {key: x.dtype for key, x in p.items()} == dtypes
        gaps = {key: (p[key] - targets[key].astype(complex)) for key in p.keys() - {"idle"}}
        grads = {key: gap if key == "z" else gap.real for key, gap in gaps.items()}
        grads |= {"idle": None, "rows": ao.Rows([1], grads["rows"][1:])}
        return sum(np.sum(abs(gap) ** 2) for gap in gaps.values()) / 2, grads

    result = solve(fun, optree.tree_map(np.zeros_like, targets) | {"idle": 7.0}, solver())
    assert result.success
    assert_close(result.x, targets, 0, 0.01)


@both_solvers
@pytest.mark.parametrize("options", OPTIONS)
def test_steps_equal_minimize_whatever_the_function_does_to_its_arrays(solver, options):
    buffer, calls = np.empty(12), itertools.count()

    def careless(x):
        loss, buffer[:] = least_squares(x)
        x[:] = next(calls)
        return loss, buffer

    expected = solve(least_squares, START, solver(**options))
    assert_same(solve(careless, START, solver(**options)).x, expected.x)
    opt, x, calls = ao.Optimizer(solver(**options)), START.copy(), itertools.count()
    while not opt.ending:
        assert opt.step(x, careless) is x
    assert_same((x, opt.t, opt.ending.message), (expected.x, expected.nit, expected.message))
    assert next(calls) == expected.nfev + 1  # to see that the function is still the same


@both_solvers
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("trouble", ["error", "Ctrl-C", "second Ctrl-C", "maxfev"])
def test_a_run_resumes_bit_for_bit(solver, options, trouble, tmp_path):
    def outcome(result):
        return result.x, result.fun, result.jac, result.message, result.optimizer.t

    def fun(x):
        if next(calls) == when and trouble != "maxfev":
            if trouble != "Ctrl-C":
                raise KeyError if trouble == "error" else KeyboardInterrupt
            signal.raise_signal(signal.SIGINT)
        return least_squares(x)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    unbroken = solve(least_squares, START, policy := solver(**options))
    for when in (2, 17, unbroken.nfev - 2):
        calls, checkpoint = itertools.count(), ao.Checkpoint(tmp_path / f"{when}.npz", every=99)
        try:
            limit = when if trouble == "maxfev" else None
            cut = pickle.dumps(solve(fun, START, policy, callbacks=checkpoint, maxfev=limit))
            resumed = ao.minimize(
                fun, (cut := pickle.loads(cut)).x, jac=True, optimizer=cut.optimizer
            )
            assert_same(outcome(resumed), outcome(unbroken))
        except KeyError:
            assert trouble == "error"
        restarted = solve(least_squares, START, policy, callbacks=checkpoint)
        assert_same(outcome(restarted), outcome(unbroken))
        assert_same(restarted.history, unbroken.history)
        assert restarted.nfev == unbroken.nfev or trouble == "maxfev"  # which may cut a search


@both_solvers
def test_a_saved_optimizer_goes_on_in_the_same_library_bit_for_bit(way, solver, tmp_path):
    (fun, x), opt = on(way), way.optimizer(solver(l1=1))
    for _ in range(12):
        x = opt.update(x, fun)
    ao.save(tmp_path / "run", opt, x)
    loaded, y = ao.load(tmp_path / "run")
    y = way.arrays(y)
    for _ in range(3):
        x, y = opt.update(x, fun), loaded.update(y, fun)
    assert_same((way.numpy(y), loaded.t), (way.numpy(x), 15))


@both_solvers
def test_a_failed_step_changes_nothing(solver):
    opt, x = ao.Optimizer(solver()), np.zeros(12)
    opt.step(x, least_squares)
    before = x.copy()
    with pytest.raises(KeyError):
        opt.step(x, lambda _: {}[0])
    assert_same((x, opt.t), (before, 1))
    assert_same(opt.step(x, least_squares), solve(least_squares, x * 0, solver(), maxiter=2).x)


@both_solvers
@pytest.mark.parametrize("change", ["function", "x", "l1", "bound in place", "reset"])
def test_a_finished_run_follows_a_change(solver, change):
    opt, x = ao.Optimizer(solver(l1=1e4, bounds=(np.full(12, -9.0), None))), np.zeros(12)
    opt.policy.l1, fun, expected = 1e4 * (change == "l1"), least_squares, LEAST_SQUARES
    for is_second in (False, True):
        if is_second and change == "function":
            fun, expected = lambda x: least_squares(x - 1), expected + 1
        elif is_second and change == "bound in place":
            opt.policy.bounds[0][:], expected = 0, scipy.optimize.nnls(A, b)[0]
        elif is_second:
            opt.policy.l1, x[:] = 0, x * (change == "l1")
            change == "reset" and opt.reset("")
        opt.step(x, fun)
        while not opt.ending:
            opt.step(x, fun)
    assert_close(x, expected, 0, 1e-6)


def test_the_state_of_a_rule_is_not_taken_for_a_solvers():
    opt, x = ao.Optimizer(ao.Adam()), np.zeros(2)
    opt.step(x, x + 1)
    opt.policy = ao.LBFGS()
    with pytest.raises(ValueError, match="rule adam, not lbfgs"):
        opt.step(x, rosenbrock)
    opt.reset()
    opt.step(x, rosenbrock)
    opt.policy = ao.Adam()
    with pytest.raises(ValueError, match="rule lbfgs, not adam"):
        opt.step(x, x + 1)


@both_solvers
def test_callbacks_see_each_iterate_and_may_change_the_options(solver):
    losses = []

    def callback(run):
        losses.append(run.loss)
        assert_same((run.loss, run.grad), least_squares(run.x))
        run.x[:] = run.grad[:] = np.nan
        if run.step == 4:
            run.optimizer.policy.bounds = 0, None

    result = solve(least_squares, np.zeros(12), solver(), callbacks=callback)
    assert (result.success, len(losses)) == (True, result.nit)
    assert_close(result.x, scipy.optimize.nnls(A, b)[0], 0, 1e-6)

    stop = ao.EarlyStopping(lambda x: abs(x).sum(), patience=3)
    result = solve(least_squares, np.zeros(12), solver(), callbacks=stop)
    assert (result.status, result.fun) == (ao.Status.STOPPED, least_squares(result.x)[0])
    assert abs(result.x).sum() < abs(result.last).sum()


def test_scipy_method():
    arguments = {"jac": True, "bounds": [(None, 0.5), (0, 2)]}
    ours = scipy.optimize.minimize(
        rosenbrock, [0, 0], method=ao.scipy_method(ao.LBFGS()), **arguments
    )
    assert ours.success
    assert_close(ours.x, np.array([0.5, 0.25]), 1e-8)


def test_an_estimator_follows_scikit_learns_lbfgs_from_the_same_weights():
    settings = {"hidden_layer_sizes": 3, "activation": "tanh", "alpha": 3, "random_state": 0}
    settings |= {"tol": 1e-6, "max_iter": 2000}
    ours = MLPRegressor(optimizer=ao.LBFGS(), **settings).fit(A[:, :2], b / 5)
    theirs = neural_network.MLPRegressor(solver="lbfgs", **settings).fit(A[:, :2], b / 5)
    assert_close(ours.loss_, theirs.loss_, 1e-5)
    assert ours.n_iter_ == len(ours.loss_curve_) == ours.optimizer_.t


def test_an_estimator_warns_resumes_stops_early_and_refuses_batches():
    X, y = load_iris(return_X_y=True)
    model = MLPClassifier(5, "tanh", optimizer=ao.LBFGS(), max_iter=10, random_state=0)
    with pytest.warns(ConvergenceWarning):  # noqa: PT031
        model.set_params(warm_start=True).fit(X, y).fit(X, y)
        whole = MLPClassifier(**model.get_params(False) | {"max_iter": 20}).fit(X, y)
    assert_same((model.coefs_, model.loss_curve_), (whole.coefs_, whole.loss_curve_))
    assert (model.n_iter_, model.t_) == (10, 3000)
    model.set_params(warm_start=False, early_stopping=True, max_iter=500).fit(X, y)
    assert len(model.validation_scores_) == model.n_iter_ < 100
    with pytest.raises(TypeError, match="partial_fit needs a rule"):
        model.set_params(early_stopping=False).partial_fit(X, y)
    with pytest.raises(ValueError, match="full batch"):
        model.set_params(batch_size=10).fit(X, y)


@pytest.mark.emulated
@pytest.mark.parametrize("options", [{}, {"bounds": (-0.3, 1), "l1": 1, "weight_decay": 1}])
def test_an_lbfgs_iteration_waits_for_the_device_three_times(options):
    """Beside the wait for the loss, and for each further trial of its search."""
    (fun, x), marks = on(EMULATED), []

    def counted(p):
        marks.append(sum(kind == "wait" for kind, _ in fake_cupy.events))
        fake_cupy.events.clear()
        loss, grads = fun(p)
        return float(loss._memory), grads

    solve(counted, x, ao.LBFGS(**options), maxiter=15)
    assert max(marks[3:]) <= 3


def test_a_prox_that_works_in_place_cannot_reach_a_frozen_leaf():
    def prox(p, step):
        return {key: np.divide(x, 1 + step, out=x) for key, x in p.items()}

    def fun(p):
        return np.sum((p["a"] - p["b"]) ** 2) / 2, {"a": p["a"] - p["b"], "b": None}

    x, policy = (
        {"a": np.zeros(1), "b": np.ones(1)},
        ao.FISTA(prox=prox, groups={"b": {"frozen": True}}),
    )
    ao.Optimizer(policy).update(x, fun)
    assert_close((x["b"], solve(fun, x, policy).x), (1, {"a": 0.5, "b": 1}), 1e-7)


@both_solvers
def test_a_loop_on_the_ending_follows_a_path_of_penalties(solver):
    x, opt = np.zeros(1), ao.Optimizer(solver())
    for l1, expected in (10, 0), (1, 1.5), (3, 0.5):
        opt.policy.l1 = l1
        while not opt.ending:
            opt.step(x, lambda x: ((x[0] - 2) ** 2, 2 * x - 4))
        assert_close(x, np.array([expected]), 1e-7)
