"""A small trial from its plan to its manuscript, read back with python-docx."""

import re
import shutil

import docx
import numpy as np
import pytest
from typer.testing import CliRunner

import veilsum
from tests import studies
from tests.conftest import skip_outside_ci
from tests.report.test_builder import extract_text
from veilsum import report
from veilsum.cli import root_app
from veilsum.results import chart_plots, plots

COLUMNS = """
arm = { values = ["N", "Y"], label = "Treatment", value_labels = { N = "Control", Y = "<b>Drug</b> $x$" } }
sex = { values = ["F", "M"], label = "Sex", value_labels = { F = "Female", M = "Male\\u0007" } }
age = { min = 20, max = 100, label = "Age", units = "years" }
days = { min = 0, max = 90, label = "Follow-up", units = "days" }
died = { values = [0, 1], label = "Death" }
late = { values = [0, 1] }
unused_marker = { min = 0, max = 1, source = "late" }
"""
PLAN = """
[ethics]
title = "A trial"
protocol_number = "P-17"
[releases.baseline]
analysis = "table1"
columns = ["age", "sex"]
by = "arm"
quartiles = false
[releases.effect]
analysis = "treatment_effect"
outcome = "died"
treatment = "arm"
subgroups = ["sex"]
why = "Compare the arms"
[releases.curves]
analysis = "survival"
time = "days"
event = "died"
by = "arm"
step = 30
[releases.adjusted]
model = "logistic"
target = "died"
features = ["arm", "age"]
treatment = "arm"
weight = 3
[releases.validation]
analysis = "evaluation"
model = "adjusted"
[releases.sizes]
sql = "SELECT arm, COUNT(*) AS n FROM data GROUP BY arm"
weight = 0.5
[releases.complete_cases]
analysis = "chi_square"
first = "arm"
second = "late"
weight = 0.5
"""
ROW_COUNT = 6000


def write_trial(directory, releases=PLAN):
    rng = np.random.default_rng(0)
    arm = np.arange(ROW_COUNT) % 2
    age = rng.integers(30, 95, ROW_COUNT)
    died = rng.random(ROW_COUNT) < 1 / (1 + np.exp(1 + 0.5 * arm - (age - 60) / 25))
    rows = {
        "arm": np.array(["N", "Y"])[arm],
        "sex": rng.choice(["F", "M"], ROW_COUNT),
        "age": age,
        "days": np.where(died, rng.integers(1, 90, ROW_COUNT), 90),
        "died": died.astype(int),
        "late": rng.choice([0, 1, None], ROW_COUNT),
    }
    return studies.write_study(
        directory, rows=rows, columns=COLUMNS, budget="epsilon = 2\ndelta = 1e-6", extra=releases
    )


def read_tables(path):
    """Return the cells of each table of a document, by the label in its row's first cell."""
    tables = docx.Document(path).tables
    return [
        {row.cells[0].text: [cell.text for cell in row.cells[1:]] for row in table.rows} for table in tables
    ]


def read_text(path):
    return " ".join(paragraph.text for paragraph in docx.Document(path).paragraphs)


def write_manuscript_text(study_path, **options):
    return read_text(report.write_manuscript(study_path, study_path.with_name("paper"), **options)[0])


def parse_count(text):
    return int(re.search(r"\d[\d,]*", text)[0].replace(",", ""))


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    """The study's path, its results, and the files of its manuscript, which is written without the data."""
    path = write_trial(tmp_path_factory.mktemp("trial"))
    # Releases whose sizes differ by 3.5 standard deviations are kept apart, which happens by chance in 1 run of 500.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("veilsum.report.combination.MAX_SIZE_DIFFERENCE_STDDEVS", 6)
        results = veilsum.Study.load(path).run()
        path.with_name("data.csv").unlink()
        yield path, results, report.write_manuscript(path, path.with_name("paper"))


def test_paper_has_one_size_for_each_arm_and_parts_add_up(paper):
    path, _, files = paper
    baseline, effect, curves, model, _, sizes, *_ = read_tables(files[0])
    overall, control, treated = (
        parse_count(text.partition("\n")[2]) for text in baseline["Characteristic"][:3]
    )
    assert overall == control + treated == pytest.approx(ROW_COUNT, abs=150)
    assert [parse_count(sex) for sex in baseline["Female"][:3]] == [
        size - parse_count(text)
        for size, text in zip((overall, control, treated), baseline["Male\\x07"], strict=False)
    ]
    assert f"/{control:,} (" in effect["Control, events/n (%)"][0]
    assert curves["Participants, n"] == [f"{control:,}", f"{treated:,}"]
    assert sizes["Control"][0] == f"{control:,}"
    assert f">{control:,}<" in files[0].with_name("figure-2.svg").read_text("utf-8")
    events = sum(parse_count(cells[0]) for label, cells in effect.items() if "events/n" in label)
    text = read_text(files[0])
    assert f"n = {overall:,}, with {events:,} events" in text
    assert text.count("counts other records") == 1
    assert model["Control"][0] == "Reference"
    assert f"n {overall:,} {control:,} {treated:,}" in extract_text(report.build(path).html())


def test_combining_leaves_stored_answers_unchanged(paper):
    path, results, _ = paper
    fields = report.build(path).to_dict()
    assert [release["rows"] for release in fields["releases"]] == [
        each.to_dict()["rows"] for each in results.values()
    ]
    assert veilsum.Study.load(path).run()["baseline"].rows == results["baseline"].rows
    assert {"arm": "N"} in [count["group"] for count in fields["combined_counts"]]


def test_tables_have_labels_units_and_released_estimates(paper):
    _, results, files = paper
    baseline, _, _, model, *_ = read_tables(files[0])
    assert baseline["Characteristic"][2].startswith("<b>Drug</b> $x$\n")
    assert "Age, years, mean (SD)" in baseline
    rows = {row["term"]: row for row in results["adjusted"].rows}
    for label, term, power in (("<b>Drug</b> $x$", "arm = Y", 1), ("Age, per 10 years", "age", 10)):
        ratios = (rows[term][f"odds_ratio{suffix}"] ** power for suffix in ("", "_low", "_high"))
        assert model[label][0] == "{:.2f} ({:.2f} to {:.2f})".format(*ratios)


def test_methods_state_guarantee_and_figures_are_vectors(paper):
    _, _, files = paper
    document = docx.Document(files[0])
    text = " ".join(paragraph.text for paragraph in document.paragraphs)
    assert "ε = 2 and δ = 10⁻⁶, with respect to adding or removing one record" in text
    assert [path.name for path in files[1::2]] == [f"figure-{number}.svg" for number in ("1", "2", "3", "s1")]
    assert len(document.inline_shapes) == 4
    assert all(
        b"<image" not in path.read_bytes() and b"/Subtype /Image" not in path.read_bytes()
        for path in files[1:]
    )
    assert "&lt;b&gt;Drug&lt;/b&gt; $x$" in files[1].read_text("utf-8")


def test_second_run_replaces_its_own_files_but_not_edited_ones(paper, tmp_path):
    path, _, files = paper
    directory = shutil.copytree(files[0].parent, tmp_path / "paper")
    arguments = ["manuscript", str(path), "--out", str(directory), "--release", "baseline"]
    assert CliRunner().invoke(root_app, arguments).exit_code == 0
    assert [each.name for each in directory.glob("[!.]*")] == ["manuscript.docx"]
    (directory / "manuscript.docx").write_bytes(b"edited")
    with pytest.raises(veilsum.InputError, match="was edited"):
        report.write_manuscript(path, directory, releases=["baseline"])
    assert (directory / "manuscript.docx").read_bytes() == b"edited"
    with pytest.raises(veilsum.InputError, match="Did you mean 'baseline'"):
        report.write_manuscript(path, directory, releases=["basline"])
    with pytest.raises(veilsum.InputError, match="cannot be written"):
        report.write_manuscript(path, path, releases=["baseline"])


def test_chinese_labels_are_drawn_or_refused(paper, tmp_path, monkeypatch):
    path, _, _ = paper
    if not plots.find_cjk_fonts():
        skip_outside_ci("needs a Chinese font")
    original_text = path.read_text("utf-8")
    studies.replace_in_file(path, '"Control"', '"对照组"')
    try:
        document_path, svg_path, _ = report.write_manuscript(path, tmp_path, releases=["curves"])
        assert read_tables(document_path)[0][""][0] == "对照组"
        assert ">对照组<" in svg_path.read_text("utf-8")
        monkeypatch.setattr(chart_plots, "_choose_fonts", lambda: ["DejaVu Sans"])
        with pytest.raises(veilsum.InputError, match="No installed font can draw '对照组'"):
            report.write_manuscript(path, tmp_path, releases=["curves"])
    finally:
        path.write_text(original_text, "utf-8")


def test_report_before_spending_is_ethics_application(tmp_path):
    path = write_trial(tmp_path, PLAN.partition("[releases.adjusted]")[0] + "weight = 2")
    application = report.build(path, rows=ROW_COUNT, assume={"died": 0.3})
    body, _, appendix = extract_text(application.html()).partition("Technical appendix")
    for expected in (
        "Application for ethics review A trial",
        "Investigators Protocol number P-17 Legal basis",
        "Age, years from 20 to 100",
        "effect Compare the arms The risk difference, risk ratio and odds ratio of death by treatment",
        "by treatment 50%",
    ):
        assert expected in body
    for forecast in application.to_dict()["forecasts"]:
        assert f"{forecast['name']} {forecast['width_ratio']:.2f} ×" in body
    assert "Mitigation" in appendix and "Mitigation" not in body and "died = 0.3" in appendix
    assert not re.search("unused_marker|[Ee]nclave|PostgreSQL|coordinator", body + appendix)
    with pytest.raises(veilsum.InputError, match="released nothing"):
        report.write_manuscript(path, tmp_path / "paper")


def test_methods_add_spending_of_previous_study(tmp_path):
    path = studies.write_study(tmp_path, budget="epsilon = 1")
    veilsum.Study.load(path).count(epsilon=0.5)
    studies.replace_in_file(path, 'name = "t"', 'name = "second"\nprevious_studies = ["t"]')
    assert "the lifetime guarantee is ε = 1.5" in report.builder.load_report_data(path).history_note
    veilsum.Study.load(path).count(epsilon=0.25)
    studies.replace_in_file(path, '["t"]', '["t", "added_later"]')
    text = write_manuscript_text(path)
    assert "The same data was used by “added_later”, whose" in text
    assert "privacy with ε = 0.25, with respect" in text
    assert "under 't' (ε = 0.5), the lifetime guarantee is ε = 1.5" in text


def test_methods_of_dry_run_claim_nothing_against_coordinator(tmp_path):
    path = studies.write_study(tmp_path, sites=3, trust="sites_per_person = 2")
    veilsum.Study.load(path).table1(["kind"], epsilon=1e6)
    text = write_manuscript_text(path, site="s0")
    assert "but not against the coordinator" in text and "also holds against" not in text
    assert "at each of up to 2 sites" in text and "ledger of the site s0" in text
    assert "The study included 6 records" in text


def test_model_table_has_no_missing_level_for_imputed_feature(tmp_path):
    rows = {"kind": ["a", "b", None] * 200, "died": [0, 1, 1, 0, 0] * 120}
    columns = 'kind = { values = ["a", "b"] }\ndied = { values = [0, 1] }'
    releases = '[releases.fit]\nmodel = "logistic"\ntarget = "died"\nfeatures = ["kind"]\nepsilon = 1e4'
    path = studies.write_study(tmp_path, rows=rows, columns=columns, extra=releases)
    assert "kind = null" in [row["term"] for row in veilsum.Study.load(path).run()["fit"].rows]
    assert "adjusts for an indicator of missing kind" in write_manuscript_text(path)
    table, _ = read_tables(path.with_name("paper") / "manuscript.docx")
    assert list(table) == ["Variable", "kind", "a", "b"]


def test_counts_under_different_contribution_bounds_are_not_combined(tmp_path):
    study_path = studies.write_study(
        tmp_path,
        rows={"id": [1, 1, 2, 3], "kind": list("abab")},
        columns='kind = { values = ["a", "b"] }',
        unit='{ column = "id", max_rows = 2 }',
        extra='[tables.capped]\nsql = "SELECT * FROM data"\nmax_rows = 1',
    )
    study = veilsum.Study.load(study_path)
    for table in ("data", "capped"):
        study.query(f"SELECT COUNT(*) FROM {table}", epsilon=0.1)
    assert not report.builder.load_report_data(study_path).combined_counts
