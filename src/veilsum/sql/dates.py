"""SQL functions of dates, with the bounds and levels that follow from a column's declared range.

They are composed from a few operators that every engine evaluates alike. A date outside the years 1 to 9999 is null.
"""

import calendar
import datetime
from collections.abc import Callable

from msgspec.structs import replace

from veilsum.errors import QueryError, suggest_name
from veilsum.sql import expressions, functions
from veilsum.sql.expressions import (
    DAYS_PER_PERIOD,
    MONTHS_PER_PERIOD,
    Column,
    Expr,
    build_arithmetic,
    build_constant,
    coerce_type,
)

EPOCH = datetime.date(1970, 1, 1)

_FIELD_RANGES = {"quarter": (1, 4), "month": (1, 12), "week": (1, 53), "day": (1, 31), "doy": (1, 366)}
_FIELD_ALIASES = {"dayofmonth": "day", "dayofyear": "doy", "dayofweek": "dow", "weekofyear": "week"}


def parse_period(name: str) -> str:
    """Return the period that `name` denotes, such as "day" for DAYS."""
    period = name.strip().lower().removesuffix("s")
    periods = DAYS_PER_PERIOD | MONTHS_PER_PERIOD
    if period not in periods:
        raise QueryError(f"A date has no period {name!r:.40}. {suggest_name(period, periods)}")
    return period


def build_field(name: str, column: Column) -> Column:
    """Return `EXTRACT(name FROM column)`."""
    field = _FIELD_ALIASES.get(name.lower(), name.lower())
    column = coerce_type(column, "date")
    if field in ("dow", "isodow"):
        # The epoch is a Thursday. The multiple of 7 keeps the dividend positive from the year 1.
        offset = 7 * 103_000 + (4 if field == "dow" else 3)
        days = replace(_add_number(build_day_number(column), offset), bounds=(0.0, 4e6))
        return _add_number(functions.build_modulo(days, build_constant(7)), int(field == "isodow"))
    if field != "year" and field not in _FIELD_RANGES:
        fields = ["year", *_FIELD_RANGES, "dow", "isodow"]
        raise QueryError(f"A date has no field {name!r:.40}. {suggest_name(field, fields)}")
    limits = _FIELD_RANGES.get(field) or [date.year for date in _get_date_range(column)]
    value = Expr("extract", "number", (column.value,), value=field)
    return functions.build_integer_column(value, expressions.compute_bounds(limits))


def build_day_number(column: Column) -> Column:
    """Return the number of days from `EPOCH` to `column`."""
    column = coerce_type(column, "date")
    limits = [(date - EPOCH).days for date in _get_date_range(column)]
    if limits and column.value.op == "literal":
        return build_constant(limits[0])
    return Column("", Expr("day_number", "number", (column.value,)), expressions.compute_bounds(limits))


def build_difference(period: str, start: Column, end: Column) -> Column:
    """Return the number of boundaries of `period` from `start` to `end`. For weeks, it is whole weeks."""
    if period in DAYS_PER_PERIOD:
        count = build_arithmetic("-", build_day_number(end), build_day_number(start))
        if period == "week":
            count = functions.build_rounding(
                "round_towards_zero", build_arithmetic("/", count, build_constant(7))
            )
    else:
        count = build_arithmetic("-", _build_period_number(period, end), _build_period_number(period, start))
    return functions.build_integer_column(count.value, count.bounds)


def build_complete_years(start: Column, end: Column) -> Column:
    """Return the number of anniversaries of `start` up to `end`, as for an age."""

    def build_digits(column: Column) -> Column:
        """Return the date as the number YYYYMMDD."""
        year, month, day = (build_field(field, column) for field in ("year", "month", "day"))
        year_and_month = build_arithmetic("+", build_arithmetic("*", year, build_constant(100)), month)
        return build_arithmetic("+", build_arithmetic("*", year_and_month, build_constant(100)), day)

    difference = build_arithmetic("-", build_digits(end), build_digits(start))
    return functions.build_rounding(
        "round_towards_zero", build_arithmetic("/", difference, build_constant(10_000))
    )


def build_shifted_date(column: Column, count: Column, period: str) -> Column:
    """Return `column` plus `count` periods. A day that the resulting month lacks becomes its last day."""
    column = coerce_type(column, "date")
    count = functions.build_rounding("round_towards_zero", count)
    if period in DAYS_PER_PERIOD:
        offset = build_arithmetic("*", count, build_constant(DAYS_PER_PERIOD[period]))
        days = build_arithmetic("+", build_day_number(column), offset)
        shift_date: Callable[[datetime.date, int], datetime.date] = _add_days
    else:
        offset = build_arithmetic("*", count, build_constant(MONTHS_PER_PERIOD[period]))
        month = build_arithmetic("+", _build_period_number("month", column), offset)
        start, next_start = (
            build_day_number(Column("", Expr("month_start", "date", (number.value,))))
            for number in (month, _add_number(month, 1))
        )
        same_day = build_arithmetic("+", start, build_field("day", column))
        days = _add_number(expressions.build_extremum("least", [same_day, next_start]), -1)
        shift_date = _add_months
    try:
        limits = [
            shift_date(date, int(limit))
            for date, limit in zip(_get_date_range(column), offset.bounds or (), strict=False)
        ]
    except ValueError, OverflowError:
        limits = []
    if limits and column.value.op == offset.value.op == "literal":
        return build_constant(limits[0])
    return Column(
        "", Expr("from_day_number", "date", (days.value,)), dates=(limits[0], limits[1]) if limits else None
    )


def _get_date_range(column: Column) -> tuple[datetime.date, ...]:
    """Return the first and last day of `column`, or nothing if they are unknown."""
    dates = column.dates or [value for value in column.values if isinstance(value, datetime.date)]
    return (min(dates), max(dates)) if dates else ()


def _build_period_number(period: str, column: Column) -> Column:
    """Return the number of months, quarters or years from the start of the year 0 to `column`."""
    year = build_field("year", column)
    if period == "year":
        return year
    periods = build_arithmetic("*", year, build_constant(12 // MONTHS_PER_PERIOD[period]))
    return build_arithmetic("+", periods, _add_number(build_field(period, column), -1))


def _add_number(column: Column, number: int) -> Column:
    return build_arithmetic("+", column, build_constant(number)) if number else column


def _add_days(date: datetime.date, count: int) -> datetime.date:
    return date + datetime.timedelta(count)


def _add_months(date: datetime.date, count: int) -> datetime.date:
    year, month_index = divmod(12 * date.year + date.month - 1 + count, 12)
    return datetime.date(year, month_index + 1, min(date.day, calendar.monthrange(year, month_index + 1)[1]))
