"""The curator's partition selection, and the blending of groups."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from veilsum.errors import InputError
from veilsum.survey import Survey, blend, curate

VALUE_COUNT = 400
WEIGHTS = np.arange(VALUE_COUNT, 2 * VALUE_COUNT)
PROBABILITIES = WEIGHTS / WEIGHTS.sum()


def test_curator_discovers_common_answers_and_suppresses_rare_ones():
    unique_answers = [f"unique {index}" for index in range(500)]
    answers = ["Tea"] * 300 + [" tea"] * 300 + [7.0] * 200 + [None] * 200 + unique_answers
    estimate = curate(answers, 1, 1e-10)
    assert estimate.columns["value"] == ["tea", 7, None]
    assert estimate.columns["count"] == pytest.approx([600, 200, 700], abs=60)
    assert (estimate.epsilon, estimate.delta) == (1, 1e-10)
    assert curate(answers, 1, 1e-10, most=1).values == ["tea"]
    assert "More people" in curate(["unique"], 1, 1e-10).notes[0]


@pytest.mark.parametrize(
    "unusual_answer",
    [Decimal(1), 1 + 0j, np.timedelta64(1), Decimal("sNaN"), 10**400],
    ids=lambda answer: type(answer).__name__,
)
def test_answer_of_unusual_type_does_not_affect_other_answers(unusual_answer):
    answers = [unusual_answer] + [1] * 500
    for estimate in curate(answers, 60, 1e-9), curate(answers, 60, values=[1], other=True):
        assert estimate.values == [1]
        assert estimate.columns["count"][0] in (500, 501)


@pytest.mark.parametrize(
    "to_column",
    [pl.Series, lambda items: pl.DataFrame({"id": items}), lambda items: pd.Series(items, dtype="Int64")],
    ids=["polars", "frame", "pandas"],
)
def test_null_does_not_round_large_integer_answers(to_column):
    assert curate(to_column([2**60 + 1] * 50 + [None]), 60, 1e-9).values == [2**60 + 1]


def test_blank_answers_are_not_discovered():
    assert curate([" "] * 50 + ["a"] * 50, 60, 1e-9).values == ["a"]


def test_unique_answer_is_selected_with_probability_below_delta():
    selected_fraction = len(curate(range(100_000), 1, 0.1, most=100_000).values) / 100_000
    assert 0.01 < selected_fraction < 0.1 / (1 + np.exp(0.5))


def test_curator_noise_is_calibrated_to_sensitivity_two():
    estimate = curate(range(20_000), 0.5, 1e-6, values=range(20_000))
    assert np.var(estimate.columns["count"]) == pytest.approx(stats.dlaplace.var(0.25), rel=0.1)
    assert 0.935 < np.mean([row["count_low"] <= 1 <= row["count_high"] for row in estimate.rows]) < 0.975
    assert estimate.delta == 0


@pytest.mark.parametrize(
    "group_sizes", [(500, 40_000), (4000, 40_000), (20_000, 20_000), (2000, 10_000, 20_000)]
)
def test_blend_has_lower_error_than_each_group_and_intervals_cover(group_sizes):
    rng = np.random.default_rng()
    local = Survey(range(VALUE_COUNT), 4)
    shuffled = Survey(range(VALUE_COUNT), 4, delta=1e-6, devices=20_000)
    squared_errors = []
    is_covered = []
    for _ in range(15):
        groups = [rng.choice(VALUE_COUNT, size, p=PROBABILITIES) for size in group_sizes]
        true_counts = np.bincount(np.concatenate(groups), minlength=VALUE_COUNT)
        estimates = [
            curate(groups[0], 4, values=range(VALUE_COUNT)),
            local.estimate(local.randomize(groups[1])),
            *(shuffled.estimate(shuffled.shuffle(shuffled.randomize(group))) for group in groups[2:]),
        ]
        blended = blend(*estimates)
        scaled_counts = [
            np.array(estimate.columns["count"]) * sum(group_sizes) / estimate.reports
            for estimate in (blended, *estimates)
        ]
        squared_errors.append(np.mean((np.array(scaled_counts) - true_counts) ** 2, axis=1))
        is_covered.append(
            (blended.columns["count_low"] <= true_counts) & (true_counts <= blended.columns["count_high"])
        )
    blended_error, *group_errors = np.mean(squared_errors, axis=0)
    assert blended_error < min(group_errors)
    assert 0.92 < np.mean(is_covered) < 0.98


def test_discovered_values_can_be_surveyed_and_blended():
    answers = np.random.default_rng().permutation(
        ["tea"] * 6000 + ["coffee"] * 3000 + list(map(str, range(1000)))
    )
    curated = curate(answers[:1000], 1, 1e-10)
    survey = Survey(curated.values, 1, other=True)
    blended = blend(curated, survey.estimate(survey.randomize(answers[1000:])), consistent=True)
    assert blended.columns["value"] == ["tea", "coffee", None]
    assert blended.columns["count"] == pytest.approx([6000, 3000, 1000], abs=700)
    assert "Group 1, of 1,000" in blended.guarantee
    assert "groups are alike" in blended.notes[0]


def test_heterogeneous_groups_are_flagged_and_can_be_added():
    survey = Survey(["a", "b"], 1)
    curated = curate(["a"] * 2000, 1, values=["a", "b"])
    local = survey.estimate(survey.randomize(["b"] * 20_000))
    assert "differ" in blend(curated, local).notes[0]
    assert blend(curated, local, alike=False).columns["count"] == pytest.approx([2000, 20_000], abs=800)


def test_blend_rejects_invalid_estimates():
    estimate = curate([1], 1, values=[1, 2])
    reordered = curate([1], 1, values=[2, 1])
    for estimates in (), (estimate, reordered), (estimate, estimate), (estimate, None):
        with pytest.raises(InputError, match="blend"):
            blend(*estimates)


@pytest.mark.parametrize(
    ("answers", "options"),
    [([1], {}), ([], {"delta": 1e-6}), ([[1]], {"delta": 1e-6}), ([1], {"delta": 1e-6, "most": 0})],
)
def test_curate_rejects_invalid_arguments(answers, options):
    with pytest.raises(InputError):
        curate(answers, 1, **options)
