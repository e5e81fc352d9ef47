"""Clients of the coordinator.

`CoordinatorClient` is the authenticated HTTPS connection that every party uses. `AnalystClient` is the backend of a
deployed study. Its requests are retried, so they survive a lost connection or a restart of the coordinator.
"""

import hashlib
import ipaddress
import re
import secrets
import ssl
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import httpx
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.analyses.neural.storage import download_weights
from veilsum.config import identity
from veilsum.config.requests import Release
from veilsum.config.schema import DeploymentConfig, StudyConfig
from veilsum.errors import InputError, PartyError, ProtocolError, StudyError
from veilsum.ledger import LedgerEntry
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.protocol import authorization, dependencies, messages, receipts
from veilsum.protocol.coordinator import ProgressCallback
from veilsum.results.render import escape_text
from veilsum.transport import api, credentials

CONNECT_TIMEOUT_SECONDS = 10
DEFAULT_RETRY_TIMEOUT_SECONDS = 3
INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 5.0

_MAX_LOGIN_ATTEMPTS = 3


class CoordinatorUnreachable(PartyError):
    """The request failed for a transient reason, so a retry may succeed."""


class DuplicateParty(PartyError):
    """Another process is connected to the coordinator with the same key."""


class HttpResponse(NamedTuple):
    status: int
    headers: httpx.Headers
    body: bytes


class _Login(NamedTuple):
    challenge: str
    credential: str  # the value of the authorization header


class HttpsConnection:
    """An HTTPS connection to the coordinator of `deployment` that limits the size of responses."""

    def __init__(self, deployment: DeploymentConfig) -> None:
        self._url = deployment.url
        try:
            self._http_client = httpx.Client(
                base_url=deployment.url,
                verify=credentials.create_client_context(deployment),
                timeout=httpx.Timeout(2 * api.POLL_TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS),
                # Honor HTTPS_PROXY, except for a loopback address, which would denote the proxy's own host.
                trust_env=not _is_loopback(httpx.URL(deployment.url).host),
            )
        except StudyError:
            raise
        except ImportError, ValueError, httpx.InvalidURL:
            # The message omits the proxy setting, which may contain a password.
            raise InputError(
                f"Cannot create a connection to {self._url}. Check the url, that HTTPS_PROXY has the form "
                "http://host:port, and that ALL_PROXY is unset."
            ) from None

    def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> HttpResponse:
        """Return the response, whatever its status. Raise CoordinatorUnreachable if the connection fails."""
        # The protocol uses no cookies, and a coordinator could otherwise fill the cookie jar without limit.
        self._http_client.cookies.clear()
        try:
            with self._http_client.stream("POST", path, content=body, headers=headers) as response:
                content = bytearray()
                # Read without decompression, so that a compressed body cannot expand beyond the limit.
                for chunk in response.iter_raw():
                    content += chunk
                    if len(content) > api.MAX_MESSAGE_BYTES:
                        raise PartyError(
                            f"{self._url} sent more than {api.MAX_MESSAGE_BYTES >> 20} MiB in one message."
                        )
                return HttpResponse(response.status_code, response.headers, bytes(content))
        except (httpx.TransportError, httpx.InvalidURL) as error:
            if certificate_error := _find_certificate_error(error):
                raise PartyError(
                    f"The certificate of {self._url} is not one that the study accepts "
                    f"({certificate_error.verify_message}). Nothing was sent. Check [coordinator], and that no proxy "
                    "intercepts this connection."
                ) from None
            raise CoordinatorUnreachable(
                f"The coordinator at {self._url} cannot be reached ({type(error).__name__})."
            ) from None

    def close(self) -> None:
        self._http_client.close()


class CoordinatorClient:
    """A connection to the coordinator that logs in with `private_key`."""

    def __init__(self, config: StudyConfig, private_key: Ed25519PrivateKey) -> None:
        deployment = api.require_deployment(config)
        self._config = config
        self._private_key = private_key
        self._url = deployment.url
        self._login: _Login | None = None
        self._connection = HttpsConnection(deployment)

    def post(self, path: str, body: bytes, headers: Mapping[str, str] | None = None) -> HttpResponse:
        """Send `body` to `path`, and return a 200 or 204 response.

        Raises:
            CoordinatorUnreachable: The connection failed, or the coordinator is busy or stopping.
            PartyError: The request was rejected, or the coordinator's certificate or response is not acceptable.
        """
        response = self._send_authenticated(path, body, headers or {})
        if response.status not in (HTTPStatus.OK, HTTPStatus.NO_CONTENT):
            raise self._build_status_error(response)
        return response

    def close(self) -> None:
        self._connection.close()

    def _send_authenticated(self, path: str, body: bytes, headers: Mapping[str, str]) -> HttpResponse:
        """Send the request, and repeat it with a new signature whenever the coordinator sends a new challenge.

        Only a 401 response that repeats the signed challenge means that the key is not listed.
        """
        login = self._login  # read once, because threads share this client
        for _ in range(_MAX_LOGIN_ATTEMPTS):
            if login:
                response = self._send(path, body, {**headers, "authorization": login.credential})
            else:
                response = self._send(path, b"", {})
            challenge = response.headers.get(api.CHALLENGE_HEADER, "")
            if response.status != HTTPStatus.UNAUTHORIZED or (login and login.challenge == challenge):
                break
            login = self._sign_challenge(challenge)
            self._login = login
        return response

    def _sign_challenge(self, challenge: str) -> _Login:
        public_key = credentials.get_public_key(self._private_key)
        signature = self._private_key.sign(api.build_login_statement(self._config, challenge))
        return _Login(challenge, f"{api.CREDENTIAL_PREFIX}{public_key.hex()} {signature.hex()}")

    def _send(self, path: str, body: bytes, headers: Mapping[str, str]) -> HttpResponse:
        try:
            return self._connection.post(path, body, headers)
        except CoordinatorUnreachable:
            # A restarted coordinator may close the connection during a large upload, before its new challenge is read.
            self._login = None
            raise

    def _build_status_error(self, response: HttpResponse) -> PartyError:
        status = response.status
        if status == HTTPStatus.UNAUTHORIZED:
            return PartyError(
                f"{self._url} does not accept this key. The coordinator's study file must list it, and have the "
                "same name and url."
            )
        if status == HTTPStatus.FORBIDDEN:
            return PartyError(
                f"{self._url} lists this key in another role. Only an analyst's key can request releases."
            )
        if status == HTTPStatus.CONFLICT:
            return DuplicateParty(
                f"Another process is connected to {self._url} with the same key. Stop one of them: two copies with "
                "separate ledgers could spend the budget twice."
            )
        if status == HTTPStatus.NOT_FOUND:
            return PartyError(
                f"{self._url} does not serve protocol version {messages.VERSION} (HTTP 404). Either the coordinator "
                "runs an older veilsum, or the url is wrong. Install the same version of veilsum on every party."
            )
        if status == HTTPStatus.UPGRADE_REQUIRED:
            version = response.headers.get(api.VERSION_HEADER, "")
            if re.fullmatch("[0-9]{1,9}", version):
                return PartyError(api.describe_version_mismatch(version, str(messages.VERSION)))
        if status in (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS) or status >= 500:
            return CoordinatorUnreachable(
                f"The coordinator at {self._url} is busy or stopping (HTTP {status})."
            )
        return PartyError(
            f"{self._url} rejected the request (HTTP {status}). Check the url and both versions of veilsum."
        )


class AnalystClient:
    """The backend of a deployed study. It signs with the key in `key_path`, or in the file that VEILSUM_KEY names.

    Attributes:
        show_notice: Called with a sentence that says why a release is waiting.
    """

    def __init__(self, config: StudyConfig, key_path: Path | None) -> None:
        self._config = config
        self._deployment = api.require_deployment(config)
        self._private_key = credentials.load_identity_key(key_path)
        self._config_digests = identity.compute_config_digests(config)
        self._client = CoordinatorClient(config, self._private_key)
        public_key = credentials.get_public_key(self._private_key)
        # None for a site's key, which may read the status and the ledger.
        self._analyst_name = next(
            (name for name, key in self._deployment.analysts.items() if key == public_key), None
        )
        self._answer_digests: dict[str, bytes] = {}  # of the first answer received for each release name
        self._client_id = secrets.token_hex(16)
        self.show_notice: Callable[[str], None] = _print_notice
        weakref.finalize(self, self._client.close)

    def make_release(self, release: Release, progress: ProgressCallback | None = None) -> ReleaseOutcome:
        """Return the stored outcome of `release` if it exists. Otherwise sign it, submit it and wait for it."""
        return self._finish_release(release, self._prepare_release(release), progress)

    def make_declared_releases(
        self, progress: ProgressCallback | None = None
    ) -> Iterator[tuple[str, ReleaseOutcome]]:
        """Yield the name and outcome of each declared release, in order.

        Once a release awaits approval, the later ones that depend on no other are submitted too, so that the owners
        see them together. A declined release stops only its dependents, and RequestDeclined is raised at the end.
        """
        self.check_declared_releases()
        remaining_releases = dict(self._config.releases)
        prepared: dict[str, api.SubmitRelease | api.ReleaseDone] = {}
        declined_reasons: dict[str, str] = {}

        def submit_remaining_releases() -> None:
            for name, release in remaining_releases.items():
                if name not in prepared and not dependencies.list_dependency_names(release.request):
                    prepared[name] = self._prepare_release(release)
                    if isinstance(submission := prepared[name], api.SubmitRelease):
                        self._send_request(replace(submission, is_waiting=False))

        for name, release in self._config.releases.items():
            del remaining_releases[name]
            if declined_names := declined_reasons.keys() & dependencies.list_dependency_names(
                release.request
            ):
                declined_reasons[name] = f"It depends on {min(declined_names)!r}."
                continue
            try:
                submission = prepared.get(name) or self._prepare_release(release)
                yield name, self._finish_release(release, submission, progress, submit_remaining_releases)
            except api.RequestDeclined as error:
                declined_reasons[name] = str(error)
        if declined_reasons:
            raise api.RequestDeclined(
                " ".join(f"{name!r} was not released. {reason}" for name, reason in declined_reasons.items())
            )

    def _prepare_release(self, release: Release) -> api.SubmitRelease | api.ReleaseDone:
        """Return the stored outcome of `release` if it exists, and otherwise its signed submission."""
        if self._analyst_name is None:
            raise InputError(
                "The study lists no analyst with this key. Add its line under [analysts] in every copy."
            )
        # This free request goes first, so an outage is reported before anything could have been charged.
        reply = self._send_request(api.GetStoredRelease(self._config_digests, release))
        if isinstance(reply, api.ReleaseDone):
            return reply
        release = dependencies.attach_values(self._config, release, self._fetch_entry)
        signed_release = authorization.sign_release(
            release, self._config_digests, self._analyst_name, self._private_key
        )
        declarations = self._config.releases if release.name in self._config.releases or release.model else {}
        return api.SubmitRelease(self._config_digests, signed_release, self._client_id, declarations)

    def _finish_release(
        self,
        release: Release,
        prepared: api.SubmitRelease | api.ReleaseDone,
        progress: ProgressCallback | None,
        handle_approval_wait: Callable[[], None] = lambda: None,
    ) -> ReleaseOutcome:
        """Wait for the outcome of `prepared` unless it is stored, and check that it answers `release`."""
        reply: api.AnalystResponse
        replayed = isinstance(prepared, api.ReleaseDone)
        if isinstance(prepared, api.ReleaseDone):
            reply = prepared
        else:
            release = prepared.release
            try:
                reply = self._wait_for_release(prepared, progress, handle_approval_wait)
            except KeyboardInterrupt, PartyError:
                self._client_id = secrets.token_hex(16)  # so that asking again attaches to this release
                raise

        completed = api.expect_reply(reply, api.ReleaseDone)
        charge = completed.entry.charge
        expected_record = replace(charge.request_record, request=release.request)
        api.require_valid_reply(charge.request_record.find_difference(expected_record) is None)
        api.require_valid_reply(charge.name == release.name)
        api.require_valid_reply(replayed or charge.found_bounds == release.found_bounds)
        entry = self._verify_entry(completed.entry, completed.receipts)
        self._download_weights(entry)
        if progress:
            progress(release, 1, 1)
        return ReleaseOutcome(entry, replayed)

    def check_declared_releases(self) -> None:
        """Raise the coordinator's error if a declared release cannot be made."""
        api.expect_reply(
            self._send_request(api.CheckReleases(self._config_digests, self._config.releases)), api.LedgerPage
        )

    def get_spent(self) -> PrivacyCost:
        """Return the total cost in the coordinator's ledger."""
        return api.expect_reply(self._send_request(api.GetLedgerPage()), api.LedgerPage).spent

    def list_entries(self, after: int = 0, limit: int = -1) -> list[LedgerEntry]:
        """Return up to `limit` ledger entries whose number is greater than `after`. A negative limit means all."""
        entries: list[LedgerEntry] = []
        while len(entries) != limit:
            request = api.GetLedgerPage(
                after=entries[-1].number if entries else after,
                limit=api.MAX_PAGE_ENTRIES if limit < 0 else limit - len(entries),
            )
            page = api.expect_reply(self._send_request(request), api.LedgerPage)
            if not page.entries:
                break
            api.require_valid_reply(page.entries[0].number > request.after)
            api.require_valid_reply(len(page.entries) <= request.limit)
            entries += [self._verify_entry(entry, page.receipts) for entry in page.entries]
        if limit == 1 and entries:  # the caller is about to show this result
            self._download_weights(entries[0])
        return entries

    def get_status(self) -> api.DeploymentStatus:
        """Return the state of the sites and of the release queue."""
        return api.expect_reply(self._send_request(api.GetStatus()), api.DeploymentStatus)

    def run_preflight(self, *, include_releases: bool) -> api.PreflightReport:
        """Return every party's checks of itself, and of the declared releases if `include_releases` is true."""
        request = api.RunPreflight(self._config_digests, self._config.releases if include_releases else {})
        return api.expect_reply(self._send_request(request), api.PreflightReport)

    def recover_entries(self) -> int:
        """Make the coordinator import the ledger entries that only the sites have, and return their number."""
        return api.expect_reply(self._send_request(api.RecoverEntries()), api.RecoveryDone).imported_count

    def _wait_for_release(
        self,
        submission: api.SubmitRelease,
        progress: ProgressCallback | None,
        handle_approval_wait: Callable[[], None],
    ) -> api.AnalystResponse:
        """Repeat `submission` until its release has ended, and return the last reply.

        It waits indefinitely for approvals, and for twice the study's timeout for a party that is absent.
        """
        absence_timeout = 2 * self._deployment.timeout
        label = repr(submission.release.name) if submission.release.name else "The request"
        advice = "Ask again to attach to it: it is charged only once."
        previous = api.ReleaseRunning(0, 1)
        interrupted_at = time.monotonic()
        while True:
            try:
                reply = self._send_request(submission, absence_timeout)
            except CoordinatorUnreachable as error:
                raise PartyError(
                    f"{error} The release continues when the coordinator returns. {advice}"
                ) from None
            if not isinstance(reply, api.ReleaseRunning):
                return reply
            if not (reply.interruption and previous.interruption):
                interrupted_at = time.monotonic()
            if time.monotonic() - interrupted_at > absence_timeout:
                raise PartyError(
                    f"{reply.interruption:.2000} The release continues when that changes. {advice}"
                )
            if reply.interruption and not previous.interruption:
                self.show_notice(f"{label} is waiting to continue. {reply.interruption:.2000}")
            if reply.awaiting_approval and reply.awaiting_approval != previous.awaiting_approval:
                names = [site.name for site in self._config.sites if site.name in reply.awaiting_approval]
                hint = "" if previous.awaiting_approval else " It stays queued if you stop waiting."
                self.show_notice(f"{label} is waiting for approval at {api.format_site_names(names)}.{hint}")
                handle_approval_wait()
            previous = reply
            if progress:
                progress(submission.release, reply.completed_steps, reply.step_count)

    def _download_weights(self, entry: LedgerEntry) -> None:
        """Fetch the file of a large network in `entry`, unless it is already here."""

        def fetch_page(sha256: str, offset: int) -> bytes:
            return api.expect_reply(
                self._send_request(api.GetWeights(sha256, offset)), api.WeightsPage
            ).content

        if entry.answer is not None:
            download_weights(self._config, registry.decode_answer(entry.answer), fetch_page)

    def _fetch_entry(self, name: str) -> LedgerEntry | None:
        """Return the entry whose value an authorization will sign. Raise PartyError if it is unconfirmed."""
        page = api.expect_reply(self._send_request(api.GetEntry(name)), api.LedgerPage)
        if not page.entries:
            return None
        entry = page.entries[0]
        api.require_valid_reply(len(page.entries) == 1 and entry.charge.name == name)
        self._pin_answer(entry)
        if not receipts.is_confirmed(self._config, entry, page.receipts):
            raise PartyError(
                f"The answer for {name!r:.60} is unconfirmed: too few sites signed a receipt for it. Nothing was "
                "charged. Start the sites that took part and retry, or make that release again under a new name."
            )
        return entry

    def _verify_entry(self, entry: LedgerEntry, signatures: receipts.ReceiptsByName) -> LedgerEntry:
        """Return `entry` for display, with a note if it is an unconfirmed bounds estimate or model."""
        self._pin_answer(entry)
        if receipts.is_confirmed(self._config, entry, signatures):
            return entry
        return receipts.mark_unconfirmed(entry)

    def _pin_answer(self, entry: LedgerEntry) -> None:
        """Reject a second, different answer for one name, so that the values signed are the values shown."""
        name = entry.charge.name
        if name is None or entry.answer is None:
            return
        digest = hashlib.sha256(entry.answer).digest()
        if self._answer_digests.setdefault(name, digest) != digest:
            raise ProtocolError(
                f"The coordinator reported two different answers for {name!r:.60}. Compare its ledger with a "
                "site's: `veilsum budget --site NAME`."
            )

    def _send_request(
        self, request: api.AnalystRequest, retry_timeout: float = DEFAULT_RETRY_TIMEOUT_SECONDS
    ) -> api.AnalystResponse:
        """Send `request`. After the first transient failure, retry for up to `retry_timeout` seconds."""
        body = messages.encode_message(request)
        delays = generate_backoff_delays()
        deadline = None
        while True:
            try:
                return api.decode_reply(self._client.post(api.ANALYST_PATH, body).body)
            except CoordinatorUnreachable:
                if deadline is None:
                    deadline = time.monotonic() + retry_timeout
                if time.monotonic() > deadline:
                    raise
                time.sleep(next(delays))


def generate_backoff_delays() -> Iterator[float]:
    """Yield exponentially growing retry delays in seconds, with jitter so that sites do not reconnect together."""
    delay = INITIAL_BACKOFF_SECONDS
    while True:
        yield delay * (0.5 + secrets.randbelow(1000) / 2000)
        delay = min(2 * delay, MAX_BACKOFF_SECONDS)


def _print_notice(text: str) -> None:
    """Say why a call blocks. A log record would be invisible in a script or notebook that configures no logging."""
    print(escape_text(text), file=sys.stderr, flush=True)


def _find_certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    """Return the certificate verification error in the exception chain of `error`, if there is one."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
