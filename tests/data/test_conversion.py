"""Every file format and data frame library converts the same cells to the same values."""

import csv
import datetime
import json
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.aggregates.columns import make_source_column
from tests.data.helpers import load_rows
from veilsum.data import local_tables, readers
from veilsum.errors import DataError

DAY = datetime.date(2020, 1, 2)
OTHER_DAY = datetime.date(2020, 2, 1)
LATE_EVENING = datetime.datetime(2020, 1, 2, 23, 30)
NUMBER = make_source_column("v")
BOOLEAN = make_source_column("v", "bool")
DATE = make_source_column("v", "date", values=(DAY, OTHER_DAY))


def make_text_column(*values, **options):
    return make_source_column("v", "text", values=values, **options)


def make_date_column(date_format):
    return make_source_column(
        "v", "date", values=(DAY, OTHER_DAY), formats=(date_format,) if date_format else ()
    )


def load_values(path, column, **options):
    return [value for (value,) in load_rows(path, column, **options)]


def write_csv(path, cells):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("id", "v"), *enumerate(cells)])
    return path


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        (
            NUMBER,
            ["1.0", "1e+05", " .7", "\xa02", "−３", "-Inf", "1e999"],
            [1, 1e5, 0.7, 2, -3, -math.inf, math.inf],
        ),
        (NUMBER, ["", " ", "na", "N/A", "NaN", "-nan", "Null", None], [None] * 8),
        (NUMBER, [0.1, math.nan, None, math.inf, 1e308], [0.1, None, None, math.inf, 1e308]),
        (NUMBER, [1, None, 2**62], [1, None, 2**62]),
        (NUMBER, [True, False, None], [1, 0, None]),
        (NUMBER, [Decimal("0.10"), None], [0.1, None]),
        (NUMBER, [Decimal("0.1000000000000000000001")], [0.1]),
        (NUMBER, pa.array([0.1, None], pa.float32()), [0.1, None]),
        (make_source_column("v", missing=(0, "-9", "?")), ["0.0", "-9.0", " ? ", "9"], [None, None, None, 9]),
        (make_source_column("v", missing=(0, "-9")), [-0.0, -9.0, 9.0], [None, None, 9]),
        (
            make_source_column("v", recode=(("<5", 2), ("9", 1), ("NA", 7))),
            ["<5", "9.0", "na", ""],
            [2, 1, 7, None],
        ),
        (make_source_column("v", recode=(("", 0), ("9", 1))), [None, 9.0, 2.0], [0, 1, 2]),
        (make_text_column("a", "NA"), [" A", "na", "N/A", "other", None], ["a", "NA", None, None, None]),
        (make_text_column("a"), pa.array(["a", None, "b"]).dictionary_encode(), ["a", None, None]),
        (make_text_column("1", "2.5", "3.0"), [1.0, 2.5, 3.0, None], ["1", "2.5", "3.0", None]),
        (make_text_column(str(2**53 + 1)), [2**53 + 1, 2**53, None], [str(2**53 + 1), None, None]),
        (make_text_column("True", "False"), [True, False, None], ["True", "False", None]),
        (
            make_text_column("m", "f", recode=(("1", "M"), ("Woman", "f"))),
            ["1.0", "1", " woman"],
            ["m", "m", "f"],
        ),
        (make_text_column("m", "?", recode=(("1", "m"), ("", "?"))), [1, None], ["m", "?"]),
        (make_text_column("01", "x", recode=(("1", "x"),)), ["01", "1"], ["01", "x"]),
        (BOOLEAN, ["TRUE", " no", "Y", "0", "1.0", "NA"], [1, 0, 1, 0, 1, None]),
        (BOOLEAN, [True, False, None], [1, 0, None]),
        (make_source_column("v", "bool", missing=(9,)), [1.0, 0.0, 9.0, math.nan], [1, 0, None, None]),
        (DATE, ["2020-01-02", " 2020/1/2", "2020-01-02T23:30:00-05:00", ""], [DAY, DAY, DAY, None]),
        (DATE, [DAY, None], [DAY, None]),
        (DATE, [LATE_EVENING, None], [DAY, None]),
        (DATE, [LATE_EVENING.replace(tzinfo=datetime.UTC), None], [DAY, None]),
        (
            make_source_column("v", "date", values=(DAY, OTHER_DAY), missing=(DAY,)),
            [DAY, OTHER_DAY],
            [None, OTHER_DAY],
        ),
        (make_date_column("%d/%m/%Y"), ["01/02/2020", " 2/1/2020 "], [OTHER_DAY, DAY]),
        (make_date_column("%d %b %Y"), ["01 FEB 2020"], [OTHER_DAY]),
        (make_date_column("%Y%m%d"), [20200102, None], [DAY, None]),
    ],
)
def test_all_formats_convert_cells_identically(column, cells, expected, tmp_path, monkeypatch):
    arrow_table = pa.table({"V": cells})
    python_cells = list(cells.to_numpy(zero_copy_only=False)) if isinstance(cells, pa.Array) else cells
    arrow_backed_frame = arrow_table.to_pandas(types_mapper=pd.ArrowDtype)
    frames = [arrow_table, pl.from_arrow(arrow_table), arrow_backed_frame, {"v": python_cells}]
    if not isinstance(cells, pa.Array):
        frames.append(pd.DataFrame({"v": python_cells}, dtype=object))
    for frame in frames:
        assert load_values(None, column, frame=frame) == expected
    assert (
        load_values(write_csv(tmp_path / "a.csv", map(readers.format_cell, python_cells)), column) == expected
    )
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"v": cell}, default=str) for cell in python_cells)
    )
    assert load_values(tmp_path / "a.jsonl", column) == expected
    pq.write_table(arrow_table, tmp_path / "a.parquet")
    assert load_values(tmp_path / "a.parquet", column) == expected
    monkeypatch.setattr(local_tables, "MIN_SCANNED_PARQUET_BYTES", 0)
    assert load_values(tmp_path / "a.parquet", column) == expected


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        *(
            (NUMBER, cell)
            for cell in ["x", "1,234", "1 234", "2020_01", "+-1", "0x10", "5%", "$5", "1.2.3", "-"]
        ),
        *((BOOLEAN, cell) for cell in ["2", "maybe"]),
        *(
            (DATE, cell)
            for cell in ["01/02/2020", "20-01-02", "2020-02-30", "2020-01-02 x", "infinity", "43832"]
        ),
        *((make_date_column("%d/%m/%Y"), cell) for cell in ["01/02/20", "02/13/2020", "epoch", "infinity"]),
        (make_date_column("%Y-%d-%m"), "2020-01-13"),
    ],
)
def test_invalid_cell_is_rejected(column, cell, tmp_path):
    with pytest.raises(DataError, match=r"line 3, column 'v': .* is not"):
        load_values(write_csv(tmp_path / "a.csv", ["", cell]), column)


def test_typed_cells_ignore_decimal_mark_and_date_format():
    assert load_values(None, NUMBER, frame={"v": [1.5, "2,5"]}, decimal=",") == [1.5, 2.5]
    assert load_values(None, make_date_column("%Y-%d-%m"), frame={"v": [DAY, "2020-01-02"]}) == [
        DAY,
        OTHER_DAY,
    ]
    assert load_values(None, make_date_column("%Y-%d-%m"), frame={"v": np.array([DAY], "datetime64[D]")}) == [
        DAY
    ]


def test_cell_of_another_type_does_not_affect_other_cells():
    cells = [None] * 3000 + [1, True, 1.0, "1", pd.NA, pd.NaT, np.int8(1), b"1"]
    actual = load_values(None, make_text_column("1", "true"), frame=pd.DataFrame({"v": cells}))
    assert actual == [None] * 3000 + ["1", "true", "1", "1", None, None, "1", "1"]


@pytest.mark.parametrize(
    "dtype", ["float32", "Float32", "Float64", "Int64", "category", "string", "Sparse[float]"]
)
def test_pandas_dtypes_load(dtype):
    frame = pd.DataFrame({"v": pd.Series([3, None, 1], index=[2, 1, 0]).astype(dtype)})
    assert load_values(None, NUMBER, frame=frame) == [3, None, 1]


def test_zoned_timestamp_in_frame_keeps_its_local_date():
    frame = pd.DataFrame({"v": [pd.Timestamp(LATE_EVENING, tz="America/New_York"), pd.NaT]})
    assert load_values(None, DATE, frame=frame) == [DAY, None]


def test_masked_arrays_and_lazy_frames_load():
    assert load_values(None, NUMBER, frame={"v": np.ma.array([1.0, 2.0], mask=[False, True])}) == [1, None]
    assert load_values(None, NUMBER, frame=pl.LazyFrame({"v": [1]})) == [1]
