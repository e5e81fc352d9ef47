import contextlib
import os

import pytest

from tests.attestation.authority import AUTHORITIES
from tests.attestation.devices import install_mock_device
from tests.attestation.vendor_server import run_vendor_server
from veilsum.attestation import attester, vendors


@pytest.fixture
def pinned_roots():
    with contextlib.ExitStack() as stack:
        for authority in AUTHORITIES.values():
            stack.enter_context(authority.pin_root())
        yield


@pytest.fixture(autouse=True)
def disable_real_devices(monkeypatch, tmp_path):
    """Prevent access to a real device, even on a machine that has one."""
    for name in ("TSM_DIRECTORY", "NSM_DEVICE", "GRAMINE_DIRECTORY"):
        monkeypatch.setattr(attester, name, tmp_path / "absent" / name)


@pytest.fixture
def install_device(pinned_roots, monkeypatch, tmp_path):
    """Return a function that installs and returns the mock device of an authority."""
    return lambda authority: install_mock_device(authority, monkeypatch, tmp_path)


@pytest.fixture(autouse=True)
def disable_real_vendors(monkeypatch):
    """Prevent access to a real vendor service or a proxy."""
    for name in ("AMD_URL", "INTEL_URL"):
        monkeypatch.setattr(vendors, name, "")
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def vendor_server(disable_real_vendors, monkeypatch):
    with run_vendor_server() as server:
        for name in ("AMD_URL", "INTEL_URL"):
            monkeypatch.setattr(vendors, name, server.url)
        yield server
