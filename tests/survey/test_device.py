"""A device's budget and memoized reports."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from veilsum.accounting import PrivacyCost
from veilsum.errors import BudgetExceeded, DataError, InputError, LedgerError
from veilsum.survey import Device, Key, Survey


def create_survey(name, epsilon=0.1):
    return Survey(["cat", "dog", "secret"], epsilon, name=name)


def test_repeated_survey_returns_stored_report_without_charge(tmp_path):
    path = tmp_path / "ledger"
    reports = [
        Device(path, 0.1).report(create_survey("pet"), answer) for answer in ("secret", "secret", "dog")
    ]
    assert len(set(reports)) == 1
    assert Device(path, 0.1).spent == PrivacyCost.from_amounts(0.1)
    assert create_survey("pet").estimate(reports).left_out == {"duplicate": 2}
    assert b"secret" not in path.read_bytes()


def test_budget_is_exact_and_cannot_be_raised(tmp_path):
    device = Device(tmp_path / "ledger", 1)
    for index in range(10):
        device.report(create_survey(f"q{index}"), "cat")
    assert device.remaining == PrivacyCost()
    for survey in create_survey("one more"), create_survey("q0", 0.05):
        with pytest.raises(BudgetExceeded):
            device.report(survey, "cat")
    with pytest.raises(LedgerError, match="grew"):
        Device(tmp_path / "ledger", 2).report(create_survey("one more"), "cat")


def test_rejected_report_is_not_charged(tmp_path):
    device = Device(tmp_path / "ledger", 100)
    with pytest.raises(DataError):
        device.report(create_survey("pet"), "fish", strict=True)
    with pytest.raises(InputError, match="name"):
        device.report(create_survey(""), "cat")
    with pytest.raises(InputError, match="dry run"):
        device.report(Survey(range(2), 1, name="a", delta=1e-6, devices=100), 0)
    assert device.spent == PrivacyCost()


@pytest.mark.parametrize(
    ("arguments", "valid_answer"),
    [({"values": ["a", "b"]}, "a"), ({"bounds": (0, 1)}, 1), ({"size": 2, "norm": 1}, [1, 0])],
)
@pytest.mark.parametrize("invalid_answer", ["fish", None, [1, 2, 3]], ids=repr)
def test_answer_outside_domain_still_produces_charged_report(
    tmp_path, arguments, valid_answer, invalid_answer
):
    device = Device(tmp_path / "ledger", 1)
    survey = Survey(epsilon=1, name="probe", **arguments)
    with pytest.warns(UserWarning, match="outside the domain"):
        report = device.report(survey, invalid_answer)
    assert len(report) == len(survey.randomize([valid_answer])[0])
    assert survey.estimate(report).reports == 1
    assert device.report(survey, valid_answer) == report
    assert device.spent == PrivacyCost.from_amounts(1)


def test_placeholder_answer_is_uniform():
    domain = Survey(range(4), 1).config.domain
    placeholders = [domain.create_placeholder() for _ in range(2000)]
    assert np.bincount(placeholders) == pytest.approx([500] * 4, abs=120)


@pytest.mark.parametrize("file_name", ["ledger", ":memory:"])
def test_ledger_persists_after_change_of_directory(tmp_path, monkeypatch, file_name):
    monkeypatch.chdir(tmp_path)
    device = Device(file_name, 0.1)
    report = device.report(create_survey("pet"), "cat")
    (tmp_path / "subdirectory").mkdir()
    monkeypatch.chdir("subdirectory")
    assert device.report(create_survey("pet"), "cat") == report
    with pytest.raises(BudgetExceeded):
        device.report(create_survey("another"), "cat")


def test_concurrent_requests_get_one_report(tmp_path):
    def create_report(_):
        return Device(tmp_path / "ledger", 1).report(create_survey("pet"), "cat")

    with ThreadPoolExecutor(4) as pool:
        reports = set(pool.map(create_report, range(8)))
    assert len(reports) == 1
    assert Device(tmp_path / "ledger", 1).spent == PrivacyCost.from_amounts(0.1)


def test_central_cost_is_charged_only_for_trusted_shuffler(tmp_path):
    shuffler = Key.generate().public
    analyser = Key.generate().public
    survey = Survey(range(2), 1, name="a", delta=1e-6, devices=5000, shuffler=shuffler, analyser=analyser)
    untrusting_device = Device(tmp_path / "a", 9, 1e-5, [analyser])
    trusting_device = Device(tmp_path / "b", 9, 1e-5, [shuffler])
    device_without_delta = Device(tmp_path / "c", 9, 0, [shuffler])
    for device in untrusting_device, trusting_device, device_without_delta:
        device.report(survey, 1)
    assert survey.local_epsilon > 4
    assert (
        untrusting_device.spent
        == device_without_delta.spent
        == PrivacyCost.from_amounts(survey.local_epsilon)
    )
    assert trusting_device.spent == PrivacyCost.from_amounts(1, 1e-6)
