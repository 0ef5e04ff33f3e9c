"""The scikit-learn estimators."""

import copy
import importlib
import pickle
import signal

import joblib
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import clone, config_context, neural_network
from sklearn.datasets import load_breast_cancer, load_digits, load_iris
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import arrayopt as ao
from arrayopt.estimators import MLPClassifier, MLPRegressor

from ..ways import Way, assert_close, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X, y = load_iris(return_X_y=True)
X = StandardScaler().fit_transform(X)
TARGETS = {
    "binary": ("MLPClassifier", y == 1),
    "strings": ("MLPClassifier", np.array(["c", "a", "b"])[y]),
    "multi-label": ("MLPClassifier", np.c_[y == 1, y > 0, X[:, 1] > 0].astype(int)),
    "one output": ("MLPRegressor", X[:, 0] * X[:, 1]),
    "two outputs": ("MLPRegressor", np.c_[y, X[:, 0] ** 2]),
}
ESTIMATORS = {"MLPClassifier": MLPClassifier, "MLPRegressor": MLPRegressor}


@pytest.mark.filterwarnings("ignore")  # the checks expect warnings to stay warnings
@parametrize_with_checks([MLPClassifier(max_iter=100), MLPRegressor(max_iter=100)])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])
def test_the_same_numbers_as_scikit_learn_under_the_same_sgd(target, activation):
    name, values = TARGETS[target]
    common = {"hidden_layer_sizes": (5, 4), "activation": activation, "alpha": 0.3, "max_iter": 5}
    common |= {"batch_size": 50, "shuffle": False, "random_state": 0}
    weights = np.tile([1.0, 0, 2.5], 50)
    ours = ESTIMATORS[name](optimizer=ao.SGD(lr=0.01, momentum=0.9, nesterov=True), **common)
    theirs = getattr(neural_network, name)(solver="sgd", learning_rate_init=0.01, **common)
    weights[:50] = weights[50:100] = weights[100:]  # batches of equal weight count equally in both
    for model in (ours, theirs):
        model.fit(X, values, sample_weight=weights)
    for attribute in ("coefs_", "intercepts_", "loss_curve_", "best_loss_", "t_", "n_iter_"):
        assert_close(getattr(ours, attribute), getattr(theirs, attribute))
    if name == "MLPClassifier":
        assert_same(ours.predict(X), theirs.predict(X))
    method = "predict_proba" if name == "MLPClassifier" else "predict"
    assert_close(getattr(ours, method)(X), getattr(theirs, method)(X))


@pytest.mark.thorough
@pytest.mark.parametrize("load", [load_digits, load_breast_cancer])
def test_accuracy_is_within_a_point_of_scikit_learns(load):
    def mean_accuracy(kind):
        scores = []
        for seed in range(3):
            a, b, a_y, b_y = train_test_split(*load(return_X_y=True), random_state=seed)
            model = Pipeline([("scale", StandardScaler()), ("net", kind(random_state=seed))])
            scores.append(model.fit(a.astype("f4"), a_y).score(b, b_y))
        return np.mean(scores)

    assert abs(mean_accuracy(MLPClassifier) - mean_accuracy(neural_network.MLPClassifier)) < 0.01


def test_no_hidden_layer_is_a_linear_model():
    settings = {"optimizer": ao.YellowFin(), "max_iter": 4000, "n_iter_no_change": np.inf}
    settings["random_state"] = 0
    ours = MLPRegressor((), alpha=0, **settings).fit(X, y)
    assert_close(ours.predict(X), LinearRegression().fit(X, y).predict(X), atol=1e-6)
    for labels in (y, y == 1):
        ours = MLPClassifier((), alpha=1, **settings).fit(X, labels)
        theirs = LogisticRegression(tol=1e-10).fit(X, labels)
        assert_close(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-5)


def test_a_parallel_search_reaches_every_level_and_leaves_the_policy_alone():
    policy = ao.Adam(lr=ao.schedules.Cosine(0.01, 30))
    model = Pipeline([("net", MLPClassifier(4, optimizer=policy, max_iter=20, random_state=0))])
    others = [ao.Padam(), ao.YellowFin()]
    grid = [
        {"net__optimizer": others, "net__optimizer__lr": [0.1, 0.5]},
        {"net__optimizer__lr__peak": [0.003, 0.03]},
    ]
    search = GridSearchCV(model, grid, scoring="neg_log_loss", n_jobs=2, cv=2).fit(X, y)
    assert len(set(search.cv_results_["mean_test_score"])) == 6
    assert [policy, *others] == [
        ao.Adam(lr=ao.schedules.Cosine(0.01, 30)),
        ao.Padam(),
        ao.YellowFin(),
    ]


@pytest.mark.parametrize("convert", [scipy.sparse.csc_matrix, scipy.sparse.coo_array, pd.DataFrame])
def test_other_containers_give_the_same_model_and_float32_stays(convert):
    model, data = MLPClassifier(max_iter=5, early_stopping=True, random_state=0), X.astype("f4")
    other = clone(model).fit(convert(data), pd.Series(y, index=y[::-1]))
    assert_close(other.coefs_, model.fit(data, y).coefs_, 1e-4, 1e-6)
    assert other.coefs_[0].dtype == other.predict_proba(convert(data)).dtype == "float32"


@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_partial_fit_and_warm_start_go_on_after_joblib(tmp_path, mmap_mode):
    def reloaded(model, name):
        joblib.dump(model, tmp_path / name)
        return joblib.load(tmp_path / name, mmap_mode=mmap_mode)

    policy = ao.YellowFin(lr=ao.schedules.Cosine(1, 30))
    whole = MLPClassifier(optimizer=policy, batch_size=32, max_iter=4, random_state=0)
    stepwise, warm = clone(whole), clone(whole).set_params(warm_start=True, max_iter=2)
    for i in range(4):
        stepwise = reloaded(stepwise.partial_fit(X, y, classes=[0, 1, 2]), f"step{i}")
    warm = reloaded(warm.fit(X, y), "warm").fit(X, y)
    for model in (stepwise, warm, clone(whole).fit(X[::2], y[::2] > 0).fit(X, y)):
        assert_same([np.array(coef) for coef in model.coefs_], whole.fit(X, y).coefs_)
        assert model.loss_curve_ == whole.loss_curve_


def test_a_changed_rate_applies_to_the_next_partial_fit():
    model = MLPRegressor(optimizer=ao.Adam()).partial_fit(X, y)
    before = model.predict(X)
    assert_same(model.set_params(optimizer__lr=0).partial_fit(X, y).predict(X), before)


def test_early_stopping_keeps_the_best_epoch(capsys):
    model = MLPRegressor(
        optimizer=ao.Adam(lr=0.1), early_stopping=True, verbose=True, random_state=0
    )
    scores = model.fit(X, y).validation_scores_
    assert model.best_validation_score_ == max(scores) > scores[-1]
    assert capsys.readouterr().out.count("Validation score") == model.n_iter_ < 200
    until_best = clone(model).set_params(max_iter=int(np.argmax(scores)) + 1).fit(X, y)
    assert_same(model.coefs_, until_best.coefs_)


def test_a_diverging_fit_is_an_error_and_leaves_no_model():
    model = MLPRegressor(optimizer=ao.SGD(lr=10))
    with pytest.raises(ValueError, match=r"diverged in epoch \d+.*lower lr"):
        model.fit(100 * X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.set_params(activation="gelu").fit(X, y), "activation='gelu'"),
        (lambda m: m.set_params(hidden_layer_sizes=(3, 0)).fit(X, y), r"hidden_layer_sizes\[1\]=0"),
        (lambda m: m.set_params(optimizer="adam").fit(X, y), "expected a policy"),
        (lambda m: m.partial_fit(X, y + 1), "not among"),
        (lambda m: m.partial_fit(X, y, classes=[0, 1, 2, 3]), "differs"),
        (lambda m: m.set_params(hidden_layer_sizes=7).partial_fit(X, y), "cannot go on"),
        (lambda m: m.set_params(class_weight="balanced").partial_fit(X, y), "only a part"),
        (lambda m: m.set_params(class_weight={0: -1}).fit(X, y), "not negative"),
        (lambda m: m.set_params(class_weight="equal").fit(X, y), "class_weight"),
        (lambda m: clone(m).partial_fit(X, y), "classes must be passed"),
    ],
)
def test_bad_use(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(MLPClassifier(max_iter=1).fit(X, y))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "library",
    [
        "array_api_strict",
        pytest.param("torch", marks=pytest.mark.frameworks),
        pytest.param("cupy", marks=pytest.mark.gpu),
    ],
)
def test_data_stays_on_its_device_under_array_api_dispatch(library, target, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")
    way, (name, values) = Way(library), TARGETS[target]
    data = way.arrays(X)
    if library == "array_api_strict":  # this device refuses to be read as NumPy
        data = data.to_device(importlib.import_module(library).Device("device1"))
    model = ESTIMATORS[name](4, max_iter=3, early_stopping=True, random_state=0)
    expected = clone(model).fit(X, values, sample_weight=y + 1)
    with config_context(array_api_dispatch=True):
        labels = values if target == "strings" else way.arrays(values)
        predicted = model.fit(data, labels, sample_weight=way.arrays(y + 1)).predict(data)
    assert model.coefs_[0].device == data.device
    assert_close(way.numpy(model.coefs_), expected.coefs_)
    if target == "strings":
        assert_same(predicted, expected.predict(X))
    else:
        assert predicted.device == data.device
        assert_close(way.numpy(predicted), expected.predict(X))


INTERCEPT = {"hidden_layer_sizes": (), "alpha": 0, "n_iter_no_change": np.inf, "random_state": 0}
FALLING = ao.SGD(lr=ao.schedules.InverseTime(0.5, 0.05))


def test_a_sample_weighs_against_all_others_and_not_against_its_batch():
    zeros, targets, weights = np.zeros((2, 1)), np.array([0.0, 1]), np.array([1, 4])
    whole = MLPRegressor(optimizer=FALLING, batch_size=1, max_iter=300, **INTERCEPT)
    online = clone(whole)
    for i in [0, 1] * 300:
        online.partial_fit(zeros[[i]], targets[[i]], weights[[i]])
    for model in (whole.fit(zeros, targets, weights), online):
        assert_close(model.intercepts_[0], 0.8, atol=0.01)


@pytest.mark.parametrize("class_weight", ["balanced", {"a": 3, "b": 0.5}])
@pytest.mark.parametrize("weights", [None, 1 + np.arange(110) % 3])
def test_class_weights_give_scikit_learns_logistic_regression(class_weight, weights):
    data = X[:110], np.array(["c", "a", "b"])[y[:110]], weights
    settings = INTERCEPT | {"alpha": 1, "max_iter": 3000, "class_weight": class_weight}
    ours = MLPClassifier(optimizer=ao.YellowFin(), **settings).fit(*data)
    theirs = LogisticRegression(tol=1e-10, class_weight=class_weight).fit(*data)
    assert_close(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-4)


def test_class_weights_in_partial_fit_and_for_several_labels():
    model = MLPClassifier(4, max_iter=2, random_state=0)
    weighted = clone(model).set_params(class_weight={2: 9, 1: 2})
    weighted.partial_fit(X[:99], y[:99], classes=[0, 1, 2])
    assert_same(weighted.coefs_, model.partial_fit(X[:99], y[:99], 1 + y[:99], [0, 1, 2]).coefs_)
    labels = TARGETS["multi-label"][1]
    weighted.set_params(class_weight=[{0: 1, 1: 5}, {0: 1, 1: 1}, {0: 1, 1: 1}]).fit(X, labels)
    assert_same(weighted.coefs_, model.fit(X, labels, 1 + 4 * labels[:, 0]).coefs_)


@pytest.mark.parametrize("accumulate", [2, 3, 99])
def test_accumulating_equals_a_larger_batch(accumulate):
    def fit(size, count):
        model = MLPRegressor(4, optimizer=ao.Adam(accumulate=count), batch_size=size, alpha=5)
        model.set_params(max_iter=4, random_state=0).fit(X, y, sample_weight=1 + y)
        return model.coefs_, model.loss_curve_, model.optimizer_.t

    assert_close(fit(16, accumulate), fit(16 * accumulate, 1))


@pytest.mark.parametrize(
    "policy", [ao.Adam(lr=0.1, average="uniform"), ao.ScheduleFreeAdamW(lr=0.1)], ids=repr
)
def test_the_weights_are_the_average_and_training_goes_on_from_the_iterate(policy):
    model = MLPRegressor(optimizer=policy, max_iter=5, **INTERCEPT)
    start = clone(model).set_params(optimizer=ao.SGD(lr=0)).fit(X, y)
    params, opt = [start.coefs_[0], start.intercepts_[0]], ao.Optimizer(policy)
    stepwise = clone(model)
    for _ in range(5):
        errors = (X @ params[0] + params[1] - y[:, None]) / len(y)
        opt.step(params, [X.T @ errors, errors.sum(axis=0)])
        stepwise = pickle.loads(pickle.dumps(stepwise.partial_fit(X, y)))
    for each in (model.fit(X, y), stepwise):
        assert_close([*each.coefs_, *each.intercepts_], opt.averaged(params))


def test_a_warm_start_that_does_worse_or_diverges_keeps_the_best_weights():
    model = MLPRegressor(8, early_stopping=True, warm_start=True, random_state=0)
    model.set_params(optimizer__lr=0.03).fit(X, y)
    before = copy.deepcopy((model.coefs_, model.best_validation_score_))
    model.set_params(optimizer__lr=30, max_iter=3).fit(X, y)
    assert_same((model.coefs_, model.best_validation_score_), before)
    with pytest.raises(ValueError, match="diverged"):
        model.set_params(optimizer__lr=1e300).fit(X, y)
    assert_same(model.coefs_, before[0])


def test_the_default_policy_takes_nested_parameters():
    model = MLPClassifier().set_params(optimizer__lr=0.01)
    assert (model.optimizer, MLPClassifier().optimizer) == (ao.Adam(lr=0.01), None)
    assert model.set_params(optimizer=None, optimizer__beta1=0).optimizer == ao.Adam(beta1=0)


def test_a_fit_that_blows_up_without_overflow_says_so():
    with pytest.warns(ConvergenceWarning, match="blew up"):
        MLPRegressor((), optimizer=ao.SGD(lr=2), random_state=0).fit(X, y)


def test_ctrl_c_leaves_a_model_that_predicts():
    def rate(t):
        if t == 3:
            signal.raise_signal(signal.SIGINT)
        return 0.01

    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = MLPRegressor(optimizer=ao.Adam(lr=rate), random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    expected = MLPRegressor(optimizer=ao.Adam(lr=0.01), random_state=0, max_iter=4).fit(X, y)
    assert_same(model.predict(X), expected.predict(X))


@pytest.mark.parametrize(
    "policy",
    [ao.Adadelta(), ao.Padam(), ao.YellowFin(), ao.AdamW(), ao.LAMB(), ao.Adam(clip_norm=0.1)],
    ids=repr,
)
def test_a_large_model_gets_the_same_penalty_from_the_step(policy, monkeypatch):
    model = MLPRegressor((200, 200), optimizer=policy, alpha=9, batch_size=64, max_iter=2)
    fused = clone(model.set_params(random_state=0)).fit(X, y, 1 + y)
    monkeypatch.setattr("arrayopt.estimators._penalty.FEWEST_COEFFICIENTS", np.inf)
    assert_close(fused.coefs_, model.fit(X, y, 1 + y).coefs_, 1e-7, 1e-9)


@pytest.mark.parametrize("options", [{"average": 0.9}, {"momentum": 0.9}], ids=str)
def test_a_warm_start_that_diverged_does_not_spoil_the_next(options):
    model = MLPRegressor((), optimizer=ao.SGD(lr=0.01, **options), warm_start=True, batch_size=20)
    score = model.set_params(random_state=0).fit(X, y).score(X, y)
    with pytest.raises(ValueError, match="diverged"):
        model.fit(1e4 * X, y)
    assert model.fit(X, y).score(X, y) > score - 0.01


def test_partial_fit_takes_a_chunk_whose_only_class_has_no_weight():
    model = MLPClassifier(alpha=0, optimizer=ao.SGD(), class_weight={0: 0})
    before = model.partial_fit(X, y, classes=[0, 1, 2]).predict_proba(X)
    assert_same(model.partial_fit(X[:9], y[:9]).predict_proba(X), before)
