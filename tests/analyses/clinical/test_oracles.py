"""With negligible noise, the results on METABRIC equal those of SciPy and statsmodels."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from sklearn.isotonic import isotonic_regression
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight, survdiff
from statsmodels.stats import proportion

from tests import studies
from tests.studies import HUGE_EPSILON

SUBTYPES = ["LumA", "LumB", "Her2", "Basal"]
HEADERS = {
    "Pam50 + Claudin-low subtype": "subtype",
    "Age at Diagnosis": "age",
    "Tumor Size": "size",
    "ER Status": "er",
    "Cellularity": "cells",
    "Overall Survival (Months)": "months",
    "Overall Survival Status": "status",
}
COLUMNS = f"""
subtype = {{ values = {SUBTYPES} }}
age = {{ min = 20, max = 100 }}
size = {{ min = 0, max = 200 }}
er = {{ values = ["Negative", "Positive"] }}
cells = {{ values = ["Low", "Moderate", "High", "Absent"] }}
months = {{ min = 0, max = 360 }}
years = {{ min = 0, max = 30 }}
status = {{ values = ["0:LIVING", "1:DECEASED"] }}
died = {{ sql = "status = '1:DECEASED'" }}
"""


@pytest.fixture(scope="module")
def frame(shared):
    raw_frame = pd.read_csv(shared / "data/metabric/brca_metabric_clinical_data.tsv", sep="\t")
    return (
        raw_frame[list(HEADERS)]
        .rename(columns=HEADERS)
        .assign(years=lambda table: np.ceil(table.months / 12))
    )


@pytest.fixture(scope="module", params=["central", "distributed"])
def study(request, frame, tmp_path_factory):
    rows = frame.to_dict("list")
    directory = tmp_path_factory.mktemp("metabric")
    return studies.load_study(directory, rows=rows, columns=COLUMNS, **studies.TRUST_MODELS[request.param])


@pytest.fixture(scope="module")
def follow_up(frame):
    complete_cases = frame[frame.subtype.isin(SUBTYPES)].dropna(subset=["months", "status"])
    died = complete_cases.status == "1:DECEASED"
    gridded = np.where(
        died, np.maximum(np.ceil(complete_cases.months / 12), 1), np.ceil(complete_cases.months / 12 - 0.5)
    )
    return complete_cases.assign(died=died, gridded=12 * gridded)


def test_chi_square_matches_scipy(study, frame):
    result = study.chi_square("cells", "subtype", epsilon=HUGE_EPSILON)
    table = pd.crosstab(frame.cells, frame.subtype).loc[["Low", "Moderate", "High"], SUBTYPES]
    expected = stats.chi2_contingency(table, correction=False)
    assert (result.statistic, result.df) == (approx(expected.statistic), 6)
    assert result.p_value == approx(expected.pvalue, rel=1e-6, abs=0)
    assert result.counts == [*table.to_numpy().tolist(), [0] * 4]
    assert not result.mostly_noise


def test_t_test_matches_scipy(study, frame):
    result = study.t_test(
        "size", by="subtype", groups=["her2", "LumB"], where="age < 50", epsilon=HUGE_EPSILON
    )
    samples = [
        frame["size"][(frame.subtype == name) & (frame.age < 50)].dropna() for name in ("Her2", "LumB")
    ]
    expected = stats.ttest_ind(*samples, equal_var=False)
    assert (result.statistic, result.p_value, result.df) == approx((*expected, expected.df), 1e-4)
    assert (result.difference_low, result.difference_high) == approx(expected.confidence_interval(), 1e-4)
    assert [(row["n"], row["mean"]) for row in result.rows] == [
        (len(sample), approx(sample.mean())) for sample in samples
    ]


def test_proportion_test_matches_statsmodels(study, frame):
    result = study.proportion_test("cells", by="er", value="High", epsilon=HUGE_EPSILON)
    table = pd.crosstab(frame.er, frame.cells)
    first_count, second_count = table.High
    first_size, second_size = table.sum(axis=1)
    assert (result.statistic, result.p_value) == approx(
        proportion.proportions_ztest([first_count, second_count], [first_size, second_size])
    )
    score = proportion.confint_proportions_2indep(
        first_count, first_size, second_count, second_size, method="score", correction=False
    )
    assert (result.difference_low, result.difference_high) == approx(score, abs=1e-4)
    wilson = proportion.proportion_confint(first_count, first_size, method="wilson")
    assert (result.rows[0]["proportion_low"], result.rows[0]["proportion_high"]) == approx(wilson)


def evaluate_survival(fit, times):
    """Return the Kaplan–Meier estimate and Greenwood's standard error at each of `times`."""
    indices = np.searchsorted(fit.surv_times, times, side="right")
    return np.append(1.0, fit.surv_prob)[indices], np.append(0.0, fit.surv_prob_se)[indices]


def compute_log_log_band(survival, standard_error):
    """Return the lower and upper limits of the pointwise 95% log(−log) band."""
    with np.errstate(divide="ignore", invalid="ignore"):
        half_width = stats.norm.ppf(0.975) * standard_error / (survival * -np.log(survival))
    half_width = np.nan_to_num(half_width)
    return survival ** np.exp(half_width), survival ** np.exp(-half_width)


def test_kaplan_meier_matches_statsmodels(study, follow_up):
    result = study.survival(time="months", event="died", by="subtype", step=12, epsilon=HUGE_EPSILON)
    curves = result.to_pandas()
    for group in result.groups:
        group_frame = follow_up[follow_up.subtype == group["subtype"]]
        curve = curves[curves.subtype == group["subtype"]]
        fit = SurvfuncRight(group_frame.gridded, group_frame.died)
        survival, standard_error = evaluate_survival(fit, curve.time)
        assert curve.survival.to_numpy() == approx(survival, abs=1e-9)
        assert curve.at_risk.tolist() == [(group_frame.months >= time).sum() for time in curve.time]
        has_risk_set = curve.time.to_numpy() <= group_frame.gridded.max()
        band = curve[["survival_low", "survival_high"]].to_numpy()
        pointwise = compute_log_log_band(survival[has_risk_set], standard_error[has_risk_set])
        limits = [isotonic_regression(limit, increasing=False) for limit in pointwise]
        assert band[has_risk_set] == approx(np.transpose(limits), abs=1e-6)
        assert (group["n"], group["events"]) == (len(group_frame), group_frame.died.sum())
        assert 12 * np.ceil(group["median"] / 12) == fit.quantile(0.5)
        ungridded_fit = SurvfuncRight(group_frame.months, group_frame.died)
        large_risk_sets = curve[curve.at_risk >= 30]
        assert large_risk_sets.survival.to_numpy() == approx(
            evaluate_survival(ungridded_fit, large_risk_sets.time)[0], abs=0.01
        )
        assert group["median_low"] < ungridded_fit.quantile(0.5) < group["median_high"]


@pytest.mark.parametrize(
    ("time", "step", "gridded_column"), [("months", 12, "gridded"), ("years", 1, "years")]
)
def test_log_rank_and_cox_match_statsmodels(study, follow_up, time, step, gridded_column):
    follow_up = follow_up[follow_up.months > 0]
    result = study.survival(
        time, "died", "subtype", step=step, reference="LumB", where="months > 0", epsilon=HUGE_EPSILON
    )
    statistic, p_value = survdiff(follow_up[gridded_column], follow_up.died, follow_up.subtype)
    assert (result.statistic, result.df) == (approx(statistic), 3)
    assert result.p_value == approx(p_value, rel=1e-6, abs=0)
    design = pd.get_dummies(follow_up.subtype).drop(columns="LumB").astype(float)
    cox = PHReg(follow_up[gridded_column], design, follow_up.died, ties="efron").fit()
    assert result.hazard_ratios == approx(dict(zip(design, np.exp(cox.params), strict=True)), rel=1e-4)
    intervals = dict(zip(design, np.exp(cox.conf_int()).tolist(), strict=True))
    for group in (group for group in result.groups if group["subtype"] != "LumB"):
        limits = intervals[group["subtype"]]
        assert [group["hazard_ratio_low"], group["hazard_ratio_high"]] == approx(limits, rel=5e-3)


@pytest.mark.parametrize(("time", "step"), [("months", 12), ("years", 1)])
def test_restricted_mean_matches_the_area_under_the_curve_of_statsmodels(study, follow_up, time, step):
    horizon = 10 * step
    result = study.survival(
        time, "died", "subtype", step=step, horizon=horizon, confidence=0.9, epsilon=HUGE_EPSILON
    )
    areas = []
    variances = []
    for subtype in SUBTYPES:
        rows = follow_up[follow_up.subtype == subtype]
        fit = SurvfuncRight(rows[time], rows.died)
        durations = np.diff(np.minimum([0, *fit.surv_times, np.inf], horizon))
        later_areas = np.cumsum((durations * np.append(1, fit.surv_prob))[::-1])[::-1]
        areas.append(later_areas[0])
        survivors = np.maximum(fit.n_risk - fit.n_events, 1)
        variances.append(later_areas[1:] ** 2 @ (fit.n_events / fit.n_risk / survivors))
    for group, area, variance in list(zip(result.groups, areas, variances, strict=True))[1:]:
        for name, value, stddev in (
            ("restricted_mean", area, np.sqrt(variance)),
            ("restricted_mean_difference", area - areas[0], np.sqrt(variance + variances[0])),
        ):
            expected = stats.norm.interval(0.9, value, stddev)
            assert (group[f"{name}_low"], group[f"{name}_high"]) == approx(expected, abs=0.2 * stddev)


def test_proportional_hazards_test_matches_score_test_of_statsmodels(study, follow_up):
    """The oracle is Cox's model with a stratum for each step, and the product of the group and the pooled curve."""
    result = study.survival("months", "died", "subtype", step=36, epsilon=HUGE_EPSILON)
    steps = np.where(
        follow_up.died, np.maximum(np.ceil(follow_up.months / 36), 1), np.ceil(follow_up.months / 36 - 0.5)
    )
    survival, _ = evaluate_survival(SurvfuncRight(steps, follow_up.died), np.arange(11))
    rows, step_indices = np.nonzero(steps[:, None] > np.arange(10))
    groups = pd.get_dummies(follow_up.subtype).to_numpy(float)[rows, 1:]
    trend = (survival[step_indices] + survival[step_indices + 1]) / 2
    status = follow_up.died.to_numpy()[rows] * (steps[rows] == step_indices + 1)
    options = {"status": status, "strata": step_indices, "ties": "efron"}
    parameters = np.pad(PHReg(np.ones(len(rows)), groups, **options).fit().params, (0, 3))
    model = PHReg(np.ones(len(rows)), np.hstack([groups, groups * trend[:, None]]), **options)
    score = model.score(parameters)
    statistic = score @ np.linalg.solve(-model.hessian(parameters), score)
    assert stats.chi2.isf(result.proportional_hazards_p_value, 3) == approx(statistic, rel=0.01)


def test_table1_matches_pandas(study, frame):
    result = study.table1(["age", "er"], by="subtype", epsilon=HUGE_EPSILON)
    estimates = {
        (row["group"], row["variable"], row["level"], row["statistic"]): row["value"] for row in result.rows
    }
    for group in ["Overall", *SUBTYPES]:
        group_frame = frame if group == "Overall" else frame[frame.subtype == group]
        assert estimates[group, None, None, "n"] == len(group_frame)
        numbers = [estimates[group, "age", None, name] for name in ("mean", "sd", "missing")]
        assert numbers == approx(
            [group_frame.age.mean(), group_frame.age.std(), group_frame.age.isna().sum()], rel=1e-5
        )
        for name, level in {"q1": 0.25, "median": 0.5, "q3": 0.75}.items():
            assert estimates[group, "age", None, name] == approx(group_frame.age.quantile(level), abs=0.2)
        assert estimates[group, "er", "Positive", "count"] == (group_frame.er == "Positive").sum()
        assert estimates[group, "er", "Positive", "percent"] == approx(
            100 * (group_frame.er.dropna() == "Positive").mean()
        )
        assert estimates[group, "er", None, "missing"] == group_frame.er.isna().sum()
