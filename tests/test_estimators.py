"""The scikit-learn estimators: API conformance, accuracy, bounds and redacted errors."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, linear_model
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import estimator_checks

import veilsum

CLASSIFIER = veilsum.LogisticRegression(5.0, bounds=(-1000, 1000), classes=[0, 1, 2])
REGRESSOR = veilsum.LinearRegression(5.0, bounds=(-1000, 1000), target_bounds=(-1000, 1000))

# The other checks require deterministic fits, or classes that are inferred from y.
CHECKS = """estimator_cloneable estimator_tags_renamed valid_tag_types estimator_repr no_attributes_set_in_init
estimators_fit_returns_self readonly_memmap_input estimators_unfitted do_not_raise_errors_in_init_or_set_params
n_features_in_after_fitting mixin_order estimators_overwrite_params dont_overwrite_parameters complex_data
estimators_empty_data_messages estimator_sparse_matrix estimators_pickle parameters_default_constructible
get_params_invariance set_params dict_unchanged fit_check_is_fitted n_features_in fit1d fit2d_predict1d
requires_y_none supervised_y_no_nan methods_subset_invariance dataframe_column_names_consistency"""


@pytest.mark.parametrize("estimator", [CLASSIFIER, REGRESSOR], ids=["logistic", "linear"])
@pytest.mark.parametrize("check", CHECKS.split())
def test_scikit_learn_estimator_checks(estimator, check):
    getattr(estimator_checks, f"check_{check}")(type(estimator).__name__, clone(estimator))


def test_least_squares_without_noise_matches_scikit_learn():
    X, y = datasets.load_diabetes(return_X_y=True)
    model = veilsum.LinearRegression(1e9, bounds=(-1, 1), target_bounds=(0, 1000)).fit(X, y)
    oracle = linear_model.LinearRegression().fit(X, y)
    assert model.coef_ == pytest.approx(oracle.coef_, abs=5)
    assert model.intercept_ == pytest.approx(oracle.intercept_, abs=0.1)
    assert model.score(X, y) == pytest.approx(oracle.score(X, y), abs=1e-4)


def test_data_frames_string_labels_and_pipelines():
    iris = datasets.load_iris(as_frame=True)
    X = iris.data.mask(np.eye(150, 4, dtype=bool))
    y = pd.Series(iris.target_names[iris.target])
    classes = ["virginica", "setosa", "versicolor"]
    model = veilsum.LogisticRegression(1e6, bounds=dict.fromkeys(X, (0, 5)), classes=classes)
    assert cross_val_score(make_pipeline(FunctionTransformer(np.sqrt), model), X, y, cv=2).mean() > 0.9
    unpickled = pickle.loads(pickle.dumps(model.fit(X, y)))
    assert unpickled.classes_.tolist() == sorted(classes)
    assert (
        unpickled.predict_proba(X).argmax(axis=1).tolist()
        == model.decision_function(X).argmax(axis=1).tolist()
    )
    assert (unpickled.effects_[1]["class"], unpickled.effects_[1]["term"]) == ("versicolor", X.columns[0])


def test_unobserved_class_is_retained_and_fits_are_random():
    first, second = (clone(CLASSIFIER).fit([[0], [1]], [0, 0]) for _ in range(2))
    assert first.predict_proba([[0]]).shape == (1, 3)
    assert not np.array_equal(first.coef_, second.coef_)


@pytest.mark.parametrize(
    ("estimator", "parameters", "message"),
    [
        (CLASSIFIER, {"bounds": None}, "State bounds"),
        (CLASSIFIER, {"bounds": (1, 0)}, "low below"),
        (CLASSIFIER, {"bounds": (0, np.nan)}, "finite"),
        (CLASSIFIER, {"bounds": (0, [1, 2, 3])}, "a list of 2"),
        (CLASSIFIER, {"bounds": {0: (0, 1)}}, "no entry for the feature 1"),
        (CLASSIFIER, {"bounds": [(20, 90), (100, 600)]}, "could be each feature's"),
        (CLASSIFIER, {"classes": None}, "classes="),
        (CLASSIFIER, {"classes": ["0", "1"]}, "not among classes"),
        (CLASSIFIER, {"epsilon": -1}, "epsilon"),
        (REGRESSOR, {"target_bounds": None}, "State target_bounds"),
    ],
)
def test_missing_or_invalid_parameters_are_rejected(estimator, parameters, message):
    with pytest.raises(veilsum.InputError, match=message):
        clone(estimator).set_params(**parameters).fit([[0, 1], [1, 0]], [0, 1])


SECRET = "Zhang-San"
SECRET_NUMBER = 73519
VALID_X = [[0, 1], [1, 0]]
INVALID_X = {
    "string": [[SECRET, 1], [1, 0]],
    "frame": pd.DataFrame([[SECRET, 1], ["1", 0]]),
    "bytes": np.array([[SECRET.encode(), b"1"]] * 2),
    "one_dimension": [SECRET_NUMBER, 1],
    "series": pd.Series([SECRET_NUMBER, 1]),
    "scalar": SECRET_NUMBER,
    "complex": np.array([[SECRET_NUMBER + 1j, 1], [1, 0]]),
    "ragged": [[SECRET_NUMBER], [1, 0]],
    "overflow": [[SECRET_NUMBER * 10**400, 1], [1, 0]],
}
INVALID_Y = {
    "string": [SECRET, "1"],
    "mixed": np.array([SECRET, 1], object),
    "complex": [SECRET_NUMBER + 1j, 1],
    "nested": pd.Series([{SECRET: 1}, {SECRET: 2}]),
    "scalar": SECRET,
}


@pytest.fixture(scope="module", params=[CLASSIFIER, REGRESSOR], ids=["logistic", "linear"])
def fitted_estimator(request):
    return clone(request.param).fit(VALID_X, [0, 1])


def assert_error_is_redacted(method, *arguments):
    with warnings.catch_warnings(record=True) as recorded:
        warnings.simplefilter("always")
        with pytest.raises(veilsum.InputError) as caught:
            method(*arguments)
    assert caught.value.__context__ is None
    assert caught.value.__cause__ is None
    output = repr([caught.value, *(warning.message for warning in recorded)])
    assert SECRET not in output
    assert str(SECRET_NUMBER) not in output


@pytest.mark.parametrize("X", INVALID_X.values(), ids=INVALID_X)
def test_invalid_features_are_not_quoted(fitted_estimator, X):
    assert_error_is_redacted(clone(fitted_estimator).fit, X, [0, 1])
    assert_error_is_redacted(fitted_estimator.score, X, [0, 1])
    for name in ("predict", "predict_proba", "predict_log_proba", "decision_function"):
        if hasattr(fitted_estimator, name):
            assert_error_is_redacted(getattr(fitted_estimator, name), X)


@pytest.mark.parametrize("y", INVALID_Y.values(), ids=INVALID_Y)
def test_invalid_targets_and_weights_are_not_quoted(fitted_estimator, y):
    assert_error_is_redacted(clone(fitted_estimator).fit, VALID_X, y)
    assert_error_is_redacted(fitted_estimator.score, VALID_X, y)
    assert_error_is_redacted(fitted_estimator.score, VALID_X, [0, 1], y)


CONTAINERS = {
    "tuple": lambda rows: tuple(map(tuple, rows)),
    "list": list,
    "tuple_of_arrays": lambda rows: tuple(map(np.array, rows)),
    "array": np.array,
    "frame": pd.DataFrame,
    "series": pd.Series,
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
@pytest.mark.parametrize("rows", [[[18, 100], [40, 200]], [[0, 100], [0, 50]]])
def test_ambiguous_bounds_are_rejected_in_every_container(fitted_estimator, container, rows):
    with pytest.raises(veilsum.InputError, match=r"could be each feature's.*Pass a dict"):
        clone(fitted_estimator).set_params(bounds=container(rows)).fit(VALID_X, [0, 1])


@pytest.mark.parametrize(
    "bounds",
    [
        *(container([[40, 18], [200, 100]]) for container in CONTAINERS.values()),
        (0, [200, 100]),
        ([0, 0], [200, 100]),
        {0: (40, 200), 1: (18, 100)},
    ],
)
def test_unambiguous_bounds_recover_exact_coefficients(bounds):
    X = np.random.default_rng(0).uniform([40, 18], [200, 100], (200, 2))
    model = veilsum.LinearRegression(1e9, bounds=bounds, target_bounds=(0, 1000)).fit(X, X @ [2, 3])
    assert model.coef_ == pytest.approx([2, 3], abs=0.02)
