"""The loop, its callbacks and its diagnostics."""

import itertools
import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from scipy.optimize import rosen, rosen_der

import arrayopt as ao

from ..ways import assert_close, assert_same

matplotlib.use("agg")


def bowl(x):
    return np.sum((x - 1) ** 2), 2 * (x - 1)


rng = np.random.default_rng(0)
X = rng.standard_normal((50, 3))
y = X @ [1, -2, 3] + 0.1 * rng.standard_normal(50)


def regression(w, X, y):
    residual = X @ w - y
    return np.mean(residual**2), 2 * X.T @ residual / len(y)


def sum_of_squares(residuals):
    def fun(x):
        # A complex step gives the Jacobian to the last digit.
        jacobian = [np.imag(residuals(*(x + 1e-30j * unit))) * 1e30 for unit in np.eye(len(x))]
        values = np.array(residuals(*x))
        return values @ values, 2 * np.array(jacobian) @ values

    return fun


def beale(a, b):
    return [c - a + a * b**k for k, c in enumerate((1.5, 2.25, 2.625), 1)]


def wood(a, b, c, d):
    pairs = [10 * (b - a * a), 1 - a, 90**0.5 * (d - c * c), 1 - c]
    return [*pairs, 10**0.5 * (b + d - 2), 0.1**0.5 * (b - d)]


CLASSICS = {
    "Rosenbrock": (lambda a, b: [10 * (b - a * a), 1 - a], [-1.2, 1], [1, 1]),
    "Beale": (beale, [1, 1], [3, 0.5]),
    "Booth": (lambda a, b: [a + 2 * b - 7, 2 * a + b - 5], [-9, -9], [1, 3]),
    "Himmelblau": (lambda a, b: [a * a + b - 11, a + b * b - 7], [1, 1], [3, 2]),
    "Wood": (wood, [-3, -1, -3, -1], [1, 1, 1, 1]),
}  # fmt: skip


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        *((name, ao.Adam(lr=ao.schedules.Cosine(0.1, 30_000))) for name in CLASSICS),
        # YellowFin stays at the saddle on Wood's way down.
        *((name, ao.YellowFin()) for name in CLASSICS if name != "Wood"),
    ],
)
def test_classic_functions(name, policy):
    residuals, start, minimum = CLASSICS[name]
    fun = sum_of_squares(residuals)
    result = ao.minimize(fun, start, policy, jac=True, gtol=1e-6, maxiter=30_000)
    assert result.success
    assert_close(result.x, np.array(minimum), atol=1e-5)
    assert result.fun == fun(result.x)[0]


def test_it_is_a_loop_over_the_optimizer_in_any_library(way):
    def fun(p):
        return way.xp.sum(p["w"] * p["w"]) + p["b"] * p["b"], {"w": 2 * p["w"], "b": 2 * p["b"]}

    start = {"w": np.array([1.0, 2]), "b": 3.0}
    x0, run = way.arrays(start), way.start(ao.Adam(), start)
    result = ao.minimize(fun, x0, jac=True, maxiter=5)
    for _ in range(5):
        run.step_live(fun(run.live)[1])
    assert_close(way.numpy(result.x), run.params)
    assert_same(way.numpy(x0), start)
    assert (result.nit, result.nfev, result.success, result.history["loss"][0]) == (5, 6, True, 14)


def test_forms_of_the_function_and_the_start():
    policy = ao.SGD(lr=0.25)
    for x0 in ([3, 5], (3.0, 5), np.array([3, 5])):
        assert_same(ao.minimize(bowl, x0, policy, jac=True, maxiter=1).x, np.array([2.0, 3]))
    result = ao.minimize(None, [0], policy, jac=lambda x, a: x - a, args=4, maxiter=1)
    assert (result.x, result.fun) == (1, None)
    assert ao.minimize(lambda x: x**2, [3], jac=lambda x: 2 * x, maxiter=0).fun == 9
    assert ao.minimize(bowl, [0], jac=True).nit == 10_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"jac": None}, "gives no gradient"),
        ({"jac": "2-point"}, "gives no gradient"),
        ({"fun": lambda x: 1.0}, r"must return \(loss, grads\)"),
        ({"fun": lambda x: (1.0, None)}, "gradient is None"),
        ({"fun": lambda x: (x, x)}, "one real number"),
        ({"fun": lambda x: (1.0, x[:1]), "gtol": 9}, r"grads has shape \(1,\)"),
        ({"x0": [np.nan]}, "x0 is not finite"),
        ({"batches": iter([])}, "batches is empty"),
        ({"maxiter": -1}, "maxiter=-1"),
        ({"callbacks": [ao.EarlyStopping]}, "not a callback"),
        ({"optimizer": ao.Adam()}, "as the policy"),
        ({"optimizer": ao.Optimizer(ao.SGD()), "policy": ao.Adam()}, "only one"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ao.minimize(**{"fun": bowl, "x0": [0, 0], "jac": True} | changes)


@pytest.mark.parametrize(
    ("options", "minimum"),
    [
        ({"bounds": (None, np.array([0.5, 2]))}, [0.5, 1]),
        ({"bounds": (3, None)}, [3, 3]),
        ({"project": lambda x: x / np.linalg.norm(x)}, [0.5**0.5] * 2),
        ({"lr_scale": [0, 1]}, [0, 1]),
        ({"weight_decay": 2}, [0.5, 0.5]),
        ({"maximize": True, "bounds": (-2, 2)}, [-2, -2]),
    ],
)
def test_gtol_tests_the_projected_gradient(options, minimum):
    result = ao.minimize(bowl, [0, 0.1], ao.SGD(lr=0.1, **options), jac=True, gtol=1e-9)
    assert result.success
    assert result.nit < 1000
    assert_close(result.x, np.array(minimum), atol=1e-8)


def test_an_unmet_gtol_is_no_success():
    result = ao.minimize(bowl, [0], jac=True, gtol=1e-9, maxiter=3)
    assert (result.success, result.status) == (False, ao.Status.NOT_CONVERGED)


@pytest.mark.parametrize(
    ("fun", "jac", "x0", "policy"),
    [
        (rosen, rosen_der, [-1.2, 1], ao.SGD(lr=1)),
        (None, rosen_der, [-1.2, 1], ao.SGD(lr=1)),
        (None, rosen_der, [-1.2, 1], ao.SGD(lr=1, nonfinite="propagate")),
        (rosen, rosen_der, [-1.2, 1], ao.SGD(lr=1, nonfinite="skip")),
        (lambda x: -x[0], lambda x: [-1], np.zeros(1, "f2"), ao.SGD(lr=500)),
    ],
)
def test_divergence_gives_finite_parameters_and_says_so(fun, jac, x0, policy):
    with np.errstate(all="ignore"):
        result = ao.minimize(fun, x0, policy, jac=jac, maxiter=300)
        np.testing.assert_equal(result.fun, fun and fun(result.x))
    assert np.isfinite(result.x).all()
    assert (result.success, result.status) == (False, ao.Status.DIVERGED)
    assert "lower lr" in result.message


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("interrupt", [press_ctrl_c, raise_interrupt])
@pytest.mark.parametrize("where", ["fun", "step"])
def test_an_interrupted_run_resumes_to_the_same_result(interrupt, where):
    calls = itertools.count()

    def maybe_interrupt(place):
        if place == where and next(calls) == 9:
            interrupt()

    def fun(*arguments):
        maybe_interrupt("fun")
        return regression(*arguments)

    def run(x, **options):
        batches = ao.minibatches(X, y, batch_size=8, epochs=4, rng=3)
        return ao.minimize(fun, x, jac=True, batches=batches, **options)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    policy = ao.YellowFin(lr=lambda t: maybe_interrupt("step") or 1.0, accumulate=2)
    first = run(np.zeros(3), policy=policy)
    assert (first.status, first.success) == (ao.Status.INTERRUPTED, False)
    resumed, straight = run(first.x, optimizer=first.optimizer), run(np.zeros(3), policy=policy)
    assert_same((resumed.x, first.nit + resumed.nit), (straight.x, 28))
    assert run(resumed.x, optimizer=resumed.optimizer).nit == 28
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_it_runs_outside_the_main_thread():
    with ThreadPoolExecutor() as executor:
        assert executor.submit(ao.minimize, bowl, [0], jac=True, maxiter=2).result().nit == 2


def test_callbacks_see_a_loss_and_gradient_that_belong_to_x():
    seen = []

    def watch(run):
        assert_same((run.loss, run.grad), bowl(run.x))
        seen.append((run.step, run.epoch, run.optimizer.t))
        return run.step == 3

    batches = ao.minibatches(np.zeros(4), batch_size=2)
    result = ao.minimize(lambda x, _: bowl(x), [0], jac=True, batches=batches, callbacks=[watch])
    assert seen == [(1, 0, 1), (2, 1, 2), (3, 1, 3)]
    assert (result.nit, result.status, result.message) == (3, 2, "Stopped by watch at step 3.")


def test_early_stopping_restores_the_best_and_starts_afresh_each_run():
    stop = ao.EarlyStopping(lambda x: abs(x[0] - 0.3), patience=4)
    for _ in range(2):
        result = ao.minimize(lambda x: (-x[0], [-1]), [0], ao.SGD(lr=0.1), jac=True, callbacks=stop)
        assert_close((result.x, result.fun, result.nit), (0.3, -0.3, 7))


def test_early_stopping_on_the_mean_loss_of_an_epoch():
    batches, stop = ao.minibatches(X, y, batch_size=10, epochs=999), ao.EarlyStopping(tol=1e-3)
    result = ao.minimize(
        regression, [0] * 3, ao.Adam(lr=0.1), jac=True, batches=batches, callbacks=stop
    )
    assert result.success
    assert result.nit % 5 == 0
    assert result.nit < 500
    assert_close(result.x, np.array([1, -2, 3]), atol=0.1)


def test_reduce_on_plateau_lowers_every_rate():
    policy = ao.Lookahead(ao.SGD(lr=1, groups={"a": {"lr": 4}, "b": ao.Adam(lr=8)}))
    reduce, x0 = ao.ReduceOnPlateau(factor=0.5, patience=2, min_lr=0.3), dict.fromkeys("abc", 0.0)
    result = ao.minimize(lambda x: (1.0, x), x0, policy, jac=True, maxiter=6, callbacks=reduce)
    assert result.history["lr"].tolist() == [1, 1, 1, 0.5, 0.5, 0.3]
    assert result.optimizer.policy.policy.groups == {"a": {"lr": 1}, "b": ao.Adam(lr=2)}
    assert policy.policy.lr == 1
    with pytest.raises(ValueError, match="is a schedule"):
        ao.minimize(bowl, [0], ao.SGD(lr=ao.schedules.Constant(1)), jac=True, callbacks=reduce)


def test_time_limit(monkeypatch):
    monkeypatch.setattr("arrayopt.driver.callbacks.time.monotonic", itertools.count().__next__)
    assert ao.minimize(bowl, [0], jac=True, callbacks=ao.TimeLimit(4)).nit == 4


def test_a_crashed_run_resumes_from_its_checkpoint(tmp_path):
    def run(x, *more, **options):
        callbacks = [ao.Checkpoint(tmp_path / "run", every=3), *more]
        batches = ao.minibatches(X, y, epochs=5)
        return ao.minimize(regression, x, jac=True, batches=batches, callbacks=callbacks, **options)

    with pytest.raises(ZeroDivisionError):
        run([0] * 3, lambda run: 1 / (run.step - 8))
    opt, x = ao.load(tmp_path / "run")
    assert opt.t == 6
    assert_same(run(x, optimizer=opt).x, run([0] * 3).x)
    assert ao.load(tmp_path / "run")[0].t == 10


def test_progress_shows_loss_rate_and_time_left(capsys):
    ao.minimize(bowl, [0], ao.SGD(lr=0.25), jac=True, maxiter=2, progress=True)
    assert re.search(r"2/2 \[[\d:]+<00:00.*loss=0.0625, lr=0.25", capsys.readouterr().err)


def test_a_result_prints_pickles_and_plots():
    result = ao.minimize(bowl, np.zeros(1000), ao.YellowFin(), jac=True, maxiter=50)
    result = pickle.loads(pickle.dumps(result))
    assert repr(result).startswith("  message: Took 50 steps.\n  success: True")
    assert len(repr(result)) < 400
    assert {values.shape for values in result.history.values()} == {(50,)}
    figure = result.plot()
    assert [a.get_title() for a in figure.axes] == [
        "loss",
        "gradient norm",
        "tuned rate",
        "momentum",
    ]
    assert_same(figure.axes[3].lines[0].get_ydata(), result.history["momentum"])
    pyplot.close(figure)


def test_find_lr_suggests_a_rate_that_trains():
    batches = ao.minibatches(100 * X, y, batch_size=10, epochs=1)
    found = ao.find_lr(regression, [0] * 3, ao.SGD(), jac=True, batches=batches, low=1e-9)
    assert 1e-6 < found.lr < 1e-4  # descent is stable below about 1e-4
    figure = found.plot()
    assert figure.axes[0].get_xscale() == "log"
    pyplot.close(figure)
    with pytest.raises(ValueError, match="fell at no rate"):
        ao.find_lr(lambda x: (x[0], [-1]), [1], jac=True)


def mixed_loss(p):
    return np.sum(np.abs(p["z"] - 1j) ** 2) + np.sum(np.sin(p["w"])) + 1e3


def mixed_gradient(p):
    return {"z": 2 * (p["z"] - 1j), "w": np.cos(p["w"]), "unused": np.zeros(1)}


@pytest.mark.parametrize(
    ("path", "spoil", "message"),
    [
        ("z", np.conj, "is conjugated "),
        ("z", lambda g: g / 2, "is half"),
        ("w", np.negative, "has the wrong sign"),
        ("w", lambda g: np.r_[g[:-1], 0], "is wrong"),
        ("w", lambda g: g * np.nan, "is wrong"),
        ("w", np.zeros_like, "is wrong"),
        ("unused", np.ones_like, "is wrong"),
    ],
)
def test_check_gradient_names_the_leaf(path, spoil, message):
    x = {"z": np.array([1 + 2j, 3j], "c8"), "w": np.linspace(0, 1, 500, dtype="f4"), "unused": [0]}
    assert ao.check_gradient(mixed_loss, mixed_gradient, x) < 1e-4

    def spoilt(p):
        return mixed_loss(p), mixed_gradient(p) | {path: spoil(mixed_gradient(p)[path])}

    with pytest.raises(ValueError, match=rf"^grads\['{path}'\] {message}[^;]*$"):
        ao.check_gradient(spoilt, True, x)


def test_gtol_stops_at_the_first_step_at_which_every_entry_is_small():
    """Each entry is in turn the largest, and the last to become small is the least at first."""
    sizes = {"a": np.array([[100.0, 1], [0.1, 10]]), "b": np.array([0.01])}
    shrinks = {"a": np.array([[0.1, 0.7], [0.8, 0.5]]), "b": np.array([0.9])}
    result = ao.minimize(
        None, sizes, ao.SGD(lr=1), jac=lambda x: {k: (1 - shrinks[k]) * x[k] for k in x}, gtol=1e-6
    )
    assert result.nit == np.ceil(np.log(1e-6 / 0.001) / np.log(0.9))
