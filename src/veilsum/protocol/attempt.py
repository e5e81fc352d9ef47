"""The coordinator's side of one attempt across sites: it proposes the release, and sums steps until a party fails.

No site's privacy depends on this code. It repeats a step only with the sites that the step's total is tied to, because
they would refuse anything else.
"""

from collections.abc import Collection, Mapping

import numpy as np

from veilsum import secagg
from veilsum.aggregates.neural.updates import get_wire_types
from veilsum.config import identity, overrides
from veilsum.config.requests import Release
from veilsum.config.schema import StudyConfig
from veilsum.errors import PartyError
from veilsum.plan import Aggregate, Float64Array, Plan
from veilsum.protocol import dependencies, messages
from veilsum.protocol.aggregation import (
    Aggregator,
    EnclaveRelay,
    EnclaveUnavailableError,
    GroupedSecureAggregator,
)
from veilsum.protocol.messages import SiteState, Stage, Transport
from veilsum.protocol.resumption import ReleaseClaim

SIGNATURE_BYTES = 64
MAX_EVIDENCE_BYTES = 2**22  # for the evidence and all nonces, in the enclave's first message to each site
REPLY_OVERHEAD_BYTES = 2**16

_BYTES_PER_PEER = 2**9  # for the encrypted shares that a site sends to each of its peers
_COMMITMENTS_KEY = "seed commitments"


class SitesFailedError(PartyError):
    """The attempt cannot go on without `sites`. `refusals` holds the reasons that sites gave, by site index."""

    def __init__(self, sites: Collection[int], refusals: Mapping[int, messages.Refusal]) -> None:
        super().__init__("Too few sites are left.")
        self.sites = sorted(sites)
        self.refusals = {site_index: refusals[site_index] for site_index in sites if site_index in refusals}


class Attempt:
    """One secure aggregation session, which starts at the step `first_step`.

    Args:
        transport: Delivers the messages.
        roster: The pinned sites.
        config: The study, with its own trust model.
        claim: The coordinator's claim on the release.
        release: The release.
        plan: Its plan.
        first_step: The index of the first step that has no total.
        states: The state of each site that is online, by site index.
        waits_for_restarts: Whether a site that restarted fails the attempt, instead of dropping out.

    Attributes:
        active_sites: The sites that replied in the last round.
        has_restarted_site: Whether a site dropped out because it restarted, and so could join a new attempt.
    """

    def __init__(
        self,
        transport: Transport,
        roster: secagg.Roster,
        config: StudyConfig,
        claim: ReleaseClaim,
        release: Release,
        plan: Plan,
        first_step: int,
        states: Mapping[int, SiteState],
        waits_for_restarts: bool,
    ) -> None:
        self._transport = transport
        self._roster = roster
        self._config = config
        self._claim = claim
        self._release = release
        self._plan = plan
        self._first_step = first_step
        self._waits_for_restarts = waits_for_restarts
        self._config_digests = identity.compute_config_digests(config)
        self._plan_digest = messages.compute_plan_digest(plan)
        self._groups = overrides.get_site_groups(config, release.request)
        max_output_size = max(step.aggregate.output_size for step in plan.steps)
        self._max_reply_bytes = REPLY_OVERHEAD_BYTES + _BYTES_PER_PEER * roster.degree + 8 * max_output_size

        repeating_states = {index: state for index, state in states.items() if state.step_index == first_step}
        self._is_repeat = bool(repeating_states)
        self._required_sites, excluded_sites = self._find_signed_survivors(repeating_states)
        self._invited_sites = states.keys() - excluded_sites
        self.active_sites = set(self._invited_sites)
        self.has_restarted_site = False
        self._is_proposed = False
        self._is_vector_sent = False  # in the current step
        self._is_summing = False
        self._refusals: dict[int, messages.Refusal] = {}
        self._receipts: dict[str, dict[int, bytes]] = {}
        self._aggregator: Aggregator | None = None

    def open(self) -> None:
        """Propose the release, and run the setup rounds. Nothing is charged."""
        for group in self._groups:
            offline_sites = set(group) - self._invited_sites
            if len(offline_sites) > self._roster.dropouts or offline_sites & self._required_sites:
                raise SitesFailedError(offline_sites & self._required_sites or offline_sites, {})
        names = dependencies.list_dependency_names(self._release.request)
        self._receipts = collect_receipts(self._transport, self._invited_sites, names, "propose")
        if not overrides.apply_trust_override(self._config, self._release.request).trust.uses_enclave:
            context = messages.compute_context_digest(self._config_digests, self._release, self._plan_digest)
            context = messages.compute_attempt_context(context, self._build_proposal(b""))
            self._aggregator = GroupedSecureAggregator(self._roster, self._groups, context)
            self._run_rounds(self._aggregator.open_session())
            return
        stored_commitments = self._claim.journal.read_value(_COMMITMENTS_KEY)
        relay = EnclaveRelay(
            self._call_enclave,
            self._build_proposal(b""),
            self._plan,
            self._roster.size,
            stored_commitments if self._is_repeat else None,
        )
        self._aggregator = relay
        self._run_rounds(relay.open_session())
        if relay.commitments != stored_commitments:
            self._claim.journal.write_values({_COMMITMENTS_KEY: relay.commitments})

    def sum_step(self, aggregate: Aggregate, parameters: Float64Array) -> list[secagg.SecureSum]:
        """Run the next step, and return its sum in each group."""
        assert self._aggregator is not None
        self._is_summing = True
        self._is_vector_sent = False
        encoded_parameters = np.asarray(parameters, get_wire_types(aggregate)[0]).tobytes()
        sums = self._run_rounds(self._aggregator.sum_step(encoded_parameters, aggregate))
        self._required_sites = set()
        return sums

    def _find_signed_survivors(self, states: Mapping[int, SiteState]) -> tuple[set[int], set[int]]:
        """Return the sites inside and outside the survivor lists that were signed for the first step.

        A site that was offline may hold an outdated list. The latest list is one that none of its members contradicts.
        """
        survivors: set[int] = set()
        excluded_sites: set[int] = set()
        for group in self._groups:
            signed_lists = {
                site_index: frozenset(state.absent)
                for site_index in group
                if (state := states.get(site_index))
                and state.absent is not None
                and len(state.absent) <= self._roster.dropouts
            }
            for absent in set(signed_lists.values()):
                if all(
                    signed == absent or site_index in absent for site_index, signed in signed_lists.items()
                ):
                    survivors |= set(group) - absent
                    excluded_sites |= set(group) & absent
                    break
        return survivors, excluded_sites

    def _build_proposal(self, body: bytes) -> messages.Propose:
        return messages.Propose(
            messages.VERSION,
            self._config_digests,
            self._release,
            self._plan_digest,
            body,
            self._receipts,
            self._claim.release_id,
            self._first_step,
        )

    def _run_rounds[T](self, rounds: messages.Rounds[T]) -> T:
        """Run `rounds` to completion over the transport, and return its result."""
        replies: Mapping[int, bytes] | None = None
        while True:
            try:
                outgoing = next(rounds) if replies is None else rounds.send(replies)
            except StopIteration as stop:
                result: T = stop.value
                return result
            except secagg.AggregationAbortedError as error:
                if error.missing:
                    raise SitesFailedError(error.missing, self._refusals) from None
                raise
            replies = self._exchange_messages(outgoing)

    def _exchange_messages(self, bodies: dict[int, bytes]) -> dict[int, bytes]:
        """Send one round of `bodies` by site index, and return the bodies of the replies."""
        build_message = messages.Continue if self._is_proposed else self._build_proposal
        outgoing = {
            site_index: messages.encode_message(build_message(body))
            for site_index, body in bodies.items()
            if site_index in self._invited_sites
        }
        replies = self._transport(outgoing, "step" if self._is_proposed else "propose", self._max_reply_bytes)
        reply_bodies = {}
        statements = {}
        refusals = {}
        for site_index, reply in replies.items():
            response = messages.decode_response(reply)
            if isinstance(response, messages.Reply):
                reply_bodies[site_index] = response.body
                if response.statement:
                    statements[self._config.sites[site_index].name] = response.statement
            elif isinstance(response, messages.Refusal):
                refusals[site_index] = response
        self._claim.ledger.store_site_statements(statements)
        self._refusals |= refusals
        self.active_sites = set(reply_bodies)
        self._check_round(refusals)
        self._is_proposed = True
        self._is_vector_sent = self._is_summing
        return reply_bodies

    def _check_round(self, refusals: Mapping[int, messages.Refusal]) -> None:
        """Raise unless the sites that failed in the last round may count as dropouts."""
        # A refusal of the proposal or of the enclave reports an error that should be fixed before anyone is charged.
        if any(not self._is_proposed or refusal.kind == "attestation" for refusal in refusals.values()):
            raise SitesFailedError(refusals, refusals)
        restarted_sites = {
            site_index for site_index, refusal in refusals.items() if refusal.kind == "restarted"
        }
        self.has_restarted_site |= bool(restarted_sites) and self._waits_for_restarts
        # Once a site's vector is in the sum, the step loses nothing if the site leaves.
        if self._is_vector_sent:
            return
        if failed_sites := self._required_sites - self.active_sites:
            raise SitesFailedError(failed_sites, refusals)
        if restarted_sites and self._waits_for_restarts:
            raise SitesFailedError(restarted_sites, refusals)

    def _call_enclave(self, message: bytes) -> bytes:
        enclave_index = self._roster.size
        max_reply_bytes = self._roster.size * (self._max_reply_bytes + MAX_EVIDENCE_BYTES)
        replies = self._transport(
            {enclave_index: message}, "step" if self._is_summing else "propose", max_reply_bytes
        )
        if enclave_index not in replies:
            raise EnclaveUnavailableError(
                "The enclave did not answer. Check that `veilsum enclave` is running."
            )
        return replies[enclave_index]


def collect_receipts(
    transport: Transport, site_indices: Collection[int], names: list[str], stage: Stage
) -> dict[str, dict[int, bytes]]:
    """Request each site's signature on its recorded answer for each of `names`."""
    if not names:
        return {}
    requests = dict.fromkeys(sorted(site_indices), messages.encode_message(messages.GetReceipts(names)))
    replies = transport(requests, stage, REPLY_OVERHEAD_BYTES + 2 * SIGNATURE_BYTES * len(names))
    receipts: dict[str, dict[int, bytes]] = {name: {} for name in names}
    for site_index, reply in replies.items():
        for name, signature in zip(names, messages.decode_receipts(reply), strict=False):
            if signature is not None and len(signature) == SIGNATURE_BYTES:
                receipts[name][site_index] = signature
    return receipts
