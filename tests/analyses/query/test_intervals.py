"""Intervals of expressions of noisy values, and the errors that EXPLAIN predicts."""

import numpy as np
import pytest

import veilsum

GROUP_COUNT = 400
ROWS_PER_GROUP = 100


@pytest.fixture(scope="module")
def study():
    config = {
        "name": "groups",
        "unit": "row",
        "budget": {"epsilon": 100, "delta": 1e-3},
        "columns": {
            "g": {"values": list(range(GROUP_COUNT)), "nullable": False},
            "x": {"min": 0, "max": 10},
            "y": {"min": 0, "max": 10},
        },
    }
    groups = np.repeat(np.arange(GROUP_COUNT), ROWS_PER_GROUP)
    return veilsum.Study.from_dict(
        config, data={"g": groups, "x": np.full(groups.size, 4), "y": np.full(groups.size, 8)}, directory=None
    )


def read_estimates(result):
    return (np.array(result.columns[f"e{suffix}"], float) for suffix in ("", "_low", "_high"))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("SUM(x) / SUM(y)", 0.5),
        ("SUM(x) / (SUM(x) + SUM(y))", 1 / 3),
        ("ABS(2 * SUM(x) - SUM(y))", 0),
        ("LN(SUM(y))", np.log(800)),
        ("SUM(SUM(x)) OVER (PARTITION BY g % 200)", 800),
    ],
)
def test_interval_covers_and_is_not_much_wider_than_the_error(study, expression, expected):
    value, low, high = read_estimates(
        study.query(f"SELECT g, {expression} AS e FROM data GROUP BY g", epsilon=1)
    )
    assert (
        np.mean((low <= expected) & (expected <= high)) > 0.87
    )  # 200 trials at 95% fall below this 1 in 10^5 times
    assert np.mean(high - low) / 2 < 2.2 * np.quantile(np.abs(value - expected), 0.95)


def test_interval_is_unbounded_if_the_divisor_may_be_zero(study):
    result = study.query("SELECT g, 1 / (2 * SUM(x) - SUM(y) + 0.001) AS e FROM data GROUP BY g", epsilon=1)
    _, low, high = read_estimates(result)
    assert np.mean(np.isnan(low) & np.isnan(high)) > 0.9
    assert len(result.mostly_noise["e"]) > 0.9 * GROUP_COUNT
    assert "e" in str(result)


def test_explain_predicts_the_error_at_no_cost(study):
    sql = "SELECT g, SUM(x) AS e, AVG(y) AS m FROM data GROUP BY g"
    spent = study.spent
    total, mean = study.query(f"explain {sql}", epsilon=1).rows
    assert study.spent == spent
    assert (total["bounds"], total["share"], total["groups"]) == ("x clipped to [0, 10]", 0.5, GROUP_COUNT)
    assert total["error"] == pytest.approx(20 * np.log(20), rel=0.01)  # Laplace noise of scale 10 / 0.5
    errors = np.abs(np.array(study.query(sql, epsilon=1).columns["m"]) - 8)
    assert 0.8 < np.mean(errors <= mean["error"] / ROWS_PER_GROUP) < 0.995
