"""Fit a model whose features and target are all categorical from one noisy contingency table.

The score equation is linear in the counts, so their noise leaves it unbiased, and nothing needs to be clipped. The
covariance is the sandwich of the counts' sampling error and noise.
"""

import math

import numpy as np

from veilsum.aggregates.base import QUANTIZATION_LEVELS
from veilsum.aggregates.grouped import CountBlock, GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.likelihoods import Likelihood, ScoredRows
from veilsum.aggregates.regression import MAX_HESSIAN_CLASSES, Statistic, expand_vectors, standardize_terms
from veilsum.analyses.regression.coefficients import Fit
from veilsum.analyses.regression.covariance import (
    EstimatingEquation,
    HessianEstimate,
    ReducedSpace,
    clamp_eigenvalues,
    estimate_distribution,
    solve_equation,
)
from veilsum.analyses.regression.design_matrix import ModelDesign
from veilsum.analyses.regression.families import build_family
from veilsum.analyses.regression.imputation import TermMoments, build_imputation
from veilsum.analyses.regression.objective import Clipping, Objective
from veilsum.analyses.regression.standardization import FeatureStatistics, MarginalCounts, build_statistics
from veilsum.analyses.regression.whitening import build_prior_whitening
from veilsum.config.fitted_model import MAX_IMPUTATION_TERMS
from veilsum.noise import Laplace
from veilsum.plan import Float64Array, NoisyAggregate

MAX_CELLS = 2**13
MAX_PARAMETERS = 128
MAX_ITERATIONS = 40
LAPLACE_VARIANCE_FACTOR = 1.1  # Normal quantiles understate the tails of a sum of a few Laplace variables.
TABLE_NOTE = "The model was fitted from one noisy contingency table."


def list_table_shape(design: ModelDesign) -> list[int] | None:
    """Return the size of each axis of the model's table, with its null group, or None if it has no small table.

    A table cannot tell which rows belong to one person, so it needs at most one row of each at a site.
    """
    examples = design.examples
    axes = [axis for axis in (*examples.features, examples.target) if isinstance(axis, Grouping)]
    shape = [axis.group_count for axis in axes]
    is_small = (
        math.prod(shape) <= MAX_CELLS
        and design.layout.term_count * examples.score_count <= min(MAX_PARAMETERS, MAX_IMPUTATION_TERMS)
        and examples.class_count <= MAX_HESSIAN_CLASSES
    )
    is_categorical = len(axes) > len(examples.features) and not examples.auxiliary
    return shape if is_categorical and is_small and examples.contribution_bound is None else None


def build_table_aggregate(design: ModelDesign) -> GroupedSums:
    """Return the count of rows in each cell of the features and the target."""
    examples = design.examples
    axes = tuple(axis for axis in (*examples.features, examples.target) if isinstance(axis, Grouping))
    return GroupedSums((CountBlock(QUANTIZATION_LEVELS),), axes, examples.where, None)


def fit_table(design: ModelDesign, likelihood: Likelihood, total: NoisyAggregate) -> tuple[Objective, Fit]:
    """Return the fit to the noisy table `total`."""
    shape = list_table_shape(design)
    assert shape is not None
    table = np.clip(total.values / QUANTIZATION_LEVELS, -(2**32), 2**32).reshape(shape)[..., :-1]
    variance = total.variance / QUANTIZATION_LEVELS**2 + 1e-12
    cells, counts = _select_cells(table, variance, design.nullable_features)
    statistics = _summarize_cells(table.shape, cells, counts, variance)
    objective = _build_objective(design, likelihood, statistics, cells, counts, variance)
    if isinstance(total.noise, Laplace):
        variance *= LAPLACE_VARIANCE_FACTOR

    space = ReducedSpace(objective, objective.build_initial_coordinates())
    proportions = counts / statistics.row_count
    point = space.prior_mean
    for _ in range(MAX_ITERATIONS):
        scores, hessian_factors = _differentiate_cells(space, likelihood, point, cells)
        hessian = sum(factor * proportions @ factor.T for factor in hessian_factors)
        assert isinstance(hessian, np.ndarray)
        noise_covariance = scores @ scores.T * (variance / statistics.row_count**2) + 1e-12 * np.eye(
            space.size
        )
        estimate = HessianEstimate(hessian, np.zeros_like(hessian), objective.family.curvature)
        equation = EstimatingEquation(point, scores @ proportions, noise_covariance, estimate)
        update = space.limit_update(point, solve_equation(space, equation) - point)
        point = point + update
        if np.abs(update).max() < 1e-3:
            break
    meat = clamp_eigenvalues(scores * proportions @ scores.T, 0) * design.max_contributions
    distribution = estimate_distribution(space, equation, meat / statistics.row_count)
    return objective, Fit(space.get_natural(point), distribution, (TABLE_NOTE,))


def _select_cells(
    table: Float64Array, variance: float, nullable_features: list[bool]
) -> tuple[Float64Array, Float64Array]:
    """Return the cells' indices, shaped (axes, cells), and their counts.

    A feature's null cells are left out unless their total is significant, because they would add only noise.
    """
    indices = np.indices(table.shape).reshape(table.ndim, -1)
    counts = table.ravel()
    is_null = indices[:-1] == np.array(table.shape[:-1])[:, None] - 1
    is_selected = np.ones(len(counts), np.bool_)
    for mask, is_nullable in zip(is_null, nullable_features, strict=True):
        is_only_null = mask & (is_null.sum(axis=0) == 1)
        min_count = 3 * math.sqrt(variance * np.count_nonzero(is_only_null)) + 0.5
        if not is_nullable or counts[is_only_null].sum() < min_count:
            is_selected &= ~mask
    return indices[:, is_selected].astype(np.float64), counts[is_selected]


def _summarize_cells(
    shape: tuple[int, ...], cells: Float64Array, counts: Float64Array, variance: float
) -> FeatureStatistics:
    *feature_blocks, class_counts = (
        np.bincount(axis.astype(np.intp), counts, size).astype(np.float64)
        for axis, size in zip(cells, shape, strict=True)
    )
    total_stderr = math.sqrt(variance * len(counts))
    marginals = MarginalCounts(
        feature_blocks=feature_blocks,
        class_counts=class_counts,
        stderr=math.sqrt(variance),
        class_stderr=total_stderr / math.sqrt(shape[-1]),
        raw_row_count=float(counts.sum()),
        row_count_stderr=total_stderr,
    )
    return build_statistics(marginals, {})


def _build_objective(
    design: ModelDesign,
    likelihood: Likelihood,
    statistics: FeatureStatistics,
    cells: Float64Array,
    counts: Float64Array,
    variance: float,
) -> Objective:
    """Estimate the whitening and the imputation from the complete cells."""
    whitening = build_prior_whitening(design, statistics)
    standardized, is_null = standardize_terms(
        design.layout, whitening.build_transform(whitening.matrix), cells
    )
    is_complete = ~is_null.any(axis=0)
    noise_variance = variance * np.count_nonzero(is_complete)
    complete_count = max(counts[is_complete].sum(), math.sqrt(noise_variance), 1)
    moments = standardized * (counts * is_complete / complete_count) @ standardized.T
    means = moments[0, 1:]
    error_variance = 1 / complete_count + noise_variance / complete_count**2
    term_moments = TermMoments(means, moments[1:, 1:] - np.outer(means, means), error_variance)
    imputation = build_imputation(design, statistics, whitening, term_moments)
    return Objective(build_family(likelihood, design, statistics, None), statistics, whitening, imputation, 2)


def _differentiate_cells(
    space: ReducedSpace, likelihood: Likelihood, point: Float64Array, cells: Float64Array
) -> tuple[Float64Array, list[Float64Array]]:
    """Return the unclipped score of a row in each cell, and the factors of its Hessian, in reduced coordinates."""
    objective = space.objective
    clipping = Clipping(1e100, (0, 0))
    step = objective.build_parameters(Statistic.GRADIENT, space.coordinates, space.get_point(point), clipping)
    transform = objective.build_transform(space.coordinates)
    standardized, is_null = standardize_terms(objective.family.design.layout, transform, cells)
    z = transform.matrix @ standardized
    outcomes = cells[-1:]
    variances = np.asarray(step.imputation_variances) @ is_null
    rows = ScoredRows(np.asarray(step.weights) @ z, outcomes, np.ones(len(z.T)), variances, 2, *clipping)
    derivatives = likelihood.differentiate(rows, np.ravel(step.likelihood))
    scores, *factors = (
        space.to_point @ expand_vectors(likelihood, vectors, z, outcomes)[objective.site_indices]
        for vectors in (derivatives.score, *derivatives.generate_hessian_factors())
    )
    return scores, factors
