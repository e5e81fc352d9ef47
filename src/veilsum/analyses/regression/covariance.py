"""Solve a noisy estimating equation, and compute the sandwich covariance of its solution. This is post-processing.

At the true parameters x, gradient − hessian · (x − point) is only sampling error, noise and clipping bias. The noise in
the Hessian counts in proportion to the distance x − point. As in the test of Anderson and Rubin (1949), that distance
is taken as the largest that is compatible with the measurements, so intervals widen without limit as noise dominates
the Hessian.

Parameters here are *reduced*: the coordinates of a point in its identifiable directions.
"""

import math
from typing import NamedTuple

import numpy as np

from veilsum.analyses.regression.objective import Coordinates, Objective
from veilsum.plan import Float64Array

# A weak prior on the natural parameters. It stops an unidentified coefficient from widening the other intervals.
PRIOR_COEFFICIENT_STDDEV = 2.5
PRIOR_INTERCEPT_STDDEV = 6.0
PRIOR_NUISANCE_STDDEV = 3.0
# Released coefficients are shrunk towards zero under this prior, against noise but not against sampling error.
SHRINKAGE_STDDEV = 1.0
TYPICAL_SCORE_STDDEV = 0.45  # A realistic prior on each direction's part in a typical score.
# A coefficient whose variance is this fraction of the weak prior's is not identified, so its interval is unbounded.
MAX_PRIOR_VARIANCE_FRACTION = 0.15
MAX_WEAK_PRIOR_INFLATION = 10  # Beyond it, rounding error alone can seem to identify collinear terms.
MIN_RELATIVE_CURVATURE = 1e-4  # Less than this may be rounding error.
HESSIAN_RELATIVE_ERROR = 0.1  # The Hessian is clipped, and is not measured exactly at the solution.
SEPARATION_DISTANCE = 0.2  # The change in the scores above which the default ridge penalty is kept.


class ReducedSpace:
    """The identifiable directions of `coordinates`, and the priors on them.

    Attributes:
        to_point: Maps reduced parameters to a flattened point, by multiplication from the right.
        to_natural: Likewise, to the flattened natural parameters.
        second_moments: The expected Hessian, relative to the family's curvature.
        is_nuisance: Marks the nuisance parameters.
    """

    def __init__(self, objective: Objective, coordinates: Coordinates) -> None:
        self.objective = objective
        self.coordinates = coordinates
        contrasts = objective.score_contrasts
        basis = coordinates.basis
        self.to_point = np.kron(contrasts, basis.T)
        self.to_natural = np.kron(contrasts, basis.T @ coordinates.to_natural)
        pattern = contrasts @ objective.family.curvature_pattern @ contrasts.T
        self.second_moments = np.kron(pattern, basis.T @ coordinates.second_moments @ basis)
        self.size = len(self.to_point)
        nuisance_count = len(objective.family.initial_nuisance)
        self.is_nuisance = np.arange(self.size) >= self.size - nuisance_count

        self._shape = objective.initial_natural.shape
        self.prior_mean = self.reduce(objective.initial_natural)
        counts = [1, objective.design_width - 1, nuisance_count]
        stddevs = [PRIOR_INTERCEPT_STDDEV, PRIOR_COEFFICIENT_STDDEV, PRIOR_NUISANCE_STDDEV]
        self.prior_variances = np.tile(np.repeat(stddevs, counts), self._shape[0]) ** 2
        self.prior_precision = self.to_natural / self.prior_variances @ self.to_natural.T
        is_coefficient = np.tile(np.repeat([0, 1, 0], counts), self._shape[0])
        self.ridge = self.to_natural * is_coefficient @ self.to_natural.T

    def reduce(self, natural: Float64Array) -> Float64Array:
        """Return the reduced parameters of the identifiable part of `natural`."""
        reduced: Float64Array = (
            np.linalg.solve(self.coordinates.to_natural.T, natural.T).T.ravel() @ self.to_point.T
        )
        return reduced

    def get_point(self, reduced: Float64Array) -> Float64Array:
        point: Float64Array = (reduced @ self.to_point).reshape(self._shape)
        return point

    def get_natural(self, reduced: Float64Array) -> Float64Array:
        natural: Float64Array = (reduced @ self.to_natural).reshape(self._shape)
        return natural

    def compute_score_norm(self, reduced: Float64Array) -> float:
        """Return the root mean square over the rows of the scores that `reduced` gives."""
        return self.coordinates.compute_score_norm(self.get_point(reduced))

    def limit_update(self, reduced: Float64Array, update: Float64Array) -> Float64Array:
        """Shorten `update` to where the Hessian at `reduced` still holds: a typical score changes by at most 1."""
        family = self.objective.family
        width = self.objective.design_width
        fraction = family.limit_nuisance_update(
            self.get_natural(reduced)[0, width:], self.get_natural(update)[0, width:]
        )
        distance = self.compute_score_norm(update)
        if family.is_quadratic:
            return update / max(distance / 5, 1)
        # A rare category hardly affects a typical score, so its own change is limited too.
        whitening = self.objective.whitening
        category_changes = (
            self.get_natural(update)[:, 1:width] * whitening.scales * (1 - whitening.is_numeric)
        )
        return update * min(fraction, 1 / max(distance, np.abs(category_changes).max() / 1.5, 1))


class HessianEstimate(NamedTuple):
    """A reduced Hessian, the variance of each element's error, and its curvature along a term of variance 1."""

    matrix: Float64Array
    variances: Float64Array
    curvature: float


class EstimatingEquation(NamedTuple):
    """A linearization of the gradient at `point`. `noise_covariance` is that of the noise in `gradient`."""

    point: Float64Array
    gradient: Float64Array
    noise_covariance: Float64Array
    hessian: HessianEstimate


class CoefficientDistribution(NamedTuple):
    """The posterior of the reduced parameters under a realistic prior, from which each coefficient's is removed.

    Attributes:
        space: The reduced parameters.
        mean: The posterior mean.
        covariance: The posterior covariance.
        influence: The derivative of `mean` with respect to the gradient.
        hessian_variances: As in `HessianEstimate`.
        prior_covariance: That of the realistic prior.
        weak_variances: The variances of the flattened natural parameters under the weak prior.
    """

    space: ReducedSpace
    mean: Float64Array
    covariance: Float64Array
    influence: Float64Array
    hessian_variances: Float64Array
    prior_covariance: Float64Array
    weak_variances: Float64Array

    def estimate_contrasts(
        self, jacobian: Float64Array, critical_value: float
    ) -> tuple[Float64Array, Float64Array]:
        """Return an unshrunk estimate of each row of `jacobian` times the natural parameters, and its variance.

        The prior then restrains only the other parameters, so that a poorly measured one does not blur the rest.

        At an end of its interval, the parameters are `critical_value` standard errors from the estimate, and the
        Hessian's noise counts in proportion. As in Fieller's theorem, the variance may therefore be infinite.
        """
        reduced = jacobian @ self.space.to_natural.T
        displacements = reduced @ self.covariance
        posterior_variances = np.abs(np.sum(displacements * reduced, axis=1)) + 1e-300
        prior_variances = np.abs(np.sum(reduced @ self.prior_covariance * reduced, axis=1)) + 1e-300
        data_weights = np.maximum(1 - posterior_variances / prior_variances, 1e-6)
        estimates = (
            reduced @ self.space.prior_mean + reduced @ (self.mean - self.space.prior_mean) / data_weights
        )
        variances = posterior_variances / data_weights

        hessian_variances = (reduced @ self.influence / data_weights[:, None]) ** 2 @ self.hessian_variances
        growth = np.sum(hessian_variances * (displacements / posterior_variances[:, None]) ** 2, axis=1)
        remainders = 1 - max(critical_value**2 - 1, 0) * growth
        is_identified = variances < MAX_PRIOR_VARIANCE_FRACTION * jacobian**2 @ self.weak_variances
        return estimates, np.where(
            is_identified & (remainders > 0.1), variances / np.maximum(remainders, 0.1), np.inf
        )


def clamp_eigenvalues(matrix: Float64Array, minimum: float, threshold: float = 0) -> Float64Array:
    """Return the symmetric `matrix` with eigenvalues below `threshold` set to 0, and then raised to `minimum`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    clamped: Float64Array = (
        eigenvectors * np.maximum(eigenvalues * (eigenvalues >= threshold), minimum) @ eigenvectors.T
    )
    return clamped


def _solve_system(matrix: Float64Array, right_side: Float64Array) -> Float64Array:
    """Solve a positive definite system. Impossible totals from a faulty site can make it numerically singular."""
    try:
        return np.linalg.solve(matrix, right_side).astype(np.float64)
    except np.linalg.LinAlgError:
        return np.linalg.lstsq(matrix, right_side)[0].astype(np.float64)


def solve_equation(
    space: ReducedSpace, equation: EstimatingEquation, score_stddev: float = math.inf
) -> Float64Array:
    """Return the solution of `equation`, shrunk as far as its noise requires.

    `score_stddev` is a further prior on each direction's part in a typical score. scikit-learn's default ridge
    penalty keeps separable classes finite. It is dropped if that changes little.
    """
    estimate = equation.hessian
    # Too small a Hessian overshoots, so its eigenvalues are raised by their noise, relative to the expected ones.
    scales = np.sqrt(np.maximum(np.diag(space.second_moments), 1e-3))
    scale_products = np.outer(scales, scales)
    spectral_noise = float(np.sqrt(np.median((estimate.variances / scale_products**2).sum(axis=1))))
    eigenvalues, eigenvectors = np.linalg.eigh(estimate.matrix / scale_products)
    eigenvalues = np.hypot(
        np.maximum(eigenvalues, 0), MIN_RELATIVE_CURVATURE * estimate.curvature + 1.5 * spectral_noise
    )
    hessian = eigenvectors * eigenvalues @ eigenvectors.T * scale_products
    prior_precision = (
        space.prior_precision + space.ridge / SHRINKAGE_STDDEV**2 + space.second_moments / score_stddev**2
    )
    offset = equation.point - space.prior_mean

    def solve_penalized(ridge: float) -> Float64Array:
        jacobian = hessian + ridge * space.ridge
        weighted = _solve_system(equation.noise_covariance, jacobian).T
        gradient = equation.gradient - ridge * space.ridge @ offset
        return equation.point + _solve_system(
            weighted @ jacobian + prior_precision, weighted @ gradient - prior_precision @ offset
        )

    solution = solve_penalized(0)
    if space.objective.family.has_dispersion:
        return solution
    penalized = solve_penalized(1 / space.objective.statistics.row_count)
    return solution if space.compute_score_norm(solution - penalized) < SEPARATION_DISTANCE else penalized


def estimate_distribution(
    space: ReducedSpace, equation: EstimatingEquation, sampling_covariance: Float64Array
) -> CoefficientDistribution:
    """Return the solution of `equation`. `sampling_covariance` is that of the gradient's errors other than noise.

    The Hessian's error counts in proportion to the update, so a first pass estimates that.
    """
    estimate = equation.hessian
    hessian = clamp_eigenvalues(estimate.matrix, 0, MIN_RELATIVE_CURVATURE * estimate.curvature)
    # With almost no noise even a very large coefficient is identified, so the prior is widened.
    prior_inflation = 1 + min(0.01 * np.trace(sampling_covariance) / np.trace(equation.noise_covariance), 1e4)
    prior_precision = space.prior_precision / prior_inflation
    error_covariance = equation.noise_covariance + sampling_covariance

    def solve_under_prior(precision: Float64Array) -> tuple[Float64Array, Float64Array, Float64Array]:
        weighted = _solve_system(error_covariance, hessian).T
        covariance = _solve_system(weighted @ hessian + precision, np.eye(space.size))
        update = covariance @ (weighted @ equation.gradient - precision @ (equation.point - space.prior_mean))
        return update, covariance, covariance @ weighted

    # A strong effect that is already evident widens the prior on every direction.
    score_variance = max(
        TYPICAL_SCORE_STDDEV**2, space.compute_score_norm(equation.point - space.prior_mean) ** 2 / 5
    )
    prior_precision += space.second_moments / (score_variance * prior_inflation)
    update, covariance, _ = solve_under_prior(prior_precision)
    hessian_variances = estimate.variances @ (update**2 + np.abs(np.diag(covariance)))
    error_covariance += np.diag(hessian_variances + (HESSIAN_RELATIVE_ERROR * hessian @ update) ** 2)
    update, covariance, influence = solve_under_prior(prior_precision)
    return CoefficientDistribution(
        space=space,
        mean=equation.point + update,
        covariance=covariance,
        influence=influence,
        hessian_variances=estimate.variances,
        prior_covariance=_solve_system(prior_precision, np.eye(space.size)),
        weak_variances=space.prior_variances * min(prior_inflation, MAX_WEAK_PRIOR_INFLATION),
    )
