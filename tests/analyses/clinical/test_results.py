"""The clinical analyses through the public calls: their results, output formats and errors."""

import csv
import io
import json

import msgspec
import numpy as np
import pytest
from matplotlib import pyplot
from pytest import approx

import veilsum
from tests import studies
from tests.studies import HUGE_EPSILON
from veilsum.analyses import registry
from veilsum.cli import output
from veilsum.cli.options import OutputFormat

COLUMNS = """
arm = { values = ["drug", "$_$\\u001b"] }
grade = { values = [1, 2, 3] }
age = { min = 20, max = 100 }
months = { min = 0, max = 60 }
died = { values = [0, 1] }
city = { type = "text" }
free = { type = "number" }
"""
ARMS = ["drug", "$_$\x1b"]
ARGUMENTS = {
    "table1": {"columns": ["age", "grade"], "by": "arm"},
    "chi_square": {"first": "arm", "second": "grade"},
    "t_test": {"column": "age", "by": "arm"},
    "proportion_test": {"column": "died", "by": "arm"},
    "survival": {"time": "months", "event": "died", "by": "arm", "step": 12},
}


def generate_patients(patient_count=240, copies=1):
    rng = np.random.default_rng(3)
    arm = np.arange(patient_count) % 2
    rows = {
        "id": np.arange(patient_count),
        "arm": np.array(ARMS)[arm],
        "grade": rng.integers(1, 4, patient_count),
        "age": rng.integers(30, 80, patient_count) + 3 * arm,
        "months": rng.exponential(40 - 15 * arm).round(1),
        "died": rng.binomial(1, 0.7, patient_count),
        "city": arm,
        "free": arm,
    }
    return {name: np.repeat(values, copies).tolist() for name, values in rows.items()}


def load_clinical_study(directory, rows=None, **options):
    return studies.load_study(directory, rows=rows or generate_patients(), columns=COLUMNS, **options)


def run_analysis(study, analysis, **overrides):
    return getattr(study, analysis)(**ARGUMENTS[analysis] | overrides)


def get_interval_width(table, statistic):
    row = next(row for row in table.rows if row["statistic"] == statistic)
    return row["value_high"] - row["value_low"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return load_clinical_study(tmp_path_factory.mktemp("clinical"))


@pytest.fixture(scope="module")
def exact_results(study):
    return {analysis: run_analysis(study, analysis, epsilon=HUGE_EPSILON) for analysis in ARGUMENTS}


@pytest.mark.parametrize(
    ("options", "cost"),
    [
        (
            studies.TRUST_MODELS["local"] | {"budget": "epsilon = 1e12\ndelta = 0.1"},
            {"epsilon": HUGE_EPSILON, "delta": 1e-6},
        ),
        (studies.TRUST_MODELS["distributed"] | {"budget": "rho = 1e13\ndelta = 1e-6"}, {"rho": 1e12}),
        ({"unit": '{ column = "id", max_rows = 1 }'}, {"epsilon": HUGE_EPSILON}),
    ],
    ids=["local", "distributed rho", "person"],
)
def test_estimates_agree_across_trust_models_budgets_and_units(tmp_path, exact_results, options, cost):
    study = load_clinical_study(tmp_path, **options)
    for analysis, expected in exact_results.items():
        for row, other in zip(run_analysis(study, analysis, **cost).rows, expected.rows, strict=True):
            if row.get("statistic") not in ("q1", "median", "q3"):
                point_estimates = {
                    key: value
                    for key, value in other.items()
                    if isinstance(value, int | float) and not key.endswith(("_low", "_high"))
                }
                assert {key: row[key] for key in point_estimates} == approx(
                    point_estimates, rel=1e-3, abs=1e-3
                )


@pytest.mark.parametrize(
    "options",
    [{"unit": '{ column = "id", max_rows = 3 }'}, {"sites": 3, "trust": "sites_per_person = 3"}],
    ids=["rows", "sites"],
)
def test_duplicate_rows_of_one_person_add_no_evidence(tmp_path, exact_results, options):
    study = load_clinical_study(tmp_path, generate_patients(copies=3), **options)
    for analysis in list(ARGUMENTS)[1:]:
        result = run_analysis(study, analysis, epsilon=HUGE_EPSILON)
        assert result.p_value == approx(exact_results[analysis].p_value, rel=1e-3)
        assert "up to 3 rows of one person" in repr(result)
    table = run_analysis(study, "table1", quartiles=False, epsilon=HUGE_EPSILON)
    for statistic in ("mean", "percent"):
        assert get_interval_width(table, statistic) == approx(
            get_interval_width(exact_results["table1"], statistic), rel=0.03
        )


def test_declared_releases_print_in_every_format_and_replay(tmp_path, exact_results, capsys):
    extra = "".join(
        f'[releases.{name}]\nanalysis = "{name}"\nepsilon = 1e9\n'
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in arguments.items())
        for name, arguments in ARGUMENTS.items()
    )
    study = load_clinical_study(tmp_path, extra=extra)
    outputs = {}
    for output_format in OutputFormat:
        output.run_and_print_releases(study, output_format)
        outputs[output_format] = capsys.readouterr().out
        assert "\x1b" not in outputs[output_format]
    assert run_analysis(study, "survival", name="survival", epsilon=1e9).replayed
    assert len(study.charges) == len(ARGUMENTS)
    for text in ("median [Q1, Q3]", "Chi-square test", "Welch's test", "Score test", "Log-rank test"):
        assert text in outputs[OutputFormat.table]
    json_results = json.loads(outputs[OutputFormat.json])["releases"]
    rows = {row["release"]: row for row in csv.DictReader(io.StringIO(outputs[OutputFormat.csv]))}
    for name in list(ARGUMENTS)[1:]:
        assert (
            json_results[name]["p_value"]
            == float(rows[name]["p_value"])
            == approx(exact_results[name].p_value, rel=1e-3)
        )
    assert float(rows["survival"]["hazard_ratio"]) == approx(exact_results["survival"].hazard_ratios[ARMS[1]])


def test_group_labels_may_be_numbers(study):
    by_grade = study.t_test("age", by="grade", groups=[3, 1], epsilon=HUGE_EPSILON, name="grades")
    assert by_grade.columns["grade"] == [3, 1]
    assert study.t_test("age", by="grade", groups=[3, 1], epsilon=HUGE_EPSILON, name="grades").replayed
    proportions = study.proportion_test("grade", by="died", value=2, groups=[1.0, 0], epsilon=HUGE_EPSILON)
    assert proportions.columns["died"] == [1, 0]


def test_times_are_assigned_to_grid_as_documented(tmp_path):
    cases = [(0, 1), (0.3, 1), (0.31, 1), (0.14, 0), (0.16, 0), (0.3, 0), (0.5, 1), (None, 1), (9, None)]
    months, died = zip(*cases, strict=True)
    study = load_clinical_study(tmp_path, generate_patients(len(cases)) | {"months": months, "died": died})
    result = study.survival("months", "died", step=0.1, until=0.4, epsilon=HUGE_EPSILON)
    assert result.columns["time"] == [0, 0.1, 0.2, 0.3, 0.4]
    assert result.columns["at_risk"] == [7, 6, 4, 4, 1]
    assert result.columns["survival"] == approx([1, 6 / 7, 6 / 7, 9 / 14, 9 / 28])
    assert (result.p_value, result.hazard_ratios, result.groups[0]["events"]) == (None, {}, 3)


def test_whole_number_times_have_usual_numbers_at_risk_under_noise(tmp_path):
    days = np.arange(4000) % 4 + 1
    study = load_clinical_study(tmp_path, generate_patients(4000) | {"months": days, "died": [1] * 4000})
    result = study.survival("months", "died", step=1, until=3, epsilon=1)
    assert result.columns["at_risk"] == approx([4000, 4000, 3000, 2000], abs=60)
    assert result.groups[0]["restricted_mean"] == approx(np.minimum(days, 3).mean(), abs=0.05)


@pytest.mark.parametrize("where", ["died = 0", "died = 0 OR arm = 'drug'", "arm = 'drug'", "age < 0"])
def test_group_without_events_has_unbounded_hazard_ratio(study, where):
    _, other = run_analysis(study, "survival", where=where, epsilon=HUGE_EPSILON).groups
    assert other["hazard_ratio_low"] == approx(0.001)
    assert (other["hazard_ratio_high"] < 0.5) if "OR" in where else (other["hazard_ratio_high"] == 1000)
    assert other["median"] is None


def test_table1_counts_are_consistent_under_noise(study):
    rows = study.table1(["grade", "died"], by="arm", epsilon=0.2).to_pandas()
    sizes = rows[rows.statistic == "n"].set_index("group").value.to_dict()
    for _, variable_rows in rows[rows.statistic.isin(["count", "missing"])].groupby("variable"):
        assert variable_rows.groupby("group").value.sum().to_dict() == sizes
    assert rows[rows.statistic == "percent"].groupby(["variable", "group"]).value.sum().tolist() == approx(
        [100] * 6
    )


@pytest.mark.parametrize("analysis", ARGUMENTS)
def test_noise_dominated_result_has_note(study, exact_results, analysis):
    assert "mostly noise" in repr(run_analysis(study, analysis, epsilon=0.001))
    assert "mostly noise" not in repr(exact_results[analysis])


@pytest.mark.parametrize(
    ("analysis", "changes", "message"),
    [
        ("table1", {"columns": []}, "from 1 to 200"),
        ("table1", {"columns": ["age", "AGE"]}, "age is named twice"),
        ("table1", {"columns": "free"}, "free has no bounds"),
        ("table1", {"columns": ["city"]}, "city has no public groups"),
        ("table1", {"quartiles": ["grade"]}, "quartiles names grade"),
        ("chi_square", {"second": "age"}, "age has no public groups"),
        ("chi_square", {"second": "grad"}, "Did you mean 'grade'"),
        ("t_test", {"by": "grade"}, "Choose two"),
        ("t_test", {"by": "grade", "groups": [1, 4]}, "'4' is not a group of grade"),
        ("t_test", {"by": "grade", "groups": np.array([2, 2])}, "twice"),
        ("t_test", {"column": "city"}, "a number is needed"),
        ("proportion_test", {"column": "grade"}, "which value"),
        ("survival", {"event": "grade"}, "true or false, or 0 or 1"),
        ("survival", {"time": "free"}, "free has no bounds"),
        ("survival", {"step": 0}, "above 0"),
        ("survival", {"step": float("nan")}, "above 0"),
        ("survival", {"until": float("inf")}, "above 0"),
        ("survival", {"horizon": 13}, "multiple of the step, 12"),
        ("survival", {"step": 1e-9}, "longer step"),
        ("survival", {"reference": "drugs"}, "Did you mean 'drug'"),
        ("survival", {"by": None, "reference": "drug"}, "needs by"),
    ],
)
def test_invalid_request_is_rejected_without_charge(study, analysis, changes, message):
    spent_before = study.spent
    with pytest.raises(veilsum.QueryError, match=message):
        run_analysis(study, analysis, **changes, epsilon=1)
    assert study.spent == spent_before


@pytest.mark.parametrize(
    ("analysis", "corrupt"),
    [
        ("table1", lambda answer: answer["lines"][1]["figures"].pop()),
        ("chi_square", lambda answer: answer["counts"].pop()),
        ("chi_square", lambda answer: answer["test"].update(p_value=2)),
        ("t_test", lambda answer: answer["by"]["labels"].pop()),
        ("t_test", lambda answer: answer.update(difference=[0, 1, 2, False])),
        ("table1", lambda answer: answer["lines"][1].update(figures=[[0, 1, 2, False]] * 3)),
        ("chi_square", lambda answer: answer.update(counts=[[0, 1, 2, False]] * 6)),
        ("survival", lambda answer: answer["curves"][1].update(hazard_ratio=[1, 2, 3, False])),
        ("survival", lambda answer: answer["curves"][0].update(events=[1, 2, 3, False])),
        ("survival", lambda answer: answer["times"].pop()),
        ("survival", lambda answer: answer["curves"].pop()),
        ("survival", lambda answer: answer["curves"][1].update(hazard_ratio=None)),
    ],
)
def test_malformed_stored_answer_does_not_decode(study, exact_results, analysis, corrupt):
    answer = study.charges[exact_results[analysis].to_dict()["number"] - 1]["answer"]
    msgspec.convert(answer, registry.StoredAnswer)
    corrupt(answer)
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(answer, registry.StoredAnswer)


def test_table1_has_text_and_detail_tables(exact_results):
    result = exact_results["table1"]
    lines = [line.split("  ") for line in result.table().splitlines()]
    assert [cell.strip() for cell in lines[2] if cell] == ["n", "240", "120", "120"]
    assert lines[4][:2] == ["", "mean (SD)"]
    (intervals,) = result.build_detail_blocks()
    assert intervals.header == ["", "Overall", *ARMS]
    assert len(intervals.rows) * 3 == sum(row["statistic"] != "smd" for row in result.rows)
    size = result.rows[0]
    assert intervals.rows[0][:2] == ["n", f"{size['value_low']} to {size['value_high']}"]


def test_curves_are_charted_with_their_numbers_at_risk(exact_results):
    result = exact_results["survival"]
    (chart,) = result.build_charts()
    last_curve = result.to_pandas().query("arm != 'drug'")
    assert [estimate.value for estimate in chart.series[-1].survival] == last_curve.survival.tolist()
    assert [estimate.value for estimate in chart.series[-1].at_risk] == last_curve.at_risk.tolist()
    figure = result.plot().figure
    figure.savefig(io.BytesIO(), format="svg")
    pyplot.close(figure)
