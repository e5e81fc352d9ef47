"""Each group is an independent trial, so one release measures error and coverage."""

import numpy as np
import pytest

from tests import studies
from tests.studies import HUGE_EPSILON, TRUST_MODELS
from veilsum import Study

GROUP_COUNT = 2000


def load_trial_study(directory, samples, bounds, unit=None):
    """Return a study that has one group for each of `samples`."""
    columns = (
        f"g = {{ values = {list(range(len(samples)))} }}\nx = {{ min = {bounds[0]}, max = {bounds[1]} }}"
    )
    frame = {
        "g": np.repeat(np.arange(len(samples)), [len(sample) for sample in samples]),
        "x": np.concatenate(samples),
    }
    frame["id"] = np.arange(len(frame["x"])) // 4
    return Study.load(studies.write_study(directory, columns=columns, unit=unit), frame)


def get_estimates(result, name):
    """Return the values and the lower and upper limits of the estimate `name`, without the null group."""
    return np.array([result.columns[name + suffix][:-1] for suffix in ("", "_low", "_high")], float)


@pytest.mark.parametrize("trust", TRUST_MODELS)
def test_dispersion_matches_numpy_at_huge_epsilon(tmp_path, trust):
    sql = "SELECT VARIANCE(age), VAR_POP(age), STDDEV(age), STDDEV_POP(gain), AVG(age), SUM(age), COUNT(*) FROM data"
    (row,) = studies.load_study(tmp_path, **TRUST_MODELS[trust]).query(sql, HUGE_EPSILON).rows
    age = np.array([30, 50, 70, 100, 45])
    gain = np.array([-10, 5, -50, 0, 1])
    expected = [age.var(ddof=1), age.var(), age.std(ddof=1), gain.std(), age.mean(), age.sum(), 6]
    assert list(row.values())[::3] == pytest.approx(expected, rel=1e-5)


def test_variance_has_expected_error_and_coverage(tmp_path):
    values = np.random.default_rng(0).normal(165, 8, 2000).clip(140, 190)
    study = load_trial_study(tmp_path, [values] * 1000, (140, 190))
    results = [study.query("SELECT VARIANCE(x) AS v FROM data GROUP BY g", 1) for _ in range(5)]
    value, low, high = np.hstack([get_estimates(result, "v") for result in results])
    truth = values.var(ddof=1)
    assert 0.65 < np.sqrt(np.mean((value - truth) ** 2)) < 0.85
    assert 0.93 < np.mean((low <= truth) & (truth <= high)) < 0.98


@pytest.mark.parametrize("row_count", [3, 30, 300])
@pytest.mark.parametrize("beta_shape", [(5, 5), (0.3, 6), (0.05, 0.05)])
def test_mean_and_stddev_intervals_cover_in_small_groups(tmp_path, row_count, beta_shape):
    values = np.random.default_rng(0).beta(*beta_shape, row_count)
    result = load_trial_study(tmp_path, [values] * GROUP_COUNT, (0, 1)).query(
        "SELECT STDDEV_POP(x) s, AVG(x) m FROM data GROUP BY g", 0.5
    )
    for name, truth, max_value in (("s", values.std(), 0.5), ("m", values.mean(), 1)):
        value, low, high = get_estimates(result, name)
        is_null = np.isnan(value)  # A null estimate excludes no value.
        assert np.all(is_null | ((low >= 0) & (low <= value) & (value <= high) & (high <= max_value)))
        assert np.mean(is_null | ((low <= truth) & (truth <= high))) > 0.918
        min_null_rate, max_null_rate = {3: (0.99, 1), 30: (0, 0.5), 300: (0, 0)}[row_count]
        assert min_null_rate <= is_null.mean() <= max_null_rate


@pytest.mark.parametrize("epsilon", [0.3, 3, HUGE_EPSILON])
@pytest.mark.parametrize("has_clusters", [False, True])
def test_total_intervals_cover_population_values(tmp_path, epsilon, has_clusters):
    rng = np.random.default_rng(0)
    cluster_size = 4 if has_clusters else 1
    samples = [rng.beta(2, 5, size).repeat(cluster_size) for size in rng.poisson(150, GROUP_COUNT)]
    study = load_trial_study(
        tmp_path, samples, (0, 1), '{ column = "id", max_rows = 4 }' if has_clusters else None
    )
    sql = "SELECT COUNT(*) n, SUM(x) s, AVG(x) m, VARIANCE(x) v FROM data GROUP BY g"
    result = study.query(sql, epsilon, interval="total")
    assert result.interval == "noise and sampling"
    for name, truth in {
        "n": 150 * cluster_size,
        "s": 150 * cluster_size * 2 / 7,
        "m": 2 / 7,
        "v": 10 / 392,
    }.items():
        _, low, high = get_estimates(result, name)
        coverage = np.mean((low <= truth) & (truth <= high))
        assert coverage > 0.918
        assert coverage < 0.975 or name == "v" or epsilon < HUGE_EPSILON


def test_total_intervals_allow_for_one_person_at_several_sites(tmp_path):
    """Each person has the same row at all four sites. Treating the rows as independent would give 67% coverage."""
    rng = np.random.default_rng(0)
    group_count = 400
    sizes = rng.poisson(150, group_count)
    x = rng.beta(2, 5, sizes.sum())
    frame = {"g": np.repeat(np.arange(group_count), sizes), "x": x, "y": x, "id": np.arange(len(x))}
    columns = f"g = {{ values = {list(range(group_count))} }}\nx = {{ min = 0, max = 1 }}\n"
    columns += "y = { min = 0, max = 1, max_total = 1 }"
    options = {"sites": 4, "trust": "sites_per_person = 4", "unit": '{ column = "id", max_rows = 1 }'}
    study = Study.load(
        studies.write_study(tmp_path, columns=columns, **options), {f"s{index}": frame for index in range(4)}
    )
    sql = "SELECT COUNT(*) n, COUNT(DISTINCT id) p, SUM(y) s, AVG(x) m, MEDIAN(x) q FROM data GROUP BY g"
    result = study.query(sql, HUGE_EPSILON, interval="total")
    for name, truth in {"n": 600, "p": 600, "s": 600 * 2 / 7, "m": 2 / 7, "q": 0.26445}.items():
        _, low, high = get_estimates(result, name)
        assert np.mean((low <= truth) & (truth <= high)) > 0.91, name
