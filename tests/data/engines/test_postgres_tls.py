"""Certificate verification against a PostgreSQL server on loopback."""

import os
import shutil
import socket
import ssl
import tempfile
import types
from pathlib import Path

import certifi
import pytest
import trustme

from tests.data.engines import servers
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.config.schema import DataSource, SourceColumn
from veilsum.data.loader import load_dataset
from veilsum.errors import DataError


@pytest.mark.usefixtures("postgres_installed")
def test_default_tls_setting_uses_a_ca_bundle(tmp_path, monkeypatch):
    authority = trustme.CA()
    trusted_path, untrusted_path = str(tmp_path / "trusted.pem"), str(tmp_path / "untrusted.pem")
    authority.cert_pem.write_to_path(trusted_path)
    trustme.CA().cert_pem.write_to_path(untrusted_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    monkeypatch.setenv("PGPORT", str(port))
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("PGSSLROOTCERT", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)

    def load_with_bundles(system_path, certifi_path):
        monkeypatch.setattr(
            ssl, "get_default_verify_paths", lambda: types.SimpleNamespace(cafile=system_path)
        )
        monkeypatch.setattr(certifi, "where", lambda: certifi_path)
        url = f"postgresql://owner@localhost:{port}/postgres?table=t"
        table = load_dataset(DataSource(None, (SourceColumn("x", "number", "x"),), url=url))
        return table.compute_sums(GroupedSums((CountBlock(1),))).tolist()

    with tempfile.NamedTemporaryFile(dir="/tmp") as key_file:
        certificate = authority.issue_cert("localhost")
        Path(key_file.name).write_bytes(certificate.private_key_and_cert_chain_pem.bytes())
        if os.geteuid() == 0:
            shutil.chown(key_file.name, "nobody")
        tls_settings = ["ssl=on", f"ssl_cert_file={key_file.name}", f"ssl_key_file={key_file.name}"]
        with servers.run_postgres("listen_addresses=127.0.0.1", *tls_settings) as server:
            server.create_table("t", {"x": "int"}, [(1,)])
            monkeypatch.setenv("PGHOSTADDR", "127.0.0.1")  # disables the exemption for loopback hosts
            assert load_with_bundles(trusted_path, untrusted_path) == [1]
            assert load_with_bundles(None, trusted_path) == [1]
            with pytest.raises(DataError, match="certificate verify failed"):
                load_with_bundles(untrusted_path, trusted_path)
