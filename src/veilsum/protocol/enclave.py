"""The code that runs inside an enclave, and an estimate of its memory. It unmasks each total and adds the noise.

Claim: for each step, the host learns one total with the full noise, calibrated from the enclave's own copy of the
study. Sites encrypt their messages to a key that is generated for one attempt and never stored, and an attempt runs
each step once. A later attempt that repeats a step gets the same total: the noise is derived from seeds that the
contributing sites committed to, and a total is output only if each of those sites has signed the list of them.
Assumption: the sites enforce the budget and keep their journals; the enclave stores nothing.
"""

import itertools
import logging
import math
from collections.abc import Callable, Generator
from typing import Protocol

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from veilsum import attestation, secagg, trust
from veilsum.analyses import joint
from veilsum.config import identity, overrides
from veilsum.config.schema import StudyConfig
from veilsum.errors import Error, ProtocolError
from veilsum.noise import csprng
from veilsum.plan import Plan
from veilsum.protocol import authorization, messages, sealing
from veilsum.protocol.aggregation import GroupedSecureAggregator, reduce_to_ring
from veilsum.protocol.messages import BeginRelease, EnclaveOutput, ForwardToSites, RunStep, SiteReplies
from veilsum.protocol.resumption import SEED_BYTES

MEMORY_SAFETY_FACTOR = 1.5
BASELINE_BYTES = 160 * 2**20  # the interpreter and libraries
INTERACTIVE_OUTPUT_SIZE = 2**20  # assumed for releases that the study does not declare

log = logging.getLogger("veilsum")

# Yields a response to the host, receives the host's next request, and returns a T.
type EnclaveCoroutine[T] = Generator[ForwardToSites | EnclaveOutput, object, T]


class EvidenceProvider(Protocol):
    def get_evidence(self, report_data: bytes) -> attestation.Evidence:
        """Return attestation evidence that contains `report_data`."""
        ...


class Enclave:
    """Runs one attempt at a time."""

    def __init__(self, config: StudyConfig, roster: secagg.Roster, attester: EvidenceProvider) -> None:
        self._config = config
        self._roster = roster
        self._attester = attester
        self._config_digests = identity.compute_config_digests(config)
        self._attempt: EnclaveCoroutine[None] | None = None

    @property
    def is_busy(self) -> bool:
        """Whether stopping now would interrupt a release."""
        return self._attempt is not None

    def handle_message(self, message: bytes) -> bytes:
        """Return the encoded response to `message`. Any failure discards the attempt and its key."""
        attempt = self._attempt
        self._attempt = None
        try:
            request = messages.decode_message(messages.enclave_request_decoder, message)
            if isinstance(request, messages.Close):
                return messages.encode_message(EnclaveOutput())
            if isinstance(request, BeginRelease):
                attempt = self._run_attempt(request)
                response = next(attempt)
            elif attempt is None:
                raise messages.NoAttemptError(
                    "No release is in progress. The enclave may have been restarted."
                )
            else:
                response = attempt.send(request)
        except secagg.AggregationAbortedError as error:
            return messages.encode_message(messages.MissingSites(error.missing))
        except Error as error:
            log.warning("Refused: %a", f"{error!s:.600}")
            return messages.encode_message(messages.build_refusal(error))
        self._attempt = attempt
        return messages.encode_message(response)

    def _run_attempt(self, begin: BeginRelease) -> EnclaveCoroutine[None]:
        # The host supplies the study file, so code that it names must not run under the enclave's measurement.
        config, plan, context = authorization.accept_proposal(
            self._config, self._config_digests, begin.proposal, begin.parameter_count, allow_undeclared=True
        )
        context = messages.compute_attempt_context(context, begin.proposal)
        if not config.trust.uses_enclave or len(begin.nonces) != sealing.GREETING_BYTES * len(config.sites):
            raise ProtocolError("This release is not for an enclave, or its nonces are malformed.")
        private_key = X25519PrivateKey.generate()
        public_key = private_key.public_key().public_bytes_raw()
        sampler_digest = _compute_sampler_digest(plan)
        report_data = sealing.compute_report_data(context, public_key, begin.nonces, sampler_digest)
        evidence = self._attester.get_evidence(report_data)
        groups = overrides.get_site_groups(config, begin.proposal.release.request)
        aggregator = GroupedSecureAggregator(self._roster, groups, context)

        setup_rounds = aggregator.open_session()
        attested_keys = {
            site_index: messages.encode_message(
                sealing.AttestedKey(begin.nonces, public_key, evidence, body, sampler_digest)
            )
            for site_index, body in next(setup_rounds).items()
        }
        receiver = _SealedReceiver(private_key, context, sealing.list_commitments(begin.nonces))
        yield from _run_sealed_rounds(setup_rounds, attested_keys, receiver.unseal_reply)
        request = yield EnclaveOutput()

        for step_index in range(begin.proposal.first_step, len(plan.steps)):
            step = plan.steps[step_index]
            step_rounds = aggregator.sum_step(_expect_message(request, RunStep).parameters, step.aggregate)
            sums, last_recipients = yield from _run_sealed_rounds(
                step_rounds, next(step_rounds), receiver.unseal_reply
            )
            noisy_totals = []
            for vector, sites in sums:
                # Only sites that signed the survivor list get the last round. One that did not could sign another list
                # in a later attempt, and the guarantee must hold even if all other sites would go along with that.
                if unconfirmed_sites := set(sites) - last_recipients:
                    raise secagg.AggregationAbortedError("A survivor did not sign.", tuple(unconfirmed_sites))
                seeds = [[site_index, receiver.seeds[site_index]] for site_index in sites]
                with csprng.derive_from_seed(
                    identity.compute_digest(["veilsum enclave noise 1", step_index, seeds])
                ):
                    noisy_vector = trust.add_enclave_noise(step, vector)
                # The noise must be added in the ring of the sum. Otherwise a colluding site could shift the exact sum
                # to where a 32-bit ring wraps around, and the output would show on which side of that point it lies.
                noisy_totals.append((reduce_to_ring(noisy_vector, step.aggregate).tobytes(), sites))
            request = yield EnclaveOutput(tuple(noisy_totals))
        raise ProtocolError(f"All {len(plan.steps)} steps of the plan have run, and each is answered once.")


def estimate_enclave_mebibytes(config: StudyConfig) -> int:
    """Return the memory to allocate to an enclave, which cannot swap or grow.

    This covers the process only. An image that is held in memory, as on Nitro, needs more.
    """
    is_interactive = config.deployment is not None and config.deployment.interactive
    step_sizes = {(INTERACTIVE_OUTPUT_SIZE if is_interactive else 0, 0)}
    for name in config.releases:
        plan = joint.plan_declared_release(config, name)
        step_sizes |= {(step.aggregate.output_size, step.aggregate.parameter_count) for step in plan.steps}
    max_step_bytes = max(
        estimate_step_bytes(output_size, parameter_count, len(config.sites))
        for output_size, parameter_count in step_sizes
    )
    return math.ceil(MEMORY_SAFETY_FACTOR * (BASELINE_BYTES + max_step_bytes) / 2**20)


def estimate_step_bytes(output_size: int, parameter_count: int, site_count: int) -> int:
    """Return the peak memory of one step.

    All sites' vectors arrive in one message, which is held as received, joined, decoded and decrypted.
    """
    return 8 * (output_size * (5 * site_count + 5) + parameter_count * 3 * site_count)


class _SealedReceiver:
    """Decrypts the sites' replies in one attempt, and takes each site's seed from its first reply."""

    def __init__(self, private_key: X25519PrivateKey, context: bytes, commitments: list[bytes]) -> None:
        self._private_key = private_key
        self._context = context
        self._commitments = dict(enumerate(commitments))
        self.seeds: dict[int, bytes] = {}

    def unseal_reply(self, site_index: int, ciphertext: bytes) -> bytes:
        """Return the site's reply. If it is invalid, return empty bytes, which count as no reply."""
        reply = sealing.unseal_message(ciphertext, self._private_key, self._context)
        if site_index in self.seeds:
            return reply
        seed = reply[:SEED_BYTES]
        if sealing.compute_commitment(seed) != self._commitments.get(site_index):
            return b""
        self.seeds[site_index] = seed
        return reply[SEED_BYTES:]


def _compute_sampler_digest(plan: Plan) -> bytes:
    """Return a digest that differs between two machines on which one seed would give different noise."""
    samples = []
    with csprng.derive_from_seed(bytes(SEED_BYTES)):
        for noise in dict.fromkeys(
            noise for noise, _ in itertools.groupby(step.noise for step in plan.steps)
        ):
            samples.append([repr(noise), noise.draw_samples(64).tobytes()])
    return identity.compute_digest(samples)


def _run_sealed_rounds[T](
    rounds: messages.Rounds[T], outgoing: dict[int, bytes], unseal_reply: Callable[[int, bytes], bytes]
) -> EnclaveCoroutine[tuple[T, set[int]]]:
    """Run `rounds` through the host, starting with `outgoing`. Return their result and the last round's recipients."""
    while True:
        request = yield ForwardToSites(outgoing)
        ciphertexts = _expect_message(request, SiteReplies).replies
        try:
            outgoing = rounds.send(
                {
                    site_index: unseal_reply(site_index, ciphertext)
                    for site_index, ciphertext in ciphertexts.items()
                }
            )
        except StopIteration as stop:
            return stop.value, set(outgoing)


def _expect_message[T](request: object, expected_type: type[T]) -> T:
    if not isinstance(request, expected_type):
        raise ProtocolError(f"Received {type(request).__name__}; expected {expected_type.__name__}.")
    return request
