"""Sites' signatures on named bounds and models: how a coordinator collects them and an analyst checks them.

An honest site signs one value per name. Two sets of `quorum` sites share more than `colluders` sites, hence an honest
one, so at most one value per name has a quorum. The roster's thresholds imply quorum ≤ sites − dropouts.
"""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from veilsum.analyses import registry
from veilsum.config.requests import BoundsRequest
from veilsum.config.schema import StudyConfig
from veilsum.ledger import Ledger, LedgerEntry
from veilsum.protocol import attempt, dependencies, recovery, session

UNCONFIRMED_NOTE = (
    "Unconfirmed: too few sites signed a receipt for this value, so it may differ from the value in their ledgers. "
    "Start the sites that took part and read it again, or make the release again under a new name."
)

type ReceiptsByName = dict[str, dict[int, bytes]]  # signatures by release name and site index


def is_confirmed(
    config: StudyConfig, entry: LedgerEntry, receipts: Mapping[str, Mapping[int, bytes]]
) -> bool:
    """Return whether `entry` has a quorum of valid receipts, or is not a named bounds estimate or model."""
    name = entry.charge.name
    if name is None or entry.answer is None:
        return True
    value = dependencies.decode_dependency(entry)
    if value is None:
        return not isinstance(entry.charge.request_record.request, BoundsRequest)
    roster = session.build_roster(config)
    quorum = (roster.size + roster.colluders) // 2 + 1
    return dependencies.count_receipts(config, roster, name, value, receipts.get(name, {})) >= quorum


def mark_unconfirmed(entry: LedgerEntry) -> LedgerEntry:
    """Return the answered `entry` with UNCONFIRMED_NOTE as its answer's first note."""
    assert entry.answer is not None
    answer = registry.decode_answer(entry.answer)
    return replace(
        entry, answer=msgspec.json.encode(replace(answer, notes=(UNCONFIRMED_NOTE, *answer.notes)))
    )


class ReceiptStore:
    """The coordinator's receipts. They persist, so a confirmed answer stays confirmed while sites are offline."""

    def __init__(self, config: StudyConfig, transport: session.Transport) -> None:
        self._config = config
        self._transport = transport
        self._ledger = Ledger.from_config(config)

    def read_receipts(self, entries: Iterable[LedgerEntry]) -> ReceiptsByName:
        """Return the stored receipts for the named releases in `entries`."""
        return self._ledger.read_receipts([entry.charge.name for entry in entries if entry.charge.name])

    def list_unconfirmed(self, entries: list[LedgerEntry]) -> list[str]:
        """Return the names of the `entries` that lack a quorum of stored receipts."""
        receipts = self.read_receipts(entries)
        return [
            entry.charge.name
            for entry in entries
            if entry.charge.name and not is_confirmed(self._config, entry, receipts)
        ]

    def collect_receipts(self, names: list[str], stage: session.Stage) -> None:
        """Request and store receipts for `names`. `stage` selects the timeout. No release may be running."""
        if not names:
            return
        # A site that missed the end of a release first receives its answer.
        site_indices = recovery.synchronize_sites(self._transport, self._config, stage).states
        self._ledger.store_receipts(attempt.collect_receipts(self._transport, site_indices, names, stage))
