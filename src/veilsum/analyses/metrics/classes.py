"""The metrics of logistic and proportional-odds models.

A binary outcome is an ordinal one with two classes. With more unordered classes, each is evaluated against the rest.
"""

import functools
from collections.abc import Sequence

import numpy as np
lazy from scipy import special

from veilsum.aggregates.evaluation import ScoreHistogram
from veilsum.analyses.metrics.numbers import SECOND_SQUARE_WEIGHTS, SECOND_VALUE_WEIGHTS
from veilsum.analyses.metrics.score_bins import Dichotomy, ScoreBins, ScoreSum, estimate_slope
from veilsum.analyses.metrics.steps import StepSequence, StoredEvaluation, choose_bin_count, choose_edges
from veilsum.config.fitted_model import FittedClassifier, FittedOrdinal
from veilsum.inference.intervals import Estimate, estimate_variance_bound, transform_estimate
from veilsum.plan import Float64Array

_BISECTION_STEPS = 30


def evaluate_classifier(
    model: FittedClassifier, centers: Float64Array, steps: StepSequence
) -> StoredEvaluation:
    """Run the steps of a logistic model, whose scores are expected to be near `centers`."""
    is_binary = len(centers) == 1
    if not is_binary:
        centers = special.logit(np.clip(special.softmax(centers), 1e-6, 1 - 1e-6))
    histograms = _measure_histograms(steps, centers, has_edge_at_zero=is_binary)
    dichotomies = [Dichotomy(label, np.eye(2), special.expit) for label in model.classes[-len(histograms) :]]
    pairs = list(zip(histograms, dichotomies, strict=True))
    row_weights = np.ones(2)
    if is_binary:
        (bins,) = histograms
        is_correct = np.stack([bins.edges[1:] <= 0, bins.edges[1:] > 0]) * 1.0
        accuracy = bins.estimate_proportion(is_correct, np.ones_like(is_correct))
        gap = bins.estimate_mean(
            lambda scores: np.array([[0], [1]]) - special.expit(scores), row_weights, low=-1
        )
    else:
        accuracy, gap = _measure_most_probable_class(steps)
    brier_score = _average_estimates(
        [bins.estimate_mean(dichotomy.compute_squared_errors, row_weights) for bins, dichotomy in pairs]
    )
    metrics = {
        "auc": _average_estimates([bins.estimate_concordance(np.tri(2, k=-1)) for bins in histograms]),
        "accuracy": accuracy,
        "calibration_gap": gap,
        "calibration_slope": _average_estimates(list(map(_estimate_ordinal_slope, histograms))),
        "brier_score": transform_estimate(brier_score, len(histograms)),
    }
    return _build_answer(model.target, steps, metrics, pairs)


def evaluate_ordinal(model: FittedOrdinal, centers: Float64Array, steps: StepSequence) -> StoredEvaluation:
    """Run the steps of a proportional-odds model, whose scores are expected to be near `centers`."""
    (bins,) = _measure_histograms(steps, centers, has_edge_at_zero=False)
    classes = np.arange(len(model.classes))
    dichotomies = [
        Dichotomy(
            model.classes[index],
            np.stack([classes < index, classes >= index]) * 1.0,
            functools.partial(_predict_exceedance, threshold),
        )
        for index, threshold in enumerate(model.thresholds, start=1)
    ]

    def compute_ranked_errors(scores: Float64Array) -> Float64Array:
        return np.mean([dichotomy.compute_squared_errors(scores) for dichotomy in dichotomies], axis=0)

    metrics = {
        "concordance": bins.estimate_concordance(np.tri(len(classes), k=-1)),
        "calibration_slope": _estimate_ordinal_slope(bins),
        "ranked_probability_score": bins.estimate_mean(compute_ranked_errors, np.ones(len(classes))),
    }
    notes = ["Each class's calibration and ROC curve are for that class or a later one."]
    return _build_answer(
        model.target, steps, metrics, [(bins, dichotomy) for dichotomy in dichotomies], notes
    )


def _predict_exceedance(threshold: float, scores: Float64Array) -> Float64Array:
    risks: Float64Array = special.expit(scores - threshold)
    return risks


def _build_answer(
    target: str,
    steps: StepSequence,
    metrics: dict[str, Estimate],
    pairs: Sequence[tuple[ScoreBins, Dichotomy]],
    notes: Sequence[str] = (),
) -> StoredEvaluation:
    calibration = [entry for bins, dichotomy in pairs for entry in bins.list_calibration_bins(dichotomy)]
    roc_curve = [point for bins, dichotomy in pairs for point in bins.list_roc_points(dichotomy)]
    return steps.build_answer(target, metrics, calibration=calibration, roc_curve=roc_curve, notes=notes)


def _measure_histograms(
    steps: StepSequence, centers: Float64Array, *, has_edge_at_zero: bool
) -> list[ScoreBins]:
    """Run the pilot and the main step. More bins have less bias but more noise, so their number grows with the rows."""
    grids, masses = steps.locate_scores(centers)
    class_sizes = masses.sum(axis=2)
    minority_size = (class_sizes.sum(axis=1) - class_sizes.max(axis=1)).mean() / (masses.shape[1] - 1)
    max_bin_count = steps.peek_aggregate(ScoreHistogram).bin_count - 2
    bin_count = choose_bin_count(minority_size, steps.peek_stddev(), max_bin_count)
    edges = np.array([choose_edges(grid, mass, bin_count) for grid, mass in zip(grids, masses, strict=True)])
    if has_edge_at_zero:  # The predicted class changes there.
        outer_edges = [-2.0] if edges[0, 0] >= 0 else [2.0] if edges[0, -1] <= 0 else []
        edges = np.sort(np.append(edges, [0, *outer_edges]))[None]
    cells, noise = steps.measure_scores(edges, measures_positions=True)
    return [
        ScoreBins(row_edges, row_cells, noise, steps.cluster_size, steps.confidence)
        for row_edges, row_cells in zip(edges, cells, strict=True)
    ]


def _measure_most_probable_class(steps: StepSequence) -> tuple[Estimate, Estimate]:
    """Run a step for the accuracy, and for its excess over the mean probability of the predicted class."""
    moments = steps.measure_joint_moments()
    # The first variable, whether the prediction is correct, is 0 or 1. The middle row is therefore only noise.
    moments = moments._replace(cells=moments.cells[::2])
    gap_variance = estimate_variance_bound(moments, SECOND_VALUE_WEIGHTS, SECOND_SQUARE_WEIGHTS)
    gap = transform_estimate(moments.estimate_mean(SECOND_VALUE_WEIGHTS, gap_variance), 2, -1)
    return moments.estimate_mean(np.array([[0.0], [1.0]])), gap


def _average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of `estimates`, with an interval that allows for any correlation between them."""
    value, low, high, noise_dominated_fraction = np.mean(estimates, axis=0).tolist()
    return Estimate(value, low, high, noise_dominated_fraction >= 0.5)


def _estimate_ordinal_slope(bins: ScoreBins) -> Estimate:
    """Estimate the coefficient of the score in a proportional-odds or logistic regression of the outcome on it."""
    sizes = np.tile(bins.counts.sum(axis=0) + 1e-9, 2) / 2
    scores = bins.nodes.ravel()
    class_sizes = bins.counts.sum(axis=1) + 1e-3
    later_sizes = np.cumsum(class_sizes[::-1])[-2::-1] * sizes.sum() / class_sizes.sum()

    def compute_score(slope: float) -> ScoreSum:
        # Each intercept makes the predicted number of rows in later classes equal the observed one.
        low = np.full(len(later_sizes), -(slope * scores).max() - 30)
        high = np.full(len(later_sizes), -(slope * scores).min() + 30)
        for _ in range(_BISECTION_STEPS):
            intercepts = (low + high) / 2
            is_high = special.expit(intercepts[:, None] + slope * scores) @ sizes > later_sizes
            low, high = np.where(is_high, (low, intercepts), (intercepts, high))

        def compute_exceedances(values: Float64Array) -> Float64Array:
            exceedances = special.expit(intercepts[:, None] + slope * values)
            return np.concatenate([np.ones((1, len(values))), exceedances, np.zeros((1, len(values)))])

        # Centering at the mean weighted by information makes the score insensitive to the intercepts.
        information = (
            sizes * (1 - np.sum((-np.diff(compute_exceedances(scores), axis=0)) ** 3, axis=0)) + 1e-12
        )
        center = np.average(scores, weights=information)

        def compute_terms(values: Float64Array) -> Float64Array:
            exceedances = compute_exceedances(values)
            terms: Float64Array = (values - center) * (1 - exceedances[:-1] - exceedances[1:])
            return terms

        return bins.sum_function(compute_terms)

    return estimate_slope(compute_score, bins.confidence)
