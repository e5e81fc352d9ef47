"""Expressions near the stated limits give exact results, and a compilation failure is not charged."""

import duckdb
import pytest

from veilsum import QueryError, Study
from veilsum.data import duckdb as duckdb_engine

CATEGORIES = [f"c{index}" for index in range(9000)]
ROWS = [(code, index % 7) for index, code in enumerate([*CATEGORIES[::3], "undeclared", ""])]


def format_list(start, count):
    return ", ".join(map(repr, CATEGORIES[start : start + count]))


def format_case(format_condition):
    branches = " ".join(f"WHEN {format_condition(index)} THEN {index % 9}" for index in range(200))
    return f"CASE {branches} ELSE 9 END"


EXPRESSIONS = {
    "in": f"IF(code IN ({format_list(0, 8000)}), 1, 0)",
    "equality": format_case(lambda index: f"code = 'c{index}'"),
    "inequality": format_case(lambda index: f"code <> 'c{index}' AND x = {index}"),
    "overlapping lists": format_case(lambda index: f"code IN ({format_list(index * 20, 35)})"),
    "long lists": format_case(lambda index: f"x > 2 AND code IN ({format_list(index * 40, 35)})"),
    "many operands": format_case(lambda index: f"x + {index} IN (205, 204, 203, 202, 201, 150)"),
    "short lists": format_case(lambda index: f"x = {index} AND code NOT IN ({format_list(index, 8)})"),
}


@pytest.fixture
def study(tmp_path):
    (tmp_path / "data.csv").write_text("code,x\n" + "".join(f"{code},{x}\n" for code, x in ROWS))
    (tmp_path / "study.toml").write_text(
        'name = "codes"\nunit = "row"\ndata = "data.csv"\nbudget = { epsilon = 1e12 }\n'
        f"[columns]\ncode = {{ values = {CATEGORIES} }}\nx = {{ min = 0, max = 6 }}\n"
    )
    return Study.load(tmp_path / "study.toml")


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_large_expression_matches_duckdb(study, tmp_path, name):
    sql = f"SELECT {EXPRESSIONS[name]} AS k, COUNT(*) AS n FROM data GROUP BY k"
    with duckdb.connect(config={"disabled_optimizers": "in_clause"}) as connection:
        connection.execute(
            "CREATE TABLE data AS SELECT NULLIF(code, 'undeclared') AS code, x FROM read_csv(?)",
            [str(tmp_path / "data.csv")],
        )
        expected = dict(connection.execute(sql).fetchall())
    assert {row["k"]: row["n"] for row in study.query(sql, epsilon=1e9).rows if row["n"]} == expected


def test_compilation_failure_is_rejected_before_the_charge(study, monkeypatch):
    study.query("SELECT COUNT(*) FROM data", epsilon=1)
    spent = study.spent
    monkeypatch.setattr(duckdb_engine, "format_sql", lambda _tree: "SELECT unknown_function()")
    with pytest.raises(QueryError, match="cannot compile the query"):
        study.query("SELECT SUM(x) FROM data", epsilon=1)
    assert study.spent == spent
