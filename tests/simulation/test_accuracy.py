"""The errors that `threats.plan` predicts, compared with real releases and with closed forms."""

import math

import numpy as np
import pytest

import veilsum
from tests import studies, test_every_analysis
from tests.conftest import require_torch
from veilsum import threats
from veilsum.data import loader
from veilsum.protocol.executor import AggregateEvaluator
from veilsum.simulation import monte_carlo

GROUP_COUNT = 8000  # An RMSE is then measured to 1.3%, and predicted to 0.7%.
HEIGHT_COLUMN = "height = { min = 140, max = 190 }"
GROUPED_COLUMNS = f"{HEIGHT_COLUMN}\ng = {{ values = {list(range(GROUP_COUNT - 1))} }}"
TRUST_OPTIONS = {
    name: options | {"trust": options.get("trust", "").replace("1e12", "12")}
    for name, options in studies.TRUST_MODELS.items()
}
MEAN_SQL = "SELECT AVG(height) AS v FROM data"
SUM_SQL = "SELECT SUM(height) AS v FROM data"


def get_chosen_errors(preview):
    """Return the predicted errors under the study's own trust model, by estimate."""
    return {row["estimate"]: row for row in preview.errors if row["chosen"]}


def write_height_study(directory, **options):
    return studies.write_study(directory, rows={"height": []}, columns=HEIGHT_COLUMN, **options)


@pytest.mark.parametrize("trust", TRUST_OPTIONS)
@pytest.mark.parametrize("row_count", [2000, 50])
def test_predictions_are_within_ten_percent_of_real_releases(tmp_path, monkeypatch, row_count, trust):
    heights = np.random.default_rng(1).normal(165, 8, row_count).clip(140, 190)
    rows = {"height": heights, "g": [0] * row_count}
    path = studies.write_study(
        tmp_path, rows=rows, columns=GROUPED_COLUMNS, budget="epsilon = 4", **TRUST_OPTIONS[trust]
    )
    true_values = {"COUNT(*)": row_count, "SUM(height)": heights.sum(), "AVG(height)": heights.mean()}
    predictions = {
        call: get_chosen_errors(
            threats.plan(path, row_count, sql=f"SELECT {call} AS v FROM data", epsilon=1)
        )["v"]
        for call in true_values
    }
    # Every group gets the first group's sums, so that one real release gives thousands of trials.
    compute_sums = AggregateEvaluator.compute_sums

    def repeat_first_group(*arguments):
        return np.tile(compute_sums(*arguments).reshape(GROUP_COUNT, -1)[0], GROUP_COUNT)

    monkeypatch.setattr(AggregateEvaluator, "compute_sums", repeat_first_group)
    study = veilsum.Study.load(path)
    for call, true_value in true_values.items():
        columns = study.query(f"SELECT g, {call} AS v FROM data GROUP BY g", epsilon=1).columns
        errors = np.array(columns["v"]) - true_value
        half_width = np.median(np.subtract(columns["v_high"], columns["v_low"])) / 2
        assert predictions[call]["mae"] == pytest.approx(np.abs(errors).mean(), rel=0.1), call
        assert predictions[call]["rmse"] == pytest.approx(np.sqrt(np.square(errors).mean()), rel=0.1), call
        assert predictions[call]["interval"] == pytest.approx(half_width, rel=0.1), call


def test_variance_of_each_trust_model_matches_formula(tmp_path):
    path = write_height_study(tmp_path, sites=5, trust="sites_per_person = 2", budget="epsilon = 1")
    errors = threats.plan(path, 10**9, sql=SUM_SQL, epsilon=0.5).errors
    central_variance = 2 * (2 * 190 / 0.5) ** 2
    ratios = {row["trust"]: row["rmse"] ** 2 / central_variance for row in errors}
    expected = {"central": 1, "local": 5, "distributed": 5 / 4, "enclave": 1, "layered": 1 + 5 / 4 / 16}
    assert ratios == pytest.approx(expected, rel=0.05)


def test_gaussian_error_is_predicted_for_zcdp_budget(tmp_path):
    path = write_height_study(tmp_path, budget="rho = 1\ndelta = 1e-6")
    predicted = get_chosen_errors(threats.plan(path, 1000, sql=SUM_SQL, rho=0.02))["v"]
    assert predicted["rmse"] == pytest.approx(190 / math.sqrt(2 * 0.02), rel=0.03)
    assert predicted["mae"] == pytest.approx(predicted["rmse"] * math.sqrt(2 / math.pi), rel=0.02)


def test_target_gives_required_epsilon_and_row_count(tmp_path):
    path = write_height_study(tmp_path)
    (requirement,) = threats.plan(path, 2000, sql=MEAN_SQL, epsilon=1, target=0.005).releases[0].needed
    # Half the difference of two Laplace draws of scale 50 / (n ε) has an MAE of 0.75 times that scale.
    assert requirement.cost == pytest.approx(0.75 * 50 / 2000 / 0.005, rel=0.06)
    assert requirement.rows == pytest.approx(0.75 * 50 / 0.005, rel=0.06)
    (requirement,) = threats.plan(path, 2000, sql=SUM_SQL, epsilon=1, target={"v": 95}).releases[0].needed
    assert (requirement.cost, requirement.rows) == (pytest.approx(2, rel=0.06), None)


def test_target_search_handles_slack_and_unreachable_targets(tmp_path):
    path = write_height_study(tmp_path)

    def find_requirement(target):
        (requirement,) = threats.plan(path, 10_000, sql=SUM_SQL, epsilon=1, target=target).releases[0].needed
        return requirement.cost, requirement.rows

    # The MAE of this sum is 190 / ε.
    assert find_requirement(19_000) == (pytest.approx(0.01, rel=0.11), 1)
    assert find_requirement(1e12) == (1e-5, 1)
    assert find_requirement(1e-6) == (None, None)


def test_small_row_count_gets_noise_warning(tmp_path):
    path = write_height_study(tmp_path, budget="epsilon = 1")
    weaknesses = threats.plan(path, 50, sql=MEAN_SQL, epsilon=0.1).threat_model.weaknesses
    assert [weakness.kind for weakness in weaknesses] == ["mostly noise", "starved"]
    assert not threats.plan(path, 2000, sql=MEAN_SQL, epsilon=0.1).threat_model.weaknesses


def test_filter_that_matches_no_row_is_explained(tmp_path):
    preview = threats.plan(write_height_study(tmp_path), 50, sql=f"{MEAN_SQL} WHERE height > 500", epsilon=1)
    assert "No synthetic row" in repr(preview)


@pytest.mark.parametrize("name", test_every_analysis.RELEASES)
def test_every_analysis_is_previewed_without_data_or_ledger(tmp_path, monkeypatch, name):
    require_torch(name in ("torch", "fedavg"))
    monkeypatch.setattr(monte_carlo, "MIN_SEQUENTIAL_TRIALS", 2)
    monkeypatch.setattr(monte_carlo, "SEQUENTIAL_CPU_SECONDS", 0)
    path = test_every_analysis.write_release_study(tmp_path, name, "local" if name == "fedavg" else "central")
    studies.replace_in_file(path, "epsilon = 1e6", "epsilon = 0.5")
    path.with_name("t.ledger").write_text("not a ledger")
    original_files = sorted(path.parent.iterdir())
    load_dataset = loader.load_dataset

    def load_frame_only(source, frame):
        assert frame, "The preview read a data file."
        return load_dataset(source, frame)

    monkeypatch.setattr(loader, "load_dataset", load_frame_only)
    preview = threats.plan(path, 3000)
    forecast = preview.releases[-1]
    assert sorted(path.parent.iterdir()) == original_files
    if name in ("range", "torch", "fedavg", "synthesis"):
        assert forecast.note
        assert not forecast.errors
    else:
        expected_models = {"central"} if name == "selection" else set(studies.TRUST_MODELS)
        assert {error.trust for error in forecast.errors} >= expected_models
        assert all(0 <= error.mae <= error.rmse * (1 + 1e-9) < 3000 for error in forecast.errors)
        assert max(error.mae for error in forecast.errors) > 0
    assert "Predicted error of tested" in repr(preview)


def test_preview_with_person_unit_dates_and_estimated_bounds(tmp_path):
    columns = "cost = { min = 0, max = 10, max_total = 30 }\nseen = { min = 2020-01-01, max = 2021-12-31 }\n"
    releases = {
        "wide": 'find = "range"\ncolumn = "free"',
        "late": 'sql = "SELECT AVG(free) FROM data"\nusing = "wide"',
        "total": "sql = \"SELECT DATE_TRUNC('year', seen), SUM(cost) AS v FROM data GROUP BY 1 HAVING v < 0\"",
    }
    path = studies.write_study(
        tmp_path,
        columns=columns + 'free = { type = "number" }',
        unit='{ column = "id", max_rows = 5 }',
        extra="".join(f"[releases.{name}]\n{keys}\nepsilon = 1\n" for name, keys in releases.items()),
    )
    preview = threats.plan(path, 1000)
    assert "bounds that 'wide' finds" in preview.releases[1].note
    assert get_chosen_errors(preview)["v"]["mae"] == pytest.approx(30, rel=0.04)


def test_plotted_error_halves_when_epsilon_doubles(tmp_path):
    preview = threats.plan(write_height_study(tmp_path), 2000, sql=MEAN_SQL, epsilon=1)
    (axes,) = preview.plot(tmp_path / "errors.svg").axes
    assert [label.get_text() for label in axes.get_yticklabels()][1:3] == ["ε = 0.5", "chosen: ε = 1"]
    widths = np.array([line[1, 0] - line[0, 0] for line in axes.collections[0].get_segments()])
    assert widths[:-1] / widths[1:] == pytest.approx(2, rel=0.05)
    assert (tmp_path / "errors.svg").read_bytes().count(b"<svg") == 1
    for invalid_name in ("errors.txt", "absent/errors.png"):
        with pytest.raises(veilsum.InputError, match=invalid_name):
            preview.plot(tmp_path / invalid_name)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"rows": 0}, "rows is 0, but must be an integer"),
        ({"rows": 1.5}, "rows is 1.5, but must be an integer"),
        ({"rows": 2**33}, "must be an integer"),
        ({"target": 1}, "Pass rows"),
        ({"rows": 9, "target": math.nan}, "above 0"),
        ({"rows": 9, "sites": 1}, "sites is 1, but must be an integer"),
        ({"epsilon": 1}, "its sql"),
        ({"sql": MEAN_SQL}, "State epsilon"),
        ({"sql": "SELECT height FROM data", "epsilon": 1}, "height"),
        ({"rows": 9, "sql": MEAN_SQL, "epsilon": 1, "target": {"w": 1}}, "no estimate 'w'"),
    ],
)
def test_error_names_invalid_argument(tmp_path, arguments, expected_message):
    with pytest.raises(veilsum.InputError, match=expected_message):
        threats.plan(write_height_study(tmp_path), **arguments)


def test_null_trials_count_as_mostly_noise(tmp_path):
    sql = "SELECT MEDIAN(height) AS v FROM data"
    errors = get_chosen_errors(threats.plan(write_height_study(tmp_path), 5, sql=sql, epsilon=0.1))["v"]
    assert errors["mostly_noise"]
    assert errors["interval"] == 25
