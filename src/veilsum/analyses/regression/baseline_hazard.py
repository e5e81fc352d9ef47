"""Choose the intervals of a Cox model's baseline hazard from noisy counts, and estimate its initial values.

The intervals end at quantiles of the event times. Their number grows with the events' count relative to the noise,
so that with little noise the model's estimate is that of the partial likelihood. Time is in unit coordinates.
"""

import math
from typing import NamedTuple

import numpy as np

from veilsum.aggregates.likelihoods import CoxLikelihood
from veilsum.aggregates.regression import MAX_ROW_SUM, Statistic, StepParameters
from veilsum.analyses.regression.schedule import StepSchedule
from veilsum.analyses.regression.standardization import FeatureStatistics
from veilsum.plan import Float64Array

MIN_INTERVAL_WIDTH = 1e-7
MIN_EVENTS_PER_INTERVAL = 4  # in an average stratum


class BaselineGrid(NamedTuple):
    """The inner ends of the intervals, and for each stratum and interval a hazard and a share of the events."""

    knots: Float64Array
    hazards: Float64Array
    event_shares: Float64Array


class _TimeDistribution(NamedTuple):
    """The cumulative numbers of censored rows and of events at increasing `times`, which run from 0 to 1."""

    times: Float64Array
    censored: Float64Array
    events: Float64Array

    def find_event_quantiles(self, interval_count: int) -> Float64Array:
        """Return knots that divide the events equally."""
        levels = self.events[-1] * np.arange(1, interval_count) / interval_count
        knots = np.interp(levels, self.events, self.times)
        inner_knots: Float64Array = knots[
            (np.diff(knots, prepend=0) > MIN_INTERVAL_WIDTH) & (knots < 1 - MIN_INTERVAL_WIDTH)
        ]
        return inner_knots

    def estimate_hazards(self, knots: Float64Array) -> tuple[Float64Array, Float64Array]:
        """Return the events in each interval that `knots` define, and those events divided by the time at risk."""
        times = np.union1d(self.times, knots)
        ended = np.interp(times, self.times, self.censored + self.events)
        at_risk = ended[-1] - (ended[1:] + ended[:-1]) / 2
        exposures = np.append(0, np.cumsum(at_risk * np.diff(times)))
        edges = np.concatenate([[0], knots, [1]])
        events = np.diff(np.interp(edges, self.times, self.events))
        return events, events / np.maximum(np.diff(np.interp(edges, times, exposures)), 1e-12)


def estimate_baseline_grid(
    schedule: StepSchedule, likelihood: CoxLikelihood, statistics: FeatureStatistics
) -> BaselineGrid:
    """Count the rows on a logarithmic grid, then at the events' quantiles, and in each stratum."""
    stratum_count = likelihood.stratum_count
    max_intervals = likelihood.interval_count
    event_count = statistics.row_count * float(statistics.class_proportions[1])
    noise = schedule.predict_noise()
    affordable_count = min(
        0.6 * math.sqrt(event_count / noise / math.sqrt(stratum_count)),
        event_count / stratum_count / MIN_EVENTS_PER_INTERVAL,
    )
    interval_count = min(max(round(affordable_count), 2), max_intervals)

    # Declared bounds may be far wider than the data, and a hazard is often highest at the start.
    knots = np.append(2.0 ** -np.arange(10, 0, -1), 0.75)
    distribution = _measure_distribution(schedule, likelihood, knots)
    refinement_count = int(event_count > 60 * noise) + int(event_count > 1000 * noise)
    for _ in range(min(refinement_count, max(schedule.remaining_count - 10, 0))):
        # The last knots locate the end of follow-up, which determines the last interval's time at risk.
        ended = distribution.censored + distribution.events
        last_knots = np.interp(ended[-1] * np.array([0.8, 0.97]), ended, distribution.times)
        quantiles = distribution.find_event_quantiles(min(2 * interval_count, max_intervals - 2))
        distribution = _measure_distribution(schedule, likelihood, np.union1d(quantiles, last_knots))
    knots = distribution.find_event_quantiles(interval_count)
    events, hazards = distribution.estimate_hazards(knots)
    if stratum_count == 1:
        return BaselineGrid(knots, hazards[None], events[None] / events.sum())

    counts, stderr = _measure_counts(schedule, likelihood, knots, by_stratum=True)
    censored_totals, event_totals = np.maximum(counts.sum(axis=2).T, 0) + stderr + 0.01
    event_fractions = event_totals / event_totals.sum()
    row_fractions = (censored_totals + event_totals) / (censored_totals + event_totals).sum()
    expected = np.outer(event_fractions, events)
    prior_variances = (0.5 * expected) ** 2
    cell_events = expected + (counts[:, 1] - expected) * prior_variances / (prior_variances + stderr**2)
    cell_events = np.maximum(cell_events, 0.1 * expected)
    ratios = np.clip(event_fractions / row_fractions, 0.2, 5)
    return BaselineGrid(knots, np.outer(ratios, hazards), cell_events / cell_events.sum())


def _measure_distribution(
    schedule: StepSchedule, likelihood: CoxLikelihood, knots: Float64Array
) -> _TimeDistribution:
    counts, stderr = _measure_counts(schedule, likelihood, knots, by_stratum=False)
    # Most counts that noise could explain are zero. The small remainder keeps the distribution strictly increasing.
    censored, events = np.where(counts[0] > 1.5 * stderr, counts[0], 0) + 0.02 * stderr + 1e-6
    times = np.concatenate([[0], knots, [1]])
    return _TimeDistribution(times, np.append(0, np.cumsum(censored)), np.append(0, np.cumsum(events)))


def _measure_counts(
    schedule: StepSchedule, likelihood: CoxLikelihood, knots: Float64Array, *, by_stratum: bool
) -> tuple[Float64Array, float]:
    """Return the rows by stratum, event and interval, and their standard error."""
    parameters = np.ones(likelihood.parameter_count)
    parameters[0] = by_stratum
    parameters[1 : len(knots) + 1] = knots
    total = schedule.measure(StepParameters(Statistic.OUTCOMES, likelihood=parameters))
    counts = total.values[: likelihood.summary_size].reshape(likelihood.stratum_count, 2, -1)
    return counts[:, :, : len(knots) + 1] / MAX_ROW_SUM, total.stddev / MAX_ROW_SUM
