"""Converts the rows of local files or of a data frame once, into a table in DuckDB.

Large Parquet files are validated and then scanned in place.
"""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from duckdb import Error as DuckDBError
from sqlglot import exp

from veilsum.config.schema import DataSource, ReadOptions, SourceColumn
from veilsum.data import (
    cell_advice,
    conversion,
    csv_reader,
    files,
    load_errors,
    per_unit,
    readers,
    subtotals,
    unit_ids,
)
from veilsum.data.batches import SourceBatch, get_raw_column_name
from veilsum.data.conversion import CellConverter
from veilsum.data.duckdb import (
    DUCKDB_DIALECT,
    Connection,
    DuckDBEngine,
    disable_optimizer,
    format_sql,
)
from veilsum.data.files import FileFingerprint
from veilsum.data.load_errors import InvalidCell
from veilsum.errors import DataError
from veilsum.sql import builder as sql
from veilsum.sql.builder import Relation, RelationColumn, SelectBuilder

MIN_SCANNED_PARQUET_BYTES = 2**22  # Parquet files of at least this total size are scanned in place
BATCH_TABLE = "batch"


@dataclass(frozen=True)
class LocalTable:
    """Rows in DuckDB whose privacy unit ids are not yet validated."""

    engine: DuckDBEngine
    relation: Relation
    has_integer_ids: bool


def read_file_batches(
    connection: Connection, paths: Iterable[Path], source: DataSource
) -> Generator[SourceBatch]:
    """Yield the rows of `paths`. Close the generator after use, because it may hold a temporary copy of a file."""
    for path in paths:
        match files.detect_format(path):
            case "parquet":
                schema = readers.read_parquet_schema(connection, path)
                yield readers.build_parquet_batch(str(path), [path], schema, source)
            case "sheet":
                yield from readers.read_sheet_batches(path, source)
            case "statistical":
                yield readers.read_statistical_batch(path, source)
            case "json":
                yield from readers.read_json_batches(path, source)
            case "delimited":
                yield from csv_reader.read_csv_batches(path, source)


def load_local_table(
    connection: Connection,
    source: DataSource,
    frame: object | None,
    table_name: str = "loaded",
    *,
    is_copied: bool = False,
) -> LocalTable:
    """Load `frame`, or else the files of `source`, as the temporary table `table_name`.

    Unless `is_copied`, large Parquet files stay in place.
    """
    if frame is not None:
        return _copy_batches(
            connection, table_name, source, readers.FRAME_LABEL, readers.read_frame_batches(frame, source)
        )
    if source.path is None:
        raise DataError("There is no data. Set `data` in the study file, or pass a data frame.")
    try:
        paths = files.find_files(source.path)
        if not is_copied and (table := _open_parquet_in_place(connection, source, paths)):
            return table
        with closing(read_file_batches(connection, paths, source)) as batches:
            return _copy_batches(connection, table_name, source, str(source.path), batches)
    except OSError as error:
        raise DataError(f"{error.filename or source.path} cannot be loaded: {error.strerror}.") from None


def _copy_batches(
    connection: Connection, table_name: str, source: DataSource, label: str, batches: Iterable[SourceBatch]
) -> LocalTable:
    """Convert `batches` into a temporary table. `label` names the data in messages."""
    names = [get_raw_column_name(index) for index in range(len(source.columns))]
    definitions = [
        f"{name} {'BIGINT' if column.is_unit_id else sql.SQL_TYPES[column.kind]}"
        for name, column in zip(names, source.columns, strict=True)
    ]
    definitions.append("present BOOLEAN")  # a table needs at least one column
    connection.execute(f"CREATE TEMP TABLE {table_name} ({', '.join(definitions)})")
    # An id column is BIGINT until a batch stores it as another type.
    integer_id_indices = {index for index, column in enumerate(source.columns) if column.is_unit_id}
    row_count = 0
    row_ranges: dict[str, range] = {}  # by the label of a file, which may have several batches
    for batch in batches:
        for index in sorted(integer_id_indices):
            if not unit_ids.has_integer_ids(source.columns[index], batch.types[index]):
                connection.execute(f"ALTER TABLE {table_name} ALTER {names[index]} TYPE TEXT")
                integer_id_indices.remove(index)
        start = row_ranges[batch.label].start if batch.label in row_ranges else row_count
        row_count += _insert_batch(connection, table_name, source, batch)
        row_ranges[batch.label] = range(start, row_count)
    load_errors.check_row_limit(row_count)
    if not source.keeps_blank_rows:
        subtotals.reject_subtotals(connection, table_name, source, row_ranges)
    per_unit.fill_per_unit_columns(connection, table_name, label, source)
    columns = {column.name: RelationColumn(name) for name, column in zip(names, source.columns, strict=True)}
    relation = Relation(sql.build_table(table_name), columns, source.where, row_count)
    return LocalTable(DuckDBEngine(connection, row_count), relation, bool(integer_id_indices))


def _insert_batch(connection: Connection, table_name: str, source: DataSource, batch: SourceBatch) -> int:
    """Convert `batch`, append it to the loaded table and return its row count."""
    optimizer_context = disable_optimizer(connection) if batch.is_small else nullcontext()
    with (
        load_errors.translate_scan_errors(batch, source),
        batch.register_arrays(connection),
        optimizer_context,
    ):
        cell_advice.reject_ambiguous_decimal_marks(connection, batch, source)
        arguments = source.columns, source.read, tuple(batch.types)
        statement = (
            f"INSERT INTO {table_name} WITH {BATCH_TABLE} AS NOT MATERIALIZED ({format_sql(batch.source)}) "
            + _format_conversion_query(*arguments, repr(arguments))
        )
        return _execute_conversion(connection, source, batch, statement)


@lru_cache(maxsize=8)
def _format_conversion_query(
    columns: tuple[SourceColumn, ...], options: ReadOptions, storage_types: tuple[str, ...], _cache_key: str
) -> str:
    """Return the SELECT that converts `BATCH_TABLE`. It is cached, because most files and sites share it.

    `_cache_key` is the `repr` of the other arguments, which distinguishes True from 1.
    """
    builder = SelectBuilder(sql.build_table(BATCH_TABLE))
    values = [
        converter.convert_or_raise(builder, sql.build_column(get_raw_column_name(index)))
        for index, converter in enumerate(_create_converters(columns, options, storage_types))
    ]
    return format_sql(builder.build_select([*values, exp.true()]))


def _open_parquet_in_place(
    connection: Connection, source: DataSource, paths: Sequence[Path]
) -> LocalTable | None:
    """Validate large Parquet files for scanning by each query. Return None if `paths` must be copied instead."""
    if per_unit.list_per_unit_indices(source):
        return None
    fingerprints = [FileFingerprint.from_path(path) for path in paths]
    if any(files.read_magic_bytes(path) != files.PARQUET_MAGIC for path in paths):
        return None
    if sum(path.stat().st_size for path in paths) < MIN_SCANNED_PARQUET_BYTES:
        return None
    schemas = {readers.read_parquet_schema(connection, path) for path in paths}
    if len(schemas) > 1:
        return None
    batch = readers.build_parquet_batch(str(source.path), paths, schemas.pop(), source)
    converters = _create_converters(source.columns, source.read, batch.types)
    with load_errors.translate_scan_errors(batch, source):
        cell_advice.reject_ambiguous_decimal_marks(connection, batch, source)
        row_count = _execute_conversion(
            connection, source, batch, _format_validation_query(batch, converters)
        )
    load_errors.check_row_limit(row_count)
    columns = {
        converter.column.name: conversion.build_relation_column(
            index, converter.storage_type, converter.convert_or_raise
        )
        for index, converter in enumerate(converters)
    }
    relation = Relation(batch.source, columns, source.where, row_count)
    has_integer_ids = any(converter.has_integer_ids for converter in converters)
    return LocalTable(DuckDBEngine(connection, row_count, fingerprints), relation, has_integer_ids)


def _format_validation_query(batch: SourceBatch, converters: Sequence[CellConverter]) -> str:
    """Return a query that counts the rows and reads each column in which a cell could make a later scan fail.

    The cells are hashed, because DuckDB answers simpler aggregates from the file's statistics.
    """
    builder = SelectBuilder(batch.source)
    values = []
    for index, converter in enumerate(converters):
        cell = sql.build_column(get_raw_column_name(index))
        if converter.can_fail:
            values.append(builder.bind_value(converter.convert_or_raise(builder, cell)))
        elif converter.storage_type in ("VARCHAR", "JSON"):  # may be invalid UTF-8
            values.append(cell)
    hashes = [sql.build_call("MAX", sql.build_call("hash", value)) for value in values]
    return format_sql(builder.build_select([sql.build_call("COUNT", exp.Star()), *hashes]))


def _create_converters(
    columns: Sequence[SourceColumn], options: ReadOptions, storage_types: Sequence[str]
) -> list[CellConverter]:
    return [
        CellConverter(DUCKDB_DIALECT, column, options, storage_type)
        for column, storage_type in zip(columns, storage_types, strict=True)
    ]


def _execute_conversion(
    connection: Connection, source: DataSource, batch: SourceBatch, statement: str
) -> int:
    """Execute `statement`, which converts the cells of `batch`, and return the row count that it yields."""
    try:
        row_count: int = connection.execute(statement).fetchall()[0][0]
    except DuckDBError:
        cell = _find_invalid_cell(connection, source, batch)
        if cell is None:
            raise
        location = batch.find_row(cell.column_index, cell.text)
        raise cell_advice.create_invalid_cell_error(batch.label, source, cell, location) from None
    return row_count


def _find_invalid_cell(connection: Connection, source: DataSource, batch: SourceBatch) -> InvalidCell | None:
    """Scan `batch` again for its first invalid cell."""
    builder = SelectBuilder(batch.source)
    converters = _create_converters(source.columns, source.read, batch.types)
    invalid_texts = conversion.build_invalid_texts(builder, converters)
    if not invalid_texts:
        return None
    texts = [builder.bind_value(text) for text in invalid_texts.values()]
    is_invalid = sql.combine_terms(exp.Or, [sql.build_is_not_null(text) for text in texts])
    query = builder.build_select(texts, is_invalid).limit(1, copy=False)
    rows = connection.execute(format_sql(query)).fetchall()
    return load_errors.select_invalid_cell(invalid_texts, rows[0]) if rows else None
