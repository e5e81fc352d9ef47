"""Mock attestation devices, each backed by a mock vendor."""

import ctypes
import errno
import struct
import time
import uuid
from pathlib import PurePosixPath

import cbor2
from cryptography.hazmat.primitives.serialization import Encoding

from veilsum.attestation import attester, certificates

GUIDS = {
    "vcek.der": "63da758d-e664-4564-adc5-f4b93be8accd",
    "ask.pem": "4ab7b379-bbac-4fe4-a02f-05aef327c782",
    "ark.pem": "c0b406a4-a803-4952-9743-3fb6014cd0ae",
}


class MockPath:
    """A path in a pseudo file system, whose methods are forwarded to `device`."""

    def __init__(self, device, path=""):
        self.device = device
        self.path = PurePosixPath(path)

    def __truediv__(self, name):
        return MockPath(self.device, self.path / name)

    def __getattr__(self, method_name):
        return lambda *arguments: getattr(self.device, method_name)(*self.path.parts, *arguments)


class MockTsm:
    """Linux's configfs-tsm."""

    def __init__(self, authority):
        self.authority = authority
        self.entries = {}
        self.certificate_table = b""
        self.min_privilege_level = 0
        self.has_concurrent_writer = False

    def mkdir(self, entry):
        assert entry not in self.entries
        self.entries[entry] = {"generation": 0, "privlevel": b"0"}

    def rmdir(self, entry):
        del self.entries[entry]

    def write_bytes(self, entry, name, content):
        self.entries[entry][name] = content
        self.entries[entry]["generation"] += 1

    def read_bytes(self, entry, name):
        state = self.entries[entry]
        if name == "outblob":
            return self._create_report(state)
        attributes = {"provider": b"tdx_guest\n", "generation": b"%d\n" % state["generation"]}
        if self.authority.platform == "sev-snp":
            attributes["provider"] = b"sev_guest\n"
            attributes["auxblob"] = self.certificate_table
            attributes["privlevel_floor"] = b"%d\n" % self.min_privilege_level
        return attributes[name]

    def _create_report(self, state):
        privilege_level = int(state["privlevel"])
        if len(state["inblob"]) != 64 or privilege_level < self.min_privilege_level:
            raise OSError(errno.EINVAL, "Invalid argument")
        if self.has_concurrent_writer:
            state["generation"] += 1
        if self.authority.platform == "tdx":
            return self.authority.get_evidence(state["inblob"]).files["quote.bin"]
        authority = self.authority.with_changes(fields={0x30: bytes([privilege_level])})
        return authority.get_evidence(state["inblob"]).files["report.bin"]


class MockGramine:
    """Gramine's /dev/attestation."""

    def __init__(self, authority):
        self.authority = authority
        self.attestation_type = b"dcap"
        self.report_data = None

    def write_bytes(self, name, content):
        assert name == "user_report_data"
        self.report_data = content
        time.sleep(0.002)  # gives another thread time to overwrite it

    def read_bytes(self, name):
        if name == "attestation_type":
            return self.attestation_type
        return self.authority.get_evidence(self.report_data).files[f"{name}.bin"]


class MockNsm:
    """The Nitro Secure Module."""

    def __init__(self, authority):
        self.authority = authority
        self.response_override = None

    def ioctl(self, descriptor, code, message):
        assert code == 3 << 30 | 32 << 16 | 0x0A << 8  # _IOWR(0x0A, 0, 32 bytes)
        request_address, request_length, response_address, response_capacity = struct.unpack("=4Q", message)
        request = cbor2.loads(ctypes.string_at(request_address, request_length))["Attestation"]
        document = self.authority.get_evidence(request["user_data"]).files["document.cbor"]
        response = cbor2.dumps(self.response_override or {"Attestation": {"document": document}})
        assert len(response) <= response_capacity
        ctypes.memmove(response_address, response, len(response))
        message[24:] = struct.pack("=Q", len(response))


def build_certificate_table(files, guid_attribute="bytes"):
    """Build a host's certificate table: the entries, an empty entry, and then the certificates."""
    entries = b""
    contents = b""
    for name, guid in GUIDS.items():
        der = certificates.load_certificates(files[name], name)[0].public_bytes(Encoding.DER)
        entries += getattr(uuid.UUID(guid), guid_attribute) + struct.pack("<II", 96 + len(contents), len(der))
        contents += der
    return entries + bytes(24) + contents


def install_mock_device(authority, monkeypatch, directory):
    if authority.platform == "nitro":
        device = MockNsm(authority)
        (directory / "nsm").touch()
        monkeypatch.setattr(attester, "NSM_DEVICE", directory / "nsm")
        monkeypatch.setattr("fcntl.ioctl", device.ioctl)
    elif authority.platform == "sgx":
        device = MockGramine(authority)
        monkeypatch.setattr(attester, "GRAMINE_DIRECTORY", MockPath(device))
    else:
        device = MockTsm(authority)
        monkeypatch.setattr(attester, "TSM_DIRECTORY", MockPath(device))
    return device
