"""The keys and TLS contexts of a deployment.

Sites, the enclave and analysts have Ed25519 identity keys. The coordinator has a TLS key and certificate. Private keys
are stored as PKCS #8. Both ends require TLS 1.3, and no setting disables TLS or certificate verification.
"""

import datetime
import os
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from veilsum.config import key_files
from veilsum.config.schema import DeploymentConfig
from veilsum.config.sites import KEY_PREFIX
from veilsum.errors import InputError, StudyError

CERTIFICATE_VALIDITY_DAYS = 3650


def generate_identity_key(path: Path) -> str:
    """Write a new identity key to `path`, and return the TOML line that lists it in the study file."""
    private_key = Ed25519PrivateKey.generate()
    key_files.write_key_file(path, _encode_private_key(private_key))
    return f'key = "{KEY_PREFIX}{get_public_key(private_key).hex()}"'


def generate_coordinator_key(path: Path) -> str:
    """Write a new TLS key and self-signed certificate to `path`, and return the TOML lines that pin it."""
    private_key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "veilsum coordinator")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .issuer_name(name)
        .subject_name(name)
        .public_key(private_key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=CERTIFICATE_VALIDITY_DAYS))
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(private_key, hashes.SHA256())
    )
    certificate_pem = certificate.public_bytes(serialization.Encoding.PEM)
    key_files.write_key_file(path, _encode_private_key(private_key) + certificate_pem)
    return f'certificate = """\n{certificate_pem.decode()}"""'


def read_certificate(key_path: Path) -> str:
    """Return, as PEM, the certificate in a file from `generate_coordinator_key`."""
    certificate = x509.load_pem_x509_certificate(key_files.read_key_file(key_path))
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def load_identity_key(path: Path | None) -> Ed25519PrivateKey:
    """Return the identity key in the file `path`, or in the file that VEILSUM_KEY names if `path` is None."""
    if path is None:
        if not os.environ.get("VEILSUM_KEY"):
            raise InputError(
                "A deployment needs your key file. Pass --key (key= in Python), or set VEILSUM_KEY."
            )
        path = Path(os.environ["VEILSUM_KEY"])
    pem = key_files.read_key_file(path)
    try:
        private_key = serialization.load_pem_private_key(pem, password=None)
    except ValueError, TypeError, UnsupportedAlgorithm:
        private_key = None
    if not isinstance(private_key, Ed25519PrivateKey):
        raise InputError(f"{path} is not a site's or an analyst's key. Generate one with `veilsum keygen`.")
    return private_key


def get_public_key(private_key: Ed25519PrivateKey) -> bytes:
    """Return the raw 32-byte public key of `private_key`."""
    return private_key.public_key().public_bytes_raw()


def create_client_context(deployment: DeploymentConfig) -> ssl.SSLContext:
    """Return a TLS context that trusts the pinned certificate, or else the `ca` file or the system's trust store."""
    try:
        if deployment.certificate is None:
            context = ssl.create_default_context(cafile=deployment.ca)
        else:
            # The pinned certificate is the only trust anchor. It identifies the coordinator, so no host name has to.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(cadata=_validate_pinned_certificate(deployment.certificate))
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.check_hostname = False
    except OSError as error:
        raise StudyError(
            f"[coordinator]: {deployment.ca} is not a readable PEM file: {error.strerror}."
        ) from None
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def create_server_context(key_path: Path, certificate_path: Path | None) -> ssl.SSLContext:
    """Return the coordinator's TLS context. Without `certificate_path`, the certificate is read from `key_path`."""
    key_files.read_key_file(key_path)  # validates the file's permissions and format version
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(certificate_path or key_path, key_path, password=b"")
    except OSError:
        raise InputError(
            f"{key_path} and its certificate cannot be used for TLS. Generate both with "
            "`veilsum keygen --coordinator`, or pass a certificate authority's chain with --certificate."
        ) from None
    return context


def _encode_private_key(private_key: Ed25519PrivateKey | ec.EllipticCurvePrivateKey) -> bytes:
    return private_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _validate_pinned_certificate(text: str) -> str:
    """Return `text` as PEM without indentation.

    A CA certificate is rejected, because pinning it would admit every certificate that it has signed.
    """
    pem = "\n".join(line.strip() for line in text.strip().splitlines()) + "\n"
    try:
        (certificate,) = x509.load_pem_x509_certificates(pem.encode("ascii"))
        constraints = [
            extension.value
            for extension in certificate.extensions
            if isinstance(extension.value, x509.BasicConstraints)
        ]
    except ValueError:
        raise StudyError(
            "[coordinator]: certificate must be the text that `veilsum keygen --coordinator` prints."
        ) from None
    if not constraints or constraints[0].ca:
        raise StudyError(
            "[coordinator]: certificate could sign other certificates, so it cannot be pinned. Save it to a file "
            "and set ca to that file's path."
        )
    return pem
