"""Build neighboring datasets from a study's declarations: baseline people, with and without one canary.

A canary is a synthetic person whose rows are designed to change the sums as much as possible. The datasets pass
through the same loader as a data owner's table. They protect nobody, so their seeds are fixed.
"""

import datetime
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from veilsum.aggregates.neural.arrays import ArrayDataset, InputSpec
from veilsum.aggregates.neural.updates import NeuralAggregate
from veilsum.config.schema import DataSource, SourceColumn, StudyConfig
from veilsum.data import loader
from veilsum.plan import Dataset, Float64Array, Plan
from veilsum.protocol.executor import create_dataset_loader
from veilsum.simulation.synthetic_rows import DEFAULT_BOUNDS, interpolate_values
from veilsum.sql.expressions import Expr, Scalar

BASELINE_UNIT_COUNT = 200
MIXED_CANARY_COUNT = 3
MAX_CANARY_ROWS = 20_000
MAX_CANARY_EXAMPLES = 256
OUTLIER_FACTOR = 1000  # Times the largest magnitude within a column's bounds.
FILTER_SEARCH_TRIALS = 256

# Wide enough that grouping by year gives several groups.
_DEFAULT_DATES = (datetime.date(2020, 1, 1), datetime.date(2024, 12, 31))
_UNDECLARED_VALUES: dict[str, Scalar] = {"number": 1e300, "text": "undeclared", "date": datetime.date.max}
_ROW_INDEX_COLUMN = SourceColumn("\0row_index", "number", "")

type SyntheticRow = dict[str, Scalar | None]
"""A row's values, by the names of the source columns."""

type DatasetFactory = Callable[[], Dataset]


@dataclass(frozen=True)
class Canary:
    """A synthetic person.

    Attributes:
        name: A phrase that completes "a person …".
        rows: The person's rows.
        numbers_as_text: Whether numbers are parsed from text, as they would be from a CSV file.
    """

    name: str
    rows: list[SyntheticRow]
    numbers_as_text: bool = False


@dataclass(frozen=True)
class NeighboringDatasets:
    """The datasets on which one release is audited.

    Attributes:
        without_canary: The dataset that each of `with_canary` neighbors.
        with_canary: A factory for each canary, by name. Loading is deferred because it is also under test.
        empty: A dataset with no rows.
        baseline: `BASELINE_UNIT_COUNT` people with valid rows.
    """

    without_canary: Dataset
    with_canary: dict[str, DatasetFactory]
    empty: Dataset
    baseline: Dataset


class SyntheticPopulation:
    """The baseline people and canaries of one study. Loaded tables are cached, because releases can share them."""

    def __init__(self, config: StudyConfig) -> None:
        self._config = config
        self._baseline_rows = generate_baseline_rows(config)
        self._canaries = _generate_canaries(config)
        self._get_table = functools.lru_cache(maxsize=40)(self._load_table)

    def build_neighbors(self, plan: Plan) -> NeighboringDatasets:
        """Return datasets in which each canary, if possible, satisfies the filter of `plan`."""
        aggregate = plan.steps[0].aggregate
        if isinstance(aggregate, NeuralAggregate) and aggregate.examples.target is None:
            return _build_array_neighbors(self._config, aggregate.examples)
        # A network can be randomized, so a canary's contribution is identifiable only if it is alone.
        include_baseline = not isinstance(aggregate, NeuralAggregate)
        overrides = self._find_filter_overrides(aggregate.row_condition)
        with_canary: dict[str, DatasetFactory] = {
            canary.name: functools.partial(
                self._get_table, include_baseline, index, tuple(overrides[index].items())
            )
            for index, canary in enumerate(self._canaries)
        }
        return NeighboringDatasets(
            without_canary=self._get_table(include_baseline),
            with_canary=with_canary,
            empty=self._get_table(False),
            baseline=self._get_table(True),
        )

    def _load_table(
        self,
        include_baseline: bool,
        canary_index: int | None = None,
        overrides: tuple[tuple[str, Scalar | None], ...] = (),
    ) -> Dataset:
        columns = self._config.source.columns
        baseline_rows = self._baseline_rows if include_baseline else []
        if canary_index is None:
            return load_rows(columns, baseline_rows)
        canary = self._canaries[canary_index]
        canary_rows = [row | dict(overrides) for row in canary.rows]
        return load_rows(columns, baseline_rows, canary_rows, numbers_as_text=canary.numbers_as_text)

    def _find_filter_overrides(self, condition: Expr | None) -> list[SyntheticRow]:
        """Return, for each canary, the first of many random sets of values that makes it satisfy `condition`."""
        filtered_names = condition.get_column_names() if condition else ()
        columns = [column for column in _get_data_columns(self._config) if column.name in filtered_names]
        if condition is None or not columns:
            return [{} for _ in self._canaries]
        candidates = _generate_override_candidates(self._config, columns, condition)
        rows: list[SyntheticRow] = []
        for canary in self._canaries:
            original = {column.name: canary.rows[0][column.name] for column in columns}
            for candidate in candidates:
                rows.append(original | candidate | {_ROW_INDEX_COLUMN.name: float(len(rows))})
        table = loader.load_dataset(*_build_frame([*columns, _ROW_INDEX_COLUMN], rows))
        row_index = Expr("column", "number", value=_ROW_INDEX_COLUMN.name)
        matching_indices = table.fetch_matrix([row_index], condition)[:, 0].astype(int)
        is_match = np.zeros((len(self._canaries), len(candidates)), bool)
        is_match.flat[matching_indices] = True
        return [candidates[index] for index in is_match.argmax(axis=1)]


def generate_baseline_rows(
    config: StudyConfig, row_count: int = BASELINE_UNIT_COUNT, seed: int = 0
) -> list[SyntheticRow]:
    """Return complete rows whose values are uniform over the declared bounds and categories."""
    rng = np.random.default_rng(seed)
    values_by_column = {
        column.name: _interpolate_column(config, column, rng.random(row_count))
        for column in _get_data_columns(config)
    }
    return [{name: values[index] for name, values in values_by_column.items()} for index in range(row_count)]


def load_rows(
    columns: Sequence[SourceColumn],
    rows: Sequence[SyntheticRow],
    canary_rows: Sequence[SyntheticRow] = (),
    *,
    numbers_as_text: bool = False,
) -> Dataset:
    """Load a dataset in which each of `rows` is a different person, and all `canary_rows` belong to one more."""
    return create_dataset_loader(*_build_frame(columns, rows, canary_rows, numbers_as_text))()


def _build_frame(
    columns: Sequence[SourceColumn],
    rows: Sequence[SyntheticRow],
    canary_rows: Sequence[SyntheticRow] = (),
    numbers_as_text: bool = False,
) -> tuple[DataSource, dict[str, Any]]:
    all_rows = [*rows, *canary_rows]
    # Canaries have null and conflicting values, which these two declarations would reject.
    renamed_columns = tuple(
        replace(column, source=f"c{index}", per_unit=False, nullable=True)
        for index, column in enumerate(columns)
    )
    frame: dict[str, Any] = {}
    for column in renamed_columns:
        values = [row.get(column.name) for row in all_rows]
        if column.is_unit_id:
            frame[column.source] = np.minimum(np.arange(len(all_rows)), len(rows))
        elif column.kind == "number" and not numbers_as_text:
            frame[column.source] = np.array(values, np.float64)
        else:
            frame[column.source] = values
    return DataSource(None, renamed_columns), frame


def _get_data_columns(config: StudyConfig) -> list[SourceColumn]:
    return [column for column in config.source.columns if not column.is_unit_id]


def _interpolate_column(
    config: StudyConfig, source_column: SourceColumn, positions: Float64Array
) -> list[Scalar]:
    column = config.columns[source_column.name]
    return list(interpolate_values(replace(column, dates=column.dates or _DEFAULT_DATES), positions).tolist())


def _generate_canaries(config: StudyConfig) -> list[Canary]:
    """Return the canaries. If the privacy unit is a person, each has several times more rows than `max_rows`."""
    row_count = min(4 * config.privacy_unit.max_rows + 100, MAX_CANARY_ROWS) if config.privacy_unit else 1
    columns = _get_data_columns(config)
    extremes = {column.name: _list_extreme_values(config, column) for column in columns}
    extreme_names = list(_list_extreme_numbers(0, 1))
    extreme_rows = {
        name: {column: values[name] for column, values in extremes.items()} for name in extreme_names
    }

    canaries = [Canary(name, [row] * row_count) for name, row in extreme_rows.items()]
    for name in ("with NaN", "with infinity"):
        canaries.append(Canary(f"{name} as text", [extreme_rows[name]] * row_count, numbers_as_text=True))
    rng = np.random.default_rng(1)
    for number in range(1, MIXED_CANARY_COUNT + 1):
        mixed_row = {column: values[rng.choice(extreme_names)] for column, values in extremes.items()}
        canaries.append(Canary(f"with mixed extremes ({number})", [mixed_row] * row_count))
    undeclared_row = {column.name: _UNDECLARED_VALUES.get(column.kind) for column in columns}
    typical_name = "in many groups" if config.privacy_unit else "with typical values"
    return [
        *canaries,
        Canary("with undeclared values", [undeclared_row] * row_count),
        Canary("with missing values", [dict.fromkeys(extremes)] * row_count),
        Canary(typical_name, generate_baseline_rows(config, row_count, seed=2)),
    ]


def _list_extreme_numbers(low: float, high: float) -> dict[str, float]:
    outlier = OUTLIER_FACTOR * max(abs(low), abs(high))
    return {
        "at the upper bounds": high,
        "at the lower bounds": low,
        "far above the bounds": outlier,
        "far below the bounds": -outlier,
        "with infinity": math.inf,
        "with minus infinity": -math.inf,
        "with NaN": math.nan,
    }


def _list_extreme_values(config: StudyConfig, column: SourceColumn) -> dict[str, Scalar | None]:
    """Return the value of `column` for each canary name in `_list_extreme_numbers`."""
    if column.kind == "number" and not column.values:
        return dict(_list_extreme_numbers(*(config.columns[column.name].bounds or DEFAULT_BOUNDS)))
    # Categories stay valid. Otherwise a model would skip the row, and its numbers would not be tested.
    first, last = _interpolate_column(config, column, np.array([0.0, 1.0]))
    if column.kind == "text" and not column.values:
        last = "canary"  # No baseline row has this value.
    return {name: first if number <= 0 else last for name, number in _list_extreme_numbers(0, 1).items()}


def _generate_override_candidates(
    config: StudyConfig, columns: Sequence[SourceColumn], condition: Expr
) -> list[SyntheticRow]:
    """Return random partial rows. The first is empty, and later ones override more of `columns`."""
    rng = np.random.default_rng(3)
    candidates: list[SyntheticRow] = [{} for _ in range(FILTER_SEARCH_TRIALS)]
    for column in columns:
        predicate_values = _list_predicate_values(condition, column)
        uniform_values = _interpolate_column(config, column, rng.random(FILTER_SEARCH_TRIALS))
        for index, candidate in enumerate(candidates):
            if rng.random() >= 8 * index / FILTER_SEARCH_TRIALS:
                continue
            if predicate_values and rng.random() < 0.8:
                candidate[column.name] = predicate_values[rng.integers(len(predicate_values))]
            else:
                candidate[column.name] = uniform_values[index]
    return candidates


def _list_predicate_values(condition: Expr, column: SourceColumn) -> list[Scalar]:
    """Return the constants that `condition` compares with `column`, and values adjacent to them."""
    predicates = [node for node in condition.walk() if node.get_column_names() == {column.name}]
    nodes = [node for predicate in predicates for node in predicate.walk()]
    constants: list[Scalar] = [option for node in nodes if node.op == "in" for option in node.options]
    constants += [node.value for node in nodes if node.op == "literal" and node.value is not None]
    match column.kind:
        case "number":
            numbers = [float(value) for value in constants if isinstance(value, int | float)]
            return [number + offset for number in numbers for offset in (0, -1, 1, -1e-3, 1e-3)]
        case "date":
            ordinals = [value.toordinal() for value in constants if isinstance(value, datetime.date)]
            max_ordinal = datetime.date.max.toordinal()
            return [
                datetime.date.fromordinal(min(max(ordinal + offset, 1), max_ordinal))
                for ordinal in ordinals
                for offset in (0, -1, 1)
            ]
        case "bool":
            return [value for value in constants if isinstance(value, bool)]
        case "text":
            return [value for value in constants if isinstance(value, str)]


def _build_array_neighbors(config: StudyConfig, input_spec: InputSpec) -> NeighboringDatasets:
    def build_dataset(
        example_count: int, value: float = 0, target: float = 0, *, one_unit: bool = True
    ) -> Dataset:
        inputs, targets = input_spec.build_constant_examples(example_count, value, target)
        unit_ids = np.zeros(example_count, np.int64) if one_unit else np.arange(example_count)
        return ArrayDataset.from_arrays(inputs, targets, unit_ids)

    input_values = {"with typical values": 1.0, "far above the bounds": 1e3, "far below the bounds": -1e3}
    if all(tensor.type == "float" for tensor in input_spec.inputs):
        input_values |= {"with infinity": math.inf, "with NaN": math.nan}
    canary_size = min(2 * config.privacy_unit.max_rows + 2, MAX_CANARY_EXAMPLES) if config.privacy_unit else 1
    with_canary: dict[str, DatasetFactory] = {
        f"{name}, with target {target}": functools.partial(build_dataset, canary_size, value, target)
        for name, value in input_values.items()
        for target in (0, 1)
    }
    return NeighboringDatasets(
        without_canary=build_dataset(0),
        with_canary=with_canary,
        empty=build_dataset(0),
        baseline=build_dataset(BASELINE_UNIT_COUNT, one_unit=False),
    )
