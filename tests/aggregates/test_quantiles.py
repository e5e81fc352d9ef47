"""Rank histograms against NumPy, and the exponential mechanism against probabilities computed by enumeration."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats

from tests.aggregates.columns import make_column_reference, make_source_column
from veilsum.aggregates import quantiles
from veilsum.aggregates.grouping import Grid, Grouping
from veilsum.aggregates.quantiles import ExponentialQuantiles, MultiplesHistogram, RankHistogram
from veilsum.config.schema import DataSource
from veilsum.data.loader import load_dataset
from veilsum.noise import Laplace, csprng, samplers
from veilsum.protocol.executor import AggregateEvaluator
from veilsum.sql.expressions import build_literal

GRID = Grid(make_column_reference("x"), -10, 10, 2)
BY_PARITY = (Grouping(make_column_reference("parity"), (0, 1)),)

MAX_POINT = 11
POINTS = [1, 3, 3, 3, 4, 7, 8, 8, 10]


def compute_row_counts(aggregate, values, parameters):
    """Return `aggregate`'s sums, in rows, for a table in which `values` alternate between two groups."""
    source = DataSource(None, (make_source_column("x"), make_source_column("parity")))
    table = load_dataset(source, {"x": values, "parity": [index % 2 for index in range(len(values))]})
    return AggregateEvaluator(table).compute_sums(aggregate, parameters) / aggregate.row_weight


def test_rank_histogram_matches_numpy_for_unsorted_edges():
    values = np.random.default_rng(0).integers(-30, 30, 300) / 2
    aggregate = RankHistogram(grid=GRID, groupings=BY_PARITY, edge_count=3)
    edges = np.array([[30, 4.5, 12], [math.inf, -7, 40], [math.nan, 1, 1]])
    points = (values.clip(-10, 10) + 10) * 2
    expected = [
        np.bincount(np.digitize(points[group::2], np.sort(edges[group])), minlength=4).tolist()
        for group in range(2)
    ]
    counts = compute_row_counts(aggregate, [*values, None, math.nan], edges.ravel())
    assert counts.reshape(3, 4).tolist() == [*expected, [0] * 4]


def test_multiples_histogram_counts_integers_separately():
    aggregate = MultiplesHistogram(grid=GRID, groupings=BY_PARITY, stride=2)
    counts = compute_row_counts(aggregate, [1, 2.5, 3, 4, 0.5, 99, None], np.empty(0))
    assert counts.tolist() == [2, 1, 2, 1, 0, 0]


def compute_probabilities(points, level, epsilon, shift=0.0, candidates=range(MAX_POINT + 1)):
    """Return the probability of each candidate, and then of abstaining."""
    points = np.clip(points, min(candidates), max(candidates))
    target = level * len(points) + shift
    distances = [
        max(np.sum(points < candidate) - target, target - np.sum(points <= candidate), 0)
        for candidate in candidates
    ]
    distances = np.append(distances, max(target, len(points) - target))
    weights = np.exp(-epsilon * distances / (2 * max(level, 1 - level)))
    weights[-1] *= quantiles.ABSTENTION_WEIGHT * len(candidates)
    return weights / weights.sum()


def sample_quantiles(points, levels, epsilon, trial_count, shifts=(0, 0), stride=1, limits=(0, MAX_POINT)):
    """Return selections shaped (trial, level, 2). Each trial is one group."""
    grid = Grid(build_literal(0.0), 0, MAX_POINT, 1)
    trials = Grouping(build_literal(0.0), tuple(range(trial_count - 1)))
    aggregate = ExponentialQuantiles(grid=grid, groupings=(trials,), levels=levels)
    occupied_points, row_counts = np.unique(np.array(points, np.int64), return_counts=True)
    indices = np.add.outer(grid.group_count * np.arange(trial_count), occupied_points).ravel()
    weights = np.tile(row_counts * aggregate.row_weight, trial_count)[:, None]
    parameters = np.concatenate(
        ([stride], np.tile(limits, trial_count), np.tile(shifts, trial_count * len(levels)))
    )
    noise = Laplace(aggregate.l1_sensitivity / Fraction(epsilon))
    samples = quantiles.select_quantiles(aggregate, noise, (indices, weights), parameters.astype(float))
    return samples.reshape(trial_count, len(levels), 2)


def matches_distribution(samples, probabilities, first_candidate=0):
    """Return whether every outcome's count passes a binomial test. NaN counts as the last outcome."""
    outcomes = np.nan_to_num(samples - first_candidate, nan=len(probabilities) - 1).astype(int)
    counts = np.bincount(outcomes, minlength=len(probabilities))
    lower_tails = stats.binom.cdf(counts, len(samples), probabilities)
    upper_tails = stats.binom.sf(counts - 1, len(samples), probabilities)
    return np.minimum(lower_tails, upper_tails).min() > 1e-9


@pytest.mark.parametrize(
    ("level", "epsilon", "shift"),
    [(0.5, 1, 0), (0.25, 1.5, 0.25), (1.0, 2, -0.5), (0.5, 1, 20), (0.5, 1, -20)],
)
def test_samples_match_the_distribution_for_epsilon_and_no_other(level, epsilon, shift):
    samples, duplicate_samples = sample_quantiles(POINTS, (level,), epsilon, 2500, (shift, shift))[:, 0].T
    assert np.array_equal(samples, duplicate_samples, equal_nan=True)
    assert matches_distribution(samples, compute_probabilities(POINTS, level, epsilon, shift))
    assert not matches_distribution(samples, compute_probabilities(POINTS, level, 2 * epsilon, shift))
    assert not matches_distribution(samples, compute_probabilities(POINTS, level, epsilon / 2, shift))


def test_distinct_targets_split_epsilon():
    levels = (0.25, 0.5)
    shifts = (-0.5, 0.5)
    all_samples = sample_quantiles(POINTS, levels, 4, 1500, shifts)
    for (level_index, level), (shift_index, shift) in itertools.product(enumerate(levels), enumerate(shifts)):
        samples = all_samples[:, level_index, shift_index]
        assert matches_distribution(samples, compute_probabilities(POINTS, level, 1, shift))
        assert not matches_distribution(samples, compute_probabilities(POINTS, level, 2, shift))


def test_float_margin_changes_no_probability(monkeypatch):
    """With a wide margin, many more proposals are rejected, and many are decided in exact arithmetic."""
    monkeypatch.setattr(samplers, "FLOAT_MARGIN", 0.03)
    samples = sample_quantiles(POINTS, (0.5,), 1, 2000)[:, 0, 0]
    assert matches_distribution(samples, compute_probabilities(POINTS, 0.5, 1))


@pytest.mark.parametrize("starts", [[0], [0, 2, 6], [0, 4, 5, 9]])
def test_segment_boundaries_change_no_probability(monkeypatch, starts):
    monkeypatch.setattr(quantiles, "_compute_segment_starts", lambda *_: np.array([*starts, MAX_POINT + 1]))
    samples = sample_quantiles(POINTS, (0.5,), 1, 2000)[:, 0, 0]
    assert matches_distribution(samples, compute_probabilities(POINTS, 0.5, 1))
    assert not matches_distribution(samples, compute_probabilities(POINTS, 0.5, 2))


@pytest.mark.parametrize("scale", [Fraction(1, 10**5), Fraction(7, 2), 2**24, 2**33, 2**70], ids=float)
@pytest.mark.parametrize("level", [Fraction(0), Fraction(1, 3), Fraction(1, 2), Fraction(1)], ids=float)
def test_rejection_rate_is_low_with_many_points(monkeypatch, scale, level):
    """Over 3/4 of proposals are accepted, so 50 samples need over 130 proposals with probability below 1e-9."""
    points = np.sort(np.random.default_rng(0).integers(10**7, size=100_000))
    candidates = quantiles.QuantileCandidates.from_weights(points, np.full(len(points), 2**24), 0, 10**7)
    proposal_counter = itertools.count(1)
    draw_uniform_below = csprng.draw_uniform_below

    def draw_counted(limits):
        assert next(proposal_counter) <= 130
        return draw_uniform_below(limits)

    monkeypatch.setattr(csprng, "draw_uniform_below", draw_counted)
    target = level * candidates.total_weight
    samples = [quantiles.sample_candidate(candidates, target, Fraction(scale)) for _ in range(50)]
    if scale <= 2**24:
        assert points.searchsorted(samples) == pytest.approx(float(level * len(points)), abs=40)


def test_candidates_respect_stride_and_limits():
    samples = sample_quantiles(POINTS, (0.5,), 1, 2000, stride=2, limits=(9, 2))[:, 0, 0]
    nearest_multiples = [(point + 1) // 2 for point in POINTS]
    expected = compute_probabilities(nearest_multiples, 0.5, 1, candidates=range(1, 5))
    assert matches_distribution(samples / 2, expected, first_candidate=1)


def test_empty_group_usually_abstains():
    assert matches_distribution(
        sample_quantiles([], (0.5,), 1, 1500)[:, 0, 0], compute_probabilities([], 0.5, 1)
    )


@pytest.mark.parametrize("level", [0, 0.1, 0.5, 0.75, 1])
def test_reference_probabilities_satisfy_epsilon(level):
    tables = [[], [5], POINTS, [0] * 9, [MAX_POINT] * 9, [0] * 20 + [MAX_POINT] * 20]
    privacy_losses = [
        np.log(
            compute_probabilities([*table, added], level, 1, shift)
            / compute_probabilities(table, level, 1, shift)
        )
        for table, added, shift in itertools.product(tables, range(MAX_POINT + 1), (0, 0.5, -3))
    ]
    assert 0.45 < np.abs(privacy_losses).max() <= 1 + 1e-9


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e308, -1.5, 0])
@pytest.mark.parametrize("epsilon", [1e-9, 1e12])
def test_invalid_parameters_give_a_candidate_or_abstain(value, epsilon):
    samples = sample_quantiles(
        POINTS, (0.5,), epsilon, 3, shifts=(value, 1), stride=value, limits=(value, MAX_POINT)
    )
    assert np.all(np.isnan(samples) | np.isin(samples, range(MAX_POINT + 1)))
