"""Every analysis's plan respects its sensitivities on neighbouring tables, for any cells and parameters."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import neighbours, studies
from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.analyses.query.parser import QueryRequest
from veilsum.analyses.regression.evaluation import EvaluationRequest
from veilsum.analyses.regression.requests import (
    CoxRequest,
    LinearRequest,
    LogisticRequest,
    OrdinalRequest,
    PoissonRequest,
)
from veilsum.config.requests import BoundsRequest
from veilsum.plan import NoisyAggregate

PURE = PrivacyCost.from_amounts(1)
APPROXIMATE = PrivacyCost.from_amounts(1, 1e-6)
MANY_AGGREGATES = (
    "AVG(age), AVG(gain), AVG(grade), AVG(old), SUM(age + 1), SUM(age + 2), COUNT(kind), "
    + ", ".join(f"AVG(gain * {factor})" for factor in range(2, 12))
)
REQUESTS = [
    QueryRequest(sql="SELECT COUNT(*), COUNT(age) FROM data GROUP BY kind, band", cost=PURE),
    QueryRequest(sql="SELECT SUM(age), SUM(gain) FROM data WHERE free / gain > 1 GROUP BY old", cost=PURE),
    QueryRequest(sql="SELECT COUNT(*), SUM(gain), AVG(age) FROM data GROUP BY grade", cost=PURE),
    QueryRequest(
        sql="SELECT SUM(age * gain / grade), AVG(CASE WHEN free > 0 THEN -age END) FROM data", cost=PURE
    ),
    QueryRequest(sql=f"SELECT COUNT(*), {MANY_AGGREGATES} FROM data GROUP BY kind", cost=APPROXIMATE),
    LogisticRequest(target="kind", features=("age", "gain", "grade"), cost=APPROXIMATE),
    LogisticRequest(
        target="grade", features=("age", "band", "kind"), where="free > 0 OR free IS NULL", cost=APPROXIMATE
    ),
    LogisticRequest(target="grade", features=("gain", "old"), cost=PURE),
    LinearRequest(target="age", features=("gain", "kind"), cost=PURE),
    LinearRequest(target="gain", features=("age", "band"), where="free > 0", cost=APPROXIMATE),
    PoissonRequest(target="age", features=("gain", "gain:kind"), exposure="grade", cost=APPROXIMATE),
    OrdinalRequest(target="grade", features=("age", "kind"), missing="drop", cost=PURE),
    CoxRequest(time="age", event="old", features=("gain",), strata="kind", cost=APPROXIMATE),
    EvaluationRequest(model="two", cost=PURE),
    EvaluationRequest(model="three", where="free > 0 OR free IS NULL", cost=APPROXIMATE),
    EvaluationRequest(model="amount", cost=PURE),
    QueryRequest(
        sql="SELECT VARIANCE(age), COUNT(*), MEDIAN(gain), COUNT(DISTINCT unit) FROM data GROUP BY kind",
        cost=PURE,
    ),
    QueryRequest(
        sql="SELECT SUM(cost), COUNT(*) FROM data GROUP BY DATE_TRUNC('year', seen), code", cost=PURE
    ),
    QueryRequest(sql="SELECT AVG(age) FROM data GROUP BY city, free", cost=APPROXIMATE),
    BoundsRequest(find="range", column="free", cost=PURE),
]
PERSON_REQUESTS = [
    BoundsRequest(find="max_rows", cost=PURE),
    BoundsRequest(find="max_groups", column="city", cost=PURE),
    BoundsRequest(find="max_total", column="cost", cost=PURE),
]
EXTRA_COLUMNS = """
seen = { type = "date", min = 2020-01-01, max = 2024-12-31 }
city = { type = "text" }
code = { values = ["0", "1"] }
"""
MODEL_RELEASES = """
[releases]
two = { model = "logistic", target = "kind", features = ["age", "grade"], epsilon = 1 }
three = { model = "logistic", target = "grade", features = ["old", "gain"], epsilon = 1 }
amount = { model = "linear", target = "age", features = ["gain", "kind"], epsilon = 1 }
"""

# At this cost, the searches for quantiles and bounds take several adaptive steps.
SEARCH_COST = PrivacyCost.from_amounts(50)
SEARCH_COLUMNS = """
x = { min = -10, max = 10 }
free = { type = "number" }
kind = { values = ["a", "b"] }
"""
SEARCH_REQUESTS = [
    QueryRequest(sql="SELECT MEDIAN(x) FROM data GROUP BY kind", cost=SEARCH_COST),
    QueryRequest(
        sql="SELECT QUANTILE(x, 0.01), MEDIAN(x) FROM data WHERE free > 0 GROUP BY kind", cost=SEARCH_COST
    ),
    BoundsRequest(find="range", column="free", cost=SEARCH_COST),
    BoundsRequest(find="range", column="x", where="kind = 'a'", cost=SEARCH_COST),
]
PERSON_SEARCH_REQUESTS = [
    BoundsRequest(find="max_rows", where="x > 0", cost=SEARCH_COST),
    BoundsRequest(find="max_groups", column="free", cost=SEARCH_COST),
    BoundsRequest(find="max_total", column="x", cost=SEARCH_COST),
]


def load_config(directory, **options):
    return registry.load_study_config(studies.write_study(directory, **options))


def list_cases(common_requests, person_requests):
    """Return (privacy unit, request) pairs."""
    row_cases = [("row", request) for request in common_requests]
    return row_cases + [("person", request) for request in common_requests + person_requests]


@pytest.fixture(scope="module")
def configs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sensitivity")
    columns = studies.COLUMNS + EXTRA_COLUMNS
    return {
        "row": load_config(
            directory, columns=columns + "cost = { min = -5, max = 50 }", extra=MODEL_RELEASES
        ),
        "person": load_config(
            directory,
            columns=columns + "cost = { min = -5, max = 50, max_total = 60 }",
            unit='{ column = "id", max_rows = 2, max_groups = 2 }',
            extra=MODEL_RELEASES,
        ),
    }


@pytest.fixture(scope="module")
def search_configs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    return {
        "row": load_config(directory, columns=SEARCH_COLUMNS),
        "person": load_config(directory, columns=SEARCH_COLUMNS, unit='{ column = "id", max_rows = 3 }'),
    }


@pytest.mark.parametrize(("unit", "release_request"), list_cases(REQUESTS, PERSON_REQUESTS))
@settings(max_examples=7)
@given(data=st.data())
def test_one_unit_stays_within_planned_sensitivity(configs, unit, release_request, data):
    neighbours.check_sensitivity(configs[unit], release_request, data)


@pytest.mark.parametrize(("unit", "release_request"), list_cases(SEARCH_REQUESTS, PERSON_SEARCH_REQUESTS))
@settings(max_examples=4)
@given(data=st.data())
def test_one_unit_stays_within_sensitivity_of_adaptive_searches(search_configs, unit, release_request, data):
    neighbours.check_sensitivity(search_configs[unit], release_request, data)


def make_unit_rows(unit_id, values):
    return [
        {"id": unit_id, "x": value, "free": value, "kind": "ab"[index % 2]}
        for index, value in enumerate(values)
    ]


@pytest.mark.parametrize("release_request", [*SEARCH_REQUESTS[1:3], *PERSON_SEARCH_REQUESTS])
def test_sensitivity_is_tight_at_the_estimators_own_parameters(search_configs, release_request):
    config = search_configs["person"]
    values = np.random.default_rng(0).normal(2, 3, 300)
    rows = [row for index, value in enumerate(values) for row in make_unit_rows(f"p{index}", [value])]
    added_rows = make_unit_rows("new", [*values[:20], *neighbours.EDGE_CASE_NUMBERS[2:]])
    added_rows = [row for row in added_rows if math.isfinite(row["x"])]
    evaluator = neighbours.create_evaluator(config, rows)
    neighbor_evaluator = neighbours.create_evaluator(config, rows + added_rows)
    plan, estimate_result = registry.plan_release(config, release_request)
    remaining_steps = iter(plan.steps)

    def run_step(parameters):
        step = next(remaining_steps)
        sums = evaluator.compute_sums(step.aggregate, parameters)
        change = np.abs(neighbor_evaluator.compute_sums(step.aggregate, parameters) - sums).sum()
        assert 0.99 * step.aggregate.l1_sensitivity < change <= step.aggregate.l1_sensitivity
        return NoisyAggregate(sums.astype(float), step.noise)

    estimate_result(run_step)
    assert next(remaining_steps, None) is None
