"""Delimited files: dialect and header detection, quoting, and error messages."""

import csv
import gzip
import math
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.aggregates.columns import make_column_reference, make_source_column
from tests.data.helpers import load_rows
from veilsum.config.schema import DataSource, ReadOptions
from veilsum.data import csv_reader, duckdb
from veilsum.data.header_inference import infer_schema
from veilsum.errors import DataError
from veilsum.sql.expressions import Expr, build_literal

AGE = make_source_column("age")
SEX = make_source_column("sex", "text", values=("F", "M"))
VALID_CSV = "id,age,sex\n1,30.5,F\n2,,M\n3,50,\n"
EXPECTED_ROWS = [(30.5, "F"), (None, "M"), (50, None)]


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


@pytest.mark.parametrize(
    ("content", "options"),
    [
        *((VALID_CSV.replace(",", delimiter), {}) for delimiter in [",", ";", "\t", "|", ", "]),
        *(
            (VALID_CSV.replace("\n", line_ending), {})
            for line_ending in ["\r\n", "\r", "\n\n", "\r\r\n", "\n \t\n", "\n,,\n", ",\n"]
        ),
        *(
            (prefix + VALID_CSV, {})
            for prefix in ["\ufeff", "Title,,\n,,\n\n", 'An "open, "quote\n', "age\n", "sep=,\n"]
        ),
        ("id,age,sex\r\n1,30.5,F\n2,,M\r3,50,", {}),
        (VALID_CSV + '"","",""\n,\n\x1a', {}),
        (VALID_CSV.upper().replace("AGE", " Age\xa0").replace("F", " f "), {}),
        (VALID_CSV.replace("id", '"an\nid"').replace("\n1,", '\n"a,""b""\n\nc",'), {}),
        (VALID_CSV.replace("\n1,", '\n5" disc,').replace("F", '"F"'), {}),
        (VALID_CSV.replace("F", '   "F"  '), {}),
        ("sep=:\n" + VALID_CSV.replace(",", ":"), {}),
        (VALID_CSV.replace(",", ";").replace(".", ","), {"decimal": ","}),
        (VALID_CSV.replace("30.5", '"30,5"'), {"decimal": ","}),
        (' id  age\tsex\n"a b"  30.5 F \n\n2 NA M\n 3 50 ""\n', {"delimiter": "whitespace"}),
        ("age,sex\n" + VALID_CSV, {"skip": 1}),
        (VALID_CSV.replace("id,age,sex", "A title"), {"header": ("id", "age", "sex")}),
        (VALID_CSV, {"header": ("id", "age", "sex")}),
        (VALID_CSV.replace("age", "years"), {"header": ("id", "age", "sex"), "skip": 1}),
        (VALID_CSV.encode("utf-16"), {"encoding": "utf-16"}),
        (("\ufeff" + VALID_CSV).encode("utf-16-be"), {"encoding": "utf-16-be"}),
        (gzip.compress(VALID_CSV.encode(), mtime=0), {}),
    ],
)
def test_dialect_variants_load_the_same_rows(write_file, content, options):
    assert load_rows(write_file(content), AGE, SEX, **options) == EXPECTED_ROWS


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (VALID_CSV + "4,60", {}, "line 5: there are 2 cells"),
        ("Title\n\n" + VALID_CSV + "\n4,60,F,x\n", {}, "line 8: there are 4 cells"),
        (VALID_CSV + '4,60,"F\n5,70,M\n', {}, "line 5: a quote"),
        (VALID_CSV + '"4"x,60,F\n', {}, "line 5: a quote"),
        (VALID_CSV + '"a\nb",1,F\n4,old,F\n', {}, "line 7, column 'age': 'old' is not a number"),
        (VALID_CSV + "4,\x1b[2J,F\n", {}, r"'\\x1b\[2J' is not a number"),
        (VALID_CSV + '4,"60,5",F\n', {}, 'line 5.*decimal = ","'),
        (VALID_CSV, {"decimal": ","}, 'line 2.*decimal = "."'),
        (VALID_CSV.replace("id", "AGE"), {}, "2 columns headed 'age'"),
        (VALID_CSV.replace("age", "ages"), {}, "no column 'age'. Did you mean 'ages'"),
        (VALID_CSV.replace("id,age,sex\n", ""), {}, "no header line"),
        ("1;2;F\n", {"header": ("id", "age", "sex")}, "Set delimiter"),
        ("1,2\n1,2,F\n", {"header": ("id", "age", "sex")}, "line 1: there are 2 cells"),
        ("Ages,in 2024,\n1,2,F\n", {"header": ("id", "age", "sex")}, "line 1.*not a number.*skip = 1"),
        ("\nAges, 2024\n1,2,F\n", {"header": ("id", "age", "sex")}, "line 2: there are 2 cells.*skip = 2"),
        ("age;sex\n1.825,23;F\n", {"decimal": ","}, 'set decimal = ",", thousands = "[.]" for the column'),
        (
            "age;sex\n1.825,23;F\n",
            {},
            'set decimal = ",", thousands = "[.]" for the column',
        ),
        ("age;sex\n1,825.23;F\n", {}, 'set decimal = "[.]", thousands = "," for the column'),
        (VALID_CSV, {"delimiter": "ab"}, "cannot be a delimiter"),
        *((VALID_CSV.encode(encoding), {}, "utf-16") for encoding in ["utf-16", "utf-16-be", "utf-16-le"]),
        (VALID_CSV.encode() * 5000 + b"\xe9", {}, "not utf-8 text"),
        (VALID_CSV, {"encoding": "hex"}, "not a text encoding"),
        (gzip.compress(VALID_CSV.encode(), mtime=0)[:-9], {}, "damaged gzip"),
        ("\n\n", {}, "is empty"),
        (VALID_CSV + "Total:,80.5,\n,,\n", {}, "row of totals"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_file_is_rejected_with_its_cause(write_file, content, options, message):
    with pytest.raises(DataError, match=f"data.csv.*{message}"):
        load_rows(write_file(content), AGE, SEX, **options)


def test_empty_and_single_column_files_load(write_file):
    assert load_rows(write_file("age,sex"), AGE, SEX) == []
    assert load_rows(write_file(""), AGE, header=("age",)) == []
    assert load_rows(write_file('age\n1\n\n""\nNA\n2\n\n'), AGE) == [(1,), (None,), (None,), (2,)]
    assert load_rows(write_file("age\n1,5\n"), AGE, decimal=",") == [(1.5,)]


def test_title_equal_to_the_only_declared_header_is_ambiguous(write_file):
    with pytest.raises(DataError, match="line 1 or line 2"):
        load_rows(write_file("Sex\n" + VALID_CSV.replace(",", ";")), SEX)


def test_rows_keep_their_order_across_chunks(write_file, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_CHARACTERS", 50)
    content = "age,sex\n" + "".join(f"{n},F\r\n , \n" for n in range(500))
    assert load_rows(write_file(content), AGE) == [(n,) for n in range(500)]


def test_repeated_or_declared_total_is_not_a_totals_row(write_file):
    assert len(load_rows(write_file("kind,age\nTotal,1\nTotal,2\n"), AGE)) == 2
    assert load_rows(
        write_file("kind,age\nTotal,1\n"), make_source_column("kind", "text", values=("total",))
    ) == [("total",)]


def test_headers_and_categories_match_after_normalization(write_file):
    column = make_source_column("pr\xe9nom usuel", "text", values=("Jos\xe9 Luis",))
    assert load_rows(write_file("Pre\u0301nom\xa0usuel\nJOSE\u0301\xa0Luis\n"), column) == [column.values]


def test_possible_thousands_separator_requires_the_decimal_option(write_file):
    path = write_file("age;sex\n5;F\n17.000;M\n")
    with pytest.raises(DataError, match=r"line 3, column 'age': '17\.000' is ambiguous"):
        load_rows(path, AGE)
    assert load_rows(path, AGE, decimal=".") == [(5,), (17,)]
    assert load_rows(write_file("age;sex\n5.5;F\n17.000;M\n"), AGE) == [(5.5,), (17,)]


def test_source_is_preferred_to_name(write_file):
    assert load_rows(write_file("age,Years\n1,2\n"), make_source_column("age", source="years")) == [(2,)]
    assert load_rows(write_file("age,other\n1,2\n"), make_source_column("age", source="years")) == [(1,)]


def test_gb18030_file_loads(write_file):
    path = write_file("病例表\n年龄,性别\n40,女\u3000\n".encode("gb18030"))
    assert load_rows(
        path,
        make_source_column("年龄"),
        make_source_column("性别", "text", values=("男", "女")),
        encoding="gb18030",
    ) == [(40, "女")]


def test_glob_patterns_and_special_file_names(write_file, tmp_path):
    write_file("sex;age\nM;2\n", "b.csv")
    write_file("age,sex\n1,F\n", "a.csv")
    write_file(b"\0", "._a.csv")
    assert load_rows(tmp_path / "*.csv", AGE, SEX) == [(1, "F"), (2, "M")]
    assert load_rows(write_file(VALID_CSV, "[ab].csv"), AGE, SEX) == EXPECTED_ROWS
    assert load_rows(write_file(VALID_CSV, 'it\'s "x".txt'), AGE, SEX) == EXPECTED_ROWS
    for path, message in [
        (tmp_path / "c*.csv", "no such file"),
        (tmp_path, "is a directory"),
        (None, "no data"),
    ]:
        with pytest.raises(DataError, match=message):
            load_rows(path, AGE)


def test_source_filter_selects_rows(write_file):
    assert (
        load_rows(
            write_file(VALID_CSV),
            AGE,
            SEX,
            where=Expr("<", "bool", (make_column_reference("age"), build_literal(40))),
        )
        == EXPECTED_ROWS[:1]
    )


def test_loading_imports_no_frame_library_prints_nothing_and_leaves_no_files(write_file):
    script = f"""
import sys, pathlib
from tests.aggregates.columns import make_source_column
from tests.data.helpers import load_rows
from veilsum.data.duckdb import get_temp_directory
columns = make_source_column("age"), make_source_column("sex", "text", values=tuple(map(str, range(99))))
load_rows(pathlib.Path({str(write_file(VALID_CSV))!r}), *columns)
load_rows(None, *columns, frame=dict(age=[1], sex=["F"]))
assert not {{"pandas", "polars", "pyarrow"}} & set(sys.modules)
print(get_temp_directory())
"""
    root = Path(__file__).parents[2]
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=root, check=False
    )
    assert (process.returncode, process.stderr, process.stdout.count("\n")) == (0, "", 1)
    assert not Path(process.stdout.strip()).exists()


def read_raw_cells(path, names, **options):
    source = DataSource(
        path, tuple(make_source_column(name, "text") for name in names), ReadOptions(**options)
    )
    connection = duckdb.open_connection()
    rows = []
    for batch in csv_reader.read_csv_batches(path, source):
        with batch.register_arrays(connection):
            rows += connection.execute(duckdb.format_sql(batch.source)).fetchall()
    return [[cell or "" for cell in row] for row in rows]


STRAY_QUOTE_ROWS = '1\t"tall\n' + "2\tnone\n" * 1000 + "3\t5' 11\"\n"


@pytest.mark.parametrize(
    ("content", "options", "lines", "row_counts"),
    [
        ("age\tnote\n" + STRAY_QUOTE_ROWS, {}, "2 to 1003", (1, 1002)),
        ('"age"\t"note"\n' + STRAY_QUOTE_ROWS, {}, "2 to 1003", (1, None)),
        ('age\t"a\tb"\n' + STRAY_QUOTE_ROWS, {}, "2 to 1003", (1, None)),
        (STRAY_QUOTE_ROWS, {"header": ("age", "note")}, "1 to 1002", (1, 1002)),
        ('Title\nage\tnote\n1\t  "a\n\n \t\n2\tb\t\n3\tc"', {"trailing_delimiters": True}, "3 to 7", (1, 3)),
        ('age note\n1  "a\n2 b\n3 c"\n', {"delimiter": "whitespace"}, "2 to 4", (1, 3)),
        ('age\n"1\n2\n3"\n4\n', {}, "2 to 4", (2, 4)),
        ('age\t"note\n1\ta\n2\tb"\n3\tc\n', {}, "1 to 3", (1, 3)),
        ('"Title\na\t1\nb"\t2\n', {"header": ("note", "age")}, "1 to 3", (1, 2)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_ambiguous_quoting_requires_the_setting(write_file, content, options, lines, row_counts):
    path = write_file(content, "data.tsv")
    with pytest.raises(DataError, match=rf"lines {lines}: .*\[read\] quoting"):
        load_rows(path, AGE, **options)
    for quoting, row_count in zip((True, False), row_counts, strict=True):
        if row_count is not None:
            assert len(read_raw_cells(path, ["age"], quoting=quoting, **options)) == row_count


@pytest.mark.parametrize(
    ("content", "options", "row_count"),
    [
        ('note\tage\n"a\t1\nb\t2\n', {}, 2),
        ('note\tage\n"a" b\t1\nb\t2\n', {}, 2),
        ('note\tage\n"a\t1"\nb\t2\n', {}, 2),
        ('"a\t1\nb\t2\n', {"header": ("note", "age")}, 2),
        ('age\t"note\n' + "1\ta\n" * 300, {}, 300),
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("quoting", [None, True])
def test_file_that_is_valid_only_without_quoting_is_rejected(
    write_file, content, options, row_count, quoting
):
    path = write_file(content, "data.tsv")
    with pytest.raises(DataError, match=r"line \d: .*quoting = false"):
        load_rows(path, AGE, quoting=quoting, **options)
    assert len(read_raw_cells(path, ["age"], quoting=False, **options)) == row_count


@pytest.mark.parametrize("delimiter", ["\t", ",", "whitespace"])
@pytest.mark.parametrize(
    ("rows", "lines"),
    [
        (STRAY_QUOTE_ROWS.replace("tall", "tall\tx"), "2 to 1003"),
        (STRAY_QUOTE_ROWS.replace("3\t", "4\n3\t"), "2 to 1004"),
        ('0\t"a\tb"\n' * 600 + STRAY_QUOTE_ROWS, "602 to 1603"),
        ('0\t"a\nb"\n' * 20 + STRAY_QUOTE_ROWS, "42 to 1043"),
        ('0\t"a\tb"\n' + '1\t"a\n2\tb"\n' * 50, "3 to 4"),
        ('1\t"a\n4\n2\tb\n2\tb\n3\tc"\n' * 50, "2 to 6"),
    ],
    ids=["long_row", "short_row", "quoted_delimiters", "multiline_cells", "many_pairs", "many_short_rows"],
)
def test_ragged_lines_do_not_disable_the_ambiguity_check(write_file, rows, lines, delimiter):
    content = ("age\tnote\n" + rows).replace("5' ", "5'")
    path = write_file(content.replace("\t", " " if delimiter == "whitespace" else delimiter))
    with pytest.raises(DataError, match=rf"lines {lines}: .*\[read\] quoting"):
        load_rows(path, AGE, delimiter=delimiter)


@pytest.mark.parametrize(
    ("other_rows", "other_row_count", "merged_count"),
    [
        ('0,"a,b"\n', 1, 2),
        ('0,"a,b"\n', 50, 9),
        ('0,"a\nb"\n', 9, 9),
        ('0,"a\nb"\n', 10, 99),
    ],
)
def test_ambiguity_thresholds(write_file, other_rows, other_row_count, merged_count):
    def write_notes(line_count):
        return write_file("age,note\n" + other_rows * other_row_count + '1,"a' + "\n2,b" * line_count + '"\n')

    expected = [(0,)] * other_row_count + [(1,)]
    assert load_rows(write_notes(merged_count), AGE) == expected
    path = write_notes(merged_count + 1)
    with pytest.raises(DataError, match="ambiguous"):
        load_rows(path, AGE)
    assert load_rows(path, AGE, quoting=True) == expected


def test_notes_with_commas_and_row_like_lines_load_without_the_setting(tmp_path):
    generator = random.Random(0)
    lines = ["seen", "well, then", "7,8,9", "a, b, c, d", "5' 11\"", ""]
    rows = [(age, "F", "\n".join(generator.choices(lines, k=generator.randrange(15)))) for age in range(2000)]
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("age", "sex", "note"), *rows])
    assert load_rows(tmp_path / "data.csv", AGE) == [(age,) for age in range(2000)]


def test_first_row_with_a_stray_quote_and_a_trailing_delimiter_is_not_a_title(write_file):
    path = write_file('"big\t0\t\nok\t1\t\n', "data.tsv")
    with pytest.raises(DataError, match="line 1: a quote"):
        load_rows(path, AGE, header=("note", "age"))
    assert load_rows(path, AGE, header=("note", "age"), quoting=False) == [(0,), (1,)]


def test_row_of_escaped_quotes_is_not_blank(write_file):
    with pytest.raises(DataError, match="line 5: there are 1 cells"):
        load_rows(write_file(VALID_CSV + '""""\n'), AGE)
    assert read_raw_cells(write_file('a,b\n"""",""\n"",""\n'), "ab") == [['"', ""]]


@pytest.mark.parametrize("delimiter", [",", "\t", " ", "whitespace"])
@pytest.mark.parametrize("quoting", [True, False])
def test_random_cells_round_trip(write_file, monkeypatch, delimiter, quoting):
    monkeypatch.setattr(csv_reader, "CHUNK_CHARACTERS", 40)
    generator = random.Random(0)
    separator = "  " if delimiter == "whitespace" else delimiter
    tokens = ["a", '"', '"', " ", "  ", ",", "\t", "\n", "\n", "\\", "#", "\x1a"]

    def create_cell():
        cell = "".join(generator.choices(tokens, k=generator.randrange(7)))
        if quoting and generator.random() < 0.6:
            padding = "" if " " in separator else " " * generator.randrange(3)
            return cell, padding + '"' + cell.replace('"', '""') + '"' + padding
        excluded = "\n \t" if delimiter == "whitespace" else "\n" + delimiter
        cell = "".join(character for character in cell if character not in excluded) + "z"
        if quoting and cell.lstrip(" ").startswith('"'):
            cell = "z" + cell
        return cell, cell

    rows = [[create_cell(), ("1", "1"), create_cell()] for _ in range(3000)]
    lines = [separator.join("abc"), *(separator.join(text for _, text in row) for row in rows)]
    cells = read_raw_cells(write_file("\n".join(lines)), "abc", delimiter=delimiter, quoting=quoting)
    assert cells == [[cell for cell, _ in row] for row in rows]


@pytest.mark.parametrize("chunk_size", [1, 30, 2**20])
def test_line_numbers_count_the_lines_of_quoted_cells(write_file, monkeypatch, chunk_size):
    monkeypatch.setattr(csv_reader, "CHUNK_CHARACTERS", chunk_size)
    content = "age,note\n" + '1,"é\n""b""\n,\nc"\n"2",d\n' * 100 + '"",""\n'
    assert load_rows(write_file(content), AGE) == [(1,), (2,)] * 100
    with pytest.raises(DataError, match="line 503: a quote"):
        load_rows(write_file(content + '3,"open\n""\n4,e\n'), AGE)
    with pytest.raises(DataError, match=r"lines 502 to 503: .*ambiguous"):
        load_rows(write_file("age,note\n" + '1,"a"\n' * 500 + '2,"b\n3,c"\n'), AGE)


@pytest.mark.parametrize("quoting", [None, False])
def test_nul_is_not_a_quote_or_comment_character(write_file, quoting):
    path = write_file("note,age\n" + "a,1\n" * 300 + "\0a,2\nb,3\nc\0,4\n")
    assert load_rows(path, AGE, quoting=quoting)[300:] == [(2,), (3,), (4,)]


def test_large_file_with_multiline_cells_loads_every_row(tmp_path):
    note = "seen\n" + "7,8,9\n" * 40 + "well, then"
    row_count = 18 * 2**20 // len(note)
    with (tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("age", "sex", "note"), *((age, "F", note) for age in range(row_count))])
    assert load_rows(tmp_path / "data.csv", AGE) == [(age,) for age in range(row_count)]


def test_schema_inference_rejects_header_that_spans_rows(write_file):
    with pytest.raises(DataError, match="spans lines") as raised:
        infer_schema(
            write_file('age\t"note\n31\tasthma\n42\ttall"\n53\tnone\n64\twell\n', "data.tsv"), ReadOptions()
        )
    assert "asthma" not in str(raised.value)
    assert (
        infer_schema(write_file('id,age,"weight,\nkg"\n1,2,3\n4,5,6\n'), ReadOptions()).headers[2]
        == "weight,\nkg"
    )


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGKILL"])
def test_signal_during_loading_leaves_no_copy(write_file, tmp_path, signal_name):
    (temporary_directory := tmp_path / "temporary").mkdir()
    script = f"""
import os, pathlib, signal
from tests.aggregates.columns import make_source_column
from tests.data.helpers import load_rows
from veilsum.data import cell_advice
signal.signal(signal.SIGHUP, signal.SIG_DFL)
cell_advice.reject_ambiguous_decimal_marks = lambda *_: os.kill(os.getpid(), signal.{signal_name})
load_rows(pathlib.Path({str(write_file(VALID_CSV))!r}), make_source_column("age"))
"""
    environment = os.environ | {"TMPDIR": str(temporary_directory)}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, check=False
    )
    assert process.returncode == -getattr(signal, signal_name)
    leftovers = [path for path in temporary_directory.rglob("*") if path.is_file()]
    assert not any(b"30.5" in path.read_bytes() for path in leftovers)


def list_non_null(rows, column_index=0):
    return [row[column_index] for row in rows if row[column_index] is not None]


def test_heart_disease_dataset_loads(shared):
    header = ("age", "sex", "cp", "bp", "chol", *"abcdefgh", "num")
    columns = (
        make_source_column("chol", missing=(0,)),
        make_source_column("num"),
        make_source_column("sex", values=(0, 1)),
    )
    rows = load_rows(shared / "data/heart/processed.*.data", *columns, header=header, missing=("?",))
    diseased = list_non_null([row for row in rows if row[1] > 0])
    healthy = list_non_null([row for row in rows if row[1] == 0])
    assert len(rows) == 920
    assert {row[2] for row in rows} == {0, 1}
    assert (round(sum(diseased) / len(diseased)), round(sum(healthy) / len(healthy))) == (254, 240)


def test_adult_dataset_loads(shared):
    income = make_source_column(
        "income", "text", values=("<=50K", ">50K"), recode=(("<=50K.", "<=50K"), (">50K.", ">50K"))
    )
    rows = load_rows(shared / "data/adult/adult.*", AGE, income, header=("age", *"abcdefghijklm", "income"))
    assert len(list_non_null(rows, 1)) == 48_842
    assert sum(row[1] == ">50K" for row in rows) == 11_687


def test_metabric_dataset_loads(shared):
    subtype = make_source_column(
        "subtype", "text", "Pam50 + Claudin-low subtype", values=("LumA", "LumB", "Her2", "Basal")
    )
    rows = load_rows(
        shared / "data/metabric/brca_metabric_clinical_data.tsv", subtype, make_source_column("tumor size")
    )
    assert (len(rows), len(list_non_null(rows))) == (2509, 1608)


def test_pums_dataset_loads(shared):
    path = shared / "data/pums/PUMS.csv"
    expected = math.fsum(float(line.split(",")[4]) for line in path.read_text().splitlines()[1:])
    assert sum(list_non_null(load_rows(path, make_source_column("income")))) == expected
