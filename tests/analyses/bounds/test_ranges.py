"""Private estimates of clipping bounds."""

import itertools

import numpy as np
import pytest

import veilsum
from tests import studies

STANDARD_NORMAL = np.random.default_rng(0).normal(0, 1, 2000)
UNBOUNDED = 'x = { type = "number" }'
LOOSE_BOUNDS = "x = { min = 0, max = 1000 }"
DISTRIBUTIONS = {
    "normal": 165 + 8 * STANDARD_NORMAL,
    "centered": STANDARD_NORMAL,
    "negative": -np.exp(STANDARD_NORMAL),
    "tiny": 1e-12 * STANDARD_NORMAL,
    "timestamps": 1.7e9 + 1e5 * STANDARD_NORMAL,
    "counts": np.random.default_rng(0).poisson(4, 2000),
    "binary": (STANDARD_NORMAL > 1) * 1.0,
    "bimodal": np.where(STANDARD_NORMAL > 0, 1e6 + STANDARD_NORMAL, STANDARD_NORMAL),
}
release_names = map(str, itertools.count())


def load_study_with_values(directory, values, columns=UNBOUNDED, **options):
    return studies.load_study(directory, rows={"x": np.asarray(values).tolist()}, columns=columns, **options)


def find_range(study, **cost):
    finding = study.find("range", "x", name=next(release_names), **cost)
    return finding.rows[0]["min"], finding.rows[0]["max"], finding


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_range_without_noise_contains_all_values_and_is_tight(tmp_path, distribution):
    values = DISTRIBUTIONS[distribution]
    study = load_study_with_values(tmp_path, [*values, None])
    low, high, finding = find_range(study, epsilon=studies.HUGE_EPSILON)
    assert low <= values.min() <= values.max() <= high < low + 3 * np.ptp(values)
    assert (low >= 0, high <= 0) == (values.min() >= 0, values.max() <= 0)
    assert "under 0.01%" in finding.notes[0]
    mean = study.mean("x", epsilon=studies.HUGE_EPSILON, using=finding).rows[0]["mean"]
    assert mean == pytest.approx(values.mean(), abs=1e-6 * np.ptp(values))


@pytest.mark.parametrize("distribution", ["centered", "negative", "counts", "binary"])
def test_range_with_noise_usually_contains_most_values(tmp_path, distribution):
    values = DISTRIBUTIONS[distribution]
    study = load_study_with_values(tmp_path, values)
    ranges = [find_range(study, epsilon=1)[:2] for _ in range(15)]
    assert np.median([np.mean((values < low) | (values > high)) for low, high in ranges]) < 0.03
    assert np.median([high - low for low, high in ranges]) < 10 * np.ptp(values)


def test_estimating_range_reduces_error_of_mean(tmp_path):
    """With the loose bounds and the whole ε, the median error would exceed 0.3."""
    values = DISTRIBUTIONS["normal"]
    study = load_study_with_values(tmp_path, values, LOOSE_BOUNDS)
    means = [
        study.mean("x", epsilon=0.7, using=find_range(study, epsilon=0.3)[2]).rows[0]["mean"]
        for _ in range(15)
    ]
    assert np.sort(np.abs(np.array(means) - values.mean()))[6] < 0.15
    assert float(study.spent.epsilon) == 15


@pytest.mark.parametrize(
    ("budget", "cost"),
    [("epsilon = 9\ndelta = 1e-5", {"epsilon": 5, "delta": 1e-6}), ("rho = 1\ndelta = 1e-6", {"rho": 0.5})],
)
def test_range_works_with_delta_and_rho(tmp_path, budget, cost):
    low, high, _ = find_range(
        load_study_with_values(tmp_path, DISTRIBUTIONS["normal"], budget=budget, sites=3), **cost
    )
    assert low < 150 < 180 < high


def test_range_stays_within_declared_bounds_and_reports_outside_fraction(tmp_path):
    low, high, finding = find_range(
        load_study_with_values(tmp_path, [-5] * 10 + [500] * 80 + [1e9] * 10, LOOSE_BOUNDS),
        epsilon=studies.HUGE_EPSILON,
    )
    assert (low, high) == (0, 1000)
    assert "about 20%" in finding.notes[0]


def test_one_person_cannot_extend_range(tmp_path):
    rows = {"id": [*range(2000), *["many"] * 2000], "x": [*DISTRIBUTIONS["normal"], *[1e20] * 2000]}
    study = studies.load_study(tmp_path, rows=rows, columns=UNBOUNDED, unit='{ column = "id", max_rows = 1 }')
    assert np.median([find_range(study, epsilon=1)[1] for _ in range(5)]) < 1e4


@pytest.mark.parametrize("magnitude", [1e300, np.finfo(float).max, np.inf])
def test_huge_values_give_valid_bounds(tmp_path, magnitude):
    study = load_study_with_values(tmp_path, [-magnitude, magnitude])
    low, high, finding = find_range(study, epsilon=studies.HUGE_EPSILON)
    assert (low, high) == (-1e30, 1e30)
    assert abs(study.mean("x", epsilon=studies.HUGE_EPSILON, using=finding).rows[0]["mean"]) < 1e25


def test_where_filters_rows(tmp_path):
    assert (
        find_range(
            load_study_with_values(tmp_path, [1, 2, 3, 1000]), epsilon=studies.HUGE_EPSILON, where="x < 10"
        )[1]
        < 5
    )


@pytest.mark.parametrize("values", [[None] * 5, [0] * 5])
def test_failed_search_keeps_declared_bounds_or_blocks_later_releases(tmp_path, values):
    assert find_range(load_study_with_values(tmp_path, values, LOOSE_BOUNDS), epsilon=studies.HUGE_EPSILON)[
        :2
    ] == (0, 1000)
    study = load_study_with_values(tmp_path, values)
    finding = find_range(study, epsilon=studies.HUGE_EPSILON)[2]
    assert "too few values" in str(finding)
    with pytest.raises(veilsum.Error, match="too few values to find the range of x"):
        study.mean("x", epsilon=1, using=finding)
    assert len(study.charges) == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_intervals_with_found_range_cover_heavy_tail(tmp_path, sign):
    """Intervals that ignore the clipped tail cover in about a third of the trials."""
    values = sign * np.exp(8 + 1.8 * STANDARD_NORMAL)
    study = load_study_with_values(tmp_path, values, "x = { min = -1e9, max = 1e9 }")
    covered_count = 0
    for _ in range(20):
        _, _, finding = find_range(study, epsilon=0.5)
        result = study.query("SELECT AVG(x) AS mean, SUM(x) AS total FROM data", 4, using=finding)
        (row,) = result.rows
        covered_count += row["mean_low"] <= values.mean() <= row["mean_high"]
        covered_count += row["total_low"] <= values.sum() <= row["total_high"]
    assert covered_count >= 26
    assert "Values of x are clipped to a found range" in str(result)


def test_mean_interval_with_found_range_stays_within_declared_bounds(tmp_path):
    study = load_study_with_values(tmp_path, np.exp(STANDARD_NORMAL), "x = { min = 0, max = 100 }")
    _, _, finding = find_range(study, epsilon=1)
    (row,) = study.mean("x", where="x > 5", epsilon=1, using=finding).rows
    assert 0 <= row["mean_low"] <= row["mean_high"] <= 100 + 1e-9
