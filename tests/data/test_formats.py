"""SAS, Stata and SPSS files, zip archives, workbook features and unusual data frame types."""

import datetime
import decimal
import gzip
import sys
import tomllib
import types
import zipfile

import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
import xlsxwriter

from tests.data.helpers import load_rows
from veilsum.config.schema import UNIT_ID_COLUMN, DataSource, ReadOptions, SourceColumn
from veilsum.data import files, loader, readers
from veilsum.errors import DataError
from veilsum.onboarding.template import render_template

DAY = datetime.date(2020, 1, 2)
WEIGHT = SourceColumn("weight", "number", "weight")
WARD = SourceColumn("ward", "text", "ward", values=("A", "B"))
SEEN = SourceColumn("seen", "date", "seen", values=(DAY,))
UNIT_ID = SourceColumn(UNIT_ID_COLUMN, "text", "id", is_unit_id=True)
WRITERS = {".dta": pyreadstat.write_dta, ".sav": pyreadstat.write_sav, ".xpt": pyreadstat.write_xport}


def write_statistical_file(path, columns, **options):
    WRITERS[path.suffix](pd.DataFrame(columns), path, **options)
    return path


def write_archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_workbook(path, *sheets, merged=None, formulas=None):
    """Write the rows of each of `sheets`. `merged` and `formulas` give the first sheet's values by reference."""
    with xlsxwriter.Workbook(path) as workbook:
        for rows in sheets:
            sheet = workbook.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
        for reference, value in (merged or {}).items():
            workbook.worksheets()[0].merge_range(reference, value)
        for reference, value in (formulas or {}).items():
            workbook.worksheets()[0].write_formula(reference, "=1+1", None, value)
    return path


@pytest.mark.parametrize("suffix", WRITERS)
def test_statistical_file_loads_and_drafts_a_study(tmp_path, suffix):
    columns = {"weight": [70.5, 0.0, None], "ward": ["A", "B", ""], "seen": [DAY, DAY, None]}
    path = write_statistical_file(tmp_path / f"a{suffix}", columns)
    expected = [(70.5, "A", DAY), (0, "B", DAY), (None, None, None)]
    assert load_rows(path, WEIGHT, WARD, SEEN) == expected
    archive_path = write_archive(tmp_path / "a.zip", {path.name: path.read_bytes()})
    assert load_rows(archive_path, WEIGHT, WARD, SEEN) == expected
    gzip_path = tmp_path / f"a{suffix}.gz"
    gzip_path.write_bytes(gzip.compress(path.read_bytes()))
    assert load_rows(gzip_path, WEIGHT, WARD, SEEN) == expected
    drafted = tomllib.loads(render_template(str(path), ReadOptions()))["columns"]
    assert [column["type"] for column in drafted.values()] == ["number", "text", "date"]


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
@pytest.mark.parametrize(
    ("labels", "kind", "settings", "expected"),
    [
        (("Male", "Female"), "text", {"values": ("Female", "Male")}, ["Male", "Female"]),
        (("Male", "Female"), "text", {"values": ("1", "2")}, ["1", "2"]),
        (
            ("Male", "Female"),
            "text",
            {"values": ("M", "F"), "recode": (("male", "M"), ("2", "F"))},
            ["M", "F"],
        ),
        (("Male", "Female"), "number", {}, [1, 2]),
        (("One", "Refused"), "number", {"missing": ("refused",)}, [1, None]),
        (("One", "N/A"), "number", {}, [1, None]),
        (("0", "1"), "text", {"values": ("1", "2")}, ["1", "2"]),
        (("0", "1"), "number", {"values": (1, 2)}, [1, 2]),
        (("0", "1"), "number", {"values": (0, 1)}, [0, 1]),
        (("0", "1"), "text", {"values": ("0", "1")}, ["0", "1"]),
        (("1", "2+"), "text", {"values": ("1", "2+")}, ["1", "2+"]),
        (("2019", "2020"), "number", {"bounds": (2000, 2030)}, [2019, 2020]),
        (("2019", "2020"), "number", {"bounds": (0, 5)}, [1, 2]),
        (("2019", "Refused"), "number", {"bounds": (2000, 2030), "missing": (2,)}, [2019, None]),
        (("No", "Yes"), "bool", {"values": (False, True)}, [False, True]),
    ],
)
def test_declaration_selects_label_or_code(tmp_path, suffix, labels, kind, settings, expected):
    path = write_statistical_file(
        tmp_path / f"a{suffix}", {"x": [1, 2]}, variable_value_labels={"x": dict(enumerate(labels, 1))}
    )
    assert load_rows(path, SourceColumn("x", kind, "x", **settings)) == [(value,) for value in expected]


@pytest.mark.parametrize("settings", [{}, {"bounds": (0, 5)}, {"bounds": (0, 2)}, {"values": (0, 1, 2, 3)}])
def test_ambiguous_numeric_labels_need_a_declaration(tmp_path, settings):
    path = write_statistical_file(
        tmp_path / "a.dta", {"x": [1, 2]}, variable_value_labels={"x": {1: "0", 2: "1", 3: "2"}}
    )
    column = SourceColumn("x", "number", "x", **settings)
    with pytest.raises(DataError, match=r'use_labels = \["x"\] or use_codes = \["x"\]'):
        load_rows(path, column)
    assert load_rows(path, column, use_labels=("x",)) == [(0,), (1,)]
    assert load_rows(path, column, use_codes=("x",)) == [(1,), (2,)]
    with pytest.raises(DataError, match="both use_labels and use_codes"):
        load_rows(path, column, use_labels=("x",), use_codes=("x",))


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("row_count", [4, 2500])
def test_statistical_file_with_a_total_row(tmp_path, suffix, row_count):
    columns = {
        "name": [*(f"P{index}" for index in range(row_count)), "Total"],
        "weight": [2] * row_count + [2 * row_count + 1],
    }
    path = write_statistical_file(tmp_path / f"a{suffix}", columns)
    with pytest.raises(DataError, match=rf"row {row_count + 1}: .*skip_footer = 1"):
        load_rows(path, WEIGHT)
    assert load_rows(path, WEIGHT, skip_footer=1) == [(2,)] * row_count
    assert load_rows(path, WEIGHT, skip_rows=("Total",)) == [(2,)] * row_count
    with pytest.raises(DataError, match=r"row 1: .*looks like a record"):
        load_rows(path, WEIGHT, skip_rows=("Total",), skip_after_header=1)
    assert len(load_rows(path, WEIGHT, keep_rows=("Total",))) == row_count + 1
    with pytest.raises(DataError, match=r"skip under \[read\] does not apply"):
        load_rows(path, WEIGHT, skip=1)


def test_subtotal_inside_a_large_statistical_file_is_rejected(tmp_path):
    columns = {
        "name": ["P1"] * 1500 + ["Subtotal"] + ["P2"] * 1500,
        "weight": [1] * 1500 + [1500] + [1] * 1500,
    }
    with pytest.raises(DataError, match=r"row 1501: .*skip_rows"):
        load_rows(write_statistical_file(tmp_path / "a.sav", columns), WEIGHT)


@pytest.mark.parametrize(
    ("key", "value"), [("skip_footer", 1), ("skip_after_header", 1), ("skip_rows", ("a",))]
)
def test_row_options_are_rejected_for_parquet_and_json_lines(tmp_path, key, value):
    frame = pl.DataFrame({"weight": [1, 2]})
    frame.write_parquet(tmp_path / "a.parquet")
    frame.write_ndjson(tmp_path / "a.jsonl")
    for name in ("a.parquet", "a.jsonl"):
        with pytest.raises(DataError, match=rf"{key} under \[read\] does not apply"):
            load_rows(tmp_path / name, WEIGHT, **{key: value})


def test_stored_missing_codes_are_null(tmp_path):
    spss_path = write_statistical_file(
        tmp_path / "a.sav",
        {"weight": [70, -1, 998], "ward": ["A", "B", "A"]},
        missing_ranges={"weight": [-1, {"lo": 990, "hi": 999}], "ward": ["B"]},
    )
    assert load_rows(spss_path, WEIGHT, WARD) == [(70, "A"), (None, None), (None, "A")]
    stata_path = write_statistical_file(
        tmp_path / "a.dta", {"weight": [70.0, "a"]}, missing_user_values={"weight": ["a"]}
    )
    assert load_rows(stata_path, WEIGHT) == [(70,), (None,)]


def test_stata_floats_and_date_formats(tmp_path):
    path = tmp_path / "a.dta"
    pd.DataFrame({"weight": pd.Series([0.1], dtype="float32")}).to_stata(path)
    assert load_rows(path, WEIGHT) == [(0.1,)]
    columns = {"seen": [(DAY - datetime.date(1960, 1, 1)).days]}
    write_statistical_file(path, columns, variable_format={"seen": "%tdDD/NN/CCYY"})
    assert load_rows(path, SEEN) == [(DAY,)]
    with pytest.raises(DataError, match="numbers with no date format"):
        load_rows(write_statistical_file(path, columns), SEEN)


def test_sas_labels_come_from_the_catalog(tmp_path, monkeypatch):
    # No library writes these two formats, so pyreadstat's readers are replaced.
    cells, metadata = pyreadstat.read_xport(
        write_statistical_file(tmp_path / "a.xpt", {"ward": [2, 1]}), output_format="dict"
    )
    metadata.variable_to_label = {"ward": "WARDS"}
    catalog = types.SimpleNamespace(value_labels={"WARDS": {1.0: "A", 2.0: "B"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bdat", lambda *_, **__: (cells, metadata))
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, catalog))
    path = write_archive(tmp_path / "a.zip", {"a.sas7bdat": "", "formats.sas7bcat": ""})
    assert load_rows(path, WARD) == [("B",), ("A",)]


def test_invalid_statistical_files_are_rejected(tmp_path, monkeypatch):
    content = write_statistical_file(tmp_path / "a.xpt", {"weight": range(30)}).read_bytes()
    for name, invalid_content, message in [
        ("a.xpt", content[:-20], "not a complete SAS transport file"),
        ("a.xpt", content + content[240:], "2 SAS data sets"),
        ("a.sas7bdat", b"weight\n1\n", "cannot be read in SAS format"),
        ("a.dta", b"weight\n1\n", "cannot be read in Stata format"),
    ]:
        (tmp_path / name).write_bytes(invalid_content)
        with pytest.raises(DataError, match=message):
            load_rows(tmp_path / name, WEIGHT)
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(DataError, match=r'Stata.*pip install "\.\[readstat\]"'):
        load_rows(tmp_path / "a.dta", WEIGHT)


def test_archive_with_one_data_file_loads(tmp_path):
    members = {"x/": "", "x/a.tsv": "ward\tweight\nA\t1\n", "README.txt": "Text", "__MACOSX/x/._a.tsv": "\0"}
    path = write_archive(tmp_path / "a.zip", members)
    assert load_rows(path, WARD, WEIGHT) == [("A", 1)]
    assert list(tomllib.loads(render_template(str(path), ReadOptions()))["columns"]) == ["ward", "weight"]
    workbook_path = write_workbook(tmp_path / "a.xlsx", [["weight"], [2]])
    assert load_rows(write_archive(path, {"a.xlsx": workbook_path.read_bytes()}), WEIGHT) == [(2,)]


def test_archive_with_several_data_files_needs_a_member(tmp_path):
    path = write_archive(tmp_path / "a.zip", {"b.csv": "weight\n2\n", "a.csv": "weight\n1\n"})
    with pytest.raises(DataError, match=r"2 data files.*a\.zip/MEMBER.*'a\.csv', 'b\.csv'"):
        load_rows(path, WEIGHT)
    with pytest.raises(DataError, match=r"0 data files matching 'c\.csv'"):
        load_rows(path / "c.csv", WEIGHT)
    assert load_rows(path / "b.csv", WEIGHT) == [(2,)]
    assert load_rows(path / "*.csv", WEIGHT) == [(1,), (2,)]


def test_invalid_archives_are_rejected(tmp_path, monkeypatch):
    path = write_archive(tmp_path / "a.zip", {"a.csv": "weight\n1\n"})
    content = path.read_bytes()
    entry_offset = content.index(b"PK\x01\x02")
    for field_offset, message in [(8, "encrypted"), (16, "damaged zip")]:  # the flags and the checksum
        modified = bytearray(content)
        modified[entry_offset + field_offset] ^= 1
        path.write_bytes(modified)
        with pytest.raises(DataError, match=message):
            load_rows(path, WEIGHT)
    with pytest.raises(DataError, match="Parquet cannot be scanned"):
        load_rows(write_archive(path, {"a.parquet": "PAR1"}), WEIGHT)
    path.write_bytes(content)
    monkeypatch.setattr(files, "MAX_MEMBER_BYTES", 8)
    with pytest.raises(DataError, match="larger than 8 bytes"):
        load_rows(path, WEIGHT)


def test_merged_cells_apply_to_their_range(tmp_path):
    rows = [[], [None, "body"], [None, "weight", "height"], [None, 1, 5], [None, 2, 6], [], [], ["B"]]
    merged = {"A1:C1": "ward", "A2:A3": "ward", "A4:A7": "A", "B8:C8": 3}
    path = write_workbook(tmp_path / "a.xlsx", rows, merged=merged)
    height = SourceColumn("height", "number", "height")
    assert load_rows(path, WARD, WEIGHT, height, fill_merged=True) == [("A", 1, 5), ("A", 2, 6), ("B", 3, 3)]
    assert load_rows(path, WARD, skip=1, fill_merged=True) == [("A",), ("A",), ("B",)]


def test_merged_range_across_privacy_units_needs_a_declaration(tmp_path):
    rows = [["id", "weight"], ["a"], ["b"], ["c"], ["d", 1]]
    path = write_workbook(tmp_path / "a.xlsx", rows, merged={"B2:B4": 900})
    for columns in ([WEIGHT], [WEIGHT, UNIT_ID]):
        with pytest.raises(DataError, match=r"merged range B2:B4 .*fill_merged = true"):
            load_rows(path, *columns)
    assert load_rows(path, WEIGHT, fill_merged=True) == [(900,), (900,), (900,), (1,)]
    assert load_rows(path, WEIGHT, fill_merged=False) == [(900,), (None,), (None,), (1,)]
    name = SourceColumn("id", "text", "id", values=tuple("abcd"))
    assert load_rows(path, name) == [("a",), ("b",), ("c",), ("d",)]


def test_merged_range_within_one_privacy_unit_is_filled(tmp_path):
    rows = [["id", "weight", "ward"], [None, None, "A"], [None, None, "B"], ["b", 1, "A"]]
    path = write_workbook(tmp_path / "a.xlsx", rows, merged={"A2:A3": "a", "B2:B3": 900})
    for fill_merged, expected in [(None, ["900", "900", "1"]), (False, ["900", None, "1"])]:
        weight = SourceColumn("weight", "text", "weight")
        source = DataSource(path, (weight, UNIT_ID), ReadOptions(fill_merged=fill_merged))
        assert loader.read_raw_texts(source, 0) == expected
        assert loader.read_raw_texts(source, 1) == ["a", "a", "b"]


def test_opendocument_merged_cells_and_formulas(tmp_path):
    def format_cell(text, attributes=""):
        return f'<table:table-cell office:value-type="string" {attributes}><text:p>{text}</text:p></table:table-cell>'

    rows = [
        format_cell("ward") + format_cell("weight") + format_cell("x"),
        format_cell("A", 'table:number-rows-spanned="2"') + format_cell(1) + format_cell(1),
        "<table:covered-table-cell/>" + format_cell(2) + '<table:table-cell table:formula="of:=1"/>',
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    content = (
        f'<office:document-content {namespaces}><office:body><office:spreadsheet><table:table table:name="a">'
        + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
        + "</table:table></office:spreadsheet></office:body></office:document-content>"
    )
    members = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "META-INF/manifest.xml": "<a/>"}
    path = write_archive(tmp_path / "a.ods", members | {"content.xml": content})
    assert load_rows(path, WARD, WEIGHT, fill_merged=True) == [("A", 1), ("A", 2)]
    with pytest.raises(DataError, match="row 3, column 'x': its formula has no stored value"):
        load_rows(path, SourceColumn("x", "number", "x"))


def test_several_sheets_of_data_need_a_selection(tmp_path):
    path = tmp_path / "a.xlsx"
    for other_sheet in ([["ward"], ["B"]], [["x", "y"]], [[1]]):
        write_workbook(path, [["ward"], ["A"]], other_sheet)
        with pytest.raises(DataError, match=r"another sheet, 'Sheet2'.*set sheet under \[read\]"):
            load_rows(path, WARD)
        assert load_rows(path, WARD, sheet=1) == [("A",)]
    assert load_rows(write_workbook(path, [["ward"], ["A"]], [], [["Notes"], ["Text"]]), WARD) == [("A",)]


@pytest.mark.parametrize("stored_value", ["", 0])
def test_formula_without_stored_value_is_rejected(tmp_path, stored_value):
    rows = [["ward", "weight"], ["A", 1], ["B"]]
    path = write_workbook(tmp_path / "a.xlsx", rows, formulas={"B3": stored_value})
    with pytest.raises(DataError, match="row 3, column 'weight': its formula has no stored value"):
        load_rows(path, WEIGHT)
    assert load_rows(path, WARD) == [("A",), ("B",)]
    assert load_rows(path, WEIGHT, skip_footer=1) == [(1,)]


def test_formula_is_read_as_its_stored_value(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [["weight"]], formulas={"A2": 2, "A3": 0})
    assert load_rows(path, WEIGHT) == [(2,), (0,)]


def test_sheet_footer_is_skipped(tmp_path):
    rows = [["ward", "weight"], ["A", 1], ["B", 2], ["Total", 3], [], ["Source: registry"]]
    path = write_workbook(tmp_path / "a.xlsx", rows)
    assert load_rows(path, WARD, WEIGHT, skip_footer=3) == [("A", 1), ("B", 2)]
    with pytest.raises(DataError, match="otal"):
        load_rows(path, WARD, WEIGHT, skip_footer=1)


@pytest.mark.parametrize("dtype", [pl.Int128, pl.UInt128])
def test_128_bit_integers_load(dtype):
    frame = pl.DataFrame({"weight": pl.Series([1, 2**100 + 1, None], dtype=dtype)})
    assert load_rows(None, WEIGHT, frame=frame) == [(1,), (2.0**100,), (None,)]
    column = SourceColumn("weight", "text", "weight", values=(str(2**100 + 1),))
    assert load_rows(None, column, frame=frame) == [(None,), column.values, (None,)]


def test_decimals_have_no_exponent():
    cells = map(decimal.Decimal, ["0E-8", "-0E-8", "1E+2", "1E-8", "1.00000000"])
    assert list(map(readers.format_cell, cells)) == ["0", "0", "100", "0.00000001", "1"]
    frame = pa.table({"x": pa.array([decimal.Decimal(0), decimal.Decimal(1)], pa.decimal128(18, 8))})
    assert load_rows(None, SourceColumn("x", "text", "x", values=("0", "1")), frame=frame) == [("0",), ("1",)]


def test_dictionary_encoded_float32_keeps_its_precision():
    table = pa.table({"weight": pa.array([0.1, None], pa.float32()).dictionary_encode()})
    categorical = pd.DataFrame({"weight": pd.Series([0.1, None], dtype="float32").astype("category")})
    for frame in (table, table.to_pandas(types_mapper=pd.ArrowDtype), categorical):
        assert load_rows(None, WEIGHT, frame=frame) == [(0.1,), (None,)]


@pytest.mark.parametrize(("uses_1904_dates", "serial"), [(False, 44722), (True, 43260)])
def test_serial_dates_follow_the_date_system_of_the_workbook(tmp_path, uses_1904_dates, serial):
    path = tmp_path / "data.xlsx"
    day = datetime.date(2022, 6, 10)
    with xlsxwriter.Workbook(path, {"date_1904": uses_1904_dates}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 0, ["seen", serial])
        sheet.write_datetime(2, 0, day, workbook.add_format({"num_format": "yyyy-mm-dd"}))
    column = SourceColumn("seen", "date", "seen", formats=("excel",), values=(day,))
    assert load_rows(path, column) == [(day,), (day,)]
