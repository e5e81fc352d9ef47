"""One misbehaving peer never disables the coordinator: after each test, a release still succeeds."""

import contextlib
import http.client
import socket
import ssl
import time

import msgspec
import pytest
from hypothesis import given, settings

from tests import deployments
from tests.deployments import COUNT_SQL, TIMEOUT_SECONDS, LocalDeployment, wait_until
from tests.transport.fuzzing import mutate_messages
from veilsum import Error, PartyError
from veilsum.analyses import registry
from veilsum.config import identity
from veilsum.protocol import authorization, messages
from veilsum.transport import admission, api, credentials, server
from veilsum.transport.client import CoordinatorClient

STATUS_REQUEST = messages.encode_message(api.GetStatus())


def reduce_limits(party):
    admission.MAX_UNAUTHENTICATED_CONNECTIONS = 20
    admission.UNAUTHENTICATED_TIMEOUT_SECONDS = 5
    admission.ANONYMOUS_REQUESTS_PER_SECOND = 20
    server.UPLOAD_STALL_TIMEOUT_SECONDS = 2
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))


@pytest.fixture(scope="module")
def shared_deployment(tmp_path_factory):
    path = deployments.write_deployment(tmp_path_factory.mktemp("deployment"))
    with LocalDeployment(path, reduce_limits) as deployment:
        yield deployment.start_all()


@pytest.fixture
def deployment(shared_deployment):
    yield shared_deployment
    assert_release_succeeds(shared_deployment)
    assert "ERROR" not in shared_deployment.read_log("coordinator")


def assert_release_succeeds(deployment):
    study = deployment.wait_until_online().load_study()
    assert study.query(COUNT_SQL, 1e6).rows[0]["n"] == 6


def open_connection(deployment):
    context = credentials.create_client_context(deployment.config.deployment)
    return contextlib.closing(
        http.client.HTTPSConnection(*deployment.address, context=context, timeout=TIMEOUT_SECONDS)
    )


def open_client(deployment, party):
    private_key = credentials.load_identity_key(deployment.path.with_name(f"{party}.key"))
    return contextlib.closing(CoordinatorClient(deployment.config, private_key))


def send_request(connection, method, path, body=None, **headers):
    connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
    response = connection.getresponse()
    response.body = response.read()
    return response


def build_credential(deployment, party, challenge=None):
    """Return an authorization header for `party`. The default challenge is the coordinator's current one."""

    def fetch_challenge():  # returns None while the request is rate-limited
        nonlocal challenge
        with open_connection(deployment) as connection:
            challenge = send_request(connection, "POST", api.SITE_PATH).getheader(api.CHALLENGE_HEADER)
        return challenge

    if challenge is None:
        wait_until(fetch_challenge)
    private_key = credentials.load_identity_key(deployment.path.with_name(f"{party}.key"))
    signature = private_key.sign(api.build_login_statement(deployment.config, challenge))
    return f"Veilsum {credentials.get_public_key(private_key).hex()} {signature.hex()}"


def assert_closed_by_server(connection):
    """Read to the end of the stream. This raises TimeoutError if the server keeps the connection open."""
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        while connection.recv(4096):
            pass


def test_health_check_needs_no_key_and_other_routes_need_valid_credential(deployment):
    credential = build_credential(deployment, "analyst")
    with open_connection(deployment) as connection:
        assert send_request(connection, "GET", api.HEALTH_PATH).body == b"ok\n"
        assert send_request(connection, "GET", "/").status == 404
        site_signature = build_credential(deployment, "s0").split()[2]
        invalid_credentials = [
            "",
            "Veilsum",
            "Veilsum é é",
            credential[:-1],
            credential + "00",
            f"{credential.rpartition(' ')[0]} {site_signature}",
            build_credential(deployment, "analyst", "old"),
        ]
        for invalid in invalid_credentials:
            assert send_request(connection, "POST", api.ANALYST_PATH, authorization=invalid).status == 401
        assert send_request(connection, "POST", api.SITE_PATH, authorization=credential).status == 403
        response = send_request(
            connection, "POST", api.ANALYST_PATH, STATUS_REQUEST, authorization=credential
        )
        assert response.status == 200


@pytest.mark.parametrize(
    "payload",
    [bytes(range(256)), b"GET /health HTTP/1.1\r\nx: " + b"y" * 200_000],
    ids=["binary", "oversized header"],
)
def test_malformed_stream_is_disconnected(deployment, payload):
    with (
        open_connection(deployment) as tls_connection,
        socket.create_connection(deployment.address, TIMEOUT_SECONDS) as tcp_socket,
    ):
        tls_connection.connect()
        for connection in (tls_connection.sock, tcp_socket):
            with contextlib.suppress(OSError):
                connection.sendall(payload)
            assert_closed_by_server(connection)


@pytest.mark.parametrize(
    ("party", "path", "max_bytes"),
    [
        ("s0", api.SITE_PATH, api.MAX_MESSAGE_BYTES),
        ("analyst", api.ANALYST_PATH, api.MAX_ANALYST_REQUEST_BYTES),
    ],
)
def test_oversized_content_length_is_rejected(deployment, party, path, max_bytes):
    headers = {"authorization": build_credential(deployment, party), "content_length": str(max_bytes + 1)}
    with open_connection(deployment) as connection:
        assert send_request(connection, "POST", path, **headers).status == 413


def test_oversized_chunked_body_is_rejected(deployment):
    credential = build_credential(deployment, "analyst")
    chunks = (bytes(2**20) for _ in range(5))
    with open_connection(deployment) as connection:
        assert (
            send_request(connection, "POST", api.ANALYST_PATH, chunks, authorization=credential).status == 413
        )


def test_idle_slow_and_stalled_connections_time_out(deployment):
    headers = {"authorization": build_credential(deployment, "s0"), "content-length": "8"}
    with (
        open_connection(deployment) as slow_connection,
        open_connection(deployment) as stalled_connection,
        open_connection(deployment) as aborted_connection,
    ):
        for connection in (stalled_connection, aborted_connection):
            connection.request("POST", api.SITE_PATH, b"half", headers)
        aborted_connection.close()
        slow_connection.send(b"GET /health HTTP/1.1\r\n")
        with socket.create_connection(deployment.address, TIMEOUT_SECONDS / 2) as idle_socket:
            assert_release_succeeds(deployment)
            assert stalled_connection.getresponse().status == 408
            with pytest.raises(OSError):
                for _ in range(300):
                    slow_connection.send(b"x")
                    time.sleep(0.1)
            assert_closed_by_server(idle_socket)


def test_idle_connections_cannot_exhaust_file_descriptors(deployment):
    with contextlib.ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(socket.create_connection(deployment.address, TIMEOUT_SECONDS))
        assert_release_succeeds(deployment)


def test_open_requests_are_limited_for_each_party(deployment):
    deployment.kill_party("s0")  # or these polls would be rejected as a second process
    credential = build_credential(deployment, "s0")
    with contextlib.ExitStack() as stack:
        for _ in range(admission.MAX_OPEN_SITE_REQUESTS):
            connection = stack.enter_context(open_connection(deployment))
            connection.request("POST", api.SITE_PATH, headers={"authorization": credential})
        extra_connection = stack.enter_context(open_connection(deployment))

        def is_rejected():
            response = send_request(
                extra_connection, "POST", api.ANALYST_PATH, STATUS_REQUEST, authorization=credential
            )
            return response.status == 429

        wait_until(is_rejected)
    deployment.start_party("s0")


def test_anonymous_rate_limit_does_not_affect_listed_parties(deployment):
    study = deployment.load_study()
    spent_before = study.spent
    with open_connection(deployment) as connection:
        assert any(send_request(connection, "GET", api.HEALTH_PATH).status == 429 for _ in range(2000))
    assert study.spent == spent_before
    assert study.query(COUNT_SQL, 1e6).rows[0]["n"] == 6


def test_error_names_site_that_sends_malformed_reply(deployment):
    deployment.kill_party("s2")
    with open_client(deployment, "s2") as client:
        deployment.spawn_process(
            "analyst", "query", deployment.path, COUNT_SQL, "--epsilon", 1, "--key", deployment.key
        )
        # Reply to every message, because a reconnection also starts a comparison of the ledgers.
        headers = {api.MESSAGE_ID_HEADER: "unsolicited", api.PREFER_HEADER: api.PREFER_NO_WAIT}

        def reply_and_check_exit():
            response = client.post(api.SITE_PATH, b"\xc1 malformed", headers)
            headers[api.MESSAGE_ID_HEADER] = response.headers.get(api.MESSAGE_ID_HEADER, "unsolicited")
            return not deployment.processes["analyst"].is_alive()

        wait_until(reply_and_check_exit)
    exit_status = deployment.wait_for_exit("analyst")
    deployment.start_party("s2")
    assert exit_status == 4
    assert "Site 's2' did not answer properly" in deployment.read_log("analyst")


def test_fuzzed_analyst_requests_get_valid_replies_and_charge_nothing(deployment):
    private_key = credentials.load_identity_key(deployment.key)
    config_digests = identity.compute_config_digests(deployment.config)
    spent_before = deployment.get_spent_epsilons()
    invalid_release = registry.build_release(None, {"sql": "SELECT * FROM data", "epsilon": 1})
    signed_release = authorization.sign_release(invalid_release, config_digests, "ana", private_key)
    seed_messages = [
        api.SubmitRelease(config_digests, signed_release),
        api.CheckReleases(config_digests),
        api.GetLedgerPage(0, 5),
    ]

    @settings(max_examples=300)
    @given(mutate_messages(*seed_messages))
    def check_request(body):
        try:
            assert isinstance(api.decode_reply(client.post(api.ANALYST_PATH, body).body), api.AnalystResponse)
        except Error as error:
            assert not (isinstance(error, PartyError) and "HTTP" in str(error))

    with open_client(deployment, "analyst") as client:
        check_request()
    assert deployment.get_spent_epsilons() == spent_before


def test_client_with_other_protocol_version_is_told_both_versions(deployment):
    current = str(messages.VERSION)
    with open_connection(deployment) as connection:
        for version, endpoint in ((1, "site"), (99, "site"), (2, "analyst")):
            response = send_request(connection, "POST", f"/v{version}/{endpoint}")
            assert (response.status, response.getheader(api.VERSION_HEADER)) == (426, current)
            assert (
                f"version {current}, but the party that contacted it uses version {version}"
                in response.body.decode()
            )
        reply = msgspec.msgpack.decode(send_request(connection, "POST", "/v1/analyst").body)
        assert reply == {
            "type": "Failed",
            "kind": "party",
            "reason": api.describe_version_mismatch(current, "1"),
        }
        assert send_request(connection, "POST", f"/v{current}/other").status == 404
    assert deployment.read_log("coordinator").count("Rejected a request to the site endpoint") == 1
