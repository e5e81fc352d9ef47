"""Counts of privacy units, and partition selection."""

import math
import types
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy import stats

from tests.aggregates import oracle
from tests.aggregates.strategies import (
    COLUMN_TYPES,
    ID_COLUMN,
    PERSON_ROWS,
    ROWS_BY_UNIT,
    UNIT_ID,
    X_COLUMN,
    X,
    any_limit,
    any_where,
    generate_expressions,
)
from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.privacy_units import (
    ContributionHistogram,
    DistinctUnitCount,
    PartitionSelection,
    compute_selection_threshold,
    select_partitions,
)
from veilsum.config.schema import DataSource
from veilsum.data.loader import load_dataset
from veilsum.noise import Laplace
from veilsum.sql.builder import normalize_scalar
from veilsum.sql.expressions import Expr

any_key = st.sampled_from(list(COLUMN_TYPES.values())).flatmap(
    lambda key_type: generate_expressions(key_type, 1)
)


def count_units_by_key(table, aggregate):
    keys, counts = table.count_units_by_key(aggregate)
    assert keys == sorted(set(keys))
    return Counter(dict(zip(keys, counts.tolist(), strict=True)))


def list_normalized_keys(aggregate, rows):
    return {normalize_scalar(key) for key in oracle.list_unit_keys(aggregate, rows)}


@settings(max_examples=30)
@given(any_key, any_limit, any_where)
def test_unit_counts_towards_up_to_max_groups_keys(full_tables, unit_tables, key, max_groups, where):
    aggregate = PartitionSelection(
        key, 1e-6, 10, max_contribution=3, privacy_unit_id=UNIT_ID, max_groups=max_groups, where=where
    )
    contributions = [count_units_by_key(table, aggregate) for table in unit_tables]
    for unit_rows, contribution in zip(ROWS_BY_UNIT, contributions, strict=True):
        unit_keys = list_normalized_keys(aggregate, unit_rows)
        assert set(contribution) <= unit_keys
        assert list(contribution.values()) == [3] * min(max_groups, len(unit_keys))

    row_level_aggregate = replace(aggregate, privacy_unit_id=None, max_groups=1)
    row_level_counts = Counter()
    for row in PERSON_ROWS:
        row_level_counts.update(dict.fromkeys(list_normalized_keys(aggregate, [row]), 3))
    for table in full_tables:
        assert count_units_by_key(table, aggregate) == sum(contributions, Counter())
        assert count_units_by_key(table, row_level_aggregate) == row_level_counts


@settings(max_examples=30)
@given(
    st.sampled_from(["rows", "values", "total"]),
    st.sets(st.sampled_from([0, 1, 2, 3, 5.5, 9, 11, 40, 100, 1e3])),
    generate_expressions("number", 1),
    st.sampled_from([(0, 100, 1), (-1, 5.5, 0.25), (5, 6, 0.1)]),
    any_where,
)
def test_contribution_histogram_matches_oracle(full_tables, statistic, edges, value, quantization, where):
    low, high, resolution = quantization
    aggregate = ContributionHistogram(
        UNIT_ID, statistic, tuple(sorted(edges)), 3, value, low, high, resolution, where
    )
    expected = oracle.compute_contribution_histogram(aggregate, PERSON_ROWS)
    for table in full_tables:
        assert table.compute_sums(aggregate).tolist() == expected


def test_negative_zero_key_is_released_as_positive_zero():
    table = load_dataset(DataSource(None, (X_COLUMN, ID_COLUMN)), {"id": [1, 2], "x": [-0.0, -0.0]})
    aggregate = PartitionSelection(X, 0.1, 1, max_contribution=1, privacy_unit_id=UNIT_ID)
    (key,), counts = table.count_units_by_key(aggregate)
    assert math.copysign(1, key) == 1
    assert counts.tolist() == [2]


def test_filter_that_matches_no_row_gives_zero_counts(full_tables):
    options = {
        "max_contribution": 1,
        "privacy_unit_id": UNIT_ID,
        "where": Expr("literal", "bool", value=False),
    }
    assert full_tables[0].compute_sums(DistinctUnitCount(**options)).tolist() == [0]
    keys, _ = full_tables[0].count_units_by_key(PartitionSelection(X, 0.1, 1, **options))
    assert keys == []


@pytest.mark.parametrize("max_groups", [1, 4, 1000])
@pytest.mark.parametrize("delta", [0.1, 1e-7, 1e-100])
@pytest.mark.parametrize(
    ("max_contribution", "epsilon"),
    [(1, 0.01), (1, 3), (QUANTIZATION_LEVELS, 0.01), (QUANTIZATION_LEVELS, 1), (QUANTIZATION_LEVELS, 10**9)],
)
def test_threshold_satisfies_delta_and_is_within_two_steps_of_minimal(
    max_contribution, epsilon, delta, max_groups
):
    noise = Laplace(Fraction(max_contribution * max_groups) / Fraction(str(epsilon)))
    aggregate = PartitionSelection(X, delta, 9, max_contribution=max_contribution, max_groups=max_groups)
    margin = compute_selection_threshold(aggregate, noise) - max_contribution
    rate = 1 / float(noise.scale)

    def compute_log_tail(start):
        """Return log P(noise ≥ start) as a geometric series. SciPy's tail is 1 − cdf, which rounds to 0."""
        return stats.dlaplace.logpmf(0, rate) - rate * start - math.log(-math.expm1(-rate))

    assert (
        compute_log_tail(margin)
        <= math.log(delta / max_groups)
        < compute_log_tail(margin - 3 - margin * 2e-12)
    )


def test_keys_are_selected_with_the_laplace_tail_probability():
    key_count = 100_000
    aggregate = PartitionSelection(X, 1e-3, 10**6, max_contribution=1)
    noise = Laplace(Fraction(2))
    threshold = compute_selection_threshold(aggregate, noise)
    result = select_partitions(aggregate, noise, list(range(key_count)), np.full(key_count, threshold - 2))
    low, high = stats.binom(key_count, stats.dlaplace.sf(1, 0.5)).interval(1 - 1e-9)
    assert low <= len(result.keys) <= high
    assert result.values.min() == threshold


def test_largest_max_keys_are_returned_in_key_order():
    aggregate = PartitionSelection(X, 1e-9, 2, max_contribution=1)
    noise = Laplace(Fraction(1, 1000))
    result = select_partitions(aggregate, noise, list("abcde"), np.array([5, 70, 1, 90, 6]))
    assert result.keys == ("b", "d")
    assert result.values.tolist() == [70, 90]
    assert select_partitions(aggregate, noise, [], np.array([], np.int64)).keys == ()


def test_keys_beyond_max_keys_are_ranked_by_noisy_count():
    """Ranking by exact count would let one privacy unit determine which of two keys is released."""
    fixed_noise = types.SimpleNamespace(scale=Fraction(1), draw_samples=lambda _size: np.array([-5, 0, 5]))
    aggregate = PartitionSelection(X, 1e-3, 2, max_contribution=1)
    result = select_partitions(aggregate, fixed_noise, list("abc"), np.array([102, 101, 100]))
    assert result.keys == ("b", "c")
    assert result.values.tolist() == [101, 105]
