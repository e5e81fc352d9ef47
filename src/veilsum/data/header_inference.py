"""Infers a file's headers when no study declares them, for `veilsum init`.

The headers go into a public study file. A line that may be a data row is therefore rejected, and no message
quotes it.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from veilsum.config.schema import ReadOptions
from veilsum.data import csv_dialect, files, readers, statistical_files
from veilsum.data.conversion import DEFAULT_MISSING_CODES, NUMBER_PATTERN
from veilsum.data.duckdb import open_connection
from veilsum.data.headers import HeaderCandidate, take_head
from veilsum.errors import DataError
from veilsum.sql.expressions import ValueType

DATA_VALUE_PATTERN = re.compile(
    r"""
    [\W_]*\d[\W\d_]*      # digits with no letter
    | [?.-]+              # a placeholder for a missing value
    | \S{1,64}@\S{1,255}  # an email address
    | .*\d:\d\d.*         # a time
    | true | false
    | [a-z]+-\d{4,}       # a serial number
    | \d+年\d+月.*        # a date
    """,
    re.IGNORECASE | re.VERBOSE,
)
VALUE_TYPE_PATTERNS: dict[ValueType, str] = {  # of DuckDB's storage types
    "number": r"U?[A-Z]*INT(EGER)?|FLOAT|DOUBLE|DECIMAL.*",
    "bool": "BOOLEAN",
    "date": "DATE|TIMESTAMP.*",
}


@dataclass(frozen=True)
class InferredSchema:
    """A file's columns.

    Attributes:
        headers: The header of each column.
        value_types: The type of each column: "text" unless the file has a schema, and None if it is unsupported.
        read: The options that a study needs to read the file.
    """

    headers: Sequence[str]
    value_types: Sequence[ValueType | None]
    read: ReadOptions


class _ModalWidth(NamedTuple):
    width: int
    row_count: int


def infer_schema(pattern: Path, options: ReadOptions) -> InferredSchema:
    """Return the schema of the first file that matches `pattern`."""
    try:
        path = files.find_files(pattern)[0]
        match files.detect_format(path):
            case "parquet":
                schema = readers.read_parquet_schema(open_connection(), path)
                return InferredSchema(schema.headers, list(map(_get_value_type, schema.types)), ReadOptions())
            case "statistical":
                value_types = statistical_files.read_column_types(path, options)
                return InferredSchema(list(value_types), list(value_types.values()), options)
            case "sheet":
                headers = _infer_sheet_headers(path, options)
            case "json":
                headers = _read_json_keys(path, options)
            case "delimited":
                headers, options = _infer_csv_headers(path, options)
    except OSError as error:
        raise DataError(f"{error.filename or pattern} cannot be read: {error.strerror}.") from None
    return InferredSchema(headers, ["text"] * len(headers), options)


def _get_value_type(storage_type: str) -> ValueType | None:
    if readers.is_nested_type(storage_type) or storage_type == "BLOB":
        return None
    for value_type, pattern in VALUE_TYPE_PATTERNS.items():
        if re.fullmatch(pattern, storage_type):
            return value_type
    return "text"


def _read_head_lines(path: Path, options: ReadOptions) -> list[str]:
    with files.open_text(path, options.encoding) as file:
        return take_head(files.read_lines(path, file), options.skip)


def _read_json_keys(path: Path, options: ReadOptions) -> list[str]:
    """Return the keys of the first object only. A key that few objects have would reveal something about them."""
    skip = options.skip or 0
    for line_number, line in enumerate(_read_head_lines(path, options)[skip:], skip + 1):
        if line.strip():
            pairs = readers.parse_json_object(path, line_number, line)
            return [key for key, value in pairs if not isinstance(value, list | tuple)]
    raise DataError(f"{path} is empty, so it has no keys to draft columns from.")


def _infer_sheet_headers(path: Path, options: ReadOptions) -> Sequence[str]:
    rows = readers.read_sheet_rows(path, options.sheet)[options.skip or 0 :]
    return _infer_headers(path, list(readers.list_sheet_candidates(rows)), options)


def _infer_csv_headers(path: Path, options: ReadOptions) -> tuple[Sequence[str], ReadOptions]:
    """Return the headers under the delimiter that gives the most lines one width, and the options to read with."""
    rows_by_delimiter = csv_dialect.split_by_each_delimiter(path, _read_head_lines(path, options), options)

    def score_delimiter(delimiter: str) -> tuple[bool, bool, int, int]:
        width, row_count = _find_modal_width(rows_by_delimiter[delimiter])
        return width == len(options.header or ()), width > 1, row_count, width

    delimiter = max(rows_by_delimiter, key=score_delimiter)
    rows = rows_by_delimiter[delimiter]
    if options.header is None and _has_row_names(rows):
        options = msgspec.structs.replace(options, row_names=True)
        rows = [rows[0], *(replace(row, cells=row.cells[1:]) for row in rows[1:])]
    headers = _infer_headers(path, rows, options)
    if options.header is not None:  # with no header line, the loader cannot detect the delimiter
        return headers, msgspec.structs.replace(options, delimiter=delimiter)
    if options.quoting is None:
        _reject_rows_in_header(path, headers, csv_dialect.get_separator(delimiter))
    return headers, options


def _has_row_names(rows: Sequence[HeaderCandidate]) -> bool:
    """Return whether each row after the first has one more cell, and starts with an integer, as R writes them."""
    return (
        len(rows) > 1
        and len(rows[0].cells) > 1
        and all(
            len(row.cells) == len(rows[0].cells) + 1 and row.cells[0].isdecimal() and row.cells[-1]
            for row in rows[1:]
        )
    )


def _reject_rows_in_header(path: Path, headers: Sequence[str], separator: str) -> None:
    """Reject a header that a stray quote may have extended over the rows that follow it."""
    if any("\n" in header and header.count(separator) >= len(headers) - 1 for header in headers):
        raise DataError(
            f"{path}: a quoted header spans lines that may be rows, and a study file is public. "
            "Pass --no-quoting if quotes are ordinary characters, or --quoting if the header spans lines."
        )


def _find_modal_width(rows: Sequence[HeaderCandidate]) -> _ModalWidth:
    """Return the most common number of cells in `rows`, preferring the larger in a tie."""
    widths = itertools.starmap(_ModalWidth, Counter(len(row.cells) for row in rows).items())
    return max(widths, key=lambda entry: (entry.row_count, entry.width), default=_ModalWidth(0, 0))


def _infer_headers(path: Path, rows: Sequence[HeaderCandidate], options: ReadOptions) -> Sequence[str]:
    """Return the first row of the modal width that is more than half as full as the fullest such row."""
    width = _find_modal_width(rows).width
    if options.header is not None:
        if rows and width != len(options.header):
            raise DataError(
                f"{path} has {width} columns, but --header names {len(options.header)}. Name each column."
            )
        return options.header
    max_nonblank = max((row.nonblank_count for row in rows if len(row.cells) == width), default=0)
    is_full = [len(row.cells) == width and 2 * row.nonblank_count > max_nonblank for row in rows]
    if not any(is_full):
        raise DataError(f"{path} is empty, so it has no header to draft columns from.")
    index = is_full.index(True)
    headers = _strip_cells(rows[index])
    rows_below = [
        cells for cells in map(_strip_cells, rows[index + 1 :]) if len(cells) == width and cells != headers
    ]
    # Words above numbers are a header. If the rows are words too, an earlier ragged line may be the real header.
    follows_ragged_line = any(row.nonblank_count > 1 for row in rows[:index])
    is_ambiguous = follows_ragged_line and not any(map(_is_data_value, itertools.chain(*rows_below)))
    if is_ambiguous or _looks_like_data(headers, rows_below):
        raise DataError(
            f"{path}: its first line looks like data, not a header, and a study file is public. Name its "
            f"{width} columns with --header NAME,NAME,… If the header is further down, pass --skip; if it "
            "has an unusual separator, --delimiter."
        )
    return headers


def _strip_cells(row: HeaderCandidate) -> list[str]:
    return [cell.strip() for cell in row.cells]


def _looks_like_data(cells: Sequence[str], rows_below: Sequence[Sequence[str]]) -> bool:
    # A line that no delimiter splits may be a whitespace-delimited row.
    tokens = cells[0].split() if len(cells) == 1 else []
    recurs_below = any(cell and row[index] == cell for row in rows_below for index, cell in enumerate(cells))
    return recurs_below or any(map(_is_data_value, cells)) or any(map(NUMBER_PATTERN.fullmatch, tokens))


def _is_data_value(cell: str) -> bool:
    if not cell:
        return False
    is_number = NUMBER_PATTERN.fullmatch(cell.lower()) and not cell.isalpha()
    return bool(is_number or cell in DEFAULT_MISSING_CODES or DATA_VALUE_PATTERN.fullmatch(cell))
