"""Fit and sample the joint distribution of the columns' bins. This is post-processing.

The model is autoregressive: each column is a multinomial logistic regression on the bins of earlier columns, its
*parents*. No real row is available, so a regression is fitted on rows that were drawn for the earlier columns, by
matching its noisy pairs. That is the convex dual of

    minimize KL(model ‖ independence) + Σ prior variance × (model's pair − noisy pair)² / (2 × noise variance),

so a relation is shrunk according to its own evidence, and the model adds no structure that the pairs do not require.
Random numbers come from fixed seeds, so the same noisy totals give the same model.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy import optimize, sparse

from veilsum.analyses.synthesis.pairs import (
    CONTINGENCIES,
    Pair,
    PairMeasurement,
    PairMeasurements,
    count_degrees_of_freedom,
    get_pair_weight,
)
from veilsum.plan import Float64Array, Int64Array

FIT_ROW_COUNT = 2**13
MAX_PARENTS = 16
MAX_TARGET_PARENTS = 64

_MAX_ITERATIONS = 40
_MAX_NEWTON_STEPS = 12
_SMOOTH_SHARE = 0.7
_PRIOR_SCALE = 0.6  # other parents explain part of a pair's deviation
_MAX_COEFFICIENT = 3.0
_MIN_STDDEV = 2e-4  # the fitted rows resolve no smaller probability
_DEVIATION_INFLATION = 5.0  # real deviations have heavier tails than their prior
_MIN_SKEW = 0.05  # the least squared distance from uniform at which a column informs another's histogram
_MIN_GAIN = 1e-4  # the least φ² that a parent is expected to add
_MIN_PROBABILITY = 1e-7


class ColumnDistribution(NamedTuple):
    """The probability and the bin of each cell of one column, and whether the cells before null are ordered."""

    probabilities: Float64Array
    bins: Int64Array
    is_ordered: bool

    @property
    def bin_probabilities(self) -> Float64Array:
        return np.bincount(self.bins, self.probabilities).astype(np.float64)

    def compute_membership(self, groups: Int64Array) -> Float64Array:
        """Return the probability of each of the `groups` of cells (column), given each bin (row)."""
        joint = np.zeros((self.bins.max() + 1, groups.max() + 1))
        np.add.at(joint, (self.bins, groups), self.probabilities + 1e-12)
        membership: Float64Array = joint / joint.sum(axis=1, keepdims=True)
        return membership

    def compute_smoother(self, groups: Int64Array) -> Float64Array:
        """Return the square root of the prior covariance of an effect on each of the `groups` of cells.

        Effects are independent, unless the cells are ordered. Then most of an effect is a random walk along them.
        """
        shares = np.bincount(groups, self.probabilities)
        size = len(shares)
        if not self.is_ordered or size <= 2:
            return np.eye(size)
        positions = np.cumsum(shares) - shares / 2 + np.linspace(0, 1, size)
        centering = np.eye(size) - shares
        walk = centering @ -np.abs(positions[:, None] - positions) @ centering.T
        walk *= (1 - shares @ shares + 1e-12) / (shares @ np.diag(walk) + 1e-12)
        eigenvalues, vectors = np.linalg.eigh((1 - _SMOOTH_SHARE) * np.eye(size) + _SMOOTH_SHARE * walk)
        smoother: Float64Array = (vectors * np.sqrt(eigenvalues)) @ vectors.T
        return smoother


class Conditional(NamedTuple):
    """The distribution of one column's bin, given its parents' bins.

    Attributes:
        column_index: The column.
        parents: The indices of earlier columns, in decreasing order of importance.
        logits: A column for each bin. The first row is the intercept; then each bin of each parent has a row.
    """

    column_index: int
    parents: tuple[int, ...]
    logits: NDArray[np.floating[Any]]


def refine_distributions(
    columns: Sequence[ColumnDistribution],
    stddevs: Sequence[float],
    measurements: PairMeasurements,
    posteriors: Mapping[Pair, Float64Array],
) -> list[ColumnDistribution]:
    """Correct the probabilities of the columns' bins with what the pairs show of them.

    If most rows have one value of another column, a column's pair with it nearly repeats its own histogram. In general,
    an error e in the probabilities adds e ⊗ (q − uniform) to the deviation from a column with distribution q. This is
    the generalized least squares estimate of e, in which the true deviations count as noise.

    Args:
        columns: The distributions that the histograms give.
        stddevs: The standard deviation of the noise in each column's probabilities.
        measurements: The noisy pairs.
        posteriors: Each pair's distribution over `CONTINGENCIES`.
    """
    precisions = []
    for column, stddev in zip(columns, stddevs, strict=True):
        variances = np.minimum(stddev, column.bin_probabilities / 2 + 1e-9) ** 2
        precisions.append(np.diag(1 / variances) + 1e3 / variances.max())  # the second term fixes the total
    scores = [np.zeros(len(precision)) for precision in precisions]
    for pair, pair_measurements in measurements.items():
        contingency = _DEVIATION_INFLATION * float(posteriors[pair] @ CONTINGENCIES)
        for measurement in pair_measurements:
            deviation, independent = measurement.compute_deviation(
                *(columns[index].probabilities for index in pair)
            )
            for axis, (index, other_index) in enumerate([pair, pair[::-1]]):
                own = independent.sum(axis=1 - axis)
                other = independent.sum(axis=axis)
                skew = other - 1 / len(other)
                if skew @ skew < _MIN_SKEW:
                    continue
                contrast = skew / (skew @ skew)
                # The contrast of each group has the noise, the true deviation, and the other column's error.
                spread = other @ contrast**2 - (other @ contrast) ** 2
                prior_variances = contingency / count_degrees_of_freedom(deviation.shape) * spread * own
                covariance = np.diag(measurement.stddev**2 * (contrast @ contrast) + prior_variances)
                own_skew = own - 1 / len(own)
                covariance += stddevs[other_index] ** 2 * (contrast @ contrast) * np.outer(own_skew, own_skew)
                membership = columns[index].compute_membership(measurement.groups[axis])
                effects = membership - membership.mean(axis=1, keepdims=True)
                weighted_effects = np.linalg.solve(covariance, effects.T).T
                precisions[index] += weighted_effects @ effects.T
                scores[index] += weighted_effects @ (contrast @ deviation if axis else deviation @ contrast)
    refined = []
    for column, precision, score in zip(columns, precisions, scores, strict=True):
        factors = 1 + np.linalg.solve(precision, score) / np.maximum(column.bin_probabilities, 1e-9)
        probabilities = column.probabilities * np.clip(factors, 0.25, 4)[column.bins]
        refined.append(column._replace(probabilities=probabilities / probabilities.sum()))
    return refined


def fit_conditionals(
    columns: Sequence[ColumnDistribution],
    measurements: PairMeasurements,
    posteriors: Mapping[Pair, Float64Array],
    target_indices: Collection[int],
) -> tuple[list[Conditional], Int64Array]:
    """Return the conditionals in sampling order, and the bins of the rows that they were fitted on, by column."""
    gains = np.zeros((len(columns), len(columns)))
    contingencies = np.zeros_like(gains)
    for pair, posterior in posteriors.items():
        contingency = float(posterior @ CONTINGENCIES)
        noise = min(_compute_noise_contingency(measurement) for measurement in measurements[pair])
        gain = contingency**2 / (contingency + noise) * get_pair_weight(pair, target_indices)
        gains[pair] = gains[pair[::-1]] = gain
        contingencies[pair] = contingencies[pair[::-1]] = contingency

    rng = np.random.default_rng(0)
    bin_counts = [int(column.bins.max()) + 1 for column in columns]
    rows = np.zeros((len(columns), FIT_ROW_COUNT), np.int64)
    order = _order_columns(gains, target_indices)
    conditionals = []
    for position, index in enumerate(order):
        candidates = sorted(order[:position], key=lambda parent: -gains[parent, index])
        max_parents = MAX_TARGET_PARENTS if index in target_indices else MAX_PARENTS
        parents = tuple(parent for parent in candidates[:max_parents] if gains[parent, index] > _MIN_GAIN)
        design = _build_design(rows, parents, bin_counts)
        terms = []
        offset = 1
        for parent in parents:
            pair_measurements = measurements[min(parent, index), max(parent, index)]
            for measurement in pair_measurements:
                oriented = measurement if parent < index else measurement.transpose()
                contingency = contingencies[parent, index]
                terms.append(_build_term(columns[parent], columns[index], oriented, contingency, offset))
            offset += bin_counts[parent]
        logits = _fit_logits(design, columns[index].bin_probabilities, terms)
        conditionals.append(Conditional(index, parents, logits.astype(np.float32)))
        rows[index] = _draw_column(conditionals[-1], design, rows, rng)
    return conditionals, rows


def draw_bins(
    conditionals: Sequence[Conditional],
    bin_probabilities: Sequence[Float64Array],
    row_count: int,
    rng: np.random.Generator,
) -> Int64Array:
    """Return the bins of `row_count` rows, by column, given the `bin_probabilities` of each column."""
    bin_counts = list(map(len, bin_probabilities))
    rows = np.zeros((len(conditionals), row_count), np.int64)
    for conditional in conditionals:
        design = _build_design(rows, conditional.parents, bin_counts)
        logits = conditional.logits.astype(np.float64)
        if (
            row_count >= FIT_ROW_COUNT
        ):  # in fewer rows, the parents' frequencies differ too much to correct for
            logits = _match_bin_probabilities(design, logits, bin_probabilities[conditional.column_index])
        rows[conditional.column_index] = _draw_column(conditional._replace(logits=logits), design, rows, rng)
    return rows


class _Term(NamedTuple):
    """One noisy pair of a parent and the fitted column, with a coefficient for each pair of groups.

    The memberships and the deviation are multiplied by the columns' smoothers, so the coefficients are independent.

    Attributes:
        rows: The rows of the logits that belong to the parent.
        parent_membership: The probability of each of the parent's groups, given its bin, minus that group's mean.
        child_membership: The probability of each of the column's groups, given its bin.
        deviation: The noisy deviation from independence.
        ridge: The noise variance divided by the prior variance.
        scales: The inverse square root of the objective's approximate curvature in each coefficient.
    """

    rows: slice
    parent_membership: Float64Array
    child_membership: Float64Array
    deviation: Float64Array
    ridge: float
    scales: Float64Array


def _compute_noise_contingency(measurement: PairMeasurement) -> float:
    """Return the φ² that the noise alone would give a uniform table."""
    return measurement.stddev**2 * measurement.table.size * count_degrees_of_freedom(measurement.table.shape)


def _order_columns(gains: Float64Array, target_indices: Collection[int]) -> list[int]:
    """Order the columns so that each is strongly related to those before it. A target follows all its predictors."""
    remaining = [index for index in range(len(gains)) if index not in target_indices]
    scores = 1e-6 * gains.sum(axis=0)
    order = []
    while remaining:
        index = max(remaining, key=lambda candidate: scores[candidate])
        remaining.remove(index)
        order.append(index)
        scores = np.maximum(scores, gains[index])
    return [*order, *target_indices]


def _build_design(rows: Int64Array, parents: Sequence[int], bin_counts: Sequence[int]) -> Any:
    """Return the sparse indicators of the intercept and of the bins of `parents`, for each row."""
    offsets = np.cumsum([0, 1, *(bin_counts[parent] for parent in parents)])
    indices = np.vstack([np.zeros_like(rows[0]), rows[list(parents)]]).T + offsets[:-1]
    row_starts = np.arange(0, indices.size + 1, indices.shape[1])
    return sparse.csr_array(
        (np.ones(indices.size, np.float32), indices.ravel(), row_starts), (len(indices), offsets[-1])
    )


def _build_term(
    parent: ColumnDistribution,
    child: ColumnDistribution,
    measurement: PairMeasurement,
    contingency: float,
    offset: int,
) -> _Term:
    deviation, independent = measurement.compute_deviation(parent.probabilities, child.probabilities)
    parent_membership = parent.compute_membership(measurement.groups[0])
    parent_smoother = parent.compute_smoother(measurement.groups[0])
    child_smoother = child.compute_smoother(measurement.groups[1])
    ridge = measurement.stddev**2 * count_degrees_of_freedom(deviation.shape) / (_PRIOR_SCALE * contingency)
    # No distribution matches a negative noisy count. The coefficient that tries to is that count over the ridge.
    ridge = max(ridge, max(measurement.stddev, _MIN_STDDEV) / _MAX_COEFFICIENT)
    return _Term(
        rows=slice(offset, offset + len(parent_membership)),
        parent_membership=(parent_membership - parent.bin_probabilities @ parent_membership)
        @ parent_smoother,
        child_membership=child.compute_membership(measurement.groups[1]) @ child_smoother,
        deviation=parent_smoother @ deviation @ child_smoother,
        ridge=ridge,
        scales=(parent_smoother**2 @ independent @ child_smoother**2 + ridge) ** -0.5,
    )


def _fit_logits(design: Any, bin_probabilities: Float64Array, terms: Sequence[_Term]) -> Float64Array:
    """Return the logits that match `bin_probabilities` exactly, and `terms` as far as their noise warrants."""
    bin_probabilities = np.maximum(bin_probabilities, _MIN_PROBABILITY)
    bin_probabilities /= bin_probabilities.sum()
    base_logits = np.zeros((design.shape[1], len(bin_probabilities)))
    base_logits[0] = np.log(bin_probabilities)
    if not terms:
        return base_logits
    scales = np.concatenate([bin_probabilities**-0.5, *(term.scales.ravel() for term in terms)])
    boundaries = np.cumsum([len(bin_probabilities), *(term.scales.size for term in terms)])[:-1]
    transposed_design = design.T

    def build_logits(coefficients: Sequence[Float64Array]) -> Float64Array:
        logits = base_logits.copy()
        logits[0] += coefficients[0]
        for term, values in zip(terms, coefficients[1:], strict=True):
            table = values.reshape(term.deviation.shape)
            logits[term.rows] += term.parent_membership @ table @ term.child_membership.T
        return logits

    # The parents' frequencies in the fitted rows differ slightly from their probabilities.
    independent = np.outer(design.mean(axis=0, dtype=np.float64), bin_probabilities)

    def compute_objective(point: Float64Array) -> tuple[float, Float64Array]:
        coefficients = np.split(point * scales, boundaries)
        logits = build_logits(coefficients)
        probabilities, log_normalizer = _compute_softmax(design, logits)
        excess = transposed_design @ probabilities.T / design.shape[0] - independent
        objective = log_normalizer - float(np.vdot(logits, independent))
        gradients = [excess[0]]
        for term, values in zip(terms, coefficients[1:], strict=True):
            deviation = term.deviation.ravel()
            fitted = term.parent_membership.T @ excess[term.rows] @ term.child_membership
            objective += values @ (term.ridge / 2 * values - deviation)
            gradients.append(fitted.ravel() - deviation + term.ridge * values)
        return objective, np.concatenate(gradients) * scales

    options = {"maxiter": _MAX_ITERATIONS, "maxfun": 2 * _MAX_ITERATIONS, "gtol": 2e-4, "ftol": 1e-7}
    solution = optimize.minimize(
        compute_objective, np.zeros(len(scales)), jac=True, method="L-BFGS-B", options=options
    )
    return _match_bin_probabilities(
        design, build_logits(np.split(solution.x * scales, boundaries)), bin_probabilities
    )


def _match_bin_probabilities(
    design: Any, logits: Float64Array, bin_probabilities: Float64Array
) -> Float64Array:
    """Adjust the intercept by damped Newton steps. L-BFGS is slow to do that if a parent almost determines the bin."""
    min_error = np.inf
    step = np.zeros(len(bin_probabilities))
    best_intercept = logits[0].copy()
    for _ in range(_MAX_NEWTON_STEPS):
        logits[0] = best_intercept + step
        probabilities = _compute_softmax(design, logits)[0]
        fitted = probabilities.mean(axis=1, dtype=np.float64)
        error = np.abs(fitted - bin_probabilities).sum()
        if error >= min_error:
            step /= 3
            continue
        min_error = error
        best_intercept = logits[0].copy()
        if error < 2e-4:
            break
        hessian = (
            np.diag(fitted + 1e-3 * bin_probabilities) - probabilities @ probabilities.T / design.shape[0]
        )
        step = np.linalg.solve(hessian + 1e-6 * np.eye(len(fitted)), bin_probabilities - fitted)
        step /= max(np.abs(step).max() / 2, 1)
    logits[0] = best_intercept
    return logits


def _compute_softmax(design: Any, logits: NDArray[np.floating[Any]]) -> tuple[NDArray[np.float32], float]:
    """Return the probability of each bin (row) for each row of `design`, and the mean log of the normalizers."""
    scores = np.ascontiguousarray((design @ logits.astype(np.float32)).T)
    maxima = scores.max(axis=0)
    scores -= maxima
    np.exp(np.maximum(scores, -60, out=scores), out=scores)  # subnormal numbers would be slow
    totals = scores.sum(axis=0)
    scores /= totals
    return scores, float((maxima + np.log(totals)).mean(dtype=np.float64))


def _draw_column(
    conditional: Conditional, design: Any, rows: Int64Array, rng: np.random.Generator
) -> Int64Array:
    """Draw each row's bin by systematic sampling, with the rows sorted by their parents' bins.

    Each row has the model's distribution, but the counts vary far less than those of independent draws.
    """
    probabilities = _compute_softmax(design, conditional.logits)[0]
    row_count = probabilities.shape[1]
    pending = np.lexsort([rng.random(row_count), *rows[list(conditional.parents[:4])][::-1]])
    bin_order = np.argsort(probabilities.sum(axis=1), kind="stable")
    remainders = np.cumsum(probabilities[bin_order[::-1]], axis=0)[::-1]
    bins = np.full(row_count, bin_order[-1])
    for bin_index, remainder in zip(bin_order[:-1], remainders, strict=False):
        chances = probabilities[bin_index, pending] / remainder[pending]
        positions = np.cumsum(chances, dtype=np.float64) + rng.random()
        is_drawn = np.diff(np.floor(positions), prepend=0) > 0
        bins[pending[is_drawn]] = bin_index
        pending = pending[~is_drawn]
    return bins
