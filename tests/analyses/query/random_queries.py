"""Seeded relational queries over the tables of `clinic`, and databases with hostile values."""

import math
import random

from tests.analyses.query import clinic

HOSTILE_NUMBERS = [math.inf, -math.inf, math.nan, 1e308, -1e308, 5e-324, 0.0, -0.0, -3.0, 0.1]

# Each relation has the columns pid, x (a number), d (a date) and c (text).
_BASE_RELATIONS = [
    "SELECT id AS pid, age AS x, born AS d, sex AS c FROM patients",
    "SELECT patient_id AS pid, cost AS x, day AS d, code AS c FROM visits",
    "SELECT patient_id AS pid, crp AS x, day AS d, code AS c FROM labs JOIN visits USING (visit_id)",
    "SELECT patient_id AS pid, beds AS x, day AS d, region AS c FROM visits LEFT JOIN clinics USING (clinic_id)",
]
_NUMBERS = [
    *("{x} + {y}", "{x} * {y}", "{x} / {y}", "{x} % {y}", "POWER({x}, {y} / 50)", "COALESCE({x}, {y})"),
    *("LN({x})", "SQRT({x})", "EXP({x})", "ROUND({x} / 3, 1)", "FLOOR({x} / 7)", "a.d - DATE '2021-01-01'"),
    *(
        "YEAR(a.d + INTERVAL ({x}) MONTH)",
        "DAY(a.d + {x})",
        "LENGTH(a.c || 'x')",
        "CAST(RIGHT(a.c, 2) AS DOUBLE)",
    ),
]
_CONDITIONS = ["{x} < {y}", "{x} + 20 > {y}", "{x} IS NULL OR a.c LIKE '%4_.%'", "a.c < 'i' OR {x} <> {y}"]
_OPERATORS = [
    "SELECT pid, {number} AS x, d, c FROM ({left}) a WHERE {condition}",
    "SELECT a.pid, {joint_number} AS x, b.d, a.c FROM ({left}) a JOIN ({right}) b ON {key} AND ({joint_condition})",
    "SELECT a.pid, {joint_number} AS x, a.d, b.c FROM ({left}) a LEFT JOIN ({right}) b "
    "ON {key} AND ({joint_condition})",
    "SELECT COALESCE(a.pid, b.pid) AS pid, a.x, b.d, b.c FROM ({left}) a FULL JOIN ({right}) b ON {key} AND a.x < b.x",
    "SELECT * FROM ({left}) a WHERE {negation} EXISTS (SELECT 1 FROM ({right}) b WHERE {key} AND ({joint_condition}))",
    "SELECT pid, (SELECT {function}(b.x) FROM ({right}) b WHERE {key} AND b.d <= a.d) AS x, d, c FROM ({left}) a",
    "SELECT pid, {function}({number}) AS x, MIN(d) AS d, c FROM ({left}) a GROUP BY pid, c",
    "SELECT pid, {function}(x) OVER (PARTITION BY pid ORDER BY c) AS x, d, c FROM ({left}) a",
    "SELECT pid, LAG(x) OVER (PARTITION BY pid ORDER BY c DESC) AS x, d, c FROM ({left}) a",
    "SELECT * FROM ({left}) a QUALIFY ROW_NUMBER() OVER (PARTITION BY pid) <= 2",
    "SELECT * FROM ({left}) a UNION ALL SELECT * FROM ({right}) b",
    "SELECT * FROM ({left}) a WHERE x > (SELECT AVG(cost) FROM visits)",
]
_AGGREGATES = ["COUNT(*), SUM({0})", "AVG({0})", "COUNT(DISTINCT pid), COUNT(x)", "VARIANCE({0})"]


def generate_query(seed, *, mixes_units=False):
    """Return a query. If `mixes_units`, its joins do not require the same patient."""
    generator = random.Random(seed)

    def choose(templates, **names):
        return generator.choice(templates).format(**names)

    def build_relation(depth):
        if not depth:
            return generator.choice(_BASE_RELATIONS)
        return choose(
            _OPERATORS,
            left=build_relation(depth - 1),
            right=build_relation(0),
            key="a.c = b.c" if mixes_units else "a.pid = b.pid",
            number=choose(_NUMBERS, x="a.x", y="(a.x - 30)"),
            joint_number=choose(_NUMBERS, x="a.x", y="b.x"),
            condition=choose(_CONDITIONS, x="a.x", y="60"),
            joint_condition=choose(_CONDITIONS, x="a.x", y="b.x"),
            function=generator.choice(["SUM", "COUNT", "MAX", "AVG"]),
            negation=generator.choice(["", "NOT"]),
        )

    aggregates = generator.choice(_AGGREGATES).format("LEAST(GREATEST(x, -50), 150)")
    return f"SELECT {aggregates} FROM ({build_relation(2)}) GROUP BY x > 50, MONTH(d)"


def generate_hostile_tables():
    """Return the tables of a few patients, with many ties and with extreme numbers."""
    generator = random.Random(1)
    tables = clinic.generate_tables(patient_count=12, seed=1)
    for name, column in (("patients", "age"), ("visits", "cost"), ("labs", "crp")):
        for row in tables[name]:
            value = generator.choice(HOSTILE_NUMBERS) if generator.random() < 0.3 else row[column]
            row[column] = None if value is None else float(value)
    return tables


def select_patients(tables, keep):
    """Return `tables` with only the rows of the patients whose id satisfies `keep`."""
    visits = [row for row in tables["visits"] if keep(row["patient_id"])]
    visit_ids = {row["visit_id"] for row in visits}
    return {
        "patients": [row for row in tables["patients"] if keep(row["id"])],
        "visits": visits,
        "labs": [row for row in tables["labs"] if row["visit_id"] in visit_ids],
    }
