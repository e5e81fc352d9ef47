"""SQL that normalizes text and parses numbers, booleans and dates in any engine. Invalid input yields null.

Regular expressions use only syntax that RE2, Java and PostgreSQL interpret identically, so they write [0-9]
instead of a digit class, and list whitespace characters explicitly.
"""

import datetime
import re
import string
from collections.abc import Sequence
from typing import Protocol

from sqlglot import exp

from veilsum.config.schema import SourceColumn
from veilsum.data.duckdb import DUCKDB_DIALECT
from veilsum.data.notation import SERIAL_OFFSETS, TIME_FIELDS, NumberNotation, has_two_digit_year
from veilsum.sql import builder as sql
from veilsum.sql.builder import Node, SelectBuilder
from veilsum.sql.expressions import FULL_WIDTH_CHARACTERS, WHITESPACE_CHARACTERS, Scalar, normalize_text

NOT_TRIMMED_ASCII = "^ |[^ -~]| $"
# The characters that normalize to ASCII, in addition to FULL_WIDTH_CHARACTERS.
ASCII_EQUIVALENTS = "\xa0\u037e\u1fef\u212a"
TRUE_WORDS = ("true", "t", "yes", "y")
FALSE_WORDS = ("false", "f", "no", "n")
TIME_OF_DAY = "[0-9]{1,2}:[0-9]{2}[0-9:.]*( ?[ap]m)? ?(z|utc|[+-][0-9:]+)?"
ISO_DATE = f"^([0-9]{{4}}[-/.][0-9]{{1,2}}[-/.][0-9]{{1,2}})([ t]{TIME_OF_DAY})?$"
# Group 1 is a date in any notation. SAS writes a colon before the time.
DATE_WITH_TIME = f"^([^:]*[0-9])(,? +|[t:]){TIME_OF_DAY}$"
MIN_FORMATTED_DATE = datetime.date(1000, 1, 1)
EXCEL_EPOCH = datetime.date(1899, 12, 30)
# From 1900-03-01 to 9999-12-31. Spreadsheet programs disagree on earlier serial numbers.
EXCEL_SERIALS = range(61, 2_958_466)


class CellDialect(Protocol):
    """The engine-specific SQL for converting a cell. No cell value makes any of it raise an error."""

    def cast_to_text(self, cell: Node, storage_type: str) -> Node: ...

    def match_pattern(self, text: Node, pattern: str) -> Node:
        """Return whether the regular expression `pattern` matches anywhere in `text`."""
        ...

    def extract_group(self, text: Node, pattern: str, group: int) -> Node:
        """Return capture `group` of `pattern`. If there is no match, the result is empty or null."""
        ...

    def trim_characters(self, text: Node, characters: str) -> Node: ...

    def normalize_unicode(self, text: Node, case_sensitive: bool = False) -> Node:
        """Return `normalize_text` of any `text`, under Python's Unicode version."""
        ...

    def parse_double(self, builder: SelectBuilder, text: Node) -> Node: ...

    def parse_iso_date(self, builder: SelectBuilder, text: Node) -> Node:
        """Parse `text` written as year-month-day."""
        ...

    def parse_formatted_date(self, builder: SelectBuilder, text: Node, date_format: str) -> Node:
        """Parse `text` with the `strptime` format `date_format`, ignoring its zone. The century of %y is arbitrary."""
        ...


def build_normalized_text(
    text: Node, dialect: CellDialect = DUCKDB_DIALECT, case_sensitive: bool = False
) -> Node:
    """Return `normalize_text` in SQL, with a fast path for trimmed ASCII."""
    slow_path = (
        dialect.match_pattern(text, NOT_TRIMMED_ASCII),
        dialect.normalize_unicode(text, case_sensitive),
    )
    return sql.build_case([slow_path], text if case_sensitive else sql.build_call("LOWER", text))


def normalize_for_ascii_match(text: Node, dialect: CellDialect) -> Node:
    """Return `build_normalized_text` wherever that is ASCII, and some non-ASCII text elsewhere.

    This is enough for a comparison with ASCII. It needs no Unicode tables, so its SQL is much smaller.
    """
    characters = f"{FULL_WIDTH_CHARACTERS}{string.ascii_uppercase}{ASCII_EQUIVALENTS}"
    replacements = "".join(normalize_text(character) or " " for character in characters)
    trimmed = dialect.trim_characters(text, WHITESPACE_CHARACTERS)
    translated = sql.build_text_call("TRANSLATE", trimmed, characters, replacements)
    slow_path = dialect.match_pattern(text, NOT_TRIMMED_ASCII), translated
    return sql.build_case([slow_path], sql.build_call("LOWER", text))


def trim_whitespace(text: Node, dialect: CellDialect) -> Node:
    trimmed = dialect.trim_characters(text, WHITESPACE_CHARACTERS)
    return sql.build_case([(dialect.match_pattern(text, NOT_TRIMMED_ASCII), trimmed)], text)


def replace_minus_sign(text: Node) -> Node:
    """Replace the typographic minus sign (U+2212) in `text` with a hyphen."""
    return sql.build_text_call("REPLACE", text, "−", "-")


def build_between(value: Node, low: Scalar, high: Scalar) -> Node:
    return exp.Between(this=value, low=sql.build_scalar(low), high=sql.build_scalar(high))


def parse_number(dialect: CellDialect, builder: SelectBuilder, text: Node, decimal_mark: str) -> Node:
    if decimal_mark == ",":
        without_points = sql.build_text_call("REPLACE", text, ".", "_")  # a point makes the number invalid
        text = sql.build_text_call("REPLACE", without_points, ",", ".")
    return dialect.parse_double(builder, text)


def strip_notation(dialect: CellDialect, text: Node, notation: NumberNotation) -> Node:
    """Return `text` as a plain number with a decimal point, or empty text if it is not in `notation`."""
    groups = (dialect.extract_group(text, notation.pattern, group) for group in (1, 2))
    return sql.build_text_call("TRANSLATE", sql.build_call("CONCAT", *groups), *notation.translation)


def parse_boolean(normalized_text: Node, number: Node) -> Node:
    """Parse a cell as a boolean, given its `normalized_text` and its value as a `number`."""
    is_true = sql.build_binary(exp.Or, sql.build_in(normalized_text, TRUE_WORDS), sql.build_in(number, [1]))
    is_false = sql.build_binary(exp.Or, sql.build_in(normalized_text, FALSE_WORDS), sql.build_in(number, [0]))
    return sql.build_case([(is_true, exp.true()), (is_false, exp.false())], exp.Null())


def parse_date(
    dialect: CellDialect,
    builder: SelectBuilder,
    raw_text: Node,
    normalized_text: Node,
    column: SourceColumn,
    decimal_mark: str,
) -> Node:
    """Parse a cell with `column.formats`, or else as an ISO date. A time of day or zone is dropped, not applied.

    A cell for which two formats, or two centuries within `column.dates`, give different dates is invalid.
    """
    date_part = dialect.extract_group(normalized_text, ISO_DATE, 1)
    iso_date = dialect.parse_iso_date(builder, sql.build_text_call("TRANSLATE", date_part, "/.", "--"))
    if not column.formats:
        return iso_date
    if any(map(_resembles_iso, column.formats)):
        # Only a typed date, whose text includes a time, is parsed as ISO.
        iso_date = sql.build_case([(dialect.match_pattern(normalized_text, ":"), iso_date)], exp.Null())
    dates = []
    for date_format in column.formats:
        if date_format in SERIAL_OFFSETS:
            number = parse_number(dialect, builder, normalized_text, decimal_mark)
            dates.append(_parse_serial_date(builder, number, SERIAL_OFFSETS[date_format]))
            continue
        date = _parse_formatted_date(dialect, builder, raw_text, normalized_text, date_format)
        dates += (
            _list_centuries(dialect, builder, date, column) if has_two_digit_year(date_format) else [date]
        )
    return _select_unique_date(builder, dates, iso_date)


def _resembles_iso(date_format: str) -> bool:
    """Return whether `date_format` would parse an ISO date with its day and month swapped."""
    return bool(re.match(r"%Y.%d", date_format))


def _parse_formatted_date(
    dialect: CellDialect, builder: SelectBuilder, raw_text: Node, normalized_text: Node, date_format: str
) -> Node:
    """Parse a cell with `date_format`. The cell may have a time of day whether or not the format ends in one."""
    date = dialect.parse_formatted_date(
        builder, dialect.trim_characters(raw_text, WHITESPACE_CHARACTERS), date_format
    )
    if not _resembles_iso(date_format):
        date_part = sql.build_text_call(
            "NULLIF", dialect.extract_group(normalized_text, DATE_WITH_TIME, 1), ""
        )
        date_part = sql.build_call("COALESCE", date_part, normalized_text)
        without_time = dialect.parse_formatted_date(builder, date_part, TIME_FIELDS.sub("", date_format))
        date = builder.bind_value(sql.build_call("COALESCE", date, without_time))
    # %Y would parse the 24 of 01/02/24 as the year 24, and strptime accepts the words "epoch" and "infinity".
    has_full_year = sql.build_binary(exp.GTE, date, sql.build_scalar(MIN_FORMATTED_DATE))
    is_valid = sql.build_binary(exp.And, has_full_year, dialect.match_pattern(normalized_text, "[0-9]"))
    return sql.build_case([(is_valid, date)], exp.Null())


def _parse_serial_date(builder: SelectBuilder, number: Node, offset: int) -> Node:
    """Return the date of the 1900 system's serial number `number + offset`, whose fraction is the time of day."""
    serial = builder.bind_value(sql.build_binary(exp.Add, number, sql.build_integer(offset)))
    is_valid = sql.build_binary(
        exp.And,
        sql.build_binary(exp.GTE, serial, sql.build_integer(max(EXCEL_SERIALS.start, offset))),
        sql.build_binary(exp.LT, serial, sql.build_integer(EXCEL_SERIALS.stop)),
    )
    # The range test comes first, because Spark's FLOOR raises an error if its result overflows a BIGINT.
    days = sql.build_cast(sql.build_call("FLOOR", sql.build_case([(is_valid, serial)], exp.Null())), "INT")
    return sql.build_binary(exp.Add, sql.build_scalar(EXCEL_EPOCH), days)


def _list_centuries(
    dialect: CellDialect, builder: SelectBuilder, date: Node, column: SourceColumn
) -> list[Node]:
    """Return `date` moved to each century of the declared range, and null where that is outside the range."""
    declared_dates = column.dates or [value for value in column.values if isinstance(value, datetime.date)]
    if not declared_dates:
        return []
    first, last = min(declared_dates), max(declared_dates)
    if last.year - first.year > 200:  # every year then fits two centuries
        return []
    without_century = builder.bind_value(
        sql.build_call("SUBSTR", sql.build_cast(date, "TEXT"), sql.build_integer(3))
    )
    dates = []
    for century in range(first.year // 100, last.year // 100 + 1):
        text = sql.build_binary(exp.DPipe, sql.build_string(f"{century:02}"), without_century)
        moved = builder.bind_value(dialect.parse_iso_date(builder, text))
        dates.append(sql.build_case([(build_between(moved, first, last), moved)], exp.Null()))
    return dates


def _select_unique_date(builder: SelectBuilder, dates: Sequence[Node], default: Node) -> Node:
    """Return the value of the non-null `dates` if they agree, null if they differ, and `default` if there is none."""
    if len(dates) <= 1:
        return sql.build_call("COALESCE", *dates, default)
    dates = [builder.bind_value(date) for date in dates]
    earliest, latest = (
        sql.build_call(function, *dates) for function in ("LEAST", "GREATEST")
    )  # both skip nulls
    differs = sql.build_binary(exp.NEQ, earliest, latest)
    return sql.build_case([(differs, exp.Null())], sql.build_call("COALESCE", *dates, default))
