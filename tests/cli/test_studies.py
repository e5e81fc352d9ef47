"""Tests of the commands `init`, `check`, `plan`, `advise` and `report`."""

import csv
import json

import pytest
from typer.testing import CliRunner

import veilsum
from tests import studies
from veilsum.cli import root_app

MEAN_SQL = "SELECT AVG(age) AS age FROM data"


def invoke_cli(*arguments, stdin=None):
    return CliRunner().invoke(root_app, list(map(str, arguments)), input=stdin, catch_exceptions=False).stdout


def test_init_check_and_query_on_headerless_file(tmp_path):
    (tmp_path / "a.csv").write_text("1,x\n2,y\n")
    init_without_header = studies.run_command("init", "a.csv", cwd=tmp_path)
    assert (init_without_header.returncode, init_without_header.stdout) == (2, "")
    init_process = studies.run_command("init", "a.csv", "--header", "size, kind", cwd=tmp_path)
    path = tmp_path / "study.toml"
    path.write_text(init_process.stdout, encoding="utf-8")
    check_process = studies.run_command("check", path, "--format", "json")
    report = json.loads(check_process.stdout)
    assert (check_process.returncode, report["usable"], report["findings"][0]["count"]) == (0, True, 2)
    assert "NOT private" in check_process.stderr
    assert studies.run_command("query", path, "SELECT COUNT(*) FROM data", "--epsilon", "0.1").returncode == 0


def test_check_reports_every_unreadable_column_and_escapes_cells(tmp_path):
    rows = {"a": ["\x1b[2J"], "b": ["=1+1"]}
    path = studies.write_study(tmp_path, rows=rows, columns="a = {min=0,max=1}\nb = {min=0,max=1}")
    table_process, csv_process = (
        studies.run_command("check", path, "--format", output_format) for output_format in ("table", "csv")
    )
    assert (table_process.returncode, csv_process.returncode) == (2, 2)
    assert "NOT private" in table_process.stdout
    assert "\x1b" not in table_process.stdout + table_process.stderr + csv_process.stdout
    diagnostics = csv.DictReader(csv_process.stdout.splitlines())
    assert [row["subject"] for row in diagnostics if row["kind"] == "unreadable"] == ["a", "b"]


def test_plan_output_in_each_format(tmp_path):
    extra = f'[releases."=1+1\\u001b[2J"]\nsql = "{MEAN_SQL}"\nepsilon = 1'
    path = studies.write_study(tmp_path, sites=3, budget="epsilon = 1", extra=extra)
    output = invoke_cli(
        "plan", path, "--rows", 500, "--target", "age=0.05", "--plot", tmp_path / "errors.png"
    )
    assert all(
        phrase in output for phrase in ("[4] The machine's operator", "◀ this study", "For an MAE of 0.05")
    )
    assert "\x1b" not in output
    assert max(map(len, output.splitlines())) <= 100
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    document = json.loads(
        invoke_cli("plan", path, "--sql", MEAN_SQL, "--epsilon", 0.5, "--trust", "local", "--format", "json")
    )
    assert (document["planned"]["epsilon"], document["threat_model"]["defences"][0]["trust"]) == (
        0.5,
        "local",
    )
    rows = list(csv.DictReader(invoke_cli("plan", path, "--rows", 500, "--format", "csv").splitlines()))
    assert [row["release"][:5] for row in rows] == ["'=1+1"] * 5
    assert not list(path.parent.glob("*.ledger*"))


def test_advise_prompts_for_missing_options():
    options = ["--protect", "both", "--parties", "5", "--error", "low", "--basics", "yes", "--vendor", "no"]
    output = invoke_cli("advise", *options, "--provable", "yes")
    assert output.splitlines()[-5:-3] == ["[trust]", 'model = "distributed"']
    assert (
        invoke_cli("advise", stdin="both\n5\nlow\ny\nN\nyes\n")
        == invoke_cli("advise", *options, stdin="y\n")
        == output
    )
    assert (
        json.loads(invoke_cli("advise", *options, "--format", "json", stdin="y\n"))["model"] == "distributed"
    )
    for stdin, phrase in (("", "--provable"), ("perhaps\n", "yes or no")):
        with pytest.raises(veilsum.InputError, match=phrase):
            invoke_cli("advise", *options, stdin=stdin)


def test_report_shows_trust_model_of_each_release(tmp_path):
    path = studies.write_study(tmp_path, sites=3)
    invoke_cli("query", path, MEAN_SQL, "--epsilon", 1, "--trust", "local")
    invoke_cli("find", path, "range", "age", "--epsilon", 1, "--trust", "local")
    document = json.loads(invoke_cli("report", path, "--format", "json"))
    assert [charge["trust"] for charge in document["ledger"]] == ["local", "local"]
    assert [defence["trust"] for defence in document["threat_model"]["defences"]] == ["local"]
    assert invoke_cli("report", path, "--out", tmp_path / "page.html", "--purpose", "To see") == ""
    assert "To see" in (tmp_path / "page.html").read_text(encoding="utf-8")
