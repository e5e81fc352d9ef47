import csv
import hashlib
import io
import json
import math
import socket

import pytest
from typer.testing import CliRunner

import veilsum
from tests import studies
from tests.audit import faults
from tests.conftest import require_torch
from veilsum import audit
from veilsum.audit import attacks
from veilsum.cli import root_app

COUNT_RELEASE = '[releases.n]\nsql = "SELECT COUNT(*) FROM data"\nepsilon = 1\n'
EXTRA_COLUMNS = """
seen = { type = "date", min = 2020-01-01, max = 2024-12-31, format = "%d/%m/%Y" }
city = { type = "text" }
died = { values = [false, true] }
"""
VARIED_RELEASES = """
[releases]
range = { find = "range", column = "free", epsilon = 0.5 }
found = { sql = "SELECT SUM(free) FROM data GROUP BY DATE_TRUNC('year', seen)", epsilon = 0.5, using = "range" }
selected = { sql = "SELECT MEDIAN(gain) FROM data GROUP BY city", epsilon = 1, delta = 1e-7 }
survival = { analysis = "survival", time = "age", event = "died", epsilon = 1 }
linear = { model = "linear", target = "age", features = ["gain", "kind"], epsilon = 1 }
tested = { analysis = "evaluation", model = "linear", epsilon = 1 }
[releases.narrow]
sql = "SELECT COUNT(*) FROM data WHERE grade = 2 AND city = 'Oslo' AND age BETWEEN 41 AND 42 AND seen > '2024-12-01'"
epsilon = 1
"""
NETWORK_RELEASE = """
[networks.small]
factory = "../small.py:build"
sha256 = "%s"
[releases]
sgd = { model = "torch", network = "small", %s, epsilon = 1, delta = 1e-7, steps = 8 }
"""
FACTORY_SOURCE = b"import torch\ndef build():\n    return torch.nn.Linear(2, 2)\n"


def invoke_audit(path, *options):
    return CliRunner().invoke(root_app, ["audit", str(path), *options])


def test_count_bound_is_near_claim_without_data_network_or_writes(tmp_path, monkeypatch):
    path = studies.write_study(tmp_path, extra=COUNT_RELEASE, budget="epsilon = 1")
    (path.parent / "data.csv").unlink()
    monkeypatch.setattr(socket, "socket", None)
    progress_calls = []
    report = audit.run(
        path, confidence=1 - 1e-9, progress=lambda *arguments: progress_calls.append(arguments)
    )
    (verdict,) = report.verdicts
    assert report.passed
    assert 0.8 <= verdict.lower_bound <= 1
    assert 0.95 <= verdict.noise_epsilon <= 1
    assert verdict.guessed == pytest.approx(math.e / (1 + math.e), abs=0.01)
    assert list(path.parent.iterdir()) == [path]
    assert progress_calls[0] == ("n", 0, 2)
    assert progress_calls[-1][1:] == (2, 2)


def test_demo_passes_and_attacks_succeed_only_without_protection(run_audit, demo_path):
    report = run_audit(demo_path)
    assert [(verdict.release, verdict.epsilon, verdict.status) for verdict in report.verdicts] == [
        ("sizes", 0.2, "passed"),
        ("classifier", 0.6, "passed"),
    ]
    assert all(verdict.reached > 0.95 for verdict in report.verdicts)
    attack_names = [demonstration.attack for demonstration in report.demonstrations]
    assert attack_names == ["differencing", "membership", "gradient"]
    for demonstration in report.demonstrations:
        assert demonstration.unprotected == 1
        assert demonstration.protected < demonstration.chance + 0.15
    assert report.demonstrations[2].example_unprotected == "age 67, weight 82, pressure 151, glucose 128"


def test_every_release_type_passes_with_person_unit(run_audit):
    unit = '{ column = "id", max_rows = 3, max_groups = 2 }'
    report = run_audit(extra=VARIED_RELEASES, columns=studies.COLUMNS + EXTRA_COLUMNS, unit=unit)
    assert [verdict.status for verdict in report.verdicts] == ["passed"] * 7
    for verdict in report.verdicts:
        assert verdict.reached > 0.9, verdict.release
        assert verdict.noise_epsilon > 0.9 * verdict.epsilon, verdict.release


def test_per_unit_and_non_nullable_columns_are_audited(run_audit):
    report = run_audit(
        columns='age = { min = 0, max = 9, per_unit = true }\nkind = { values = ["a", "b"], nullable = false }',
        unit='{ column = "id", max_rows = 2 }',
        budget="epsilon = 1",
        extra=COUNT_RELEASE,
    )
    assert [verdict.status for verdict in report.verdicts] == ["passed"]


def test_each_view_is_compared_with_its_own_claim(run_audit):
    trust = (
        f'model = "layered"\nfallback_epsilon = 6\ndropouts = 1\nsites_per_person = 2\n{studies.SIMULATED}'
    )
    releases = COUNT_RELEASE + COUNT_RELEASE.replace(".n]", ".local_count]") + 'trust = "local"'
    report = run_audit(sites=4, trust=trust, budget="epsilon = 2", extra=releases)
    assert [(verdict.view, verdict.epsilon, verdict.status) for verdict in report.verdicts] == [
        ("layered", 1, "passed"),
        ("enclave broken", 3, "passed"),
        ("local", 1, "passed"),
    ]
    assert report.verdicts[1].lower_bound > 2


@pytest.mark.parametrize("budget", ["rho = 0.05\ndelta = 1e-6", "epsilon = 1e-6", "epsilon = 1e12"])
def test_default_releases_are_audited_if_none_is_declared(run_audit, budget):
    report = run_audit(budget=budget)
    assert [verdict.release for verdict in report.verdicts] == ["a count", "a mean of age"]
    assert report.passed


@pytest.mark.parametrize("inputs", ['target = "kind", features = ["age", "gain"]', "input_shape = [2]"])
def test_neural_network_and_its_sampling_rate_are_audited(run_audit, tmp_path, monkeypatch, inputs):
    require_torch()
    (tmp_path / "small.py").write_bytes(FACTORY_SOURCE)
    path = studies.write_study(
        tmp_path, extra=NETWORK_RELEASE % (hashlib.sha256(FACTORY_SOURCE).hexdigest(), inputs)
    )
    report = run_audit(path)
    assert report.passed
    assert report.verdicts[0].reached > 0.9
    faults.triple_sampling_rate(monkeypatch)
    assert "sampled more often" in " ".join(run_audit(path).faults)


def test_unauditable_release_is_not_reported_as_passed(run_audit, tmp_path):
    releases = NETWORK_RELEASE % ("0" * 64, "input_shape = [2]") + (
        'later = { sql = "SELECT SUM(free) FROM data", epsilon = 1, using = "elsewhere" }\n'
        'nobody = { sql = "SELECT COUNT(*) FROM data WHERE age * gain = 77.123", epsilon = 1 }'
    )
    path = studies.write_study(tmp_path, extra=releases)
    report = run_audit(path)
    assert [(verdict.status, verdict.lower_bound) for verdict in report.verdicts] == [
        ("not audited", None)
    ] * 3
    assert not report.passed
    assert "Incomplete: 3 of 3" in str(report)
    outcome = invoke_audit(path)
    assert outcome.exit_code == 2
    assert "Incomplete: 3 of 3" in outcome.stdout


def test_invalid_release_or_confidence_is_rejected(tmp_path):
    with pytest.raises(veilsum.InputError, match=r"\[releases\.n\].*height"):
        audit.run(studies.write_study(tmp_path, extra=COUNT_RELEASE.replace("COUNT(*)", "SUM(height)")))
    for confidence in (1.0, 95.0, math.nan, "high"):
        with pytest.raises(veilsum.InputError, match="confidence"):
            audit.run(studies.write_study(tmp_path), confidence=confidence)


def test_command_prints_each_format_and_exits_with_1_on_violation(tmp_path, monkeypatch):
    monkeypatch.setattr(attacks, "MAX_TRIALS", 4000)
    path = studies.write_study(tmp_path, extra=COUNT_RELEASE.replace(".n]", '."=1+1\\u001b"]'))
    confidence = ("--confidence", "0.999999999")

    table_outcome = invoke_audit(path, *confidence)
    assert table_outcome.exit_code == 0
    assert "cannot prove that there are none" in table_outcome.stdout
    assert "\x1b" not in table_outcome.stdout

    (row,) = csv.DictReader(io.StringIO(invoke_audit(path, *confidence, "--format", "csv").stdout))
    assert (row["release"], row["status"]) == ("'=1+1\\x1b", "passed")

    faults.shrink_noise_in_trust_model(monkeypatch)
    json_outcome = invoke_audit(path, *confidence, "--format", "json")
    report = json.loads(json_outcome.stdout)
    assert (json_outcome.exit_code, report["passed"]) == (1, False)
    assert report["releases"][0]["lower_bound"] > report["releases"][0]["epsilon"] == 1
