"""PostgreSQL and Spark give DuckDB's integers for relational queries and for every function."""

import numpy as np
import pytest

from tests.analyses.query import clinic, random_queries
from tests.analyses.query.test_relational import FUNCTION_QUERIES
from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.analyses.query.parser import QueryRequest
from veilsum.data.loader import load_dataset
from veilsum.errors import DataError
from veilsum.protocol.executor import AggregateEvaluator

pytestmark = pytest.mark.xdist_group("engines")

# Spark takes seconds to plan each query, so it gets fewer.
QUERIES = {
    "postgres": [*FUNCTION_QUERIES, *map(random_queries.generate_query, range(10))],
    "spark": [*map(random_queries.generate_query, range(1, 2))],
}


def store_tables(engine, tables):
    return {name: engine.store_table(frame) for name, frame in clinic.convert_to_frames(tables).items()}


def test_engine_gives_the_same_integers_as_duckdb(engine, tmp_path):
    config = registry.build_study_config(clinic.build_config(tmp_path), None)
    tables = random_queries.generate_hostile_tables()
    local = AggregateEvaluator(load_dataset(config.source, clinic.convert_to_frames(tables)))
    remote = AggregateEvaluator(load_dataset(config.source, store_tables(engine, tables)))
    for sql in QUERIES[engine.name]:
        plan, _ = registry.plan_release(config, QueryRequest(sql=sql, cost=PrivacyCost.from_amounts(1)))
        for step in plan.steps:
            parameters = np.full(step.aggregate.parameter_count, 40.5)
            expected = local.compute_sums(step.aggregate, parameters)
            assert remote.compute_sums(step.aggregate, parameters).tolist() == expected.tolist(), sql


def test_row_that_refers_to_nobody_stops_the_load(engine, tmp_path):
    config = registry.build_study_config(clinic.build_config(tmp_path), None)
    tables = clinic.generate_tables(patient_count=5)
    tables["labs"].append({"visit_id": 999, "crp": 1.0})
    with pytest.raises(DataError, match=r"1 row.* match no 'visit_id' in 'visits', such as '999'"):
        load_dataset(config.source, store_tables(engine, tables))
