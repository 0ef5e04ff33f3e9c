"""The arguments of minimize, its steps and its result."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot

import arrayopt as ao

from ..ways import assert_close, assert_same
from .problems import X, bowl, in_order, minimize, regression, to_rows, y

matplotlib.use("agg")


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
        *((name, ao.YellowFin()) for name in CLASSICS),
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
    result = ao.minimize(fun, x0, ao.Adam(), jac=True, maxiter=5)
    for _ in range(5):
        run.step_live(fun(run.live)[1])
    assert_close(way.numpy(result.x), run.params)
    assert_same(way.numpy(x0), start)
    assert (result.nit, result.nfev, result.success, result.history["loss"][0]) == (5, 6, False, 14)


def test_forms_of_the_function_and_the_start():
    policy = ao.SGD(lr=0.25)
    for x0 in ([1, 5], (1.0, 5), np.array([1, 5])):
        assert_same(ao.minimize(bowl, x0, policy, jac=True, maxiter=1e0).x, np.array([2.0, 4]))
    result = ao.minimize(None, [0], policy, jac=lambda x, a: x - a, args=4, maxiter=1)
    assert (result.x, result.fun) == (1, None)
    assert ao.minimize(lambda x: x**2, [3], jac=lambda x: 2 * x, maxiter=0).fun == 9
    assert ao.minimize(bowl, [100], ao.Adam(), jac=True).nit == 10_000
    for x0, shape in (([1], ()), (np.ones((1, 1)), (1,)), (1, (1,))):
        scalar = ao.minimize(None, x0, policy, jac=lambda x, s=shape: np.ones(s), maxiter=4)
        assert (scalar.x, scalar.x.shape) == (0, np.shape(x0))
    assert ao.minimize(None, [1], policy, jac=lambda x: 2 * float(x[0]), maxiter=1).x == 0.5


TIED = np.arange(3)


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
        ({"maxiter": 1.5}, "maxiter=1.5"),
        ({"maxfev": 0}, "maxfev=0"),
        ({"x0": [TIED, TIED]}, r"params\['0'\] and params\['1'\] share memory"),
        ({"x0": {"a": TIED[:2], "b": TIED[1:]}}, "share memory"),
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
        ({"bounds": (None, np.array([0.5, 4]))}, [0.5, 3]),
        ({"bounds": (4, None)}, [4, 4]),
        ({"project": lambda x: x / np.linalg.norm(x)}, [0.5**0.5] * 2),
        ({"lr_scale": [0, 1]}, [0, 3]),
        ({"weight_decay": 2}, [1.5, 1.5]),
        ({"maximize": True, "bounds": (-2, 2)}, [-2, -2]),
    ],
)
@pytest.mark.parametrize("gtol", [1e-9, None])
def test_both_tests_are_of_the_projected_gradient(options, minimum, gtol):
    result = ao.minimize(bowl, [0, 0.1], ao.SGD(lr=0.1, **options), jac=True, gtol=gtol)
    assert result.success
    assert result.nit < 1000
    assert_close(result.x, np.array(minimum), atol=1e-7)


def test_it_runs_outside_the_main_thread():
    with ThreadPoolExecutor() as executor:
        assert executor.submit(ao.minimize, bowl, [0], jac=True, maxiter=2).result().nit == 2


def test_a_result_prints_pickles_and_plots():
    result = ao.minimize(bowl, np.zeros(1000), ao.YellowFin(), jac=True, maxiter=50)
    result = pickle.loads(pickle.dumps(result))
    assert repr(result).startswith("  message: Took 50 steps, and has not converged.")
    assert len(repr(result)) < 500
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


def test_gtol_stops_at_the_first_step_at_which_every_entry_is_small():
    """Each entry is in turn the largest, and the last to become small is the least at first."""
    sizes = {"a": np.array([[100.0, 1], [0.1, 10]]), "b": np.array([0.01])}
    shrinks = {"a": np.array([[0.1, 0.7], [0.8, 0.5]]), "b": np.array([0.9])}
    result = ao.minimize(
        None, sizes, ao.SGD(lr=1), jac=lambda x: {k: (1 - shrinks[k]) * x[k] for k in x}, gtol=1e-6
    )
    assert result.nit == np.ceil(np.log(1e-6 / 0.001) / np.log(0.9))


@pytest.mark.parametrize(
    "options", [{"bounds": (1e-10, 1e-7)}, {"project": lambda x: np.clip(x, 1e-10, 1e-7)}]
)
@pytest.mark.parametrize("gtol", [1e-6, None])
def test_a_narrow_feasible_set_is_not_taken_for_convergence(options, gtol):
    def fun(x):
        return ((x[0] - 3e-9) / 1e-8) ** 2, 2e16 * (x - 3e-9)

    result = minimize(fun, [5e-8], ao.SGD(lr=2e-17, **options), gtol=gtol)
    assert result.success
    assert_close(result.x, 3e-9, 1e-6, 0)


@pytest.mark.parametrize(
    "options", [{"bounds": (0.1, None)}, {"project": lambda x: np.maximum(x, 0.1)}]
)
def test_a_start_outside_the_constraints_is_brought_inside(options):
    policy = ao.SGD(lr=0.1, **options)
    first = minimize(lambda x: (x[0] - np.log(x[0]), 1 - 1 / x), [-1], policy, maxiter=1)
    for arguments in ({"policy": policy}, {"optimizer": first.optimizer}):
        result = minimize(lambda x: (x[0] - np.log(x[0]), 1 - 1 / x), [-1], **arguments)
        assert result.success
        assert_close((result.x, result.history["loss"][0]), (1, 0.1 - np.log(0.1)), 1e-7)


def test_a_start_that_project_cannot_take_stays():
    policy = ao.SGD(lr=0.1, project=lambda x: x / np.linalg.norm(x))
    assert_close(ao.minimize(bowl, [0, 0], policy, jac=True).x, 0.5**0.5)


@pytest.mark.parametrize(
    ("rows", "batch_size", "accumulate"), [([1, 2, 3], 1, 4), ([0, 0, 0, 8], 3, 2)]
)
def test_a_short_group_or_batch_counts_by_its_rows(way, rows, batch_size, accumulate):
    def fun(x, rows):
        return to_rows(way.numpy(x), rows)[0], x - float(rows.mean())

    policy, batches = ao.SGD(lr=1, accumulate=accumulate), in_order(rows, batch_size=batch_size)
    result = minimize(fun, way.arrays(np.zeros(1)), policy, batches=batches)
    assert (result.success, result.nit, result.optimizer.t) == (True, 1, 1)
    assert_close((way.numpy(result.x), result.history["loss"]), (2, np.mean(np.square(rows)) / 2))


def test_accumulating_equals_large_batches_in_every_count():
    def run(batch_size, accumulate, **arguments):
        steps, policy = [], ao.YellowFin(accumulate=accumulate, clip_norm=3.0)
        callbacks = [ao.ReduceOnPlateau(patience=1, tol=1, every=2), lambda r: steps.append(r.step)]
        batches = ao.minibatches(X, y, batch_size=batch_size, epochs=9)
        result = minimize(
            regression, [0] * 3, policy, batches=batches, callbacks=callbacks, **arguments
        )
        return result.x, result.nit, result.history, np.array(steps)

    assert_close(run(7, 4), run(28, 1))
    assert_close(run(7, 4, maxiter=7), run(28, 1, maxiter=7))
    assert run(7, 4, maxiter=7)[1] == 7


@pytest.mark.parametrize("position", [0, 2, 4])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("container", [lambda batches: batches, list])
def test_skipped_batches_do_not_count(position, accumulate, container):
    def run(rows):
        seen, policy = [], ao.SGD(lr=0.3, nonfinite="skip", accumulate=accumulate)
        callbacks = [ao.EarlyStopping(patience=99), lambda run: seen.append((run.step, run.loss))]
        batches = container(in_order(rows, epochs=6))
        result = minimize(to_rows, [9], policy, batches=batches, callbacks=callbacks)
        assert result.success
        return result.x, result.fun, result.nit, result.history, np.array(seen)

    assert_same(run(np.insert([1.0, 2, 3, 4], position, np.nan)), run([1, 2, 3, 4]))


@pytest.mark.parametrize(
    "policy", [ao.SGD(lr=0.1, average="uniform"), ao.ScheduleFreeAdamW(lr=0.1)], ids=repr
)
def test_the_average_is_the_answer_and_what_validation_sees(way, policy):
    def fun(x):
        return bowl(way.numpy(x))[0], 2 * (x - 3)

    run, averages, seen = way.start(policy, np.zeros(2)), [], []
    for _ in range(6):
        run.step(2 * (run.params - 3))
        averages.append(run.averaged())
    reduce = ao.ReduceOnPlateau(lambda x: seen.append(way.numpy(x)) or 0.0)
    result = minimize(fun, way.arrays(np.zeros(2)), policy, maxiter=6, callbacks=reduce)
    assert_close((seen, *way.numpy((result.x, result.last))), (averages, averages[-1], run.params))
    assert_close((result.fun, way.numpy(result.jac)), bowl(averages[-1]))


@pytest.mark.parametrize("maxfev", [1, 2, 3, 4, 9, 40, 41, 42])
@pytest.mark.parametrize("options", [{}, {"average": 0.1}, {"accumulate": 3}], ids=str)
@pytest.mark.parametrize("batches", [None, in_order([3, 3], epochs=99), [()] * 99], ids=type)
@pytest.mark.parametrize("callbacks", [[], [ao.EarlyStopping(patience=99)]], ids=len)
def test_maxfev_is_never_exceeded(maxfev, options, batches, callbacks):
    calls = []

    def fun(x, *_):
        calls.append(x)
        return bowl(x)

    policy = ao.SGD(lr=0.4, **options)
    result = minimize(fun, [0], policy, maxfev=maxfev, batches=batches, callbacks=callbacks)
    assert len(calls) == result.nfev <= maxfev
    assert result.success or ("maxfev" in result.message and result.nfev >= maxfev - 2)
    assert result.fun == bowl(result.x)[0] or not calls


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": (0, 1)},
        {"project": lambda x: np.clip(x, 0, 1)},
        {"bounds": (0, 1), "lr_scale": 3},
    ],
    ids=["bounds", "project", "scaled"],
)
@pytest.mark.parametrize("gtol", [None, 1e-9])
@pytest.mark.parametrize("make", [ao.ScheduleFreeAdamW, partial(ao.SGD, average=0.9)])
def test_an_average_converges_onto_an_active_constraint(make, options, gtol):
    def fun(x):
        return np.sum((x - [-1, 0.25, 3]) ** 2), 2 * (x - [-1, 0.25, 3])

    result = minimize(fun, [0.5] * 3, make(lr=0.1, **options), gtol=gtol, maxiter=3000)
    assert result.success
    assert_close(result.x, np.array([0, 0.25, 1]), atol=1e-7)


def test_under_accumulate_every_batch_of_a_step_must_meet_gtol():
    Z = np.array([[0.0, 0], [1, 0], [0, 1], [0, 0]])
    batches, policy = in_order(Z, Z @ [1, -2], epochs=500), ao.SGD(lr=0.5, accumulate=4)
    result = minimize(regression, [0, 0], policy, batches=batches, gtol=1e-6)
    assert (result.success, result.nit < 100) == (True, True)
    assert_close(result.x, np.array([1, -2]), atol=1e-6)
