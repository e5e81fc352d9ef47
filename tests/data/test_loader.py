"""Loading data frames, Parquet, JSON Lines and spreadsheets, and the isolation of the DuckDB engine."""

import datetime
import gzip
import sys

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from tests.aggregates.columns import make_column_reference, make_source_column
from tests.data.helpers import load_rows
from veilsum.aggregates.grouped import GroupedSums, SumBlock
from veilsum.config.schema import DataSource
from veilsum.data import duckdb as duckdb_
from veilsum.data import local_tables, readers
from veilsum.data.duckdb import get_temp_directory, open_connection
from veilsum.data.loader import load_dataset
from veilsum.errors import DataError, Error

X = make_source_column("x")
Y = make_source_column("y")
SUM_OF_X = GroupedSums((SumBlock(make_column_reference("x"), 0, 100, 1),))


@pytest.fixture(params=[0, 2**40], ids=["in place", "copied"])
def write_parquet(request, tmp_path, monkeypatch):
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", request.param)

    def write_table(table, name="a.parquet"):
        with (tmp_path / name).open("wb") as file:
            pq.write_table(pa.table(table), file, compression="none")
        return tmp_path / name

    return write_table


def test_frame_is_copied():
    frame = {"x": np.array([1.0, 2.0])}
    table = load_dataset(DataSource(None, (X,)), frame)
    frame["x"][:] = 50
    assert table.compute_sums(SUM_OF_X).tolist() == [3]


def test_batches_keep_order_and_row_numbers(monkeypatch):
    monkeypatch.setattr(readers, "FRAME_BATCH_ROWS", 2)
    assert load_rows(None, X, frame=pd.DataFrame({"x": range(5)})) == [(n,) for n in range(5)]
    with pytest.raises(DataError, match="row 4, column 'x'"):
        load_rows(None, X, frame={"x": [1, 2, 3, "four"]})


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ([1, 2], "not a table"),
        ({"x": [1], "y": [1, 2]}, "same length"),
        ({"x": 1, "y": "a"}, "for a column"),
        ({"x": [[1]], "y": [1]}, "several values"),
        ({"x": ["\ud800"], "y": [1]}, "column 'x'"),
        ({"x": [1]}, "no column 'y'"),
        (pd.DataFrame([[1, 2, 3]], columns=["x", "x", "y"]), "2 columns headed"),
    ],
)
def test_invalid_frame_is_rejected(frame, message):
    with pytest.raises(DataError, match=message):
        load_rows(None, X, Y, frame=frame)


def test_each_parquet_file_keeps_its_own_types(write_parquet, tmp_path):
    write_parquet({"x": [1], "y": [2]})
    write_parquet({"Y": ["4"], "nested": [{"x": [1], "z": 2}], "x": [2.5]}, "b.parquet")
    assert load_rows(tmp_path / "*.parquet", X, Y) == [(1, 2), (2.5, 4)]


@pytest.mark.parametrize(
    "name", ["[a].parquet", "*.parquet", "it's.pq", "?.parquet", "x=5.gz", "a\\b.parquet"]
)
def test_parquet_name_with_special_characters_loads(write_parquet, name):
    write_parquet({"x": [1]})
    assert load_rows(write_parquet({"x": [2]}, name), X) == [(2,)]


def test_invalid_parquet_is_rejected(write_parquet):
    for table, message in [
        ({"x": [1], "X": [2]}, "2 columns"),
        ({"x": [[1]]}, "nested"),
        ({"x": ["a"]}, "'a' is not"),
    ]:
        with pytest.raises(DataError, match=message):
            load_dataset(DataSource(write_parquet(table), (X,)))
    path = write_parquet({"x": ["a", "middle", "z"]})
    path.write_bytes(path.read_bytes().replace(b"middle", b"midd\xffe"))
    with pytest.raises(DataError, match="cannot be loaded"):
        load_dataset(DataSource(path, (make_source_column("x", "text"),)))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="not a valid Parquet"):
        load_dataset(DataSource(path, (X,)))


def test_modified_file_never_changes_a_sum(write_parquet):
    table = load_dataset(DataSource(write_parquet({"x": [1, 2]}), (X,)))
    assert table.compute_sums(SUM_OF_X).tolist() == [3]
    write_parquet({"x": [1, 2, 3]})
    if local_tables.MIN_SCANNED_PARQUET_BYTES:
        assert table.compute_sums(SUM_OF_X).tolist() == [3]
    else:
        with pytest.raises(DataError, match="changed after it was loaded"):
            table.compute_sums(SUM_OF_X)


def test_engine_error_is_neither_quoted_nor_chained(monkeypatch):
    table = load_dataset(DataSource(None, (X,)), {"x": [71]})
    monkeypatch.setattr(duckdb_, "format_sql", lambda tree: "SELECT error(c0::TEXT) FROM loaded")
    with pytest.raises(Error, match="cannot be read") as raised:
        table.compute_sums(SUM_OF_X)
    assert "71" not in str(raised.value)
    assert raised.value.__context__ is None


def test_engine_loads_no_extension_and_spills_to_owner_only_directory():
    settings = dict(open_connection().execute("SELECT name, value FROM duckdb_settings()").fetchall())
    for name in ("autoinstall_known_extensions", "autoload_known_extensions", "enable_progress_bar"):
        assert settings[name] == "false"
    assert get_temp_directory().samefile(settings["temp_directory"])
    assert get_temp_directory().stat().st_mode & 0o077 == 0


def test_datasets_are_isolated():
    tables = [load_dataset(DataSource(None, (X,)), {"x": [n]}) for n in range(3)]
    assert [table.compute_sums(SUM_OF_X)[0] for table in tables] == [0, 1, 2]
    with pytest.raises(duckdb.CatalogException):
        open_connection().execute("FROM loaded")


def test_json_lines_load_or_name_the_error(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(b'{"x": 1}\r\n\n{"Y": "2", "x": null, "other": [1]}\n'))
    assert load_rows(path, X, Y) == [(1, None), (None, 2)]
    for content, message in [
        ('{"x": 1, "y": 1}\n{"x": ', "line 2: this is not a JSON object"),
        ('{"x": 1, "y": 1}\n\n{"x": "a"}', "line 3, column 'x'"),
        ('{"x": 1}', "no column 'y'"),
        ('{"x": 1, "y": 1, "x": 2}', "2 columns headed 'x'"),
    ]:
        path.write_text(content)
        with pytest.raises(DataError, match=message):
            load_rows(path, X, Y)


def test_spreadsheet_loads_or_names_the_error(tmp_path, monkeypatch):
    path = tmp_path / "a.xlsx"
    day = datetime.date(2020, 1, 2)
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yy"}) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Nothing")
        sheet = workbook.add_worksheet("Data")
        for index, row in enumerate([["x"], [], ["X", "t", "d"], [1.5, 1, day], [], ["2", "a", "NA"]]):
            sheet.write_row(index + 1, 1, row)
    columns = (
        X,
        make_source_column("t", "text", values=("1", "a")),
        make_source_column("d", "date", values=(day,)),
    )
    assert load_rows(path, *columns, sheet="data") == [(1.5, "1", day), (2, "a", None)]
    with pytest.raises(DataError, match="row 2 or row 4 could be the header"):
        load_rows(path, X, sheet=2)
    assert load_rows(path, X, sheet=2, skip=2) == [(1.5,), (2,)]
    for sheet, message in [(None, "another sheet"), (0, "no sheet 0"), (2, "row 7, column 't'")]:
        with pytest.raises(DataError, match=message):
            load_rows(path, make_source_column("t"), sheet=sheet)
    path.write_text("x\n1\n")
    with pytest.raises(DataError, match="as a spreadsheet"):
        load_rows(path, X)
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(DataError, match=r'pip install "\.\[xlsx\]"'):
        load_rows(path, X)


def test_first_invalid_cell_is_reported(write_parquet):
    path = write_parquet({"x": ["1", "2", "third"], "y": ["1", "0:second\0", "3"]})
    with pytest.raises(DataError, match=r"column 'y': '0:second\\x00' is not a number") as raised:
        load_dataset(DataSource(path, (X, Y)))
    assert "second" not in raised.value.redacted_message
