"""Combining counts, against weighted least squares and against the true counts of simulated releases."""

import numpy as np
import pytest
from pytest import approx

from veilsum.report.combination import TOTAL, Measurement, ReleaseCounts, combine_counts
from veilsum.results.counts import fit_to_margins, fit_to_totals

LEVELS = {"arm": ["n", "y"], "sex": ["f", "m"]}
TRUE_COUNTS = np.array([[2975, 3430], [3074, 3333]])


def build_cell(**conditions):
    return frozenset(conditions.items())


def build_sizes(sizes, variance, is_complete=True):
    cells = {build_cell(arm=arm): Measurement(size, variance) for arm, size in zip("ny", sizes, strict=True)}
    return ReleaseCounts([("arm",)], cells, is_complete)


def build_table(counts, variance):
    cells = {
        build_cell(arm=arm, sex=sex): Measurement(counts[row, column], variance)
        for row, arm in enumerate("ny")
        for column, sex in enumerate("fm")
    }
    return ReleaseCounts([("arm", "sex")], cells, True)


def test_sizes_and_total_match_weighted_least_squares():
    total = ReleaseCounts([()], {TOTAL: Measurement(12_760, 100)}, True)
    ((indices, cells),) = combine_counts(
        [build_sizes([6380, 6440], 400), build_sizes([6420, 6390], 900), total], LEVELS
    )
    design = np.array([[1, 0], [0, 1], [1, 0], [0, 1], [1, 1]])
    weights = np.array([400, 400, 900, 900, 100]) ** -0.5
    observed = np.array([6380, 6440, 6420, 6390, 12_760])
    expected = np.linalg.lstsq(design * weights[:, None], observed * weights)[0]
    assert indices == [0, 1, 2]
    assert [cells[build_cell(arm=arm)].value for arm in "ny"] == approx(expected, abs=1)
    assert cells[TOTAL].value == approx(expected.sum(), abs=0.5)


def test_combined_counts_add_up_cover_and_beat_each_release():
    rng = np.random.default_rng(0)
    sizes = TRUE_COUNTS.sum(axis=1)
    estimates = []
    for _ in range(150):
        releases = [
            build_table(rng.normal(TRUE_COUNTS, 20), 400),
            build_sizes(rng.normal(sizes, 30), 900),
            build_sizes(rng.normal(sizes, 30), 900),
        ]
        cells = combine_counts(releases, LEVELS)[0].cells
        for arm in "ny":
            assert (
                sum(cells[build_cell(arm=arm, sex=sex)].value for sex in "fm")
                == cells[build_cell(arm=arm)].value
            )
        for sex in "fm":
            assert (
                sum(cells[build_cell(arm=arm, sex=sex)].value for arm in "ny")
                == cells[build_cell(sex=sex)].value
            )
        assert sum(cells[build_cell(arm=arm)].value for arm in "ny") == cells[TOTAL].value
        estimates.append(cells[build_cell(arm="n")][:3])
    value, low, high = np.array(estimates).T
    assert np.sqrt(np.mean((value - sizes[0]) ** 2)) == approx((1 / 800 + 2 / 900) ** -0.5, rel=0.15)
    assert 0.91 < np.mean((low <= sizes[0]) & (sizes[0] <= high)) < 0.99


@pytest.mark.parametrize(("shortfall", "expected_clusters"), [(0, [[0, 1]]), (300, [[1], [0]])])
def test_release_that_leaves_out_many_rows_is_kept_apart(shortfall, expected_clusters):
    releases = [build_sizes([6400 - shortfall] * 2, 400, is_complete=False), build_sizes([6400, 6400], 400)]
    assert [cluster.release_indices for cluster in combine_counts(releases, LEVELS)] == expected_clusters


def test_upper_limit_does_not_rely_on_release_that_may_leave_out_rows():
    releases = [build_sizes([6370, 6370], 100, is_complete=False), build_sizes([6400, 6400], 400)]
    (combined,) = combine_counts(releases, LEVELS)
    assert combined.cells[build_cell(arm="n")][:3] == (6376, 6358, 6439)


def test_parts_that_fall_short_of_their_total_are_not_inflated():
    parts = build_table(TRUE_COUNTS - 400, 100)
    sizes = build_sizes(TRUE_COUNTS.sum(axis=1), 100)
    release = parts._replace(cells=parts.cells | sizes.cells)
    (combined,) = combine_counts([release, sizes], LEVELS)
    assert combined.cells[build_cell(arm="n", sex="f")].value == TRUE_COUNTS[0, 0] - 400


def test_counts_move_in_proportion_to_variance_and_stay_non_negative():
    fitted = fit_to_totals(np.array([[10.0, 20, -5]]), np.array([22.0]), np.array([[1.0, 3, 1]]))
    assert fitted.tolist() == [[8, 14, 0]]


def test_fitted_table_has_both_margins():
    rng = np.random.default_rng(1)
    for _ in range(50):
        table = rng.poisson(rng.choice([0.3, 50]), rng.integers(1, 6, 2)).astype(float)
        variances = rng.choice([1e-6, 100, 1e12], table.shape)
        fitted = fit_to_margins(rng.normal(table, 10), variances, table.sum(axis=1), table.sum(axis=0))
        assert (fitted >= 0).all() and (fitted == fitted.round()).all()
        assert all((fitted.sum(axis) == table.sum(axis)).all() for axis in (0, 1))


def test_releases_with_equal_sizes_but_different_cells_are_kept_apart():
    updated_counts = TRUE_COUNTS + np.array([[300, -300], [0, 0]])
    releases = [build_table(TRUE_COUNTS, 100), build_table(updated_counts, 100)]
    assert [cluster.release_indices for cluster in combine_counts(releases, LEVELS)] == [[0], [1]]
