"""One row never changes how another is converted, however the engine groups, sorts or summarizes the cells."""

import math
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.aggregates.columns import make_column_reference, make_source_column
from tests.data.helpers import build_unit_count, count_by_category, load_rows
from tests.studies import write_csv
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.aggregates.privacy_units import PartitionSelection
from veilsum.config.schema import UNIT_ID_COLUMN, DataSource, SourceColumn
from veilsum.data import local_tables, readers
from veilsum.data.loader import load_dataset

TEXT = make_column_reference("v", "text")
ZEROS = ("0", "-0", "1")


def count_by_key(table):
    values, totals = table.count_units_by_key(
        PartitionSelection(TEXT, delta=0.0, max_keys=9, max_contribution=1)
    )
    return dict(zip(values, totals.tolist(), strict=True))


@pytest.fixture(params=[0, 2**30], ids=["in place", "copied"])
def parquet_path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", request.param)
    return tmp_path / "a.parquet"


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("index", [0, 20, 40])
def test_negative_zero_does_not_affect_other_zeros(parquet_path, dtype, index):
    cells = np.insert(np.zeros(40, dtype), index, -0.0)
    pq.write_table(pa.table({"v": cells}), parquet_path, use_dictionary=False)
    columns = (make_source_column("v", "text", values=ZEROS),)
    frames = [{"v": cells}, {"v": cells.tolist()}, pd.DataFrame({"v": cells}), pl.DataFrame({"v": cells})]
    for table in [
        load_dataset(DataSource(parquet_path, columns)),
        *(load_dataset(DataSource(None, columns), frame) for frame in frames),
    ]:
        assert count_by_category(table, TEXT, ZEROS) == [41, 0, 0, 0]
        assert count_by_key(table) == {"0": 41}


def test_negative_zero_in_csv_is_distinct_text(tmp_path):
    write_csv(tmp_path / "a.csv", {"v": ["-0", "-0.0", *["0"] * 40]})
    table = load_dataset(DataSource(tmp_path / "a.csv", (make_source_column("v", "text", values=ZEROS),)))
    assert count_by_category(table, TEXT, ZEROS) == [40, 1, 0, 1]


def test_all_zeros_have_the_same_text():
    zeros = [-0.0, 0.0, np.float32(-0.0), Decimal("-0.00"), Decimal("0")]
    assert [readers.format_cell(cell) for cell in [*zeros, -0.5, -10.0]] == ["0"] * 5 + ["-0.5", "-10"]


def test_signed_zero_ids_are_one_unit(parquet_path):
    cells = np.array([-0.0, 0.0, 0.0, 1.0])
    pq.write_table(pa.table({"v": cells}), parquet_path, use_dictionary=False)
    columns = (SourceColumn(UNIT_ID_COLUMN, "text", "v", is_unit_id=True),)
    aggregate = build_unit_count(6)
    for table in (
        load_dataset(DataSource(parquet_path, columns)),
        load_dataset(DataSource(None, columns), {"v": cells}),
    ):
        assert table.compute_sums(aggregate).tolist() == [12]


def test_equal_cells_with_different_text_stay_distinct(parquet_path):
    interval_query = "SELECT UNNEST([INTERVAL 1 MONTH, INTERVAL 30 DAY, INTERVAL 30 DAY]) AS v"
    duckdb.sql(interval_query).write_parquet(str(parquet_path))
    table = load_dataset(DataSource(parquet_path, (make_source_column("v", "text"),)))
    assert count_by_category(table, TEXT, ("1 month", "30 days")) == [1, 2, 0]
    assert count_by_key(table) == {"1 month": 1, "30 days": 2}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("other_cells", [[], [0], [5], [5, 6], [5, math.inf]])
def test_other_rows_do_not_affect_nan(parquet_path, dtype, other_cells):
    """They could do so through the min/max statistics that Parquet stores for each column."""
    pq.write_table(pa.table({"v": np.array([math.nan, *other_cells], dtype)}), parquet_path)
    non_null_counts = load_dataset(DataSource(parquet_path, (make_source_column("v"),))).compute_sums(
        GroupedSums((CountBlock(1, make_column_reference("v")),))
    )
    assert non_null_counts.tolist() == [len(other_cells)]
    assert load_rows(parquet_path, make_source_column("v", recode=(("5", 1), ("", 2))))[0] == (2,)
    assert load_rows(parquet_path, make_source_column("v", "text", values=("0", "5")))[0] == (None,)


@pytest.mark.parametrize("dtype", ["Int64", "int64[pyarrow]", "Float32", "float32[pyarrow]"])
def test_null_does_not_round_other_cells(dtype):
    cell = 2**60 + 1 if "nt" in dtype else 0.1
    for cells in ([cell], [cell, None]):
        frame = pd.DataFrame({"v": pd.array(cells, dtype)})
        assert load_rows(None, make_source_column("v", "text", values=(str(cell),)), frame=frame)[0] == (
            str(cell),
        )
