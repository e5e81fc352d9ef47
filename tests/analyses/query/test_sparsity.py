"""Groups that cannot be told from empty, and the totals of sparse tables."""

import json
import math

import numpy as np
import pytest

from tests import studies
from tests.studies import HUGE_EPSILON, TRUST_MODELS

WARD_COLUMNS = 'ward = { values = ["A", "B", "C", "D"] }\nweight = { min = 0, max = 500 }'
# Ward C is empty, and ward D has rows but no weights.
WARD_ROWS = {"ward": ["A", "B", "D", "B"] * 100, "weight": [70, 80, None, 80] * 100}


@pytest.mark.parametrize("trust", TRUST_MODELS)
def test_statistics_without_values_are_null(tmp_path, trust):
    study = studies.load_study(tmp_path, rows=WARD_ROWS, columns=WARD_COLUMNS, **TRUST_MODELS[trust])
    sql = "SELECT COUNT(*) n, AVG(weight) m, STDDEV(weight) s, MEDIAN(weight) q FROM data GROUP BY ward"
    result = study.query(sql, HUGE_EPSILON)
    assert result.columns["n"] == [100, 200, 0, 100, 0]
    for name, expected in {"m": [70, 80], "s": [0, 0], "q": [70, 80]}.items():
        assert result.columns[name][:2] == pytest.approx(expected, abs=0.2)
        for suffix in ("", "_low", "_high"):
            assert result.columns[name + suffix][2:] == [None] * 3
    assert all(index < 2 for indices in result.mostly_noise.values() for index in indices)


@pytest.mark.parametrize(
    ("order", "expected_ward"),
    [
        ("AVG(weight) DESC", "B"),
        ("AVG(weight)", "A"),
        ("AVG(weight) NULLS FIRST", "D"),
        ("MEDIAN(weight) DESC", "B"),
        ("COUNT(*), ward", "A"),
        ("SUM(weight)", "D"),
    ],
)
def test_empty_groups_sort_last(tmp_path, order, expected_ward):
    study = studies.load_study(tmp_path, rows=WARD_ROWS, columns=WARD_COLUMNS)
    sql = f"SELECT ward, COUNT(*) FROM data GROUP BY ward ORDER BY {order}"
    wards = study.query(sql, HUGE_EPSILON).columns["ward"]
    assert wards[0] == expected_ward
    assert set(wards[3:]) == {"C", None}


def test_ordering_by_key_keeps_empty_groups_in_position(tmp_path):
    study = studies.load_study(tmp_path, rows=WARD_ROWS, columns=WARD_COLUMNS)
    result = study.query("SELECT ward, COUNT(*) FROM data GROUP BY ward ORDER BY ward DESC", HUGE_EPSILON)
    assert result.columns["ward"] == ["D", "C", "B", "A", None]


@pytest.mark.parametrize("function", ["AVG", "MEDIAN"])
@pytest.mark.parametrize("delta", [0, 1e-7])
def test_noise_rarely_ranks_one_of_many_empty_groups_first(tmp_path, function, delta):
    study = studies.load_study(
        tmp_path,
        rows={"g": [0, 1] * 3000, "x": [10, 100] * 3000},
        columns=f"g = {{ values = {list(range(100))} }}\nx = {{ min = 0, max = 500 }}",
        budget="epsilon = 1e12\ndelta = 1e-4",
    )
    sql = f"SELECT g, {function}(x) AS a FROM data GROUP BY g ORDER BY a DESC LIMIT 1"
    assert sum(study.query(sql, 1, delta=delta).rows[0]["g"] == 1 for _ in range(20)) >= 17


def test_null_estimate_is_rendered_and_replayed(tmp_path):
    study = studies.load_study(tmp_path, rows=WARD_ROWS, columns=WARD_COLUMNS)
    sql = "SELECT AVG(weight) AS m FROM data WHERE ward = 'C'"
    result = study.query(sql, HUGE_EPSILON, name="empty")
    assert json.loads(json.dumps(result.to_dict()))["rows"] == [{"m": None, "m_low": None, "m_high": None}]
    assert math.isnan(float(result))
    assert "null" in result.table()
    assert "null" in result._repr_html_()
    assert result.to_pandas()["m"].isna().all()
    assert study.query(sql, HUGE_EPSILON, name="empty").rows == result.rows


@pytest.mark.parametrize(
    ("select_list", "unit"),
    [
        ("COUNT(*) AS v", None),
        ("SUM(x) AS v", None),
        ("SUM(-x) AS v", None),
        ("COUNT(*) AS v, AVG(x)", None),
        ("SUM(x) AS v, VARIANCE(x), COUNT(*)", None),
        ("COUNT(DISTINCT unit) AS v", '{ column = "id", max_rows = 1, max_groups = 1 }'),
        ("SUM(capped) AS v", '{ column = "id", max_rows = 1 }'),
    ],
)
def test_total_of_sparse_table_is_unbiased(tmp_path, select_list, unit):
    rows = {"g": [0] * 200 + list(range(1, 101)), "x": [1] * 300, "capped": [1] * 300, "id": list(range(300))}
    columns = f"g = {{ values = {list(range(2000))} }}\nx = {{ min = 0, max = 1 }}"
    if unit:
        columns += "\ncapped = { min = 0, max = 1, max_total = 1 }"
    study = studies.load_study(tmp_path, rows=rows, columns=columns, unit=unit)
    sign = -1 if "-x" in select_list else 1
    totals = []
    for _ in range(8):
        result = study.query(f"SELECT {select_list} FROM data GROUP BY g", 1)
        value, low, high = (np.array(result.columns[name]) for name in ("v", "v_low", "v_high"))
        assert np.all((sign * value >= 0) & (low <= value) & (value <= high))
        totals.append(sign * value.sum())
    # The standard error is at most 40. Flooring each cell at zero would give more than 1,100.
    assert np.mean(totals) == pytest.approx(300, abs=200)


def test_large_count_is_not_moved_by_the_noise_of_empty_groups(tmp_path):
    columns = f"g = {{ values = {list(range(5000))} }}"
    study = studies.load_study(tmp_path, rows={"g": [0] * 200}, columns=columns)
    counts = [study.count(by="g", epsilon=1).rows[0]["count"] for _ in range(12)]
    # Its own noise exceeds 20 with probability 2e-9. The empty groups' total has a standard deviation of 100.
    assert counts == pytest.approx([200] * 12, abs=20)
