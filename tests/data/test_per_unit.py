"""Tests of columns whose value is written once for each person."""

import numpy as np
import polars as pl
import pytest

import veilsum
from tests import studies
from veilsum.config.schema import UNIT_ID_COLUMN, DataSource, SourceColumn
from veilsum.data import loader, local_tables
from veilsum.errors import DataError
from veilsum.sql.expressions import Expr

ID_COLUMN = SourceColumn(UNIT_ID_COLUMN, "text", "id", is_unit_id=True)
AGE_COLUMN = SourceColumn("age", "number", "age", per_unit=True)
SOURCE = DataSource(None, (AGE_COLUMN, ID_COLUMN))


def load_ages(source, frame=None):
    return loader.load_dataset(source, frame).fetch_matrix([Expr("column", "number", value="age")])[:, 0]


@pytest.mark.parametrize("ids", [[1, 2, 1, 3, 2, 2], list("abacbb")])
def test_value_fills_only_its_own_units_rows(ids):
    ages = load_ages(SOURCE, {"id": ids, "age": np.array([np.nan, 50, 30, np.nan, np.nan, 50])})
    np.testing.assert_array_equal(ages, [30, 50, 30, np.nan, 50, 50])


def test_large_parquet_file_is_filled(tmp_path, monkeypatch):
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", 0)
    pl.DataFrame({"id": [1, 1], "age": [None, 30]}).write_parquet(tmp_path / "data.parquet")
    assert load_ages(DataSource(tmp_path / "data.parquet", SOURCE.columns)).tolist() == [30, 30]


def test_conflicting_values_stop_the_load():
    with pytest.raises(DataError, match=r"per_unit.*'p7'.*30.*31") as error_info:
        load_ages(SOURCE, {"id": ["p7", "p7"], "age": [30, 31]})
    assert not any(map(str.isdigit, error_info.value.redacted_message))


def test_nullable_applies_after_the_fill():
    source = DataSource(
        None, (SourceColumn("age", "number", "age", per_unit=True, nullable=False), ID_COLUMN)
    )
    assert load_ages(source, {"id": [1, 1], "age": [30, None]}).tolist() == [30, 30]
    with pytest.raises(DataError, match="nullable = false"):
        load_ages(source, {"id": [1, 2], "age": [30, None]})


def test_missing_value_needs_an_id_column():
    with pytest.raises(DataError, match="no column identifies the person"):
        load_ages(DataSource(None, (AGE_COLUMN,)), {"age": [30, None]})


def test_database_rejects_per_unit_by_name():
    with pytest.raises(DataError, match="'age' has per_unit = true"):
        load_ages(DataSource(None, SOURCE.columns, url="unsupported://table"))


def test_query_groups_by_the_filled_category(tmp_path):
    path = studies.write_study(
        tmp_path,
        rows={
            "id": [1, 1, 1, 2, 2, 2],
            "sex": ["f", "", " F", "", "m", ""],
            "level": [None, 2, 4, 7, None, 9],
        },
        columns='sex = { values = ["f", "m"], per_unit = true }\nlevel = { min = 0, max = 20 }',
        unit='{ column = "id", max_rows = 3 }',
    )
    result = veilsum.Study.load(path).query(
        "SELECT sex, AVG(level) AS mean FROM data GROUP BY sex", epsilon=studies.HUGE_EPSILON
    )
    assert [row["mean"] for row in result.rows[:2]] == pytest.approx([3, 8], abs=0.01)
