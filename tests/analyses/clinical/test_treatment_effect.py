"""Treatment effects and the Mann–Whitney test, against statsmodels and SciPy at a negligible noise."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.stats.contingency_tables import StratifiedTable, Table2x2
from statsmodels.stats.proportion import proportion_confint

import veilsum
from benchmarks.clinical_trials import TrialRunner, simulate_mann_whitney, simulate_treatment_effect
from tests.studies import HUGE_EPSILON

COLUMNS = {
    "arm": {"values": ["control", "drug", "other"]},
    "died": {"values": [0, 1]},
    "sex": {"values": ["F", "M"]},
    "grade": {"values": [3, 1, 2]},
    "stay": {"min": 0, "max": 1000},
    "cost": {"min": 0, "max": 1000},
}
ARGUMENTS = {"outcome": "died", "treatment": "arm", "treated": "drug", "epsilon": HUGE_EPSILON}


@pytest.fixture(scope="module")
def frame():
    """Rows in which the hospital determines both the allocation and the risk, and the drug helps only women."""
    rng = np.random.default_rng(0)
    hospital = rng.integers(0, 3, 9000)
    is_treated = rng.random(9000) < 0.25 + 0.2 * hospital
    sex = rng.choice(["F", "M", None], 9000, p=[0.45, 0.45, 0.1])
    log_odds = hospital * 0.7 - 2 - 0.6 * is_treated * (sex == "F")
    stay = np.exp(rng.normal(0.05 * is_treated, 1))
    return pd.DataFrame(
        {
            "hospital": hospital,
            "arm": np.where(is_treated, "drug", "control"),
            "sex": sex,
            "died": (rng.logistic(size=9000) < log_odds).astype(int),
            "grade": np.minimum(stay.astype(int) + 1, 3),
            "stay": stay,
            "cost": stay.round() * (stay > 2),
        }
    )


@pytest.fixture(scope="module")
def study(frame):
    config = {
        "name": "t",
        "unit": "row",
        "budget": {"epsilon": 1e12, "delta": 0.1},
        "trust": {"sites_per_person": 1},
        "sites": {f"h{index}": {"where": f"hospital = {index}"} for index in range(3)},
        "columns": COLUMNS,
    }
    return veilsum.Study.from_dict(config, frame, directory=None)


def build_table(rows):
    return pd.crosstab(rows.arm, rows.died).to_numpy()[::-1, ::-1]


def build_stratified_table(rows):
    return StratifiedTable([build_table(group) for _, group in rows.groupby("hospital")])


def get_interval(result, measure, level=None):
    (row,) = (row for row in result.rows if (row["measure"], row["level"]) == (measure, level))
    return [row["estimate"], row["estimate_low"], row["estimate_high"]]


def test_crude_contrasts_match_statsmodels(study, frame):
    result = study.treatment_effect(**ARGUMENTS, confidence=0.9)
    (a, b), (c, d) = counts = build_table(frame)
    table = Table2x2(counts)
    expected = {
        "odds_ratio": [table.oddsratio, *table.oddsratio_confint(0.1)],
        "risk_ratio": [table.riskratio, *table.riskratio_confint(0.1)],
        "risk_treated": [a / (a + b), *proportion_confint(a, a + b, 0.1, "wilson")],
        "events_reference": [c] * 3,
        "n_treated": [a + b] * 3,
    }
    for measure, values in expected.items():
        assert get_interval(result, measure) == pytest.approx(values, rel=1e-3)
    difference = a / (a + b) - c / (c + d)
    margin = 1.645 * math.sqrt(a * b / (a + b) ** 3 + c * d / (c + d) ** 3)
    limits = [difference, difference - margin, difference + margin]
    assert get_interval(result, "risk_difference") == pytest.approx(limits, abs=2e-4)
    assert result.overall["number_needed_to_treat"] == pytest.approx(1 / abs(difference))
    assert "90% confidence interval" in result.table()
    assert "for one more event with drug" in result.table()


@pytest.mark.parametrize("subgroups", [["sex"], ["grade", "sex"]])
def test_stratified_contrasts_match_statsmodels(study, frame, subgroups):
    result = study.treatment_effect(**ARGUMENTS, strata="site", subgroups=subgroups)
    for level, rows in ((None, frame), ("F", frame[frame.sex == "F"]), ("M", frame[frame.sex == "M"])):
        table = build_stratified_table(rows)
        expected = [table.oddsratio_pooled, *table.oddsratio_pooled_confint()]
        assert get_interval(result, "odds_ratio", level) == pytest.approx(expected, rel=2e-3)
        assert get_interval(result, "risk_ratio", level)[0] == pytest.approx(table.riskratio_pooled)
    table = build_stratified_table(frame)
    assert result.statistic == pytest.approx(table.test_null_odds().statistic)
    assert result.heterogeneity_p_value == pytest.approx(table.test_equal_odds().pvalue, abs=0.005)
    assert result.interaction_p_values["sex"] < 0.001
    assert [row["level"] for row in result.stratum_rows if row["measure"] == "odds_ratio"] == [
        "h0",
        "h1",
        "h2",
    ]


def test_unstratified_subgroups_are_crude(study, frame):
    result = study.treatment_effect(**ARGUMENTS, strata="site", subgroups="sex", stratify_subgroups=False)
    assert result.overall["odds_ratio"] == pytest.approx(build_stratified_table(frame).oddsratio_pooled)
    expected = Table2x2(build_table(frame[frame.sex == "F"])).oddsratio
    assert get_interval(result, "odds_ratio", "F")[0] == pytest.approx(expected)


def test_reference_and_value_reverse_the_contrast(study):
    forward = study.treatment_effect(**ARGUMENTS).overall["odds_ratio"]
    for keys in ({"treated": "control", "reference": "drug"}, {"value": 0}):
        assert study.treatment_effect(**ARGUMENTS | keys).overall["odds_ratio"] == pytest.approx(1 / forward)


@pytest.mark.parametrize("epsilon", [0.001, HUGE_EPSILON])
def test_empty_arm_is_unbounded_and_printable(study, epsilon):
    result = study.treatment_effect(**ARGUMENTS | {"treated": "other", "epsilon": epsilon}, subgroups="sex")
    assert all(row["estimate_low"] <= row["estimate"] <= row["estimate_high"] for row in result.rows)
    assert epsilon < 1 or get_interval(result, "odds_ratio")[1:] == [0, math.inf]
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["reference"] == "control"
    assert "other / control" in repr(result)
    assert len(result.build_charts()[0].rows) == 4


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"treated": None}, "3 arms"),
        ({"reference": "Drug"}, "both 'drug'"),
        ({"strata": "sex", "subgroups": ["sex"]}, "both strata and subgroups"),
        ({"subgroups": ["stay"]}, "no public groups"),
        ({"outcome": "grade"}, "value = "),
        ({"confidence": 95}, "confidence"),
    ],
)
def test_invalid_request_is_rejected_without_a_charge(study, keys, message):
    spent = study.spent
    with pytest.raises(veilsum.QueryError, match=message):
        study.treatment_effect(**ARGUMENTS | keys)
    assert study.spent == spent


@pytest.mark.parametrize("column", ["grade", "stay", "cost"])
def test_mann_whitney_matches_scipy(study, frame, column):
    result = study.mann_whitney(column, "arm", groups=["drug", "control"], epsilon=HUGE_EPSILON)
    first, second = (frame[column][frame.arm == arm] for arm in ("drug", "control"))
    expected = stats.mannwhitneyu(first, second, use_continuity=False)
    assert result.superiority == pytest.approx(expected.statistic / len(first) / len(second), abs=5e-4)
    assert result.z == pytest.approx(stats.norm.isf(expected.pvalue / 2), abs=0.06)
    half_width = (result.superiority_high - result.superiority_low) / 2
    assert half_width == pytest.approx(1.96 * (result.superiority - 0.5) / result.z, rel=0.03)
    assert "higher in drug than in control" in result.table()


def test_treatment_effect_has_coverage_and_level_with_a_rare_outcome():
    rates = simulate_treatment_effect(TrialRunner(100, 0.3, site_count=5), 20_000, 0.01, 1)
    assert min(rates["overall covered"], rates["subgroups covered"]) > 0.8
    assert max(rate for name, rate in rates.items() if "rejected" in name) < 0.2


def test_mann_whitney_has_coverage_and_power():
    rates = simulate_mann_whitney(TrialRunner(100, 0.3, site_count=5), (400, 600), 0.7)
    assert min(rates.values()) > 0.82
