"""Estimate the preconditioner: a transform that centers the terms and, as far as noise allows, decorrelates them.

In whitened coordinates a few gradient steps converge, and no direction uses more than its share of a row's clipping
norm. The *standardized terms* are s = (terms − centers) × scales. A term whose scale is 0 is not in the model.
"""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import block_diag

from veilsum.aggregates.features import NumericFeature
from veilsum.aggregates.likelihoods import Norm
from veilsum.aggregates.regression import Statistic, StepParameters, Transform
from veilsum.analyses.regression.design_matrix import ModelDesign
from veilsum.analyses.regression.schedule import NoisyMatrix, StepSchedule
from veilsum.analyses.regression.standardization import FeatureStatistics
from veilsum.plan import Float64Array

CATEGORY_SCALE = 1.5  # Gives two equally frequent categories about the variance of one standardized number.
RARE_PROPORTION = 0.15
MIN_VARIANCE = 0.01  # A direction with less variance is not amplified further, because it may be only noise.
PRIOR_CORRELATION = 0.1  # The typical correlation of two terms.
PRIOR_MEAN_SHIFT = 0.1  # The typical error of an estimated center without noise, in standard deviations.
PRIOR_CLIP_FACTOR = 0.85  # The fraction of the second moments left by clipping rows at their typical norm.
# The intercept is initialized near its optimum, so it needs less of a row's clipping norm than a term does.
INTERCEPT_SCALE = 0.7

MAX_GRAM_FRACTION = 0.08  # of the budget
ADEQUATE_SPECTRAL_NOISE = (
    0.1  # A Gram matrix whose eigenvalues are this precise is not worth more of the budget.
)


class Whitening(NamedTuple):
    """The map from a row's features to its whitened row z = (intercept_scale, whitener · s).

    Attributes:
        imputation: As in `Transform`.
        shifts: As in `Transform`.
        centers: Of the terms.
        scales: Of the terms.
        is_numeric: For each term, whether it is a number or a product, and not a category's indicator.
        basis: Orthonormal columns that span the directions in which s can vary. A feature's indicators sum to 1.
        covariance: The estimated covariance of s.
        whitener: A symmetric matrix.
        intercept_scale: The first element of z.
    """

    imputation: Float64Array
    shifts: Float64Array
    centers: Float64Array
    scales: Float64Array
    is_numeric: Float64Array
    basis: Float64Array
    covariance: Float64Array
    whitener: Float64Array
    intercept_scale: float = 1.0

    @property
    def matrix(self) -> Float64Array:
        """The symmetric matrix that maps (1, s) to z, and therefore weights on z to weights on (1, s)."""
        return join_blocks(self.intercept_scale, self.whitener)

    @property
    def second_moments(self) -> Float64Array:
        """The estimated mean of z·zᵀ."""
        return join_blocks(self.intercept_scale**2, self.whitener @ self.covariance @ self.whitener)

    def build_transform(self, matrix: Float64Array) -> Transform:
        """Return the transform that applies `matrix` to (1, s)."""
        return Transform(self.imputation, self.shifts, self.centers, self.scales, matrix)


def join_blocks(*blocks: Float64Array | float) -> Float64Array:
    """Return the block diagonal matrix of `blocks`."""
    matrix: Float64Array = block_diag(*blocks)
    return matrix


def flatten_transform(transform: Transform) -> Float64Array:
    """Return `transform` as a step's parameter."""
    return np.concatenate([field.ravel() for field in transform])


def estimate_row_norm(second_moments: Float64Array, norm: Norm) -> float:
    """Return the L1 or L2 `norm` of a typical vector with the given `second_moments`."""
    variances = np.maximum(np.diag(second_moments), 0)
    # The mean absolute value of a normal variable is 0.8 standard deviations.
    return float(np.sqrt(variances.sum()) if norm == 2 else 0.8 * np.sqrt(variances).sum()) + 1e-9


def build_prior_whitening(design: ModelDesign, statistics: FeatureStatistics) -> Whitening:
    """Assume that features are independent, and impute their means. A feature's indicators are multinomial."""
    centers, scales, is_numeric, bases, covariances = [], [], [], [], []
    for index, feature in enumerate(design.examples.features):
        means = statistics.means[index]
        null_fraction = statistics.null_fractions[index]
        is_main = index in design.main_features
        if isinstance(feature, NumericFeature):
            centers.append(means)
            scales.append([is_main / statistics.stddevs[index]])
            is_numeric.append([1.0])
            bases.append(np.ones((1, int(is_main))))
            covariances.append(np.eye(1) * is_main)
            continue
        has_nulls = is_main and null_fraction > 0
        centers.append(np.append(means, null_fraction))
        scales.append([CATEGORY_SCALE * is_main] * len(means) + [CATEGORY_SCALE * has_nulls])
        is_numeric.append([0.0] * feature.group_count)
        contrasts = build_contrasts(len(means)).T if is_main else np.zeros((len(means), 0))
        bases += [contrasts, np.ones((1, int(has_nulls)))]
        multinomial = np.diag(means) - np.outer(means, means)
        covariance = join_blocks(multinomial, null_fraction) * (1 - null_fraction)
        covariances.append(covariance * CATEGORY_SCALE**2 * is_main)

    base_centers = np.concatenate(centers)
    shifts, product_centers, product_scales = _standardize_products(design, statistics, base_centers)
    product_count = len(shifts)
    imputation = np.zeros(design.layout.imputation_size)
    imputation[: len(base_centers)] = base_centers
    return Whitening(
        imputation=imputation,
        shifts=shifts,
        centers=np.append(base_centers, product_centers),
        scales=np.concatenate([*scales, product_scales]),
        is_numeric=np.concatenate([*is_numeric, np.ones(product_count)]),
        basis=join_blocks(*bases, np.eye(product_count)),
        covariance=join_blocks(*covariances, np.eye(product_count)),
        whitener=np.eye(design.layout.term_count),
    )


def build_contrasts(level_count: int) -> Float64Array:
    """Return Helmert contrasts: orthonormal rows that span the vectors of `level_count` numbers that sum to zero."""
    sizes = np.arange(1, level_count)[:, None]
    levels = np.arange(level_count)
    contrasts: Float64Array = (sizes * (levels == sizes) - (levels < sizes)) / np.sqrt(sizes * (sizes + 1))
    return contrasts


def _standardize_products(
    design: ModelDesign, statistics: FeatureStatistics, base_centers: Float64Array
) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return each product's two shifts, its center and its scale.

    A factor is centered if the other is a main effect, whose coefficient then absorbs the shift. Otherwise it is
    measured from 0 in its original units.
    """
    factors = np.array(design.examples.products, np.intp).reshape(-1, 2)
    features = np.array(design.term_features)[factors]
    zero_positions = np.array(
        [-f.low / (f.high - f.low) if isinstance(f, NumericFeature) else 0 for f in design.examples.features]
    )
    is_centered = np.isin(features[:, ::-1], list(design.main_features))
    shifts = np.where(is_centered, base_centers[factors], zero_positions[features])
    means = base_centers[factors] - shifts
    variances = np.nan_to_num(statistics.stddevs[features], nan=0.5) ** 2
    product_variances = variances.prod(axis=1) + np.sum(variances * means[:, ::-1] ** 2, axis=1)
    return shifts, means.prod(axis=1), product_variances**-0.5


def list_outliers(design: ModelDesign, statistics: FeatureStatistics, whitening: Whitening) -> Float64Array:
    """Return typical outlying rows of s, as columns: one for each category that is rare, and one for each number."""
    outliers = []
    for index in sorted(design.main_features):
        block = design.layout.blocks[index]
        if isinstance(design.examples.features[index], NumericFeature):
            covariances = whitening.covariance[block.start]
            outliers.append(
                covariances * statistics.extents[index] / math.sqrt(max(covariances[block.start], 0.01))
            )
            continue
        for term in range(block.start, block.stop):
            if whitening.scales[term] and whitening.centers[term] < RARE_PROPORTION:
                outlier = np.zeros(len(whitening.centers))
                if term < block.stop - 1:
                    outlier[block.start : block.stop - 1] = -whitening.centers[block.start : block.stop - 1]
                outlier[term] += 1
                outliers.append(outlier * whitening.scales)
    projected: Float64Array = whitening.basis @ (
        whitening.basis.T @ np.reshape(outliers, (-1, len(whitening.centers))).T
    )
    return projected


def estimate_whitening(
    schedule: StepSchedule, design: ModelDesign, statistics: FeatureStatistics, round_count: int
) -> Whitening:
    """Measure the Gram matrix up to `round_count` times, each in the coordinates that the previous one gave."""
    whitening = build_prior_whitening(design, statistics)
    rank = max(whitening.basis.shape[1], 1)
    for rounds_left in range(round_count, 0, -1):
        typical_bound = estimate_row_norm(whitening.second_moments, schedule.aggregate.norm) ** 2
        unit_noise = typical_bound * math.sqrt(rank) / statistics.row_count
        fraction = schedule.choose_matrix_fraction(
            ADEQUATE_SPECTRAL_NOISE / unit_noise, MAX_GRAM_FRACTION / round_count
        )
        slack = min(0.02 / (unit_noise * schedule.predict_matrix_noise(fraction)), 10)
        gram = measure_gram(schedule, whitening, typical_bound * (1 + slack), statistics.row_count, fraction)
        moments, stderr = _correct_for_clipping(gram, 1 - (1 - PRIOR_CLIP_FACTOR) / (1 + slack) ** 2)
        spectral_noise = stderr * math.sqrt(rank)
        whitening = _update_moments(whitening, statistics, moments, stderr, spectral_noise)
        previous = whitening
        whitening = update_whitener(whitening, spectral_noise)
        if rounds_left > 1 and np.linalg.norm(whitening.whitener - previous.whitener, 2) < 1:
            break
    imputation = whitening.imputation.copy()
    imputation[: design.layout.base_count] = whitening.centers[: design.layout.base_count]
    return whitening._replace(imputation=imputation, intercept_scale=INTERCEPT_SCALE)


def measure_gram(
    schedule: StepSchedule,
    whitening: Whitening,
    limit: float,
    row_count: float,
    fraction: float,
    statistic: Statistic = Statistic.GRAM,
) -> NoisyMatrix:
    """Return the noisy mean of z·zᵀ, with each row's clipped to `limit`."""
    matrix = whitening.matrix
    transform = flatten_transform(whitening.build_transform(matrix))
    parameters = StepParameters(statistic, limit=limit, transform=transform)
    return schedule.measure_matrix(parameters, len(matrix), limit, row_count, fraction)


def denoise_matrix(deviation: Float64Array, spectral_noise: float, rank: float) -> Float64Array:
    """Shrink the eigenvalues of `deviation`, a noisy symmetric matrix of `rank` minus its prior mean.

    `spectral_noise` is an element's standard error times √rank. Noise alone has eigenvalues within ±2·spectral_noise,
    and moves a true eigenvalue θ out to θ + spectral_noise²/θ. Eigenvalues above the noise are moved back, and the
    others are shrunk by a common factor.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(deviation)
    signal_variance = max(np.sum(eigenvalues**2) / rank - spectral_noise**2, PRIOR_CORRELATION**2 * rank)
    shrunk = eigenvalues * compute_shrinkage(signal_variance, spectral_noise**2)
    debiased = np.sqrt(np.maximum(eigenvalues**2 - 4 * spectral_noise**2, 0))
    denoised_eigenvalues = np.where(eigenvalues > 0, np.maximum(shrunk, debiased), shrunk)
    denoised: Float64Array = (eigenvectors * denoised_eigenvalues) @ eigenvectors.T
    return denoised


def compute_shrinkage(prior_variance: float, noise_variance: float) -> float:
    """Return the weight of a measurement in a normal posterior mean."""
    return prior_variance / (prior_variance + noise_variance)


def _correct_for_clipping(gram: NoisyMatrix, prior_factor: float) -> tuple[Float64Array, float]:
    """Undo the shrinkage of `gram` by clipping. The intercept's moment, which is 1 without clipping, measures it."""
    shrinkage = compute_shrinkage(0.2**2, 2 * gram.stderr**2)
    clip_factor = np.clip(prior_factor + (gram.values[0, 0] - prior_factor) * shrinkage, 0.2, 1.2)
    return gram.values / clip_factor, gram.stderr / clip_factor


def _update_moments(
    whitening: Whitening,
    statistics: FeatureStatistics,
    moments: Float64Array,
    stderr: float,
    spectral_noise: float,
) -> Whitening:
    """Update the centers and covariance of `whitening` from `moments`, the noisy mean of z·zᵀ."""
    projection = whitening.basis @ whitening.basis.T
    prior_shift_variance = PRIOR_MEAN_SHIFT**2 + (2 * statistics.proportion_stderr) ** 2
    mean_shift = moments[0, 1:] * compute_shrinkage(prior_shift_variance, stderr**2)
    measured_covariance = moments[1:, 1:] - np.outer(mean_shift, mean_shift)
    deviation = projection @ (measured_covariance - whitening.second_moments[1:, 1:]) @ projection
    correction = denoise_matrix(deviation, spectral_noise, max(whitening.basis.shape[1], 1))
    unwhitener = projection @ np.linalg.inv(whitening.whitener)
    center_shifts = unwhitener @ mean_shift / np.where(whitening.scales, whitening.scales, np.inf)
    return whitening._replace(
        centers=whitening.centers + np.clip(center_shifts, -1e3, 1e3),
        covariance=whitening.covariance + unwhitener @ correction @ unwhitener.T,
    )


def update_whitener(whitening: Whitening, spectral_noise: float) -> Whitening:
    """Rescale the numeric terms, and set the whitener to a regularized inverse square root of the covariance."""
    ridge = spectral_noise + MIN_VARIANCE

    def compute_inverse_sqrt(variances: Float64Array) -> Float64Array:
        return np.sqrt((1 + ridge) / (np.maximum(variances, 0) + ridge))

    rescaling = np.where(whitening.is_numeric, compute_inverse_sqrt(np.diag(whitening.covariance)), 1)
    basis = whitening.basis
    eigenvalues, rotation = np.linalg.eigh(
        basis.T @ (whitening.covariance * np.outer(rescaling, rescaling)) @ basis
    )
    eigenvectors = basis @ rotation
    # An eigenvalue below the noise level is probably an underestimate.
    variances = np.maximum(eigenvalues, min(spectral_noise / 2, 0.3))
    return whitening._replace(
        scales=whitening.scales * rescaling,
        basis=eigenvectors,
        covariance=(eigenvectors * variances) @ eigenvectors.T,
        whitener=np.eye(len(basis))
        + (eigenvectors * (compute_inverse_sqrt(eigenvalues) - 1)) @ eigenvectors.T,
    )
