"""`Table`: validation before a charge, the query cache, and concurrent use."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.aggregates import oracle
from tests.aggregates.strategies import COLUMNS, ID_COLUMN, ROWS, UNIT_ID, X_COLUMN, X, to_frame
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.privacy_units import ContributionHistogram, DistinctUnitCount, PartitionSelection
from veilsum.config.schema import DataSource
from veilsum.data import duckdb, local_tables
from veilsum.data.loader import load_dataset
from veilsum.errors import DataError, QueryError
from veilsum.sql.expressions import Expr

FRAME = {"x": [1, 2, 2], "id": [7, 7, 8]}


def list_aggregates(value):
    """Return one SQL aggregate of each type. The groupings are large enough to need lookup tables."""
    unit_options = {"max_contribution": 1, "privacy_unit_id": UNIT_ID, "max_groups": 2}
    return [
        GroupedSums((CountBlock(1),), (Grouping(value, tuple(range(1, 500))),)),
        DistinctUnitCount((Grouping(value, tuple(range(2, 500))),), **unit_options),
        ContributionHistogram(UNIT_ID, "values", (1.0,), 1, value),
        PartitionSelection(value, 0.1, 9, **unit_options),
    ]


def test_validation_runs_no_query_and_caches_the_prepared_statement(monkeypatch):
    table = load_dataset(DataSource(None, (X_COLUMN, ID_COLUMN)), FRAME)
    with monkeypatch.context() as patch:
        patch.delattr(duckdb.DuckDBEngine, "_fetch_columns")
        for aggregate in list_aggregates(X):
            table.validate_aggregate(aggregate)
    monkeypatch.delattr(duckdb, "format_sql")
    monkeypatch.delattr(duckdb.DuckDBEngine, "_prepare_statement")
    *sum_aggregates, selection = list_aggregates(X)
    assert [table.compute_sums(aggregate)[:2].tolist() for aggregate in sum_aggregates] == [
        [1, 2],
        [2, 0],
        [1, 1],
    ]
    assert table.count_units_by_key(selection)[1].tolist() == [1, 2]


def test_validation_rejects_deep_nesting():
    table = load_dataset(DataSource(None, (X_COLUMN, ID_COLUMN)), FRAME)
    deeply_nested = functools.reduce(lambda operand, _: Expr("abs", "number", (operand,)), range(3000), X)
    for aggregate in list_aggregates(deeply_nested):
        with pytest.raises(QueryError, match="nested too deeply"):
            table.validate_aggregate(aggregate)


def test_validation_detects_a_changed_file(tmp_path, monkeypatch):
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", 0)
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table(FRAME), path)
    table = load_dataset(DataSource(path, (X_COLUMN, ID_COLUMN)))
    aggregate = list_aggregates(X)[0]
    table.validate_aggregate(aggregate)
    pq.write_table(pa.table(FRAME)[:1], path)
    with pytest.raises(DataError, match="changed after it was loaded"):
        table.validate_aggregate(aggregate)


def test_concurrent_queries_beyond_the_cache_size_are_correct():
    table = load_dataset(DataSource(None, COLUMNS), to_frame(ROWS))
    sizes = [*range(1, 41), 20, 21] * 2
    aggregates = [
        GroupedSums((CountBlock(size),), (Grouping(X, tuple(range(-size, size))),)) for size in sizes
    ]
    with ThreadPoolExecutor(4) as pool:
        results = [sums.tolist() for sums in pool.map(table.compute_sums, aggregates)]
    assert results == [oracle.compute_sums(aggregate, ROWS) for aggregate in aggregates]


def test_table_without_columns_keeps_its_rows():
    table = load_dataset(DataSource(None, ()), {"other": [1, 2, 3]})
    assert table.compute_sums(GroupedSums((CountBlock(1),))).tolist() == [3]
    assert table.fetch_matrix([]).shape == (3, 0)


def test_disabling_the_optimizer_is_temporary_and_affects_one_connection():
    def is_optimizing(connection):
        query_plan = connection.execute("EXPLAIN FROM range(9) WHERE range > 1 + 1").fetchall()[0][1]
        return "1 + 1" not in query_plan

    connection = duckdb.open_connection()
    other_connection = duckdb.open_connection()
    with duckdb.disable_optimizer(connection):
        assert not is_optimizing(connection)
        assert is_optimizing(other_connection)
    assert is_optimizing(connection)
