import pytest

from tests import studies
from veilsum import QueryError

WHERE_PREFIX = "SELECT COUNT(*) FROM data WHERE "


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT SUM(free) FROM data", "no bounds"),
        ("SELECT AVG(age / gain) FROM data", "no bounds"),
        ("SELECT SUM(kind) FROM data", "kind is text"),
        ("SELECT SUM(aeg) FROM data", "Did you mean 'age'"),
        ("SELECT age FROM data", "raw column"),
        ("SELECT * FROM data", "raw rows"),
        ("SELECT MAX(age) FROM data", r"MAX\(age\) is not supported"),
        ("SELECT SUM(DISTINCT age) FROM data", "DISTINCT"),
        ("SELECT COUNT(age, gain) FROM data", "not supported"),
        ("SELECT SUM(SUM(age)) FROM data", "not supported"),
        ("SELECT COUNT(*) OVER () FROM data", "OVER"),
        ("SELECT COUNT(*) AS n, SUM(age) AS n_low FROM data", "Rename"),
        ("SELECT COUNT(*) FROM data GROUP BY age", "no public groups"),
        ("SELECT COUNT(*) FROM data GROUP BY 7", "positions"),
        ("SELECT COUNT(*) FROM data JOIN data b ON true", "each row is a privacy unit"),
        ("SELECT COUNT(*) FROM data, data", "two tables named"),
        ("SELECT COUNT(*) FROM data TABLESAMPLE (10)", "SAMPLE"),
        ("SELECT COUNT(*) FROM read_csv('data.csv')", "(?i)read_csv"),
        ("SELECT COUNT(*) FROM patients", "named data"),
        ("SELECT COUNT(*)", "FROM data"),
        ("SELECT COUNT(*) FROM data; DROP TABLE data", "several statements"),
        ("DELETE FROM data", "DELETE"),
        ("", "empty"),
        ("SELECT 'open", "unclosed"),
        (WHERE_PREFIX, "cannot be read"),
        (WHERE_PREFIX + "error('x')", "(?i)error.*not supported"),
        (WHERE_PREFIX + "kind = 'c'", "not a declared value"),
        (WHERE_PREFIX + 'kind = "a"', "single quotes"),
        (WHERE_PREFIX + "age = NULL", "IS NULL"),
        (WHERE_PREFIX + "age", "true or false"),
        (WHERE_PREFIX + "age > 1e999", "finite"),
        (WHERE_PREFIX + "age BETWEEN SYMMETRIC 2 AND 1", "SYMMETRIC"),
        pytest.param(WHERE_PREFIX + "(" * 5000 + "old" + ")" * 5000, "nested", id="parentheses"),
        pytest.param(WHERE_PREFIX + "NOT " * 5000 + "old", "Simplify", id="nots"),
        pytest.param(WHERE_PREFIX + "age + " * 5000 + "1 > 0", "Simplify", id="chain"),
        pytest.param(WHERE_PREFIX + " " * 200_000, "longer", id="long"),
    ],
)
def test_unsupported_query_is_rejected_without_charge(tmp_path, sql, message):
    study = studies.load_study(tmp_path)
    with pytest.raises(QueryError, match=message):
        study.query(sql, 1)
    assert study.charges == []
