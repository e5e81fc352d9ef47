"""Predicted interval widths, power and remedies, compared with closed forms and with real releases."""

import json
import math

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import veilsum
from tests import studies
from veilsum import threats
from veilsum.accounting import gaussian_sigma
from veilsum.analyses import registry
from veilsum.analyses.regression.design_matrix import get_feature_inputs
from veilsum.cli import studies as cli_studies
from veilsum.simulation import monte_carlo, precision
from veilsum.simulation.forecast import forecast_release, plan_ahead
from veilsum.simulation.population import Population

COLUMNS = {
    "arm": {"values": ["a", "b"]},
    "stage": {"values": [1, 2, 3]},
    "age": {"min": 20, "max": 80},
    "died": {"values": [0, 1]},
    "days": {"min": 0, "max": 100},
    "visits": {"min": 0, "max": 12},
    "old": {"sql": "age >= 65"},
}
MEAN = {"sql": "SELECT AVG(age) AS v FROM data"}
MANY_SUMS = {"sql": f"SELECT {', '.join(f'SUM(LEAST(age, {age}))' for age in range(21, 30))} FROM data"}
RISKS = {"analysis": "proportion_test", "column": "died", "by": "arm"}
FILE_COLUMNS = """
arm = { values = ["a", "b"], source = "Group", recode = { 1 = "a", 2 = "b" } }
died = { values = [0, 1] }
"""
FILE_RELEASE = '[releases.risks]\nanalysis = "proportion_test"\ncolumn = "died"\nby = "arm"'


@pytest.fixture(autouse=True)
def run_few_trials(monkeypatch):
    monkeypatch.setattr(precision, "TRIAL_COUNT", 5)
    monkeypatch.setattr(precision, "SEARCH_TRIAL_COUNT", 3)
    monkeypatch.setattr(monte_carlo, "SEQUENTIAL_CPU_SECONDS", 0)


def build_table(releases, epsilon=1.0, **keys):
    budget = {"epsilon": epsilon, "delta": 1e-6}
    return {"name": "t", "unit": "row", "budget": budget, "columns": COLUMNS, "releases": releases} | keys


def forecast(table, row_count, assume=None, max_ratio=None):
    """Return the forecast of the first release."""
    config = registry.build_study_config(table, None)
    name, release = next(iter(config.releases.items()))
    plan = plan_ahead(config, release)
    return forecast_release(
        config, name, release.request, plan, row_count, Population(config, assume), max_ratio
    )


@pytest.mark.parametrize(("model", "variance_factor"), [("distributed", 3 / 2), ("local", 3)])
def test_width_of_a_joint_count_matches_formula(model, variance_factor):
    releases = {"n": {"sql": "SELECT COUNT(*) AS n FROM data"}, "other": MANY_SUMS | {"weight": 99}}
    sites = {"sites": {"a": {}, "b": {}, "c": {}}, "trust": {"model": model, "sites_per_person": 1}}
    predicted = forecast(build_table(releases, **sites), 1000)
    variance = variance_factor * 100 * gaussian_sigma(1, 1e-6) ** 2
    assert predicted.share == 0.01
    assert predicted.estimates[0].half_width == pytest.approx(1.96 * math.sqrt(variance), rel=0.02)
    assert predicted.width_ratio == pytest.approx(math.sqrt(1 + variance / 1000), rel=0.03)


def test_power_matches_formula():
    """Risks of 0.2 and 0.25 have an odds ratio of 4/3. Each cell's Laplace noise has variance 2/ε² = 200."""
    (test,) = forecast(build_table({"risks": RISKS}, 0.1), 1600, {"died": 0.225, "died~arm": 4 / 3}).tests
    sampling_variance = 2 * 0.225 * 0.775 / 800
    noise_variance = 2 * (0.225**2 + 0.775**2) * 200 / 800**2
    expected = stats.norm.cdf(0.05 / np.sqrt([sampling_variance, sampling_variance + noise_variance]) - 1.96)
    assert test.is_assumed
    assert [test.non_private_power, test.power] == pytest.approx(expected, abs=0.03)


def test_chi_square_without_assumed_effect_has_the_reference_power():
    release = {"analysis": "chi_square", "first": "stage", "second": "old"}
    (test,) = forecast(build_table({"test": release}, 0.1), 2000, {"old": 0.3}).tests
    assert not test.is_assumed
    assert test.non_private_power == pytest.approx(0.8)
    assert 0.05 < test.power < 0.6


def test_each_remedy_mends_a_starved_release():
    def build_weighted_table(weight=1, epsilon=0.5):
        return build_table({"mean": MEAN | {"weight": weight}, "other": MANY_SUMS | {"weight": 200}}, epsilon)

    starved = forecast(build_weighted_table(), 10_000, max_ratio=2)
    assert starved.width_ratio > 3
    remedy = starved.remedy
    for table, row_count in [
        (build_weighted_table(weight=remedy.weight), 10_000),
        (build_weighted_table(epsilon=remedy.cost), 10_000),
        (build_weighted_table(), remedy.rows),
    ]:
        assert 1.7 < forecast(table, row_count).width_ratio <= 2.02


def test_generated_rows_have_the_assumed_distribution():
    release = {"analysis": "table1", "columns": ["stage", "age", "died", "visits", "arm"]}
    config = registry.build_study_config(build_table({"t": release}), None)
    assume = {"stage.3": 0.1, "age": 60, "AGE.sd": 5, "age~arm": 4, "died": 0.1, "visits.missing": 0.25}
    rows = Population(config, assume).load_rows(config, [config.releases["t"].request], 8192)
    names = ("stage", "age", "died", "visits", "arm")
    stage, age, died, visits, arm = rows.tables[0].fetch_matrix(get_feature_inputs(config.columns, names)).T
    assert np.bincount(stage.astype(int)) / 8192 == pytest.approx([0.45, 0.45, 0.1], abs=0.001)
    assert (age[arm == 0].mean(), age[arm == 1].mean()) == pytest.approx((58, 62), abs=0.05)
    assert age[arm == 0].std() == pytest.approx(5, abs=0.05)
    assert died.mean() == pytest.approx(0.1, abs=0.001)
    assert np.isnan(visits).mean() == pytest.approx(0.25, abs=0.02)


def test_survival_has_the_assumed_events_and_hazard_ratio():
    """Schoenfeld's formula gives the log-rank test's power from the number of events."""
    release = {"analysis": "survival", "time": "days", "event": "died", "by": "arm", "step": 10}
    predicted = forecast(build_table({"curves": release}, 1e5), 2000, {"died": 0.2, "died~arm": 0.8})
    assert predicted.tests[0].power == pytest.approx(stats.norm.cdf(-math.log(0.8) * 10 - 1.96), abs=0.04)
    hazard_ratio = next(estimate for estimate in predicted.estimates if estimate.is_primary)
    assert hazard_ratio.is_log_scale
    assert hazard_ratio.half_width == pytest.approx(1.96 / 10, rel=0.05)


@pytest.mark.parametrize(
    ("assume", "message"),
    [
        ({"dead": 0.1}, "Did you mean 'died'"),
        ({"died": 10}, "write 0.1 for 10%"),
        ({"died": math.nan}, "finite number"),
        ({"stage": 0.1}, r"stage\.1=0\.1"),
        ({"stage.4": 0.1}, "no category '4'"),
        ({"stage.1": 0.7, "stage.2": 0.7}, "add up to 1.4"),
        ({"age": 90}, "between its bounds"),
        ({"age.max": 9}, r"\.mean, \.sd"),
        ({"died~died": 2}, "another column"),
        ({"died~arm": -1}, "above 0"),
        ({"died~arm": 2, "arm~died": 2}, "cycle"),
    ],
)
def test_invalid_assumption_is_explained(assume, message):
    with pytest.raises(veilsum.InputError, match=message):
        forecast(build_table({"risks": RISKS}), 100, assume)


def test_public_and_synthetic_files_give_the_same_prediction(tmp_path):
    died = [int(index % 20 < (6 if index % 2 else 2)) for index in range(200)]
    path = studies.write_study(
        tmp_path,
        rows={"Group": [1, 2] * 100, "died": died},
        columns=FILE_COLUMNS,
        budget="epsilon = 0.3",
        extra=FILE_RELEASE,
    )
    studies.write_csv(
        tmp_path / "synthetic.csv", {"arm": ["a", "b"] * 100, "died": died, "synthetic": [True] * 200}
    )
    public = threats.plan(path, data=path.with_name("data.csv"), max_ratio=100)
    synthetic = threats.plan(path, data=tmp_path / "synthetic.csv", max_ratio=100)
    assert public.rows == synthetic.rows == 200
    assert public.releases[0].precision == synthetic.releases[0].precision
    assert public.releases[0].precision.tests[0].non_private_power == pytest.approx(0.95, abs=0.03)
    assert "NOT private" in repr(public)
    assert "NOT private" not in repr(synthetic)

    studies.write_csv(tmp_path / "partial.csv", {"arm": ["a"], "synthetic": [True]})
    assert "no column 'died'" in threats.plan(path, data=tmp_path / "partial.csv").releases[0].note


def test_plan_command_names_the_starved_release(tmp_path):
    path = studies.write_study(tmp_path, columns=FILE_COLUMNS, budget="epsilon = 0.05", extra=FILE_RELEASE)
    arguments = [str(path), "--rows", "500", "--assume", "died=10%,died~arm=2", "--format", "json"]
    preview = json.loads(CliRunner().invoke(cli_studies.app, ["plan", *arguments]).stdout)
    (release,) = preview["releases"]
    assert (release["share"], release["tests"][0]["is_assumed"]) == (1, True)
    assert release["remedy"]["rows"] > 500
    assert any(
        f"{release['remedy']['rows']:,} rows" in item["text"]
        for item in preview["threat_model"]["weaknesses"]
    )
