"""Counts, sums and means by group."""

import math

import pytest

from tests import studies
from tests.analyses.query.sqlite_oracle import query_sqlite
from tests.studies import HUGE_EPSILON, ROWS, TRUST_MODELS


@pytest.fixture(scope="module", params=TRUST_MODELS)
def study(request, tmp_path_factory):
    return studies.load_study(tmp_path_factory.mktemp("sql"), **TRUST_MODELS[request.param])


@pytest.mark.parametrize(
    "select_list",
    [
        "COUNT(*)",
        "COUNT(1), COUNT({a}), COUNT(kind), COUNT(free)",
        "SUM({a}), SUM({g})",
        "COUNT(*), SUM({g})",
        "COUNT(*), COUNT({a}), SUM({a}), AVG({a}), AVG({g}), SUM(grade), COUNT(kind)",
        "SUM({a} * {g} - 3), AVG(ABS({g}) / 4.0), SUM(1), AVG(2), AVG(old), SUM(COALESCE({g}, -1))",
        "SUM(CASE WHEN age > 120 THEN {a} WHEN kind = 'a' THEN -1 ELSE 0 END), AVG(CASE grade WHEN 2 THEN {g} END)",
    ],
)
@pytest.mark.parametrize(
    "where",
    [
        "",
        "WHERE age > 120 OR kind IN ('a')",
        "WHERE NOT (gain BETWEEN -5 AND 0) AND grade IS NOT NULL",
        "WHERE old IS NOT TRUE AND free <> 5",
    ],
)
def test_estimates_match_sqlite_at_huge_epsilon(study, select_list, where):
    sql = f"SELECT {select_list} FROM data {where}"
    (row,) = study.query(sql.format(a="age", g="gain"), HUGE_EPSILON).rows
    (expected,) = query_sqlite(sql.format(a="clipped_age", g="clipped_gain"))
    assert list(row.values())[::3] == pytest.approx(expected, abs=1e-3)


def test_groups_are_declared_values_in_order_then_null(study):
    rows = study.query("SELECT kind, grade, COUNT(*) AS n FROM data GROUP BY 1, grade", HUGE_EPSILON).rows
    expected_keys = [(kind, grade) for kind in ("a", "b", None) for grade in (1, 2, 3, None)]
    assert [(row["kind"], row["grade"]) for row in rows] == expected_keys
    nonempty_groups = {(row["kind"], row["grade"], row["n"]) for row in rows if row["n"]}
    assert nonempty_groups == set(query_sqlite("SELECT kind, grade, COUNT(*) FROM data GROUP BY 1, 2"))
    assert list(rows[0]) == ["kind", "grade", "n", "n_low", "n_high"]


def test_group_by_bins_and_derived_columns(study):
    rows = study.query("SELECT COUNT(*) AS n FROM data GROUP BY band", HUGE_EPSILON).rows
    expected = [("[20, 40)", 1), ("[40, 60)", 2), ("[60, 100]", 1), (None, 2)]
    assert [(row["band"], row["n"]) for row in rows] == expected
    rows = study.query("SELECT gain > 0 AS up, SUM(grade) FROM data GROUP BY up", HUGE_EPSILON).rows
    assert [(row["up"], round(row["sum_grade"])) for row in rows] == [(False, 6), (True, 2), (None, 0)]


@pytest.mark.parametrize("special_value", [math.nan, math.inf, -math.inf, None])
def test_non_finite_or_null_value_does_not_change_result_shape(tmp_path, special_value):
    rows = {name: [values[0]] * 16 for name, values in ROWS.items()}
    rows["age"][3] = special_value
    rows["grade"][3] = special_value
    study = studies.load_study(tmp_path, rows=rows)
    sql = "SELECT COUNT(*), SUM(age), AVG(age) FROM data GROUP BY band, grade"
    first_rows = study.query(sql, 1).rows
    assert len(first_rows) == 16
    assert all(math.isfinite(value) for row in first_rows for value in list(row.values())[2:8])
    assert all(
        value is None or math.isfinite(value) for row in first_rows for value in list(row.values())[8:]
    )
    assert first_rows != study.query(sql, 1).rows


def test_estimates_are_feasible_and_noise_is_marked(tmp_path):
    study = studies.load_study(tmp_path, rows={name: values[:1] * 50 for name, values in ROWS.items()})
    result = study.query(
        "SELECT COUNT(*) AS n, SUM(age) AS s, AVG(age) AS m FROM data GROUP BY grade, band", 0.01
    )
    for row in result.rows:
        assert all(isinstance(row[key], int) for key in ("n", "n_low", "n_high"))
        assert 0 <= row["n_low"] <= row["n"] <= row["n_high"]
        assert 0 <= row["s_low"] <= row["s"] <= row["s_high"]
        assert row["m"] is None or 20 <= row["m_low"] <= row["m"] <= row["m_high"] <= 100
    assert min(len(result.mostly_noise[name]) for name in "ns") >= 8
    assert result.columns["m"].count(None) >= 8
    assert "mostly noise" in str(result)
    precise_result = study.query("SELECT COUNT(*), SUM(age), AVG(age) FROM data", 1000)
    assert not precise_result.mostly_noise
    assert "mostly noise" not in str(precise_result)


def test_mean_of_fifty_rows_at_small_epsilon_is_null_or_marked(tmp_path):
    study = studies.load_study(tmp_path, rows={"x": [165] * 50}, columns="x = { min = 140, max = 190 }")
    results = [study.query("SELECT AVG(x) FROM data", 0.1) for _ in range(20)]
    assert sum(bool(result.mostly_noise) or math.isnan(float(result)) for result in results) >= 15


def test_least_and_greatest_give_bounds_to_unbounded_column(tmp_path):
    study = studies.load_study(tmp_path)
    result = study.query("SELECT SUM(LEAST(GREATEST(free, 2), 5)) AS s FROM data", HUGE_EPSILON)
    assert result.rows[0]["s"] == pytest.approx(2 + 2 + 3 + 4 + 5 + 5, abs=1e-3)
