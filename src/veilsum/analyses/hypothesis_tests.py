"""The chi-square test of independence, Welch's t-test and the test of two proportions, on noisy aggregates.

Each test takes one step. Its statistic is scaled by its total variance, from both sampling and noise.

The chi-square statistic weights each cell by its expected count plus its noise variance, and is the residual sum of
squares after fitting the margins. With no noise it is Pearson's statistic, and with Gaussian noise it has the same
χ² limit.

The two-sample tests invert a score test. If a group's mean is m, then sum − m·count consists of sampling error and
noise only, and its variance involves no division by a noisy count. With no noise this is Welch's test for means. For
proportions it is the pooled z test, with the score interval and no continuity or small-sample correction.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
lazy from scipy import optimize, special

from veilsum.aggregates.grouped import BernsteinBlock, GroupedSums
from veilsum.aggregates.grouping import Grouping
from veilsum.analyses.base import Label, describe_clipping, get_max_contributions
from veilsum.analyses.clinical import (
    CategoricalFactor,
    ClinicalResult,
    StoredClinicalAnswer,
    build_clinical_context,
    build_count_aggregate,
    build_moments_aggregate,
    build_outcome,
    check_distinct_columns,
    check_stored_estimates,
    check_stored_shape,
    describe_binary_column,
    describe_clustering,
    describe_noisy_test,
    estimate_to_dict,
    format_chi_square,
    format_p_value,
    format_point_estimate,
    get_bounded_column,
    get_categorical_column,
    make_unique_key,
    normalize_label,
    plan_single_step,
)
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig
from veilsum.errors import QueryError
from veilsum.inference.intervals import UNTESTABLE, Estimate, HypothesisTestOutcome, NullDistribution
from veilsum.inference.moments import NoisyCells, describe_rounding
from veilsum.ledger.ledger import ReleaseOutcome
from veilsum.plan import Float64Array, Plan, StepRunner
from veilsum.results.table import (
    CONFIDENCE_HEADING,
    Block,
    Cell,
    Paragraph,
    ResultTable,
    format_estimate_cells,
)
from veilsum.sql.expressions import ClippedTails, find_column

MAX_CHI_SQUARE_LEVELS = 200
MAX_TWO_SAMPLE_LEVELS = 10_000

_MIN_MARGIN = 0.01  # The smallest fitted margin of a contingency table, in rows.
_TOLERANCE = 1e-12

Variance = Annotated[float, msgspec.Meta(ge=0, le=1e300)]


class ChiSquareRequest(Request, frozen=True, tag="chi_square"):
    """A request to test whether the categorical columns `first` and `second` are independent."""

    first: str
    second: str
    where: str | None = None


class TwoSampleRequest(Request, frozen=True):
    """A request to compare `column` between two `groups` of the column `by`."""

    column: str
    by: str
    groups: tuple[Label, Label] | None = None
    where: str | None = None

    def __post_init__(self) -> None:
        # A request's identity is computed from its fields, so equivalent labels must be equal.
        if self.groups:
            msgspec.structs.force_setattr(self, "groups", tuple(map(normalize_label, self.groups)))


class TTestRequest(TwoSampleRequest, frozen=True, tag="t_test"):
    """A request to compare two means."""


class ProportionTestRequest(TwoSampleRequest, frozen=True, tag="proportion_test"):
    """A request to compare the proportions of rows in which `column` equals `value`, by default true or 1."""

    value: Label | None = None


class StoredChiSquareTest(StoredClinicalAnswer, frozen=True, tag="chi_square"):
    """A chi-square test, as a ledger stores it. `counts` is the contingency table in C order."""

    first: CategoricalFactor
    second: CategoricalFactor
    counts: tuple[Estimate, ...]
    test: HypothesisTestOutcome
    cell_variance: Variance | None = None  # Of the noise in one count.

    def __post_init__(self) -> None:
        check_stored_shape(len(self.counts) == len(self.first.labels) * len(self.second.labels))
        check_stored_estimates(self.counts)


class StoredTwoSampleTest(StoredClinicalAnswer, frozen=True, tag="two_samples"):
    """A t-test or a test of two proportions, as a ledger stores it."""

    column: str
    value: Label | None  # The value whose proportions are compared, or None for a t-test.
    by: CategoricalFactor
    sizes: tuple[Estimate, Estimate]
    means: tuple[Estimate, Estimate]
    difference: Estimate  # The first mean minus the second.
    test: HypothesisTestOutcome
    size_variance: Variance | None = None  # Of the noise in one size.

    def __post_init__(self) -> None:
        check_stored_shape(len(self.by.labels) == 2)
        check_stored_estimates((*self.sizes, *self.means, self.difference))


class ChiSquareTest(ClinicalResult):
    """A chi-square test of independence. `rows` has a `count` for each pair of levels.

    Attributes:
        statistic: The χ² statistic.
        df: Its degrees of freedom.
        p_value: The p-value, which allows for the noise.
        counts: The contingency table, with a list for each level of the first column.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredChiSquareTest) -> None:
        self._stored = answer
        self.statistic: float = answer.test.statistic
        self.df: int = int(answer.test.df)
        self.p_value: float = answer.test.p_value
        self._test_fields = {"statistic": self.statistic, "df": self.df, "p_value": self.p_value}
        first_key = make_unique_key(answer.first.name, ["count", *self._test_fields])
        second_key = make_unique_key(answer.second.name, ["count", first_key, *self._test_fields])
        pairs = list(itertools.product(answer.first.labels, answer.second.labels))
        keys = {first_key: [first for first, _ in pairs], second_key: [second for _, second in pairs]}
        notes = (*describe_noisy_test(answer.test), *answer.notes)
        super().__init__(outcome, keys, {"count": answer.counts}, notes, count_names=["count"])
        self.rows = [row | self._test_fields for row in self.rows]
        self.counts: list[list[int]] = self._split_rows([row["count"] for row in self.rows])

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | self._test_fields | {"test_mostly_noise": self._stored.test.mostly_noise}

    def build_blocks(self) -> list[Block]:
        first = self._stored.first
        second = self._stored.second
        cells = self._split_rows([format_point_estimate(count, 0) for count in self._stored.counts])
        header = [f"{first.name} \\ {second.name}", *second.labels]
        rows: list[list[Cell]] = [[label, *row] for label, row in zip(first.labels, cells, strict=True)]
        return [
            ResultTable(header, rows, range(1, len(header))),
            Paragraph([format_chi_square("Chi-square", self._stored.test)]),
        ]

    def _split_rows[T](self, cells: Sequence[T]) -> list[list[T]]:
        return [list(row) for row in itertools.batched(cells, len(self._stored.second.labels), strict=True)]


class TwoSampleTest(ClinicalResult):
    """A comparison of two groups. `rows` has each group's `n` and its `mean` or `proportion`.

    Attributes:
        difference: The first group's mean or proportion minus the second's.
        difference_low: The lower 95% confidence limit of the difference.
        difference_high: The upper 95% confidence limit of the difference.
        statistic: The t or z statistic.
        df: Welch's degrees of freedom, or None for proportions.
        p_value: The two-sided p-value, which allows for the noise.
    """

    def __init__(self, outcome: ReleaseOutcome, answer: StoredTwoSampleTest) -> None:
        self._stored = answer
        self.difference: float = answer.difference.value
        self.difference_low: float = answer.difference.low
        self.difference_high: float = answer.difference.high
        self.statistic: float = answer.test.statistic
        self.df: float | None = answer.test.df or None
        self.p_value: float = answer.test.p_value
        self._test_fields = {
            **estimate_to_dict("difference", answer.difference),
            "statistic": self.statistic,
            "df": self.df,
            "p_value": self.p_value,
        }
        mean_name = "mean" if answer.value is None else "proportion"
        keys = {make_unique_key(answer.by.name, ["n", mean_name, *self._test_fields]): list(answer.by.labels)}
        notes = (*describe_noisy_test(answer.test), *answer.notes)
        super().__init__(
            outcome, keys, {"n": answer.sizes, mean_name: answer.means}, notes, count_names=["n"]
        )
        self.rows = [row | self._test_fields for row in self.rows]

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | self._test_fields | {"test_mostly_noise": self._stored.test.mostly_noise}

    def _find_noise_dominated_rows(self) -> dict[str, list[int]]:
        return self.mostly_noise | {"difference": [0, 1] if self._stored.difference.mostly_noise else []}

    def build_blocks(self) -> list[Block]:
        stored = self._stored
        first, second = stored.by.labels
        difference, interval = format_estimate_cells(
            self.difference,
            self.difference_low,
            self.difference_high,
            noise_dominated=stored.difference.mostly_noise,
        )
        if stored.value is None:
            quantity = t"mean {stored.column}"
            test = f"Welch's test: t = {self.statistic:.2f}"
        else:
            quantity = t"the proportion with {stored.column} = {stored.value}"
            test = f"Score test: z = {self.statistic:.2f}"
        lines: list[Cell] = [
            t"Difference in {quantity}, {first} − {second}: {difference} ({CONFIDENCE_HEADING} {interval})",
            f"{test}, {format_p_value(self.p_value)}",
        ]
        return [*super().build_blocks(), Paragraph(lines)]


# The chi-square test


def plan_chi_square(
    config: StudyConfig, request: ChiSquareRequest
) -> tuple[Plan, Callable[[StepRunner], StoredChiSquareTest]]:
    """Return the plan of a chi-square test and its estimator."""
    first = get_categorical_column(config, request.first, MAX_CHI_SQUARE_LEVELS, min_levels=2)
    second = get_categorical_column(config, request.second, MAX_CHI_SQUARE_LEVELS, min_levels=2)
    check_distinct_columns(first, second)
    context = build_clinical_context(config, (first, second), request.where)
    plan, sums = plan_single_step(config, request.cost, context, build_count_aggregate)
    factors = CategoricalFactor.from_column(first), CategoricalFactor.from_column(second)
    return plan, functools.partial(_estimate_chi_square, *factors, sums, get_max_contributions(config))


def _estimate_chi_square(
    first: CategoricalFactor,
    second: CategoricalFactor,
    sums: GroupedSums,
    cluster_size: int,
    run_step: StepRunner,
) -> StoredChiSquareTest:
    cells = NoisyCells.from_aggregate(run_step(np.empty(0)), sums, cluster_size)
    cells = cells.with_values(cells.values[:-1, :-1])  # Drop the null group of each column.
    test, notes = _run_independence_test(cells.to_effective_rows())
    counts = cells.estimate_counts().to_estimates()
    return StoredChiSquareTest(
        first, second, counts, test, cells.variance, notes=(*notes, *describe_clustering(cluster_size))
    )


def _run_independence_test(cells: NoisyCells) -> tuple[HypothesisTestOutcome, list[str]]:
    """Return the outcome of the test on the levels that appear non-empty, and notes about its validity."""
    row_count, column_count = cells.values.shape
    # Levels are selected by their fitted totals, whose noise is uncorrelated with the residuals that are tested.
    fitted = np.outer(*_fit_margins(cells.values, cells.variance))
    nonempty_rows = cells.find_nonempty(fitted.sum(axis=1), column_count)
    nonempty_columns = cells.find_nonempty(fitted.sum(axis=0), row_count)
    table = cells.values[np.ix_(nonempty_rows, nonempty_columns)]
    if min(table.shape) < 2:
        return UNTESTABLE, ["There are too few rows, relative to the noise, to run the test."]

    row_margins, column_margins = _fit_margins(table, cells.variance)
    expected = np.outer(row_margins, column_margins)
    stddev = np.sqrt(expected + cells.variance)
    statistic, residual_fractions = _project_out_margins(
        (table - expected) / stddev, stddev, row_margins, column_margins
    )
    df = (len(row_margins) - 1) * (len(column_margins) - 1)
    leverages = (residual_fractions * cells.variance / stddev**2).ravel()
    notes = []
    if table.size < cells.values.size:
        notes.append("The test excludes levels that appear to be empty.")
    if (stddev**2 < 5).mean() > 0.2:
        notes.append("Many expected counts are under 5, so the p-value is approximate.")
    return NullDistribution(df, leverages, cells.kurtosis).evaluate_statistic(statistic), notes


def _fit_margins(table: Float64Array, noise_variance: float) -> tuple[Float64Array, Float64Array]:
    """Return positive row and column vectors whose outer product fits `table`, by iteratively reweighted least squares.

    With no noise, the product is the usual table of expected counts.
    """
    row_margins = np.maximum(table.sum(axis=1), _MIN_MARGIN)
    column_margins = np.maximum(table.sum(axis=0), _MIN_MARGIN)
    column_margins /= column_margins.sum()
    for _ in range(8):
        weights = 1 / (np.outer(row_margins, column_margins) + noise_variance)
        row_margins = np.maximum(
            (weights * table) @ column_margins / (weights @ column_margins**2), _MIN_MARGIN
        )
        weights = 1 / (np.outer(row_margins, column_margins) + noise_variance)
        column_margins = np.maximum(
            row_margins @ (weights * table) / (row_margins**2 @ weights), _MIN_MARGIN / row_margins.sum()
        )
    return row_margins, column_margins


def _project_out_margins(
    residuals: Float64Array, stddev: Float64Array, row_margins: Float64Array, column_margins: Float64Array
) -> tuple[float, Float64Array]:
    """Regress the standardized `residuals` on changes to the margins.

    Return the residual sum of squares, and the fraction of each cell's variance that remains in it.
    """
    row_basis = column_margins / stddev
    row_basis = row_basis / np.linalg.norm(row_basis, axis=1, keepdims=True)
    column_basis = row_margins[:, None] / stddev
    column_basis = column_basis / np.linalg.norm(column_basis, axis=0)
    overlap = row_basis * column_basis
    row_count, column_count = residuals.shape
    gram = np.block([[np.eye(row_count), overlap], [overlap.T, np.eye(column_count)]])
    # Either margin can absorb the overall scale, so the last column's margin is held fixed.
    inverse = np.pad(np.linalg.pinv(gram[:-1, :-1], hermitian=True), (0, 1))
    projections = np.concatenate(
        [(row_basis * residuals).sum(axis=1), (column_basis * residuals).sum(axis=0)]
    )
    diagonal = np.diag(inverse)
    hat_values = (
        row_basis**2 * diagonal[:row_count, None]
        + column_basis**2 * diagonal[row_count:]
        + 2 * overlap * inverse[:row_count, row_count:]
    )
    sum_of_squares = max(float((residuals**2).sum() - projections @ inverse @ projections), 0.0)
    return sum_of_squares, np.clip(1 - hat_values, 0, 1)


# The two-sample tests


class _TwoSampleDesign(NamedTuple):
    """The public inputs of a two-sample test's estimator."""

    column_name: str
    bounds: tuple[float, float]  # Of a mean or proportion.
    value: Label | None
    by: CategoricalFactor  # With the two compared groups only.
    group_indices: list[int]  # Of those two among all the groups.
    sums: GroupedSums
    cluster_size: int
    notes: tuple[str, ...]
    clipped_tails: ClippedTails | None


class _NoisySample(NamedTuple):
    """The sufficient statistics of one group, with its values scaled to [0, 1].

    Attributes:
        total: The sum of the values.
        size: The number of values.
        support: The value that each noisy cell stands for.
        noise_variance: The variance of one cell's noise.
        sum_of_squares: `size` times the variance of the values, or None for a proportion, whose mean determines it.
        sum_of_squares_error: Half the variance of the estimate `sum_of_squares`.
    """

    total: float
    size: float
    support: tuple[float, ...]
    noise_variance: float
    sum_of_squares: float | None = None
    sum_of_squares_error: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.size

    def compute_score(self, mean: float) -> float:
        """Return the score, whose expectation is zero if `mean` is the true mean."""
        return self.total - mean * self.size

    def compute_score_variance(self, mean: float) -> float:
        sampling_variance = (
            self.size * mean * (1 - mean) if self.sum_of_squares is None else self.sum_of_squares
        )
        return (
            sampling_variance
            + self.noise_variance * sum((point - mean) ** 2 for point in self.support)
            + _TOLERANCE
        )


def plan_two_sample_test(
    config: StudyConfig, request: TTestRequest | ProportionTestRequest
) -> tuple[Plan, Callable[[StepRunner], StoredTwoSampleTest]]:
    """Return the plan of a t-test or a test of two proportions, and its estimator."""
    group_column = get_categorical_column(config, request.by, MAX_TWO_SAMPLE_LEVELS, min_levels=2)
    column = find_column(config.columns, request.column)
    check_distinct_columns(group_column, column)
    context = build_clinical_context(config, (group_column,), request.where)
    factor = CategoricalFactor.from_column(group_column)
    group_indices = find_group_indices(factor, request.groups)
    if isinstance(request, TTestRequest):
        column, bounds = get_bounded_column(config, column.name)
        value = None
        build_moments = functools.partial(build_moments_aggregate, column=column)
        plan, sums = plan_single_step(
            config, request.cost, context, build_moments, [describe_clipping(column)]
        )
    else:
        bounds = (0, 1)
        outcome, value = build_outcome(config, request.column, request.value)
        grouping = Grouping(outcome.value, (True, False))
        plan, sums = plan_single_step(
            config,
            request.cost,
            context,
            lambda noise_context: build_count_aggregate(noise_context, grouping),
        )
    design = _TwoSampleDesign(
        column_name=column.name,
        bounds=bounds,
        value=value,
        by=CategoricalFactor(factor.name, tuple(factor.labels[index] for index in group_indices)),
        group_indices=group_indices,
        sums=sums,
        cluster_size=get_max_contributions(config),
        notes=() if isinstance(request, TTestRequest) else describe_binary_column(column),
        clipped_tails=column.clipped_tails,
    )
    return plan, functools.partial(_estimate_two_sample_test, design)


def find_group_indices(by: CategoricalFactor, groups: tuple[Label, Label] | None) -> list[int]:
    """Return the indices of the two `groups` of `by`, which by default must be its only two."""
    if groups is None and len(by.labels) > 2:
        raise QueryError(
            f"{by.name} has {len(by.labels):,} groups. Choose two, as in groups = {list(by.labels[:2])!r:.80}."
        )
    indices = [by.find_level_index(label) for label in groups or by.labels]
    if indices[0] == indices[1]:
        raise QueryError(f"groups names {by.labels[indices[0]]!r:.60} twice. Choose two groups of {by.name}.")
    return indices


def _estimate_two_sample_test(design: _TwoSampleDesign, run_step: StepRunner) -> StoredTwoSampleTest:
    cells = NoisyCells.from_aggregate(run_step(np.empty(0)), design.sums, design.cluster_size)
    cells = cells.with_values(cells.values[design.group_indices, :-1])  # The last cell counts nulls.
    effective_cells = cells.to_effective_rows()
    first, second = (_build_sample(row, effective_cells.variance) for row in effective_cells.values)
    test, scaled_difference = _compare_samples(first, second, cells.kurtosis)

    (block,) = design.sums.blocks
    if isinstance(block, BernsteinBlock):
        origin = block.low
        width = block.max_contribution / block.scale_factor
        moments = cells.to_moments(block, design.bounds)
        means = moments.widen_mean(moments.estimate_mean(), design.clipped_tails)
    else:
        origin = 0.0
        width = 1.0
        means = cells.estimate_proportions().select_column(0)
    # The reported means are those that were tested, so that they agree with the difference.
    means = means._replace(
        value=np.clip(origin + width * np.array([first.mean, second.mean]), *design.bounds)
    )
    rounding_notes = [describe_rounding("the mean", design.column_name)] if means.has_rounding_marks() else []
    first_mean, second_mean = means.to_estimates()
    sizes = cells.with_values(cells.values.sum(axis=1), summed_cell_count=cells.values.shape[1])
    first_size, second_size = sizes.estimate_counts().to_estimates()
    difference, low, high = (width * scaled for scaled in scaled_difference)
    return StoredTwoSampleTest(
        column=design.column_name,
        value=design.value,
        by=design.by,
        sizes=(first_size, second_size),
        means=(first_mean, second_mean),
        difference=Estimate(difference, low, high, test.mostly_noise and abs(difference) < (high - low) / 2),
        test=test,
        size_variance=sizes.variance,
        notes=(*design.notes, *rounding_notes, *describe_clustering(design.cluster_size)),
    )


def _build_sample(cells: Float64Array, noise_variance: float) -> _NoisySample:
    """Summarize the two `cells` (true, false) of a proportion, or the three of a `BernsteinBlock` with squares."""
    support = np.linspace(1, 0, len(cells))
    # Clipping either sum at zero can only shrink the score at the true mean.
    total = max(float(cells @ support), _TOLERANCE)
    complement = max(float(cells @ (1 - support)), _TOLERANCE)
    sample = _NoisySample(total, total + complement, tuple(support.tolist()), noise_variance)
    return sample if len(cells) == 2 else _estimate_sum_of_squares(sample, cells)


def _estimate_sum_of_squares(sample: _NoisySample, cells: Float64Array) -> _NoisySample:
    """Return `sample` with its sum of squares, which noise could make negative.

    The estimate is the posterior mean under a flat prior on non-negative values, so it is biased upwards.
    """
    mean = sample.mean
    size = max(sample.size, 2)
    weights = np.array([(1 - mean) ** 2, mean * (mean - 1), mean**2])
    stddev = math.sqrt(sample.noise_variance * float(weights @ weights)) + _TOLERANCE
    z_score = max(float(cells @ weights) / stddev, -6)
    inverse_mills_ratio = math.exp(-(z_score**2) / 2) / math.sqrt(2 * math.pi) / float(special.ndtr(z_score))
    sum_of_squares = stddev * (z_score + inverse_mills_ratio) * size / (size - 1)
    posterior_variance = stddev**2 * (1 - inverse_mills_ratio * (z_score + inverse_mills_ratio))
    return sample._replace(
        sum_of_squares=sum_of_squares,
        sum_of_squares_error=sum_of_squares**2 / (size - 1) + posterior_variance / 2,
    )


def _compare_samples(
    first: _NoisySample, second: _NoisySample, kurtosis: float
) -> tuple[HypothesisTestOutcome, tuple[float, float, float]]:
    """Return the test of equal means, and their difference with its confidence limits.

    The interval contains 0 exactly when the p-value is at least 5%.
    """
    null_distribution = _build_null_distribution(first, second, kurtosis)
    critical_statistic = null_distribution.compute_critical_statistic()
    difference = first.mean - second.mean

    def compute_excess(candidate: float) -> float:
        return math.sqrt(_compute_score_statistic(first, second, candidate)) - math.sqrt(critical_statistic)

    def solve_limit(extreme: float) -> float:
        if compute_excess(extreme) <= 0:
            return extreme
        return float(optimize.brentq(compute_excess, difference, extreme, xtol=1e-13))

    statistic = _compute_score_statistic(first, second, 0)
    is_proportion = first.sum_of_squares is None
    test = msgspec.structs.replace(
        null_distribution.evaluate_statistic(statistic),
        statistic=math.copysign(math.sqrt(statistic), difference),
        df=0.0 if is_proportion else min(null_distribution.denominator_df, 1e15),
    )
    return test, (difference, solve_limit(-1.0), solve_limit(1.0))


def _fit_constrained_mean(first: _NoisySample, second: _NoisySample, difference: float) -> float:
    """Return the mean of `second` under the constraint that the mean of `first` exceeds it by `difference`."""

    def compute_gradient(second_mean: float) -> float:
        return sum(
            sample.size * sample.compute_score(mean) / sample.compute_score_variance(mean)
            for sample, mean in ((first, second_mean + difference), (second, second_mean))
        )

    min_mean = max(0.0, -difference)
    max_mean = min(1.0, 1 - difference)
    # The search excludes the endpoints, where a proportion has no variance.
    low = min_mean + 1e-9 * (max_mean - min_mean)
    high = max_mean - 1e-9 * (max_mean - min_mean)
    if compute_gradient(low) <= 0:
        return low
    if compute_gradient(high) >= 0:
        return high
    return float(optimize.brentq(compute_gradient, low, high, xtol=1e-14))


def _compute_score_statistic(first: _NoisySample, second: _NoisySample, difference: float) -> float:
    """Return the squared statistic for the hypothesis that the means differ by `difference`."""
    second_mean = _fit_constrained_mean(first, second, difference)
    return sum(
        sample.compute_score(mean) ** 2 / sample.compute_score_variance(mean)
        for sample, mean in ((first, second_mean + difference), (second, second_mean))
    )


def _build_null_distribution(first: _NoisySample, second: _NoisySample, kurtosis: float) -> NullDistribution:
    """Return the distribution of the squared statistic, with Welch–Satterthwaite degrees of freedom for means."""
    samples = (first, second)
    mean = _fit_constrained_mean(first, second, 0)
    variance = sum(sample.compute_score_variance(mean) / sample.size**2 for sample in samples)
    noise_variances = [
        sample.noise_variance * ((point - mean) / sample.size) ** 2
        for sample in samples
        for point in sample.support
    ]
    variance_error = sum(sample.sum_of_squares_error / sample.size**4 for sample in samples)
    denominator_df = max(variance**2 / variance_error, 1) if variance_error else math.inf
    return NullDistribution(1, np.array(noise_variances) / variance, kurtosis, denominator_df)
