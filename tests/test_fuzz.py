"""Fuzz the SQL parser and the study file loader: any input succeeds or raises an `InputError`."""

import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import studies
from veilsum import InputError, Study
from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.analyses.query.parser import QueryRequest

SQL_TOKENS = """
SELECT FROM data WHERE GROUP BY HAVING ORDER LIMIT OFFSET AS ( ) ( ) , * + - / = < <> AND OR NOT IS NULL IN
BETWEEN CASE WHEN THEN ELSE END TRUE DISTINCT ALL DESC COUNT SUM AVG MEDIAN QUANTILE VARIANCE BINS DATE_TRUNC
DATE CAST IF ABS age gain kind band old free unit 0 1 0.5 1e308 1e-320 'a' '' 'month' '2020-01-01' "x" . ; ::
[ ] ? @ -- INTERVAL OVER
""".split()
token_sequences = st.lists(st.sampled_from(SQL_TOKENS) | st.text(max_size=3), max_size=12).map(" ".join)
leaf_expressions = st.sampled_from(
    "age gain kind grade band old free 0 2 0.5 1e300 1e-300 NULL TRUE 'a'".split()
)
EXPRESSION_TEMPLATES = [
    *(f"({{}} {operator} {{}})" for operator in "+ - * / < = AND OR".split()),
    *(f"{name}({{}}, {{}})" for name in "LEAST GREATEST COALESCE".split()),
    "ABS({})",
    "({} IS NULL)",
    "({} IN ({}))",
    "BINS({}, 0, {})",
    "CASE WHEN {} > 1 THEN {} END",
]
expressions = st.recursive(
    leaf_expressions,
    lambda inner: st.builds(str.format, st.sampled_from(EXPRESSION_TEMPLATES), inner, inner),
    max_leaves=4,
)
AGGREGATE_TEMPLATES = ["COUNT({})", "SUM({})", "AVG({})", "STDDEV({})", "MEDIAN({})"]
aggregates = st.builds(str.format, st.sampled_from(AGGREGATE_TEMPLATES), expressions)
CLAUSE_TEMPLATES = [
    "",
    "WHERE {0}",
    "GROUP BY {0}",
    "GROUP BY {0} ORDER BY {0}",
    "GROUP BY kind HAVING {1} > 1 ORDER BY {1}",
]
queries = st.builds(
    "SELECT {} FROM data {}".format,
    aggregates,
    st.builds(str.format, st.sampled_from(CLAUSE_TEMPLATES), expressions, aggregates),
)

TOML_LITERALS = r"""
0 -1 1.5 nan inf 1e400 true "" "x" "row" "age" "date" "\u0000" 2020-01-01 2020-01-01T00:00:00 10:00:00 [] [1]
[1,2] ["a"] [[1]] [true,1] [2020-01-01] {} {a=1} {min=1,max=2} {column="age",max_rows=1} 9999999999999999999999999
"""
toml_values = st.sampled_from(TOML_LITERALS.split())
KEYS_BY_TABLE = {
    "": "name unit data interactive coordinator analysts sites releases trust read",
    "budget": "epsilon delta rho",
    "columns.c": "min max values bins type source sql missing recode format max_total",
    "read": "missing header encoding delimiter decimal skip sheet",
    "releases.r": "sql model find column target features using interval epsilon delta why",
    "trust": "model sites_per_person colluders dropouts",
}
dotted_keys = st.sampled_from(
    [f"{table}.{key}".lstrip(".") for table, keys in KEYS_BY_TABLE.items() for key in keys.split()]
)
BASE_CONFIG = {
    "name": '"t"',
    "unit": '"row"',
    "data": '"data.csv"',
    "budget.epsilon": "9",
    "columns.age": "{min=0,max=9}",
}


@pytest.fixture(scope="module")
def study_path(tmp_path_factory):
    return studies.write_study(tmp_path_factory.mktemp("fuzz"), budget="epsilon = 1e12\ndelta = 0.5")


@settings(max_examples=1000)
@given(
    st.sampled_from(
        ["{}", "SELECT {} FROM data", "SELECT COUNT(*) FROM data {}", "SELECT SUM({}) FROM data"]
    ),
    token_sequences,
)
def test_arbitrary_sql_is_planned_or_rejected(study_path, template, text):
    with contextlib.suppress(InputError):
        plan, _ = registry.plan_release(
            registry.load_study_config(study_path),
            QueryRequest(sql=template.format(text), cost=PrivacyCost.from_amounts(1, 1e-6)),
        )
        assert plan.cost.fits_within(PrivacyCost.from_amounts(1, 1e-6))


@settings(max_examples=150)
@given(queries)
def test_query_returns_finite_intervals_or_is_rejected_without_charge(study_path, sql):
    study = Study.load(study_path)
    spent_before = study.spent
    try:
        result = study.query(sql, 1, 1e-9)
    except InputError:
        assert study.spent == spent_before
    else:
        for name in result.estimates:
            low, value, high = (
                np.array(result.columns[name + suffix], float) for suffix in ("_low", "", "_high")
            )
            is_null = np.array([estimate is None for estimate in result.columns[name]], bool)
            assert np.all(np.isnan(low[is_null]) & np.isnan(high[is_null]))
            assert np.all(is_null | (np.isfinite(low) & np.isfinite(high) & (low <= value) & (value <= high)))


@settings(max_examples=1000)
@given(st.dictionaries(dotted_keys, toml_values, min_size=1, max_size=3))
def test_arbitrary_study_file_values_load_or_are_rejected(study_path, overrides):
    fuzzed_path = study_path.with_name("fuzzed.toml")
    config = BASE_CONFIG | overrides
    fuzzed_path.write_text("\n".join(f"{key} = {value}" for key, value in config.items()))
    with contextlib.suppress(InputError):
        study = Study.load(fuzzed_path)
        assert study.total.epsilon > 0
        study.run()
