"""The spending record: a database in the user's state directory that lists the ledgers that spent on each data source.

Claim: a ledger is not charged if it lacks a charge that the record holds, if it is a copy of a ledger that still
exists, or if its data has spending in another ledger whose study `previous_studies` does not name. Assumption: the
record outlives the ledger. It guards against mistakes, not against an owner who deletes both.

A ledger commits before the record does, and both commit before anything is released. So the record is never ahead of
an intact ledger, and never lacks a charge for which something was released.
"""

import contextlib
import datetime
import os
import shlex
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import platformdirs

from veilsum.accounting import PrivacyCost
from veilsum.config.schema import DataSource, StudyConfig
from veilsum.config.validation import format_toml_value
from veilsum.errors import LedgerError
from veilsum.ledger import rows, sources, storage
from veilsum.ledger.rows import Mode, Row

STATE_DIRECTORY_VARIABLE = "VEILSUM_STATE_DIR"
FALLBACK_DIRECTORY_NAME = ".veilsum-state"
MAX_RECORDED_ANSWER_LENGTH = 2**16

_FORMAT = storage.DatabaseFormat(
    label="spending record",
    application_id=int.from_bytes(b"VSSR"),
    max_version=1,
    schema=(
        """CREATE TABLE ledgers (
            sequence INTEGER PRIMARY KEY AUTOINCREMENT,
            id TEXT NOT NULL UNIQUE,
            path TEXT NOT NULL,
            study TEXT NOT NULL DEFAULT '',
            site TEXT,
            mode TEXT,
            files TEXT NOT NULL DEFAULT '{}',
            follows_reset INTEGER NOT NULL DEFAULT 0,
            is_retired INTEGER NOT NULL DEFAULT 0
        )""",
        "CREATE INDEX paths ON ledgers (path)",
        "CREATE TABLE sources (key TEXT NOT NULL, ledger_id TEXT NOT NULL, PRIMARY KEY (key, ledger_id))",
        """CREATE TABLE charges (
            ledger_id TEXT NOT NULL,
            number INTEGER NOT NULL,
            digest TEXT NOT NULL,
            is_open INTEGER NOT NULL,
            content TEXT NOT NULL,
            PRIMARY KEY (ledger_id, number)
        )""",
        "CREATE INDEX open_charges ON charges (ledger_id) WHERE is_open",
        "CREATE TABLE resets (date TEXT NOT NULL, path TEXT NOT NULL, description TEXT NOT NULL)",
        "CREATE TABLE write_probe (content BLOB)",
    ),
    damage_advice="Delete it, and run `veilsum ledger verify` on each study to record its ledger again.",
    failure_advice=f" {STATE_DIRECTORY_VARIABLE} selects another directory.",
)


class RecordedLedger(NamedTuple):
    """A row of the table `ledgers`."""

    sequence: int
    id: str
    encoded_path: str
    study: str
    site: str | None
    mode: Mode | None
    files: str  # JSON: the id of the data files and the study file at the last charge, by encoded path
    follows_reset: (
        bool  # whether the spending of all ledgers with a lower `sequence` was declared irrelevant to it
    )
    is_retired: bool  # whether it was reset, or merged into another ledger

    @property
    def path(self) -> Path:
        return sources.decode_path(self.encoded_path)

    @property
    def is_present(self) -> bool:
        """Whether the ledger is still at `path`. A file that cannot be read counts as present."""
        try:
            with open_ledger(self.path) as connection:
                return rows.read_ledger_id(connection, self.path.name) == self.id
        except LedgerError:
            return True

    @property
    def is_superseded(self) -> bool:
        """Whether the ledger, its study file and its data files were all deleted or created anew."""
        file_ids = msgspec.json.decode(self.files, type=dict[str, str | None])
        if not file_ids or any(
            file_id is None or sources.get_file_id(sources.decode_path(path)) == file_id
            for path, file_id in file_ids.items()
        ):
            return False
        return not self.is_present


class SpendingRecord(msgspec.Struct, frozen=True):
    """The record, as it applies to the ledger at `ledger_path`.

    Attributes:
        directory: The state directory.
        ledger_path: The ledger's absolute path.
        config: The ledger's study, or None if a command was given only the ledger's path.
        site_name: The site that keeps the ledger, if any.
        data_sources: The private tables that the ledger's charges are for.
    """

    directory: Path
    ledger_path: Path
    config: StudyConfig | None = None
    site_name: str | None = None
    data_sources: tuple[DataSource, ...] = ()

    @property
    def path(self) -> Path:
        return self.directory / "spending.sqlite"

    def open_for_reading(self) -> contextlib.AbstractContextManager[sqlite3.Connection | None]:
        """Open a snapshot. Open it before the ledger's, which then cannot appear to be behind."""
        return storage.open_for_reading(self.path, _FORMAT)

    @contextlib.contextmanager
    def open_for_writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction. Hold it around the ledger's, so that two studies of one data set cannot race."""
        with contextlib.suppress(OSError):  # opening the database reports the failure
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with storage.open_for_writing(self.path, _FORMAT) as record:
            yield record

    def format_command(self, action: str, *arguments: str) -> str:
        """Return the command line of `veilsum ledger action` for this ledger."""
        study_path = self.config.path if self.config else None
        words = ["veilsum", "ledger", action, str(study_path or self.ledger_path), *arguments]
        if study_path and self.site_name and self.config and self.config.deployment:
            words += ["--site", self.site_name]
        is_default = self.directory == _get_default_directory()
        prefix = "" if is_default else f"{STATE_DIRECTORY_VARIABLE}={shlex.quote(str(self.directory))} "
        return f"`{prefix}{shlex.join(words)}`"

    def check_position(
        self,
        record: sqlite3.Connection | None,
        ledger: sqlite3.Connection | None,
        *,
        allow_copy: bool = False,
    ) -> None:
        """Raise LedgerError if `ledger` is missing, replaced or behind, or is a copy and `allow_copy` is false."""
        if record is None:
            return
        ledger_id = rows.read_ledger_id(ledger, self.ledger_path.name)
        for other in self.list_replaced_ledgers(record, ledger_id):
            state = "has been emptied or replaced" if self.ledger_path.exists() else "is missing"
            raise LedgerError(
                f"The ledger {self.ledger_path} {state}, but it had spent {_read_spent(record, other.id)}. "
                f"{self._format_recovery_advice()}"
            )
        own = _find_ledger(record, ledger_id)
        if own is None:
            return
        if own.path != self.ledger_path and own.is_present and not _is_same_file(own.path, self.ledger_path):
            if allow_copy:
                return
            raise LedgerError(
                f"The ledger {self.ledger_path} is a copy of {own.path}, and one budget cannot be spent twice. "
                f"Nothing was charged. Use the original, or continue here instead with "
                f"{self.format_command('recover')}. If the data is test data, {self.format_command('reset')} "
                "starts again."
            )
        assert ledger is not None
        if _is_behind(record, ledger, own.id):
            raise LedgerError(
                f"The ledger {self.ledger_path} is behind the spending record: it lacks charges or answers, as an "
                f"old backup would. It has {rows.read_totals(ledger).spent} spent, and the record has "
                f"{_read_spent(record, own.id)}. {self._format_recovery_advice()}"
            )

    def check_other_studies(
        self, record: sqlite3.Connection | None, ledger: sqlite3.Connection | None
    ) -> None:
        """Raise LedgerError if the data has spending under a study that `previous_studies` does not name."""
        if record is None or self.config is None:
            return
        named = {name.casefold() for name in self.config.previous_studies}
        own = _find_ledger(record, rows.read_ledger_id(ledger, self.ledger_path.name))
        others = [other for other in self._list_related(record, own) if other.study.casefold() not in named]
        if not others:
            return
        other = others[0]
        names = list(dict.fromkeys([*self.config.previous_studies, *(other.study for other in others)]))
        kind = "dry run or single table" if other.mode == "local" and self.config.deployment else "study"
        raise LedgerError(
            f"This data already has {_read_spent(record, other.id)} spent under the {kind} {other.study!r}, in "
            f"{other.path}. Nothing was charged. Continue that study, or add its spending to this one's guarantee: "
            f"write previous_studies = {format_toml_value(names)} at the top of the study file. If the data is "
            f"test data, {self.format_command('reset')} starts again."
        )

    def list_previous_rows(
        self, record: sqlite3.Connection | None, ledger: sqlite3.Connection | None, study_name: str
    ) -> list[Row]:
        """Return the last row of each ledger that holds a separate part of the spending of `study_name`."""
        if record is None:
            return []
        own_id = rows.read_ledger_id(ledger, self.ledger_path.name)
        related = self._list_related(record, _find_ledger(record, own_id))
        candidates = [other for other in related if other.study.casefold() == study_name.casefold()]
        if not candidates:
            # The data may be a frame or a new export. A dry run's own ledger covers those of its sites.
            candidates = [
                other
                for other in _select_spending_ledgers(record, "study = ? COLLATE NOCASE", study_name)
                if other.id != own_id
                and (other.site is None or other.mode == "deployment")
                and not self._is_other_site(other)
            ]
        return [_read_last_row(record, other.id) for other in candidates]

    def list_replaced_ledgers(
        self, record: sqlite3.Connection, ledger_id: str | None
    ) -> list[RecordedLedger]:
        """Return the ledgers with spending, other than `ledger_id`, that should be at `ledger_path`."""
        mode = get_mode(self.config) if self.config else None
        return [
            other
            for other in _select_spending_ledgers(record, "path = ?", sources.encode_path(self.ledger_path))
            if other.id != ledger_id and mode in (None, other.mode) and not other.is_superseded
        ]

    def update(self, record: sqlite3.Connection, ledger: sqlite3.Connection, *, with_sources: bool) -> None:
        """Record the path of `ledger`, its new and newly closed charges and, if `with_sources`, its data."""
        ledger_id = rows.read_ledger_id(ledger, self.ledger_path.name)
        assert ledger_id is not None
        own = _find_ledger(record, ledger_id)
        if own and own.path != self.ledger_path and own.is_superseded:
            # The whole study has moved, so new files at its old paths are other data.
            query = "DELETE FROM sources WHERE ledger_id = ? AND (key GLOB 'path *' OR key GLOB 'study *')"
            record.execute(query, (ledger_id,))
        location = (sources.encode_path(self.ledger_path), rows.read_mode(ledger), ledger_id)
        record.execute(
            "INSERT INTO ledgers (path, mode, id) VALUES (?1, ?2, ?3) "
            "ON CONFLICT (id) DO UPDATE SET path = ?1, mode = ?2, is_retired = 0",
            location,
        )
        if with_sources and self.config:
            record.execute(
                "UPDATE ledgers SET study = ?, site = ?, files = ? WHERE id = ?",
                (self.config.name, self.site_name, rows.encode_json(self._get_file_ids()), ledger_id),
            )
            keys = [(key, ledger_id) for key in self._list_keys()]
            record.executemany("INSERT OR IGNORE INTO sources VALUES (?, ?)", keys)

        query = "SELECT coalesce(max(number), 0) FROM charges WHERE ledger_id = ?"
        (last_number,) = record.execute(query, (ledger_id,)).fetchone()
        changed_rows = rows.select_rows(ledger, "number > ? ORDER BY number", last_number)
        query = "SELECT number FROM charges INDEXED BY open_charges WHERE ledger_id = ? AND is_open"
        for (number,) in record.execute(query, (ledger_id,)).fetchall():
            changed_rows += rows.select_rows(ledger, "number = ? AND status != 'open'", number)
        for row in changed_rows:
            if len(row.answer or "") > MAX_RECORDED_ANSWER_LENGTH:
                row = row._replace(answer=None)
            record.execute(
                "INSERT OR REPLACE INTO charges VALUES (?, ?, ?, ?, ?)",
                (ledger_id, row.number, row.digest, row.status == "open", rows.encode_json(row)),
            )

    def restore_ledger(self, record: sqlite3.Connection, ledger: sqlite3.Connection) -> int:
        """Add to `ledger` every recorded charge and answer that it lacks, and return their number.

        `ledger` becomes the only copy that may be charged.
        """
        ledger_id = rows.read_ledger_id(ledger, self.ledger_path.name)
        origins = self.list_replaced_ledgers(record, ledger_id)
        if origins and not rows.read_mode(ledger):
            ledger_id = origins[0].id  # so that other copies of the lost file are still recognized
            rows.write_metadata(ledger, "id", ledger_id)
        elif own := _find_ledger(record, ledger_id):
            origins.insert(0, own)
        restored_count = 0
        for origin in origins:
            query = "SELECT content FROM charges WHERE ledger_id = ? ORDER BY number"
            for (content,) in record.execute(query, (origin.id,)).fetchall():
                restored_count += rows.merge_row(ledger, msgspec.json.decode(content, type=Row))
            if origin.mode:
                rows.write_metadata(ledger, "mode", origin.mode)
            record.execute("UPDATE ledgers SET is_retired = 1 WHERE id = ?", (origin.id,))
            record.execute(
                "INSERT OR IGNORE INTO sources SELECT key, ? FROM sources WHERE ledger_id = ?",
                (ledger_id, origin.id),
            )
        record.execute("DELETE FROM charges WHERE ledger_id = ?", (ledger_id,))
        self.update(record, ledger, with_sources=not origins or bool(self.data_sources))
        return restored_count

    def retire_ledgers(self, record: sqlite3.Connection) -> list[PrivacyCost]:
        """Stop counting the ledgers at `ledger_path`, and return what each had spent."""
        retired = self.list_replaced_ledgers(record, None)
        record.executemany(
            "UPDATE ledgers SET is_retired = 1 WHERE id = ?", [(other.id,) for other in retired]
        )
        return [_read_spent(record, other.id) for other in retired]

    def record_reset(self, record: sqlite3.Connection, ledger: sqlite3.Connection, description: str) -> None:
        """Record that the new `ledger` disregards all earlier spending."""
        self.update(record, ledger, with_sources=False)
        ledger_id = rows.read_ledger_id(ledger, self.ledger_path.name)
        record.execute("UPDATE ledgers SET follows_reset = 1 WHERE id = ?", (ledger_id,))
        date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        record.execute(
            "INSERT INTO resets VALUES (?, ?, ?)", (date, sources.encode_path(self.ledger_path), description)
        )

    def _format_recovery_advice(self) -> str:
        return (
            f"Nothing was charged. {self.format_command('recover')} restores the charges. If the data is test data, "
            f"{self.format_command('reset')} starts again."
        )

    def _list_related(self, record: sqlite3.Connection, own: RecordedLedger | None) -> list[RecordedLedger]:
        """Return the other ledgers that have spent on the same data."""
        related = {}
        for key in self._list_keys():
            condition = "id IN (SELECT ledger_id FROM sources WHERE key = ?)"
            for other in _select_spending_ledgers(record, condition, key):
                if own and (other.id == own.id or max(own, other).follows_reset):
                    continue
                if self._is_other_site(other):
                    continue
                if key.startswith(sources.FILE_KEY_PREFIX) or not other.is_superseded:
                    related[other.id] = other
        return sorted(related.values())

    def _is_other_site(self, other: RecordedLedger) -> bool:
        """Return whether `other` belongs to another site of this deployment, which may filter the same table."""
        config = self.config
        return (
            config is not None
            and config.deployment is not None
            and (other.study, other.mode) == (config.name, "deployment")
            and other.site != self.site_name
            and any(site.name == other.site for site in config.sites)
        )

    def _list_keys(self) -> list[str]:
        assert self.config is not None
        # This key catches a change of the name's case, even if the data is a frame.
        names = f"{self.config.name} {self.site_name or ''}".casefold()
        keys = [f"study {sources.encode_path(self.config.directory)} {names} {get_mode(self.config)}"]
        return keys + [key for source in self.data_sources for key in sources.list_source_keys(source)]

    def _get_file_ids(self) -> dict[str, str | None]:
        """Return the files that must all be new for a new budget to start. An id of None never counts as new."""
        assert self.config is not None
        if any(source.url for source in self.data_sources):
            return {}
        paths = [source.path for source in self.data_sources if source.path]
        if not paths:
            site_tables = sources.list_stored_tables(site.source for site in self.config.sites)
            paths = [table.path for table in site_tables if table.path and table.path.exists()]
        paths = (paths or [self.config.directory]) + ([self.config.path] if self.config.path else [])
        return {sources.encode_path(path): sources.get_file_id(path) for path in paths}


def find_state_directory(study_directory: Path) -> Path:
    """Return the directory of the spending record.

    It is the one that VEILSUM_STATE_DIR names, or else the user's state directory. A user who has none and cannot
    create one, such as a system service with no home, gets one in `study_directory`.
    """
    if directory := os.environ.get(STATE_DIRECTORY_VARIABLE):
        return Path(directory).expanduser().absolute()
    default_directory = _get_default_directory()
    if default_directory is not None:
        existing = next(path for path in (default_directory, *default_directory.parents) if path.exists())
        if existing == default_directory or (existing.is_dir() and os.access(existing, os.W_OK)):
            return default_directory
    return study_directory / FALLBACK_DIRECTORY_NAME


def get_mode(config: StudyConfig) -> Mode:
    return "deployment" if config.deployment else "local"


@contextlib.contextmanager
def open_ledger(path: Path) -> Iterator[sqlite3.Connection | None]:
    """Open a snapshot of the ledger at `path`, in either format."""
    with storage.open_for_reading(path) as connection:
        if connection is not None:
            rows.prepare_for_reading(connection)
        yield connection


def _get_default_directory() -> Path | None:
    try:
        directory = platformdirs.user_state_path("veilsum", appauthor=False)
    except RuntimeError:  # the user has no home directory
        return None
    return directory if directory.is_absolute() else None


def _find_ledger(record: sqlite3.Connection, ledger_id: str | None) -> RecordedLedger | None:
    row = record.execute("SELECT * FROM ledgers WHERE id = ?", (ledger_id,)).fetchone()
    return RecordedLedger(*row) if row else None


def _select_spending_ledgers(
    record: sqlite3.Connection, condition: str, value: str
) -> Sequence[RecordedLedger]:
    query = (
        f"SELECT * FROM ledgers WHERE {condition} AND NOT is_retired "
        "AND EXISTS (SELECT 1 FROM charges WHERE ledger_id = id) ORDER BY sequence"
    )
    return [RecordedLedger(*row) for row in record.execute(query, (value,))]


def _read_last_row(record: sqlite3.Connection, ledger_id: str) -> Row:
    query = "SELECT content FROM charges WHERE ledger_id = ? ORDER BY number DESC LIMIT 1"
    return msgspec.json.decode(record.execute(query, (ledger_id,)).fetchone()[0], type=Row)


def _read_spent(record: sqlite3.Connection, ledger_id: str) -> PrivacyCost:
    return msgspec.json.decode(_read_last_row(record, ledger_id).spent, type=PrivacyCost)


def _is_behind(record: sqlite3.Connection, ledger: sqlite3.Connection, ledger_id: str) -> bool:
    """Return whether `ledger` lacks the last recorded charge, or has a release open that was closed."""
    query = "SELECT number FROM charges WHERE ledger_id = ? ORDER BY number DESC LIMIT 1"
    last_number = record.execute(query, (ledger_id,)).fetchone()
    if last_number is None:
        return False
    recorded_row = _read_last_row(record, ledger_id)
    stored = ledger.execute(
        "SELECT date, spent, digest FROM charges LEFT JOIN releases USING (number) WHERE number = ?",
        last_number,
    ).fetchone()
    # A ledger in format 1 has no digests.
    if stored not in [
        (recorded_row.date, recorded_row.spent, digest) for digest in (recorded_row.digest, None)
    ]:
        return True
    query = "SELECT 1 FROM charges WHERE ledger_id = ? AND number = ? AND NOT is_open"
    open_numbers = ledger.execute(
        "SELECT number FROM releases WHERE status != 'answered' AND status = 'open'"
    )
    return any(record.execute(query, (ledger_id, number)).fetchone() for (number,) in open_numbers.fetchall())


def _is_same_file(first: Path, second: Path) -> bool:
    try:
        return first.samefile(second)
    except OSError:
        return False
