"""The privacy filter: it accepts a charge only if the total stays within the budget, and records it durably.

Claim: the accepted charges add up to at most the budget, and a charge is on disk when `add_charge` returns. Adding
(ε, δ), or adding ρ, is valid for adaptively chosen releases. Assumption: the ledger file is not deleted or rolled back
together with the spending record (record.py).

`LedgerPolicy` and `Charge` are the stored format: read docs/ledger.md before changing them.
"""

import contextlib
import datetime
import functools
import math
import operator
import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.accounting.budget import compute_max_pure_epsilon, convert_rho_to_epsilon, format_decimal
from veilsum.accounting.joint import JointAllocation
from veilsum.config.identity import RequestRecord
from veilsum.config.requests import BoundsEstimate, Request
from veilsum.config.schema import DataSource, MemoryLedgers, PrivacyUnit, StudyConfig
from veilsum.errors import BudgetExceeded, LedgerError, ProtocolError, QueryError
from veilsum.ledger import journal, rows, storage
from veilsum.ledger.history import SpendingHistory, is_valid_cost
from veilsum.ledger.journal import Journal
from veilsum.ledger.record import SpendingRecord, find_state_directory, get_mode, open_ledger
from veilsum.ledger.rows import Mode, Row, Totals
from veilsum.ledger.sources import list_stored_tables
from veilsum.sql.expressions import normalize_name

MAX_RELEASE_SECONDS = 24 * 3600
WRITE_PROBE_BYTES = 2**15
# A journal with no charge may belong to a release that another process is starting.
UNCHARGED_JOURNAL_SECONDS = 3600

_INFINITY = Decimal("Infinity")
_SIGNED_TOTALS_KEY = "signed totals"

_memory_release_lock = threading.RLock()  # replaces the lock file for in-memory ledgers


class LedgerPolicy(msgspec.Struct, frozen=True):
    """The guarantee given to the people in the data. After the first charge it can only become stricter."""

    budget: PrivacyCost
    unit: str  # "row", "person" or "device"; `Ledger` converts the text that older person-level rows hold
    sites_per_person: int
    fallback_epsilon: Decimal | None = None  # the budget that holds if every enclave is compromised
    unit_column: str | None = None  # the normalized name of the id column, if `unit` is "person"

    @classmethod
    def from_config(cls, config: StudyConfig) -> LedgerPolicy:
        trust = config.trust
        policy = cls(config.budget.get_spendable(), "row", trust.sites_per_person, trust.fallback_epsilon)
        return policy.with_unit_column(config.privacy_unit.column) if config.privacy_unit else policy

    @property
    def whole_budget(self) -> PrivacyCost:
        """The budget in the study file. A budget in ρ keeps half of its δ for the conversion to ε."""
        return self.budget + PrivacyCost(delta=self.budget.delta) if self.budget.rho else self.budget

    def with_unit_column(self, column: str) -> LedgerPolicy:
        """Return the policy for the privacy unit that `column` identifies."""
        return replace(self, unit="person", unit_column=normalize_name(column))

    def covers_fallback_cost(self, fallback_total: Decimal) -> bool:
        """Return whether `fallback_epsilon` holds for charges whose `fallback_amount`s sum to `fallback_total`."""
        if self.fallback_epsilon is None:
            return True
        if self.budget.rho and fallback_total.is_finite():
            return convert_rho_to_epsilon(fallback_total, self.budget.delta) <= self.fallback_epsilon
        return fallback_total <= self.fallback_epsilon

    def check_compatible_with(self, previous: LedgerPolicy, ledger_name: str) -> None:
        """Raise LedgerError if this policy is weaker than `previous`, or protects a different unit."""
        if bool(self.budget.rho) != bool(previous.budget.rho):
            raise LedgerError(
                f"The budget changed between epsilon and rho after spending began ({ledger_name}). "
                "Restore the previous [budget]."
            )
        if not self.budget.fits_within(previous.budget):
            raise LedgerError(
                f"The budget grew from {previous.budget} to {self.budget} after spending began ({ledger_name}). "
                "A budget applies for the lifetime of the data. Restore the previous value."
            )
        if previous.fallback_epsilon and (self.fallback_epsilon or _INFINITY) > previous.fallback_epsilon:
            raise LedgerError(
                f"fallback_epsilon was {previous.fallback_epsilon} when spending began ({ledger_name}), and cannot "
                "be raised or removed. It applies for the lifetime of the data. Restore the previous value."
            )
        for key, previous_value, value in (
            ("unit", previous.unit, self.unit),
            ("unit.column", previous.unit_column, self.unit_column),
            ("sites_per_person", previous.sites_per_person, self.sites_per_person),
        ):
            if value != previous_value:
                raise LedgerError(
                    f"The privacy unit changed after spending began ({ledger_name}): {key} was {previous_value} and "
                    f"is now {value}. Earlier charges do not cover the new unit. Restore the previous value."
                )


class Charge[R: Request = Request](msgspec.Struct, frozen=True):
    """The record of one release. `bounds`, `mechanism` and `guarantee` are for display only."""

    name: str | None
    request_record: RequestRecord[R] = msgspec.field(name="asked")
    why: str
    cost: PrivacyCost  # the guarantee of this release by itself
    budget_charge: PrivacyCost = msgspec.field(name="debit")  # the amount taken from the budget
    bounds: tuple[str, ...]
    mechanism: str
    trust: str
    guarantee: str
    found_bounds: tuple[BoundsEstimate, ...] = msgspec.field(default=(), name="found")
    analyst: str | None = None  # who authorized it, in a deployment
    authorization_id: str | None = msgspec.field(default=None, name="order")
    fallback: PrivacyCost | None = None  # under `layered`, the amount taken from the fallback budget
    simulated: bool = False  # whether it relied on an enclave that no hardware protects
    colluders: int | None = None  # this and `dropouts` are None for a single table, and in older rows
    dropouts: int | None = None
    fallback_epsilon: Decimal | None = None  # under `layered`, the lifetime fallback budget at that time
    allocation: JointAllocation | None = None  # the joint charge that the release draws on

    @property
    def fallback_amount(self) -> Decimal:
        """The cost if the enclave is compromised, in the unit of the budget: ε or ρ."""
        return rows.compute_fallback_amount(self.trust, self.budget_charge, self.fallback)


class LedgerEntry[R: Request = Request](msgspec.Struct, frozen=True):
    """A row of the ledger."""

    number: int
    date: datetime.datetime
    charge: Charge[R]
    answer: bytes | None = None  # JSON; None if the release did not finish
    release_id: str | None = None  # the same in every party's ledger; None in format 1
    is_resumable: bool = False  # whether the release is neither answered nor abandoned
    fingerprint: str | None = None  # a digest of what a resumed attempt must keep unchanged
    journal_id: str | None = None


class ReleaseOutcome(NamedTuple):
    """An answered entry, and whether it was replayed from the ledger at no cost."""

    entry: LedgerEntry
    replayed: bool


class _StoredUnit(msgspec.Struct):
    privacy_unit: PrivacyUnit | None = msgspec.field(default=None, name="person")


class _StoredUnitCharge(msgspec.Struct):
    """The part of a stored charge that states its privacy unit."""

    request_record: _StoredUnit = msgspec.field(name="asked")


class Ledger(msgspec.Struct, frozen=True):
    """One party's ledger. It caches nothing, so threads and processes can share a file."""

    path: Path
    policy: LedgerPolicy
    charge_type: Any = Charge  # `Charge` with the union of the request types, for decoding
    memory_ledgers: MemoryLedgers | None = None  # if not None, it holds the database under `path.name`
    mode: Mode = "local"
    # None in memory, on a device, and at a deployed coordinator, which holds no data and recovers from the sites.
    record: SpendingRecord | None = None

    @classmethod
    def from_config(
        cls, config: StudyConfig, site_name: str | None = None, sources: Sequence[DataSource] = ()
    ) -> Ledger:
        """Return the ledger NAME.ledger in the study's directory, or NAME.SITE.ledger for `site_name`.

        `sources` is the data that its charges are for, with their related tables. A caller that only reads the ledger
        can leave it out.
        """
        stem = config.name if site_name is None else f"{config.name}.{site_name}"
        request_union = functools.reduce(operator.or_, config.request_types.values())
        charge_type = Charge[request_union]  # type: ignore[valid-type]
        mode = get_mode(config)
        path = config.directory / f"{stem}.ledger"
        record = None
        if config.memory_ledgers is None:
            path = _select_path(path, mode)
            if site_name is not None or config.deployment is None:
                directory = find_state_directory(config.directory)
                record = SpendingRecord(directory, path, config, site_name, list_stored_tables(sources))
        return cls(path, LedgerPolicy.from_config(config), charge_type, config.memory_ledgers, mode, record)

    def format_command(self, config: StudyConfig, action: str, *arguments: str) -> str:
        """Return the command line of `veilsum ledger action` for this ledger of the study `config`."""
        record = self.record or SpendingRecord(find_state_directory(config.directory), self.path, config)
        return record.format_command(action, *arguments)

    def check_policy(self) -> None:
        """Raise LedgerError if the ledger cannot be read, or the study contradicts it."""
        with self._open_for_reading() as connection:
            self._read_totals(connection)

    def check_writable(self) -> None:
        """Raise LedgerError unless a charge could be recorded now. This writes to the ledger and the record."""
        with self._open_for_writing(check_studies=True) as (connection, record):
            self._check_signed_totals(connection)
            # Deleting the content again leaves free pages, which the charge then uses.
            rows.write_metadata(connection, "write probe", bytes(WRITE_PROBE_BYTES))
            connection.execute("DELETE FROM metadata WHERE key = 'write probe'")
            if record is not None:
                record.execute("INSERT INTO write_probe VALUES (zeroblob(?))", (WRITE_PROBE_BYTES,))
                record.execute("DELETE FROM write_probe")

    def get_spent(self) -> PrivacyCost:
        """Return the total of all charges. Raise LedgerError if the ledger is known to lack some."""
        return self.get_totals().spent

    def get_totals(self) -> Totals:
        """Return the total of all charges, and their total if every enclave were compromised."""
        with self._open_with_record() as (connection, record):
            if self.record:
                self.record.check_position(record, connection, allow_copy=True)
            self._check_signed_totals(connection)
            return self._read_totals(connection)

    def check_budget(self, cost: PrivacyCost, fallback_amount: Decimal = Decimal(0)) -> None:
        """Raise BudgetExceeded or LedgerError if `add_charge` would reject these amounts now."""
        with self._open_with_record() as (connection, record):
            if self.record:
                self.record.check_position(record, connection)
                self.record.check_other_studies(record, connection)
            self._check_signed_totals(connection)
            self._check_amounts(self._read_totals(connection), cost, fallback_amount)

    def check_charges(self, charges: Sequence[Charge]) -> None:
        """Raise unless `add_charge` would now accept each of `charges` in turn."""
        payable: list[Charge] = []
        earlier: list[Charge] = []
        if any(charge.allocation for charge in charges):
            with self._open_for_reading() as connection:
                earlier = self._list_joint_charges(connection)
        for charge in charges:
            payable.append(_get_payable(charge, [*earlier, *payable] if charge.allocation else ()))
        cost = sum((charge.budget_charge for charge in payable), PrivacyCost())
        fallback_amount = functools.reduce(
            rows.ROUND_UP.add, (c.fallback_amount for c in payable), Decimal(0)
        )
        try:
            self.check_budget(cost, fallback_amount)
        except BudgetExceeded as error:
            config = self.record.config if self.record else None
            if not any(charge.allocation and charge.budget_charge != PrivacyCost() for charge in payable):
                raise
            reserve = _compute_reserve(self.get_spent() + cost, self.policy.budget, config)
            raise BudgetExceeded(
                f"{str(error).partition(' Nothing was')[0]} Nothing was charged. {reserve}"
            ) from None

    def add_charge(
        self,
        charge: Charge,
        release_id: str | None = None,
        fingerprint: str | None = None,
        journal_id: str | None = None,
    ) -> LedgerEntry:
        """Check `charge` against the budget and append it, in one transaction.

        The other arguments identify the release and its journal. Without a journal, it cannot be resumed.
        """
        date = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        release_id = release_id or rows.create_id()
        with self._open_for_writing(check_studies=True) as (connection, _):
            self._check_signed_totals(connection)
            if charge.allocation:
                charge = _get_payable(charge, self._list_joint_charges(connection))
            self._check_amounts(self._read_totals(connection), charge.budget_charge, charge.fallback_amount)
            if _find_authorized_row(connection, charge.authorization_id) or rows.select_rows(
                connection, "release_id = ?", release_id
            ):
                raise ProtocolError(
                    "This authorization was already charged, and is valid for one release. Submit the request again."
                )
            row = self._build_row(
                LedgerEntry(0, date, charge, None, release_id, True, fingerprint, journal_id)
            )
            rows.write_metadata(connection, "mode", self.mode)
            row = rows.append_row(connection, row)
        return LedgerEntry(
            row.number, date, charge, None, release_id, bool(fingerprint), fingerprint, journal_id
        )

    def add_authorization(self, entry: LedgerEntry, authorization_id: str) -> None:
        """Record that `authorization_id` resumed `entry`, so that it cannot also pay for a new release."""
        with self._open_for_writing() as (connection, _):
            row = _find_authorized_row(connection, authorization_id)
            if row is None:
                connection.execute(
                    "INSERT INTO authorizations VALUES (?, ?)", (authorization_id, entry.number)
                )
            elif row.release_id != entry.release_id:
                raise ProtocolError("This authorization was already charged. Submit the request again.")

    def record_answer(self, entry: LedgerEntry, answer: bytes) -> LedgerEntry:
        """Store the JSON `answer` of `entry`. An answer that is already stored is never replaced."""
        self._close_entry(entry, answer.decode())
        return replace(entry, answer=answer, is_resumable=False)

    def abandon_entry(self, entry: LedgerEntry) -> None:
        """Mark an unanswered `entry` as never to be resumed. Its charge stands."""
        self._close_entry(entry, None)

    def import_entries(self, entries: Sequence[LedgerEntry], origin: str) -> int:
        """Add the charges and answers in `entries` that the ledger lacks, whatever the budget. Return their number."""
        for entry in entries:
            costs = (entry.charge.budget_charge, entry.charge.cost, entry.charge.fallback or PrivacyCost())
            if not (entry.release_id and all(map(is_valid_cost, costs))):
                raise ProtocolError(
                    f"An entry from {origin} has no id or an invalid cost. Nothing was recovered."
                )
        with self._open_for_writing() as (connection, _):
            joint_charges = self._list_joint_charges(connection)
            imported_count = 0
            for entry in entries:
                # Each party debits a joint charge with the first release that it joins, which can differ between them.
                is_new = not rows.select_rows(connection, "release_id = ?", entry.release_id or "")
                if entry.charge.allocation and is_new:
                    with contextlib.suppress(QueryError):  # a second run under one name keeps its debit
                        entry = replace(entry, charge=_get_payable(entry.charge, joint_charges))
                    joint_charges.append(entry.charge)
                imported_count += rows.merge_row(connection, self._build_row(entry))
            if imported_count:
                rows.write_metadata(connection, "mode", self.mode)
                rows.append_event(
                    connection, "recovery", f"Recovered {imported_count} entries from {origin}."
                )
        return imported_count

    def require_totals(self, totals: Totals, signed_at: datetime.datetime) -> None:
        """Refuse all charges until the ledger covers `totals`, which it had at `signed_at`, or is reset."""
        with self._open_for_reading() as connection:
            resets = [event for event in rows.list_events(connection) if event.kind == "reset"]
            if rows.read_totals(connection).covers(totals) or any(
                datetime.datetime.fromisoformat(event.date) > signed_at for event in resets
            ):
                return
        with self._open_for_writing() as (connection, _):
            self._check_signed_totals(connection)  # keeps an earlier requirement that is still unmet
            rows.write_metadata(connection, _SIGNED_TOTALS_KEY, rows.encode_json(totals))
        self.get_totals()

    def get_answered_entry(self, name: str) -> LedgerEntry | None:
        """Return the entry that answered the release `name`, if there is one."""
        # In format 1, a dry run may have left answers from other rows in a deployment's ledger.
        is_own = "order_id IS NOT NULL" if self.mode == "deployment" else "TRUE"
        entries = self._select_entries(f"name = ? AND answer IS NOT NULL AND {is_own}", name)
        return entries[0] if entries else None

    def get_authorized_entry(self, authorization_id: str) -> LedgerEntry | None:
        """Return the entry that was charged or resumed under `authorization_id`, if there is one."""
        with self._open_for_reading() as connection:
            self._read_totals(connection)
            row = _find_authorized_row(connection, authorization_id)
            return self._decode_entry(row) if row else None

    def get_entry_by_release_id(self, release_id: str) -> LedgerEntry | None:
        """Return the entry of the release `release_id`, if there is one."""
        entries = self._select_entries("release_id = ?", release_id)
        return entries[0] if entries else None

    def list_entries(self, after: int = 0, limit: int = -1) -> list[LedgerEntry]:
        """Return up to `limit` entries with numbers above `after`. A negative `limit` returns all."""
        return self._select_entries("number > ? ORDER BY number LIMIT ?", after, limit)

    def list_unfinished_entries(self) -> list[LedgerEntry]:
        """Return the entries of the releases that are running or can be resumed, oldest first."""
        condition = "number IN (SELECT number FROM releases WHERE status != 'answered' AND status = 'open')"
        return self._select_entries(f"{condition} AND fingerprint IS NOT NULL ORDER BY number")

    def list_unanswered_ids(self, limit: int) -> list[str]:
        """Return the ids of the latest `limit` releases that have no answer."""
        query = "SELECT release_id FROM releases WHERE status != 'answered' ORDER BY +number DESC LIMIT ?"
        with self._open_for_reading() as connection:
            return [release_id for (release_id,) in connection.execute(query, (limit,))] if connection else []

    def select_answered_ids(self, release_ids: Sequence[str]) -> list[str]:
        """Return those of `release_ids` that have an answer."""
        query = "SELECT 1 FROM releases WHERE release_id = ? AND status = 'answered'"
        with self._open_for_reading() as connection:
            if connection is None:
                return []
            return [
                release_id
                for release_id in release_ids
                if connection.execute(query, (release_id,)).fetchone()
            ]

    def get_last_shared_id(self) -> str | None:
        """Return the id of the latest release that has the same id in other parties' ledgers."""
        query = (
            "SELECT coalesce(release_id, order_id) FROM charges LEFT JOIN releases USING (number) "
            "WHERE fingerprint IS NOT NULL OR order_id IS NOT NULL ORDER BY number DESC"
        )
        with self._open_for_reading() as connection:
            row = connection.execute(query).fetchone() if connection else None
        return row[0] if row else None

    def list_allocations(self) -> list[JointAllocation]:
        """Return the joint charges that were paid, oldest first."""
        with self._open_for_reading() as connection:
            charges = self._list_joint_charges(connection)
        return [charge.allocation for charge in charges if charge.allocation and _pays_allocation(charge)]

    def read_history(self) -> SpendingHistory:
        """Return the spending of the study's `previous_studies`, and the date of the last reset."""
        if self.record is None or self.record.config is None:
            return SpendingHistory()
        config = self.record.config
        costs: dict[str, PrivacyCost | None] = dict.fromkeys(config.previous_studies)
        has_other_unit = False
        with self._open_with_record() as (connection, record):
            reset_dates = [event.date[:10] for event in rows.list_events(connection) if event.kind == "reset"]
            for name in costs:
                for row in self.record.list_previous_rows(record, connection, name) or self._read_unrecorded(
                    name
                ):
                    policy = _decode_policy(row.terms, row.charge)
                    has_other_unit |= policy.unit != self.policy.unit
                    spent = msgspec.json.decode(row.spent, type=PrivacyCost)
                    spent = spent.with_implied_epsilon(policy.whole_budget)
                    costs[name] = (costs[name] or PrivacyCost()) + PrivacyCost(spent.epsilon, spent.delta)
        return SpendingHistory(costs, has_other_unit, max(reset_dates, default=None))

    def store_site_statements(self, statements: Mapping[str, bytes]) -> None:
        """Store each site's latest signed statement of its spending, by site name."""
        if statements:
            with self._open_for_writing() as (connection, _):
                for site_name, statement in statements.items():
                    rows.write_metadata(connection, f"statement {site_name}", statement)

    def read_site_statements(self) -> dict[str, bytes]:
        """Return what `store_site_statements` stored."""
        query = "SELECT substr(key, 11), value FROM metadata WHERE key GLOB 'statement *'"
        with self._open_for_reading() as connection:
            return dict(connection.execute(query)) if connection else {}

    def store_receipts(self, receipts: dict[str, dict[int, bytes]]) -> None:
        """Store signatures, given by release name and site index."""
        receipt_rows = [
            (name, site_index, signature)
            for name, signatures in receipts.items()
            for site_index, signature in signatures.items()
        ]
        if receipt_rows:
            with self._open_for_writing() as (connection, _):
                connection.executemany("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?)", receipt_rows)

    def read_receipts(self, names: list[str]) -> dict[str, dict[int, bytes]]:
        """Return the stored signatures for `names`, by release name and site index."""
        with self._open_for_reading() as connection:
            if connection is None:
                return {}
            query = "SELECT site_index, signature FROM receipts WHERE name = ?"
            return {name: found for name in names if (found := dict(connection.execute(query, (name,))))}

    def open_journal(self, release_id: str) -> Journal:
        """Lock and return the journal of the release `release_id`, creating it if necessary."""
        path = self._get_journal_path(release_id)
        if self.memory_ledgers is not None:
            return Journal(path, databases=self.memory_ledgers.databases)
        return Journal(path, self.record.directory if self.record else None)

    def has_journal(self, release_id: str) -> bool:
        path = self._get_journal_path(release_id)
        return path.exists() if self.memory_ledgers is None else path.name in self.memory_ledgers.databases

    def delete_stale_journals(self, kept_ids: Collection[str] = ()) -> None:
        """Delete the journals that a crash left behind, of releases that are closed or were never charged."""
        if self.memory_ledgers is not None:
            return
        for release_id, path in list_journal_paths(self.path).items():
            with contextlib.suppress(LedgerError, OSError):
                entry = self.get_entry_by_release_id(release_id)
                is_old = time.time() - path.stat().st_mtime > UNCHARGED_JOURNAL_SECONDS
                if not entry.is_resumable if entry else is_old and release_id not in kept_ids:
                    self.open_journal(release_id).delete()

    def lock_named_release(self) -> contextlib.AbstractContextManager[object]:
        """Return the lock to hold while making a named release, so that concurrent requests pay for it once."""
        if self.memory_ledgers is not None:
            return _memory_release_lock
        return storage.acquire_lock(self.path.with_name(f"{self.path.name}-lock"), MAX_RELEASE_SECONDS)

    @contextlib.contextmanager
    def _open_for_writing(
        self, *, check_studies: bool = False
    ) -> Iterator[tuple[sqlite3.Connection, sqlite3.Connection | None]]:
        """Open transactions on the ledger and on the spending record, after checking one against the other."""
        with contextlib.ExitStack() as stack:
            record = None
            if self.memory_ledgers is not None:
                if self.memory_ledgers.process_id != os.getpid():
                    raise LedgerError(
                        "An in-memory ledger cannot be charged in another process, where its budget would be "
                        "duplicated. Give Study.from_dict a directory."
                    )
                databases = self.memory_ledgers.databases
                connection = stack.enter_context(
                    storage.open_in_memory(databases, self.path.name, writable=True)
                )
            else:
                if self.record:
                    record = stack.enter_context(self.record.open_for_writing())
                    if not self.path.exists():  # refuse before creating a file where the lost one belongs
                        self.record.check_position(record, None)
                rows.migrate_file(self.path)
                connection = stack.enter_context(storage.open_for_writing(self.path))
            rows.prepare_for_writing(connection, self.path.name)
            self._read_totals(connection)
            if self.record:
                self.record.check_position(record, connection)
                if check_studies:
                    self.record.check_other_studies(record, connection)
            yield connection, record
            if self.record and record is not None and rows.read_mode(connection):
                self.record.update(record, connection, with_sources=check_studies)

    @contextlib.contextmanager
    def _open_for_reading(self) -> Iterator[sqlite3.Connection | None]:
        if self.memory_ledgers is None:
            with open_ledger(self.path) as connection:
                yield connection
            return
        with storage.open_in_memory(
            self.memory_ledgers.databases, self.path.name, writable=False
        ) as connection:
            rows.prepare_for_reading(connection)
            yield connection

    @contextlib.contextmanager
    def _open_with_record(self) -> Iterator[tuple[sqlite3.Connection | None, sqlite3.Connection | None]]:
        with (
            self.record.open_for_reading() if self.record else contextlib.nullcontext() as record,
            self._open_for_reading() as connection,
        ):
            yield connection, record

    def _get_journal_path(self, release_id: str) -> Path:
        return self.path.with_name(f"{self.path.name}-{release_id}{journal.SUFFIX}")

    def _close_entry(self, entry: LedgerEntry, answer: str | None) -> None:
        with self._open_for_writing() as (connection, _):
            for row in rows.select_rows(connection, "release_id = ?", entry.release_id or ""):
                rows.close_row(connection, row, answer)

    def _select_entries(self, condition: str, *parameters: str | int) -> list[LedgerEntry]:
        with self._open_for_reading() as connection:
            self._read_totals(connection)  # validates the policy
            return [self._decode_entry(row) for row in rows.select_rows(connection, condition, *parameters)]

    def _list_joint_charges(self, connection: sqlite3.Connection | None) -> list[Charge]:
        query = "SELECT charge FROM charges WHERE name IS NOT NULL AND charge ->> 'allocation' IS NOT NULL"
        encoded_charges = connection.execute(f"{query} ORDER BY number") if connection else ()
        return [_decode_joint_charge(encoded, self.charge_type) for (encoded,) in encoded_charges]

    def _read_unrecorded(self, study_name: str) -> list[Row]:
        """Return the last row of the ledger of `study_name` in the same directory, which may predate the record."""
        assert self.record is not None
        site_suffix = f".{self.record.site_name}" if self.record.site_name else ""
        path = self.path.with_name(f"{study_name}{site_suffix}.ledger")
        if path.name.casefold() == self.path.name.casefold():
            return []
        with open_ledger(path) as connection:
            return rows.select_rows(connection, "TRUE ORDER BY number DESC LIMIT 1")

    def _build_row(self, entry: LedgerEntry) -> Row:
        charge = entry.charge
        unanswered_status: rows.Status = "open" if entry.is_resumable else "abandoned"
        return Row(
            date=entry.date.isoformat(),
            name=charge.name,
            authorization_id=charge.authorization_id,
            charge=rows.encode_json(charge),
            terms=rows.encode_json(self.policy),
            answer=entry.answer.decode() if entry.answer else None,
            release_id=entry.release_id,
            fingerprint=entry.fingerprint,
            journal_id=entry.journal_id,
            status="answered" if entry.answer else unanswered_status,
        )

    def _decode_entry(self, row: Row) -> LedgerEntry:
        charge = msgspec.json.decode(row.charge, type=self.charge_type)
        if charge.fallback and charge.fallback_epsilon is None:  # an older row has it only in its policy
            policy = msgspec.json.decode(row.terms, type=LedgerPolicy)
            charge = replace(charge, fallback_epsilon=policy.fallback_epsilon)
        return LedgerEntry(
            number=row.number,
            date=msgspec.convert(row.date, datetime.datetime),
            charge=charge,
            answer=row.answer.encode() if row.answer else None,
            release_id=row.release_id or row.authorization_id,
            is_resumable=row.status == "open" and row.fingerprint is not None,
            fingerprint=row.fingerprint,
            journal_id=row.journal_id,
        )

    def _read_totals(self, connection: sqlite3.Connection | None) -> Totals:
        """Return the totals, after checking `mode` and `policy` against the stored ones."""
        query = "SELECT terms, charge FROM charges ORDER BY number DESC LIMIT 1"
        last_row = connection.execute(query).fetchone() if connection else None
        if last_row is None:
            return Totals()
        if rows.read_mode(connection) != self.mode:
            raise LedgerError(
                f"A dry run and a deployment never share a ledger, and {self.path} now belongs to the other. "
                "Load the study again."
            )
        policy = self.policy
        policy.check_compatible_with(_decode_policy(*last_row), self.path.name)
        totals = rows.read_totals(connection)
        if not policy.covers_fallback_cost(totals.fallback_amount):
            raise LedgerError(
                f"fallback_epsilon = {policy.fallback_epsilon} cannot hold: the releases in {self.path.name} would "
                "cost more if their enclave were compromised. Restore the previous [trust]."
            )
        return totals

    def _check_signed_totals(self, connection: sqlite3.Connection | None) -> None:
        encoded_totals = rows.read_metadata(connection, _SIGNED_TOTALS_KEY)
        if encoded_totals is None or self.record is None:
            return
        signed_totals = msgspec.json.decode(encoded_totals, type=Totals)
        totals = rows.read_totals(connection)
        if not totals.covers(signed_totals):
            raise LedgerError(
                f"The ledger {self.path.name} is behind what its site signed before: it has {totals.spent} spent, "
                f"and the site signed {signed_totals.spent}. Nothing was charged. "
                f"{self.record.format_command('recover', '--key', 'KEY')} fetches the missing charges."
            )

    def _check_amounts(self, totals: Totals, cost: PrivacyCost, fallback_amount: Decimal) -> None:
        # A release that draws on a joint charge is already paid for, even if the budget was lowered since.
        if cost != PrivacyCost():
            self._check_cost(totals.spent, cost)
        if not self.policy.covers_fallback_cost(rows.ROUND_UP.add(totals.fallback_amount, fallback_amount)):
            raise BudgetExceeded(
                "With the earlier releases, this would exceed fallback_epsilon. Nothing was charged. Ask for less."
            )

    def _check_cost(self, spent: PrivacyCost, cost: PrivacyCost) -> None:
        budget = self.policy.budget
        if (spent + cost).fits_within(budget):
            return
        remaining = budget.subtract(spent)
        if remaining.epsilon or remaining.rho:
            remaining_text = str(remaining)
            advice = _suggest_smaller_cost(cost, remaining)
        else:
            remaining_text = "nothing"
            advice = "Releases already made can still be shown."
        raise BudgetExceeded(
            f"This needs {cost}, but {remaining_text} is left of {budget}. Nothing was charged. {advice}"
        )


def list_journal_paths(ledger_path: Path) -> dict[str, Path]:
    """Return the journals of the ledger at `ledger_path`, by release id."""
    prefix = f"{ledger_path.name}-"
    with contextlib.suppress(OSError):
        names = [entry.name for entry in os.scandir(ledger_path.parent) if entry.name.startswith(prefix)]
        return {
            release_id: ledger_path.with_name(name)
            for name in names
            if name.endswith(journal.SUFFIX)
            and len(release_id := name[len(prefix) : -len(journal.SUFFIX)]) == 32
        }
    return {}


def _select_path(path: Path, mode: Mode) -> Path:
    """Return `path`, unless a ledger of the other mode has taken it. No study's or site's name contains "+"."""
    other_path = path.with_stem(f"{path.stem}+{mode}")
    if other_path.exists():
        return other_path
    with (
        contextlib.suppress(LedgerError),
        open_ledger(path) as connection,
    ):  # the first use reports any damage
        if rows.read_mode(connection) not in (None, mode):
            return other_path
    return path


def _find_authorized_row(connection: sqlite3.Connection | None, authorization_id: str | None) -> Row | None:
    numbers = (
        "SELECT number FROM charges WHERE order_id = ?1 UNION SELECT number FROM authorizations WHERE id = ?1"
    )
    found = (
        rows.select_rows(connection, f"number IN ({numbers})", authorization_id) if authorization_id else []
    )
    return found[0] if found else None


@functools.lru_cache(maxsize=512)
def _decode_joint_charge(encoded_charge: str, charge_type: Any) -> Charge:
    """Decode once. Each row of a joint plan holds every share, and each release reads every row."""
    charge: Charge = msgspec.json.decode(encoded_charge, type=charge_type)
    return charge


def _pays_allocation(charge: Charge) -> bool:
    allocation = charge.allocation
    paid = (charge.budget_charge, charge.fallback)
    return allocation is not None and paid == (allocation.cost, allocation.fallback_cost)


def _get_payable(charge: Charge, earlier_charges: Sequence[Charge]) -> Charge:
    """Return `charge`, at no cost if one of `earlier_charges` paid for the allocation that it draws on."""
    members = [earlier for earlier in earlier_charges if earlier.allocation == charge.allocation]
    if any(member.name == charge.name for member in members):
        raise QueryError(
            f"The release {charge.name!r} has used its share of the joint charge, which pays for one run. Remove it "
            "from [releases] so that the others can run, or state its epsilon to pay for it from the reserve."
        )
    if not any(map(_pays_allocation, members)):
        return charge
    return replace(charge, budget_charge=PrivacyCost(), fallback=charge.fallback and PrivacyCost())


def _compute_reserve(needed: PrivacyCost, budget: PrivacyCost, config: StudyConfig | None) -> str:
    """Return the advice for a joint charge that would bring the spending to `needed`."""
    amounts = zip(msgspec.structs.astuple(needed), msgspec.structs.astuple(budget), strict=True)
    shortfall = max((amount - limit) / limit for amount, limit in amounts if limit)
    reserve = math.ceil(1000 * (shortfall + Decimal(config.reserve))) / 1000 if config else 0
    setting = f"Set [budget] reserve = {reserve:g}" if 0 < reserve < 1 else "Raise [budget] reserve"
    return f"{setting}, so that the releases share only what is left."


def _decode_policy(encoded_policy: str, encoded_charge: str) -> LedgerPolicy:
    """Decode the policy of a row. An older person-level row has the id column only in its charge."""
    policy = msgspec.json.decode(encoded_policy, type=LedgerPolicy)
    if policy.unit in ("row", "person", "device"):
        return policy
    privacy_unit = msgspec.json.decode(encoded_charge, type=_StoredUnitCharge).request_record.privacy_unit
    return policy.with_unit_column(privacy_unit.column) if privacy_unit else policy


def _suggest_smaller_cost(cost: PrivacyCost, remaining: PrivacyCost) -> str:
    if cost.delta and not remaining.delta:
        return "There is no δ to spend, so leave delta out."
    if not remaining.rho:
        return "Ask for less."
    if cost.delta > remaining.delta:
        return f"Partition selection can spend at most delta = {format_decimal(remaining.delta)}."
    max_epsilon = math.floor(compute_max_pure_epsilon(Fraction(remaining.rho)) * 1000) / 1000
    return (
        f"Ask for at most rho = {format_decimal(remaining.rho)}, or epsilon = {max_epsilon:g} with no delta."
    )
