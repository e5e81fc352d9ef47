"""The public parameters of secure aggregation: the roster with its masking graph, and the wire format.

Claim: the graph stays connected after removing any `colluders + dropouts` sites, so the masks cancel only in the sum
over all honest survivors. It is a Harary graph, as in Bell et al. 2020: a circle on which each site is joined to its
k/2 nearest sites on either side, which stays connected after removing any k − 1 sites. Bell et al. shuffle the circle
and accept a small failure probability. Here k covers the worst-case placement, so there is no randomness that a
coordinator could bias by retrying.

Messages are typed MessagePack arrays of limited size. docs/secure-aggregation.md specifies them.
"""

import io
import struct
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import DTypeLike, NDArray

from veilsum.errors import InputError, ProtocolError

VERSION = 1
MAX_SITES = 1_000_000
# A safety margin for studies that understate `colluders`: exposing one site requires all of its active neighbors.
MIN_DEGREE = 20

MAX_MESSAGE_BYTES = 2**31 - 2**20  # the cipher authenticates less than 2^31 bytes at once
NONCE_BYTES = 16
TAG_BYTES = 16  # the AES-GCM authentication tag
LIMB_COUNT = 9  # field elements in a secret or a Shamir share
SHARE_BYTES = 4 * LIMB_COUNT
EMPTY_VECTOR = np.empty(0, "<u4")
_HEADER = struct.Struct("<II")  # the version, and the length of the masked vector in bytes

type RingArray = NDArray[np.unsignedinteger[Any]]

SiteIndex = Annotated[int, Meta(ge=0, lt=MAX_SITES)]
SiteIndices = Annotated[tuple[SiteIndex, ...], Meta(max_length=MAX_SITES)]
KeyBytes = Annotated[bytes, Meta(min_length=32, max_length=32)]
Signature = Annotated[bytes, Meta(min_length=64, max_length=64)]
Nonce = Annotated[bytes, Meta(min_length=NONCE_BYTES, max_length=NONCE_BYTES)]
Share = Annotated[bytes, Meta(min_length=SHARE_BYTES, max_length=SHARE_BYTES)]
SealedShare = Annotated[bytes, Meta(min_length=SHARE_BYTES + TAG_BYTES, max_length=SHARE_BYTES + TAG_BYTES)]


@dataclass(frozen=True)
class Roster:
    """The pinned sites and the failure thresholds. A site is identified by its index in `identities`.

    Attributes:
        identities: Each site's raw Ed25519 public key.
        colluders: The maximum number of sites that may collude with the coordinator.
        dropouts: The maximum number of sites that may drop out of a release.
    """

    identities: tuple[bytes, ...]
    colluders: int
    dropouts: int

    def __post_init__(self) -> None:
        check_thresholds(self.size, self.colluders, self.dropouts)
        site_by_key: dict[bytes, int] = {}
        for site, key in enumerate(self.identities):
            if not isinstance(key, bytes) or len(key) != 32:
                raise InputError(f"Site {site}'s key is invalid. Pass the 32 bytes of an Ed25519 public key.")
            if key in site_by_key:
                raise InputError(
                    f"Sites {site_by_key[key]} and {site} have the same key. Generate a key for each site."
                )
            site_by_key[key] = site

    @property
    def size(self) -> int:
        """The number of sites."""
        return len(self.identities)

    @property
    def degree(self) -> int:
        """The number of neighbors of each site in the masking graph: all other sites, unless the roster is large."""
        connectivity = self.colluders + self.dropouts + 1
        return min(self.size - 1, max(MIN_DEGREE, connectivity + connectivity % 2))

    @property
    def is_complete(self) -> bool:
        """Whether the masking graph is the complete graph."""
        return self.degree == self.size - 1

    @property
    def threshold(self) -> int:
        """The number of shares that reconstruct a secret: more than the colluders hold, and no more than survive."""
        return self.degree + 1 - self.dropouts

    @property
    def witnesses(self) -> range:
        """The sites whose signatures on a survivor list count towards the quorum."""
        return range(self.size if self.is_complete else self.colluders + 2 * self.dropouts + 1)

    @property
    def quorum(self) -> int:
        """The number of witnesses that must sign. Two quorums share an honest witness, which signs once per step."""
        return len(self.witnesses) - self.dropouts

    def get_neighbors(self, site: int, absent: Collection[int] = ()) -> list[int]:
        """Return the neighbors of `site` that are not in `absent`, in ascending order."""
        radius = self.degree // 2
        positions = range(self.size) if self.is_complete else range(site - radius, site + radius + 1)
        return sorted({position % self.size for position in positions} - {site, *absent})


class SecAggMessage(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A message, encoded as an array of its tag followed by its fields."""


# Messages from a site.


class Advert(SecAggMessage, frozen=True, tag="advert"):
    """The reply to `Hello`: a site's signed nonce and channel key for the release."""

    nonce: Nonce
    key: KeyBytes
    signature: Signature


class Offer(SecAggMessage, frozen=True, tag="offer"):
    """A site's signed public mask key for one step, with a sealed share of its secret for each neighbor."""

    key: KeyBytes
    signature: Signature
    sealed_shares: dict[SiteIndex, SealedShare]


class Ready(SecAggMessage, frozen=True, tag="ready"):
    """The reply to `Introduce`. If dropouts are allowed, it has the offer for the first step."""

    offer: Offer | None


class Masked(SecAggMessage, frozen=True, tag="masked"):
    """The reply to `Collect`, sent with the masked vector. If dropouts are allowed, it shares the self-mask secret."""

    commitment: KeyBytes | None
    sealed_shares: dict[SiteIndex, SealedShare]


class Signed(SecAggMessage, frozen=True, tag="signed"):
    """The reply to `Confirm`: a signature on the survivor list."""

    signature: Signature


class Revealed(SecAggMessage, frozen=True, tag="revealed"):
    """The reply to `Unmask`.

    It has one share per peer, so it cannot reveal both of a peer's secrets. Including the next step's offer saves a
    round trip.
    """

    shares: dict[SiteIndex, Share]
    offer: Offer


# Messages from the server.


class Hello(SecAggMessage, frozen=True, tag="hello"):
    """The first request, with the server's key for the release."""

    key: KeyBytes


class Introduce(SecAggMessage, frozen=True, tag="introduce"):
    """The concatenated nonces of all sites that are present, and the adverts of the recipient's neighbors."""

    absent: SiteIndices
    nonces: bytes
    adverts: dict[SiteIndex, Advert]


class Collect(SecAggMessage, frozen=True, tag="collect"):
    """The request for a step's masked vector, with the offers of the recipient's neighbors."""

    step: Annotated[int, Meta(ge=0)]
    parameters: bytes
    absent: SiteIndices
    offers: dict[SiteIndex, Offer]


class Confirm(SecAggMessage, frozen=True, tag="confirm"):
    """The request to sign a step's survivor list, which is stated as the sites that are absent."""

    absent: SiteIndices


class Unmask(SecAggMessage, frozen=True, tag="unmask"):
    """The request to reveal shares, with a quorum's signatures and the recipient's sealed self-mask shares."""

    signatures: dict[SiteIndex, Signature]
    sealed_shares: dict[SiteIndex, SealedShare]


class WireFrame(NamedTuple):
    """The contents of a frame. The masked vector is outside the body, so it can be read without copying."""

    vector: memoryview
    body: bytes


def check_thresholds(site_count: int, colluders: int, dropouts: int) -> None:
    """Raise `InputError` unless any two sets of `site_count − dropouts` sites have an honest site in common."""
    for name, value in (("site_count", site_count), ("colluders", colluders), ("dropouts", dropouts)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < 0:
            raise InputError(f"{name} is {value!r}, but must be a non-negative integer.")
    if site_count > MAX_SITES:
        raise InputError(
            f"There are {site_count:,} sites, but secure aggregation supports at most {MAX_SITES:,}."
        )
    # This is 2t > n + colluders with t = n − dropouts, which implies h = n − colluders − dropouts ≥ 1.
    min_site_count = colluders + 2 * dropouts + 1
    if site_count < min_site_count:
        raise InputError(
            f"colluders = {colluders} and dropouts = {dropouts} need at least {min_site_count} sites "
            f"(colluders + 2 × dropouts + 1), but there are {site_count}. With fewer, a malicious coordinator "
            "could unmask a site. Add sites, or lower dropouts or colluders."
        )


def get_wire_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """Return the little-endian form of `dtype`, which must be uint32 or uint64."""
    resolved = np.dtype(dtype)
    if resolved.kind != "u" or resolved.itemsize not in (4, 8):
        raise InputError(f"Secure aggregation does not support dtype {resolved}. Use uint32 or uint64.")
    return resolved.newbyteorder("<")


def encode_body(message: SecAggMessage) -> bytes:
    """Encode `message` as the body of a frame."""
    return msgspec.msgpack.encode(message)


def decode_body[T](body: bytes, message_type: type[T]) -> T:
    """Decode `body` as a `message_type`, or raise `ProtocolError`."""
    try:
        return msgspec.msgpack.decode(body, type=message_type)
    except msgspec.DecodeError, UnicodeDecodeError:
        # The decoder's error can quote text from the sender, which must not reach a log.
        raise ProtocolError(
            f"A secure aggregation message is malformed or out of turn; expected {message_type.__name__}. "
            "Check the sender, and start the release again."
        ) from None


def build_frame(body: bytes) -> bytes:
    """Build a frame that has no vector."""
    return build_vector_frame(EMPTY_VECTOR, len(body), lambda _: body)


def build_vector_frame(
    vector: RingArray, body_size: int, mask_and_seal: Callable[[RingArray], bytes]
) -> bytes:
    """Build a frame, copying `vector` only once.

    `mask_and_seal` receives the copy inside the frame, masks it in place, and returns a body of `body_size` bytes.
    """
    frame_size = _HEADER.size + vector.nbytes + body_size
    if frame_size > MAX_MESSAGE_BYTES:
        raise InputError(
            f"A message of {frame_size:,} bytes exceeds the limit of 2 GiB. Sum fewer values per step."
        )
    buffer = io.BytesIO(bytes(frame_size))
    buffer.write(_HEADER.pack(VERSION, vector.nbytes))
    buffer.write(vector.data)
    # The view must not outlive this call, because BytesIO rejects writes while its buffer is exported.
    body = mask_and_seal(np.frombuffer(buffer.getbuffer(), vector.dtype, vector.size, _HEADER.size))
    buffer.write(body)
    return buffer.getvalue()


def parse_frame(data: bytes) -> WireFrame:
    """Validate the size and version of a frame, and split it into its vector and its body."""
    if len(data) > MAX_MESSAGE_BYTES:
        raise ProtocolError(f"A message of {len(data):,} bytes exceeds the limit of 2 GiB. Check the sender.")
    version, vector_size = _HEADER.unpack_from(data) if len(data) >= _HEADER.size else (VERSION, 0)
    if version != VERSION:
        raise ProtocolError(
            f"Received a message with secure aggregation version {version}; expected {VERSION}. "
            "Install the same version of veilsum at every party."
        )
    body_offset = _HEADER.size + vector_size
    if len(data) <= body_offset:
        raise ProtocolError("A secure aggregation message is truncated. Check the sender.")
    return WireFrame(memoryview(data)[_HEADER.size : body_offset], data[body_offset:])


def pack_message(message: SecAggMessage) -> bytes:
    """Encode `message` as an unencrypted frame."""
    return build_frame(encode_body(message))


def unpack_message[T](data: bytes, message_type: type[T]) -> T:
    """Decode an unencrypted frame as a `message_type`, or raise `ProtocolError`."""
    return decode_body(parse_frame(data).body, message_type)


def extract_masked_vector(reply: bytes, dtype: DTypeLike) -> RingArray | None:
    """Return the masked vector in a site's `reply`, as the coordinator receives it, or None if it has none."""
    wire_dtype = get_wire_dtype(dtype)
    try:
        vector = parse_frame(reply).vector
    except ProtocolError:
        return None
    if not vector.nbytes or vector.nbytes % wire_dtype.itemsize:
        return None
    return np.frombuffer(vector, wire_dtype)
