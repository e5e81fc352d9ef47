"""The encrypted channel from a site to an enclave. The site sends only a nonce until the evidence is verified.

Claim: only code on the site's allow-list can read its messages, and only in the attempt that answered its nonce, for
the same study and release. Assumption: the hardware vendor and that code are sound. Masks alone are not enough: they
cancel for anyone who adds the messages, and the host sees them all. Source: HPKE, RFC 9180.

The enclave derives its noise from secret seeds of the sites, so that a repeated step gets the same noise. A site sends
a commitment to its seed with its nonce, and the evidence covers every site's commitment.
"""

import hashlib
import logging
import secrets
from collections.abc import Callable

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from veilsum import attestation
from veilsum.config import identity
from veilsum.config.enclave import Policy
from veilsum.errors import AttestationError, ProtocolError
from veilsum.protocol import messages

NONCE_BYTES = 32
COMMITMENT_BYTES = 32
GREETING_BYTES = NONCE_BYTES + COMMITMENT_BYTES  # a site's reply to the proposal

_PUBLIC_KEY_BYTES = 32
_INVALID_KEY_MESSAGE = "The enclave's key is not a valid X25519 public key."
_HPKE_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

log = logging.getLogger("veilsum")


class AttestedKey(messages.ProtocolMessage, frozen=True, tag="attested_key"):
    """The enclave's first message to a site. One piece of evidence covers every site's nonce."""

    nonces: bytes  # each site's nonce and commitment, by site index; zeros for a site that sent none
    key: bytes
    evidence: attestation.Evidence
    body: bytes
    sampler_digest: (
        bytes  # of the enclave's exact noise parameters and of its sampler's output for a public seed
    )


_attested_key_decoder = msgspec.msgpack.Decoder(AttestedKey)


class EnclaveChannel:
    """A site's end of the channel in one attempt. The site discards it at the first error.

    Attributes:
        noise_digest: A digest of everything that determines the enclave's noise, once the evidence is verified.
    """

    def __init__(self, policy: Policy, site_index: int, context: bytes, seed: bytes) -> None:
        self._policy = policy
        self._site_index = site_index
        self._context = context
        self._seed = seed
        self._greeting = b""
        self._enclave_key: X25519PublicKey | None = None
        self.noise_digest = b""

    def wrap_handler(self, handle_message: Callable[[bytes], bytes]) -> Callable[[bytes], bytes]:
        """Return a handler that encrypts the replies of `handle_message`, the first of them after the seed.

        It replies to the first message with a nonce and a commitment, and requires the second to be an `AttestedKey`.
        """

        def handle_sealed_message(message: bytes) -> bytes:
            if not self._greeting:
                self._greeting = secrets.token_bytes(NONCE_BYTES) + compute_commitment(self._seed)
                return self._greeting
            if self._enclave_key is None:
                attested_key = messages.decode_message(_attested_key_decoder, message)
                self._enclave_key = self._verify_key(attested_key)
                reply = self._seed + handle_message(attested_key.body)
            else:
                reply = handle_message(message)
            try:
                return _HPKE_SUITE.encrypt(reply, self._enclave_key, self._context)
            except ValueError:
                raise ProtocolError(_INVALID_KEY_MESSAGE) from None

        return handle_sealed_message

    def _verify_key(self, attested_key: AttestedKey) -> X25519PublicKey:
        offset = self._site_index * GREETING_BYTES
        if attested_key.nonces[offset : offset + GREETING_BYTES] != self._greeting:
            raise AttestationError(
                "Attestation failed the nonce check: the evidence is not for this attempt."
            )
        report_data = compute_report_data(
            self._context, attested_key.key, attested_key.nonces, attested_key.sampler_digest
        )
        claims = attestation.verify_evidence(attested_key.evidence, self._policy, report_data)
        if claims.expires_soon:
            # The site logs this because the enclave's own log may be inaccessible.
            log.warning(
                "The enclave's collateral expires on %s. Tell its operator.", f"{claims.expires:%Y-%m-%d}"
            )
        if len(attested_key.key) != _PUBLIC_KEY_BYTES:
            raise ProtocolError(_INVALID_KEY_MESSAGE)
        self.noise_digest = identity.compute_digest(
            [list_commitments(attested_key.nonces), attested_key.sampler_digest, claims.measurement]
        )
        return X25519PublicKey.from_public_bytes(attested_key.key)


def compute_commitment(seed: bytes) -> bytes:
    return hashlib.sha256(b"veilsum seed 1\0" + seed).digest()


def list_commitments(nonces: bytes) -> list[bytes]:
    """Return each site's commitment, from the `nonces` of an `AttestedKey`."""
    return [
        nonces[offset + NONCE_BYTES : offset + GREETING_BYTES]
        for offset in range(0, len(nonces), GREETING_BYTES)
    ]


def compute_report_data(context: bytes, public_key: bytes, nonces: bytes, sampler_digest: bytes) -> bytes:
    """Return the 64 bytes that bind evidence to one attempt, the enclave's key and noise, and the sites' nonces."""
    return hashlib.sha512(
        b"veilsum enclave 2\0" + identity.compute_digest([context, public_key, nonces, sampler_digest])
    ).digest()


def unseal_message(ciphertext: bytes, private_key: X25519PrivateKey, context: bytes) -> bytes:
    """Decrypt a site's reply. If that fails, return empty bytes, which count as no reply."""
    try:
        return _HPKE_SUITE.decrypt(ciphertext, private_key, context)
    except InvalidTag, ValueError:
        return b""
