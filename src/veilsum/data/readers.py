"""Readers for Parquet, JSON Lines, spreadsheets, statistical packages' files and data frames.

DuckDB scans Parquet directly. The other formats pass through arrays whose type DuckDB need not infer: doubles,
integer ids or text. No data frame library is imported; a frame or column is recognized by its methods.
"""

import bisect
import datetime
import decimal
import functools
import itertools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from veilsum.config.schema import DataSource, SourceColumn
from veilsum.data import files, statistical_files, workbooks
from veilsum.data.batches import ARRAYS_TABLE, RowLocation, RowUnit, SourceBatch, get_raw_column_name
from veilsum.data.csv_records import CONTEXT_ROWS, EDGE_ROWS
from veilsum.data.duckdb import Connection, format_sql
from veilsum.data.headers import (
    HEADER_SEARCH_LINES,
    HeaderCandidate,
    create_missing_column_error,
    find_column_indices,
    find_header,
    has_all_columns,
)
from veilsum.data.load_errors import format_column_location
from veilsum.data.non_records import SUMMARY_PATTERN, SUMMARY_WORDS, RecordFilter, Row, select_table_records
from veilsum.data.notation import EXCEL_1904_OFFSET, EXCEL_FORMAT, get_number_notation
from veilsum.errors import DataError, mark_private
from veilsum.sql import builder as sql
from veilsum.sql.builder import Node

FRAME_LABEL = "The data frame"
FRAME_BATCH_ROWS = 2**19  # rows converted to Python objects at a time
JSON_BATCH_ROWS = 2**16  # JSON objects in memory at a time
MAX_SUMMARY_WINDOWS = 20  # validated between the first and last rows of a SAS, Stata or SPSS file
# The [read] keys that drop rows.
ROW_OPTIONS = ("skip_after_header", "skip_footer", "skip_rows", "skip_if_blank")
MAX_DECIMAL_DIGITS = 1000  # a decimal with a larger exponent keeps its scientific notation
ARRAY_TYPES = {
    "O": "VARCHAR",
    "f": "DOUBLE",
    "i": "BIGINT",
}  # DuckDB's storage type for each NumPy dtype kind

type JsonPairs = tuple[tuple[str, object], ...]


@dataclass(frozen=True)
class ParquetSchema:
    """The name and DuckDB storage type of each top-level column."""

    headers: tuple[str, ...]
    types: tuple[str, ...]


class _ExponentFloat(float):
    """A JSON number whose token has an exponent. As an id it is null, because it may have been rounded."""

    __slots__ = ()


# Objects decode to tuples of pairs, because a dict would hide a duplicate key.
_JSON_DECODER = json.JSONDecoder(
    object_pairs_hook=tuple,
    parse_float=lambda token: _ExponentFloat(token) if "e" in token or "E" in token else float(token),
)


def _reject_unsupported_options(
    label: str, source: DataSource, format_name: str, keys: Iterable[str]
) -> None:
    """Raise `DataError` if `source` sets one of the [read] `keys`, which the reader would ignore."""
    for key in keys:
        # A prediction inherits skip_rows from the study, whose files may have another format.
        if getattr(source.read, key) and not (source.keeps_blank_rows and key == "skip_rows"):
            raise DataError(
                f"{label}: {key} under [read] does not apply to {format_name} files. Remove it, or set it only "
                "for the sites whose files need it."
            )


# Parquet


def read_parquet_schema(connection: Connection, path: Path) -> ParquetSchema:
    try:
        query = sql.build_select([exp.Star()], _build_parquet_scan([path]))
        description = connection.execute(f"DESCRIBE {format_sql(query)}").fetchall()
        return ParquetSchema(_read_parquet_headers(connection, path), tuple(row[1] for row in description))
    except duckdb.Error as error:
        raise DataError(
            f"{path} is not a valid Parquet file: {mark_private(repr(str(error)[:200]))}. Write it again."
        ) from None


def build_parquet_batch(
    label: str, paths: Sequence[Path], schema: ParquetSchema, source: DataSource
) -> SourceBatch:
    """Return one batch for `paths`, which must share `schema`. DuckDB would cast others to the first file's types."""
    _reject_unsupported_options(label, source, "Parquet", ROW_OPTIONS)
    indices = find_column_indices(label, source.columns, schema.headers)
    for index in indices:
        if is_nested_type(schema.types[index]):
            raise DataError(
                f"{label}, column {schema.headers[index]!r}: its cells are nested. Flatten the column."
            )
    columns = [
        sql.build_alias(exp.Var(this=f"#{file_index + 1}"), get_raw_column_name(column_index))
        for column_index, file_index in enumerate(indices or [0])  # a SELECT needs at least one column
    ]
    query = sql.build_select(columns, _build_parquet_scan(paths))
    return SourceBatch(label, query, [schema.types[index] for index in indices])


def is_nested_type(storage_type: str) -> bool:
    return storage_type.endswith("]") or storage_type.startswith(("STRUCT", "MAP", "UNION"))


def _build_parquet_scan(paths: Sequence[Path]) -> Node:
    patterns = sql.build_call("list_value", *(sql.build_string(files.escape_glob(path)) for path in paths))
    no_partitioning = exp.EQ(this=sql.build_column("hive_partitioning"), expression=exp.false())
    # A file's min/max statistics omit NaN. If DuckDB relied on them, other rows would determine how NaN compares.
    can_have_nan = exp.EQ(this=sql.build_column("can_have_nan"), expression=exp.true())
    return exp.Table(this=sql.build_call("read_parquet", patterns, no_partitioning, can_have_nan))


def _read_parquet_headers(connection: Connection, path: Path) -> tuple[str, ...]:
    """Return the top-level column names as written. A scan would hide duplicates by renaming them."""
    schema_table = exp.Table(this=sql.build_call("parquet_schema", sql.build_string(files.escape_glob(path))))
    query = sql.build_select(map(sql.build_column, ("name", "num_children")), schema_table)
    _root, *elements = connection.execute(format_sql(query)).fetchall()  # in depth-first order
    headers = []
    pending_descendants = 0
    for name, child_count in elements:
        if pending_descendants == 0:
            headers.append(name)
        pending_descendants = max(pending_descendants - 1, 0) + (child_count or 0)
    return tuple(headers)


# JSON Lines


def read_json_batches(path: Path, source: DataSource) -> Iterator[SourceBatch]:
    """Yield the rows of `path`. A key that a line lacks is a missing value; one that all lines lack is an error."""
    label = str(path)
    _reject_unsupported_options(label, source, "JSON Lines", ROW_OPTIONS)
    seen_keys: dict[str, None] = {}  # an ordered set
    with files.open_text(path, source.read.encoding) as file:
        lines = itertools.islice(enumerate(files.read_lines(path, file), 1), source.read.skip or 0, None)
        objects = ((number, parse_json_object(path, number, line)) for number, line in lines if line.strip())
        while objects_by_line := dict(itertools.islice(objects, JSON_BATCH_ROWS)):
            seen_keys |= dict.fromkeys(key for pairs in objects_by_line.values() for key, _ in pairs)
            columns = [
                _extract_json_column(label, column, objects_by_line.values()) for column in source.columns
            ]
            yield _build_array_batch(label, source, columns, "line", list(objects_by_line))
    for column in source.columns:
        if seen_keys and not has_all_columns([column], list(seen_keys)):
            raise create_missing_column_error(label, column, list(seen_keys))


def parse_json_object(path: Path, line_number: int, line: str) -> JsonPairs:
    """Return the keys and values of the object on `line`. `path` and `line_number` are for messages."""
    try:
        value = _JSON_DECODER.decode(line)
    except ValueError, RecursionError:
        value = None
    if not isinstance(value, tuple):
        raise DataError(
            f"{path}, line {line_number}: this is not a JSON object. Write one complete object on each line."
        )
    return value


def _extract_json_column(label: str, column: SourceColumn, objects: Iterable[JsonPairs]) -> list[object]:
    @functools.cache
    def find_key_index(keys: tuple[str, ...]) -> int | None:
        return find_column_indices(label, [column], keys)[0] if has_all_columns([column], keys) else None

    values = []
    for pairs in objects:
        keys = next(zip(*pairs, strict=True), ())
        index = find_key_index(keys)
        values.append(None if index is None else pairs[index][1])
    if column.is_unit_id:
        return [None if isinstance(value, _ExponentFloat) else value for value in values]
    return values


# Spreadsheets


def read_sheet_batches(path: Path, source: DataSource) -> Iterator[SourceBatch]:
    """Yield the rows of the selected sheet of `path`, without blank rows and the footer."""
    label = str(path)
    sheet = workbooks.read_sheet(path, source.read.sheet, source.columns)
    all_rows = itertools.islice(enumerate(sheet.rows, 1), source.read.skip or 0, None)
    rows_by_number = {number: row for number, row in all_rows if not workbooks.is_blank_row(row)}
    row_numbers = list(rows_by_number)
    rows = list(rows_by_number.values())
    headers: Sequence[str] | None = source.read.header
    data_start = 0
    if headers is None:
        candidates = (replace(row, start=row_numbers[row.start] - 1) for row in list_sheet_candidates(rows))
        header = find_header(label, candidates, source, "row") if rows else HeaderCandidate((), 0, 0)
        headers = header.cells
        if rows:
            data_start = bisect.bisect(row_numbers, sheet.find_header_end(header.start))
    elif rows and len(rows[0]) != len(headers):
        raise DataError(
            f"{path} has {len(rows[0])} columns, not {len(headers)}. Correct header under [read]."
        )
    indices = find_column_indices(
        label, source.columns, headers, "If it is on another sheet, set sheet under [read]."
    )
    id_index = next(
        (index for index, column in zip(indices, source.columns, strict=True) if column.is_unit_id), None
    )
    if source.read.fill_merged is False and row_numbers[data_start:]:
        sheet.clear_merged_rows(row_numbers[data_start] - 1, id_index)
        rows_by_number = {
            number: row for number, row in rows_by_number.items() if not workbooks.is_blank_row(row)
        }
    text_rows = [
        Row(number, number, [format_cell(cell, source.read.decimal_mark) for cell in row])
        for number, row in list(rows_by_number.items())[data_start:]
    ]
    records = select_table_records(RecordFilter(label, source, headers, "row"), text_rows)
    if source.read.fill_merged is None:
        if source.read.skips_by_content:  # a merged cell in any column may be the label that drops a row
            _reject_shared_ranges(label, sheet, text_rows, range(len(headers)), id_index)
        else:
            _reject_shared_ranges(label, sheet, records, indices, id_index)
    numbers = [row.number for row in records]
    if source.keeps_blank_rows and numbers:
        header_number = list(rows_by_number)[data_start - 1] if data_start else source.read.skip or 0
        blank_numbers = set(range(header_number + 1, numbers[-1])) - rows_by_number.keys()
        numbers = sorted([*numbers, *blank_numbers])
    sheet.fill_merged_columns()
    blank_row = [""] * len(headers)
    columns = [[rows_by_number.get(number, blank_row)[index] for number in numbers] for index in indices]
    for column, cells in zip(source.columns, columns, strict=True):
        _reject_unevaluated_formulas(label, column, cells, numbers)
        if sheet.uses_1904_dates and EXCEL_FORMAT in column.formats:
            cells[:] = [cell + EXCEL_1904_OFFSET if type(cell) in (int, float) else cell for cell in cells]
    yield _build_array_batch(label, source, columns, "row", numbers)


def read_sheet_rows(path: Path, sheet: str | int | None) -> list[list[Any]]:
    """Return the cells of `sheet`, which is a name, a number from 1, or None for the only sheet of data."""
    return workbooks.read_sheet(path, sheet).rows


def list_sheet_candidates(rows: Sequence[Sequence[object]]) -> list[HeaderCandidate]:
    """Return the leading `rows` of a sheet as header candidates."""
    return [
        HeaderCandidate(list(map(format_cell, row)), index, index + 1)
        for index, row in enumerate(rows[:HEADER_SEARCH_LINES])
    ]


def _reject_shared_ranges(
    label: str, sheet: workbooks.Sheet, rows: Sequence[Row], indices: Sequence[int], id_index: int | None
) -> None:
    """Raise `DataError` if a merged range in the columns at `indices` fills `rows` of another privacy unit."""
    ids = {row.number - 1: "" if id_index is None else row.cells[id_index].strip() for row in rows}
    for merged in sheet.merged_ranges:
        filled_ids = {ids[index] for index in merged.rows[1:] if index in ids}
        if not filled_ids or not any(index in merged.columns for index in indices):
            continue
        first_id = ids.get(merged.rows.start)
        is_empty = workbooks.is_blank_row(sheet.rows[merged.rows.start][merged.columns.start :][:1])
        if not is_empty and (not first_id or filled_ids != {first_id}):
            raise DataError(
                f"{label}: the merged range {mark_private(merged.format_reference())} spans more than one privacy "
                "unit. Under [read], set fill_merged = true if its value applies to each of its rows, or "
                "fill_merged = false if it applies only to the first."
            )


def _reject_unevaluated_formulas(
    label: str, column: SourceColumn, cells: Sequence[object], row_numbers: Sequence[int]
) -> None:
    for cell, row_number in zip(cells, row_numbers, strict=True):
        if isinstance(cell, workbooks.UnevaluatedFormula):
            raise DataError(
                f"{format_column_location(label, column, RowLocation('row', row_number))}: its formula has no "
                "stored value. Recalculate and save the workbook in a spreadsheet program. If that row is a "
                "footer, set skip_footer under [read]."
            )


# SAS, Stata and SPSS


def read_statistical_batch(path: Path, source: DataSource) -> SourceBatch:
    """Return the records of `path`, or raise `DataError` if a row may not be a record."""
    label, options = str(path), source.read
    _reject_unsupported_options(label, source, "SAS, Stata or SPSS", ["skip"])
    variables, columns, row_count = statistical_files.read_table(path, source)
    record_filter = RecordFilter(label, source, list(variables), "row")

    def format_rows(numbers: Iterable[int]) -> list[Row]:
        return [
            Row(
                number,
                number,
                [format_cell(cells[number - 1], options.decimal_mark) for cells in variables.values()],
            )
            for number in numbers
        ]

    numbers: Sequence[int] = range(1, row_count + 1)
    if row_count <= 2 * EDGE_ROWS or options.skips_by_content:
        numbers = [row.number for row in select_table_records(record_filter, format_rows(numbers))]
    else:
        numbers = range(options.skip_after_header + 1, row_count - options.skip_footer + 1)
        for start, stop in _list_validation_windows(next(iter(variables.values())), numbers):
            record_filter.validate_records(
                format_rows(numbers[start:stop]),
                is_start=start == 0,
                last_number=row_count if stop >= len(numbers) else None,
            )
    if len(numbers) < row_count:
        columns = [[cells[number - 1] for number in numbers] for cells in columns]
    return _build_array_batch(label, source, columns, "row", numbers)


def _list_validation_windows(first_cells: Sequence[object], numbers: range) -> list[tuple[int, int]]:
    """Return slice bounds in `numbers`: both ends, and the first row of each label that starts with a summary word."""
    cells = first_cells[numbers.start - 1 : numbers.start - 1 + len(numbers)]
    labels = (
        cell
        for cell in dict.fromkeys(cells)
        if isinstance(cell, str) and cell.lower().startswith(SUMMARY_WORDS)
    )
    summary_labels = (label for label in labels if SUMMARY_PATTERN.fullmatch(label.lower()))
    indices = map(cells.index, itertools.islice(summary_labels, MAX_SUMMARY_WINDOWS))
    windows = [(max(index - CONTEXT_ROWS, 0), index + CONTEXT_ROWS) for index in indices]
    return sorted([(0, EDGE_ROWS), *windows, (max(len(numbers) - EDGE_ROWS, 0), len(numbers))])


# Data frames


def read_frame_batches(frame: object, source: DataSource) -> Iterator[SourceBatch]:
    """Yield the rows of a pandas, Polars or pyarrow `frame`, or of a dictionary of columns."""
    headers, get_column = _open_frame(frame)
    indices = find_column_indices(FRAME_LABEL, source.columns, [str(header) for header in headers])
    columns = [get_column(index) for index in indices]
    row_count = _get_row_count(columns or [get_column(index) for index in range(len(headers))])
    for start in range(0, max(row_count, 1), FRAME_BATCH_ROWS):
        stop = start + FRAME_BATCH_ROWS
        slices = [getattr(column, "iloc", column)[start:stop] for column in columns]
        yield _build_array_batch(
            FRAME_LABEL, source, slices, "row", range(start + 1, min(row_count, stop) + 1)
        )


def _open_frame(frame: Any) -> tuple[list[object], Callable[[int], Any]]:
    """Return the headers of `frame`, and a function that returns the column at an index."""
    if isinstance(frame, Mapping):
        return list(frame), list(frame.values()).__getitem__
    if hasattr(frame, "iloc") and frame.ndim == 2:  # pandas
        return list(frame.columns), lambda index: frame.iloc[:, index]
    if hasattr(frame, "collect_schema"):  # Polars, eager or lazy
        eager_frame = frame.lazy().collect()
        return eager_frame.columns, eager_frame.to_series
    if hasattr(frame, "column_names") and hasattr(frame, "column"):  # pyarrow
        return frame.column_names, frame.column
    raise DataError(f"A {type(frame).__name__} is not a table. Give a data frame, or a dict of columns.")


def _get_row_count(columns: Sequence[Any]) -> int:
    """Return the common length of `columns`, each of which must be a one-dimensional sequence."""
    for column in columns:
        is_sequence = hasattr(column, "__len__") and hasattr(column, "__getitem__")
        if not is_sequence or isinstance(column, str | bytes | Mapping) or getattr(column, "ndim", 1) != 1:
            raise DataError(
                f"{FRAME_LABEL} has a {type(column).__name__} for a column. Give a list or a flat array."
            )
    lengths = sorted({len(column) for column in columns})
    if len(lengths) > 1:
        raise DataError(
            f"{FRAME_LABEL} has columns of {lengths[0]} and {lengths[-1]} rows. Make them the same length."
        )
    return lengths[0] if lengths else 0


# Python values to arrays


def format_cell(cell: object, decimal_mark: str = ".") -> str:
    """Return `cell` as a CSV file with this `decimal_mark` would contain it."""
    if isinstance(cell, str):
        return str.__str__(cell)
    if _is_missing(cell):
        return ""
    if isinstance(cell, float | np.floating | decimal.Decimal):
        # `str` writes some decimals with an exponent, such as 0E-8, unlike a database or a Parquet scan.
        is_fixed_point = isinstance(cell, decimal.Decimal) and abs(cell.adjusted()) <= MAX_DECIMAL_DIGITS
        text = format(cell, "f") if is_fixed_point else str(cell)
        if not text.strip("-0."):  # −0.0 equals 0.0, so both must have the same text
            return "0"
        integer_part, _, fraction = text.partition(".")
        return integer_part + decimal_mark + fraction if fraction.strip("0") else integer_part
    if isinstance(cell, list | tuple | dict | set | np.ndarray):
        raise TypeError("a cell contains several values")
    return cell.decode() if isinstance(cell, bytes) else str(cell)


def _build_array_batch(
    label: str, source: DataSource, columns: Sequence[Any], unit: RowUnit, row_numbers: Sequence[int]
) -> SourceBatch:
    """Return a batch of `columns`, the cells of each declared column on the lines or rows `row_numbers`."""
    arrays = [
        _convert_to_array(label, cells, column, get_number_notation(column, source.read).decimal_mark)
        for cells, column in zip(columns, source.columns, strict=True)
    ]

    def find_row(column_index: int, text: str) -> RowLocation | None:
        matches = np.flatnonzero(arrays[column_index] == text)
        return RowLocation(unit, row_numbers[int(matches[0])]) if len(matches) else None

    storage_types = [ARRAY_TYPES[array.dtype.kind] for array in arrays]
    arrays_by_name = {get_raw_column_name(index): array for index, array in enumerate(arrays)}
    selected = [
        sql.build_alias(
            sql.build_cast(sql.build_column(name), "TEXT" if type_name == "VARCHAR" else type_name), name
        )
        for name, type_name in zip(arrays_by_name, storage_types, strict=True)
    ]
    if not arrays:  # a table needs at least one column
        arrays_by_name = {"placeholder": np.zeros(len(row_numbers))}
        selected = [sql.build_column("placeholder")]
    query = sql.build_select(selected, sql.build_table(ARRAYS_TABLE))
    return SourceBatch(label, query, storage_types, arrays_by_name, find_row)


def _convert_to_array(label: str, cells: Any, column: SourceColumn, decimal_mark: str) -> NDArray[Any]:
    try:
        cells = _decode_float_dictionary(cells)
        numbers = _convert_to_numeric_array(cells, column)
        if numbers is None:
            return _convert_to_text_array(_convert_to_list(cells), column, decimal_mark)
        if column.kind == "number" and (numbers.dtype.kind != "f" or numbers.itemsize == 8):
            return np.ascontiguousarray(numbers, np.float64)
        if column.is_unit_id and np.can_cast(numbers.dtype, np.int64):
            return np.ascontiguousarray(numbers, np.int64)
        # A narrower float is also converted through its text, so that its 0.1 equals the study's 0.1.
        with np.errstate(invalid="ignore"):  # a signaling NaN
            # Adding 0 turns −0.0 into 0.0, so that `unique` cannot choose it to represent both.
            distinct, inverse = np.unique(numbers + 0, return_inverse=True)
        texts: NDArray[Any] = _convert_to_text_array(list(distinct), column, decimal_mark)[inverse]
        return texts
    except (TypeError, ValueError, ArithmeticError) as error:
        raise DataError(
            f"{format_column_location(label, column)}: {mark_private(str(error))}. "
            "Give numbers, text, dates or booleans."
        ) from None


def _decode_float_dictionary(cells: Any) -> Any:
    """Return dictionary-encoded floats as a plain array. As Python floats, they would lose their width."""
    dtype = getattr(cells, "dtype", getattr(cells, "type", None))
    if str(dtype).startswith(("dictionary<values=float", "dictionary<values=halffloat")):
        encoded = cells.array.__arrow_array__() if hasattr(cells, "iloc") else cells
        return encoded.cast(encoded.type.value_type)
    if hasattr(cells, "iloc") and str(dtype) == "category" and cells.cat.categories.dtype.kind == "f":
        return cells.astype(cells.cat.categories.dtype)
    return cells


def _convert_to_numeric_array(cells: Any, column: SourceColumn) -> NDArray[Any] | None:
    """Return `cells` as a NumPy array if their own type is numeric and the conversion is lossless."""
    type_name = str(getattr(cells, "dtype", getattr(cells, "type", ""))).lower()  # pyarrow has `type`
    is_float = type_name.startswith(("float", "double", "halffloat"))
    is_integer = type_name.startswith(("int", "uint")) and not type_name.endswith(
        "128"
    )  # NumPy has no int128
    if isinstance(cells, np.ma.MaskedArray) or not (is_float or is_integer):
        return None
    numbers = np.asarray(cells)
    # With nulls, integers become floats, which would round those that are read as text.
    is_lossless_float = numbers.dtype.kind == "f" and (is_float or column.kind == "number")
    return numbers if numbers.dtype.kind in "iu" or is_lossless_float else None


def _convert_to_list(cells: Any) -> list[object]:
    if hasattr(cells, "to_pylist"):  # pyarrow
        return list(cells.to_pylist())
    if hasattr(cells, "to_list"):  # pandas, Polars
        return list(cells.to_list())
    return list(cells)


def _convert_to_text_array(
    cells: list[object], column: SourceColumn, decimal_mark: str
) -> NDArray[np.object_]:
    if column.formats:  # with a time, a typed date cannot be mistaken for one in a format such as %Y-%d-%m
        cells = [f"{cell} 00:00" if _is_date(cell) else cell for cell in cells]
    if column.is_unit_id:
        cells = [_convert_float_id(cell) for cell in cells]
    texts = [cell if type(cell) is str else format_cell(cell, decimal_mark) for cell in cells]
    "".join(texts).encode()  # raises on a lone surrogate
    return np.array(texts, object)


def _convert_float_id(cell: object) -> object:
    """Return an integral float as an int, or None if it is so large that it represents several integers."""
    if not isinstance(cell, float | np.floating):
        return cell
    if abs(cell) >= 2 ** (np.finfo(type(cell)).nmant + 1):
        return None
    return int(cell) if not math.isnan(cell) and cell == int(cell) else cell


def _is_missing(cell: object) -> bool:
    pandas = sys.modules.get("pandas")
    if cell is None or cell is np.ma.masked or (pandas and (cell is pandas.NA or cell is pandas.NaT)):
        return True
    return isinstance(cell, float | np.floating | np.datetime64) and bool(cell != cell)


def _is_date(cell: object) -> bool:
    return type(cell.item() if isinstance(cell, np.datetime64) else cell) is datetime.date
