"""Queries in which a privacy unit has several rows, and partition selection."""

import math

import numpy as np
import pytest
from scipy import stats

import veilsum
from tests import studies
from tests.studies import HUGE_EPSILON, TRUST_MODELS
from veilsum import LedgerError, QueryError, Study

UNIT = '{ column = "id", max_rows = 2, max_groups = 1 }'
COLUMNS = (
    'x = { min = 0, max = 10 }\ncost = { min = -5, max = 10, max_total = 15 }\nk = { values = ["a", "b"] }'
)
# When the rows are distributed round-robin to three sites, each person is at one site.
ROWS = {
    "id": ["p", "q", "r", "p ", "q", "s", "p", "t", "u", "p"],
    "x": [10, 1, 2, 10, 3, 4, 4, 5, 6, 4],
    "cost": [10, 1, 2, 10, -3, 4, 5, 5, 6, 5],
    "k": ["a", "a", "a", "a", "a", "a", "b", "b", "b", "b"],
}
TEXT_COLUMNS = 'city = { type = "text" }\nx = { min = 0, max = 10 }\nk = { values = ["a", "b"] }'
BUDGET = "epsilon = 1e12\ndelta = 0.9"


@pytest.mark.parametrize("trust", TRUST_MODELS)
def test_contribution_bounds_are_applied_and_described(tmp_path, trust):
    study = studies.load_study(tmp_path, rows=ROWS, columns=COLUMNS, unit=UNIT, **TRUST_MODELS[trust])
    result = study.query(
        "SELECT COUNT(*) n, SUM(x) x, SUM(cost) cost, COUNT(DISTINCT id) p FROM data GROUP BY k", HUGE_EPSILON
    )
    assert result.columns["n"] == [5, 3, 0]
    assert result.columns["x"] == pytest.approx([20, 15, 0], abs=1e-4)
    assert result.columns["cost"] == pytest.approx([14, 16, 0], abs=1e-4)
    assert result.columns["p"] in ([4, 2, 0], [3, 3, 0])
    assert set(result.bounds) >= {
        "the rows of each id count as at most 2",
        "the total cost of each id scaled down to at most 15",
        "each id counts once",
    }
    assert "each id" in result.guarantee


def test_noise_scales_with_contribution_bounds(tmp_path):
    columns = f"g = {{ values = {list(range(20_000))} }}\nx = {{ min = -1, max = 1 }}\n"
    columns += "y = { min = -1, max = 1, max_total = 20 }"
    rows = {"id": [], "g": [], "x": [], "y": []}
    study = studies.load_study(
        tmp_path, rows=rows, columns=columns, unit='{ column = "id", max_rows = 8, max_groups = 3 }'
    )
    estimates = study.query(
        "SELECT SUM(x) x, SUM(y) y, COUNT(DISTINCT unit) p FROM data GROUP BY g", 0.3
    ).columns
    assert np.mean(np.square(estimates["x"])) == pytest.approx(2 * (8 / 0.1) ** 2, rel=0.11)
    assert np.mean(np.square(estimates["y"])) == pytest.approx(2 * (20 / 0.1) ** 2, rel=0.11)
    # The counts of empty groups are adjusted to their total, but each upper limit is the noisy count plus a margin.
    lower_quartile, upper_quartile = np.quantile(estimates["p_high"], [0.25, 0.75])
    assert upper_quartile - lower_quartile == pytest.approx(2 * np.log(2) * 3 / 0.1, rel=0.09)


def test_bounds_apply_to_groups_that_an_expression_merges(tmp_path):
    rows = {"id": ["p"] * 100, "g": range(100)}
    study = studies.load_study(
        tmp_path, rows=rows, columns=f"g = {{ values = {list(range(100))} }}", unit=UNIT
    )
    estimates = study.query(
        "SELECT COUNT(*) n, COUNT(DISTINCT id) p FROM data GROUP BY g >= 0", HUGE_EPSILON
    ).columns
    assert (estimates["n"], estimates["p"]) == ([0, 2, 0], [0, 1, 0])


def test_contribution_bounds_can_change_but_unit_cannot(tmp_path):
    path = studies.write_study(tmp_path, rows=ROWS, columns=COLUMNS, unit=UNIT)
    Study.load(path).count(epsilon=1)
    studies.replace_in_file(path, "max_rows = 2", "max_rows = 9")
    assert Study.load(path).count(epsilon=HUGE_EPSILON).rows[0]["count"] == 10
    studies.replace_in_file(path, 'column = "id"', 'column = "k"')
    with pytest.raises(LedgerError, match="unit changed"):
        Study.load(path)


def test_model_noise_scales_with_max_rows(tmp_path):
    def get_noise_scale(unit):
        study = studies.load_study(
            tmp_path, rows=ROWS, columns=COLUMNS.replace(", max_total = 15", ""), unit=unit
        )
        model = study.train("logistic", target="k", features=["x"], epsilon=1)
        return float(model.mechanism.split("scale ")[-1].split()[0]), model.bounds

    row_scale, _ = get_noise_scale(None)
    person_scale, bounds = get_noise_scale(UNIT)
    assert person_scale == pytest.approx(2 * row_scale, rel=1e-5)
    assert "at most 2 rows of each id used" in bounds


def test_selected_groups_support_every_aggregate(tmp_path):
    rows = {
        "city": ["北京", "Oslo", " oslo", "北京", "Rome", None, None],
        "x": [1, 2, 4, 3, 9, 9, 9],
        "k": ["a"] * 7,
    }
    study = studies.load_study(tmp_path, rows=rows, columns=TEXT_COLUMNS, budget=BUDGET)
    result = study.query(
        "SELECT city, k, COUNT(*) n, AVG(x) m, MEDIAN(x) q FROM data GROUP BY 1, 2 HAVING n > 0",
        HUGE_EPSILON,
        1e-7,
    )
    assert [(row["city"], row["k"], row["n"], round(row["m"], 3)) for row in result.rows] == [
        ("oslo", "a", 2, 3),
        ("北京", "a", 2, 2),
    ]
    assert (result.delta, float(study.spent.delta)) == (1e-7, 1e-7)
    assert "selected privately" in str(result)
    assert study.query("SELECT x FROM data GROUP BY x", HUGE_EPSILON, 1e-7).rows == [{"x": 9}]
    assert study.query("SELECT AVG(x), MEDIAN(x) FROM data WHERE x > 99 GROUP BY city", 1, 1e-7).rows == []


@pytest.mark.parametrize(
    ("unit", "max_groups"), [(None, 1), ('{ column = "id", max_rows = 4, max_groups = 2 }', 2)]
)
def test_key_of_one_person_is_selected_with_probability_delta(tmp_path, unit, max_groups):
    row_count = 40_000
    frame = {
        "city": [f"c{index}" for index in range(row_count)],
        "id": np.arange(row_count) // (4 if unit else 1),
    }
    study = Study.load(
        studies.write_study(tmp_path, columns='city = { type = "text" }', budget=BUDGET, unit=unit), frame
    )
    person_count = row_count / (4 if unit else 1)
    selected_count = len(study.query("SELECT city FROM data GROUP BY city", 1, 0.1).rows)
    low, high = stats.binom(int(person_count * max_groups), 0.1 / max_groups).interval(1 - 1e-9)
    assert low <= selected_count <= high


def test_selection_rate_matches_laplace_thresholding(tmp_path):
    frame = {"city": np.repeat(np.arange(20_000), 16).astype(str)}
    study = Study.load(
        studies.write_study(tmp_path, columns='city = { type = "text" }', budget=BUDGET), frame
    )
    selection_probability = stats.laplace.sf(1 - math.log(2e-7) - 16)
    low, high = stats.binom(20_000, selection_probability).interval(1 - 1e-9)
    assert low <= len(study.count(by="city", epsilon=1, delta=1e-7).rows) <= high


@pytest.mark.parametrize("sites", [0, 2])
def test_selection_is_rejected_without_delta(tmp_path, sites):
    study = studies.load_study(tmp_path, sites=sites, budget=BUDGET)
    with pytest.raises(QueryError, match="give the query a delta"):
        study.count(by="free", epsilon=1)
    assert study.charges == []


def test_declaration_of_unit_column_is_applied(tmp_path):
    rows = {"id": ["old", "new", "new"]}
    unit = '{ column = "id", max_rows = 2 }'
    study = studies.load_study(
        tmp_path, rows=rows, columns='id = { type = "text", recode = { old = "new" } }', unit=unit
    )
    assert study.count(epsilon=HUGE_EPSILON).rows[0]["count"] == 2
    with pytest.raises(veilsum.StudyError, match="is derived with sql"):
        studies.load_study(
            tmp_path, rows=rows, columns='x = { type = "text" }\nid = { sql = "x" }', unit=unit
        )
