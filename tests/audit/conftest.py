import importlib.resources

import pytest

from tests import studies
from veilsum import audit
from veilsum.audit import adversary, attacks, datasets

CONFIDENCE = 1 - 1e-9


@pytest.fixture
def run_audit(tmp_path, monkeypatch):
    """Return a function that audits a path, or the options of `studies.write_study`, with reduced trial counts."""
    monkeypatch.setattr(attacks, "MAX_DRAWS", 600_000)
    monkeypatch.setattr(attacks, "QUANTILE_TRIALS", 100)
    monkeypatch.setattr(adversary, "TARGET_DRAW_COUNT", 100)
    monkeypatch.setattr(adversary, "MAX_STEP_EXECUTIONS", 100)
    monkeypatch.setattr(datasets, "MIXED_CANARY_COUNT", 0)

    def audit_study(path=None, **options):
        return audit.run(path or studies.write_study(tmp_path, **options), confidence=CONFIDENCE)

    return audit_study


@pytest.fixture
def demo_path(tmp_path):
    """Return a copy of the demo's study file, without its data."""
    path = tmp_path / "demo.toml"
    path.write_bytes(importlib.resources.files("veilsum.cli.demo").joinpath("study.toml").read_bytes())
    return path
