"""Rows that are not records stop the load, and the option that the error names gives the records."""

import csv
import io
import random
import re
import tomllib

import pytest
import xlsxwriter

from tests.aggregates.columns import make_source_column
from tests.data.helpers import load_rows
from veilsum.data import csv_reader
from veilsum.errors import DataError

WEIGHT = make_source_column("weight")
HEADER = "ward,weight,sex\n"
NORTH = "North,70,F\nNorth,80,M\n"
SOUTH = "South,60,F\nSouth,95,M\n"
EXPECTED_ROWS = [(70,), (80,), (60,), (95,)]


@pytest.fixture(params=["csv", "quoted", "xlsx"])
def write_table(request, tmp_path):
    def write_content(content):
        path = tmp_path / ("data.xlsx" if request.param == "xlsx" else "data.csv")
        rows = list(csv.reader(io.StringIO(content)))
        if request.param == "xlsx":
            with xlsxwriter.Workbook(path, {"strings_to_numbers": True}) as workbook:
                sheet = workbook.add_worksheet()
                for index, row in enumerate(rows):
                    sheet.write_row(index, 0, row)
        else:
            with path.open("w", newline="", encoding="utf-8") as file:
                quoting = csv.QUOTE_ALL if request.param == "quoted" else csv.QUOTE_MINIMAL
                csv.writer(file, quoting=quoting).writerows(rows)
        return path

    return write_content


def parse_suggested_options(path, line_number):
    """Return the options that the load error suggests to skip the row, and to keep it."""
    with pytest.raises(DataError, match=rf"(line|row) {line_number}: .*looks like") as raised:
        load_rows(path, WEIGHT)
    settings = re.findall(r"add (\w+ = (?:\d+|\[.*?\]))", str(raised.value))
    return [
        {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in tomllib.loads(text).items()
        }
        for text in settings
    ]


@pytest.mark.parametrize(
    ("rows", "line_number", "key"),
    [
        (NORTH + SOUTH + "Total,305,\n", 6, "skip_footer"),
        (NORTH + SOUTH + ",305,\nMean,76.25,\nMax,95,\nGesamt,305,\n\n", 6, "skip_footer"),
        (NORTH + SOUTH + "Yekun,305,\n", 6, "skip_footer"),
        (NORTH + SOUTH + "合计,305,\n", 6, "skip_footer"),
        (NORTH + SOUTH + "\n1 Weighed on admission.,,\n\nSource: ward office,,\n", 7, "skip_footer"),
        (NORTH + SOUTH + "Exported by the ward office\n", 6, "skip_footer"),
        ("Total,305,\n" + NORTH + SOUTH, 2, "skip_rows"),
        (NORTH + "Subtotal,150,\n" + SOUTH + "Subtotal,155,\nTotal,305,\n", 4, "skip_rows"),
        (NORTH + "North total,150,\n" + SOUTH + "South total,155,\n", 4, "skip_rows"),
        (NORTH + "Average,75,\n" + SOUTH + "Average,77.5,\n", 4, "skip_rows"),
        (NORTH + ",150,\n" + SOUTH + ",155,\n", 4, "skip_rows"),
        ("-,-,-\n" + NORTH + SOUTH, 2, "skip_after_header"),
        (NORTH + HEADER + SOUTH, 4, "skip_rows"),
        (NORTH + "* moved during the stay,,\n" + SOUTH, 4, "skip_rows"),
        ("Name of ward,Weight at 12 months,Sex\n,kg,\n" + NORTH + SOUTH, 2, "skip_after_header"),
    ],
)
def test_suggested_option_drops_only_the_non_records(write_table, rows, line_number, key):
    path = write_table(HEADER + rows)
    skip_options, _ = parse_suggested_options(path, line_number)
    assert list(skip_options) == [key]
    assert load_rows(path, WEIGHT, **skip_options) == EXPECTED_ROWS


def test_keep_rows_confirms_one_label(write_table):
    path = write_table(HEADER + NORTH + "Total,90,\n")
    _, keep_options = parse_suggested_options(path, 4)
    assert load_rows(path, WEIGHT, **keep_options) == [(70,), (80,), (90,)]
    path = write_table(HEADER + NORTH + "Total,90,\nMean,80,\n")
    with pytest.raises(DataError, match="5: 'Mean, 80'"):
        load_rows(path, WEIGHT, **keep_options)
    assert len(load_rows(path, WEIGHT, keep_rows=("*",))) == 4


@pytest.mark.parametrize(
    "content",
    [
        "id,name,weight\n1,Ann,70\n2,Bob,80\n3,Total,60\n",
        "name,weight,sex\nAnn,70,F\nBob,80,M\nTotal,60,M\n",
        "name,weight\nAnn,70\nBob,80\nMax,75\n",
        "test,weight\nGlucose,90\nPlatelets,250\nCholesterol total,170\n",
        "sector,weight\nRetail,30\nHealth,50\nMedia,40\n",
        "diagnosis,weight\nAML,50\nCLL,61\nALL,12\n",
        pytest.param(
            "procedure,weight\n" + "Scope,40\nTotal hip replacement,70\nHernia,50\n" * 50 + "Total knee,66\n",
            id="frequent-phrase",
        ),
        pytest.param("extent,weight\n" + "Partial,40\nTotal,70\nNone,50\n" * 5, id="frequent-word"),
        "rating,weight\nAverage,71\nGood,70\nAverage,90\nPoor,80\nAverage,60\n",
        "id,weight,sex\nR1,70,F\nR2,,\nR3,80,M\n,60,\nR5,,\n",
        "name,weight\nAnn Lee,\nBob,80\nEve,70\nMary Jo,\n",
        "id,weight,score\nR1,70,unknown\nR2,80,3\nR3,60,4\n",
    ],
)
def test_records_that_resemble_other_rows_load(write_table, content):
    assert len(load_rows(write_table(content), WEIGHT)) == content.count("\n") - 1


@pytest.mark.parametrize(
    "row",
    [
        "Total,999999,",
        '"TOTAL","999999",""',
        HEADER.strip(),
        "* moved during the stay,,",
        '"Weighed later, on the ward.","",""',
        ",,* moved during the stay",
        ",Total,999999",
        "North,SUBTOTAL,999999",
        ",Итого,999999",
        "North total,999999,",
    ],
)
def test_non_record_in_the_middle_of_a_large_file_is_found(tmp_path, monkeypatch, row):
    monkeypatch.setattr(csv_reader, "CHUNK_CHARACTERS", 70_000)
    generator = random.Random(0)
    records = "".join(f"North,{generator.randrange(50, 99)},F\n" for _ in range(20_000))
    path = tmp_path / "data.csv"
    path.write_text(f"{HEADER}{records}{row}\n{records}")
    skip_options, _ = parse_suggested_options(path, 20_002)
    assert len(load_rows(path, WEIGHT, **skip_options)) == 40_000


def test_note_among_sparse_records_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_CHARACTERS", 70_000)
    records = "".join(f"R{index},70,Medium\nS{index},,\n,80,\n,,Medium\n" for index in range(10_000))
    path = tmp_path / "data.csv"
    path.write_text(f"id,weight,size\n{records}{records}")
    assert len(load_rows(path, WEIGHT)) == 80_000
    path.write_text(f"id,weight,size\n{records}Ward B,,\n{records}")
    skip_options, _ = parse_suggested_options(path, 40_002)
    assert len(load_rows(path, WEIGHT, **skip_options)) == 80_000


def test_skipped_rows_keep_line_numbers_and_multiline_cells(tmp_path):
    path = tmp_path / "data.csv"
    content = 'ward,weight\n"Name of\nward",kg\n"a\nTotal,1\nb",70\nTotal,70\nb,{}\n'
    options = {"quoting": True, "skip_after_header": 1, "skip_rows": ("total",)}
    path.write_text(content.format(80))
    assert load_rows(path, WEIGHT, **options) == [(70,), (80,)]
    path.write_text(content.format("heavy"))
    with pytest.raises(DataError, match="line 8, column 'weight'"):
        load_rows(path, WEIGHT, **options)


@pytest.mark.parametrize("record", ["1,North,70,\n", '1,"North, 2",70,\n'])
@pytest.mark.parametrize("row_count", [0, 1, 20_000])
def test_extra_empty_cell_is_rejected(tmp_path, monkeypatch, record, row_count):
    monkeypatch.setattr(csv_reader, "CHUNK_CHARACTERS", 70_000)
    path = tmp_path / "data.csv"
    path.write_text(f"id,ward,weight,remark\n{record * row_count}2,Block 3,4,80,\n{record * (row_count + 1)}")
    with pytest.raises(DataError, match=f"line {row_count + 2}: there are 5 cells, but the header has 4"):
        load_rows(path, WEIGHT)


def test_trailing_delimiters_load_if_uniform_or_declared(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("ward,weight\nA,70,\nB,80,\n")
    assert load_rows(path, WEIGHT) == [(70,), (80,)]
    path.write_text("ward,weight\nA,70\nB,80,\n")
    assert load_rows(path, WEIGHT, trailing_delimiters=True) == [(70,), (80,)]


def test_row_names_require_the_option(tmp_path):
    path = tmp_path / "data.tsv"
    path.write_text('"weight"\t"age"\n"1"\t70\t30\n"2"\t80\t40\n')
    with pytest.raises(DataError, match=r"line 2: .*row_names = true"):
        load_rows(path, WEIGHT)
    assert load_rows(path, WEIGHT, row_names=True) == [(70,), (80,)]


@pytest.mark.parametrize(
    ("rows", "options", "line_number", "setting"),
    [
        (NORTH + SOUTH, {"skip_footer": 1}, 5, "skip_footer = 0"),
        (NORTH + SOUTH, {"skip_footer": 9, "keep_rows": ("*",)}, 5, "skip_footer = 0"),
        (NORTH + SOUTH + "\nSource: ward office\n", {"skip_footer": 3}, 5, "skip_footer = 2"),
        (NORTH + "Total,150,\nSouth,60,F\n", {"skip_footer": 1}, 5, "skip_footer = 0"),
        (NORTH + "Total,150,\nSouth,60,F\n", {"skip_footer": 2}, 5, "skip_footer = 0"),
        (NORTH + SOUTH, {"skip_after_header": 1}, 2, "skip_after_header = 0"),
        (",kg,\n" + NORTH + SOUTH, {"skip_after_header": 2}, 3, "skip_after_header = 1"),
    ],
)
def test_record_skipped_by_position_is_rejected(write_table, rows, options, line_number, setting):
    with pytest.raises(DataError, match=f" {line_number}: .*looks like a record.*set {setting} "):
        load_rows(write_table(HEADER + rows), WEIGHT, **options)


def test_skip_footer_is_validated_in_a_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_CHARACTERS", 70_000)
    path = tmp_path / "data.csv"
    path.write_text(HEADER + NORTH * 20_000 + "Everyone,75,\n")
    with pytest.raises(DataError, match=r'line 40002: .*skip_rows = \["everyone"\]'):
        load_rows(path, WEIGHT, skip_footer=1)
    assert len(load_rows(path, WEIGHT, skip_footer=1, skip_rows=("everyone",))) == 40_000


def test_skip_rows_ignores_a_later_cell(write_table):
    path = write_table("name,extent,weight\nAnn,partial,5\nBo,total,7\nCy,partial,9\nTotal,,21\n")
    assert load_rows(path, WEIGHT, skip_rows=("Total",)) == [(5,), (7,), (9,)]


def test_empty_label_skips_only_totals(write_table):
    path = write_table("ward,weight\nA,5\n,7\nA,9\n,21\n")
    with pytest.raises(DataError, match="3: '7' has the skipped label"):
        load_rows(path, WEIGHT, skip_rows=("",))
    path = write_table(HEADER + "A,5,F\n,7,M\n,12,\nB,9,F\n,9,\n,21,\n")
    assert load_rows(path, WEIGHT, skip_rows=("",)) == [(5,), (7,), (9,)]


@pytest.mark.parametrize("label", ["All", "Total of both wards"])
def test_ambiguous_label_with_a_matching_sum_is_rejected(write_table, label):
    path = write_table(f"ward,weight\nA,70\nB,80\n{label},150\n")
    skip_options, _ = parse_suggested_options(path, 4)
    assert load_rows(path, WEIGHT, **skip_options) == [(70,), (80,)]


def test_record_above_the_footer_may_equal_a_sum(write_table):
    path = write_table("id,weight\n1,1\n2,1\n3,1\n4,1\n5,4\nTotal,8\n")
    assert load_rows(path, WEIGHT, skip_footer=1) == [(1,), (1,), (1,), (1,), (4,)]


@pytest.mark.parametrize(
    ("footer", "header"),
    [
        ("Mean weight,76,", "ward"),
        ("Median weight,75,", "ward"),
        ("Ortalama,76.25,", "ward"),
        ("Ortalama,76,", "id"),
        ("Number of patients,4,", "id"),
    ],
)
def test_statistic_in_the_footer_is_rejected(write_table, footer, header):
    labels = ["North", "North", "South", "South"] if header == "ward" else ["P1", "P2", "P3", "P4"]
    rows = [f"{label},{weight}," for label, (weight,) in zip(labels, EXPECTED_ROWS, strict=True)]
    path = write_table("\n".join([f"{header},weight,remark", *rows, footer, ""]))
    skip_options, _ = parse_suggested_options(path, 6)
    assert load_rows(path, WEIGHT, **skip_options) == EXPECTED_ROWS


def test_average_with_an_unknown_label_among_ids_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_reader, "CHUNK_CHARACTERS", 70_000)
    records = "".join(f"{index},{50 + index % 47},F\n" for index in range(1, 10_001))
    path = tmp_path / "data.csv"
    path.write_text(f"id,weight,sex\n{records}Ortalama,73,\n{records}")
    skip_options, _ = parse_suggested_options(path, 10_002)
    assert len(load_rows(path, WEIGHT, **skip_options)) == 20_000
