"""HAVING, ORDER BY, LIMIT and OFFSET."""

import datetime

import duckdb
import pytest

from tests import studies
from tests.analyses.query.sqlite_oracle import query_sqlite
from tests.studies import HUGE_EPSILON
from veilsum import QueryError


@pytest.mark.parametrize(
    "clauses",
    [
        "HAVING n > 1",
        "HAVING COUNT(*) >= 1 AND grade IS NOT NULL ORDER BY grade DESC",
        "HAVING SUM(grade) > 2.5 OR grade IN (1) ORDER BY 2 DESC, 1 NULLS LAST",
        "HAVING CASE WHEN grade = 1 THEN 0 ELSE n / 2.0 END BETWEEN 0.5 AND 1 ORDER BY -grade NULLS FIRST",
        "HAVING NOT (grade > 1) OR COALESCE(grade, 9) = 9 ORDER BY grade NULLS LAST LIMIT 1 OFFSET 1",
        "ORDER BY COUNT(gain) DESC, grade NULLS LAST LIMIT 2",
        "HAVING n > 99",
    ],
)
def test_having_order_and_limit_match_sqlite(tmp_path, clauses):
    sql = f"SELECT grade, COUNT(*) AS n FROM data GROUP BY grade {clauses}"
    result = studies.load_study(tmp_path).query(sql, HUGE_EPSILON)
    actual = [(row["grade"], row["n"]) for row in result.rows]
    expected = query_sqlite(sql)
    if "ORDER" in clauses:
        assert actual == expected
    else:
        assert set(actual) == set(expected)
    assert list(result.to_pandas().columns) == ["grade", "n", "n_low", "n_high"]
    assert "interval" in str(result)


def test_clauses_use_noisy_values_and_noise_marks_follow_rows(tmp_path):
    rows = {"g": [0] * 5000 + list(range(1, 300)) * 10}
    study = studies.load_study(tmp_path, rows=rows, columns=f"g = {{ values = {list(range(300))} }}")
    result = study.query("SELECT g, COUNT(*) AS n FROM data GROUP BY g HAVING n > 0 ORDER BY n DESC", 0.1)
    counts = [row["n"] for row in result.rows]
    assert len(counts) > 50
    assert counts == sorted(counts, reverse=True)
    assert result.rows[0]["g"] == 0
    assert len(counts) - 1 in result.mostly_noise["n"]
    assert 0 not in result.mostly_noise["n"]


def test_bins_sort_by_edges_and_nulls_sort_last(tmp_path):
    sql = "SELECT BINS(age, 5, 40, 100, 200) AS b, COUNT(*) AS n FROM data GROUP BY b ORDER BY b DESC"
    rows = studies.load_study(tmp_path).query(sql, HUGE_EPSILON).rows
    assert [(row["b"], row["n"]) for row in rows] == [
        ("[100, 200]", 1),
        ("[40, 100)", 3),
        ("[5, 40)", 1),
        (None, 1),
    ]


@pytest.mark.parametrize(
    "clauses", ["HAVING age > 1", "ORDER BY gain", "LIMIT -1", "LIMIT age", "HAVING MAX(age) > 1"]
)
def test_clauses_cannot_refer_to_raw_rows(tmp_path, clauses):
    with pytest.raises(QueryError):
        studies.load_study(tmp_path).query(f"SELECT COUNT(*) FROM data GROUP BY kind {clauses}", 1)


@pytest.mark.parametrize("sites", [0, 2])
@pytest.mark.parametrize(
    ("group", "first_label", "group_count", "expected_counts"),
    [
        ("DATE_TRUNC('year', seen)", "2023-01-01", 2, {"2023-01-01": 1, "2024-01-01": 2, None: 2}),
        ("DATE_TRUNC('QUARTER', seen)", "2023-10-01", 2, {"2023-10-01": 1, "2024-01-01": 2, None: 2}),
        (
            "DATE_TRUNC('month', seen)",
            "2023-12-01",
            4,
            {"2023-12-01": 1, "2024-02-01": 1, "2024-03-01": 1, None: 2},
        ),
        ("DATE_TRUNC('week', seen)", "2023-12-11", 12, {"2023-12-25": 1, "2024-02-26": 2, None: 2}),
        ("seen", "2023-12-15", 79, {"2023-12-31": 1, "2024-02-29": 1, "2024-03-01": 1, None: 2}),
    ],
)
def test_date_groups_come_from_declared_range(
    tmp_path, sites, group, first_label, group_count, expected_counts
):
    rows = {"seen": ["2023-12-31", "2024-02-29", "2024-03-01", datetime.date(1999, 1, 1), None], "x": [1] * 5}
    columns = 'seen = { type = "date", min = 2023-12-15, max = 2024-03-02 }'
    study = studies.load_study(tmp_path, rows=rows, columns=columns, sites=sites)
    sql = f"SELECT {group} AS d, COUNT(*) AS n FROM data GROUP BY {group}"
    result_rows = study.query(sql, HUGE_EPSILON, name="dates").rows
    assert (result_rows[0]["d"], len(result_rows)) == (first_label, group_count + 1)
    assert {row["d"]: row["n"] for row in result_rows if row["n"]} == expected_counts
    assert study.query(sql, HUGE_EPSILON, name="dates").replayed
    filtered_rows = study.query(f"{sql} HAVING d >= '2024-01-01' AND n > 0", HUGE_EPSILON).rows
    assert len(filtered_rows) == len(expected_counts) - 2


def test_having_with_undeclared_value_is_rejected_without_charge(tmp_path):
    study = studies.load_study(tmp_path)
    with pytest.raises(QueryError, match="'nope' is not a declared value"):
        study.query("SELECT kind, COUNT(*) FROM data GROUP BY kind HAVING kind = 'nope'", 1)
    assert study.spent.epsilon == 0


@pytest.mark.parametrize(
    ("select_list", "clauses"),
    [
        ("grade AS g, COUNT(*) AS grade", "GROUP BY grade HAVING grade > 2"),
        ("grade AS g, COUNT(*) AS grade", "GROUP BY 1 HAVING grade >= 2 ORDER BY 1"),
        ("grade AS g, COUNT(*) AS grade", "GROUP BY g HAVING g > 0 ORDER BY grade"),
        ("grade AS g, COUNT(*) AS grade", "GROUP BY g HAVING g > 0 ORDER BY grade + 0"),
        ("grade AS g, COUNT(*) AS grade", "GROUP BY g HAVING g > 0 ORDER BY data.grade"),
        ("grade, SUM(age) AS age", "GROUP BY 1 HAVING age > 10 ORDER BY age"),
        ("grade, COUNT(*) AS age", "GROUP BY 1 HAVING AVG(age) > 20"),
        ("age > 5 AS old, COUNT(*) AS age", "GROUP BY 1 HAVING age > 5"),
        ("age > 5 AS old, COUNT(*) AS n", "GROUP BY 1 HAVING age > 5"),
        ("age > 5 AS age, COUNT(*) AS n", "GROUP BY 1 HAVING age"),
        ("grade AS ward, ward AS grade, COUNT(*) AS n", "GROUP BY 1, 2 HAVING grade = 2 AND n > 0"),
    ],
)
def test_names_resolve_as_in_duckdb(tmp_path, select_list, clauses):
    rows = {"grade": [1, 1, 2, 3, 3, 3], "age": [10, 25, 30, 1, 1, 2], "ward": [2, 2, 1, 3, 3, 3]}
    columns = "grade = { values = [1, 2, 3] }\nward = { values = [1, 2, 3] }\nage = { min = 0, max = 100 }"
    sql = f"SELECT {select_list} FROM data {clauses}"
    result = studies.load_study(tmp_path, rows=rows, columns=columns).query(sql, HUGE_EPSILON)
    actual = [[row[name] for name in (*result.keys, *result.estimates)] for row in result.rows]
    studies.write_csv(tmp_path / "oracle.csv", rows)
    with duckdb.connect() as connection:
        connection.read_csv(str(tmp_path / "oracle.csv")).create("data")
        expected = connection.execute(sql).fetchall()
    assert actual == [pytest.approx(list(row)) for row in expected]
