"""The operations of `veilsum ledger` on all ledgers that a study keeps on this machine."""

import contextlib
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from veilsum.analyses import joint, registry
from veilsum.config.schema import StudyConfig
from veilsum.errors import Error, InputError, LedgerError, suggest_name
from veilsum.ledger import Ledger, LedgerEntry, journal, maintenance, rows, storage
from veilsum.ledger.ledger import list_journal_paths
from veilsum.ledger.record import SpendingRecord, find_state_directory
from veilsum.protocol import recovery
lazy from veilsum.transport.client import AnalystClient


class LedgerTarget(NamedTuple):
    """A ledger to operate on. `ledger` is None if it was named by its path, with no study file."""

    record: SpendingRecord
    ledger: Ledger | None = None

    @property
    def path(self) -> Path:
        return self.record.ledger_path

    @property
    def is_recorded(self) -> bool:
        """Whether the spending record covers it. A deployed coordinator relies on the sites instead."""
        return self.ledger is None or self.ledger.record is not None


def list_targets(path: Path, site_name: str | None) -> list[LedgerTarget]:
    """Return the ledgers of the study file at `path`, or the one ledger that `path` is.

    With `site_name`, only that site's is returned. In a deployment, the default is the ledgers that are here.
    """
    if path.suffix == ".ledger":
        if site_name is not None:
            raise InputError("--site needs a study file, not a ledger. Leave it out, or name the study file.")
        path = path.parent.resolve() / path.name
        return [LedgerTarget(SpendingRecord(find_state_directory(path.parent), path))]
    config = registry.load_study_config(path)
    site_names = [site.name for site in config.sites]
    if site_name is not None:
        if site_name not in site_names:
            hint = suggest_name(site_name, site_names) or "It has one table."
            raise InputError(f"The study has no site {site_name!r:.60}. {hint}")
        return [_build_target(config, site_name)]
    targets = [_build_target(config, name) for name in (None, *site_names)]
    if config.deployment is None:
        return targets
    return [target for target in targets if _is_on_this_machine(target)] or targets[:1]


def recover_ledgers(targets: list[LedgerTarget], key_path: Path | None) -> list[int]:
    """Restore each ledger from the spending record and from the other parties. Return the counts of entries.

    Sites' ledgers on this machine are read directly. With `key_path`, the running coordinator is asked too.
    """
    counts = [maintenance.recover_ledger(target.record) if target.is_recorded else 0 for target in targets]
    for index, target in enumerate(targets):
        config = target.record.config
        if config is None or target.ledger is None or not config.sites:
            continue
        if target.record.site_name is None:
            counts[index] += _recover_coordinator(config, target.ledger, key_path)
        elif key_path is not None and config.deployment and len(targets) == 1:
            # Only charges are taken. An answer could make the site sign a second value.
            entries = AnalystClient(config, key_path).list_entries()
            charges = [replace(entry, answer=None, is_resumable=False, journal_id=None) for entry in entries]
            missing = [entry for entry in charges if not _has_entry(target.ledger, entry)]
            missing = _remove_unverified_allocations(config, target.ledger, missing)
            counts[index] += target.ledger.import_entries(missing, "the coordinator")
    return counts


def abandon_release(target: LedgerTarget, number: int) -> None:
    """Give up the unfinished release `number`. Sites learn of it before the next release."""
    record = target.record
    with contextlib.ExitStack() as stack:
        record_connection = stack.enter_context(record.open_for_writing()) if target.is_recorded else None
        open_rows = []
        if target.path.exists() and 0 < number < 2**62:
            connection = stack.enter_context(storage.open_for_writing(target.path))
            if storage.read_format_version(connection) > 1:
                open_rows = rows.select_rows(connection, "number = ? AND status = 'open'", number)
        if not open_rows:
            raise InputError(
                f"{target.path.name} has no unfinished release {number}. `veilsum ledger verify` lists them."
            )
        record.check_position(record_connection, connection)
        journal_path = list_journal_paths(target.path).get(open_rows[0].release_id or "")
        try:
            if journal_path:
                journal.Journal(journal_path, record.directory).delete()
        except journal.JournalInUseError:
            raise
        except LedgerError:  # a damaged journal is a reason to abandon a release
            assert journal_path is not None
            journal.delete_journal_files(journal_path)
        rows.close_row(connection, open_rows[0], None)
        if record_connection is not None:
            record.update(record_connection, connection, with_sources=False)


def _build_target(config: StudyConfig, site_name: str | None) -> LedgerTarget:
    if config.deployment:
        sources = [site.source for site in config.sites if site.name == site_name]
    else:
        sources = [] if site_name else [site.source for site in config.sites] or [config.source]
    ledger = Ledger.from_config(config, site_name, sources)
    record = ledger.record or SpendingRecord(find_state_directory(config.directory), ledger.path, config)
    return LedgerTarget(record, ledger)


def _is_on_this_machine(target: LedgerTarget) -> bool:
    if target.path.exists():
        return True
    with target.record.open_for_reading() as connection:
        return connection is not None and bool(target.record.list_replaced_ledgers(connection, None))


def _has_entry(ledger: Ledger, entry: LedgerEntry) -> bool:
    return ledger.get_entry_by_release_id(entry.release_id or "") is not None


def _remove_unverified_allocations(
    config: StudyConfig, ledger: Ledger, entries: list[LedgerEntry]
) -> list[LedgerEntry]:
    """Return `entries` without the allocations that the site has neither paid for nor derives from `config`.

    An allocation in a ledger pays for later releases, so one that a coordinator made up would create budget.
    """
    allocations = ledger.list_allocations()
    verified_entries = []
    for entry in entries:
        allocation = entry.charge.allocation
        if allocation and allocation not in allocations:
            with contextlib.suppress(Error):
                if allocation == joint.derive_allocation(config, allocations):
                    allocations.append(allocation)
        if allocation not in allocations:
            entry = replace(entry, charge=replace(entry.charge, allocation=None))
        verified_entries.append(entry)
    return verified_entries


def _recover_coordinator(config: StudyConfig, ledger: Ledger, key_path: Path | None) -> int:
    if maintenance.find_file_damage(ledger.path):
        maintenance.archive_ledger(ledger.path, "damaged")
    if key_path is not None and config.deployment:
        return AnalystClient(config, key_path).recover_entries()
    entries_by_site = [Ledger.from_config(config, site.name).list_entries() for site in config.sites]
    entries = recovery.select_agreed_entries(entries_by_site, recovery.get_quorum(config))
    return ledger.import_entries(entries, "the sites") if entries else 0
