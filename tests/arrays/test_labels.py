"""Labelled arrays and subclasses keep their type, and their labels and units count."""

import copy
import io

import dateutil.tz
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy import units as u

import arrayopt as ao

from ..ways import assert_close, assert_same

VALUES = np.array([[1.0, 2], [3, 4]])


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.tag = getattr(source, "tag", "mine")


KINDS = {
    "Series": lambda a: pd.Series(a[0], ["a", "b"], name="s"),
    "DataFrame": lambda a: pd.DataFrame(a, ["a", "b"], ["c", "d"]),
    "DataArray": lambda a: xr.DataArray(a.copy(), {"x": [5, 6], "y": [7, 8]}, attrs={"k": 1}),
    "0-d DataArray": lambda a: xr.DataArray(a[0, 0], name="z"),
    "Quantity": lambda a: a * u.km,
    "matrix": lambda a: a.copy().view(np.matrix),
    "subclass": lambda a: a.copy().view(Tagged),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def dress(x):
    names = "index", "columns", "name", "dims", "attrs", "unit", "tag", "dtype"
    return type(x), [repr(getattr(x, name, None)) for name in names]


@every_kind
@pytest.mark.parametrize("backend", [None, "array-api"])
def test_each_way_to_step_keeps_the_type_and_gives_the_plain_numbers(make, backend):
    policy = ao.Padam(lr=0.1, average=0.5, bounds=(0.9, None))
    x, plain, expected = make(VALUES), ao.Optimizer(policy), np.array(make(VALUES))
    in_place, new = copy.deepcopy(x), x
    steppers = [ao.Optimizer(policy, backend=backend) for _ in range(2)]
    for factor in (1, -3, 2):
        plain.step(expected, np.array(g := make(factor * VALUES)))
        assert steppers[0].step(in_place, g) is in_place
        new = steppers[1].update({"x": new, "name": "fit"}, {"x": g})["x"]
    for found in (in_place, new):
        assert dress(found) == dress(x)
        assert_close(np.asarray(found), expected)
    assert_same(np.asarray(x), np.asarray(make(VALUES)))
    mean = steppers[0].averaged(in_place)
    assert dress(mean) == dress(x)
    assert_close(np.asarray(mean), plain.averaged(expected))


@every_kind
@pytest.mark.parametrize("kind", [ao.YellowFin, ao.LBFGS])
def test_minimize_gives_the_type_to_the_function_and_back(make, kind, tmp_path):
    x0, target = make(VALUES), make(-VALUES)

    def fun(x):
        assert dress(x) == dress(x0)
        return np.sum(np.asarray(x - target) ** 2) / 2, x - target

    def run(**arguments):
        callbacks = [ao.Checkpoint(tmp_path / "run"), lambda run: fun(run.x)]
        return ao.minimize(
            fun, x0, kind(bounds=(-3.5, 9)), jac=True, callbacks=callbacks, **arguments
        )

    run(maxiter=1)
    result = run()
    assert result.success
    assert dress(result.x) == dress(x0)
    assert_close(np.asarray(result.x), np.maximum(np.asarray(target), -3.5), 1e-6)
    assert ao.check_gradient(fun, True, x0) < 1e-6
    opt, x = ao.Optimizer(ao.LBFGS()), copy.deepcopy(x0)
    while not opt.ending:
        opt.step(x, fun)
    assert_close(np.asarray(x), np.asarray(target), 1e-6)


def through_step(x, g, **options):
    return np.asarray(x) - np.asarray(
        ao.Optimizer(ao.SGD(lr=1, **options)).step(copy.deepcopy(x), g)
    )


def through_minimize(x, g, **options):
    result = ao.minimize(lambda _: (0, g), x, ao.SGD(lr=1, **options), jac=True, maxiter=1)
    return np.asarray(x) - np.asarray(result.x)


def through_a_solver(x, g, **options):
    opt = ao.Optimizer(ao.LBFGS(**options))
    opt.update(x, lambda p: (0, g) if np.array_equal(p, x) else (np.nan, g))
    return opt._state.solver.at.g.reshape(x.shape)


every_route = pytest.mark.parametrize("route", [through_step, through_minimize, through_a_solver])
SERIES, FRAME, FIELD = (KINDS[name](VALUES) for name in ("Series", "DataFrame", "DataArray"))


@every_route
@pytest.mark.parametrize(
    ("x", "g", "expected"),
    [
        (SERIES, SERIES[::-1], VALUES[0]),
        (SERIES, VALUES[0, ::-1], VALUES[0, ::-1]),
        (FRAME, FRAME.iloc[::-1, ::-1], VALUES),
        (FIELD, FIELD.T, VALUES),
        (FIELD, FIELD[::-1].T, VALUES),
        (VALUES * u.km, VALUES * u.m, VALUES / 1000),
        (VALUES * u.km, VALUES / u.m, VALUES * 1000),
        (VALUES, VALUES * u.km / u.m, VALUES * 1000),
    ],
)
def test_a_gradient_is_aligned_and_converted(route, x, g, expected):
    assert_close(route(x, g), expected)


@every_route
@pytest.mark.parametrize(
    ("x", "g", "options", "words"),
    [
        (SERIES, SERIES.rename({"a": "z"}), {}, "grads has other labels than params"),
        (FRAME, FRAME.T, {}, "other labels"),
        (FIELD, FIELD.rename(x="t"), {}, "other labels"),
        (FIELD, FIELD.assign_coords(x=[0, 1]), {}, "other labels"),
        (VALUES * u.km, VALUES * u.s, {}, "grads is in s, but params is in km"),
        (VALUES, VALUES * u.s, {}, "grads is in s, but params has no unit"),
        (SERIES, SERIES, {"bounds": (SERIES[::-1], None)}, r"bounds\[0\] has other labels"),
        (VALUES * u.km, VALUES, {"bounds": (None, VALUES * u.m)}, r"bounds\[1\] is in m"),
    ],
)
def test_what_cannot_be_matched_is_refused_by_name(route, x, g, options, words):
    with pytest.raises(ValueError, match=words):
        route(x, g, **options)


def test_a_refused_step_leaves_a_series_as_it_was():
    x, opt = SERIES.copy(), ao.Optimizer(ao.Adam())
    with pytest.raises(ao.NonFiniteError):
        opt.step({"a": x, "b": np.ones(1)}, {"a": x, "b": [np.nan]})
    assert x.equals(SERIES)


def test_flush_changes_labelled_arrays_in_place_beside_a_setting():
    x, opt = {"s": SERIES * 0, "w": np.zeros(1), "p": 0.5}, ao.Optimizer(ao.SGD(lr=1, accumulate=3))
    opt.step(x, {"s": SERIES, "w": np.ones(1), "p": None})
    assert opt.flush(x) is x
    assert (x["s"].tolist(), x["w"]) == ([-1, -2], -1)


@pytest.mark.parametrize(("x", "other"), [(SERIES, SERIES[::-1]), (VALUES * u.m, VALUES * u.cm)])
def test_a_parameter_must_keep_its_order_and_its_unit(x, other):
    opt = ao.Optimizer(ao.Adam())
    opt.update(x, x)
    with pytest.raises(ValueError, match="another order or another unit"):
        opt.update(other, other)
    opt.reset("")
    assert dress(opt.update(other, other)) == dress(other)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (pd.DataFrame({"a": [1.0], "b": [1]}), "columns of several dtypes"),
        (xr.DataArray(np.ones(1) * u.m), "has a unit"),
        (xr.DataArray(np.broadcast_to(1.0, 2)), "read-only"),
        (xr.Dataset({"a": 1.0}), "not one array"),
        ([SERIES, SERIES], "share memory"),
    ],
)
def test_what_could_not_be_written_back_is_refused_before_the_step(x, words):
    opt = ao.Optimizer(ao.SGD(lr=1))
    with pytest.raises((TypeError, ValueError), match=rf"params\['x.*{words}"):
        opt.step({"x": x}, {"x": x})
    assert opt.t == 0


def saved_and_loaded(x, opt=None):
    ao.save(file := io.BytesIO(), opt or ao.Optimizer(ao.SGD()), {"x": x})
    opt, loaded = ao.load(file)
    return opt, loaded["x"]


@pytest.mark.parametrize("kind", ["Series", "DataFrame", "DataArray", "0-d DataArray", "Quantity"])
def test_a_loaded_run_keeps_its_labels_and_goes_on(kind):
    x, opt, g = KINDS[kind](VALUES), ao.Optimizer(ao.Padam()), {"x": KINDS[kind](VALUES - 2)}
    opt.step({"x": x}, g)
    resumed, loaded = saved_and_loaded(x, opt)
    assert dress(loaded) == dress(x)
    if kind in ("Series", "DataFrame", "DataArray"):
        g = {"x": g["x"][::-1]}  # which only the labels can put right
    assert_same(np.array(resumed.step({"x": loaded}, g)["x"]), np.array(opt.step({"x": x}, g)["x"]))


INDEXES = [
    pd.RangeIndex(2),
    pd.Index([0.5, np.nan], name="energy"),
    pd.Index(["a", None]),
    pd.Index([1, None], dtype="Int64"),
    pd.Index([("a", 1), 2], dtype=object, tupleize_cols=False),
    pd.date_range("2020-03-29", periods=2, tz="Europe/Paris"),
    pd.DatetimeIndex(["2020-01-01 00:00:00.000000001", None]),
    pd.period_range("2020Q1", periods=2, freq="Q"),
    pd.to_timedelta([1.5, 2], "s"),
    pd.CategoricalIndex(pd.cut([1, 5], [0, 2, 9])),
    pd.MultiIndex.from_arrays([["a", "b"], pd.interval_range(0, 2)], names=["site", "bin"]),
]


@pytest.mark.parametrize("index", INDEXES, ids=lambda index: str(index.dtype))
def test_every_kind_of_index_is_saved(index):
    frame = pd.DataFrame(VALUES, index, index)
    pd.testing.assert_frame_equal(saved_and_loaded(frame)[1], frame, check_freq=False)
    array = xr.DataArray(frame.iloc[:, 0].rename("flux"), attrs={"range": [0, 1]})
    array = array.assign_coords(run=3, weight=(array.dims, [0.1, 0.2]))
    xr.testing.assert_identical(saved_and_loaded(array)[1], array)


def test_labels_that_pandas_cannot_read_back_are_saved_as_text():
    index = pd.date_range("2020-01-01", periods=2, tz=dateutil.tz.tzoffset("site", 3600))
    loaded = saved_and_loaded(pd.Series(VALUES[0], index))[1]
    assert loaded.to_dict() == {str(time): x for time, x in zip(index, VALUES[0], strict=True)}


@pytest.mark.parametrize("unit", [u.km / u.s**2, u.ABmag, u.one, u.def_unit("widget")], ids=str)
def test_every_kind_of_unit_is_saved(unit):
    loaded = saved_and_loaded(VALUES * unit)[1]
    assert (str(loaded.unit), loaded.value.tolist()) == (str(unit), VALUES.tolist())
