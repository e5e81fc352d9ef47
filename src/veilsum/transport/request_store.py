"""A site's request database: its approval queue, its audit log and the state of its process.

The site, the console and `veilsum requests` share it. It is the SQLite file STUDY.SITE.requests, beside the ledger.

Claim: one approval pays for at most one charge, of exactly the request that the owner was shown. An approval is bound
to a digest of the request, its analyst and its plan. Every authorization is linked to the approval before the site
acts on it, and the approval is spent as soon as the ledger holds any linked authorization, so a crash cannot revive it.
"""

import contextlib
import datetime
import hashlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.config.schema import StudyConfig
from veilsum.errors import InputError, LedgerError, ProtocolError, suggest_name
from veilsum.ledger import Ledger, storage
from veilsum.results.base import cost_to_dict
from veilsum.transport import api
from veilsum.transport.control import MAX_REASON_LENGTH, ApprovalMode
from veilsum.transport.request_summary import RequestSummary, format_question

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"VSRQ")
BUSY_TIMEOUT_SECONDS = 30
LOCK_TIMEOUT_SECONDS = 1

MAX_PENDING_PER_ANALYST = 100
MAX_EVENTS_PER_AUTHORIZATION = 100
MAX_UNSIGNED_EVENTS_PER_HOUR = 100
REQUEST_LIFETIME = datetime.timedelta(days=30)

_SCHEMA = (
    """CREATE TABLE requests (
        id TEXT PRIMARY KEY,
        digest BLOB NOT NULL,
        state TEXT NOT NULL,
        received_at TEXT NOT NULL,
        summary BLOB NOT NULL,
        reason TEXT NOT NULL DEFAULT '',
        is_reported INTEGER NOT NULL DEFAULT 0
    )""",
    "CREATE INDEX requests_by_state ON requests (state)",
    "CREATE TABLE authorizations (id TEXT PRIMARY KEY, request_id TEXT NOT NULL)",
    "CREATE INDEX authorizations_by_request ON authorizations (request_id)",
    "CREATE TABLE events (number INTEGER PRIMARY KEY, time TEXT NOT NULL, authorization_id TEXT, event BLOB NOT NULL)",
    "CREATE INDEX events_by_authorization ON events (authorization_id, time)",
    "CREATE TABLE settings (key TEXT PRIMARY KEY, value BLOB NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)

RequestState = Literal["pending", "approved", "declined", "withdrawn", "expired", "charged"]
Outcome = Literal[
    "queued", "approved", "declined", "withdrawn", "expired", "refused", "accepted", "interrupted", "released"
]


class QueuedRequest(msgspec.Struct, frozen=True):
    """A row of the approval queue. `reason` is the owner's text for a declined request."""

    id: str
    state: RequestState
    received_at: datetime.datetime
    summary: RequestSummary
    reason: str


class AuditEvent(msgspec.Struct, frozen=True, kw_only=True):
    """A row of the audit log. `analyst` is None if the request had no valid signature."""

    time: datetime.datetime = msgspec.field(default_factory=lambda: _get_time())
    outcome: Outcome
    analyst: str | None
    name: str | None
    question: str
    why: str
    cost: PrivacyCost | None
    detail: str = ""
    request_id: str | None = None
    authorization_id: str | None = None

    def to_record(self) -> dict[str, Any]:
        """Return the event as a flat record, for JSON and CSV."""
        return {
            "time": self.time.isoformat(),
            "analyst": self.analyst,
            "outcome": self.outcome,
            "name": self.name,
            "question": self.question,
            "why": self.why,
            **(cost_to_dict(self.cost) if self.cost else {"epsilon": None, "delta": None}),
            "detail": self.detail,
            "request": self.request_id,
            "authorization": self.authorization_id,
        }


class SiteHealth(msgspec.Struct, frozen=True, kw_only=True):
    """The state that a site's process last recorded. Only the site's owner sees it."""

    process_id: int
    version: str
    started_at: datetime.datetime
    data: str | None = None  # an absolute path or a URL
    data_loaded_at: datetime.datetime | None = None
    is_connected: bool = False
    connection_error: str = ""
    data_error: str = ""
    study_error: str = ""


class RequestStore:
    """The request database of the site `site_name`. It caches nothing, so threads and processes can share the file."""

    def __init__(self, config: StudyConfig, site_name: str) -> None:
        self.path = config.directory / f"{config.name}.{site_name}.requests"
        self.ledger = Ledger.from_config(config, site_name)
        self._site_name = site_name

    # The site's side

    def find_request(self, authorization_id: str) -> QueuedRequest | None:
        """Return the request to which `authorization_id` is linked, if any."""
        with self._open_transaction() as connection:
            return self._find_linked_request(connection, authorization_id)

    def queue_request(self, authorization_id: str, digest: bytes, summary: RequestSummary) -> QueuedRequest:
        """Link `authorization_id` to the open request that has `digest`, or to a new pending one, and return it."""
        with self._open_transaction() as connection:
            self._close_finished_requests(connection)
            linked = self._find_linked_request(connection, authorization_id)
            if linked and linked.state in ("declined", "withdrawn", "expired"):
                return linked
            # An analyst who was disconnected when a request was declined is told so once.
            requests = self._select_requests(
                connection,
                "digest = ? AND (state IN ('pending', 'approved') OR state = 'declined' AND NOT is_reported)",
                digest,
            )
            request = (
                requests[0]
                if requests
                else self._insert_request(connection, authorization_id, digest, summary)
            )
            connection.execute(
                "INSERT OR REPLACE INTO authorizations VALUES (?, ?)", (authorization_id, request.id)
            )
            return request

    def mark_reported(self, request_id: str) -> None:
        """Record that the coordinator has been told that `request_id` was declined."""
        with self._open_transaction() as connection:
            connection.execute("UPDATE requests SET is_reported = 1 WHERE id = ?", (request_id,))

    def record_failure(self, event: AuditEvent) -> None:
        """Withdraw the pending request of `event`. Otherwise log `event`, unless its cause is already logged."""
        assert event.authorization_id is not None
        with self._open_transaction() as connection:
            request = self._find_linked_request(connection, event.authorization_id)
            if request and request.state == "pending":
                self._set_state(connection, request, "withdrawn", event.detail)
            elif not (request and request.state in ("declined", "withdrawn", "expired")):
                outcomes = {
                    logged.outcome for logged in self._select_events(connection, event.authorization_id)
                }
                if not outcomes & {"refused", "interrupted", "released"}:
                    self._insert_event(connection, event)

    def record_event(self, event: AuditEvent) -> None:
        """Append `event` to the audit log.

        The coordinator cannot fill the disk: an authorization's events are distinct and limited in number, and
        unsigned requests are limited in rate.
        """
        with self._open_transaction() as connection:
            if event.authorization_id is None:
                since = (event.time - datetime.timedelta(hours=1)).isoformat()
                (count,) = connection.execute(
                    "SELECT count(*) FROM events WHERE authorization_id IS NULL AND time > ?", (since,)
                ).fetchone()
                if count > MAX_UNSIGNED_EVENTS_PER_HOUR:
                    return
                if count == MAX_UNSIGNED_EVENTS_PER_HOUR:
                    event = replace(
                        event, detail=f"{event.detail} Further unsigned requests this hour are not logged."
                    )
            else:
                events = self._select_events(connection, event.authorization_id)
                if any((logged.outcome, logged.detail) == (event.outcome, event.detail) for logged in events):
                    return
                if len(events) >= MAX_EVENTS_PER_AUTHORIZATION and event.outcome not in (
                    "accepted",
                    "released",
                ):
                    return
            self._insert_event(connection, event)

    @contextlib.contextmanager
    def lock_site(self) -> Iterator[None]:
        """Hold the lock of the site's process. Raise InputError if another process holds it."""
        health = self.get_health()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(storage.acquire_lock(self._lock_path, LOCK_TIMEOUT_SECONDS))
            except LedgerError:
                holder = f" as process {health.process_id}" if health else ""
                raise InputError(
                    f"Site {self._site_name!r} is already running{holder}, which holds {self._lock_path}. "
                    "Stop that process first."
                ) from None
            yield

    def set_approval_mode(self, mode: ApprovalMode) -> None:
        self._write_setting("approval", mode)

    def set_health(self, health: SiteHealth) -> None:
        self._write_setting("health", health)

    # The owner's side

    def list_requests(self, *, include_closed: bool = False) -> list[QueuedRequest]:
        """Return the pending and approved requests, or all requests, oldest first."""
        with self._open_transaction() as connection:
            self._close_finished_requests(connection)
            return self._select_requests(connection, "? OR state IN ('pending', 'approved')", include_closed)

    def get_request(self, request_id: str) -> QueuedRequest | None:
        with self._open_transaction() as connection:
            requests = self._select_requests(connection, "id = ?", request_id)
            return requests[0] if requests else None

    def decide_request(
        self, request_id: str, state: Literal["approved", "declined"], decided_by: str, reason: str = ""
    ) -> QueuedRequest:
        """Approve or decline `request_id`. An approved request can be declined until it is charged."""
        if len(reason) > MAX_REASON_LENGTH:
            raise InputError(f"The reason has {len(reason):,} characters; the limit is {MAX_REASON_LENGTH}.")
        reason = reason.encode(errors="replace").decode()
        with self._open_transaction() as connection:
            self._close_finished_requests(connection)
            requests = self._select_requests(
                connection, "id = ?", request_id.encode(errors="replace").decode()
            )
            if not requests:
                raise InputError(
                    f"Site {self._site_name!r} has no request {request_id!r:.40}. See `veilsum requests list`."
                )
            (request,) = requests
            if request.state == state or (state == "declined" and request.state in ("withdrawn", "expired")):
                return request
            if request.state == "charged":
                raise InputError(f"Request {request.id} has already run, so it cannot be {state}.")
            if request.state not in ("pending", "approved"):
                raise InputError(
                    f"Request {request.id} is {request.state}, so it cannot be approved. The analyst can ask again."
                )
            connection.execute("UPDATE requests SET reason = ? WHERE id = ?", (reason, request.id))
            self._set_state(connection, request, state, f"{decided_by} {reason}".strip())
            return replace(request, state=state, reason=reason)

    def list_events(self, *, offset: int = 0, limit: int = -1) -> list[AuditEvent]:
        """Return up to `limit` events, newest first, after the `offset` newest. A negative `limit` returns all."""
        with self._open_transaction() as connection:
            rows = connection.execute(
                "SELECT event FROM events ORDER BY number DESC LIMIT ? OFFSET ?", (limit, offset)
            )
            return [msgspec.json.decode(event, type=AuditEvent) for (event,) in rows]

    def count_events(self) -> dict[str, int]:
        """Return the number of events by outcome."""
        with self._open_transaction() as connection:
            return dict(
                connection.execute(
                    "SELECT json_extract(CAST(event AS TEXT), '$.outcome'), count(*) FROM events GROUP BY 1"
                )
            )

    def get_approval_mode(self) -> ApprovalMode | None:
        """Return the mode with which the site last started, if it has."""
        mode: ApprovalMode | None = self._read_setting("approval", ApprovalMode)
        return mode

    def get_health(self) -> SiteHealth | None:
        """Return the state that the site last recorded, or None if it has never run."""
        health: SiteHealth | None = self._read_setting("health", SiteHealth)
        return health

    def is_site_running(self) -> bool:
        try:
            with storage.acquire_lock(self._lock_path, 0.05):
                return False
        except LedgerError:
            return True

    # Queries

    @property
    def _lock_path(self) -> Path:
        return self.path.with_name(f"{self.path.name}-lock")

    def _find_linked_request(
        self, connection: sqlite3.Connection, authorization_id: str
    ) -> QueuedRequest | None:
        requests = self._select_requests(
            connection, "id = (SELECT request_id FROM authorizations WHERE id = ?)", authorization_id
        )
        return requests[0] if requests else None

    def _select_requests(
        self, connection: sqlite3.Connection, condition: str, *parameters: object
    ) -> list[QueuedRequest]:
        rows = connection.execute(
            f"SELECT id, state, received_at, summary, reason FROM requests WHERE {condition} ORDER BY rowid",
            parameters,
        )
        return [
            QueuedRequest(
                request_id,
                state,
                datetime.datetime.fromisoformat(received_at),
                msgspec.json.decode(summary, type=RequestSummary),
                reason,
            )
            for request_id, state, received_at, summary, reason in rows
        ]

    def _insert_request(
        self, connection: sqlite3.Connection, authorization_id: str, digest: bytes, summary: RequestSummary
    ) -> QueuedRequest:
        pending = self._select_requests(connection, "state = 'pending'")
        if sum(request.summary.analyst == summary.analyst for request in pending) >= MAX_PENDING_PER_ANALYST:
            raise ProtocolError(
                f"{MAX_PENDING_PER_ANALYST} requests of {summary.analyst!r} already await its owner. Ask again later."
            )
        # Every site derives the same id, so that owners can refer to a request among themselves.
        request_id = hashlib.sha256(digest + authorization_id.encode()).hexdigest()[:12]
        if self._select_requests(connection, "id = ?", request_id):
            raise ProtocolError(
                "The approval for this authorization has been used. Submit the request again."
            )
        request = QueuedRequest(request_id, "pending", _get_time(), summary, "")
        connection.execute(
            "INSERT INTO requests (id, digest, state, received_at, summary) VALUES (?, ?, ?, ?, ?)",
            (
                request.id,
                digest,
                request.state,
                request.received_at.isoformat(),
                msgspec.json.encode(summary),
            ),
        )
        self._insert_event(connection, _build_request_event(request, "queued", "", authorization_id))
        return request

    def _close_finished_requests(self, connection: sqlite3.Connection) -> None:
        """Mark each open request that the ledger has charged, or that is older than `REQUEST_LIFETIME`."""
        for request in self._select_requests(connection, "state IN ('pending', 'approved')"):
            if request.state == "approved" and any(
                map(self.ledger.get_authorized_entry, self._list_authorization_ids(connection, request.id))
            ):
                connection.execute("UPDATE requests SET state = 'charged' WHERE id = ?", (request.id,))
            elif _get_time() - request.received_at > REQUEST_LIFETIME:
                self._set_state(
                    connection, request, "expired", f"It did not run within {REQUEST_LIFETIME.days} days."
                )

    def _list_authorization_ids(self, connection: sqlite3.Connection, request_id: str) -> list[str]:
        rows = connection.execute(
            "SELECT id FROM authorizations WHERE request_id = ? ORDER BY rowid", (request_id,)
        )
        return [authorization_id for (authorization_id,) in rows]

    def _set_state(
        self,
        connection: sqlite3.Connection,
        request: QueuedRequest,
        state: Literal["approved", "declined", "withdrawn", "expired"],
        detail: str,
    ) -> None:
        connection.execute("UPDATE requests SET state = ? WHERE id = ?", (state, request.id))
        authorization_ids = self._list_authorization_ids(connection, request.id) or [""]
        self._insert_event(connection, _build_request_event(request, state, detail, authorization_ids[-1]))

    def _select_events(self, connection: sqlite3.Connection, authorization_id: str) -> list[AuditEvent]:
        rows = connection.execute("SELECT event FROM events WHERE authorization_id = ?", (authorization_id,))
        return [msgspec.json.decode(event, type=AuditEvent) for (event,) in rows]

    def _insert_event(self, connection: sqlite3.Connection, event: AuditEvent) -> None:
        if event.request_id is None and event.authorization_id is not None:
            request = self._find_linked_request(connection, event.authorization_id)
            event = replace(event, request_id=request.id if request else None)
        connection.execute(
            "INSERT INTO events (time, authorization_id, event) VALUES (?, ?, ?)",
            (event.time.isoformat(), event.authorization_id, msgspec.json.encode(event)),
        )

    def _read_setting(self, key: str, value_type: Any) -> Any:
        with self._open_transaction() as connection:
            row = connection.execute("SELECT value FROM settings WHERE key = ?", (key,)).fetchone()
            return msgspec.json.decode(row[0], type=value_type) if row else None

    def _write_setting(self, key: str, value: object) -> None:
        with self._open_transaction() as connection:
            connection.execute(
                "INSERT OR REPLACE INTO settings VALUES (?, ?)", (key, msgspec.json.encode(value))
            )

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction that excludes all others. It is durable when the block ends without an error."""
        try:
            if not self.path.exists():
                # Whoever can write this file can approve requests.
                os.close(os.open(self.path, os.O_CREAT | os.O_WRONLY, 0o600))
            with contextlib.closing(
                sqlite3.connect(self.path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None)
            ) as connection:
                connection.execute("BEGIN IMMEDIATE")
                self._prepare_schema(connection)
                yield connection
                connection.execute("COMMIT")
        except (OSError, sqlite3.Error, msgspec.DecodeError) as error:
            raise LedgerError(
                f"The request database {self.path} cannot be used: {error}. Check that you are the user who runs the "
                "site and that the disk has free space, or restore the file from a backup."
            ) from None

    def _prepare_schema(self, connection: sqlite3.Connection) -> None:
        header = connection.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
        if header == (0, 0):
            for statement in _SCHEMA:
                connection.execute(statement)
        elif header != (APPLICATION_ID, FORMAT_VERSION):
            raise LedgerError(
                f"{self.path} is not a request database of format {FORMAT_VERSION}. Upgrade veilsum, or move the file."
            )


def open_request_store(config: StudyConfig, site_name: str) -> RequestStore:
    """Return the request database of `site_name` for its owner. Raise InputError if the site has not run here."""
    api.require_deployment(config)
    site_names = [site.name for site in config.sites]
    if site_name not in site_names:
        raise InputError(f"The study has no site {site_name!r:.60}. {suggest_name(site_name, site_names)}")
    store = RequestStore(config, site_name)
    if not store.path.exists():
        raise InputError(
            f"There is no {store.path}. Start the site first with `veilsum site`, and run this command on the "
            "site's machine with the same study file."
        )
    return store


def _build_request_event(
    request: QueuedRequest, outcome: Outcome, detail: str, authorization_id: str
) -> AuditEvent:
    summary = request.summary
    return AuditEvent(
        outcome=outcome,
        analyst=summary.analyst,
        name=summary.name,
        question=format_question(summary.question),
        why=summary.why,
        cost=summary.cost,
        detail=detail,
        request_id=request.id,
        authorization_id=authorization_id,
    )


def _get_time() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC).replace(microsecond=0)
