"""Keeping the coordinator's ledger and the sites' ledgers consistent after a crash or a restored backup.

A coordinator takes a charge or an answer from the sites only if more than `colluders` of them report the same one. A
site signs its spending, and the coordinator returns the latest statement before each release, so a site notices when
its ledger and its spending record were rolled back together. A dishonest coordinator can withhold that statement.
"""

import datetime
from collections import Counter
from typing import NamedTuple

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from veilsum.analyses import registry
from veilsum.config.schema import StudyConfig
from veilsum.ledger import Ledger, LedgerEntry
from veilsum.ledger.rows import Totals
from veilsum.protocol import authorization, messages
from veilsum.protocol.messages import SiteState, Stage, Transport

MAX_PAGE_ENTRIES = 200
MAX_PAGE_BYTES = 2**26
MAX_STATE_BYTES = 2**19

_STATEMENT_LABEL = b"veilsum spending 1\0"
_SIGNATURE_BYTES = 64


class Synchronization(NamedTuple):
    """The sites' replies by site index, and the number of entries that the coordinator recovered from them."""

    states: dict[int, SiteState]
    refusals: dict[int, messages.Refusal]
    imported_count: int


class _SpendingStatement(msgspec.Struct, frozen=True):
    study: str
    date: datetime.datetime
    totals: Totals


def synchronize_sites(
    transport: Transport, config: StudyConfig, stage: Stage = "propose", release_id: str | None = None
) -> Synchronization:
    """Recover what the coordinator's ledger lacks, and tell sites of releases that closed without them.

    No release may be running. Each site also reports its progress in the release `release_id`.
    """
    ledger = Ledger.from_config(config)
    statements = ledger.read_site_statements()
    unanswered_ids = ledger.list_unanswered_ids(messages.MAX_LISTED_RELEASES)
    outgoing = {
        site_index: messages.encode_message(
            messages.GetState(release_id, unanswered_ids, statements.get(site.name, b""))
        )
        for site_index, site in enumerate(config.sites)
    }
    states = {}
    refusals = {}
    for site_index, reply in transport(outgoing, stage, MAX_STATE_BYTES).items():
        response = messages.decode_response(reply)
        if isinstance(response, messages.Refusal):
            refusals[site_index] = response
        elif (state := messages.decode_body(response, SiteState)) is not None:
            states[site_index] = state
    ledger.store_site_statements(
        {
            config.sites[site_index].name: state.statement
            for site_index, state in states.items()
            if state.statement
        }
    )

    last_ids = {state.last_release_id for state in states.values() if state.last_release_id}
    unknown_ids = {last_id for last_id in last_ids if ledger.get_entry_by_release_id(last_id) is None}
    ahead_count = sum(
        bool(state.answered_ids) or state.last_release_id in unknown_ids for state in states.values()
    )
    quorum = get_quorum(config)
    imported_count = 0
    if ahead_count >= quorum:
        imported_count = ledger.import_entries(_fetch_entries(transport, list(states), quorum), "the sites")
    _close_releases(transport, ledger, states, stage)
    return Synchronization(states, refusals, imported_count)


def get_quorum(config: StudyConfig) -> int:
    """Return the number of sites among which at least one is honest."""
    return min(config.trust.colluders + 1, len(config.sites))


def select_agreed_entries(entries_by_site: list[list[LedgerEntry]], quorum: int) -> list[LedgerEntry]:
    """Return the charges that at least `quorum` sites hold, each with the answer that as many hold, if any."""
    entries_by_key: dict[bytes, list[LedgerEntry]] = {}
    for entries in entries_by_site:
        for entry in {entry.release_id: entry for entry in entries if _is_shared(entry)}.values():
            # Each site words the guarantee for itself, and has a later authorization if it joined late.
            charge = replace(entry.charge, guarantee="", authorization_id=None, analyst=None, why="")
            key = msgspec.json.encode([entry.release_id, entry.fingerprint, charge])
            entries_by_key.setdefault(key, []).append(entry)
    agreed_entries = [
        _merge_reports(entries, quorum) for entries in entries_by_key.values() if len(entries) >= quorum
    ]
    return sorted(agreed_entries, key=lambda entry: entry.date.timestamp())


def read_entries_page(ledger: Ledger, after: int) -> list[LedgerEntry]:
    """Return a site's entries with numbers above `after`, as many as fit in one reply."""
    entries: list[LedgerEntry] = []
    byte_count = 0
    for entry in ledger.list_entries(after, MAX_PAGE_ENTRIES):
        if len(entry.answer or b"") > MAX_PAGE_BYTES // 2:
            entry = replace(entry, answer=None, is_resumable=False)
        byte_count += len(messages.encode_message(entry))
        if entries and byte_count > MAX_PAGE_BYTES // 2:
            break
        entries.append(entry)
    return entries


def sign_spending(config: StudyConfig, ledger: Ledger, private_key: Ed25519PrivateKey) -> bytes:
    """Return a site's signed statement of its totals. A dry run has temporary keys, and signs none."""
    if config.deployment is None:
        return b""
    statement = _SpendingStatement(config.name, datetime.datetime.now(datetime.UTC), ledger.get_totals())
    content = msgspec.json.encode(statement)
    return private_key.sign(_STATEMENT_LABEL + content) + content


def check_statement(
    config: StudyConfig, ledger: Ledger, private_key: Ed25519PrivateKey, signed: bytes
) -> bytes:
    """Raise LedgerError if the site's ledger is behind the statement `signed`. Return a newer one, if there is one."""
    signature = signed[:_SIGNATURE_BYTES]
    content = signed[_SIGNATURE_BYTES:]
    signed_totals = Totals()
    public_key = private_key.public_key().public_bytes_raw()
    if authorization.verify_signature(public_key, signature, _STATEMENT_LABEL + content):
        statement = msgspec.json.decode(content, type=_SpendingStatement)
        if statement.study == config.name:
            ledger.require_totals(statement.totals, statement.date)
            signed_totals = statement.totals
    return b"" if ledger.get_totals() == signed_totals else sign_spending(config, ledger, private_key)


def _is_shared(entry: LedgerEntry) -> bool:
    """Return whether `entry` has the same id at every party. A dry run's entry in format 1 does not."""
    return entry.release_id is not None and bool(entry.fingerprint or entry.charge.authorization_id)


def _merge_reports(entries: list[LedgerEntry], quorum: int) -> LedgerEntry:
    """Return the most common form of one charge that several sites hold, with the answer that `quorum` of them hold."""
    charge_votes = Counter(msgspec.json.encode(entry.charge) for entry in entries)
    entry = max(entries, key=lambda entry: charge_votes[msgspec.json.encode(entry.charge)])
    answer_votes = Counter(entry.answer for entry in entries if entry.answer)
    is_authorized = any(entry.charge.authorization_id for entry in entries)
    return replace(
        entry,
        charge=replace(entry.charge, authorization_id=entry.release_id if is_authorized else None),
        answer=next(
            (answer for answer, vote_count in answer_votes.most_common(1) if vote_count >= quorum), None
        ),
        is_resumable=any(entry.is_resumable for entry in entries),
        journal_id=None,
    )


def _fetch_entries(transport: Transport, site_indices: list[int], quorum: int) -> list[LedgerEntry]:
    entries_by_site: dict[int, list[LedgerEntry]] = {site_index: [] for site_index in site_indices}
    positions = dict.fromkeys(site_indices, 0)
    while len(positions) >= quorum:  # so that fewer sites cannot keep this loop running
        outgoing = {
            index: messages.encode_message(messages.GetEntries(after)) for index, after in positions.items()
        }
        replies = transport(outgoing, "step", MAX_PAGE_BYTES)
        positions = {}
        for site_index, reply in replies.items():
            page = messages.decode_body(
                messages.decode_response(reply), list[LedgerEntry[registry.AnyRequest]]
            )
            if page and 0 < page[-1].number < 2**62:
                entries_by_site[site_index] += page
                positions[site_index] = page[-1].number
    return select_agreed_entries(list(entries_by_site.values()), quorum)


def _close_releases(transport: Transport, ledger: Ledger, states: dict[int, SiteState], stage: Stage) -> None:
    """Send each site the outcome of the releases that it still has open, although they are closed."""
    sites_by_id: dict[str, list[int]] = {}
    for site_index, state in states.items():
        for release_id in set(state.open_ids):
            sites_by_id.setdefault(release_id, []).append(site_index)
    silent_sites: set[int] = set()
    for release_id, site_indices in sites_by_id.items():
        entry = ledger.get_entry_by_release_id(release_id)
        if entry is None or entry.is_resumable:
            continue
        message = messages.encode_message(messages.Close(entry.answer, release_id, entry.answer is None))
        outgoing = {site_index: message for site_index in site_indices if site_index not in silent_sites}
        silent_sites |= outgoing.keys() - transport(outgoing, stage, MAX_STATE_BYTES).keys()
