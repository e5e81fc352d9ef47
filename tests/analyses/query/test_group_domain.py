"""Groups that WHERE or `nullable = false` rules out."""

import datetime
import itertools

import duckdb
import pytest

from tests import studies
from tests.studies import HUGE_EPSILON
from veilsum import Study

COLUMNS = """
kind = { values = ["a", "b", "c"] }
grade = { values = [1, 2, 3] }
age = { min = 0, max = 100 }
seen = { type = "date", min = 2024-01-01, max = 2024-04-30 }
"""
DAYS = ["2023-12-31", "2024-01-15", "2024-02-01", "2024-02-29", "2024-03-01", "2024-04-30", "2024-05-01"]
# Every combination of values, so that a group is possible exactly if DuckDB returns it.
RECORDS = list(
    itertools.product(
        ["a", "b", "c", None],
        [1, 2, 3, None],
        [-5, 10, 20, 30, 40, 50, 60, 70, 100, 150, None],
        [*map(datetime.date.fromisoformat, DAYS), None],
    )
)
MONTH = "DATE_TRUNC('month', seen)"
BAND = "BINS(age, 0, 20, 40, 60, 100)"
DUCKDB_GROUPS = {
    MONTH: "CASE WHEN seen BETWEEN '2024-01-01' AND '2024-04-30' THEN strftime(seen, '%Y-%m-01') END",
    BAND: """CASE WHEN age < 0 THEN NULL WHEN age < 20 THEN '[0, 20)' WHEN age < 40 THEN '[20, 40)'
        WHEN age < 60 THEN '[40, 60)' WHEN age <= 100 THEN '[60, 100]' END""",
}


@pytest.fixture(scope="module")
def study_path(tmp_path_factory):
    rows = dict(zip(["kind", "grade", "age", "seen"], zip(*RECORDS, strict=True), strict=True))
    rows["line"] = range(len(RECORDS))  # The loader skips a blank row.
    return studies.write_study(tmp_path_factory.mktemp("domain"), rows=rows, columns=COLUMNS)


@pytest.fixture(scope="module")
def study(study_path):
    return Study.load(study_path)


@pytest.fixture(scope="module")
def connection(study_path):
    with duckdb.connect() as connection:
        connection.read_csv(str(study_path.with_name("data.csv"))).create("data")
        yield connection


@pytest.mark.parametrize(
    ("groups", "where"),
    [
        (["kind"], "kind = 'b'"),
        (["kind"], "kind <> 'b' AND age > 50"),
        (["kind"], "kind = 'b' OR age > 50"),
        (["kind"], "NOT (kind IN ('a', 'c') OR age > 50)"),
        (["kind"], "kind IS NULL"),
        (["kind"], "(kind = 'a') IS NOT TRUE"),
        (["kind"], "COALESCE(kind, 'a') = 'a'"),
        (["kind"], "kind = 'a' AND kind = 'b'"),
        (["grade"], "grade > 1 AND age + grade > 3"),
        (["kind", "grade"], "(kind = 'a' AND grade = 1) OR (kind = 'c' AND grade >= 2)"),
        ([BAND], "age >= 20 AND age < 60"),
        ([BAND], "age BETWEEN 20 AND 40"),
        ([BAND], "age < 20 OR age > 60"),
        ([BAND], "age > 100"),
        (["age >= 65"], "age > 65"),
        (["age > 50 OR kind = 'a'"], "age > 50"),
        (["age > 50 AND kind = 'a'"], "age > 50"),
        (["age >= 65", BAND], "age IS NOT NULL"),
        (["age * 2 > 50"], "age * 2 > 50"),
        (["CASE WHEN kind = 'a' THEN 'x' WHEN grade = 1 THEN 'y' ELSE 'z' END"], "kind = 'b'"),
        ([MONTH], "seen >= '2024-02-29'"),
        ([MONTH], "seen > '2024-02-29' AND seen <= '2024-04-30'"),
        ([MONTH], f"{MONTH} > '2024-02-15'"),
        ([MONTH], "DATE_TRUNC('quarter', seen) = '2024-01-01'"),
        ([MONTH], "DATE_TRUNC('week', seen) = '2024-02-26'"),
    ],
)
def test_possible_groups_and_counts_match_duckdb(study, connection, groups, where):
    def build_sql(expressions):
        keys = ", ".join(f"{expression} AS key{index}" for index, expression in enumerate(expressions))
        return f"SELECT {keys}, COUNT(*) AS n FROM data WHERE {where} GROUP BY ALL"

    result = study.query(build_sql(groups), HUGE_EPSILON)
    expected = connection.execute(build_sql([DUCKDB_GROUPS.get(group, group) for group in groups])).fetchall()
    assert {tuple(row.values())[:-2] for row in result.rows} == set(expected)


def test_excluded_values_are_not_measured(tmp_path):

    study = studies.load_study(
        tmp_path, rows={"g": [1, 2]}, columns=f"g = {{ values = {list(range(3000))} }}"
    )
    # All 3,001² groups would exceed the limit on the number of sums.
    sql = "SELECT g, BINS(g, " + ", ".join(map(str, range(3001))) + ") AS b, COUNT(*) AS n FROM data"
    result = study.query(f"{sql} WHERE g IN (1, 2) GROUP BY ALL", HUGE_EPSILON)
    assert [(row["g"], row["b"], row["n"]) for row in result.rows] == [(1, "[1, 2)", 1), (2, "[2, 3)", 1)]


@pytest.mark.parametrize(
    ("group", "expected_keys"),
    [
        ("arm", ["N", "Y"]),
        ("arm = 'Y'", [False, True]),
        ("BINS(age, 0, 50, 100)", ["[0, 50)", "[50, 100]", None]),
        ("BINS(age, 0, 50)", ["[0, 50]", None]),
        ("DATE_TRUNC('year', seen)", ["2024-01-01", None]),
    ],
)
def test_non_nullable_column_has_a_null_group_only_for_out_of_range_rows(tmp_path, group, expected_keys):
    columns = """arm = { values = ["N", "Y"], nullable = false }
age = { min = 0, max = 100, nullable = false }
seen = { type = "date", min = 2024-01-01, max = 2024-12-31, nullable = false }"""
    rows = {"arm": ["N", "Y"], "age": [30, 170], "seen": ["2024-02-01", "2025-03-01"]}
    study = studies.load_study(tmp_path, rows=rows, columns=columns)
    result = study.query(f"SELECT {group} AS k, COUNT(*) AS n FROM data GROUP BY 1", HUGE_EPSILON)
    assert result.columns["k"] == expected_keys
    assert sum(result.columns["n"]) == 2


@pytest.mark.parametrize("where", ["gene = 'bb'", "gene IN ('bb')", "gene NOT IN ('BB', 'Bb')"])
def test_case_sensitive_values_are_distinct_groups(tmp_path, where):
    columns = 'gene = { values = ["BB", "Bb", "bb"], case_sensitive = true }'
    study = studies.load_study(tmp_path, rows={"gene": ["BB", "Bb", "bb", "bb"]}, columns=columns)
    result = study.query(f"SELECT gene, COUNT(*) AS n FROM data WHERE {where} GROUP BY gene", HUGE_EPSILON)
    assert [(row["gene"], row["n"]) for row in result.rows] == [("bb", 2)]
