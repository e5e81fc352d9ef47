"""Loads a data source as a dataset: either every row, or an error that tells the data owner the cause.

Local rows are converted once and copied into DuckDB. A table in PostgreSQL or Spark stays in its engine.
"""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace
from sqlglot import exp

from veilsum.config.schema import DEFAULT_TABLE, SITE_COLUMN, DataSource, PublicTable
from veilsum.config.sites import resolve_data_source
from veilsum.data import files, load_errors, per_unit, readers, related_tables, unit_ids
from veilsum.data.batches import get_raw_column_name
from veilsum.data.dataset import Table
from veilsum.data.duckdb import DUCKDB_DIALECT, Connection, DuckDBEngine, format_sql, open_connection
from veilsum.data.local_tables import load_local_table, read_file_batches
from veilsum.errors import DataError
from veilsum.sql import builder as sql
from veilsum.sql.builder import Node, Relation
lazy from veilsum.data import public_tables
lazy from veilsum.data.engines.postgres import PostgresTable
lazy from veilsum.data.engines.remote import (
    RemoteEngine,
    RemoteTable,
    open_remote_dataset,
    translate_load_errors,
)
lazy from veilsum.data.engines.spark import SparkTable

# The source and the frame, if any, of each private table by name.
type _TableInputs = dict[str, tuple[DataSource, object | None]]


def load_dataset(source: DataSource, frame: object | None = None) -> Table:
    """Load the declared columns of `source`.

    Each cell is converted independently, so adding a row changes no other row.

    Args:
        source: The location of the data, its declared columns and its read options.
        frame: A data frame or dictionary of columns to load instead of the files or database of `source`. For a study
            with several private tables, it is a dictionary of frames, paths or URLs by table name.

    Returns:
        The dataset, whose sums are exact and not private.

    Raises:
        DataError: A row cannot be loaded. The message may quote a cell.
    """
    table = _load_declared_columns(source, frame)
    return table if source.site_name is None else table.with_constant(SITE_COLUMN, source.site_name)


def _load_declared_columns(source: DataSource, frame: object | None) -> Table:
    inputs = _split_tables(source, frame)
    is_remote = {
        type(data).__module__.startswith("pyspark.") or (data is None and bool(table.url))
        for table, data in inputs.values()
    }
    if len(is_remote) > 1:
        raise DataError(
            "The private tables must be in one engine: all in files or frames, or all in one database."
        )
    if is_remote.pop():
        return _open_remote_tables(source, inputs)
    main_source, main_frame = inputs.pop(source.name)
    connection = open_connection()
    table = load_local_table(connection, main_source, main_frame, is_copied=bool(inputs))
    if source.keeps_blank_rows:  # a blank row has no id, and a prediction has no contribution bound
        return Table(table.engine, table.relation)
    label = str(main_source.path) if main_frame is None else readers.FRAME_LABEL
    text_dialect = None if table.has_integer_ids else DUCKDB_DIALECT
    try:
        relation = unit_ids.validate_static_unit_ids(
            label, table.engine, table.relation, source, text_dialect
        )
    except DataError:
        _locate_missing_id(main_source, main_frame)
        raise
    engine = table.engine
    tables: dict[str, Callable[[], Relation]] = {
        public.name: functools.partial(_get_public_relation, public) for public in source.public_tables
    }
    if inputs:
        engine, linked = _load_related_tables(connection, source, relation, inputs)
        tables |= {name: functools.partial(linked.__getitem__, name) for name in linked}
    return Table(engine, dataclasses.replace(relation, tables=tables))


def _split_tables(source: DataSource, frame: object | None) -> _TableInputs:
    """Return the source and the frame of each private table, starting with the main one."""
    sources = {source.name: source} | {related.name: related.source for related in source.related}
    is_by_name = isinstance(frame, Mapping) and bool(frame) and frame.keys() <= sources.keys()
    if frame is None or not (source.related or (is_by_name and source.name != DEFAULT_TABLE)):
        return {name: (table, frame) for name, table in sources.items()}
    if not isinstance(frame, Mapping) or not is_by_name:
        example = ", ".join(f"{name!r}: …" for name in sources)
        raise DataError(f"The study has several private tables, so give data by name: {{{example}}}.")
    return {
        name: (resolve_data_source(table, os.fspath(data), Path.cwd()), None)
        if isinstance(data := frame.get(name), str | os.PathLike)
        else (table, data)
        for name, table in sources.items()
    }


def _get_public_relation(table: PublicTable) -> Relation:
    return public_tables.load_public_table(table).relation


def _load_related_tables(
    connection: Connection, source: DataSource, main_relation: Relation, inputs: _TableInputs
) -> tuple[DuckDBEngine, dict[str, Relation]]:
    """Load `inputs` beside the main table, and return an engine for all of them and each linked table by name."""
    relations = {source.name: main_relation}
    for index, (name, (table, frame)) in enumerate(inputs.items()):
        if frame is None and table.path is None:
            raise DataError(
                f"The table {name!r} has no data. Set its `data` in the study file, or pass a data frame."
            )
        relations[name] = load_local_table(
            connection, table, frame, f"unlinked{index}", is_copied=True
        ).relation
    engine = DuckDBEngine(connection, max(relation.row_count or 0 for relation in relations.values()))
    indices = itertools.count()

    def store_rows(rows: exp.Select) -> Node:
        index = next(indices)
        connection.execute(f"CREATE TEMP TABLE linked{index} AS {format_sql(rows)}")
        connection.execute(f"DROP TABLE unlinked{index}")
        return sql.build_table(f"linked{index}")

    linked = related_tables.link_tables(engine, source, relations, store_rows)
    return engine, {
        name: related_tables.measure_unit_rows(engine, name, rows) for name, rows in linked.items()
    }


def _open_remote_tables(source: DataSource, inputs: _TableInputs) -> Table:
    per_unit.reject_per_unit_columns(source)
    remote_tables = {
        name: _open_remote_table(table.url or "", frame) for name, (table, frame) in inputs.items()
    }
    main_table, *other_tables = remote_tables.values()
    datasets = {name: open_remote_dataset(remote_tables[name], table) for name, (table, _) in inputs.items()}
    dataset = datasets[source.name]
    tables: dict[str, Callable[[], Relation]] = {
        public.name: functools.partial(public_tables.build_inline_relation, public)
        for public in source.public_tables
    }
    if other_tables:
        main_table.attach_tables(other_tables)
        relations = {name: other.relation for name, other in datasets.items()}
        linked = related_tables.link_tables(RemoteEngine(main_table), source, relations)
        tables |= {name: functools.partial(linked.__getitem__, name) for name in linked}
    return dataset.with_relation(dataclasses.replace(dataset.relation, tables=tables)) if tables else dataset


def read_raw_texts(source: DataSource, column_index: int) -> list[str | None]:
    """Return the unconverted cells of one column in the files of `source`, in the order of the loaded rows."""
    connection = open_connection()
    cell = sql.build_cast(sql.build_column(get_raw_column_name(column_index)), "TEXT")
    paths = files.find_files(source.path) if source.path else []
    texts = []
    with closing(read_file_batches(connection, paths, source)) as batches:
        for batch in batches:
            with load_errors.translate_scan_errors(batch, source), batch.register_arrays(connection):
                rows = connection.execute(format_sql(sql.build_select([cell], batch.source))).fetchall()
            texts += [text or None for (text,) in rows]
    return texts


def list_remote_headers(url: str) -> list[str]:
    """Return the column names of the database table at `url`."""
    table = _open_remote_table(url, None)
    with translate_load_errors(table.label):
        return [column.header for column in table.list_columns()]


def _locate_missing_id(source: DataSource, frame: object | None) -> None:
    """Raise `DataError` with the row of the first missing id, if a code under [read] may be the cause."""
    if source.read.missing and source.where is None:
        ids = tuple(replace(column, nullable=False) for column in source.columns if column.is_unit_id)
        others = tuple(column for column in source.columns if not column.is_unit_id)
        load_local_table(open_connection(), replace(source, columns=(*ids, *others)), frame)


def _open_remote_table(url: str, frame: object | None) -> RemoteTable:
    """Open the Spark data frame `frame` if it is given, and otherwise the table at `url`."""
    scheme, _, table_name = url.partition("://")
    if frame is not None or scheme.lower() == "spark+table":
        load_errors.require_extra("This data", "pyspark", "spark")
        return SparkTable.from_catalog(table_name) if frame is None else SparkTable.from_frame(frame)
    if scheme.lower() in ("postgresql", "postgres"):
        load_errors.require_extra("This data", "psycopg", "postgres")
        return PostgresTable(url)
    raise DataError(
        f"`data` cannot be read from {scheme!r:.40} URLs. Give a file, postgresql://user@host/database?table=name, "
        "or spark+table://name for a table in Spark's catalog."
    )
