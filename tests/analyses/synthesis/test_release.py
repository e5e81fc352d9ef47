"""Synthesis as a release: its columns, files, report, cost and command."""

import datetime
import json

import duckdb
import msgspec
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from typer.testing import CliRunner

import veilsum
from tests import studies
from veilsum.analyses import registry
from veilsum.cli import root_app

COLUMNS = """
age = { min = 20, max = 100, source = "AGE" }
kind = { values = ["Alpha", "=<b>$x$"] }
seen = { type = "date", min = 2020-01-01, max = 2021-12-31 }
smokes = { type = "bool" }
old = { sql = "age >= 65" }
months = { sql = "age * 12" }
stage = { sql = "CASE WHEN old THEN 'Late' ELSE kind END" }
year = { sql = "DATE_TRUNC('year', seen)" }
note = { type = "text" }
urgent = { sql = "note = 'now'" }
"""
OUTPUT_NAMES = ["age", "kind", "seen", "smokes", "old", "months", "stage", "year", "urgent"]
COST = {"epsilon": 50, "delta": 1e-9}
BUDGET = "epsilon = 1000\ndelta = 1e-6"


def write_study(directory, **options):
    rng = np.random.default_rng(0)
    rows = {
        "AGE": [None if index % 10 == 0 else int(rng.integers(30, 90)) for index in range(600)],
        "kind": rng.choice(["alpha", "=<b>$x$"], 600),
        "seen": [datetime.date(2020, 1, 1) + datetime.timedelta(index) for index in range(600)],
        "smokes": [True, False, None] * 200,
        "note": ["now", "later"] * 300,
        "id": np.arange(600) // 6,
    }
    return studies.write_study(directory, rows=rows, **{"columns": COLUMNS, "budget": BUDGET} | options)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return veilsum.Study.load(write_study(tmp_path_factory.mktemp("synthesis")))


@pytest.fixture(scope="module")
def synthetic(study):
    return study.synthesize(**COST, name="rows")


def test_frame_has_the_studys_columns_and_types_and_derived_columns_agree(synthetic):
    frame = synthetic.to_pandas()
    assert list(frame) == OUTPUT_NAMES
    assert len(frame) == synthetic.row_count == pytest.approx(600, abs=15)
    dtypes = frame.dtypes.astype(str)
    assert (dtypes.age, dtypes.kind, dtypes.seen, dtypes.smokes) == (
        "Int64",
        "str",
        "datetime64[s]",
        "boolean",
    )
    assert frame.age.isna().mean() == pytest.approx(0.1, abs=0.03)
    assert frame.old.equals(frame.age >= 65)
    assert frame.months.equals(frame.age * 12)
    assert frame.stage.equals(frame.kind.mask(frame.old.fillna(False), "Late"))
    assert frame.year.dt.year.equals(frame.seen.dt.year)
    assert frame.urgent.mean() == pytest.approx(0.5, abs=0.03)
    assert frame.attrs["synthetic"]
    assert "not valid inference" in frame.attrs["caption"]
    assert "values: note." in frame.attrs["caption"]


def test_drawing_is_free_and_repeatable_from_the_ledger(study, synthetic, monkeypatch):
    monkeypatch.setattr("veilsum.analyses.synthesis.rows.CHUNK_ROWS", 1500)
    spent = study.spent
    frame = synthetic.to_pandas(2000)
    assert len(frame) == 2000
    assert study.result("rows").to_pandas(9).equals(synthetic.to_pandas(9))
    assert not synthetic.to_pandas(9, sample_index=1).equals(synthetic.to_pandas(9))
    assert study.synthesize(**COST, name="rows").replayed
    assert study.spent == spent
    for row_count in (0, 1.5, True, 10**12):
        with pytest.raises(veilsum.InputError, match="row_count must be an integer from 1"):
            synthetic.to_pandas(row_count)


def test_files_and_polars_have_the_same_rows_and_are_marked(synthetic, tmp_path):
    expected = synthetic.to_polars(200)
    assert expected["synthetic"].all()
    assert expected["age"].to_list() == [
        None if pd.isna(age) else age for age in synthetic.to_pandas(200).age
    ]
    synthetic.save(tmp_path / "it's.parquet", 200)
    assert duckdb.read_parquet(str(tmp_path / "it's.parquet")).fetchall() == expected.drop("synthetic").rows()
    assert pd.read_parquet(tmp_path / "it's.parquet").attrs["synthetic"]
    synthetic.save(tmp_path / "rows.csv", 200)
    table = duckdb.read_csv(tmp_path / "rows.csv")
    assert table.columns == [*OUTPUT_NAMES, "synthetic"]
    assert table.select("age, seen, smokes").fetchall() == expected["age", "seen", "smokes"].rows()
    assert set(table.select("kind").fetchall()) == {("Alpha",), ("'=<b>$x$",)}


def test_report_lists_relations_and_escapes_text(synthetic, tmp_path):
    assert [row["column"] for row in synthetic.rows] == ["age", "kind", "seen", "smokes", "urgent"]
    assert len(synthetic.relations) == 10
    assert json.dumps(synthetic.to_dict(), allow_nan=False)
    synthetic.save_report(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("data:image/png") == 2
    assert "not valid inference" in page
    (panel,) = synthetic.plot("kind")
    assert [label.get_text() for label in panel.get_xticklabels()] == ["Alpha", r"=<b>\$x\$"]
    assert sum(bar.get_height() for bar in panel.patches) == pytest.approx(100, abs=0.01)
    pyplot.close(panel.figure)


def test_columns_target_and_where_select_the_table(study):
    frame = study.synthesize(columns="MONTHS", target="smokes", where="age < 50", **COST).to_pandas()
    assert list(frame) == ["months", "smokes"]
    assert frame.months.quantile(0.95) < 50 * 12


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": ["note"]}, "'note' cannot be synthesized"),
        ({"target": "agee"}, "declares no column 'agee'"),
        ({"columns": []}, "columns"),
    ],
)
def test_invalid_request_costs_nothing(study, arguments, message):
    spent = study.spent
    with pytest.raises(veilsum.QueryError, match=message):
        study.synthesize(**arguments, **COST)
    assert study.spent == spent


def test_person_contributes_at_most_max_rows_and_the_noise_pays_for_them(tmp_path):
    path = write_study(tmp_path, unit='{ column = "id", max_rows = 2 }', budget="rho = 1e5\ndelta = 1e-6")
    result = veilsum.Study.load(path).synthesize(columns=["kind"], rho=1e4)
    assert result.row_count == 200
    assert "Rows are generated independently" in " ".join(result.caption())
    # The first step has a fifth of ρ, so its σ is 2 / √(2 × 2,000).
    assert "σ 0.0316228 × the L2 bound" in result.mechanism


def test_release_of_all_columns_replays_after_a_new_column_but_not_a_changed_one(tmp_path):
    path = write_study(tmp_path, columns='kind = { values = ["alpha"] }')
    veilsum.Study.load(path).synthesize(**COST, name="rows")
    studies.replace_in_file(path, "[columns]", '[columns]\nsmokes = { type = "bool" }')
    assert veilsum.Study.load(path).synthesize(**COST, name="rows").column_names == ["kind"]
    studies.replace_in_file(path, '["alpha"]', '["alpha", "beta"]')
    with pytest.raises(veilsum.QueryError, match="different declaration of the column 'kind'"):
        veilsum.Study.load(path).synthesize(**COST, name="rows")


def test_declared_release_passes_the_audit_and_plan_reads_its_rows(tmp_path):
    releases = '[releases.rows]\nanalysis = "synthesis"\n[releases.n]\nsql = "SELECT AVG(age) FROM data"'
    columns = (
        'age = { min = 20, max = 100, source = "AGE" }\nsmokes = { type = "bool" }\nnote = { type = "text" }'
    )
    path = write_study(tmp_path, columns=columns, extra=releases, budget="epsilon = 2\ndelta = 1e-6")
    assert veilsum.audit.run(path).passed
    veilsum.Study.load(path).run()["rows"].save(tmp_path / "rows.csv", 321)
    arguments = ["plan", str(path), "--data", str(tmp_path / "rows.csv")]
    assert "321" in CliRunner().invoke(root_app, arguments, catch_exceptions=False).stdout


def test_model_of_too_few_rows_says_that_it_is_noise(study):
    assert "mostly noise" in study.synthesize(columns=["age", "kind"], epsilon=0.001, delta=1e-9).notes[1]


@pytest.mark.parametrize(
    "forge",
    [
        lambda answer: answer["conditionals"].pop(),
        lambda answer: answer["conditionals"][0].update(logits=""),
        lambda answer: answer["conditionals"][0].update(parents=[4]),
        lambda answer: answer["columns"][0]["edges"].__setitem__(0, -5),
        lambda answer: answer["columns"][1]["bins"].__setitem__(0, 9),
        lambda answer: answer["declarations"]["old"].update(sql="read_text('x')"),
        lambda answer: answer["output_names"].append("note"),
    ],
)
def test_forged_answer_is_rejected(study, synthetic, forge):
    answer = study.charges[synthetic.number - 1]["answer"]
    forge(answer)
    with pytest.raises(msgspec.ValidationError):
        registry.decode_answer(json.dumps(answer).encode())


def test_command_releases_once_and_draws_again_for_free(tmp_path):
    path = write_study(tmp_path, sites=3)

    def invoke_command(*arguments):
        arguments = ["synthesize", *map(str, (path, *arguments))]
        return CliRunner().invoke(root_app, arguments, catch_exceptions=False)

    cost = ("--epsilon", 50, "--delta", 1e-9)
    real_rows = path.with_name("s0.csv").read_bytes()
    for output_path in (tmp_path / "rows.txt", tmp_path / "absent" / "rows.csv", path.with_name("s0.csv")):
        with pytest.raises(veilsum.InputError, match=r"must name a \.csv or|part of the study's data"):
            invoke_command(*cost, "--out", output_path)
    assert path.with_name("s0.csv").read_bytes() == real_rows
    assert (
        "SYNTHETIC DATA" in invoke_command(*cost, "--columns", "age,old", "--out", tmp_path / "a.csv").stdout
    )
    invoke_command("--from", 1, "--rows", 7, "--out", tmp_path / "b.parquet")
    assert list(pd.read_csv(tmp_path / "a.csv")) == ["age", "old", "synthetic"]
    assert pd.read_parquet(tmp_path / "b.parquet").shape == (7, 2)
    with pytest.raises(veilsum.InputError, match="Remove the options"):
        invoke_command("--from", 1, *cost)
    assert veilsum.Study.load(path).spent.epsilon == 50


def test_screening_has_room_for_more_groups_than_declared_bins(tmp_path):
    names = [f"x{index}" for index in range(6)]
    rows = dict(zip(names, np.random.default_rng(0).random((len(names), 500)) * 80, strict=True))
    columns = "\n".join(
        f"{name} = {{ bins = {list(range(0, 81, 10))}, min = 0, max = 80 }}" for name in names
    )
    study = studies.load_study(tmp_path, rows=rows, columns=columns, budget="epsilon = 1e6\ndelta = 1e-6")
    assert len(study.synthesize(epsilon=1e6, delta=1e-9).relations) == 15
