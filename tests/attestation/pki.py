"""Keys, certificates and revocation lists for the mock vendors."""

import functools
import hashlib
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils
from cryptography.hazmat.primitives.serialization import Encoding

NOW = datetime.now(UTC).replace(microsecond=0)
NOT_BEFORE = NOW - timedelta(days=1)
CURVES = {"p256": ec.SECP256R1(), "p384": ec.SECP384R1()}


class Credential:
    """A private key and its certificate. Without an issuer, the certificate is a self-signed root."""

    def __init__(
        self, common_name, key, issuer=None, *, is_ca=True, path_length=None, extensions=(), days=3650
    ):
        self.key = key
        self.name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])
        issuer = issuer or self
        builder = x509.CertificateBuilder(
            issuer.name,
            self.name,
            key.public_key(),
            x509.random_serial_number(),
            NOT_BEFORE,
            NOW + timedelta(days),
        )
        builder = builder.add_extension(x509.BasicConstraints(is_ca, path_length), critical=True)
        key_usage = x509.KeyUsage(not is_ca, False, False, False, False, is_ca, is_ca, False, False)
        builder = builder.add_extension(key_usage, critical=True)
        for oid, value in extensions:
            extension = x509.UnrecognizedExtension(x509.ObjectIdentifier(oid), value)
            builder = builder.add_extension(extension, critical=False)
        self.certificate = _sign_builder(builder, issuer.key)
        self.der = self.certificate.public_bytes(Encoding.DER)
        self.pem = self.certificate.public_bytes(Encoding.PEM)

    def issue_crl(self, revoked=(), days=30):
        builder = x509.CertificateRevocationListBuilder(self.name, NOT_BEFORE, NOW + timedelta(days))
        builder = builder.add_extension(x509.CRLNumber(1), critical=False)
        for credential in revoked:
            entry = x509.RevokedCertificateBuilder(credential.certificate.serial_number, NOT_BEFORE)
            builder = builder.add_revoked_certificate(entry.build())
        return _sign_builder(builder, self.key).public_bytes(Encoding.DER)


get_credential = functools.cache(Credential)


@functools.cache
def get_key(key_type, *label):
    """Return the same private key for the same arguments."""
    if key_type == "rsa":
        return rsa.generate_private_key(65537, 2048)
    secret = int.from_bytes(hashlib.sha256(repr(label).encode()).digest()[:31])
    return ec.derive_private_key(secret, CURVES[key_type])


def sign_ecdsa(key, message, integer_size=None, byte_order="big"):
    """Return r followed by s."""
    integers = utils.decode_dss_signature(key.sign(message, ec.ECDSA(_choose_hash(key))))
    return b"".join(integer.to_bytes(integer_size or key.key_size // 8, byte_order) for integer in integers)


def encode_der(tag, *parts):
    body = b"".join(parts)
    length = len(body).to_bytes(1 if len(body) < 256 else 2)
    if len(body) >= 128:
        length = bytes([0x80 + len(length)]) + length
    return bytes([tag]) + length + body


def encode_der_integer(value):
    return encode_der(2, value.to_bytes(value.bit_length() // 8 + 1))


def _choose_hash(key):
    return hashes.SHA256() if key.key_size == 256 else hashes.SHA384()


def _sign_builder(builder, key):
    if isinstance(key, rsa.RSAPrivateKey):  # AMD signs with RSA-PSS
        return builder.sign(key, hashes.SHA384(), rsa_padding=padding.PSS(padding.MGF1(hashes.SHA384()), 48))
    return builder.sign(key, _choose_hash(key))
