"""Grouped sums with the row as the privacy unit, against the Python oracle."""

import functools
from collections import Counter

import numpy as np
import pytest
import sqlglot
from hypothesis import given, settings

from tests.aggregates import oracle
from tests.aggregates.columns import make_column_reference, make_source_column
from tests.aggregates.strategies import (
    COLUMN_TYPES,
    COLUMNS,
    DAY,
    EVERY_OPERATOR,
    ROWS,
    X_COLUMN,
    B,
    D,
    X,
    Y,
    any_grouped_sums,
    any_rows,
    to_frame,
)
from veilsum.aggregates import grouped
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.aggregates.grouping import Grid, Grouping
from veilsum.config.schema import DataSource
from veilsum.data.duckdb import DUCKDB_DIALECT
from veilsum.data.loader import load_dataset
from veilsum.errors import QueryError
from veilsum.sql.builder import Relation, RelationColumn, build_table
from veilsum.sql.expressions import Expr


@settings(max_examples=70)
@given(any_grouped_sums)
def test_sums_match_oracle(table, scanned_table, aggregate):
    expected = oracle.compute_sums(aggregate, ROWS)
    assert table.compute_sums(aggregate).tolist() == expected
    assert scanned_table.compute_sums(aggregate).tolist() == expected


@settings(max_examples=40)
@given(any_grouped_sums, any_rows)
def test_one_row_changes_sums_by_at_most_the_sensitivity(aggregate, rows):
    source = DataSource(None, COLUMNS)
    with_row = load_dataset(source, to_frame(rows)).compute_sums(aggregate)
    without_row = load_dataset(source, to_frame(rows[1:])).compute_sums(aggregate)
    assert with_row.dtype == np.int64
    assert with_row.tolist() == oracle.compute_sums(aggregate, rows)
    assert np.abs(with_row - without_row).sum() <= aggregate.l1_sensitivity


def test_sparse_sums_list_only_occupied_points_of_a_large_grid(table):
    groupings = (Grouping(B, (False, True)), Grid(X, -1, 100, 2**24))
    indices, sums = table.compute_sparse_sums(GroupedSums((CountBlock(3),), groupings))
    row_counts = Counter(oracle.compute_flat_index(groupings, row) for row in ROWS)
    expected = [(index, [3 * row_count]) for index, row_count in sorted(row_counts.items())]
    assert list(zip(indices.tolist(), sums.tolist(), strict=True)) == expected


@pytest.mark.parametrize("row_count", [0, 1, 500])
def test_counting_by_sorting_equals_engine_sums(monkeypatch, row_count):
    rng = np.random.default_rng(0)
    cells = [np.nan, np.inf, -np.inf, *np.arange(-1, 3, 0.01)]
    frame = {"x": rng.choice(cells, row_count), "g": rng.integers(3, size=row_count)}
    frame["x"][:5] = np.nan
    source = DataSource(None, (X_COLUMN, make_source_column("g")))
    groupings = (Grouping(make_column_reference("g"), (0, 1)), Grid(X, 0, 2, 50))
    aggregate = GroupedSums((CountBlock(7, X),), groupings)

    by_sorting = load_dataset(source, frame).compute_sparse_sums(aggregate)
    monkeypatch.setattr(grouped, "MAX_SORTED_ROWS", -1)
    by_engine = load_dataset(source, frame).compute_sparse_sums(aggregate)

    np.testing.assert_array_equal(by_sorting.indices, by_engine.indices, strict=True)
    np.testing.assert_array_equal(by_sorting.sums, by_engine.sums, strict=True)


def test_one_million_groups():
    table = load_dataset(DataSource(None, (X_COLUMN,)), {"x": np.arange(-5, 1_000_005, 5)})
    counts = table.compute_sums(GroupedSums((CountBlock(1),), (Grouping(X, tuple(range(1_000_000))),)))
    assert counts[-1] == 2
    np.testing.assert_array_equal(counts[:-1], np.arange(1_000_000) % 5 == 0)


def test_reusing_a_value_at_each_level_does_not_grow_exponentially(table):
    expr = X
    for _ in range(25):
        expr = Expr("least", "number", (Expr("/", "number", (Y, expr)), X))
    aggregate = GroupedSums((CountBlock(1),), where=Expr("<", "bool", (expr, Y)))
    assert table.compute_sums(aggregate).tolist() == oracle.compute_sums(aggregate, ROWS)


def test_invalid_blocks_are_rejected(table):
    deeply_nested = functools.reduce(lambda operand, _: Expr("abs", "number", (operand,)), range(3000), X)
    for block, message in [
        (CountBlock(1, deeply_nested), "nested"),
        (CountBlock(2**31), "at most"),
        (CountBlock(1, make_column_reference("z")), "'z'"),
    ]:
        with pytest.raises(QueryError, match=message):
            table.compute_sums(GroupedSums((block,)))


@pytest.mark.parametrize("sqlglot_dialect", ["spark", "postgres"])
def test_unbounded_query_can_be_written_in_other_dialects(sqlglot_dialect):
    relation = Relation(build_table("rows"), {name: RelationColumn(name) for name in COLUMN_TYPES})
    aggregate = GroupedSums(tuple(CountBlock(1, expr) for expr in EVERY_OPERATOR), (Grouping(D, (DAY,)),))
    tree = aggregate.build_query(relation, DUCKDB_DIALECT).tree
    statement = tree.sql(sqlglot_dialect, unsupported_level=sqlglot.ErrorLevel.RAISE)
    assert sqlglot.parse_one(statement, sqlglot_dialect).named_selects[:2] == ["cell", "c0"]
