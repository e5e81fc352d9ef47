"""Rows as batches of numbers, for the aggregates that SQL cannot compute.

Such an aggregate is a pure function of one batch. The engine decides where the batches are stored and where the
function runs: in the data owner's process, or on Spark's executors.

Claim: each selected row is in exactly one batch. Under a `RowBound`, at most `max_rows` rows of a privacy unit are
selected, they depend only on that unit's rows and id, and they are adjacent rows of one batch. They are the same rows
in every engine.
Assumption: a function's result for a row or unit does not depend on the rest of its batch, since other units
determine where batches end.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray
from sqlglot import exp

from veilsum.aggregates import contribution_bounds
from veilsum.aggregates.contribution_bounds import POSITION_NAME, UNIT_ID_NAME, RowBound
from veilsum.aggregates.grouping import Grouping
from veilsum.errors import QueryError
from veilsum.plan import Float64Array, Int64Array, QueryBuilder, SqlTable
from veilsum.sql import builder as sql
from veilsum.sql.builder import EngineQuery, Node, Relation, SelectBuilder
from veilsum.sql.compiler import Dialect, ExpressionCompiler
from veilsum.sql.dates import EPOCH
from veilsum.sql.expressions import Expr
from veilsum.sql.function_compiler import restrict_to_calendar

MAX_BATCH_ROWS = 2**13  # unless one privacy unit has more
MAX_BATCH_CELLS = 2**20  # likewise

_UNIT_KEY_NAME = "unit_key"
_IS_FIRST_NAME = "is_first"

# An expression gives an unclipped number, with NaN for null and a date as days since EPOCH.
# A grouping gives a group index.
type MatrixColumns = Sequence[Expr | Grouping]
# Regroups consecutive blocks of a query's result, each shaped (columns, rows), into batches.
type BlockSplitter[B] = Callable[[Iterable[Float64Array]], Iterable[B]]
# Given an index and a count, builds DuckDB's query for that one of so many disjoint partitions of a query's rows.
type PartitionBuilder = Callable[[int, int, Relation, Dialect], EngineQuery]


class RowBatch(NamedTuple):
    """One or more rows.

    Attributes:
        values: The numbers, shaped (columns, rows).
        unit_starts: The index of each privacy unit's first row, for `np.add.reduceat`. None if each row is a unit.
    """

    values: Float64Array
    unit_starts: Int64Array | None = None


class RowBatches[B](Protocol):
    """A snapshot of a query's rows, as immutable batches in no fixed order. It is freed with its last reference.

    Functions may run in another process. They must be picklable, have no side effects and raise for no value.
    """

    def map_batches[C](self, function: Callable[[B], C]) -> RowBatches[C]:
        """Compute and store `function` of each batch. Its result must be picklable."""

    def sum_batches(self, function: Callable[[B], NDArray[Any]], output_size: int) -> Int64Array:
        """Return the exact sum of `function` of each batch: integers, padded with zeros to `output_size`."""


class StreamingTable(SqlTable, Protocol):
    """A table whose queries can return batches. Every table in `veilsum.data` is one."""

    def prepare_batches(self, cache_key: object, build_query: QueryBuilder) -> None:
        """Like `prepare_query`, and also raise if the engine cannot run functions of batches."""

    def open_batches[B](
        self,
        cache_key: object,
        build_query: QueryBuilder,
        split_blocks: BlockSplitter[B],
        build_partition: PartitionBuilder | None = None,
    ) -> RowBatches[B]:
        """Run a query whose columns are all non-null doubles, and store the batches that `split_blocks` makes.

        Each call of `split_blocks` receives a partition of the rows, in the order of the query's ORDER BY. Rows
        that are equal in its first key are in the same partition. DuckDB may run the queries of `build_partition`
        instead, to sort fewer rows at a time.
        """


@dataclass(frozen=True)
class RowQuery:
    """The `columns` of the rows that satisfy `where`, sampled to `contribution_bound`."""

    columns: MatrixColumns
    where: Expr | None = None
    contribution_bound: RowBound | None = None

    def validate_table(self, table: SqlTable) -> None:
        """Raise if `table` cannot run the query. This reads no row."""
        cast(StreamingTable, table).prepare_batches(self, self._build_query)

    def open_batches(self, table: SqlTable) -> RowBatches[RowBatch]:
        """Read the selected rows of `table` once."""
        batch_rows = choose_batch_rows(len(self.columns))
        split_blocks = _split_by_unit if self.contribution_bound else _split_by_row
        return cast(StreamingTable, table).open_batches(
            self,
            self._build_query,
            functools.partial(split_blocks, batch_rows),
            self._build_partition if self.contribution_bound else None,
        )

    def _build_query(self, relation: Relation, dialect: Dialect) -> EngineQuery:
        return self._build_partition(0, 1, relation, dialect)

    def _build_partition(self, index: int, count: int, relation: Relation, dialect: Dialect) -> EngineQuery:
        """Return the query for the privacy units whose hash is `index` modulo `count`."""
        builder = SelectBuilder(relation.source)
        compiler = ExpressionCompiler(builder, relation.columns)
        columns = build_matrix_columns(compiler, self.columns)
        bound = self.contribution_bound
        where = compiler.compile_condition(
            relation.where, self.where, contribution_bounds.build_bound_condition(bound)
        )
        if bound:
            unit_id = compiler.compile_value(bound.privacy_unit_id)
            columns.append(sql.build_alias(unit_id, UNIT_ID_NAME))
            if where is not None and count > 1:
                remainder = sql.build_binary(
                    exp.Mod, sql.build_call("hash", unit_id), sql.build_integer(count)
                )
                where = sql.build_binary(
                    exp.And, where, sql.build_binary(exp.EQ, remainder, sql.build_integer(index))
                )
        tree = builder.build_select(columns, where)
        if bound:
            tree = _sample_and_sort_units(tree, len(self.columns), bound.max_rows, dialect)
        return EngineQuery(tree, builder.lookups)


def choose_batch_rows(column_count: int) -> int:
    """Return the number of rows in a full batch."""
    return max(min(MAX_BATCH_ROWS, MAX_BATCH_CELLS // column_count), 1)


def convert_record_batch(record_batch: Any) -> Float64Array:
    """Return an Arrow record batch of non-null doubles as a block shaped (columns, rows)."""
    return np.stack([np.from_dlpack(column) for column in record_batch.columns])


def sum_batch_results[B](
    batches: Iterable[B], function: Callable[[B], NDArray[Any]], output_size: int
) -> Int64Array:
    """Implement `RowBatches.sum_batches` for `batches` that are in this process."""
    sums = np.zeros(output_size, np.int64)
    for batch in batches:
        batch_sums = apply_to_batch(function, batch)
        sums[: len(batch_sums)] += batch_sums.astype(np.int64)
    return sums


def apply_to_batch[B, C](function: Callable[[B], C], batch: B) -> C:
    """Return `function(batch)`. Underflow depends on the rows, so it causes no warning."""
    with np.errstate(under="ignore"):
        return function(batch)


def get_matrix_column_name(index: int) -> str:
    """Return the SQL name of the matrix column at `index`."""
    return f"x{index}"


def build_matrix_columns(compiler: ExpressionCompiler, columns: MatrixColumns) -> list[Node]:
    """Return `columns` as non-null doubles, named by `get_matrix_column_name`."""
    return [
        sql.build_alias(_build_matrix_value(compiler, column), get_matrix_column_name(index))
        for index, column in enumerate(columns)
    ]


def _build_matrix_value(compiler: ExpressionCompiler, column: Expr | Grouping) -> Node:
    if isinstance(column, Grouping):
        return sql.build_cast(column.build_row_index(compiler), "DOUBLE")
    if column.kind == "text":
        raise QueryError("A text value is not a number. Declare its values to use it as a category.")
    value = compiler.compile_value(column)
    if column.kind == "date":
        date = restrict_to_calendar(compiler.builder.bind_value(value))
        value = sql.build_binary(exp.Sub, date, sql.build_scalar(EPOCH))
    return sql.build_call("COALESCE", sql.build_cast(value, "DOUBLE"), sql.build_double(math.nan))


def _sample_and_sort_units(
    rows: exp.Select, column_count: int, max_rows: int, dialect: Dialect
) -> exp.Select:
    """Sample each unit's `rows`, sort them by unit, and add a last column that is 1 in each unit's first row.

    A unit's rows are numbered in the order of their values. A database has no row order, and the order of a scan
    may depend on other units' rows.
    """
    values = [sql.build_column(get_matrix_column_name(index)) for index in range(column_count)]
    unit_key = sql.build_column(_UNIT_KEY_NAME)
    position = sql.build_column(POSITION_NAME)
    row_number = contribution_bounds.build_unit_window(sql.build_call("ROW_NUMBER"), values)
    numbered_columns = [
        *values,
        contribution_bounds.UNIT_ID,
        sql.build_alias(contribution_bounds.UNIT_ID, _UNIT_KEY_NAME),
        sql.build_alias(row_number, POSITION_NAME),
    ]
    sampled = contribution_bounds.sample_unit_rows(
        sql.build_select(numbered_columns, rows), max_rows, dialect
    )
    first_position = exp.Window(this=sql.build_call("MIN", position), partition_by=[unit_key], over="OVER")
    is_first = sql.build_case(
        [(sql.build_binary(exp.EQ, position, first_position), sql.build_double(1))], sql.build_double(0)
    )
    flagged = sql.build_select([exp.Star(), sql.build_alias(is_first, _IS_FIRST_NAME)], sampled)
    selected = sql.build_select([*values, sql.build_column(_IS_FIRST_NAME)], flagged)
    return selected.order_by(unit_key, position, copy=False)


def _split_by_row(batch_rows: int, blocks: Iterable[Float64Array]) -> Iterator[RowBatch]:
    for block in blocks:
        for start in range(0, block.shape[1], batch_rows):
            yield RowBatch(np.ascontiguousarray(block[:, start : start + batch_rows]))


def _split_by_unit(batch_rows: int, blocks: Iterable[Float64Array]) -> Iterator[RowBatch]:
    """Yield batches of whole units. The last row of each block marks the units' first rows."""
    pending: list[Float64Array] = []  # the rows of the last unit so far, which the next block may continue
    for block in blocks:
        starts = np.flatnonzero(block[-1])
        if len(starts):
            yield from _split_whole_units(batch_rows, np.hstack([*pending, block[:, : starts[-1]]]))
            pending = [block[:, starts[-1] :]]
        else:
            pending.append(block)
    if pending:
        yield from _split_whole_units(batch_rows, np.hstack(pending))


def _split_whole_units(batch_rows: int, block: Float64Array) -> Iterator[RowBatch]:
    boundaries = np.append(np.flatnonzero(block[-1]), block.shape[1])
    first = 0
    while first < len(boundaries) - 1:
        start = boundaries[first]
        last = max(int(np.searchsorted(boundaries, start + batch_rows, "right")) - 1, first + 1)
        # Adding 0 turns −0 into 0. They sort as equal, so either could have been sampled.
        yield RowBatch(block[:-1, start : boundaries[last]] + 0.0, boundaries[first:last] - start)
        first = last
