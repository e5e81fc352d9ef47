"""Maximize a log-likelihood from noisy, clipped gradients alone, when noise would hide its Hessian.

This is full-batch gradient ascent with Nesterov momentum. With much noise, gradients are clipped tightly and the
learning rate is small, which regularizes the fit. The result predicts well, but has no confidence intervals.
"""

import math
from typing import NamedTuple

import numpy as np

from veilsum.analyses.regression.families import LogisticFamily
from veilsum.analyses.regression.objective import Clipping, Coordinates, Objective
from veilsum.analyses.regression.schedule import StepSchedule
from veilsum.analyses.regression.whitening import estimate_row_norm
from veilsum.plan import Float64Array

MAX_WEIGHT_DRIFT = 0.2  # How far noise alone may move a weight: about the size of a modest true weight.
# The range of the clipping radius, in multiples of a typical gradient's norm.
MIN_CLIP_MULTIPLIER = 0.4
MAX_CLIP_MULTIPLIER = 30.0
NEGLIGIBLE_WEIGHT_NOISE = 0.008  # Below this norm of the noise in the weights, the radius is raised.
# The variance of the estimate over that of its final update, because the trajectory is noisy too.
TRAJECTORY_VARIANCE_FACTOR = 2.5
PRIOR_POOLING_WEIGHT = 0.3  # The weight of the mean squared coefficient in each coefficient's prior variance.


class _Hyperparameters(NamedTuple):
    """The settings of gradient ascent, and the noise level from which they were chosen.

    Attributes:
        step_count: The number of gradients, which share the remaining budget equally.
        clipping: How each row's gradient is bounded.
        learning_rate: The initial learning rate.
        momentum: The Nesterov momentum.
        penalty: The Hessian of the ridge penalty on one score's standardized coefficients.
        max_curvature: An approximate bound on the clipped loss's second derivative along a term of variance 1.
        gradient_stderr: The standard error of an element of the mean gradient, averaged over all steps.
    """

    step_count: int
    clipping: Clipping
    learning_rate: float
    momentum: float
    penalty: Float64Array
    max_curvature: float
    gradient_stderr: float


class _Iterate(NamedTuple):
    """A point, and the noisy mean gradient that was measured there."""

    point: Float64Array
    gradient: Float64Array


def fit_by_gradient_ascent(objective: Objective, schedule: StepSchedule) -> tuple[Float64Array, bool]:
    """Spend every remaining step on a gradient. Return the natural parameters, and whether they are mostly noise.

    Noise partly cancels in the mean iterate and mean gradient, so the estimate is one damped Newton step from those.
    Its Hessian is approximated from the second moments of z.
    """
    coordinates = objective.build_initial_coordinates()
    settings = _choose_hyperparameters(objective, coordinates, schedule)
    trajectory, final_learning_rate = _take_gradient_steps(objective, coordinates, schedule, settings)
    tail = trajectory[int(settings.step_count * settings.momentum / 2) :]
    mean_point, mean_gradient = np.mean(tail, axis=0)
    damping = np.eye(len(settings.penalty)) / (final_learning_rate * len(tail))
    curvature = settings.max_curvature * settings.learning_rate / final_learning_rate
    hessian = objective.family.typical_curvature_fraction * curvature * coordinates.second_moments
    inverse_hessian = np.linalg.inv(hessian + settings.penalty + damping)
    point = mean_point + (mean_gradient - mean_point @ settings.penalty) @ inverse_hessian

    terms = slice(1, objective.design_width)
    noise_map = coordinates.basis.T @ inverse_hessian @ coordinates.to_natural[:, terms]
    noise_covariance = TRAJECTORY_VARIANCE_FACTOR * settings.gradient_stderr**2 * noise_map.T @ noise_map
    natural = point @ coordinates.to_natural
    natural[:, terms], noise_fraction = shrink_coefficients(
        natural[:, terms], noise_covariance, objective.whitening.covariance
    )
    return natural, noise_fraction > 0.8 or settings.gradient_stderr > 0.6 * settings.max_curvature


def shrink_coefficients(
    coefficients: Float64Array, noise_covariance: Float64Array, term_covariance: Float64Array
) -> tuple[Float64Array, float]:
    """Shrink the `coefficients` that noise could explain, and rescale them to preserve the magnitude of the scores.

    Returns:
        The new coefficients, and the approximate fraction of the scores' variance that is noise.
    """
    mean_squares = np.mean(coefficients**2, axis=0)
    prior_covariance = np.diag(mean_squares + PRIOR_POOLING_WEIGHT * mean_squares.mean() + 1e-12)
    shrunk = coefficients @ np.linalg.lstsq(prior_covariance + noise_covariance, prior_covariance)[0]

    def compute_score_covariance(left: Float64Array, right: Float64Array) -> float:
        return max(float(np.sum(left @ term_covariance * right)), 1e-30)

    rescaling = compute_score_covariance(coefficients, shrunk) / compute_score_covariance(shrunk, shrunk)
    score_noise_variance = max(len(coefficients) - 1, 1) * float(np.sum(noise_covariance * term_covariance))
    return shrunk * rescaling, score_noise_variance / compute_score_covariance(coefficients, coefficients)


def _choose_hyperparameters(
    objective: Objective, coordinates: Coordinates, schedule: StepSchedule
) -> _Hyperparameters:
    """Choose the clipping radius, learning rate, momentum and ridge penalty from the noise level."""
    family = objective.family
    row_count = objective.statistics.row_count
    step_count = min(
        max(round(schedule.remaining_fraction / schedule.last_fraction), 1), schedule.remaining_count
    )
    typical_norm = coordinates.row_norm * family.get_typical_residual(objective.norm)

    # These noise levels hold at a clip multiplier of 1.
    unit_stderr = schedule.predict_noise(1) * typical_norm / row_count + 1e-12
    contrast_count = len(objective.score_contrasts)
    weight_noise = (
        unit_stderr * estimate_row_norm(coordinates.second_moments, 2) * math.sqrt(contrast_count)
    ) / family.max_curvature
    clip_multiplier = min(MIN_CLIP_MULTIPLIER + NEGLIGIBLE_WEIGHT_NOISE / weight_noise, MAX_CLIP_MULTIPLIER)

    clip_factor = min(clip_multiplier, 1)
    gradient_stderr = unit_stderr * clip_multiplier
    max_curvature = family.max_curvature * clip_factor
    max_stable_rate = 1 / (max_curvature * max(np.linalg.eigvalsh(coordinates.second_moments)[-1], 0.1))
    target_rate = MAX_WEIGHT_DRIFT / gradient_stderr / step_count
    # The first part is scikit-learn's default penalty, which keeps separable classes finite.
    ridge_curvature = clip_factor if isinstance(family, LogisticFamily) else 4 * max_curvature
    ridge = clip_factor / row_count + (gradient_stderr / MAX_WEIGHT_DRIFT) ** 2 / ridge_curvature
    to_coefficients = coordinates.to_natural[:, 1 : objective.design_width]
    envelope = family.get_envelope(coordinates.scaling, 0 if family.is_quadratic else family.residual_stddev)
    return _Hyperparameters(
        step_count=step_count,
        clipping=Clipping(typical_norm * clip_multiplier, envelope),
        learning_rate=min(max_stable_rate, target_rate),
        momentum=min(max(1 - max_stable_rate / target_rate, 0), step_count / (step_count + 3), 0.95),
        penalty=ridge * to_coefficients @ to_coefficients.T,
        max_curvature=max_curvature,
        gradient_stderr=gradient_stderr,
    )


def _take_gradient_steps(
    objective: Objective, coordinates: Coordinates, schedule: StepSchedule, settings: _Hyperparameters
) -> tuple[list[_Iterate], float]:
    """Return the trajectory of Nesterov's method with adaptive restarts, and the final learning rate."""
    learning_rate = settings.learning_rate
    penalties, penalty_basis = np.linalg.eigh(settings.penalty)
    point = np.linalg.solve(coordinates.to_natural.T, objective.initial_natural.T).T
    previous_point = point
    trajectory: list[_Iterate] = []
    for steps_left in range(settings.step_count, 0, -1):
        lookahead = point + settings.momentum * (point - previous_point)
        fraction = schedule.remaining_fraction / steps_left
        gradient, _ = objective.measure_gradient(
            schedule, coordinates, lookahead, settings.clipping, fraction, steps_left - 1
        )
        trajectory.append(_Iterate(lookahead, gradient))
        learning_rate = _limit_learning_rate(learning_rate, trajectory, settings)
        # The penalty is applied as a proximal step, which is stable for a penalty of any size.
        weight_decay = 1 / (1 + learning_rate * np.maximum(penalties, 0))
        previous_point = point
        point = ((lookahead + learning_rate * gradient) @ penalty_basis * weight_decay) @ penalty_basis.T
        if np.sum((point - lookahead) * (point - previous_point)) < 0:
            previous_point = point  # The momentum has overshot the optimum, so reset it.
    return trajectory, learning_rate


def _limit_learning_rate(
    learning_rate: float, trajectory: list[_Iterate], settings: _Hyperparameters
) -> float:
    """Limit `learning_rate` to 1/curvature, as estimated from the last change in the gradient less its noise."""
    if len(trajectory) < 2:
        return learning_rate
    point_change, gradient_change = np.subtract(trajectory[-1], trajectory[-2])
    change_stderr = settings.gradient_stderr * np.sqrt(2 * settings.step_count)
    max_noise_norm = change_stderr * (np.sqrt(gradient_change.size) + 3)
    curvature = (np.linalg.norm(gradient_change) - max_noise_norm) / (np.linalg.norm(point_change) + 1e-12)
    return float(1 / curvature) if curvature * learning_rate > 1 else learning_rate
