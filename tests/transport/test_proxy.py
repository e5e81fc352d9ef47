"""Parties behind a CONNECT proxy. It forwards every tunnel to the test's own coordinator, and can close them all."""

import contextlib
import functools
import os
import select
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests import deployments, studies
from tests.deployments import COUNT_SQL, LocalDeployment
from tests.transport import faults
from veilsum import InputError


class TunnelHandler(socketserver.BaseRequestHandler):
    def handle(self):
        client = self.request
        with contextlib.suppress(OSError), socket.create_connection(self.server.upstream_address) as upstream:
            self.server.request_lines[client] = client.recv(4096).split()[:2]
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            destinations = {upstream: client, client: upstream}
            while True:
                readable, _, _ = select.select(list(destinations), [], [])
                data = readable[0].recv(2**16)
                if not data:
                    break
                destinations[readable[0]].sendall(data)


@pytest.fixture
def proxy(monkeypatch):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), TunnelHandler) as server:
        server.daemon_threads = True
        server.request_lines = {}  # the method and target of each client socket
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        monkeypatch.setattr(os, "environ", build_proxy_environment(server.server_address[1]))
        yield server
        server.shutdown()


def build_proxy_environment(port):
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    return environment | {"HTTPS_PROXY": f"http://127.0.0.1:{port}"}


def configure_party(proxy_port, party):
    environment = build_proxy_environment(proxy_port)
    os.environ.clear()
    os.environ.update(environment)
    faults.install_hooks(party)


def create_proxied_deployment(proxy, directory):
    path = deployments.write_deployment(directory)
    studies.replace_in_file(path, "https://127.0.0.1", "https://coordinator.test")
    deployment = LocalDeployment(path, functools.partial(configure_party, proxy.server_address[1]))
    proxy.upstream_address = deployment.address
    return deployment


def test_release_survives_dropped_connections_at_every_message(tmp_path, proxy):
    with create_proxied_deployment(proxy, tmp_path) as deployment, ThreadPoolExecutor() as pool:
        deployment.start_party("coordinator", "--listen", "127.0.0.1")
        for site in deployment.sites:
            deployment.start_party(site)
        for message_index in range(3):
            faults.set_fault(deployment, "s0", "after", message_index, "pause")
            future = pool.submit(deployment.wait_until_online().load_study().query, COUNT_SQL, 10**6)
            faults.wait_for_fault(deployment)
            for client in list(proxy.request_lines):
                with contextlib.suppress(OSError):
                    client.shutdown(socket.SHUT_RDWR)
            faults.clear_fault(deployment)
            assert future.result().rows[0]["n"] == 6
        assert deployment.get_spent_epsilons() == [3 * 10**6] * 4
        assert [len(faults.read_sent_words(deployment, site)) for site in deployment.sites] == [3] * 3
        assert [b"CONNECT", b"coordinator.test:%d" % deployment.address[1]] in proxy.request_lines.values()


def test_invalid_proxy_error_omits_password(tmp_path, proxy, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "ftp://user:secret@127.0.0.1:1")
    with pytest.raises(InputError, match="HTTPS_PROXY") as caught:
        create_proxied_deployment(proxy, tmp_path).load_study()
    assert "secret" not in str(caught.value)
