"""The coordinator's side of secure aggregation, including recovery from dropouts.

No site's privacy depends on this code. Its checks only exclude faulty sites.
"""

from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from msgspec.structs import replace
from numpy.typing import DTypeLike

from veilsum.errors import InputError, PartyError, ProtocolError
from veilsum.secagg import crypto
from veilsum.secagg.crypto import Mask, SecureChannel
from veilsum.secagg.messages import (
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
    decode_body,
    get_wire_dtype,
    pack_message,
    parse_frame,
    unpack_message,
)

# A generator that yields requests by site index, receives the replies by site index, and returns a T.
type ServerRounds[T] = Generator[dict[int, bytes], Mapping[int, bytes], T]


class SecureSum(NamedTuple):
    """The unmasked sum of one step, and the sites that it includes."""

    vector: RingArray
    sites: tuple[int, ...]


class AggregationAbortedError(PartyError):
    """Too few sites remain. `missing` lists the sites that sent no reply or an invalid one."""

    def __init__(self, message: str, missing: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.missing = missing


class SecAggServer:
    """The server's state machine for one release. Run `open_session`, then `sum_step` for each step.

    Args:
        roster: The pinned sites.
        context: A digest of the study and the release.
    """

    def __init__(self, roster: Roster, context: bytes) -> None:
        self._roster = roster
        self._private_key = X25519PrivateKey.generate()
        self._public_key = crypto.get_public_bytes(self._private_key)
        self._release_digest = crypto.compute_release_digest(roster, context, self._public_key)
        self._session_digest = b""
        self._active_sites = list(range(roster.size))
        self._absent: tuple[int, ...] = ()
        self._reply_channels: dict[int, SecureChannel] = {}
        self._offers: dict[int, Offer] = {}
        self._next_step: int | None = (
            None  # None before the session opens, during a step, and after a failed step
        )

    def open_session(self) -> ServerRounds[None]:
        """Exchange nonces and keys. Nothing derived from the sites' data is sent."""
        if self._reply_channels:
            raise InputError("This server's session is already open. Create a new server for each release.")
        adverts = yield from self._run_round(lambda _: Hello(self._public_key), self._read_advert)
        absent = self._absent
        nonces = b"".join(advert.nonce for advert in adverts.values())
        self._session_digest = crypto.compute_session_digest(self._release_digest, absent, nonces)

        def build_request(site: int) -> Introduce:
            return Introduce(
                absent, nonces, {peer: adverts[peer] for peer in self._get_active_neighbors(site)}
            )

        def read_reply(site: int, reply: bytes) -> None:
            ready, _ = self._unseal_reply(site, reply, Ready)
            if self._roster.dropouts:
                self._store_offer(site, 0, ready.offer, absent)

        yield from self._run_round(build_request, read_reply)
        self._next_step = 0

    def sum_step(self, parameters: bytes, size: int, dtype: DTypeLike) -> ServerRounds[SecureSum]:
        """Run the next step with `parameters`, and return the sum of the sites' vectors of `size` elements."""
        total = np.full(size, 0, get_wire_dtype(dtype))  # np.zeros would cause two page faults per page
        step = self._next_step
        if step is None:
            raise InputError("This server is not open, or its last step did not finish. Start a new release.")
        self._next_step = None
        step_digest = crypto.compute_step_digest(self._session_digest, step, parameters, self._absent)
        mask_keys = {site: offer.key for site, offer in self._offers.items() if site not in self._absent}
        masked = yield from self._collect_vectors(step, parameters, total)
        if self._roster.dropouts:
            absent = self._absent
            signatures = yield from self._collect_signatures(step_digest, absent)
            shares = yield from self._collect_shares(step, absent, signatures, masked)
            crypto.apply_masks(
                total, _recover_residual_masks(self._roster, step_digest, mask_keys, masked, shares)
            )
        self._next_step = step + 1
        return SecureSum(total, tuple(masked))

    def _collect_vectors(
        self, step: int, parameters: bytes, total: RingArray
    ) -> ServerRounds[dict[int, Masked]]:
        """Run the `Collect` round, adding each masked vector to `total` in place."""

        def build_request(site: int) -> Collect:
            offers = {}
            if self._roster.dropouts:
                for peer in self._get_active_neighbors(site):
                    offer = self._offers[peer]
                    offers[peer] = replace(offer, sealed_shares={site: offer.sealed_shares[site]})
            return Collect(step, parameters, self._absent, offers)

        def read_reply(site: int, reply: bytes) -> Masked:
            masked, vector = self._unseal_reply(site, reply, Masked)
            expected_holders = self._get_active_neighbors(site) if self._roster.dropouts else []
            if vector.nbytes != total.nbytes:
                raise ProtocolError(
                    f"Site {site} sent a vector of {vector.nbytes} bytes; expected {total.nbytes}."
                )
            if sorted(masked.sealed_shares) != expected_holders:
                raise ProtocolError(
                    f"Site {site} did not share its self mask with exactly its active neighbors."
                )
            np.add(total, np.frombuffer(vector, total.dtype), out=total)
            return masked

        return self._run_round(build_request, read_reply)

    def _collect_signatures(
        self, step_digest: bytes, absent: tuple[int, ...]
    ) -> ServerRounds[dict[int, bytes]]:
        """Run the `Confirm` round, and return a quorum of signatures on the survivor list."""
        statement = crypto.encode_survivors_statement(step_digest, absent)

        def read_reply(site: int, reply: bytes) -> bytes:
            signed, _ = self._unseal_reply(site, reply, Signed)
            crypto.verify_site_signature(self._roster, site, signed.signature, statement, "survivor list")
            return signed.signature

        signatures = yield from self._run_round(lambda _: Confirm(absent), read_reply)
        witnesses = [site for site in self._roster.witnesses if site in signatures]
        return {site: signatures[site] for site in witnesses[: self._roster.quorum]}

    def _collect_shares(
        self, step: int, absent: tuple[int, ...], signatures: dict[int, bytes], masked: Mapping[int, Masked]
    ) -> ServerRounds[dict[int, dict[int, bytes]]]:
        """Run the `Unmask` round, and return the revealed shares, keyed by holder and then by owner."""

        def build_request(site: int) -> Unmask:
            peers = self._roster.get_neighbors(site, absent)
            return Unmask(signatures, {peer: masked[peer].sealed_shares[site] for peer in peers})

        def read_reply(site: int, reply: bytes) -> dict[int, bytes]:
            revealed, _ = self._unseal_reply(site, reply, Revealed)
            if revealed.shares.keys() != {site, *masked[site].sealed_shares}:
                raise ProtocolError(
                    f"Site {site} did not reveal exactly one share for itself and each neighbor."
                )
            self._store_offer(site, step + 1, revealed.offer, absent)
            return revealed.shares

        return self._run_round(build_request, read_reply)

    def _run_round[T](
        self, build_request: Callable[[int], SecAggMessage], read_reply: Callable[[int, bytes], T]
    ) -> ServerRounds[dict[int, T]]:
        """Send a request to every active site. A missing or invalid reply excludes its site from the release."""
        replies = yield {site: pack_message(build_request(site)) for site in self._active_sites}
        results = {}
        for site in self._active_sites:
            reply = replies.get(site, b"")
            with suppress(ProtocolError):
                results[site] = read_reply(site, reply)
            del reply  # lets a transport that fetches replies on demand reuse the memory
        self._active_sites = list(results)
        self._absent = tuple(site for site in range(self._roster.size) if site not in results)
        if len(self._absent) > self._roster.dropouts:
            raise AggregationAbortedError(
                f"{len(self._absent)} of {self._roster.size} sites sent no valid reply, but at most "
                f"{self._roster.dropouts} may drop out. Reconnect them and start the release again.",
                self._absent,
            )
        return results

    def _get_active_neighbors(self, site: int) -> list[int]:
        return self._roster.get_neighbors(site, self._absent)

    def _read_advert(self, site: int, reply: bytes) -> Advert:
        advert = unpack_message(reply, Advert)
        statement = crypto.encode_advert_statement(self._release_digest, site, advert.nonce, advert.key)
        crypto.verify_site_signature(self._roster, site, advert.signature, statement, "channel key")
        shared_secret = crypto.compute_shared_secret(self._private_key, advert.key)
        self._reply_channels[site] = crypto.create_reply_channel(shared_secret, self._release_digest, site)
        return advert

    def _unseal_reply[T](self, site: int, reply: bytes, message_type: type[T]) -> tuple[T, memoryview]:
        """Return the decrypted message in `reply`, and the masked vector that it authenticates."""
        frame = parse_frame(reply)
        body = self._reply_channels[site].unseal(frame.body, frame.vector)
        return decode_body(body, message_type), frame.vector

    def _store_offer(self, site: int, step: int, offer: Offer | None, absent: tuple[int, ...]) -> None:
        if offer is None or sorted(offer.sealed_shares) != self._roster.get_neighbors(site, absent):
            raise ProtocolError(f"Site {site} did not share its mask key with exactly its active neighbors.")
        statement = crypto.encode_offer_statement(self._session_digest, step, site, offer.key)
        crypto.verify_site_signature(self._roster, site, offer.signature, statement, "mask key")
        # Reject a low-order key here. Relaying it would make all of the site's neighbors leave the release.
        crypto.compute_shared_secret(self._private_key, offer.key)
        self._offers[site] = offer


def _recover_residual_masks(
    roster: Roster,
    step_digest: bytes,
    mask_keys: Mapping[int, bytes],
    masked: Mapping[int, Masked],
    revealed_shares: Mapping[int, Mapping[int, bytes]],
) -> Iterator[Mask]:
    """Yield the masks that cancel each survivor's self mask, and its pairwise masks with sites that dropped out."""
    for site, secret in _reconstruct_secrets(revealed_shares, roster.threshold).items():
        if site in masked:
            _check_reconstruction(site, crypto.derive_commitment(secret) == masked[site].commitment)
            yield Mask(crypto.derive_self_seed(secret, step_digest), is_added=False)
            continue
        mask_key = crypto.derive_mask_key(secret)
        _check_reconstruction(site, crypto.get_public_bytes(mask_key) == mask_keys[site])
        for peer in roster.get_neighbors(site):
            if peer in masked:
                shared_secret = crypto.compute_shared_secret(mask_key, mask_keys[peer])
                yield Mask(
                    crypto.derive_pairwise_seed(shared_secret, step_digest, site, peer), is_added=site < peer
                )


def _reconstruct_secrets(
    revealed_shares: Mapping[int, Mapping[int, bytes]], threshold: int
) -> dict[int, bytes]:
    """Return each owner's secret, from the first `threshold` of its shares."""
    shares_by_owner: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
    for holder, shares in revealed_shares.items():
        for owner, share in shares.items():
            if len(shares_by_owner[owner]) < threshold:
                shares_by_owner[owner][holder] = share
    return {owner: crypto.reconstruct_secret(shares) for owner, shares in shares_by_owner.items()}


def _check_reconstruction(site: int, is_consistent: bool) -> None:
    if not is_consistent:
        raise ProtocolError(
            f"The revealed shares do not reconstruct site {site}'s mask: that site or a neighbor sent an invalid "
            "share. Check the sites' software and start the release again."
        )
