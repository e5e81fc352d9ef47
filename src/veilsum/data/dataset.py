"""A loaded table, whichever engine holds it. It implements `plan.Dataset` and `row_batches.StreamingTable`."""

import functools
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace
from typing import Protocol, Self

import numpy as np

from veilsum.aggregates.base import SparseSums, SqlAggregate
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.features import MatrixQuery
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.aggregates.row_batches import BlockSplitter, MatrixColumns, PartitionBuilder, RowBatches
from veilsum.data.batch_store import BatchStore
from veilsum.errors import QueryError
from veilsum.plan import EvaluationContext, Float64Array, Int64Array, QueryBuilder, QueryColumns
from veilsum.sql import builder as sql
from veilsum.sql.builder import EngineQuery, Relation, RelationColumn
from veilsum.sql.compiler import Dialect
from veilsum.sql.expressions import Expr, Scalar

# Sorting rows by privacy unit takes about 200 bytes for each, so a large table is scanned once for each partition.
MIN_PARTITION_ROWS = 600_000
MAX_PARTITIONS = 16


class QueryEngine(Protocol):
    """A SQL engine. Its own error messages may quote rows, so it raises only veilsum's errors, with none chained."""

    @property
    def dialect(self) -> Dialect: ...

    def run_query(self, cache_key: object, build_query: Callable[[], EngineQuery], /) -> QueryColumns:
        """Return the query's columns by name. Keys with the same `repr` must build the same query."""

    def prepare_query(self, cache_key: object, build_query: Callable[[], EngineQuery], /) -> None:
        """Do as much of `run_query` as reads no row, and cache that work for it."""

    def stream_blocks(
        self, cache_key: object, build_query: Callable[[], EngineQuery], /
    ) -> Generator[Float64Array]:
        """Yield the rows of a query of non-null doubles, in blocks shaped (columns, rows). Close it after use."""


class Cluster(Protocol):
    """An engine's executors, which store batches and run functions of them, so that no row is fetched."""

    def validate_executors(self) -> None:
        """Raise `QueryError` unless the executors can run this version of veilsum. This reads no row."""

    def open_batches[B](
        self, cache_key: object, build_query: Callable[[], EngineQuery], split_blocks: BlockSplitter[B], /
    ) -> RowBatches[B]:
        """Implement `StreamingTable.open_batches`."""


class _ScopedEngine:
    """An engine whose cache keys include `scope`, so that the same query of two tables is two statements."""

    def __init__(self, engine: QueryEngine, scope: str) -> None:
        self.dialect = engine.dialect
        self._engine = engine
        self._scope = scope

    def run_query(self, cache_key: object, build_query: Callable[[], EngineQuery], /) -> QueryColumns:
        return self._engine.run_query((self._scope, cache_key), build_query)

    def prepare_query(self, cache_key: object, build_query: Callable[[], EngineQuery], /) -> None:
        self._engine.prepare_query((self._scope, cache_key), build_query)

    def stream_blocks(
        self, cache_key: object, build_query: Callable[[], EngineQuery], /
    ) -> Generator[Float64Array]:
        return self._engine.stream_blocks((self._scope, cache_key), build_query)


class Table:
    """A data owner's rows, as `load_dataset` returns them. Results are exact and not private. It is thread-safe."""

    def __init__(self, engine: QueryEngine, relation: Relation, cluster: Cluster | None = None) -> None:
        self._engine = engine
        self._cluster = cluster
        self.relation = relation

    def as_table(self) -> Self:
        return self

    def with_constant(self, name: str, text: str) -> Table:
        """Return the same rows with a further column `name`, whose value is `text` in each of them."""
        value = sql.build_cast(sql.build_scalar(text), "TEXT")
        column = RelationColumn("", lambda _builder, _cell: value, is_groupable=False)
        return self.with_relation(replace(self.relation, columns={**self.relation.columns, name: column}))

    def with_relation(self, relation: Relation) -> Table:
        """Return the rows of `relation`, which is in the same engine."""
        return Table(self._engine, relation, self._cluster)

    def get_related_table(self, name: str) -> Table:
        """Return the study's private table `name`."""
        return Table(_ScopedEngine(self._engine, name), self.relation.get_table(name))

    def prepare_query(self, cache_key: object, build_query: QueryBuilder) -> None:
        self._engine.prepare_query(cache_key, lambda: build_query(self.relation, self._engine.dialect))

    def run_query(self, cache_key: object, build_query: QueryBuilder) -> QueryColumns:
        return self._engine.run_query(cache_key, lambda: build_query(self.relation, self._engine.dialect))

    def prepare_batches(self, cache_key: object, build_query: QueryBuilder) -> None:
        self.prepare_query(cache_key, build_query)
        if self._cluster:
            self._cluster.validate_executors()

    def open_batches[B](
        self,
        cache_key: object,
        build_query: QueryBuilder,
        split_blocks: BlockSplitter[B],
        build_partition: PartitionBuilder | None = None,
    ) -> RowBatches[B]:
        arguments = self.relation, self._engine.dialect
        if self._cluster:
            return self._cluster.open_batches(
                cache_key, functools.partial(build_query, *arguments), split_blocks
            )
        queries = [(cache_key, functools.partial(build_query, *arguments))]
        count = min((self.relation.row_count or 0) // MIN_PARTITION_ROWS, MAX_PARTITIONS)
        if build_partition and count > 1 and not self._engine.dialect.is_remote:
            queries = [
                ((cache_key, index, count), functools.partial(build_partition, index, count, *arguments))
                for index in range(count)
            ]

        def stream_blocks() -> Generator[Float64Array]:
            for query in queries:
                yield from self._engine.stream_blocks(*query)

        with closing(stream_blocks()) as blocks:
            return BatchStore(split_blocks(blocks))

    def require_row_access(self) -> None:
        dialect = self._engine.dialect
        if dialect.is_remote:
            raise QueryError(
                f"A model needs the rows themselves, and only sums come back from {dialect.name}. "
                "Export the declared columns to Parquet, and pass that file as the data."
            )

    def validate_aggregate(self, aggregate: SqlAggregate) -> None:
        """Raise any error in `aggregate`'s query that can be found without reading a row."""
        aggregate.validate_dataset(self, EvaluationContext())

    def compute_sums(self, aggregate: SqlAggregate) -> Int64Array:
        """Return the exact sums of `aggregate`. Their number does not depend on the rows."""
        return aggregate.compute_sums(self, np.empty(0), EvaluationContext())

    def compute_sparse_sums(self, aggregate: SqlAggregate) -> SparseSums:
        """Return the exact sums of the groups that occur."""
        return aggregate.compute_sparse_sums(self)

    def count_units_by_key(self, aggregate: PartitionSelection) -> tuple[list[Scalar], Int64Array]:
        """Return the sorted keys that occur, and their exact weighted counts of privacy units."""
        return aggregate.count_units_by_key(self)

    def fetch_matrix(
        self, columns: MatrixColumns, where: Expr | None = None, contribution_bound: RowBound | None = None
    ) -> Float64Array:
        """Return the rows that satisfy `where`, in order, as unclipped numbers (NaN for null) and group indices.

        With a `contribution_bound`, at most `max_rows` evenly spaced rows of each privacy unit are returned.
        """
        return MatrixQuery(columns, where, contribution_bound).fetch_matrix(self)
