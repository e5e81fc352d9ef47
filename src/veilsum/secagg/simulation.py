"""Secure aggregation among simulated sites in one process, on floats and without noise."""

import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from numpy.typing import ArrayLike, NDArray

from veilsum.errors import InputError
from veilsum.secagg.client import InputProvider, SecAggClient
from veilsum.secagg.messages import RingArray, Roster, check_thresholds
from veilsum.secagg.server import SecAggServer, ServerRounds

MAX_ERROR = 1e-3
_BLOCK_SIZE = 1 << 15  # values encoded per pass, so that they stay in the processor's cache

type FloatArray = NDArray[np.floating[Any]]


class FixedPointCodec(NamedTuple):
    """A fixed-point encoding in integers of `byte_width` bytes. `scale` is a power of two, so scaling is exact."""

    byte_width: int
    scale: float

    @classmethod
    def from_bound(cls, site_count: int, bound: float) -> Self:
        """Choose the smallest ring in which the sum cannot overflow and its rounding error is below MAX_ERROR."""
        if not isinstance(bound, Real) or not 0 < bound < math.inf:
            raise InputError(f"bound is {bound!r}, but must be a finite number above 0.")
        for byte_width in (4, 8):
            # The 1% margin covers each site's rounding. The maximum exponent keeps the scale within float32.
            exponent = 8 * byte_width - 1 - math.log2(1.01 * site_count) - math.log2(bound)
            scale = 2.0 ** min(math.floor(exponent), 100)
            if site_count / 2 < MAX_ERROR * scale:
                return cls(byte_width, scale)
        raise InputError(
            f"bound = {bound} is too large to sum {site_count} sites to within {MAX_ERROR} in 64 bits. "
            "Lower the bound, or scale the values down."
        )

    def create_input_provider(self, values: FloatArray, buffer: NDArray[np.float64]) -> InputProvider:
        """Return a provider that encodes `values` into `buffer` when it is called."""
        return lambda _step, _parameters: self.encode_values(values.reshape(-1), buffer)

    def encode_values(self, values: FloatArray, buffer: NDArray[np.float64]) -> RingArray:
        """Encode `values`, using the memory of `buffer` for the result."""
        integers = buffer.view(f"i{self.byte_width}")[: values.size]
        scratch = np.empty(_BLOCK_SIZE, values.dtype)
        for start in range(0, values.size, _BLOCK_SIZE):
            block = values[start : start + _BLOCK_SIZE]
            scaled = np.multiply(block, self.scale, out=scratch[: block.size])
            integers[start : start + _BLOCK_SIZE] = np.rint(scaled, out=scaled)
        return integers.view(f"u{self.byte_width}")

    def decode_vector(self, vector: RingArray, buffer: NDArray[np.float64]) -> NDArray[np.float64]:
        """Decode `vector` into `buffer`, and return `buffer`."""
        np.multiply(vector.view(f"<i{self.byte_width}"), 1 / self.scale, out=buffer)
        return buffer


@dataclass(frozen=True)
class _LazyReplies(Mapping[int, bytes]):
    """Replies that are computed when the server reads them, so only one masked vector is in memory at a time."""

    clients: Mapping[int, SecAggClient]
    requests: Mapping[int, bytes]

    def __getitem__(self, site: int) -> bytes:
        return self.clients[site].handle_message(self.requests[site])

    def __iter__(self) -> Iterator[int]:
        return iter(self.requests)

    def __len__(self) -> int:
        return len(self.requests)


def simulate(
    vectors: Iterable[ArrayLike],
    bound: float = 8.0,
    colluders: int = 1,
    dropouts: int = 0,
    dropped: Iterable[int] = (),
) -> NDArray[np.float64]:
    """Sum one vector per site with the full protocol, in this process and without noise.

    The parties exchange encoded messages, and every site runs all of its checks.

    Args:
        vectors: One array per site, all of the same shape.
        bound: The maximum absolute value of any element.
        colluders: The maximum number of sites that may collude with the coordinator.
        dropouts: The maximum number of sites that may drop out.
        dropped: The indices of the sites that drop out after sharing their keys. The sum excludes them.

    Returns:
        The sum, with a rounding error below 0.001 in each element.

    Raises:
        InputError: If an argument is invalid, an element is NaN or outside ±`bound`, or there are too few sites for
            `colluders` and `dropouts`.
    """
    arrays = _parse_vectors(vectors)
    check_thresholds(len(arrays), colluders, dropouts)
    dropped_sites = _parse_dropped(dropped, len(arrays), dropouts)
    codec = FixedPointCodec.from_bound(len(arrays), bound)
    shape = arrays[0].shape
    for site, array in enumerate(arrays):
        _check_values(site, array, shape, float(bound))
    # The sites run one at a time, so each can encode into the memory that later holds the result.
    buffer = np.empty(arrays[0].size)
    input_providers = [codec.create_input_provider(array, buffer) for array in arrays]
    server, clients = create_parties(input_providers, colluders, dropouts)
    run_rounds(server.open_session(), clients)
    total = run_rounds(server.sum_step(b"", buffer.size, f"u{codec.byte_width}"), clients, dropped_sites)
    return codec.decode_vector(total.vector, buffer).reshape(shape)


def create_parties(
    input_providers: Sequence[InputProvider], colluders: int, dropouts: int
) -> tuple[SecAggServer, dict[int, SecAggClient]]:
    """Create a server and one client per input provider, with ephemeral identities."""
    identities = [Ed25519PrivateKey.generate() for _ in input_providers]
    roster = Roster(tuple(key.public_key().public_bytes_raw() for key in identities), colluders, dropouts)
    context = os.urandom(32)
    clients = {
        site: SecAggClient(roster, site, identity, context, input_providers[site])
        for site, identity in enumerate(identities)
    }
    return SecAggServer(roster, context), clients


def run_rounds[T](
    rounds: ServerRounds[T], clients: Mapping[int, SecAggClient], dropped_sites: Collection[int] = ()
) -> T:
    """Relay messages between `rounds` and `clients`, except for `dropped_sites`, and return the server's result."""
    requests = next(rounds)
    while True:
        delivered = {site: request for site, request in requests.items() if site not in dropped_sites}
        try:
            requests = rounds.send(_LazyReplies(clients, delivered))
        except StopIteration as stop:
            result: T = stop.value
            return result


def _parse_vectors(vectors: Iterable[ArrayLike]) -> list[FloatArray]:
    error = InputError("vectors must contain one array of real numbers per site, all of the same shape.")
    try:
        arrays = [np.asarray(vector) for vector in vectors]
    except TypeError, ValueError:
        raise error from None
    if any(array.dtype.kind not in "biuf" for array in arrays):
        raise error
    return [array if array.dtype == np.float32 else array.astype(np.float64, copy=False) for array in arrays]


def _check_values(site: int, array: FloatArray, expected_shape: tuple[int, ...], bound: float) -> None:
    if array.shape != expected_shape:
        raise InputError(
            f"Vector {site} has shape {array.shape}, but vector 0 has shape {expected_shape}. "
            "Pass vectors of the same shape."
        )
    if array.size and not -bound <= array.min() <= array.max() <= bound:
        raise InputError(
            f"Vector {site} contains NaN or a value outside ±{bound:g}, which would corrupt the sum. "
            "Replace or clip such values, or raise bound."
        )


def _parse_dropped(dropped: Iterable[int], site_count: int, dropouts: int) -> set[int]:
    sites = list(dropped) if isinstance(dropped, Iterable) else None
    if sites is None or not all(isinstance(site, Integral) and 0 <= site < site_count for site in sites):
        raise InputError(f"dropped must be a list of site indices from 0 to {site_count - 1}.")
    dropped_sites = set(sites)
    if len(dropped_sites) > dropouts:
        raise InputError(
            f"dropped lists {len(dropped_sites)} sites, but dropouts is {dropouts}. "
            "Raise dropouts, or drop fewer sites."
        )
    return dropped_sites
