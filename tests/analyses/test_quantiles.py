import numpy as np
import pytest
from scipy import stats

import veilsum
from tests import studies
from veilsum.accounting import PrivacyCost
from veilsum.aggregates.quantiles import ExponentialQuantiles
from veilsum.analyses import registry
from veilsum.analyses.query.parser import QueryRequest

RNG = np.random.default_rng(0)
HEIGHTS = RNG.normal(165, 8, 2000).clip(140, 190)
DISTRIBUTIONS = {
    "normal": (HEIGHTS[:400], 140, 190),
    "skewed": (RNG.lognormal(3, 1, 400), 0, 10_000),
    "tied": (RNG.poisson(4, 400), 0, 100),
    "negative": (-RNG.exponential(1, 400).round(1), -20, 0),
    "bimodal": (np.append(RNG.normal(10, 1, 200), RNG.normal(90, 1, 200)), 0, 100),
    "small": (HEIGHTS[:6], 140, 190),
}
PERSON_UNIT = '{ column = "id", max_rows = 2 }'
TRIAL_COUNT = 200


def load_trial_study(
    directory, samples, low, high, *, copies=1, sites=0, budget="epsilon = 1e12\ndelta = 0.1"
):
    """Return a study with one group for each of `samples`. Each value is `copies` rows of one person."""
    group_count, sample_size = np.shape(samples)
    frame = {
        "t": np.repeat(np.arange(group_count), sample_size),
        "x": np.ravel(samples),
        "id": np.arange(group_count * sample_size),
    }
    frame = {name: np.repeat(values, copies) for name, values in frame.items()}
    columns = f"x = {{ min = {low}, max = {high} }}\nt = {{ values = {list(range(group_count))} }}"
    path = studies.write_study(
        directory, columns=columns, sites=sites, budget=budget, unit=PERSON_UNIT if copies > 1 else None
    )
    site_frames = {
        f"s{index}": {name: values[index::sites] for name, values in frame.items()} for index in range(sites)
    }
    return veilsum.Study.load(path, site_frames or frame)


def estimate_quantiles(study, level, **options):
    rows = study.quantile("x", level, by="t", **options).rows[:-1]
    return (np.array([row[f"quantile{suffix}"] for row in rows], float) for suffix in ("", "_low", "_high"))


def assert_covers(low, high, truth):
    """Check coverage. The false failure rate is under 1e-7 if each interval has 95% coverage."""
    assert np.sum((truth < low - 1e-9) | (truth > high + 1e-9)) <= stats.binom.isf(1e-7, len(low), 0.05)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("model", studies.TRUST_MODELS)
def test_quantiles_match_numpy_at_huge_epsilon(tmp_path, distribution, model):
    values, low, high = DISTRIBUTIONS[distribution]
    rows = {"x": [*values.tolist(), None]}
    columns = f"x = {{ min = {low}, max = {high} }}"
    study = studies.load_study(tmp_path, rows=rows, columns=columns, **studies.TRUST_MODELS[model])
    for levels in ([0.5], [0.3, 0.8], [0.99, 0, 0.25, 1]):
        (row,) = study.quantile("x", levels, epsilon=studies.HUGE_EPSILON).rows
        actual = [row[f"q{100 * level:g}"] for level in levels]
        assert actual == pytest.approx(
            np.quantile(values, levels), abs=0 if distribution == "tied" else (high - low) * 1e-5
        )


def test_groups_filters_and_clipping_are_applied(tmp_path):
    sql = "SELECT kind, MEDIAN(age) AS m, COUNT(*) AS n FROM data WHERE free <> 2 GROUP BY kind"
    rows = studies.load_study(tmp_path).query(sql, studies.HUGE_EPSILON).rows
    assert [(row["kind"], row["m"], row["n"]) for row in rows] == [("a", 50, 2), ("b", 45, 1), (None, 100, 2)]


@pytest.mark.parametrize("model", studies.TRUST_MODELS)
def test_empty_group_has_null_quantile(tmp_path, model):
    study = studies.load_study(tmp_path, **studies.TRUST_MODELS[model])
    result = study.quantile("age", by="grade", where="free IN (2, 3)", epsilon=studies.HUGE_EPSILON)
    empty_group, nonempty_group = result.rows[:2]
    assert nonempty_group["quantile"] == 60
    assert [empty_group[f"quantile{suffix}"] for suffix in ("", "_low", "_high")] == [None] * 3


def test_selected_groups_have_quantiles(tmp_path):
    rows = {"x": [*range(101), *range(50, 61)], "city": ["Leeds"] * 101 + ["York"] * 11}
    columns = 'x = { min = 0, max = 100 }\ncity = { type = "text" }'
    study = studies.load_study(tmp_path, rows=rows, columns=columns, budget="epsilon = 1e12\ndelta = 1e-6")
    result_rows = study.quantile("x", by="city", epsilon=1e6, delta=1e-7).rows
    assert [(row["city"].lower(), row["quantile"]) for row in result_rows] == [("leeds", 50), ("york", 55)]


def test_rows_of_one_person_have_total_weight_max_rows(tmp_path):
    rows = {"id": [*range(7), *["many"] * 100], "x": [*range(10, 17), *[90] * 100]}
    study = studies.load_study(tmp_path, rows=rows, columns="x = { min = 0, max = 100 }", unit=PERSON_UNIT)
    (row,) = study.quantile("x", epsilon=studies.HUGE_EPSILON).rows
    assert row["quantile"] == np.median([*range(10, 17), 90, 90])


@pytest.mark.parametrize(("sites", "min_rmse", "max_rmse"), [(0, 0.008, 0.03), (5, 0.02, 0.15)])
def test_median_has_expected_error(tmp_path, sites, min_rmse, max_rmse):
    study = load_trial_study(tmp_path, np.tile(HEIGHTS, (300, 1)), 140, 190, sites=sites)
    value, low, high = estimate_quantiles(study, 0.5, epsilon=1)
    assert min_rmse < np.sqrt(np.mean((value - np.median(HEIGHTS)) ** 2)) < max_rmse
    assert np.median(high - low) < 1.5


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("sites", [0, 3])
def test_noise_intervals_cover_sample_quantile(tmp_path, distribution, sites):
    values, *bounds = DISTRIBUTIONS[distribution]
    study = load_trial_study(tmp_path, np.tile(values, (TRIAL_COUNT, 1)), *bounds, sites=sites)
    for level, cost in ((0.5, {"epsilon": 1}), (0.2, {"epsilon": 20}), (0.98, {"epsilon": 3, "delta": 1e-6})):
        value, low, high = estimate_quantiles(study, level, **cost)
        is_feasible = (bounds[0] <= low) & (low <= value) & (value <= high) & (high <= bounds[1])
        assert np.all(is_feasible | np.isnan(value))
        assert distribution == "small" or np.isnan(value).mean() < 0.1
        assert_covers(low, high, np.quantile(values, level))


@pytest.mark.parametrize(("copies", "epsilon"), [(1, 1), (1, 1e4), (5, 1e4)])
def test_total_intervals_cover_population_quantile(tmp_path, copies, epsilon):
    study = load_trial_study(
        tmp_path, np.random.default_rng(1).normal(165, 8, (TRIAL_COUNT, 300)), 100, 230, copies=copies
    )
    for level in (0.5, 0.8):
        _, low, high = estimate_quantiles(study, level, epsilon=epsilon, interval="total")
        assert_covers(low, high, stats.norm.ppf(level, 165, 8))
        assert np.median(high - low) < (25 if epsilon == 1 else 5)


def test_skewed_values_under_loose_bounds_are_accurate(tmp_path):
    values = np.random.default_rng(2).pareto(1.2, 2000) + 1
    value, low, high = estimate_quantiles(
        load_trial_study(tmp_path, np.tile(values, (50, 1)), 0, 1e6, sites=3), 0.5, epsilon=1
    )
    assert np.median(np.abs(value - np.median(values))) < 0.15
    assert np.median(high - low) < 3


@pytest.mark.parametrize("sites", [0, 3])
def test_quantiles_work_with_zcdp_budget(tmp_path, sites):
    study = load_trial_study(
        tmp_path,
        np.tile(HEIGHTS[:500], (TRIAL_COUNT, 1)),
        140,
        190,
        sites=sites,
        budget="rho = 1\ndelta = 1e-6",
    )
    value, low, high = estimate_quantiles(study, 0.5, rho=0.1)
    assert float(study.spent.rho) == 0.1
    assert_covers(low, high, np.median(HEIGHTS[:500]))
    assert np.median(np.abs(value - np.median(HEIGHTS[:500]))) < 0.5


def test_estimates_are_monotone_in_level(tmp_path):
    study = load_trial_study(tmp_path, np.tile(HEIGHTS[:300], (50, 1)), 140, 190)
    rows = study.quantile("x", [0.51, 0.49, 0.5], by="t", epsilon=1).rows[:-1]
    assert all(row["q49"] <= row["q50"] <= row["q51"] for row in rows)


@pytest.mark.parametrize("sites", [0, 3])
@pytest.mark.parametrize(
    "select_list", ["MEDIAN(age)", "QUANTILE(age, 0.3)", "QUANTILE(age, 0.99), MEDIAN(gain), AVG(age)"]
)
def test_steps_sum_to_epsilon_and_sites_never_run_exponential_mechanism(tmp_path, sites, select_list):
    config = registry.load_study_config(
        studies.write_study(tmp_path, sites=sites, trust="sites_per_person = 2")
    )
    plan, _ = registry.plan_release(
        config, QueryRequest(sql=f"SELECT {select_list} FROM data", cost=PrivacyCost.from_amounts(1))
    )
    epsilon_per_site = sum(step.aggregate.l1_sensitivity / step.noise.scale for step in plan.steps)
    assert epsilon_per_site * (2 if sites else 1) == 1
    assert any(isinstance(step.aggregate, ExponentialQuantiles) for step in plan.steps) == (not sites)


def test_named_quantile_is_replayed_without_charge(tmp_path):
    study = studies.load_study(tmp_path)
    first, replayed = (study.quantile("age", epsilon=100, name="m").rows for _ in range(2))
    assert first[0]["quantile"] is not None
    assert (first, float(study.spent.epsilon)) == (replayed, 100)


@pytest.mark.parametrize(
    ("select_list", "message"),
    [
        ("MEDIAN(free)", "min and max"),
        ("MEDIAN(kind)", "number"),
        ("QUANTILE(age, 1.5)", "0 to 1"),
        ("QUANTILE(age, -0.1)", "0 to 1"),
        ("QUANTILE(age, gain)", "0 to 1"),
        (", ".join(f"QUANTILE(age, {k / 200}) AS q{k}" for k in range(101)), "100"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_quantile_is_rejected_without_charge(tmp_path, select_list, message):
    study = studies.load_study(tmp_path)
    with pytest.raises(veilsum.Error, match=message):
        study.query(f"SELECT {select_list} FROM data", 1)
    assert not study.charges
