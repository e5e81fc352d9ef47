"""The result of a regression: its coefficients, its predictions and its file. None of these costs any budget."""

import contextlib
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from veilsum.analyses.regression import coefficient_table
from veilsum.analyses.regression.design_matrix import (
    check_columns_match_model,
    check_strata_match_model,
    get_feature_inputs,
)
from veilsum.analyses.regression.model_file import read_model_file, write_model_file
from veilsum.analyses.regression.prediction import compute_predictions, compute_survival
from veilsum.config.columns import ResolvedColumns, resolve_columns, select_required_declarations
from veilsum.config.fitted_model import (
    MAX_MODEL_MAGNITUDE,
    FittedClassifier,
    FittedCox,
    FittedModel,
    FittedOrdinal,
    FittedPoisson,
    InteractionTerm,
    ModelTerm,
)
from veilsum.config.overrides import override_declarations
from veilsum.config.schema import UNIT_ID_COLUMN, ColumnDeclaration, DataSource, ReadOptions, SourceColumn
from veilsum.config.sites import parse_read_options
from veilsum.config.validation import error_context
from veilsum.errors import DataError, InputError
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.plan import Float64Array
from veilsum.results.base import TOTAL_INTERVAL, ReleaseResult
from veilsum.results.charts import Chart
from veilsum.results.coefficients import build_coefficient_chart
from veilsum.results.table import (
    INTERVAL_SUFFIXES,
    Block,
)
from veilsum.sql.expressions import Column, coerce_type, find_column
from veilsum.sql.parser import MAX_NODES
lazy from veilsum.data.dataset import Table
lazy from veilsum.data.loader import load_dataset, read_raw_texts
lazy from veilsum.data.row_counts import count_undeclared_rows

_LAYOUT_INDEPENDENT_KEYS = ("missing", "decimal", "thousands", "quoting", "skip_rows", "keep_rows")


class Model(ReleaseResult):
    """A released regression model.

    Attributes:
        rows: The coefficients in the columns' original units, with their confidence intervals and p-values. An
            unbounded interval runs from −inf to inf, and has a p-value of None.
        n: The noisy number of rows that the model was fitted to.
        events: The noisy number of events: the second class of two, a Cox model's events, or a Poisson model's total.
        prediction_only: Whether no feature's coefficient has a finite confidence interval.
        terms_: The name of each term: a numeric feature, one category of a categorical feature, or a product of two.
        coef_: The coefficient of each of `terms_`, shaped as in scikit-learn.
        intercept_: The intercept, shaped as in scikit-learn.
        classes_: The classes of a logistic or ordinal model, in declared order.
    """

    def __init__(self, outcome: ReleaseOutcome, fitted: FittedModel, read_options: ReadOptions) -> None:
        super().__init__(outcome, fitted.notes)
        self.fitted = fitted
        self._read_options = read_options
        self._resolved_columns: dict[tuple[str, ...], ResolvedColumns] = {}
        terms: list[ModelTerm | InteractionTerm] = [*fitted.terms, *fitted.interactions]
        self.terms_: list[str] = [term.name for term in terms]
        self.intercept_: Float64Array | np.float64 = np.array(fitted.intercepts)
        self.coef_: Float64Array = np.array([term.coefficients for term in terms]).T
        if isinstance(fitted, FittedClassifier | FittedOrdinal):
            self.classes_: NDArray[Any] = np.array(fitted.classes)
        if not isinstance(fitted, FittedClassifier):
            self.intercept_ = np.float64(fitted.intercepts[0])
            self.coef_ = self.coef_[0]
        self.rows = coefficient_table.build_coefficient_rows(fitted)
        self.n: int | None = max(round(fitted.row_count.value), 0) if fitted.row_count else None
        self.events: int | None = max(round(fitted.event_count.value), 0) if fitted.event_count else None
        self.prediction_only: bool = coefficient_table.is_prediction_only(fitted)

    @classmethod
    def load(cls, path: str | os.PathLike[str], name: str | None = None) -> Self:
        """Open a model file. No study is needed.

        Args:
            path: A file that `save` wrote, or the JSON that the command line printed for a model or a run.
            name: The release to open, if the file is the output of a run with several models.

        Raises:
            InputError: The file cannot be read, or does not hold a valid model.
        """
        with error_context(f"The model file {Path(path).name}"):
            model = cls(*read_model_file(Path(path), name))
            # Reject a file that cannot predict now, and not on first use.
            model._resolve_columns(model._list_input_names())
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to a JSON file. The file reveals no more than the release itself.

        Args:
            path: The file to write.

        Raises:
            InputError: The file cannot be written.
        """
        write_model_file(Path(path), self.to_dict())

    def predict(self, data: object, *, id_column: str | None = None) -> NDArray[Any]:
        """Predict the target of new rows.

        Args:
            data: A data frame, a dict of columns or the path of a file, with the columns that the features read.
            id_column: The header of the person's id, by which the values of `per_unit` columns are filled in.

        Returns:
            For each row, the most probable class, the predicted value, the expected count over the row's exposure,
            or a Cox model's hazard relative to its baseline.

        Raises:
            DataError: `data` cannot be loaded.
        """
        predictions = self._predict_rows(data, id_column, {}).values
        if isinstance(self.fitted, FittedClassifier | FittedOrdinal):
            labels: NDArray[Any] = self.classes_[predictions.argmax(axis=1)]
            return labels
        return predictions

    def predict_proba(self, data: object, *, id_column: str | None = None) -> Float64Array:
        """Predict the class probabilities of new rows.

        Args:
            data: As for `predict`.
            id_column: As for `predict`.

        Returns:
            An array with a row for each row of `data` and a column for each of `classes_`.

        Raises:
            InputError: The model has no classes.
            DataError: `data` cannot be loaded.
        """
        if not isinstance(self.fitted, FittedClassifier | FittedOrdinal):
            raise InputError("This model has no probabilities of classes. Use predict.")
        return self._predict_rows(data, id_column, {}).values

    def predict_survival(
        self, data: object, times: Sequence[float], *, id_column: str | None = None
    ) -> Float64Array:
        """Predict a Cox model's probability that each new row has had no event by each of `times`.

        Args:
            data: As for `predict`, with the column of the strata if the model has them.
            times: Times within the bounds of the time column.
            id_column: As for `predict`.

        Returns:
            An array with a row for each row of `data` and a column for each of `times`. It is NaN if the stratum is
            missing.

        Raises:
            InputError: The model is not a Cox model, or a time is outside the bounds.
            DataError: `data` cannot be loaded.
        """
        return self._predict_rows(data, id_column, {}, times).values

    def to_dict(self) -> dict[str, Any]:
        # JSON has no infinity, so an unbounded end of an interval is null.
        rows = [
            {key: None if value in (-math.inf, math.inf) else value for key, value in row.items()}
            for row in self.rows
        ]
        definition = {
            "model": self.fitted,
            "columns": self._get_declarations(self._list_input_names()),
            "read": self._read_options,
        }
        return {
            **super().to_dict(),
            "rows": rows,
            "interval": TOTAL_INTERVAL,
            "confidence": self.fitted.confidence,
            "prediction_only": self.prediction_only,
            **self._build_count_fields(),
            **msgspec.json.decode(msgspec.json.encode(definition)),
        }

    def build_charts(self) -> list[Chart]:
        return [build_coefficient_chart(self.fitted, self.labels)] if self.fitted.effects else []

    def build_blocks(self) -> list[Block]:
        return [coefficient_table.build_coefficient_table(self.fitted, self.rows)]

    def caption(self) -> list[str]:
        return [*coefficient_table.describe_coefficients(self.fitted), *super().caption()]

    def _build_count_fields(self) -> dict[str, int]:
        fields: dict[str, int] = {}
        for name, count in (("n", self.fitted.row_count), ("events", self.fitted.event_count)):
            if count:
                values = coefficient_table.compute_count_interval(count, self.fitted.confidence)
                fields |= {
                    name + suffix: value for suffix, value in zip(INTERVAL_SUFFIXES, values, strict=True)
                }
        return fields

    def _find_noise_dominated_rows(self) -> dict[str, list[int]]:
        return {
            "coefficient": [
                index for index, row in enumerate(self.rows) if math.isinf(row["coefficient_high"])
            ]
        }

    def _list_input_names(self, *, includes_strata: bool = True) -> tuple[str, ...]:
        """Return the columns that predictions read: the features, then any exposure or strata."""
        fitted = self.fitted
        if isinstance(fitted, FittedPoisson) and fitted.exposure is not None:
            return (*fitted.features, fitted.exposure)
        if isinstance(fitted, FittedCox) and fitted.strata is not None and includes_strata:
            return (*fitted.features, fitted.strata)
        return fitted.features

    def _get_declarations(self, names: Sequence[str]) -> dict[str, ColumnDeclaration]:
        """Return the declarations that the columns `names` depend on, with the bounds that training used."""
        charge = self._entry.charge
        declarations = override_declarations(charge.request_record.columns, charge.found_bounds)
        return select_required_declarations(declarations, names)

    def _resolve_columns(self, names: tuple[str, ...]) -> ResolvedColumns:
        """Return the columns `names`, which start with the features, once they are checked against the model."""
        if names in self._resolved_columns:
            return self._resolved_columns[names]
        resolved = resolve_columns(self._get_declarations(names))
        feature_columns = [find_column(resolved[0], name) for name in names]
        check_columns_match_model(self.fitted, feature_columns[: len(self.fitted.features)])
        if isinstance(self.fitted, FittedCox) and names != self.fitted.features:
            check_strata_match_model(self.fitted, feature_columns[-1])
        # Derived columns can double in size at each level, so a small file could occupy the engine for hours.
        node_count = sum(1 for column in feature_columns for _node in column.value.walk())
        if node_count > MAX_NODES + 20 * len(feature_columns):
            raise InputError(
                f"Its features expand to {node_count:,} expression nodes; the maximum is about {MAX_NODES:,}. "
                "Simplify their sql."
            )
        self._resolved_columns[names] = resolved
        return resolved

    def _load_rows(
        self, names: tuple[str, ...], data: object, id_column: str | None, read: Mapping[str, Any]
    ) -> tuple[Table, DataSource]:
        """Load every row of `data`, blank or not. `id_column` is the source's last column, if it is given."""
        source_columns = tuple(replace(column, nullable=True) for column in self._resolve_columns(names)[1])
        if id_column is not None:
            source_columns += (SourceColumn(UNIT_ID_COLUMN, "text", id_column, is_unit_id=True),)
        # The footer of the study's files says nothing about another file's.
        study_options = parse_read_options(dict(read), replace(self._read_options, skip_footer=0))
        source = DataSource(None, source_columns, study_options, keeps_blank_rows=True)
        if not isinstance(data, str | os.PathLike):
            return load_dataset(source, data), source
        source = replace(source, path=Path(data))
        # New rows may have an ordinary header line even if the study's own files do not.
        inherited_options = {key: getattr(study_options, key) for key in _LAYOUT_INDEPENDENT_KEYS}
        plain_source = replace(source, read=parse_read_options(dict(read), ReadOptions(**inherited_options)))
        if plain_source != source:
            with contextlib.suppress(DataError):
                return load_dataset(plain_source), plain_source
        return load_dataset(source), source

    def _predict_rows(
        self,
        data: object,
        id_column: str | None,
        read: Mapping[str, Any],
        times: Sequence[float] | None = None,
    ) -> _RowPredictions:
        """Load `data`, and predict its rows' targets, or their survival if `times` is given."""
        fitted = self.fitted
        survival_times = None if times is None else _parse_times(fitted, times)
        names = self._list_input_names(includes_strata=times is not None)
        table, source = self._load_rows(names, data, id_column, read)
        columns = self._resolve_columns(names)[0]
        inputs = get_feature_inputs(columns, fitted.features if isinstance(fitted, FittedPoisson) else names)
        if isinstance(fitted, FittedPoisson) and fitted.exposure is not None:
            inputs.append(coerce_type(find_column(columns, fitted.exposure), "number").value)
        matrix = table.fetch_matrix(inputs)
        values = compute_predictions(fitted, matrix)
        if isinstance(fitted, FittedPoisson) and fitted.exposure is not None:
            values *= np.clip(matrix[:, -1], 0, MAX_MODEL_MAGNITUDE)
        if isinstance(fitted, FittedCox) and survival_times is not None:
            strata = np.zeros(len(matrix)) if fitted.strata is None else matrix[:, -1]
            values = compute_survival(fitted, values, strata, survival_times)
        return _RowPredictions(values, table, source, columns)


class _RowPredictions(NamedTuple):
    values: Float64Array
    table: Table
    source: DataSource
    columns: dict[str, Column]


class FilePredictions(NamedTuple):
    """The predictions for each row of a file.

    Attributes:
        values: The class probabilities, the survival probabilities, or what `Model.predict` gives.
        ids: The cells of the id column as written, if one was requested.
        undeclared_counts: The number of rows with an undeclared value, by column name.
    """

    values: Float64Array
    ids: list[str | None] | None
    undeclared_counts: dict[str, int]


def predict_file(
    model: Model,
    path: Path,
    id_column: str | None,
    read: Mapping[str, Any],
    times: Sequence[float] | None = None,
) -> FilePredictions:
    """Apply `model` to the file at `path`. The keys of `read` override the model's [read] options."""
    values, table, source, columns = model._predict_rows(path, id_column, read, times)
    ids = None if id_column is None else read_raw_texts(source, len(source.columns) - 1)
    return FilePredictions(values, ids, count_undeclared_rows(table, columns.values()))


def _parse_times(fitted: FittedModel, times: Sequence[float]) -> Float64Array:
    if not isinstance(fitted, FittedCox):
        raise InputError("Only a Cox model predicts survival at given times. Omit the times.")
    low, high = fitted.times[0], fitted.times[-1]
    with contextlib.suppress(TypeError, ValueError):
        values = np.array(times, np.float64, ndmin=1)
        if values.ndim == 1 and np.all((values >= 0) & (values <= high)):
            return values
    raise InputError(
        f"times must be a list of numbers within the bounds of {fitted.time}, from {low:g} to {high:g}."
    )
