"""Admission control at the coordinator: connection limits, authentication and rate limits.

An unauthenticated peer can cost the server one signature verification for each request, at a bounded rate.
"""

import contextlib
import secrets
import socket
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterator
from http import HTTPStatus
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request

from veilsum.config.schema import StudyConfig
from veilsum.protocol.authorization import verify_signature
from veilsum.transport import api

SITE_REQUESTS_PER_SECOND = 2000
ANALYST_REQUESTS_PER_SECOND = 500
ANONYMOUS_REQUESTS_PER_SECOND = 100
MAX_TRACKED_ADDRESSES = 10_000

MAX_OPEN_SITE_REQUESTS = 4  # for each key
MAX_OPEN_ANALYST_REQUESTS = 32  # for each key

UNAUTHENTICATED_TIMEOUT_SECONDS = 10
MAX_UNAUTHENTICATED_CONNECTIONS = (
    256  # plus one for each worker, because all reconnect together after a restart
)

type PeerAddress = tuple[str, int]


class AuthenticatedParty(NamedTuple):
    name: str
    worker_index: int | None  # the index of a site or of the enclave; None for an analyst


class _TrackedConnection(NamedTuple):
    connection: socket.socket
    deadline: float  # on the monotonic clock


class ConnectionLimiter(socket.socket):
    """A listening socket that limits the number and idle time of connections, starting before the TLS handshake.

    Without it, idle connections could exhaust the file descriptors that the ledger needs during a release.
    asyncio's selector loop obtains each connection from `accept`. Use this object only on that loop.
    """

    def __init__(self, listener: socket.socket, worker_count: int) -> None:
        # asyncio disables Nagle's algorithm, which costs 40 ms for each message, only if the protocol is IPPROTO_TCP.
        super().__init__(listener.family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())
        self._max_unauthenticated = MAX_UNAUTHENTICATED_CONNECTIONS + worker_count
        self._has_just_evicted = False
        # The key None holds the unauthenticated connections. Each inner dict is ordered from least recently used.
        self._connections: defaultdict[AuthenticatedParty | None, dict[PeerAddress, _TrackedConnection]] = (
            defaultdict(dict)
        )

    def accept(self) -> tuple[socket.socket, Any]:
        """Accept a connection. Over the limit, evict the oldest unauthenticated one of the host that has most."""
        if self._has_just_evicted:
            # End the loop's batch of accept calls, so that it can close the evicted connection.
            self._has_just_evicted = False
            raise BlockingIOError
        connection, address = super().accept()
        peer = address[:2]
        self._disconnect(None, peer)
        unauthenticated = self._get_open_connections(None)
        unauthenticated[peer] = _TrackedConnection(
            connection, time.monotonic() + UNAUTHENTICATED_TIMEOUT_SECONDS
        )
        if len(unauthenticated) > self._max_unauthenticated:
            ((busiest_host, _),) = Counter(host for host, _ in unauthenticated).most_common(1)
            oldest_peer = next((host, port) for host, port in unauthenticated if host == busiest_host)
            self._disconnect(None, oldest_peer)
            self._has_just_evicted = True
        return connection, address

    def mark_authenticated(
        self, peer: PeerAddress, party: AuthenticatedParty, idle_timeout: float, max_connections: int
    ) -> None:
        """Assign the connection from `peer` to `party`, and set its deadline to `idle_timeout` seconds from now.

        If `party` then has more than `max_connections`, its least recently used connection is closed.
        """
        party_connections = self._get_open_connections(party)
        tracked = self._connections[None].pop(peer, None) or party_connections.pop(peer, None)
        if tracked:
            party_connections[peer] = _TrackedConnection(tracked.connection, time.monotonic() + idle_timeout)
        if len(party_connections) > max_connections:
            self._disconnect(party, next(iter(party_connections)))

    def is_open(self, peer: PeerAddress, party: AuthenticatedParty) -> bool:
        """Return whether the connection of `party` from `peer` is open. Unlike other methods, this is thread-safe."""
        tracked = self._connections.get(party, {}).get(peer)
        return tracked is not None and tracked.connection.fileno() >= 0

    def close_expired(self, now: float) -> None:
        """Close every connection whose deadline is before `now`."""
        for party, connections in self._connections.items():
            expired_peers = [peer for peer, tracked in connections.items() if tracked.deadline < now]
            for peer in expired_peers:
                self._disconnect(party, peer)

    def _get_open_connections(
        self, party: AuthenticatedParty | None
    ) -> dict[PeerAddress, _TrackedConnection]:
        """Return the connections of `party`, after removing those that have been closed."""
        self._connections[party] = {
            peer: tracked
            for peer, tracked in self._connections[party].items()
            if tracked.connection.fileno() >= 0
        }
        return self._connections[party]

    def _disconnect(self, party: AuthenticatedParty | None, peer: PeerAddress) -> None:
        # The event loop owns the socket, and closes it when it reads the end of the stream.
        with contextlib.suppress(KeyError, OSError):
            self._connections[party].pop(peer).connection.shutdown(socket.SHUT_RDWR)


class RateLimiter:
    """Token buckets whose burst size is twice their rate. Only the `max_buckets` most recently used are kept."""

    def __init__(self, max_buckets: int) -> None:
        self._max_buckets = max_buckets
        self._buckets: OrderedDict[Hashable, tuple[float, float]] = (
            OrderedDict()
        )  # tokens, and time of update

    def consume_token(self, bucket_key: Hashable, requests_per_second: float) -> None:
        """Take one token from the bucket `bucket_key`. Raise HTTP 429 if it has none."""
        now = time.monotonic()
        burst_size = 2 * requests_per_second
        tokens, updated_at = self._buckets.pop(bucket_key, (burst_size, now))
        tokens = min(burst_size, tokens + (now - updated_at) * requests_per_second)
        is_allowed = tokens >= 1
        self._buckets[bucket_key] = (tokens - 1 if is_allowed else tokens, now)
        if len(self._buckets) > self._max_buckets:
            self._buckets.popitem(last=False)
        if not is_allowed:
            raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS)


class AdmissionController:
    """Authenticates requests against the keys in the study file, and applies each party's limits."""

    def __init__(self, config: StudyConfig, connection_limiter: ConnectionLimiter) -> None:
        self.apply_config(config)
        self._challenge = secrets.token_hex(32)
        self._login_statement = api.build_login_statement(config, self._challenge)
        self._verified_credentials: dict[AuthenticatedParty, str] = {}
        self._rate_limiter = RateLimiter(MAX_TRACKED_ADDRESSES + len(self._parties_by_key))
        self._open_request_counts: Counter[AuthenticatedParty] = Counter()
        self._connection_limiter = connection_limiter

    def apply_config(self, config: StudyConfig) -> None:
        """Accept the keys that `config` lists, and no others."""
        deployment = api.require_deployment(config)
        parties_by_key = {
            key.hex(): AuthenticatedParty(name, None) for name, key in deployment.analysts.items()
        }
        for worker_index, (name, key) in enumerate(api.get_worker_keys(config).items()):
            parties_by_key[key.hex()] = AuthenticatedParty(name, worker_index)
        self._parties_by_key = parties_by_key
        self._idle_timeout = deployment.timeout + 3 * api.POLL_TIMEOUT_SECONDS

    @contextlib.contextmanager
    def admit_request(self, request: Request) -> Iterator[AuthenticatedParty]:
        """Yield the party that sent `request`, or raise HTTP 401 or 429. The request's body is not read."""
        party = self._authenticate(request)
        if party.worker_index is None:
            requests_per_second = ANALYST_REQUESTS_PER_SECOND
            max_open_requests = MAX_OPEN_ANALYST_REQUESTS
        else:
            requests_per_second = SITE_REQUESTS_PER_SECOND
            max_open_requests = MAX_OPEN_SITE_REQUESTS
        self._rate_limiter.consume_token(party, requests_per_second)
        if self._open_request_counts[party] >= max_open_requests:
            raise HTTPException(HTTPStatus.TOO_MANY_REQUESTS)
        if request.client:
            self._connection_limiter.mark_authenticated(
                request.client, party, self._idle_timeout, max_connections=2 * max_open_requests
            )
        self._open_request_counts[party] += 1
        try:
            yield party
        finally:
            self._open_request_counts[party] -= 1

    def is_connection_open(self, peer: PeerAddress, party: AuthenticatedParty) -> bool:
        """Return whether the connection on which `party` sent a request from `peer` is still open."""
        return self._connection_limiter.is_open(peer, party)

    def check_anonymous_rate_limit(self, request: Request, purpose: str) -> None:
        """Raise HTTP 429 if the client's address exceeds its rate limit for `purpose`.

        Each purpose has its own bucket, so that frequent health checks cannot block logins.
        """
        host = request.client.host if request.client else None
        self._rate_limiter.consume_token((host, purpose), ANONYMOUS_REQUESTS_PER_SECOND)

    def _authenticate(self, request: Request) -> AuthenticatedParty:
        credential = request.headers.get("authorization", "")
        key_hex, _, signature_hex = credential.removeprefix(api.CREDENTIAL_PREFIX).partition(" ")
        party = self._parties_by_key.get(key_hex)
        if party is None:
            self.check_anonymous_rate_limit(request, "challenge")
        elif secrets.compare_digest(self._verified_credentials.get(party, "").encode(), credential.encode()):
            return party
        else:
            self.check_anonymous_rate_limit(request, "login")
            with contextlib.suppress(ValueError):  # the signature is not hexadecimal
                if verify_signature(
                    bytes.fromhex(key_hex), bytes.fromhex(signature_hex), self._login_statement
                ):
                    self._verified_credentials[party] = credential
                    return party
        raise HTTPException(HTTPStatus.UNAUTHORIZED, headers={api.CHALLENGE_HEADER: self._challenge})
