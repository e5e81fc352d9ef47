"""`MarginalCounts` equals NumPy's contingency tables, and bounds a row's norm for any cells and parameters."""

import datetime
import math

import numpy as np
import pytest

from tests.neighbours import EDGE_CASE_NUMBERS
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.marginals import Marginal, MarginalCounts, Partition
from veilsum.config.schema import UNIT_ID_COLUMN, DataSource, SourceColumn
from veilsum.data.loader import load_dataset
from veilsum.plan import MAX_CONTRIBUTION
from veilsum.protocol.executor import AggregateEvaluator
from veilsum.sql.expressions import Expr

SOURCE = DataSource(
    None,
    (
        SourceColumn("x", "number", "x"),
        SourceColumn("kind", "text", "kind"),
        SourceColumn("seen", "date", "seen"),
        SourceColumn(UNIT_ID_COLUMN, "text", "id", is_unit_id=True),
    ),
)
PARTITIONS = [
    Partition(np.array([0.0, 10.0]), np.arange(4), np.array([0, 0, 1, 2])),
    Partition(np.empty(0), np.arange(3), np.array([0, 1, 1])),
    Partition(np.array([365.0]), np.arange(3), np.arange(3)),
    Partition(np.empty(0), np.arange(6), np.arange(6)),
]
ROWS = {
    "x": [-1, 0, 9.25, 10, math.inf, None, 0.1234],
    "kind": ["a", "b", "a", "other", None, "b", "a"],
    "seen": [datetime.date(1970, 12, 31), datetime.date(1971, 1, 1), *[None] * 4, datetime.date.max],
    "id": list("pqrstuv"),
}


def build_aggregate(*, is_gaussian=True, max_rows=None, max_cells=40):
    return MarginalCounts(
        columns=(
            Expr("column", "number", value="x"),
            Grouping(Expr("column", "text", value="kind"), ("a", "b")),
            Expr("column", "date", value="seen"),
        ),
        decimal_indices=(0,),
        where=None,
        contribution_bound=max_rows and RowBound(Expr("column", "text", value=UNIT_ID_COLUMN), max_rows),
        max_marginals=6,
        max_cells=max_cells,
        is_gaussian=is_gaussian,
    )


def compute_sums(aggregate, marginals, rows=ROWS):
    parameters = aggregate.encode_parameters(PARTITIONS, marginals)
    return AggregateEvaluator(load_dataset(SOURCE, rows)).compute_sums(aggregate, parameters).tolist()


def test_histograms_count_intervals_categories_dates_and_decimal_places():
    marginals = [Marginal(0, 0, 1), Marginal(1, 1, 10), Marginal(2, 2, 1), Marginal(3, 3, 1)]
    expected = [1, 3, 2, 1, 30, 20, 20, 1, 2, 4, 4, 0, 1, 0, 1, 1]
    assert compute_sums(build_aggregate(), marginals) == expected + [0] * 24


@pytest.mark.parametrize("is_gaussian", [False, True])
def test_pair_is_the_contingency_table_and_is_centered_for_gaussian_noise(is_gaussian):
    expected = np.array([[3, 1], [0, 2], [0, 1]])
    if is_gaussian:
        expected = (3 * np.eye(3) - 1) @ expected @ (2 * np.eye(2) - 1)
    sums = compute_sums(build_aggregate(is_gaussian=is_gaussian), [Marginal(0, 1, 7)])
    assert sums[:6] == (7 * expected).ravel().tolist()


def test_marginal_beyond_the_norm_bound_or_the_output_is_left_out():
    marginals = [Marginal(1, 1, MAX_CONTRIBUTION), Marginal(0, 0, 1)]
    assert compute_sums(build_aggregate(), marginals)[2:] == [2 * MAX_CONTRIBUTION] + [0] * 37
    marginals = [Marginal(1, 1, 1), Marginal(0, 0, 1), Marginal(2, 2, 1)]
    assert compute_sums(build_aggregate(max_cells=6), marginals) == [3, 2, 2, 1, 2, 4]


def test_person_contributes_at_most_max_rows():
    aggregate = build_aggregate(max_rows=2)
    assert sum(compute_sums(aggregate, [Marginal(1, 1, 1)], ROWS | {"id": list("ppppppq")})) == 3
    assert aggregate.contributions_per_unit == 2


@pytest.mark.parametrize("is_gaussian", [False, True])
def test_one_row_reaches_but_never_exceeds_the_sensitivity(is_gaussian):
    aggregate = build_aggregate(is_gaussian=is_gaussian)
    baseline = AggregateEvaluator(load_dataset(SOURCE, ROWS))
    neighbors = []
    for x in EDGE_CASE_NUMBERS[:8]:
        row = {"x": x, "kind": "b", "seen": datetime.date.min, "id": "new"}
        neighbors.append(
            AggregateEvaluator(load_dataset(SOURCE, {name: [*ROWS[name], row[name]] for name in ROWS}))
        )
    rng = np.random.default_rng(0)
    max_ratio = 0
    for trial in range(200):
        weights = MAX_CONTRIBUTION * rng.random(6) ** 3
        marginals = [Marginal(*rng.integers(4, size=2), weight) for weight in weights]
        parameters = aggregate.encode_parameters(PARTITIONS, marginals)
        is_corrupted = rng.random(len(parameters)) < rng.choice([0, 0.01, 0.3])
        parameters[is_corrupted] = rng.choice(EDGE_CASE_NUMBERS, is_corrupted.sum())
        before = baseline.compute_sums(aggregate, parameters)
        changes = (neighbors[trial % 8].compute_sums(aggregate, parameters) - before).tolist()
        l1_ratio = sum(map(abs, changes)) / aggregate.l1_sensitivity
        l2_ratio = sum(change**2 for change in changes) / aggregate.l2_sensitivity_squared
        max_ratio = max(max_ratio, l1_ratio, l2_ratio)
    assert 0.98 < max_ratio <= 1
