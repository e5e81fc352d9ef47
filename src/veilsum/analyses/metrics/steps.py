"""Runs the steps of an evaluation, and defines its stored answer."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, get_args

import msgspec
import numpy as np

from veilsum.aggregates.evaluation import JointMoments, ScoredAggregate, ScoreHistogram
from veilsum.analyses.base import Label
from veilsum.analyses.clinical import Confidence
from veilsum.config.fitted_model import MAX_MODEL_MAGNITUDE
from veilsum.inference.equations import CellNoise
from veilsum.inference.intervals import CONFIDENCE, Estimate, FiniteFloat, NoisyCounts
from veilsum.inference.ranks import fit_histogram
from veilsum.plan import MAX_CONTRIBUTION, Float64Array, NoisyAggregate, Step, StepRunner

HELD_OUT_NOTE = "The metrics are optimistic if any of these people were in the model's training data."
MIN_BINS = 4

_UNUSED_EDGE = 1e100

ErrorTransform = Literal["absolute", "linear", "square"]

type _Rate = Annotated[float, msgspec.Meta(ge=0, le=MAX_MODEL_MAGNITUDE)]
type _Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]


class CalibrationBin(msgspec.Struct, frozen=True, omit_defaults=True):
    """The observed risk or rate among the rows whose prediction is in one bin. Version 0.1.0 had no `predicted`."""

    label: Label | None = msgspec.field(name="class")
    predicted_from: _Rate
    predicted_to: _Rate
    observed: _Rate
    observed_low: _Rate
    observed_high: _Rate
    predicted: _Rate | None = None  # The mean prediction.


class RocPoint(msgspec.Struct, frozen=True):
    """The fractions of negative and of positive rows whose predicted risk exceeds `threshold`."""

    label: Label | None = msgspec.field(name="class")
    threshold: _Probability
    false_positive_rate: _Probability
    true_positive_rate: _Probability


class StoredEvaluation(msgspec.Struct, frozen=True, tag="evaluation", tag_field="analysis"):
    """An evaluation, as a ledger stores it."""

    metrics: Annotated[dict[str, Estimate], msgspec.Meta(min_length=1)]
    calibration: tuple[CalibrationBin, ...] = ()
    notes: tuple[str, ...] = ()
    roc_curve: tuple[RocPoint, ...] = ()
    target: str = ""
    horizon: FiniteFloat | None = None  # The time by which a Cox model's risks are evaluated.
    confidence: Confidence = CONFIDENCE

    def __post_init__(self) -> None:
        for value, low, high, _ in self.metrics.values():
            if not -MAX_MODEL_MAGNITUDE <= low <= value <= high <= MAX_MODEL_MAGNITUDE:
                raise ValueError("a metric lies outside its interval")


class StepSequence:
    """Runs the planned steps of an evaluation in order. Each sends the model to the sites.

    Attributes:
        cluster_size: The most rows that one person has.
        confidence: The level of the confidence intervals.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        run_step: StepRunner,
        model_parameters: Float64Array,
        cluster_size: int,
        confidence: float,
    ) -> None:
        self.cluster_size = cluster_size
        self.confidence = confidence
        self._remaining_steps = list(steps)
        self._run_step = run_step
        self._model_parameters = model_parameters

    def peek_aggregate[A: ScoredAggregate](self, aggregate_type: type[A]) -> A:
        """Return the aggregate of the next step."""
        aggregate = self._remaining_steps[0].aggregate
        assert isinstance(aggregate, aggregate_type)
        return aggregate

    def peek_stddev(self) -> float:
        """Return the planned standard deviation of the next step's noise, in rows. It is positive."""
        return math.sqrt(self._remaining_steps[0].noise.get_share_variance(1)) / MAX_CONTRIBUTION + 1e-9

    def run_next(self, *parameters: Float64Array | Sequence[float]) -> NoisyAggregate:
        """Run the next step with `parameters` after the model."""
        del self._remaining_steps[0]
        return self._run_step(np.concatenate([self._model_parameters, *map(np.ravel, parameters)]))

    def measure_counts(self, *parameters: Float64Array | Sequence[float]) -> NoisyCounts:
        """Run the next step, and return its cells in rows."""
        counts = NoisyCounts.from_aggregate(self.run_next(*parameters), MAX_CONTRIBUTION, self.cluster_size)
        return counts._replace(confidence=self.confidence)

    def measure_joint_moments(
        self, center: float = 0, limits: Sequence[float] = (1, 1), transform: ErrorTransform = "linear"
    ) -> NoisyCounts:
        """Run a `JointMoments` step, and return its 3 × 3 cells."""
        self.peek_aggregate(JointMoments)
        counts = self.measure_counts([center, *limits, get_args(ErrorTransform).index(transform) - 1])
        return counts._replace(cells=counts.cells.reshape(3, 3))

    def measure_scores(
        self,
        edges: Float64Array,
        *,
        measures_positions: bool,
        offsets: Sequence[float] = (),
        time_edges: Sequence[float] = (),
    ) -> tuple[Float64Array, CellNoise]:
        """Run a `ScoreHistogram` step with a row of `edges` for each histogram, and drop the cells known to be empty.

        The cells are shaped (histograms, outcomes, bins, 2), or have one last element without `measures_positions`.
        """
        histogram = self.peek_aggregate(ScoreHistogram)
        bin_count = edges.shape[1] - 1
        outcome_count = 2 * (len(time_edges) + 1) if histogram.family == "cox" else histogram.outcome_count
        unused_time_edges = [_UNUSED_EDGE] * (histogram.time_bin_count - 1 - len(time_edges))
        total = self.run_next(
            [measures_positions],
            pad_edges(edges, histogram.bin_count),
            [*offsets, *time_edges, *unused_time_edges],
        )
        cells = total.values.reshape(len(edges), histogram.outcome_count, -1, 2) / MAX_CONTRIBUTION
        cells = cells[
            :, :outcome_count, get_used_bins(bin_count, histogram.bin_count), : 1 + measures_positions
        ]
        return cells, CellNoise.from_aggregate(total, MAX_CONTRIBUTION)

    def locate_scores(
        self, centers: Float64Array, offsets: Sequence[float] = ()
    ) -> tuple[Float64Array, Float64Array]:
        """Run a pilot step on a grid around each histogram's expected score in `centers`.

        Returns:
            The edges of each grid, and positive estimates of the rows, shaped (histograms, outcomes, bins).
        """
        max_bin_count = self.peek_aggregate(ScoreHistogram).bin_count
        bin_count = min(max(round(45 / math.sqrt(self.peek_stddev())), 8), max_bin_count)
        extent = 3.0 if bin_count < 40 else 4.2
        grid = 0.5 * np.sinh(np.linspace(-extent, extent, bin_count + 1))
        edges = centers[:, None] + grid
        cells, noise = self.measure_scores(edges, measures_positions=False, offsets=offsets)
        stddev = math.sqrt(noise.variance) + 1e-9
        # Rows that noise hides are most likely to be near the center.
        prior = np.diff(np.tanh(grid / 2)) * stddev / 2
        return edges, np.maximum(cells[..., 0] - stddev / 2, 0) + prior

    def build_answer(
        self,
        target: str,
        metrics: Mapping[str, Estimate],
        *,
        calibration: Sequence[CalibrationBin] = (),
        roc_curve: Sequence[RocPoint] = (),
        horizon: float | None = None,
        notes: Sequence[str] = (),
    ) -> StoredEvaluation:
        """Return the stored answer, with the NumPy scalars in `metrics` as built-in types, which msgspec can encode."""
        converted = {
            name: Estimate(float(value), float(low), float(high), bool(is_noise_dominated))
            for name, (value, low, high, is_noise_dominated) in metrics.items()
        }
        return StoredEvaluation(
            converted,
            tuple(calibration),
            (HELD_OUT_NOTE, *notes),
            tuple(roc_curve),
            target,
            horizon,
            self.confidence,
        )


def pad_edges(edges: Float64Array, bin_count: int) -> Float64Array:
    """Return each row of `edges` extended to `bin_count` bins, by repeating the last inner edge."""
    repeats = np.ones(edges.shape[-1], np.int64)
    repeats[-2] += bin_count + 1 - edges.shape[-1]
    return np.repeat(edges, repeats, axis=-1)


def get_used_bins(used_count: int, bin_count: int) -> list[int]:
    """Return the indices of the bins that `pad_edges` did not add."""
    return [*range(used_count - 1), bin_count - 1]


def choose_bin_count(event_count: float, stddev: float, max_bin_count: int) -> int:
    """Return the number of bins for a histogram whose rarer outcome has `event_count` rows and `stddev` of noise."""
    return min(max(round(1.2 * (max(event_count, 0) / stddev) ** 0.4), MIN_BINS), max_bin_count)


def choose_edges(grid: Float64Array, masses: Float64Array, bin_count: int) -> Float64Array:
    """Return the edges of bins with about equal shares of `masses`, which is shaped (outcomes, bins of `grid`).

    Each outcome has the same total weight. The outer edges are as near as they can be while clipping few scores.
    """
    shares = fit_histogram((masses / masses.sum(axis=1, keepdims=True)).mean(axis=0))
    levels = np.append(0, np.cumsum(shares + 1e-12))
    inner_edges = np.interp(np.arange(1, bin_count) / bin_count, levels, grid)
    lower_decile, upper_decile = np.interp([0.1, 0.9], levels, grid)
    margin = 0.8 * (upper_decile - lower_decile) + 0.2
    return np.concatenate([[inner_edges[0] - margin], inner_edges, [inner_edges[-1] + margin]])
