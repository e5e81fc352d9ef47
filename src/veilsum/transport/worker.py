"""The process of a deployed site or enclave: it long-polls the coordinator and handles each message once."""

import contextlib
import logging
import secrets
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from veilsum import attestation
from veilsum.config.schema import StudyConfig
from veilsum.errors import InputError, PartyError
from veilsum.protocol import messages
from veilsum.protocol.enclave import Enclave
from veilsum.protocol.fragments import FragmentHandler
from veilsum.protocol.session import build_roster
from veilsum.transport import api, credentials, metrics
from veilsum.transport.client import CoordinatorClient, DuplicateParty, generate_backoff_delays
from veilsum.transport.control import ApprovalMode
from veilsum.transport.process import describe_exception, handle_stop_signals
from veilsum.transport.reloading import StudyFile
from veilsum.transport.site_service import SiteService

IDLE_DELAY_SECONDS = 0.1

_MAX_MESSAGE_ID_LENGTH = 64

logger = logging.getLogger("veilsum")


class PollingWorker:
    """Passes the coordinator's messages to `party` and returns its replies, reconnecting as necessary.

    `timeout` is the number of seconds for which the coordinator waits for each reply. `handle_idle` is called after
    a poll that brought no message, with the connection's error if it failed.
    """

    def __init__(
        self,
        client: CoordinatorClient,
        party: SiteService | Enclave,
        timeout: float,
        handle_idle: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        self._handle_idle = handle_idle
        self._instance_id = secrets.token_hex(8)
        self._client = client
        self._party = party
        self._fragment_handler = FragmentHandler(party.handle_message)
        self._timeout = timeout
        self._last_message_id = ""
        self._last_message_time = time.monotonic()
        self._last_reply = b""
        self._is_reply_due = False  # whether the next poll carries the last reply
        self._is_handling_message = False
        self._is_connected = False

    @property
    def is_busy(self) -> bool:
        """Whether stopping now would interrupt a release.

        A site is not notified when it is dropped from a release, so a release with no recent message counts as over.
        """
        if self._is_handling_message:
            return True
        has_recent_message = time.monotonic() - self._last_message_time < 2 * self._timeout
        return self._party.is_busy and self._is_connected and has_recent_message

    def run(self, stop_event: threading.Event) -> None:
        """Poll until `stop_event` is set and no release is in progress."""
        delays = generate_backoff_delays()
        last_error_text = ""
        while self.is_busy or not stop_event.is_set():
            try:
                self._poll_once()
            except DuplicateParty:
                raise
            except PartyError as error:
                if str(error) != last_error_text:
                    last_error_text = str(error)
                    logger.warning("%s Retrying.", last_error_text)
                self._is_connected = False
                self._handle_idle(last_error_text)
                time.sleep(next(delays))
                continue
            if not self._is_connected:
                logger.info("Connected to the coordinator.")
                self._is_connected = True
                delays = generate_backoff_delays()
                last_error_text = ""
                self._handle_idle(None)

    def _poll_once(self) -> None:
        """Send the reply that is due, if any, and handle the next message."""
        headers = {api.INSTANCE_HEADER: self._instance_id}
        body = b""
        if self._is_reply_due:
            # Send a reply once for each delivery of its message, so an undeliverable reply cannot block later polls.
            self._is_reply_due = False
            headers[api.MESSAGE_ID_HEADER] = self._last_message_id
            body = self._last_reply
        if not self._is_connected:
            headers[api.PREFER_HEADER] = api.PREFER_NO_WAIT  # so that the connection is logged immediately

        response = self._client.post(api.SITE_PATH, body, headers)
        if response.status == HTTPStatus.NO_CONTENT:
            self._handle_idle(None)
            time.sleep(IDLE_DELAY_SECONDS)
            return
        message_id = response.headers.get(api.MESSAGE_ID_HEADER, "")
        if not (message_id.isascii() and message_id.isalnum() and len(message_id) <= _MAX_MESSAGE_ID_LENGTH):
            raise PartyError("The coordinator sent a message without a valid id.")

        self._is_reply_due = True
        if message_id == self._last_message_id:
            # A duplicate message gets the cached reply. It is never handled a second time.
            time.sleep(IDLE_DELAY_SECONDS)
            return
        self._is_handling_message = True
        self._last_reply = self._handle_message(response.body)
        self._last_message_id = message_id
        self._last_message_time = time.monotonic()
        self._is_handling_message = False

    def _handle_message(self, message: bytes) -> bytes:
        """Return the party's reply to `message`, or a refusal if the party fails."""
        try:
            return self._fragment_handler.handle_message(message)
        except Exception as error:  # noqa: BLE001 - no message may crash a site, and the error text could quote a row
            logger.error("Handling a message failed with %s.", describe_exception(error))
            reason = "It had an internal error. Its owner can find the location in its log."
            return messages.encode_message(messages.Refusal("other", reason))


def serve_site(
    study_path: Path,
    key_path: Path | None,
    data: str | None,
    approval: ApprovalMode | None = None,
    metrics_address: str | None = None,
    *,
    default_approval: ApprovalMode = "automatic",
) -> None:
    """Run the site that owns the key in `key_path` until a stop signal. A release in progress is finished first.

    `data`, `approval` and `default_approval` are as for `SiteService`.
    """
    study_file = StudyFile(study_path)
    config = study_file.config
    private_key = credentials.load_identity_key(key_path)
    site = SiteService(study_file, private_key, data, approval, default_approval)
    with (
        contextlib.closing(site),
        site.store.lock_site(),
        contextlib.closing(CoordinatorClient(config, private_key)) as client,
        metrics.serve_metrics(
            metrics_address, lambda: metrics.collect_site_metrics(study_file.config, site.store)
        ),
    ):
        site.store.set_approval_mode(site.approval)
        site.handle_idle("It has not connected yet.")
        worker = PollingWorker(client, site, api.require_deployment(config).timeout, site.handle_idle)
        with handle_stop_signals(lambda: worker.is_busy) as stop_event:
            remaining_budget = config.budget.subtract(site.ledger.get_spent())
            logger.info(
                "Site %r is ready, with %s left and %s approval.", site.name, remaining_budget, site.approval
            )
            try:
                worker.run(stop_event)
            except DuplicateParty as error:
                raise DuplicateParty(f"Site {site.name!r} is already running. {error}") from None


def serve_enclave(config: StudyConfig, key_path: Path | None, evidence_directory: Path | None) -> None:
    """Run the enclave until a stop signal. It writes nothing to disk.

    `evidence_directory` holds the certificates and collateral that accompany its attestation reports.
    """
    timeout = api.require_deployment(config).timeout
    private_key = credentials.load_identity_key(key_path)
    if config.enclave is None or config.enclave.key != credentials.get_public_key(private_key):
        raise InputError(
            "The study lists no enclave with this key. Add its line under [enclave] in every copy."
        )
    attester = attestation.Attester(config.enclave.policy, evidence_directory)
    claims = attestation.verify_evidence(attester.get_evidence(bytes(64)), config.enclave.policy, None)
    with contextlib.closing(CoordinatorClient(config, private_key)) as client:
        worker = PollingWorker(client, Enclave(config, build_roster(config), attester), timeout)
        with handle_stop_signals(lambda: worker.is_busy) as stop_event:
            logger.info(
                "The enclave is ready, on %s with measurement %s.", claims.platform, claims.measurement
            )
            worker.run(stop_event)
