"""The one aggregate from which every regression model is fitted, and the statistics that its steps can measure.

Which statistic is most useful depends on the row count, which is private. So a parameter of each step selects one, and
all have the same bound. `aggregates.terms` defines the terms t. A `Transform` maps them to the design row
z = matrix · (1, (t − center) × scale), and `aggregates.likelihoods` gives the derivatives at z.

Claim: for any cells and parameters, each row adds an integer vector whose `norm` is at most MAX_ROW_SUM, and which
depends only on that row and the parameters. Under SCORE_PRODUCTS, a privacy unit adds `max_rows` times one such
vector, which depends only on its own rows. Rows are scaled in floating point to inside the bound, and rounded. The
bound is then checked on the integers, and a row that fails the check adds nothing, so privacy depends on that alone.

A floating-point sum depends on its order, which BLAS chooses by a row's position, and a coordinator could magnify
the difference by cancellation. So BLAS only ever sums integers, stored in floats and with totals below 2^53. Every
other operation is a table lookup, or +, −, ×, ÷ or √ on single elements, which IEEE 754 rounds correctly.
"""

import enum
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from veilsum.aggregates.base import BaseAggregate
from veilsum.aggregates.features import (
    MAX_FACTOR,
    Feature,
    LabeledExamples,
    NumericFeature,
    clip_finite,
    compute_norm_powers,
    compute_norms,
    round_in_place,
    scale_to_unit_interval,
    to_group_indices,
)
from veilsum.aggregates.likelihoods import (
    MIN_DIVISOR,
    Likelihood,
    Norm,
    RowDerivatives,
    RowVectors,
    ScoredRows,
    compute_vector_norms,
)
from veilsum.aggregates.row_batches import RowBatch, RowBatches, RowQuery
from veilsum.aggregates.terms import TermLayout, encode_base_terms
from veilsum.errors import ProtocolError
from veilsum.plan import Dataset, EvaluationContext, Float64Array, Int64Array
from veilsum.sql.expressions import Expr

DESIGN_SCALE = 2.0**10  # the fixed-point scale of z
MATRIX_SCALE = 2.0**14  # the fixed-point scale of the transform's matrix
WEIGHT_SCALE = 2.0**16  # the fixed-point scale of a model weight
VARIANCE_SCALE = 2.0**10  # the fixed-point scale of an imputation variance
MAX_FACTOR_NORM = 7000  # of the vector v in an outer product v·vᵀ
MAX_ROW_SUM = 5 * MAX_FACTOR_NORM**2  # below plan.MAX_CONTRIBUTION
CLIP_MARGIN = 1 - 2.0**-30  # scales a row to just inside its bound
MAX_PARAMETER = 1e12  # Parameters are clipped to this magnitude, so that nothing overflows.

MAX_MATRIX_WIDTH = 1400  # A longer score has no Hessian and no outer products.
MAX_HESSIAN_CLASSES = 10
# The inner edges of the histograms of SCORE_NORMS, as multiples of the radius.
NORM_EDGES = 2 ** (np.arange(-20, 15) / 2)
_UNCLIPPED_RADIUS = 1e200


class Statistic(enum.IntEnum):
    """What a step sums. An outer product is the upper triangle of v·vᵀ; see `RegressionStep.element_weights`.

    Attributes:
        MARGINALS: A block for each of `marginal_features`, then the class counts. A category adds `feature_scale` to
            its element. A number t has three elements. With u = (t − center) / half_width, the first two are the point
            (2u, 1 − u²) / (1 + u²) on a circle of radius `feature_scale`, which measures location and spread together.
            A null adds `feature_scale` to the third instead.
        OUTCOMES: The likelihood's summary of the outcome.
        GRAM: The outer product of z, clipped so that ‖z‖² is at most `limit`.
        COMPLETE_GRAM: The same, for the rows with no null feature.
        GRADIENT: The score, clipped to `radius`.
        SCORE_NORMS: Three histograms of the radius that would leave a row unclipped: for residuals inside the
            envelope, above it and below it. A row counts as the norm of its score divided by that radius.
        HESSIAN: The Hessian of the loss whose gradient is GRADIENT, clipped so that its trace is at most `limit`.
        SCORE_PRODUCTS: The outer product of a privacy unit's sum of GRADIENT, clipped to `limit` times the radius.
    """

    MARGINALS = 0
    OUTCOMES = 1
    GRAM = 2
    COMPLETE_GRAM = 3
    GRADIENT = 4
    SCORE_NORMS = 5
    HESSIAN = 6
    SCORE_PRODUCTS = 7


class Transform(NamedTuple):
    """The map from features, with numbers scaled to the unit interval, to the design row.

    Attributes:
        imputation: As for `encode_base_terms`.
        shifts: For each product, the amounts to subtract from its two factors.
        centers: Of each term.
        scales: Of each term.
        matrix: Square, with a row for each element of z.
    """

    imputation: Float64Array
    shifts: Float64Array
    centers: Float64Array
    scales: Float64Array
    matrix: Float64Array


class StepParameters(NamedTuple):
    """The parameters of a step. One that its statistic does not read can be left empty.

    Attributes:
        statistic: The `Statistic` to sum.
        radius: The clipping radius of a score.
        limit: The clipping bound of an outer product.
        envelope: As in `ScoredRows`.
        windows: A center for each of `marginal_features`, then a half-width for each.
        weights: The model's weights on z, with a row for each score.
        imputation_variances: For each feature, the variance that imputing it leaves in the linear predictor.
        likelihood: The likelihood's own parameters.
        transform: The fields of a `Transform`, flattened.
    """

    statistic: ArrayLike
    radius: ArrayLike = ()
    limit: ArrayLike = ()
    envelope: ArrayLike = ()
    windows: ArrayLike = ()
    weights: ArrayLike = ()
    imputation_variances: ArrayLike = ()
    likelihood: ArrayLike = ()
    transform: ArrayLike = ()


class _Settings(NamedTuple):
    """`StepParameters` with valid values."""

    statistic: Statistic
    radius: float
    limit: float
    envelope: tuple[float, float]
    windows: Float64Array
    weights: Float64Array  # integers
    imputation_variances: Float64Array  # integers
    likelihood: Float64Array


class DesignRows(NamedTuple):
    """A batch of examples after a `Transform`."""

    z: NDArray[np.float32]  # integers within ±MAX_FACTOR
    norm_powers: Float64Array  # from `compute_norm_powers`
    outcomes: Float64Array  # the auxiliary columns and the target
    is_null: NDArray[np.bool_] | None  # by feature; None if no feature is null
    unit_starts: Int64Array | None


class RegressionStep(BaseAggregate, frozen=True):
    """A sum of contributions whose `norm` is at most MAX_ROW_SUM. The other norm's bound follows from that."""

    tag: ClassVar[str] = "regression_step"

    likelihood: Likelihood
    norm: Norm

    @property
    def examples(self) -> LabeledExamples:
        return self.likelihood.examples

    @property
    def layout(self) -> TermLayout:
        return TermLayout(self.examples.features, self.examples.products)

    @property
    def design_width(self) -> int:
        """The length of z, including the intercept."""
        return self.layout.term_count + 1

    @property
    def gradient_size(self) -> int:
        likelihood = self.likelihood
        return (
            likelihood.score_count * self.design_width + likelihood.stratum_count * likelihood.nuisance_count
        )

    @property
    def has_hessian(self) -> bool:
        """Whether HESSIAN and SCORE_PRODUCTS are available. If not, they sum to zero."""
        return self.gradient_size <= MAX_MATRIX_WIDTH and self.likelihood.score_count <= MAX_HESSIAN_CLASSES

    @property
    def element_weights(self) -> tuple[int, int]:
        """The weights of a diagonal and of an off-diagonal element of an outer product.

        An off-diagonal product occurs twice in the full matrix, whose norm is ‖v‖², so it may have twice the weight in
        L1 and 7/5 < √2 times the weight in L2.
        """
        return (5, 10) if self.norm == 1 else (5, 7)

    @property
    def marginal_features(self) -> tuple[Feature, ...]:
        """The features, and then the auxiliary columns and the target if the target is numeric."""
        examples = self.examples
        if isinstance(examples.target, NumericFeature):
            return (*examples.features, *examples.auxiliary, examples.target)
        return examples.features

    @property
    def marginal_sizes(self) -> list[int]:
        """The size of each block of MARGINALS."""
        sizes = [3 if isinstance(f, NumericFeature) else f.group_count for f in self.marginal_features]
        return [*sizes, self.examples.class_count]

    @property
    def marginal_scales(self) -> tuple[int, int]:
        """What a row adds to a feature's block of MARGINALS, in L2, and to its class's element.

        The class's share grows with the feature count, because each feature's sums are divided by the class counts.
        """
        features = self.marginal_features
        class_ratio = math.sqrt((len(features) + 4) / 5)
        if self.norm == 1:
            total = class_ratio + sum(math.sqrt(2) if isinstance(f, NumericFeature) else 1 for f in features)
        else:
            total = math.sqrt(class_ratio**2 + len(features))
        scale = MAX_ROW_SUM * (1 - 2.0**-20) / total
        return math.floor(scale), math.floor(scale * class_ratio)

    @property
    def output_size(self) -> int:
        matrix_width = self.gradient_size if self.has_hessian else self.design_width
        return max(
            sum(self.marginal_sizes),
            self.likelihood.summary_size,
            self.gradient_size,
            3 * (len(NORM_EDGES) + 1),
            math.comb(matrix_width + 1, 2),
        )

    @property
    def parameter_count(self) -> int:
        return sum(self._parameter_sizes)

    @property
    def l1_sensitivity(self) -> int:
        return MAX_ROW_SUM if self.norm == 1 else math.isqrt(self.output_size * MAX_ROW_SUM**2)

    @property
    def l2_sensitivity_squared(self) -> int:
        return MAX_ROW_SUM**2

    @property
    def contributions_per_unit(self) -> int:
        bound = self.examples.contribution_bound
        return bound.max_rows if bound else 1

    @property
    def row_condition(self) -> Expr | None:
        return self.examples.row_condition

    def encode_parameters(self, parameters: StepParameters) -> Float64Array:
        """Return `parameters` as one array, with zeros for those that are empty."""
        parts = [
            np.ravel(part) if np.size(part) else np.zeros(size)
            for part, size in zip(parameters, self._parameter_sizes, strict=True)
        ]
        return np.concatenate(parts, dtype=np.float64)

    def validate_dataset(self, dataset: Dataset, context: EvaluationContext) -> None:
        self._row_query.validate_table(dataset.as_table())

    def compute_sums(
        self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext
    ) -> Int64Array:
        """Return the exact sums. The last result is cached, because steps may repeat a sum to average its noise."""
        if parameters.shape != (self.parameter_count,):
            raise ProtocolError(
                f"A step's parameters (shape {parameters.shape}, expected {self.parameter_count}) do not fit its "
                "plan. Check that all parties have the same study file."
            )
        compute = functools.partial(self._sum_rows, dataset, parameters, context)
        return context.get_cached((self, parameters.tobytes()), compute, slot="regression_sums").copy()

    @property
    def _row_query(self) -> RowQuery:
        return RowQuery(self.examples.inputs, self.examples.where, self.examples.contribution_bound)

    @property
    def _transform_sizes(self) -> list[int]:
        layout = self.layout
        term_count = layout.term_count
        return [
            layout.imputation_size,
            2 * len(layout.products),
            term_count,
            term_count,
            (term_count + 1) ** 2,
        ]

    @property
    def _parameter_sizes(self) -> list[int]:
        """The size of each field of `StepParameters`."""
        return [
            *(1, 1, 1, 2),
            2 * len(self.marginal_features),
            self.likelihood.score_count * self.design_width,
            len(self.examples.features),
            self.likelihood.parameter_count,
            sum(self._transform_sizes),
        ]

    def _sum_rows(self, dataset: Dataset, parameters: Float64Array, context: EvaluationContext) -> Int64Array:
        settings, transform = self._decode_parameters(parameters)
        batches = context.get_cached(self.examples, lambda: self._row_query.open_batches(dataset.as_table()))
        if settings.statistic in (Statistic.MARGINALS, Statistic.OUTCOMES):
            return batches.sum_batches(functools.partial(_sum_raw_batch, self, settings), self.output_size)

        # The last transform's rows are kept, because they cost more than a step. Earlier ones are freed first.
        stored: list[RowBatches[Any]] = context.get_cached(
            (self, transform.tobytes()), list, slot="design_rows"
        )
        if not stored:
            fields = Transform(*np.split(transform, np.cumsum(self._transform_sizes)[:-1]))
            stored.append(batches.map_batches(functools.partial(transform_batch, self, fields)))
        sum_batch = functools.partial(_DESIGN_STATISTICS[settings.statistic], self, settings)
        sums: Int64Array = stored[0].sum_batches(sum_batch, self.output_size)
        return sums

    def _decode_parameters(self, parameters: Float64Array) -> tuple[_Settings, Float64Array]:
        """Return valid settings and a finite flattened transform, for any `parameters` of the right size."""
        finite = clip_finite(parameters, -MAX_PARAMETER, MAX_PARAMETER)
        statistic, radius, limit, envelope, windows, weights, variances, likelihood, transform = np.split(
            finite, np.cumsum(self._parameter_sizes)[:-1]
        )
        settings = _Settings(
            statistic=Statistic(math.floor(statistic[0]) % len(Statistic)),
            radius=max(abs(radius[0]), MIN_DIVISOR),
            limit=max(abs(limit[0]), MIN_DIVISOR),
            envelope=(abs(envelope[0]), abs(envelope[1])),
            windows=windows.reshape(2, -1),
            weights=round_in_place(weights.reshape(-1, self.design_width) * WEIGHT_SCALE),
            imputation_variances=round_in_place(np.abs(variances) * VARIANCE_SCALE),
            likelihood=likelihood,
        )
        return settings, transform


def _select_examples(examples: LabeledExamples, batch: RowBatch) -> RowBatch:
    """Return the rows of `batch` that a model can use. Whether a row is selected depends on that row alone."""
    values = batch.values
    is_selected = np.ones(values.shape[1], np.bool_)
    features = (*examples.features, *examples.auxiliary, examples.target)
    for index in range(0 if examples.drops_incomplete else len(examples.features), len(features)):
        feature = features[index]
        if isinstance(feature, NumericFeature):
            is_selected &= ~np.isnan(values[index])
        else:
            is_selected &= (values[index] >= 0) & (values[index] < feature.group_count - 1)
    if is_selected.all():
        return batch
    if batch.unit_starts is None:
        return RowBatch(values[:, is_selected])
    units = np.searchsorted(batch.unit_starts, np.flatnonzero(is_selected), "right")
    return RowBatch(values[:, is_selected], np.flatnonzero(np.diff(units, prepend=0)))


def _sum_raw_batch(step: RegressionStep, settings: _Settings, batch: RowBatch) -> Float64Array:
    """Return MARGINALS or OUTCOMES."""
    examples = step.examples
    values = _select_examples(examples, batch).values
    if settings.statistic == Statistic.OUTCOMES:
        outcomes = values[len(examples.features) :]
        indices, amounts = step.likelihood.summarize_outcomes(outcomes, settings.likelihood)
        return np.bincount(indices, np.rint(clip_finite(amounts, 0, 1) * MAX_ROW_SUM), minlength=1)

    feature_scale, class_scale = step.marginal_scales
    blocks: list[ArrayLike] = []
    for feature, row, center, half_width in zip(
        step.marginal_features, values, *settings.windows, strict=False
    ):
        if isinstance(feature, NumericFeature):
            offsets = scale_to_unit_interval(row, feature)
            offsets -= center
            offsets *= 1 / max(half_width, MIN_DIVISOR)
            blocks.append(_sum_circle_points(offsets, feature_scale))
        else:
            counts = np.bincount(to_group_indices(row, feature), minlength=feature.group_count)
            blocks.append(counts * float(feature_scale))
    if isinstance(examples.target, NumericFeature):
        class_counts = np.array([values.shape[1]])
    else:
        class_counts = np.bincount(values[-1].astype(np.intp), minlength=examples.class_count)
    return np.concatenate([*blocks, class_counts * float(class_scale)])


def _sum_circle_points(offsets: Float64Array, radius: int) -> list[float]:
    """Return the three elements of a numeric feature in MARGINALS."""
    is_null = np.isnan(offsets)
    null_count = int(np.count_nonzero(is_null))
    u = offsets[~is_null] if null_count else offsets
    diameters = (2 * radius * CLIP_MARGIN) / (1 + u * u)
    x = np.trunc(u * diameters)
    y = np.trunc(diameters - radius * CLIP_MARGIN)
    is_valid = _is_within_bound(x * x + y * y, radius, 2)
    return [x.sum(where=is_valid), y.sum(where=is_valid), null_count * radius]


def _is_within_bound(norm_powers: Float64Array, bound: int, norm: Norm) -> NDArray[np.bool_]:
    """Check norms of integers. A power above 2^53 has been rounded a few times, for which the margin allows."""
    is_within: NDArray[np.bool_] = norm_powers <= bound**norm * (1 - 2.0**-40)
    return is_within


def standardize_terms(
    layout: TermLayout, transform: Transform, values: Float64Array
) -> tuple[Float64Array, NDArray[np.bool_]]:
    """Return the intercept and the standardized terms of the feature `values`, and a mask of the null features."""
    unit_values = [
        scale_to_unit_interval(row, feature) if isinstance(feature, NumericFeature) else row
        for feature, row in zip(layout.features, values, strict=False)
    ]
    base_terms, is_null = encode_base_terms(layout, unit_values, transform.imputation)
    standardized = np.empty((layout.term_count + 1, values.shape[1]))
    standardized[0] = 1
    terms = standardized[1:]
    base_count = len(base_terms)
    np.subtract(base_terms, transform.centers[:base_count, None], out=terms[:base_count])
    for index, (factors, shifts) in enumerate(
        zip(layout.products, transform.shifts.reshape(-1, 2), strict=True), base_count
    ):
        first, second = base_terms[list(factors)] - shifts[:, None]
        terms[index] = first * second - transform.centers[index]
    terms *= transform.scales[:, None]
    return standardized, is_null


def transform_batch(step: RegressionStep, transform: Transform, batch: RowBatch) -> DesignRows:
    """Return the design rows of the examples in `batch`."""
    values, unit_starts = _select_examples(step.examples, batch)
    standardized, is_null = standardize_terms(step.layout, transform, values)
    standardized *= 4 * DESIGN_SCALE
    # Dividing by a power of two is exact, so this is a product of integers.
    matrix = round_in_place(transform.matrix.reshape(len(standardized), -1) * MATRIX_SCALE) / (
        4 * MATRIX_SCALE
    )
    z = round_in_place(matrix @ round_in_place(standardized))
    return DesignRows(
        z=z.astype(np.float32),
        norm_powers=compute_norm_powers(z, step.norm),
        outcomes=values[len(step.examples.features) :].copy(),
        is_null=is_null if is_null.any() else None,
        unit_starts=unit_starts,
    )


def _differentiate_rows(
    step: RegressionStep, settings: _Settings, rows: DesignRows
) -> tuple[Float64Array, Float64Array, RowDerivatives]:
    """Return z in fixed point, its norms in real units, and the derivatives of the likelihood."""
    z = rows.z.astype(np.float64)
    norms = compute_norms(rows.norm_powers, step.norm) / DESIGN_SCALE
    variances = None
    if rows.is_null is not None:
        variances = settings.imputation_variances @ rows.is_null / VARIANCE_SCALE
    scores = (settings.weights / (WEIGHT_SCALE * DESIGN_SCALE)) @ z
    scored = ScoredRows(
        scores, rows.outcomes, norms, variances, step.norm, settings.radius, settings.envelope
    )
    return z, norms, step.likelihood.differentiate(scored, settings.likelihood)


def _quantize_scores(
    step: RegressionStep, settings: _Settings, rows: DesignRows
) -> tuple[Float64Array, RowVectors]:
    """Return z and each row's score as integers. With the nuisance times DESIGN_SCALE, it is within MAX_ROW_SUM."""
    norm = step.norm
    z, _, derivatives = _differentiate_rows(step, settings, rows)
    scale = MAX_ROW_SUM / (settings.radius * DESIGN_SCALE)
    parts = [round_in_place(part * scale) for part in derivatives.score if part is not None]

    def compute_score_norm_powers() -> Float64Array:
        # In either norm, ‖r ⊗ z‖ = ‖r‖·‖z‖.
        powers = compute_norm_powers(parts[0], norm) * rows.norm_powers
        return powers + compute_norm_powers(parts[1], norm) * DESIGN_SCALE**norm if parts[1:] else powers

    powers = compute_score_norm_powers()
    excessive = np.flatnonzero(~_is_within_bound(powers, MAX_ROW_SUM, norm))
    if len(excessive):
        factors = MAX_ROW_SUM * CLIP_MARGIN / compute_norms(powers[excessive], norm)
        for part in parts:
            part[:, excessive] = np.trunc(part[:, excessive] * factors)
        is_valid = _is_within_bound(compute_score_norm_powers(), MAX_ROW_SUM, norm)
        for part in parts:
            part *= is_valid
    return z, RowVectors(parts[0], parts[1] * DESIGN_SCALE if parts[1:] else None)


def expand_vectors(
    likelihood: Likelihood, vectors: RowVectors, z: Float64Array, outcomes: Float64Array
) -> Float64Array:
    """Return `vectors` as the columns of a dense matrix."""
    row_count = z.shape[1]
    dense = (vectors.residuals[:, None] * z).reshape(len(vectors.residuals) * len(z), row_count)
    if vectors.nuisance is None:
        return dense
    in_stratum = likelihood.get_strata(outcomes) == np.arange(likelihood.stratum_count)[:, None]
    return np.concatenate([dense, *(in_stratum[:, None] * vectors.nuisance)])


def _sum_gradients(step: RegressionStep, settings: _Settings, rows: DesignRows) -> Float64Array:
    z, (residuals, nuisance) = _quantize_scores(step, settings, rows)
    sums: Float64Array = (residuals @ z.T).ravel()
    if nuisance is None:
        return sums
    likelihood = step.likelihood
    in_stratum = likelihood.get_strata(rows.outcomes) == np.arange(likelihood.stratum_count)[:, None]
    return np.append(sums, in_stratum @ nuisance.T)


def _sum_score_norms(step: RegressionStep, settings: _Settings, rows: DesignRows) -> Float64Array:
    _, norms, derivatives = _differentiate_rows(step, settings._replace(radius=_UNCLIPPED_RADIUS), rows)
    score_norms = compute_vector_norms(derivatives.score, norms, step.norm)
    needed_radii = np.maximum(np.maximum(score_norms, derivatives.envelope_norms), MIN_DIVISOR)
    is_outside = score_norms > derivatives.envelope_norms * 1.001
    histograms = is_outside * (1 + (derivatives.score.residuals[0] < 0))
    indices = histograms * (len(NORM_EDGES) + 1) + np.searchsorted(NORM_EDGES * settings.radius, needed_radii)
    amounts = np.rint(clip_finite(score_norms / needed_radii, 0, 1) * MAX_ROW_SUM)
    return np.bincount(indices, amounts, minlength=1)


def _sum_gram(step: RegressionStep, settings: _Settings, rows: DesignRows) -> Float64Array:
    z = rows.z.astype(np.float64)
    if settings.statistic == Statistic.COMPLETE_GRAM and rows.is_null is not None:
        z *= ~rows.is_null.any(axis=0)
    norms = compute_norms(rows.norm_powers, step.norm)
    scales = _choose_factor_scales(step, norms, math.sqrt(settings.limit) * DESIGN_SCALE, len(z), 1)
    z *= scales
    return _sum_outer_products(step, [z])


def _sum_hessians(step: RegressionStep, settings: _Settings, rows: DesignRows) -> Float64Array:
    if not step.has_hessian:
        return np.zeros(1)
    z, norms, derivatives = _differentiate_rows(step, settings, rows)
    factors = list(derivatives.generate_hessian_factors())
    traces: Any = sum(compute_vector_norms(factor, norms, step.norm) ** 2 for factor in factors)
    scales = _choose_factor_scales(
        step, np.sqrt(traces), math.sqrt(settings.limit), step.gradient_size, len(factors)
    )
    scaled = (
        RowVectors(residuals * (scales / DESIGN_SCALE), None if nuisance is None else nuisance * scales)
        for residuals, nuisance in factors
    )
    return _sum_outer_products(step, (expand_vectors(step.likelihood, v, z, rows.outcomes) for v in scaled))


def _sum_score_products(step: RegressionStep, settings: _Settings, rows: DesignRows) -> Int64Array:
    if not step.has_hessian or not len(rows.norm_powers):
        return np.zeros(1, np.int64)
    z, scores = _quantize_scores(step, settings, rows)
    totals = expand_vectors(step.likelihood, scores, z, rows.outcomes)
    if rows.unit_starts is not None:
        totals = np.add.reduceat(totals, rows.unit_starts, axis=1)
    # Reduce the totals to integers within ±MAX_FACTOR, whose norms are exact.
    totals *= MAX_FACTOR / (MAX_ROW_SUM * step.contributions_per_unit)
    norms = compute_norms(compute_norm_powers(round_in_place(totals), step.norm), step.norm)
    max_norm = settings.limit * MAX_FACTOR / step.contributions_per_unit
    totals *= _choose_factor_scales(step, norms, max_norm, len(totals), 1)
    return _sum_outer_products(step, [totals]).astype(np.int64) * step.contributions_per_unit


def _choose_factor_scales(
    step: RegressionStep, norms: Float64Array, max_norm: float, width: int, factor_count: int
) -> Float64Array:
    """Return scales that take `max_norm` to MAX_FACTOR_NORM, and leave every row room to be rounded to nearest."""
    rounding_norm = width ** (1 / step.norm) * math.sqrt(factor_count) / 2
    usable_norm = max(MAX_FACTOR_NORM * CLIP_MARGIN - rounding_norm, MAX_FACTOR_NORM / 2)
    return usable_norm / np.maximum(norms, max_norm * usable_norm / MAX_FACTOR_NORM)


def _sum_outer_products(step: RegressionStep, factors: Iterable[Float64Array]) -> Float64Array:
    """Round `factors` in place, and sum their outer products while a row's Σ‖v‖² is within MAX_FACTOR_NORM²."""
    total: Float64Array | float = 0.0
    used: Float64Array | float = 0.0
    for v in factors:
        powers = compute_norm_powers(round_in_place(v), step.norm)
        used = used + (powers * powers if step.norm == 1 else powers)
        v[:, used > MAX_FACTOR_NORM**2] = 0
        total = total + v @ v.T
    assert isinstance(total, np.ndarray)
    row_indices, column_indices = np.triu_indices(len(total))
    weights = np.where(row_indices == column_indices, *step.element_weights)
    sums: Float64Array = total[row_indices, column_indices] * weights
    return sums


_DESIGN_STATISTICS: dict[
    Statistic, Callable[[RegressionStep, _Settings, DesignRows], Float64Array | Int64Array]
] = {
    Statistic.GRAM: _sum_gram,
    Statistic.COMPLETE_GRAM: _sum_gram,
    Statistic.GRADIENT: _sum_gradients,
    Statistic.SCORE_NORMS: _sum_score_norms,
    Statistic.HESSIAN: _sum_hessians,
    Statistic.SCORE_PRODUCTS: _sum_score_products,
}
