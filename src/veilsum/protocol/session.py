"""The coordinator's side of a release: it turns each step into a noisy total, from one table or from the sites."""

from collections.abc import Collection, Sequence
from typing import Protocol

import msgspec

from veilsum import secagg, trust
from veilsum.config import overrides
from veilsum.config.requests import Release, TrainingRequest
from veilsum.config.schema import StudyConfig
from veilsum.config.validation import error_context
from veilsum.errors import AttestationError, BudgetExceeded, Error, PartyError, ReleaseInterrupted
from veilsum.ledger.history import merge_histories
from veilsum.plan import Float64Array, NoisyAggregate, Plan
from veilsum.protocol import messages, recovery
from veilsum.protocol.aggregation import EnclaveRestartedError, EnclaveUnavailableError
from veilsum.protocol.attempt import REPLY_OVERHEAD_BYTES, Attempt, SitesFailedError
from veilsum.protocol.executor import DatasetLoader, PlanExecution
from veilsum.protocol.messages import Stage, Transport
from veilsum.protocol.resumption import ReleaseClaim

__all__ = [
    "LedgerRecovered",
    "MultiSiteSession",
    "Session",
    "SingleTableSession",
    "Stage",
    "Transport",
    "build_roster",
]

MAX_ATTEMPTS_PER_STEP = 4

_MAX_NAMED_SITES = 10  # in one error message
_DROPPED_SITES_KEY = "dropped sites"


class LedgerRecovered(PartyError):
    """The coordinator's ledger gained entries from the sites, so the request must be looked up again."""


class Session(Protocol):
    """The steps of a release that remain to be run. Opening it costs nothing; its first step makes the charge."""

    @property
    def notes(self) -> tuple[str, ...]:
        """Notes to append to the answer."""
        ...

    def skip_step(self, step_index: int, total: NoisyAggregate) -> None:
        """Take note of a step that an earlier session ran."""
        ...

    def run_step(self, step_index: int, parameters: Float64Array) -> NoisyAggregate:
        """Return the noisy total of the next step."""
        ...

    def close(self, answer: bytes | None) -> None:
        """End the session. `answer` is None if it failed."""
        ...


class SingleTableSession:
    """A session on a table in this process."""

    notes: tuple[str, ...] = ()

    def __init__(
        self,
        load_dataset: DatasetLoader,
        config: StudyConfig,
        claim: ReleaseClaim,
        release: Release,
        plan: Plan,
    ) -> None:
        self._execution = PlanExecution(
            config, release, plan, load_dataset(), claim.ledger, claim.ensure_charged
        )

    def skip_step(self, step_index: int, total: NoisyAggregate) -> None:
        self._execution.restore_step(step_index, total)

    def run_step(self, step_index: int, parameters: Float64Array) -> NoisyAggregate:
        self._execution.skip_to_step(step_index)
        return self._execution.compute_noisy_total(step_index, parameters)

    def close(self, answer: bytes | None) -> None:
        """Do nothing: there is no other party to notify."""


class MultiSiteSession:
    """A session across sites. If a party restarts, it repeats the current step in a new attempt."""

    def __init__(
        self,
        transport: Transport,
        roster: secagg.Roster,
        config: StudyConfig,
        claim: ReleaseClaim,
        release: Release,
        plan: Plan,
    ) -> None:
        self._transport = transport
        self._roster = roster
        self._study_config = config
        self._config = overrides.apply_trust_override(config, release.request)
        self._claim = claim
        self._release = release
        self._plan = plan
        self._groups = overrides.get_site_groups(config, release.request)
        self._attempt: Attempt | None = None
        self._reachable_sites = set(range(roster.size))
        self._has_synchronized = False
        encoded_sites = claim.journal.read_value(_DROPPED_SITES_KEY)
        self._dropped_sites = msgspec.msgpack.decode(encoded_sites, type=set[int]) if encoded_sites else set()

    @property
    def notes(self) -> tuple[str, ...]:
        notes = []
        if self._dropped_sites:
            notes.append(f"{self._format_site_names(self._dropped_sites)} dropped out of some or all sums.")
        group_count = len(self._groups)
        if group_count > 1:
            notes.append(
                f"Robust training combined {group_count} groups of sites, of which up to {(group_count - 1) // 2} may "
                "be poisoned. If honest groups differ, it is biased towards the middle ones, and the confidence "
                "intervals do not include that bias."
            )
        return tuple(notes)

    def skip_step(self, step_index: int, total: NoisyAggregate) -> None:
        """Do nothing: a sum depends on earlier steps only through its parameters."""

    def run_step(self, step_index: int, parameters: Float64Array) -> NoisyAggregate:
        step = self._plan.steps[step_index]
        sums = self._sum_step(step_index, parameters)
        contributing_sites = {site_index for group_sum in sums for site_index in group_sum.sites}
        if new_dropouts := set(range(self._roster.size)) - contributing_sites - self._dropped_sites:
            self._dropped_sites |= new_dropouts
            self._claim.journal.write_values(
                {_DROPPED_SITES_KEY: msgspec.msgpack.encode(self._dropped_sites)}
            )
        totals = [
            trust.build_noisy_aggregate(
                overrides.restrict_to_group(self._config, group),
                self._plan,
                step,
                group_sum.vector,
                len(group_sum.sites),
            )
            for group, group_sum in zip(self._groups, sums, strict=True)
        ]
        request = self._release.request
        if isinstance(request, TrainingRequest) and request.robust:
            return trust.aggregate_robustly(totals, median=request.robust == "median")
        return totals[0]

    def close(self, answer: bytes | None) -> None:
        parties = sorted(self._reachable_sites)
        if self._config.trust.uses_enclave:
            parties.append(self._roster.size)
        claim = self._claim
        message = messages.encode_message(
            messages.Close(answer, claim.release_id, is_uncharged=claim.entry is None)
        )
        self._transport(dict.fromkeys(parties, message), "close", REPLY_OVERHEAD_BYTES)

    def _sum_step(self, step_index: int, parameters: Float64Array) -> list[secagg.SecureSum]:
        """Return the sums of the step, starting new attempts while that may help."""
        attempt_count = 0
        while True:
            attempt_count += 1
            is_last = attempt_count == MAX_ATTEMPTS_PER_STEP
            attempt = self._attempt
            self._attempt = None
            try:
                attempt = attempt or self._open_attempt(step_index, waits_for_restarts=not is_last)
                sums = attempt.sum_step(self._plan.steps[step_index].aggregate, parameters)
            except LedgerRecovered:
                raise
            except PartyError as error:
                # A party that is absent while an attempt opens has just been waited for.
                is_absence = attempt is not None and _is_transient(error)
                if is_last or not (is_absence or _is_restart(error)):
                    raise self._build_error(error) from None
                continue
            if not attempt.has_restarted_site:
                self._attempt = attempt
                self._reachable_sites = attempt.active_sites
            return sums

    def _open_attempt(self, step_index: int, waits_for_restarts: bool) -> Attempt:
        """Open an attempt at `step_index`. Charge the coordinator's ledger once every site is ready for its own."""
        claim = self._claim
        states, refusals, imported_count = recovery.synchronize_sites(
            self._transport, self._study_config, "propose", claim.release_id
        )
        self._reachable_sites = set(states)
        is_first = not self._has_synchronized
        self._has_synchronized = True
        if imported_count and is_first:
            raise LedgerRecovered("The coordinator recovered charges from the sites. Ask again.")
        if refusals:
            raise SitesFailedError(refusals, refusals)
        attempt = Attempt(
            self._transport,
            self._roster,
            self._study_config,
            claim,
            self._release,
            self._plan,
            step_index,
            states,
            waits_for_restarts,
        )
        attempt.open()
        if claim.entry is None:
            histories = [claim.ledger.read_history(), *(state.history for state in states.values())]
            claim.ensure_charged(merge_histories(histories))
        return attempt

    def _build_error(self, cause: PartyError) -> Error:
        """Return the error for the analyst. It names the sites that failed, and says whether a charge stands."""
        entry = self._claim.entry
        failed_sites = cause.sites if isinstance(cause, SitesFailedError) else []
        refusals = cause.refusals if isinstance(cause, SitesFailedError) else {}
        sites_by_reason: dict[str, list[int]] = {}
        for site_index in failed_sites:
            refusal = refusals.get(site_index)
            reason = f"refused. {refusal.reason:.900}" if refusal else "did not answer properly."
            sites_by_reason.setdefault(reason, []).append(site_index)
        reasons = [f"{self._format_site_names(sites)} {reason}" for reason, sites in sites_by_reason.items()]
        message = " ".join(reasons) or str(cause)
        refusal_kinds = {refusal.kind for refusal in refusals.values()}
        if "budget" in refusal_kinds and entry is None:
            return BudgetExceeded(message)

        if entry is None:
            message = message if "Nothing was charged" in message else f"{message} Nothing was charged."
        else:
            message += " The release was interrupted, and its charge stands. Ask again to resume it at no further cost."
            if not _is_transient(cause):
                message += (
                    f" To give it up, run `veilsum ledger abandon STUDY {entry.number}` at the coordinator."
                )
        error: PartyError
        if "attestation" in refusal_kinds or isinstance(cause, AttestationError):
            error = AttestationError(message)
        elif entry is None:
            error = PartyError(message)
        else:
            site_names = tuple(self._config.sites[site_index].name for site_index in failed_sites)
            error = ReleaseInterrupted(message, site_names, _is_transient(cause))
        # The transport tells from these whether sites await their owners' approval.
        vars(error)["refusals"] = {
            self._config.sites[index].name: refusal for index, refusal in refusals.items()
        }
        return error

    def _format_site_names(self, site_indices: Collection[int]) -> str:
        names = [repr(self._config.sites[site_index].name) for site_index in sorted(site_indices)]
        text = f"{'Site' if len(names) == 1 else 'Sites'} {', '.join(names[:_MAX_NAMED_SITES])}"
        if len(names) > _MAX_NAMED_SITES:
            text += f" and {len(names) - _MAX_NAMED_SITES} more"
        return text


def build_roster(config: StudyConfig, public_keys: Sequence[bytes] = ()) -> secagg.Roster:
    """Return the roster with the keys that `config` pins, or with `public_keys` in a dry run."""
    with error_context("[trust]"):
        identities = tuple(public_keys or (site.key or b"" for site in config.sites))
        return secagg.Roster(identities, config.trust.colluders, config.trust.dropouts)


def _is_transient(error: PartyError) -> bool:
    """Return whether parties were only absent or restarted."""
    if isinstance(error, SitesFailedError):
        return all(refusal.kind == "restarted" for refusal in error.refusals.values())
    return isinstance(error, EnclaveUnavailableError)


def _is_restart(error: PartyError) -> bool:
    if isinstance(error, SitesFailedError):
        return bool(error.refusals) and _is_transient(error)
    return isinstance(error, EnclaveRestartedError)
