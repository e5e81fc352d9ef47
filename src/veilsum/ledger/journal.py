"""The journal of an unfinished release: what a party must remember to resume it.

A site's journal holds its last noisy vector, which is as sensitive as its data. So a journal is a private file of its
own, never part of a ledger or a backup, and it is deleted when the release is closed.

Claim: a write is on disk when it returns, one process at a time has the journal open, and a journal that was restored
from an older copy is rejected. Assumption: the state directory, which holds the count of writes, was not restored too.
"""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self

from veilsum.errors import LedgerError
from veilsum.ledger import rows, storage

SUFFIX = ".journal"
STEP_KEY_PREFIX = "step "

_PART_BYTES = 2**26  # SQLite limits the size of one value
_FORMAT_VERSION = 1
_SCHEMA = (
    "CREATE TABLE header (id TEXT NOT NULL, write_count INTEGER NOT NULL)",
    "CREATE TABLE parts (key TEXT NOT NULL, part INTEGER NOT NULL, content BLOB NOT NULL, PRIMARY KEY (key, part))",
    f"PRAGMA user_version = {_FORMAT_VERSION}",
)

# The in-memory journals that are open, which have no file to lock.
_open_memory_journals: set[tuple[int, str]] = set()
_memory_lock = threading.Lock()


class JournalInUseError(LedgerError):
    """Another process or thread is running the release."""


class Journal:
    """A durable map from keys to bytes. Opening it locks it, and creates it if it does not exist.

    Args:
        path: The journal's file.
        state_directory: The directory that holds its count of writes, or None if a rollback would be harmless.
        databases: If not None, the journal is not on disk, and this holds it under `path.name` while it is closed.

    Attributes:
        id: A random id. The ledger stores it with the charge, so a new journal cannot stand in for a lost one.
    """

    def __init__(
        self, path: Path, state_directory: Path | None = None, databases: dict[str, bytes] | None = None
    ) -> None:
        self.path = path
        self._databases = databases
        self._is_closed = False
        self._connection = self._connect_in_memory(databases) if databases is not None else self._connect()
        try:
            with self._open_transaction() as connection:
                if storage.read_format_version(connection) == 0:
                    for statement in _SCHEMA:
                        connection.execute(statement)
                    connection.execute("INSERT INTO header VALUES (?, 0)", (rows.create_id(),))
                self.id: str
                self.id, self._write_count = connection.execute("SELECT * FROM header").fetchone()
        except BaseException:
            self.close()
            raise
        self._count_path = state_directory / "journals" / self.id if state_directory else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_connection"):
            self.close()

    @property
    def is_on_disk(self) -> bool:
        return self._databases is None

    @property
    def is_rolled_back(self) -> bool:
        """Whether the journal lacks a write that it once had."""
        try:
            return (
                self._count_path is not None
                and int.from_bytes(self._count_path.read_bytes()) > self._write_count
            )
        except FileNotFoundError:
            return False
        except OSError:
            return True

    def read_value(self, key: str) -> bytes | None:
        with self._convert_errors():
            query = "SELECT content FROM parts WHERE key = ? ORDER BY part"
            parts = [content for (content,) in self._connection.execute(query, (key,))]
        return b"".join(parts) if parts else None

    def write_values(self, values: Mapping[str, bytes | memoryview], *, delete_steps: bool = False) -> None:
        """Store `values` atomically. If `delete_steps`, first delete the keys that begin with STEP_KEY_PREFIX."""
        with self._open_transaction() as connection:
            if delete_steps:
                connection.execute("DELETE FROM parts WHERE key GLOB ?", (f"{STEP_KEY_PREFIX}*",))
            for key, value in values.items():
                connection.execute("DELETE FROM parts WHERE key = ?", (key,))
                for offset in range(0, len(value) or 1, _PART_BYTES):
                    part = memoryview(value)[offset : offset + _PART_BYTES]
                    connection.execute("INSERT INTO parts VALUES (?, ?, ?)", (key, offset, part))
            connection.execute("UPDATE header SET write_count = write_count + 1")
        self._write_count += 1
        if self._count_path is not None:
            # No sync is needed: after a power failure, a count that is too low rejects nothing.
            with self._convert_errors():
                self._count_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with os.fdopen(os.open(self._count_path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(self._write_count.to_bytes(8))

    def check_space(self, byte_count: int) -> None:
        """Raise LedgerError unless `byte_count` more bytes can be written. The file keeps that space."""
        with self._open_transaction() as connection:
            for offset in range(0, byte_count, _PART_BYTES):
                size = min(_PART_BYTES, byte_count - offset)
                connection.execute("INSERT OR REPLACE INTO parts VALUES ('', ?, zeroblob(?))", (offset, size))
        self.write_values({"": b""})

    def close(self) -> None:
        """Release the lock, and keep the content."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._databases is not None:
            with contextlib.suppress(sqlite3.Error):  # a deleted journal's connection is already closed
                self._databases[self.path.name] = self._connection.serialize()
            _open_memory_journals.discard((id(self._databases), self.path.name))
        self._connection.close()

    def delete(self) -> None:
        """Close the journal, and delete it with its checkpoints. A failure leaves it for a later cleanup."""
        with contextlib.suppress(sqlite3.Error):
            self._connection.execute("PRAGMA synchronous = OFF")
        self._connection.close()
        if self._databases is not None:
            self._databases.pop(self.path.name, None)
        self.close()
        if self.is_on_disk:
            delete_journal_files(self.path)
            if self._count_path is not None:
                with contextlib.suppress(OSError):
                    self._count_path.unlink()

    def get_checkpoint_path(self, slot: int) -> Path:
        """Return one of the two files that checkpoints alternate between."""
        return _get_checkpoint_path(self.path, slot)

    def _connect(self) -> sqlite3.Connection:
        with self._convert_errors():
            with contextlib.suppress(FileExistsError):
                os.close(os.open(self.path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
            connection = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                # The exclusive lock lasts until the connection closes or the process dies. A commit takes one sync.
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")
                storage.set_durability(connection)
                connection.execute("PRAGMA journal_mode = WAL")
            except BaseException:
                connection.close()
                raise
        return connection

    def _connect_in_memory(self, databases: dict[str, bytes]) -> sqlite3.Connection:
        with _memory_lock:
            key = (id(databases), self.path.name)
            if key in _open_memory_journals:
                raise JournalInUseError("Another thread is running this release.")
            _open_memory_journals.add(key)
        # An unnamed database stays in memory until it is large, and then uses an unlinked temporary file.
        connection = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        if self.path.name in databases:
            connection.deserialize(databases[self.path.name])
        return connection

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._convert_errors(), self._connection as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    @contextlib.contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise JournalInUseError(
                    f"Another process is running this release: it has locked {self.path.name}. If a site is running "
                    "twice, stop one of its processes."
                ) from None
            raise LedgerError(
                f"The ledger's journal {self.path} cannot be used: {error}. Check that its directory is writable "
                "and that the disk has free space."
            ) from None


def delete_journal_files(path: Path) -> None:
    """Delete the journal at `path` and its checkpoints, as far as possible."""
    checkpoint_paths = [_get_checkpoint_path(path, slot) for slot in range(2)]
    # The database goes before its log: alone, it would be an older version of the journal.
    for file_path in (*checkpoint_paths, path, path.with_name(f"{path.name}-wal")):
        with contextlib.suppress(OSError):
            file_path.unlink()


def _get_checkpoint_path(journal_path: Path, slot: int) -> Path:
    return journal_path.with_suffix(f".checkpoint{slot}")
