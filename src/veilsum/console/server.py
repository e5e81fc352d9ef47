"""The console's HTTP server and its access control.

Claim: only someone who has the link, or who can read the token file, can see the console or decide a request. A web
page cannot do so through the owner's browser: the Host header defeats DNS rebinding, a form needs a secret field and
the console's own origin, and no page may be framed. Assumption: the owner's account and browser are not compromised.
"""

import contextlib
import hmac
import re
import secrets
import socket
import urllib.parse
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Mount, Route

from veilsum.config import key_files
from veilsum.console.pages import ConsolePages
from veilsum.errors import Error, InputError
from veilsum.transport.process import handle_stop_signals
from veilsum.transport.reloading import StudyFile
from veilsum.transport.request_store import open_request_store
from veilsum.transport.server import read_body

DEFAULT_PORT = 8470
LOOPBACK_ADDRESS = "127.0.0.1"
COOKIE_NAME = "veilsum-console"
MAX_FORM_BYTES = 2**14

# Any port is accepted, so that an SSH tunnel can use another.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]{1,5})?")
_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; img-src data:; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


class Console:
    """The console of the site `site_name`, as the ASGI application `app`. Every secret derives from `token`."""

    def __init__(self, study_file: StudyFile, site_name: str, token: str) -> None:
        self._token = token
        self._cookie = self._derive_secret("cookie")
        self._form_token = self._derive_secret("form")
        # A browser sends a cookie to every port of its host, so confine it to a path that other servers cannot guess.
        self._base_path = f"/{self._derive_secret('path')[:16]}"
        self._pages = ConsolePages(study_file, site_name, self._base_path, self._form_token)
        pages = self._pages
        routes = [
            Route("/", pages.show_requests),
            Route("/budget", pages.show_budget),
            Route("/results", pages.show_results),
            Route("/results/{number:int}", pages.show_result),
            Route("/data", pages.show_data_check),
            Route("/audit", pages.show_audit_log),
            Route("/audit.csv", pages.export_audit_log),
            Route("/health", pages.show_health),
            Route("/console.css", pages.get_style_sheet),
            Route("/requests/{request_id}/{action}", self._handle_decision, methods=["POST"]),
        ]
        self.app = Starlette(
            routes=[Mount(self._base_path, routes=routes)],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._guard_request)],
            exception_handlers={Error: self._handle_error, HTTPStatus.NOT_FOUND: self._handle_error},
        )

    async def _guard_request(
        self, request: Request, call_next: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        response: Response
        if not _LOOPBACK_HOST.fullmatch(request.headers.get("host", "")):
            response = PlainTextResponse("The console answers only on loopback.", HTTPStatus.FORBIDDEN)
        elif request.method == "GET" and _is_equal(request.query_params.get("token", ""), self._token):
            response = RedirectResponse(f"{self._base_path}/", HTTPStatus.SEE_OTHER)
            response.set_cookie(
                COOKIE_NAME, self._cookie, path=self._base_path, httponly=True, samesite="lax"
            )
        elif _is_equal(request.cookies.get(COOKIE_NAME, ""), self._cookie):
            response = await call_next(request)
        else:
            response = HTMLResponse(self._pages.render_locked_page(), HTTPStatus.FORBIDDEN)
        response.headers.update(_SECURITY_HEADERS)
        return response

    async def _handle_decision(self, request: Request) -> Response:
        own_origin = f"http://{request.headers['host']}"
        form = dict(
            urllib.parse.parse_qsl((await read_body(request, MAX_FORM_BYTES)).decode(errors="replace"))
        )
        if (
            request.headers.get("origin", own_origin) != own_origin
            or request.headers.get("sec-fetch-site", "same-origin") != "same-origin"
            or not _is_equal(form.get("form_token", ""), self._form_token)
        ):
            raise HTTPException(
                HTTPStatus.FORBIDDEN, "The form did not come from this console. Nothing was decided."
            )
        action = request.path_params["action"]
        if action not in ("approve", "decline"):
            raise HTTPException(HTTPStatus.NOT_FOUND)
        request_id = await run_in_threadpool(
            self._pages.decide_request,
            request.path_params["request_id"],
            action == "approve",
            form.get("reason", ""),
        )
        return RedirectResponse(f"{self._base_path}/?decided={request_id}", HTTPStatus.SEE_OTHER)

    def _handle_error(self, _: Request, error: Exception) -> Response:
        if isinstance(error, Error):
            status = HTTPStatus.CONFLICT if isinstance(error, InputError) else HTTPStatus.SERVICE_UNAVAILABLE
            return HTMLResponse(self._pages.render_error_page(str(error)), status)
        return HTMLResponse(self._pages.render_error_page("There is no such page."), HTTPStatus.NOT_FOUND)

    def _derive_secret(self, purpose: str) -> str:
        return hmac.new(self._token.encode(), purpose.encode(), "sha256").hexdigest()


def serve_console(
    study_path: Path,
    site_name: str,
    port: int | None,
    report_url: Callable[[str], None],
    *,
    replace_token: bool = False,
) -> None:
    """Serve the console on loopback until a stop signal. `report_url` receives the link, which holds the token."""
    study_file = StudyFile(study_path)
    store = open_request_store(study_file.config, site_name)
    with _create_listener(port) as listener:
        token = _load_token(store.path.with_suffix(".console.key"), replace_token)
        uvicorn_config = uvicorn.Config(
            Console(study_file, site_name, token).app,
            http="h11",
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,  # it would record the token
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
        )
        with handle_stop_signals(is_busy=lambda: False):
            report_url(f"http://{LOOPBACK_ADDRESS}:{listener.getsockname()[1]}/?token={token}")
            uvicorn.Server(uvicorn_config).run([listener])


def _load_token(path: Path, replace_token: bool) -> str:
    """Return the token in `path`, which persists so that the owner can bookmark the link."""
    if replace_token:
        path.unlink(missing_ok=True)
    if not path.exists():
        key_files.write_private_file(path, secrets.token_urlsafe(32).encode())
    token = key_files.read_key_file(path).decode(errors="replace").strip()
    if not re.fullmatch(r"[\w-]{32,}", token, re.ASCII):
        raise InputError(f"{path} does not hold a token. Replace it with --new-token.")
    return token


def _create_listener(port: int | None) -> socket.socket:
    if port is None:
        with contextlib.suppress(OSError):
            return socket.create_server((LOOPBACK_ADDRESS, DEFAULT_PORT))
    try:
        return socket.create_server((LOOPBACK_ADDRESS, port or 0))
    except OSError as error:
        raise InputError(
            f"The console cannot listen on port {port}: {error.strerror}. Choose another --port."
        ) from None


def _is_equal(received: str, expected: str) -> bool:
    return hmac.compare_digest(received.encode(errors="replace"), expected.encode())
