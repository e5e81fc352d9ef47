"""Tests of the study file template that `veilsum init` generates."""

import datetime
import gzip
import tomllib

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given
from hypothesis import strategies as st

import veilsum
from veilsum.config import validation
from veilsum.config.schema import ReadOptions
from veilsum.errors import DataError, InputError
from veilsum.onboarding import template

CSV_ROWS = "4711,zebra\n4712,zebra\n4713,yak\n"
CSV_WITH_HEADER = "Tumor Size,kind\n" + CSV_ROWS


def generate_and_load(data_path, **read_options):
    """Generate a study file outside the directory of `data_path`. Return its parsed TOML, row count and study."""
    output_path = data_path.parent / "studies" / "study.toml"
    output_path.parent.mkdir()
    template.write_template(str(data_path), ReadOptions(**read_options), output_path)
    text = output_path.read_text(encoding="utf-8")
    assert not any(cell in text for cell in ("471", "zebra", "yak"))
    output_path.write_text(text.replace("epsilon = 1.0", "epsilon = 1e12"), encoding="utf-8")
    study = veilsum.Study.load(output_path)
    return tomllib.loads(text), study.query("SELECT COUNT(*) AS n FROM data", 1e9).rows[0]["n"], study


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV_WITH_HEADER),
        ("a.csv", "\ufeff" + CSV_WITH_HEADER.replace("\n", "\r\n")),
        ("a.csv", "Visits in 2024,\n,\n" + CSV_WITH_HEADER),
        ("a.csv", "Visits, by kind, 2024\n\n" + CSV_WITH_HEADER),
        ("a.csv", "Tumor Size;kind\n4711,5;zebra\n4712,5;zebra\n4713,5;yak\n"),
        ("a.csv", "sep=:\n" + CSV_WITH_HEADER.replace(",", ":")),
        ("a.txt", CSV_WITH_HEADER.replace(",", "|")),
        ("a.tsv", CSV_WITH_HEADER.replace(",", "\t")),
        ("a.csv.gz", CSV_WITH_HEADER),
        ("a.jsonl", '{"Tumor Size": 4711, "kind": "zebra"}\n' * 2 + '{"kind": "yak", "zebra": 1}\n'),
    ],
)
def test_text_formats(tmp_path, name, content):
    (tmp_path / name).write_bytes(
        gzip.compress(content.encode()) if name.endswith("gz") else content.encode()
    )
    config, row_count, _ = generate_and_load(tmp_path / name)
    assert (config["data"], row_count) == (f"../{name}", 3)
    assert config["columns"] == {
        "tumor_size": {"type": "text", "source": "Tumor Size"},
        "kind": {"type": "text"},
    }


def test_template_is_independent_of_rows(tmp_path):
    templates = set()
    for body in (CSV_ROWS, "", "x,1\n" * 500):
        (tmp_path / "a.csv").write_text("Tumor Size,kind\n" + body)
        templates.add(template.render_template(str(tmp_path / "a.csv"), ReadOptions()))
    assert len(templates) == 1


def test_glob_pattern_matches_all_files(tmp_path):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text(CSV_WITH_HEADER)
    config, row_count, _ = generate_and_load(tmp_path / "*.csv")
    assert (config["data"], row_count) == ("../*.csv", 6)


def test_parquet_schema_sets_column_types(tmp_path):
    cells = {
        "n": [4711],
        "x": [0.5],
        "ok": [True],
        "on": [datetime.date(2020, 1, 2)],
        "t": ["yak"],
        "l": [[1]],
    }
    pl.DataFrame(cells).write_parquet(tmp_path / "a.parquet")
    config, row_count, _ = generate_and_load(tmp_path / "a.parquet")
    column_types = [column["type"] for column in config["columns"].values()]
    assert column_types == ["number", "number", "bool", "date", "text"]
    assert row_count == 1


def test_sheet_title_rows_are_skipped(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as workbook:
        workbook.add_worksheet()
        sheet = workbook.add_worksheet("rows")
        for index, row in enumerate([["Title"], [], ["size", "kind"], [4711, "yak"], [4712, "yak"]]):
            sheet.write_row(index, 0, row)
    config, row_count, _ = generate_and_load(tmp_path / "a.xlsx", sheet="rows")
    assert (list(config["columns"]), row_count) == (["size", "kind"], 2)


def test_headers_become_valid_sql_identifiers(tmp_path):
    header_line = (
        ',年龄（岁）,城市,"say ""hi"", \\ now",order,2nd,'
        'a b,a_b,%,twice,Twice,Na,null_,"two\nlines",current_date\n'
    )
    (tmp_path / "病人.csv").write_bytes((header_line + "1," * 14 + "1\n").encode("gb18030"))
    config, row_count, study = generate_and_load(tmp_path / "病人.csv", encoding="gb18030")
    assert (config["name"], row_count, len(config["columns"])) == ("病人", 1, 12)
    assert config["columns"]["年龄_岁"]["source"] == "年龄（岁）"
    for name in config["columns"]:
        assert study.query(f"SELECT COUNT({name}) AS n FROM data", 1e9).rows[0]["n"] == 1


@pytest.mark.parametrize(
    "content",
    [
        CSV_ROWS,
        "ann,zebra\nbob,zebra\n",
        "zebra,2020-01-02\nyak,2020-01-03\n",
        "zebra,a@example.org\nyak,b@example.org\n",
        "Title\nzebra,?\nyak,cat\n",
        "zebra 4711 m\nyak 4712 f\n",
        "name,kind\nann,zebra,\nbob,yak,\n",
        "zebra,1e5\nyak,2e5\n",
    ],
)
def test_data_row_is_rejected_as_header(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(DataError, match=r"looks like data.*--header") as error_info:
        template.render_template(str(tmp_path / "a.csv"), ReadOptions())
    assert "zebra" not in str(error_info.value)


def test_explicit_header(tmp_path):
    (tmp_path / "a.csv").write_text(CSV_ROWS.replace(",", ";"))
    config, row_count, _ = generate_and_load(tmp_path / "a.csv", header=("size", "kind"))
    assert (config["read"], row_count) == ({"header": ["size", "kind"], "delimiter": ";"}, 3)
    with pytest.raises(DataError, match="has 2 columns, but --header names 3"):
        template.render_template(str(tmp_path / "a.csv"), ReadOptions(header=("a", "b", "c")))


def test_existing_file_is_not_overwritten(tmp_path):
    data_path = tmp_path / "a.csv"
    data_path.write_text(CSV_WITH_HEADER)
    with pytest.raises(InputError, match="never overwrites"):
        template.write_template(str(data_path), ReadOptions(), data_path)
    assert data_path.read_text() == CSV_WITH_HEADER


@given(st.text())
def test_toml_formatting_round_trips_any_text(text):
    assignment = f"{validation.format_toml_key(text)} = {validation.format_toml_value(text)}"
    assert assignment.isprintable()
    assert tomllib.loads(assignment) == {text: text}


@pytest.mark.parametrize(
    ("header", "is_person_id"),
    [("Patient ID", True), ("USUBJID", True), ("subjectNo", True), ("id", False), ("paid", False)],
)
def test_person_id_header_sets_the_privacy_unit(tmp_path, header, is_person_id):
    (tmp_path / "a.csv").write_text(f"{header},kind\n{CSV_ROWS}")
    config, row_count, _ = generate_and_load(tmp_path / "a.csv")
    assert (config["unit"], row_count) == ({"column": header, "max_rows": 8} if is_person_id else "row", 3)


def test_row_names_become_an_option(tmp_path):
    (tmp_path / "a.tsv").write_text('"size"\t"kind"\n"1"\t4711\t"yak"\n"2"\t4712\t"zebra"\n')
    config, row_count, _ = generate_and_load(tmp_path / "a.tsv")
    assert (config["read"], list(config["columns"]), row_count) == ({"row_names": True}, ["size", "kind"], 2)
