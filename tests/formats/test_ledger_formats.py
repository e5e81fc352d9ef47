"""A ledger in format 1 is migrated whole or not at all, and a stored ledger in format 2 still opens."""

import contextlib
import shutil
import sqlite3
from decimal import Decimal
from pathlib import Path

import pytest

import veilsum
from veilsum.analyses import registry
from veilsum.ledger import Ledger, maintenance, rows

PEOPLE = {"id": [1], "city": ["a"], "seen": ["2024-01-01"]}


def copy_format(version, tmp_path):
    return shutil.copytree(Path(__file__).with_name(str(version)), tmp_path / "stored")


def read_charges(path):
    with contextlib.closing(sqlite3.connect(path)) as connection:
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        return version, connection.execute("SELECT * FROM charges").fetchall()


def test_reading_leaves_format_1_unchanged(tmp_path):
    directory = copy_format(1, tmp_path)
    content = (directory / "t.ledger").read_bytes()
    veilsum.Study.load(directory / "study.toml").run()
    assert (directory / "t.ledger").read_bytes() == content


@pytest.mark.parametrize("name", ["t.ledger", "t.s0.ledger", "people.ledger"])
def test_migration_keeps_every_row(tmp_path, name):
    path = copy_format(1, tmp_path) / name
    _, charges = read_charges(path)
    rows.migrate_file(path)
    assert read_charges(path) == (2, charges)
    assert maintenance.verify_ledger(path).charge_count == len(charges)
    assert not list(path.parent.glob("*-format1"))


@pytest.mark.parametrize(("failing_call", "expected_version"), [(1, 1), (2, 2)])
def test_interrupted_migration_keeps_old_file(tmp_path, monkeypatch, failing_call, expected_version):
    directory = copy_format(1, tmp_path)
    path = directory / "people.ledger"
    _, charges = read_charges(path)
    damages = iter([None] * (failing_call - 1) + ["a fault"])
    with (
        monkeypatch.context() as patch,
        pytest.raises(veilsum.LedgerError, match="cannot be migrated: a fault"),
    ):
        patch.setattr(rows, "find_damage", lambda _: next(damages))
        veilsum.Study.load(directory / "people.toml", PEOPLE).count(rho=0.1)
    assert read_charges(path) == (expected_version, charges)
    assert read_charges(directory / "people.ledger-format1") == (1, charges)
    veilsum.Study.load(directory / "people.toml", PEOPLE).count(rho=0.1)
    assert veilsum.Study.load(directory / "people.toml").spent.rho == Decimal("0.2")
    assert not (directory / "people.ledger-format1").exists()


def test_reset_resolves_a_failed_migration(tmp_path):
    directory = copy_format(1, tmp_path)
    with contextlib.closing(sqlite3.connect(directory / "people.ledger")) as connection, connection:
        connection.execute("UPDATE charges SET number = number + 100")
    study = veilsum.Study.load(directory / "people.toml", PEOPLE)
    with pytest.raises(veilsum.LedgerError, match="cannot be migrated"):
        study.count(rho=0.1)
    maintenance.reset_ledger(
        Ledger.from_config(registry.load_study_config(directory / "people.toml")).record, ""
    )
    study.count(rho=0.1)
    assert len(list(directory.glob("people.ledger-reset-*"))) == 2


def test_restored_format_1_file_is_behind_its_migration(tmp_path):
    directory = copy_format(1, tmp_path)
    content = (directory / "people.ledger").read_bytes()
    veilsum.Study.load(directory / "people.toml", PEOPLE).count(rho=0.1)
    (directory / "people.ledger").write_bytes(content)
    with pytest.raises(veilsum.LedgerError, match="is behind"):
        veilsum.Study.load(directory / "people.toml", PEOPLE).count(rho=0.1)


def test_deployment_serves_no_answer_of_a_dry_run_in_format_1(tmp_path):
    directory = copy_format(1, tmp_path)
    config = registry.load_study_config(directory / "deployment.toml")
    assert Ledger.from_config(config).list_entries() == []

    # The two shared the file: its charges all count, but only the deployment's answers are served.
    with contextlib.closing(sqlite3.connect(directory / "t.ledger")) as connection, connection:
        connection.execute("UPDATE charges SET order_id = ? WHERE number = 1", ("0" * 32,))
    policy = Ledger.from_config(registry.load_study_config(directory / "study.toml")).policy
    ledger = Ledger.from_config(config).__replace__(policy=policy)
    first, second, *_ = ledger.list_entries()
    assert ledger.get_answered_entry(first.charge.name) == first
    assert ledger.get_answered_entry(second.charge.name) is None


def test_format_2_opens_whole(tmp_path):
    directory = copy_format(2, tmp_path)
    summary = maintenance.verify_ledger(directory / "t.ledger")
    assert (summary.format_version, summary.spent.epsilon, summary.unfinished_numbers) == (
        2,
        Decimal("1000.5"),
        [3],
    )
    assert [event.kind for event in summary.events] == ["reset"]
    result = veilsum.Study.load(directory / "study.toml").run()["size"]
    assert (result.replayed, result.rows[0]["n"]) == (True, 3)
    ledger = Ledger.from_config(registry.load_study_config(directory / "study.toml"))
    (entry,) = ledger.list_unfinished_entries()
    with ledger.open_journal(entry.release_id) as journal:
        assert journal.id == entry.journal_id
        assert journal.read_value("step 0")
