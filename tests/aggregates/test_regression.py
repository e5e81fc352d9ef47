"""The regression step: the bound on each statistic, its exactness and its values."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks.model_runner import split_batches
from tests.neighbours import any_numbers
from veilsum.aggregates import likelihoods, regression
from veilsum.aggregates.contribution_bounds import RowBound
from veilsum.aggregates.features import MAX_FACTOR, LabeledExamples, NumericFeature
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.regression import (
    MAX_MATRIX_WIDTH,
    MAX_ROW_SUM,
    RegressionStep,
    Statistic,
    StepParameters,
)
from veilsum.config.fitted_model import MAX_TERMS
from veilsum.errors import ProtocolError
from veilsum.plan import MAX_CONTRIBUTION, EvaluationContext
from veilsum.sql.expressions import Expr

X = Expr("column", "number", value="x")
NUMBER = NumericFeature(X, 0, 3)
TWO_CLASSES = Grouping(X, (0, 1))
THREE_CLASSES = Grouping(X, (0, 1, 2))
FEATURES = (NumericFeature(X, -1, 2), NumericFeature(X, 1, 1.5), TWO_CLASSES)


def build_examples(target, *auxiliary):
    return LabeledExamples(FEATURES, target, products=((0, 3),), auxiliary=auxiliary)


LIKELIHOODS = {
    "linear": likelihoods.LinearLikelihood(build_examples(NUMBER)),
    "poisson": likelihoods.PoissonLikelihood(build_examples(NUMBER, NUMBER)),
    "binary": likelihoods.BinaryLikelihood(build_examples(TWO_CLASSES)),
    "multinomial": likelihoods.MultinomialLikelihood(build_examples(THREE_CLASSES)),
    "ordinal": likelihoods.OrdinalLikelihood(build_examples(THREE_CLASSES)),
    "cox": likelihoods.CoxLikelihood(build_examples(TWO_CLASSES, NUMBER, TWO_CLASSES), 3),
}
for_every_step = pytest.mark.parametrize(
    "step",
    [
        pytest.param(RegressionStep(LIKELIHOODS[name], norm), id=f"{name}-L{norm}")
        for name in LIKELIHOODS
        for norm in (1, 2)
    ],
)


def compute_sums(step, rows, parameters, rows_per_person=1):
    values = np.array(rows, float).reshape(-1, len(step.examples.inputs)).T
    return step.compute_sums(split_batches(values, rows_per_person), parameters, EvaluationContext())


def generate_rows(step, row_count, rng):
    """Return valid cells, except that a tenth of the features are null."""
    examples = step.examples
    columns = [
        rng.uniform(0.5, 2.5, row_count)
        if isinstance(feature, NumericFeature)
        else rng.integers(2, size=row_count)
        for feature in (*examples.features, *examples.auxiliary, examples.target)
    ]
    rows = np.column_stack(columns)
    rows[:, : len(FEATURES)][rng.random((row_count, len(FEATURES))) < 0.1] = np.nan
    return rows


def generate_parameters(step, statistic, rng, magnitude=1.0):
    """Return random parameters, with a radius and a limit at which most rows are clipped."""
    parameters = rng.normal(size=step.parameter_count) * magnitude
    parameters[:5] = statistic, 0.05, 1e-4, 0.1, 0.1
    return parameters


def measure_bound_usage(step, contribution, row_count=1):
    """Assert both sensitivities exactly, and return the fraction of the clipping norm's that `contribution` uses."""
    elements = contribution.tolist()
    l1_norm = sum(map(abs, elements))
    l2_norm_squared = sum(element**2 for element in elements)
    assert l1_norm <= row_count * step.l1_sensitivity
    assert l2_norm_squared <= row_count**2 * step.l2_sensitivity_squared
    assert max(map(abs, elements)) <= row_count * MAX_CONTRIBUTION
    return (l1_norm if step.norm == 1 else math.sqrt(l2_norm_squared)) / MAX_ROW_SUM / row_count


@for_every_step
@settings(max_examples=12)
@given(data=st.data())
def test_row_adds_its_own_bounded_contribution_for_any_cells_and_parameters(step, data):
    any_row = st.tuples(*[st.sampled_from([0.0, 1.0, 1.0]) | any_numbers] * len(FEATURES))
    outcome_count = len(step.examples.inputs) - len(FEATURES)
    any_outcomes = st.tuples(
        *[st.sampled_from([0.0, 1.0, 1.0, 1.0, 2.0, math.nan, math.inf])] * outcome_count
    )
    added_row, *rows = (
        (*row, *data.draw(any_outcomes)) for row in data.draw(st.lists(any_row, min_size=1, max_size=4))
    )
    rng = np.random.default_rng(data.draw(st.integers(0, 2**32)))
    size = step.parameter_count
    normal_values = rng.normal(size=size) * data.draw(st.sampled_from([0.01, 1, 100, 1e12]))
    edge_cases = rng.choice(data.draw(st.lists(any_numbers, min_size=1, max_size=6)), size)
    parameters = np.where(
        rng.random(size) < data.draw(st.sampled_from([0, 0.1, 1])), edge_cases, normal_values
    )
    for statistic in Statistic:
        parameters[0] = statistic
        with np.errstate(all="raise", under="ignore"):
            change = compute_sums(step, [added_row, *rows], parameters) - compute_sums(step, rows, parameters)
        assert change.shape == (step.output_size,)
        assert np.array_equal(change, compute_sums(step, [added_row], parameters))
        measure_bound_usage(step, change)


@for_every_step
def test_sums_are_exact_for_any_row_order_and_the_bound_is_nearly_reached(step):
    rng = np.random.default_rng(1)
    distinct_rows = generate_rows(step, 12, rng)
    indices = rng.integers(12, size=1037)
    for statistic in Statistic:
        parameters = generate_parameters(step, statistic, rng, magnitude=0.5)
        contributions = np.array([compute_sums(step, [row], parameters) for row in distinct_rows])
        assert np.array_equal(
            compute_sums(step, distinct_rows[indices], parameters), contributions[indices].sum(axis=0)
        )
        usage = max(measure_bound_usage(step, contribution) for contribution in contributions)
        if statistic in (Statistic.MARGINALS, Statistic.GRAM):
            assert usage > 0.8


@for_every_step
def test_integer_check_enforces_bound_if_scaling_overshoots(step, monkeypatch):
    monkeypatch.setattr(regression, "CLIP_MARGIN", 1.05)
    monkeypatch.setattr(likelihoods, "_compute_clip_factors", lambda norms, _radius: np.ones_like(norms))
    rng = np.random.default_rng(2)
    for statistic in Statistic:
        parameters = generate_parameters(step, statistic, rng)
        for row in generate_rows(step, 5, rng):
            assert measure_bound_usage(step, compute_sums(step, [row], parameters)) <= 1


@pytest.mark.parametrize("norm", [1, 2])
def test_score_products_bound_a_person_and_cluster_their_rows(norm):
    examples = replace(build_examples(TWO_CLASSES), contribution_bound=RowBound(X, 4))
    step = RegressionStep(likelihoods.BinaryLikelihood(examples), norm)
    rng = np.random.default_rng(3)
    first, second = generate_rows(step, 2, rng)
    parameters = generate_parameters(step, Statistic.SCORE_PRODUCTS, rng, magnitude=0.2)
    assert measure_bound_usage(step, compute_sums(step, [first] * 4, parameters, 4), row_count=4) > 0.9

    parameters[2] = 4  # a limit that clips nothing
    skipped = [*second[:-1], math.nan]
    single = compute_sums(step, [first, skipped, skipped, skipped], parameters, 4)
    repeated = compute_sums(step, [first] * 4, parameters, 4)
    assert np.abs(repeated - 16 * single).max() < 0.01 * np.abs(repeated).max()
    both = compute_sums(step, [skipped, first, skipped, skipped, *[first] * 4, *[skipped] * 4], parameters, 4)
    assert np.array_equal(both, single + repeated)


@pytest.mark.parametrize("name", ["binary", "multinomial"])
def test_clipped_gradient_has_mean_zero_under_the_true_model(name):
    likelihood = LIKELIHOODS[name]
    step = RegressionStep(likelihood, 2)
    width = step.design_width
    weights = np.random.default_rng(4).normal(size=(likelihood.score_count, width))
    transform = [
        np.zeros(step.layout.imputation_size + 2 + width - 1),
        np.ones(width - 1),
        np.eye(width).ravel(),
    ]
    parameters = step.encode_parameters(
        StepParameters(Statistic.GRADIENT, radius=0.05, weights=weights, transform=np.concatenate(transform))
    )
    scores = weights @ [1, 0.5, 0.5, 0, 1, 0, 0.5]
    odds = np.exp(np.append(0, scores) if name == "binary" else scores)
    gradients = np.array(
        [compute_sums(step, [[0.5, 1.25, 1, label]], parameters) for label in range(len(odds))]
    )
    assert max(measure_bound_usage(step, gradient) for gradient in gradients) > 0.9
    assert np.abs(odds / odds.sum() @ gradients).max() < 1e-3 * MAX_ROW_SUM


def test_limits_keep_matrix_products_exact():
    assert max(MAX_TERMS + 1, MAX_MATRIX_WIDTH) * MAX_FACTOR**2 <= 2**53
    assert MAX_ROW_SUM <= MAX_CONTRIBUTION


def test_new_transform_invalidates_cached_rows():
    step = RegressionStep(LIKELIHOODS["binary"], 2)
    rng = np.random.default_rng(5)
    rows = generate_rows(step, 10, rng)
    context = EvaluationContext()
    for _ in range(3):
        parameters = generate_parameters(step, Statistic.GRADIENT, rng)
        cached = step.compute_sums(split_batches(rows.T), parameters, context)
        assert np.array_equal(cached, compute_sums(step, rows, parameters))


def test_wrong_parameter_count_is_rejected():
    step = RegressionStep(LIKELIHOODS["binary"], 2)
    with pytest.raises(ProtocolError, match="do not fit"):
        compute_sums(step, [], np.zeros(step.parameter_count + 1))
