"""The likelihood of each model family: every row's score and Hessian, given its linear predictors.

A row's score is (residuals ⊗ z, nuisance), where z is its design row and the nuisance parameters are an ordinal
model's thresholds or a Cox model's baseline hazards. Its Hessian is a sum of outer products of vectors of that form.

A row is first weighted so that its score would fit the clipping radius for any usual outcome. That weight does not
depend on the outcome, so the score keeps mean zero under the model. Only a residual beyond the *envelope* is clipped.

Claim: each column of a result depends only on the same row and the parameters, and is finite. The bounds themselves
are enforced in `aggregates.regression`, so an error here cannot weaken them.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, Literal, NamedTuple

import msgspec
import numpy as np

from veilsum.aggregates.features import (
    LabeledExamples,
    NumericFeature,
    compute_norm_powers,
    scale_to_unit_interval,
)
from veilsum.aggregates.terms import add_rows
from veilsum.plan import Float64Array, Int64Array

PROBABILITY_SCALE = 2.0**22  # the fixed-point scale of a class probability
MIN_DIVISOR = 1e-12
# A logistic function averaged over normal error of variance v is nearly logistic in η / √(1 + this × v).
LOGISTIC_ATTENUATION = 0.346

# Exponentials are looked up, because a library's may round differently by an element's position in its array.
_EXP_RESOLUTION = 2**11
_MAX_EXPONENT = 30
_EXP_TABLE = np.exp(np.linspace(-_MAX_EXPONENT, _MAX_EXPONENT, 2 * _MAX_EXPONENT * _EXP_RESOLUTION + 1))

type Norm = Literal[1, 2]  # the norm in which a row's contribution is clipped


class ScoredRows(NamedTuple):
    """The input of a likelihood.

    Attributes:
        scores: The linear predictors, shaped (score_count, rows).
        outcomes: A row for each auxiliary column and then one for the target. None is null.
        norms: The `norm` of each design row. It is positive.
        imputation_variances: The variance that imputed features leave in each linear predictor, or None for zeros.
        norm: The norm to clip in.
        radius: The clipping radius.
        envelope: Two non-negative numbers that set the envelope, where the model itself does not bound residuals.
    """

    scores: Float64Array
    outcomes: Float64Array
    norms: Float64Array
    imputation_variances: Float64Array | None
    norm: Norm
    radius: float
    envelope: tuple[float, float]


class RowVectors(NamedTuple):
    """For each row, the vector (residuals ⊗ z, nuisance). `nuisance` goes into the block of the row's stratum."""

    residuals: Float64Array
    nuisance: Float64Array | None = None


class RowDerivatives(NamedTuple):
    """The output of a likelihood.

    Attributes:
        score: The weighted and clipped score.
        envelope_norms: The radius below which each row is down-weighted.
        generate_hessian_factors: Yields vectors whose outer products sum to the weighted Hessian of the loss.
    """

    score: RowVectors
    envelope_norms: Float64Array
    generate_hessian_factors: Callable[[], Iterable[RowVectors]]


class Likelihood(msgspec.Struct, frozen=True):
    """A model family, applied to `examples`. The defaults are those of a model with one score and no nuisance."""

    examples: LabeledExamples

    @property
    def score_count(self) -> int:
        return 1

    @property
    def nuisance_count(self) -> int:
        """The number of nuisance parameters in each stratum."""
        return 0

    @property
    def stratum_count(self) -> int:
        return 1

    @property
    def parameter_count(self) -> int:
        """The number of parameters that `differentiate` takes."""
        return 0

    @property
    def summary_size(self) -> int:
        """The number of elements that `summarize_outcomes` can address."""
        return 1

    def get_strata(self, outcomes: Float64Array) -> Int64Array:
        """Return each row's stratum."""
        return np.zeros(outcomes.shape[1], np.int64)

    def differentiate(self, rows: ScoredRows, parameters: Float64Array) -> RowDerivatives:
        """Return the derivatives of each row's log-likelihood, for any `parameters` within ±1e12."""
        raise NotImplementedError

    def summarize_outcomes(
        self, outcomes: Float64Array, parameters: Float64Array
    ) -> tuple[Int64Array, Float64Array]:
        """Return an index and an amount for each row, from which to initialize the model. The default counts rows."""
        return np.zeros(outcomes.shape[1], np.int64), np.ones(outcomes.shape[1])

    def _get_numeric_column(self, index: int) -> NumericFeature:
        feature = (*self.examples.auxiliary, self.examples.target)[index]
        assert isinstance(feature, NumericFeature)
        return feature


class LinearLikelihood(Likelihood, frozen=True):
    """Least squares. Parameters: the center and scale that standardize the target from the unit interval."""

    tag: ClassVar[str] = "linear_likelihood"

    @property
    def parameter_count(self) -> int:
        return 2

    def differentiate(self, rows: ScoredRows, parameters: Float64Array) -> RowDerivatives:
        center, scale = parameters
        targets = (scale_to_unit_interval(rows.outcomes[-1], self._get_numeric_column(-1)) - center) * scale
        return _clip_residuals(rows, targets - rows.scores[0], sum(rows.envelope), curvatures=1.0)


class PoissonLikelihood(Likelihood, frozen=True):
    """Counts with mean μ = rate × exposure × e^η, and the envelope a + b√μ. The parameter is the rate."""

    tag: ClassVar[str] = "poisson_likelihood"

    @property
    def parameter_count(self) -> int:
        return 1

    def differentiate(self, rows: ScoredRows, parameters: Float64Array) -> RowDerivatives:
        scores = rows.scores[0]
        if rows.imputation_variances is not None:
            scores = scores + rows.imputation_variances / 2
        means = look_up_exponentials(scores) * abs(parameters[0])
        if self.examples.auxiliary:
            means *= np.abs(self._clip_column(rows.outcomes, 0))
        constant, slope = rows.envelope
        residuals = self._clip_column(rows.outcomes, -1) - means
        return _clip_residuals(rows, residuals, constant + slope * np.sqrt(means), curvatures=means)

    def summarize_outcomes(
        self, outcomes: Float64Array, parameters: Float64Array
    ) -> tuple[Int64Array, Float64Array]:
        """Return each count as a fraction of the parameter."""
        fractions = self._clip_column(outcomes, -1) / max(parameters[0], MIN_DIVISOR)
        return np.zeros(len(fractions), np.int64), fractions

    def _clip_column(self, outcomes: Float64Array, index: int) -> Float64Array:
        feature = self._get_numeric_column(index)
        clipped: Float64Array = np.clip(outcomes[index], feature.low, feature.high)
        return clipped


class BinaryLikelihood(Likelihood, frozen=True):
    """Logistic regression with two classes."""

    tag: ClassVar[str] = "binary_likelihood"

    def differentiate(self, rows: ScoredRows, parameters: Float64Array) -> RowDerivatives:
        attenuation = _compute_attenuation(rows)
        probabilities = _look_up_logistic(rows.scores[0] * attenuation)
        envelope_norms = np.maximum(probabilities, 1 - probabilities) * rows.norms
        weights = _compute_clip_factors(envelope_norms, rows.radius)

        def generate_hessian_factors() -> Iterator[RowVectors]:
            yield RowVectors(np.sqrt(weights * attenuation * probabilities * (1 - probabilities))[None])

        residuals = weights * (rows.outcomes[-1] - probabilities)
        return RowDerivatives(RowVectors(residuals[None]), envelope_norms, generate_hessian_factors)


class MultinomialLikelihood(Likelihood, frozen=True):
    """Logistic regression with a score for each of three or more classes.

    A row of class y has the residuals Σₖ pₖ·min(fₖ, f_y)·(e_y − eₖ), where fₖ would clip a row of class k. These
    weights are symmetric in y and k, so the residuals still have mean zero.
    """

    tag: ClassVar[str] = "multinomial_likelihood"

    @property
    def score_count(self) -> int:
        return self.examples.class_count

    def differentiate(self, rows: ScoredRows, parameters: Float64Array) -> RowDerivatives:
        attenuation = _compute_attenuation(rows)
        probabilities = compute_probabilities(rows.scores * attenuation)
        complements = probabilities.sum(axis=0) - probabilities
        if rows.norm == 1:
            residual_norms = 2 * complements
        else:
            residual_norms = np.sqrt(
                complements**2 + (compute_norm_powers(probabilities, 2) - probabilities**2)
            )
        class_norms = residual_norms * (rows.norms / PROBABILITY_SCALE)
        factors = _compute_clip_factors(class_norms, rows.radius)
        is_label = rows.outcomes[-1] == np.arange(self.score_count)[:, None]
        terms = np.rint(probabilities * np.minimum(factors, (factors * is_label).max(axis=0))) * ~is_label
        residuals = (is_label * terms.sum(axis=0) - terms) / PROBABILITY_SCALE

        def generate_hessian_factors() -> Iterator[RowVectors]:
            identity = np.eye(self.score_count)[:, :, None]
            for first, second in itertools.combinations(range(self.score_count), 2):
                weights = np.minimum(factors[first], factors[second]) * attenuation
                roots = np.sqrt(probabilities[first] * probabilities[second] * weights) / PROBABILITY_SCALE
                yield RowVectors((identity[first] - identity[second]) * roots)

        return RowDerivatives(RowVectors(residuals), class_norms.max(axis=0), generate_hessian_factors)


class OrdinalLikelihood(Likelihood, frozen=True):
    """Proportional odds. A class between the thresholds b < a has the probability F(a − η) − F(b − η).

    Its logarithm is log F(a − η) + log(1 − F(b − η)) + log(1 − e^(b − a)), and each of the three adds one outer product
    to the Hessian. The envelope of the nuisance score is the first number of `ScoredRows.envelope`.

    Parameters: a matrix with a column for each class. Its rows are a, b, 1 / (e^(a − b) − 1), the derivatives of a with
    respect to the nuisance parameters, and those of b.
    """

    tag: ClassVar[str] = "ordinal_likelihood"

    @property
    def nuisance_count(self) -> int:
        return self.examples.class_count - 1

    @property
    def parameter_count(self) -> int:
        return (3 + 2 * self.nuisance_count) * self.examples.class_count

    def differentiate(self, rows: ScoredRows, parameters: Float64Array) -> RowDerivatives:
        by_class = parameters.reshape(-1, self.examples.class_count)
        by_row = by_class[:, rows.outcomes[-1].astype(np.intp)]
        upper_derivatives, lower_derivatives = np.split(by_row[3:], 2)
        attenuation = _compute_attenuation(rows)
        upper, lower = _look_up_logistic((by_row[:2] - rows.scores) * attenuation)
        gap_terms = np.where(by_row[2] > 0, np.maximum((by_row[2] + 0.5) / attenuation - 0.5, 0), 0)

        extremes = np.array([[by_class[0].min()], [by_class[1].max()]])
        below_first, below_last = _look_up_logistic((extremes - rows.scores) * attenuation)
        max_residuals = np.maximum(1 - below_first, below_last)
        envelope_norms = _combine_norms(max_residuals * rows.norms, rows.envelope[0], rows.norm)
        weights = _compute_clip_factors(envelope_norms, rows.radius)
        nuisance = (1 - upper + gap_terms) * upper_derivatives - (lower + gap_terms) * lower_derivatives

        def generate_hessian_factors() -> Iterator[RowVectors]:
            for cumulative, derivatives in ((upper, upper_derivatives), (lower, lower_derivatives)):
                roots = np.sqrt(weights * attenuation * cumulative * (1 - cumulative))
                yield RowVectors(-roots[None], roots * derivatives)
            roots = np.sqrt(weights * attenuation * gap_terms * (1 + gap_terms))
            yield RowVectors(np.zeros_like(rows.scores), roots * (upper_derivatives - lower_derivatives))

        score = RowVectors((weights * (upper + lower - 1))[None], weights * nuisance)
        return RowDerivatives(score, envelope_norms, generate_hessian_factors)


class CoxLikelihood(Likelihood, frozen=True):
    """Proportional hazards, with a baseline hazard that is constant in each of `interval_count` intervals.

    The partial likelihood couples rows, but given the baseline, a row's score is z times its martingale residual.
    Follow-up ends where the row's cumulative hazard reaches the clipping radius. That is a stopping time, so the
    residual keeps mean zero. Time is scaled to the unit interval, and follow-up also ends at its upper bound.

    The Hessian's nuisance block is diagonal. One outer product gives the other blocks, and that diagonal as row sums.

    Parameters: the scale of the nuisance score, the inner ends of the intervals, then each stratum's hazards.
    """

    tag: ClassVar[str] = "cox_likelihood"

    interval_count: int

    @property
    def nuisance_count(self) -> int:
        return self.interval_count

    @property
    def stratum_count(self) -> int:
        _, *strata = self.examples.auxiliary
        return 1 if not strata or isinstance(strata[0], NumericFeature) else strata[0].group_count - 1

    @property
    def parameter_count(self) -> int:
        return (1 + self.stratum_count) * self.interval_count

    @property
    def summary_size(self) -> int:
        return 2 * self.stratum_count * self.interval_count

    def get_strata(self, outcomes: Float64Array) -> Int64Array:
        return outcomes[1].astype(np.int64) if self.stratum_count > 1 else super().get_strata(outcomes)

    def differentiate(self, rows: ScoredRows, parameters: Float64Array) -> RowDerivatives:
        scale = abs(parameters[0])
        knots, times, intervals, events = self._locate_times(rows.outcomes, parameters)
        hazards = np.abs(parameters[self.interval_count :]).reshape(self.stratum_count, -1)
        last_interval = np.searchsorted(knots, 1.0)  # Later intervals are empty.
        starts = np.append(0, knots)[: last_interval + 1, None]
        ends = np.append(knots, 1)[: last_interval + 1, None]
        exposures = np.maximum(np.minimum(times, ends) - starts, 0)
        increments = exposures * hazards.T[: last_interval + 1, self.get_strata(rows.outcomes)]
        cumulative = np.add.accumulate(increments) * look_up_exponentials(rows.scores[0])
        if rows.imputation_variances is not None:
            cumulative = _average_over_frailty(cumulative, rows.imputation_variances)

        norms = _combine_norms(rows.norms, scale, rows.norm)
        envelope_norms = max(rows.envelope[0], 1) * norms
        weights = _compute_clip_factors(envelope_norms, rows.radius)
        limits = rows.radius / (weights * norms)
        events = events * (cumulative[-1] <= limits)
        cumulative = np.minimum(cumulative, limits)
        expected = np.zeros((self.interval_count, len(times)))
        expected[: last_interval + 1] = np.maximum(np.diff(cumulative, axis=0, prepend=0), 0)
        observed = (intervals == np.arange(self.interval_count)[:, None]) * events

        def generate_hessian_factors() -> Iterator[RowVectors]:
            roots = np.sqrt(weights * cumulative[-1])
            yield RowVectors(
                roots[None], expected * (scale * roots / np.maximum(cumulative[-1], MIN_DIVISOR))
            )

        residuals = weights * (events - cumulative[-1])
        score = RowVectors(residuals[None], (observed - expected) * (weights * scale))
        return RowDerivatives(score, envelope_norms, generate_hessian_factors)

    def summarize_outcomes(
        self, outcomes: Float64Array, parameters: Float64Array
    ) -> tuple[Int64Array, Float64Array]:
        """Count each row by stratum, event and interval. All rows count in one stratum unless the scale is positive."""
        _, times, intervals, events = self._locate_times(outcomes, parameters)
        strata = self.get_strata(outcomes) * (parameters[0] > 0)
        return (2 * strata + events.astype(np.int64)) * self.interval_count + intervals, np.ones(len(times))

    def _locate_times(
        self, outcomes: Float64Array, parameters: Float64Array
    ) -> tuple[Float64Array, Float64Array, Int64Array, Float64Array]:
        """Return the knots, and each row's time, interval and event indicator. An interval includes its end."""
        knots = np.sort(np.clip(parameters[1 : self.interval_count], 0, 1))
        time_column = self._get_numeric_column(0)
        times = scale_to_unit_interval(outcomes[0], time_column)
        events = outcomes[-1] * (outcomes[0] <= time_column.high)
        return knots, times, np.searchsorted(knots, times).astype(np.int64), events


def look_up_exponentials(exponents: Float64Array) -> Float64Array:
    """Return e^x to four significant digits, with the finite `exponents` x clipped to ±30."""
    positions = exponents * _EXP_RESOLUTION + (_MAX_EXPONENT * _EXP_RESOLUTION + 0.5)
    return _EXP_TABLE.take(np.clip(positions, 0, len(_EXP_TABLE) - 1, out=positions).astype(np.intp))


def compute_probabilities(scores: Float64Array) -> Float64Array:
    """Return the softmax of `scores`, as integers that sum to at most PROBABILITY_SCALE.

    A single row of scores is the logit of the second of two classes.
    """
    if len(scores) == 1:
        scores = np.vstack([np.zeros_like(scores), scores])
    differences = np.maximum(scores - scores.max(axis=0), -_MAX_EXPONENT)
    exponentials = np.rint(look_up_exponentials(differences) * 2.0**30)
    probabilities: Float64Array = np.floor(exponentials * PROBABILITY_SCALE / exponentials.sum(axis=0))
    return probabilities


def compute_vector_norms(vectors: RowVectors, row_norms: Float64Array, norm: Norm) -> Float64Array:
    """Return the `norm` of each of `vectors`, given that of each design row."""

    def compute_column_norms(values: Float64Array) -> Float64Array:
        if norm == 1 or len(values) == 1:
            return add_rows(np.abs(values))
        return np.sqrt(add_rows(values * values))

    norms = compute_column_norms(vectors.residuals) * row_norms
    if vectors.nuisance is None:
        return norms
    return _combine_norms(norms, compute_column_norms(vectors.nuisance), norm)


def _combine_norms(first: Float64Array, second: Float64Array | float, norm: Norm) -> Float64Array:
    """Return the norm of a concatenation, given the norms of its two parts."""
    return first + second if norm == 1 else np.sqrt(first * first + second * second)


def _compute_clip_factors(norms: Float64Array, radius: float) -> Float64Array:
    return radius / np.maximum(norms, radius)


def _look_up_logistic(logits: Float64Array) -> Float64Array:
    odds = look_up_exponentials(logits)
    return odds / (1 + odds)


def _compute_attenuation(rows: ScoredRows) -> Float64Array | float:
    """Return the factor on each logit that averages the probabilities over the error of imputation."""
    if rows.imputation_variances is None:
        return 1.0
    return 1 / np.sqrt(1 + LOGISTIC_ATTENUATION * rows.imputation_variances)


def _average_over_frailty(cumulative_hazards: Float64Array, variances: Float64Array) -> Float64Array:
    """Return the cumulative hazards of rows whose log-hazard has an unknown error of the given `variances`.

    Under a gamma frailty with mean m and relative variance θ, H becomes log(1 + θ·m·H) / θ. The logarithm is the
    difference of a 16th root and its reciprocal, because square roots are correctly rounded.
    """
    frailty_variances = np.maximum(variances * (1 + variances / 4), 1e-6)
    roots = 1 + cumulative_hazards * (frailty_variances * look_up_exponentials(variances / 2))
    for _ in range(4):
        roots = np.sqrt(roots)
    return np.where(variances > 0, 8 * (roots - 1 / roots) / frailty_variances, cumulative_hazards)


def _clip_residuals(
    rows: ScoredRows,
    residuals: Float64Array,
    envelopes: Float64Array | float,
    curvatures: Float64Array | float,
) -> RowDerivatives:
    """Weight each row for its envelope, and clip what remains beyond the radius."""
    envelope_norms = envelopes * rows.norms
    weights = _compute_clip_factors(envelope_norms, rows.radius)
    weighted = weights * residuals
    limits = rows.radius / rows.norms
    clipped = np.minimum(np.maximum(weighted, -limits), limits)

    def generate_hessian_factors() -> Iterator[RowVectors]:
        yield RowVectors(np.sqrt(weights * curvatures * (clipped == weighted))[None])

    return RowDerivatives(RowVectors(clipped[None]), envelope_norms, generate_hessian_factors)
