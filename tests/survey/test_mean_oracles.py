"""The bias, variance and confidence intervals of estimated means."""

import math

import numpy as np
import pytest
from scipy import stats

from veilsum.errors import DataError
from veilsum.survey import Survey

REPORT_COUNT = 100_000
BATCH_SIZE = 100


def estimate_in_batches(survey, answer):
    reports = survey.randomize(np.array([answer]).repeat(REPORT_COUNT, axis=0))
    return [
        survey.estimate(reports[start : start + BATCH_SIZE]) for start in range(0, REPORT_COUNT, BATCH_SIZE)
    ]


def compute_hybrid_mechanism_variance(epsilon):
    """Return the worst-case variance of the continuous hybrid mechanism (Wang et al. 2019)."""
    odds_ratio = math.exp(epsilon)
    if epsilon <= 0.61:
        return ((odds_ratio + 1) / (odds_ratio - 1)) ** 2
    root = math.exp(epsilon / 2)
    return (root + 3) / (3 * root * (root - 1)) + (odds_ratio + 1) ** 2 / (root * (odds_ratio - 1) ** 2)


@pytest.mark.parametrize("epsilon", [0.3, 1, 4, 9])
@pytest.mark.parametrize("answer", [-1, 0.1, 0.77])
def test_scalar_estimate_is_unbiased_with_variance_of_hybrid_mechanism(epsilon, answer):
    randomizer = Survey(bounds=(-1, 1), epsilon=epsilon).config.randomizer
    payloads = randomizer.randomize(np.full((4 * REPORT_COUNT, 1), answer))[:, 0]
    estimate_by_byte = np.array([randomizer.sum_payloads(np.uint8([[byte]]))[0, 0] for byte in range(256)])
    estimates = estimate_by_byte[payloads]
    assert abs(estimates.mean() - answer) < 6 * math.sqrt(randomizer.max_variance / estimates.size)
    variance_standard_error = np.std((estimates - answer) ** 2) / math.sqrt(estimates.size)
    assert estimates.var() < randomizer.max_variance + 6 * variance_standard_error
    assert randomizer.max_variance <= 1.001 * compute_hybrid_mechanism_variance(epsilon)


@pytest.mark.parametrize(
    ("arguments", "answer", "expected_mean"),
    [
        ({"bounds": (20, 100), "epsilon": 1}, 45, [45]),
        ({"bounds": (20, 100), "epsilon": 1}, math.inf, [100]),
        ({"bounds": [(0, 1), (-5, 5), (0, 9)], "epsilon": 1}, [0.2, -7, 3], [0.2, -5, 3]),
        ({"bounds": [(0, 1), (-5, 5), (0, 9)], "epsilon": 6}, [0.2, 1, 3], [0.2, 1, 3]),
        ({"size": 2, "norm": 5, "epsilon": 1}, [30, -40], [3, -4]),
        ({"size": 3, "norm": 1, "epsilon": 4}, [0.1, 0, -0.5], [0.1, 0, -0.5]),
        ({"size": 3, "norm": 1, "epsilon": 1}, [0, 0, 0], [0, 0, 0]),
    ],
)
def test_means_are_unbiased_and_intervals_cover(arguments, answer, expected_mean):
    estimates = estimate_in_batches(Survey(**arguments), answer)
    means, low, high = (
        np.array([estimate.columns[name] for estimate in estimates])
        for name in ("mean", "mean_low", "mean_high")
    )
    standard_errors = means.std(axis=0) / math.sqrt(len(estimates))
    assert (abs(means.mean(axis=0) - expected_mean) < 6 * standard_errors).all()
    assert np.mean((low <= expected_mean) & (expected_mean <= high)) > 0.9
    assert ((high - low).mean(axis=0) < 2.5 * 3.92 * means.std(axis=0)).all()


@pytest.mark.parametrize("epsilon", [1, 4])
def test_vector_gain_is_close_to_gaussian_privunit(epsilon):
    dimension = 100
    excess_odds = math.expm1(epsilon)
    thresholds = np.linspace(0, 4, 400)
    gains = stats.norm.pdf(thresholds) * excess_odds / (1 + excess_odds * stats.norm.sf(thresholds))
    optimal_gain = gains.max() / math.sqrt(dimension)

    survey = Survey(size=dimension, norm=1, epsilon=epsilon)
    assert survey.config.randomizer.gain > 0.98 * optimal_gain
    answers = np.eye(dimension)[[0] * 4000]
    estimate = survey.estimate(survey.randomize(answers))
    assert not estimate.left_out
    assert abs(estimate.mean[0] - 1) < 6 / (optimal_gain * math.sqrt(dimension * len(answers)))


@pytest.mark.parametrize("arguments", [{"bounds": [(-1, 1)] * 4}, {"size": 4, "norm": 1}])
def test_consistent_means_lie_within_domain(arguments):
    survey = Survey(epsilon=0.01, **arguments)
    estimate = survey.estimate(survey.randomize(np.ones((3, 4))), consistent=True)
    assert all(-1 <= row["mean_low"] <= row["mean"] <= row["mean_high"] <= 1 for row in estimate.rows)
    assert estimate.mostly_noise == {"mean": [0, 1, 2, 3]}


@pytest.mark.parametrize("arguments", [{"bounds": [(0, 1)] * 2}, {"size": 2, "norm": 1}])
@pytest.mark.parametrize(
    "answers", [[[1, math.nan]], [[1, None]], [[1, "x"]], [1, 2], [[1, 2, 3]], [[1], [1, 2]]]
)
def test_missing_or_misshapen_answers_are_rejected(arguments, answers):
    with pytest.raises(DataError):
        Survey(epsilon=1, **arguments).randomize(answers)


@pytest.mark.parametrize("answers", [np.array(["NaT"], "M8[D]"), np.array([1j])], ids=["time", "complex"])
def test_non_real_dtypes_are_rejected(answers):
    with pytest.raises(DataError):
        Survey(bounds=(0, 1), epsilon=1).randomize(answers)


def test_logistic_regression_learns_from_one_gradient_for_each_device():
    rng = np.random.default_rng(0)
    true_weights = np.array([2, -1, 0.5, 0, 1])
    features = rng.normal(size=(60_000, 5))
    labels = rng.random(len(features)) < stats.logistic.cdf(features @ true_weights)
    survey = Survey(size=5, norm=1, epsilon=1)
    weights = np.zeros(5)
    for batch in np.array_split(np.arange(len(features)), 20):
        residuals = stats.logistic.cdf(features[batch] @ weights) - labels[batch]
        weights -= survey.estimate(survey.randomize(residuals[:, None] * features[batch])).mean
    optimal_accuracy = np.mean((features @ true_weights > 0) == labels)
    assert np.mean((features @ weights > 0) == labels) > optimal_accuracy - 0.04
