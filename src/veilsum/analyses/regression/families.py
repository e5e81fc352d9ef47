"""The coordinator's side of each model family: its initial values, its nuisance parameters and its stored model.

`aggregates.likelihoods` has the sites' side. The *natural* parameters of a model have a row for each score: the
intercept, the coefficients of the standardized terms, then the nuisance parameters. Thresholds and baseline hazards
replace the intercept.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from veilsum.aggregates.features import NumericFeature
from veilsum.aggregates.likelihoods import (
    BinaryLikelihood,
    CoxLikelihood,
    Likelihood,
    LinearLikelihood,
    MultinomialLikelihood,
    OrdinalLikelihood,
    PoissonLikelihood,
)
from veilsum.aggregates.regression import MAX_ROW_SUM, Statistic, StepParameters
from veilsum.analyses.base import get_stored_labels
from veilsum.analyses.regression.baseline_hazard import BaselineGrid, estimate_baseline_grid
from veilsum.analyses.regression.design_matrix import ModelDesign
from veilsum.analyses.regression.requests import (
    CoxRequest,
    LinearRequest,
    OrdinalRequest,
    PoissonRequest,
    RegressionRequest,
)
from veilsum.analyses.regression.schedule import StepSchedule
from veilsum.analyses.regression.standardization import FeatureStatistics
from veilsum.config.fitted_model import (
    MAX_MODEL_MAGNITUDE,
    FittedClassifier,
    FittedCox,
    FittedModel,
    FittedOrdinal,
    FittedPoisson,
    FittedRegressor,
    NoisyCount,
)
from veilsum.plan import Float64Array

MAX_BASELINE_CELLS = 320  # strata times intervals
MIN_THRESHOLD_GAP = 1e-4
_INFINITE_THRESHOLD = 1e6


class NuisanceScaling(NamedTuple):
    """Coordinates for the nuisance parameters, in which they take a small share of a row's clipping norm.

    Attributes:
        matrix: Maps these coordinates to the natural parameters.
        curvature: The Hessian in these coordinates, relative to that of a term of variance 1.
        max_norm: The largest norm of a row's nuisance score.
    """

    matrix: Float64Array
    curvature: Float64Array
    max_norm: float = 0.0


class Family:
    """A model family, with what the preprocessing steps revealed about its outcome.

    The defaults are those of a model with one score, an intercept and no nuisance parameters.

    Attributes:
        initial_intercepts: The intercept of each score in the model with no features.
        curvature: That model's mean second derivative of the loss with respect to a score.
        curvature_pattern: Its second derivatives with respect to all scores, divided by `curvature`.
        max_curvature: An approximate bound on `curvature` for the fitted model.
        residual_stddev: That model's standard deviation of a residual.
        max_residual: The size of a large residual, from which a row's weight is computed.
        event_count: The noisy number of events, if the family has them.
    """

    typical_curvature_fraction = 0.7  # The curvature near the optimum, as a fraction of `max_curvature`.
    has_dispersion = False  # Whether the model leaves the residuals' variance to be measured.
    is_quadratic = False  # Whether the Hessian is the same everywhere.
    intercept_sign = 0  # With no intercept, the change in each nuisance parameter that adds 1 to the score.
    nuisance_correlation = 0.0  # The prior size of the Hessian's elements between two nuisance parameters.

    def __init__(self, design: ModelDesign, statistics: FeatureStatistics) -> None:
        self.design = design
        self.initial_intercepts = np.zeros(1)
        self.initial_nuisance = np.zeros(0)
        self.nuisance_indices: NDArray[np.intp] = np.zeros(0, np.intp)  # in the sites' nuisance scores
        self.curvature = 1.0
        self.curvature_pattern = np.ones((1, 1))
        self.max_curvature = 1.0
        self.residual_stddev = 1.0
        self.max_residual = 1.0
        self.event_count: NoisyCount | None = None
        self.score_offset = 0.0  # A score in original units is this, plus `score_scale` times the fitted one.
        self.score_scale = 1.0

    def get_typical_residual(self, norm: int) -> float:
        """Return the norm of a typical row's residuals, from which gradient ascent chooses its clipping radius."""
        return self.max_residual / 2

    def compute_relative_curvatures(self, scores: Float64Array) -> Float64Array:
        """Return numbers that are proportional to the second derivative of the loss at each of `scores`."""
        return np.ones(len(scores))

    def get_envelope(self, scaling: NuisanceScaling, residual_stddev: float) -> tuple[float, float]:
        """Return `ScoredRows.envelope`, given the current `residual_stddev`."""
        return 0, 0

    def scale_nuisance(self, row_norm: float, norm: int) -> NuisanceScaling:
        """Return coordinates for the nuisance parameters, given the typical norm of a design row."""
        return NuisanceScaling(np.zeros((0, 0)), np.zeros((0, 0)))

    def encode_likelihood(self, nuisance: Float64Array, scaling: NuisanceScaling) -> Float64Array:
        """Return the parameters of the sites' likelihood."""
        return np.zeros(0)

    def limit_nuisance_update(self, nuisance: Float64Array, update: Float64Array) -> float:
        """Return the fraction of `update` that keeps the natural parameters `nuisance` in their valid region."""
        return 1 / max(np.abs(update).max(initial=0) / 1.5, 1)

    def list_reported_nuisance(self) -> list[str]:
        """Return the name of each nuisance parameter, or nothing if they are not reported."""
        return []

    def build_model(self, nuisance: Float64Array, intercepts: Float64Array, **fields: Any) -> FittedModel:
        """Return the stored model, given the `intercepts` in original units and the fields that all families have."""
        raise NotImplementedError


class LogisticFamily(Family):
    """Binary or multinomial logistic regression."""

    typical_curvature_fraction = 0.3

    def __init__(self, design: ModelDesign, statistics: FeatureStatistics) -> None:
        super().__init__(design, statistics)
        proportions = statistics.class_proportions
        logits = np.log(proportions)
        largest = float(proportions.max())
        is_binary = len(proportions) == 2
        self.initial_intercepts = logits[1:] - logits[0] if is_binary else logits - logits.mean()
        impurity = 1 - float(proportions @ proportions)
        self.curvature = impurity / (2 if is_binary else len(proportions) - 1)
        # This is largest if two classes share most rows, and smaller if one dominates or all are rare.
        self.max_curvature = max(min(0.25 if is_binary else 0.4, 2 * largest, 1.5 * (1 - largest)), 0.002)
        self.residual_stddev = math.sqrt(impurity / 2 if is_binary else impurity)
        self.max_residual = max(largest, 0.7) if is_binary else 1.1
        if is_binary:
            self.event_count = _get_class_count(statistics, 1)
        else:
            self.curvature_pattern = (
                np.diag(proportions) - np.outer(proportions, proportions)
            ) / self.curvature

    def compute_relative_curvatures(self, scores: Float64Array) -> Float64Array:
        if len(self.initial_intercepts) > 1:
            return np.ones(len(scores))
        return np.cosh(np.clip(scores, -30, 30) / 2) ** -2

    def get_typical_residual(self, norm: int) -> float:
        """Return the norm of the residuals if all classes have the same predicted probability."""
        class_count = self.design.examples.class_count
        if class_count == 2:
            return 0.5
        return math.sqrt(1 - 1 / class_count) if norm == 2 else 2 - 2 / class_count

    def build_model(self, nuisance: Float64Array, intercepts: Float64Array, **fields: Any) -> FittedModel:
        classes = get_stored_labels(self.design.target_column)
        return FittedClassifier(classes=classes, intercepts=tuple(intercepts.tolist()), **fields)


class LinearFamily(Family):
    """Least squares, on the standardized target."""

    has_dispersion = True
    is_quadratic = True

    def __init__(self, design: ModelDesign, statistics: FeatureStatistics) -> None:
        super().__init__(design, statistics)
        self._target = _get_numeric_target(design)
        self._center = float(statistics.means[-1][0])
        self._stddev = float(statistics.stddevs[-1])
        width = self._target.high - self._target.low
        self.score_offset = self._target.low + self._center * width
        self.score_scale = self._stddev * width
        self.max_residual = 1.5

    def get_typical_residual(self, norm: int) -> float:
        return 1.0

    def get_envelope(self, scaling: NuisanceScaling, residual_stddev: float) -> tuple[float, float]:
        return self.max_residual * residual_stddev, 0

    def encode_likelihood(self, nuisance: Float64Array, scaling: NuisanceScaling) -> Float64Array:
        return np.array([self._center, 1 / self._stddev])

    def build_model(self, nuisance: Float64Array, intercepts: Float64Array, **fields: Any) -> FittedModel:
        bounds = (self._target.low, self._target.high)
        return FittedRegressor(
            bounds=bounds, centre=self.score_offset, intercepts=tuple(intercepts.tolist()), **fields
        )


class _LogLinkFamily(Family):
    """A family whose expected number of events is proportional to the exponential of the score."""

    def compute_relative_curvatures(self, scores: Float64Array) -> Float64Array:
        return np.exp(scores - scores.max())


class PoissonFamily(_LogLinkFamily):
    """Poisson regression. Its sandwich variance also holds for overdispersed counts."""

    has_dispersion = True

    def __init__(self, design: ModelDesign, statistics: FeatureStatistics, schedule: StepSchedule) -> None:
        super().__init__(design, statistics)
        self._target = target = _get_numeric_target(design)
        width = target.high - target.low
        rough_mean = target.low + float(statistics.means[-1][0]) * width
        stddev = float(statistics.stddevs[-1]) * width
        row_count = statistics.row_count
        # Counts are clipped below their bound only if that bound would drown their total in noise.
        precise_limit = 0.03 * rough_mean * row_count / schedule.predict_noise()
        limit = min(max(rough_mean + 6 * stddev, precise_limit, min(4, target.high / 20)), target.high)
        total = schedule.measure(StepParameters(Statistic.OUTCOMES, likelihood=[limit]))
        lower_limit = max(4, 30 * total.stddev / MAX_ROW_SUM * limit / row_count)
        if total.values[0] < 5 * total.stddev and lower_limit < limit / 2 and schedule.remaining_count > 12:
            limit = lower_limit  # The counts are rarer than the marginals suggested.
            total = schedule.measure(StepParameters(Statistic.OUTCOMES, likelihood=[limit]))
        unit = limit / MAX_ROW_SUM
        self.event_count = NoisyCount(float(total.values[0] * unit), (total.stddev * unit) ** 2)
        mean = max(total.values[0], total.stddev, MAX_ROW_SUM / max(limit, 1)) * unit / row_count
        self._mean = min(float(mean), target.high)

        self._rate = self._mean
        for exposure in design.examples.auxiliary:
            assert isinstance(exposure, NumericFeature)
            self._rate /= exposure.low + float(statistics.means[-2][0]) * (exposure.high - exposure.low)
        self.score_offset = math.log(self._rate)
        self.curvature = self._mean
        self.max_curvature = 1.5 * self._mean
        self._unit_count = min(
            1, target.high / 2 + 0.5 * (target.high >= 1)
        )  # A smaller target is not a count.
        # The marginals locate a rare count poorly, so their estimate is limited to a plausible overdispersion.
        max_stddev = 2 * math.sqrt(self._mean * (self._unit_count + self._mean))
        self.residual_stddev = min(max(stddev, 1e-3 * self._mean), max_stddev)
        self.max_residual = self._unit_count + self.residual_stddev

    def get_envelope(self, scaling: NuisanceScaling, residual_stddev: float) -> tuple[float, float]:
        return self._unit_count, residual_stddev / math.sqrt(self._mean)

    def encode_likelihood(self, nuisance: Float64Array, scaling: NuisanceScaling) -> Float64Array:
        return np.array([self._rate])

    def build_model(self, nuisance: Float64Array, intercepts: Float64Array, **fields: Any) -> FittedModel:
        for column, exposure in zip(
            self.design.auxiliary_columns, self.design.examples.auxiliary, strict=True
        ):
            assert isinstance(exposure, NumericFeature)
            fields |= {"exposure": column.name, "exposure_bounds": (exposure.low, exposure.high)}
        bounds = (self._target.low, self._target.high)
        return FittedPoisson(
            bounds=bounds, centre=self._mean, intercepts=tuple(intercepts.tolist()), **fields
        )


class OrdinalFamily(Family):
    """Proportional odds. A class with too few rows to locate its thresholds is merged with a neighbour."""

    intercept_sign = -1
    nuisance_correlation = 0.1

    def __init__(self, design: ModelDesign, statistics: FeatureStatistics) -> None:
        super().__init__(design, statistics)
        min_proportion = (3 * math.sqrt(statistics.class_count_variance) + 0.5) / statistics.row_count
        self._groups = _merge_rare_classes(statistics.class_proportions, min_proportion)
        self._proportions = proportions = np.bincount(self._groups, statistics.class_proportions)
        self._main_classes = [
            np.argmax(statistics.class_proportions * (self._groups == group))
            for group in range(len(proportions))
        ]
        cumulative = np.cumsum(proportions)[:-1]
        self.initial_nuisance = np.log(cumulative / (1 - cumulative))
        self.nuisance_indices = np.arange(len(cumulative))
        self.curvature = self.max_curvature = (1 - float(np.sum(proportions**3))) / 3
        self.residual_stddev = math.sqrt(self.curvature)
        self.max_residual = max(1 - min(proportions[0], proportions[-1]), 0.7)
        # The score of the thresholds for each merged class, in the model with no features.
        self._class_scores = (
            np.diff(np.diag(cumulative * (1 - cumulative)), prepend=0, append=0) / proportions
        )

    def scale_nuisance(self, row_norm: float, norm: int) -> NuisanceScaling:
        information = self._class_scores * self._proportions @ self._class_scores.T
        eigenvalues, eigenvectors = np.linalg.eigh(information / self.curvature)
        whitener = (eigenvectors * eigenvalues**-0.5) @ eigenvectors.T
        max_norm = float(np.linalg.norm(whitener @ self._class_scores, norm, axis=0).max())
        scale = min(0.6 * row_norm * self.max_residual / max_norm, 0.8)
        return NuisanceScaling(whitener * scale, np.eye(len(whitener)) * scale**2, max_norm * scale)

    def get_envelope(self, scaling: NuisanceScaling, residual_stddev: float) -> tuple[float, float]:
        return scaling.max_norm, 0

    def encode_likelihood(self, nuisance: Float64Array, scaling: NuisanceScaling) -> Float64Array:
        edges = np.concatenate([[-_INFINITE_THRESHOLD], nuisance, [_INFINITE_THRESHOLD]])
        gaps = np.diff(edges)
        gap_terms = np.where(gaps < 50, 1 / np.expm1(np.clip(gaps, MIN_THRESHOLD_GAP, 50)), 0)
        unused_count = len(self._groups) - 1 - len(nuisance)
        derivatives = np.pad(scaling.matrix, ((0, unused_count), (1, 1)))
        by_group = np.vstack([edges[1:], edges[:-1], gap_terms, derivatives[:, 1:], derivatives[:, :-1]])
        return by_group[:, self._groups]

    def limit_nuisance_update(self, nuisance: Float64Array, update: Float64Array) -> float:
        """No gap between thresholds may shrink by more than two thirds."""
        shrinkage = -np.diff(update) / np.maximum(np.diff(nuisance), MIN_THRESHOLD_GAP)
        return min(
            super().limit_nuisance_update(nuisance, update), 1 / max(1.5 * shrinkage.max(initial=0), 1)
        )

    def list_reported_nuisance(self) -> list[str]:
        labels = self.design.target_column.labels
        return [
            f"threshold {labels[index]} | {labels[index + 1]}"
            for index in np.flatnonzero(np.diff(self._groups))
        ]

    def build_model(self, nuisance: Float64Array, intercepts: Float64Array, **fields: Any) -> FittedModel:
        """The largest of the classes that were merged gets all of their probability."""
        edges = np.concatenate([[-np.inf], np.maximum.accumulate(nuisance) - intercepts[0], [np.inf]])
        edge_indices = np.searchsorted(self._main_classes, np.arange(len(self._groups) - 1), "right")
        thresholds = np.clip(edges[edge_indices], -MAX_MODEL_MAGNITUDE, MAX_MODEL_MAGNITUDE)
        classes = get_stored_labels(self.design.target_column)
        return FittedOrdinal(
            classes=classes, thresholds=tuple(thresholds.tolist()), intercepts=(0.0,), **fields
        )


class CoxFamily(_LogLinkFamily):
    """Proportional hazards. The nuisance parameters are the logarithms of each stratum's hazard in each interval."""

    intercept_sign = 1

    def __init__(self, design: ModelDesign, statistics: FeatureStatistics, schedule: StepSchedule) -> None:
        super().__init__(design, statistics)
        likelihood = schedule.aggregate.likelihood
        assert isinstance(likelihood, CoxLikelihood)
        self._shape = (likelihood.stratum_count, likelihood.interval_count)
        self.event_count = _get_class_count(statistics, 1)
        self.curvature = float(statistics.class_proportions[1])
        self.max_curvature = 1.2 * self.curvature
        self.residual_stddev = math.sqrt(self.curvature)
        self.max_residual = 1.1
        self._grid: BaselineGrid = estimate_baseline_grid(schedule, likelihood, statistics)
        self.initial_nuisance = np.log(self._grid.hazards).ravel()
        cells = np.arange(math.prod(self._shape)).reshape(self._shape)
        self.nuisance_indices = cells[:, : len(self._grid.knots) + 1].ravel()

    def scale_nuisance(self, row_norm: float, norm: int) -> NuisanceScaling:
        shares = self._grid.event_shares.ravel()
        scale = min(row_norm * (0.55 if norm == 2 else 0.3), shares.max() ** -0.5)
        return NuisanceScaling(np.eye(len(shares)) * scale, np.diag(shares) * scale**2, scale)

    def get_envelope(self, scaling: NuisanceScaling, residual_stddev: float) -> tuple[float, float]:
        return self.max_residual, 0

    def encode_likelihood(self, nuisance: Float64Array, scaling: NuisanceScaling) -> Float64Array:
        hazards = np.zeros(math.prod(self._shape))
        hazards[self.nuisance_indices] = np.exp(np.minimum(nuisance, 27))
        knots = np.ones(self._shape[1] - 1)
        knots[: len(self._grid.knots)] = self._grid.knots
        return np.concatenate([[scaling.max_norm], knots, hazards])

    def build_model(self, nuisance: Float64Array, intercepts: Float64Array, **fields: Any) -> FittedModel:
        time_column, *strata_columns = self.design.auxiliary_columns
        time = self.design.examples.auxiliary[0]
        assert isinstance(time, NumericFeature)
        edges = np.concatenate([[0], self._grid.knots, [1]])
        increments = np.exp(np.minimum(nuisance, 100)).reshape(self._shape[0], -1) * np.diff(edges)
        baselines = np.pad(np.cumsum(increments, axis=1), ((0, 0), (1, 0)))
        for column in strata_columns:
            fields |= {"strata": column.name, "stratum_labels": get_stored_labels(column)}
        return FittedCox(
            time=time_column.name,
            times=tuple((time.low + edges * (time.high - time.low)).tolist()),
            baselines=tuple(map(tuple, baselines.tolist())),
            intercepts=tuple(intercepts.tolist()),
            **fields,
        )


def build_likelihood(request: RegressionRequest, design: ModelDesign, epsilon: float) -> Likelihood:
    """Return the sites' side of the family of `request`. A larger `epsilon` per row allows a finer baseline hazard."""
    examples = design.examples
    match request:
        case LinearRequest():
            return LinearLikelihood(examples)
        case PoissonRequest():
            return PoissonLikelihood(examples)
        case OrdinalRequest():
            return OrdinalLikelihood(examples)
        case CoxRequest():
            max_intervals = MAX_BASELINE_CELLS // CoxLikelihood(examples, 1).stratum_count
            return CoxLikelihood(
                examples, max(min(round(16 * max(epsilon, 1) ** 0.3), 64, max_intervals), 12)
            )
    return BinaryLikelihood(examples) if examples.class_count == 2 else MultinomialLikelihood(examples)


def build_family(
    likelihood: Likelihood, design: ModelDesign, statistics: FeatureStatistics, schedule: StepSchedule | None
) -> Family:
    """Return the family of `likelihood`. A Poisson or Cox model uses steps of `schedule` to summarize its outcome."""
    if isinstance(likelihood, PoissonLikelihood | CoxLikelihood):
        assert schedule is not None
        return (CoxFamily if isinstance(likelihood, CoxLikelihood) else PoissonFamily)(
            design, statistics, schedule
        )
    if isinstance(likelihood, LinearLikelihood):
        return LinearFamily(design, statistics)
    return (OrdinalFamily if isinstance(likelihood, OrdinalLikelihood) else LogisticFamily)(
        design, statistics
    )


def _get_class_count(statistics: FeatureStatistics, class_index: int) -> NoisyCount:
    return NoisyCount(float(statistics.class_counts[class_index]), statistics.class_count_variance)


def _get_numeric_target(design: ModelDesign) -> NumericFeature:
    target = design.examples.target
    assert isinstance(target, NumericFeature)
    return target


def _merge_rare_classes(proportions: Float64Array, min_proportion: float) -> NDArray[np.intp]:
    """Return each class's group. Groups are runs of classes; each has `min_proportion`, unless only two are left."""
    groups = np.arange(len(proportions))
    while groups[-1] > 1 and (sizes := np.bincount(groups, proportions)).min() < min_proportion:
        smallest = int(sizes.argmin())
        neighbours = np.pad(sizes, 1, constant_values=np.inf)
        joins_previous = neighbours[smallest] < neighbours[smallest + 2]
        groups -= groups >= smallest + (not joins_previous)
    return groups
