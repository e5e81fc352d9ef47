"""The log-rank test, hazard ratios from Cox's model with Efron's method for ties, and a test of proportional hazards.

All three use each group's observed minus expected events. These scores are linear in the noisy events, so they stay
unbiased. The shares of the risk set and the variances use the nearest feasible table, and the noise's covariance comes
from the delta method.

A hazard ratio gives every step the same weight, so that it estimates one quantity at every ε, even if hazards are not
proportional. A test is valid with any weights, so it weights each step by the fraction of its variance that is not
noise. With no noise, all those weights are 1.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import special

from veilsum.analyses.survival.risk_table import RiskTable
from veilsum.inference.equations import EstimatingEquation
from veilsum.inference.intervals import UNTESTABLE, Estimate, HypothesisTestOutcome, NullDistribution
from veilsum.plan import Float64Array

MAX_HAZARD_RATIO = 1000.0  # Hazard ratios are clipped to this and to its reciprocal.

# The pooled risk set must exceed its noise by this factor for a test to use its step.
_MIN_RISK_SET_STDDEVS = 2.5
_MIN_RATE = 1e-5  # Relative to the largest.
_MAX_ITERATIONS = 300
_TOLERANCE = 1e-9
_UNKNOWN_HAZARD_RATIO = Estimate(1.0, 1 / MAX_HAZARD_RATIO, MAX_HAZARD_RATIO, mostly_noise=True)


class _CoxFit(NamedTuple):
    """A proportional hazards model of a risk table.

    Attributes:
        risks: The noisy table.
        feasible: The nearest feasible table.
        rates: The hazard of each group relative to the baseline.
        tie_fractions: The fraction of each step for which the rows with an event in it are no longer at risk.
        shares: Each group's share of the total hazard in each step.
        baseline_hazard: The baseline hazard of each step.
    """

    risks: RiskTable
    feasible: RiskTable
    rates: Float64Array
    tie_fractions: Float64Array
    shares: Float64Array
    baseline_hazard: Float64Array

    def compute_scores(self, step_weights: Float64Array) -> Float64Array:
        """Return each group's observed minus expected events."""
        events = self.risks.events
        scores: Float64Array = (events - self.shares * events.sum(axis=0)) @ step_weights
        return scores

    def compute_information(self, step_weights: Float64Array) -> Float64Array:
        """Return the Fisher information of the log rates, with each step's term multiplied by its weight."""
        events = step_weights * self.feasible.events.sum(axis=0)
        information: Float64Array = np.diag(self.shares @ events) - (self.shares * events) @ self.shares.T
        return information

    def compute_event_weights(self, step_weights: Float64Array) -> Float64Array:
        """Return the weight of each group's and step's events in each score, shaped (scores, groups, steps)."""
        identity = np.eye(len(self.rates))[:, :, None]
        weights: Float64Array = step_weights * (identity - self.shares[:, None, :])
        return weights

    def compute_noise_gradient(self, step_weights: Float64Array) -> Float64Array:
        """Return the derivatives of the scores, shaped (scores, groups, steps, 2), for censored rows and events.

        They are scaled so that every cell has the noise of an event cell.
        """
        event_weights = self.compute_event_weights(step_weights)
        exposure_terms = event_weights * self.rates[:, None] * self.baseline_hazard
        censoring_derivatives = -np.cumsum(exposure_terms, axis=2)
        event_derivatives = censoring_derivatives + event_weights + self.tie_fractions * exposure_terms
        scale = np.sqrt(self.risks.censoring_noise.variance / (self.risks.event_noise.variance + 1e-300))
        return np.stack([scale * censoring_derivatives, event_derivatives], axis=3)


def run_log_rank_test(risks: RiskTable) -> HypothesisTestOutcome:
    """Test whether all groups that appear non-empty have the same hazard."""
    risks = risks.select_groups(risks.find_nonempty_groups())
    if risks.group_count < 2:
        return UNTESTABLE
    feasible = risks.to_feasible()
    weights = _compute_test_weights(risks)
    fit = _fit_baseline(risks, feasible, np.ones(risks.group_count), np.zeros_like(weights))
    events = feasible.events.sum(axis=0)
    at_risk = feasible.at_risk.sum(axis=0)
    hypergeometric_correction = np.clip((at_risk - events) / np.maximum(at_risk - 1, _TOLERANCE), 0, 1)
    # The scores add up to zero, so the first group's is redundant.
    return _test_scores(
        risks,
        fit.compute_scores(weights)[1:],
        fit.compute_information(weights**2 * hypergeometric_correction)[1:, 1:],
        fit.compute_noise_gradient(weights)[1:],
    )


def run_proportional_hazards_test(risks: RiskTable) -> HypothesisTestOutcome:
    """Test whether the log hazard ratios change linearly with the pooled Kaplan–Meier curve.

    This is the score test of Grambsch and Therneau (1994). Its scores are projected off those of the ratios.
    """
    risks = risks.select_groups(risks.find_nonempty_groups())
    if risks.group_count < 2:
        return UNTESTABLE
    weights = _compute_test_weights(risks)
    fit = _fit_cox(risks, weights)
    hazards = fit.feasible.events.sum(axis=0) / (fit.feasible.at_risk.sum(axis=0) + _TOLERANCE)
    survival = np.cumprod(1 - hazards)
    trend = 1 - (survival + np.append(1, survival[:-1])) / 2  # At the middle of each step.
    trend_weights = weights * trend / max(trend[weights > 0].max(initial=0), _TOLERANCE)

    def compute_information(step_weights: Float64Array) -> Float64Array:
        return fit.compute_information(step_weights)[1:, 1:]

    slopes = compute_information(trend_weights) @ np.linalg.pinv(compute_information(weights), hermitian=True)
    projection = np.hstack([-slopes, np.eye(len(slopes))])
    both_weights = weights, trend_weights
    covariance = np.block(
        [[compute_information(row * column) for column in both_weights] for row in both_weights]
    )
    scores = np.concatenate([fit.compute_scores(step_weights)[1:] for step_weights in both_weights])
    gradient = np.concatenate([fit.compute_noise_gradient(step_weights)[1:] for step_weights in both_weights])
    return _test_scores(
        risks,
        projection @ scores,
        projection @ covariance @ projection.T,
        np.tensordot(projection, gradient, 1),
    )


def estimate_hazard_ratios(
    risks: RiskTable, reference_index: int, confidence: float
) -> list[Estimate | None]:
    """Return each group's hazard ratio against the group `reference_index`, whose own element is None."""
    ratios: list[Estimate | None] = [_UNKNOWN_HAZARD_RATIO] * risks.group_count
    is_nonempty = risks.find_nonempty_groups()
    if is_nonempty[reference_index] and is_nonempty.sum() > 1:
        equations = _build_ratio_equations(
            risks.select_groups(is_nonempty), int(is_nonempty[:reference_index].sum())
        )
        is_nonempty[reference_index] = False
        for group_index, equation in zip(np.flatnonzero(is_nonempty), equations, strict=True):
            ratios[group_index] = _clip_ratio(equation.estimate(confidence))
    ratios[reference_index] = None
    return ratios


def _clip_ratio(ratio: Estimate) -> Estimate:
    value, low, high = np.clip(ratio[:3], 1 / MAX_HAZARD_RATIO, MAX_HAZARD_RATIO).tolist()
    return Estimate(value, low, high, ratio.mostly_noise and high > 4 * low)


def _build_ratio_equations(risks: RiskTable, reference_index: int) -> list[EstimatingEquation]:
    """Return an equation for the ratio of each group but the reference, linearized at Cox's estimate.

    A group's efficient score is its own weighted events minus the other groups'. The mean of each term is the score's
    variance, and their quotient is proportional to the true ratio.
    """
    weights = np.ones(risks.step_count)
    fit = _fit_cox(risks, weights)
    compared = np.flatnonzero(np.arange(risks.group_count) != reference_index)
    information = fit.compute_information(weights)[np.ix_(compared, compared)]
    inverse = np.linalg.inv(information + _TOLERANCE * np.eye(len(compared)))
    projection = inverse / np.diag(inverse)[:, None]
    event_weights = np.tensordot(projection, fit.compute_event_weights(weights)[compared], 1)
    gradients = np.tensordot(projection, fit.compute_noise_gradient(weights)[compared], 1)
    equations = []
    for index, group in enumerate(compared):
        ratio = float(fit.rates[group] / fit.rates[reference_index])
        weighted_events = (event_weights[index] * risks.events).sum(axis=1).tolist()
        is_own = (np.arange(risks.group_count) == group)[:, None, None]
        # Noise in the group's own risk set acts on the other groups' term, and the reverse.
        direct_gradient = np.stack([np.zeros_like(event_weights[index]), event_weights[index]], axis=2)
        numerator_gradient = np.where(is_own, direct_gradient, gradients[index] - direct_gradient)
        equations.append(
            EstimatingEquation(
                numerator=ratio * weighted_events[group],
                denominator=weighted_events[group] - sum(weighted_events),
                sampling_variance=(0, ratio / float(inverse[index, index]), 0),
                numerator_gradient=ratio * numerator_gradient,
                denominator_gradient=numerator_gradient - gradients[index],
                noise=risks.event_noise,
            )
        )
    return equations


def _test_scores(
    risks: RiskTable, scores: Float64Array, sampling_covariance: Float64Array, noise_gradient: Float64Array
) -> HypothesisTestOutcome:
    """Test whether `scores` have mean zero, in the directions in which they vary."""
    jacobian = noise_gradient.reshape(len(scores), -1)
    noise = risks.event_noise
    eigenvalues, eigenvectors = np.linalg.eigh(sampling_covariance + noise.variance * jacobian @ jacobian.T)
    has_variance = eigenvalues > max(1e-6, 1e-12 * eigenvalues.max())
    if not has_variance.any():
        return UNTESTABLE
    whitening = (eigenvectors[:, has_variance] / np.sqrt(eigenvalues[has_variance])).T
    leverages = noise.variance * ((whitening @ jacobian) ** 2).sum(axis=0)
    null_distribution = NullDistribution(int(has_variance.sum()), leverages, noise.kurtosis)
    return null_distribution.evaluate_statistic(float(((whitening @ scores) ** 2).sum()))


def _compute_test_weights(risks: RiskTable) -> Float64Array:
    """Return weights from the risk sets. Weights from a step's own events would correlate with their noise."""
    at_risk = risks.at_risk.sum(axis=0)
    is_observed = np.cumprod(
        at_risk > _MIN_RISK_SET_STDDEVS * np.sqrt(risks.group_count) * risks.at_risk_stddev + 0.5
    )
    mean_hazard = max(risks.events.sum(axis=0) @ is_observed, 1) / max(at_risk @ is_observed, 1)
    sampling_variance = mean_hazard * np.maximum(at_risk, 0.5) / risks.group_count
    weights: Float64Array = is_observed * sampling_variance / (sampling_variance + risks.event_noise.variance)
    return weights / max(weights.max(), _TOLERANCE)


def _fit_baseline(
    risks: RiskTable, feasible: RiskTable, rates: Float64Array, tie_fractions: Float64Array
) -> _CoxFit:
    """Return the model with the given `rates`.

    Where noise hides the risk sets, their composition is shrunk towards that of the step before.
    """
    exposure = feasible.at_risk - tie_fractions * feasible.events
    totals = exposure.sum(axis=0)
    noise_variance = risks.group_count * risks.at_risk_stddev**2
    prior_weights = noise_variance / (totals + np.sqrt(noise_variance) + _TOLERANCE) + 1e-12
    composition = np.full(risks.group_count, 1 / risks.group_count)
    for step, prior_weight in enumerate(prior_weights):
        exposure[:, step] += prior_weight * composition
        composition = exposure[:, step] / (totals[step] + prior_weight)
    total_hazard = rates @ exposure
    shares = rates[:, None] * exposure / total_hazard
    return _CoxFit(risks, feasible, rates, tie_fractions, shares, feasible.events.sum(axis=0) / total_hazard)


def _fit_cox(risks: RiskTable, step_weights: Float64Array) -> _CoxFit:
    """Alternate between fitting the baseline hazard and scaling each rate by its observed over expected events."""
    feasible = risks.to_feasible()
    min_events = np.sqrt(risks.event_noise.variance * step_weights @ step_weights) / 2 + _TOLERANCE
    observed = risks.events @ step_weights
    # Events that the noise hides are added where the group's rows are at risk, so that the equations have a solution.
    exposure = feasible.at_risk * step_weights + _TOLERANCE
    added_events = np.maximum(min_events - observed, 0)
    step_events = step_weights * risks.events.sum(axis=0) + added_events @ (
        exposure / exposure.sum(axis=1)[:, None]
    )
    rates = np.ones(risks.group_count)
    for _ in range(_MAX_ITERATIONS):
        fit = _fit_baseline(risks, feasible, rates, _compute_efron_fractions(feasible, rates))
        expected = np.maximum(fit.shares @ step_events, min_events * rates / 4)
        rates = rates * (observed + added_events) / expected
        rates = np.maximum(rates / rates.max(), _MIN_RATE)
        if np.abs(np.log(rates / fit.rates)).max() < 1e-7:
            break
    return fit


def _compute_efron_fractions(feasible: RiskTable, rates: Float64Array) -> Float64Array:
    """Return Efron's sum over each step's tied events, as the fraction of them that has left the risk set.

    The digamma function extends the sum to fractional counts.
    """
    events = np.maximum(feasible.events.sum(axis=0), 1)
    event_fraction = np.clip(rates @ feasible.events / (rates @ feasible.at_risk + 1e-300), 1e-6, 1)
    harmonic_sum = special.psi(events / event_fraction + 1) - special.psi(
        events / event_fraction - events + 1
    )
    tie_fractions: Float64Array = 1 / event_fraction - 1 / harmonic_sum
    return np.clip(tie_fractions, 0, 1)
