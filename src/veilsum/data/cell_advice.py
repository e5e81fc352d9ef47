"""Errors for an invalid or ambiguous cell, with the declaration that gives its value. For the data owner only.

Where a cell has two readings, both declarations are offered, and the data owner chooses.
"""

import datetime
import json
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from sqlglot import exp

from veilsum.config.schema import DataSource, ReadOptions, SourceColumn
from veilsum.data.batches import RowLocation, SourceBatch, get_raw_column_name
from veilsum.data.conversion import is_valid_text
from veilsum.data.duckdb import DUCKDB_DIALECT, Connection, format_sql
from veilsum.data.load_errors import (
    MAX_QUOTED_LENGTH,
    InvalidCell,
    format_column_location,
    format_title_hint,
    select_invalid_cell,
)
from veilsum.data.normalization import CellDialect
from veilsum.data.notation import (
    APOSTROPHES,
    EXCEL_FORMAT,
    SPACES,
    NumberNotation,
    get_number_notation,
    has_two_digit_year,
)
from veilsum.errors import DataError, mark_private
from veilsum.sql import builder as sql
from veilsum.sql.builder import Node

LIMIT_PATTERN = re.compile(
    r"[<>≤≥＜＞]|\d\+$|"
    r"\b(below|above|under|over|less|more|trace|undetect\w*|not detected|n\.?d|bl?[dq]l?|[lu]?lo[dq])\b",
    re.IGNORECASE,
)
NUMBER_PARTS = re.compile(r"[−+-]?([^\d.,−+-]*)([−+-]?[.,]?\d(?:.*\d)?)(\D*)")
MULTIPLIERS = (
    "k",
    "m",
    "mn",
    "b",
    "bn",
    "thousand",
    "million",
    "billion",
    "-",
)  # suffixes that change the value
MIN_GROUPED_NUMBER = 1000  # the smallest number with a thousands separator
ONE_CENTURY = (datetime.date(2000, 1, 1), datetime.date(2099, 12, 31))
SERIAL_DATE = re.compile(r"\d{5}([.,]\d+)?")
DATE_PARTS = re.compile(
    r"(\d{1,2}|[a-z]{3,})([ ./-]*)(\d{1,2}|[a-z]{3,})([ ,./-]*)(\d{4}|\d{2})\b", re.IGNORECASE
)


class CellAdvice(NamedTuple):
    cause: str  # completes a sentence whose subject is the cell
    fix: str  # may be derived from the cell


def create_invalid_cell_error(
    label: str, source: DataSource, cell: InvalidCell, location: RowLocation | None = None
) -> DataError:
    """Return the error for `cell`, which is at `location` in the table named `label`."""
    column = source.columns[cell.column_index]
    excerpt = cell.text
    if len(excerpt) > MAX_QUOTED_LENGTH:
        excerpt = excerpt[:MAX_QUOTED_LENGTH] + "…"
    cause, fix = explain_invalid_cell(column, source.read, cell.text)
    return DataError(
        f"{format_column_location(label, column, location)}: {mark_private(repr(excerpt))} {cause}. {mark_private(fix)}"
        + format_title_hint(location, source.read)
    )


def reject_ambiguous_decimal_marks(connection: Connection, batch: SourceBatch, source: DataSource) -> None:
    """Raise `DataError` if every decimal mark in a numeric column could be a thousands separator.

    The rows can only make the load fail; they never change how the column is parsed.
    """
    texts = build_ambiguous_texts(DUCKDB_DIALECT, source, batch.types, batch.has_ambiguous_decimal_mark)
    if not texts:
        return
    [row] = connection.execute(format_sql(sql.build_select(texts.values(), batch.source))).fetchall()
    if cell := select_invalid_cell(texts, row):
        location = batch.find_row(cell.column_index, cell.text)
        raise create_ambiguous_number_error(batch.label, source, cell, location)


def build_ambiguous_texts(
    dialect: CellDialect, source: DataSource, storage_types: Sequence[str], is_point_ambiguous: bool = False
) -> dict[int, Node]:
    """Return, by column index, an aggregate that is a cell such as 48,000 if no cell shows what its mark means.

    A column is skipped if it declares its own `decimal`, or if `thousands` or its range settles the meaning.
    """
    aggregates = {}
    for column_index, (column, storage_type) in enumerate(zip(source.columns, storage_types, strict=True)):
        notation = get_number_notation(column, source.read)
        mark = notation.decimal_mark
        if column.kind != "number" or storage_type != "VARCHAR" or column.decimal or notation.thousands:
            continue
        has_small_range = column.bounds and max(map(abs, column.bounds)) < MIN_GROUPED_NUMBER
        if has_small_range if mark == "," else not is_point_ambiguous:
            continue
        cell = sql.build_column(get_raw_column_name(column_index))
        is_ambiguous = dialect.match_pattern(cell, f"^[^0-9.,]*[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}[^0-9.,]*$")
        # Any other cell with the mark yields empty text, which is the minimum.
        text = sql.build_case([(is_ambiguous, cell)], sql.build_string(""))
        text = sql.build_case([(dialect.match_pattern(cell, f"[{mark}][0-9]"), text)], exp.Null())
        aggregates[column_index] = sql.build_text_call("NULLIF", sql.build_call("MIN", text), "")
    return aggregates


def create_ambiguous_number_error(
    label: str, source: DataSource, cell: InvalidCell, location: RowLocation | None = None
) -> DataError:
    """Return the error for a `cell` that `build_ambiguous_texts` found."""
    column = source.columns[cell.column_index]
    fix = _suggest_marks(column, get_number_notation(column, source.read).decimal_mark)
    excerpt = mark_private(repr(cell.text[:MAX_QUOTED_LENGTH]))
    return DataError(f"{format_column_location(label, column, location)}: {excerpt} is ambiguous. {fix}")


def explain_invalid_cell(column: SourceColumn, options: ReadOptions, text: str) -> CellAdvice:
    """Return the advice for a cell of `column` that contains `text` and cannot be loaded."""
    text = text.strip()
    if column.is_unit_id:
        return _explain_missing_id(column, options, text)
    if not column.nullable and is_valid_text(msgspec.structs.replace(column, nullable=True), options, text):
        return CellAdvice(
            "is a missing or undeclared value, but the column has nullable = false",
            f"Add it to `values` or `recode` of {column.name!r} if it is a value, or else remove nullable = false.",
        )
    if column.kind == "bool":
        return CellAdvice("is not true, false, yes, no, 1 or 0", _suggest_code(column, text))
    if column.kind == "date":
        return _explain_invalid_date(column, options, text)
    if LIMIT_PATTERN.search(text):
        return CellAdvice("is not a number, but a limit", _suggest_recode(column, text))
    fix = _suggest_notation(column, get_number_notation(column, options), text)
    return CellAdvice("is not a number", fix or _suggest_code(column, text))


def _suggest_marks(column: SourceColumn, mark: str) -> str:
    """Return the declarations for both meanings of `mark` in a number such as 48,000."""
    as_separator = _format_setting(column, decimal="," if mark == "." else ".", thousands=mark)
    as_decimal_mark = _format_setting(column, decimal=mark)
    return f"If {mark!r} separates thousands, {as_separator} If it is the decimal mark, {as_decimal_mark}"


def _format_setting(column: SourceColumn, **settings: object) -> str:
    pairs = (f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items() if value)
    return f"set {', '.join(pairs)} for the column {column.name!r}."


def _suggest_recode(column: SourceColumn, text: str) -> str:
    key = json.dumps(text[:MAX_QUOTED_LENGTH], ensure_ascii=False)
    return f"Choose its value with recode = {{ {key} = … }} for the column {column.name!r}."


def _suggest_code(column: SourceColumn, text: str) -> str:
    if column.kind == "number" and re.search(r"\d", text):  # a measurement, which must not be discarded
        return _suggest_recode(column, text)
    return (
        f"If it means that the value is missing, list it under `missing` of {column.name!r}. "
        "Otherwise give its value under `recode`."
    )


def _explain_missing_id(column: SourceColumn, options: ReadOptions, text: str) -> CellAdvice:
    cause = "cannot be given to a person"
    if is_valid_text(column, msgspec.structs.replace(options, missing=()), text):
        return CellAdvice(
            f"{cause}, because it is a code in `missing` under [read]",
            "If it is a real id, move that code to the `missing` of each column that uses it.",
        )
    return CellAdvice(
        cause,
        "The id is empty, a missing code or a rounded number. Export ids from their source as text or integers.",
    )


def _suggest_notation(column: SourceColumn, declared: NumberNotation, text: str) -> str | None:
    """Return the declaration under which `text` is a number, or None if that would contradict `declared`."""
    match = NUMBER_PARTS.fullmatch(text)
    if not match:
        return None
    prefix, digits, suffix = (part.strip() for part in match.groups())
    is_currency = re.fullmatch("[A-Z]{3}|", prefix) or unicodedata.category(prefix[-1]) == "Sc"
    if not is_currency or suffix.lower() in MULTIPLIERS:
        return None
    if (prefix and declared.prefix not in ("", prefix)) or (suffix and declared.suffix not in ("", suffix)):
        return None
    if NumberNotation(declared.decimal_mark, declared.thousands).parse_number(digits) is not None:
        if not (prefix or suffix):
            return None
        setting = _format_setting(column, prefix=prefix, suffix=suffix)
        return f"If {prefix or suffix!r} is the unit of the whole column, {setting}"
    if column.thousands:
        return None
    readings = [
        NumberNotation(mark, thousands)
        for mark in ".,"
        for thousands in ("", ",", ".", SPACES[0], APOSTROPHES[0])
        if thousands != mark and NumberNotation(mark, thousands).parse_number(digits) is not None
    ]
    if not readings:
        return None
    if len({reading.parse_number(digits) for reading in readings}) > 1:
        return _suggest_marks(column, "," if "," in digits else ".")
    reading = min(
        readings, key=lambda reading: (bool(reading.thousands), reading.decimal_mark != declared.decimal_mark)
    )
    setting = _format_setting(column, decimal=reading.decimal_mark, thousands=reading.thousands)
    return f"If the whole column uses this notation, {setting}"


def _explain_invalid_date(column: SourceColumn, options: ReadOptions, text: str) -> CellAdvice:
    def is_valid(*formats: str) -> bool:
        """Return whether `text` is a date in `formats`, whatever the declared range."""
        relaxed = msgspec.structs.replace(column, formats=formats, dates=ONE_CENTURY, nullable=True)
        return is_valid_text(relaxed, options, text)

    matching_formats = list(filter(is_valid, column.formats))
    if len(matching_formats) > 1:
        return CellAdvice(
            f"is ambiguous, because it fits the formats {' and '.join(map(repr, matching_formats))}",
            f"Keep one of them in the `format` of {column.name!r}. A site sets its own under [sites.NAME.columns].",
        )
    if matching_formats and has_two_digit_year(matching_formats[0]):
        return CellAdvice(
            "has a two-digit year that does not fit exactly one century of the declared range",
            f"Set `min` and `max` of {column.name!r} to dates that include it and are less than 100 years apart, "
            "or give its date under `recode`.",
        )
    notation = (
        f"of the format {' or '.join(map(repr, column.formats))}"
        if column.formats
        else "written as 2024-12-31"
    )
    formats = list(filter(is_valid, _list_date_formats(text)))
    # A second format with the day and month swapped would leave most cells ambiguous, or half of them misread.
    if any(
        _swap_day_and_month(date_format) in column.formats for date_format in formats if "%m" in date_format
    ):
        fix = f"If the day and month are in the other order, {_format_setting(column, format=formats[0])}"
    elif formats:
        choices = (json.dumps([*column.formats, name] if column.formats else name) for name in formats)
        purpose = "To read it" if len(formats) == 1 else "Depending on the order of its fields"
        fix = f"{purpose}, set format = {' or format = '.join(choices)} for the column {column.name!r}."
        if formats == [EXCEL_FORMAT]:
            fix += ' If it was exported from a workbook that uses the 1904 date system, write "excel1904" instead.'
    else:
        fix = f"If it is a date in another notation, add that to the `format` of {column.name!r}. "
        fix += _suggest_code(column, text)
    return CellAdvice(f"is not a date {notation}", fix)


def _swap_day_and_month(date_format: str) -> str:
    return re.sub("%[dm]", lambda match: "%m" if match[0] == "%d" else "%d", date_format)


def _list_date_formats(text: str) -> list[str]:
    """Return the formats that `text` may have, judging by its shape."""
    if SERIAL_DATE.fullmatch(text):
        return [EXCEL_FORMAT]
    match = DATE_PARTS.match(text)
    if not match:
        return []
    first, first_separator, second, second_separator, year = match.groups()
    name = first if first.isalpha() else second
    month = "%m" if name.isdigit() else "%b" if len(name) == 3 else "%B"
    orders = [("%d", month, "%Y"), (month, "%d", "%Y")]
    if len(year) == 2:
        orders = [("%d", month, "%y"), (month, "%d", "%y"), ("%y", month, "%d")]
    elif text.isdigit():
        orders.append(("%Y", month, "%d"))
    return [f"{left}{first_separator}{middle}{second_separator}{right}" for left, middle, right in orders]
