"""In any relational query, one person's rows add their own bounded contribution and change nobody else's."""

import collections
import contextlib
import random

import numpy as np
import pytest

from tests.analyses.query import clinic, random_queries
from veilsum.accounting import PrivacyCost
from veilsum.analyses import registry
from veilsum.analyses.query import joins
from veilsum.analyses.query.parser import QueryRequest
from veilsum.data.loader import load_dataset
from veilsum.errors import InputError
from veilsum.protocol.executor import AggregateEvaluator
from veilsum.sql.parser import tokenize_sql

COST = PrivacyCost.from_amounts(1, 1e-6)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    unit = {"table": "patients", "column": "id", "max_rows": 2}
    return registry.build_study_config(
        clinic.build_config(tmp_path_factory.mktemp("clinic"), unit=unit), None
    )


@pytest.fixture(scope="module")
def evaluators(config):
    """The evaluators of everyone, of everyone but the patient with the most visits, and of that patient."""
    tables = random_queries.generate_hostile_tables()
    ((patient_id, _),) = collections.Counter(row["patient_id"] for row in tables["visits"]).most_common(1)
    subsets = [
        random_queries.select_patients(tables, keep)
        for keep in (lambda _: True, lambda other: other != patient_id, lambda other: other == patient_id)
    ]
    return [
        AggregateEvaluator(load_dataset(config.source, clinic.convert_to_frames(rows))) for rows in subsets
    ]


@pytest.mark.parametrize("seed", range(2, 14))
def test_person_adds_only_their_own_bounded_contribution(config, evaluators, monkeypatch, seed):
    mixes_units = seed % 3 == 0
    if mixes_units:  # the compiled SQL keeps people apart even if the translator fails to refuse the query
        monkeypatch.setattr(joins, "require_same_unit", lambda *_: None)
    sql = random_queries.generate_query(seed, mixes_units=mixes_units)
    plan, _ = registry.plan_release(config, QueryRequest(sql=sql, cost=COST))
    for step in plan.steps:
        aggregate = step.aggregate
        parameters = np.resize(random_queries.HOSTILE_NUMBERS[seed % 10], aggregate.parameter_count)
        everyone, others, person = (evaluator.compute_sums(aggregate, parameters) for evaluator in evaluators)
        assert everyone.shape == (aggregate.output_size,)
        assert (everyone - others).tolist() == person.tolist()
        assert np.abs(person).sum() <= aggregate.l1_sensitivity
        assert sum(change**2 for change in person.tolist()) <= aggregate.l2_sensitivity_squared


def test_mutated_query_is_planned_or_refused(config):
    generator = random.Random(0)
    planned_count = 0
    for seed in range(200):
        sql = random_queries.generate_query(seed)
        words = [sql[token.start : token.end + 1] for token in tokenize_sql(sql)]
        index = generator.randrange(len(words))
        words[index : index + generator.randrange(3)] = generator.sample(words, generator.randrange(3))
        with contextlib.suppress(InputError):
            plan, _ = registry.plan_release(config, QueryRequest(sql=" ".join(words), cost=COST))
            planned_count += 1
            assert plan.cost.fits_within(COST)
    assert 10 < planned_count < 100
