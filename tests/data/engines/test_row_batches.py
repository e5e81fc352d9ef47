"""Row batches are complete, keep each privacy unit together, and are the same in every engine."""

import os

import numpy as np
import pytest

from veilsum.aggregates import row_batches
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.row_batches import RowQuery
from veilsum.config.schema import UNIT_ID_COLUMN, SourceColumn
from veilsum.data import batch_store, dataset
from veilsum.sql.expressions import Expr

pytestmark = pytest.mark.xdist_group("engines")

UNIT_COUNT = 300
MAX_ROWS = 12
SOURCE_COLUMNS = (
    SourceColumn("unit", "number", "id"),
    SourceColumn("x", "number", "x"),
    SourceColumn(UNIT_ID_COLUMN, "text", "id", is_unit_id=True),
)
COLUMNS = (Expr("column", "number", value="unit"), Expr("column", "number", value="x"))
BOUND = RowBound(Expr("column", "text", value=UNIT_ID_COLUMN), MAX_ROWS)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(row_batches, "MAX_BATCH_ROWS", 10)
    monkeypatch.setattr(batch_store, "MAX_RESIDENT_BYTES", 5000)
    monkeypatch.setattr(batch_store, "get_memory_usage", lambda: 0)


def generate_rows():
    rng = np.random.default_rng(0)
    ids = rng.permutation(np.repeat(np.arange(UNIT_COUNT), np.arange(UNIT_COUNT) % 20 + 1))
    return {"id": ids, "x": [None if x == 0 else float(x) for x in rng.integers(0, 1000, len(ids))]}


def summarize_units(table):
    """Return each unit's number of runs of rows, row count and sum of x."""

    def sum_batch(batch):
        units, x = batch.values
        starts = batch.unit_starts
        first_units = units[starts].astype(int)
        row_counts = np.diff(starts, append=len(x))
        assert (np.repeat(first_units, row_counts) == units).all()
        assert len(x) <= 10 or len(starts) == 1
        weights = (None, row_counts, np.add.reduceat(np.nan_to_num(x), starts))
        return np.concatenate([np.bincount(first_units, weight, UNIT_COUNT) for weight in weights])

    query = RowQuery(COLUMNS, None, BOUND)
    query.validate_table(table)
    return query.open_batches(table).sum_batches(sum_batch, 3 * UNIT_COUNT).reshape(3, -1)


def check_row_sums(harness):
    rows = generate_rows()
    batches = RowQuery(COLUMNS).open_batches(harness.load_table(rows, SOURCE_COLUMNS))
    driver_id = os.getpid()
    doubled = batches.map_batches(lambda batch: (2 * batch.values[1], os.getpid() == driver_id))
    sums = doubled.sum_batches(
        lambda pair: np.array([np.nansum(pair[0]), np.isnan(pair[0]).sum(), pair[1]]), 4
    )
    assert sums[[0, 1, 3]].tolist() == [2 * sum(filter(None, rows["x"])), rows["x"].count(None), 0]
    assert (sums[2] == 0) == (harness.name == "spark")


def test_duckdb_batches_hold_every_row(duckdb_engine):
    check_row_sums(duckdb_engine)


def test_remote_batches_hold_every_row(engine):
    check_row_sums(engine)


def test_sample_depends_only_on_the_rows_of_the_unit(duckdb_engine, monkeypatch):
    rows = generate_rows()
    summary = summarize_units(duckdb_engine.load_table(rows, SOURCE_COLUMNS))
    assert summary[0].tolist() == [1] * UNIT_COUNT
    assert summary[1].tolist() == np.minimum(np.bincount(rows["id"]), MAX_ROWS).tolist()
    monkeypatch.setattr(dataset, "MIN_PARTITION_ROWS", 800)
    indices = np.flatnonzero(rows["id"] % 7)[::-1]
    subset = {"id": rows["id"][indices], "x": [rows["x"][index] for index in indices]}
    subset_summary = summarize_units(duckdb_engine.load_table(subset, SOURCE_COLUMNS))
    assert np.array_equal(subset_summary, summary * (np.arange(UNIT_COUNT) % 7 > 0))


def test_engines_sample_the_same_rows(engine, duckdb_engine):
    actual, expected = (
        summarize_units(harness.load_table(generate_rows(), SOURCE_COLUMNS))
        for harness in (engine, duckdb_engine)
    )
    assert np.array_equal(actual, expected)


def test_empty_selection_sums_to_zero(engine):
    table = engine.load_table(generate_rows(), SOURCE_COLUMNS)
    batches = RowQuery(COLUMNS, Expr("literal", "bool", value=False)).open_batches(table)
    assert batches.sum_batches(lambda batch: np.ones(2), 2).tolist() == [0, 0]
