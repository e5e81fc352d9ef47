"""What a planner assumes about the rows: rates, means and effects. `--assume KEY=VALUE` states one of them."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from veilsum.config.schema import StudyConfig
from veilsum.errors import InputError, suggest_name
from veilsum.plan import Float64Array
from veilsum.sql.expressions import Column, Scalar, find_column, format_number, normalize_name

MAX_ASSUMPTIONS = 10_000

type AssumedValues = Mapping[str, float]
"""Values by key: `died`, `sex.F`, `age`, `age.sd`, `age.missing` or `died~arm`."""


@dataclass
class ColumnAssumption:
    """The assumed distribution of one column.

    Attributes:
        shares: The share of some categories among the values that are not missing, by index.
        mean: The mean of a number.
        stddev: Its standard deviation.
        missing_rate: The share of rows in which the column is null.
        effects: The effect of each predictor on this column: a ratio, or for a plain number a difference.
    """

    shares: dict[int, float] = field(default_factory=dict)
    mean: float | None = None
    stddev: float | None = None
    missing_rate: float = 0.0
    effects: dict[str, float] = field(default_factory=dict)

    def get_probabilities(self, category_count: int) -> Float64Array:
        """Return the share of each category. Those that have none divide the remainder equally."""
        remainder = max(0.0, 1 - sum(self.shares.values())) / max(1, category_count - len(self.shares))
        probabilities = np.array([self.shares.get(index, remainder) for index in range(category_count)])
        return probabilities / float(probabilities.sum())


def parse_assumptions(config: StudyConfig, values: AssumedValues) -> dict[str, ColumnAssumption]:
    """Validate `values`, and return them by column name.

    Raises:
        InputError: If a key names no column or category, or a value is out of range.
    """
    if not isinstance(values, Mapping) or len(values) > MAX_ASSUMPTIONS:
        raise InputError(
            f'assume must be a mapping of at most {MAX_ASSUMPTIONS:,} keys, such as {{"died": 0.1}}.'
        )
    assumptions: dict[str, ColumnAssumption] = {}
    for key, value in values.items():
        try:
            if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
                raise InputError("The value must be a finite number.")
            _add_assumption(config, assumptions, str(key), float(value))
        except InputError as error:
            raise InputError(f"The assumption {key!s:.60}={value!s:.40} is invalid. {error}") from None
    for name, assumption in assumptions.items():
        total = sum(assumption.shares.values())
        is_complete = assumption.shares and len(assumption.shares) == len(
            list_categories(config.columns[name])
        )
        if total > 1.02 or (is_complete and total < 0.98):
            raise InputError(f"The assumed shares of {name} add up to {total:g}, but must add up to 1.")
    return assumptions


def list_categories(column: Column) -> tuple[Scalar, ...]:
    """Return the declared categories of `column`. A condition has two."""
    return column.values or ((False, True) if column.value.kind == "bool" else ())


def get_event_index(column: Column) -> int:
    """Return the index of the category whose rate a bare assumption states: true or 1, or else the last."""
    categories = list_categories(column)
    return categories.index(1) if set(categories) == {0, 1} else len(categories) - 1


def _add_assumption(
    config: StudyConfig, assumptions: dict[str, ColumnAssumption], key: str, value: float
) -> None:
    column, separator, detail = _split_key(config, key)
    assumption = assumptions.setdefault(column.name, ColumnAssumption())
    categories = list_categories(column)
    labels = [normalize_name(_format_category(category)) for category in categories]
    keyword = normalize_name(detail)
    if not categories and column.value.kind != "number" and keyword != "missing":
        raise InputError(f"{column.name} is neither a number nor a column with declared values.")
    if separator == "~":
        predictor = find_column(config.columns, detail)
        if predictor is column or not (list_categories(predictor) or predictor.value.kind == "number"):
            raise InputError("The predictor must be another column: a number, or one with declared values.")
        assumptions.setdefault(predictor.name, ColumnAssumption())
        assumption.effects[predictor.name] = value
    elif separator and keyword in labels:
        assumption.shares[labels.index(keyword)] = _validate_share(value)
    elif keyword == "missing":
        assumption.missing_rate = _validate_share(value)
    elif not categories:
        _add_moment(column, assumption, keyword, value)
    elif separator:
        raise InputError(f"{column.name} has no category {detail!r:.40}. {suggest_name(keyword, labels)}")
    elif len(categories) == 2:
        assumption.shares[get_event_index(column)] = _validate_share(value)
    else:
        raise InputError(
            f"{column.name} does not have two categories, so name one, as in "
            f"{column.name}.{_format_category(categories[0])}=0.1."
        )


def _add_moment(column: Column, assumption: ColumnAssumption, keyword: str, value: float) -> None:
    if keyword == "sd":
        if value <= 0:
            raise InputError("A standard deviation must be above 0.")
        assumption.stddev = value
    elif keyword in ("", "mean"):
        low, high = column.bounds or (-math.inf, math.inf)
        if not low < value < high:
            raise InputError(f"The mean of {column.name} must lie between its bounds, {low:g} and {high:g}.")
        assumption.mean = value
    else:
        raise InputError(f"{column.name} is a number, so the key must end in .mean, .sd or .missing.")


def _split_key(config: StudyConfig, key: str) -> tuple[Column, str, str]:
    """Return the column that begins `key`, the separator and the rest. A column's name may contain a separator."""
    columns = {normalize_name(name): column for name, column in config.columns.items()}
    ends = [index for index, character in enumerate(key) if character in ".~"] + [len(key)]
    for end in reversed(ends):
        if column := columns.get(normalize_name(key[:end])):
            return column, key[end : end + 1], key[end + 1 :]
    return find_column(config.columns, key[: ends[0]]), "", ""


def _format_category(category: Scalar) -> str:
    return format_number(category) if isinstance(category, float) else str(category)


def _validate_share(value: float) -> float:
    if not 0 < value < 1:
        raise InputError("A share must lie between 0 and 1: write 0.1 for 10%.")
    return value
