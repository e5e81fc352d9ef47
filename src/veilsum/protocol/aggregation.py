"""The two ways to sum a step across sites: run the secure aggregation server, or relay to an enclave that runs it.

Messages are addressed by a site's index in the study. Within a group, secure aggregation uses its own member indices.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from veilsum import secagg
from veilsum.aggregates.neural.updates import get_wire_types
from veilsum.config.overrides import SiteGroup
from veilsum.errors import AttestationError, PartyError, ProtocolError
from veilsum.plan import Aggregate, Plan
from veilsum.protocol import messages
from veilsum.protocol.messages import Rounds
from veilsum.protocol.sealing import COMMITMENT_BYTES, GREETING_BYTES, NONCE_BYTES
from veilsum.trust import RingArray


class EnclaveUnavailableError(PartyError):
    """The enclave did not answer."""


class EnclaveRestartedError(EnclaveUnavailableError):
    """The enclave has lost the attempt, and could start a new one."""


class Aggregator(Protocol):
    """Sums the sites' vectors for the steps of one attempt."""

    def open_session(self) -> Rounds[None]:
        """Run the rounds that precede the first step."""
        ...

    def sum_step(self, parameters: bytes, aggregate: Aggregate) -> Rounds[list[secagg.SecureSum]]:
        """Run the next step, and return its sum in each group, as 64-bit ring elements."""
        ...


class GroupedSecureAggregator:
    """Runs one server for each group. Groups share no keys or masks, so a site can corrupt only its group's sum."""

    def __init__(self, roster: secagg.Roster, groups: Sequence[SiteGroup], context: bytes) -> None:
        self._groups = groups
        self._servers = [secagg.SecAggServer(select_group_roster(roster, group), context) for group in groups]

    def open_session(self) -> Rounds[None]:
        yield from self._run_in_lockstep([server.open_session() for server in self._servers])

    def sum_step(self, parameters: bytes, aggregate: Aggregate) -> Rounds[list[secagg.SecureSum]]:
        _, ring_dtype = get_wire_types(aggregate)
        group_rounds = [
            server.sum_step(parameters, aggregate.output_size, ring_dtype) for server in self._servers
        ]
        sums = yield from self._run_in_lockstep(group_rounds)
        return [
            secagg.SecureSum(_extend_sign(vector), tuple(group[member] for member in members))
            for group, (vector, members) in zip(self._groups, sums, strict=True)
        ]

    def _run_in_lockstep[T](self, group_rounds: Sequence[Rounds[T]]) -> Rounds[list[T]]:
        """Merge the groups' coroutines, which all take the same number of rounds."""
        outgoing = {
            group[member]: message
            for group, rounds in zip(self._groups, group_rounds, strict=True)
            for member, message in next(rounds).items()
        }
        results: list[T] = []
        while not results:
            replies = yield outgoing
            outgoing = {}
            for group, rounds in zip(self._groups, group_rounds, strict=True):
                group_replies = {
                    member: replies[site_index]
                    for member, site_index in enumerate(group)
                    if site_index in replies
                }
                try:
                    outgoing |= {
                        group[member]: message for member, message in rounds.send(group_replies).items()
                    }
                except StopIteration as stop:
                    results.append(stop.value)
                except secagg.AggregationAbortedError as error:
                    missing_sites = tuple(group[member] for member in error.missing)
                    raise secagg.AggregationAbortedError(str(error), missing_sites) from None
        return results


class EnclaveRelay:
    """Relays messages between the sites and an enclave. The sums that it returns include the enclave's noise.

    Attributes:
        commitments: The sites' commitments to their seeds, concatenated. A repeated step needs the earlier ones.
    """

    def __init__(
        self,
        call_enclave: Callable[[bytes], bytes],
        proposal: messages.Propose,
        plan: Plan,
        site_count: int,
        commitments: bytes | None = None,
    ) -> None:
        self.commitments = commitments or b""
        self._call_enclave = call_enclave
        self._proposal = proposal
        self._site_indices = range(site_count)
        self._parameter_count = plan.steps[0].aggregate.parameter_count
        self._sites_with_nonce: set[int] = set()

    def open_session(self) -> Rounds[None]:
        replies = yield dict.fromkeys(self._site_indices, b"")
        greetings = [replies.get(site_index, b"") for site_index in self._site_indices]
        greetings = [
            greeting if len(greeting) == GREETING_BYTES else bytes(GREETING_BYTES) for greeting in greetings
        ]
        self.commitments = self.commitments or b"".join(greeting[NONCE_BYTES:] for greeting in greetings)
        joined_nonces = b""
        for site_index, greeting in enumerate(greetings):
            commitment = self.commitments[site_index * COMMITMENT_BYTES : (site_index + 1) * COMMITMENT_BYTES]
            if any(greeting) and greeting[NONCE_BYTES:] == commitment:
                self._sites_with_nonce.add(site_index)
            joined_nonces += greeting[:NONCE_BYTES] + commitment
        yield from self._relay_rounds(
            messages.BeginRelease(self._proposal, joined_nonces, self._parameter_count)
        )

    def sum_step(self, parameters: bytes, aggregate: Aggregate) -> Rounds[list[secagg.SecureSum]]:
        output_size = aggregate.output_size
        output = yield from self._relay_rounds(messages.RunStep(parameters))
        if not output.totals or any(len(vector) != 8 * output_size for vector, _ in output.totals):
            raise ProtocolError(
                f"The enclave's totals do not have the step's size of {output_size} elements."
            )
        return [secagg.SecureSum(np.frombuffer(vector, np.uint64), sites) for vector, sites in output.totals]

    def _relay_rounds(self, request: messages.EnclaveRequest) -> Rounds[messages.EnclaveOutput]:
        """Send `request`, and relay messages until the enclave returns an output."""
        response = self._send_request(request)
        while isinstance(response, messages.ForwardToSites):
            replies = yield {
                site_index: body
                for site_index, body in response.outgoing.items()
                if site_index in self._sites_with_nonce
            }
            response = self._send_request(messages.SiteReplies(dict(replies)))
        return response

    def _send_request(
        self, request: messages.EnclaveRequest
    ) -> messages.ForwardToSites | messages.EnclaveOutput:
        reply = self._call_enclave(messages.encode_message(request))
        response = messages.decode_message(messages.enclave_response_decoder, reply)
        if isinstance(response, messages.MissingSites):
            missing_sites = tuple(
                site_index for site_index in response.sites if site_index in self._site_indices
            )
            raise secagg.AggregationAbortedError("Too few sites are left.", missing_sites)
        if isinstance(response, messages.Refusal):
            error_types = {"attestation": AttestationError, "restarted": EnclaveRestartedError}
            error_type = error_types.get(response.kind, PartyError)
            raise error_type(f"The enclave refused. {response.reason:.600}")
        return response


def reduce_to_ring(vector: RingArray, aggregate: Aggregate) -> RingArray:
    """Return the 64-bit `vector` modulo the size of the ring in which `aggregate` is summed, with its sign extended."""
    _, ring_dtype = get_wire_types(aggregate)
    return _extend_sign(vector.astype(ring_dtype, copy=False))


def _extend_sign(vector: RingArray) -> RingArray:
    """Return the elements of a 32-bit or 64-bit ring as the 64-bit elements with the same signed values."""
    return vector.view(f"<i{vector.itemsize}").astype(np.int64, copy=False).view(np.uint64)


def select_group_roster(roster: secagg.Roster, group: SiteGroup) -> secagg.Roster:
    """Return the roster of the sites in `group`, with the thresholds of the whole study."""
    identities = tuple(roster.identities[site_index] for site_index in group)
    return secagg.Roster(identities, roster.colluders, roster.dropouts)
