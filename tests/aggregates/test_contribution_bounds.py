"""Contribution bounds: each privacy unit's contribution is bounded, and independent of every other unit's rows.

The hash functions are fixed, so the statistical tests here give the same result on every run.
"""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.aggregates import oracle
from tests.aggregates.columns import make_column_reference, make_source_column
from tests.aggregates.strategies import (
    ID_COLUMN,
    ROWS_BY_UNIT,
    UNIT_ID,
    X_COLUMN,
    B,
    X,
    Y,
    any_grouped_sums,
    any_limit,
    any_where,
    generate_blocks,
    generate_groupings,
)
from veilsum.aggregates import contribution_bounds
from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.contribution_bounds import RowBound, SumBound
from veilsum.aggregates.grouped import BernsteinBlock, CountBlock, GroupedSums, SumBlock
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.privacy_units import DistinctUnitCount, PartitionSelection
from veilsum.config.schema import DataSource
from veilsum.data.loader import load_dataset
from veilsum.errors import QueryError

UNIT_COUNT = 6000
KEY_COUNT = 12
UNIT_IDS = {
    "consecutive": np.arange(UNIT_COUNT),
    "multiples": np.arange(UNIT_COUNT) * 1_000_000,
    "negative": -np.arange(UNIT_COUNT),
    "text": np.array([f"p{index}" for index in range(UNIT_COUNT)], object),
}
KEYS = {
    "integers": np.arange(float(KEY_COUNT)),
    "fractions": np.arange(KEY_COUNT) / 16,
    "tiny": np.arange(KEY_COUNT) * 1e-17,
    "huge": np.arange(KEY_COUNT) * 1e17,
    "text": np.array(list("abcdefghijkl"), object),
}


def load_table(unit_ids, values):
    return load_dataset(DataSource(None, (X_COLUMN, ID_COLUMN)), {"id": unit_ids, "x": values})


def compute_unit_contributions(aggregate, full_tables, unit_tables):
    """Return each unit's rows with its sums, after asserting that the sums are bounded and add up to the table's."""
    contributions = [table.compute_sums(aggregate) for table in unit_tables]
    for table in full_tables:
        np.testing.assert_array_equal(table.compute_sums(aggregate), sum(contributions))
    for contribution in contributions:
        assert np.abs(contribution).sum() <= aggregate.l1_sensitivity
        assert sum(element**2 for element in contribution.tolist()) <= aggregate.l2_sensitivity_squared
    return zip(ROWS_BY_UNIT, contributions, strict=True)


def assert_rounded_towards_zero(actual_sums, exact_sums, tolerance):
    for actual, exact in zip(actual_sums.tolist(), exact_sums, strict=True):
        assert actual * exact >= 0
        assert 0 <= abs(exact) - abs(actual) <= tolerance


@settings(max_examples=25)
@given(any_grouped_sums, any_limit)
def test_row_bound_weights_each_units_rows(full_tables, unit_tables, aggregate, max_rows):
    aggregate = replace(aggregate, contribution_bound=RowBound(UNIT_ID, max_rows))
    min_block_sensitivity = min(block.max_contribution for block in aggregate.blocks) * max_rows
    for unit_rows, sums in compute_unit_contributions(aggregate, full_tables, unit_tables):
        tolerance = 0
        if len(unit_rows) > max_rows:
            tolerance = max(1, min(len(unit_rows), min_block_sensitivity / 2**16))
        assert_rounded_towards_zero(sums, oracle.compute_bounded_sums(aggregate, unit_rows), tolerance)


@settings(max_examples=25)
@given(
    any_grouped_sums,
    generate_blocks().filter(lambda block: not isinstance(block, CountBlock)),
    st.sampled_from([0.3, 1, 4]),
)
def test_sum_bound_scales_each_units_sums(full_tables, unit_tables, aggregate, block, bound_in_rows):
    sum_block = SumBlock(block.value, block.low, block.high, block.scale_factor)
    bound = SumBound(UNIT_ID, int(sum_block.max_contribution * bound_in_rows))
    aggregate = replace(aggregate, blocks=(sum_block,), contribution_bound=bound)
    for unit_rows, sums in compute_unit_contributions(aggregate, full_tables, unit_tables):
        assert_rounded_towards_zero(sums, oracle.compute_bounded_sums(aggregate, unit_rows), 1)


@settings(max_examples=20)
@given(st.lists(generate_groupings(), max_size=2), any_limit, any_where)
def test_unit_counts_once_in_up_to_max_groups(full_tables, unit_tables, groupings, max_groups, where):
    aggregate = DistinctUnitCount(
        tuple(groupings), max_contribution=3, privacy_unit_id=UNIT_ID, max_groups=max_groups, where=where
    )
    for unit_rows, sums in compute_unit_contributions(aggregate, full_tables, unit_tables):
        unit_groups = {
            oracle.compute_flat_index(groupings, row) for row in oracle.filter_rows(where, unit_rows)
        }
        assert set(np.flatnonzero(sums)) <= unit_groups
        assert sums[sums != 0].tolist() == [3] * min(max_groups, len(unit_groups))


@settings(max_examples=15)
@given(any_limit, any_where)
def test_matrix_keeps_up_to_max_rows_of_each_unit(full_tables, unit_tables, max_rows, where):
    def count_rows(table, contribution_bound):
        return Counter(map(repr, table.fetch_matrix([X, Y, B], where, contribution_bound).tolist()))

    bound = RowBound(UNIT_ID, max_rows)
    samples = [count_rows(table, bound) for table in unit_tables]
    for unit_rows, table, sample in zip(ROWS_BY_UNIT, unit_tables, samples, strict=True):
        assert sample <= count_rows(table, None)
        assert sample.total() == min(max_rows, len(oracle.filter_rows(where, unit_rows)))
    assert count_rows(full_tables[0], bound) == sum(samples, Counter())


def test_large_unit_loses_at_most_one_step_to_rounding():
    row_counts = [2047, 2048, 2049, 100_003]
    values = (0.1, 0.2, 0.3, 0.4)
    table = load_table(np.repeat(range(4), row_counts), np.repeat(values, row_counts))
    aggregate = GroupedSums(
        (CountBlock(QUANTIZATION_LEVELS),), (Grouping(X, values),), contribution_bound=RowBound(UNIT_ID, 8)
    )
    rounding_losses = 8 * QUANTIZATION_LEVELS - table.compute_sums(aggregate)[:4]
    assert (rounding_losses >= 0).all()
    assert (rounding_losses <= [2047, 2048, 1, 1]).all()


def test_values_that_cancel_in_one_group_do_not_count_against_sum_bound():
    aggregate = GroupedSums((SumBlock(X, -10, 10, 1),), contribution_bound=SumBound(UNIT_ID, 5))
    assert load_table([1, 1, 2, 2], [10, -7, 10, 10]).compute_sums(aggregate).tolist() == [3 + 5]


@pytest.mark.parametrize(
    ("block_type", "bound", "message"),
    [
        (SumBlock, RowBound(UNIT_ID, 2**27), "Lower max_rows or max_total"),
        (SumBlock, SumBound(UNIT_ID, 2**51), "Lower max_rows or max_total"),
        (BernsteinBlock, SumBound(UNIT_ID, 9), "one SUM"),
    ],
)
def test_overflowing_or_inapplicable_bound_is_rejected(full_tables, block_type, bound, message):
    aggregate = GroupedSums((block_type(X, 0, 1, QUANTIZATION_LEVELS),), contribution_bound=bound)
    with pytest.raises(QueryError, match=message):
        full_tables[0].compute_sums(aggregate)


def load_cross_product(unit_ids, keys):
    """Return a table in which each of `unit_ids` has a row for each of `keys`, and a reference to its key column."""
    key_type = "text" if keys.dtype == object else "number"
    frame = {"id": np.repeat(unit_ids, len(keys)), "k": np.tile(keys, len(unit_ids))}
    table = load_dataset(DataSource(None, (make_source_column("k", key_type), ID_COLUMN)), frame)
    return table, make_column_reference("k", key_type)


def count_sampled_keys(unit_ids, keys, max_groups):
    table, key = load_cross_product(unit_ids, keys)
    aggregate = PartitionSelection(
        key, 0.1, 100, max_contribution=1, privacy_unit_id=UNIT_ID, max_groups=max_groups
    )
    sampled_keys, counts = table.count_units_by_key(aggregate)
    return dict(zip(sampled_keys, counts.tolist(), strict=True))


def assert_uniform(counts, sample_size):
    """Assert that each key's count is within five standard deviations of its binomial mean."""
    assert len(counts) == KEY_COUNT
    probability = sample_size / KEY_COUNT
    stddev = (UNIT_COUNT * probability * (1 - probability)) ** 0.5
    assert np.abs(np.array(counts) - UNIT_COUNT * probability).max() < 5 * stddev


@pytest.mark.parametrize("max_groups", [1, 3])
@pytest.mark.parametrize(
    ("id_format", "key_format"),
    [
        *((id_format, "integers") for id_format in UNIT_IDS),
        *(("multiples", key_format) for key_format in KEYS if key_format != "integers"),
    ],
)
def test_keys_are_sampled_uniformly(id_format, key_format, max_groups):
    counts = count_sampled_keys(UNIT_IDS[id_format], KEYS[key_format], max_groups)
    assert_uniform(list(counts.values()), max_groups)


def test_repeating_a_key_does_not_change_the_sample():
    unit_ids = UNIT_IDS["consecutive"]
    repeated_keys = np.append(KEYS["integers"], [0] * 9)
    assert count_sampled_keys(unit_ids, repeated_keys, 3) == count_sampled_keys(unit_ids, KEYS["integers"], 3)


def test_sample_is_identical_for_integer_and_text_ids():
    integer_ids = np.array([*range(-50, 50), 2**31 - 2, 10**18 - 1, 10**18, 2**63 - 1, -(2**63)])
    text_ids = integer_ids.astype(str).astype(object)
    keys = KEYS["integers"]
    assert count_sampled_keys(integer_ids, keys, 3) == count_sampled_keys(text_ids, keys, 3)


@pytest.mark.parametrize("max_rows", [1, 5])
@pytest.mark.parametrize("id_format", UNIT_IDS)
def test_rows_are_sampled_uniformly(id_format, max_rows):
    table, key = load_cross_product(UNIT_IDS[id_format], KEYS["integers"])
    sampled_keys = table.fetch_matrix([key], contribution_bound=RowBound(UNIT_ID, max_rows))[:, 0]
    assert_uniform(np.bincount(sampled_keys.astype(int)), max_rows)


@pytest.fixture(scope="module")
def large_frame():
    """Enough rows that the engine uses several threads and a perfect hash table."""
    rng = np.random.default_rng(0)
    return {"id": rng.integers(30_000, size=400_000), "x": rng.zipf(1.5, 400_000) % 40}


def test_sampling_by_lag_equals_sampling_by_rank(large_frame, monkeypatch):
    unit_ids = large_frame["id"]
    keys = large_frame["x"]
    aggregate = PartitionSelection(X, 0.1, 99, max_contribution=1, privacy_unit_id=UNIT_ID, max_groups=5)
    _, counts_by_lag = load_table(unit_ids, keys).count_units_by_key(aggregate)
    keys_per_unit = np.bincount(np.unique(unit_ids * 40 + keys) // 40)
    assert counts_by_lag.sum() == np.minimum(keys_per_unit, 5).sum()

    monkeypatch.setattr(contribution_bounds, "_select_by_lag", contribution_bounds._select_by_rank)
    _, counts_by_rank = load_table(unit_ids, keys).count_units_by_key(aggregate)
    np.testing.assert_array_equal(counts_by_lag, counts_by_rank)


def test_row_bound_is_exact_for_consecutive_ids(large_frame):
    table = load_table(large_frame["id"], large_frame["x"])
    row_counts = np.bincount(large_frame["id"])
    expected = (row_counts * (2**24 * 8 // np.maximum(row_counts, 8))).sum()
    aggregate = GroupedSums((CountBlock(2**24),), contribution_bound=RowBound(UNIT_ID, 8))
    assert table.compute_sums(aggregate).tolist() == [expected]
