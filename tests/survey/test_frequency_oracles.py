"""The accuracy of estimated counts, and the matching of answers to a survey's values."""

import math
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from tests.studies import HUGE_EPSILON
from veilsum.errors import DataError, InputError
from veilsum.survey import Survey


def count_answers(values, answers):
    """Return the count of each value, from a survey with negligible noise."""
    survey = Survey(values, HUGE_EPSILON)
    return np.round(survey.estimate(survey.randomize(answers)).columns["count"]).tolist()


def compute_textbook_variance(method, value_count, epsilon):
    """Return the variance that one report adds to a count, for uniform answers (Wang, Blocki, Li and Jha 2017)."""
    odds_ratio = math.exp(epsilon)
    if method == "response":
        p = odds_ratio / (odds_ratio + value_count - 1)
        q = 1 / (odds_ratio + value_count - 1)
    else:
        p = 0.5
        q = 1 / (odds_ratio + 1)
    return q * (1 - q) / (p - q) ** 2 + (1 - p - q) / (p - q) / value_count


@pytest.mark.parametrize(
    ("method", "value_count", "epsilon"),
    [
        ("response", 1000, 1),
        ("response", 300, 6),
        ("unary", 61, 1),
        ("hadamard", 1024, 1),
        ("hadamard", 700, 2.7),
    ],
)
def test_error_is_within_5_percent_of_theory_and_intervals_cover(method, value_count, epsilon):
    survey = Survey(range(value_count), epsilon, method=method)
    true_count = 40
    answers = np.arange(value_count).repeat(true_count)
    trials = [survey.estimate(survey.randomize(answers)).columns for _ in range(12_000 // value_count)]
    counts, low, high = (
        np.ravel([columns[name] for columns in trials]) for name in ("count", "count_low", "count_high")
    )
    expected_rmse = math.sqrt(answers.size * compute_textbook_variance(method, value_count, epsilon))
    assert np.sqrt(np.mean((counts - true_count) ** 2)) == pytest.approx(expected_rmse, rel=0.05)
    assert abs(counts.mean() - true_count) < 0.06 * expected_rmse
    # The continuity correction widens the intervals: with 1,000 values their coverage is 0.971 ± 0.0015.
    assert 0.935 < np.mean((low <= true_count) & (true_count <= high)) < 0.981


@pytest.mark.parametrize("method", ["response", "unary", "hadamard"])
@pytest.mark.parametrize("value_count", [2, 9, 128, 255, 256, 257])
def test_each_answer_is_counted_under_its_own_value(method, value_count):
    survey = Survey(range(value_count), 3, method=method)
    answers = np.repeat([0, value_count - 1], [9000, 3000])
    columns = survey.estimate(survey.randomize(answers)).columns
    half_widths = np.subtract(columns["count_high"], columns["count"])
    assert (abs(columns["count"] - np.bincount(answers)) < 3.5 * half_widths).all()


@pytest.mark.parametrize(
    ("value_count", "epsilon", "expected_method"),
    [
        (2, 1, "response"),
        (4, 1, "response"),
        (16, 1, "unary"),
        (16, 4, "response"),
        (1024, 1, "hadamard"),
        (1024, 8, "response"),
    ],
)
def test_default_method_has_lowest_error(value_count, epsilon, expected_method):
    assert Survey(range(value_count), epsilon).config.description.method == expected_method


def test_million_answers_use_little_memory():
    survey = Survey(values=range(1024), epsilon=1.0)
    answers = np.arange(10**6) % 1024
    tracemalloc.start()
    reports = survey.randomize(answers)
    rows = survey.estimate(reports).rows
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 30e6
    assert len(bytes(reports)) == 20 + 12 * 10**6
    assert list(rows[0]) == ["value", "count", "count_low", "count_high"]
    assert [row["value"] for row in rows] == list(range(1024))


def test_consistent_counts_form_histogram_with_lower_error():
    survey = Survey(range(200), 1)
    answers = stats.geom.rvs(0.3, size=5000).clip(0, 199)
    reports = survey.randomize(answers)
    unbiased = survey.estimate(reports)
    consistent = survey.estimate(reports, consistent=True)
    assert sum(consistent.columns["count"]) == 5000
    assert {type(cell) for row in consistent.rows for cell in row.values()} == {int}
    assert "below 0" in repr(unbiased)
    assert "below 0" not in repr(consistent)
    assert all(0 <= row["count_low"] <= row["count"] <= row["count_high"] <= 5000 for row in consistent.rows)
    true_counts = np.bincount(answers, minlength=200)
    unbiased_error = np.linalg.norm(unbiased.columns["count"] - true_counts)
    assert np.linalg.norm(consistent.columns["count"] - true_counts) < 0.8 * unbiased_error


@pytest.mark.parametrize(
    "to_column",
    [list, tuple, iter, np.array, pd.Series, pl.Series],
    ids=lambda to_column: to_column.__module__ + to_column.__name__,
)
def test_any_column_type_is_accepted(to_column):
    assert count_answers(["Red", "green"], to_column([" RED", "green", "red"])) == [2, 1]
    assert count_answers(range(-1, 2), to_column([1, -1, 1])) == [1, 0, 2]
    assert count_answers([5, 300], to_column([300.0, 300.0])) == [0, 2]
    assert count_answers([False, True], to_column(["TRUE", "0", "1.0"])) == [1, 2]


@pytest.mark.parametrize(
    ("values", "answers"),
    [
        ([0.1, 0.2], np.float32([0.2])),
        ([0.1, 0.2], [np.float32(0.2)]),
        (np.float32([0.1, 0.2]), [0.2]),
        ([1, 2**30], np.float32([2**30])),
        ([0.1, 0.2], [Decimal("0.20")]),
        (["1", "2"], [2.0]),
        (["false", "true"], [True]),
        ([False, True], [" Yes"]),
        (["tea", "caf\u00e9"], ["CAFE\u0301"]),
        ([1, 2], [np.array(2)]),
        (["a", "b"], pd.DataFrame({"x": ["b"]})),
    ],
)
def test_equivalent_spellings_match_value(values, answers):
    assert count_answers(values, answers) == [0, 1]


@pytest.mark.parametrize("undeclared", [999, 16, -1, 2**70, 1.5, math.nan, None, "x", "no"], ids=repr)
def test_undeclared_answer_is_rejected_or_counted_as_other(undeclared):
    with pytest.raises(DataError, match="Answer 2 "):
        Survey(range(16), 1).randomize([3, undeclared])
    survey = Survey(range(16), HUGE_EPSILON, other=True)
    other_row = survey.estimate(survey.randomize([3, undeclared])).rows[-1]
    assert (other_row["value"], round(other_row["count"])) == (None, 1)


@pytest.mark.parametrize(
    "answers", ["ab", 1, None, np.array(1), [[0, 1]], np.zeros((2, 2), int), {0: 1}], ids=repr
)
def test_answers_must_be_one_column(answers):
    with pytest.raises(InputError):
        Survey(range(2), 1).randomize(answers)


def test_rendered_estimate_marks_noise_and_escapes_text():
    survey = Survey(["common", "\x1b[2J<b>", *range(40)], 2)
    estimate = survey.estimate(survey.randomize(["common"] * 2000))
    assert 0 not in estimate.mostly_noise["count"]
    assert "mostly noise" in repr(estimate)
    assert "22 more rows" in repr(estimate)
    assert "\x1b" not in repr(estimate)
    assert "&lt;b&gt;" in estimate._repr_html_()
    frame = estimate.to_pandas()
    assert frame.shape == (42, 5)
    assert frame.index[frame["count_mostly_noise"]].tolist() == estimate.mostly_noise["count"]


def test_estimate_supports_len_iteration_and_float():
    survey = Survey(["a", "b"], 1)
    counts = survey.estimate(survey.randomize(["a"]))
    assert len(counts) == 2
    assert [row["value"] for row in counts] == ["a", "b"]
    with pytest.raises(TypeError, match="single estimate"):
        float(counts)
    survey = Survey(bounds=(0, 100), epsilon=HUGE_EPSILON)
    assert float(survey.estimate(survey.randomize([40] * 100))) == pytest.approx(40, abs=0.5)
