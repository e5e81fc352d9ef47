"""Verifying, backing up, recovering and resetting a ledger file. None of these reads any data."""

import contextlib
import datetime
import shutil
import sqlite3
from pathlib import Path
from typing import NamedTuple

from veilsum.accounting import PrivacyCost
from veilsum.errors import InputError, LedgerError
from veilsum.ledger import journal, rows, storage
from veilsum.ledger.ledger import list_journal_paths
from veilsum.ledger.record import SpendingRecord, open_ledger


class LedgerSummary(NamedTuple):
    """The state of a ledger that verified."""

    path: Path
    format_version: int | None  # None if the ledger was never written
    charge_count: int
    spent: PrivacyCost
    unfinished_numbers: list[int]
    events: list[rows.Event]


def verify_ledger(path: Path, record: SpendingRecord | None = None) -> LedgerSummary:
    """Raise LedgerError if the ledger at `path` is damaged, or is a copy or behind according to `record`.

    A ledger that verifies is entered in `record`, so that its loss is noticed from then on. That needs format 2.
    """
    summary = _summarize_ledger(path)
    if record is None:
        return summary
    if not summary.charge_count:
        with record.open_for_reading() as record_connection, open_ledger(path) as connection:
            record.check_position(record_connection, connection)
        return summary
    with record.open_for_writing() as record_connection:
        with open_ledger(path) as connection:
            record.check_position(record_connection, connection)
        rows.migrate_file(path)
        with open_ledger(path) as connection:
            assert connection is not None
            record.update(record_connection, connection, with_sources=True)
    return _summarize_ledger(path)


def back_up_ledger(path: Path, output_directory: Path) -> Path:
    """Copy the ledger at `path` into `output_directory`, even while a release runs. Return the verified copy."""
    destination = output_directory / path.name
    if destination.exists():
        raise InputError(
            f"{destination} exists, and a backup is never overwritten. Choose another directory."
        )
    _summarize_ledger(path)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The directory {output_directory} cannot be created: {error.strerror}.") from None
    partial_path = destination.with_name(f"{destination.name}-partial")
    try:
        storage.copy_database(path, partial_path)
        _summarize_ledger(partial_path)
        partial_path.replace(destination)
    finally:
        partial_path.unlink(missing_ok=True)
    return destination


def back_up_directory(directory: Path, output_directory: Path) -> None:
    """Copy `directory`, which holds files that stored answers refer to, into `output_directory` if it exists."""
    if directory.is_dir():
        try:
            shutil.copytree(directory, output_directory / directory.name, dirs_exist_ok=True)
        except OSError as error:
            raise InputError(f"{directory} cannot be copied to {output_directory}: {error}.") from None


def recover_ledger(record: SpendingRecord) -> int:
    """Restore the charges and answers that the ledger lacks from `record`, and return their number.

    A damaged file is renamed and kept. A copy becomes the one that may be charged. No charge is ever removed.
    """
    path = record.ledger_path
    with record.open_for_writing() as record_connection:
        is_recorded = bool(record.list_replaced_ledgers(record_connection, None))
        if damage := find_file_damage(path):
            if not is_recorded:
                raise LedgerError(
                    f"The ledger {path} is damaged ({damage}), and the spending record in {record.directory} does not "
                    "know it. Restore it from a backup, and then run this command again."
                )
            archive_ledger(path, "damaged")
        if not (is_recorded or path.exists()):
            return 0
        rows.migrate_file(path)
        with storage.open_for_writing(path) as connection:
            rows.prepare_for_writing(connection, path.name)
            restored_count = record.restore_ledger(record_connection, connection)
            if restored_count:
                rows.append_event(
                    connection, "recovery", f"Recovered {restored_count} entries from the spending record."
                )
    return restored_count


def reset_ledger(record: SpendingRecord, reason: str) -> Path | None:
    """Start an empty ledger that disregards all earlier spending. Return the new name of the old file, if any.

    The reset is written to the new ledger and to `record`, and every later guarantee mentions it.
    """
    path = record.ledger_path
    with record.open_for_writing() as record_connection:
        costs = record.retire_ledgers(record_connection)
        events: list[rows.Event] = []
        with contextlib.suppress(storage.DamagedDatabaseError), open_ledger(path) as connection:
            events = [event for event in rows.list_events(connection) if event.kind == "reset"]
            costs = costs or [rows.read_totals(connection).spent]
        archive_path = archive_ledger(path, "reset") if path.exists() else None
        for journal_path in list_journal_paths(path).values():
            journal.delete_journal_files(journal_path)
        spent = sum(costs, PrivacyCost())
        description = f"Reset after spending {spent}. {reason}".strip()
        with storage.open_for_writing(path) as connection:
            rows.prepare_for_writing(connection, path.name)
            connection.executemany("INSERT INTO events VALUES (?, ?, ?)", events)
            rows.append_event(connection, "reset", description)
            record.record_reset(record_connection, connection, description)
    return archive_path


def find_file_damage(path: Path) -> str | None:
    """Return a description of what is wrong with the content of the ledger at `path`, or None."""
    try:
        with open_ledger(path) as connection:
            return rows.find_damage(connection) if connection else None
    except storage.DamagedDatabaseError:
        return "it is not a readable database"


def archive_ledger(path: Path, cause: str) -> Path:
    """Rename the ledger at `path` to a name with `cause` and the time, and return that."""
    archive_path = path.with_name(
        f"{path.name}-{cause}-{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%fZ}"
    )
    try:
        path.rename(archive_path)
        # SQLite would apply the rollback journal to a new file, and `migrate_file` would compare it with the old copy.
        for suffix in ("-journal", rows.FORMAT_1_SUFFIX):
            with contextlib.suppress(FileNotFoundError):
                Path(f"{path}{suffix}").replace(f"{archive_path}{suffix}")
    except OSError as error:
        raise LedgerError(f"The ledger {path} cannot be renamed: {error.strerror}.") from None
    return archive_path


def _summarize_ledger(path: Path) -> LedgerSummary:
    with open_ledger(path) as connection:
        if connection is None:
            return LedgerSummary(path, None, 0, PrivacyCost(), [], [])
        if damage := rows.find_damage(connection):
            raise sqlite3.DatabaseError(damage)  # `open_ledger` adds the path and the advice
        (charge_count,) = connection.execute("SELECT count(*) FROM charges").fetchone()
        unfinished_rows = rows.select_rows(connection, "status = 'open' ORDER BY number")
        return LedgerSummary(
            path,
            storage.read_format_version(connection),
            charge_count,
            rows.read_totals(connection).spent,
            [row.number for row in unfinished_rows],
            rows.list_events(connection),
        )
