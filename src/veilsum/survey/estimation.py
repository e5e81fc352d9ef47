"""Survey estimates and their confidence intervals. This is post-processing, so nothing here affects privacy."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from veilsum.accounting import PrivacyCost
from veilsum.errors import InputError
from veilsum.inference.intervals import CONFIDENCE, NORMAL_CRITICAL_VALUE
from veilsum.plan import Float64Array, Int64Array
from veilsum.results import render
from veilsum.results.table import (
    INTERVAL_SUFFIXES,
    NOISE_HEADING,
    Block,
    Paragraph,
    ResultTable,
    add_noise_columns,
)
from veilsum.survey.domains import AnswerValue, BallDomain, BoxDomain
from veilsum.survey.frequency_oracles import FrequencyOracle
from veilsum.survey.shuffler import CROWD_MARGIN, ReportSums
lazy from veilsum.results.base import import_optional

_MAX_REPR_ROWS = 20

type EstimateColumns = dict[str, list[Any]]


class CountStatistics(msgspec.Struct, frozen=True):
    """Unbiased counts with their error model. At true count c, the variance is base_variance + variance_slope × c."""

    labels: tuple[AnswerValue | None, ...]
    counts: Float64Array
    base_variance: Float64Array
    variance_slope: float
    half_width: Float64Array  # of each confidence interval


class SurveyEstimate(msgspec.Struct, frozen=True, dict=True):
    """Estimated counts or means. Each `count` or `mean` has a 95% confidence interval in `…_low` and `…_high`.

    Attributes:
        columns: The table, by column.
        reports: The number of reports that were counted.
        left_out: The number of reports that were ignored, by reason.
        cost: The ε and δ of the guarantee.
        mechanism: The name of the randomizer or noise mechanism.
        guarantee: Who the answers are protected from.
        notes: Further caveats.
    """

    columns: dict[str, list[Any]]
    reports: int
    left_out: dict[str, int]
    cost: PrivacyCost
    mechanism: str
    guarantee: str
    notes: tuple[str, ...] = ()
    count_statistics: CountStatistics | None = None  # None for means
    noise_dominated_means: tuple[int, ...] = ()

    @property
    def epsilon(self) -> float:
        """The ε of the guarantee."""
        return float(self.cost.epsilon)

    @property
    def delta(self) -> float:
        """The δ of the guarantee."""
        return float(self.cost.delta)

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """The table, as one dictionary for each row."""
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*self.columns.values(), strict=True)]

    @property
    def values(self) -> list[AnswerValue]:
        """The values that were counted, without the None that stands for all others."""
        return [value for value in self.columns.get("value", []) if value is not None]

    @property
    def mean(self) -> Float64Array:
        """The estimated mean of a survey of numbers or vectors, as an array."""
        if "mean" not in self.columns:
            raise InputError("A survey with values has counts, not a mean. Read them from rows.")
        return np.array(self.columns["mean"])

    @functools.cached_property
    def mostly_noise(self) -> dict[str, list[int]]:
        """The indices of the rows whose count is below its interval's half-width, or whose mean is too imprecise.

        A mean is too imprecise if its interval, before any clipping, spans half of its range.
        """
        if self.count_statistics is None:
            return {"mean": list(self.noise_dominated_means)}
        return {"count": np.flatnonzero(self.count_statistics.half_width > self.columns["count"]).tolist()}

    def caption(self) -> list[str]:
        """Return the sentences that must accompany the numbers."""
        sentences = [
            f"{self.reports:,} reports, by {self.mechanism}. Intervals are {CONFIDENCE:.0%}, noise only."
        ]
        if any(self.mostly_noise.values()):
            sentences.append("Estimates marked ~ are mostly noise: there are too few reports for this ε.")
        if self.count_statistics is not None and min(self.columns["count"]) <= -0.5:
            sentences.append(
                "Counts are unbiased, so some fall below 0. For non-negative counts, pass --consistent "
                "(consistent=True in Python)."
            )
        return [*sentences, *self.notes, self.guarantee]

    def build_blocks(self, max_rows: int | None = None) -> list[Block]:
        """Return the table and its caption, for a renderer.

        Args:
            max_rows: The number of rows to include. The default is all.
        """
        columns = {name: values[:max_rows] for name, values in self.columns.items()}
        lines = self.caption()
        if max_rows is not None and len(self) > max_rows:
            lines.insert(0, f"{len(self) - max_rows:,} more rows are not shown. Read them from rows.")
        return [ResultTable.from_estimates(columns, self.mostly_noise, NOISE_HEADING), Paragraph(lines)]

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `--format json` prints."""
        return {
            "epsilon": self.epsilon,
            "delta": self.delta,
            "reports": self.reports,
            "left_out": self.left_out,
            "mechanism": self.mechanism,
            "guarantee": self.guarantee,
            "mostly_noise": self.mostly_noise,
            "interval": "noise only",
            "confidence": CONFIDENCE,
            "notes": list(self.notes),
            "rows": self.rows,
        }

    def to_pandas(self) -> Any:
        """Return the table as a pandas DataFrame.

        Raises:
            InputError: pandas is not installed.
        """
        return import_optional("pandas").DataFrame(add_noise_columns(self.columns, self.mostly_noise))

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows)

    def __float__(self) -> float:
        if len(self) != 1:
            raise TypeError(
                f"float() needs a single estimate, but there are {len(self):,}. Read them from rows."
            )
        (estimate_name,) = self.mostly_noise
        return float(self.columns[estimate_name][0])

    def __repr__(self) -> str:
        return render.render_text(self.build_blocks(_MAX_REPR_ROWS))

    def _repr_html_(self) -> str:
        return render.render_html(self.build_blocks(render.MAX_HTML_ROWS))


def estimate_counts(
    labels: Sequence[AnswerValue | None], oracle: FrequencyOracle, report_sums: ReportSums, crowd: int | None
) -> CountStatistics:
    """Return the unbiased count of each of `labels`. `crowd` is the shuffler's threshold, if it has one."""
    report_count = report_sums.report_count
    counts, variances = oracle.estimate_from_sums(report_sums.sums, report_count)
    variance_at_zero, variance_at_one = oracle.compute_variance(report_count, np.arange(2.0))
    base_variance = np.full(counts.size, variance_at_zero)
    # The continuity correction matters when few reports support a value.
    half_width = NORMAL_CRITICAL_VALUE * np.sqrt(variances) + oracle.count_per_support / 2

    withheld_count = report_sums.withheld_count
    if withheld_count and crowd:
        # Divide the withheld reports among the values with no support. Each may have had up to about `crowd`.
        is_unsupported = report_sums.sums == 0
        max_per_value = min(withheld_count, crowd + CROWD_MARGIN)
        imputed_per_value = min(max_per_value, withheld_count / max(1, is_unsupported.sum()))
        max_error = max(imputed_per_value, max_per_value - imputed_per_value)
        imputation_error = is_unsupported * max_error * oracle.count_per_support
        counts = counts + is_unsupported * imputed_per_value * oracle.count_per_support
        base_variance = base_variance + np.square(imputation_error) / 3
        half_width = half_width + imputation_error
    variance_slope = float(variance_at_one - variance_at_zero)
    return CountStatistics(tuple(labels), counts, base_variance, variance_slope, half_width)


def build_count_columns(statistics: CountStatistics, report_count: int, consistent: bool) -> EstimateColumns:
    """Return the table of counts. If `consistent`, they are non-negative integers that sum to `report_count`."""
    columns: EstimateColumns = {"value": list(statistics.labels)}
    low = statistics.counts - statistics.half_width
    high = statistics.counts + statistics.half_width
    if not consistent:
        return columns | _build_interval_columns("count", statistics.counts, low, high)
    histogram = _round_preserving_total(_project_onto_simplex(statistics.counts, report_count), report_count)
    integer_low = np.clip(np.floor(low), 0, histogram).astype(np.int64)
    integer_high = np.clip(np.ceil(high), histogram, report_count).astype(np.int64)
    return columns | _build_interval_columns("count", histogram, integer_low, integer_high)


def build_mean_columns(
    domain: BoxDomain | BallDomain, means: Float64Array, variances: Float64Array, consistent: bool
) -> EstimateColumns:
    """Return the table of the encoded `means` on the answers' scale. If `consistent`, they lie within `domain`."""
    half_width = NORMAL_CRITICAL_VALUE * np.sqrt(variances)
    low = means - half_width
    high = means + half_width
    if consistent:
        means = domain.project_mean(means)
        low = np.clip(low, -1, means)
        high = np.clip(high, means, 1)
    columns: EstimateColumns = {"index": list(range(means.size))} if means.size > 1 else {}
    decoded = [domain.center + domain.radius * encoded for encoded in (means, low, high)]
    return columns | _build_interval_columns("mean", *decoded)


def find_noise_dominated_means(variances: Float64Array) -> tuple[int, ...]:
    """Return the indices of the encoded means whose interval spans over half of [−1, 1]."""
    return tuple(np.flatnonzero(2 * NORMAL_CRITICAL_VALUE * np.sqrt(variances) > 1).tolist())


def _build_interval_columns(name: str, *estimate_and_bounds: Float64Array | Int64Array) -> EstimateColumns:
    return {
        name + suffix: values.tolist()
        for suffix, values in zip(INTERVAL_SUFFIXES, estimate_and_bounds, strict=True)
    }


def _project_onto_simplex(counts: Float64Array, total: int) -> Float64Array:
    """Return the nearest non-negative vector that sums to `total`.

    The true counts are such a vector, so the projection never increases the squared error.
    """
    descending = np.sort(counts)[::-1]
    shift = float(((np.cumsum(descending) - total) / np.arange(1, counts.size + 1)).max())
    return np.maximum(counts - shift, 0)


def _round_preserving_total(counts: Float64Array, total: int) -> Int64Array:
    """Round `counts` to integers that sum to `total`, by the largest remainder method."""
    rounded = np.floor(counts).astype(np.int64)
    shortfall = max(0, total - int(rounded.sum()))
    rounded[np.argsort(rounded - counts, kind="stable")[:shortfall]] += 1
    return rounded
