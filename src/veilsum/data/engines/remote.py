"""What PostgreSQL and Spark share: validating a table in place, and running queries on it.

Claim: after loading, no cell value makes a query fail. The rows may change, so a cell that would have failed the
load is read as null, and a row with no id is excluded.
Assumption: all scans within one statement see the same rows; otherwise a contribution computed in one scan would
not bound the next. Each `RemoteTable` ensures this.
"""

import datetime
import decimal
import json
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from veilsum.aggregates.row_batches import BlockSplitter, RowBatches
from veilsum.config.schema import DataSource, SourceColumn
from veilsum.data import cell_advice, conversion, load_errors, unit_ids
from veilsum.data.conversion import CellConverter
from veilsum.data.dataset import Table
from veilsum.data.duckdb import MAX_CACHED_STATEMENTS, ColumnArrays, translate_recursion_error
from veilsum.data.headers import find_column_indices
from veilsum.data.normalization import CellDialect
from veilsum.data.notation import SERIAL_OFFSETS
from veilsum.data.unicode import UnicodeDialect, build_unicode_key
from veilsum.errors import DataError, Error, QueryError, mark_private
from veilsum.plan import Float64Array
from veilsum.sql import builder as sql
from veilsum.sql.builder import LOOKUP_KEY, LOOKUP_VALUE, EngineQuery, Node, Relation, SelectBuilder
from veilsum.sql.compiler import Dialect
from veilsum.sql.expressions import Scalar, get_value_type

# For each declared type, the storage types whose text is what a file would contain.
READABLE_TYPES = {
    "number": ("BIGINT", "DOUBLE", "FLOAT", "DECIMAL", "BOOLEAN", "VARCHAR"),
    "bool": ("BIGINT", "DOUBLE", "FLOAT", "DECIMAL", "BOOLEAN", "VARCHAR"),
    "text": ("BIGINT", "DECIMAL", "BOOLEAN", "VARCHAR", "DATE"),
    "date": ("BIGINT", "VARCHAR", "DATE", "TIMESTAMP"),
}
LONG_DECIMAL = "LONG DECIMAL"  # the storage type of a decimal whose text depends on the session's settings
DECIMAL_PATTERN = r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]{1,4})?$"
MAX_NUMBER_LENGTH = 1000  # characters
SPECIAL_FLOAT_WORDS = {
    math.inf: ("inf", "+inf", "infinity", "+infinity"),
    -math.inf: ("-inf", "-infinity"),
    math.nan: ("nan", "+nan", "-nan"),
}
_SINGLE_DIGIT = "[0-9](?![0-9])"  # as in strptime, a field takes two digits if it can
DATE_FIELD_PATTERNS = {
    "%Y": "([0-9]{4})",
    **dict.fromkeys(("%y", "%m", "%d"), f"([0-9]{{2}}|{_SINGLE_DIGIT})"),
    "%H": f"(?:[01][0-9]|2[0-3]|{_SINGLE_DIGIT})",
    **dict.fromkeys(("%M", "%S"), f"(?:[0-5][0-9]|{_SINGLE_DIGIT})"),
    "%z": "[+-][0-9]{2}(?::?[0-9]{2})?",
}
DATE_FIELDS = ("%Y", "%m", "%d")


class RemoteColumn(NamedTuple):
    header: str
    storage_type: str  # a name from `READABLE_TYPES`, or else the engine's own name for the type


class RemoteResult(NamedTuple):
    column_names: list[str]
    rows: Sequence[Sequence[Any]]


class RemoteDialect(Dialect, CellDialect, UnicodeDialect):
    """The SQL that PostgreSQL and Spark share.

    Numbers and dates are validated by regular expression, because each engine's casts accept different text.
    """

    is_remote = True
    preserves_row_order = False
    groups_raw_cells = False
    key_equality = exp.EQ

    @abstractmethod
    def parse_decimal(self, builder: SelectBuilder, text: Node) -> Node:
        """Return the nearest double to `text`, which is null or matches `DECIMAL_PATTERN`."""

    def divide_integers(self, dividend: Node, divisor: Node) -> Node:
        return sql.build_call("DIV", dividend, divisor)

    def is_short_integer(self, value: Node, max_digits: int) -> Node:
        return self.match_pattern(sql.build_cast(value, "TEXT"), f"^[0-9]{{1,{max_digits}}}$")

    def cast_to_text(self, cell: Node, storage_type: str) -> Node:
        return sql.build_cast(cell, "TEXT")  # fails for no value, in either engine

    def trim_characters(self, text: Node, characters: str) -> Node:
        return sql.build_text_call("BTRIM", text, characters)

    def normalize_unicode(self, text: Node, case_sensitive: bool = False) -> Node:
        return build_unicode_key(self, text, case_sensitive)

    def parse_double(self, builder: SelectBuilder, text: Node) -> Node:
        text = builder.bind_value(text)
        is_short = sql.build_binary(
            exp.LTE, sql.build_call("LENGTH", text), sql.build_integer(MAX_NUMBER_LENGTH)
        )
        is_decimal = sql.build_binary(exp.And, is_short, self.match_pattern(text, DECIMAL_PATTERN))
        decimal_text = builder.bind_value(sql.build_case([(is_decimal, text)], exp.Null()))
        special_values = [
            (sql.build_in(text, words), sql.build_double(value))
            for value, words in SPECIAL_FLOAT_WORDS.items()
        ]
        return sql.build_case(special_values, self.parse_decimal(builder, decimal_text))

    def parse_formatted_date(self, builder: SelectBuilder, text: Node, date_format: str) -> Node:
        text = builder.bind_value(text)
        pattern = build_date_pattern(date_format) or ""
        group_order = sorted(DATE_FIELDS, key=date_format.replace("%y", "%Y").index)
        fields = [self.extract_group(text, pattern, group_order.index(field) + 1) for field in DATE_FIELDS]
        if "%y" in date_format:  # 2000, like every fourth year after it, is a leap year
            year = sql.build_call("LPAD", fields[0], sql.build_integer(2), sql.build_string("0"))
            fields[0] = sql.build_call("CONCAT", sql.build_string("20"), year)
        iso_text = sql.build_call("CONCAT_WS", sql.build_string("-"), *fields)
        return builder.bind_value(self.parse_iso_date(builder, iso_text))


class RemoteTable(Protocol):
    """One table in an external engine. Its methods may raise the engine's own errors.

    Attributes:
        label: The table's name in messages.
    """

    label: str

    @property
    def dialect(self) -> RemoteDialect: ...

    def list_columns(self) -> list[RemoteColumn]: ...

    def select_columns(self, indices: Sequence[int]) -> Node:
        """Return a query for the columns at `indices`, renamed by `get_raw_column_name`.

        It is called once, and no other column is read afterwards.
        """
        ...

    def attach_tables(self, tables: Sequence[RemoteTable]) -> None:
        """Let statements also scan `tables`, or raise `DataError` if they are in another engine or database."""
        ...

    def format_statement(self, query: EngineQuery) -> str:
        """Return `query` in the engine's SQL. This may edit its tree in place."""
        ...

    def validate_statement(self, statement: str) -> None:
        """Have the engine accept `statement` without reading a row."""
        ...

    def execute_statement(self, statement: str) -> RemoteResult: ...


@runtime_checkable
class ServerTable(Protocol):
    """A `RemoteTable` whose engine runs only SQL, so that the rows of a model have to be fetched."""

    def stream_statement(self, statement: str) -> Generator[Float64Array]:
        """Yield the rows of a query of non-null doubles, in blocks shaped (columns, rows)."""
        ...


@runtime_checkable
class ClusterTable(Protocol):
    """A `RemoteTable` whose executors store the rows of a model, and run Python functions of them."""

    def validate_executors(self) -> None: ...

    def distribute_statement[B](self, statement: str, split_blocks: BlockSplitter[B]) -> RowBatches[B]: ...


class RemoteEngine:
    """Runs one dataset's queries on a `RemoteTable`. Thread-safe."""

    def __init__(self, table: RemoteTable) -> None:
        self.dialect = table.dialect
        self._table = table
        self._pending_statements: dict[
            str, str
        ] = {}  # validated but not yet run, by the repr of the cache key

    def run_query(self, cache_key: object, build_query: Callable[[], EngineQuery]) -> ColumnArrays:
        statement = self._take_statement(cache_key, build_query)
        result = call_engine(self._table.label, lambda: self._table.execute_statement(statement))
        return {
            name: _convert_to_array([row[index] for row in result.rows])
            for index, name in enumerate(result.column_names)
        }

    def prepare_query(self, cache_key: object, build_query: Callable[[], EngineQuery]) -> None:
        statement = self._take_statement(cache_key, build_query)
        call_engine(self._table.label, lambda: self._table.validate_statement(statement))
        if len(self._pending_statements) >= MAX_CACHED_STATEMENTS:  # left by releases that were then rejected
            self._pending_statements.clear()
        self._pending_statements[repr(cache_key)] = statement

    def stream_blocks(
        self, cache_key: object, build_query: Callable[[], EngineQuery]
    ) -> Generator[Float64Array]:
        statement = self._take_statement(cache_key, build_query)
        assert isinstance(self._table, ServerTable)
        with closing(self._table.stream_statement(statement)) as blocks:
            while (block := call_engine(self._table.label, lambda: next(blocks, None))) is not None:
                yield block

    def validate_executors(self) -> None:
        assert isinstance(self._table, ClusterTable)
        call_engine(self._table.label, self._table.validate_executors)

    def open_batches[B](
        self, cache_key: object, build_query: Callable[[], EngineQuery], split_blocks: BlockSplitter[B]
    ) -> RowBatches[B]:
        assert isinstance(self._table, ClusterTable)
        return self._table.distribute_statement(self._take_statement(cache_key, build_query), split_blocks)

    def _take_statement(self, cache_key: object, build_query: Callable[[], EngineQuery]) -> str:
        """Remove and return the pending statement for `cache_key`, or else format a new one."""
        with translate_recursion_error():
            statement = self._pending_statements.pop(repr(cache_key), None)
            return statement or _format_statement(self._table, build_query())


def call_engine[T](label: str, operation: Callable[[], T]) -> T:
    """Return `operation()`, replacing any error of the engine of the table `label` with a fixed message."""
    try:
        return operation()
    except QueryError:
        raise
    except Exception:  # noqa: BLE001 (any message may quote a row, so none may become an error's context)
        pass
    raise Error(f"{label} cannot be read. Check that its engine is running and its columns are unchanged.")


def open_remote_dataset(table: RemoteTable, source: DataSource) -> Table:
    """Validate the columns of `table` that `source` declares, and return a dataset that queries it in place."""
    with translate_load_errors(table.label):
        columns = table.list_columns()
        indices = find_column_indices(table.label, source.columns, [column.header for column in columns])
        converters = [
            _create_converter(table, source, column, columns[index].storage_type)
            for column, index in zip(source.columns, indices, strict=True)
        ]
        rows = table.select_columns(indices)
        _validate_cells(table, source, rows, converters)
    relation_columns = {
        converter.column.name: conversion.build_relation_column(
            index, converter.storage_type, converter.convert_or_null
        )
        for index, converter in enumerate(converters)
    }
    engine = RemoteEngine(table)
    relation = Relation(rows, relation_columns, source.where)
    text_dialect = None if any(converter.has_integer_ids for converter in converters) else table.dialect
    relation = unit_ids.validate_live_unit_ids(table.label, engine, relation, source, text_dialect)
    return Table(engine, relation, engine if isinstance(table, ClusterTable) else None)


@contextmanager
def translate_load_errors(label: str) -> Iterator[None]:
    """Convert an engine's error while loading the table `label` to `DataError`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # noqa: BLE001 (any message may quote a row)
        cause = mark_private(repr(" ".join(str(error).split())[:400]))
        raise DataError(f"{label} cannot be loaded: {cause}. Check `data` and your access to it.") from None


def inline_lookups(query: EngineQuery, build_records: Callable[[Node], Node]) -> None:
    """Embed the lookup tables in the tree of `query`, so that nothing has to be created in the engine.

    `build_records` converts a JSON array of objects to rows with the text columns `LOOKUP_KEY` and `LOOKUP_VALUE`.
    """
    for table in list(query.tree.find_all(exp.Table)):
        lookup = None if table.db else query.lookups.get(table.name)
        if not lookup:
            continue
        records = [{LOOKUP_KEY: str(key), LOOKUP_VALUE: str(value)} for key, value in lookup.items()]
        first_key, first_value = next(iter(lookup.items()))
        columns = [
            sql.build_alias(sql.build_cast(sql.build_column(name), _get_lookup_type(example)), name)
            for name, example in ((LOOKUP_KEY, first_key), (LOOKUP_VALUE, first_value))
        ]
        source = build_records(sql.build_string(json.dumps(records, ensure_ascii=False)))
        table.replace(sql.build_select(columns, source).subquery(table.alias_or_name, copy=False))


def build_date_pattern(date_format: str) -> str | None:
    """Return the regular expression for `date_format`, or None if only DuckDB supports the format."""
    tokens = re.findall("%.?| +|.", date_format, re.DOTALL)
    has_unsupported_field = any(
        token.startswith("%") and token not in DATE_FIELD_PATTERNS for token in tokens
    )
    fields = [token.replace("%y", "%Y") for token in tokens]
    if has_unsupported_field or any(fields.count(field) != 1 for field in DATE_FIELDS):
        return None
    patterns = (
        DATE_FIELD_PATTERNS.get(token, r"[ \t-\r]+" if token.startswith(" ") else re.escape(token))
        for token in tokens
    )
    return f"^{''.join(patterns)}$"


def _format_statement(table: RemoteTable, query: EngineQuery) -> str:
    # A copy shares no nodes, so the table may edit it in place.
    return table.format_statement(EngineQuery(query.tree.copy(), query.lookups))


def _create_converter(
    table: RemoteTable, source: DataSource, column: SourceColumn, storage_type: str
) -> CellConverter:
    location = load_errors.format_column_location(table.label, column)
    if storage_type == LONG_DECIMAL and column.kind in ("number", "bool"):
        storage_type = "DECIMAL"
    has_serial_format = len(column.formats) == 1 and column.formats[0] in SERIAL_OFFSETS
    is_serial_date = has_serial_format and storage_type in ("DOUBLE", "DECIMAL")
    if storage_type not in READABLE_TYPES[column.kind] and not is_serial_date:
        raise DataError(
            f"{location}: its type, {storage_type.lower()}, cannot be read as {column.kind} in {table.dialect.name}. "
            "Cast it to text or an integer, in a view or data frame."
        )
    for date_format in column.formats if storage_type in ("VARCHAR", "BIGINT") else ():
        if date_format not in SERIAL_OFFSETS and build_date_pattern(date_format) is None:
            raise DataError(
                f"{location}: the format {date_format!r} cannot be read in {table.dialect.name}. It must have %Y or "
                "%y, %m and %d once each, and may have %H, %M, %S and %z. Cast the column to a date, in a view or "
                "data frame."
            )
    return CellConverter(table.dialect, column, source.read, storage_type)


def _validate_cells(
    table: RemoteTable, source: DataSource, rows: Node, converters: Sequence[CellConverter]
) -> None:
    """Scan `rows` once, and raise `DataError` if there are too many or if a cell is invalid."""
    builder = SelectBuilder(rows)
    invalid_texts = conversion.build_invalid_texts(builder, converters)
    examples = [sql.build_call("MIN", text) for text in invalid_texts.values()]
    storage_types = [converter.storage_type for converter in converters]
    ambiguous_texts = cell_advice.build_ambiguous_texts(table.dialect, source, storage_types)
    examples += ambiguous_texts.values()
    # If the engine is not permitted to normalize text, it must fail now and not after a site has been charged.
    probe: Node = exp.Null()
    if any(
        converter.storage_type == "VARCHAR" or converter.column.kind == "text" for converter in converters
    ):
        probe = table.dialect.normalize_baseline(table.dialect.lowercase_baseline(sql.build_string("É")))
    tree = builder.build_select([sql.build_call("COUNT", exp.Star()), *examples, probe])
    [(row_count, *texts, _)] = table.execute_statement(_format_statement(table, EngineQuery(tree, {}))).rows
    load_errors.check_row_limit(row_count)
    if cell := load_errors.select_invalid_cell(invalid_texts, texts[: len(invalid_texts)]):
        raise cell_advice.create_invalid_cell_error(table.label, source, cell)
    if cell := load_errors.select_invalid_cell(ambiguous_texts, texts[len(invalid_texts) :]):
        raise cell_advice.create_ambiguous_number_error(table.label, source, cell)


def _get_lookup_type(value: Scalar) -> str:
    return "BIGINT" if type(value) is int else sql.SQL_TYPES[get_value_type(value)]


def _convert_to_array(values: list[Any]) -> NDArray[Any]:
    """Return `values` with the dtype that DuckDB would use."""
    if not values or isinstance(values[0], decimal.Decimal):  # PostgreSQL's sums of integers
        return np.array(values, np.int64)
    if isinstance(values[0], datetime.date):
        return np.array(values, "datetime64[us]")
    return np.array(values, object if isinstance(values[0], str) else None)
