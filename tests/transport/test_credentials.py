"""Key files, certificate pinning and certificate authorities."""

import socket
import ssl

import pytest
import trustme
from cryptography.hazmat.primitives import serialization

import veilsum
from tests import deployments, studies
from tests.deployments import COUNT_SQL, LocalDeployment
from veilsum import InputError, PartyError, StudyError
from veilsum.transport import credentials


@pytest.mark.parametrize(
    ("options", "generate_key"),
    [([], credentials.generate_identity_key), (["--coordinator"], credentials.generate_coordinator_key)],
)
def test_keygen_writes_owner_only_file_and_never_overwrites(tmp_path, options, generate_key):
    path = tmp_path / "a.key"
    process = studies.run_command("keygen", path, *options, umask=0)
    content = path.read_bytes()
    assert process.returncode == 0
    assert path.stat().st_mode & 0o777 == 0o600
    assert "PRIVATE" not in process.stdout
    public_key = serialization.load_pem_private_key(content, None).public_key()
    if not options:
        assert process.stdout == f'key = "ed25519:{public_key.public_bytes_raw().hex()}"\n'

    (tmp_path / "symlink").symlink_to(tmp_path / "target")
    for existing_path in (path, tmp_path / "symlink"):
        with pytest.raises(InputError, match="never overwritten"):
            generate_key(existing_path)
    assert path.read_bytes() == content
    assert not (tmp_path / "target").exists()


def test_key_path_defaults_to_environment_variable(tmp_path, monkeypatch):
    path = tmp_path / "a.key"
    credentials.generate_identity_key(path)
    monkeypatch.setenv("VEILSUM_KEY", str(path))
    expected_key = credentials.get_public_key(credentials.load_identity_key(path))
    assert credentials.get_public_key(credentials.load_identity_key(None)) == expected_key


def test_key_with_wrong_type_format_or_permissions_is_rejected(tmp_path):
    credentials.generate_coordinator_key(tmp_path / "tls.key")
    with pytest.raises(InputError, match="not a site's or an analyst's"):
        credentials.load_identity_key(tmp_path / "tls.key")

    path = tmp_path / "a.key"
    credentials.generate_identity_key(path)
    path.write_bytes(path.read_bytes().replace(b"key 1", b"key 2"))
    with pytest.raises(InputError, match="format 2"):
        credentials.load_identity_key(path)
    path.chmod(0o640)
    with pytest.raises(InputError, match="chmod 600"):
        credentials.load_identity_key(path)


@pytest.mark.parametrize(
    ("host", "is_trusted", "expected_error"),
    [("127.0.0.1", True, None), ("other.test", True, "mismatch"), ("127.0.0.1", False, "issuer|signature")],
)
def test_certificate_authority_and_host_name_are_verified(tmp_path, host, is_trusted, expected_error):
    path = deployments.write_deployment(tmp_path, sites=2, tls='ca = "ca.pem"')
    issuer = trustme.CA()
    trusted_authority = issuer if is_trusted else trustme.CA()
    trusted_authority.cert_pem.write_to_path(path.with_name("ca.pem"))
    certificate = issuer.issue_cert(host)
    certificate.private_key_pem.write_to_path(path.with_name("coordinator.key"))
    certificate.cert_chain_pems[0].write_to_path(path.with_name("chain.pem"))
    with LocalDeployment(path) as deployment:
        deployment.start_party("coordinator", "--certificate", "chain.pem")
        if expected_error:
            with pytest.raises(PartyError, match=f"not one that the study accepts.*({expected_error})"):
                deployment.load_study().query(COUNT_SQL, 1)
        else:
            for site in deployment.sites:
                deployment.start_party(site)
            study = deployment.wait_until_online().load_study()
            assert study.query(COUNT_SQL, 1e6).rows[0]["n"] == 6


def test_wrong_certificate_plain_http_and_tls_1_2_are_rejected(tmp_path):
    with LocalDeployment(deployments.write_deployment(tmp_path)) as deployment:
        deployment.start_party("s0")
        deployment.wait_for_log("s0", "cannot be reached")
        credentials.generate_coordinator_key(deployment.path.with_name("other.key"))
        deployment.start_party("coordinator", "--key", "other.key")
        deployment.wait_for_log("s0", "not one that the study accepts")
        assert deployment.run_command("status")[0] == 4

        with socket.create_connection(deployment.address, deployments.TIMEOUT_SECONDS) as tcp_socket:
            tcp_socket.sendall(b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n")
            assert not tcp_socket.recv(100).startswith(b"HTTP")

        legacy_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        legacy_context.check_hostname = False
        legacy_context.verify_mode = ssl.CERT_NONE
        legacy_context.maximum_version = ssl.TLSVersion.TLSv1_2
        with (
            socket.create_connection(deployment.address) as tcp_socket,
            pytest.raises((ssl.SSLError, ConnectionError)),
        ):
            legacy_context.wrap_socket(tcp_socket)

        deployment.start_party("coordinator")
        deployment.wait_for_log("s0", "Connected to the coordinator")
        with pytest.raises(StudyError, match="no plain-HTTP"):
            veilsum.Study.load(deployment.copy_study_file("https://", "http://"), key=deployment.key)


def test_ca_certificate_cannot_be_pinned(tmp_path):
    ca_pem = trustme.CA().cert_pem.bytes().decode()
    path = deployments.write_deployment(tmp_path, tls=f'certificate = """\n{ca_pem}"""')
    with pytest.raises(StudyError, match="could sign other certificates"):
        LocalDeployment(path).load_study()
