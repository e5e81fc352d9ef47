"""Losing, copying or renaming files ends in a refusal whose command resolves it, and never in a fresh budget."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sqlite3
from decimal import Decimal

import pytest
from typer.testing import CliRunner

from tests import deployments, studies
from veilsum import BudgetExceeded, InputError, LedgerError, Study
from veilsum.analyses import registry
from veilsum.cli import ledger as ledger_commands
from veilsum.ledger import Ledger, record
from veilsum.protocol.executor import build_charge

FRAME_STUDY = {
    "name": "t",
    "unit": "row",
    "budget": {"epsilon": 1},
    "columns": {"age": {"min": 0, "max": 200}},
}


def run_ledger_command(*arguments):
    return CliRunner().invoke(ledger_commands.app, list(map(str, arguments)), catch_exceptions=False).stdout


def get_refusal(path, pattern, data=None):
    with pytest.raises(LedgerError, match=pattern) as error_info:
        Study.load(path, data).count(epsilon=0.1)
    return str(error_info.value)


def run_suggested_command(message, action):
    """Run the `veilsum ledger action` command that `message` quotes."""
    return run_ledger_command(*shlex.split(re.search(rf"veilsum ledger ({action} [^`]*)`", message)[1]))


def write_spent_study(directory, **options):
    """Write a study with a budget of 1, and spend 0.2 and then 0.6. Return it and the ledgers between the two."""
    path = studies.write_study(directory, budget="epsilon = 1", **options)
    Study.load(path).count(epsilon=0.2, name="first")
    backups = {ledger_path: ledger_path.read_bytes() for ledger_path in path.parent.glob("*.ledger")}
    Study.load(path).count(epsilon=0.6, name="second")
    return path, backups


def assert_spending_continues(path):
    study = Study.load(path)
    assert study.count(epsilon=0.6, name="second").replayed
    with pytest.raises(BudgetExceeded):
        study.count(epsilon=0.3)
    study.count(epsilon=0.2)
    assert "verified. 3 charges; ε = 1 spent" in run_ledger_command("verify", path)


def execute_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


LEDGER_FAULTS = {
    "deleted": lambda path, _: path.unlink(),
    "emptied": lambda path, _: path.write_bytes(b""),
    "truncated": lambda path, _: os.truncate(path, 5000),
    "restored": lambda path, backup: path.write_bytes(backup),
    "last row deleted": lambda path, _: execute_sql(path, "DELETE FROM charges WHERE number = 2"),
    "all rows deleted": lambda path, _: execute_sql(path, "DELETE FROM charges"),
}


@pytest.mark.parametrize(
    ("fault", "sites", "pattern"),
    [
        *((fault, 0, "t.ledger") for fault in LEDGER_FAULTS),
        ("deleted", 2, "*.ledger"),
        ("restored", 2, "t.s1.ledger"),
    ],
)
def test_lost_spending_is_refused_and_recovered(tmp_path, fault, sites, pattern):
    path, backups = write_spent_study(tmp_path, sites=sites, trust="colluders = 0")
    for ledger_path in list(path.parent.glob(pattern)):
        LEDGER_FAULTS[fault](ledger_path, backups[ledger_path])
    message = get_refusal(path, "veilsum ledger recover")
    with pytest.raises(LedgerError):
        run_ledger_command("verify", path)
    run_ledger_command("recover", path) if fault == "truncated" else run_suggested_command(message, "recover")
    assert_spending_continues(path)


def test_missing_ledger_shows_no_fresh_budget_and_keeps_its_policy(tmp_path):
    path, _ = write_spent_study(tmp_path)
    path.with_name("t.ledger").unlink()
    with pytest.raises(LedgerError, match=r"is missing, but it had spent ε = 0\.8"):
        _ = Study.load(path).remaining
    assert not path.with_name("t.ledger").exists()
    studies.replace_in_file(path, "epsilon = 1\n", "epsilon = 9\n")
    with pytest.raises(LedgerError, match="budget grew"):
        run_ledger_command("recover", path)


def test_copied_ledger_is_refused_until_it_takes_over(tmp_path):
    path, _ = write_spent_study(tmp_path)
    copy_path = shutil.copytree(path.parent, tmp_path / "copy") / path.name
    assert Study.load(copy_path).count(epsilon=0.2, name="first").replayed
    run_suggested_command(get_refusal(copy_path, "is a copy of"), "recover")
    assert_spending_continues(copy_path)
    get_refusal(path, "is a copy of")


@pytest.mark.parametrize("data", ["same path", "symbolic link", "hard link", "copy"])
def test_copied_study_file_is_refused(tmp_path, data):
    path, _ = write_spent_study(tmp_path)
    copy_path = tmp_path / "study.toml"
    shutil.copy(path, copy_path)
    data_path = path.with_name("data.csv")
    if data == "same path":
        studies.replace_in_file(copy_path, '"data.csv"', json.dumps(str(data_path)))
    else:
        {"symbolic link": os.symlink, "hard link": os.link, "copy": shutil.copy2}[data](
            data_path, tmp_path / "data.csv"
        )
    get_refusal(copy_path, r"already has ε = 0\.8 spent under the study 't'")


@pytest.mark.parametrize("data", [None, studies.ROWS], ids=["file", "frame"])
def test_changed_case_of_name_is_refused(tmp_path, data):
    path = studies.write_study(tmp_path, budget="epsilon = 1")
    Study.load(path, data).count(epsilon=1)
    studies.replace_in_file(path, 'name = "t"', 'name = "T"')
    with pytest.raises((LedgerError, BudgetExceeded)):  # the latter where the file system ignores case
        Study.load(path, data).count(epsilon=0.1)


def test_new_export_of_the_data_is_the_same_data(tmp_path):
    path, _ = write_spent_study(tmp_path)
    studies.write_csv(tmp_path / "export.csv", {name: cells * 2 for name, cells in studies.ROWS.items()})
    (tmp_path / "export.csv").replace(path.with_name("data.csv"))
    path.with_name("t.ledger").unlink()
    get_refusal(path, "is missing")
    studies.replace_in_file(path, 'name = "t"', 'name = "next"')
    get_refusal(path, "already has")


@pytest.mark.parametrize("location", ["study file", "data argument"])
def test_record_covers_every_private_table(tmp_path, location):
    visits_path = tmp_path / "visits.csv"
    studies.write_csv(visits_path, {"person": [1], "age": [50]})
    visits = {"foreign_key": {"person": "people.id"}, "columns": FRAME_STUDY["columns"]}
    data = {"people": {"id": [1]}}
    if location == "study file":
        visits["data"] = str(visits_path)
    else:
        data["visits"] = visits_path
    config = {
        "name": "joined",
        "unit": {"table": "people", "column": "id", "max_rows": 1},
        "budget": {"epsilon": 1},
        "tables": {"people": {"columns": {"id": {"type": "number"}}}, "visits": visits},
    }
    Study.from_dict(config, data, directory=tmp_path).count(epsilon=1)
    with pytest.raises(LedgerError, match="spent under the study 'joined'"):
        Study.from_dict(FRAME_STUDY, visits_path, directory=tmp_path).count(epsilon=1)
    # With no data argument, the main table is a file too.
    studies.write_csv(tmp_path / "people.csv", {"id": [1]})
    config["tables"]["people"]["data"] = str(tmp_path / "people.csv")
    visits["data"] = str(visits_path)
    with pytest.raises(LedgerError, match="spent under the study 'joined'"):
        Study.from_dict(config | {"name": "other"}, directory=tmp_path).count(epsilon=1)


def test_previous_studies_add_to_the_guarantee(tmp_path):
    path, _ = write_spent_study(tmp_path)
    studies.replace_in_file(path, 'name = "t"', 'name = "main"')
    message = get_refusal(path, "already has")
    setting = re.search(r"previous_studies = \[.*?\]", message)[0]
    studies.replace_in_file(path, 'name = "main"', f'name = "main"\n{setting}')
    study = Study.load(path)
    assert "'t' (ε = 0.8), the lifetime guarantee is ε = 1.8." in study.count(epsilon=1).guarantee
    studies.replace_in_file(path, 'name = "main"', 'name = "third"')
    get_refusal(path, re.escape('previous_studies = ["t", "main"]'))


def test_moved_study_is_followed(tmp_path):
    path, _ = write_spent_study(tmp_path)
    moved_path = path.parent.rename(tmp_path / "moved") / path.name
    assert_spending_continues(moved_path)
    studies.write_study(tmp_path).parent.rename(path.parent)
    Study.load(path).count(epsilon=1)  # new files at the old paths are other data
    moved_path.with_name("t.ledger").unlink()
    get_refusal(moved_path, "is missing")


@pytest.mark.parametrize("sites", [0, 3])
def test_starting_over_with_new_files_needs_nothing(tmp_path, sites):
    path, _ = write_spent_study(tmp_path, sites=sites)
    Study.load(studies.write_study(tmp_path, budget="epsilon = 1", sites=sites)).count(epsilon=1)
    contents = {
        file_path: file_path.read_bytes()
        for file_path in path.parent.glob("*")
        if "ledger" not in file_path.name
    }
    for file_path in list(path.parent.iterdir()):
        file_path.unlink()
    for file_path, content in contents.items():
        file_path.write_bytes(content)
    Study.load(path).count(epsilon=1)


def test_reset_starts_again_and_is_recorded(tmp_path):
    path, _ = write_spent_study(tmp_path, sites=3)
    assert "t.s2.ledger: reset" in run_ledger_command("reset", path, "--why", "Synthetic rows")
    assert "The ledger was reset on" in Study.load(path).count(epsilon=1, name="second").guarantee
    assert "Reset after spending ε = 0.8. Synthetic rows" in run_ledger_command("verify", path)
    assert len(list(path.parent.glob("*.ledger-reset-*"))) == 4

    studies.replace_in_file(path, 'name = "t"', 'name = "other"')
    run_suggested_command(get_refusal(path, "already has"), "reset")
    Study.load(path).count(epsilon=1)


@pytest.mark.parametrize(("action", "remaining"), [("recover", "0.25"), ("reset", "1")])
def test_study_with_no_file_is_named_by_its_ledger(tmp_path, action, remaining):
    Study.from_dict(FRAME_STUDY, studies.ROWS, directory=tmp_path).count(epsilon=0.75)
    (tmp_path / "t.ledger").unlink()
    study = Study.from_dict(FRAME_STUDY, studies.ROWS, directory=tmp_path)
    with pytest.raises(LedgerError, match="is missing") as error_info:
        study.count(epsilon=0.1)
    run_suggested_command(str(error_info.value), action)
    assert study.remaining.epsilon == Decimal(remaining)


def test_backup_is_verified_and_never_overwritten(tmp_path):
    path, _ = write_spent_study(tmp_path)
    path.with_name("t.weights").mkdir()
    run_ledger_command("backup", path, "--out", tmp_path / "backup")
    assert sorted(file_path.name for file_path in (tmp_path / "backup").iterdir()) == [
        "t.ledger",
        "t.weights",
    ]
    with pytest.raises(InputError, match="never overwritten"):
        run_ledger_command("backup", path, "--out", tmp_path / "backup")
    shutil.copy(tmp_path / "backup/t.ledger", path.parent)
    assert_spending_continues(path)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE charges SET charge = replace(charge, '0.2', '0.1')", "not the sum"),
        ("UPDATE charges SET date = '2020-01-01T00:00:00Z' WHERE number = 1", "charge 1 does not match"),
        ("UPDATE charges SET answer = '{}' WHERE number = 2", "answer of charge 2"),
        ("DELETE FROM charges WHERE number = 1", "charge 1 is missing"),
    ],
)
def test_verify_finds_altered_rows_and_recover_repairs_them(tmp_path, statement, message):
    path, _ = write_spent_study(tmp_path)
    execute_sql(path.with_name("t.ledger"), statement)
    with pytest.raises(LedgerError, match=message):
        run_ledger_command("verify", path)
    run_ledger_command("recover", path)
    assert_spending_continues(path)


def test_dry_run_and_deployment_never_share_a_ledger(tmp_path):
    path = deployments.write_deployment(tmp_path, budget="epsilon = 1")
    dry_run_path = path.with_name("dry.toml")
    dry_run_path.write_text(path.read_text().partition("[coordinator]")[0])
    Study.load(dry_run_path, {f"s{index}": path.with_name(f"s{index}.csv") for index in range(3)}).count(
        epsilon=1, name="n"
    )
    config = registry.load_study_config(path)
    for site_name in (None, "s0"):
        ledger = Ledger.from_config(config, site_name)
        assert (ledger.get_answered_entry("n"), ledger.get_spent().epsilon) == (None, 0)

    def open_site_ledger(file_name):
        source = config.sites[0].source.__replace__(path=path.with_name(file_name))
        return Ledger.from_config(config, "s0", [source])

    with pytest.raises(LedgerError, match="spent under the dry run"):
        open_site_ledger("s0.csv").check_writable()
    release = registry.build_release(None, {"sql": deployments.COUNT_SQL, "epsilon": 0.5})
    open_site_ledger("real.csv").add_charge(
        build_charge(config, release, registry.plan_release(config, release.request)[0])
    )
    assert Ledger.from_config(config, "s0").get_spent().epsilon == Decimal("0.5")
    assert Ledger.from_config(registry.load_study_config(dry_run_path), "s0").get_spent().epsilon == 1


def test_unusable_state_directory_is_refused_without_a_charge(tmp_path, monkeypatch):
    path = studies.write_study(tmp_path)
    monkeypatch.setenv("VEILSUM_STATE_DIR", str(path / "below a file"))
    get_refusal(path, "spending record.*VEILSUM_STATE_DIR")
    assert Study.load(path).charges == []


def test_user_with_no_home_keeps_the_record_beside_the_study(tmp_path, monkeypatch):
    """This is the case of the systemd unit, whose only writable directory is the study's."""
    monkeypatch.delenv("VEILSUM_STATE_DIR")
    (tmp_path / "file").touch()
    monkeypatch.setattr(record.platformdirs, "user_state_path", lambda *_, **__: tmp_path / "file/home/state")
    path, _ = write_spent_study(tmp_path)
    path.with_name("t.ledger").unlink()
    get_refusal(path, r"VEILSUM_STATE_DIR=\S+\.veilsum-state veilsum ledger recover")
