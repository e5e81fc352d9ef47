"""The audit must detect each bug in `faults`."""

import pytest

from tests import studies
from tests.audit import faults
from veilsum.accounting.joint import JointAccount
from veilsum.audit import attacks
from veilsum.audit.report import JOINT_PLAN_NAME

SMALL_NOISE = "noise scale is too small"
ATTACK_SUCCEEDED = "An attack shows"
COUNT_RELEASE = '[releases.n]\nsql = "SELECT COUNT(*) FROM data"\nepsilon = 1'
LAYERED = f'model = "layered"\nfallback_epsilon = 3\nsites_per_person = 1\n{studies.SIMULATED}'


def get_violations(report):
    """Return the text of the violations, by release."""
    return {verdict.release: " ".join(verdict.faults) for verdict in report.verdicts if verdict.faults}


def get_test_id(value):
    return value.__name__ if callable(value) else ""


@pytest.mark.parametrize(
    ("inject_fault", "expected_releases", "expected_text"),
    [
        (faults.shrink_noise_in_sampler, {"sizes", "classifier"}, SMALL_NOISE),
        (faults.shrink_noise_in_calibration, {"sizes", "classifier"}, SMALL_NOISE),
        (faults.shrink_noise_in_trust_model, {"sizes", "classifier"}, SMALL_NOISE),
        (faults.skip_value_clamping, {"sizes"}, ATTACK_SUCCEEDED),
        (faults.skip_gradient_clipping, {"classifier"}, "times its planned sensitivity"),
        (faults.reuse_noise_between_steps, {"classifier"}, "between steps"),
        (faults.reuse_noise_between_sites, {"sizes", "classifier"}, "parties"),
        (faults.propagate_nan_in_gradients, {"classifier"}, "with NaN"),
    ],
    ids=get_test_id,
)
def test_fault_is_detected_in_demo(
    run_audit, demo_path, monkeypatch, inject_fault, expected_releases, expected_text
):
    inject_fault(monkeypatch)
    report = run_audit(demo_path)
    violations = get_violations(report)
    assert violations.keys() == expected_releases
    assert all(expected_text in text for text in violations.values())
    assert not report.passed


@pytest.mark.parametrize(
    ("inject_fault", "expected_text"),
    [
        (faults.shrink_noise_in_calibration, ATTACK_SUCCEEDED),
        (faults.shrink_noise_in_executor, SMALL_NOISE),
        (faults.reuse_noise_between_calls, "reused"),
        (faults.fail_loading_on_nan, "with NaN makes the release fail"),
    ],
    ids=get_test_id,
)
def test_fault_is_detected_in_count(run_audit, monkeypatch, inject_fault, expected_text):
    inject_fault(monkeypatch)
    assert expected_text in get_violations(run_audit(extra=COUNT_RELEASE))["n"]


@pytest.mark.parametrize(
    ("inject_fault", "trust", "expected_views"),
    [
        (faults.ignore_colluders, "dropouts = 1", ["distributed"]),
        (faults.ignore_dropouts, "dropouts = 1", ["distributed"]),
        (faults.skip_enclave_noise, LAYERED, ["layered"]),
        (faults.shrink_fallback_noise, LAYERED, ["enclave broken"]),
    ],
    ids=get_test_id,
)
def test_fault_is_detected_in_trust_model(run_audit, monkeypatch, inject_fault, trust, expected_views):
    inject_fault(monkeypatch)
    monkeypatch.setattr(attacks, "MAX_DRAWS", 1_500_000)
    report = run_audit(extra=COUNT_RELEASE, budget="epsilon = 1", sites=4, trust=trust)
    assert [verdict.view for verdict in report.verdicts if verdict.faults] == expected_views


def test_missing_contribution_bound_is_detected(run_audit, monkeypatch):
    faults.skip_contribution_bound(monkeypatch)
    report = run_audit(extra=COUNT_RELEASE, unit='{ column = "id", max_rows = 2 }')
    assert "54 times its planned sensitivity" in get_violations(report)["n"]  # The canary has 108 rows.


def test_faults_in_quantile_and_partition_selection_are_detected(run_audit, monkeypatch):
    faults.shrink_quantile_scale(monkeypatch)
    faults.lower_selection_threshold(monkeypatch)
    monkeypatch.setattr(attacks, "QUANTILE_TRIALS", 2500)
    release = '[releases.m]\nsql = "SELECT MEDIAN(age) FROM data GROUP BY city"\nepsilon = 3\ndelta = 1e-7'
    report = run_audit(extra=release, columns='age = { min = 0, max = 99 }\ncity = { type = "text" }')
    text = get_violations(report)["m"]
    assert "Quantile selection" in text
    assert "Groups of one person" in text


JOINT_RELEASES = "".join(
    f'[releases.r{index}]\nsql = "SELECT SUM(age) FROM data"\nweight = {weight}\n'
    for index, weight in enumerate([30, 1])
)


@pytest.mark.parametrize("budget", ["epsilon = 1\ndelta = 1e-6", "epsilon = 1", "rho = 0.02\ndelta = 1e-6"])
def test_joint_plan_passes_with_its_noise_near_the_charge(run_audit, monkeypatch, budget):
    monkeypatch.setattr(attacks, "MAX_TRIALS", 10_000)
    report = run_audit(budget=budget, extra=JOINT_RELEASES, sites=3, trust=LAYERED)
    joint_verdicts = [verdict for verdict in report.verdicts if verdict.release == JOINT_PLAN_NAME]
    assert report.passed
    assert [verdict.view for verdict in joint_verdicts] == ["layered", "enclave broken"]
    assert joint_verdicts[1].noise_epsilon > 0.75 * joint_verdicts[1].epsilon


def test_shares_that_exceed_their_joint_charge_are_detected(run_audit, monkeypatch):
    """Each release is within its own claim, so only the audit of the joint plan can fail."""
    faults.wrap_function(
        monkeypatch,
        JointAccount,
        "admits",
        lambda admits, account, shares, scale=1: admits(account, shares, scale * 0.7),
    )
    monkeypatch.setattr(attacks, "MAX_TRIALS", 10_000)
    releases = JOINT_RELEASES.replace("weight = 30", "weight = 1")
    report = run_audit(budget="epsilon = 1\ndelta = 1e-6", extra=releases)
    assert list(get_violations(report)) == [JOINT_PLAN_NAME]
    assert "violations in the joint plan" in report.summary
