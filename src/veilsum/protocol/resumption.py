"""Resuming a release under its first charge: a party's claim on that charge, and a site's journal of its last step.

Claim: over all attempts at one release, a site contributes to each step at most one vector, for one set of parameters,
and signs at most one list of survivors. With secure aggregation, nobody then learns two different totals for one step.
Assumption: the site's journal and its state directory are not rolled back together. docs/protocol.md has the argument.
"""

import hashlib
import secrets
from collections.abc import Callable
from typing import Self

import msgspec
import numpy as np
from msgspec.structs import replace

from veilsum import trust
from veilsum.config import identity
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig
from veilsum.errors import LedgerError, ProtocolError
from veilsum.ledger import Charge, Ledger, LedgerEntry
from veilsum.ledger.history import SpendingHistory
from veilsum.ledger.journal import Journal
from veilsum.plan import Plan
from veilsum.protocol import messages

SEED_BYTES = 32

_STEP_KEY = "last step"
_VECTOR_KEY = "last vector"
_SEED_KEY = "enclave seed"


class UnresumableError(LedgerError):
    """A charged release cannot be resumed without risking a second total for a step."""


class ReleaseClaim:
    """One party's exclusive hold on a release, which it pays for once. Leaving its block releases the journal.

    Args:
        ledger: The party's ledger.
        release_id: The id of the release, new or charged.
        charge: What the release costs if it has not been charged.
        fingerprint: The result of `compute_fingerprint`.

    Attributes:
        entry: The ledger entry, once the release has been charged.
        is_resumed: Whether it had been charged before this claim.
    """

    def __init__(self, ledger: Ledger, release_id: str, charge: Charge, fingerprint: str) -> None:
        self.ledger = ledger
        self.release_id = release_id
        self._charge = charge
        self._fingerprint = fingerprint
        self.journal = ledger.open_journal(release_id)
        # The entry is read under the journal's lock, so no other process can charge or close it meanwhile.
        try:
            self.entry = ledger.get_entry_by_release_id(release_id)
        except BaseException:
            self.journal.close()
            raise
        self.is_resumed = self.entry is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def resume(self, *, holds_data: bool) -> None:
        """Raise unless the charged release is this one and is unfinished. Then tie the new authorization to it.

        A party that `holds_data` also needs the journal that it wrote before. A coordinator's protects nobody.
        """
        entry = self.entry
        assert entry is not None
        if not entry.is_resumable:
            raise ProtocolError(
                "Its ledger shows that this authorization was already charged, and that the release is closed. "
                "Submit the request again."
            )
        difference = self._charge.request_record.find_difference(entry.charge.request_record)
        if difference or entry.fingerprint != self._fingerprint:
            raise UnresumableError(
                f"Charge {entry.number} paid for a different {difference or 'plan, [trust] or [sites]'}. To resume "
                "it, restore the study file and the version of veilsum that began it."
            )
        if holds_data and (self.journal.id != entry.journal_id or self.journal.is_rolled_back):
            raise UnresumableError(
                f"The journal of charge {entry.number} is missing or out of date, so a step might be answered twice. "
                f"To resume the release, restore the latest {self.journal.path.name}."
            )
        if self._charge.authorization_id not in (None, entry.charge.authorization_id):
            assert self._charge.authorization_id is not None
            self.ledger.add_authorization(entry, self._charge.authorization_id)

    def ensure_charged(self, history: SpendingHistory | None = None) -> LedgerEntry:
        """Charge the ledger unless the release has been charged. `history` replaces the ledger's own."""
        if self.entry is None:
            sentences = (history or self.ledger.read_history()).describe(self.ledger.policy.whole_budget)
            charge = replace(self._charge, guarantee=f"{self._charge.guarantee} {sentences}".strip())
            self.entry = self.ledger.add_charge(charge, self.release_id, self._fingerprint, self.journal.id)
        return self.entry

    def record_answer(self, answer: bytes) -> LedgerEntry:
        assert self.entry is not None
        self.entry = self.ledger.record_answer(self.entry, answer)
        return self.entry

    def close(self) -> None:
        """Release the journal, and delete it unless the release can be resumed."""
        # Ask the ledger, since an interrupt may have come between a commit and the update of `entry`.
        try:
            entry = self.ledger.get_entry_by_release_id(self.release_id)
            if entry is None or not entry.is_resumable:
                self.journal.delete()
        except LedgerError:
            pass
        finally:
            self.journal.close()


class JournalledStep(msgspec.Struct, frozen=True):
    """The last step to which a site contributed."""

    index: int
    input_digest: bytes  # of its parameters and, with an enclave, of what determines the enclave's noise
    dtype: str
    absent: tuple[int, ...] | None = (
        None  # the sites outside the survivor list that it signed, if it signed one
    )


class ShareJournal:
    """A site's last contribution to a release. Each value is on disk before the message that depends on it leaves."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        encoded_step = journal.read_value(_STEP_KEY)
        self.last_step = msgspec.msgpack.decode(encoded_step, type=JournalledStep) if encoded_step else None

    def get_enclave_seed(self) -> bytes:
        """Return this site's secret share of the seed of the enclave's noise, which is the same in every attempt."""
        seed = self._journal.read_value(_SEED_KEY)
        if seed is None:
            seed = secrets.token_bytes(SEED_BYTES)
            self._journal.write_values({_SEED_KEY: seed})
        return seed

    def check_step_index(self, step_index: int) -> None:
        if self.last_step and step_index < self.last_step.index:
            raise ProtocolError(
                f"Received step_index={step_index}; expected at least {self.last_step.index}. A release resumes at "
                "its last step, and an earlier step is never answered again."
            )

    def get_share(
        self, step_index: int, inputs: tuple[bytes, bytes], compute_share: Callable[[], trust.RingArray]
    ) -> trust.RingArray:
        """Return the journalled share of step `step_index`, or else journal and return `compute_share()`.

        `inputs` are the step's parameters and the digest of the enclave's noise. A repeated step must have the same.
        """
        self.check_step_index(step_index)
        input_digest = b"".join(hashlib.sha256(part).digest() for part in inputs)
        if self.last_step and step_index == self.last_step.index:
            if input_digest != self.last_step.input_digest:
                raise ProtocolError(
                    f"Step {step_index} was answered for other parameters or other enclave noise, and has only one "
                    "total. Resume it with the software that began it."
                )
            return np.frombuffer(self._journal.read_value(_VECTOR_KEY) or b"", self.last_step.dtype)
        share = np.ascontiguousarray(compute_share())
        step = JournalledStep(step_index, input_digest, share.dtype.str)
        self._journal.write_values({_STEP_KEY: msgspec.msgpack.encode(step), _VECTOR_KEY: share.tobytes()})
        self.last_step = step
        return share

    def record_survivors(self, absent: tuple[int, ...]) -> None:
        """Journal the sites that are `absent` from the last step's total, unless another list was signed for it."""
        step = self.last_step
        assert step is not None
        if step.absent is None:
            step = replace(step, absent=absent)
            self._journal.write_values({_STEP_KEY: msgspec.msgpack.encode(step)})
            self.last_step = step
        elif step.absent != absent:
            raise ProtocolError(
                f"It signed another survivor list for step {step.index}. Two totals over different sites would "
                "reveal a site's vector."
            )


def compute_fingerprint(config: StudyConfig, release: Release, plan: Plan) -> str:
    """Return a digest of what every attempt at `release` must share, apart from its request.

    `config` has the release's own trust model. Keys are left out, so that they can be rotated.
    """
    settings = config.trust
    return identity.compute_digest(
        [
            messages.compute_plan_digest(plan),
            [release.name, release.found_bounds, release.model, release.allocation],
            [settings.model, settings.sites_per_person, settings.colluders, settings.dropouts],
            [site.name for site in config.sites],
            str(trust.compute_fallback_cost(config, plan)),
        ]
    ).hex()
