"""The encode, shuffle, analyze pipeline: encryption, batching, replay protection and the crowd threshold."""

import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from tests.studies import HUGE_EPSILON
from veilsum.accounting import shuffled_epsilon
from veilsum.errors import InputError, LedgerError
from veilsum.survey import Device, Key, Survey
from veilsum.survey.frequency_oracles import RandomizedResponse
from veilsum.survey.shuffler import sample_permutation

HEADER_BYTES = 20
DEFAULT_ARGUMENTS = {"values": range(4), "epsilon": HUGE_EPSILON, "delta": 1e-6, "devices": 20}


def create_survey(shuffler_key=None, *, encrypted=True, **arguments):
    """Return a shuffled survey with its shuffler's and its analyser's key. A dry run's keys are None."""
    arguments = DEFAULT_ARGUMENTS | arguments
    if not encrypted:
        return Survey(**arguments), None, None
    shuffler_key = shuffler_key or Key.generate()
    analyser_key = Key.generate()
    survey = Survey(shuffler=shuffler_key.public, analyser=analyser_key.public, **arguments)
    return survey, shuffler_key, analyser_key


def flip_last_bit(report):
    return report[:-1] + bytes([report[-1] ^ 1])


def test_encrypted_reports_are_counted_and_unlinkable():
    survey, shuffler_key, analyser_key = create_survey()
    reports = survey.randomize([0] * 15 + [3] * 10)
    batch = survey.shuffle(list(reports), shuffler_key)
    estimate = survey.estimate(bytes(batch), analyser_key)
    assert np.round(estimate.columns["count"]).tolist() == [15, 0, 0, 10]
    assert {len(report) for report in reports} == {HEADER_BYTES + 48 + 48 + 1}
    fragments = [report[start : start + 6] for report in batch for start in range(HEADER_BYTES, 63)]
    assert not any(fragment in bytes(reports) for fragment in fragments)


@pytest.mark.parametrize(("arguments", "answer"), [({"bounds": (0, 1)}, 1), ({"size": 2, "norm": 1}, [1, 0])])
def test_numbers_and_vectors_can_be_shuffled(arguments, answer):
    survey, shuffler_key, analyser_key = create_survey(values=None, **arguments)
    estimate = survey.estimate(survey.shuffle(survey.randomize([answer] * 20), shuffler_key), analyser_key)
    # Even at this ε, a device sends the nearest of a few random directions, which is occasionally far off.
    assert estimate.mean[0] == pytest.approx(1, abs=0.1)


def test_each_role_requires_its_own_key_and_stage():
    survey, shuffler_key, analyser_key = create_survey()
    reports = survey.randomize([0] * 20)
    for wrong_key in None, analyser_key:
        with pytest.raises(InputError, match="shuffler's key"):
            survey.shuffle(reports, wrong_key)
    with pytest.raises(InputError, match="analyser's key"):
        survey.estimate(survey.shuffle(reports, shuffler_key), shuffler_key)
    with pytest.raises(InputError, match="through shuffle first"):
        survey.estimate(reports, analyser_key)
    with pytest.raises(InputError, match="is local"):
        Survey(range(4), 1).shuffle(reports)


def test_duplicate_and_malformed_reports_do_not_fill_batch():
    survey, shuffler_key, analyser_key = create_survey()
    *early_reports, last_report = survey.randomize([1] * 20)
    other_survey = Survey(
        name="b", shuffler=shuffler_key.public, analyser=analyser_key.public, **DEFAULT_ARGUMENTS
    )
    header = last_report[:HEADER_BYTES]
    invalid_reports = [
        *early_reports[:5],
        header + other_survey.randomize([1])[0][HEADER_BYTES:],
        flip_last_bit(last_report),
        header + bytes(len(last_report) - HEADER_BYTES),
    ]
    with pytest.raises(InputError, match="19 valid reports"):
        survey.shuffle(early_reports + invalid_reports, shuffler_key)
    batch = survey.shuffle([*early_reports, *invalid_reports, last_report], shuffler_key)
    assert (len(batch), batch.left_out) == (20, {"malformed": 3, "duplicate": 5})
    estimate = survey.estimate([batch, batch[0], batch[1][:HEADER_BYTES] + b"\1" * 49], analyser_key)
    assert (estimate.reports, estimate.left_out) == (20, {"duplicate": 1, "malformed": 1})


def test_corrupted_ciphertext_does_not_displace_original():
    survey, shuffler_key, analyser_key = create_survey()
    batch = survey.shuffle(survey.randomize([1] * 20), shuffler_key)
    estimate = survey.estimate([flip_last_bit(batch[0]), *batch], analyser_key)
    assert (estimate.reports, estimate.left_out) == (20, {"malformed": 1})


@pytest.mark.parametrize(
    "arguments", [{"encrypted": False, "epsilon": 1}, {"crowd": 1}], ids=["dry run", "crowd"]
)
def test_visible_out_of_domain_payloads_do_not_fill_batch(monkeypatch, arguments):
    survey, shuffler_key, _ = create_survey(**arguments)
    valid_reports = survey.randomize([0] * 19)
    monkeypatch.setattr(
        RandomizedResponse, "randomize", lambda _, answers: np.full((answers.size, 1), 9, np.uint8)
    )
    with pytest.raises(InputError, match=r"19 valid reports.*5 out of domain"):
        survey.shuffle([valid_reports, survey.randomize([0] * 5)], shuffler_key)


@pytest.mark.parametrize("on_disk", [False, True])
def test_forwarded_report_is_dropped_from_later_batches(tmp_path, on_disk):
    survey, shuffler_key, _ = create_survey(Key.generate(tmp_path / "key" if on_disk else None))
    first_reports = survey.randomize([0] * 20)
    second_reports = survey.randomize([1] * 20)
    survey.shuffle(first_reports, shuffler_key)
    if on_disk:
        shuffler_key = Key.load(tmp_path / "key")
    with pytest.raises(InputError, match="has 1 valid reports"):
        survey.shuffle([first_reports, second_reports[0]], shuffler_key)
    batch = survey.shuffle([first_reports, second_reports], shuffler_key)
    assert (len(batch), batch.left_out) == (20, {"in an earlier batch": 20})


def test_key_file_round_trips_and_invalid_files_are_rejected(tmp_path):
    path = tmp_path / "key"
    key = Key.generate(path)
    assert Key.load(path).public == key.public
    with pytest.raises(InputError, match="never overwritten"):
        Key.generate(path)

    Device(tmp_path / "key.ledger", 1).report(Survey(range(2), 1, name="a"), 0)
    survey, _, _ = create_survey(key)
    with pytest.raises(LedgerError, match="not a shuffler's"):
        survey.shuffle(survey.randomize([0] * 20), key)

    path.write_text("invalid")
    with pytest.raises(InputError, match="not a survey key"):
        Key.load(path)
    path.chmod(0o644)
    with pytest.raises(InputError, match="chmod"):
        Key.load(path)


def test_permutations_are_uniform():
    counts = Counter(tuple(sample_permutation(4)) for _ in range(6000))
    observed = [counts[permutation] for permutation in itertools.permutations(range(4))]
    assert stats.chisquare(observed).pvalue > 1e-7


def test_batch_preserves_neither_order_nor_ids():
    survey = Survey(range(250), HUGE_EPSILON, delta=1e-6, devices=250)
    reports = survey.randomize(range(250))
    batch = survey.shuffle(reports)
    assert abs(np.corrcoef([report[-1] for report in batch], range(250))[0, 1]) < 0.35
    assert not {report[HEADER_BYTES:-1] for report in batch} & {report[HEADER_BYTES:-1] for report in reports}


@pytest.mark.parametrize("encrypted", [False, True])
def test_values_below_crowd_threshold_are_withheld_and_intervals_cover(encrypted):
    survey, shuffler_key, analyser_key = create_survey(encrypted=encrypted, crowd=50)
    true_counts = [100, 3, 1, 0]
    reports = survey.randomize(np.arange(4).repeat(true_counts))
    estimate = survey.estimate(survey.shuffle(reports, shuffler_key), analyser_key)
    assert estimate.reports == 104
    assert estimate.columns["count"] == pytest.approx([100, 4 / 3, 4 / 3, 4 / 3])
    for row, true_count in zip(estimate.rows, true_counts, strict=True):
        assert row["count_low"] <= true_count <= row["count_high"]
    assert "withheld 4" in estimate.notes[0]
    assert "from the shuffler" in estimate.guarantee


def test_crowd_threshold_has_laplace_noise():
    survey = Survey(range(2000), HUGE_EPSILON, delta=1e-6, devices=20, crowd=5)
    columns = survey.estimate(survey.shuffle(survey.randomize(np.arange(2000).repeat(5)))).columns
    withheld_fraction = np.mean(np.subtract(columns["count_high"], columns["count_low"]) > 2)
    assert withheld_fraction == pytest.approx(stats.dlaplace.cdf(-1, 0.5), abs=0.06)


@pytest.mark.parametrize(
    "arguments", [{"values": range(16)}, {"values": range(16), "method": "unary"}, {"bounds": (0, 1)}]
)
def test_local_epsilon_uses_amplification_bound_of_chosen_randomizer(arguments):
    survey = Survey(epsilon=0.5, delta=1e-6, devices=20_000, **arguments)
    value_count = 16 if survey.config.description.method == "response" else None
    assert 0.48 < shuffled_epsilon(survey.local_epsilon, 20_000, 1e-6, value_count) <= 0.501
    assert f"otherwise at ε = {survey.local_epsilon:g}." in survey.guarantee


def test_shuffling_million_reports_reduces_error_tenfold():
    answers = np.arange(10**6) % 16
    local = Survey(range(16), 1)
    shuffled = Survey(range(16), 1, delta=1e-6, devices=10**6)
    local_counts = local.estimate(local.randomize(answers)).columns["count"]
    shuffled_counts = shuffled.estimate(shuffled.shuffle(shuffled.randomize(answers))).columns["count"]
    local_error = np.linalg.norm(np.subtract(local_counts, 10**6 / 16))
    shuffled_error = np.linalg.norm(np.subtract(shuffled_counts, 10**6 / 16))
    assert local_error > 10 * shuffled_error
