"""Generate synthetic rows that conform to a study's column declarations and to assumptions. No data is read."""

import datetime
import graphlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray
lazy from scipy import special
lazy from scipy.stats import qmc

from veilsum.config.columns import resolve_columns
from veilsum.config.schema import ColumnDeclaration, DataSource, SourceColumn, StudyConfig
from veilsum.data import loader
from veilsum.data.dataset import Table
from veilsum.errors import InputError
from veilsum.plan import Float64Array
from veilsum.simulation.assumptions import ColumnAssumption, get_event_index, list_categories
from veilsum.sql.expressions import Column, Scalar

# These apply to columns that declare no bounds or values.
UNDECLARED_VALUE_COUNT = 10
DEFAULT_BOUNDS = (0.0, 100.0)
DEFAULT_DATES = (datetime.date(2020, 1, 1), datetime.date(2020, 1, UNDECLARED_VALUE_COUNT))

ASSUMPTIONS = (
    "Unless assumed otherwise, synthetic numbers are normally distributed, with each bound three standard deviations "
    f"from the mean. Categories are equally frequent, a text column with no declared values has "
    f"{UNDECLARED_VALUE_COUNT} values, no value is missing, and each person has one row. Columns are independent for "
    "SQL queries, and correlated for other analyses. Events have a constant hazard.",
    "The errors are due to noise alone, and are averaged over non-empty groups. They exclude sampling error and the "
    "bias from clipping and contribution bounds. A mean near one of its bounds has up to 1.4 times the error, or "
    "more if it is mostly noise. The mean of a group with half as many rows has twice the error.",
)

_MAX_LOG_RATIO = 30.0


class RowModel(NamedTuple):
    """The distribution of synthetic rows, beyond what the columns declare.

    Attributes:
        assumptions: The assumed distributions and effects, by column name.
        correlation: The correlation between the latent normal variables of the columns that are not predictors.
        time_columns: For each event of a survival analysis, the column of its time.
        count_columns: The columns that are counts of events.
        treatments: The columns that are assigned at random, and so are correlated with no other.
    """

    assumptions: Mapping[str, ColumnAssumption]
    correlation: float
    time_columns: Mapping[str, str]
    count_columns: Collection[str]
    treatments: Collection[str]


def generate_dataset(
    config: StudyConfig, column_names: Collection[str], row_count: int, model: RowModel
) -> Table:
    """Return a deterministic table of the source columns in `column_names`, in which each row is a privacy unit.

    The rows are a Sobol sequence, so the table has its distribution's associations with little sampling error. Each
    column takes evenly spaced quantiles.
    """
    names = _sort_by_effects(
        [column.name for column in config.source.columns if column.name in column_names], model
    )
    predictors = {name for assumption in model.assumptions.values() for name in assumption.effects}
    outcomes = {name for name, assumption in model.assumptions.items() if assumption.effects}
    # The first dimensions of the sequence are the most uniform.
    dimensions = {
        name: index
        for index, name in enumerate(sorted(names, key=lambda name: name not in predictors | outcomes))
    }
    sequence = qmc.Sobol(len(names) + 1, rng=0).random_base2((row_count - 1).bit_length())[:row_count]
    normals = special.ndtri(sequence.clip(1e-12))
    generator = _ColumnGenerator(config, model)
    for name in names:
        correlation = 0.0 if name in predictors or name in model.treatments else model.correlation
        latent = correlation**0.5 * normals[:, -1] + (1 - correlation) ** 0.5 * normals[:, dimensions[name]]
        generator.add_column(name, (latent.argsort().argsort() + 0.5) / row_count)

    rng = np.random.default_rng(0)
    frame: dict[str, Any] = {}
    for name, values in generator.values.items():
        missing_rate = model.assumptions.get(name, ColumnAssumption()).missing_rate
        if missing_rate:
            values = np.where(rng.random(row_count) < missing_rate, np.array(None), values)
        frame[name] = values.tolist() if values.dtype == object else values
    return load_converted_values(config, frame, range(row_count))


def load_converted_values(
    config: StudyConfig, values: Mapping[str, Any], unit_ids: Sequence[object]
) -> Table:
    """Load `values`, which has source columns by their declared names, already recoded and in standard notation."""
    frame: dict[str, Any] = {"row": list(unit_ids)}
    source_columns = []
    for index, column in enumerate(config.source.columns):
        if column.is_unit_id:
            source_columns.append(SourceColumn(column.name, column.kind, "row", is_unit_id=True))
        elif column.name in values:
            header = f"c{index}"
            frame[header] = values[column.name]
            source_columns.append(
                SourceColumn(
                    column.name,
                    column.kind,
                    header,
                    values=column.values,
                    case_sensitive=column.case_sensitive,
                )
            )
    return loader.load_dataset(DataSource(None, tuple(source_columns)), frame)


def convert_to_source_columns(config: StudyConfig, names: Collection[str]) -> StudyConfig:
    """Return `config` in which the derived columns among `names` are source columns with the same domain."""
    declarations = dict(config.declarations)
    for name in names:
        if declarations[name].sql is not None:
            column = config.columns[name]
            low, high = column.bounds or column.dates or (None, None)
            if column.values:
                declaration = ColumnDeclaration(values=column.values)
            else:
                declaration = ColumnDeclaration(
                    min=low, max=high, bins=column.bins or None, type=column.value.kind
                )
            declarations[name] = replace(declaration, nullable=column.nullable, max_total=column.max_total)
    if declarations == config.declarations:
        return config
    columns, source_columns = resolve_columns(declarations)
    unit_ids = tuple(column for column in config.source.columns if column.is_unit_id)
    source = replace(config.source, columns=source_columns + unit_ids)
    return replace(config, declarations=declarations, columns=columns, source=source)


def interpolate_values(column: Column, positions: Float64Array) -> NDArray[Any]:
    """Map `positions` in [0, 1] uniformly onto the declared range or categories of `column`."""
    if column.values:
        return _select_categories(column.values, positions)
    match column.value.kind:
        case "number":
            low, high = column.bounds or DEFAULT_BOUNDS
            return low + (high - low) * positions
        case "date":
            first, last = column.dates or DEFAULT_DATES
            day_offsets = _scale_to_indices(positions, (last - first).days + 1)
            return (np.datetime64(first) + day_offsets.astype("timedelta64[D]")).astype(object)
        case "bool":
            return _select_categories((False, True), positions)
        case "text":
            return _select_categories(
                [f"value {index}" for index in range(UNDECLARED_VALUE_COUNT)], positions
            )


class _ColumnGenerator:
    """Maps quantile levels to values, one column at a time. A column's predictors must be added before it.

    Attributes:
        values: The values of each column that has been added.
    """

    def __init__(self, config: StudyConfig, model: RowModel) -> None:
        self._config = config
        self._model = model
        self.values: dict[str, NDArray[Any]] = {}
        # The value by which a column acts as a predictor: a number itself, or the index of a category.
        self._scores: dict[str, Float64Array] = {}

    def add_column(self, name: str, levels: Float64Array) -> None:
        """Generate the column `name`, given the quantile level of each row conditional on its predictors."""
        column = _find_describing_column(self._config, name)
        assumption = self._model.assumptions.get(name, ColumnAssumption())
        categories = list_categories(column)
        if categories:
            probabilities = assumption.get_probabilities(len(categories))
            event_index = get_event_index(column)
            # Effects raise the odds of the event, or of later categories.
            order = [1, 0] if event_index == 0 and len(categories) == 2 else list(range(len(categories)))
            log_ratios = self._combine_effects(name, assumption, len(levels), are_ratios=True)
            if name in self._model.time_columns:
                scores = self._generate_events(name, levels, log_ratios, probabilities[event_index])
            else:
                scores = _generate_ordinal(levels, log_ratios, probabilities[order])
            self._scores[name] = scores
            self.values[name] = np.array(categories, object)[order][scores.astype(np.intp)]
        elif column.value.kind != "number":
            self.values[name] = interpolate_values(column, levels)
        else:
            self._scores[name] = self._generate_numbers(name, column, assumption, levels)
            self.values[name] = self._scores[name]

    def _generate_numbers(
        self, name: str, column: Column, assumption: ColumnAssumption, levels: Float64Array
    ) -> Float64Array:
        low, high = column.bounds or DEFAULT_BOUNDS
        if not column.bounds and assumption.mean is not None:
            half_range = 3 * (assumption.stddev or abs(assumption.mean) / 3 or 1)
            low, high = assumption.mean - half_range, assumption.mean + half_range
        if name in self._model.time_columns.values() and assumption.mean is None:
            return np.full(len(levels), high)  # the end of follow-up
        is_count = name in self._model.count_columns
        shifts = self._combine_effects(name, assumption, len(levels), are_ratios=is_count)
        if is_count:
            rates = np.exp(shifts)
            mean = low + (high - low) / 6 if assumption.mean is None else assumption.mean
            counts: Float64Array = np.ceil(
                np.nan_to_num(special.pdtrik(levels, rates * (mean / rates.mean())))
            )
            return counts
        if (assumption.mean is None and assumption.stddev is None) or high <= low:
            positions = 0.5 + special.ndtri(levels) / 6
        else:
            # A beta distribution with the assumed moments, which is skewed if the mean is near a bound.
            mean = 0.5 if assumption.mean is None else (assumption.mean - low) / (high - low)
            stddev = assumption.stddev / (high - low) if assumption.stddev else min(1 / 6, mean, 1 - mean)
            concentration = mean * (1 - mean) / max(stddev, 1e-4) ** 2 - 1
            if concentration <= 0:
                raise InputError(
                    f"No values within the bounds of {name} have the assumed sd. Assume a smaller one."
                )
            positions = special.betaincinv(mean * concentration, (1 - mean) * concentration, levels)
        numbers: Float64Array = np.clip(low + (high - low) * positions + shifts, low, high)
        return numbers

    def _generate_events(
        self, name: str, levels: Float64Array, log_ratios: Float64Array, event_rate: float
    ) -> Float64Array:
        """Return whether each row has its event during its follow-up, and shorten the times of those that do."""
        time_name = self._model.time_columns[name]
        follow_up = np.maximum(self._scores[time_name], 1e-9)
        exposures = np.exp(log_ratios) * follow_up / follow_up.mean()
        log_hazard = _solve_increasing(
            lambda value: -np.expm1(-math.exp(value) * exposures).mean(), event_rate
        )
        fractions = -np.log(levels) / (math.exp(log_hazard) * exposures)
        self.values[time_name] = follow_up * np.minimum(fractions, 1)
        return (fractions < 1).astype(np.float64)

    def _combine_effects(
        self, name: str, assumption: ColumnAssumption, row_count: int, *, are_ratios: bool
    ) -> Float64Array:
        """Return the centred linear predictor of the column `name`."""
        total = np.zeros(row_count)
        for predictor, effect in assumption.effects.items():
            if are_ratios and effect <= 0:
                raise InputError(
                    f"The assumption {name}~{predictor}={effect:g} is a ratio, so it must be above 0."
                )
            scores = self._scores[predictor]
            total += (math.log(effect) if are_ratios else effect) * (scores - scores.mean())
        return total.clip(-_MAX_LOG_RATIO, _MAX_LOG_RATIO) if are_ratios else total


def _generate_ordinal(
    levels: Float64Array, log_odds: Float64Array, probabilities: Float64Array
) -> Float64Array:
    """Return category indices under proportional odds, with these marginal `probabilities`."""
    if log_odds.any():
        levels = ((special.logit(levels) + log_odds).argsort().argsort() + 0.5) / len(levels)
    return np.searchsorted(np.cumsum(probabilities)[:-1], levels).astype(np.float64)


def _solve_increasing(function: Callable[[float], float], target: float) -> float:
    low = -2 * _MAX_LOG_RATIO
    high = 2 * _MAX_LOG_RATIO
    while high - low > 1e-6:
        middle = (low + high) / 2
        if function(middle) < target:
            low = middle
        else:
            high = middle
    return low


def _sort_by_effects(names: Collection[str], model: RowModel) -> list[str]:
    """Return `names` with each column after its predictors, and each event after its time."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for name in names:
        sorter.add(name, *model.assumptions.get(name, ColumnAssumption()).effects)
        if name in model.time_columns:
            sorter.add(name, model.time_columns[name])
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        raise InputError(
            f"The assumed effects form a cycle: {' → '.join(error.args[1])}. Remove one."
        ) from None


def _find_describing_column(config: StudyConfig, name: str) -> Column:
    """Return the column `name`, or if it declares no range or values, a column derived from it that does."""
    original = config.columns[name]
    derived_columns = (
        column
        for column in config.columns.values()
        if column.value.get_column_names() == {name} and column.value.kind == original.value.kind
    )
    candidates = (original, *derived_columns)
    return next((column for column in candidates if column.values or column.bounds or column.dates), original)


def _select_categories(categories: Sequence[Scalar], positions: Float64Array) -> NDArray[Any]:
    values: NDArray[Any] = np.array(categories, object)[_scale_to_indices(positions, len(categories))]
    return values


def _scale_to_indices(positions: Float64Array, count: int) -> NDArray[np.int64]:
    return np.minimum((positions * count).astype(np.int64), count - 1)
