import csv
import io
from xml.etree import ElementTree

import pytest

from veilsum.results.render import render_html, render_text, write_csv
from veilsum.results.table import Number, Paragraph, ResultTable

MEAN = Number("12.3", noise_dominated=True)
SD = Number("4.5")
TABLE = ResultTable(
    header=["arm", "值"],
    rows=[["age", ""], ["mean", t"{MEAN} ({SD})"], [None, True]],
    numeric_columns=[1],
    title="Baseline",
    indented_rows=[1],
)


def parse_html(fragment):
    return ElementTree.fromstring(f"<div>{fragment.replace('&emsp;', '&#8195;')}</div>")


def test_text_aligns_columns_by_display_width():
    assert render_text([TABLE, Paragraph([t"p = {0.04321:.2f}"])]).splitlines() == [
        "Baseline",
        "arm              值",
        "──────  ───────────",
        "age",
        "  mean  ~12.3 (4.5)",
        "null           true",
        "",
        "p = 0.04",
    ]


def test_html_has_the_same_cells_as_text():
    table = parse_html(render_html([TABLE])).find("table")
    cells = [[cell.text or "" for cell in row] for row in table.iter("tr")]
    assert cells == [["arm", "值"], ["age", ""], ["\u2003mean", "≈12.3 (4.5)"], ["null", "true"]]
    assert table.find("caption").text == "Baseline"


def test_html_reports_omitted_rows():
    root = parse_html(render_html([ResultTable.from_columns({"n": range(5)})], max_rows=2))
    assert [cell.text for cell in root.iter("td")] == ["0", "1"]
    assert root.find("p").text == "3 more rows are not shown."


def test_user_text_is_escaped_in_every_position():
    text = "<b>~\x1b[2J&"
    blocks = [ResultTable([text], [[text], [t"{text}"]], title=text), Paragraph([t"{text:>1}"])]
    assert render_text(blocks).count(r"<b>~\x1b[2J&") == 5
    assert list(parse_html(render_html(blocks)).itertext()).count(r"<b>~\x1b[2J&") == 5


@pytest.mark.parametrize("formula", ["=1+1", "+1", "-1", "@SUM(A1)", " =1"])
def test_csv_neutralizes_formulas_and_keeps_numbers(formula):
    file = io.StringIO()
    write_csv(ResultTable.from_columns({formula: [formula, None], "x": [-1 / 3, 2], "y": [-1.5, None]}), file)
    assert list(csv.reader(io.StringIO(file.getvalue()))) == [
        [f"'{formula}", "x", "y"],
        [f"'{formula}", repr(-1 / 3), "-1.5"],
        ["", "2", ""],
    ]


def test_estimates_are_rounded_to_their_intervals():
    columns = {"k": ["a", "b"], "x": [1234.5678, 0.12345], "x_low": [1200.0, 0.12], "x_high": [1300.0, 0.13]}
    table = ResultTable.from_estimates(columns, {"x": [1]}, "interval")
    assert table.rows == [
        ("a", Number("1,235"), "1,200 to 1,300"),
        ("b", Number("0.123", noise_dominated=True), "0.120 to 0.130"),
    ]


def test_csv_keeps_signs_that_have_no_operand():
    file = io.StringIO()
    write_csv(ResultTable(["status"], [["+"], ["-"], ["++"], ["+A1"], ["-1+1"]]), file)
    assert file.getvalue().split() == ["status", "+", "-", "++", "'+A1", "'-1+1"]
