"""Histograms and moments of a released model's predictions, from which held-out metrics are estimated.

Claim: for any cells and parameters, a row adds an integer vector with an L1 norm of at most `MAX_CONTRIBUTION` to each
histogram. That vector depends on no other row: every operation on floats is elementwise, and is either a table lookup
or correctly rounded. Only integers are summed, and a batch's sums stay below 2^53.
"""

import functools
import math
from typing import ClassVar, Literal

import numpy as np

from veilsum.aggregates.base import BaseAggregate
from veilsum.aggregates.features import LabeledExamples, clip_finite, to_class_indices
from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.likelihoods import PROBABILITY_SCALE, compute_probabilities, look_up_exponentials
from veilsum.aggregates.row_batches import RowBatch, RowQuery
from veilsum.aggregates.terms import TermLayout, compute_linear_scores
from veilsum.errors import ProtocolError
from veilsum.plan import MAX_CONTRIBUTION, Dataset, EvaluationContext, Float64Array, Int64Array
from veilsum.sql.expressions import Expr

BASIS_SCALE = 2.0**14  # the three integers of a Bernstein basis sum to this

# Parameters and scores are clipped to this magnitude, and divisors raised to this minimum, so that nothing overflows.
MAX_PARAMETER = 1e100
MIN_LIMIT = 1e-50

# The most that a row adds to the error, the squared error and the prediction in a `RateHistogram`.
RATE_WEIGHTS = tuple(MAX_CONTRIBUTION * percent // 100 for percent in (55, 15, 30))

_LOG_RESOLUTION = 2**14
_LOG_TABLE = np.log((np.arange(_LOG_RESOLUTION) + 0.5) / _LOG_RESOLUTION)

type Family = Literal["logistic", "linear", "poisson", "ordinal", "cox"]


class ScoredAggregate(BaseAggregate, frozen=True):
    """`histogram_count` sums over the predictions of a model of `family`. Its sensitivities bound one row.

    The parameters start with the model: the predictor of `compute_linear_scores`, the lower and upper bound of a
    numeric target, and those of an exposure.
    """

    examples: LabeledExamples
    family: Family

    @property
    def histogram_count(self) -> int:
        return 1

    @property
    def score_count(self) -> int:
        return self.examples.score_count if self.family == "logistic" else 1

    @property
    def model_size(self) -> int:
        """The number of parameters that describe the model."""
        return self._layout.get_predictor_size(self.score_count) + 4

    @property
    def l1_sensitivity(self) -> int:
        return self.histogram_count * MAX_CONTRIBUTION

    @property
    def l2_sensitivity_squared(self) -> int:
        return self.histogram_count * MAX_CONTRIBUTION**2

    @property
    def contributions_per_unit(self) -> int:
        bound = self.examples.contribution_bound
        return bound.max_rows if bound else 1

    @property
    def row_condition(self) -> Expr | None:
        return self.examples.row_condition

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        self._query.validate_table(dataset.as_table())

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        if parameters.shape != (self.parameter_count,):
            raise ProtocolError(
                f"A step's parameters have the shape {parameters.shape}; expected {self.parameter_count}. Check "
                "that all parties have the same study file."
            )
        query = self._query
        batches = context.get_cached(query, lambda: query.open_batches(dataset.as_table()))
        return batches.sum_batches(functools.partial(self.sum_batch, parameters), self.output_size)

    def sum_batch(self, parameters: Float64Array, batch: RowBatch) -> Float64Array:
        """Return the integer sums of the rows of `batch` that have a target and every auxiliary value."""
        examples = self.examples
        is_example = np.ones(batch.values.shape[1], bool)
        outcomes = batch.values[len(examples.features) :]
        for feature, row in zip((*examples.auxiliary, examples.target), outcomes, strict=True):
            null_index = feature.group_count - 1 if isinstance(feature, Grouping) else 1
            is_example &= to_class_indices(row, feature) < null_index
        values = batch.values[:, is_example]
        model, extra_parameters = np.split(
            clip_finite(parameters, -MAX_PARAMETER, MAX_PARAMETER), [self.model_size]
        )
        scores = np.clip(
            compute_linear_scores(self._layout, values, model[:-4]), -MAX_PARAMETER, MAX_PARAMETER
        )
        return self._sum_rows(scores, values[len(examples.features) :], model[-4:], extra_parameters)

    def _sum_rows(
        self, scores: Float64Array, outcomes: Float64Array, bounds: Float64Array, parameters: Float64Array
    ) -> Float64Array:
        """Return the sums. `outcomes` has a row for each auxiliary column, then one for the target."""
        raise NotImplementedError

    @property
    def _layout(self) -> TermLayout:
        return TermLayout(self.examples.features, self.examples.products)

    @property
    def _query(self) -> RowQuery:
        examples = self.examples
        return RowQuery(examples.inputs, examples.row_condition, examples.contribution_bound)

    def _predict_numbers(
        self, scores: Float64Array, outcomes: Float64Array, bounds: Float64Array
    ) -> Float64Array:
        """Return the numeric target and its prediction, both clipped to the target's bounds."""
        predictions = scores[0]
        if self.family == "poisson":
            exposures = np.clip(outcomes[0], *bounds[2:]) if self.examples.auxiliary else 1
            predictions = look_up_exponentials(predictions) * exposures
        clipped: Float64Array = np.clip(np.stack([outcomes[-1], predictions]), *bounds[:2])
        return clipped


class ScoreHistogram(ScoredAggregate, frozen=True):
    """The rows by outcome and bin of their score, shaped (histograms, outcomes, bins, 2).

    A row's weight is divided between the two cells of its bin in proportion to its score's distances from the edges,
    so the cells give each bin's count and mean score. A score beyond the outer edges is clipped to them.

    | family | score | outcomes |
    |---|---|---|
    | logistic | the log-odds of each scored class, in a histogram of its own | another class, that class |
    | ordinal | the linear predictor | the classes |
    | cox | the linear predictor plus an offset for the stratum | censored and event, for each bin of time |
    | poisson | the linear predictor | one |

    The parameters end with a number that is positive to divide the weights, and otherwise keeps them in the first cell,
    then the `bin_count` + 1 edges of each histogram. For Cox, the offsets and the inner edges of time follow.
    """

    tag: ClassVar[str] = "score_histogram"

    bin_count: int
    time_bin_count: int = 1

    @property
    def histogram_count(self) -> int:
        return self.score_count

    @property
    def outcome_count(self) -> int:
        counts = {"logistic": 2, "ordinal": self.examples.class_count, "cox": 2 * self.time_bin_count}
        return counts.get(self.family, 1)

    @property
    def stratum_count(self) -> int:
        strata = [feature for feature in self.examples.auxiliary if isinstance(feature, Grouping)]
        return strata[0].group_count - 1 if strata else 1

    @property
    def output_size(self) -> int:
        return self.histogram_count * self.outcome_count * self.bin_count * 2

    @property
    def parameter_count(self) -> int:
        cox_count = self.stratum_count + self.time_bin_count - 1 if self.family == "cox" else 0
        return self.model_size + 1 + self.histogram_count * (self.bin_count + 1) + cox_count

    def _sum_rows(
        self, scores: Float64Array, outcomes: Float64Array, bounds: Float64Array, parameters: Float64Array
    ) -> Float64Array:
        edges, cox_parameters = np.split(parameters[1:], [self.histogram_count * (self.bin_count + 1)])
        labels = to_class_indices(outcomes[-1], self.examples.target)
        outcome_indices = labels[None]
        if self.family == "cox":
            offsets, time_edges = np.split(cox_parameters, [self.stratum_count])
            strata = to_class_indices(outcomes[1], self.examples.auxiliary[1]) if len(outcomes) > 2 else 0
            scores = scores + offsets[strata]
            # A row that is censored at an edge has survived the events at that edge.
            censoring_bins, event_bins = (
                np.searchsorted(np.sort(time_edges), outcomes[0], side) for side in ("right", "left")
            )
            outcome_indices = np.where(labels, 2 * event_bins + 1, 2 * censoring_bins)[None]
        elif self.score_count > 1:
            scores = _compute_class_logits(scores)
            outcome_indices = (labels == np.arange(self.score_count)[:, None]).astype(np.int64)
        sums = []
        for row_edges, row_scores, row_outcomes in zip(
            edges.reshape(self.histogram_count, -1), scores, outcome_indices, strict=True
        ):
            bins, positions = _locate_scores(row_edges, row_scores)
            indices = row_outcomes * self.bin_count + bins
            weights = np.full(len(bins), float(MAX_CONTRIBUTION))
            size = self.outcome_count * self.bin_count
            sums.append(
                _sum_by_index(indices, size, *_divide_weights(weights, positions * (parameters[0] > 0)))
            )
        return np.concatenate(sums)


class RateHistogram(ScoredAggregate, frozen=True):
    """For a Poisson model, four sums in each bin of the score: the error, its square, and the prediction in two cells.

    The prediction is divided by a limit. If it then exceeds 1, it and the error are scaled down together. The error is
    divided by its own limit and clipped to ±1. Each part is multiplied by its `RATE_WEIGHTS`, and the prediction is
    divided between its cells as in `ScoreHistogram`.

    The parameters end with the error's limit, the prediction's limit and the `bin_count` + 1 edges.
    """

    tag: ClassVar[str] = "rate_histogram"

    bin_count: int

    @property
    def output_size(self) -> int:
        return 4 * self.bin_count

    @property
    def parameter_count(self) -> int:
        return self.model_size + 2 + self.bin_count + 1

    @property
    def l2_sensitivity_squared(self) -> int:
        return sum(weight**2 for weight in RATE_WEIGHTS)

    def _sum_rows(
        self, scores: Float64Array, outcomes: Float64Array, bounds: Float64Array, parameters: Float64Array
    ) -> Float64Array:
        error_limit, prediction_limit = np.maximum(parameters[:2], MIN_LIMIT)
        targets, predictions = self._predict_numbers(scores, outcomes, bounds)
        scales = prediction_limit / np.maximum(predictions, prediction_limit)
        errors = np.clip((targets - predictions) * scales / error_limit, -1, 1)
        parts = np.stack([errors, errors * errors, np.clip(predictions / prediction_limit, 0, 1)])
        error_steps, square_steps, prediction_steps = np.rint(parts * np.array(RATE_WEIGHTS)[:, None])
        bins, positions = _locate_scores(parameters[2:], scores[0])
        return _sum_by_index(
            bins, self.bin_count, error_steps, square_steps, *_divide_weights(prediction_steps, positions)
        )


class ErrorHistograms(ScoredAggregate, frozen=True):
    """For a numeric target, a histogram of the absolute error and one of the target's distance from a center.

    The parameters end with the center and the `bin_count` − 1 inner edges.
    """

    tag: ClassVar[str] = "error_histograms"

    bin_count: int

    @property
    def histogram_count(self) -> int:
        return 2

    @property
    def output_size(self) -> int:
        return 2 * self.bin_count

    @property
    def parameter_count(self) -> int:
        return self.model_size + self.bin_count

    def _sum_rows(
        self, scores: Float64Array, outcomes: Float64Array, bounds: Float64Array, parameters: Float64Array
    ) -> Float64Array:
        targets, predictions = self._predict_numbers(scores, outcomes, bounds)
        distances = np.abs([targets - predictions, targets - parameters[0]])
        indices = np.searchsorted(np.sort(parameters[1:]), distances) + np.array([[0], [self.bin_count]])
        return np.bincount(indices.ravel(), minlength=self.output_size) * float(MAX_CONTRIBUTION)


class JointMoments(ScoredAggregate, frozen=True):
    """The joint moments of a and b in [0, 1]: the nine products of ((1 − a)², 2a(1 − a), a²) with the same of b.

    For a classifier, a is whether the most probable class is correct, and b is (1 + a − its probability) / 2. For a
    numeric target, a and b come from the error and the target's distance from a center: each is divided by a limit,
    clipped to ±1, and then squared, mapped linearly to [0, 1] or made positive.

    The parameters end with the center, the two limits, and a number whose sign, from 1 to −1, chooses among those.
    """

    tag: ClassVar[str] = "joint_moments"

    @property
    def output_size(self) -> int:
        return 9

    @property
    def parameter_count(self) -> int:
        return self.model_size + 4

    def _sum_rows(
        self, scores: Float64Array, outcomes: Float64Array, bounds: Float64Array, parameters: Float64Array
    ) -> Float64Array:
        if self.family == "logistic":
            a = (to_class_indices(outcomes[-1], self.examples.target) == scores.argmax(axis=0)) * 1.0
            b = (1 + a - compute_probabilities(scores).max(axis=0) / PROBABILITY_SCALE) / 2
        else:
            targets, predictions = self._predict_numbers(scores, outcomes, bounds)
            distances = np.stack([targets - predictions, targets - parameters[0]])
            errors = np.clip(distances / np.maximum(parameters[1:3, None], MIN_LIMIT), -1, 1)
            variants = np.abs(errors), (1 + errors) / 2, errors * errors
            a, b = variants[int(np.sign(parameters[3])) + 1]
        sums: Float64Array = (_compute_bernstein_basis(a) @ _compute_bernstein_basis(b).T).ravel()
        return sums


def _compute_class_logits(scores: Float64Array) -> Float64Array:
    """Return the log-odds of each class against the rest. A library's logarithm may round by an element's position."""
    probabilities = compute_probabilities(scores)
    mantissas, exponents = np.frexp((probabilities + 0.5) / (probabilities.sum(axis=0) - probabilities + 0.5))
    logits: Float64Array = _LOG_TABLE[(mantissas * _LOG_RESOLUTION).astype(np.intp)] + exponents * math.log(2)
    return logits


def _locate_scores(edges: Float64Array, scores: Float64Array) -> tuple[Int64Array, Float64Array]:
    """Return each score's bin, which includes its upper edge, and its position in it from 0 to 1."""
    edges = np.sort(edges)
    bins = np.searchsorted(edges[1:-1], scores)
    return bins, np.clip((scores - edges[bins]) / np.maximum(np.diff(edges), MIN_LIMIT)[bins], 0, 1)


def _divide_weights(weights: Float64Array, positions: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return two non-negative integers that sum to each of the integer `weights`, for the lower and the upper edge."""
    upper_weights = np.rint(weights * positions)
    return weights - upper_weights, upper_weights


def _sum_by_index(indices: Int64Array, size: int, *weights: Float64Array) -> Float64Array:
    """Return, for each index below `size`, the sum of each of `weights`, in C order."""
    return np.column_stack([np.bincount(indices, row, size) for row in weights]).ravel().astype(np.float64)


def _compute_bernstein_basis(x: Float64Array) -> Float64Array:
    """Return ((1 − x)², 2x(1 − x), x²) as non-negative integers, by cutting BASIS_SCALE at two sorted points."""
    cuts = np.rint(np.stack([(1 - x) ** 2, 1 - x * x]) * BASIS_SCALE)
    low, high = np.sort(np.clip(cuts, 0, BASIS_SCALE), 0)
    return np.stack([low, high - low, BASIS_SCALE - high])
