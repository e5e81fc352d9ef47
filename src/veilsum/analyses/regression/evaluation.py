"""Evaluate a released model on test rows: the request, the plan and the result.

An evaluation starts with coarse histograms, from which its later steps adapt their bin edges and clipping bounds. The
plan depends on the model's family and columns and never on its coefficients, which travel as step parameters.
`analyses.metrics` has the estimators.
"""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, cast

import msgspec
import numpy as np

from veilsum.aggregates.evaluation import (
    ErrorHistograms,
    Family,
    JointMoments,
    RateHistogram,
    ScoreHistogram,
)
from veilsum.aggregates.features import LabeledExamples
from veilsum.analyses.base import choose_plan, describe_row_truncation
from veilsum.analyses.clinical import ClinicalResult, Confidence
from veilsum.analyses.metrics.classes import evaluate_classifier, evaluate_ordinal
from veilsum.analyses.metrics.hazards import evaluate_cox
from veilsum.analyses.metrics.numbers import ERROR_BIN_COUNT, evaluate_poisson, evaluate_regressor
from veilsum.analyses.metrics.steps import StepSequence, StoredEvaluation
from veilsum.analyses.regression.design_matrix import build_evaluation_design
from veilsum.analyses.regression.prediction import flatten_predictor
from veilsum.analyses.regression.requests import CoxRequest, RegressionRequest
from veilsum.config.fitted_model import (
    FittedClassifier,
    FittedCox,
    FittedModel,
    FittedOrdinal,
    FittedPoisson,
    FittedRegressor,
)
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError, suggest_name
from veilsum.inference.intervals import CONFIDENCE, Estimate
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.plan import Float64Array, Plan, StepRunner, WeightedAggregates
from veilsum.results.charts import (
    CalibrationChart,
    CalibrationSeries,
    Chart,
    RocChart,
    RocSeries,
    format_estimate,
)
from veilsum.results.table import Block, Cell, ResultTable, format_estimate_cells
from veilsum.sql.expressions import find_column

_LARGE_EPSILON = 4  # From this ε for each row, histograms may have many bins.


class EvaluationRequest(Request, frozen=True, tag="evaluation"):
    """An evaluation of a model on the rows that satisfy `where`.

    Attributes:
        model: The name of a declared release, or the model itself.
        where: The filter that selects the test rows.
        columns: The columns that an inline model reads. Their declarations are part of the request's identity.
        horizon: The time by which a Cox model's risks are evaluated. The default is about the median follow-up.
        confidence: The level of the confidence intervals.
    """

    model: str | FittedModel
    where: str | None = None
    columns: tuple[str, ...] = ()
    horizon: Annotated[float, msgspec.Meta(gt=0, le=1e30)] | None = None
    confidence: Confidence = CONFIDENCE


class EvaluationResult(ClinicalResult):
    """The metrics of a model on test rows. `rows` has each metric with its confidence interval.

    Attributes:
        metrics: The estimate of each metric, by name.
        calibration: For each `class` and bin of predictions, the mean `predicted` and the `observed` risk or rate.
        roc_curve: For each `class` and `threshold` of risk, the `false_positive_rate` and `true_positive_rate`.
        horizon: The time by which a Cox model's risks are evaluated, or None.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredEvaluation) -> None:
        keys = {"metric": list(answer.metrics)}
        estimates = {"value": list(answer.metrics.values())}
        super().__init__(outcome, keys, estimates, answer.notes, confidence=answer.confidence)
        self._stored = answer
        self.metrics: dict[str, float] = {name: estimate.value for name, estimate in answer.metrics.items()}
        self.calibration: list[dict[str, Any]] = list(msgspec.to_builtins(answer.calibration))
        self.roc_curve: list[dict[str, Any]] = list(msgspec.to_builtins(answer.roc_curve))
        self.horizon: float | None = answer.horizon

    def to_dict(self) -> dict[str, Any]:
        fields = {"calibration": self.calibration, "roc_curve": self.roc_curve, "horizon": self.horizon}
        return super().to_dict() | fields

    def build_blocks(self) -> list[Block]:
        blocks = super().build_blocks()
        rows: list[list[Cell]] = [
            [
                entry.label,
                f"{entry.predicted_from:.3g} to {entry.predicted_to:.3g}",
                "" if entry.predicted is None else f"{entry.predicted:.3g}",
                *format_estimate_cells(entry.observed, entry.observed_low, entry.observed_high),
            ]
            for entry in self._stored.calibration
        ]
        if rows:
            start = int(rows[0][0] is None)  # Only a categorical target has classes.
            header = ["class", "predicted", "mean", "observed", self._get_interval_heading()]
            blocks.append(ResultTable(header[start:], [row[start:] for row in rows], [2 - start, 3 - start]))
        return blocks

    def build_charts(self) -> list[Chart]:
        stored = self._stored
        roc_series = []
        for label, group in itertools.groupby(stored.roc_curve, lambda point: point.label):
            points = list(group)
            false_rates = [point.false_positive_rate for point in points]
            true_rates = [point.true_positive_rate for point in points]
            roc_series.append(RocSeries(self._format_class(label), false_rates, true_rates))
        calibration_series = []
        for label, bins in itertools.groupby(stored.calibration, lambda entry: entry.label):
            entries = list(bins)
            predicted = [
                (entry.predicted_from + entry.predicted_to) / 2
                if entry.predicted is None
                else entry.predicted
                for entry in entries
            ]
            observed = [
                Estimate(entry.observed, entry.observed_low, entry.observed_high) for entry in entries
            ]
            calibration_series.append(CalibrationSeries(self._format_class(label), predicted, observed))
        charts: list[Chart] = []
        if roc_series:
            charts.append(RocChart(roc_series, self._annotate(auc="AUC", concordance="Concordance")))
        if calibration_series:
            is_probability = "observed_over_expected" not in self.metrics
            annotations = self._annotate(
                calibration_slope="Slope",
                brier_score="Brier score",
                observed_over_expected="Observed/expected",
            )
            charts.append(CalibrationChart(calibration_series, annotations, is_probability))
        return charts

    def _format_class(self, label: object) -> str:
        if label is None:
            return ""
        text = self.labels.format_group(self._stored.target or "class", label)
        return f"{text} or later" if "ranked_probability_score" in self.metrics else text

    def _annotate(self, **titles: str) -> list[str]:
        """Return a line for each of the metrics in `titles` that the evaluation has."""
        metrics = self._stored.metrics
        return [
            f"{title} {format_estimate(metrics[name])}" for name, title in titles.items() if name in metrics
        ]


def plan_evaluation(
    config: StudyConfig, request: EvaluationRequest
) -> tuple[Plan, Callable[[StepRunner], StoredEvaluation]]:
    """Return the plan, which every party derives, and the estimator, which the coordinator runs.

    A model's name is enough for the plan. For the estimator, the coordinator replaces the name with the fitted model.
    """
    model = _find_declared_model(config, request.model) if isinstance(request.model, str) else request.model
    family = cast(Family, model.__struct_config__.tag)
    if request.horizon is not None:
        _check_horizon(config, model, request.horizon)
    design = build_evaluation_design(config, model, request.where)
    epsilon = request.cost.effective_epsilon / design.max_contributions
    steps = _plan_steps(design.examples, family, has_many_bins=epsilon >= _LARGE_EPSILON)
    plan = choose_plan(
        lambda _: steps,
        request.cost,
        design.max_contributions,
        ["numeric features clipped and imputed as in training", *describe_row_truncation(config)],
        sites_per_person=config.trust.sites_per_person,
        select_steps=lambda candidates: [min(candidates, key=lambda step: step.noise.get_share_variance(1))],
    )
    return plan, partial(_evaluate_model, plan, request, design.max_contributions)


def flatten_model(model: FittedModel) -> Float64Array:
    """Return the values with which the parameters of every step of an evaluation of `model` begin."""
    target_bounds = model.bounds if isinstance(model, FittedRegressor | FittedPoisson) else (0, 0)
    exposure_bounds = model.exposure_bounds if isinstance(model, FittedPoisson) else (0, 0)
    return np.concatenate([flatten_predictor(model), target_bounds, exposure_bounds])


def list_model_columns(model: FittedModel) -> tuple[str, ...]:
    """Return the names of the columns that an evaluation of `model` reads."""
    auxiliary_names: tuple[str | None, ...] = ()
    if isinstance(model, FittedCox):
        auxiliary_names = model.time, model.strata
    elif isinstance(model, FittedPoisson):
        auxiliary_names = (model.exposure,)
    return model.target, *model.features, *filter(None, auxiliary_names)


def _find_declared_model(config: StudyConfig, name: str) -> RegressionRequest:
    declared_models = {
        release_name: release.request
        for release_name, release in config.releases.items()
        if isinstance(release.request, RegressionRequest)
    }
    if name not in declared_models:
        hint = (
            suggest_name(name, declared_models) or "Declare one, or pass the model itself to study.evaluate."
        )
        raise QueryError(f"The study declares no regression model named {name!r:.60}. {hint}")
    return declared_models[name]


def _check_horizon(config: StudyConfig, model: FittedModel | RegressionRequest, horizon: float) -> None:
    if isinstance(model, FittedCox):
        max_time = model.times[-1]
    elif isinstance(model, CoxRequest):
        _, max_time = find_column(config.columns, model.time).bounds or (0, math.inf)
    else:
        raise QueryError("horizon applies only to a Cox model. Remove it.")
    if horizon > max_time:
        raise QueryError(
            f"horizon = {horizon:g} is beyond the model's baseline hazard. Use at most {max_time:g}."
        )


def _plan_steps(examples: LabeledExamples, family: Family, *, has_many_bins: bool) -> WeightedAggregates:
    moments = JointMoments(examples, family)
    errors = ErrorHistograms(examples, family, ERROR_BIN_COUNT)
    if family == "linear":
        return [(errors, 0.25), (moments, 0.15), (moments, 0.6)]
    if family == "cox":
        bin_count, time_bin_count = (128, 96) if has_many_bins else (32, 24)
        return [
            (ScoreHistogram(examples, family, 1, time_bin_count), 0.1),
            (ScoreHistogram(examples, family, bin_count), 0.1),
            (ScoreHistogram(examples, family, bin_count, time_bin_count), 0.8),
        ]
    bin_count = max(1024 // examples.class_count, 64) if has_many_bins else 48
    histogram = ScoreHistogram(examples, family, bin_count)
    if family == "poisson":
        rates = RateHistogram(examples, family, bin_count)
        return [(errors, 0.15), (moments, 0.2), (histogram, 0.05), (rates, 0.6)]
    if histogram.histogram_count > 1:
        return [(histogram, 0.15), (histogram, 0.65), (moments, 0.2)]
    return [(histogram, 0.15), (histogram, 0.85)]


def _compute_typical_scores(model: FittedModel) -> Float64Array:
    """Return the linear predictors at the means of the terms."""
    means = [term.imputed for term in model.terms]
    means += [means[first] * means[second] for first, second in (term.factors for term in model.interactions)]
    coefficients = [term.coefficients for term in model.terms] + [
        term.coefficients for term in model.interactions
    ]
    return np.clip(model.intercepts + np.array(means) @ np.array(coefficients), -1e6, 1e6)


def _evaluate_model(
    plan: Plan, request: EvaluationRequest, cluster_size: int, run_step: StepRunner
) -> StoredEvaluation:
    model = request.model
    assert not isinstance(model, str)
    steps = StepSequence(plan.steps, run_step, flatten_model(model), cluster_size, request.confidence)
    centers = _compute_typical_scores(model)
    match model:
        case FittedClassifier():
            return evaluate_classifier(model, centers, steps)
        case FittedOrdinal():
            return evaluate_ordinal(model, centers, steps)
        case FittedCox():
            return evaluate_cox(model, centers, steps, request.horizon)
        case FittedPoisson():
            return evaluate_poisson(model, centers, steps)
    return evaluate_regressor(model, steps)
