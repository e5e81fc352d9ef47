"""Intervals and marks for values that the grid of very wide bounds cannot resolve."""

import statistics

import pytest

from tests import studies

EPSILON = 1e10


def load_values(directory, values, low, high):
    columns = f"x = {{ min = {low}, max = {high} }}"
    return studies.load_study(directory, rows={"x": values}, columns=columns, budget="epsilon = 1e12")


@pytest.mark.parametrize("low", [0, 1, -1e9])
@pytest.mark.parametrize(("function", "expected"), [("SUM", 720), ("AVG", 18)])
def test_interval_covers_rounding_error(tmp_path, low, function, expected):
    result = load_values(tmp_path, [18] * 40, low, 1e9).query(f"SELECT {function}(x) AS y FROM data", EPSILON)
    assert result.rows[0]["y_low"] <= expected <= result.rows[0]["y_high"]
    assert result.mostly_noise == {"y": [0]}
    assert "the bounds of x are too wide" in str(result)


def test_unresolved_stddev_is_marked(tmp_path):
    values = [6, 7, 8] * 20
    study = load_values(tmp_path, values, 0, 80_000)
    result = study.query("SELECT STDDEV(x) AS y FROM data", EPSILON)
    assert result.rows[0]["y_low"] <= statistics.stdev(values) <= result.rows[0]["y_high"]
    assert result.mostly_noise == {"y": [0]}
    assert "the bounds of x are too wide" in str(result)
    assert "Rounding dominates the sd of x" in str(study.table1(["x"], quartiles=False, epsilon=EPSILON))


def test_resolved_estimates_are_not_marked(tmp_path):
    sql = "SELECT SUM(x), AVG(x), STDDEV(x), SUM(CASE WHEN x > 9 THEN 1 ELSE 0 END) FROM data"
    result = load_values(tmp_path, [6, 7, 8] * 20, 0, 100).query(sql, EPSILON)
    assert (result.mostly_noise, result.notes) == ({}, ())
