"""Dataclasses as branches, constants that pass through, a model that grows, and groups by test."""

import collections
import dataclasses
import functools
import pickle
import types
from collections.abc import Callable

import numpy as np
import pytest

import arrayopt as ao

from ..ways import assert_close, assert_same


@dataclasses.dataclass(frozen=True, slots=True)
class Layer:
    w: np.ndarray
    b: np.ndarray
    activation: Callable = np.tanh
    sizes: tuple = (2, 3)

    def __post_init__(self):
        assert self.w is None or self.w.ndim == 2


@dataclasses.dataclass
class Net:
    layers: list
    name: str = "net"
    depth: int = 1
    dropout: float = 0.5

    def __post_init__(self):
        self.note = ["derived"]


def net(way=None, fill=1.0):
    w, b = (way.arrays if way else list)([np.full((2, 3), fill), np.full(3, fill)])
    return Net([Layer(w, b)])


def settings(model):
    layer = model.layers[0]
    return (
        type(model),
        model.name,
        model.depth,
        model.dropout,
        model.note,
        layer.activation,
        layer.sizes,
    )


def to_three(model):
    [layer] = model.layers
    assert settings(model) == settings(net())
    assert type(model.dropout) is float
    loss = np.sum((layer.w - 3) ** 2) + np.sum((layer.b + 1) ** 2)
    return loss, Net([Layer(2 * layer.w - 6, 2 * layer.b + 2)], dropout=None)


@pytest.mark.parametrize("form", ["same class", "None", "dicts"])
def test_a_dataclass_steps_as_the_dict_of_its_arrays(way, form):
    policy = ao.Padam(lr=0.1, weight_decay=0.1, groups={"layers/*/b": {"lr": 0.5}})
    plain = way.start(policy, {"layers": [{"w": np.ones((2, 3)), "b": np.ones(3)}]})
    model, opt = net(way), way.optimizer(policy)
    for fill in (1.0, -2.0, 3.0):
        w, b = way.arrays([np.full((2, 3), fill), np.full(3, fill)])
        grads = {
            "same class": Net([Layer(w, b)], dropout=None),
            "None": Net([Layer(w, b, None, None)], None, None, None),
            "dicts": {"layers": [{"w": w, "b": b}], "dropout": None},
        }
        model = getattr(opt, way.interface)(model, grads[form])
        plain.step_live({"layers": [{"w": w, "b": b}]})
    assert settings(model) == settings(net())
    assert_same(
        way.numpy([model.layers[0].b, model.layers[0].w]),
        [plain.params["layers"][0][k] for k in "bw"],
    )
    assert set(opt.state) == {"dropout", "layers/0/b", "layers/0/w"}


def test_a_constant_may_change_between_steps():
    opt, x = ao.Optimizer(ao.SGD(lr=1)), {"w": np.zeros(1), "epoch": 0, "log": print}
    for _ in range(3):
        x = opt.update(x | {"epoch": x["epoch"] + 1}, {"w": np.ones(1)})
    assert x == {"w": -3, "epoch": 3, "log": print}


class Opaque:
    w = np.ones(2)


@pytest.mark.parametrize(
    ("value", "gradient", "words"),
    [
        (3, 0.5, "of type int, which cannot be trained"),
        (Opaque(), Opaque(), "of type Opaque, which cannot be trained"),
        ("name", np.ones(1), "of type str"),
        (0.5, 1.0, "is a float, which step cannot change"),
    ],
)
def test_a_gradient_for_what_cannot_move_is_refused(value, gradient, words):
    x, opt = {"w": np.zeros(1), "other": value}, ao.Optimizer(ao.SGD(lr=1))
    opt.step(x, {"w": np.ones(1), "other": None})
    with pytest.raises(TypeError, match=rf"params\['other'\].*{words}"):
        opt.step(x, {"w": np.ones(1), "other": gradient})
    assert (x["w"], opt.t) == (-1, 1)


@pytest.mark.parametrize("kind", [ao.YellowFin, ao.LBFGS, ao.FISTA])
def test_minimize_and_a_restart_keep_the_class_and_its_settings(kind, tmp_path):
    def run(**arguments):
        return ao.minimize(to_three, net(), kind(weight_decay=1), jac=True, **arguments)

    unbroken, checkpoint = run(), ao.Checkpoint(tmp_path / "run")
    run(maxiter=1, callbacks=checkpoint)
    result = pickle.loads(pickle.dumps(run(callbacks=checkpoint)))
    assert result.success
    assert settings(result.x) == settings(net())
    assert_same(result.x.layers[0].w, unbroken.x.layers[0].w)
    assert_close(result.x.layers[0].w, np.full((2, 3), 2.0), 1e-6)

    stored = ao.load(tmp_path / "run")[1]
    assert (stored["name"], stored["depth"], stored["dropout"]) == ("net", 1, 0.5)
    assert (stored["layers"][0]["activation"], stored["layers"][0]["sizes"]) == (None, (2, 3))
    assert_same(stored["layers"][0]["b"], result.x.layers[0].b)
    assert ao.check_gradient(to_three, True, net()) < 1e-6


@pytest.mark.parametrize("method", ["step", "update"])
def test_a_solver_steps_a_dataclass(method):
    model, opt = net(), ao.Optimizer(ao.LBFGS(weight_decay=1))
    while not opt.ending:
        model = getattr(opt, method)(model, to_three)
    assert_close((model.layers[0].w, model.dropout), (np.full((2, 3), 2.0), 0.5), 1e-6)


@pytest.mark.parametrize("policy", [ao.YellowFin(), ao.LBFGS()])
def test_a_float_field_that_has_a_gradient_is_a_parameter(policy):
    Line = dataclasses.make_dataclass("Line", ["slope", "degree"])
    result = ao.minimize(
        lambda p: ((p.slope - 2) ** 2, Line(2 * p.slope - 4, None)), Line(0.0, 1), policy, jac=True
    )
    assert result.x == Line(pytest.approx(2), 1)
    assert type(result.x.slope) is float


@pytest.mark.parametrize("path", ["head", "head/w"])
def test_an_added_leaf_starts_afresh_beside_the_others(way, path, tmp_path):
    policy, one = ao.Padam(lr=0.1), np.ones(2)
    old, new = way.start(policy, one), way.start(policy, one)
    opt, x = way.optimizer(policy), way.arrays({"body": one})
    x = opt.update(x, way.arrays({"body": one}))
    old.step(one)
    x, grads = x | way.arrays({"head": {"w": one}}), way.arrays({"body": -one, "head": {"w": one}})
    with pytest.raises(ValueError, match=r"opt.add\('head/w'\)"):
        opt.update(x, grads)
    opt.add(path)
    ao.save(tmp_path / "run", opt)
    for each in (opt, ao.load(tmp_path / "run")[0]):
        found = way.numpy(each.update(x, grads))
        assert set(each.state) == {"body", "head/w"}
    assert_close(found, {"body": old.step(-one), "head": {"w": new.step(one)}})
    with pytest.raises(ValueError, match="there already"):
        opt.add("body")


def is_vector(path, x):
    return x.ndim < 2


def test_a_function_picks_a_group_as_a_pattern_does(way):
    x = {"w": np.ones((2, 2)), "b": np.ones(2), "gain": np.ones(2)}
    by_test = {"gain": {"frozen": True}, is_vector: ao.YellowFin(average=0.5)}
    by_name = {"gain": {"frozen": True}, "b": ao.YellowFin(average=0.5)}
    runs = [way.start(ao.AdamW(lr=0.1, groups=groups), x) for groups in (by_test, by_name)]
    for _ in range(3):
        assert_same(*(run.step(x) for run in runs))
    assert_same(*(run.averaged() for run in runs))
    found = ao.Optimizer(runs[0].policy).leaves_by_group(x)
    assert found == {None: ["w"], "gain": ["gain"], is_vector: ["b"]}


def test_a_job_with_a_function_for_a_group_restarts(tmp_path):
    def run(**arguments):
        policy = ao.Adam(lr=0.1, groups={lambda _, x: x.ndim == 1: ao.YellowFin(), "*": {}})
        return ao.minimize(to_three, net(), policy, jac=True, **arguments).x.layers[0].b

    run(maxiter=3, callbacks=ao.Checkpoint(tmp_path / "run"))
    assert_same(run(maxiter=9, callbacks=ao.Checkpoint(tmp_path / "run")), run(maxiter=9))


@pytest.mark.parametrize(
    ("groups", "words"),
    [
        ({"*": {"lr": 1}, "embed": {"frozen": True}}, r"'embed'\] can never apply, as '\*'"),
        ({is_vector: {}, "embed": {}}, "can never apply, as '<function 0>'"),
        ({lambda path, x: False: {}}, "matches no leaf"),
    ],
)
def test_a_group_that_gets_no_leaf_is_refused(groups, words):
    with pytest.raises(ValueError, match=words):
        ao.init(ao.Adam(groups=groups), {"embed": np.ones(2)})


@pytest.mark.parametrize("kind", [ao.YellowFin, ao.LBFGS])
@pytest.mark.parametrize("high", [0.25, np.full(3, 0.25)])
def test_options_leave_a_setting_alone(kind, high):
    result = ao.minimize(to_three, net(), kind(bounds=(None, high), l1=1), jac=True)
    assert settings(result.x) == settings(net())
    assert result.optimizer.penalty(result.x) == pytest.approx(6 * 0.25 + 3 * 0.5)


@pytest.mark.parametrize("holder", [types.SimpleNamespace, collections.UserDict])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_arrays_in_an_unknown_container_are_refused_unless_their_gradient_is_none(
    holder, is_repeated
):
    x, opt = {"w": np.ones(1), "more": holder(v=np.ones(1))}, ao.Optimizer(ao.SGD(lr=1))
    with pytest.raises(TypeError, match=r"params\['more'\].*whose arrays cannot be trained"):
        opt.step(x, x if is_repeated else {"w": x["w"]})
    assert opt.step(x, x | {"more": None})["w"] == 0


def test_a_new_dataclass_does_not_keep_what_was_cached():
    @dataclasses.dataclass
    class Model:
        w: np.ndarray

        @functools.cached_property
        def total(self):
            return self.w.sum()

    model = Model(np.ones(2))
    assert (model.total, ao.Optimizer(ao.SGD(lr=1)).update(model, model).total) == (2, 0)
