"""Analysts and polling workers against a mock coordinator that sends invalid responses. No connection is opened."""

import contextlib
import itertools
import threading
import types
from typing import NamedTuple

import httpx
import pytest
from hypothesis import given, settings

from tests import deployments, studies
from tests.deployments import COUNT_SQL, LocalDeployment
from tests.transport.fuzzing import mutate_messages
from veilsum import Error, PartyError, Study
from veilsum.analyses import registry
from veilsum.ledger import Ledger
from veilsum.protocol import messages
from veilsum.transport import api, credentials
from veilsum.transport.client import AnalystClient, CoordinatorClient, generate_backoff_delays
from veilsum.transport.worker import PollingWorker


class MockResponse(NamedTuple):
    status: int
    body: bytes = b""
    headers: dict[str, str] | None = None


class MockCoordinator:
    """Returns or raises each item of `responses` in turn, and then repeats the last."""

    def __init__(self):
        self.responses = []
        self.requests = []
        self.last_response_reached = threading.Event()

    def handle_request(self, request):
        self.requests.append(request)
        assert len(self.requests) < 5000
        if len(self.responses) == 1:
            self.last_response_reached.set()
            response = self.responses[0]
        else:
            response = self.responses.pop(0)
        if isinstance(response, Exception):
            raise response
        return httpx.Response(
            response.status, stream=httpx.ByteStream(response.body), headers=response.headers
        )


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    """A deployment's files. None of its processes is started."""
    directory = tmp_path_factory.mktemp("deployment")
    return LocalDeployment(deployments.write_deployment(directory, sites=4, trust="dropouts = 1"))


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    path = studies.write_study(tmp_path_factory.mktemp("study"))
    Study.load(path).query(COUNT_SQL, 1)
    return Ledger.from_config(registry.load_study_config(path)).list_entries()[0]


@pytest.fixture
def coordinator(monkeypatch):
    mock = MockCoordinator()
    monkeypatch.setattr(
        httpx.HTTPTransport, "handle_request", lambda _, request: mock.handle_request(request)
    )
    return mock


def build_reply(message):
    return MockResponse(200, messages.encode_message(message))


def build_challenge(challenge):
    return MockResponse(401, headers={api.CHALLENGE_HEADER: challenge})


def build_site_message(message_id):
    """Return a poll response whose body equals its id."""
    return MockResponse(200, message_id.encode(), {api.MESSAGE_ID_HEADER: message_id})


def run_worker(deployment, coordinator, handle_message):
    """Poll until the mock's last response, and return the message id and body of each reply sent."""
    site = types.SimpleNamespace(handle_message=handle_message, is_busy=False)
    private_key = credentials.load_identity_key(deployment.path.with_name("s0.key"))
    worker = PollingWorker(CoordinatorClient(deployment.config, private_key), site, timeout=60)
    worker.run(coordinator.last_response_reached)
    return [
        (request.headers[api.MESSAGE_ID_HEADER], request.content)
        for request in coordinator.requests
        if api.MESSAGE_ID_HEADER in request.headers
    ]


def test_fuzzed_replies_to_analyst_raise_only_veilsum_errors(deployment, entry, coordinator):
    study = deployment.load_study()
    empty_page = build_reply(api.LedgerPage(entry.charge.cost))
    seed_messages = [
        api.ReleaseDone(entry, False),
        api.LedgerPage(entry.charge.cost, [entry]),
        api.ReleaseRunning(0, 1),
        api.RequestFailed("budget", "no"),
    ]

    @settings(max_examples=400)
    @given(mutate_messages(*seed_messages))
    def check_reply(body):
        for preceding_responses, call_study in (
            ([empty_page], lambda: str(study.query(COUNT_SQL, 1))),
            ([], lambda: str(study.charges)),
            ([], lambda: str(study.remaining)),
        ):
            coordinator.responses = [*preceding_responses, MockResponse(200, body), empty_page]
            coordinator.requests = []
            with contextlib.suppress(Error):
                assert call_study()

    check_reply()


def test_analyst_rejects_answer_to_different_request(deployment, entry, coordinator):
    study = deployment.load_study()
    replies = [api.LedgerPage(entry.charge.cost), api.ReleaseDone(entry, False)] * 2
    coordinator.responses = [build_reply(reply) for reply in replies]
    assert study.query(COUNT_SQL, 1).rows
    with pytest.raises(PartyError, match="does not match the request"):
        study.query(f"{COUNT_SQL} WHERE age > 50", 1)


def test_analyst_rejects_repeated_ledger_page(deployment, entry, coordinator):
    coordinator.responses = [build_reply(api.LedgerPage(entry.charge.cost, [entry]))]
    with pytest.raises(PartyError, match="does not match the request"):
        len(deployment.load_study().charges)


def test_analyst_rejects_oversized_reply(deployment, entry, coordinator, monkeypatch):
    coordinator.responses = [build_reply(api.LedgerPage(entry.charge.cost, [entry]))]
    monkeypatch.setattr(api, "MAX_MESSAGE_BYTES", 10)
    with pytest.raises(PartyError, match="in one message"):
        len(deployment.load_study().charges)


def test_analyst_retries_after_rate_limit_and_new_challenge(deployment, entry, coordinator):
    coordinator.responses = [
        MockResponse(429),
        build_challenge("a"),
        build_challenge("b"),
        build_reply(api.LedgerPage(entry.charge.cost)),
    ]
    assert AnalystClient(deployment.config, deployment.key).get_spent() == entry.charge.cost


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (MockResponse(404), f"does not serve protocol version {messages.VERSION}"),
        (
            MockResponse(426, headers={api.VERSION_HEADER: "99"}),
            f"coordinator uses protocol version 99, but .* version {messages.VERSION}",
        ),
    ],
)
def test_coordinator_with_other_protocol_version_is_reported(
    deployment, coordinator, response, expected_message
):
    coordinator.responses = [response]
    with pytest.raises(PartyError, match=expected_message):
        AnalystClient(deployment.config, deployment.key).get_status()


def test_duplicate_message_returns_cached_reply(deployment, coordinator):
    handled_messages = []

    def handle_message(body):
        handled_messages.append(body)
        return b"%d" % len(handled_messages)

    coordinator.responses = [
        build_challenge("a"),
        build_site_message("one"),
        httpx.ReadError("lost"),
        build_challenge("a"),
        build_site_message("one"),
        build_site_message("two"),
        MockResponse(413),
        build_site_message("bad id"),
        build_site_message("three"),
        MockResponse(204),
    ]
    sent_replies = run_worker(deployment, coordinator, handle_message)
    assert handled_messages == [b"one", b"two", b"three"]
    assert sent_replies == [("one", b"1"), ("one", b"1"), ("two", b"2"), ("three", b"3")]


def test_exception_at_site_becomes_refusal_without_its_text(deployment, coordinator, caplog):
    coordinator.responses = [build_challenge("a"), build_site_message("secret"), MockResponse(204)]
    ((_, reply),) = run_worker(deployment, coordinator, handle_message=float)
    assert isinstance(messages.decode_response(reply), messages.Refusal)
    assert "ValueError" in caplog.text
    assert "secret" not in caplog.text
    assert b"secret" not in reply


def test_backoff_delays_double_up_to_limit_with_jitter():
    delays = list(itertools.islice(generate_backoff_delays(), 40))
    max_delays = [min(0.1 * 2**attempt, 5) for attempt in range(40)]
    assert all(
        max_delay / 2 <= delay <= max_delay for delay, max_delay in zip(delays, max_delays, strict=True)
    )
    assert len(set(delays[10:])) > 10
