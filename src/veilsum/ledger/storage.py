"""The SQLite databases of ledgers and of the spending record: their transactions, locks and errors."""

import contextlib
import contextvars
import os
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from veilsum.errors import LedgerError

LEDGER_FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"VSUM")
BUSY_TIMEOUT_SECONDS = 60
# EXTRA also syncs the directory after the rollback journal is deleted, which is the commit point.
# fullfsync makes macOS flush the drive's own cache.
DURABILITY_PRAGMAS = ("PRAGMA synchronous = EXTRA", "PRAGMA fullfsync = ON")


class DatabaseFormat(NamedTuple):
    """A kind of database. `schema` creates its version 1, and the rest of its fields word and select errors."""

    label: str
    application_id: int
    max_version: int
    schema: tuple[str, ...]
    damage_advice: str
    failure_advice: str = ""


_SCHEMA = (
    """CREATE TABLE charges (
        number INTEGER PRIMARY KEY,
        date TEXT NOT NULL,
        name TEXT,
        order_id TEXT UNIQUE,
        charge TEXT NOT NULL,
        terms TEXT NOT NULL,
        spent TEXT NOT NULL,
        exposed TEXT NOT NULL DEFAULT '0',
        answer TEXT
    )""",
    "CREATE UNIQUE INDEX answered ON charges (name) WHERE name IS NOT NULL AND answer IS NOT NULL",
)
_LEDGER_FORMAT = DatabaseFormat(
    label="ledger",
    application_id=APPLICATION_ID,
    max_version=LEDGER_FORMAT_VERSION,
    schema=_SCHEMA,
    damage_advice="Run `veilsum ledger recover` on its study, or restore it from a backup.",
)

# Serializes the transactions on in-memory ledgers, as SQLite's file locks do on disk.
_memory_lock = threading.RLock()

# Within `reuse_connections`: the idle connections, by path and inode.
_idle_connections: contextvars.ContextVar[dict[tuple[Path, int], sqlite3.Connection] | None] = (
    contextvars.ContextVar("idle_connections", default=None)
)


class DamagedDatabaseError(LedgerError):
    """The file is not a readable database."""


@contextlib.contextmanager
def open_for_writing(
    path: Path, database_format: DatabaseFormat = _LEDGER_FORMAT
) -> Iterator[sqlite3.Connection]:
    """Open a transaction that excludes other writers. It is durable when the block ends without an error."""
    with _open_connection(path, BUSY_TIMEOUT_SECONDS, database_format) as connection:
        set_durability(connection)
        connection.execute("BEGIN IMMEDIATE")
        if not _has_schema(connection, path, database_format):
            _create_schema(connection, database_format)
        yield connection
        connection.execute("COMMIT")


@contextlib.contextmanager
def open_for_reading(
    path: Path, database_format: DatabaseFormat = _LEDGER_FORMAT
) -> Iterator[sqlite3.Connection | None]:
    """Open a consistent snapshot, or yield None if the database was never written. No file is created."""
    if not path.exists():
        yield None
        return
    with _open_connection(path, BUSY_TIMEOUT_SECONDS, database_format) as connection:
        connection.execute("PRAGMA temp_store = MEMORY")
        connection.execute("BEGIN")
        yield connection if _has_schema(connection, path, database_format) else None


@contextlib.contextmanager
def open_in_memory(databases: dict[str, bytes], name: str, *, writable: bool) -> Iterator[sqlite3.Connection]:
    """Open the serialized database `databases[name]`. If `writable`, store it when the block ends without an error."""
    with _memory_lock, contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        if name in databases:
            connection.deserialize(databases[name])
        else:
            _create_schema(connection, _LEDGER_FORMAT)
        yield connection
        if writable:
            databases[name] = connection.serialize()


@contextlib.contextmanager
def acquire_lock(path: Path, timeout_seconds: float) -> Iterator[None]:
    """Hold an inter-process lock, which the operating system releases if the holder dies."""
    with _open_connection(path, timeout_seconds, _LEDGER_FORMAT) as connection:
        connection.execute("PRAGMA journal_mode = MEMORY")
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def reuse_connections() -> Iterator[None]:
    """Keep this thread's connections open until the block ends, which saves parsing the schema for each transaction.

    An idle connection holds no lock, and SQLite notices what other processes write.
    """
    connections: dict[tuple[Path, int], sqlite3.Connection] = {}
    token = _idle_connections.set(connections)
    try:
        yield
    finally:
        _idle_connections.reset(token)
        for connection in connections.values():
            connection.close()


def set_durability(connection: sqlite3.Connection) -> None:
    for pragma in DURABILITY_PRAGMAS:
        connection.execute(pragma)


def read_format_version(connection: sqlite3.Connection) -> int:
    version: int = connection.execute("PRAGMA main.user_version").fetchone()[0]
    return version


def copy_database(path: Path, destination: Path) -> None:
    """Write a consistent, durable copy of the ledger at `path`. Reading its bytes would drop this process's locks."""
    with (
        _open_connection(path, BUSY_TIMEOUT_SECONDS, _LEDGER_FORMAT) as connection,
        _open_connection(destination, BUSY_TIMEOUT_SECONDS, _LEDGER_FORMAT) as copy,
    ):
        set_durability(copy)
        connection.backup(copy)


def sync_file(path: Path) -> None:
    """Make the content of `path` and its directory entry durable."""
    with path.open("rb+") as file:
        os.fsync(file)
    with contextlib.suppress(OSError):  # Windows cannot open a directory
        descriptor = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _open_connection(
    path: Path, timeout_seconds: float, database_format: DatabaseFormat
) -> Iterator[sqlite3.Connection]:
    try:
        with _borrow_connection(path, timeout_seconds) as connection:
            yield connection
    except sqlite3.OperationalError as error:
        raise LedgerError(
            f"The {database_format.label} {path} cannot be used: {error}. Check that its directory is writable, that "
            f"the disk has free space and that no other program has locked it.{database_format.failure_advice}"
        ) from None
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        raise DamagedDatabaseError(
            f"The {database_format.label} {path} is damaged: {error}. {database_format.damage_advice}"
        ) from None


@contextlib.contextmanager
def _borrow_connection(path: Path, timeout_seconds: float) -> Iterator[sqlite3.Connection]:
    """Yield a connection that nothing else is using, and roll back what the block leaves uncommitted."""
    idle_connections = _idle_connections.get()
    key = None
    if idle_connections is not None:
        # A replaced file has another inode, since the idle connection keeps the old one allocated.
        with contextlib.suppress(OSError):
            key = (path, path.stat().st_ino)
    connection = idle_connections.pop(key, None) if idle_connections and key else None
    connection = connection or sqlite3.connect(path, timeout=timeout_seconds, isolation_level=None)
    try:
        yield connection
        connection.rollback()
    except BaseException:
        connection.close()
        raise
    if (
        idle_connections is None
        or key is None
        or idle_connections.setdefault(key, connection) is not connection
    ):
        connection.close()


def _create_schema(connection: sqlite3.Connection, database_format: DatabaseFormat) -> None:
    for statement in database_format.schema:
        connection.execute(statement)
    connection.execute(f"PRAGMA application_id = {database_format.application_id}")
    connection.execute("PRAGMA user_version = 1")


def _has_schema(connection: sqlite3.Connection, path: Path, database_format: DatabaseFormat) -> bool:
    """Return False for an empty database. Raise LedgerError for another application's file or a newer format."""
    application_id, version, object_count = connection.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if (application_id, version, object_count) == (0, 0, 0):
        return False
    label = database_format.label
    if application_id != database_format.application_id:
        raise LedgerError(
            f"{path} is not a veilsum {label}. Move it away, or restore the {label} from a backup."
        )
    if not 1 <= version <= database_format.max_version:
        raise LedgerError(
            f"The {label} {path} has format {version}; expected at most format {database_format.max_version}. "
            "Upgrade veilsum."
        )
    return True
