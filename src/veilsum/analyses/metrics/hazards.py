"""The metrics of a Cox model, from a histogram of its scores by interval of time and by event.

A row's score is its log cumulative hazard at a horizon, so that rows of different strata can be compared. The risk by
that horizon is evaluated with inverse probability of censoring weights (Graf et al. 1999), which assume that censoring
does not depend on the score.
"""

import math
from typing import NamedTuple

import numpy as np

from veilsum.aggregates.evaluation import ScoreHistogram
from veilsum.analyses.metrics.score_bins import Dichotomy, ScoreBins, ScoreSum, estimate_slope
from veilsum.analyses.metrics.steps import StepSequence, StoredEvaluation, choose_bin_count, choose_edges
from veilsum.config.fitted_model import FittedCox
from veilsum.inference.intervals import Estimate
from veilsum.inference.ranks import compute_suffix_sums, count_lower_rows, fit_histogram
from veilsum.plan import Float64Array
from veilsum.sql.expressions import format_number

_MAX_LOG_HAZARD = 30.0
_MIN_UNCENSORED_FRACTION = 0.02
_BASELINE_ITERATIONS = 25


class _FollowUp(NamedTuple):
    """The inner edges of intervals of time, and the rows that are censored and that have an event in each."""

    edges: Float64Array
    censored: Float64Array
    events: Float64Array

    def find_median_edge(self) -> float:
        """Return the last edge to which half of the rows are followed, or else the first."""
        remaining = compute_suffix_sums(self.censored + self.events)
        return float(self.edges[max(int(np.sum(remaining[1:] >= remaining[0] / 2)) - 1, 0)])

    def merge_intervals(self, interval_count: int, horizon: float) -> tuple[Float64Array, Float64Array]:
        """Return the edges of at most `interval_count` intervals with similar numbers of events, including `horizon`.

        Also return, for each interval, the probability that a row censored in it outlasts an event in it.
        """
        levels = np.cumsum(self.events + 1e-9)
        targets = levels[-1] * np.arange(1, interval_count - 1) / (interval_count - 1)
        indices = np.abs(levels[:-1, None] - targets).argmin(axis=0)
        indices = np.union1d(indices, np.flatnonzero(self.edges == horizon))
        outlasting_fractions = [
            (censored @ count_lower_rows(events) + 0.5) / (censored.sum() * events.sum() + 1)
            for censored, events in zip(
                np.split(self.censored, indices + 1), np.split(self.events, indices + 1), strict=True
            )
        ]
        return self.edges[indices], np.array(outlasting_fractions)


def evaluate_cox(
    model: FittedCox, centers: Float64Array, steps: StepSequence, horizon: float | None
) -> StoredEvaluation:
    """Run the steps of a Cox model, whose linear predictors are expected to be near `centers`."""
    follow_up = _measure_follow_up(model, steps, horizon)
    horizon = follow_up.find_median_edge() if horizon is None else horizon
    offsets = np.log([np.interp(horizon, model.times, baseline) + 1e-300 for baseline in model.baselines])
    (grid,), (masses,) = steps.locate_scores(centers + np.median(offsets), offsets.tolist())

    histogram = steps.peek_aggregate(ScoreHistogram)
    bin_count = choose_bin_count(follow_up.events.sum() / 2, steps.peek_stddev(), histogram.bin_count)
    interval_count = min(max(round(0.6 * bin_count), 4), histogram.time_bin_count)
    time_edges, outlasting_fractions = follow_up.merge_intervals(interval_count, horizon)
    edges = choose_edges(grid, np.stack([masses.sum(axis=0), masses[1]]), bin_count)
    (cells,), noise = steps.measure_scores(
        edges[None], measures_positions=True, offsets=offsets.tolist(), time_edges=time_edges.tolist()
    )
    bins = ScoreBins(edges, cells, noise, steps.cluster_size, steps.confidence)

    horizon_index = int(np.searchsorted(time_edges, horizon)) + 1
    weights = _compute_censoring_weights(bins, outlasting_fractions, horizon_index)
    dichotomy = Dichotomy(None, weights, _predict_risks)
    metrics = {
        "concordance": bins.estimate_concordance(_build_pair_weights(bins, outlasting_fractions)),
        "calibration_slope": _estimate_cox_slope(bins, outlasting_fractions),
        "auc": bins.estimate_concordance(np.outer(weights[1], weights[0])),
        "brier_score": bins.estimate_mean(dichotomy.compute_squared_errors, weights.sum(axis=0)),
    }
    return steps.build_answer(
        model.target,
        metrics,
        calibration=list(bins.list_calibration_bins(dichotomy)),
        roc_curve=list(bins.list_roc_points(dichotomy)),
        horizon=horizon,
        notes=[
            f"auc, brier_score and the curves are for the risk by {model.time} = {format_number(horizon)}."
        ],
    )


def _predict_risks(scores: Float64Array) -> Float64Array:
    return -np.expm1(-np.exp(np.minimum(scores, _MAX_LOG_HAZARD)))


def _measure_follow_up(model: FittedCox, steps: StepSequence, horizon: float | None) -> _FollowUp:
    """Run a pilot step on round times that are about evenly spaced in time and in the baseline hazard together."""
    histogram = steps.peek_aggregate(ScoreHistogram)
    edge_count = min(max(round(40 / math.sqrt(steps.peek_stddev())), 8), histogram.time_bin_count - 2)
    times = np.array(model.times)
    hazard = np.mean(model.baselines, axis=0)
    scale = times / (times[-1] or 1) + 2 * hazard / (hazard[-1] or 1)
    candidates = np.interp(np.linspace(0, scale[-1], edge_count + 1)[1:], scale, times)
    rounded = [float(f"{time:.{2 if edge_count < 30 else 3}g}") for time in candidates[:-1]]
    edges = np.unique([*rounded, times[-1], *([] if horizon is None else [horizon])])
    (cells,), _ = steps.measure_scores(
        np.array([[0.0, 0.0]]),
        measures_positions=False,
        offsets=[0.0] * histogram.stratum_count,
        time_edges=edges.tolist(),
    )
    censored, events = map(fit_histogram, cells.reshape(-1, 2).T)
    return _FollowUp(edges, censored, events)


def _count_outcomes(bins: ScoreBins) -> tuple[Float64Array, Float64Array, Float64Array]:
    """Return the censored rows, the events and the rows at risk in each interval. None is negative."""
    censored, events = map(fit_histogram, bins.cells.sum(axis=(1, 2)).reshape(-1, 2).T)
    return censored, events, compute_suffix_sums(censored + events)


def _build_pair_weights(bins: ScoreBins, outlasting_fractions: Float64Array) -> Float64Array:
    """Return, for each two outcomes, the probability that the first is an event which the second outlasts.

    Two events in one interval count as a tie, but are concordant slightly more often: by a third of their hazard in the
    interval, as a fraction of other pairs' excess over 1/2. That fraction of them is therefore left out. Rows with an
    event have about twice the mean hazard.
    """
    _, events, at_risk = _count_outcomes(bins)
    tie_weights = (1 - 2 / 3 * events / (at_risk + 1e-9)) / 2
    interval_count = len(outlasting_fractions)
    is_later = np.tri(interval_count, k=-1).T
    weights = np.zeros((interval_count, 2, interval_count, 2))
    weights[:, 1, :, 0] = is_later + np.diag(outlasting_fractions)
    weights[:, 1, :, 1] = is_later + np.diag(tie_weights)
    return weights.reshape(2 * interval_count, -1)


def _compute_censoring_weights(
    bins: ScoreBins, outlasting_fractions: Float64Array, horizon_index: int
) -> Float64Array:
    """Return the weights of each outcome as a survivor and as an event, at the start of interval `horizon_index`."""
    censored, events, at_risk = _count_outcomes(bins)
    # The life-table estimate. An event is exposed to the censoring that it outlasts.
    hazards = np.minimum(censored / np.maximum(at_risk - outlasting_fractions * events, 1e-9), 1)
    uncensored = np.cumprod(np.append(1, 1 - hazards))
    uncensored_at_events = uncensored[:-1] * (1 - (1 - outlasting_fractions) * hazards)
    weights = np.zeros((2, len(events), 2))
    weights[0, horizon_index:] = 1 / max(uncensored[horizon_index], _MIN_UNCENSORED_FRACTION)
    weights[1, :horizon_index, 1] = 1 / np.maximum(
        uncensored_at_events[:horizon_index], _MIN_UNCENSORED_FRACTION
    )
    return weights.reshape(2, -1)


def _estimate_cox_slope(bins: ScoreBins, outlasting_fractions: Float64Array) -> Estimate:
    """Estimate the coefficient of the score in a proportional-hazards model of grouped times."""
    censored, events = np.tile(bins.counts.reshape(-1, 2, bins.counts.shape[1]), 2).transpose(1, 0, 2) / 2
    later_rows = compute_suffix_sums((censored + events).T).T - censored - events
    exposures = later_rows + outlasting_fractions[:, None] * censored + 1e-9
    scores = bins.nodes.ravel()
    origin = float(np.median(scores))
    # The noise in a risk set, which is larger in a wide bin because the weights of its cells are extrapolated.
    noise_variances = bins.noise.variance * len(bins.cells) * np.tile(1 + np.diff(bins.edges) ** 2, 2)

    def compute_score(slope: float) -> ScoreSum:
        def compute_hazards(baseline: Float64Array, values: Float64Array) -> Float64Array:
            relative_hazards = np.exp(np.clip(slope * (values - origin), -_MAX_LOG_HAZARD, _MAX_LOG_HAZARD))
            return np.outer(baseline, relative_hazards)

        def compute_event_terms(hazards: Float64Array) -> Float64Array:
            bounded_hazards = np.clip(hazards, 1e-12, 100)
            return bounded_hazards / np.expm1(bounded_hazards)

        relative_hazards = compute_hazards(np.ones(1), scores)[0]
        survivor_totals = exposures @ relative_hazards
        baseline = events.sum(axis=1) / (survivor_totals + events @ relative_hazards / 2)
        for _ in range(_BASELINE_ITERATIONS):
            event_totals = np.sum(events * compute_event_terms(compute_hazards(baseline, scores)), axis=1)
            baseline = np.sqrt(baseline * event_totals / survivor_totals)
        hazards = compute_hazards(baseline, scores)
        # Under proportional hazards any weights are valid, so terms that are mostly noise get little weight.
        at_risk = (exposures[0] + events[0]) * np.exp(hazards - np.cumsum(hazards, axis=0)) + 1e-9
        weights = (at_risk / (at_risk + noise_variances * hazards)).reshape(len(hazards), 2, -1).mean(axis=1)
        information = (
            np.tile(weights, 2) * (exposures + events) * hazards * compute_event_terms(hazards) + 1e-300
        )
        centers = information @ scores / information.sum(axis=1)

        def compute_terms(values: Float64Array) -> Float64Array:
            hazards = compute_hazards(baseline, values)
            deviations = weights * (values - centers[:, None])
            survival_terms = deviations * np.minimum(hazards, 10)
            earlier_terms = np.cumsum(survival_terms, axis=0) - survival_terms
            own_terms = (
                -outlasting_fractions[:, None] * survival_terms,
                deviations * compute_event_terms(hazards),
            )
            terms: Float64Array = (np.stack(own_terms, axis=1) - earlier_terms[:, None]).reshape(
                -1, len(values)
            )
            return terms

        return bins.sum_function(compute_terms)

    return estimate_slope(compute_score, bins.confidence)
