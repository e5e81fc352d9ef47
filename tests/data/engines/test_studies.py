"""End-to-end studies on databases, through the public API."""

import functools
import os

import numpy as np
import pytest

import veilsum
from tests import deployments, studies
from veilsum.analyses import registry
from veilsum.onboarding import validation

pytestmark = pytest.mark.xdist_group("engines")

ROWS = studies.ROWS | {"id": [1, 1, 1, 2, 3, 4]}
PRIVACY_UNIT = '{ column = "id", max_rows = 2 }'
SQL = """SELECT kind, COUNT(*) AS n, COUNT(DISTINCT id) AS people, SUM(gain) AS gain, AVG(age / 2) AS half,
    VARIANCE(age) AS variance, STDDEV(gain) AS spread FROM data WHERE grade IN (1, 2) OR old GROUP BY kind"""
QUANTILE_SQL = "SELECT MEDIAN(age) AS middle, QUANTILE(age, 0.9) AS top FROM data"


def query_values(study, sql, *names):
    return [row[name] for row in study.query(sql, epsilon=studies.HUGE_EPSILON).rows for name in names]


def test_unit_level_results_match_those_from_a_file(postgres, tmp_path):
    rows = {name: cells * 50 for name, cells in ROWS.items()} | {"id": [index // 3 for index in range(300)]}
    types = dict.fromkeys(rows, "int") | {"kind": "varchar(9)"}
    url = postgres.create_table('"Visits 访问"', types, zip(*rows.values(), strict=True))
    path = studies.write_study(tmp_path, rows=rows, unit=PRIVACY_UNIT)
    file_study = veilsum.Study.load(studies.write_study(tmp_path, rows=rows, unit=PRIVACY_UNIT))
    expected = validation.check_study(registry.load_study_config(path))
    studies.replace_in_file(path, "data.csv", url)
    assert [
        (diagnostic.subject, diagnostic.count)
        for diagnostic in validation.check_study(registry.load_study_config(path))
    ] == [(diagnostic.subject, diagnostic.count) for diagnostic in expected]
    study = veilsum.Study.load(path)
    names = ("n", "people", "gain", "half", "variance", "spread")
    actual, expected = (query_values(source, SQL, *names)[: 2 * len(names)] for source in (study, file_study))
    assert actual == pytest.approx(expected, abs=0.2)
    assert query_values(study, QUANTILE_SQL, "middle", "top") == pytest.approx([50, 100], abs=0.1)


def test_check_finds_repeats_overlap_and_unready_sites_in_postgres(postgres, tmp_path):
    rows = [(1, "a", 1), (1, "a", 2), (2, "other", 3)]
    url = postgres.create_table("shared", {"patient_id": "int", "kind": "text", "visit": "int"}, rows)
    path = studies.write_study(tmp_path, sites=3, columns='kind = { values = ["a", "b"] }')
    for index, where in enumerate(["visit <= 2", "visit = 2", "visit = 3"]):
        studies.replace_in_file(path, f'"s{index}.csv"', f'"{url}"\nwhere = "{where}"')
    diagnostics = validation.check_study(registry.load_study_config(path))
    assert {
        (diagnostic.site, diagnostic.kind) for diagnostic in diagnostics if diagnostic.level != "note"
    } == {
        ("s0", "repeated ids"),
        ("s2", "undeclared"),
        ("s2", "not ready"),
        (None, "overlap"),
    }


def test_dry_run_with_a_site_on_each_engine(postgres, spark, tmp_path):
    path = studies.write_study(
        tmp_path, sites=3, columns='age = { min = 20, max = 100 }\nkind = { values = ["a", "b"] }'
    )
    studies.replace_in_file(
        path,
        "s0.csv",
        postgres.create_table("north", {"age": "int", "kind": "text"}, [(30, "a"), (150, None)]),
    )
    frame = spark.sql("SELECT * FROM VALUES (50, 'B '), (NULL, 'a') AS t(age, kind)")
    study = veilsum.Study.load(path, data={"s1": frame})
    sql = "SELECT kind, COUNT(*) AS n, SUM(age) AS total FROM data GROUP BY kind"
    assert query_values(study, sql, "n", "total") == pytest.approx([3, 100, 2, 95, 1, 100], abs=0.01)


def test_model_and_evaluation_match_those_from_a_file(engine, tmp_path):
    rng = np.random.default_rng(0)
    ages = rng.uniform(20, 100, 300)
    rows = {"age": ages, "kind": np.where(ages + rng.normal(0, 30, 300) > 60, "a", "b").tolist()}
    columns = 'age = { min = 20, max = 100 }\nkind = { values = ["a", "b"] }'
    results = []
    for data in (engine.store_table(rows), None):
        study = veilsum.Study.load(studies.write_study(tmp_path, rows=rows, columns=columns), data=data)
        model = study.train("logistic", target="kind", features=["age"], epsilon=studies.HUGE_EPSILON)
        evaluation = study.evaluate(model, epsilon=studies.HUGE_EPSILON)
        results.append([*model.columns["coefficient"], *evaluation.metrics.values()])
    assert results[0] == pytest.approx(results[1], rel=1e-3, abs=1e-4)


def test_deployed_site_reads_from_postgres(postgres, tmp_path):
    columns = 'age = { min = 20, max = 100 }\nkind = { values = ["a", "b"] }'
    path = deployments.write_deployment(tmp_path, columns=columns, budget="epsilon = 1e12\ndelta = 1e-5")
    url = postgres.create_table("deployed", {"age": "int", "kind": "text"}, [(30, "a")] * 10)
    with deployments.LocalDeployment(path, functools.partial(_set_password, postgres.password)) as deployment:
        for name in ("coordinator", "s1", "s2"):
            deployment.start_party(name)
        deployment.start_party("s0", "--data", url)
        study = deployment.wait_until_online().load_study()
        model = study.train("logistic", target="kind", features=["age"], epsilon=studies.HUGE_EPSILON)
        assert round(model.fitted.row_count.value) > 10
        assert query_values(study, deployments.COUNT_SQL, "n") == [14]


def _set_password(password, _party):
    os.environ["PGPASSWORD"] = password
