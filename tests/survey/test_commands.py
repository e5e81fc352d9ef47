"""The `veilsum survey` commands."""

import json
import re
import shlex

import polars as pl
import pytest
from typer.testing import CliRunner

from veilsum.cli.survey import app
from veilsum.errors import BudgetExceeded, DataError, InputError


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pets.toml").write_text('name = "pets"\nvalues = ["cat", "=dog\\u001b"]\nepsilon = 50\n')
    (tmp_path / "pets.csv").write_text("Age,Pet\n" + "30,Cat\n" * 3 + "50,=dog\x1b\n")
    return tmp_path


def run_survey_command(command_line):
    result = CliRunner().invoke(app, shlex.split(command_line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def read_counts(command_line):
    return [
        round(row["count"]) for row in json.loads(run_survey_command(f"{command_line} --format json"))["rows"]
    ]


def test_local_survey_in_each_output_format(directory):
    run_survey_command("randomize pets.toml pets.csv --column pet --out reports")
    assert read_counts("estimate pets.toml reports reports") == [3, 1]
    output = run_survey_command("estimate pets.toml reports pets.csv --consistent")
    assert "1 malformed" in output
    assert "\x1b" not in output
    assert "\n'=dog" in run_survey_command("estimate pets.toml reports --format csv")


def test_mean_from_file_and_device(directory):
    (directory / "age.toml").write_text('name = "age"\nbounds = [0, 100]\nepsilon = 50\n')
    run_survey_command("randomize age.toml pets.csv --column age --out reports")
    run_survey_command("randomize age.toml --answer 35 --ledger ledger --budget 50 --out mine")
    estimate = json.loads(run_survey_command("estimate age.toml reports mine --format json"))
    assert estimate["rows"][0]["mean"] == pytest.approx(35, abs=1)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (
            "\ufeffsep=;\r\nTitle;\r\nid;Pet\r\n1; CAFÉ\r\n2;NA\r\n3;\r\n4;2.0\r\n;\r\n".encode(),
            "--column pet",
        ),
        ("id\tpet\n1\tcafé\n2\tna\n3\tfox\n4\t2\n".encode("utf-16"), "--column pet --encoding utf-16"),
        ('pet\ncafé\nNA\n""\n2\n'.encode("cp1252"), "--encoding cp1252"),
        (None, ""),
    ],
    ids=["semicolons", "utf-16", "cp1252", "parquet"],
)
def test_answer_file_formats(directory, content, options):
    (directory / "s.toml").write_bytes('values = ["Café", "NA", 2]\nother = true\nepsilon = 50\n'.encode())
    if content:
        (directory / "answers").write_bytes(content)
    else:
        pl.DataFrame({"pet": ["café", "NA", None, "2"]}).write_parquet(directory / "answers")
    run_survey_command(f"randomize s.toml answers {options} --out new/reports")
    assert read_counts("estimate s.toml new") == [1, 1, 1, 1]


def test_decimal_comma_requires_option(directory):
    (directory / "s.toml").write_text("bounds = [0, 10]\nepsilon = 50\n")
    (directory / "a.csv").write_text("id;x\n1;2,5\n")
    with pytest.raises(InputError, match="use --decimal"):
        run_survey_command("randomize s.toml a.csv --column x --out reports")
    run_survey_command("randomize s.toml a.csv --column x --decimal , --out reports")
    estimate = json.loads(run_survey_command("estimate s.toml reports --format json"))
    assert estimate["rows"][0]["mean"] == pytest.approx(2.5, abs=0.1)


def test_shuffled_survey_with_separate_roles(directory):
    key_lines = "".join(
        f'{role} = "{run_survey_command(f"keygen {role}.key").strip()}"\n'
        for role in ("shuffler", "analyser")
    )
    (directory / "draft.toml").write_text(
        (directory / "pets.toml").read_text() + f"devices = 3\ndelta = 1e-6\n{key_lines}"
    )
    assert "3 honest devices" in run_survey_command("plan draft.toml --out survey.toml")
    (directory / "inbox").mkdir()
    for device in "abc":
        with pytest.raises(InputError, match="valid reports"):
            run_survey_command("shuffle survey.toml inbox --key shuffler.key --out batch")
        run_survey_command(
            f"randomize survey.toml --answer cat --ledger {device}.ledger --budget 50 --out inbox/{device}"
        )
    run_survey_command("randomize survey.toml --answer cat --ledger a.ledger --budget 50 --out inbox/again")
    run_survey_command("shuffle survey.toml inbox --key shuffler.key --out batch")
    assert read_counts("estimate survey.toml batch --key analyser.key") == [3, 0]
    with pytest.raises(BudgetExceeded):
        run_survey_command("randomize pets.toml --answer cat --ledger a.ledger --budget 50 --out more")


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("randomize pets.toml --answer cat --out out", "--ledger"),
        ("randomize pets.toml pets.csv --out out", "--column"),
        ("randomize pets.toml pets.csv --column pets --out out", "Did you mean 'Pet'"),
        ("randomize pets.toml pets.csv --column age --out out", "Answer 1"),
        ("randomize pets.toml pets.csv --column pet --out pets.csv", "new file"),
        ("randomize pets.toml none.csv --out out", "no such file. Check its path"),
        ("randomize pets.toml headerless.csv --out out", "not a header"),
        ("randomize pets.toml --answer fish --ledger ledger --budget 50 --out out", "not among"),
        ("randomize dry_run.toml pets.csv --column pet --out out", "must be encrypted"),
        ("estimate pets.toml nothing", "cannot be read"),
        ("estimate none.toml pets.csv", "cannot be opened"),
    ],
)
def test_invalid_input_is_explained_and_leaves_no_output_file(directory, command_line, expected_message):
    (directory / "dry_run.toml").write_text(
        (directory / "pets.toml").read_text() + "devices = 3\ndelta = 1e-6\n"
    )
    (directory / "headerless.csv").write_text("cat\ncat\n")
    with pytest.raises(InputError, match=expected_message):
        run_survey_command(command_line)
    assert not (directory / "out").exists()


def test_ambiguous_quoting_error_names_command_line_options(directory):
    (directory / "notes.csv").write_text('Pet,Note\ncat,"tall\ncat,none\ncat,5 ft 11"\n')
    command = "randomize pets.toml notes.csv --column pet --out reports"
    with pytest.raises(InputError, match="Use --quoting for one row, or --no-quoting for separate rows"):
        run_survey_command(command)
    run_survey_command(f"{command} --no-quoting")
    assert read_counts("estimate pets.toml reports") == [3, 0]


@pytest.mark.parametrize(
    ("content", "expected_options"),
    [
        ("age,pet\n30,cat\n40,cat\nTotal,\n", "--skip-footer 1"),
        ("age,pet\nyears,\n30,cat\n40,cat\n", "--skip-after-header 1"),
        ('age,pet\n30,cat\n"* the ""new"" wave",\n40,cat\n', """--skip-rows '* the "new" wave'"""),
        ("age,pet\n1,30,cat\n2,40,cat\n", "--row-names"),
        ("age,pet\n30,cat\n40,cat,\n", "--trailing-delimiters"),
    ],
)
def test_option_named_in_the_error_loads_the_answers(directory, content, expected_options):
    (directory / "pets.csv").write_text(content)
    command_line = "randomize pets.toml pets.csv --column pet --out reports"
    with pytest.raises(DataError, match=re.escape(f"use {expected_options}")) as raised:
        run_survey_command(command_line)
    assert "[read]" not in str(raised.value)
    run_survey_command(f"{command_line} {expected_options}")
    assert read_counts("estimate pets.toml reports") == [2, 0]


@pytest.mark.parametrize(
    ("content", "advice", "options"),
    [
        ("name,pet\nAnn,cat\nSubtotal,cat\n", "use --keep-rows subtotal", "--keep-rows subtotal"),
        ("30:cat\n40:cat\n", "use --header or --delimiter", "--header age,pet --delimiter :"),
        ("pet,pet\ncat,a\ncat,b\n", "names in --header, and set --skip", "--header pet,other --skip 1"),
        ('note,pet\n"a,cat\nb,cat\n', "never closed. If .* use --no-quoting", "--no-quoting"),
    ],
)
def test_layout_options_load_the_answers(directory, content, advice, options):
    (directory / "pets.csv").write_text(content)
    command_line = "randomize pets.toml pets.csv --column pet --out reports"
    with pytest.raises(DataError, match=advice):
        run_survey_command(command_line)
    run_survey_command(f"{command_line} {options}")
    assert read_counts("estimate pets.toml reports") == [2, 0]
