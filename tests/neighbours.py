"""The sensitivity property on neighbouring datasets. Add each analysis to tests/aggregates/test_sensitivity.py."""

import math

import numpy as np
from hypothesis import strategies as st
from msgspec.structs import replace

from veilsum.aggregates.evaluation import ScoredAggregate
from veilsum.aggregates.neural.updates import NeuralAggregate
from veilsum.aggregates.regression import RegressionStep
from veilsum.analyses import registry
from veilsum.data.loader import load_dataset
from veilsum.protocol.executor import AggregateEvaluator

EDGE_CASE_NUMBERS = [
    *(math.nan, math.inf, -math.inf, 0.0, -0.0, 1e308, -1e308, 5e-324),
    *(20.0, 100.0, -50.0, 10.0, 1.0, 2.0),  # bounds and declared values in the test studies
]
EDGE_CASE_TEXT_CELLS = ["", 0.0, -0.0, "A", " b", "'; --", "新", "nan"]

any_numbers = st.one_of(st.sampled_from(EDGE_CASE_NUMBERS), st.floats(-200, 200), st.floats())


def generate_cells(column):
    """Return a strategy for the cells of the source `column`."""
    if column.kind == "date":
        return st.none() | st.dates()
    if column.kind == "bool":
        return st.none() | st.booleans()
    undeclared = any_numbers if column.kind == "number" else st.sampled_from(EDGE_CASE_TEXT_CELLS)
    if not column.values:
        return undeclared | st.none()
    declared = st.sampled_from(column.values)
    return st.one_of(declared, declared, undeclared, st.none())


def generate_rows(config, unit_ids):
    """Return a strategy for rows. If the privacy unit is a person, each row has one of `unit_ids`."""
    return st.fixed_dictionaries(
        {
            column.source: st.sampled_from(unit_ids) if column.is_unit_id else generate_cells(column)
            for column in config.source.columns
        }
    )


def create_evaluator(config, rows):
    frame = {column.source: [row[column.source] for row in rows] for column in config.source.columns}
    # A generated value may happen to be the sum of the others.
    source = replace(config.source, read=replace(config.source.read, keep_rows=("*",)))
    return AggregateEvaluator(load_dataset(source, frame))


def compute_exact_sums(evaluator, aggregate, parameters):
    """Return the aggregate's exact values by key. A selection has a value for each key that occurs."""
    if aggregate.is_selection:
        return evaluator.compute_bounded_values(aggregate, parameters)
    sums = evaluator.compute_sums(aggregate, parameters)
    assert sums.shape == (aggregate.output_size,)
    assert sums.dtype == np.int64
    nonzero = np.flatnonzero(sums)
    return dict(zip(nonzero.tolist(), sums[nonzero].tolist(), strict=True))


def get_contributions_per_unit(aggregate):
    """A model's sensitivities bound each sampled row. Those of other aggregates bound a whole privacy unit."""
    if (
        isinstance(aggregate, ScoredAggregate | RegressionStep | NeuralAggregate)
        and aggregate.examples.contribution_bound
    ):
        return aggregate.examples.contribution_bound.max_rows
    return 1


def check_sensitivity(config, request, data):
    """Assert that adding one privacy unit changes no shape, raises no error, and respects every sensitivity."""
    rows = data.draw(st.lists(generate_rows(config, ["p", "q"]), max_size=6), label="table")
    max_added_rows = 7 if config.privacy_unit else 1
    added_rows = data.draw(
        st.lists(generate_rows(config, ["new"]), min_size=1, max_size=max_added_rows), label="unit"
    )
    neighbor_rows = list(rows)
    for row in added_rows:
        neighbor_rows.insert(data.draw(st.integers(0, len(neighbor_rows)), label="index"), row)
    evaluator = create_evaluator(config, rows)
    neighbor_evaluator = create_evaluator(config, neighbor_rows)
    parameter_values = np.array(data.draw(st.lists(any_numbers, min_size=1, max_size=8), label="parameters"))

    plan, _ = registry.plan_release(config, request)
    for aggregate in dict.fromkeys(step.aggregate for step in plan.steps):
        parameters = np.resize(parameter_values, aggregate.parameter_count)
        before = compute_exact_sums(evaluator, aggregate, parameters)
        after = compute_exact_sums(neighbor_evaluator, aggregate, parameters)
        changes = [after.get(key, 0) - before.get(key, 0) for key in before | after]
        contributions = get_contributions_per_unit(aggregate)
        assert aggregate.contributions_per_unit == contributions
        assert sum(map(abs, changes)) <= contributions * aggregate.l1_sensitivity
        assert sum(change**2 for change in changes) <= contributions**2 * aggregate.l2_sensitivity_squared
