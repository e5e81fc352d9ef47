"""Tests of the `Study` methods that build SQL, and of bounds passed with `using`."""

import json

import numpy as np
import pytest

from tests import studies
from tests.studies import HUGE_EPSILON, TRUST_MODELS
from veilsum import QueryError, Study

RANGE_RELEASES = """
[releases.range]
find = "range"
column = "x"
epsilon = 1e9  # At a realistic ε, up to 1 search in 10,000 selects a distant empty bin.
[releases.mean]
sql = "SELECT AVG(x) AS x FROM data"
using = "range"
epsilon = 1
"""


def test_query_methods_return_exact_values_at_huge_epsilon(tmp_path):
    study = studies.load_study(tmp_path)
    counts = study.count(by=["kind"], where="age > 40 OR gain < 0", epsilon=HUGE_EPSILON)
    assert counts.columns["count"] == [2, 2, 1]
    assert study.sum("gain", epsilon=HUGE_EPSILON).rows[0]["sum"] == pytest.approx(-54)
    means = study.mean("AGE", by="old", epsilon=HUGE_EPSILON)
    assert means.columns["mean"][:2] == pytest.approx([125 / 3, 85])
    assert study.quantile("age", epsilon=HUGE_EPSILON).rows[0]["quantile"] == pytest.approx(50, abs=0.1)
    assert study.quantile("age", np.array([0.25, 0.75]), epsilon=HUGE_EPSILON).estimates == ["q25", "q75"]
    assert study.histogram("grade", epsilon=HUGE_EPSILON).columns["count"] == [1, 2, 1, 2]
    assert study.histogram("age", epsilon=HUGE_EPSILON).columns["age"][:2] == ["[20, 28)", "[28, 36)"]
    assert study.histogram("gain", [-99, -0.5, 9], epsilon=HUGE_EPSILON).columns["count"] == [2, 3, 1]


def test_column_names_and_filters_cannot_inject_sql(tmp_path):
    study = studies.load_study(tmp_path, rows={'a" b': [1, 2]}, columns="'a\" b' = { min = 0, max = 9 }")
    assert study.sum('a" b', epsilon=HUGE_EPSILON).rows[0]["sum"] == pytest.approx(3)
    for where in ("1 = 1 GROUP BY 1", "1 = 1; SELECT 1", "1 = 1) UNION (SELECT 1"):
        with pytest.raises(QueryError):
            study.count(where=where, epsilon=1)


def test_quoted_identifier_differs_from_numeric_literal(tmp_path):
    study = studies.load_study(tmp_path, rows={"2020": [1, 2]}, columns="2020 = { min = 0, max = 9 }")
    study.query(np.str_("SELECT SUM(2020) v FROM data"), 1, name="v")
    with pytest.raises(QueryError, match="different sql"):
        study.query('SELECT SUM("2020") v FROM data', 1, name="v")


@pytest.mark.parametrize("trust", TRUST_MODELS)
def test_estimated_range_bounds_later_releases(tmp_path, trust):
    values = np.random.default_rng(0).normal(165, 8, 20_000)
    rows = {"x": values.tolist(), "y": (values > 165).tolist()}
    columns = 'x = { type = "number" }\ny = { type = "bool" }'
    path = studies.write_study(
        tmp_path, rows=rows, columns=columns, extra=RANGE_RELEASES, **TRUST_MODELS[trust]
    )
    study = Study.load(path)
    with pytest.raises(QueryError, match="no earlier release"):
        study.mean("x", epsilon=1, using="range")
    results = study.run()
    (bounds,) = results["range"].rows
    assert results["mean"].rows[0]["x"] == pytest.approx(values.mean(), abs=0.5)
    assert f"x clipped to [{bounds['min']:g}, {bounds['max']:g}]" in results["mean"].bounds
    model = study.train("logistic", target="y", features=["x"], epsilon=5, using=results["range"])
    assert model.predict({"x": [150, 180]}).tolist() == [False, True]
    with pytest.raises(QueryError, match="no bounds"):
        study.mean("x", epsilon=1)


def test_estimated_max_rows_applies_on_the_command_line(tmp_path):
    rows = {"id": np.arange(6000) // 3, "x": [1] * 6000}
    path = studies.write_study(
        tmp_path, rows=rows, columns="x = { min = 0, max = 1 }", unit='{ column = "id", max_rows = 1 }'
    )
    assert "using = 'max_rows'" in studies.run_command("find", path, "max_rows", "--epsilon", 100).stdout
    arguments = ["query", path, "SELECT COUNT(*) n FROM data", "--epsilon", HUGE_EPSILON, "--format", "json"]
    assert json.loads(studies.run_command(*arguments).stdout)["rows"][0]["n"] == 2000
    assert json.loads(studies.run_command(*arguments, "--using", "max_rows").stdout)["rows"][0]["n"] == 6000


def test_histogram_uses_estimated_range_for_bin_edges(tmp_path):
    study = studies.load_study(
        tmp_path, rows={"u": list(range(1000, 2000))}, columns='u = { type = "number" }'
    )
    rows = study.histogram("u", 4, using=study.find("range", "u", epsilon=100), epsilon=HUGE_EPSILON).rows
    assert len(rows) == 5
    assert sum(row["count"] for row in rows[:4]) > 950
