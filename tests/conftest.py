"""Hypothesis settings, skip helpers and fixtures for all tests."""

import gc
import importlib.util
import os
import secrets
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from veilsum.ledger import storage

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
gc.set_threshold(50_000)  # The imported libraries make each collection slow.


@pytest.fixture(scope="session", autouse=True)
def session_state_directory(tmp_path_factory):
    """Keep fixtures that outlive a test out of the user's spending record."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VEILSUM_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def state_directory(session_state_directory, tmp_path_factory):
    """Give each test its own spending record, outside `tmp_path`. The directory is created on first use."""
    directory = tmp_path_factory.getbasetemp() / "states" / secrets.token_hex(8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VEILSUM_STATE_DIR", str(directory))
        yield directory


@pytest.fixture(scope="session", autouse=True)
def durability_pragmas():
    """Skip disk syncs in this process, where no test can observe them, and return the product's settings."""
    pragmas = storage.DURABILITY_PRAGMAS
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "DURABILITY_PRAGMAS", ("PRAGMA synchronous = OFF",))
        yield pragmas


def skip_outside_ci(reason):
    """Skip the test because a dependency is missing. Fail instead in CI, which installs every dependency."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_torch(is_required=True):
    if is_required and importlib.util.find_spec("torch") is None:
        skip_outside_ci('needs PyTorch: pip install ".[torch]"')


@pytest.fixture(scope="session")
def shared():
    """Return the directory that holds the public data sets."""
    directory = Path(os.environ.get("VEILSUM_PUBLIC_DATA") or Path(__file__).resolve().parents[2] / "shared")
    if not (directory / "data").is_dir():
        skip_outside_ci("needs the public data sets in $VEILSUM_PUBLIC_DATA; see docs/performance.md")
    return directory
