"""Tests of the commands that make releases and show the budget."""

import csv
import json
import re

import pytest

from tests import studies
from tests.studies import HUGE_EPSILON, run_command

COUNT_SQL = "SELECT COUNT(*) AS n FROM data"


def test_query_and_budget_output(tmp_path):
    path = studies.write_study(tmp_path, budget="epsilon = 1\ndelta = 1e-7")
    result = json.loads(run_command("query", path, COUNT_SQL, "--epsilon", "0.3", "--format", "json").stdout)
    assert (result["epsilon"], result["delta"], result["interval"]) == (0.3, 0, "noise only")
    assert list(result["rows"][0]) == ["n", "n_low", "n_high"]
    budget = json.loads(run_command("budget", path, "--format", "json").stdout)
    assert budget["total"] == {"epsilon": 1, "delta": 1e-7}
    assert budget["spent"] == {"epsilon": 0.3, "delta": 0}
    assert budget["remaining"] == {"epsilon": 0.7, "delta": 1e-7}
    assert [charge["question"]["sql"] for charge in budget["charges"]] == [COUNT_SQL]
    assert re.search(r"remaining +0.7 +1e-7", run_command("budget", path).stdout)
    assert len(run_command("budget", path, "--format", "csv").stdout.splitlines()) == 5


@pytest.mark.parametrize(
    ("sql", "epsilon", "expected_status"),
    [("SELECT age FROM data", 1, 2), (COUNT_SQL, "nan", 2), (COUNT_SQL, 2, 3)],
)
def test_errors_set_exit_status(tmp_path, sql, epsilon, expected_status):
    process = run_command(
        "query", studies.write_study(tmp_path, budget="epsilon = 1"), sql, "--epsilon", epsilon
    )
    assert (process.returncode, process.stdout, len(process.stderr.splitlines())) == (expected_status, "", 1)


def test_run_output_in_each_format(tmp_path):
    path = studies.write_study(
        tmp_path, sites=3, extra=f'[releases.size]\nsql = "{COUNT_SQL}"\nepsilon = {HUGE_EPSILON}'
    )
    assert re.search(r"size\nn +95% noise interval\n.*\n6 +6 to 6\n", run_command("run", path).stdout)
    assert json.loads(run_command("run", path, "--format", "json").stdout)["releases"]["size"]["replayed"]
    assert run_command("run", path, "--format", "csv").stdout == "release,n,n_low,n_high\nsize,6,6,6\n"
    path.with_name("t.ledger").unlink()
    assert run_command("run", path).returncode == 2


def test_control_characters_markup_and_formulas_are_escaped(tmp_path):
    values = '["=1+1", "[bold]x", "\\u001b[2J\\u009b", "北京"]'
    path = studies.write_study(tmp_path, rows={"k": ["北京"]}, columns=f"k = {{ values = {values} }}")
    outputs = {
        output_format: run_command(
            "query", path, f"{COUNT_SQL} GROUP BY k", "--epsilon", HUGE_EPSILON, "--format", output_format
        ).stdout
        for output_format in ("table", "csv", "json")
    }
    assert not any(control_character in text for text in outputs.values() for control_character in "\x1b\x9b")
    assert "[bold]x" in outputs["table"]
    assert [row["k"] for row in csv.DictReader(outputs["csv"].splitlines())][::3] == ["'=1+1", "北京"]
    assert json.loads(outputs["json"])["rows"][2]["k"] == "\x1b[2J\x9b"
