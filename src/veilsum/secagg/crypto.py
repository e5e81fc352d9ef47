"""The cryptography of secure aggregation: digests, signatures, key derivation, masks and Shamir secret sharing.

Every digest, key and signed statement has its own versioned label. A mask is an AES-256-CTR keystream, read as
little-endian integers and added in the ring.

Claim (Shamir 1979): fewer than `threshold` shares reveal nothing about a secret. A secret is nine elements (279 bits)
of the field of order 2^31 − 1, in which products fit in 64 bits. Each element is shared with its own polynomial, and
site i holds the polynomials' values at i + 1.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from veilsum.errors import ProtocolError
from veilsum.secagg.messages import LIMB_COUNT, SHARE_BYTES, VERSION, RingArray, Roster

PRIME = 2**31 - 1

# One block of the vector and one block of keystream fit in the processor's cache together.
_BLOCK_BYTES = 1 << 17
_ZEROS = memoryview(bytes(_BLOCK_BYTES))

type LabelPart = bytes | int | Sequence[int]
type FieldElements = NDArray[np.int64]


class Mask(NamedTuple):
    """The seed of a keystream, and whether the keystream is added or subtracted."""

    seed: bytes
    is_added: bool


class SecureChannel:
    """One-way authenticated encryption. Both ends count messages, so order is enforced and no nonce repeats."""

    def __init__(self, key: bytes, sender: int) -> None:
        self._cipher = AESGCM(key)
        self._sender = sender
        self._message_count = 0

    def seal(self, plaintext: bytes, associated_data: bytes | memoryview) -> bytes:
        """Encrypt the next message."""
        return self._cipher.encrypt(self._advance_nonce(), plaintext, associated_data)

    def unseal(self, ciphertext: bytes, associated_data: bytes | memoryview) -> bytes:
        """Decrypt the next message, or raise `ProtocolError`."""
        try:
            return self._cipher.decrypt(self._advance_nonce(), ciphertext, associated_data)
        except InvalidTag:
            raise ProtocolError(
                f"A ciphertext from site {self._sender} failed authentication: it was modified or replayed, or that "
                "site received a different request for the step. Check that site and the coordinator."
            ) from None

    def _advance_nonce(self) -> bytes:
        self._message_count += 1
        return self._message_count.to_bytes(12, "big")


# Digests. Each one covers the previous one.


def compute_release_digest(roster: Roster, context: bytes, server_key: bytes) -> bytes:
    """Hash everything that is fixed before the first reply."""
    identities = b"".join(roster.identities)
    return _hash_labeled(
        "release", context, identities, int(roster.colluders), int(roster.dropouts), server_key
    )


def compute_session_digest(release_digest: bytes, absent: Sequence[int], nonces: bytes) -> bytes:
    """Hash the release together with the fresh nonce of every site that is present."""
    return _hash_labeled("session", release_digest, absent, nonces)


def compute_step_digest(session_digest: bytes, step: int, parameters: bytes, absent: Sequence[int]) -> bytes:
    """Hash the session together with everything that a site is told about `step`."""
    return _hash_labeled("step", session_digest, step, parameters, absent)


# Signed statements.


def encode_advert_statement(release_digest: bytes, site: int, nonce: bytes, key: bytes) -> bytes:
    """Encode the statement that `nonce` and the channel `key` belong to `site` in this release."""
    return _encode_labeled("advert", release_digest, site, nonce, key)


def encode_offer_statement(session_digest: bytes, step: int, site: int, key: bytes) -> bytes:
    """Encode the statement that `key` is the mask key of `site` for `step`."""
    return _encode_labeled("offer", session_digest, step, site, key)


def encode_survivors_statement(step_digest: bytes, absent: Sequence[int]) -> bytes:
    """Encode the statement that exactly the sites in `absent` are missing from the step's sum."""
    return _encode_labeled("survivors", step_digest, absent)


def verify_site_signature(
    roster: Roster, site: int, signature: bytes, statement: bytes, subject: str
) -> None:
    """Raise `ProtocolError` unless `site` signed `statement`. The message refers to the statement as `subject`."""
    try:
        Ed25519PublicKey.from_public_bytes(roster.identities[site]).verify(signature, statement)
    except InvalidSignature:
        raise ProtocolError(
            f"Site {site} did not sign this {subject}. Either the parties' study files differ, or the message "
            "was forged or replayed. Compare the study files, then check the coordinator."
        ) from None


# Key agreement and derivation.


def get_public_bytes(private_key: X25519PrivateKey) -> bytes:
    """Return the raw public key of `private_key`."""
    return private_key.public_key().public_bytes_raw()


def compute_shared_secret(private_key: X25519PrivateKey, peer_key: bytes) -> bytes:
    """Run X25519, or raise `ProtocolError` if `peer_key` has low order."""
    try:
        return private_key.exchange(X25519PublicKey.from_public_bytes(peer_key))
    except ValueError:
        raise ProtocolError(
            "A party's X25519 key has low order, so the shared secret would be predictable. Check its software."
        ) from None


def derive_mask_key(key_secret: bytes) -> X25519PrivateKey:
    """Derive a site's private mask key from the secret that it shares with its neighbors."""
    return X25519PrivateKey.from_private_bytes(_derive_key(key_secret, "mask key"))


def derive_pairwise_seed(shared_secret: bytes, step_digest: bytes, site: int, peer: int) -> bytes:
    """Derive the seed of the mask between `site` and `peer`. Both derive the same seed."""
    return _derive_key(shared_secret, "pair mask", step_digest, sorted((site, peer)))


def derive_self_seed(self_secret: bytes, step_digest: bytes) -> bytes:
    """Derive the seed of a site's self mask."""
    return _derive_key(self_secret, "self mask", step_digest)


def derive_commitment(self_secret: bytes) -> bytes:
    """Derive the commitment against which the server checks a reconstructed self-mask secret."""
    return _derive_key(self_secret, "commitment")


def create_reply_channel(shared_secret: bytes, release_digest: bytes, site: int) -> SecureChannel:
    """Create one end of the channel from `site` to the server."""
    return SecureChannel(_derive_key(shared_secret, "replies", release_digest, (site,)), site)


def create_share_channel(
    shared_secret: bytes, session_digest: bytes, sender: int, receiver: int
) -> SecureChannel:
    """Create one end of the channel that carries Shamir shares from `sender` to `receiver`."""
    return SecureChannel(_derive_key(shared_secret, "shares", session_digest, (sender, receiver)), sender)


# Masks.


def apply_masks(vector: RingArray, masks: Iterable[Mask]) -> None:
    """Add or subtract the keystream of each mask, modifying `vector` in place."""
    keystreams = [
        (
            Cipher(algorithms.AES256(mask.seed), modes.CTR(bytes(16))).encryptor(),
            np.add if mask.is_added else np.subtract,
        )
        for mask in masks
    ]
    block_length = _BLOCK_BYTES // vector.itemsize
    buffer = bytearray(min(vector.nbytes, _BLOCK_BYTES) + 16)  # `update_into` may require one extra AES block
    for start in range(0, vector.size, block_length):
        block = vector[start : start + block_length]
        zeros = _ZEROS[: block.nbytes]
        mask_block = np.frombuffer(buffer, vector.dtype, block.size)
        for keystream, operation in keystreams:
            keystream.update_into(zeros, buffer)
            operation(block, mask_block, out=block)


# Shamir secret sharing.


def generate_secret() -> bytes:
    """Return a uniformly random secret."""
    return _pack_elements(_draw_field_elements(1))


def split_secret(secret: bytes, holders: Sequence[int], threshold: int) -> dict[int, bytes]:
    """Return one share of `secret` for each of `holders`. Any `threshold` shares reconstruct it."""
    points = np.array(holders, np.int64)[:, None] + 1
    values = np.zeros((len(holders), LIMB_COUNT), np.int64)
    # Horner's rule, with the secret as the constant term.
    for coefficient in (*_draw_field_elements(threshold - 1), *_unpack_elements(secret)):
        values = (values * points + coefficient) % PRIME
    return {holder: _pack_elements(row) for holder, row in zip(holders, values, strict=True)}


def reconstruct_secret(shares: Mapping[int, bytes]) -> bytes:
    """Interpolate the secret from `shares`, keyed by holder. Too few or invalid shares give an unrelated value."""
    weights = _compute_lagrange_weights(np.array(list(shares), np.int64) + 1)
    terms = weights[:, None] * _unpack_elements(b"".join(shares.values())) % PRIME
    return _pack_elements(terms.sum(axis=0) % PRIME)


def _encode_labeled(label: str, *parts: LabelPart) -> bytes:
    """Encode `parts` unambiguously: MessagePack prefixes each part with its length."""
    return msgspec.msgpack.encode([f"veilsum/secagg/{VERSION}/{label}", *parts])


def _hash_labeled(label: str, *parts: LabelPart) -> bytes:
    return hashlib.sha256(_encode_labeled(label, *parts)).digest()


def _derive_key(secret: bytes, label: str, *parts: LabelPart) -> bytes:
    return HKDF(SHA256(), 32, salt=None, info=_encode_labeled(label, *parts)).derive(secret)


def _compute_lagrange_weights(points: FieldElements) -> FieldElements:
    """Return the weights that interpolate at zero: for each point x, the product of y / (y − x) over the others."""
    numerators = np.ones_like(points)
    denominators = np.ones_like(points)
    for other in points:
        numerators = numerators * np.where(points == other, 1, other) % PRIME
        denominators = denominators * np.where(points == other, 1, other - points) % PRIME
    inverses = np.array([pow(denominator, -1, PRIME) for denominator in denominators.tolist()], np.int64)
    weights: FieldElements = numerators * inverses % PRIME
    return weights


def _draw_field_elements(row_count: int) -> FieldElements:
    """Draw `row_count` rows of uniform field elements, by rejection sampling of 31-bit integers."""
    while True:
        elements = _unpack_elements(os.urandom(row_count * SHARE_BYTES)) >> 1
        if (elements < PRIME).all():
            return elements


def _pack_elements(elements: FieldElements) -> bytes:
    return elements.astype("<u4").tobytes()


def _unpack_elements(data: bytes) -> FieldElements:
    return np.frombuffer(data, "<u4").astype(np.int64).reshape(-1, LIMB_COUNT)
