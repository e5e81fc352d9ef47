"""scikit-learn estimators that run the same code as `Study.train`, with one row as the privacy unit.

**Each fit spends ε again, and no ledger is kept.** Cross-validation and grid search fit many times, and compute their
scores on the true rows. A scaler or encoder that is fitted earlier in a pipeline has no privacy guarantee.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from veilsum.analyses.regression.prediction import compute_predictions, compute_scores
from veilsum.config.fitted_model import MAX_CLASSES
from veilsum.errors import InputError
from veilsum.plan import Float64Array
from veilsum.study import Study

# NaN is imputed and infinity is clipped, so neither is an error.
_VALIDATION_OPTIONS = {"dtype": np.float64, "ensure_all_finite": False}

# scikit-learn's and NumPy's errors quote cells, so each is replaced by the first message whose pattern matches it.
# The wording keeps the phrases that scikit-learn's estimator checks expect.
_INPUT_ERRORS = {
    "Complex data not supported": "Complex data not supported. Pass real numbers.",
    "Sparse data was passed": "Sparse input is not supported. Pass X.toarray().",
    "Expected (2D array|a 2-dimensional)|Found array with dim": (
        "X must be 2-dimensional. Reshape your data to (n_samples, n_features)."
    ),
    "Found input variables with inconsistent": (
        "The inputs have inconsistent numbers of samples. Pass one value of y for each row of X."
    ),
    "y should be a 1d array": "y should be a 1d array. Pass one value for each row of X.",
    r"Input (y )?contains NaN": "Input y contains NaN. Drop the rows that have no target.",
    r"Input (y )?contains inf": (
        "Input y contains infinity or a value too large for dtype('float64'). Clip y, or drop those rows."
    ),
    "Unknown label type": "Unknown label type in y. Pass discrete labels, all strings or all integers.",
}
# Errors that describe only the input's shape or column names, and are kept verbatim.
_SCHEMA_ERRORS = re.compile(
    r"X has \d+ features, but|The feature names should match|Feature names are only supported"
    r"|This \w+ estimator requires y to be passed|Found array with 0 (sample|feature)"
)


class _PrivateEstimator(BaseEstimator):  # type: ignore[misc]
    """The training, validation and scoring that both estimators share."""

    epsilon: float
    delta: float
    bounds: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = True
        tags.input_tags.allow_nan = True
        return tags

    def _train_model(
        self,
        model_type: str,
        feature_matrix: Float64Array,
        target: NDArray[Any],
        target_declaration: Mapping[str, Any],
    ) -> None:
        """Train in an in-memory study that exists only during this call, and set the fitted attributes."""
        column_names = [f"x{index}" for index in range(feature_matrix.shape[1])]
        feature_bounds = self._parse_feature_bounds(len(column_names))
        declarations = dict(zip(column_names, map(_declare_range, feature_bounds), strict=True))
        config = {
            "name": "fit",
            "unit": "row",
            "budget": {"epsilon": 1e12, "delta": 0.999999},
            "columns": {**declarations, "y": target_declaration},
        }
        data = {**dict(zip(column_names, feature_matrix.T, strict=True)), "y": target}
        study = Study.from_dict(config, data, directory=None)
        model = study.train(
            model_type, target="y", features=column_names, epsilon=self.epsilon, delta=self.delta
        )
        self._fitted = model.fitted
        self.coef_ = model.coef_
        self.intercept_ = model.intercept_
        self.notes_ = model.notes
        # scikit-learn sets feature_names_in_ only if X has column names.
        feature_names = dict(zip(column_names, getattr(self, "feature_names_in_", column_names), strict=True))
        self.effects_ = [row | {"term": feature_names.get(row["term"], row["term"])} for row in model.rows]

    def _parse_feature_bounds(self, feature_count: int) -> Float64Array:
        """Return a row of (low, high) for each feature."""
        if not isinstance(self.bounds, Mapping):
            return _parse_bounds("bounds", self.bounds, feature_count)
        feature_names = getattr(self, "feature_names_in_", range(feature_count))
        for name in feature_names:
            if name not in self.bounds:
                raise InputError(f"bounds has no entry for the feature {name!r}. Add its (low, high).")
        return np.concatenate(
            [_parse_bounds(f"bounds[{name!r}]", self.bounds[name], 1) for name in feature_names]
        )

    def _validate_features(self, X: Any) -> Float64Array:
        check_is_fitted(self, "coef_")
        feature_matrix: Float64Array = _call_redacted(
            "X", lambda: validate_data(self, X, reset=False, **_VALIDATION_OPTIONS)
        )
        return feature_matrix

    def _compute_score(self, metric: Callable[..., Any], X: Any, y: Any, sample_weight: Any) -> float:
        predictions = self.predict(X)
        score = _call_redacted(
            "y or sample_weight", lambda: metric(y, predictions, sample_weight=sample_weight)
        )
        return float(score)


class LogisticRegression(ClassifierMixin, _PrivateEstimator):  # type: ignore[misc]
    """Logistic regression with (ε, δ)-differential privacy. Each fit spends ε again, and no ledger is kept.

    Args:
        epsilon: The ε that each fit spends.
        delta: The δ that each fit may spend. A positive δ needs several times fewer rows for the same accuracy.
        bounds: The clipping bounds of the features, which must be known without looking at the data. Either
            `(low, high)`, where each is a number or has one value per feature, or a dict of such pairs by column name.
        classes: The labels, which must also be known without looking at the data.

    Attributes:
        coef_: The coefficients, as in scikit-learn.
        intercept_: The intercepts, as in scikit-learn.
        classes_: The sorted labels.
        effects_: The coefficients and odds ratios, with their 95% confidence intervals.
        notes_: Remarks on the fit, such as that noise dominates it.
    """

    def __init__(
        self, epsilon: float = 1.0, *, delta: float = 0.0, bounds: Any = None, classes: Any = None
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.bounds = bounds
        self.classes = classes

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model, and return it.

        Args:
            X: The features, shaped (n_samples, n_features). NaN is imputed.
            y: The label of each row.

        Raises:
            InputError: A parameter or the input is invalid. The message never quotes a value from the rows.
        """
        feature_matrix, labels = _call_redacted(
            "X or y", lambda: validate_data(self, X, y, **_VALIDATION_OPTIONS)
        )
        _call_redacted("y", lambda: check_classification_targets(labels))
        classes = np.unique([] if self.classes is None else list(self.classes))
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(
                f"State from 2 to {MAX_CLASSES} classes, such as classes=[0, 1]. Inferring them from y would leak "
                "information about the rows."
            )
        class_labels = classes.tolist()
        index_by_label = {label: index for index, label in enumerate(class_labels)}
        class_indices = _call_redacted(
            "y", lambda: np.array([index_by_label.get(label, -1) for label in labels.tolist()])
        )
        if class_indices.min() < 0:
            raise InputError("y has a label that is not among classes. Add it, or drop its rows.")
        self._train_model(
            "logistic", feature_matrix, class_indices, {"values": list(index_by_label.values())}
        )
        self.classes_ = classes
        for row in self.effects_:
            if "class" in row:
                row["class"] = class_labels[row["class"]]
        return self

    def decision_function(self, X: Any) -> Float64Array:
        """Return each row's log-odds of the second of two classes, or its score for each of three or more."""
        feature_matrix = self._validate_features(X)
        scores = compute_scores(self._fitted, feature_matrix)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> Float64Array:
        """Return each row's probability of each of `classes_`."""
        feature_matrix = self._validate_features(X)
        return compute_predictions(self._fitted, feature_matrix)

    def predict_log_proba(self, X: Any) -> Float64Array:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> Any:
        """Return each row's most probable class."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on `X` and `y`. It is not private."""
        return self._compute_score(accuracy_score, X, y, sample_weight)


class LinearRegression(RegressorMixin, _PrivateEstimator):  # type: ignore[misc]
    """Least squares with (ε, δ)-differential privacy. Each fit spends ε again, and no ledger is kept.

    Args:
        epsilon: The ε that each fit spends.
        delta: The δ that each fit may spend.
        bounds: The clipping bounds of the features, as for `LogisticRegression`.
        target_bounds: The `(low, high)` of the target. Like `bounds`, it must be known without looking at the data.

    Attributes:
        coef_: The coefficients, as in scikit-learn.
        intercept_: The intercept.
        effects_: The coefficients, with their 95% confidence intervals.
        notes_: Remarks on the fit, such as that noise dominates it.
    """

    def __init__(
        self, epsilon: float = 1.0, *, delta: float = 0.0, bounds: Any = None, target_bounds: Any = None
    ) -> None:
        self.epsilon = epsilon
        self.delta = delta
        self.bounds = bounds
        self.target_bounds = target_bounds

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the model, and return it.

        Args:
            X: The features, shaped (n_samples, n_features). NaN is imputed.
            y: The target of each row.

        Raises:
            InputError: A parameter or the input is invalid. The message never quotes a value from the rows.
        """
        feature_matrix, target = _call_redacted(
            "X or y", lambda: validate_data(self, X, y, y_numeric=True, **_VALIDATION_OPTIONS)
        )
        (target_bounds,) = _parse_bounds("target_bounds", self.target_bounds, 1)
        float_target = _call_redacted("y", lambda: target.astype(np.float64))
        self._train_model("linear", feature_matrix, float_target, _declare_range(target_bounds))
        return self

    def predict(self, X: Any) -> Float64Array:
        """Return each row's predicted value, clipped to `target_bounds`."""
        feature_matrix = self._validate_features(X)
        return compute_predictions(self._fitted, feature_matrix)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on `X` and `y`. It is not private."""
        return self._compute_score(r2_score, X, y, sample_weight)


def _call_redacted[Result](parameter_names: str, function: Callable[[], Result]) -> Result:
    """Call `function`, and replace any error with an InputError that contains no value from the rows."""
    try:
        return function()
    except MemoryError, Warning:  # a Warning is raised only under the caller's own "error" filter
        raise
    except Exception as error:  # noqa: BLE001 - any error type may quote a cell
        message = _redact_message(parameter_names, str(error))
    raise InputError(message)  # outside the handler: `from None` would keep the original in __context__


def _redact_message(parameter_names: str, original: str) -> str:
    if _SCHEMA_ERRORS.match(original):
        return original
    for pattern, message in _INPUT_ERRORS.items():
        if re.match(pattern, original):
            return message
    return (
        f"{parameter_names} has a value of the wrong type or shape. X must be a table of real numbers, with NaN "
        "for a missing value. Pass one number or label for each row in y, with labels of the same type as classes."
    )


def _parse_bounds(parameter_name: str, bounds: Any, column_count: int) -> Float64Array:
    """Convert `bounds`, given as (lows, highs), to a row of (low, high) for each of `column_count` columns."""
    if bounds is None:
        raise InputError(
            f"State {parameter_name}=(low, high). Loose bounds cost little accuracy, and inferring them from the data "
            "would leak information about the rows."
        )
    shape_error = f"{parameter_name} must be (low, high), each a number or a list of {column_count}."
    if isinstance(bounds, str | bytes | Mapping):
        raise InputError(shape_error)
    try:
        # Iterating over a DataFrame would yield its column labels.
        pair = np.asarray(bounds) if hasattr(bounds, "shape") else bounds
        limits = [np.asarray(limit, np.float64) for limit in pair]
        lows, highs = (np.broadcast_to(limit, column_count) for limit in limits)
    except TypeError, ValueError, OverflowError:
        raise InputError(shape_error) from None
    # With two features, ((a, b), (c, d)) is also a (low, high) for each, which is the same box only if b = c.
    if all(limit.shape == (2,) and limit[0] < limit[1] for limit in limits) and lows[1] != highs[0]:
        raise InputError(
            f"{parameter_name} could be each feature's (low, high), or the lows and then the highs. Pass a dict, "
            "{feature: (low, high), ...}, keyed by column name, or by 0 and 1 if X has no column names."
        )
    if not np.all((lows < highs) & (np.abs(lows) <= 1e30) & (np.abs(highs) <= 1e30)):
        raise InputError(
            f"{parameter_name} must be finite numbers within ±1e30, with each low below its high."
        )
    return np.column_stack([lows, highs])


def _declare_range(bounds: Float64Array) -> dict[str, float]:
    """Return the declaration of a numeric column whose `bounds` are (low, high)."""
    low, high = bounds.tolist()
    return {"min": low, "max": high}
