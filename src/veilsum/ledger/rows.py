"""Ledger format 2: its rows, their hash chain, and the migration from format 1. docs/ledger.md specifies it.

Format 2 adds tables to format 1 and leaves the rows of `charges` unchanged. A device's ledger stays in format 1.
"""

import contextlib
import datetime
import decimal
import hashlib
import secrets
import sqlite3
from decimal import Decimal
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from veilsum.accounting import PrivacyCost
from veilsum.config.identity import compute_digest
from veilsum.errors import LedgerError
from veilsum.ledger import storage

ROUND_UP = decimal.Context(prec=200, rounding=decimal.ROUND_CEILING)

FORMAT_1_SUFFIX = "-format1"

# "local" is a single table or a dry run.
Mode = Literal["local", "deployment"]
Status = Literal["open", "answered", "abandoned"]

_TABLES = (
    """TABLE releases (
        number INTEGER PRIMARY KEY,
        release_id TEXT NOT NULL UNIQUE,
        fingerprint TEXT,
        journal_id TEXT,
        status TEXT NOT NULL,
        digest TEXT NOT NULL,
        answer_digest TEXT
    )""",
    "TABLE authorizations (id TEXT PRIMARY KEY, number INTEGER NOT NULL)",
    "TABLE metadata (key TEXT PRIMARY KEY, value NOT NULL)",
    "TABLE events (date TEXT NOT NULL, kind TEXT NOT NULL, description TEXT NOT NULL)",
    """TABLE IF NOT EXISTS receipts (
        name TEXT NOT NULL, site_index INTEGER NOT NULL, signature BLOB NOT NULL, PRIMARY KEY (name, site_index)
    )""",
)
_INDEXES = (
    "CREATE INDEX unanswered ON releases (status) WHERE status != 'answered'",
    # Format 1 let a dry run and a deployment share a file, so one name can have an answer from each.
    "DROP INDEX answered",
    "CREATE UNIQUE INDEX answered ON charges (name, order_id IS NULL) WHERE name IS NOT NULL AND answer IS NOT NULL",
)
_SELECT_ROWS = (
    "SELECT date, name, order_id, charge, terms, answer, release_id, fingerprint, journal_id, "
    "coalesce(status, iif(answer IS NULL, 'abandoned', 'answered')), number, spent, exposed, digest "
    "FROM charges LEFT JOIN releases USING (number)"
)


class Row(NamedTuple):
    """A charge as it is stored. `append_row` computes the last four fields."""

    date: str
    name: str | None
    authorization_id: str | None
    charge: str
    terms: str
    answer: str | None
    release_id: str | None  # None only in format 1
    fingerprint: str | None
    journal_id: str | None
    status: Status
    number: int = 0
    spent: str = ""
    exposed: str = ""
    digest: str | None = None


class Totals(NamedTuple):
    """The sum of a ledger's charges, and their cost in ε or ρ if every enclave were compromised."""

    spent: PrivacyCost = PrivacyCost()
    fallback_amount: Decimal = Decimal(0)

    def add_charge(self, encoded_charge: str) -> Totals:
        amounts = msgspec.json.decode(encoded_charge, type=_StoredAmounts)
        amount = compute_fallback_amount(amounts.trust, amounts.debit, amounts.fallback)
        return Totals(self.spent + amounts.debit, ROUND_UP.add(self.fallback_amount, amount))

    def covers(self, other: Totals) -> bool:
        return other.spent.fits_within(self.spent) and other.fallback_amount <= self.fallback_amount


class Event(NamedTuple):
    """A migration, recovery or reset."""

    date: str
    kind: str
    description: str


class _StoredAmounts(msgspec.Struct):
    debit: PrivacyCost
    trust: str
    fallback: PrivacyCost | None = None


def compute_fallback_amount(trust: str, budget_charge: PrivacyCost, fallback: PrivacyCost | None) -> Decimal:
    """Return a charge's cost if the enclave is compromised, in the unit of the budget: ε or ρ."""
    if trust == "enclave":
        return Decimal("Infinity")
    cost = fallback or budget_charge
    return cost.rho or cost.epsilon


def create_id() -> str:
    """Return a random id for a ledger, a release or a journal."""
    return secrets.token_hex(16)


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def prepare_for_reading(connection: sqlite3.Connection) -> None:
    """Give a database in format 1 empty, temporary versions of the newer tables. The file is not changed."""
    if storage.read_format_version(connection) == 1:
        has_receipts = connection.execute("PRAGMA table_info(receipts)").fetchall()
        for table in _TABLES[:-1] if has_receipts else _TABLES:
            connection.execute(f"CREATE TEMP {table}")


def prepare_for_writing(connection: sqlite3.Connection, file_name: str) -> None:
    """Bring the database to format 2, within the caller's transaction."""
    if storage.read_format_version(connection) == 1:
        for statement in (*(f"CREATE {table}" for table in _TABLES), *_INDEXES):
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {storage.LEDGER_FORMAT_VERSION}")
        if mode := read_mode(connection):
            write_metadata(connection, "mode", mode)
            append_event(connection, "migration", "Migrated from format 1.")
        write_metadata(connection, "id", read_ledger_id(connection, file_name) or create_id())
    (last_number,) = connection.execute("SELECT coalesce(max(number), 0) FROM releases").fetchone()
    for row in select_rows(connection, "number > ? ORDER BY number", last_number):
        release_id = row.authorization_id or compute_digest([row.number, row.date, row.charge]).hex()[:32]
        _insert_release(connection, row._replace(release_id=release_id))


def migrate_file(path: Path) -> None:
    """Migrate a ledger in format 1 in one transaction. A copy of the old file is kept until the new one verifies."""
    old_path = path.with_name(f"{path.name}{FORMAT_1_SUFFIX}")
    with storage.open_for_reading(path) as connection:
        if connection is None or not (storage.read_format_version(connection) == 1 or old_path.exists()):
            return
    with storage.open_for_writing(path) as connection:
        if storage.read_format_version(connection) == 1:
            storage.copy_database(path, old_path)
            prepare_for_writing(connection, path.name)
            _verify_migration(connection, path, old_path)
    with storage.open_for_writing(path) as connection:
        if old_path.exists():
            _verify_migration(connection, path, old_path)
            old_path.unlink()


def read_ledger_id(connection: sqlite3.Connection | None, file_name: str) -> str | None:
    """Return the id that all copies of this ledger share. In format 1 it is derived from the first charge."""
    if connection is None:
        return None
    if ledger_id := read_metadata(connection, "id"):
        return str(ledger_id)
    first_row = connection.execute("SELECT date, charge, answer FROM charges ORDER BY number").fetchone()
    return compute_digest([file_name, first_row]).hex()[:32] if first_row else None


def read_mode(connection: sqlite3.Connection | None) -> Mode | None:
    """Return the mode of the ledger's charges, or None if it has none."""
    if connection is None or not connection.execute("SELECT 1 FROM charges").fetchone():
        return None
    if mode := read_metadata(connection, "mode"):
        return "deployment" if mode == "deployment" else "local"
    is_authorized = connection.execute("SELECT 1 FROM charges WHERE order_id IS NOT NULL").fetchone()
    return "deployment" if is_authorized else "local"


def read_metadata(connection: sqlite3.Connection | None, key: str) -> str | bytes | None:
    if connection is None:
        return None
    row = connection.execute("SELECT value FROM metadata WHERE key = ?", (key,)).fetchone()
    return row[0] if row else None


def write_metadata(connection: sqlite3.Connection, key: str, value: str | bytes) -> None:
    connection.execute("INSERT OR REPLACE INTO metadata VALUES (?, ?)", (key, value))


def append_event(connection: sqlite3.Connection, kind: str, description: str) -> None:
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
    connection.execute("INSERT INTO events VALUES (?, ?, ?)", (date, kind, description))


def list_events(connection: sqlite3.Connection | None) -> list[Event]:
    return [Event(*row) for row in connection.execute("SELECT * FROM events")] if connection else []


def select_rows(connection: sqlite3.Connection | None, condition: str, *parameters: str | int) -> list[Row]:
    """Return the rows that satisfy the SQL `condition`, which may end in ORDER BY and LIMIT."""
    if connection is None:
        return []
    return [Row(*values) for values in connection.execute(f"{_SELECT_ROWS} WHERE {condition}", parameters)]


def read_totals(connection: sqlite3.Connection | None) -> Totals:
    """Return the totals. Each row holds cumulative amounts, so only the last row is read."""
    query = "SELECT spent, exposed FROM charges ORDER BY number DESC LIMIT 1"
    last_row = connection.execute(query).fetchone() if connection else None
    if last_row is None:
        return Totals()
    return Totals(msgspec.json.decode(last_row[0], type=PrivacyCost), msgspec.convert(last_row[1], Decimal))


def append_row(connection: sqlite3.Connection, row: Row) -> Row:
    """Append `row`, and return it with its number and cumulative amounts. The budget is not checked."""
    totals = read_totals(connection).add_charge(row.charge)
    row = row._replace(spent=encode_json(totals.spent), exposed=str(totals.fallback_amount))
    cursor = connection.execute(
        "INSERT INTO charges (date, name, order_id, charge, terms, answer, spent, exposed) "
        "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
        (*row[:6], row.spent, row.exposed),
    )
    row = row._replace(number=cursor.lastrowid or 0)
    _insert_release(connection, row)
    return row


def close_row(connection: sqlite3.Connection, row: Row, answer: str | None) -> bool:
    """Store `answer`, or mark the release as abandoned if it is None. Return whether `answer` was stored.

    An answer is never replaced, and a name has only one.
    """
    if row.status == "answered":
        return False
    is_stored = False
    if answer is not None:
        query = "UPDATE OR IGNORE charges SET answer = ? WHERE number = ?"
        is_stored = bool(connection.execute(query, (answer, row.number)).rowcount)
    connection.execute(
        "UPDATE releases SET status = ?, answer_digest = ? WHERE number = ?",
        ("answered", _hash_answer(answer), row.number) if is_stored else ("abandoned", None, row.number),
    )
    return is_stored


def merge_row(connection: sqlite3.Connection, row: Row) -> bool:
    """Add the charge, answer or closed status of `row` if the ledger lacks it. Return whether anything changed."""
    assert row.release_id is not None
    own_rows = select_rows(connection, "release_id = ?", row.release_id)
    if not own_rows and select_rows(connection, "order_id = ?", row.authorization_id or ""):
        row = row._replace(authorization_id=None)  # the charge still counts
    own_row = own_rows[0] if own_rows else append_row(connection, row._replace(answer=None, status="open"))
    if row.status == "open" or (own_row.status != "open" and row.answer is None):
        return not own_rows
    return close_row(connection, own_row, row.answer) or own_row.status == "open"


def find_damage(connection: sqlite3.Connection) -> str | None:
    """Return a description of the first inconsistency in the database, or None if it has none."""
    (integrity,) = connection.execute("PRAGMA main.integrity_check(1)").fetchone()
    if integrity != "ok":
        return f"SQLite reports: {integrity:.200}"
    has_digests = storage.read_format_version(connection) > 1
    totals = Totals()
    digest = ""
    answer_digests = dict(connection.execute("SELECT number, answer_digest FROM releases"))
    for expected_number, values in enumerate(connection.execute(f"{_SELECT_ROWS} ORDER BY number"), 1):
        row = Row(*values)
        totals = totals.add_charge(row.charge)
        digest = _compute_row_digest(digest, row)
        if row.number != expected_number:
            return f"charge {expected_number} is missing"
        if msgspec.json.decode(row.spent, type=PrivacyCost) != totals.spent:
            return f"the total at charge {row.number} is not the sum of the charges"
        if has_digests and row.digest != digest:
            return f"charge {row.number} does not match its digest"
        if has_digests and answer_digests.pop(row.number) != _hash_answer(row.answer):
            return f"the answer of charge {row.number} does not match its digest"
    return f"charge {min(answer_digests)} is missing" if answer_digests else None


def _insert_release(connection: sqlite3.Connection, row: Row) -> None:
    previous = connection.execute("SELECT digest FROM releases ORDER BY number DESC LIMIT 1").fetchone()
    digest = _compute_row_digest(previous[0] if previous else "", row)
    connection.execute(
        "INSERT INTO releases VALUES (?, ?, ?, ?, ?, ?, ?)",
        (
            row.number,
            row.release_id,
            row.fingerprint,
            row.journal_id,
            row.status,
            digest,
            _hash_answer(row.answer),
        ),
    )


def _compute_row_digest(previous_digest: str, row: Row) -> str:
    fields = [*row[:5], row.release_id, row.spent, row.exposed]
    return compute_digest([previous_digest, row.number, *fields]).hex()


def _hash_answer(answer: str | None) -> str | None:
    return None if answer is None else hashlib.sha256(answer.encode()).hexdigest()


def _verify_migration(connection: sqlite3.Connection, path: Path, old_path: Path) -> None:
    query = "SELECT * FROM charges ORDER BY number"
    with (
        storage.open_for_reading(old_path) as old_connection,
        contextlib.closing(connection.execute(query)) as new,
    ):
        damage = find_damage(connection)
        if old_connection is None or any(row != new.fetchone() for row in old_connection.execute(query)):
            damage = "its charges differ from those in format 1"
    if damage:
        raise LedgerError(
            f"The ledger {path} cannot be migrated: {damage}. Its format 1 content is kept in {old_path.name}. "
            "Restore it from a backup."
        )
