"""Queries of several tables give DuckDB's result at a huge ε, or are refused at no cost."""

import pytest

import veilsum
from tests import studies
from tests.analyses.query import clinic
from veilsum.errors import QueryError, StudyError

JOINED = "patients p JOIN visits v ON p.id = v.patient_id"

RELATIONAL_QUERIES = [
    f"SELECT sex, COUNT(*), SUM(cost), AVG(cost) FROM {JOINED} GROUP BY sex",
    "SELECT code, AVG(crp) FROM visits JOIN labs USING (visit_id) GROUP BY code",
    "SELECT region, COUNT(*) FROM visits NATURAL JOIN clinics WHERE beds > 50 GROUP BY region",
    "SELECT sex, COUNT(visit_id), COUNT(*) FROM patients LEFT JOIN visits ON id = patient_id AND cost > age "
    "GROUP BY 1",
    "SELECT COUNT(*), COUNT(crp) FROM labs l RIGHT JOIN visits v ON l.visit_id = v.visit_id",
    "SELECT COUNT(*) FROM (SELECT * FROM visits WHERE cost > 99) a FULL JOIN labs b USING (visit_id)",
    "SELECT clinic, COUNT(visit_id) FROM clinics c LEFT JOIN visits v ON c.clinic_id = v.clinic_id GROUP BY clinic",
    "SELECT COUNT(*) FROM visits a, visits b WHERE a.patient_id = b.patient_id AND b.day - a.day BETWEEN 1 AND 90",
    "SELECT COUNT(*) FROM visits a WHERE NOT EXISTS (SELECT 1 FROM visits b WHERE a.patient_id = b.patient_id "
    "AND b.day > a.day AND b.day <= a.day + INTERVAL 3 MONTH)",
    "SELECT sex, COUNT(*) FROM patients WHERE id IN (SELECT patient_id FROM visits WHERE code LIKE 'J45%') "
    "GROUP BY sex",
    "SELECT COUNT(*) FROM patients WHERE age > 70 OR id NOT IN (SELECT patient_id FROM visits)",
    "SELECT COUNT(*) FROM visits WHERE clinic_id IN (SELECT clinic_id FROM clinics WHERE region = 'North')",
    "WITH totals AS (SELECT patient_id, SUM(cost) AS total, COUNT(*) AS n FROM visits GROUP BY patient_id "
    "HAVING MAX(cost) > 50) SELECT n, AVG(total) FROM totals GROUP BY n",
    "SELECT AVG((SELECT COUNT(*) FROM visits WHERE patient_id = id)) FROM patients",
    "SELECT AVG((SELECT COUNT(*) FROM visits b WHERE b.patient_id = a.patient_id AND b.day < a.day)) FROM visits a",
    "SELECT AVG((SELECT cost FROM visits WHERE patient_id = id ORDER BY day DESC, visit_id LIMIT 1)) FROM patients",
    "SELECT code, COUNT(*) FROM (SELECT * FROM visits QUALIFY ROW_NUMBER() OVER (PARTITION BY patient_id "
    "ORDER BY day, visit_id) = 1) GROUP BY code",
    "SELECT AVG(gap), AVG(running) FROM (SELECT day - LAG(day) OVER w AS gap, SUM(cost) OVER w AS running "
    "FROM visits WINDOW w AS (PARTITION BY patient_id ORDER BY day))",
    "SELECT kind, SUM(x) FROM (SELECT 'cost' AS kind, cost AS x FROM visits UNION ALL SELECT 'crp', crp FROM "
    "labs) GROUP BY 1",
    "SELECT COUNT(*) FROM (SELECT patient_id FROM visits WHERE code = 'E11' INTERSECT SELECT id FROM patients "
    "WHERE age > 40)",
    "SELECT COUNT(*) FROM (SELECT DISTINCT patient_id, code FROM visits)",
    "SELECT q.code, AVG(crp) FROM (visits JOIN labs USING (visit_id)) q GROUP BY 1",
    f"SELECT p.sex, COUNT(crp) FROM ({JOINED}) LEFT JOIN labs l ON l.visit_id = v.visit_id GROUP BY 1",
    "SELECT COUNT(*) FROM patients WHERE id = ANY (SELECT patient_id FROM visits) AND id <> ALL "
    "(SELECT patient_id FROM visits WHERE cost > 150)",
    "SELECT STRFTIME(day, '%Y-%m'), COUNT(*) FROM visits GROUP BY 1",
    "SELECT AVG(visit_id), SUM(visit_id) FROM visits WHERE 3 < visit_id AND visit_id BETWEEN 0 AND 40",
    "SELECT COUNT(*) FROM visits WHERE cost > (SELECT AVG(cost) + 0.5 FROM visits)",
    "SELECT COUNT(*) FROM visits, (SELECT AVG(cost) AS mean FROM visits) WHERE cost < mean",
    "SELECT COUNT(DISTINCT patient_id), COUNT(DISTINCT CASE WHEN cost > 150 THEN patient_id END) FROM visits",
    "SELECT code, COUNT(DISTINCT v.visit_id) FROM visits v JOIN labs l ON l.visit_id = v.visit_id GROUP BY code",
    "SELECT COUNT(*) FROM main.patients WHERE age NOT IN (SELECT cost FROM visits WHERE patient_id = main.patients.id)",
    "SELECT age IN (SELECT cost FROM visits WHERE patient_id = id), COUNT(*) FROM patients GROUP BY 1",
    "SELECT COUNT(*) FROM visits WHERE cost NOT IN (SELECT beds FROM clinics WHERE beds > 1000)",
    "SELECT COUNT(*) FROM visits WHERE (patient_id, day) IN (SELECT patient_id, MIN(day) FROM visits GROUP BY 1)",
    "SELECT COUNT((SELECT COUNT(*) FROM visits WHERE patient_id = id HAVING COUNT(*) < 2)) FROM patients",
    "SELECT COUNT(*) FROM patients WHERE 0 IN (SELECT COUNT(*) FROM visits WHERE patient_id = id LIMIT 1)",
    "SELECT COUNT(*) FROM patients WHERE NOT EXISTS (SELECT 1 FROM visits WHERE patient_id = id HAVING SUM(cost) > 99)",
    "SELECT SUM(r) FROM (SELECT RANK() OVER (PARTITION BY patient_id ORDER BY code ROWS UNBOUNDED PRECEDING) AS r, "
    "cost FROM visits) WHERE cost > 0",
    "SELECT SUM(cost) FROM (SELECT DISTINCT ON (patient_id) * FROM visits ORDER BY patient_id, day, visit_id)",
    "SELECT region, COUNT(visit_id) FROM clinics c LEFT JOIN visits v ON c.clinic_id = v.clinic_id AND beds > 50 "
    "GROUP BY region",
]
FUNCTION_QUERIES = [
    "SELECT FLOOR(age / 10) * 10, COUNT(*), SUM(age % 7), SUM(CEIL(age / 3)), SUM(ROUND(age / 8, 1)) FROM "
    "patients GROUP BY 1",
    "SELECT AVG(LN(crp)), AVG(SQRT(crp)), AVG(EXP(crp / 50)), AVG(POWER(crp, 1.5)), AVG(POWER(crp - 9, 2)), "
    "AVG(LOG(crp)) FROM labs",
    "SELECT SUM(NULLIF(cost, 10)), SUM(SIGN(cost - 80)), SUM(CAST(cost / 9 AS INTEGER)) FROM visits",
    "SELECT EXTRACT(YEAR FROM day), DATE_PART('quarter', day), COUNT(*) FROM visits WHERE day >= DATE "
    "'2022-01-01' - INTERVAL '1' YEAR GROUP BY 1, 2",
    "SELECT EXTRACT(DOW FROM day), SUM(WEEK(day)), SUM(DAYOFYEAR(day + INTERVAL 13 MONTH)) FROM visits GROUP BY 1",
    "SELECT AVG(day - born), AVG(DATE_DIFF('month', born, day)), AVG(DATE_PART('year', AGE(day, born))) FROM "
    f"{JOINED}",
    "SELECT LEFT(code, 3), SUM(LENGTH(code)), SUM(POSITION('4' IN code)) FROM visits GROUP BY 1",
    "SELECT LOWER(code) || ' / ' || REPLACE(RIGHT(code, 2), '.', ''), COUNT(*) FROM visits WHERE code >= 'I' "
    "GROUP BY 1",
    "SELECT SPLIT_PART(postcode, ' ', 1), COUNT(*) FROM patients WHERE SPLIT_PART(postcode, ' ', 1) IN ('AB1', "
    "'CD1') GROUP BY 1",
    "SELECT COUNT(*) FROM patients WHERE postcode NOT LIKE 'A_2%' AND CAST(SUBSTRING(postcode FROM 5) AS "
    "DOUBLE) < 2 AND sex IS DISTINCT FROM 'F'",
]
POSTPROCESSING_QUERIES = [
    # One mean is 106.25, which noise would round either way without the offset.
    "SELECT code, ROUND(AVG(cost) + 0.001, 1), SUM(cost) / COUNT(*), 100 * COUNT(*) / SUM(COUNT(*)) OVER () "
    "FROM visits GROUP BY code",
    "SELECT COUNT(*) FILTER (cost > 99), COUNT_IF(code = 'E11'), AVG(cost) FILTER (WHERE code = 'I10') FROM visits",
    f"SELECT CORR(age, cost), COVAR_POP(age, cost), COVAR_SAMP(age, cost) FROM {JOINED}",
    f"SELECT sex, code, GROUPING(sex, code), COUNT(*), AVG(cost) FROM {JOINED} GROUP BY ROLLUP (sex, code)",
    "SELECT COUNT(*), AVG(n), MAX(n), SUM(n) FROM (SELECT code, COUNT(*) AS n FROM visits GROUP BY code)",
    "SELECT year, SUM(n) OVER (ORDER BY year), n - LAG(n) OVER (ORDER BY year) FROM "
    "(SELECT YEAR(day) AS year, COUNT(*) AS n FROM visits GROUP BY 1) WHERE year IS NOT NULL",
    "SELECT code, RANK() OVER (ORDER BY SUM(cost) DESC) AS position FROM visits GROUP BY code ORDER BY position "
    "LIMIT 2",
    "WITH totals AS (SELECT code, SUM(cost) AS total FROM visits GROUP BY code) "
    "SELECT code, total / (SELECT SUM(total) FROM totals) FROM totals",
    "SELECT 'visits', COUNT(*) FROM visits UNION ALL SELECT 'labs', COUNT(*) FROM labs",
    "SELECT (SELECT COUNT(*) FROM labs) / (SELECT COUNT(*) FROM visits)",
    "SELECT region, SUM(n) / SUM(beds) FROM (SELECT clinic, COUNT(*) AS n FROM visits NATURAL JOIN clinics "
    "GROUP BY 1) "
    "JOIN clinics USING (clinic) GROUP BY region",
    "SELECT DISTINCT sex FROM patients WHERE age > 85",
    f"SELECT sex, COUNT(DISTINCT code), COUNT(*) FROM {JOINED} WHERE cost > 170 GROUP BY sex",
]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clinic")
    tables = clinic.generate_tables()
    return clinic.create_study(directory, tables), clinic.create_oracle(directory, tables)


@pytest.mark.parametrize("sql", [*RELATIONAL_QUERIES, *FUNCTION_QUERIES, *POSTPROCESSING_QUERIES])
def test_result_matches_duckdb(database, sql):
    study, oracle = database
    clinic.assert_matches_oracle(study.query(sql, **clinic.EXACT), oracle, sql)


def test_top_is_limit(database):
    study, oracle = database
    sql = "SELECT {} code, COUNT(*) AS top FROM visits GROUP BY code ORDER BY top DESC {}"
    result = study.query(sql.format("TOP 1", ""), **clinic.EXACT)
    clinic.assert_matches_oracle(result, oracle, sql.format("", "LIMIT 1"))


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT COUNT(*) FROM (SELECT 1 JOIN visits ON true)", "needs FROM"),
        (
            "SELECT COUNT((SELECT COUNT(*) + (SELECT MIN(beds) FROM clinics) FROM visits WHERE patient_id = id)) "
            "FROM patients",
            "Move that to the outer query",
        ),
        (
            "SELECT SUM(b.beds) FROM clinics a LEFT JOIN visits v USING (clinic_id) LEFT JOIN clinics b "
            "ON a.clinic_id = b.clinic_id",
            "public rows that nobody has",
        ),
        ("SELECT patient_id, SUM(cost) FROM visits GROUP BY 1", "rows for each person"),
        ("SELECT visit_id, SUM(crp) AS s FROM labs GROUP BY 1 ORDER BY s DESC LIMIT 3", "reveal individuals"),
        ("SELECT AVG(cost) FROM (SELECT cost FROM visits ORDER BY cost LIMIT 10)", "LIMIT picks some people"),
        ("SELECT COUNT(*) FROM visits a JOIN visits b ON a.day = b.day", "different people.*equal id"),
        ("SELECT COUNT(*) FROM patients, visits", "different people"),
        ("SELECT COUNT(*) FROM patients JOIN labs ON id = visit_id", "different people"),
        (
            "SELECT COUNT(*) FROM patients LEFT JOIN visits ON id = patient_id OR age = cost",
            "different people",
        ),
        ("SELECT COUNT(*) FROM visits WHERE cost IN (SELECT age FROM patients)", "different people"),
        (
            "SELECT COUNT(*) FROM visits a WHERE cost > (SELECT AVG(cost) FROM visits b WHERE a.code = b.code)",
            "different people",
        ),
        ("SELECT AVG(r) FROM (SELECT RANK() OVER (ORDER BY cost) AS r FROM visits)", "PARTITION BY"),
        ("SELECT COUNT(*) FROM clinics WHERE clinic_id IN (SELECT clinic_id FROM visits)", "public rows"),
        ("SELECT COUNT(*) FROM clinics LEFT JOIN visits USING (clinic_id)", "public rows that nobody has"),
        ("SELECT COUNT(*) FROM (SELECT cost FROM visits UNION SELECT age FROM patients)", "different people"),
        (
            "SELECT SUM(x) FROM (SELECT cost AS x FROM visits UNION ALL SELECT beds FROM clinics)",
            "other rows",
        ),
        (
            "SELECT COUNT(*) FROM visits JOIN (SELECT code, AVG(cost) FROM visits GROUP BY 1) USING (code)",
            "noisy table",
        ),
        ("SELECT SUM(beds) FROM clinics", "only public tables"),
        ("SELECT code, MEDIAN(cost) FROM visits GROUP BY ROLLUP (code)", "UNION ALL"),
        ("SELECT COUNT(clinic_id) FROM visits, clinics", "ambiguous"),
        ("SELECT COUNT(*) FROM visit", "Did you mean 'visits'"),
        ("SELECT COUNT(*) FROM read_csv('x.csv')", "not supported"),
        ("WITH RECURSIVE r AS (SELECT 1) SELECT COUNT(*) FROM visits", "RECURSIVE"),
    ],
)
def test_query_is_refused_at_no_cost(database, sql, message):
    study, _ = database
    spent = study.spent
    with pytest.raises(QueryError, match=message):
        study.query(sql, epsilon=1, delta=1e-9)
    assert study.spent == spent


def test_column_name_may_have_a_dot(tmp_path):
    study = studies.load_study(
        tmp_path, rows={"body.mass": [70, 80]}, columns='"body.mass" = {min=0,max=500}'
    )
    result = study.query("SELECT AVG(body.mass) FROM data WHERE body.mass > 0", epsilon=1e9)
    assert float(result) == pytest.approx(75)


@pytest.mark.parametrize(
    ("tables", "columns"),
    [
        ("(SELECT 1 AS a) x FULL JOIN (SELECT 2 AS b) y ON a = b CROSS JOIN data", {}),
        # The file's clinic_id is unique, but the derived column that hides it is not.
        (
            "data JOIN clinics USING (clinic_id)",
            {"beds": {"min": 0, "max": 200}, "clinic_id": {"sql": "FLOOR(beds / 100)"}},
        ),
    ],
)
def test_join_that_repeats_a_row_unit_is_refused(tmp_path, tables, columns):
    config = {
        "name": "rows",
        "unit": "row",
        "budget": {"epsilon": 1},
        "columns": {"clinic_id": {"type": "number"}},
        "tables": {"clinics": clinic.build_config(tmp_path)["tables"]["clinics"] | {"columns": columns}},
    }
    study = veilsum.Study.from_dict(config, data={"clinic_id": [0]}, directory=None)
    with pytest.raises(QueryError, match="could repeat a row"):
        study.query(f"SELECT COUNT(*) FROM {tables}", 1)


def test_max_rows_of_the_main_table_is_refused(tmp_path):
    config = clinic.build_config(tmp_path)
    config["tables"]["patients"]["max_rows"] = 2
    with pytest.raises(StudyError, match="Set max_rows in unit"):
        clinic.create_study(tmp_path, clinic.generate_tables(patient_count=5), config)
