"""Solve a model's score equation by Newton's method on noisy derivatives, and measure what its intervals need.

The first steps *approach* the optimum, where the Hessian is measured. Most of the budget goes to gradients near it,
whose mean is the estimating equation: the noise in each point cancels against its gradient, so the estimate is as
precise as if all were measured at once. If the approach is cheap, the coordinates are then whitened by the Hessian and
the equation starts afresh. Otherwise the clipping is fixed at the start, so that the approach counts in the equation.
"""

import itertools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from veilsum.aggregates.regression import Statistic
from veilsum.analyses.regression.clipping import (
    NormHistograms,
    RadiusChoice,
    build_prior_histograms,
    choose_radius,
    decode_histograms,
    evaluate_radius,
)
from veilsum.analyses.regression.covariance import (
    TYPICAL_SCORE_STDDEV,
    CoefficientDistribution,
    EstimatingEquation,
    HessianEstimate,
    ReducedSpace,
    clamp_eigenvalues,
    estimate_distribution,
    solve_equation,
)
from veilsum.analyses.regression.families import CoxFamily
from veilsum.analyses.regression.gradient_ascent import shrink_coefficients
from veilsum.analyses.regression.objective import Clipping, Objective
from veilsum.analyses.regression.schedule import StepSchedule
from veilsum.analyses.regression.whitening import (
    INTERCEPT_SCALE,
    compute_shrinkage,
    estimate_row_norm,
    list_outliers,
)
from veilsum.plan import Float64Array

# Shares of the budget.
MAX_HESSIAN_FRACTION = 0.13
MAX_APPROACH_FRACTION = 0.2

# Noise in the Hessian's eigenvalues, relative to their size. Above the first value the Hessian is not worth measuring,
# and below the second it is not worth more of the budget.
MAX_HESSIAN_NOISE = 0.4
ADEQUATE_HESSIAN_NOISE = 0.06
MIN_HESSIAN_LIMIT = 1.4  # The clipping bound of a row's Hessian, in multiples of a typical one.
MIN_KEPT_FRACTION = 0.75  # The largest correction for that clipping.
_NORMAL_QUANTILES = np.array([NormalDist().inv_cdf((index + 0.5) / 20) for index in range(20)])

MIN_CALIBRATION_STEPS = 9  # With fewer steps left, the first coordinates and radius are kept.
MAX_CHEAP_DISTANCE = 0.17  # An approach is cheap if one step's noise moves a score of six terms by less.
APPROACH_TOLERANCE = 0.15  # The change in a typical score below which the approach ends.
# The gradient departs from its linearization by about this, times the curvature and the squared distance.
LINEARIZATION_ERROR = 0.15
# The mean log-likelihood that noise may cost in return for less bias: this, plus a multiple of what sampling costs.
MAX_PREDICTION_LOSS = 0.0001
MAX_SAMPLING_LOSS_MULTIPLE = 8
NORMAL_EXTENT = 2.6  # One row in two hundred of a normal variable is this far above its mean.
OUTLIER_NOISE_RATIO = (
    0.15  # With less noise than this, relative to sampling error, outliers are compressed less.
)
MIN_OUTLIER_VARIANCE = 0.15
MAX_UNPOOLED_PARAMETERS = 20  # More coefficients than this give one another a useful prior.
TREATMENT_SHARE = 0.6  # The share of a score's squared norm that a named treatment gets.


class _Iterate(NamedTuple):
    """A reduced point, the noisy gradient there, and the variance of an element's noise."""

    point: Float64Array
    gradient: Float64Array
    variance: float


def predict_hessian_noise(objective: Objective, schedule: StepSchedule) -> float:
    """Return the relative noise in the Hessian's eigenvalues, if it gets the most of the budget that it may."""
    coordinates = objective.build_initial_coordinates()
    contrast_count = len(objective.score_contrasts)
    rank = contrast_count * np.linalg.matrix_rank(objective.whitening.second_moments, 0.05)
    trace = (
        contrast_count ** (3 - objective.norm)
        * estimate_row_norm(coordinates.second_moments, objective.norm) ** 2
    )
    noise = schedule.predict_matrix_noise(MAX_HESSIAN_FRACTION) / objective.statistics.row_count
    return float(MIN_HESSIAN_LIMIT * trace * noise * math.sqrt(rank))


class NewtonSolver:
    """One fit. It spends the remaining steps of `schedule`, of which there must be at least five."""

    def __init__(
        self, objective: Objective, schedule: StepSchedule, treatment_contrasts: Float64Array
    ) -> None:
        """`treatment_contrasts` has a row for each favoured coefficient, as a function of the standardized ones."""
        self._objective = objective
        self._schedule = schedule
        self._treatment_contrasts = treatment_contrasts
        self._hessian_noise = predict_hessian_noise(objective, schedule)
        self._family = family = objective.family
        self._row_count = objective.statistics.row_count
        self._space = ReducedSpace(objective, objective.build_initial_coordinates())
        self._point = self._space.prior_mean
        self._residual_stddev = family.residual_stddev
        self._trajectory: list[_Iterate] = []
        self._previous_iterate: _Iterate | None = None  # under the current clipping and coordinates
        self._outliers = list_outliers(family.design, objective.statistics, objective.whitening)
        squared_norms = np.sum((objective.whitening.whitener @ self._outliers) ** 2, axis=0)
        self._outlier_weights = np.clip(squared_norms - NORMAL_EXTENT**2, 0.3, 20)
        self._choice = self._choose_initial_radius()
        curvature = family.curvature * self._choice.slope
        moments = self._space.second_moments
        self._hessian = HessianEstimate(curvature * moments, np.zeros_like(moments), curvature)
        self._hessian_correction = np.zeros_like(moments)
        self._hessian_point: Float64Array | None = None

    def fit(self) -> tuple[Float64Array, CoefficientDistribution]:
        """Return the natural parameters to release, and the distribution from which to compute their intervals."""
        schedule = self._schedule
        can_calibrate = schedule.remaining_count >= MIN_CALIBRATION_STEPS + 3
        max_distance = (
            MAX_CHEAP_DISTANCE
            * self._score_unit
            * math.sqrt(max(np.count_nonzero(~self._space.is_nuisance) / 6, 1))
        )
        is_cheap = can_calibrate and self._predict_noise_distance() < max_distance
        if not is_cheap:
            coordinates = self._space.coordinates
            terms = slice(1, self._objective.design_width)
            self._change_coordinates(coordinates.matrix, coordinates.second_moments[terms, terms])
            self._calibrate_clipping(can_measure=can_calibrate)
        initial_stddev = self._residual_stddev
        self._approach_optimum(is_cheap=is_cheap)
        if is_cheap:
            self._whiten_by_hessian()
        if is_cheap or (can_calibrate and self._residual_stddev < 0.6 * initial_stddev):
            self._calibrate_clipping(can_measure=True)
            self._trajectory = []
        if is_cheap:
            self._take_step(only_if_far=True)
            self._take_step(only_if_far=True)
        self._measure_hessian(MAX_HESSIAN_FRACTION, correlation=0.22)
        reserve = int(schedule.remaining_count > 1 and self._is_meat_measurable())
        while schedule.remaining_count > reserve:
            distance, _ = self._take_step(only_if_far=True)
            if distance and schedule.remaining_count > 4 and self._is_hessian_stale(0.03):
                self._measure_hessian(0, correlation=0.2)

        equation, linearization_variance = self._build_equation()
        space = self._space
        bias_covariance = self._build_bias_covariance()
        sampling_covariance = self._estimate_meat(is_measured=bool(reserve)) / max(
            self._row_count - space.size, 1
        )
        error_covariance = sampling_covariance + bias_covariance + linearization_variance * np.eye(space.size)
        solution = self._point + space.limit_update(self._point, self._solve_equation(equation))
        distribution = estimate_distribution(space, equation, error_covariance)
        natural = space.get_natural(solution)
        if space.size > MAX_UNPOOLED_PARAMETERS:
            terms = slice(1, self._objective.design_width)
            to_terms = space.to_natural.reshape(space.size, len(natural), -1)[:, 0, terms]
            noise_map = distribution.influence.T @ to_terms
            natural[:, terms], _ = shrink_coefficients(
                natural[:, terms],
                noise_map.T @ equation.noise_covariance @ noise_map,
                self._objective.whitening.covariance,
            )
        return natural, distribution

    # Steps

    @property
    def _score_unit(self) -> float:
        """The size of a change in the scores that matters: the residuals' if the loss is quadratic, and otherwise 1."""
        return self._residual_stddev if self._family.is_quadratic else 1

    def _predict_noise_distance(self) -> float:
        """Return how far the noise in the next step would move a typical score."""
        stderr = self._schedule.predict_noise() * self._choice.radius / self._row_count
        return stderr * math.sqrt(self._space.size) / self._hessian.curvature

    def _approach_optimum(self, *, is_cheap: bool) -> None:
        """Take steps until they are small or have used their share of the budget."""
        schedule = self._schedule
        final_fraction = schedule.remaining_fraction - MAX_APPROACH_FRACTION
        min_remaining_count = min(MIN_CALIBRATION_STEPS + 1, schedule.remaining_count - 2)
        initial_variance = self._residual_stddev**2
        for step_index in itertools.count():
            noise_distance = self._predict_noise_distance()
            distance, is_limited = self._take_step()
            if self._family.is_quadratic:
                explained = self._space.compute_score_norm(self._point) ** 2 - noise_distance**2 / (
                    step_index + 1
                )
                variance = max(initial_variance - max(explained, 0), 0.1 * self._residual_stddev**2)
                if is_cheap:
                    self._residual_stddev = math.sqrt(variance)
                    self._choice = self._choose_initial_radius()
            if is_cheap and schedule.remaining_count > min_remaining_count and self._is_hessian_stale(0.3):
                self._measure_hessian(0, correlation=0.2)
            # The gradient is far from linear between such a point and the optimum.
            if is_limited or distance > 3 * noise_distance:
                self._trajectory = []
            has_converged = distance < math.hypot(APPROACH_TOLERANCE * self._score_unit, noise_distance)
            if (
                schedule.remaining_count <= min_remaining_count
                or (schedule.remaining_fraction < final_fraction and step_index)
                or (is_cheap and has_converged and step_index)
            ):
                break
        if self._family.is_quadratic and variance < 0.36 * initial_variance:
            self._residual_stddev = math.sqrt(variance)

    def _take_step(self, *, only_if_far: bool = False) -> tuple[float, bool]:
        """Measure the gradient and move to the solution. Return the distance moved, and whether it was limited.

        If `only_if_far` is true, stay near a solution, so that sites can reuse their sums.
        """
        space = self._space
        gradient, stderr = self._objective.measure_gradient(
            self._schedule, space.coordinates, space.get_point(self._point), self._clipping
        )
        variance = stderr**2 + (1e-6 * self._choice.radius) ** 2  # The second part is rounding error.
        iterate = _Iterate(self._point, space.to_point @ gradient.ravel(), variance)
        self._correct_hessian(iterate)
        self._trajectory.append(iterate)
        equation, _ = self._build_equation()
        full_update = self._solve_equation(equation, TYPICAL_SCORE_STDDEV)
        update = space.limit_update(self._point, full_update)
        distance = space.compute_score_norm(update)
        # Within a few standard errors of the solution, the linearization is exact enough.
        stderr_distance = self._residual_stddev / self._family.curvature / math.sqrt(self._row_count)
        is_near = distance < min(4 * stderr_distance, 0.02) and np.abs(space.get_natural(update)).max() < 0.05
        if only_if_far and is_near:
            return 0, False
        self._point = self._point + update
        return distance, distance < 0.8 * space.compute_score_norm(full_update)

    def _correct_hessian(self, iterate: _Iterate) -> None:
        """Raise the Hessian along the last step, if the gradient changed by significantly more than it predicted.

        A row with an extreme Hessian is clipped, so a measurement can be several times too small in its direction.
        """
        previous = self._previous_iterate
        self._previous_iterate = iterate
        if previous is None:
            return
        hessian = self._hessian.matrix + self._hessian_correction
        step = iterate.point - previous.point
        residual = previous.gradient - iterate.gradient - hessian @ step
        stderr = math.sqrt((previous.variance + iterate.variance) * (step @ step))
        excess = residual @ step - 2 * stderr
        if excess > max(0.5 * step @ hessian @ step, 2 * stderr):
            direction = residual if residual @ residual < 10 * excess**2 / (step @ step) else step
            self._hessian_correction += np.outer(direction, direction) * (excess / (direction @ step) ** 2)

    def _solve_equation(self, equation: EstimatingEquation, score_stddev: float = math.inf) -> Float64Array:
        """Return the update to the solution of `equation`. The Hessian's correction affects points, not intervals."""
        hessian = equation.hessian._replace(matrix=equation.hessian.matrix + self._hessian_correction)
        return solve_equation(self._space, equation._replace(hessian=hessian), score_stddev) - self._point

    def _build_equation(self) -> tuple[EstimatingEquation, float]:
        """Return the weighted mean of the trajectory, and the variance that its linearization error adds."""
        space = self._space
        points, gradients, variances = map(np.array, zip(*self._trajectory, strict=True))
        offsets = points - self._point
        squared_distances = np.abs(np.sum(offsets @ space.second_moments * offsets, axis=1))
        curvature = self._hessian.curvature
        errors = LINEARIZATION_ERROR * curvature * squared_distances * (not self._family.is_quadratic)
        weights = 1 / (variances + (errors**2 + (0.1 * curvature) ** 2 * squared_distances) / space.size)
        weights /= weights.sum()
        noise_covariance = float(weights**2 @ variances) * np.eye(space.size)
        equation = EstimatingEquation(weights @ points, weights @ gradients, noise_covariance, self._hessian)
        return equation, float(weights @ errors) ** 2 / space.size

    # Clipping

    @property
    def _clipping(self) -> Clipping:
        envelope = self._family.get_envelope(self._space.coordinates.scaling, self._residual_stddev)
        return Clipping(self._choice.radius, envelope)

    def _build_prior_histograms(self) -> NormHistograms:
        family = self._family
        row_norm = estimate_row_norm(self._space.coordinates.second_moments, self._objective.norm)
        shrinkage = self._residual_stddev / family.residual_stddev
        max_residual = family.max_residual * shrinkage
        # A residual is either small or near its largest size, so its mean is about its variance over that size.
        mean_residual = min(2 * self._residual_stddev**2 / max_residual, 0.8 * self._residual_stddev)
        return build_prior_histograms(
            row_norm * max_residual,
            self._row_count * row_norm * mean_residual,
            is_linear=family.is_quadratic,
        )

    def _choose_initial_radius(self) -> RadiusChoice:
        """Clip at about a typical norm, or further out if the noise in one step is below the sampling error."""
        histograms = self._build_prior_histograms()
        typical_radius = histograms.typical_radius
        sampling_error = self._residual_stddev * math.sqrt(self._row_count)
        return evaluate_radius(
            histograms,
            typical_radius * np.clip(sampling_error / self._schedule.predict_noise() / typical_radius, 1, 8),
        )

    def _measure_norms(self) -> NormHistograms:
        """Measure the rows' norms. If they change the estimate of the residuals, and so the envelope, do it again."""
        schedule = self._schedule
        family = self._family
        coordinates = self._space.coordinates
        for _ in range(3):
            prior = self._build_prior_histograms()
            clipping = self._clipping._replace(radius=prior.typical_radius)
            point = self._space.get_point(self._point)
            parameters = self._objective.build_parameters(Statistic.SCORE_NORMS, coordinates, point, clipping)
            noise = schedule.predict_noise()
            histograms = decode_histograms(schedule.measure(parameters), prior)
            # The mean absolute value of a normal variable is 0.8 standard deviations, and less in heavier tails.
            stddev = histograms.total_norm / self._row_count / coordinates.row_norm / 0.7
            if not family.is_quadratic:
                stddev = max(stddev, math.sqrt(0.35 * stddev))  # A rare count's residual is near 0 or 1.
            ratio = stddev / self._residual_stddev
            if not family.has_dispersion or 0.5 < ratio < 2:
                break
            # A noisy histogram loses its small counts, and so understates the residuals.
            is_reliable = histograms.counts.sum() > 30 * noise or ratio > 1
            if not is_reliable or histograms is prior or schedule.remaining_count < MIN_CALIBRATION_STEPS:
                break
            self._residual_stddev *= min(max(ratio, 1e-3), 100)
        return histograms

    def _calibrate_clipping(self, *, can_measure: bool) -> None:
        """Choose the radius of the estimating equation."""
        schedule = self._schedule
        family = self._family
        histograms = self._measure_norms() if can_measure else self._build_prior_histograms()
        moments = np.linalg.eigvalsh(self._space.second_moments)
        share = (
            moments[-1] / moments.sum()
            if len(self._treatment_contrasts)
            else 1 / np.count_nonzero(~self._space.is_nuisance)
        )
        noise = schedule.predict_noise(1) * 1.1  # The Hessian and the meat take some of the steps.
        score_variance = self._residual_stddev**2 if family.has_dispersion else family.curvature
        sampling_multiple = MAX_SAMPLING_LOSS_MULTIPLE * min(MAX_UNPOOLED_PARAMETERS / len(moments), 1) ** 3
        max_variance = 2 * MAX_PREDICTION_LOSS / len(moments) + sampling_multiple / self._row_count
        max_radius = self._row_count * math.sqrt(max_variance * score_variance) / noise
        if len(self._treatment_contrasts):
            max_radius = math.inf  # The model is for inference.
        # A larger radius would leave too few bits for small residuals.
        max_radius = min(max_radius, 40 * histograms.typical_radius)
        self._previous_iterate = None
        previous_slope = self._choice.slope
        self._choice = choose_radius(histograms, noise, share, max_radius, is_linear=family.is_quadratic)
        ratio = self._choice.slope / previous_slope
        matrix, variances, curvature = self._hessian
        self._hessian = HessianEstimate(matrix * ratio, variances, curvature * ratio)

    def _build_bias_covariance(self) -> Float64Array:
        """Return the allowance for clipping bias. Rows are outliers mostly in the directions of heavy-tailed terms."""
        space = self._space
        width = self._objective.design_width
        directions = space.coordinates.basis[1:width].T @ space.coordinates.matrix[1:, 1:] @ self._outliers
        directions *= np.sqrt(self._outlier_weights) / (np.linalg.norm(directions, axis=0) + 1e-12)
        tail_moments = np.kron(np.eye(len(self._objective.score_contrasts)), directions @ directions.T)
        tail_moments += space.second_moments / np.trace(space.second_moments)
        covariance: Float64Array = (
            self._choice.bias**2 * space.second_moments / np.trace(space.second_moments)
            + self._choice.tail_bias**2 * tail_moments / np.trace(tail_moments)
        ) / self._row_count**2
        return covariance

    def _whiten_by_hessian(self) -> None:
        """Change to coordinates in which the Hessian is isotropic."""
        objective = self._objective
        space = self._space
        family = self._family
        width = objective.design_width
        contrast_count = len(objective.score_contrasts)
        blocks = (self._hessian.matrix + self._hessian_correction).reshape(
            contrast_count, -1, contrast_count, space.size // contrast_count
        )
        basis = space.coordinates.basis
        moments = basis @ np.einsum("aiaj->ij", blocks) @ basis.T / (contrast_count * self._hessian.curvature)
        # Adding `level` to a point adds 1 to every row's score.
        natural_level = np.zeros(len(moments))
        natural_level[width:] = family.intercept_sign
        natural_level[0] = not family.intercept_sign
        level = np.linalg.solve(space.coordinates.to_natural.T, natural_level)
        level_moment = max(level @ moments @ level, 0.5)
        means = moments[1:width] @ level / level_moment
        terms = objective.whitening.basis
        covariance = terms.T @ (moments[1:width, 1:width] - level_moment * np.outer(means, means)) @ terms
        eigenvalues, rotation = np.linalg.eigh(covariance)
        noise = math.sqrt(self._hessian.variances.sum(axis=1).mean()) / self._hessian.curvature
        ridge = 0.05 + noise
        eigenvalues = np.maximum(eigenvalues, min(noise / 2, 0.3))
        eigenvectors = terms @ rotation
        factors = np.sqrt((1 + ridge) / (eigenvalues + ridge))
        whitener = np.eye(width - 1) + eigenvectors * (factors - 1) @ eigenvectors.T
        term_moments = eigenvectors * (eigenvalues * factors**2) @ eigenvectors.T

        matrix = space.coordinates.matrix.copy()
        matrix[1:, 0] -= means
        matrix[1:] = whitener @ matrix[1:]
        self._change_coordinates(matrix, term_moments)

    def _change_coordinates(self, matrix: Float64Array, term_moments: Float64Array) -> None:
        """Move the fit to z = `matrix` · (1, s), with any treatment magnified."""
        objective = self._objective
        space = self._space
        matrix = matrix.copy()
        compression = self._build_outlier_compression(matrix[1:, 1:], term_moments)
        matrix[1:] = compression @ matrix[1:]
        term_moments = compression @ term_moments @ compression.T
        stretch = self._build_treatment_stretch(matrix[1:, 1:], term_moments)
        matrix[1:] = stretch @ matrix[1:]
        new_space = ReducedSpace(
            objective, objective.build_coordinates(matrix, stretch @ term_moments @ stretch)
        )
        self._point = new_space.reduce(space.get_natural(self._point))
        change = np.linalg.lstsq(space.to_natural.T, new_space.to_natural.T)[0].T
        self._hessian = self._hessian._replace(matrix=change @ self._hessian.matrix @ change.T)
        self._hessian_correction = change @ self._hessian_correction @ change.T
        self._space = new_space
        self._hessian_point = self._point

    def _build_outlier_compression(self, whitener: Float64Array, term_moments: Float64Array) -> Float64Array:
        """Return the matrix that shrinks z along rare categories and skewed numbers, until their rows fit the radius.

        Their own coefficients get more noise, but less bias, and the other coefficients get a smaller radius.
        """
        if len(self._treatment_contrasts):
            return np.eye(len(whitener))  # Noise in the other coefficients would reach the treatment's.
        sampling_error = self._residual_stddev * math.sqrt(self._row_count)
        noise_ratio = (
            self._schedule.predict_noise(1) * self._build_prior_histograms().typical_radius / sampling_error
        )
        max_norm = max(math.sqrt(np.trace(term_moments)), NORMAL_EXTENT) * max(
            OUTLIER_NOISE_RATIO / noise_ratio, 1.1
        )
        min_variance = MIN_OUTLIER_VARIANCE + 3 * self._hessian_noise
        compression = np.eye(len(whitener))
        outliers = whitener @ self._outliers
        for index in np.argsort(-np.linalg.norm(outliers, axis=0)):
            outlier = compression @ outliers[:, index]
            norm = float(np.linalg.norm(outlier))
            if norm > max_norm:
                # The Hessian must still be measurable in that direction.
                variance = (outlier @ compression) @ term_moments @ (outlier @ compression) / norm**2
                factor = min(max(max_norm / norm, math.sqrt(min_variance / max(variance, 1e-9))), 1)
                compression -= (1 - factor) / norm**2 * np.outer(outlier, outlier @ compression)
        return compression

    def _build_treatment_stretch(self, whitener: Float64Array, term_moments: Float64Array) -> Float64Array:
        """Return the matrix that magnifies the directions of z which determine the treatment's coefficients."""
        identity = np.eye(len(whitener))
        if not len(self._treatment_contrasts):
            return identity
        directions = np.linalg.solve(term_moments + 0.01 * identity, whitener @ self._treatment_contrasts.T)
        directions = np.linalg.qr(directions)[0]
        other_variance = np.trace(term_moments) + INTERCEPT_SCALE**2 - len(directions.T)
        variance = TREATMENT_SHARE / (1 - TREATMENT_SHARE) * other_variance / len(directions.T)
        # The other directions' Hessian becomes noisier in proportion to the whole squared norm.
        max_growth = MAX_HESSIAN_NOISE / self._hessian_noise
        variance = min(variance, 1 + (max_growth - 1) * other_variance / len(directions.T))
        stretch: Float64Array = identity + (math.sqrt(max(variance, 1)) - 1) * directions @ directions.T
        return stretch

    # Second moments

    def _predict_relative_noise(self, fraction: float, row_bound: float) -> float:
        """Return the noise in a matrix's eigenvalues, if one row's has a norm of at most `row_bound`."""
        noise = self._schedule.predict_matrix_noise(fraction) * row_bound / self._row_count
        return noise * math.sqrt(np.count_nonzero(~self._space.is_nuisance))

    def _get_typical_trace(self) -> float:
        return estimate_row_norm(self._space.second_moments, self._objective.norm) ** 2

    def _is_hessian_stale(self, max_distance: float) -> bool:
        """Return whether the point has moved by enough that one more step would improve the Hessian."""
        if self._hessian_point is None:
            return True
        distance = self._space.compute_score_norm(self._point - self._hessian_point)
        noise = self._predict_relative_noise(0, 4 * self._get_typical_trace())
        return not self._family.is_quadratic and distance > max(
            max_distance, 3 * noise, 3 * self._predict_noise_distance()
        )

    def _measure_hessian(self, max_fraction: float, correlation: float) -> None:
        """Replace the Hessian by a measurement at the current point, shrunk towards it by the prior `correlation`."""
        schedule = self._schedule
        space = self._space
        trace = self._get_typical_trace()
        unit_noise = self._predict_relative_noise(0, trace) / schedule.predict_matrix_noise()
        # Rows differ in curvature as well as in norm, so a generous bound is worth more than less noise.
        fraction = schedule.choose_matrix_fraction(ADEQUATE_HESSIAN_NOISE / (4 * unit_noise), max_fraction)
        noise = self._predict_relative_noise(fraction, trace)
        multiplier = max(ADEQUATE_HESSIAN_NOISE / noise, math.sqrt(MAX_HESSIAN_NOISE / noise))
        max_multiplier = 300 if self._objective.norm == 2 else 3e4 / space.size / 20
        limit = self._hessian.curvature * trace * max(min(multiplier, max_multiplier), MIN_HESSIAN_LIMIT)
        parameters = self._objective.build_parameters(
            Statistic.HESSIAN, space.coordinates, space.get_point(self._point), self._clipping, limit
        )
        values, stderr = self._objective.measure_matrix(schedule, parameters, limit, fraction)
        measured = space.to_point @ values @ space.to_point.T
        kept_fraction = self._estimate_kept_fraction(measured, limit / trace)
        measured /= kept_fraction
        noise_variances = (stderr / kept_fraction) ** 2 * (1 + np.eye(space.size))
        block = np.ix_(space.is_nuisance, space.is_nuisance)
        if isinstance(self._family, CoxFamily):
            measured[block] = np.diag(measured[block].sum(axis=1))
            noise_variances[block] *= (1 + np.count_nonzero(space.is_nuisance)) / 2
        nuisance_correlation = self._family.nuisance_correlation
        matrix, variances = self._shrink_matrix(
            measured, noise_variances, self._hessian.matrix, (0.5, correlation, nuisance_correlation)
        )
        terms = ~space.is_nuisance
        curvature = np.diag(matrix)[terms].sum() / max(np.diag(space.second_moments)[terms].sum(), 1e-9)
        self._hessian = HessianEstimate(matrix, variances, max(curvature, 0.1 * self._hessian.curvature))
        self._hessian_correction = np.zeros_like(matrix)
        self._previous_iterate = None
        self._hessian_point = self._point

    def _estimate_kept_fraction(self, measured: Float64Array, max_curvature: float) -> float:
        """Return the fraction of the Hessian that is left when a typical row's curvature is clipped to `max_curvature`.

        The scores are taken to be normal. Rows also differ in norm, so the true fraction is lower still.
        """
        space = self._space
        point = space.get_point(self._point)
        terms = slice(1, self._objective.design_width)
        variance = np.sum(point[:, terms] @ space.coordinates.second_moments[terms, terms] * point[:, terms])
        scores = space.get_natural(self._point)[0, 0] + min(math.sqrt(abs(variance)), 1.5) * _NORMAL_QUANTILES
        curvatures = self._family.compute_relative_curvatures(scores)
        is_term = ~space.is_nuisance
        mean = np.diag(measured)[is_term].sum() / max(np.diag(space.second_moments)[is_term].sum(), 1e-9)
        curvatures *= max(mean, 1e-3 * max_curvature) / curvatures.mean()
        fraction = 1.0
        for _ in range(3):
            fraction = np.minimum(curvatures, max_curvature * fraction).mean() / curvatures.mean()
        return max(fraction, MIN_KEPT_FRACTION)

    def _shrink_matrix(
        self,
        measured: Float64Array,
        noise_variances: Float64Array,
        prior: Float64Array,
        prior_errors: tuple[float, float, float],
    ) -> tuple[Float64Array, Float64Array]:
        """Return the posterior mean and variance of each element.

        `prior_errors` are relative errors of `prior`: in its overall level, in a correlation of two terms, and in one
        of two nuisance parameters.
        """
        level_error, correlation, nuisance_correlation = prior_errors
        is_nuisance = self._space.is_nuisance
        diagonal = np.abs(np.diag(prior)) + 1e-300
        level_precisions = diagonal**2 / (np.diag(noise_variances) + (0.3 * diagonal) ** 2)
        level_variance = 1 / (level_precisions.sum() + 1e-300)
        level = level_variance * level_precisions @ (np.diag(measured) / diagonal)
        level = max(1 + (level - 1) * compute_shrinkage(level_error**2, level_variance), 0.1)

        nuisance_count = max(int(np.count_nonzero(is_nuisance)), 1)
        errors = np.full_like(prior, correlation)
        if not self._family.intercept_sign:  # The rows with most curvature are not centered.
            errors[0] = errors[:, 0] = max(correlation, 0.35)
        errors[is_nuisance != is_nuisance[:, None]] = 0.3 / math.sqrt(nuisance_count)
        errors[is_nuisance & is_nuisance[:, None]] = nuisance_correlation
        np.fill_diagonal(errors, np.where(is_nuisance, 0.25, 2 * correlation))
        prior_variances = errors**2 * np.outer(diagonal, diagonal) * level**2
        gains = prior_variances / (prior_variances + noise_variances)
        return level * prior + gains * (measured - level * prior), gains * noise_variances

    def _get_meat_prior(self) -> tuple[Float64Array, tuple[float, float, float]]:
        """Return the score's expected covariance under the model, and its errors as for `_shrink_matrix`."""
        family = self._family
        dispersion = self._residual_stddev**2 / family.curvature if family.has_dispersion else 1
        max_rows = self._schedule.aggregate.contributions_per_unit
        prior = clamp_eigenvalues(self._hessian.matrix, 0) * (
            dispersion * self._choice.slope * (1 + max_rows) / 2
        )
        error = 0.6 if max_rows > 1 else 0.4 if family.has_dispersion else 0.15
        return prior, (error, error, error)

    def _is_meat_measurable(self) -> bool:
        """Return whether the last step would add to what the model says of the score's covariance, and that matters."""
        prior, (error, _, _) = self._get_meat_prior()
        row_bound = self._schedule.aggregate.contributions_per_unit * self._choice.radius**2
        noise = (
            self._schedule.predict_matrix_noise(self._schedule.last_fraction) * row_bound / self._row_count
        )
        variance = np.diag(prior).max()
        gradient_noise = self._schedule.predict_noise(1) * self._choice.radius
        return bool(
            noise < 2.5 * error * variance and gradient_noise**2 < 8 * error * variance * self._row_count
        )

    def _estimate_meat(self, *, is_measured: bool) -> Float64Array:
        """Return the sum over privacy units of their score's outer product, divided by the row count."""
        space = self._space
        max_rows = self._schedule.aggregate.contributions_per_unit
        meat, errors = self._get_meat_prior()
        stddevs = errors[0] * np.diag(meat)
        if is_measured:
            parameters = self._objective.build_parameters(
                Statistic.SCORE_PRODUCTS,
                space.coordinates,
                space.get_point(self._point),
                self._clipping,
                max_rows,
            )
            row_bound = max_rows * self._choice.radius**2
            values, stderr = self._objective.measure_matrix(self._schedule, parameters, row_bound, 0)
            measured = space.to_point @ values @ space.to_point.T
            meat, variances = self._shrink_matrix(
                measured, stderr**2 * (1 + np.eye(space.size)), meat, errors
            )
            stddevs = np.sqrt(np.diag(variances))
        # No site sees a person's rows at another, so those are taken to be perfectly correlated.
        sites_per_person = self._family.design.max_contributions / max_rows
        return sites_per_person * clamp_eigenvalues(meat + np.diag(stddevs / 3), 0)
