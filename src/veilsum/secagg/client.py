"""A site's side of secure aggregation: Bonawitz et al. 2017, including its rounds against an active adversary.

Claim: from each step, the coordinator and up to `colluders` sites learn at most one sum, and that sum includes at
least n − colluders − dropouts honest sites that all received the same parameters. Assumption: the roster's keys belong
to the sites. docs/secure-aggregation.md gives the argument.

The rounds are generators that yield a reply and receive the next request. So an out-of-order message fails to decode,
and a secret is referenced only while the call that uses it is running.
"""

import itertools
import os
from bisect import bisect
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import NDArray

from veilsum.errors import InputError, ProtocolError
from veilsum.secagg import crypto
from veilsum.secagg.crypto import Mask, SecureChannel
from veilsum.secagg.messages import (
    EMPTY_VECTOR,
    NONCE_BYTES,
    TAG_BYTES,
    Advert,
    Collect,
    Confirm,
    Hello,
    Introduce,
    Masked,
    Offer,
    Ready,
    Revealed,
    RingArray,
    Roster,
    SecAggMessage,
    Signed,
    Unmask,
    build_vector_frame,
    encode_body,
    get_wire_dtype,
    pack_message,
    unpack_message,
)

type InputProvider = Callable[[int, bytes], NDArray[Any]]
type SurvivorsCheck = Callable[[tuple[int, ...]], None]
type ClientCoroutine[T] = Generator[bytes, bytes, T]


class SecAggClient:
    """The state machine that replies to the server's requests for one release. Any error terminates it permanently.

    Args:
        roster: The pinned sites.
        index: This site's index in `roster`.
        identity: This site's private key.
        context: A digest of the study and the release.
        get_input: Returns the site's uint32 or uint64 vector for `(step, parameters)`. It is called once per step, in
            order, after every check that can precede sending the masked vector.
        check_survivors: Called with the absent sites of the current step before the site signs that list. It raises
            to refuse. It is not called if the roster allows no dropouts.
    """

    def __init__(
        self,
        roster: Roster,
        index: int,
        identity: Ed25519PrivateKey,
        context: bytes,
        get_input: InputProvider,
        check_survivors: SurvivorsCheck = lambda _absent: None,
    ) -> None:
        public_key = identity.public_key().public_bytes_raw()
        if not 0 <= index < roster.size or roster.identities[index] != public_key:
            raise InputError(
                f"identity is not the key of site {index} in the roster. Use the site's own key."
            )
        coroutine = _run_release(RosterMember(roster, index, identity, check_survivors), context, get_input)
        next(coroutine)
        self._coroutine: ClientCoroutine[None] | None = coroutine

    def handle_message(self, message: bytes) -> bytes:
        """Return the reply to `message`, or raise `ProtocolError` if the message is invalid."""
        coroutine = self._coroutine
        if coroutine is None:
            raise ProtocolError("This site has left the release after an earlier error. Start a new release.")
        # The coroutine is restored only on success, so it cannot be resumed after any exception.
        self._coroutine = None
        reply = coroutine.send(message)
        self._coroutine = coroutine
        return reply


@dataclass(frozen=True)
class RosterMember:
    """A site's identity in the roster, with the request checks that need no session state."""

    roster: Roster
    index: int
    identity: Ed25519PrivateKey
    check_survivors: SurvivorsCheck

    def check_absent(self, absent: tuple[int, ...], previously_absent: Iterable[int]) -> None:
        """Validate the server's list of absent sites.

        A site's noise share assumes a sum over at least n − dropouts sites, so the site verifies that count itself.
        """
        _check_request(
            list(absent) == sorted(set(absent)), "sent absent sites that are not strictly ascending"
        )
        _check_request(
            all(site < self.roster.size for site in absent), "named a site that is not in the roster"
        )
        _check_request(len(absent) <= self.roster.dropouts, "left out more sites than may drop out")
        _check_request(self.index not in absent, "listed this site as absent")
        _check_request(set(previously_absent) <= set(absent), "readmitted a site that had dropped out")

    def check_peers(self, peers: Collection[int], absent: tuple[int, ...]) -> None:
        """Require `peers` to be exactly the active neighbors. Omitting one would remove an edge of the graph."""
        expected_peers = self.roster.get_neighbors(self.index, absent)
        _check_request(
            sorted(peers) == expected_peers,
            "relayed messages from other sites than this site's active neighbors",
        )


@dataclass(frozen=True, repr=False)
class ClientSession:
    """A site's keys for one release."""

    member: RosterMember
    digest: bytes
    absent: tuple[int, ...]
    shared_secrets: Mapping[int, bytes]  # by neighbor; empty if dropouts are allowed
    reply_channel: SecureChannel
    outgoing_channels: Mapping[int, SecureChannel]  # by neighbor; empty unless dropouts are allowed
    incoming_channels: Mapping[int, SecureChannel]

    def seal_reply(
        self, message: SecAggMessage, vector: RingArray = EMPTY_VECTOR, masks: Iterable[Mask] = ()
    ) -> bytes:
        """Return a frame with `message` encrypted for the server, and with `masks` applied to a copy of `vector`."""
        plaintext = encode_body(message)

        def mask_and_seal(framed_vector: RingArray) -> bytes:
            crypto.apply_masks(framed_vector, masks)
            return self.reply_channel.seal(plaintext, framed_vector.view(np.uint8).data)

        wire_vector = np.ascontiguousarray(vector, get_wire_dtype(vector.dtype)).reshape(-1)
        return build_vector_frame(wire_vector, len(plaintext) + TAG_BYTES, mask_and_seal)

    def share_secret(
        self, secret: bytes, absent: tuple[int, ...], associated_data: bytes
    ) -> tuple[bytes, dict[int, bytes]]:
        """Return this site's own share of `secret`, and a sealed share for each active neighbor."""
        roster = self.member.roster
        index = self.member.index
        peers = roster.get_neighbors(index, absent)
        shares = crypto.split_secret(secret, [index, *peers], roster.threshold)
        sealed_shares = {
            peer: self.outgoing_channels[peer].seal(shares[peer], associated_data) for peer in peers
        }
        return shares[index], sealed_shares


class _StepOutcome(NamedTuple):
    """The agreed absent sites, and the shares to reveal: of survivors' self masks, and of dropouts' mask keys."""

    absent: tuple[int, ...]
    shares: dict[int, bytes]


def _run_release(member: RosterMember, context: bytes, get_input: InputProvider) -> ClientCoroutine[None]:
    hello = unpack_message((yield b""), Hello)
    session = yield from _join_session(member, context, hello.key)
    if member.roster.dropouts:
        yield from _run_steps_with_dropouts(session, get_input)
    else:
        yield from _run_steps_without_dropouts(session, get_input)


def _join_session(member: RosterMember, context: bytes, server_key: bytes) -> ClientCoroutine[ClientSession]:
    """Send a signed nonce and channel key, then verify those of the neighbors."""
    index = member.index
    release_digest = crypto.compute_release_digest(member.roster, context, server_key)
    channel_key = X25519PrivateKey.generate()
    public_key = crypto.get_public_bytes(channel_key)
    nonce = os.urandom(NONCE_BYTES)
    server_secret = crypto.compute_shared_secret(channel_key, server_key)
    reply_channel = crypto.create_reply_channel(server_secret, release_digest, index)
    signature = member.identity.sign(crypto.encode_advert_statement(release_digest, index, nonce, public_key))

    message = yield pack_message(Advert(nonce, public_key, signature))
    introduction = unpack_message(message, Introduce)
    _check_introduction(member, release_digest, nonce, introduction)
    digest = crypto.compute_session_digest(release_digest, introduction.absent, introduction.nonces)
    shared_secrets = {
        peer: crypto.compute_shared_secret(channel_key, advert.key)
        for peer, advert in introduction.adverts.items()
    }
    outgoing_channels = {}
    incoming_channels = {}
    if member.roster.dropouts:
        for peer, shared_secret in shared_secrets.items():
            outgoing_channels[peer] = crypto.create_share_channel(shared_secret, digest, index, peer)
            incoming_channels[peer] = crypto.create_share_channel(shared_secret, digest, peer, index)
        shared_secrets = {}  # masks then come from fresh keys at each step
    return ClientSession(
        member,
        digest,
        introduction.absent,
        shared_secrets,
        reply_channel,
        outgoing_channels,
        incoming_channels,
    )


def _run_steps_without_dropouts(session: ClientSession, get_input: InputProvider) -> ClientCoroutine[None]:
    """Run each step in one round. No secret is ever revealed, so one key agreement serves every step."""
    message = yield session.seal_reply(Ready(None))
    for step in itertools.count():
        request, step_digest = _read_collect(session, message, step, previously_absent=())
        masks = _derive_pairwise_masks(session, session.shared_secrets, step_digest)
        message = yield session.seal_reply(Masked(None, {}), get_input(step, request.parameters), masks)


def _run_steps_with_dropouts(session: ClientSession, get_input: InputProvider) -> ClientCoroutine[None]:
    """Run each step in three rounds, with a fresh mask key."""
    absent = session.absent
    key_secret, offer = _create_offer(session, 0, absent)
    message = yield session.seal_reply(Ready(offer))
    for step in itertools.count():
        request, step_digest = _read_collect(session, message, step, absent)
        absent, shares = yield from _run_step(session, request, step_digest, key_secret, get_input)
        key_secret, offer = _create_offer(session, step + 1, absent)
        message = yield session.seal_reply(Revealed(shares, offer))


def _run_step(
    session: ClientSession, request: Collect, step_digest: bytes, key_secret: bytes, get_input: InputProvider
) -> ClientCoroutine[_StepOutcome]:
    """Send the masked vector, sign the survivor list, and select the shares to reveal."""
    member = session.member
    key_shares = _verify_offers(session, request)
    mask_key = crypto.derive_mask_key(key_secret)
    self_secret = crypto.generate_secret()
    shared_secrets = {
        peer: crypto.compute_shared_secret(mask_key, offer.key) for peer, offer in request.offers.items()
    }
    masks = _derive_pairwise_masks(session, shared_secrets, step_digest)
    masks.append(Mask(crypto.derive_self_seed(self_secret, step_digest), is_added=True))
    # The shares are bound to the step digest. If this site received fewer peers or different parameters than the other
    # sites, they cannot decrypt the shares, so its self mask cannot be removed.
    own_share, sealed_shares = session.share_secret(self_secret, request.absent, associated_data=step_digest)
    masked = Masked(crypto.derive_commitment(self_secret), sealed_shares)
    message = yield session.seal_reply(masked, get_input(request.step, request.parameters), masks)
    del mask_key, self_secret, shared_secrets, masks

    absent = unpack_message(message, Confirm).absent
    member.check_absent(absent, previously_absent=request.absent)
    member.check_survivors(absent)
    statement = crypto.encode_survivors_statement(step_digest, absent)
    signature = member.identity.sign(statement)
    message = yield session.seal_reply(Signed(signature))

    unmask = unpack_message(message, Unmask)
    _check_quorum(member, unmask.signatures, statement, own_signature=signature)
    member.check_peers(unmask.sealed_shares, absent)
    shares = {
        peer: session.incoming_channels[peer].unseal(sealed_share, step_digest)
        for peer, sealed_share in unmask.sealed_shares.items()
    }
    shares |= {peer: key_shares[peer] for peer in absent if peer in key_shares}
    shares[member.index] = own_share
    return _StepOutcome(absent, shares)


def _read_collect(
    session: ClientSession, message: bytes, step: int, previously_absent: tuple[int, ...]
) -> tuple[Collect, bytes]:
    """Decode and validate the request for `step`, and return it with its step digest."""
    request = unpack_message(message, Collect)
    _check_request(request.step == step, f"requested step {request.step} when step {step} was due")
    session.member.check_absent(request.absent, previously_absent)
    return request, crypto.compute_step_digest(session.digest, step, request.parameters, request.absent)


def _create_offer(session: ClientSession, step: int, absent: tuple[int, ...]) -> tuple[bytes, Offer]:
    """Return a fresh mask-key secret and its offer.

    A key cannot be reused, because the server reconstructs it if it reports that the site dropped out.
    """
    member = session.member
    key_secret = crypto.generate_secret()
    public_key = crypto.get_public_bytes(crypto.derive_mask_key(key_secret))
    signature = member.identity.sign(
        crypto.encode_offer_statement(session.digest, step, member.index, public_key)
    )
    _, sealed_shares = session.share_secret(key_secret, absent, associated_data=public_key)
    return key_secret, Offer(public_key, signature, sealed_shares)


def _derive_pairwise_masks(
    session: ClientSession, shared_secrets: Mapping[int, bytes], step_digest: bytes
) -> list[Mask]:
    index = session.member.index
    return [
        Mask(crypto.derive_pairwise_seed(shared_secret, step_digest, index, peer), is_added=index < peer)
        for peer, shared_secret in shared_secrets.items()
    ]


def _check_introduction(
    member: RosterMember, release_digest: bytes, own_nonce: bytes, introduction: Introduce
) -> None:
    def get_listed_nonce(site: int) -> bytes:
        offset = NONCE_BYTES * (site - bisect(introduction.absent, site))
        return introduction.nonces[offset : offset + NONCE_BYTES]

    member.check_absent(introduction.absent, previously_absent=())
    member.check_peers(introduction.adverts, introduction.absent)
    present_count = member.roster.size - len(introduction.absent)
    _check_request(
        len(introduction.nonces) == NONCE_BYTES * present_count, "did not send one nonce for each site"
    )
    # The site's own nonce proves to it that nothing signed under this session is a replay.
    _check_request(get_listed_nonce(member.index) == own_nonce, "left out this site's fresh nonce")
    for peer, advert in introduction.adverts.items():
        _check_request(get_listed_nonce(peer) == advert.nonce, f"changed site {peer}'s nonce")
        statement = crypto.encode_advert_statement(release_digest, peer, advert.nonce, advert.key)
        crypto.verify_site_signature(member.roster, peer, advert.signature, statement, "channel key")


def _verify_offers(session: ClientSession, request: Collect) -> dict[int, bytes]:
    """Verify the offer of each active neighbor, and return this site's share of each neighbor's mask key."""
    member = session.member
    member.check_peers(request.offers, request.absent)
    key_shares = {}
    for peer, offer in request.offers.items():
        statement = crypto.encode_offer_statement(session.digest, request.step, peer, offer.key)
        crypto.verify_site_signature(member.roster, peer, offer.signature, statement, "mask key")
        _check_request(
            list(offer.sealed_shares) == [member.index], f"withheld this site's share of site {peer}'s key"
        )
        key_shares[peer] = session.incoming_channels[peer].unseal(
            offer.sealed_shares[member.index], offer.key
        )
    return key_shares


def _check_quorum(
    member: RosterMember, signatures: Mapping[int, bytes], statement: bytes, own_signature: bytes
) -> None:
    roster = member.roster
    _check_request(
        all(site in roster.witnesses for site in signatures), "counted a site that is not a witness"
    )
    _check_request(len(signatures) >= roster.quorum, "sent too few signatures on the survivor list")
    for site, signature in signatures.items():
        if (site, signature) != (member.index, own_signature):
            crypto.verify_site_signature(roster, site, signature, statement, "survivor list")


def _check_request(condition: bool, violation: str) -> None:
    """Raise `ProtocolError` unless `condition` holds. `violation` completes the sentence "The coordinator …"."""
    if not condition:
        raise ProtocolError(
            f"The coordinator {violation}. This site has left the release; check the coordinator."
        )
