"""The structured form of a result, from which text, CSV and HTML are rendered.

A result describes itself as a list of blocks: tables and paragraphs. Cells hold unescaped values. Each renderer
escapes them for its own format, so a user's text stays text.
"""

import datetime
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from string.templatelib import Template
from typing import Any, Self

INTERVAL_SUFFIXES = ("", "_low", "_high")
"""Suffixes of the column names of an estimate and of its confidence interval."""

# The headings of an interval that allows for noise only, and of one that also allows for sampling error.
NOISE_HEADING = "95% noise interval"
CONFIDENCE_HEADING = "95% confidence interval"


@dataclass(frozen=True, slots=True)
class Number:
    """A formatted number. Renderers mark it if `noise_dominated` is true."""

    text: str
    noise_dominated: bool = False


type Cell = bool | int | float | str | datetime.date | Number | Template | None
"""A plain value, a formatted number, or a t-string that interpolates other cells, such as `t"{mean} ({sd})"`."""


@dataclass(frozen=True)
class ResultTable:
    """A table of cells.

    Attributes:
        header: The heading of each column.
        rows: The cells of each row.
        numeric_columns: The indices of the columns that are aligned to the right.
        title: A line to show above the table.
        indented_rows: The indices of the rows that belong to a heading in an earlier row.
    """

    header: Sequence[Cell]
    rows: Sequence[Sequence[Cell]]
    numeric_columns: Collection[int] = ()
    title: str = ""
    indented_rows: Collection[int] = ()

    @classmethod
    def from_columns(cls, columns: Mapping[str, Sequence[Cell]]) -> Self:
        """Build a table of unformatted values from equally long `columns`."""
        return cls(list(columns), list(zip(*columns.values(), strict=True)))

    @classmethod
    def from_records(
        cls, records: Sequence[Mapping[str, Any]], significant_digits: int | None = None
    ) -> Self:
        """Build a table with a column for each key that occurs in `records`.

        If `significant_digits` is given, floats are rounded to that many digits and aligned to the right.
        """
        names = list(dict.fromkeys(name for record in records for name in record))
        rows = [[record.get(name) for name in names] for record in records]
        if significant_digits is None:
            return cls(names, rows)
        numeric_columns = set()
        for row in rows:
            for index, value in enumerate(row):
                if isinstance(value, float):
                    row[index] = Number(f"{value:.{significant_digits}g}")
                    numeric_columns.add(index)
        return cls(names, rows, numeric_columns)

    @classmethod
    def from_estimates(
        cls,
        columns: Mapping[str, Sequence[Any]],
        noise_dominated_rows: Mapping[str, Collection[int]],
        interval_heading: str,
    ) -> Self:
        """Build a table that shows each estimate beside its interval.

        Args:
            columns: The values by column. An estimate `x` has its interval in `x_low` and `x_high`.
            noise_dominated_rows: For the name of each estimate, the indices of the rows to mark.
            interval_heading: The heading of each column of intervals.
        """
        interval_names = {name + suffix for name in noise_dominated_rows for suffix in INTERVAL_SUFFIXES[1:]}
        header: list[Cell] = []
        cell_columns: list[Sequence[Cell]] = []
        numeric_columns = []
        for name, values in columns.items():
            if name in noise_dominated_rows:
                marked_rows = set(noise_dominated_rows[name])
                estimates = zip(values, columns[f"{name}_low"], columns[f"{name}_high"], strict=True)
                formatted = [
                    format_estimate_cells(value, low, high, noise_dominated=index in marked_rows)
                    for index, (value, low, high) in enumerate(estimates)
                ]
                numeric_columns.append(len(header))
                header += [name, interval_heading]
                cell_columns.append([number for number, _ in formatted])
                cell_columns.append([limits for _, limits in formatted])
            elif name not in interval_names:
                header.append(name)
                cell_columns.append(values)
        return cls(header, list(zip(*cell_columns, strict=True)), numeric_columns)


@dataclass(frozen=True)
class Paragraph:
    """Lines of text between tables, such as the outcome of a hypothesis test."""

    lines: Sequence[Cell]


type Block = ResultTable | Paragraph


def add_noise_columns(
    columns: Mapping[str, list[Any]], noise_dominated_rows: Mapping[str, Collection[int]]
) -> dict[str, list[Any]]:
    """Return `columns`, then a Boolean column `x_mostly_noise` for each estimate `x` that has a marked row."""
    extended = dict(columns)
    for name, indices in noise_dominated_rows.items():
        if marked_rows := set(indices):
            mark_name = f"{name}_mostly_noise"
            while mark_name in extended:
                mark_name += "_"
            extended[mark_name] = [index in marked_rows for index in range(len(columns[name]))]
    return extended


def format_estimate_cells(
    value: float | None, low: float | None, high: float | None, *, noise_dominated: bool = False
) -> tuple[Number, str]:
    """Return `value` and its interval, rounded to two significant digits of the interval's width."""
    if value is None or low is None or high is None:
        return Number("null"), "null"
    decimal_places = 0
    if isinstance(value, float) and high > low:
        decimal_places = max(0, 1 - math.floor(math.log10(high - low)))
    number = Number(f"{value:,.{decimal_places}f}", noise_dominated)
    return number, f"{low:,.{decimal_places}f} to {high:,.{decimal_places}f}"
