"""Plan and run the three rounds of synthesis.

1. Histograms of every column on a public grid give the row count, and each number's range and precision.
2. Coarse two-way marginals screen the pairs of columns. Histograms on refined cells locate the numbers' values.
3. The pairs that most reduce the expected error are measured on the model's bins, with every histogram again.

Each round is one `MarginalCounts` step, whose norm bound holds whichever marginals the estimator chooses.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from veilsum.aggregates.grouping import Grouping
from veilsum.aggregates.marginals import DECIMAL_CELL_COUNT, MAX_EDGES, Marginal, MarginalCounts, Partition
from veilsum.analyses import base
from veilsum.analyses.synthesis import histograms, model, pairs
from veilsum.analyses.synthesis.columns import ColumnSelection, select_columns
from veilsum.analyses.synthesis.histograms import CategoryHistogram, Histogram, NoisyCounts, NumericHistogram
from veilsum.analyses.synthesis.pairs import Pair, PairMeasurement
from veilsum.analyses.synthesis.stored import StoredColumn, StoredConditional, StoredPair, StoredSynthesis
from veilsum.config.requests import Request
from veilsum.config.schema import StudyConfig
from veilsum.plan import (
    MAX_CONTRIBUTION,
    Float64Array,
    Int64Array,
    Plan,
    StepRunner,
    calibrate_gaussian_plan,
    calibrate_laplace_plan,
)
from veilsum.sql.expressions import Column

ROUND_WEIGHTS = (0.2, 0.2, 0.6)
REFINEMENT_SHARE = 0.2  # the fraction of round 2 that histograms receive
# The fraction of round 3 that they receive, at two standard errors of a screened correlation. If screening has
# resolved the relations, their detail is worth less than the histograms'.
HISTOGRAM_SHARES = {0.005: 0.52, 0.05: 0.3}
MAX_PAIR_CELLS = 2**17  # in one round, unless screening needs more for 2 × 2 tables
MAX_SCREENING_GROUPS = 16
MAX_FINAL_PAIRS_PER_COLUMN = 5

_DECIMALS_SIZE = 3.0  # the number of cells whose share of a round the decimal places receive
_MAX_WEIGHTED_CELLS = 64  # beyond this, more cells do not increase a histogram's share
_CELL_SIGNAL = 1.3  # the least count of a refined cell, in standard deviations of the noise
_SCREENING_SIGNAL = 2.0  # the mean count of a screened cell, in standard deviations of the noise
_MIN_STDDEV = 1e-3  # in rows; less noise than this would only make the estimates ill-conditioned


class SynthesisRequest(Request, frozen=True, tag="synthesis"):
    """A model from which synthetic rows are drawn."""

    columns: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] | None = None  # None selects all
    target: str | None = None  # the column whose relations matter most
    where: str | None = None


def plan_synthesis(
    config: StudyConfig, request: SynthesisRequest
) -> tuple[Plan, Callable[[StepRunner], StoredSynthesis]]:
    """Return the plan of three steps, and the estimator that fits the model."""
    selection = select_columns(config, request.columns, request.target)
    aggregates = _build_aggregates(config, request, selection.modeled)
    weighted_aggregates = list(zip(aggregates, ROUND_WEIGHTS, strict=True))
    bound_descriptions = [
        "numbers and dates clipped to their declared ranges",
        *(base.describe_row_truncation(config) or [base.describe_row_weighting(config)]),
    ]
    max_contributions = base.get_max_contributions(config)
    # Many marginals share each step, so Gaussian noise is far more accurate whenever the cost allows it.
    if request.cost.allows_gaussian:
        plan = calibrate_gaussian_plan(
            weighted_aggregates,
            request.cost,
            max_contributions,
            bound_descriptions,
            sites_per_person=config.trust.sites_per_person,
        )
    else:
        plan = calibrate_laplace_plan(
            weighted_aggregates, request.cost, max_contributions, bound_descriptions
        )
    notes = _list_notes(config, request, selection)
    return plan, lambda run_step: _Synthesizer(selection, aggregates, run_step).fit_model(notes)


def _build_aggregates(
    config: StudyConfig, request: SynthesisRequest, columns: Sequence[Column]
) -> list[MarginalCounts]:
    """Return the aggregate of each round, with room for the most that the estimator can request."""
    column_count = len(columns)
    pair_count = math.comb(column_count, 2)
    decimal_indices = tuple(
        index for index, column in enumerate(columns) if column.value.kind == "number" and not column.values
    )
    first_cell_count = sum(
        len(column.values) + 1 if column.values else len(histograms.build_public_grid(column))
        for column in columns
    )
    histogram_cell_count = sum(len(column.values) + 1 if column.values else MAX_EDGES for column in columns)
    bin_counts = [histograms.get_max_bin_count(column) + 1 for column in columns]
    # Screening groups a number's cells, so it can have more groups than the column has declared bins.
    screening_group_counts = [
        min(bin_count, MAX_SCREENING_GROUPS) if column.values else MAX_SCREENING_GROUPS
        for column, bin_count in zip(columns, bin_counts, strict=True)
    ]

    def count_pair_cells(sizes: Sequence[int]) -> int:
        return min(sum(map(math.prod, itertools.combinations(sizes, 2))), max(MAX_PAIR_CELLS, 4 * pair_count))

    build_aggregate = functools.partial(
        MarginalCounts,
        columns=tuple(Grouping.from_column(column) if column.values else column.value for column in columns),
        where=base.parse_filter(request.where, config.columns),
        contribution_bound=base.build_row_bound(config),
        is_gaussian=request.cost.allows_gaussian,
    )
    return [
        build_aggregate(
            decimal_indices=decimal_indices,
            max_marginals=column_count + len(decimal_indices),
            max_cells=first_cell_count + DECIMAL_CELL_COUNT * len(decimal_indices),
        ),
        build_aggregate(
            decimal_indices=(),
            max_marginals=column_count + pair_count,
            max_cells=histogram_cell_count + count_pair_cells(screening_group_counts),
        ),
        build_aggregate(
            decimal_indices=(),
            max_marginals=column_count + min(pair_count, MAX_FINAL_PAIRS_PER_COLUMN * column_count),
            max_cells=histogram_cell_count + count_pair_cells(bin_counts),
        ),
    ]


def _list_notes(config: StudyConfig, request: SynthesisRequest, selection: ColumnSelection) -> list[str]:
    notes = []
    if config.privacy_unit:
        notes.append(
            f"Rows are generated independently: no two belong to the same {config.privacy_unit.column}, and the "
            f"row count includes at most {config.privacy_unit.max_rows} rows of each."
        )
    if selection.omitted_names:
        notes.append(
            "These columns are left out, because they are ids or declare neither a range nor a short list of "
            f"values: {', '.join(selection.omitted_names)}."
        )
    if not request.cost.allows_gaussian:
        notes.append("With δ = 0 the noise is Laplace. A positive δ would give far more accurate relations.")
    return notes


class _RoundResult(NamedTuple):
    """The noisy histograms of one round by variable index, and its noisy pairs. All are in rows."""

    histograms: dict[int, NoisyCounts]
    pairs: dict[Pair, NoisyCounts]


class _Synthesizer:
    """The estimator's state during one release. It is a deterministic function of the noisy totals."""

    def __init__(
        self, selection: ColumnSelection, aggregates: Sequence[MarginalCounts], run_step: StepRunner
    ) -> None:
        self._selection = selection
        self._aggregates = aggregates
        self._run_step = run_step
        # A marginal's precision is proportional to this power of its share of the cost.
        self._share_exponent = 1 if aggregates[0].is_gaussian else 2
        self._full_stddev = 0.0  # of a histogram that had the whole cost of the release
        self._row_count = 1.0
        self._totals: list[NoisyCounts] = []  # the sum of each histogram
        self._histograms: list[Histogram] = []
        self._pair_counts: dict[Pair, list[PairMeasurement]] = defaultdict(list)  # in rows, not fractions

    def fit_model(self, notes: Sequence[str]) -> StoredSynthesis:
        """Run the three rounds, and return the fitted model."""
        self._measure_public_grids()
        screening_error = self._screen_pairs()
        bins, final_histograms = self._measure_selected_pairs(screening_error)

        columns = [
            model.ColumnDistribution(probabilities, column_bins, histogram.is_ordered)
            for probabilities, column_bins, histogram in zip(
                self._get_probabilities(), bins, self._histograms, strict=True
            )
        ]
        measurements = self._get_pair_measurements()
        posteriors = pairs.estimate_contingencies(measurements, self._get_probabilities())
        stddevs = [histogram.stddev / self._row_count for histogram in self._histograms]
        columns = model.refine_distributions(columns, stddevs, measurements, posteriors)
        for histogram, column in zip(self._histograms, columns, strict=True):
            histogram.counts = column.probabilities * self._row_count
        conditionals, rows = model.fit_conditionals(
            columns, measurements, posteriors, self._selection.target_indices
        )
        return StoredSynthesis(
            declarations=self._selection.declarations,
            output_names=self._selection.output_names,
            row_count=round(self._row_count),
            row_count_stddev=histograms.average_measurements(self._totals).stddev,
            columns=tuple(
                self._build_stored_column(index, bins[index], final_histograms[index])
                for index in range(len(columns))
            ),
            conditionals=tuple(map(StoredConditional.from_conditional, conditionals)),
            pairs=tuple(
                _build_stored_pair(pair, measurements[pair], posteriors[pair], columns, rows)
                for pair in sorted(measurements)
            ),
            notes=tuple(notes),
        )

    def _measure_public_grids(self) -> None:
        """Run round 1, and create each column's histogram."""
        columns = self._selection.modeled
        partitions = []
        for column in columns:
            edges = np.empty(0) if column.values else histograms.build_public_grid(column)
            cells = np.arange(len(edges) or len(column.values) + 1)
            partitions.append(Partition(edges[1:-1], cells, cells))
        sizes = {index: float(len(partition.pair_groups)) for index, partition in enumerate(partitions)}
        decimal_variables = {}
        for index in self._aggregates[0].decimal_indices:
            decimal_variables[index] = len(partitions)
            sizes[len(partitions)] = _DECIMALS_SIZE
            partitions.append(Partition(np.empty(0), *[np.arange(DECIMAL_CELL_COUNT)] * 2))
        measured = self._run_round(0, partitions, self._divide_among_histograms(sizes, 1.0)).histograms

        numeric_count = sum(not column.values for column in columns)
        for index, column in enumerate(columns):
            if column.values:
                self._histograms.append(CategoryHistogram(column, measured[index]))
            else:
                decimals = measured[decimal_variables[index]] if index in decimal_variables else None
                min_count = _CELL_SIGNAL * self._predict_stddev(1, REFINEMENT_SHARE / numeric_count)
                self._histograms.append(NumericHistogram(column, measured[index], decimals, min_count))
        self._update_histograms()

    def _screen_pairs(self) -> float:
        """Run round 2, with as many pairs and groups as its noise allows. Return a correlation's standard error."""
        sizes = {
            index: float(len(histogram.counts))
            for index, histogram in enumerate(self._histograms)
            if isinstance(histogram, NumericHistogram)
        }
        pair_share = 1 - REFINEMENT_SHARE if sizes else 1.0
        # The standard error of a correlation, from a 2 × 2 table that has the whole share.
        full_error = 2 * self._predict_stddev(1, pair_share) / self._row_count
        if self._aggregates[1].is_gaussian:
            full_error /= 2
        varying_indices = [
            index
            for index, histogram in enumerate(self._histograms)
            if np.count_nonzero(histogram.counts) > 1
        ]
        max_pair_count = (pairs.MAX_SCREENING_ERROR / full_error) ** (2 / self._share_exponent)
        screened = pairs.choose_screened_pairs(
            varying_indices, self._selection.target_indices, max_pair_count
        )

        pair_count = max(len(screened), 1)
        stddev = self._predict_stddev(1, pair_share / pair_count)
        max_cells = min(self._row_count / (_SCREENING_SIGNAL * stddev), MAX_PAIR_CELLS / pair_count)
        max_groups = min(max(math.isqrt(int(max_cells)), 2), MAX_SCREENING_GROUPS)
        groups = [histogram.group_cells(max_groups, 2 * stddev) for histogram in self._histograms]
        weights = {
            pair: pairs.get_pair_weight(pair, self._selection.target_indices) * self._get_cost(shape)
            for pair in screened
            if min(shape := _get_shape(groups, pair)) > 1
        }
        cells = [np.arange(len(histogram.counts)) for histogram in self._histograms]
        histogram_shares = self._divide_among_histograms(sizes, REFINEMENT_SHARE)
        self._measure(1, cells, groups, histogram_shares | _normalize_shares(weights, pair_share))
        return stddev / self._row_count

    def _measure_selected_pairs(
        self, screening_error: float
    ) -> tuple[list[Int64Array], dict[int, NoisyCounts]]:
        """Run round 3. Return the bin of each cell of each column, and the round's histograms."""
        column_count = len(self._histograms)
        errors, shares = zip(*HISTOGRAM_SHARES.items(), strict=True)
        histogram_share = float(np.interp(np.log(screening_error), np.log(errors), shares))
        pair_share = 1 - histogram_share
        stddev = self._predict_stddev(2, pair_share / (2 * column_count))
        bins = [histogram.choose_bins(stddev) for histogram in self._histograms]
        groups = [
            histogram.get_final_groups(column_bins)
            for histogram, column_bins in zip(self._histograms, bins, strict=True)
        ]
        sizes = {
            index: max(float((np.bincount(groups[index], histogram.counts) > stddev / 2).sum()), 2.0)
            for index, histogram in enumerate(self._histograms)
        }
        histogram_shares = self._divide_among_histograms(sizes, histogram_share)

        free_cells = self._aggregates[2].max_cells - sum(
            int(column_groups.max()) + 1 for column_groups in groups
        )
        free_marginals = self._aggregates[2].max_marginals - column_count
        selected: dict[Pair, float] = {}
        for pair, share in sorted(self._allocate_pairs(bins, pair_share).items(), key=lambda item: -item[1]):
            size = math.prod(_get_shape(bins, pair))
            if share and size <= free_cells and len(selected) < free_marginals:
                selected[pair] = share
                free_cells -= size
        return bins, self._measure(
            2, groups, bins, histogram_shares | _normalize_shares(selected, pair_share)
        )

    def _allocate_pairs(self, bins: Sequence[Int64Array], pair_share: float) -> dict[Pair, float]:
        """Return the relative share of round 3 that each pair deserves, given the screening."""
        probabilities = self._get_probabilities()
        measurements = self._get_pair_measurements()
        posteriors = pairs.estimate_contingencies(measurements, probabilities)
        effective_sizes = [
            np.sqrt(np.bincount(column_bins, column_probabilities)).sum() ** 2
            for column_bins, column_probabilities in zip(bins, probabilities, strict=True)
        ]
        candidates = {}
        for pair, posterior in posteriors.items():
            shape = _get_shape(bins, pair)
            if min(shape) > 1:
                (screening,) = measurements[pair]
                candidates[pair] = pairs.PairCandidate(
                    posterior=posterior,
                    shape=shape,
                    effective_cell_count=effective_sizes[pair[0]] * effective_sizes[pair[1]],
                    precision=min(screening.table.size / math.prod(shape), 1) / screening.stddev**2,
                    weight=pairs.get_pair_weight(pair, self._selection.target_indices),
                )
        min_share = 1 / (MAX_FINAL_PAIRS_PER_COLUMN * len(bins))
        full_stddevs = [
            self._predict_stddev(2, pair_share / self._get_cost(candidate.shape)) / self._row_count
            for candidate in candidates.values()
        ]
        shares = pairs.allocate_shares(
            list(candidates.values()), np.array(full_stddevs), self._share_exponent, min_share
        )
        return dict(zip(candidates, shares.tolist(), strict=True))

    def _measure(
        self,
        round_index: int,
        histogram_groups: Sequence[Int64Array],
        pair_groups: Sequence[Int64Array],
        shares: Mapping[Pair, float],
    ) -> dict[int, NoisyCounts]:
        """Run a round on the histograms' cells, update all estimates, and return its histograms."""
        edges = [histogram.edges[1:-1] for histogram in self._histograms]
        result = self._run_round(
            round_index, list(map(Partition, edges, histogram_groups, pair_groups, strict=True)), shares
        )
        for index, measurement in result.histograms.items():
            self._histograms[index].add_measurement(histogram_groups[index], measurement)
        for (first, second), (table, stddev) in result.pairs.items():
            groups = pair_groups[first], pair_groups[second]
            self._pair_counts[first, second].append(PairMeasurement(groups, table, stddev))
        self._update_histograms()
        return result.histograms

    def _run_round(
        self, round_index: int, partitions: Sequence[Partition], shares: Mapping[Pair, float]
    ) -> _RoundResult:
        """Measure each marginal with its fraction of the total of `shares`. A histogram is a pair of equal indices."""
        aggregate = self._aggregates[round_index]
        pair_groups = [partition.pair_groups for partition in partitions]
        marginals = []
        shapes: list[tuple[int, ...]] = []
        for (first, second), share in _normalize_shares(shares, 1 - 1e-9).items():
            if first == second:
                shapes.append((int(partitions[first].histogram_groups.max()) + 1,))
            else:
                shapes.append(_get_shape(pair_groups, (first, second)))
            max_norm = share * aggregate.norm_limit / aggregate.compute_norm(1, shapes[-1])
            marginals.append(Marginal(first, second, int(max_norm ** (self._share_exponent / 2))))
        total = self._run_step(aggregate.encode_parameters(partitions, marginals))
        step_stddev = max(math.sqrt(total.variance), _MIN_STDDEV * MAX_CONTRIBUTION)
        if not round_index:
            self._full_stddev = (
                step_stddev / MAX_CONTRIBUTION * ROUND_WEIGHTS[0] ** (self._share_exponent / 2)
            )

        result = _RoundResult({}, {})
        offset = 0
        for (first, second, weight), shape in zip(marginals, shapes, strict=True):
            if not weight:
                continue
            size = math.prod(shape)
            scale = weight * size if first != second and aggregate.is_gaussian else weight
            counts = NoisyCounts(
                total.values[offset : offset + size].reshape(shape) / scale, step_stddev / scale
            )
            offset += size
            if first == second:
                result.histograms[first] = counts
                self._totals.append(NoisyCounts(counts.counts.sum(keepdims=True), counts.stddev * size**0.5))
            else:
                result.pairs[first, second] = counts
        return result

    def _update_histograms(self) -> None:
        self._row_count = max(float(histograms.average_measurements(self._totals).counts[0]), 1.0)
        for histogram in self._histograms:
            histogram.update_counts(self._row_count)

    def _get_probabilities(self) -> list[Float64Array]:
        return [histogram.counts / histogram.counts.sum() for histogram in self._histograms]

    def _get_pair_measurements(self) -> dict[Pair, list[PairMeasurement]]:
        row_count = self._row_count
        return {
            pair: [
                PairMeasurement(groups, table / row_count, stddev / row_count)
                for groups, table, stddev in items
            ]
            for pair, items in self._pair_counts.items()
        }

    def _predict_stddev(self, round_index: int, share: float) -> float:
        """Return the noise, in rows, of a histogram that has `share` of a round."""
        return float(self._full_stddev / (ROUND_WEIGHTS[round_index] * share) ** (self._share_exponent / 2))

    def _get_cost(self, shape: Sequence[int]) -> float:
        """Return the cost of a pair of `shape`, relative to a histogram with the same noise."""
        return math.prod(1 - 1 / size for size in shape) if self._aggregates[0].is_gaussian else 1.0

    def _divide_among_histograms(self, sizes: Mapping[int, float], total_share: float) -> dict[Pair, float]:
        """Return the shares that minimize the total L1 error of histograms of `sizes`, by pair of equal indices."""
        exponent = 2 / (2 + self._share_exponent)
        weights = {
            (index, index): min(size, _MAX_WEIGHTED_CELLS) ** exponent for index, size in sizes.items()
        }
        return _normalize_shares(weights, total_share)

    def _build_stored_column(self, index: int, bins: Int64Array, measurement: NoisyCounts) -> StoredColumn:
        histogram = self._histograms[index]
        edges, counts, cells = histogram.get_sampling_cells()
        row_count = self._row_count
        return StoredColumn(
            name=self._selection.modeled[index].name,
            edges=tuple(edges.tolist()),
            decimal_places=histogram.decimal_places,
            probabilities=_round_numbers(counts / counts.sum()),
            bins=tuple(bins[cells].tolist()),
            measured_groups=tuple(histogram.get_final_groups(bins)[cells].tolist()),
            measured_shares=_round_numbers(measurement.counts / row_count),
            noise_stddev=measurement.stddev / row_count,
        )


def _build_stored_pair(
    pair: Pair,
    measurements: Sequence[PairMeasurement],
    posterior: Float64Array,
    columns: Sequence[model.ColumnDistribution],
    rows: Int64Array,
) -> StoredPair:
    first, second = (columns[index] for index in pair)
    measurement = measurements[-1]
    measured = pairs.estimate_association(measurement, first.probabilities, second.probabilities, posterior)
    shape = _get_shape([first.bins, second.bins], (0, 1))
    counts = np.bincount(rows[pair[0]] * shape[1] + rows[pair[1]], minlength=math.prod(shape)).reshape(shape)
    table = first.compute_membership(measurement.groups[0]).T @ counts
    table = table @ second.compute_membership(measurement.groups[1])
    associations = np.round([*measured, pairs.compute_association(table)], 3).tolist()
    return StoredPair(*pair, len(measurements), *associations)


def _get_shape(groups: Sequence[Int64Array], pair: Pair) -> tuple[int, int]:
    first, second = pair
    return int(groups[first].max()) + 1, int(groups[second].max()) + 1


def _normalize_shares(weights: Mapping[Pair, float], total_share: float) -> dict[Pair, float]:
    total_weight = sum(weights.values())
    return {pair: total_share * weight / total_weight for pair, weight in weights.items()}


def _round_numbers(values: Float64Array) -> tuple[float, ...]:
    """Round `values` to six significant digits, to keep the stored answer small."""
    return tuple(float(f"{value:.6g}") for value in values)
