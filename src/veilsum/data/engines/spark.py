"""A Spark data frame, and Spark's SQL dialect.

The session's settings are never changed, and no setting, including ANSI mode, affects a result.
"""

import itertools
import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from pyspark.logger import PySparkLogger
from pyspark.sql import DataFrame, SparkSession, types
from sqlglot import exp

from veilsum.aggregates.row_batches import BlockSplitter, RowBatches
from veilsum.data.batches import get_raw_column_name
from veilsum.data.engines import spark_executors as executors
from veilsum.data.engines.remote import (
    LONG_DECIMAL,
    RemoteColumn,
    RemoteDialect,
    RemoteResult,
    RemoteTable,
    call_engine,
    inline_lookups,
    translate_load_errors,
)
from veilsum.errors import DataError, QueryError
from veilsum.sql import builder as sql
from veilsum.sql.builder import LOOKUP_KEY, LOOKUP_VALUE, EngineQuery, Node, SelectBuilder

QUERY_LOGGERS = ("SQLQueryContextLogger", "DataFrameQueryContextLogger")
MAX_ITERATIONS_SETTING = "spark.sql.analyzer.maxIterations"
SAFE_LITERAL = re.compile(r"[A-Za-z0-9 .+-]*")
STORAGE_TYPES = {
    **dict.fromkeys(("byte", "short", "integer", "long"), "BIGINT"),
    **dict.fromkeys(("string", "varchar", "char", "void"), "VARCHAR"),
    **dict.fromkeys(("timestamp", "timestamp_ntz"), "TIMESTAMP"),
    "float": "FLOAT",
    "double": "DOUBLE",
    "boolean": "BOOLEAN",
    "date": "DATE",
}
MAX_PLAIN_DECIMAL_SCALE = 6  # with a larger scale, zero is formatted like 0E-7 unless ANSI mode is on
MICROSECONDS_PER_DAY = 86_400_000_000

_frame_numbers = itertools.count()


class SparkDialect(RemoteDialect):
    """Spark's SQL."""

    name = "Spark"

    def parse_hex_word(self, digits: Node) -> Node:
        decimal_text = sql.build_call("CONV", digits, sql.build_integer(16), sql.build_integer(10))
        return sql.build_cast(decimal_text, "BIGINT")

    def collate_bytewise(self, text: Node) -> Node:
        return text

    def match_pattern(self, text: Node, pattern: str) -> Node:
        return sql.build_text_call("REGEXP_LIKE", text, pattern)

    def extract_group(self, text: Node, pattern: str, group: int) -> Node:
        return sql.build_call("REGEXP_EXTRACT", text, sql.build_string(pattern), sql.build_integer(group))

    def lowercase_baseline(self, text: Node) -> Node:
        # In a JVM with a Turkish locale, LOWER alone would turn I into ı.
        return sql.build_call("LOWER", sql.build_text_call("TRANSLATE", text, "I", "i"))

    def normalize_baseline(self, text: Node) -> Node:
        # Spark has no NFC function, but from version 4 it ships with ICU.
        class_name = sql.build_string("com.ibm.icu.text.Normalizer")
        return sql.build_call("REFLECT", class_name, sql.build_string("compose"), text, exp.false())

    def bind_variable(self, name: str, value: Node, body: Node) -> Node:
        function = exp.Lambda(this=body, expressions=[exp.var(name)])
        results = sql.build_call("TRANSFORM", sql.build_call("ARRAY", value), function)
        return sql.build_call("ELEMENT_AT", results, sql.build_integer(1))

    def reduce_characters(self, text: Node, step: Node) -> Node:
        characters = sql.build_call(
            "REGEXP_EXTRACT_ALL", text, sql.build_string("(?s)."), sql.build_integer(0)
        )
        function = exp.Lambda(this=step, expressions=[exp.var("prefix"), exp.var("codepoint")])
        return sql.build_call("AGGREGATE", characters, sql.build_string(""), function)

    def parse_decimal(self, builder: SelectBuilder, text: Node) -> Node:
        return sql.build_try_cast(text, "DOUBLE")

    def parse_iso_date(self, builder: SelectBuilder, text: Node) -> Node:
        return sql.build_try_cast(text, "DATE")


class SparkTable:
    """The `RemoteTable` for a Spark data frame."""

    dialect = SparkDialect()

    def __init__(self, frame: DataFrame, label: str) -> None:
        self.label = label
        self._frame_name = (
            f"rows{next(_frame_numbers)}"  # `SparkSession.sql` substitutes the frame for {name}
        )
        self._other_tables: list[SparkTable] = []
        with translate_load_errors(label):
            self._fields = frame.schema.fields
            self._frame = frame.toDF(*(f"f{index}" for index in range(len(self._fields))))

    @classmethod
    def from_frame(cls, frame: Any) -> Self:
        if hasattr(type(frame), "to_spark"):  # the pandas API on Spark
            frame = frame.to_spark()
        if not isinstance(frame, DataFrame):
            raise DataError(f"A {type(frame).__name__} is not a table. Give a Spark data frame.")
        return cls(frame, "The Spark data frame")

    @classmethod
    def from_catalog(cls, name: str) -> Self:
        label = f"Spark table {name!r}"
        with translate_load_errors(label), _suppress_query_logs():
            return cls(_get_session().table(name), label)

    def list_columns(self) -> list[RemoteColumn]:
        return [RemoteColumn(field.name, _get_storage_type(field.dataType)) for field in self._fields]

    def select_columns(self, indices: Sequence[int]) -> Node:
        # After each query, Spark uncaches every frame that equals this one. The marker column keeps it distinct
        # from the data owner's frame.
        names = [f"f{index}" for index in sorted(set(indices))]
        self._frame = self._frame.selectExpr(*names, "'veilsum' AS marker")
        columns = []
        for column_index, frame_index in enumerate(indices):
            cell = _cast_to_storage_type(
                sql.build_column(f"f{frame_index}"), self._fields[frame_index].dataType
            )
            columns.append(sql.build_alias(cell, get_raw_column_name(column_index)))
        if not columns:  # a SELECT needs at least one column
            columns.append(sql.build_alias(exp.true(), "present"))
        return sql.build_select(columns, exp.Table(this=exp.Var(this=f"{{{self._frame_name}}}")))

    def attach_tables(self, tables: Sequence[RemoteTable]) -> None:
        for table in tables:
            if not isinstance(table, SparkTable):
                raise DataError(
                    f"{table.label} is not in Spark, but {self.label} is. Keep the private tables in one engine."
                )
            self._other_tables.append(table)

    def format_statement(self, query: EngineQuery) -> str:
        inline_lookups(query, _build_json_records)
        for select in list(query.tree.find_all(exp.Select)):
            _prevent_filter_pushdown(select)
        for literal in list(query.tree.find_all(exp.Literal)):
            if literal.is_string and not SAFE_LITERAL.fullmatch(literal.name):
                # In a quoted literal, the meaning of \ and ${…} depends on the session's settings.
                literal.replace(sql.build_cast(exp.HexString(this=literal.name.encode().hex()), "TEXT"))
        _sort_within_partitions(query.tree)
        return query.tree.sql(dialect="spark", copy=False)

    def validate_statement(self, statement: str) -> None:
        with _suppress_query_logs():
            _analyze_statement(statement, self._find_frames(statement))
            # Analysis succeeds even if the cluster is down, so also run a trivial job.
            self._frame.sparkSession.range(0, 1, 1, 1).collect()

    def execute_statement(self, statement: str) -> RemoteResult:
        with _suppress_query_logs():
            result = self._open_statement(statement)
            return RemoteResult(result.columns, result.collect())

    def validate_executors(self) -> None:
        with _suppress_query_logs():
            executors.validate_executors(self._frame.sparkSession)

    def distribute_statement[B](self, statement: str, split_blocks: BlockSplitter[B]) -> RowBatches[B]:
        rows = self._run_job(lambda: self._open_statement(statement))
        return executors.ExecutorBatches.from_rows(rows, split_blocks, self._run_job)

    def _run_job[T](self, job: Callable[[], T]) -> T:
        with _suppress_query_logs():
            return call_engine(self.label, job)

    def _open_statement(self, statement: str) -> DataFrame:
        # Spark recomputes a frame for each scan, and its source may change or be random.
        frames = {
            name: frame.localCheckpoint() if statement.count(f"{{{name}}}") > 1 else frame
            for name, frame in self._find_frames(statement).items()
        }
        return _analyze_statement(statement, frames)

    def _find_frames(self, statement: str) -> dict[str, DataFrame]:
        """Return the frames that `statement` scans, by name."""
        tables = (self, *self._other_tables)
        return {
            table._frame_name: table._frame for table in tables if f"{{{table._frame_name}}}" in statement
        }


def _get_session() -> SparkSession:
    """Return the active session, or else start one from Spark's configuration files, with no web UI."""
    try:
        return SparkSession.active()
    except RuntimeError:
        return SparkSession.builder.appName("veilsum").config("spark.ui.enabled", "false").getOrCreate()


def _analyze_statement(statement: str, frames: dict[str, DataFrame]) -> DataFrame:
    """Return the unevaluated result of `statement` over `frames`. This reads no row."""
    try:
        return next(iter(frames.values())).sparkSession.sql(statement, args=None, **frames)
    except Exception as error:
        if MAX_ITERATIONS_SETTING not in str(error):
            raise
    raise QueryError(
        f"The expression is nested too deeply for Spark. Simplify it, or raise {MAX_ITERATIONS_SETTING}."
    )


@contextmanager
def _suppress_query_logs() -> Iterator[None]:
    """Stop PySpark from logging this thread's errors, whose messages may quote a cell."""
    thread_id = threading.get_ident()
    loggers = [PySparkLogger.getLogger(name) for name in QUERY_LOGGERS]

    def is_other_thread(_record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread_id

    for logger in loggers:
        logger.addFilter(is_other_thread)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_other_thread)


def _get_storage_type(native_type: types.DataType) -> str:
    if isinstance(native_type, types.DecimalType):
        return "DECIMAL" if native_type.scale <= MAX_PLAIN_DECIMAL_SCALE else LONG_DECIMAL
    return STORAGE_TYPES.get(native_type.typeName(), native_type.typeName())


def _cast_to_storage_type(cell: Node, native_type: types.DataType) -> Node:
    """Return `cell` as its storage type. Text loses its collation, and an instant becomes its date in UTC."""
    if isinstance(native_type, types.TimestampType):
        microseconds = sql.build_cast(sql.build_call("UNIX_MICROS", cell), "BIGINT")
        day_length = sql.build_integer(MICROSECONDS_PER_DAY)
        truncated_days = sql.build_binary(exp.IntDiv, microseconds, day_length)  # rounds towards 1970
        remainder = sql.build_binary(exp.Mod, microseconds, day_length)
        was_rounded_up = sql.build_binary(exp.LT, remainder, sql.build_integer(0))
        days = sql.build_binary(exp.Sub, truncated_days, sql.build_cast(was_rounded_up, "INT"))
        return sql.build_call("DATE_FROM_UNIX_DATE", sql.build_cast(days, "INT"))
    storage_type = _get_storage_type(native_type)
    if (
        storage_type == "VARCHAR"
    ):  # a Spark string may contain any bytes, but its functions assume valid UTF-8
        return sql.build_call("MAKE_VALID_UTF8", sql.build_cast(cell, "TEXT"))
    return sql.build_cast(cell, "BIGINT") if storage_type == "BIGINT" else cell


def _build_json_records(json_array: Node) -> Node:
    schema = sql.build_string(f"array<struct<{LOOKUP_KEY}:string,{LOOKUP_VALUE}:string>>")
    return exp.Select(expressions=[sql.build_call("INLINE", sql.build_call("FROM_JSON", json_array, schema))])


def _sort_within_partitions(select: exp.Select) -> None:
    """Make an ORDER BY of columns that `select` does not return partition by its first key, and sort each partition.

    Only the queries of row batches have one. A global sort could divide the rows of one key between partitions.
    """
    order = select.args.get("order")
    keys = [key.this if isinstance(key, exp.Ordered) else key for key in order.expressions] if order else []
    if keys and keys[0].name not in select.named_selects and not select.args.get("limit"):
        select.set("order", None)
        select.set("distribute", exp.Distribute(expressions=[keys[0].copy()]))
        select.set("sort", exp.Sort(expressions=keys))


def _prevent_filter_pushdown(select: exp.Select) -> None:
    """Move the filter of `select` into a non-deterministic column, past which Spark does not push it.

    Filter pushdown inlines every bound value into the filter, which can take exponential time.
    """
    where = select.args.get("where")
    if not where or select.args.get("joins"):
        return
    name = f"is_selected{select.depth}"
    always_true = sql.build_binary(exp.GTE, sql.build_call("SPARK_PARTITION_ID"), sql.build_integer(0))
    is_selected = sql.build_alias(sql.build_case([(always_true, where.this)], exp.Null()), name)
    source = sql.build_select([exp.Star(), is_selected], select.args["from_"].this)
    filtered = sql.build_select([], source, sql.build_column(name))
    select.set("from_", filtered.args["from_"])
    select.set("where", filtered.args["where"])
