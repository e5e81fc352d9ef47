"""The coordinator's HTTPS server and its request handlers.

uvicorn runs on a background thread. Releases run on the main thread, one at a time.
"""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import math
import re
import socket
import ssl
import threading
import time
import urllib.parse
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from pathlib import Path

import uvicorn
from prometheus_client.core import Metric
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from veilsum.errors import Error, InputError, PartyError, StudyError
from veilsum.ledger import Ledger
from veilsum.protocol import fragments, messages
from veilsum.protocol.session import Stage
from veilsum.transport import api, credentials, metrics, queues
from veilsum.transport.admission import AdmissionController, AuthenticatedParty, ConnectionLimiter
from veilsum.transport.coordinator_service import CoordinatorService
from veilsum.transport.process import describe_exception, handle_stop_signals
from veilsum.transport.queues import MessageSlot, WorkerInstance
from veilsum.transport.reloading import StudyFile

UPLOAD_STALL_TIMEOUT_SECONDS = 20

_WORKER_REQUEST_TYPES = (api.GetStatus, api.GetLedgerPage, api.RunPreflight)  # what a site's key may request

logger = logging.getLogger("veilsum")


class HttpsServer:
    """Serves `app` on `listener` from a background thread. Setting `shutdown_event` on `loop` stops it."""

    def __init__(
        self,
        app: ASGIApp,
        listener: ConnectionLimiter,
        tls_context: ssl.SSLContext,
        shutdown_event: asyncio.Event,
    ) -> None:
        uvicorn_config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            ssl_context_factory=lambda *_: tls_context,
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=2**20,  # `listener` closes idle connections
            timeout_graceful_shutdown=2,
        )
        self._uvicorn = uvicorn.Server(uvicorn_config)
        self._listener = listener
        self._shutdown_event = shutdown_event
        self.loop = asyncio.SelectorEventLoop()
        # Outside the main thread uvicorn installs no signal handlers, so it serves sites until a release ends.
        self._thread = threading.Thread(
            target=lambda: self.loop.run_until_complete(self._serve_http()), daemon=True
        )

    @contextlib.contextmanager
    def serve(self) -> Iterator[None]:
        """Serve until the block ends. An exception, such as a second stop signal, skips the orderly shutdown."""
        self._thread.start()
        yield
        self.loop.call_soon_threadsafe(self._shutdown_event.set)
        self._thread.join(timeout=5)

    def check_running(self) -> None:
        if not self._thread.is_alive():
            raise PartyError("The coordinator's HTTP server has failed. Restart the coordinator.")

    async def _serve_http(self) -> None:
        server_task = asyncio.ensure_future(self._uvicorn.serve([self._listener]))
        shutdown_task = asyncio.ensure_future(self._shutdown_event.wait())
        while True:
            finished_tasks, _ = await asyncio.wait(
                [server_task, shutdown_task], timeout=1, return_when=asyncio.FIRST_COMPLETED
            )
            if finished_tasks:
                break
            self._listener.close_expired(time.monotonic())
        self._uvicorn.should_exit = True
        # Let pending responses go out, then disconnect. TLS would otherwise await close_notify from each idle peer.
        await asyncio.wait([server_task], timeout=0.3)
        self._listener.close_expired(math.inf)
        await server_task


class CoordinatorServer:
    """The process of a deployed coordinator.

    Args:
        study_path: The study file, which is reloaded when it changes.
        key_path: The file that holds the TLS key.
        certificate_path: The certificate chain, if it is not in `key_path`.
        listen_address: HOST or HOST:PORT. An omitted part is taken from the study's url.
        extra_routes: Further routes to serve.
    """

    def __init__(
        self,
        study_path: Path,
        key_path: Path,
        certificate_path: Path | None,
        listen_address: str | None,
        extra_routes: Sequence[Route] = (),
    ) -> None:
        self._study_file = StudyFile(study_path)
        config = self._study_file.config
        deployment = api.require_deployment(config)
        tls_context = credentials.create_server_context(key_path, certificate_path)
        Ledger.from_config(config).check_writable()

        grace_seconds = min(queues.RECONNECT_GRACE_SECONDS, deployment.timeout)
        self._slots = {name: MessageSlot(grace_seconds) for name in api.get_worker_keys(config)}
        self._service = CoordinatorService(self._study_file, self._exchange_messages, self._get_site_statuses)
        self._listener = ConnectionLimiter(create_listener(deployment.url, listen_address), len(self._slots))
        self._listener_address = self._listener.getsockname()[:2]
        admission = AdmissionController(config, self._listener)
        handlers = RequestHandlers(
            self._study_file, admission, list(self._slots.values()), self._service, extra_routes
        )
        self._server = HttpsServer(handlers.app, self._listener, tls_context, handlers.shutdown_event)

    def run(self, metrics_address: str | None = None) -> None:
        """Serve until a stop signal. A release in progress is finished first."""

        def collect_metrics() -> Iterator[Metric]:
            return metrics.collect_coordinator_metrics(
                self._study_file.config, self._service.get_status(), self._service.outcome_counts
            )

        with (
            handle_stop_signals(is_busy=lambda: True) as stop_event,
            metrics.serve_metrics(metrics_address, collect_metrics),
            self._server.serve(),
        ):
            logger.info("Listening on %s port %d.", *self._listener_address)
            while not stop_event.is_set():
                self._server.check_running()
                self._service.run_next_job(timeout=0.1)
            self._service.wait_for_last_delivery()

    def _get_site_statuses(self) -> dict[str, api.SiteStatus]:
        return {name: slot.get_status() for name, slot in self._slots.items()}

    def _exchange_messages(
        self, outgoing: dict[int, bytes], stage: Stage, max_reply_bytes: int, max_timeout: float = math.inf
    ) -> dict[int, bytes]:
        """Implement `Transport`, for messages of any size."""
        exchange = functools.partial(self._run_exchange, max_timeout=max_timeout)
        return fragments.exchange_in_fragments(exchange, outgoing, stage, max_reply_bytes)

    def _run_exchange(
        self, outgoing: dict[int, bytes], stage: Stage, max_reply_bytes: int, max_timeout: float
    ) -> dict[int, bytes]:
        """Run one exchange on the event loop, and block until it ends."""
        timeout = min(api.require_deployment(self._study_file.config).timeout, max_timeout)
        exchange = queues.exchange_messages(
            list(self._slots.values()), outgoing, stage, max_reply_bytes, timeout
        )
        future = asyncio.run_coroutine_threadsafe(exchange, self._server.loop)
        deadline = time.monotonic() + timeout + api.POLL_TIMEOUT_SECONDS
        # A signal that another thread receives does not interrupt this wait. Its handler runs between iterations.
        while not future.done() and time.monotonic() < deadline:
            concurrent.futures.wait([future], timeout=0.1)
        return future.result(timeout=0)


class RequestHandlers:
    """The coordinator's routes, as the ASGI application `app`. Setting `shutdown_event` ends all long polls."""

    def __init__(
        self,
        study_file: StudyFile,
        admission: AdmissionController,
        slots: list[MessageSlot],
        service: CoordinatorService,
        extra_routes: Sequence[Route],
    ) -> None:
        self._study_file = study_file
        self._admitted_config = study_file.config
        self._admission = admission
        self._slots = slots
        self._service = service
        # A version mismatch is logged once for each endpoint, so that anonymous clients cannot fill the log.
        self._endpoints_with_logged_mismatch: set[str] = set()
        self.shutdown_event = asyncio.Event()
        self.app = Starlette(
            routes=[
                Route(api.HEALTH_PATH, self._handle_health_check),
                Route(api.SITE_PATH, self._handle_poll, methods=["POST"]),
                Route(api.ANALYST_PATH, self._handle_analyst_request, methods=["POST"]),
                Route("/v{version}/{endpoint}", self._reject_version, methods=["POST"]),
                *extra_routes,
            ]
        )

    async def _handle_health_check(self, request: Request) -> Response:
        self._admission.check_anonymous_rate_limit(request, "health")
        return PlainTextResponse("ok\n")

    async def _handle_poll(self, request: Request) -> Response:
        """Accept a worker's reply if its message is still pending, and wait for that worker's next message."""
        with self._admission.admit_request(request) as party:
            if party.worker_index is None:
                raise HTTPException(HTTPStatus.FORBIDDEN)
            slot = self._slots[party.worker_index]
            message_id = request.headers.get(api.MESSAGE_ID_HEADER, "")
            if pending_message := slot.find_message(message_id):
                max_bytes = min(pending_message.max_reply_bytes, api.MAX_MESSAGE_BYTES)
                reply = await read_body(request, max_bytes)
            else:
                reply = await read_body(request, api.MAX_MESSAGE_BYTES, discard=True)
            await self._claim_slot(request, party, slot)
            if pending_message:
                slot.accept_reply(message_id, reply)
            message = await self._wait_for_message(request, slot)
        if message is not None:
            return Response(message.body, headers={api.MESSAGE_ID_HEADER: message.id})
        if self.shutdown_event.is_set():
            return Response(status_code=HTTPStatus.SERVICE_UNAVAILABLE)
        return Response(status_code=HTTPStatus.NO_CONTENT)

    async def _claim_slot(self, request: Request, party: AuthenticatedParty, slot: MessageSlot) -> None:
        """Raise HTTP 409 if another process of `party` is alive, or HTTP 503 if that is not known yet."""
        assert request.client is not None
        instance = WorkerInstance(
            request.headers.get(api.INSTANCE_HEADER, ""),
            request.client.host,
            functools.partial(self._admission.is_connection_open, request.client, party),
        )
        match await slot.claim(instance):
            case "duplicate":
                logger.warning("Site %a is running twice. %s", party.name, slot.get_status().duplicate)
                raise HTTPException(HTTPStatus.CONFLICT)
            case "busy":
                raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE)

    async def _wait_for_message(self, request: Request, slot: MessageSlot) -> queues.PendingMessage | None:
        """Wait on `slot` until the poll times out, the client disconnects or the server shuts down."""
        prefers_no_wait = request.headers.get(api.PREFER_HEADER) == api.PREFER_NO_WAIT
        timeout = 0 if prefers_no_wait else api.POLL_TIMEOUT_SECONDS
        # The body has been read, so the only ASGI event left to receive is a disconnect.
        disconnect_task = asyncio.ensure_future(request.receive())
        shutdown_task = asyncio.ensure_future(self.shutdown_event.wait())
        try:
            return await slot.wait_for_message(timeout, disconnect_task, shutdown_task)
        finally:
            disconnect_task.cancel()
            shutdown_task.cancel()

    async def _handle_analyst_request(self, request: Request) -> Response:
        with contextlib.suppress(StudyError):  # the service reports it
            config = self._study_file.get_current_config()
            if config is not self._admitted_config:
                self._admission.apply_config(config)
                self._admitted_config = config
        with self._admission.admit_request(request) as party:
            body = await read_body(request, api.MAX_ANALYST_REQUEST_BYTES)
            try:
                analyst_request = messages.decode_message(api.analyst_request_decoder, body)
                if party.worker_index is not None and not isinstance(analyst_request, _WORKER_REQUEST_TYPES):
                    raise HTTPException(HTTPStatus.FORBIDDEN)
                reply = await run_in_threadpool(self._service.handle_request, analyst_request)
                is_outcome = isinstance(analyst_request, api.SubmitRelease) and not isinstance(
                    reply, api.ReleaseRunning
                )
                if is_outcome and not await request.is_disconnected():
                    self._service.mark_delivered(analyst_request)
            except Error as error:
                reply = api.RequestFailed.from_error(error)
            except HTTPException:
                raise
            except Exception as error:  # noqa: BLE001 - uvicorn would log its text, which the sender could choose
                logger.error("A request from %a failed with %s.", party.name, describe_exception(error))
                reply = api.RequestFailed.from_error(
                    PartyError("The coordinator had an internal error. Its log gives the location.")
                )
        return Response(messages.encode_message(reply))

    async def _reject_version(self, request: Request) -> Response:
        """Tell a party with another protocol version which version the coordinator uses."""
        version = request.path_params["version"]
        endpoint = request.path_params["endpoint"]
        if endpoint not in ("site", "analyst") or not re.fullmatch("[0-9]{1,9}", version):
            raise HTTPException(HTTPStatus.NOT_FOUND)
        self._admission.check_anonymous_rate_limit(request, "version")
        reason = api.describe_version_mismatch(str(messages.VERSION), version)
        if endpoint not in self._endpoints_with_logged_mismatch:
            self._endpoints_with_logged_mismatch.add(endpoint)
            logger.warning("Rejected a request to the %s endpoint. %s", endpoint, reason)
        if (version, endpoint) == ("1", "analyst"):
            # That client displays text from the coordinator only in this form.
            return Response(messages.encode_message({"type": "Failed", "kind": "party", "reason": reason}))
        return PlainTextResponse(
            reason, HTTPStatus.UPGRADE_REQUIRED, {api.VERSION_HEADER: str(messages.VERSION)}
        )


async def read_body(request: Request, max_bytes: int, *, discard: bool = False) -> bytes:
    """Return the body of `request`, or empty bytes if `discard` is true. Raise HTTP 413 beyond `max_bytes`."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE)
    chunks = []
    byte_count = 0
    try:
        # A stalled upload counts against its party's limit on open requests, and could prevent it from reconnecting.
        async with asyncio.timeout(UPLOAD_STALL_TIMEOUT_SECONDS) as stall_timeout:
            async for chunk in request.stream():
                stall_timeout.reschedule(asyncio.get_running_loop().time() + UPLOAD_STALL_TIMEOUT_SECONDS)
                byte_count += len(chunk)
                if byte_count > max_bytes:
                    raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE)
                if not discard:
                    chunks.append(chunk)
    except TimeoutError:
        raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, headers={"connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(HTTPStatus.BAD_REQUEST) from None
    return b"".join(chunks)


def create_listener(coordinator_url: str, listen_address: str | None) -> socket.socket:
    """Return a socket bound to `listen_address`. An omitted host or port is taken from `coordinator_url`."""
    url = urllib.parse.urlsplit(coordinator_url)
    try:
        requested = urllib.parse.urlsplit(f"//{listen_address or ''}")
        host = requested.hostname or url.hostname
        port = requested.port or url.port or 443
        family, _, _, _, socket_address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(socket_address[:2], family=family)
    except (OSError, ValueError) as error:
        raise InputError(
            f"The coordinator cannot listen on {listen_address or url.netloc}: {error}. Use --listen HOST:PORT."
        ) from None
