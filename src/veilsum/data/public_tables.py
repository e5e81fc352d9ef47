"""Reads public tables, and evaluates relations over public and noisy values in DuckDB. Nothing here is private.

A public table's types, bounds and values come from its rows. Every party reads the same file, which its hash pins.
"""

import contextlib
import datetime
import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from veilsum.config.schema import DataSource, PublicTable, SourceColumn
from veilsum.data import header_inference
from veilsum.data.duckdb import (
    DUCKDB_DIALECT,
    Connection,
    DuckDBEngine,
    disable_optimizer,
    format_sql,
    open_connection,
    translate_recursion_error,
)
from veilsum.data.local_tables import load_local_table
from veilsum.errors import DataError
from veilsum.sql import builder as sql
from veilsum.sql.builder import (
    LOOKUP_KEY,
    SQL_TYPES,
    EngineQuery,
    Node,
    Relation,
    RelationColumn,
    SelectBuilder,
)
from veilsum.sql.compiler import ExpressionCompiler
from veilsum.sql.expressions import (
    Column,
    Expr,
    Scalar,
    ValueType,
    compute_bounds,
    list_numbers,
    merge_levels,
    normalize_name,
)
from veilsum.sql.relation_compiler import RelationCompiler
from veilsum.sql.relations import InnerJoin, Join, RelationNode, Scan, walk_nodes

MAX_CATEGORIES = 100_000  # a column with more distinct values has no listed values
MAX_UNCHECKED_NODES = 3_000  # in a syntax tree that is too small to be nested too deeply
MAX_INLINE_ROWS = 1_000_000  # of a table that is sent to PostgreSQL or Spark with each query

# A text column has the first type whose pattern every cell matches. A leading zero or 16 digits suggest a code.
_TYPE_PATTERNS: dict[ValueType, str] = {
    "number": r"^-?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)([eE][+-][0-9]+)?$",
    "date": "^[0-9]{4}-[0-9]{2}-[0-9]{2}$",
    "bool": "(?i)^(true|false)$",
}

_table_numbers = itertools.count()
_load_lock = threading.Lock()

type ColumnTypes = Mapping[str, ValueType]


class LoadedPublicTable(NamedTuple):
    """A public table in this process's DuckDB instance, which every connection can scan.

    Attributes:
        relation: Its converted rows.
        columns: Each column with its bounds and values, by name.
        unique_names: The columns in which no value repeats.
    """

    relation: Relation
    columns: dict[str, Column]
    unique_names: frozenset[str]


def load_public_table(table: PublicTable) -> LoadedPublicTable:
    """Return `table`, which is read once in each process."""
    with _load_lock:
        return _load_table(table, os.getpid())


def build_inline_relation(table: PublicTable) -> Relation:
    """Return `table` as lookup tables, for an engine that cannot read its file. Only the columns in use are sent."""
    loaded = load_public_table(table).relation
    if (loaded.row_count or 0) > MAX_INLINE_ROWS:
        raise DataError(
            f"A public table beside a database may have at most {MAX_INLINE_ROWS:,} rows, and {table.name!r} has more."
        )

    def convert_column(name: str, builder: SelectBuilder, row_index: Node) -> Node:
        column = load_public_table(table).columns[name].value
        (values,) = PublicQuery(Scan(table.name, "", is_private=False), [column], lambda _: loaded).run()
        lookup = {index: value for index, value in enumerate(values) if value is not None}
        return builder.join_lookup(row_index, lookup) if lookup else sql.build_null(column.kind)

    name = f"public_rows{next(_table_numbers)}"
    return Relation(
        sql.build_select([sql.build_alias(sql.build_column(LOOKUP_KEY), "row_index")], sql.build_table(name)),
        {
            name: RelationColumn("row_index", functools.partial(convert_column, name))
            for name in loaded.columns
        },
        lookups={name: dict.fromkeys(range(loaded.row_count or 0), 0)},
    )


class PublicQuery:
    """The values of `expressions` over the rows of `node`, compiled once.

    `get_table` returns the rows of a public table, or the column types of a table that `run` is given.
    """

    def __init__(
        self,
        node: RelationNode,
        expressions: Sequence[Expr],
        get_table: Callable[[Scan], Relation | ColumnTypes],
    ) -> None:
        self._types = [expression.kind for expression in expressions]
        self._array_tables: dict[
            str, tuple[str, ColumnTypes]
        ] = {}  # each identifier and its columns, by name
        # Optimizing takes longer than running a query of a few rows, unless it has a join.
        self._has_join = any(isinstance(child, InnerJoin | Join) for child in walk_nodes(node))

        def get_relation(scan: Scan) -> Relation:
            table = get_table(scan)
            return table if isinstance(table, Relation) else self._declare_arrays(scan.table, table)

        with translate_recursion_error():
            relation_compiler = RelationCompiler(get_relation, DUCKDB_DIALECT)
            relation = relation_compiler.compile_relation(node, expressions)
            compiler = ExpressionCompiler(SelectBuilder(relation.source), relation.columns)
            columns = [
                sql.build_alias(compiler.compile_value(expression), f"output{index}")
                for index, expression in enumerate(expressions)
            ]
            tree = compiler.builder.build_select(columns)
        self._query = EngineQuery(tree, relation_compiler.lookups | compiler.builder.lookups)

    def validate(self) -> None:
        """Raise `QueryError` if DuckDB cannot compile the query. Only a large one can exceed its limits."""
        if next(itertools.islice(self._query.tree.walk(), MAX_UNCHECKED_NODES, None), None) is not None:
            self.run({name: dict.fromkeys(types, (None,)) for name, (_, types) in self._array_tables.items()})

    def run(self, tables: Mapping[str, Mapping[str, Sequence[Any]]] | None = None) -> list[list[Any]]:
        """Return each expression's values, given the columns of `tables`. None is null, and text is normalized."""
        with open_connection() as connection:
            for name, (identifier, types) in self._array_tables.items():
                arrays = (_convert_to_array((tables or {})[name][column], types[column]) for column in types)
                connection.register(identifier, {f"c{index}": array for index, array in enumerate(arrays)})
            with contextlib.nullcontext() if self._has_join else disable_optimizer(connection):
                results = DuckDBEngine(connection, 0).run_query(None, lambda: self._query).values()
        return [
            (array.astype("datetime64[D]") if value_type == "date" else array).tolist()
            for value_type, array in zip(self._types, results, strict=True)
        ]

    def _declare_arrays(self, name: str, types: ColumnTypes) -> Relation:
        def convert_cell(value_type: ValueType, _builder: SelectBuilder, cell: Node) -> Node:
            return sql.build_cast(cell, SQL_TYPES[value_type])

        identifier, _ = self._array_tables.setdefault(name, (f"arrays{len(self._array_tables)}", types))
        columns = {
            column: RelationColumn(f"c{index}", functools.partial(convert_cell, value_type))
            for index, (column, value_type) in enumerate(types.items())
        }
        return Relation(sql.build_table(identifier), columns)


def _convert_to_array(values: Sequence[Any], value_type: ValueType) -> NDArray[Any]:
    """Return `values` as floats or as text, in which DuckDB reads NaN and None as null."""
    if value_type in ("number", "bool"):
        return np.array(values, np.float64)
    return np.array([None if value is None else str(value) for value in values], object)


@functools.cache
def _load_table(table: PublicTable, _process_id: int) -> LoadedPublicTable:
    with open_connection() as connection:
        source = _infer_source(connection, table)
        # Undeclared text is loaded with its letter case, which results show.
        loaded = load_local_table(connection, source, None, "public_cells", is_copied=True).relation
        with table.path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != table.sha256:
                raise DataError(f"{table.path} changed after the study was loaded. Load the study again.")
        folded_names = {
            column.name for column in source.columns if column.kind == "text" and column not in table.columns
        }
        identifiers = {name: column.identifier for name, column in loaded.columns.items()}
        selected = [
            sql.build_alias(DUCKDB_DIALECT.normalize_unicode(sql.build_column(identifier)), identifier)
            if name in folded_names
            else sql.build_column(identifier)
            for name, identifier in identifiers.items()
        ]
        name = f"public_table{next(_table_numbers)}"
        connection.execute(f"CREATE TABLE {name} AS {format_sql(sql.build_select(selected, loaded.source))}")
        columns = {}
        unique_names = set()
        for column in source.columns:
            case_sensitive = column.case_sensitive and column.name not in folded_names
            value = Expr("column", column.kind, value=column.name, case_sensitive=case_sensitive)
            columns[column.name], is_unique = _describe_column(
                connection, name, identifiers[column.name], value
            )
            if is_unique:
                unique_names.add(column.name)
    relation = Relation(sql.build_table(name), loaded.columns, row_count=loaded.row_count)
    return LoadedPublicTable(relation, columns, frozenset(unique_names))


def _infer_source(connection: Connection, table: PublicTable) -> DataSource:
    """Return the source of every column of `table`. Declared columns keep their declarations."""
    schema = header_inference.infer_schema(table.path, table.read)
    declared_keys = {
        normalize_name(text) for column in table.columns for text in (column.name, column.source)
    }
    columns = [
        SourceColumn(header.strip(), value_type, header, case_sensitive=value_type == "text")
        for header, value_type in zip(schema.headers, schema.value_types, strict=True)
        if value_type and header.strip() and normalize_name(header) not in declared_keys
    ]
    read = schema.read if set(schema.value_types) == {"text"} else table.read
    options = msgspec.structs.replace(read, keep_rows=("*",))  # a public table may hold any rows
    if columns and set(schema.value_types) == {"text"}:
        texts = load_local_table(
            connection, DataSource(table.path, tuple(columns), options), None, "public_texts", is_copied=True
        ).relation
        for index, column in enumerate(columns):
            cell = sql.build_column(texts.columns[column.name].identifier)
            if read.decimal_mark == ",":
                cell = sql.build_text_call("TRANSLATE", cell, ",.", ".,")
            tests = [
                sql.build_call("BOOL_AND", DUCKDB_DIALECT.match_pattern(cell, pattern))
                for pattern in _TYPE_PATTERNS.values()
            ]
            (matches,) = connection.execute(format_sql(sql.build_select(tests, texts.source))).fetchall()
            if any(matches):
                columns[index] = SourceColumn(
                    column.name, next(itertools.compress(_TYPE_PATTERNS, matches)), column.source
                )
    order = {normalize_name(header): index for index, header in enumerate(schema.headers)}
    all_columns = sorted(
        [*table.columns, *columns], key=lambda column: order.get(normalize_name(column.source), 0)
    )
    return DataSource(table.path, tuple(all_columns), options)


def _describe_column(
    connection: Connection, table_name: str, identifier: str, value: Expr
) -> tuple[Column, bool]:
    """Return the column `value` with its bounds and values, and whether no value repeats."""
    ((low, high, distinct_count, value_count, row_count),) = connection.execute(
        f"SELECT MIN({identifier}), MAX({identifier}), COUNT(DISTINCT {identifier}), COUNT({identifier}), COUNT(*) "
        f"FROM {table_name}"
    ).fetchall()
    values: tuple[Scalar, ...] = ()
    if distinct_count <= MAX_CATEGORIES:
        rows = connection.execute(
            f"SELECT MIN(cells.{identifier}) FROM {table_name} AS converted POSITIONAL JOIN public_cells AS cells "
            f"WHERE converted.{identifier} IS NOT NULL GROUP BY converted.{identifier} ORDER BY converted.{identifier}"
        ).fetchall()
        values = tuple(row[0] for row in rows)
    if value.kind == "number":
        values = merge_levels(list_numbers(values))
    is_dated = isinstance(low, datetime.date)
    column = Column(
        str(value.value),
        value,
        bounds=compute_bounds([low, high]),
        dates=(low, high) if is_dated else None,
        values=() if value.kind == "number" else values,
        levels=values if value.kind == "number" else (),
        nullable=value_count < row_count,
    )
    return column, distinct_count == value_count
